// SPDX-License-Identifier: GPL-2.0
/* Allocates and frees the state that the driver keeps for each virtio device. */
#include "device.h"

struct workqueue_struct *devfile_wq;

/* The caller sets @release and the work functions, which belong to higher layers. */
struct devfile_device *devfile_device_alloc(struct virtio_device *vdev)
{
	struct devfile_device *dev = kzalloc(sizeof(*dev), GFP_KERNEL);

	if (!dev)
		return NULL;
	if (devfile_windows_init(&dev->windows, vdev)) {
		kfree(dev);
		return NULL;
	}
	kref_init(&dev->kref);
	get_device(&vdev->dev);
	dev->vdev = vdev;
	mutex_init(&dev->nodes_lock);
	INIT_LIST_HEAD(&dev->nodes);
	xa_init_flags(&dev->files, XA_FLAGS_ALLOC1 | XA_FLAGS_LOCK_IRQ);
	init_rwsem(&dev->peers_lock);
	INIT_LIST_HEAD(&dev->peers);
	devfile_fd_specs_init(&dev->fd_specs);
	mutex_init(&dev->clocks.lock);
	/* Start with one slot, for HELLO. Its reply says how many more there are. */
	devfile_slots_init(&dev->control_slots, 1);
	devfile_slots_init(&dev->revoked_slots, 1);
	devfile_slots_init(&dev->request_slots, 0);
	devfile_admission_init(&dev->admission);
	dev->max_spool = -1;
	return dev;
}

static void devfile_device_free(struct kref *kref)
{
	struct devfile_device *dev = container_of(kref, struct devfile_device, kref);

	dev->release(dev);
	devfile_fd_specs_exit(&dev->fd_specs);
	xa_destroy(&dev->files);
	put_device(&dev->vdev->dev);
	devfile_windows_exit(&dev->windows);
	kfree(dev);
}

/* May sleep. */
void devfile_device_put(struct devfile_device *dev)
{
	kref_put(&dev->kref, devfile_device_free);
}
