// SPDX-License-Identifier: GPL-2.0
/* The shims for cameras and other V4L2 devices: /dev/videoN, /dev/v4l-subdevN and the like. */
#include <linux/slab.h>
#include <media/v4l2-dev.h>
#include <media/v4l2-device.h>

#include "../sysfs/shim.h"

/* Lives until the video device's last reference goes; holds a reference to identity->entry. */
struct devfile_v4l2 {
	struct v4l2_device v4l2;
	struct video_device video;
	struct devfile_identity *identity;
};

static int devfile_v4l2_open(struct file *file)
{
	struct devfile_v4l2 *dv = container_of(video_devdata(file), struct devfile_v4l2, video);

	/*
	 * Hand the reference that v4l2_open() has taken to the core, since v4l2_release() will
	 * not run.
	 */
	return devfile_identity_open(dv->identity, file, &dv->video.dev);
}

/* Never called, but later kernels refuse to register a device without a release function. */
static int devfile_v4l2_release(struct file *file)
{
	return 0;
}

static const struct v4l2_file_operations devfile_v4l2_fops = {
	.owner = THIS_MODULE,
	.open = devfile_v4l2_open,
	.release = devfile_v4l2_release,
};

static void devfile_v4l2_free(struct video_device *video)
{
	struct devfile_v4l2 *dv = container_of(video, struct devfile_v4l2, video);

	v4l2_device_unregister(&dv->v4l2);
	put_device(dv->identity->entry);
	kfree(dv);
}

static int devfile_v4l2_register(struct devfile_identity *identity, enum vfl_devnode_type type)
{
	struct devfile_v4l2 *dv = kzalloc(sizeof(*dv), GFP_KERNEL);
	int err;

	if (!dv)
		return -ENOMEM;
	strscpy(dv->v4l2.name, dev_name(identity->entry));
	err = v4l2_device_register(NULL, &dv->v4l2);
	if (err) {
		kfree(dv);
		return err;
	}
	dv->identity = identity;
	get_device(identity->entry);
	devfile_identity_text(identity, "name", dv->video.name, sizeof(dv->video.name));
	dv->video.dev_parent = identity->parent;
	dv->video.v4l2_dev = &dv->v4l2;
	dv->video.fops = &devfile_v4l2_fops;
	dv->video.release = devfile_v4l2_free;
	/* Required, but never shown: VIDIOC_QUERYCAP goes to the real driver. */
	dv->video.device_caps = V4L2_CAP_VIDEO_CAPTURE;
	/*
	 * Later kernels warn at open without this flag, though their V4L2 code never sees our
	 * files.
	 */
	set_bit(V4L2_FL_USES_V4L2_FH, &dv->video.flags);
	/*
	 * Hold back the uevent: registering sets an index, which udev must not read before it is
	 * corrected.
	 */
	dev_set_uevent_suppress(&dv->video.dev, true);

	err = video_register_device(&dv->video, type, -1);
	if (err) {
		devfile_v4l2_free(&dv->video);
		return err;
	}
	dv->video.index = devfile_identity_number(identity, "index", 10, U8_MAX);
	identity->dev = &dv->video.dev;
	identity->data = dv;
	return 0;
}

/* All these types have the same ioctls, and so one spec. Only the node's name tells them apart. */
static int devfile_v4l2_add(struct devfile_identity *identity)
{
	static const struct {
		const char *prefix;
		enum vfl_devnode_type type;
	} others[] = {
		{ "vbi", VFL_TYPE_VBI },
		{ "radio", VFL_TYPE_RADIO },
		{ "swradio", VFL_TYPE_SDR },
		{ "v4l-touch", VFL_TYPE_TOUCH },
	};
	unsigned int i;

	for (i = 0; i < ARRAY_SIZE(others); i++)
		if (strstarts(identity->source, others[i].prefix))
			return devfile_v4l2_register(identity, others[i].type);
	return devfile_v4l2_register(identity, VFL_TYPE_VIDEO);
}

static int devfile_subdev_add(struct devfile_identity *identity)
{
	return devfile_v4l2_register(identity, VFL_TYPE_SUBDEV);
}

static void devfile_v4l2_remove(struct devfile_identity *identity)
{
	struct devfile_v4l2 *dv = identity->data;

	video_unregister_device(&dv->video);
}

static struct devfile_shim devfile_v4l2_shim = {
	.name = "v4l2",
	.add = devfile_v4l2_add,
	.remove = devfile_v4l2_remove,
};

static struct devfile_shim devfile_subdev_shim = {
	.name = "v4l2_subdev",
	.add = devfile_subdev_add,
	.remove = devfile_v4l2_remove,
};

static int __init devfile_v4l2_init(void)
{
	int err = devfile_shim_register(&devfile_v4l2_shim);

	if (err)
		return err;
	err = devfile_shim_register(&devfile_subdev_shim);
	if (err)
		devfile_shim_unregister(&devfile_v4l2_shim);
	return err;
}
module_init(devfile_v4l2_init);

static void __exit devfile_v4l2_exit(void)
{
	devfile_shim_unregister(&devfile_subdev_shim);
	devfile_shim_unregister(&devfile_v4l2_shim);
}
module_exit(devfile_v4l2_exit);

MODULE_ALIAS_DEVFILE_SHIM("v4l2");
MODULE_ALIAS_DEVFILE_SHIM("v4l2_subdev");
MODULE_DESCRIPTION("virtio-devfile shim for video devices");
MODULE_LICENSE("GPL");
