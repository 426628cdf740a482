// SPDX-License-Identifier: GPL-2.0
/*
 * Decides which calls go to the back end now, and which wait in the guest.
 *
 * A call that blocks in a real driver holds a ring slot, an engine thread and memory for its
 * data. All of those are scarce, while waiting in the guest costs nothing. So calls are grouped
 * by node and operation, and a group gets only a share of the free slots. The first call of a
 * group needs no share. Thus many blocked readers hold up neither another node nor the write that
 * would wake them. The readers that wait here would have blocked in the real driver anyway.
 */
#include <linux/bitfield.h>
#include <linux/poll.h>
#include <linux/sched/signal.h>

#include "call.h"
#include "device.h"

/* One slot in this many is left to the calls that need no admission, such as POLL and RELEASE. */
#define DEVFILE_UNADMITTED_RATIO	8

/* The limit on the data of all admitted calls together, which a small driver VM must hold. */
#define DEVFILE_BYTES_BUDGET	SZ_32M
/* Data up to this size is not counted. */
#define DEVFILE_COST_MIN	SZ_8K
/*
 * The most that one call is charged. A larger call is alone in its group anyway, and may be a
 * read that holds no data while it waits.
 */
#define DEVFILE_COST_MAX	SZ_4M
/* A group's share is the free slots, and the free bytes, divided by this number. */
#define DEVFILE_SHARE_RATIO	4

/*
 * A call that may not block at all in the real driver waits this long for admission even after a
 * signal has come, so that it does not fail with EINTR where the real call would not.
 */
#define DEVFILE_SIGNAL_GRACE	(HZ / 10)

/* How long a call whose file is ready waits behind those on other files. */
#define DEVFILE_READY_TIMEOUT	(HZ / 10)

#define DEVFILE_KEY_NODE	GENMASK_ULL(31, 0)
/* An ioctl's type and number. */
#define DEVFILE_KEY_CMD		GENMASK_ULL(47, 32)
#define DEVFILE_KEY_OP		GENMASK_ULL(55, 48)
#define DEVFILE_KEY_NONBLOCK	BIT_ULL(56)
/* A read or write whose file has polled as ready. */
#define DEVFILE_KEY_READY	BIT_ULL(57)
/* A ready read or write in a group for its file alone. DEVFILE_KEY_CMD holds the handle. */
#define DEVFILE_KEY_OWN_FILE	BIT_ULL(58)

static void devfile_ticket_init(struct devfile_call *call, size_t bytes,
				struct wait_queue_entry *wait)
{
	const struct virtio_devfile_ioctl *ioctl = devfile_call_body(call);
	struct devfile_ticket *ticket = &call->ticket;
	u16 op = le16_to_cpu(call->request->op);

	ticket->key = FIELD_PREP(DEVFILE_KEY_NODE, call->node_id) | FIELD_PREP(DEVFILE_KEY_OP, op);
	if (op == VIRTIO_DEVFILE_OP_IOCTL || op == VIRTIO_DEVFILE_OP_COMMAND)
		ticket->key |= FIELD_PREP(DEVFILE_KEY_CMD, le32_to_cpu(ioctl->cmd) & U16_MAX);
	if (le16_to_cpu(call->request->flags) & VIRTIO_DEVFILE_REQ_NONBLOCK)
		ticket->key |= DEVFILE_KEY_NONBLOCK;
	ticket->cost = bytes > DEVFILE_COST_MIN ? min_t(size_t, bytes, DEVFILE_COST_MAX) : 0;
	ticket->wait = wait;
}

static bool devfile_group_has_room(const struct devfile_admission *admission,
				   const struct devfile_group *group, int cost)
{
	unsigned int op = FIELD_GET(DEVFILE_KEY_OP, group->key);
	unsigned int shared;

	if (!group->calls)
		return true;
	if (admission->free <= admission->reserve ||
	    (cost && (group->bytes + cost) * DEVFILE_SHARE_RATIO > admission->free_bytes))
		return false;

	shared = admission->free - admission->reserve;
	if (op == VIRTIO_DEVFILE_OP_READ || op == VIRTIO_DEVFILE_OP_WRITE)
		return group->calls * DEVFILE_SHARE_RATIO < shared;
	/*
	 * Other calls, such as ioctls, may each wait for a different event, and no poll tells
	 * whether one would block. So their group may take most of the shared slots.
	 */
	return group->calls < shared * DEVFILE_SHARE_RATIO;
}

/* A ticket that no task waits for goes on @due, to be submitted once the lock has been dropped. */
static void devfile_ticket_admit(struct devfile_admission *admission, struct devfile_group *group,
				 struct devfile_ticket *ticket, struct list_head *due)
{
	bool has_waited = ticket->state == DEVFILE_TICKET_WAITING;

	if (group) {
		group->calls++;
		group->bytes += ticket->cost;
		admission->free--;
		admission->free_bytes -= ticket->cost;
	}
	ticket->group = group;
	WRITE_ONCE(ticket->state, DEVFILE_TICKET_ADMITTED);
	if (!ticket->wait)
		list_add_tail(&ticket->link, due);
	else if (has_waited)
		ticket->wait->func(ticket->wait, TASK_NORMAL, 0, NULL);
}

/* Returns NULL if the key has no group yet, and no slot is free to start one. */
static struct devfile_group *devfile_group_get(struct devfile_admission *admission, u64 key)
{
	struct devfile_group *group;

	list_for_each_entry(group, &admission->used, link)
		if (group->key == key)
			return group;
	if (!admission->free)
		return NULL;
	group = list_first_entry(&admission->unused, struct devfile_group, link);
	list_move(&group->link, &admission->used);
	group->key = key;
	return group;
}

/* Admits a ticket that is on no list, or makes it wait. Returns whether it was admitted. */
static bool devfile_ticket_enter(struct devfile_admission *admission, struct devfile_ticket *ticket,
				 struct list_head *due)
{
	struct devfile_group *group;

	lockdep_assert_held(&admission->lock);
	group = admission->closed ? NULL : devfile_group_get(admission, ticket->key);
	/*
	 * Let an asynchronous call through uncounted if no slot is free: disks and network
	 * interfaces must make progress whatever programs do. Their shims limit such calls.
	 */
	if (admission->closed || (!group && !ticket->wait)) {
		devfile_ticket_admit(admission, NULL, ticket, due);
		return true;
	}
	if (group && list_empty(&group->waiting) &&
	    devfile_group_has_room(admission, group, ticket->cost)) {
		devfile_ticket_admit(admission, group, ticket, due);
		return true;
	}
	WRITE_ONCE(ticket->state, DEVFILE_TICKET_WAITING);
	list_add_tail(&ticket->link, group ? &group->waiting : &admission->waiting);
	return false;
}

/* Enters the tickets that have no group, for as long as there is room. */
static void devfile_admission_refill(struct devfile_admission *admission, struct list_head *due)
{
	struct devfile_ticket *ticket, *next;

	list_for_each_entry_safe(ticket, next, &admission->waiting, link) {
		if (!admission->free && !admission->closed)
			break;
		list_del(&ticket->link);
		devfile_ticket_enter(admission, ticket, due);
	}
}

static void devfile_group_refill(struct devfile_admission *admission, struct devfile_group *group,
				 struct list_head *due)
{
	struct devfile_ticket *ticket, *next;

	/*
	 * If tickets without a group are waiting, an emptied group of synchronous callers queues
	 * behind them. Otherwise a busy group would never give up its slot.
	 */
	ticket = list_first_entry_or_null(&group->waiting, struct devfile_ticket, link);
	if (!group->calls && ticket && ticket->wait && !list_empty(&admission->waiting))
		list_splice_tail_init(&group->waiting, &admission->waiting);
	list_for_each_entry_safe(ticket, next, &group->waiting, link) {
		if (!devfile_group_has_room(admission, group, ticket->cost))
			break;
		list_del(&ticket->link);
		devfile_ticket_admit(admission, group, ticket, due);
	}
	if (!group->calls)
		list_move(&group->link, &admission->unused);
}

/*
 * Admits the waiting tickets that now fit. Each group's share depends on the total that is free,
 * so room that one group gives up may let in a ticket of any other.
 */
static void devfile_admit_waiting(struct devfile_admission *admission, struct list_head *due)
{
	struct devfile_group *group, *next;

	list_for_each_entry_safe(group, next, &admission->used, link)
		if (!group->calls || !list_empty(&group->waiting))
			devfile_group_refill(admission, group, due);
	devfile_admission_refill(admission, due);
}

static void devfile_submit_due(struct list_head *due)
{
	struct devfile_call *call, *next;

	list_for_each_entry_safe(call, next, due, ticket.link) {
		devfile_queue_submit(call);
		devfile_call_put_atomic(call);
	}
}

/* Returns the call's slot and bytes to the admission, if it holds any. Safe in any context. */
void devfile_admission_leave(struct devfile_call *call)
{
	struct devfile_admission *admission = &call->dev->admission;
	struct devfile_ticket *ticket = &call->ticket;
	struct devfile_group *group = ticket->group;
	LIST_HEAD(due);

	if (!group)
		return;
	scoped_guard(spinlock_irqsave, &admission->lock) {
		ticket->state = DEVFILE_TICKET_NONE;
		ticket->group = NULL;
		group->calls--;
		group->bytes -= ticket->cost;
		admission->free++;
		admission->free_bytes += ticket->cost;
		devfile_admit_waiting(admission, &due);
	}
	devfile_submit_due(&due);
}

/* Takes a call back if it still waits to be admitted. */
bool devfile_admission_withdraw(struct devfile_call *call)
{
	struct devfile_ticket *ticket = &call->ticket;
	LIST_HEAD(due);

	scoped_guard(spinlock_irqsave, &call->dev->admission.lock) {
		if (ticket->state != DEVFILE_TICKET_WAITING)
			return false;
		list_del(&ticket->link);
		ticket->state = DEVFILE_TICKET_NONE;
		/* A smaller call that does fit may have been waiting behind this one. */
		devfile_admit_waiting(&call->dev->admission, &due);
	}
	devfile_submit_due(&due);
	if (!ticket->wait)
		devfile_call_put_atomic(call);
	return true;
}

static bool devfile_admission_enter(struct devfile_call *call)
{
	struct devfile_admission *admission = &call->dev->admission;
	bool admitted = false;
	LIST_HEAD(due);

	scoped_guard(spinlock_irqsave, &admission->lock)
		admitted = devfile_ticket_enter(admission, &call->ticket, &due);
	devfile_submit_due(&due);
	return admitted;
}

/* Submits a prepared asynchronous call as soon as it is admitted. Neither sleeps nor fails. */
void devfile_admit_and_submit(struct devfile_call *call, size_t bytes)
{
	refcount_inc(&call->refs);
	devfile_ticket_init(call, bytes, NULL);
	devfile_admission_enter(call);
}

static bool devfile_is_ready(struct file *file, __poll_t events)
{
	poll_table table = { ._key = events };

	return vfs_poll(file, &table) & (events | EPOLLERR | EPOLLHUP);
}

static void devfile_regroup(struct devfile_call *call, u64 bits)
{
	if (devfile_admission_withdraw(call)) {
		call->ticket.key |= bits;
		devfile_admission_enter(call);
	}
}

static void devfile_admission_wait(struct devfile_call *call, struct file *file, __poll_t events)
{
	struct devfile_ticket *ticket = &call->ticket;

	while (READ_ONCE(ticket->state) == DEVFILE_TICKET_WAITING && !signal_pending(current)) {
		if (!events || !devfile_is_ready(file, events)) {
			wait_woken(ticket->wait, TASK_INTERRUPTIBLE, MAX_SCHEDULE_TIMEOUT);
		} else if (!(ticket->key & DEVFILE_KEY_READY)) {
			devfile_regroup(call, DEVFILE_KEY_READY);
		} else if (!wait_woken(ticket->wait, TASK_INTERRUPTIBLE, DEVFILE_READY_TIMEOUT) &&
			   devfile_is_ready(file, events)) {
			/*
			 * The calls ahead were ready too, but other callers took their files'
			 * data, so they block. Move to a group for this file alone.
			 */
			devfile_regroup(call, DEVFILE_KEY_OWN_FILE |
					FIELD_PREP(DEVFILE_KEY_CMD,
						   le32_to_cpu(call->request->handle) & U16_MAX));
			events = 0;
		}
	}
}

static void devfile_admission_linger(struct devfile_ticket *ticket)
{
	long left = DEVFILE_SIGNAL_GRACE;

	while (READ_ONCE(ticket->state) == DEVFILE_TICKET_WAITING && left &&
	       !fatal_signal_pending(current) && !(current->flags & PF_KTHREAD))
		left = wait_woken(ticket->wait, TASK_KILLABLE, left);
}

/**
 * devfile_admit() - wait until a call may be sent
 * @call: keeps its admission until it is freed
 * @bytes: the size of the call's data
 * @file: the call's file, if there are @events
 * @wq: the wait queue of @file, if there are @events
 * @events: 0, or the poll events that show that the call would not block
 *
 * The calls ahead in the group may be waiting on other files. So once @file has
 * one of @events, the call moves to a group of calls that should not block.
 *
 * Return: 0, or -ERESTARTSYS if the call had to wait and a signal has come.
 */
int devfile_admit(struct devfile_call *call, size_t bytes, struct file *file,
		  wait_queue_head_t *wq, __poll_t events)
{
	DEFINE_WAIT_FUNC(wait, woken_wake_function);

	devfile_ticket_init(call, bytes, &wait);
	if (devfile_admission_enter(call))
		return 0;

	if (events)
		add_wait_queue(wq, &wait);
	devfile_admission_wait(call, file, events);
	if (events)
		remove_wait_queue(wq, &wait);
	else
		devfile_admission_linger(&call->ticket);
	/* Withdrawing takes the lock, so the task that admitted the call is done with @wait. */
	return devfile_admission_withdraw(call) ? -ERESTARTSYS : 0;
}

void devfile_admission_init(struct devfile_admission *admission)
{
	unsigned int i;

	spin_lock_init(&admission->lock);
	INIT_LIST_HEAD(&admission->used);
	INIT_LIST_HEAD(&admission->unused);
	INIT_LIST_HEAD(&admission->waiting);
	for (i = 0; i < DEVFILE_MAX_ADMITTED; i++) {
		INIT_LIST_HEAD(&admission->groups[i].waiting);
		list_add(&admission->groups[i].link, &admission->unused);
	}
}

/* Call once, before the first node is added. @slots is the limit on calls to the request queues. */
void devfile_admission_open(struct devfile_admission *admission, unsigned int slots)
{
	unsigned int calls = slots - DIV_ROUND_UP(slots, DEVFILE_UNADMITTED_RATIO);

	spin_lock_irq(&admission->lock);
	admission->free = clamp_t(unsigned int, calls, 1, DEVFILE_MAX_ADMITTED);
	/*
	 * With the default queue size, the reserve is one call for each of 64 nodes, and 20 more.
	 */
	admission->reserve = admission->free * 3 / 8;
	admission->free_bytes = DEVFILE_BYTES_BUDGET;
	spin_unlock_irq(&admission->lock);
}

void devfile_admission_close(struct devfile_admission *admission)
{
	struct devfile_group *group;
	LIST_HEAD(due);

	scoped_guard(spinlock_irqsave, &admission->lock) {
		admission->closed = true;
		list_for_each_entry(group, &admission->used, link)
			list_splice_tail_init(&group->waiting, &admission->waiting);
		devfile_admission_refill(admission, &due);
	}
	devfile_submit_due(&due);
}
