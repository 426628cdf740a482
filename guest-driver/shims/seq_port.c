// SPDX-License-Identifier: GPL-2.0
/*
 * Moves events between a sequencer port and the real MIDI node. Each direction has the node open
 * only while it has subscribers, so the real driver decides who may use a subdevice: the
 * sequencer, a program that opens the node, or one on the device's machine.
 */
#include <linux/delay.h>
#include <linux/file.h>
#include <linux/module.h>

#include "../fops/kernel_io.h"
#include "seq.h"
#include "sound_thread.h"

/*
 * The size of the output queue and of the real input buffer. Neither a sender nor a device can be
 * made to wait, so these hold what arrives while either machine is not running.
 */
#define DEVFILE_SEQ_BUFFER_SIZE		SZ_256K
/* Input is delivered at up to this many cells a millisecond. A client's default pool has 200. */
#define DEVFILE_SEQ_BURST_CELLS		32
/* snd-seq-midi passes a SysEx message on in pieces of this size. */
#define DEVFILE_SEQ_SYSEX_PIECE		256
/* The longest form of another event: a parameter change, which is four messages. */
#define DEVFILE_SEQ_MAX_MESSAGE		12
#define DEVFILE_SEQ_OPEN_GRACE		(10 * HZ)
/* snd_rawmidi_drain_output() gives a device this long. */
#define DEVFILE_SEQ_DRAIN_TIME		(10 * HZ)

static struct file *devfile_seq_open_node(struct devfile_seq_stream *stream)
{
	struct devfile_seq_args *args = SNDRV_SEQ_DEVICE_ARGPTR(stream->port->seq);
	int mode = stream->direction == SNDRV_RAWMIDI_STREAM_INPUT ? O_RDONLY : O_WRONLY;
	struct file *control, *file;
	int err;

	/* A blocking open would wait for a busy subdevice. */
	mode |= O_NONBLOCK;
	if (stream->subdevice < 0)
		return devfile_kernel_open_as(args->midi, mode);

	/* The preference holds for this thread's opens, while the control file is open. */
	control = devfile_kernel_open(args->control);
	if (IS_ERR(control))
		return control;
	err = devfile_kernel_ioctl(control, SNDRV_CTL_IOCTL_RAWMIDI_PREFER_SUBDEVICE,
				   &stream->subdevice);
	file = err < 0 ? ERR_PTR(err) : devfile_kernel_open_as(args->midi, mode);
	devfile_kernel_close(control);
	return file;
}

static void devfile_seq_prepare_input(struct devfile_seq_stream *stream, struct file *file)
{
	struct snd_rawmidi_params params = {
		.stream = SNDRV_RAWMIDI_STREAM_INPUT,
		.buffer_size = DEVFILE_SEQ_BUFFER_SIZE,
		.avail_min = 1,
	};

	/*
	 * This also ends the framing that an earlier user may have left on. If the daemon
	 * withholds the ioctl, the default buffer has to do.
	 */
	devfile_kernel_ioctl(file, SNDRV_RAWMIDI_IOCTL_PARAMS, &params);
	/* The driver starts to collect input at the first read. */
	kernel_read(file, stream->buffer, 0, NULL);
}

/*
 * Whether to repeat a read or write that has moved nothing, after the pause that this makes.
 * The rawmidi core gives EIO after a spurious wake-up, and when a device takes nothing for 30 s.
 */
static bool devfile_seq_retry(struct devfile_seq_port *port, ssize_t err)
{
	if (signal_pending(current) || err == -ENODEV)
		return false;
	if (err && err != -EAGAIN && err != -ENOMEM && err != -EIO) {
		dev_warn_ratelimited(&port->seq->dev, "port %u has failed (%pe): connect it again\n",
				     port->info.addr.port, ERR_PTR(err));
		return false;
	}
	msleep(20);
	return true;
}

/* Delivers @len bytes. @cells counts what has been delivered since the last pause. */
static void devfile_seq_deliver(struct devfile_seq_port *port, const u8 *bytes, size_t len,
				unsigned int *cells)
{
	struct snd_seq_event event = {};

	while (len--) {
		if (!snd_midi_event_encode_byte(port->parser, *bytes++, &event))
			continue;
		/* Input that has piled up would overflow the subscribers' pools all at once. */
		if (*cells >= DEVFILE_SEQ_BURST_CELLS) {
			fsleep(USEC_PER_MSEC);
			*cells = 0;
		}
		*cells += 1;
		if (snd_seq_ev_is_variable(&event))
			*cells += DIV_ROUND_UP(event.data.ext.len, sizeof(event));
		event.source = port->info.addr;
		event.dest.client = SNDRV_SEQ_ADDRESS_SUBSCRIBERS;
		/* Only an atomic delivery avoids list_mutex, under which we are stopped. */
		snd_seq_kernel_client_dispatch(event.source.client, &event, true, 0);
		memset(&event, 0, sizeof(event));
	}
}

static void devfile_seq_receive(struct devfile_seq_stream *stream, struct file *file)
{
	unsigned int cells = 0;
	ssize_t len;

	snd_midi_event_reset_encode(stream->port->parser);
	while (!signal_pending(current)) {
		len = kernel_read(file, stream->buffer, sizeof(stream->buffer), NULL);
		if (len > 0)
			devfile_seq_deliver(stream->port, stream->buffer, len, &cells);
		else if (!devfile_seq_retry(stream->port, len))
			return;
		if (len != sizeof(stream->buffer))
			cells = 0;
		cond_resched();
	}
}

static void devfile_seq_set_accepts(struct devfile_seq_port *port, bool accepts)
{
	unsigned long flags;

	spin_lock_irqsave(&port->lock, flags);
	WRITE_ONCE(port->accepts, accepts);
	spin_unlock_irqrestore(&port->lock, flags);
	wake_up(&port->wait);
}

static bool devfile_seq_write_all(struct devfile_seq_port *port, struct file *file,
				  const u8 *bytes, size_t len)
{
	while (len) {
		ssize_t written = kernel_write(file, bytes, len, NULL);

		if (written > 0) {
			bytes += written;
			len -= written;
		} else if (!devfile_seq_retry(port, written)) {
			return false;
		}
		if (signal_pending(current))
			return false;
		cond_resched();
	}
	return true;
}

/* Returns when the port takes no more events and its queue is empty, or on a failure. */
static void devfile_seq_transmit(struct devfile_seq_stream *stream, struct file *file)
{
	struct devfile_seq_port *port = stream->port;
	size_t len;

	while (!wait_event_interruptible(port->wait, !kfifo_is_empty(&port->queue) ||
						     !READ_ONCE(port->accepts))) {
		len = kfifo_out_spinlocked(&port->queue, stream->buffer, sizeof(stream->buffer),
					   &port->lock);
		if (!len || !devfile_seq_write_all(port, file, stream->buffer, len))
			break;
	}
	devfile_seq_set_accepts(port, false);
}

static void devfile_seq_stream_run(void *data)
{
	struct devfile_seq_stream *stream = data;
	bool is_input = stream->direction == SNDRV_RAWMIDI_STREAM_INPUT;
	struct file *file;

	/* The priority of the work queue on which USB drivers send MIDI. */
	set_user_nice(current, MIN_NICE);
	file = devfile_seq_open_node(stream);
	if (!IS_ERR(file) && is_input)
		devfile_seq_prepare_input(stream, file);
	WRITE_ONCE(stream->opened, PTR_ERR_OR_ZERO(file));
	wake_up(&stream->port->wait);
	if (IS_ERR(file))
		return;

	file->f_flags &= ~O_NONBLOCK;
	if (is_input)
		devfile_seq_receive(stream, file);
	else
		devfile_seq_transmit(stream, file);
	devfile_kernel_close(file);
	WRITE_ONCE(stream->ended, true);
	wake_up(&stream->port->wait);
}

/* The sequencer holds the port's lock here, so wait for the back end only for a limited time. */
static int devfile_seq_stream_start(struct devfile_seq_stream *stream)
{
	struct devfile_seq_port *port = stream->port;
	int err;

	stream->opened = 1;
	stream->ended = false;
	stream->thread = devfile_sound_thread_start(devfile_seq_stream_run, stream, "devfile-midi");
	if (IS_ERR(stream->thread))
		return PTR_ERR(stream->thread);
	wait_event_timeout(port->wait, READ_ONCE(stream->opened) <= 0 || READ_ONCE(port->is_gone),
			   DEVFILE_SEQ_OPEN_GRACE);
	err = READ_ONCE(stream->opened);
	if (!err)
		return 0;
	devfile_sound_thread_stop(stream->thread);
	if (err > 0)
		return READ_ONCE(port->is_gone) ? -ENODEV : -ETIMEDOUT;
	/* A subdevice that is busy gives EBUSY to an open, but EAGAIN to a subscription. */
	return err == -EBUSY ? -EAGAIN : err;
}

static int devfile_seq_subscribe(void *data, struct snd_seq_port_subscribe *info)
{
	struct devfile_seq_port *port = data;

	return devfile_seq_stream_start(&port->streams[SNDRV_RAWMIDI_STREAM_INPUT]);
}

static int devfile_seq_unsubscribe(void *data, struct snd_seq_port_subscribe *info)
{
	struct devfile_seq_port *port = data;

	devfile_sound_thread_stop(port->streams[SNDRV_RAWMIDI_STREAM_INPUT].thread);
	return 0;
}

static int devfile_seq_use(void *data, struct snd_seq_port_subscribe *info)
{
	void *queue = kvmalloc(DEVFILE_SEQ_BUFFER_SIZE, GFP_KERNEL_ACCOUNT);
	struct devfile_seq_port *port = data;
	int err;

	if (!queue)
		return -ENOMEM;
	err = kfifo_init(&port->queue, queue, DEVFILE_SEQ_BUFFER_SIZE);
	if (!err) {
		snd_midi_event_reset_decode(port->parser);
		devfile_seq_set_accepts(port, true);
		err = devfile_seq_stream_start(&port->streams[SNDRV_RAWMIDI_STREAM_OUTPUT]);
	}
	if (err) {
		devfile_seq_set_accepts(port, false);
		kvfree(queue);
		return err;
	}
	port->queue_memory = queue;
	return 0;
}

static bool devfile_seq_is_drained(struct devfile_seq_port *port)
{
	return READ_ONCE(port->streams[SNDRV_RAWMIDI_STREAM_OUTPUT].ended) ||
	       READ_ONCE(port->is_gone);
}

/* The wait is limited as natively, since a client's close holds up the whole sequencer. */
static void devfile_seq_drain(struct devfile_seq_port *port)
{
	long left = wait_event_interruptible_timeout(port->wait, devfile_seq_is_drained(port),
						     DEVFILE_SEQ_DRAIN_TIME);

	/* A native device would have the last events of a program that is killed: its note-offs. */
	if (left < 0)
		wait_event_timeout(port->wait, devfile_seq_is_drained(port), HZ);
	else if (!left)
		dev_warn_ratelimited(&port->seq->dev, "port %u is too slow: dropping the rest\n",
				     port->info.addr.port);
}

static int devfile_seq_unuse(void *data, struct snd_seq_port_subscribe *info)
{
	struct devfile_seq_port *port = data;

	devfile_seq_set_accepts(port, false);
	devfile_seq_drain(port);
	devfile_sound_thread_stop(port->streams[SNDRV_RAWMIDI_STREAM_OUTPUT].thread);
	kvfree(port->queue_memory);
	return 0;
}

static int devfile_seq_enqueue(struct devfile_seq_port *port, const u8 *bytes, unsigned int len)
{
	lockdep_assert_held(&port->lock);
	if (!port->accepts)
		return -ENODEV;
	if (kfifo_avail(&port->queue) < len)
		return -ENOMEM;
	kfifo_in(&port->queue, bytes, len);
	return 0;
}

/* Takes the lock for each piece, because fetching the next from the sender may sleep. */
static int devfile_seq_enqueue_sysex(void *data, void *bytes, int len)
{
	struct devfile_seq_port *port = data;
	unsigned long flags;
	int err;

	spin_lock_irqsave(&port->lock, flags);
	err = devfile_seq_enqueue(port, bytes, len);
	snd_midi_event_reset_decode(port->parser);
	spin_unlock_irqrestore(&port->lock, flags);
	return err;
}

static int devfile_seq_enqueue_message(struct devfile_seq_port *port, struct snd_seq_event *event)
{
	u8 bytes[DEVFILE_SEQ_MAX_MESSAGE];
	unsigned long flags;
	long len;
	int err;

	spin_lock_irqsave(&port->lock, flags);
	/* An event that MIDI has no message for is ignored. */
	len = snd_midi_event_decode(port->parser, bytes, sizeof(bytes), event);
	err = devfile_seq_enqueue(port, bytes, max(len, 0L));
	/* The next message must not rely on the status byte of one that was dropped. */
	if (err)
		snd_midi_event_reset_decode(port->parser);
	spin_unlock_irqrestore(&port->lock, flags);
	return err;
}

/* Runs in any context. */
static int devfile_seq_event(struct snd_seq_event *event, int direct, void *data, int atomic,
			     int hop)
{
	struct devfile_seq_port *port = data;
	int err = 0;

	if (event->type != SNDRV_SEQ_EVENT_SYSEX)
		err = devfile_seq_enqueue_message(port, event);
	else if (snd_seq_ev_is_variable(event))
		err = snd_seq_dump_var_event(event, devfile_seq_enqueue_sysex, port);
	wake_up(&port->wait);
	if (err == -ENOMEM)
		dev_warn_ratelimited(&port->seq->dev, "port %u: MIDI output buffer overrun\n",
				     port->info.addr.port);
	return err;
}

/* The caller has filled in @seq, @info and each stream's @subdevice, and zeroed the rest. */
int devfile_seq_port_add(struct devfile_seq_port *port)
{
	struct snd_seq_port_callback callbacks = {
		.owner = THIS_MODULE,
		.private_data = port,
		.subscribe = devfile_seq_subscribe,
		.unsubscribe = devfile_seq_unsubscribe,
		.use = devfile_seq_use,
		.unuse = devfile_seq_unuse,
		.event_input = devfile_seq_event,
	};
	struct snd_seq_port_info info = port->info;
	int err, i;

	for (i = 0; i < ARRAY_SIZE(port->streams); i++) {
		port->streams[i].port = port;
		port->streams[i].direction = i;
	}
	init_waitqueue_head(&port->wait);
	spin_lock_init(&port->lock);
	err = snd_midi_event_new(DEVFILE_SEQ_SYSEX_PIECE, &port->parser);
	if (err)
		return err;
	info.flags = SNDRV_SEQ_PORT_FLG_GIVEN_PORT;
	info.kernel = &callbacks;
	err = snd_seq_kernel_client_ctl(info.addr.client, SNDRV_SEQ_IOCTL_CREATE_PORT, &info);
	if (err)
		snd_midi_event_free(port->parser);
	return err;
}

/* Ends the port's subscriptions, and so its streams. */
void devfile_seq_port_remove(struct devfile_seq_port *port)
{
	WRITE_ONCE(port->is_gone, true);
	wake_up(&port->wait);
	snd_seq_event_port_detach(port->info.addr.client, port->info.addr.port);
	snd_midi_event_free(port->parser);
}
