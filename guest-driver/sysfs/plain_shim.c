// SPDX-License-Identifier: GPL-2.0
/*
 * The built-in shim, for nodes that have no other: /dev/devfile/NAME. In sysfs such nodes are
 * named plainN, so that the back end cannot pick a name that udev rules match.
 */
#include <linux/idr.h>
#include <linux/slab.h>

#include "sysfs.h"

#define DEVFILE_PLAIN_MINORS	4096

static dev_t devfile_plain_first;
static struct cdev *devfile_plain_cdev;
static DEFINE_IDA(devfile_plain_minors);

static char *devfile_plain_devnode(IF_HAS(CONST_CLASS_CALLBACKS, const) struct device *dev,
				   umode_t *mode)
{
	const struct devfile_node *node = dev_get_drvdata(dev);

	return kasprintf(GFP_KERNEL, DEVFILE_DIRECTORY "%s", node->name);
}

static IF_HAS(CONST_CLASS, const) struct class devfile_plain_class = {
	.name = "devfile_plain",
	.devnode = devfile_plain_devnode,
};

static int devfile_plain_add(struct devfile_identity *identity)
{
	struct devfile_node *node = container_of(identity, struct devfile_node, identity);
	int err, minor = ida_alloc_max(&devfile_plain_minors, DEVFILE_PLAIN_MINORS - 1, GFP_KERNEL);
	dev_t devt = devfile_plain_first + minor;

	if (minor < 0)
		return minor;
	err = devfile_identity_route(identity, devt);
	if (!err) {
		identity->dev = device_create(&devfile_plain_class, identity->parent, devt, node,
					      "plain%d", minor);
		err = PTR_ERR_OR_ZERO(identity->dev);
	}
	if (err)
		ida_free(&devfile_plain_minors, minor);
	return err;
}

static void devfile_plain_remove(struct devfile_identity *identity)
{
	unsigned int minor = MINOR(identity->dev->devt);

	device_unregister(identity->dev);
	ida_free(&devfile_plain_minors, minor);
}

struct devfile_shim devfile_plain_shim = {
	.add = devfile_plain_add,
	.remove = devfile_plain_remove,
};

int __init devfile_plain_init(void)
{
	int err;

	err = alloc_chrdev_region(&devfile_plain_first, 0, DEVFILE_PLAIN_MINORS, "devfile");
	if (err)
		return err;
	devfile_plain_cdev = devfile_cdev_add(devfile_plain_first, DEVFILE_PLAIN_MINORS,
					      THIS_MODULE);
	err = PTR_ERR_OR_ZERO(devfile_plain_cdev);
	if (err)
		goto err_region;
	err = class_register(&devfile_plain_class);
	if (err)
		goto err_cdev;
	return 0;

err_cdev:
	cdev_del(devfile_plain_cdev);
err_region:
	unregister_chrdev_region(devfile_plain_first, DEVFILE_PLAIN_MINORS);
	return err;
}

void devfile_plain_exit(void)
{
	class_unregister(&devfile_plain_class);
	cdev_del(devfile_plain_cdev);
	unregister_chrdev_region(devfile_plain_first, DEVFILE_PLAIN_MINORS);
}
