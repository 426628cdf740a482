// SPDX-License-Identifier: GPL-2.0
/*
 * The shim for SCSI generic nodes: /dev/sgN on sg's major, which programs check. The guest's own
 * "scsi" is a bus and its "scsi_generic" a class. This shim registers them the other way round,
 * so that both pairs can exist, and udev rules match either.
 */
#include <linux/idr.h>
#include <linux/major.h>
#include <linux/slab.h>

#include "../sysfs/shim.h"

/* Start high, since sg counts from 0, and has no way to reserve a number. */
#define DEVFILE_SG_FIRST	1024
#define DEVFILE_SCSI_MAX_TYPE	0x1f

static DEFINE_IDA(devfile_sg_minors);

static ssize_t type_show(struct device *dev, struct device_attribute *attr, char *buf)
{
	return sysfs_emit(buf, "%u\n", devfile_identity_number(dev_get_drvdata(dev), "device/type",
							       10, DEVFILE_SCSI_MAX_TYPE));
}
static DEVICE_ATTR_RO(type);

static ssize_t text_show(struct device *dev, struct device_attribute *attr, char *buf)
{
	char path[VIRTIO_DEVFILE_IDENTITY_PATH_SIZE], text[sizeof("0123456789abcdef")];

	snprintf(path, sizeof(path), "device/%s", attr->attr.name);
	devfile_identity_text(dev_get_drvdata(dev), path, text, sizeof(text));
	return sysfs_emit(buf, "%s\n", text);
}

static struct device_attribute dev_attr_vendor = __ATTR(vendor, 0444, text_show, NULL);
static struct device_attribute dev_attr_model = __ATTR(model, 0444, text_show, NULL);
static struct device_attribute dev_attr_rev = __ATTR(rev, 0444, text_show, NULL);

static struct attribute *devfile_scsi_attrs[] = {
	&dev_attr_type.attr, &dev_attr_vendor.attr, &dev_attr_model.attr, &dev_attr_rev.attr, NULL
};
ATTRIBUTE_GROUPS(devfile_scsi);

static IF_HAS(CONST_CLASS, const) struct class devfile_scsi_class = {
	.name = "scsi",
	.dev_groups = devfile_scsi_groups,
};

static IF_HAS(CONST_BUS, const) struct bus_type devfile_sg_bus = {
	.name = "scsi_generic",
};

static void devfile_sg_free(struct device *sg)
{
	kfree(sg);
}

static void devfile_sg_remove(struct devfile_identity *identity)
{
	struct device *sg = identity->dev, *scsi = sg->parent;

	if (device_is_registered(sg))
		device_del(sg);
	if (scsi)
		device_unregister(scsi);
	ida_free(&devfile_sg_minors, MINOR(sg->devt));
	put_device(sg);
}

static int devfile_sg_register(struct devfile_identity *identity, struct device *sg)
{
	struct device *scsi = device_create(&devfile_scsi_class, identity->parent, 0, identity,
					    "%u:0:0:0", MINOR(sg->devt));

	if (IS_ERR(scsi))
		return PTR_ERR(scsi);
	sg->parent = scsi;
	/*
	 * Add the link "device" by hand, since the driver core does so only for the members of a
	 * class.
	 */
	return devfile_identity_override(identity, sg->devt, THIS_MODULE) ?:
	       dev_set_name(sg, "sg%u", MINOR(sg->devt)) ?: device_add(sg) ?:
	       sysfs_create_link(&sg->kobj, &scsi->kobj, "device");
}

static int devfile_sg_add(struct devfile_identity *identity)
{
	struct device *sg = kzalloc(sizeof(*sg), GFP_KERNEL);
	int err, minor;

	if (!sg)
		return -ENOMEM;
	minor = ida_alloc_range(&devfile_sg_minors, DEVFILE_SG_FIRST, MINORMASK, GFP_KERNEL);
	if (minor < 0) {
		kfree(sg);
		return minor;
	}
	device_initialize(sg);
	sg->bus = &devfile_sg_bus;
	sg->devt = MKDEV(SCSI_GENERIC_MAJOR, minor);
	sg->release = devfile_sg_free;
	dev_set_uevent_suppress(sg, true);
	identity->dev = sg;

	err = devfile_sg_register(identity, sg);
	if (err)
		devfile_sg_remove(identity);
	return err;
}

static struct devfile_shim devfile_sg_shim = {
	.name = "sg",
	.add = devfile_sg_add,
	.remove = devfile_sg_remove,
};

static int __init devfile_sg_init(void)
{
	int err = class_register(&devfile_scsi_class);

	if (err)
		return err;
	err = bus_register(&devfile_sg_bus);
	if (err)
		goto err_class;
	err = devfile_shim_register(&devfile_sg_shim);
	if (!err)
		return 0;
	bus_unregister(&devfile_sg_bus);
err_class:
	class_unregister(&devfile_scsi_class);
	return err;
}

static void __exit devfile_sg_exit(void)
{
	devfile_shim_unregister(&devfile_sg_shim);
	bus_unregister(&devfile_sg_bus);
	class_unregister(&devfile_scsi_class);
}

module_init(devfile_sg_init);
module_exit(devfile_sg_exit);
MODULE_ALIAS_DEVFILE_SHIM("sg");
MODULE_DESCRIPTION("virtio-devfile shim for SCSI generic nodes");
MODULE_LICENSE("GPL");
