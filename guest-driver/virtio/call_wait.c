// SPDX-License-Identifier: GPL-2.0
/* How a caller waits for its answer: spinning, sleeping, and signals. */
#include <linux/freezer.h>
#include <linux/sched/clock.h>
#include <linux/sched/signal.h>
#include <linux/sched/stat.h>

#include "call.h"
#include "device.h"

/* After a signal, an O_NONBLOCK call gets this long to finish before it is cancelled. */
#define DEVFILE_NONBLOCK_GRACE	(HZ / 10)
/*
 * A killed caller still waits this long for its answer, so that the next open does not race with
 * it.
 */
#define DEVFILE_FATAL_GRACE	HZ
/* The longest that a task that cannot be killed waits for a cleanup. */
#define DEVFILE_CLEANUP_GRACE	(3 * HZ)
/* Even where spinning never gets an answer in time, one call in this many still tries it. */
#define DEVFILE_MAX_BACKOFF	256U

static bool devfile_should_spin(struct devfile_call *call)
{
	struct devfile_queue *queue = call->queue;
	unsigned int skip;

	/* On PREEMPT_RT the queue's lock can sleep, which is not allowed while spinning. */
	if (IS_ENABLED(CONFIG_PREEMPT_RT))
		return false;
	if (devfile_call_is_control(call) || call->dev->notify == VIRTIO_DEVFILE_NOTIFY_INTERRUPT)
		return false;
	if (call->dev->notify == VIRTIO_DEVFILE_NOTIFY_POLL)
		return true;

	skip = READ_ONCE(queue->spin_skip);
	if (skip)
		WRITE_ONCE(queue->spin_skip, skip - 1);
	return !skip && single_task_running();
}

static void devfile_note_spin(struct devfile_queue *queue, bool paid)
{
	unsigned int backoff = 0;

	if (!paid)
		backoff = clamp(2 * READ_ONCE(queue->spin_backoff), 1U, DEVFILE_MAX_BACKOFF);
	WRITE_ONCE(queue->spin_backoff, backoff);
	WRITE_ONCE(queue->spin_skip, backoff);
}

static void devfile_submit_and_spin(struct devfile_call *call)
{
	struct devfile_queue *queue = call->queue;
	u64 deadline;

	/*
	 * A spinner that was preempted would leave the queue with its interrupts off and nobody
	 * polling.
	 */
	preempt_disable();
	devfile_queue_spin_begin(queue);
	devfile_queue_submit(call);
	deadline = local_clock() + call->dev->spin_ns;
	while (!READ_ONCE(call->answered) && !need_resched() && !signal_pending(current) &&
	       local_clock() < deadline) {
		cpu_relax();
		devfile_queue_drain(queue);
	}
	devfile_queue_spin_end(queue);
	preempt_enable();
	devfile_note_spin(queue, READ_ONCE(call->answered));
}

/*
 * Waits with a timeout, but not at all while the queue is stalled. So a task that closes many
 * files and mappings waits for a stuck back end only once.
 */
static bool devfile_wait_briefly(struct devfile_call *call, unsigned long timeout)
{
	if (READ_ONCE(call->queue->stalled))
		return try_wait_for_completion(&call->done);
	if (wait_for_completion_timeout(&call->done, timeout))
		return true;
	WRITE_ONCE(call->queue->stalled, true);
	return false;
}

static void devfile_interrupt(struct devfile_call *call, enum devfile_wait how)
{
	if (how != DEVFILE_WAIT_CLEANUP && devfile_queue_withdraw(call))
		return;
	if (!devfile_call_is_control(call))
		devfile_queue_cancel(call);
}

/*
 * Returns false if a signal ends the wait. The freezer does not: the task freezes here, and its
 * call stays in flight.
 */
static bool devfile_wait_freezable(struct devfile_call *call)
{
	/* Only the task itself changes this pointer. */
	struct sighand_struct *sighand = rcu_dereference_protected(current->sighand, true);

	while (wait_for_completion_state(&call->done, TASK_INTERRUPTIBLE | TASK_FREEZABLE)) {
		/* The freezer sends a fake signal to a task that was not asleep yet. */
		if (!try_to_freeze())
			return false;
		spin_lock_irq(&sighand->siglock);
		recalc_sigpending();
		spin_unlock_irq(&sighand->siglock);
	}
	return true;
}

static bool devfile_wait_interruptible(struct devfile_call *call)
{
	/*
	 * Do not freeze while holding a lock, since tasks that wait for the lock could then not
	 * freeze. The freezer's signal cancels the call instead, and it is restarted later.
	 */
	if (call->under_lock)
		return !wait_for_completion_interruptible(&call->done);
	return devfile_wait_freezable(call);
}

/*
 * Closing a serial port waits for its output to drain, unless a signal is
 * pending. A task that a signal has killed still has that signal pending when
 * it closes its files. The cancel gives the real driver the same signal.
 */
static bool devfile_wait_cleanup(struct devfile_call *call)
{
	if (current->flags & (PF_EXITING | PF_KTHREAD)) {
		if (signal_pending(current))
			devfile_interrupt(call, DEVFILE_WAIT_CLEANUP);
		return devfile_wait_briefly(call, DEVFILE_CLEANUP_GRACE);
	}

	if (!wait_for_completion_interruptible(&call->done))
		return true;
	devfile_interrupt(call, DEVFILE_WAIT_CLEANUP);
	return !wait_for_completion_killable(&call->done) ||
	       devfile_wait_briefly(call, DEVFILE_FATAL_GRACE);
}

/* Returns whether the call was answered. */
static bool devfile_wait(struct devfile_call *call, enum devfile_wait how)
{
	bool nonblock = le16_to_cpu(call->request->flags) & VIRTIO_DEVFILE_REQ_NONBLOCK;

	if (how == DEVFILE_WAIT_CLEANUP)
		return devfile_wait_cleanup(call);

	if (how == DEVFILE_WAIT_INTERRUPTIBLE) {
		if (devfile_wait_interruptible(call))
			return true;
		if (nonblock &&
		    wait_for_completion_killable_timeout(&call->done, DEVFILE_NONBLOCK_GRACE) > 0)
			return true;
		devfile_interrupt(call, how);
	}

	if (!wait_for_completion_killable(&call->done))
		return true;
	devfile_interrupt(call, how);
	return devfile_wait_briefly(call, DEVFILE_FATAL_GRACE);
}

/* Sends a call. The caller must still put it. */
void devfile_call_start(struct devfile_call *call)
{
	devfile_call_prepare(call);
	if (devfile_should_spin(call))
		devfile_submit_and_spin(call);
	else
		devfile_queue_submit(call);
}

/**
 * devfile_call_wait_timeout() - wait for an answer for as long as the back end is responsive
 * @call: a call that has been started
 * @least: wait for at least this many jiffies
 * @silence: then give up, once the queue has had no answer for this many jiffies
 *
 * The silence is measured for the whole queue, so a task that makes many calls waits for a
 * stopped back end only once. A fatal signal ends the wait.
 *
 * Return: whether the call has been answered. If not, it stays in flight.
 */
bool devfile_call_wait_timeout(struct devfile_call *call, long least, long silence)
{
	while (!try_wait_for_completion(&call->done)) {
		long left = max(silence - (long)devfile_queue_silence(call), least);

		if (left <= 0 || wait_for_completion_killable_timeout(&call->done, left) < 0) {
			/* The answer may be in the ring, with its interrupt still on the way. */
			devfile_queue_drain(call->queue);
			return try_wait_for_completion(&call->done);
		}
		least = 0;
	}
	return true;
}

/**
 * devfile_call_run() - send a call and wait for its outcome
 * @call: the call, which the caller must still put
 * @how: what ends the wait
 * @max: the highest valid result of the operation
 *
 * Return: as devfile_call_result(), or -EINTR with @call->abandoned set. The
 * call then stays in flight, and its destructor sees the real outcome.
 */
s64 devfile_call_run(struct devfile_call *call, enum devfile_wait how, s64 max)
{
	if (how == DEVFILE_WAIT_INTERRUPTIBLE && call->ticket.state == DEVFILE_TICKET_NONE) {
		call->error = devfile_admit(call, call->request_len + call->reply_len, NULL, NULL,
					    0);
		if (call->error)
			return call->error;
	}
	devfile_call_start(call);
	if (devfile_wait(call, how))
		return devfile_call_result(call, max);
	call->abandoned = true;
	return -EINTR;
}
