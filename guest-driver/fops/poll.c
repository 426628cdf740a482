// SPDX-License-Identifier: GPL-2.0
/*
 * poll and O_ASYNC. The wake-ups come from driver/events.c.
 *
 * The VFS does not tell a driver the caller's timeout, so a poll must not wait long for a back
 * end that has stopped. After a while it reports the file's last known state, and leaves its call
 * in flight. The late answer then wakes the waiters.
 */
#include "../virtio/device.h"
#include "fops.h"

/*
 * How long to wait for a silent back end, if the caller will sleep and a late answer can wake it.
 */
#define DEVFILE_POLL_TIMEOUT		(HZ / 10)
/* How long to wait if the caller polls only once, and so would lose a late answer. */
#define DEVFILE_POLL_ONCE_TIMEOUT	(2 * HZ)
/*
 * A new POLL waits at least the timeout divided by this, however long the back end has been
 * silent.
 */
#define DEVFILE_POLL_LEAST_RATIO	10

static struct devfile_call *devfile_poll_call(struct file *file, __poll_t events, bool arm)
{
	struct devfile_file *df = file->private_data;
	struct virtio_devfile_poll *body;
	struct devfile_call *call;

	call = devfile_file_call(file, VIRTIO_DEVFILE_OP_POLL, sizeof(*body), 0);
	if (!call)
		return NULL;
	call->context = (void *)atomic_long_read(&df->readiness.other_calls);
	body = devfile_call_body(call);
	body->events = cpu_to_le32((__force u32)(events & DEVFILE_POLL_MASK));
	if (arm) {
		body->flags = cpu_to_le32(VIRTIO_DEVFILE_POLL_ARM);
		body->sequence = cpu_to_le32(atomic64_inc_return(&df->sequence));
	}
	return call;
}

static __poll_t devfile_poll_events(s64 result)
{
	if (result < 0)
		return result == -ENODEV ? EPOLLERR | EPOLLHUP : EPOLLERR;
	return (__force __poll_t)result & DEVFILE_POLL_MASK;
}

/* Polls once, and waits for the answer however long it takes. */
__poll_t devfile_poll_now(struct file *file, __poll_t events)
{
	struct devfile_call *call = devfile_poll_call(file, events, false);
	s64 result;

	if (!call)
		return EPOLLERR;
	result = devfile_call_run(call, DEVFILE_WAIT_KILLABLE, U16_MAX);
	devfile_call_put(call);
	return devfile_poll_events(result);
}

/*
 * If the caller has given up on this POLL, wakes the file's waiters so that they poll again.
 * Looks the file up by handle, since it may have been closed.
 */
static void devfile_poll_finish(struct devfile_call *call)
{
	struct xarray *files = &call->dev->files;
	struct devfile_file *df;
	unsigned long flags;

	smp_mb();	/* pairs with devfile_poll_give_up() */
	if (!READ_ONCE(call->abandoned))
		return;
	xa_lock_irqsave(files, flags);
	df = xa_load(files, le32_to_cpu(call->request->handle));
	if (df)
		wake_up_interruptible_all(&df->wait);
	xa_unlock_irqrestore(files, flags);
}

/*
 * Stops waiting for a POLL, whose answer will then wake the file's waiters. Returns false if the
 * answer has come after all.
 */
static bool devfile_poll_give_up(struct devfile_readiness *readiness, struct devfile_call *call)
{
	struct devfile_call *earlier;

	WRITE_ONCE(call->abandoned, true);
	smp_mb();	/* either we see the answer, or devfile_poll_finish() sees the flag */
	if (try_wait_for_completion(&call->done))
		return false;

	refcount_inc(&call->refs);
	spin_lock(&readiness->lock);
	earlier = readiness->late;
	readiness->late = call;
	spin_unlock(&readiness->lock);
	if (earlier)
		devfile_call_put(earlier);
	return true;
}

static __poll_t devfile_poll_take_answer(struct devfile_readiness *readiness,
					 struct devfile_call *call)
{
	__poll_t events = devfile_poll_events(devfile_call_result(call, U16_MAX));
	bool was_late;

	spin_lock(&readiness->lock);
	readiness->events = events;
	readiness->as_of = (long)call->context;
	was_late = readiness->late == call;
	if (was_late)
		readiness->late = NULL;
	spin_unlock(&readiness->lock);
	if (was_late)
		devfile_call_put(call);
	return events;
}

/* Returns the last POLL's events, or none if another call since then may have consumed them. */
static __poll_t devfile_poll_last_known(struct devfile_readiness *readiness)
{
	__poll_t events = 0;

	spin_lock(&readiness->lock);
	if (readiness->as_of == atomic_long_read(&readiness->other_calls))
		events = readiness->events;
	spin_unlock(&readiness->lock);
	return events;
}

/*
 * Waits for an earlier, late POLL. Returns false if that is still unanswered: the caller then
 * sends no new one, so that POLLs do not pile up.
 */
static bool devfile_poll_catch_up(struct devfile_readiness *readiness, long timeout)
{
	struct devfile_call *call;
	bool answered;

	spin_lock(&readiness->lock);
	call = readiness->late;
	if (call)
		refcount_inc(&call->refs);
	spin_unlock(&readiness->lock);
	if (!call)
		return true;

	answered = devfile_call_wait_timeout(call, 0, timeout);
	if (answered)
		devfile_poll_take_answer(readiness, call);
	devfile_call_put(call);
	return answered;
}

__poll_t devfile_poll(struct file *file, poll_table *table)
{
	struct devfile_file *df = file->private_data;
	struct devfile_readiness *readiness = &df->readiness;
	struct devfile_call *call;
	__poll_t events;
	long timeout;
	bool waits;

	poll_wait(file, &df->wait, table);
	/*
	 * Look at the wait queue, not at @table: epoll stays queued, and later polls without
	 * queueing.
	 */
	waits = wq_has_sleeper(&df->wait);
	timeout = waits ? DEVFILE_POLL_TIMEOUT : DEVFILE_POLL_ONCE_TIMEOUT;
	if (!devfile_poll_catch_up(readiness, timeout))
		return devfile_poll_last_known(readiness);

	call = devfile_poll_call(file, poll_requested_events(table), waits);
	if (!call)
		return EPOLLERR;
	call->finish = devfile_poll_finish;
	devfile_call_start(call);
	if (!devfile_call_wait_timeout(call, timeout / DEVFILE_POLL_LEAST_RATIO, timeout) &&
	    devfile_poll_give_up(readiness, call))
		events = devfile_poll_last_known(readiness);
	else
		events = devfile_poll_take_answer(readiness, call);
	devfile_call_put(call);
	return events;
}

static int devfile_fasync_remote(struct file *file, bool on)
{
	struct virtio_devfile_fasync *body;
	struct devfile_call *call;
	int err;

	call = devfile_file_call(file, VIRTIO_DEVFILE_OP_FASYNC, sizeof(*body), 0);
	if (!call)
		return -ENOMEM;
	body = devfile_call_body(call);
	body->on = cpu_to_le32(on);

	err = devfile_call_run(call, DEVFILE_WAIT_KILLABLE, 0);
	devfile_call_put(call);
	return err;
}

int devfile_fasync(int fd, struct file *file, int on)
{
	struct devfile_file *df = file->private_data;
	int err;

	/* Register locally first, so that the real driver's earliest signal has a receiver. */
	err = fasync_helper(fd, file, on, &df->fasync);
	if (err <= 0)
		return err;
	if (!on) {
		/*
		 * Ignore errors, since stray events are harmless. The last close (fd -1) sends
		 * RELEASE instead.
		 */
		if (fd >= 0)
			devfile_fasync_remote(file, false);
		return 0;
	}

	err = 0;
	if (df->spec->flags & DEVFILE_SPEC_ASYNC_OWNER)
		err = f_setown(file, task_tgid_vnr(current), 0);
	if (!err)
		err = devfile_fasync_remote(file, true);
	if (err)
		fasync_helper(fd, file, 0, &df->fasync);
	return err;
}
