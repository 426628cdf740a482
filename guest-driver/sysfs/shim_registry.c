// SPDX-License-Identifier: GPL-2.0
/* Matches nodes with shims, and routes the open of a device number to its node. */
#include <linux/kmod.h>
#include <linux/xarray.h>

#include "../fops/fops.h"
#include "sysfs.h"

/* Protects both lists, and is held across every call into a shim. */
static DEFINE_MUTEX(devfile_shim_lock);
static LIST_HEAD(devfile_shims);
static LIST_HEAD(devfile_all_nodes);

/* Nodes by device number. Holding the xarray's lock keeps them alive. */
static DEFINE_XARRAY(devfile_routes);

static void devfile_unpublish(struct devfile_node *node)
{
	WRITE_ONCE(node->shown_devt, 0);
	devfile_settings_remove(node);
	if (node->devt)
		xa_erase(&devfile_routes, node->devt);
	/*
	 * Delete our cdev before the shim deletes the subsystem's: cdev_del() unmaps the newest
	 * cdev of a range, whoever added it.
	 */
	if (node->cdev)
		cdev_del(node->cdev);
	if (node->shim)
		node->shim->remove(&node->identity);
	node->devt = 0;
	node->shim = NULL;
	node->cdev = NULL;
}

/* Finishes a node whose shim has set identity->dev. */
static int devfile_announce(struct devfile_node *node)
{
	struct devfile_identity *identity = &node->identity;
	int err = sysfs_create_link(&identity->dev->kobj, &node->sysfs.kobj, "devfile");

	if (!err)
		err = devfile_settings_add(node);
	if (err)
		return err;
	WRITE_ONCE(node->shown_devt, identity->dev->devt);
	if (node->cdev)
		devfile_cdev_claim_node(node->cdev, identity->directory, identity->dev);
	if (dev_get_uevent_suppress(identity->dev)) {
		dev_set_uevent_suppress(identity->dev, false);
		kobject_uevent(&identity->dev->kobj, KOBJ_ADD);
	}
	return 0;
}

static int devfile_publish(struct devfile_node *node, struct devfile_shim *shim)
{
	struct devfile_identity *identity = &node->identity;
	int err;

	identity->dev = NULL;
	identity->directory = "";
	identity->data = NULL;
	err = shim->add(identity);
	if (!err) {
		node->shim = shim;
		err = identity->dev ? devfile_announce(node) : 0;
	}
	if (err)
		devfile_unpublish(node);
	return err;
}

/**
 * devfile_identity_add_late() - make a node appear after the shim's add() has returned
 * @identity: the node, whose add() has left @identity->dev unset
 * @add: does the rest of add(), under the same rules
 *
 * For a shim that must first ask the real device, which add() may not wait for. Call this function
 * from a thread that the shim's remove() kills and waits for. remove() runs even if this fails.
 *
 * Return: 0, or an errno.
 */
int devfile_identity_add_late(struct devfile_identity *identity,
			      int (*add)(struct devfile_identity *identity))
{
	int err = mutex_lock_killable(&devfile_shim_lock);

	if (err)
		return err;
	err = add(identity) ?:
	      devfile_announce(container_of(identity, struct devfile_node, identity));
	mutex_unlock(&devfile_shim_lock);
	return err;
}
EXPORT_SYMBOL_GPL(devfile_identity_add_late);

static void devfile_publish_again(struct devfile_node *node, struct devfile_shim *shim)
{
	int err = devfile_publish(node, shim);

	if (err)
		dev_err(&node->sysfs, "the %s shim cannot add it: %pe\n", shim->name, ERR_PTR(err));
}

static bool devfile_name_is_taken(const char *name)
{
	struct devfile_node *node;

	lockdep_assert_held(&devfile_shim_lock);
	list_for_each_entry(node, &devfile_all_nodes, shim_link)
		if (!strcmp(node->name, name))
			return true;
	return false;
}

/* Two devices may offer the same name: later ones get NAME-1, NAME-2 and so on. */
static void devfile_choose_name(struct devfile_node *node)
{
	char name[VIRTIO_DEVFILE_NAME_SIZE];
	unsigned int suffix = 0;

	devfile_identity_text(&node->identity, VIRTIO_DEVFILE_IDENTITY_LINK_NAME, name,
			      sizeof(name));
	if (!devfile_name_is_valid(name, sizeof(name)))
		strscpy(name, node->identity.source);
	strscpy(node->name, name);
	while (devfile_name_is_taken(node->name))
		snprintf(node->name, sizeof(node->name), "%s-%u", name, ++suffix);
}

static struct devfile_shim *devfile_shim_find(const char *name)
{
	struct devfile_shim *shim;

	lockdep_assert_held(&devfile_shim_lock);
	list_for_each_entry(shim, &devfile_shims, link)
		if (!strcmp(shim->name, name))
			return shim;
	return NULL;
}

int devfile_shim_attach(struct devfile_node *node)
{
	const char *name = node->spec.shim;
	struct devfile_shim *shim;
	int err;

	mutex_lock(&devfile_shim_lock);
	if (*name && !devfile_shim_find(name)) {
		mutex_unlock(&devfile_shim_lock);
		request_module(DEVFILE_SHIM_ALIAS_PREFIX "%s", name);
		mutex_lock(&devfile_shim_lock);
	}
	shim = devfile_shim_find(name);
	if (*name && !shim)
		dev_warn(&node->sysfs, "%s gets a plain node: install devfile_%s.ko and run depmod\n",
			 node->identity.source, name);
	devfile_choose_name(node);
	err = devfile_publish(node, shim ?: &devfile_plain_shim);
	if (!err)
		list_add_tail(&node->shim_link, &devfile_all_nodes);
	mutex_unlock(&devfile_shim_lock);
	return err;
}

void devfile_shim_detach(struct devfile_node *node)
{
	guard(mutex)(&devfile_shim_lock);
	list_del(&node->shim_link);
	devfile_unpublish(node);
}

ssize_t devfile_shim_show_name(struct devfile_node *node, char *buf)
{
	guard(mutex)(&devfile_shim_lock);
	return node->shim ? sysfs_emit(buf, "%s\n", node->name) : 0;
}

ssize_t devfile_shim_show_devname(struct devfile_node *node, char *buf)
{
	guard(mutex)(&devfile_shim_lock);
	if (!node->shim || !node->identity.dev || !node->identity.directory)
		return 0;
	if (node->shim == &devfile_plain_shim)
		return sysfs_emit(buf, DEVFILE_DIRECTORY "%s\n", node->name);
	return sysfs_emit(buf, "%s%s\n", node->identity.directory, dev_name(node->identity.dev));
}

/* The file is empty, but a read blocks while a node is being added. Our udev rule waits on it. */
static ssize_t settled_show(struct kobject *kobj, struct kobj_attribute *attr, char *buf)
{
	guard(mutex)(&devfile_shim_lock);
	return 0;
}

static struct kobj_attribute devfile_settled_attr = __ATTR_RO(settled);

static struct attribute *devfile_shim_attrs[] = {
	&devfile_settled_attr.attr,
	NULL
};

const struct attribute_group devfile_shim_group = {
	.name = "devfile",
	.attrs = devfile_shim_attrs,
};

/*
 * Takes a reference to a module by name, through sysfs, since find_module() is not exported.
 * Returns NULL for a module that is built in or absent.
 */
static struct module *devfile_module_get(const char *name)
{
	struct kset *modules = THIS_MODULE->mkobj.kobj.kset;
	struct kobject *kobj = kset_find_obj(modules, name);
	struct module *module;

	if (!kobj && !request_module("%s", name))
		kobj = kset_find_obj(modules, name);
	if (!kobj)
		return NULL;
	module = container_of(kobj, struct module_kobject, kobj)->mod;
	if (!try_module_get(module))
		module = NULL;
	kobject_put(kobj);
	return module;
}

/**
 * devfile_shim_register() - offer a shim to nodes whose spec names it
 * @shim: the shim
 *
 * Nodes that disappeared when the shim was last unloaded appear again.
 *
 * Return: 0, or -EEXIST if another shim has its name.
 */
int devfile_shim_register(struct devfile_shim *shim)
{
	struct devfile_node *node;

	if (shim->subsystem)
		shim->held = devfile_module_get(shim->subsystem);
	guard(mutex)(&devfile_shim_lock);
	if (devfile_shim_find(shim->name)) {
		module_put(shim->held);
		return -EEXIST;
	}
	list_add_tail(&shim->link, &devfile_shims);
	list_for_each_entry(node, &devfile_all_nodes, shim_link)
		if (!node->shim && !strcmp(node->spec.shim, shim->name))
			devfile_publish_again(node, shim);
	return 0;
}
EXPORT_SYMBOL_GPL(devfile_shim_register);

/**
 * devfile_shim_unregister() - remove a shim, and its nodes from /dev
 * @shim: the shim
 */
void devfile_shim_unregister(struct devfile_shim *shim)
{
	struct devfile_node *node;

	guard(mutex)(&devfile_shim_lock);
	list_for_each_entry(node, &devfile_all_nodes, shim_link)
		if (node->shim == shim)
			devfile_unpublish(node);
	list_del(&shim->link);
	module_put(shim->held);
}
EXPORT_SYMBOL_GPL(devfile_shim_unregister);

/**
 * devfile_shim_add_again() - remove and add some of a shim's nodes
 * @shim: the shim
 * @wanted: selects the nodes
 */
void devfile_shim_add_again(struct devfile_shim *shim,
			    bool (*wanted)(const struct devfile_identity *identity))
{
	struct devfile_node *node;

	guard(mutex)(&devfile_shim_lock);
	list_for_each_entry(node, &devfile_all_nodes, shim_link) {
		if (node->shim == shim && wanted(&node->identity)) {
			devfile_unpublish(node);
			devfile_publish_again(node, shim);
		}
	}
}
EXPORT_SYMBOL_GPL(devfile_shim_add_again);

/**
 * devfile_identity_open() - open a node, for a subsystem that has its own cdev
 * @identity: the node, which the caller keeps alive
 * @file: gets the core's file operations
 * @keep: optional; on success, the core takes over one reference to it and
 *	drops that when @file is released
 *
 * Return: 0, or an errno with @file unchanged.
 */
int devfile_identity_open(struct devfile_identity *identity, struct file *file,
			  struct device *keep)
{
	return devfile_file_open(container_of(identity, struct devfile_node, identity), file, keep);
}
EXPORT_SYMBOL_GPL(devfile_identity_open);

/* For a shim that puts operations of its own in front of the core's, which own private_data. */
void devfile_shim_set_file_data(struct file *file, void *data)
{
	struct devfile_file *df = file->private_data;

	df->shim_data = data;
}
EXPORT_SYMBOL_GPL(devfile_shim_set_file_data);

void *devfile_shim_file_data(const struct file *file)
{
	const struct devfile_file *df = file->private_data;

	return df->shim_data;
}
EXPORT_SYMBOL_GPL(devfile_shim_file_data);

/**
 * devfile_identity_route() - lead opens of a device number to a node
 * @identity: the node, during the shim's add()
 * @devt: a number that devfile_cdev_add() covers
 *
 * The route lasts until the node is removed, or add() fails.
 *
 * Return: 0 or an errno.
 */
int devfile_identity_route(struct devfile_identity *identity, dev_t devt)
{
	struct devfile_node *node = container_of(identity, struct devfile_node, identity);
	int err = xa_insert(&devfile_routes, devt, node, GFP_KERNEL);

	if (!err)
		node->devt = devt;
	return err;
}
EXPORT_SYMBOL_GPL(devfile_identity_route);

static int devfile_routed_open(struct inode *inode, struct file *file)
{
	struct devfile_node *node;
	int err;

	xa_lock(&devfile_routes);
	node = xa_load(&devfile_routes, inode->i_rdev);
	if (node)
		get_device(&node->sysfs);
	xa_unlock(&devfile_routes);
	if (!node)
		return -ENODEV;

	err = devfile_file_open(node, file, NULL);
	put_device(&node->sysfs);
	return err;
}

static const struct file_operations devfile_routed_fops = {
	.owner = THIS_MODULE,
	.open = devfile_routed_open,
};

/**
 * devfile_cdev_add() - take the opens of some device numbers
 * @first: the first number
 * @count: how many numbers
 * @owner: the shim's module, which open files keep loaded
 *
 * The new cdev overrides any earlier one whose range is at least as large.
 *
 * Return: a cdev to pass to cdev_del(), or an error pointer.
 */
struct cdev *devfile_cdev_add(dev_t first, unsigned int count, struct module *owner)
{
	struct cdev *cdev = cdev_alloc();
	int err;

	if (!cdev)
		return ERR_PTR(-ENOMEM);
	cdev->owner = owner;
	cdev->ops = &devfile_routed_fops;
	err = cdev_add(cdev, first, count);
	if (err) {
		kobject_put(&cdev->kobj);
		return ERR_PTR(err);
	}
	return cdev;
}
EXPORT_SYMBOL_GPL(devfile_cdev_add);

/**
 * devfile_identity_override() - take over one device number, and route its opens to a node
 * @identity: the node, during the shim's add()
 * @devt: a number that the shim has allocated from a subsystem of the guest's
 * @owner: the shim's module
 *
 * The override lasts until the node is removed, or add() fails. If the subsystem has a cdev on
 * the same number, make this the last step of add() that can fail.
 *
 * Return: 0 or an errno.
 */
int devfile_identity_override(struct devfile_identity *identity, dev_t devt, struct module *owner)
{
	struct devfile_node *node = container_of(identity, struct devfile_node, identity);
	int err = devfile_identity_route(identity, devt);
	struct cdev *cdev;

	if (err)
		return err;
	cdev = devfile_cdev_add(devt, 1, owner);
	if (IS_ERR(cdev))
		return PTR_ERR(cdev);
	node->cdev = cdev;
	return 0;
}
EXPORT_SYMBOL_GPL(devfile_identity_override);
