/* SPDX-License-Identifier: GPL-2.0 */
/* Moves bytes between a tty of the guest's and a real port that is in raw mode. */
#ifndef _DEVFILE_TTY_STREAM_H
#define _DEVFILE_TTY_STREAM_H

#include <linux/kfifo.h>
#include <linux/sizes.h>
#include <linux/tty.h>

#include "../fops/async_io.h"

#define DEVFILE_TTY_BUFFER_SIZE	SZ_4K

/**
 * struct devfile_tty_call - the one call that a direction has in flight
 * @stream: its owner
 * @aio: makes the calls
 * @busy: a call has been started, and its result has not been looked at
 * @done: @result is that call's; set by the aio's callback, with release ordering
 * @result: the call's outcome
 */
struct devfile_tty_call {
	struct devfile_tty_stream *stream;
	struct devfile_aio *aio;
	bool busy;
	bool done;
	s64 result;
};

/**
 * struct devfile_tty_stream - both directions of a port
 * @port: gets the input
 * @handle: of the real file
 * @work: starts the calls and handles their results. The fields from @rx to @real_stopped are its
 *	own.
 * @rx: the read
 * @tx: the write, or an ioctl that must not overtake it
 * @tx_is_write: which of those @tx is
 * @next_check: when to ask next whether the real port has hung up, in jiffies
 * @mark: how many bytes of a PARMRK sequence the last read ended with
 * @real_stopped: the real port has been told to stop its output
 * @lock: protects the fields from @running to @output
 * @running: the stream takes output, and @work may be queued
 * @throttled: the line discipline wants no more input
 * @stopped: the line discipline has stopped the output
 * @flush: the output in @tx's buffer and in the real port is to be discarded
 * @unsent: the bytes in @tx's buffer
 * @output: the bytes that follow those
 * @progress: woken when output has reached the real port
 * @ignores_breaks: the real port marks no breaks, so a marked NUL is a parity error
 */
struct devfile_tty_stream {
	struct tty_port *port;
	u32 handle;
	struct delayed_work work;
	struct devfile_tty_call rx;
	struct devfile_tty_call tx;
	bool tx_is_write;
	unsigned long next_check;
	u8 mark;
	bool real_stopped;

	spinlock_t lock;	/* also taken in interrupts */
	bool running;
	bool throttled;
	bool stopped;
	bool flush;
	unsigned int unsent;
	DECLARE_KFIFO(output, u8, DEVFILE_TTY_BUFFER_SIZE);

	wait_queue_head_t progress;
	bool ignores_breaks;
};

void devfile_tty_stream_init(struct devfile_tty_stream *stream, struct tty_port *port);
int devfile_tty_stream_start(struct devfile_tty_stream *stream, struct devfile_identity *identity,
			     struct file *real);
void devfile_tty_stream_end(struct devfile_tty_stream *stream, struct file *real);

unsigned int devfile_tty_stream_write(struct devfile_tty_stream *stream, const u8 *bytes,
				      size_t count);
unsigned int devfile_tty_stream_room(struct devfile_tty_stream *stream);
unsigned int devfile_tty_stream_pending(struct devfile_tty_stream *stream);
void devfile_tty_stream_flush(struct devfile_tty_stream *stream);
void devfile_tty_stream_set_stopped(struct devfile_tty_stream *stream, bool stopped);
void devfile_tty_stream_set_throttled(struct devfile_tty_stream *stream, bool throttled);
void devfile_tty_stream_settle(struct devfile_tty_stream *stream);

void devfile_tty_drain(struct tty_struct *tty, struct devfile_identity *identity, struct file *real,
		       long timeout);

#endif /* _DEVFILE_TTY_STREAM_H */
