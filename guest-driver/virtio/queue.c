// SPDX-License-Identifier: GPL-2.0
/*
 * Moves calls through the rings. Submitting never sleeps: a call without a slot
 * waits on a list, and is sent by whoever frees one. So a RELEASE needs no task
 * to stay behind for it. Calls that may block cannot take all the slots: see
 * admission.c.
 *
 * A call whose last chain has come back goes on a "finished" list, and is
 * retired once the queue's lock has been dropped.
 */
#include "call.h"
#include "device.h"
#include "trace.h"

#define DEVFILE_BACKLOG_DELAY	DIV_ROUND_UP(HZ, 100)
#define DEVFILE_BACKLOG_LIMIT	HZ

static void devfile_answer(struct devfile_call *call, int error, u32 used)
{
	call->error = error;
	call->used = used;
	trace_devfile_complete(call);
	WRITE_ONCE(call->answered, true);
	complete_all(&call->done);
}

static void devfile_chain_end(struct devfile_chain *chain, int error, u32 used,
			      struct list_head *finished)
{
	struct devfile_call *call = chain->call;

	if (chain == &call->chain)
		devfile_answer(call, error, used);
	if (!--call->in_flight)
		list_add_tail(&call->link, finished);
}

/*
 * Whether to try again after the ring had no memory for a chain. The ring allocates indirect
 * tables atomically, so reclaim may need a moment. A large table may never become available, so a
 * chain with data gets a deadline, and does not block the backlog for ever.
 */
static bool devfile_chain_may_retry(struct devfile_chain *chain)
{
	struct devfile_call *call = chain->call;

	if (chain != &call->chain || !(call->sgbuf || call->pins))
		return true;
	if (!chain->deadline)
		chain->deadline = jiffies + DEVFILE_BACKLOG_LIMIT;
	return time_before(jiffies, chain->deadline);
}

/* Moves the backlog to the ring, drops the lock, and kicks if need be. */
static void devfile_queue_flush_unlock(struct devfile_queue *queue, unsigned long flags,
				       struct list_head *finished)
	__releases(&queue->lock)
{
	struct devfile_chain *chain, *next;
	bool kick = false;

	list_for_each_entry_safe(chain, next, &queue->backlog, backlog_link) {
		int err = -EIO;

		if (!queue->closed)
			err = virtqueue_add_sgs(queue->vq, chain->sgs, chain->nr_readable,
						chain->nr_writable, chain,
						GFP_ATOMIC | __GFP_NOWARN);
		if (err && err != -EIO && devfile_chain_may_retry(chain)) {
			queue_delayed_work(devfile_wq, &queue->retry, DEVFILE_BACKLOG_DELAY);
			break;
		}
		list_del(&chain->backlog_link);
		if (err)
			devfile_chain_end(chain, err == -EIO ? -ENODEV : -ENOMEM, 0, finished);
		else
			kick = true;
	}
	kick = kick && virtqueue_kick_prepare(queue->vq);

	rcu_read_lock();
	spin_unlock_irqrestore(&queue->lock, flags);
	if (kick)
		virtqueue_notify(queue->vq);
	rcu_read_unlock();
}

static void devfile_push(struct devfile_chain *chain)
{
	chain->call->in_flight++;
	list_add_tail(&chain->backlog_link, &chain->call->queue->backlog);
}

static void devfile_push_cancel(struct devfile_call *call)
{
	struct devfile_chain *chain = &call->cancel_chain;

	call->cancel.id = call->request->id;
	call->cancel.op = cpu_to_le16(VIRTIO_DEVFILE_OP_CANCEL);
	sg_init_one(&call->cancel_sg[0], &call->cancel, sizeof(call->cancel));
	sg_init_one(&call->cancel_sg[1], &call->cancel_reply, sizeof(call->cancel_reply));
	*chain = (struct devfile_chain) {
		.call = call,
		.sgs = { &call->cancel_sg[0], &call->cancel_sg[1] },
		.nr_readable = 1,
		.nr_writable = 1,
	};
	devfile_push(chain);
}

/* Sends a call that has a slot. */
static void devfile_send(struct devfile_call *call, struct list_head *finished)
{
	struct devfile_queue *queue = call->queue;
	unsigned long flags;

	spin_lock_irqsave(&queue->lock, flags);
	devfile_push(&call->chain);
	if (call->cancelled)
		devfile_push_cancel(call);
	devfile_queue_flush_unlock(queue, flags, finished);
}

static void devfile_stop_waiting(struct devfile_call *call)
{
	lockdep_assert_held(&call->slots->lock);
	list_del(&call->link);
	call->waiting = false;
}

/*
 * Gives a finished call's slot to the first waiting call and returns that, or else frees the
 * slot.
 */
static struct devfile_call *devfile_slots_pass_on(const struct devfile_call *call)
{
	struct devfile_slots *slots = call->slots;
	struct devfile_call *next;
	unsigned long flags;

	spin_lock_irqsave(&slots->lock, flags);
	next = list_first_entry_or_null(&slots->waiting, struct devfile_call, link);
	if (next)
		devfile_stop_waiting(next);
	else
		slots->free++;
	spin_unlock_irqrestore(&slots->lock, flags);
	return next;
}

static void devfile_finish_and_put(struct devfile_call *call)
{
	if (call->finish)
		call->finish(call);
	devfile_call_put_atomic(call);
}

static void devfile_retire(struct list_head *finished)
{
	struct devfile_call *call, *next;

	while ((call = list_first_entry_or_null(finished, struct devfile_call, link))) {
		list_del(&call->link);
		next = devfile_slots_pass_on(call);
		if (next)
			devfile_send(next, finished);
		devfile_finish_and_put(call);
	}
}

/* Ends a call that never had a slot, and that no queue knows of. */
static void devfile_refuse(struct devfile_call *call, int error)
{
	devfile_answer(call, error, 0);
	devfile_finish_and_put(call);
}

/* Returns 0, -EINPROGRESS if the call now waits for its slot, or another errno. */
static int devfile_slots_take(struct devfile_call *call)
{
	struct devfile_slots *slots = call->slots;
	unsigned long flags;
	int err = 0;

	spin_lock_irqsave(&slots->lock, flags);
	if (slots->closed) {
		err = -ENODEV;
	} else if (slots->free) {
		slots->free--;
	} else {
		call->waiting = true;
		list_add_tail(&call->link, &slots->waiting);
		err = -EINPROGRESS;
	}
	spin_unlock_irqrestore(&slots->lock, flags);
	return err;
}

void devfile_queue_submit(struct devfile_call *call)
{
	LIST_HEAD(finished);
	int err;

	trace_devfile_submit(call);
	refcount_inc(&call->refs);
	err = devfile_slots_take(call);
	if (!err) {
		devfile_send(call, &finished);
		devfile_retire(&finished);
	} else if (err != -EINPROGRESS) {
		devfile_refuse(call, err);
	}
}

/* Takes a call back if it still waits for a slot. */
bool devfile_queue_withdraw(struct devfile_call *call)
{
	bool waiting;

	spin_lock_irq(&call->slots->lock);
	waiting = call->waiting;
	if (waiting)
		devfile_stop_waiting(call);
	spin_unlock_irq(&call->slots->lock);
	if (waiting)
		devfile_refuse(call, -ERESTARTSYS);
	return waiting;
}

void devfile_queue_cancel(struct devfile_call *call)
{
	struct devfile_queue *queue = call->queue;
	unsigned long flags;
	LIST_HEAD(finished);

	spin_lock_irqsave(&queue->lock, flags);
	if (!call->cancelled && !READ_ONCE(call->answered)) {
		trace_devfile_cancel(call);
		call->cancelled = true;
		/* If the request has not been sent yet, devfile_send() adds the cancel after it. */
		if (call->in_flight)
			devfile_push_cancel(call);
	}
	devfile_queue_flush_unlock(queue, flags, &finished);
	devfile_retire(&finished);
}

/* Returns for how many jiffies callers have waited on this call's queue without any answer. */
unsigned long devfile_queue_silence(struct devfile_call *call)
{
	struct devfile_queue *queue = call->queue;
	unsigned long silence = 0;

	spin_lock_irq(&queue->lock);
	if (!READ_ONCE(call->answered)) {
		if (!queue->silent_since)
			queue->silent_since = get_jiffies_64();
		silence = get_jiffies_64() - queue->silent_since;
	}
	spin_unlock_irq(&queue->lock);
	return silence;
}

static void devfile_queue_collect(struct devfile_queue *queue, struct list_head *finished)
{
	struct devfile_chain *chain;
	unsigned int used;

	lockdep_assert_held(&queue->lock);
	if (queue->closed)
		return;
	do {
		while ((chain = virtqueue_get_buf(queue->vq, &used))) {
			struct devfile_device *dev = queue->vq->vdev->priv;

			/* All queues share this flag's cache line, so write it only if needed. */
			if (READ_ONCE(dev->stalled))
				WRITE_ONCE(dev->stalled, false);
			WRITE_ONCE(queue->stalled, false);
			queue->silent_since = 0;
			devfile_chain_end(chain, 0, used, finished);
		}
	} while (!queue->spinners && !virtqueue_enable_cb(queue->vq));
}

void devfile_queue_drain(struct devfile_queue *queue)
{
	LIST_HEAD(finished);

	scoped_guard(spinlock_irqsave, &queue->lock)
		devfile_queue_collect(queue, &finished);
	devfile_retire(&finished);
}

void devfile_queue_interrupt(struct virtqueue *vq)
{
	struct devfile_device *dev = vq->vdev->priv;

	devfile_queue_drain(&dev->queues[vq->index]);
}

/* Turns the queue's interrupts off. Until devfile_queue_spin_end(), the caller must drain it. */
void devfile_queue_spin_begin(struct devfile_queue *queue)
{
	spin_lock_irq(&queue->lock);
	if (!queue->spinners++ && !queue->closed)
		virtqueue_disable_cb(queue->vq);
	spin_unlock_irq(&queue->lock);
}

void devfile_queue_spin_end(struct devfile_queue *queue)
{
	LIST_HEAD(finished);

	scoped_guard(spinlock_irqsave, &queue->lock) {
		queue->spinners--;
		devfile_queue_collect(queue, &finished);
	}
	devfile_retire(&finished);
}

static void devfile_queue_flush(struct devfile_queue *queue)
{
	unsigned long flags;
	LIST_HEAD(finished);

	spin_lock_irqsave(&queue->lock, flags);
	devfile_queue_flush_unlock(queue, flags, &finished);
	devfile_retire(&finished);
}

static void devfile_queue_retry(struct work_struct *work)
{
	devfile_queue_flush(container_of(work, struct devfile_queue, retry.work));
}

void devfile_queue_init(struct devfile_queue *queue)
{
	spin_lock_init(&queue->lock);
	INIT_LIST_HEAD(&queue->backlog);
	INIT_DELAYED_WORK(&queue->retry, devfile_queue_retry);
}

/* Delivers the answers that have come, and fails the calls that are not in the ring yet. */
void devfile_queue_close(struct devfile_queue *queue)
{
	devfile_queue_drain(queue);
	scoped_guard(spinlock_irqsave, &queue->lock)
		queue->closed = true;
	disable_delayed_work_sync(&queue->retry);
	devfile_queue_flush(queue);
}

/*
 * Fails the calls in the ring. Call only after a reset, before which the back end may still use
 * their buffers.
 */
void devfile_queue_fail_all(struct devfile_queue *queue)
{
	struct devfile_chain *chain;
	LIST_HEAD(finished);

	scoped_guard(spinlock_irqsave, &queue->lock) {
		while ((chain = virtqueue_detach_unused_buf(queue->vq)))
			devfile_chain_end(chain, -ENODEV, 0, &finished);
	}
	devfile_retire(&finished);
}

void devfile_slots_init(struct devfile_slots *slots, unsigned int count)
{
	spin_lock_init(&slots->lock);
	INIT_LIST_HEAD(&slots->waiting);
	slots->free = count;
}

/* Must not be called while calls wait for a slot, since it does not send them. */
void devfile_slots_add(struct devfile_slots *slots, unsigned int count)
{
	spin_lock_irq(&slots->lock);
	slots->free += count;
	spin_unlock_irq(&slots->lock);
}

void devfile_slots_close(struct devfile_slots *slots)
{
	struct devfile_call *call;

	spin_lock_irq(&slots->lock);
	slots->closed = true;
	while ((call = list_first_entry_or_null(&slots->waiting, struct devfile_call, link))) {
		devfile_stop_waiting(call);
		spin_unlock_irq(&slots->lock);
		devfile_refuse(call, -ENODEV);
		spin_lock_irq(&slots->lock);
	}
	spin_unlock_irq(&slots->lock);
}
