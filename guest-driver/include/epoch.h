/* SPDX-License-Identifier: GPL-2.0 */
/*
 * Config space and epochs, shared by virtio_devfile.ko and virtio_devfile_link.ko. The epoch is a
 * number in config space that changes when the back end starts afresh. A binding of driver and
 * device lasts for one epoch, so recovery is an ordinary remove and probe. A borrowed disk has no
 * such number: there the back end ends the epoch through a queue.
 */
#ifndef _DEVFILE_EPOCH_H
#define _DEVFILE_EPOCH_H

#include <linux/sched.h>
#include <linux/slab.h>
#include <linux/virtio.h>
#include <linux/virtio_config.h>
#include <linux/virtio_devfile.h>
#include <linux/virtio_ring.h>
#include <linux/workqueue.h>

#include "borrow.h"

/* Keeps a back end that fails at once from causing a tight loop. */
#define DEVFILE_REPROBE_DELAY	(HZ / 5)

/* Allocated separately from the binding, because the reprobe frees the binding. */
struct devfile_reprobe {
	struct work_struct work;
	struct device *dev;
	unsigned long due;
};

/**
 * struct devfile_epoch - watches for the end of a binding's epoch
 * @vdev: the device
 * @wq: from devfile_epoch_alloc_workqueue()
 * @ending: optional; called a moment before the binding is removed
 * @number: the epoch at probe
 * @up: a back end is connected in this epoch
 * @check: compares @number with config space; a work item, because an interrupt handler may not
 *	read config space
 * @reprobe: taken with xchg() by whoever ends the epoch
 *
 * The other fields are constant.
 */
struct devfile_epoch {
	struct virtio_device *vdev;
	struct workqueue_struct *wq;
	void (*ending)(struct devfile_epoch *epoch);
	u32 number;
	bool up;
	struct work_struct check;
	struct devfile_reprobe *reprobe;
};

#define devfile_config_read(vdev, field) ({					\
	u32 __value;								\
	virtio_cread_le(vdev, struct virtio_devfile_config, field, &__value);	\
	__value;								\
})

/*
 * The workqueue is ordered, so that devices get their old numbers back, and freezable, so that no
 * device is probed during suspend. Destroy it after the driver has been unregistered.
 */
static inline struct workqueue_struct *devfile_epoch_alloc_workqueue(void)
{
	return alloc_ordered_workqueue(KBUILD_MODNAME "_epoch", WQ_FREEZABLE);
}

static inline void devfile_reprobe_work(struct work_struct *work)
{
	struct devfile_reprobe *reprobe = container_of(work, struct devfile_reprobe, work);
	long delay = reprobe->due - jiffies;
	struct device *dev = reprobe->dev;

	if (delay > 0)
		schedule_timeout_idle(delay);
	/* Do not rebind a device that has been unbound in the meantime. */
	if (READ_ONCE(dev->driver) && device_reprobe(dev))
		dev_err(dev, "cannot start over: bind the driver again\n");
	put_device(dev);
	kfree(reprobe);
}

/* Schedules the reprobe. Safe at any time and in any context; later calls do nothing. */
static inline void devfile_epoch_end(struct devfile_epoch *epoch)
{
	struct devfile_reprobe *reprobe = xchg(&epoch->reprobe, NULL);

	if (!reprobe)
		return;
	if (epoch->ending)
		epoch->ending(epoch);
	reprobe->dev = get_device(&epoch->vdev->dev);
	reprobe->due = jiffies + DEVFILE_REPROBE_DELAY;
	queue_work(epoch->wq, &reprobe->work);
}

static inline void devfile_epoch_check_work(struct work_struct *work)
{
	struct devfile_epoch *epoch = container_of(work, struct devfile_epoch, check);

	if (devfile_config_read(epoch->vdev, epoch) != epoch->number)
		devfile_epoch_end(epoch);
}

/* Call after DRIVER_OK, and at each config interrupt. */
static inline void devfile_epoch_check(struct devfile_epoch *epoch)
{
	if (!devfile_is_borrowed(epoch->vdev))
		queue_work(epoch->wq, &epoch->check);
}

/* Call before DRIVER_OK. Checks the magic number, since another type of device may use our id. */
static inline int devfile_epoch_init(struct devfile_epoch *epoch, struct virtio_device *vdev,
				     struct workqueue_struct *wq, u32 magic, unsigned int feature)
{
	bool borrowed = devfile_is_borrowed(vdev);

	if (!virtio_has_feature(vdev, VIRTIO_F_VERSION_1) || !vdev->config->get ||
	    (!borrowed && devfile_config_read(vdev, magic) != magic)) {
		dev_info(&vdev->dev, "wrong magic number: set virtio_id to the id that QEMU uses\n");
		return -ENODEV;
	}
	if ((!borrowed && !virtio_has_feature(vdev, feature)) ||
	    !virtio_has_feature(vdev, VIRTIO_RING_F_INDIRECT_DESC)) {
		dev_err(&vdev->dev, "a required feature is missing: check the device's socket and options\n");
		return -ENODEV;
	}

	epoch->reprobe = kzalloc(sizeof(*epoch->reprobe), GFP_KERNEL);
	if (!epoch->reprobe)
		return -ENOMEM;
	INIT_WORK(&epoch->reprobe->work, devfile_reprobe_work);
	INIT_WORK(&epoch->check, devfile_epoch_check_work);
	epoch->vdev = vdev;
	epoch->wq = wq;
	if (borrowed) {
		/* Requests wait in the queues until a back end is there. */
		epoch->up = true;
		return 0;
	}
	/*
	 * Read the epoch before the state, so that a change between the reads shows as a new
	 * epoch.
	 */
	epoch->number = devfile_config_read(vdev, epoch);
	epoch->up = devfile_config_read(vdev, state) == VIRTIO_DEVFILE_STATE_UP;
	return 0;
}

static inline void devfile_epoch_exit(struct devfile_epoch *epoch)
{
	disable_work_sync(&epoch->check);
	kfree(xchg(&epoch->reprobe, NULL));
}

/* On return the device no longer uses its buffers, and no virtqueue callback is running. */
static inline void devfile_reset(struct virtio_device *vdev)
{
	virtio_break_device(vdev);
	virtio_synchronize_cbs(vdev);
	virtio_reset_device(vdev);
}

#endif /* _DEVFILE_EPOCH_H */
