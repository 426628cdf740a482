// SPDX-License-Identifier: GPL-2.0
/*
 * Takes over a disk that is really ours. An unpatched QEMU has no device for us, so the daemon
 * serves its vhost-user-blk device, and gives our magic number as the block size.
 *
 * The driver must not match disks by their id: even a probe that refuses a real disk would leave
 * it with our features negotiated. So each disk of ours gets a private id instead.
 */
#include <linux/module.h>
#include <linux/virtio_blk.h>
#include <linux/virtio_ids.h>

#include "driver.h"

/* Has udev load this module when there is a disk to look at, without matching any. */
MODULE_ALIAS("virtio:d00000002v*");

/* Only reads, so it does not disturb a real disk's driver. */
static bool devfile_is_our_disk(struct virtio_device *vdev)
{
	const u64 needed = BIT_ULL(VIRTIO_F_VERSION_1) | BIT_ULL(VIRTIO_BLK_F_BLK_SIZE);
	__le32 block_size;

	if (vdev->id.device != VIRTIO_ID_BLOCK || !vdev->config->get ||
	    (vdev->config->get_features(vdev) & needed) != needed)
		return false;
	vdev->config->get(vdev, offsetof(struct virtio_blk_config, blk_size), &block_size,
			  sizeof(block_size));
	return le32_to_cpu(block_size) == VIRTIO_DEVFILE_MAGIC;
}

static int devfile_bus_event(struct notifier_block *block, unsigned long action, void *device)
{
	struct virtio_device *vdev = dev_to_virtio(device);

	if (action == BUS_NOTIFY_ADD_DEVICE && devfile_is_our_disk(vdev)) {
		/* No driver has been tried on the device yet. */
		vdev->id.device = DEVFILE_BORROWED_DISK_ID;
	} else if (action == BUS_NOTIFY_BIND_DRIVER && devfile_is_borrowed(vdev)) {
		/*
		 * A probe is about to begin. If virtio_blk has tried before, its failure has left its
		 * features negotiated, and QEMU would ignore ours.
		 */
		virtio_reset_device(vdev);
		virtio_add_status(vdev, VIRTIO_CONFIG_S_ACKNOWLEDGE);
	}
	return NOTIFY_DONE;
}

static struct notifier_block devfile_disk_notifier = {
	.notifier_call = devfile_bus_event,
};

/* Runs for each device that was there before the module. */
static int devfile_take_disk(struct device *device, void *unused)
{
	struct virtio_device *vdev = dev_to_virtio(device);
	bool is_ours;

	/* The lock keeps a driver's probe from reading the features at the same time. */
	device_lock(device);
	is_ours = device_is_registered(device) && !device->driver && devfile_is_our_disk(vdev);
	if (is_ours)
		vdev->id.device = DEVFILE_BORROWED_DISK_ID;
	device_unlock(device);
	if (is_ours && device_attach(device) <= 0)
		dev_err(device, "cannot take over the disk that stands for virtio-devfile\n");
	return 0;
}

/* Call once the driver is registered. */
int devfile_borrow_init(struct virtio_driver *driver)
{
	int err = bus_register_notifier(driver->driver.bus, &devfile_disk_notifier);

	if (!err)
		bus_for_each_dev(driver->driver.bus, NULL, NULL, devfile_take_disk);
	return err;
}

/* A disk keeps its private id, under which the module finds it when it is loaded again. */
void devfile_borrow_exit(struct virtio_driver *driver)
{
	bus_unregister_notifier(driver->driver.bus, &devfile_disk_notifier);
}

unsigned int devfile_borrowed_num_queues(struct virtio_device *vdev)
{
	if (!virtio_has_feature(vdev, VIRTIO_BLK_F_MQ))
		return 1;
	return virtio_cread16(vdev, offsetof(struct virtio_blk_config, num_queues));
}
