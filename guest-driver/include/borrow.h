/* SPDX-License-Identifier: GPL-2.0 */
/*
 * Takes over a disk that is really ours; shared by virtio_devfile.ko and virtio_devfile_link.ko.
 * An unpatched QEMU has no device for us, so the daemon serves its vhost-user-blk device, and
 * gives a magic number as the block size.
 *
 * A driver must not match disks by their id: even a probe that refuses a real disk would leave
 * it with our features negotiated. So each disk of ours gets a private id instead.
 */
#ifndef _DEVFILE_BORROW_H
#define _DEVFILE_BORROW_H

#include <linux/virtio.h>
#include <linux/virtio_blk.h>
#include <linux/virtio_config.h>
#include <linux/virtio_ids.h>

/* Set in a borrowed disk's private id, which is thus too large for a PCI device to have. */
#define DEVFILE_BORROWED	0x10000

/**
 * struct devfile_borrower - gives one driver the disks that are its own
 * @driver: must accept VIRTIO_BLK_F_MQ and not VIRTIO_BLK_F_BLK_SIZE, which is how the daemon
 *	tells it from a disk's driver
 * @magic: the block size of those disks
 * @id: the id that they get, which @driver matches
 * @notifier: on the virtio bus
 */
struct devfile_borrower {
	struct virtio_driver *driver;
	u32 magic;
	u32 id;
	struct notifier_block notifier;
};

/* Such a device has a disk's config space, and no windows. */
static inline bool devfile_is_borrowed(const struct virtio_device *vdev)
{
	return vdev->id.device & DEVFILE_BORROWED;
}

static inline unsigned int devfile_borrowed_num_queues(struct virtio_device *vdev)
{
	if (!virtio_has_feature(vdev, VIRTIO_BLK_F_MQ))
		return 1;
	return virtio_cread16(vdev, offsetof(struct virtio_blk_config, num_queues));
}

/*
 * Returns whether the device is the borrower's. Any other device is only read. The caller must hold
 * the device's lock, which keeps a driver's probe from reading the features at the same time.
 */
static inline bool devfile_borrow(struct devfile_borrower *borrower, struct virtio_device *vdev)
{
	const u64 needed = BIT_ULL(VIRTIO_F_VERSION_1) | BIT_ULL(VIRTIO_BLK_F_BLK_SIZE);
	__le32 block_size;

	if (vdev->id.device != VIRTIO_ID_BLOCK || !vdev->config->get ||
	    (devfile_offered_features(vdev) & needed) != needed)
		return false;
	vdev->config->get(vdev, offsetof(struct virtio_blk_config, blk_size), &block_size,
			  sizeof(block_size));
	if (le32_to_cpu(block_size) != borrower->magic)
		return false;
	vdev->id.device = borrower->id;
	return true;
}

static inline int devfile_borrow_notify(struct notifier_block *notifier, unsigned long action,
					void *device)
{
	struct devfile_borrower *borrower = container_of(notifier, typeof(*borrower), notifier);
	struct virtio_device *vdev = dev_to_virtio(device);

	if (action == BUS_NOTIFY_ADD_DEVICE && device_trylock(device)) {
		if (!vdev->dev.driver)
			devfile_borrow(borrower, vdev);
		device_unlock(device);
	} else if (action == BUS_NOTIFY_DRIVER_NOT_BOUND) {
		/* Another driver's probe had the lock when the device was added, and has failed. */
		devfile_borrow(borrower, vdev);
	} else if (action == BUS_NOTIFY_BIND_DRIVER && vdev->id.device == borrower->id) {
		/*
		 * A probe is about to begin. If virtio_blk has tried before, its failure has left
		 * its features negotiated, and QEMU would ignore ours.
		 */
		virtio_reset_device(vdev);
		virtio_add_status(vdev, VIRTIO_CONFIG_S_ACKNOWLEDGE);
	}
	return NOTIFY_DONE;
}

/* Runs for each device that was there before the module. */
static inline int devfile_borrow_existing(struct device *device, void *borrower)
{
	bool is_ours;

	device_lock(device);
	is_ours = device_is_registered(device) && !device->driver &&
		  devfile_borrow(borrower, dev_to_virtio(device));
	device_unlock(device);
	if (is_ours && device_attach(device) <= 0)
		dev_err(device, KBUILD_MODNAME " cannot take over its disk\n");
	return 0;
}

/* Call once the driver is registered. */
static inline int devfile_borrow_init(struct devfile_borrower *borrower)
{
	int err;

	borrower->notifier.notifier_call = devfile_borrow_notify;
	err = bus_register_notifier(borrower->driver->driver.bus, &borrower->notifier);
	if (!err)
		bus_for_each_dev(borrower->driver->driver.bus, NULL, borrower,
				 devfile_borrow_existing);
	return err;
}

/* A disk keeps its private id, under which the module finds it when it is loaded again. */
static inline void devfile_borrow_exit(struct devfile_borrower *borrower)
{
	bus_unregister_notifier(borrower->driver->driver.bus, &borrower->notifier);
}

#endif /* _DEVFILE_BORROW_H */
