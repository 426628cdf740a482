// SPDX-License-Identifier: GPL-2.0
/*
 * The shim for raw HID devices: /dev/hidrawN, whose cdev it overrides. The HID device is in a
 * private class, not on the bus, so neither the guest's HID parser nor any of its drivers sees
 * the untrusted descriptor or ids.
 */
#include <linux/hid.h>
#include <linux/hidraw.h>

#include "../sysfs/shim.h"

/* Start high, since the HID core counts its own devices from 1, and udev needs unique names. */
static unsigned int devfile_hid_next_id = 0xdf0000;

static ssize_t report_descriptor_read(struct file *file, struct kobject *kobj,
				      IF_HAS(CONST_BIN_ATTRIBUTE, const) struct bin_attribute *attr,
				      char *buf, loff_t pos, size_t len)
{
	const struct devfile_identity *identity = dev_get_drvdata(kobj_to_dev(kobj));
	size_t size;
	const void *bytes = devfile_identity_bytes(identity, "device/report_descriptor", &size);

	return memory_read_from_buffer(buf, len, &pos, bytes, size);
}
static BIN_ATTR_RO(report_descriptor, HID_MAX_DESCRIPTOR_SIZE);

static IF_HAS(CONST_BIN_ATTRIBUTE, const) struct bin_attribute *devfile_hid_attrs[] = {
	&bin_attr_report_descriptor,
	NULL
};
BIN_ATTRIBUTE_GROUPS(devfile_hid);

static int devfile_hid_uevent(IF_HAS(CONST_CLASS_CALLBACKS, const) struct device *dev,
			      struct kobj_uevent_env *env)
{
	const struct hid_device *hid = to_hid_device(dev);

	return add_uevent_var(env, "HID_ID=%04X:%08X:%08X", hid->bus, hid->vendor, hid->product) ?:
	       add_uevent_var(env, "HID_NAME=%s", hid->name) ?:
	       add_uevent_var(env, "HID_PHYS=%s", hid->phys) ?:
	       add_uevent_var(env, "HID_UNIQ=%s", hid->uniq);
}

static IF_HAS(CONST_CLASS, const) struct class devfile_hid_class = {
	.name = "hid",
	.dev_groups = devfile_hid_groups,
	.dev_uevent = devfile_hid_uevent,
};

/* Refuses an open that comes before the cdev has been overridden. */
static int devfile_hid_open(struct hid_device *hid)
{
	return -ENODEV;
}

static IF_HAS(CONST_HID_LL_DRIVER, const) struct hid_ll_driver devfile_hid_transport = {
	.open = devfile_hid_open,
};

static int devfile_hid_describe(struct hid_device *hid, const struct devfile_identity *identity)
{
	const char *uevent = "device/uevent";
	char id[32];

	devfile_identity_variable(identity, uevent, "HID_NAME=", hid->name, sizeof(hid->name));
	devfile_identity_variable(identity, uevent, "HID_PHYS=", hid->phys, sizeof(hid->phys));
	devfile_identity_variable(identity, uevent, "HID_UNIQ=", hid->uniq, sizeof(hid->uniq));
	devfile_identity_variable(identity, uevent, "HID_ID=", id, sizeof(id));
	if (sscanf(id, "%hx:%x:%x", &hid->bus, &hid->vendor, &hid->product) != 3)
		return -EINVAL;
	return dev_set_name(&hid->dev, "%04X:%04X:%04X.%04X", hid->bus, hid->vendor, hid->product,
			    devfile_hid_next_id++);
}

static void devfile_hidraw_remove(struct devfile_identity *identity)
{
	struct hid_device *hid = identity->data;

	if (hid->hidraw)
		hidraw_disconnect(hid);
	if (device_is_registered(&hid->dev))
		device_del(&hid->dev);
	hid_destroy_device(hid);
}

static int devfile_hidraw_add(struct devfile_identity *identity)
{
	struct hid_device *hid = hid_allocate_device();
	int err;

	if (IS_ERR(hid))
		return PTR_ERR(hid);
	identity->data = hid;
	hid->ll_driver = &devfile_hid_transport;
	hid->dev.bus = NULL;
	hid->dev.class = &devfile_hid_class;
	hid->dev.parent = identity->parent;
	dev_set_drvdata(&hid->dev, identity);

	err = devfile_hid_describe(hid, identity) ?: device_add(&hid->dev) ?: hidraw_connect(hid);
	if (!err) {
		identity->dev = ((struct hidraw *)hid->hidraw)->dev;
		err = devfile_identity_override(identity, identity->dev->devt, THIS_MODULE);
	}
	if (err)
		devfile_hidraw_remove(identity);
	return err;
}

static struct devfile_shim devfile_hidraw_shim = {
	.name = "hidraw",
	.add = devfile_hidraw_add,
	.remove = devfile_hidraw_remove,
};

static int __init devfile_hidraw_init(void)
{
	int err = class_register(&devfile_hid_class);

	if (err)
		return err;
	err = devfile_shim_register(&devfile_hidraw_shim);
	if (err)
		class_unregister(&devfile_hid_class);
	return err;
}

static void __exit devfile_hidraw_exit(void)
{
	devfile_shim_unregister(&devfile_hidraw_shim);
	class_unregister(&devfile_hid_class);
}

module_init(devfile_hidraw_init);
module_exit(devfile_hidraw_exit);
MODULE_ALIAS_DEVFILE_SHIM("hidraw");
MODULE_DESCRIPTION("virtio-devfile shim for raw HID devices");
MODULE_LICENSE("GPL");
