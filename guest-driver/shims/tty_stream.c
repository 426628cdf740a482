// SPDX-License-Identifier: GPL-2.0
/*
 * Moves bytes between a tty of the guest's and a real port that is in raw mode. The calls are
 * asynchronous, so a back end that does not answer holds up no kernel thread.
 */
#include <linux/tty_flip.h>

#include "tty_stream.h"

/* How long to wait before a read that has failed, or that has no room, is tried again. */
#define DEVFILE_TTY_RETRY_DELAY		(HZ / 10)
/* How often a port that has no read in flight is checked for a hang-up. */
#define DEVFILE_TTY_CHECK_INTERVAL	HZ
/* How long a change of settings waits for earlier output, which flow control may be holding up. */
#define DEVFILE_TTY_SETTLE_TIMEOUT	(HZ / 4)
/* With PARMRK, a bad byte comes after 0xff 0x00, and a good 0xff comes twice. */
#define DEVFILE_TTY_MARK		0xff

static void devfile_tty_kick(struct devfile_tty_stream *stream)
{
	lockdep_assert_held(&stream->lock);
	if (stream->running)
		mod_delayed_work(system_highpri_wq, &stream->work, 0);
}

static void devfile_tty_call_done(void *context, s64 result)
{
	struct devfile_tty_call *call = context;

	call->result = result;
	smp_store_release(&call->done, true);	/* pairs with devfile_tty_call_collect() */
	scoped_guard(spinlock_irqsave, &call->stream->lock)
		devfile_tty_kick(call->stream);
}

/* Returns whether the call has just ended. */
static bool devfile_tty_call_collect(struct devfile_tty_call *call)
{
	if (!smp_load_acquire(&call->done))	/* pairs with devfile_tty_call_done() */
		return false;
	call->done = false;
	call->busy = false;
	return true;
}

static void devfile_tty_call_transfer(struct devfile_tty_call *call, bool write, u32 len)
{
	struct devfile_transfer transfer = {
		.handle = call->stream->handle,
		.write = write,
		.len = len,
	};

	call->busy = true;
	devfile_aio_transfer(call->aio, &transfer);
}

/* Whether a transfer has moved nothing, and can simply be made again. */
static bool devfile_tty_was_interrupted(s64 result)
{
	return result == -ERESTARTSYS || result == -EINTR || result == -EAGAIN;
}

/* Turns the real port's marks back into the flags that its driver gave to the bytes. */
static void devfile_tty_deliver(struct devfile_tty_stream *stream, const u8 *bytes, size_t count)
{
	struct tty_port *port = stream->port;
	size_t i;

	for (i = 0; i < count; i++) {
		u8 byte = bytes[i], flag = TTY_NORMAL;

		if ((stream->mark == 0 && byte == DEVFILE_TTY_MARK) ||
		    (stream->mark == 1 && !byte)) {
			stream->mark++;
			continue;
		}
		if (stream->mark == 2)
			flag = byte || READ_ONCE(stream->ignores_breaks) ? TTY_PARITY : TTY_BREAK;
		/* A 0xff that arrived before PARMRK was set has not been doubled. */
		else if (stream->mark == 1 && byte != DEVFILE_TTY_MARK)
			tty_insert_flip_char(port, DEVFILE_TTY_MARK, TTY_NORMAL);
		stream->mark = 0;
		tty_insert_flip_char(port, byte, flag);
	}
	tty_flip_buffer_push(port);
}

static void devfile_tty_run_later(struct devfile_tty_stream *stream, unsigned long delay)
{
	scoped_guard(spinlock_irqsave, &stream->lock) {
		if (stream->running)
			queue_delayed_work(system_highpri_wq, &stream->work, delay);
	}
}

static void devfile_tty_receive(struct devfile_tty_stream *stream)
{
	struct devfile_tty_call *rx = &stream->rx;

	if (devfile_tty_call_collect(rx)) {
		if (rx->result > 0) {
			devfile_tty_deliver(stream, devfile_aio_buffer(rx->aio), rx->result);
		} else if (!rx->result || rx->result == -EIO || rx->result == -ENODEV) {
			/* The real port has hung up. Staying busy prevents further reads. */
			rx->busy = true;
			tty_port_tty_hangup(stream->port, false);
		} else if (!devfile_tty_was_interrupted(rx->result)) {
			devfile_tty_run_later(stream, DEVFILE_TTY_RETRY_DELAY);
			return;
		}
	}
	if (rx->busy)
		return;
	/* While nothing is read, the real port's buffer fills, and its own flow control acts. */
	if (READ_ONCE(stream->throttled))
		devfile_tty_run_later(stream, DEVFILE_TTY_CHECK_INTERVAL);
	else if (tty_buffer_space_avail(stream->port) > DEVFILE_TTY_BUFFER_SIZE)
		devfile_tty_call_transfer(rx, false, DEVFILE_TTY_BUFFER_SIZE);
	else
		devfile_tty_run_later(stream, DEVFILE_TTY_RETRY_DELAY);
}

static void devfile_tty_note_written(struct devfile_tty_stream *stream, s64 result)
{
	u8 *buffer = devfile_aio_buffer(stream->tx.aio);

	if (devfile_tty_was_interrupted(result))
		return;
	scoped_guard(spinlock_irqsave, &stream->lock) {
		/* A write that has failed may have sent some bytes, so it is not made again. */
		if (result < 0)
			result = stream->unsent;
		stream->unsent -= result;
		memmove(buffer, buffer + result, stream->unsent);
	}
}

static void devfile_tty_control(struct devfile_tty_stream *stream, unsigned int cmd, u64 value)
{
	stream->tx.busy = true;
	stream->tx_is_write = false;
	devfile_aio_ioctl_value(stream->tx.aio, stream->handle, cmd, value);
}

/* Without a read, only another call shows a hang-up. Repeating TCXONC changes nothing. */
static bool devfile_tty_check_is_due(const struct devfile_tty_stream *stream)
{
	return !stream->rx.busy && READ_ONCE(stream->throttled) &&
	       time_after_eq(jiffies, stream->next_check);
}

static void devfile_tty_transmit(struct devfile_tty_stream *stream)
{
	struct devfile_tty_call *tx = &stream->tx;
	bool ended = devfile_tty_call_collect(tx);
	u8 *buffer = devfile_aio_buffer(tx->aio);
	bool flush, stopped;

	if (ended && stream->tx_is_write)
		devfile_tty_note_written(stream, tx->result);
	else if (ended && (tx->result == -EIO || tx->result == -ENODEV) && !stream->rx.busy)
		tty_port_tty_hangup(stream->port, false);

	scoped_guard(spinlock_irqsave, &stream->lock) {
		flush = stream->flush;
		stopped = stream->stopped;
		if (!tx->busy && flush) {
			stream->flush = false;
			stream->unsent = 0;
		} else if (!tx->busy) {
			stream->unsent += kfifo_out(&stream->output, buffer + stream->unsent,
						    DEVFILE_TTY_BUFFER_SIZE - stream->unsent);
		}
	}

	if (tx->busy) {
		/* The write may be waiting for room in the real port. */
		if (stream->tx_is_write && (flush || stopped))
			devfile_aio_cancel(tx->aio);
	} else if (flush) {
		devfile_tty_control(stream, TCFLSH, TCOFLUSH);
	} else if (stopped != stream->real_stopped || devfile_tty_check_is_due(stream)) {
		stream->next_check = jiffies + DEVFILE_TTY_CHECK_INTERVAL;
		stream->real_stopped = stopped;
		devfile_tty_control(stream, TCXONC, stopped ? TCOOFF : TCOON);
	} else if (stream->unsent && !stopped) {
		stream->tx_is_write = true;
		devfile_tty_call_transfer(tx, true, stream->unsent);
	}
	if (ended) {
		wake_up(&stream->progress);
		tty_port_tty_wakeup(stream->port);
	}
}

static void devfile_tty_work(struct work_struct *work)
{
	struct devfile_tty_stream *stream = container_of(work, typeof(*stream), work.work);

	devfile_tty_transmit(stream);
	devfile_tty_receive(stream);
}

void devfile_tty_stream_init(struct devfile_tty_stream *stream, struct tty_port *port)
{
	stream->port = port;
	spin_lock_init(&stream->lock);
	INIT_KFIFO(stream->output);
	INIT_DELAYED_WORK(&stream->work, devfile_tty_work);
	init_waitqueue_head(&stream->progress);
}

static bool devfile_tty_call_alloc(struct devfile_tty_call *call, struct devfile_tty_stream *stream,
				   struct devfile_identity *identity)
{
	*call = (struct devfile_tty_call) { .stream = stream };
	call->aio = devfile_aio_alloc(identity, DEVFILE_TTY_BUFFER_SIZE, devfile_tty_call_done,
				      call);
	return call->aio;
}

/* The caller keeps @real open until devfile_tty_stream_end(). */
int devfile_tty_stream_start(struct devfile_tty_stream *stream, struct devfile_identity *identity,
			     struct file *real)
{
	if (!devfile_tty_call_alloc(&stream->rx, stream, identity))
		return -ENOMEM;
	if (!devfile_tty_call_alloc(&stream->tx, stream, identity)) {
		devfile_aio_free(stream->rx.aio);
		return -ENOMEM;
	}
	stream->handle = devfile_kernel_handle(real);
	stream->next_check = jiffies;
	stream->mark = 0;
	stream->real_stopped = false;

	scoped_guard(spinlock_irqsave, &stream->lock) {
		stream->running = true;
		stream->throttled = false;
		stream->stopped = false;
		stream->flush = false;
		devfile_tty_kick(stream);
	}
	return 0;
}

/* Discards what is on its way in either direction. */
void devfile_tty_stream_end(struct devfile_tty_stream *stream, struct file *real)
{
	scoped_guard(spinlock_irqsave, &stream->lock)
		stream->running = false;
	cancel_delayed_work_sync(&stream->work);
	devfile_aio_abandon(stream->rx.aio);
	devfile_aio_abandon(stream->tx.aio);
	synchronize_rcu();
	devfile_aio_free(stream->rx.aio);
	devfile_aio_free(stream->tx.aio);
	scoped_guard(spinlock_irqsave, &stream->lock) {
		stream->unsent = 0;
		kfifo_reset(&stream->output);
	}
	wake_up(&stream->progress);
	if (stream->real_stopped)
		devfile_kernel_ioctl_value(real, TCXONC, TCOON);
}

unsigned int devfile_tty_stream_write(struct devfile_tty_stream *stream, const u8 *bytes,
				      size_t count)
{
	unsigned int taken = min_t(size_t, count, DEVFILE_TTY_BUFFER_SIZE);

	scoped_guard(spinlock_irqsave, &stream->lock) {
		taken = stream->running ? kfifo_in(&stream->output, bytes, taken) : 0;
		devfile_tty_kick(stream);
	}
	return taken;
}

unsigned int devfile_tty_stream_room(struct devfile_tty_stream *stream)
{
	unsigned int room = 0;

	scoped_guard(spinlock_irqsave, &stream->lock)
		room = stream->running ? kfifo_avail(&stream->output) : 0;
	return room;
}

/* Returns how many bytes the real port has not taken yet. */
unsigned int devfile_tty_stream_pending(struct devfile_tty_stream *stream)
{
	unsigned int pending = 0;

	scoped_guard(spinlock_irqsave, &stream->lock)
		pending = stream->unsent + kfifo_len(&stream->output);
	return pending;
}

void devfile_tty_stream_flush(struct devfile_tty_stream *stream)
{
	scoped_guard(spinlock_irqsave, &stream->lock) {
		kfifo_reset(&stream->output);
		stream->flush = true;
		devfile_tty_kick(stream);
	}
}

void devfile_tty_stream_set_stopped(struct devfile_tty_stream *stream, bool stopped)
{
	scoped_guard(spinlock_irqsave, &stream->lock) {
		WRITE_ONCE(stream->stopped, stopped);
		devfile_tty_kick(stream);
	}
}

void devfile_tty_stream_set_throttled(struct devfile_tty_stream *stream, bool throttled)
{
	scoped_guard(spinlock_irqsave, &stream->lock) {
		WRITE_ONCE(stream->throttled, throttled);
		devfile_tty_kick(stream);
	}
}

/*
 * Lets the bytes that have been written reach the real driver. On a native port they would be
 * there already, so a change of a modem line or of the speed must not overtake them.
 */
void devfile_tty_stream_settle(struct devfile_tty_stream *stream)
{
	wait_event_killable_timeout(stream->progress,
				    !devfile_tty_stream_pending(stream) ||
				    READ_ONCE(stream->stopped),
				    DEVFILE_TTY_SETTLE_TIMEOUT);
}

struct devfile_tty_drainer {
	struct task_struct *task;
	bool done;
};

static void devfile_tty_drained(void *context, s64 result)
{
	struct devfile_tty_drainer *drainer = context;
	struct task_struct *task = drainer->task;

	/* @drainer may go at once. The task cannot, as this runs in an RCU read section. */
	smp_store_release(&drainer->done, true);
	wake_up_process(task);
}

/*
 * Waits until the real port has sent its output. A signal and a hang-up end the wait, and so does
 * @timeout unless it is 0.
 */
void devfile_tty_drain(struct tty_struct *tty, struct devfile_identity *identity, struct file *real,
		       long timeout)
{
	struct devfile_tty_drainer drainer = { .task = current };
	struct devfile_aio *aio = devfile_aio_alloc(identity, 0, devfile_tty_drained, &drainer);

	if (!aio)
		return;
	/* With 1, TCSBRK is tcdrain(). */
	devfile_aio_ioctl_value(aio, devfile_kernel_handle(real), TCSBRK, 1);
	wait_event_interruptible_timeout(tty->write_wait,
					 READ_ONCE(drainer.done) ||
					 test_bit(TTY_HUPPING, &tty->flags),
					 timeout ?: MAX_SCHEDULE_TIMEOUT);
	if (!smp_load_acquire(&drainer.done)) {	/* pairs with devfile_tty_drained() */
		devfile_aio_abandon(aio);
		synchronize_rcu();
	}
	devfile_aio_free(aio);
}
