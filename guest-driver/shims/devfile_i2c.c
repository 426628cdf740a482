// SPDX-License-Identifier: GPL-2.0
/*
 * The shim for I2C adapters: /dev/i2c-N. It registers an adapter that can do nothing, and
 * overrides the cdev that i2c-dev makes for it. So no driver in the guest can reach the real bus.
 */
#include <linux/i2c.h>
#include <linux/slab.h>

#include "../sysfs/shim.h"

static u32 devfile_i2c_functionality(struct i2c_adapter *adapter)
{
	return 0;
}

static const struct i2c_algorithm devfile_i2c_algorithm = {
	.functionality = devfile_i2c_functionality,
};

static void devfile_i2c_remove(struct devfile_identity *identity)
{
	struct i2c_adapter *adapter = identity->data;

	put_device(identity->dev);
	i2c_del_adapter(adapter);
	kfree(adapter);
}

static int devfile_i2c_add(struct devfile_identity *identity)
{
	struct i2c_adapter *adapter = kzalloc(sizeof(*adapter), GFP_KERNEL);
	int err;

	if (!adapter)
		return -ENOMEM;
	adapter->owner = THIS_MODULE;
	adapter->algo = &devfile_i2c_algorithm;
	adapter->dev.parent = identity->parent;
	/* The I2C core warns of an adapter without a name. */
	if (!*devfile_identity_text(identity, "name", adapter->name, sizeof(adapter->name)))
		strscpy(adapter->name, identity->source);
	err = i2c_add_adapter(adapter);
	if (err) {
		kfree(adapter);
		return err;
	}

	identity->data = adapter;
	identity->dev = device_find_child_by_name(&adapter->dev, dev_name(&adapter->dev));
	if (identity->dev) {
		err = devfile_identity_override(identity, identity->dev->devt, THIS_MODULE);
	} else {
		dev_err(identity->entry, "%s gets no node: load i2c-dev\n", identity->source);
		err = -ENODEV;
	}
	if (err)
		devfile_i2c_remove(identity);
	return err;
}

static struct devfile_shim devfile_i2c_shim = {
	.name = "i2c",
	.add = devfile_i2c_add,
	.remove = devfile_i2c_remove,
	.subsystem = "i2c_dev",
};
module_driver(devfile_i2c_shim, devfile_shim_register, devfile_shim_unregister);

MODULE_ALIAS_DEVFILE_SHIM("i2c");
MODULE_SOFTDEP("pre: i2c-dev");
MODULE_DESCRIPTION("virtio-devfile shim for I2C adapters");
MODULE_LICENSE("GPL");
