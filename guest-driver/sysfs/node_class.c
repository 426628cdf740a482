// SPDX-License-Identifier: GPL-2.0
/* Adds and removes nodes, and their entries in /sys/class/devfile. */
#include "../mm/shadow.h"
#include "../mm/sync_point.h"
#include "../virtio/device.h"
#include "sysfs.h"

static struct devfile_node *to_devfile_node(struct device *sysfs)
{
	return container_of(sysfs, struct devfile_node, sysfs);
}

static ssize_t source_show(struct device *sysfs, struct device_attribute *attr, char *buf)
{
	return sysfs_emit(buf, "%s\n", to_devfile_node(sysfs)->identity.source);
}
static DEVICE_ATTR_RO(source);

static ssize_t name_show(struct device *sysfs, struct device_attribute *attr, char *buf)
{
	return devfile_shim_show_name(to_devfile_node(sysfs), buf);
}
static DEVICE_ATTR_RO(name);

static ssize_t devname_show(struct device *sysfs, struct device_attribute *attr, char *buf)
{
	return devfile_shim_show_devname(to_devfile_node(sysfs), buf);
}
static DEVICE_ATTR_RO(devname);

static struct attribute *devfile_node_attrs[] = {
	&dev_attr_source.attr,
	&dev_attr_name.attr,
	&dev_attr_devname.attr,
	NULL
};
ATTRIBUTE_GROUPS(devfile_node);

static void devfile_node_free(struct device *sysfs)
{
	struct devfile_node *node = to_devfile_node(sysfs);

	devfile_peers_remove(node);
	devfile_shadows_exit(&node->shadows);
	devfile_device_put(node->dev);
	kvfree(node->spec.table);
	kvfree(node->records.bytes);
	kfree(node);
}

static IF_HAS(CONST_CLASS, const) struct class devfile_class = {
	.name = "devfile",
	.dev_groups = devfile_node_groups,
	.dev_release = devfile_node_free,
};

static int devfile_node_load_spec(struct devfile_node *node, const void *table, size_t size)
{
	void *copy = kvmemdup(table, size, GFP_KERNEL);
	int err;

	if (!copy)
		return -ENOMEM;
	err = devfile_spec_verify(&node->spec, copy, size);
	node->spec.table = copy;
	if (err) {
		dev_err(&node->dev->vdev->dev,
			"%s: its spec is not valid: use a daemon that matches this module\n",
			node->identity.source);
		return err;
	}
	if (!devfile_spec_fits_this_machine(&node->spec)) {
		dev_err(&node->dev->vdev->dev,
			"%s: its spec was compiled for another architecture: use a built-in one, or a guest of the host's architecture\n",
			node->identity.source);
		return -EINVAL;
	}
	return 0;
}

static int devfile_node_load_identity(struct devfile_node *node, const void *bytes, size_t size)
{
	int err = devfile_records_load(&node->records, bytes, size);

	if (err == -EINVAL)
		dev_err_ratelimited(&node->dev->vdev->dev,
				    "%s: its identity is not valid: use a daemon that matches this module\n",
				    node->identity.source);
	return err;
}

int devfile_node_add(struct devfile_device *dev, const struct devfile_node_info *info)
{
	struct devfile_node *node = kzalloc(sizeof(*node), GFP_KERNEL);
	int err;

	if (!node)
		return -ENOMEM;
	node->dev = devfile_device_get(dev);
	node->id = info->id;
	node->identity.entry = &node->sysfs;
	strscpy(node->identity.source, info->name);
	devfile_shadows_init(&node->shadows);
	devfile_settings_init(node);
	device_initialize(&node->sysfs);
	node->sysfs.class = &devfile_class;
	node->sysfs.parent = &dev->vdev->dev;

	err = devfile_node_load_spec(node, info->table, info->table_size);
	if (err)
		goto err_put;
	err = devfile_node_load_identity(node, info->identity, info->identity_size);
	if (err)
		goto err_put;
	err = dev_set_name(&node->sysfs, "devfile%d-%u", dev->vdev->index, node->id);
	if (err)
		goto err_put;
	err = device_add(&node->sysfs);
	if (err)
		goto err_put;
	err = devfile_parents_attach(node);
	if (err)
		goto err_del;
	err = devfile_shim_attach(node);
	if (err)
		goto err_parents;
	list_add_tail(&node->device_link, &dev->nodes);
	return 0;

err_parents:
	devfile_parents_detach(node);
err_del:
	device_del(&node->sysfs);
err_put:
	put_device(&node->sysfs);
	return err;
}

void devfile_node_remove(struct devfile_node *node)
{
	list_del(&node->device_link);
	devfile_shim_detach(node);
	devfile_parents_detach(node);
	device_del(&node->sysfs);
	put_device(&node->sysfs);
}

int __init devfile_nodes_init(void)
{
	int err;

	err = class_register(&devfile_class);
	if (err)
		return err;
	err = devfile_parents_init();
	if (err)
		goto err_class;
	err = sysfs_create_group(kernel_kobj, &devfile_shim_group);
	if (err)
		goto err_parents;
	return 0;

err_parents:
	devfile_parents_exit();
err_class:
	class_unregister(&devfile_class);
	return err;
}

void devfile_nodes_exit(void)
{
	sysfs_remove_group(kernel_kobj, &devfile_shim_group);
	devfile_parents_exit();
	class_unregister(&devfile_class);
}
