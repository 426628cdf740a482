// SPDX-License-Identifier: GPL-2.0
/*
 * The shim for RDMA verbs. rdma-core lists devices through netlink, so the shim registers an RDMA
 * device. That device has no verbs, so ib_uverbs and the kernel's own users ignore it. rdma-core
 * then looks for the node in device/infiniband_verbs/, and finds the forwarded one.
 */
#include <linux/idr.h>
#include <rdma/ib_mad.h>
#include <rdma/ib_verbs.h>

#include "../sysfs/shim.h"

/* Start high, since ib_uverbs counts from 0, and puts its nodes in the same directory. */
#define DEVFILE_UVERBS_FIRST	1024
#define DEVFILE_UVERBS_MINORS	256

/**
 * struct devfile_uverbs - a forwarded device; constant once it is registered
 * @ibdev: the device registered with the guest's RDMA core
 * @directory: infiniband_verbs/ in the parent of @ibdev, which is the node's device
 * @sys_image_guid: copied from the real device
 * @state: the state that the real port had when the node was added
 */
struct devfile_uverbs {
	struct ib_device ibdev;
	struct kobject *directory;
	__be64 sys_image_guid;
	enum ib_port_state state;
};

#define to_devfile_uverbs(device) container_of(device, struct devfile_uverbs, ibdev)

static dev_t devfile_uverbs_devt;
static DEFINE_IDA(devfile_uverbs_minors);

static int devfile_uverbs_query_device(struct ib_device *ibdev, struct ib_device_attr *attr,
				       struct ib_udata *udata)
{
	attr->sys_image_guid = to_devfile_uverbs(ibdev)->sys_image_guid;
	attr->max_pkeys = 1;
	return 0;
}

static int devfile_uverbs_query_port(struct ib_device *ibdev, u32 port, struct ib_port_attr *attr)
{
	attr->state = to_devfile_uverbs(ibdev)->state;
	attr->phys_state = attr->state == IB_PORT_ACTIVE ? IB_PORT_PHYS_STATE_LINK_UP :
							   IB_PORT_PHYS_STATE_DISABLED;
	attr->active_width = IB_WIDTH_1X;
	attr->active_speed = IB_SPEED_SDR;
	attr->pkey_tbl_len = 1;
	return 0;
}

/*
 * The port has no GID table, which the guest's RDMA core would fill from the guest's own
 * interfaces.
 */
static int devfile_uverbs_port_immutable(struct ib_device *ibdev, u32 port,
					 struct ib_port_immutable *immutable)
{
	immutable->core_cap_flags = RDMA_CORE_CAP_PROT_ROCE_UDP_ENCAP;
	immutable->pkey_tbl_len = 1;
	return 0;
}

static int devfile_uverbs_query_pkey(struct ib_device *ibdev, u32 port, u16 index, u16 *pkey)
{
	*pkey = IB_DEFAULT_PKEY_FULL;
	return 0;
}

static enum rdma_link_layer devfile_uverbs_link_layer(struct ib_device *ibdev, u32 port)
{
	return IB_LINK_LAYER_ETHERNET;
}

/*
 * No driver_id is set. With rxe's, unloading the guest's own rxe would unregister these devices
 * too.
 */
static const struct ib_device_ops devfile_uverbs_ops = {
	.owner = THIS_MODULE,
	.query_device = devfile_uverbs_query_device,
	.query_port = devfile_uverbs_query_port,
	.query_pkey = devfile_uverbs_query_pkey,
	.get_port_immutable = devfile_uverbs_port_immutable,
	.get_link_layer = devfile_uverbs_link_layer,
};

/* The version of the real driver's private command structures. */
static ssize_t abi_version_show(struct device *dev, struct device_attribute *attr, char *buf)
{
	return sysfs_emit(buf, "%u\n", devfile_identity_number(dev_get_drvdata(dev), "abi_version",
							       10, U16_MAX));
}
static DEVICE_ATTR_RO(abi_version);

static struct attribute *devfile_uverbs_attrs[] = {
	&dev_attr_abi_version.attr,
	NULL
};
ATTRIBUTE_GROUPS(devfile_uverbs);

static char *devfile_uverbs_devnode(IF_HAS(CONST_CLASS_CALLBACKS, const) struct device *dev,
				    umode_t *mode)
{
	if (mode)
		*mode = 0666;
	return kasprintf(GFP_KERNEL, "infiniband/%s", dev_name(dev));
}

static IF_HAS(CONST_CLASS, const) struct class devfile_uverbs_class = {
	.name = "devfile_uverbs",
	.devnode = devfile_uverbs_devnode,
	.dev_groups = devfile_uverbs_groups,
};

static __be64 devfile_uverbs_guid(const struct devfile_identity *identity, const char *path)
{
	char text[sizeof("0123:4567:89ab:cdef")];
	u16 part[4];

	devfile_identity_text(identity, path, text, sizeof(text));
	if (sscanf(text, "%hx:%hx:%hx:%hx", &part[0], &part[1], &part[2], &part[3]) != 4)
		return 0;
	return cpu_to_be64((u64)part[0] << 48 | (u64)part[1] << 32 | (u64)part[2] << 16 | part[3]);
}

static void devfile_uverbs_describe(struct devfile_uverbs *uverbs,
				    const struct devfile_identity *identity)
{
	struct ib_device *ibdev = &uverbs->ibdev;
	char state[16];

	ib_set_device_ops(ibdev, &devfile_uverbs_ops);
	ibdev->dev.parent = identity->dev;
	ibdev->node_type = RDMA_NODE_IB_CA;
	ibdev->phys_port_cnt = 1;
	ibdev->num_comp_vectors = 1;
	ibdev->node_guid = devfile_uverbs_guid(identity, "infiniband[ibdev]/node_guid");
	strscpy(ibdev->node_desc, "virtio-devfile");

	uverbs->sys_image_guid = devfile_uverbs_guid(identity, "infiniband[ibdev]/sys_image_guid");
	devfile_identity_text(identity, "infiniband[ibdev]/ports/1/state", state, sizeof(state));
	uverbs->state = strcmp(state, "4: ACTIVE") ? IB_PORT_DOWN : IB_PORT_ACTIVE;
}

/*
 * The name must start with "rxe", by which rdma-core chooses its provider, and must have no '%',
 * since the RDMA core uses it as a format string.
 */
static bool devfile_uverbs_name_is_valid(const char *name)
{
	static const char allowed[] =
		"abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-";

	return str_has_prefix(name, "rxe") && !name[strspn(name, allowed)];
}

/* Uses the real device's name if that is valid and free in the guest, or else the next rxeN. */
static int devfile_uverbs_register(struct ib_device *ibdev, const struct devfile_identity *identity)
{
	char name[IB_DEVICE_NAME_MAX];
	int err = -ENFILE;

	devfile_identity_text(identity, "ibdev", name, sizeof(name));
	if (devfile_uverbs_name_is_valid(name))
		err = ib_register_device(ibdev, name, NULL);
	return err == -ENFILE ? ib_register_device(ibdev, "rxe%d", NULL) : err;
}

static int devfile_uverbs_add_device(struct devfile_identity *identity)
{
	struct devfile_uverbs *uverbs = ib_alloc_device(devfile_uverbs, ibdev);
	struct device *node = identity->dev;
	int err = -ENOMEM;

	if (!uverbs)
		return -ENOMEM;
	devfile_uverbs_describe(uverbs, identity);
	uverbs->directory = kobject_create_and_add("infiniband_verbs", &node->kobj);
	if (uverbs->directory)
		err = sysfs_create_link(uverbs->directory, &node->kobj, dev_name(node)) ?:
		      devfile_uverbs_register(&uverbs->ibdev, identity);
	if (err) {
		kobject_put(uverbs->directory);
		ib_dealloc_device(&uverbs->ibdev);
		return err;
	}
	identity->data = uverbs;
	return 0;
}

static int devfile_uverbs_add(struct devfile_identity *identity)
{
	int minor = ida_alloc_max(&devfile_uverbs_minors, DEVFILE_UVERBS_MINORS - 1, GFP_KERNEL);
	dev_t devt = devfile_uverbs_devt + minor;
	int err;

	if (minor < 0)
		return minor;
	err = devfile_identity_override(identity, devt, THIS_MODULE);
	if (err)
		goto err_minor;
	identity->directory = "infiniband/";
	identity->dev = device_create(&devfile_uverbs_class, identity->parent, devt, identity,
				      "uverbs%d", DEVFILE_UVERBS_FIRST + minor);
	err = PTR_ERR_OR_ZERO(identity->dev);
	if (err)
		goto err_minor;
	err = devfile_uverbs_add_device(identity);
	if (err)
		goto err_node;
	return 0;

err_node:
	device_unregister(identity->dev);
err_minor:
	ida_free(&devfile_uverbs_minors, minor);
	return err;
}

static void devfile_uverbs_remove(struct devfile_identity *identity)
{
	struct devfile_uverbs *uverbs = identity->data;
	unsigned int minor = MINOR(identity->dev->devt);

	ib_unregister_device(&uverbs->ibdev);
	kobject_put(uverbs->directory);
	ib_dealloc_device(&uverbs->ibdev);
	device_unregister(identity->dev);
	ida_free(&devfile_uverbs_minors, minor);
}

static struct devfile_shim devfile_uverbs_shim = {
	.name = "uverbs",
	.add = devfile_uverbs_add,
	.remove = devfile_uverbs_remove,
};

static int __init devfile_uverbs_init(void)
{
	int err;

	err = alloc_chrdev_region(&devfile_uverbs_devt, 0, DEVFILE_UVERBS_MINORS, KBUILD_MODNAME);
	if (err)
		return err;
	err = class_register(&devfile_uverbs_class);
	if (err)
		goto err_region;
	err = devfile_shim_register(&devfile_uverbs_shim);
	if (err)
		goto err_class;
	return 0;

err_class:
	class_unregister(&devfile_uverbs_class);
err_region:
	unregister_chrdev_region(devfile_uverbs_devt, DEVFILE_UVERBS_MINORS);
	return err;
}

static void __exit devfile_uverbs_exit(void)
{
	devfile_shim_unregister(&devfile_uverbs_shim);
	class_unregister(&devfile_uverbs_class);
	unregister_chrdev_region(devfile_uverbs_devt, DEVFILE_UVERBS_MINORS);
}

module_init(devfile_uverbs_init);
module_exit(devfile_uverbs_exit);
MODULE_ALIAS_DEVFILE_SHIM("uverbs");
MODULE_DESCRIPTION("virtio-devfile shim for RDMA verbs");
MODULE_LICENSE("GPL");
