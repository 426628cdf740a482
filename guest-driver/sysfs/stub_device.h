/* SPDX-License-Identifier: GPL-2.0 */
/*
 * A stub is a device that exists only to show constant sysfs files and uevent variables. It is on
 * no bus, so no driver can bind to it.
 *
 * Allocate a stub, fill it, and add it. The functions that fill it remember the first error, and
 * devfile_stub_add() returns that.
 */
#ifndef _DEVFILE_STUB_DEVICE_H
#define _DEVFILE_STUB_DEVICE_H

#include <linux/device.h>
#include <linux/module.h>

/*
 * The uevent variable for a stub's modalias. As MODALIAS, it would let the back end choose modules
 * for udev to load. Our udev rules give it that name only where no module is loaded for it.
 */
#define DEVFILE_STUB_ALIAS	"DEVFILE_ALIAS"

struct devfile_stub;

/**
 * struct devfile_stub_bus - a bus in whose directory stubs are listed, although they are not on it
 * @name: the bus's name
 * @module: the name of the module that registers the real bus, unless that is built in
 * @notifier: follows that module
 * @state: the module's state as last notified, or MODULE_STATE_UNFORMED
 * @entries: the stubs to list
 * @substitute: our own /sys/bus/NAME, while there are stubs and no real bus; or NULL
 * @devices: the directory "devices" in @substitute
 *
 * All but @name and @module are private to the core.
 */
struct devfile_stub_bus {
	const char *name;
	const char *module;
	struct notifier_block notifier;
	enum module_state state;
	struct list_head entries;
	struct kobject *substitute;
	struct kobject *devices;
};

int devfile_stub_bus_register(struct devfile_stub_bus *bus);
void devfile_stub_bus_unregister(struct devfile_stub_bus *bus);

__printf(4, 5)
struct devfile_stub *devfile_stub_alloc(IF_HAS(CONST_CLASS, const) struct class *class,
					const char *devtype, struct device *parent,
					const char *fmt, ...);
void devfile_stub_list_on(struct devfile_stub *stub, struct devfile_stub_bus *bus);
void devfile_stub_number(struct devfile_stub *stub, dev_t devt);
void devfile_stub_binary(struct devfile_stub *stub, const char *name, const void *bytes,
			 size_t len);
void devfile_stub_empty_file(struct devfile_stub *stub, const char *name);
__printf(3, 4)
void devfile_stub_file(struct devfile_stub *stub, const char *name, const char *fmt, ...);
__printf(2, 3)
void devfile_stub_variable(struct devfile_stub *stub, const char *fmt, ...);
struct device *devfile_stub_add(struct devfile_stub *stub, const char *driver);
void devfile_stub_remove(struct device *dev);

#endif /* _DEVFILE_STUB_DEVICE_H */
