// SPDX-License-Identifier: GPL-2.0
/*
 * Lists stubs in /sys/bus/NAME/devices, where programs such as libusb look for devices by name.
 * The entries are only links. The driver core does not know of them, so no driver can bind.
 *
 * The bus belongs to a module that the guest may lack, or load and unload at any time. Nothing
 * here loads that module or keeps it loaded. While it is absent, the links are in a substitute
 * directory, which goes before the module registers its bus.
 */
#include <linux/platform_device.h>

#include "stub_bus.h"

#define DEVFILE_BUS_DEVICES	"devices"

/* Protects the private fields of every devfile_stub_bus, and their entries. */
static DEFINE_MUTEX(devfile_bus_lock);

/* /sys/bus, which the kernel does not export. */
static struct kset *devfile_all_buses(void)
{
	return bus_get_kset(&platform_bus_type)->kobj.kset;
}

/*
 * Keeps the real bus from being unregistered, until module_put(*@owner). Returns false while its
 * module is being loaded or unloaded. The notifier then runs when that has ended.
 */
static bool devfile_bus_hold(const struct devfile_stub_bus *bus, struct module **owner)
{
	struct kobject *kobj;
	bool held;

	*owner = NULL;
	if (bus->state == MODULE_STATE_COMING || bus->state == MODULE_STATE_GOING)
		return bus->state == MODULE_STATE_GOING;
	kobj = kset_find_obj(THIS_MODULE->mkobj.kobj.kset, bus->module);
	if (kobj)
		*owner = container_of(kobj, struct module_kobject, kobj)->mod;
	held = !*owner || ((*owner)->state == MODULE_STATE_LIVE && try_module_get(*owner));
	kobject_put(kobj);
	return held;
}

/* Returns a reference to /sys/bus/NAME, be it real or ours, or NULL. */
static struct kobject *devfile_bus_directory(const struct devfile_stub_bus *bus)
{
	return kobject_get(bus->substitute) ?: kset_find_obj(devfile_all_buses(), bus->name);
}

static void devfile_bus_remove_substitute(struct devfile_stub_bus *bus)
{
	/* A put alone would leave the name taken until the last reference goes. */
	kobject_del(bus->devices);
	kobject_put(bus->devices);
	kobject_del(bus->substitute);
	kobject_put(bus->substitute);
	bus->devices = NULL;
	bus->substitute = NULL;
}

static struct kobject *devfile_bus_add_substitute(struct devfile_stub_bus *bus)
{
	bus->substitute = kobject_create_and_add(bus->name, &devfile_all_buses()->kobj);
	if (bus->substitute)
		bus->devices = kobject_create_and_add(DEVFILE_BUS_DEVICES, bus->substitute);
	if (!bus->devices)
		devfile_bus_remove_substitute(bus);
	return kobject_get(bus->substitute);
}

/* Makes the links that are missing. A stub whose link cannot be made works in every other way. */
static void devfile_bus_update(struct devfile_stub_bus *bus)
{
	struct devfile_bus_entry *entry;
	struct kobject *directory;
	struct module *owner;
	int err;

	lockdep_assert_held(&devfile_bus_lock);
	if (list_empty(&bus->entries) || !devfile_bus_hold(bus, &owner))
		return;
	directory = devfile_bus_directory(bus) ?: devfile_bus_add_substitute(bus);
	list_for_each_entry(entry, &bus->entries, link) {
		if (entry->exists)
			continue;
		err = -ENOMEM;
		if (directory)
			err = sysfs_add_link_to_group(directory, DEVFILE_BUS_DEVICES,
						      &entry->dev->kobj, dev_name(entry->dev));
		if (err)
			dev_warn_ratelimited(entry->dev, "cannot list it in /sys/bus/%s: %pe\n",
					     bus->name, ERR_PTR(err));
		entry->exists = !err;
	}
	kobject_put(directory);
	module_put(owner);
}

void devfile_bus_entry_add(struct devfile_bus_entry *entry)
{
	guard(mutex)(&devfile_bus_lock);
	list_add_tail(&entry->link, &entry->bus->entries);
	devfile_bus_update(entry->bus);
}

void devfile_bus_entry_remove(struct devfile_bus_entry *entry)
{
	struct devfile_stub_bus *bus = entry->bus;
	struct kobject *directory;
	struct module *owner;

	guard(mutex)(&devfile_bus_lock);
	list_del(&entry->link);
	/* A bus that cannot be held is going, and takes the link along. */
	if (entry->exists && devfile_bus_hold(bus, &owner)) {
		directory = devfile_bus_directory(bus);
		if (directory)
			sysfs_remove_link_from_group(directory, DEVFILE_BUS_DEVICES,
						     dev_name(entry->dev));
		kobject_put(directory);
		module_put(owner);
	}
	if (list_empty(&bus->entries))
		devfile_bus_remove_substitute(bus);
}

/* COMING is sent before a module's init runs, and GOING after its exit, or after a failed init. */
static int devfile_bus_module_changed(struct notifier_block *block, unsigned long state, void *data)
{
	struct devfile_stub_bus *bus = container_of(block, struct devfile_stub_bus, notifier);
	const struct module *module = data;
	struct devfile_bus_entry *entry;

	if (strcmp(module->name, bus->module))
		return NOTIFY_DONE;
	guard(mutex)(&devfile_bus_lock);
	bus->state = state;
	if (state != MODULE_STATE_LIVE) {
		devfile_bus_remove_substitute(bus);
		list_for_each_entry(entry, &bus->entries, link)
			entry->exists = false;
	}
	devfile_bus_update(bus);
	return NOTIFY_OK;
}

/**
 * devfile_stub_bus_register() - prepare for listing stubs on a bus
 * @bus: has its name and its module's
 *
 * Return: 0 or an errno.
 */
int devfile_stub_bus_register(struct devfile_stub_bus *bus)
{
	INIT_LIST_HEAD(&bus->entries);
	bus->state = MODULE_STATE_UNFORMED;
	bus->notifier.notifier_call = devfile_bus_module_changed;
	return register_module_notifier(&bus->notifier);
}
EXPORT_SYMBOL_GPL(devfile_stub_bus_register);

/* The bus's stubs must have been removed. */
void devfile_stub_bus_unregister(struct devfile_stub_bus *bus)
{
	unregister_module_notifier(&bus->notifier);
}
EXPORT_SYMBOL_GPL(devfile_stub_bus_unregister);
