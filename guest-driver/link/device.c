// SPDX-License-Identifier: GPL-2.0
/*
 * virtio_devfile_link.ko joins the engine in a driver VM to the relay on the host. See "The link"
 * in docs/internals/protocol.md. This file is its virtio driver: probe, remove and power
 * management.
 */
#include <linux/module.h>

#include "link.h"

#define LINK_QUEUES	(VIRTIO_DEVFILE_LINK_QUEUE_CHANNEL + VIRTIO_DEVFILE_LINK_CHANNELS)
/*
 * Room for three messages of two descriptors each, and for the arena's runs, in case an indirect
 * table cannot be allocated.
 */
#define LINK_MIN_SESSION_QUEUE	7

static struct virtio_device_id link_ids[] = {
	{ VIRTIO_DEVFILE_LINK_DEFAULT_ID, VIRTIO_DEV_ANY_ID },
	{ VIRTIO_DEVFILE_LINK_DEFAULT_ID | DEVFILE_BORROWED, VIRTIO_DEV_ANY_ID },
	{}
};
MODULE_DEVICE_TABLE(virtio, link_ids);
module_param_named(virtio_id, link_ids[0].device, uint, 0444);
MODULE_PARM_DESC(virtio_id, "The virtio device id to bind to");

struct workqueue_struct *link_wq;

static void link_device_free(struct kref *kref)
{
	kfree(container_of(kref, struct link_device, kref));
}

void link_device_put(struct link_device *link)
{
	kref_put(&link->kref, link_device_free);
}

/*
 * Tells the engine that the epoch is over, so that it can stop using the arena before that is
 * unmapped.
 */
static void link_epoch_ending(struct devfile_epoch *epoch)
{
	struct link_device *link = container_of(epoch, struct link_device, epoch);

	scoped_guard(spinlock_irqsave, &link->lock)
		link->ending = true;
	wake_up_all(&link->wait);
}

static struct link_device *link_device_alloc(void)
{
	struct link_device *link = kzalloc(sizeof(*link), GFP_KERNEL);
	unsigned int i;

	if (!link)
		return NULL;
	kref_init(&link->kref);
	spin_lock_init(&link->lock);
	init_waitqueue_head(&link->wait);
	init_rwsem(&link->map_lock);
	link->epoch.ending = link_epoch_ending;
	for (i = 0; i < VIRTIO_DEVFILE_LINK_DOORBELLS; i++) {
		link->doorbells[i].link = link;
		init_waitqueue_head(&link->doorbells[i].wait);
	}
	return link;
}

static int link_find_queues(struct link_device *link, struct virtio_device *vdev)
{
	struct virtqueue_info info[LINK_QUEUES] = {
		[VIRTIO_DEVFILE_LINK_QUEUE_SESSION] = { "session", link_session_interrupt },
		[VIRTIO_DEVFILE_LINK_QUEUE_DOORBELL ... VIRTIO_DEVFILE_LINK_QUEUE_CHANNEL - 1] = {
			"doorbell", link_doorbell_interrupt
		},
		[VIRTIO_DEVFILE_LINK_QUEUE_CHANNEL ... LINK_QUEUES - 1] = {
			"channel", link_channel_interrupt
		},
	};
	struct virtqueue *vqs[LINK_QUEUES];
	unsigned int i;
	int err;

	if (devfile_is_borrowed(vdev) && devfile_borrowed_num_queues(vdev) != LINK_QUEUES) {
		dev_err(&vdev->dev, "a link needs num-queues=%d\n", LINK_QUEUES);
		return -EINVAL;
	}
	err = virtio_find_vqs(vdev, LINK_QUEUES, vqs, info, NULL);
	if (err)
		return err;
	link->vq = vqs[VIRTIO_DEVFILE_LINK_QUEUE_SESSION];
	if (virtqueue_get_vring_size(link->vq) < LINK_MIN_SESSION_QUEUE) {
		dev_err(&vdev->dev, "its queues are too short: give them at least 8 entries\n");
		vdev->config->del_vqs(vdev);
		return -EINVAL;
	}
	for (i = 0; i < VIRTIO_DEVFILE_LINK_DOORBELLS; i++) {
		link->doorbells[i].vq = vqs[VIRTIO_DEVFILE_LINK_QUEUE_DOORBELL + i];
		if (link->epoch.up)
			link_doorbell_fill(&link->doorbells[i]);
	}
	for (i = VIRTIO_DEVFILE_LINK_QUEUE_CHANNEL; link->epoch.up && i < LINK_QUEUES; i++)
		link_channel_fill(vqs[i]);
	return 0;
}

/* Ends every use of the device, without waiting for the relay. */
static void link_stop(struct link_device *link, struct virtio_device *vdev)
{
	struct virtqueue *vq;
	unsigned int i;

	scoped_guard(spinlock_irqsave, &link->lock) {
		if (link->closed)
			return;
		link->ending = true;
		WRITE_ONCE(link->closed, true);
	}
	wake_up_all(&link->wait);
	for (i = 0; i < VIRTIO_DEVFILE_LINK_DOORBELLS; i++)
		wake_up_all(&link->doorbells[i].wait);
	link_node_revoke(link);
	/* Wait for writers of doorbells, which kick under RCU and without the lock. */
	synchronize_rcu();

	devfile_reset(vdev);
	/*
	 * The buffers are part of struct link_device, but detaching them frees their indirect
	 * tables.
	 */
	virtio_device_for_each_vq(vdev, vq)
		while (virtqueue_detach_unused_buf(vq))
			;
	vdev->config->del_vqs(vdev);
	link_arena_exit(&link->arena);
	link_session_after_reset(link);
}

static int link_probe(struct virtio_device *vdev)
{
	struct link_device *link = link_device_alloc();
	int err;

	if (!link)
		return -ENOMEM;
	vdev->priv = link;
	err = devfile_epoch_init(&link->epoch, vdev, link_wq, VIRTIO_DEVFILE_LINK_MAGIC,
				 VIRTIO_DEVFILE_F_LINK);
	if (err)
		goto err_put;
	err = link_arena_init(&link->arena, vdev);
	if (err)
		goto err_epoch;
	if (!devfile_is_borrowed(vdev))
		link->kvm_port = virtio_cread32(vdev, VIRTIO_DEVFILE_LINK_CONFIG_KVM_PORT);
	err = link_find_queues(link, vdev);
	if (err)
		goto err_arena;
	virtio_device_ready(vdev);
	devfile_epoch_check(&link->epoch);
	err = link_node_add(link);
	if (err)
		goto err_stop;
	return 0;

err_stop:
	link_stop(link, vdev);
err_arena:
	link_arena_exit(&link->arena);
err_epoch:
	devfile_epoch_exit(&link->epoch);
err_put:
	link_device_put(link);
	return err;
}

static void link_remove(struct virtio_device *vdev)
{
	struct link_device *link = vdev->priv;

	link_node_remove(link);
	link_stop(link, vdev);
	/* Reset again, since a restore after a freeze sets the device's status once more. */
	virtio_reset_device(vdev);
	devfile_epoch_exit(&link->epoch);
	link_device_put(link);
}

static void link_config_changed(struct virtio_device *vdev)
{
	struct link_device *link = vdev->priv;

	devfile_epoch_check(&link->epoch);
}

static int link_freeze(struct virtio_device *vdev)
{
	link_stop(vdev->priv, vdev);
	return 0;
}

static int link_restore(struct virtio_device *vdev)
{
	struct link_device *link = vdev->priv;

	devfile_epoch_end(&link->epoch);
	return 0;
}

static const unsigned int link_features[] = {
	VIRTIO_DEVFILE_F_LINK,
	VIRTIO_BLK_F_MQ,	/* for a borrowed disk */
};

static struct virtio_driver link_driver = {
	.driver.name = KBUILD_MODNAME,
	.id_table = link_ids,
	.feature_table = link_features,
	.feature_table_size = ARRAY_SIZE(link_features),
	.probe = link_probe,
	.remove = link_remove,
	.config_changed = link_config_changed,
	.freeze = link_freeze,
	.restore = link_restore,
};

static struct devfile_borrower link_borrower = {
	.driver = &link_driver,
	.magic = VIRTIO_DEVFILE_LINK_MAGIC,
	.id = VIRTIO_DEVFILE_LINK_DEFAULT_ID | DEVFILE_BORROWED,
};

static int __init link_init(void)
{
	int err;

	link_wq = devfile_epoch_alloc_workqueue();
	if (!link_wq)
		return -ENOMEM;
	err = register_virtio_driver(&link_driver);
	if (err)
		goto err_wq;
	err = devfile_borrow_init(&link_borrower);
	if (err)
		goto err_driver;
	return 0;

err_driver:
	unregister_virtio_driver(&link_driver);
err_wq:
	destroy_workqueue(link_wq);
	return err;
}

static void __exit link_exit(void)
{
	devfile_borrow_exit(&link_borrower);
	unregister_virtio_driver(&link_driver);
	destroy_workqueue(link_wq);
}

module_init(link_init);
module_exit(link_exit);
MODULE_DESCRIPTION("The driver VM's end of virtio-devfile");
MODULE_LICENSE("GPL");
