// SPDX-License-Identifier: GPL-2.0
/* The event queue: wakes the tasks that poll a file, and delivers SIGIO. */
#include <linux/bitmap.h>

#include "../node/file.h"
#include "../virtio/trace.h"
#include "driver.h"

static void devfile_event_post(struct virtqueue *vq, struct virtio_devfile_event *event)
{
	struct scatterlist sg;

	memset(event, 0, sizeof(*event));
	sg_init_one(&sg, event, sizeof(*event));
	/* One descriptor needs no allocation, so only a broken ring refuses it. */
	virtqueue_add_inbuf(vq, &sg, 1, event, GFP_ATOMIC);
}

void devfile_events_fill(struct devfile_device *dev, struct virtqueue *vq)
{
	unsigned int i;

	for (i = 0; i < DEVFILE_EVENT_BUFFERS && vq->num_free; i++)
		devfile_event_post(vq, &dev->events[i]);
}

static void devfile_event_deliver(struct devfile_file *df, u32 kind, u64 value)
{
	switch (kind) {
	case VIRTIO_DEVFILE_EVENT_READY:
		wake_up_interruptible_poll(&df->wait, (__force __poll_t)value & DEVFILE_POLL_MASK);
		break;
	case VIRTIO_DEVFILE_EVENT_SIGIO:
		kill_fasync(&df->fasync, SIGIO, value);
		break;
	}
}

static void devfile_event_handle(struct devfile_device *dev,
				 const struct virtio_devfile_event *event)
{
	struct devfile_file *df;
	unsigned long flags;

	trace_devfile_event(dev, event);
	if (le32_to_cpu(event->kind) == VIRTIO_DEVFILE_EVENT_START_OVER) {
		if (devfile_is_borrowed(dev->vdev))
			devfile_epoch_end(&dev->epoch);
		return;
	}
	xa_lock_irqsave(&dev->files, flags);
	df = xa_load(&dev->files, le32_to_cpu(event->handle));
	if (df)
		devfile_event_deliver(df, le32_to_cpu(event->kind), le64_to_cpu(event->value));
	xa_unlock_irqrestore(&dev->files, flags);
}

void devfile_events_interrupt(struct virtqueue *vq)
{
	DECLARE_BITMAP(taken, DEVFILE_EVENT_BUFFERS) = {};
	struct devfile_device *dev = vq->vdev->priv;
	struct virtio_devfile_event *event;
	unsigned int i, len;

	while ((event = virtqueue_get_buf(vq, &len))) {
		if (devfile_event_is_valid(event, len))
			devfile_event_handle(dev, event);
		__set_bit(event - dev->events, taken);
	}
	/*
	 * Return the buffers only now, so that a flood of events cannot keep the loop above
	 * going.
	 */
	for_each_set_bit(i, taken, DEVFILE_EVENT_BUFFERS)
		devfile_event_post(vq, &dev->events[i]);
	virtqueue_kick(vq);
}

/* Wakes the waiters of every file. Call once new calls fail, so that the waiters see the error. */
void devfile_events_hang_up(struct devfile_device *dev)
{
	struct devfile_file *df;
	unsigned long handle;

	xa_lock_irq(&dev->files);
	xa_for_each(&dev->files, handle, df) {
		wake_up_interruptible_all(&df->wait);
		kill_fasync(&df->fasync, SIGIO, POLL_HUP);
	}
	xa_unlock_irq(&dev->files);
}
