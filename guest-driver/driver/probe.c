// SPDX-License-Identifier: GPL-2.0
/* The virtio driver: probe, remove and power management. */
#include <linux/module.h>

#include "../mm/revoke.h"
#include "../node/user_mem.h"
#include "../sysfs/sysfs.h"
#include "driver.h"

/*
 * One descriptor each for a request and a reply, and two for data that straddles a page boundary.
 */
#define DEVFILE_MIN_QUEUE_SIZE	4

static struct virtio_device_id devfile_ids[] = {
	{ VIRTIO_DEVFILE_DEFAULT_ID, VIRTIO_DEV_ANY_ID },
	{ VIRTIO_DEVFILE_DEFAULT_ID | DEVFILE_BORROWED, VIRTIO_DEV_ANY_ID },
	{}
};
MODULE_DEVICE_TABLE(virtio, devfile_ids);
module_param_named(virtio_id, devfile_ids[0].device, uint, 0444);
MODULE_PARM_DESC(virtio_id, "The virtio device id to bind to");

static struct workqueue_struct *devfile_epoch_wq;

static int devfile_find_queues(struct devfile_device *dev)
{
	struct virtqueue_info info[VIRTIO_DEVFILE_MAX_QUEUES] = {
		[VIRTIO_DEVFILE_QUEUE_CONTROL] = { "control", devfile_queue_interrupt },
		[VIRTIO_DEVFILE_QUEUE_EVENT] = { "event", devfile_events_interrupt },
	};
	struct virtqueue *vqs[VIRTIO_DEVFILE_MAX_QUEUES];
	unsigned int i, count, shortest = UINT_MAX;
	int err;

	if (devfile_is_borrowed(dev->vdev))
		count = devfile_borrowed_num_queues(dev->vdev);
	else
		count = devfile_config_read(dev->vdev, num_queues);
	if (count <= VIRTIO_DEVFILE_QUEUE_REQUEST || count > VIRTIO_DEVFILE_MAX_QUEUES) {
		dev_err(&dev->vdev->dev, "has %u queues: give it 1 to %u request queues\n", count,
			VIRTIO_DEVFILE_MAX_QUEUES - VIRTIO_DEVFILE_QUEUE_REQUEST);
		return -EINVAL;
	}
	for (i = 0; i < count; i++)
		devfile_queue_init(&dev->queues[i]);
	for (i = VIRTIO_DEVFILE_QUEUE_REQUEST; i < count; i++) {
		info[i].name = "request";
		info[i].callback = devfile_queue_interrupt;
	}

	err = virtio_find_vqs(dev->vdev, count, vqs, info, NULL);
	if (err)
		return err;
	for (i = 0; i < count; i++) {
		dev->queues[i].vq = vqs[i];
		dev->queues[i].size = virtqueue_get_vring_size(vqs[i]);
		if (i != VIRTIO_DEVFILE_QUEUE_EVENT)
			shortest = min(shortest, dev->queues[i].size);
	}
	if (shortest < DEVFILE_MIN_QUEUE_SIZE) {
		dev_err(&dev->vdev->dev, "its queues are too short: give them at least %u entries\n",
			DEVFILE_MIN_QUEUE_SIZE);
		dev->vdev->config->del_vqs(dev->vdev);
		return -EINVAL;
	}
	/* Virtio allows no chain to be longer than its queue. */
	dev->max_segments = shortest - 2;
	dev->nr_queues = count;
	return 0;
}

static int devfile_probe(struct virtio_device *vdev)
{
	struct devfile_device *dev = devfile_device_alloc(vdev);
	struct virtqueue *events;
	int err;

	if (!dev)
		return -ENOMEM;
	dev->release = devfile_orphans_free;
	INIT_DELAYED_WORK(&dev->control_work, devfile_control_work);
	devfile_revoke_init(&dev->windows);
	vdev->priv = dev;
	err = devfile_epoch_init(&dev->epoch, vdev, devfile_epoch_wq, VIRTIO_DEVFILE_MAGIC,
				 VIRTIO_DEVFILE_F_GUEST);
	if (err)
		goto err_put;
	err = devfile_find_queues(dev);
	if (err)
		goto err_epoch;

	events = dev->queues[VIRTIO_DEVFILE_QUEUE_EVENT].vq;
	if (dev->epoch.up)
		devfile_events_fill(dev, events);
	virtio_device_ready(vdev);
	devfile_epoch_check(&dev->epoch);
	if (dev->epoch.up) {
		virtqueue_notify(events);
		queue_delayed_work(devfile_wq, &dev->control_work, 0);
	}
	return 0;

err_epoch:
	devfile_epoch_exit(&dev->epoch);
err_put:
	devfile_device_put(dev);
	return err;
}

/* Ends every use of the device, without waiting for the back end. */
static void devfile_stop(struct devfile_device *dev)
{
	unsigned int i;

	if (dev->stopped)
		return;
	dev->stopped = true;

	devfile_windows_revoke(&dev->windows);
	devfile_admission_close(&dev->admission);
	devfile_slots_close(&dev->control_slots);
	devfile_slots_close(&dev->revoked_slots);
	devfile_slots_close(&dev->request_slots);
	for (i = 0; i < dev->nr_queues; i++)
		if (i != VIRTIO_DEVFILE_QUEUE_EVENT)
			devfile_queue_close(&dev->queues[i]);
	/* Wait for kicks, which are sent under RCU and outside the queues' locks. */
	synchronize_rcu();

	devfile_reset(dev->vdev);
	for (i = 0; i < dev->nr_queues; i++)
		if (i != VIRTIO_DEVFILE_QUEUE_EVENT)
			devfile_queue_fail_all(&dev->queues[i]);
	dev->vdev->config->del_vqs(dev->vdev);
	devfile_events_hang_up(dev);
}

static void devfile_remove(struct virtio_device *vdev)
{
	struct devfile_device *dev = vdev->priv;
	struct devfile_node *node, *next;

	/* Stopping also fails any call that the control work is waiting for. */
	devfile_stop(dev);
	/* Reset again, since a restore after a freeze sets the device's status once more. */
	virtio_reset_device(vdev);
	disable_delayed_work_sync(&dev->control_work);
	disable_delayed_work_sync(&dev->windows.revoked_work);
	disable_work_sync(&dev->windows.state_work);
	mutex_lock(&dev->nodes_lock);
	list_for_each_entry_safe(node, next, &dev->nodes, device_link)
		devfile_node_remove(node);
	mutex_unlock(&dev->nodes_lock);
	devfile_epoch_exit(&dev->epoch);
	devfile_device_put(dev);
}

static void devfile_config_changed(struct virtio_device *vdev)
{
	struct devfile_device *dev = vdev->priv;

	devfile_epoch_check(&dev->epoch);
	queue_work(devfile_wq, &dev->windows.state_work);
}

/*
 * The transport calls freeze and restore around a reset of the device: for hibernation, and for a
 * suspend if the device lacks No_Soft_Reset. The reset closes the real files, so programs see a
 * replug.
 */
static int devfile_freeze(struct virtio_device *vdev)
{
	devfile_stop(vdev->priv);
	return 0;
}

static int devfile_restore(struct virtio_device *vdev)
{
	struct devfile_device *dev = vdev->priv;

	devfile_epoch_end(&dev->epoch);
	return 0;
}

/* Waking from S3 resets the whole machine, even if the device has No_Soft_Reset. */
static int devfile_resume(struct device *device)
{
	struct virtio_device *vdev = dev_to_virtio(device);
	struct devfile_device *dev = vdev->priv;

	if (!(vdev->config->get_status(vdev) & VIRTIO_CONFIG_S_DRIVER_OK))
		devfile_epoch_end(&dev->epoch);
	return 0;
}

static const struct dev_pm_ops devfile_pm_ops = {
	.resume = devfile_resume,
};

static const unsigned int devfile_features[] = {
	VIRTIO_DEVFILE_F_GUEST,
	VIRTIO_DEVFILE_F_WINDOW_STATE,
	VIRTIO_BLK_F_MQ,	/* for a borrowed disk */
};

static struct virtio_driver devfile_driver = {
	.driver.name = KBUILD_MODNAME,
	.driver.pm = &devfile_pm_ops,
	.id_table = devfile_ids,
	.feature_table = devfile_features,
	.feature_table_size = ARRAY_SIZE(devfile_features),
	.probe = devfile_probe,
	.remove = devfile_remove,
	.config_changed = devfile_config_changed,
	.freeze = devfile_freeze,
	.restore = devfile_restore,
};

static struct devfile_borrower devfile_borrower = {
	.driver = &devfile_driver,
	.magic = VIRTIO_DEVFILE_MAGIC,
	.id = VIRTIO_DEVFILE_DEFAULT_ID | DEVFILE_BORROWED,
};

static void devfile_driver_unregister(void)
{
	unregister_virtio_driver(&devfile_driver);
	/* The destructor of a WATCH call may still be queueing work on devfile_epoch_wq. */
	flush_workqueue(devfile_wq);
	destroy_workqueue(devfile_epoch_wq);
}

int __init devfile_driver_init(void)
{
	int err;

	devfile_epoch_wq = devfile_epoch_alloc_workqueue();
	if (!devfile_epoch_wq)
		return -ENOMEM;
	err = register_virtio_driver(&devfile_driver);
	if (err) {
		destroy_workqueue(devfile_epoch_wq);
		return err;
	}
	err = devfile_borrow_init(&devfile_borrower);
	if (err)
		devfile_driver_unregister();
	return err;
}

void devfile_driver_exit(void)
{
	devfile_borrow_exit(&devfile_borrower);
	devfile_driver_unregister();
}
