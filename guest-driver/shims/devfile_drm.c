// SPDX-License-Identifier: GPL-2.0
/*
 * The shim for GPUs: /dev/dri/cardN and renderDN.
 *
 * drm_dev_register() would show a card with every render node, and must know
 * of both at once. So each node has a DRM device that is never registered, and
 * shows one minor of it. Programs pair the nodes by their common parent.
 */
#include <drm/drm_device.h>
#include <drm/drm_drv.h>
#include <drm/drm_file.h>
#include <linux/slab.h>

#include "../sysfs/shim.h"

struct devfile_drm {
	struct list_head link;
	struct drm_device *drm;
	struct device *minor;
};

/* Needs no lock: only add() and remove() use the list, and the core runs one of them at a time. */
static LIST_HEAD(devfile_drm_nodes);

static const struct drm_driver devfile_drm_card = {
	.name = KBUILD_MODNAME,
};

static const struct drm_driver devfile_drm_render = {
	.name = KBUILD_MODNAME,
	.driver_features = DRIVER_RENDER,
};

/*
 * libdrm finds a device's nodes in the parent's directory "drm". The driver core creates that
 * only in a parent that has no class, and the stubs have one.
 */
static struct attribute *devfile_drm_no_attrs[] = { NULL };

static const struct attribute_group devfile_drm_directory = {
	.name = "drm",
	.attrs = devfile_drm_no_attrs,
};

static bool devfile_drm_is_alone(const struct devfile_drm *dd)
{
	struct devfile_drm *other;

	list_for_each_entry(other, &devfile_drm_nodes, link)
		if (other != dd && other->minor->parent == dd->minor->parent)
			return false;
	return true;
}

static void devfile_drm_unlist(struct devfile_drm *dd)
{
	struct kobject *parent = &dd->minor->parent->kobj;

	sysfs_remove_link_from_group(parent, devfile_drm_directory.name, dev_name(dd->minor));
	if (devfile_drm_is_alone(dd))
		sysfs_remove_group(parent, &devfile_drm_directory);
	list_del(&dd->link);
}

static int devfile_drm_list(struct devfile_drm *dd)
{
	struct kobject *parent = &dd->minor->parent->kobj;
	int err;

	if (devfile_drm_is_alone(dd)) {
		err = sysfs_create_group(parent, &devfile_drm_directory);
		if (err)
			return err;
	}
	list_add(&dd->link, &devfile_drm_nodes);
	err = sysfs_add_link_to_group(parent, devfile_drm_directory.name, &dd->minor->kobj,
				      dev_name(dd->minor));
	if (err)
		devfile_drm_unlist(dd);
	return err;
}

static int devfile_drm_add(struct devfile_identity *identity)
{
	struct devfile_drm *dd = kzalloc(sizeof(*dd), GFP_KERNEL);
	bool render = strstarts(identity->source, "renderD");
	int err;

	if (!dd)
		return -ENOMEM;
	/*
	 * The DRM device's parent is the node's entry, not the shared hardware, since debugfs
	 * needs a unique name for each.
	 */
	dd->drm = drm_dev_alloc(render ? &devfile_drm_render : &devfile_drm_card, identity->entry);
	if (IS_ERR(dd->drm)) {
		err = PTR_ERR(dd->drm);
		goto err_free;
	}
	dd->minor = render ? dd->drm->render->kdev : dd->drm->primary->kdev;
	dd->minor->parent = identity->parent ?: identity->entry;
	dev_set_uevent_suppress(dd->minor, true);

	err = devfile_identity_override(identity, dd->minor->devt, THIS_MODULE);
	if (err)
		goto err_put;
	err = device_add(dd->minor);
	if (err)
		goto err_put;
	err = devfile_drm_list(dd);
	if (err)
		goto err_del;
	identity->dev = dd->minor;
	identity->directory = "dri/";
	identity->data = dd;
	return 0;

err_del:
	device_del(dd->minor);
err_put:
	drm_dev_put(dd->drm);
err_free:
	kfree(dd);
	return err;
}

static void devfile_drm_remove(struct devfile_identity *identity)
{
	struct devfile_drm *dd = identity->data;

	devfile_drm_unlist(dd);
	device_del(dd->minor);
	drm_dev_put(dd->drm);
	kfree(dd);
}

static struct devfile_shim devfile_drm_shim = {
	.name = "drm",
	.add = devfile_drm_add,
	.remove = devfile_drm_remove,
};
module_driver(devfile_drm_shim, devfile_shim_register, devfile_shim_unregister);

MODULE_ALIAS_DEVFILE_SHIM("drm");
MODULE_DESCRIPTION("virtio-devfile shim for GPUs");
MODULE_LICENSE("GPL");
