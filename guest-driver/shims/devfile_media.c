// SPDX-License-Identifier: GPL-2.0
/* The shim for media controllers: /dev/mediaN. It overrides the cdev of an empty media device. */
#include <linux/slab.h>
#include <media/media-device.h>

#include "../sysfs/shim.h"

static void devfile_media_remove(struct devfile_identity *identity)
{
	struct media_device *media = identity->data;

	media_device_unregister(media);
	media_device_cleanup(media);
	kfree(media);
}

static int devfile_media_add(struct devfile_identity *identity)
{
	struct media_device *media = kzalloc(sizeof(*media), GFP_KERNEL);
	int err;

	if (!media)
		return -ENOMEM;
	identity->data = media;
	media->dev = identity->parent;
	devfile_identity_text(identity, "model", media->model, sizeof(media->model));
	media_device_init(media);

	err = media_device_register(media);
	if (!err) {
		identity->dev = &media->devnode->dev;
		err = devfile_identity_override(identity, identity->dev->devt, THIS_MODULE);
	}
	if (err)
		devfile_media_remove(identity);
	return err;
}

static struct devfile_shim devfile_media_shim = {
	.name = "media",
	.add = devfile_media_add,
	.remove = devfile_media_remove,
};
module_driver(devfile_media_shim, devfile_shim_register, devfile_shim_unregister);

MODULE_ALIAS_DEVFILE_SHIM("media");
MODULE_DESCRIPTION("virtio-devfile shim for media controllers");
MODULE_LICENSE("GPL");
