/* SPDX-License-Identifier: GPL-2.0 */
/* A port in the guest's sequencer, shared by the files of devfile_seq.ko. */
#ifndef _DEVFILE_SEQ_H
#define _DEVFILE_SEQ_H

#include <linux/kfifo.h>
#include <linux/sizes.h>
#include <sound/core.h>
#include <sound/seq_kernel.h>
#include <sound/seq_midi_event.h>

#include "sound_midi.h"

/**
 * struct devfile_seq_stream - one direction of a port
 * @port: its port
 * @direction: SNDRV_RAWMIDI_STREAM_*
 * @subdevice: the real subdevice, or -1 if any will do
 * @thread: has the real node open while the stream has subscribers
 * @opened: 1 while @thread opens the node, then 0 or an errno
 * @ended: @thread has closed the node
 * @buffer: for @thread's reads or writes
 *
 * The sequencer serializes the start and the end of a stream.
 */
struct devfile_seq_stream {
	struct devfile_seq_port *port;
	int direction;
	int subdevice;
	struct task_struct *thread;
	int opened;
	bool ended;
	u8 buffer[SZ_1K];
};

/**
 * struct devfile_seq_port - a port, which stands for one subdevice in each direction
 * @seq: the device that has the port
 * @info: the port's address, name, capabilities and type
 * @streams: by direction
 * @parser: converts between events and bytes
 * @wait: woken when a stream's state, @accepts, @queue or @is_gone changes
 * @is_gone: the port is being deleted, so nothing is worth waiting for
 * @lock: protects @accepts and @queue, and keeps @parser's running status in step with @queue
 * @accepts: the output stream takes events
 * @queue: the bytes that the output stream has yet to write
 * @queue_memory: holds those bytes while the output stream has subscribers
 */
struct devfile_seq_port {
	struct snd_seq_device *seq;
	struct snd_seq_port_info info;
	struct devfile_seq_stream streams[2];
	struct snd_midi_event *parser;
	wait_queue_head_t wait;
	bool is_gone;
	spinlock_t lock;	/* also taken in interrupts */
	bool accepts;
	struct kfifo queue;
	void *queue_memory;
};

int devfile_seq_port_add(struct devfile_seq_port *port);
void devfile_seq_port_remove(struct devfile_seq_port *port);

#endif /* _DEVFILE_SEQ_H */
