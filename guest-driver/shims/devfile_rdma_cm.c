// SPDX-License-Identifier: GPL-2.0
/*
 * The shim for the RDMA connection manager: /dev/infiniband/rdma_cm. A guest can have only one
 * such node. It is the forwarded one, unless the guest has loaded rdma_ucm first.
 */
#include <rdma/ib_verbs.h>

#include "../sysfs/shim.h"

static dev_t devfile_cm_devt;

/* Needs no lock, since the core adds and removes one node at a time. */
static bool devfile_cm_exists;

/*
 * librdmacm asks netlink for the node of the client "rdma_cm", and if there were no such client
 * the kernel would load rdma_ucm. This client gives no answer, so the library opens the usual
 * path.
 */
static struct ib_client devfile_cm_client = {
	.name = "rdma_cm",
};

static char *devfile_cm_devnode(IF_HAS(CONST_CLASS_CALLBACKS, const) struct device *dev,
				umode_t *mode)
{
	if (mode)
		*mode = 0666;
	return kasprintf(GFP_KERNEL, "infiniband/%s", dev_name(dev));
}

static IF_HAS(CONST_CLASS, const) struct class devfile_cm_class = {
	.name = "devfile_rdma_cm",
	.devnode = devfile_cm_devnode,
};

/*
 * Hides device indexes. librdmacm then finds a device by its GUID, which is the same on both
 * sides.
 */
static s32 devfile_cm_renumber(struct devfile_identity *identity, s32 index, bool to_remote)
{
	return -1;
}

static int devfile_cm_add(struct devfile_identity *identity)
{
	struct device *node;
	int err;

	if (devfile_cm_exists)
		return -EBUSY;
	devfile_identity_set_renumber(identity, devfile_cm_renumber);
	err = devfile_identity_override(identity, devfile_cm_devt, THIS_MODULE);
	if (err)
		goto err_renumber;
	node = device_create(&devfile_cm_class, identity->parent, devfile_cm_devt, NULL, "rdma_cm");
	err = PTR_ERR_OR_ZERO(node);
	if (err)
		goto err_renumber;
	err = ib_register_client(&devfile_cm_client);
	if (err)
		goto err_node;

	devfile_cm_exists = true;
	identity->dev = node;
	identity->directory = "infiniband/";
	return 0;

err_node:
	device_unregister(node);
err_renumber:
	devfile_identity_set_renumber(identity, NULL);
	return err;
}

static void devfile_cm_remove(struct devfile_identity *identity)
{
	devfile_cm_exists = false;
	ib_unregister_client(&devfile_cm_client);
	device_unregister(identity->dev);
	devfile_identity_set_renumber(identity, NULL);
}

static struct devfile_shim devfile_cm_shim = {
	.name = "rdma_cm",
	.add = devfile_cm_add,
	.remove = devfile_cm_remove,
};

static int __init devfile_cm_init(void)
{
	int err;

	err = alloc_chrdev_region(&devfile_cm_devt, 0, 1, KBUILD_MODNAME);
	if (err)
		return err;
	err = class_register(&devfile_cm_class);
	if (err)
		goto err_region;
	err = devfile_shim_register(&devfile_cm_shim);
	if (err)
		goto err_class;
	return 0;

err_class:
	class_unregister(&devfile_cm_class);
err_region:
	unregister_chrdev_region(devfile_cm_devt, 1);
	return err;
}

static void __exit devfile_cm_exit(void)
{
	devfile_shim_unregister(&devfile_cm_shim);
	class_unregister(&devfile_cm_class);
	unregister_chrdev_region(devfile_cm_devt, 1);
}

module_init(devfile_cm_init);
module_exit(devfile_cm_exit);
MODULE_ALIAS_DEVFILE_SHIM("rdma_cm");
MODULE_DESCRIPTION("virtio-devfile shim for the RDMA connection manager");
MODULE_LICENSE("GPL");
