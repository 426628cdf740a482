// SPDX-License-Identifier: GPL-2.0
/* Stub devices, which show constant sysfs files in place of a real device: see stub_device.h. */
#include <linux/slab.h>

#include "../node/node.h"
#include "stub_bus.h"

#define DEVFILE_STUB_ENTRIES		32
/* Leaves room for DEVPATH and the like, since the kernel warns if a uevent overflows. */
#define DEVFILE_STUB_UEVENT_SIZE	(UEVENT_BUFFER_SIZE - 512)

struct devfile_stub_file {
	struct device_attribute attr;
	size_t len;
	u8 bytes[] __counted_by(len);
};

/* Constant once the stub has been added. The arrays of pointers end with NULL. */
struct devfile_stub {
	struct device dev;
	int err;
	unsigned int nr_files, nr_variables;
	size_t uevent_size;
	struct attribute_group group;
	const struct attribute_group *groups[2];
	struct attribute *files[DEVFILE_STUB_ENTRIES + 1];
	char *variables[DEVFILE_STUB_ENTRIES];
	struct bin_attribute binary;
	struct kobject *drivers, *driver;
	struct devfile_bus_entry bus_entry;
};

#define to_devfile_stub(device) container_of_const(device, struct devfile_stub, dev)

static ssize_t devfile_stub_show(struct device *dev, struct device_attribute *attr, char *buf)
{
	struct devfile_stub_file *file = container_of(attr, struct devfile_stub_file, attr);

	memcpy(buf, file->bytes, file->len);
	return file->len;
}

static ssize_t devfile_stub_read(struct file *file, struct kobject *kobj,
				 IF_HAS(CONST_BIN_ATTRIBUTE, const) struct bin_attribute *attr,
				 char *buf, loff_t pos, size_t len)
{
	return memory_read_from_buffer(buf, len, &pos, attr->private, attr->size);
}

static int devfile_stub_uevent(IF_HAS(CONST_TYPE_CALLBACKS, const) struct device *dev,
			       struct kobj_uevent_env *env)
{
	const struct devfile_stub *stub = to_devfile_stub(dev);
	unsigned int i;
	int err = 0;

	for (i = 0; i < stub->nr_variables && !err; i++)
		err = add_uevent_var(env, "%s", stub->variables[i]);
	return err;
}

static void devfile_stub_free(struct device *dev)
{
	struct devfile_stub *stub = to_devfile_stub(dev);
	struct attribute **file;
	unsigned int i;

	for (file = stub->files; *file; file++)
		kfree(container_of(*file, struct devfile_stub_file, attr.attr));
	for (i = 0; i < stub->nr_variables; i++)
		kfree(stub->variables[i]);
	kvfree(stub->binary.private);
	kfree(stub);
}

static const struct device_type devfile_stub_type = {
	.uevent = devfile_stub_uevent,
	.release = devfile_stub_free,
};

/*
 * Records @err if @condition is false and there is no earlier error. Returns whether all is well.
 */
static bool devfile_stub_require(struct devfile_stub *stub, bool condition, int err)
{
	if (!stub->err && !condition)
		stub->err = err;
	return !stub->err;
}

/**
 * devfile_stub_alloc() - allocate a stub
 * @class: the class that gives the stub's subsystem
 * @devtype: the stub's DEVTYPE, or NULL
 * @parent: may be NULL
 * @fmt: the stub's name, in which only numbers may come from the back end
 *
 * Return: the stub, or NULL.
 */
struct devfile_stub *devfile_stub_alloc(IF_HAS(CONST_CLASS, const) struct class *class,
					const char *devtype, struct device *parent,
					const char *fmt, ...)
{
	struct devfile_stub *stub = kzalloc(sizeof(*stub), GFP_KERNEL);
	struct va_format name = { .fmt = fmt };
	va_list args;

	if (!stub)
		return NULL;
	device_initialize(&stub->dev);
	stub->dev.type = &devfile_stub_type;
	stub->dev.class = class;
	stub->dev.parent = parent;
	stub->group.attrs = stub->files;
	stub->groups[0] = &stub->group;
	stub->dev.groups = stub->groups;
	va_start(args, fmt);
	name.va = &args;
	stub->err = dev_set_name(&stub->dev, "%pV", &name);
	va_end(args);
	if (devtype)
		devfile_stub_variable(stub, "DEVTYPE=%s", devtype);
	return stub;
}
EXPORT_SYMBOL_GPL(devfile_stub_alloc);

/* Has the stub listed in @bus's directory. Its name must be one that no real device there has. */
void devfile_stub_list_on(struct devfile_stub *stub, struct devfile_stub_bus *bus)
{
	stub->bus_entry.bus = bus;
}
EXPORT_SYMBOL_GPL(devfile_stub_list_on);

/* Gives the stub a node in /dev. */
void devfile_stub_number(struct devfile_stub *stub, dev_t devt)
{
	stub->dev.devt = devt;
}

/* Adds a file of any size to the stub. A stub can have one such file. */
void devfile_stub_binary(struct devfile_stub *stub, const char *name, const void *bytes,
			 size_t len)
{
	if (!devfile_stub_require(stub, !stub->binary.private, -E2BIG))
		return;
	stub->binary = (struct bin_attribute)__BIN_ATTR_RO(devfile_stub, len);
	sysfs_bin_attr_init(&stub->binary);
	stub->binary.attr.name = name;
	stub->binary.private = kvmemdup(bytes, len, GFP_KERNEL);
	devfile_stub_require(stub, stub->binary.private, -ENOMEM);
}

static void devfile_stub_bytes(struct devfile_stub *stub, const char *name, const void *bytes,
			       size_t len)
{
	bool fits = stub->nr_files < DEVFILE_STUB_ENTRIES && len < PAGE_SIZE;
	struct devfile_stub_file *file;

	if (!devfile_stub_require(stub, fits, -E2BIG))
		return;
	file = kzalloc(struct_size(file, bytes, len), GFP_KERNEL);
	if (!devfile_stub_require(stub, file, -ENOMEM))
		return;
	sysfs_attr_init(&file->attr.attr);
	file->attr.attr.name = name;
	file->attr.attr.mode = 0444;
	file->attr.show = devfile_stub_show;
	file->len = len;
	memcpy(file->bytes, bytes, len);
	stub->files[stub->nr_files++] = &file->attr.attr;
}

void devfile_stub_empty_file(struct devfile_stub *stub, const char *name)
{
	devfile_stub_bytes(stub, name, "", 0);
}

/* Adds a file of one line; @fmt has no newline. */
void devfile_stub_file(struct devfile_stub *stub, const char *name, const char *fmt, ...)
{
	va_list args;
	struct va_format text = { .fmt = fmt, .va = &args };
	char *line;

	va_start(args, fmt);
	line = kasprintf(GFP_KERNEL, "%pV\n", &text);
	va_end(args);
	if (devfile_stub_require(stub, line, -ENOMEM))
		devfile_stub_bytes(stub, name, line, strlen(line));
	kfree(line);
}
EXPORT_SYMBOL_GPL(devfile_stub_file);

void devfile_stub_variable(struct devfile_stub *stub, const char *fmt, ...)
{
	bool fits = stub->nr_variables < DEVFILE_STUB_ENTRIES;
	char *variable;
	va_list args;

	if (!devfile_stub_require(stub, fits, -E2BIG))
		return;
	va_start(args, fmt);
	variable = kvasprintf(GFP_KERNEL, fmt, args);
	va_end(args);
	if (!devfile_stub_require(stub, variable, -ENOMEM))
		return;
	stub->variables[stub->nr_variables++] = variable;
	stub->uevent_size += strlen(variable) + 1;
	fits = stub->uevent_size <= DEVFILE_STUB_UEVENT_SIZE;
	devfile_stub_require(stub, fits, -E2BIG);
}
EXPORT_SYMBOL_GPL(devfile_stub_variable);

/* Adds the link "driver". Programs take the driver's name from the end of the link's target. */
static int devfile_stub_link_driver(struct devfile_stub *stub, const char *name)
{
	stub->drivers = kobject_create_and_add("drivers", &stub->dev.kobj);
	if (stub->drivers)
		stub->driver = kobject_create_and_add(name, stub->drivers);
	if (!stub->driver)
		return -ENOMEM;
	return sysfs_create_link(&stub->dev.kobj, stub->driver, "driver");
}

/**
 * devfile_stub_add() - register a stub, and send the uevents of a device that is added and bound
 * @stub: freed on failure
 * @driver: the real driver's name; left out unless it is a valid file name
 *
 * Return: a device for devfile_stub_remove(), or an error pointer.
 */
struct device *devfile_stub_add(struct devfile_stub *stub, const char *driver)
{
	bool driven = devfile_name_is_valid(driver, VIRTIO_DEVFILE_IDENTITY_DRIVER_SIZE);
	struct device *dev = &stub->dev;
	int err;

	if (driven)
		devfile_stub_variable(stub, "DRIVER=%s", driver);
	dev_set_uevent_suppress(dev, true);
	err = stub->err ?: device_add(dev);
	if (err) {
		put_device(dev);
		return ERR_PTR(err);
	}
	if (stub->bus_entry.bus) {
		stub->bus_entry.dev = dev;
		devfile_bus_entry_add(&stub->bus_entry);
	}
	if (stub->binary.private)
		err = device_create_bin_file(dev, &stub->binary);
	if (!err && driven)
		err = devfile_stub_link_driver(stub, driver);
	if (err) {
		devfile_stub_remove(dev);
		return ERR_PTR(err);
	}
	dev_set_uevent_suppress(dev, false);
	kobject_uevent(&dev->kobj, KOBJ_ADD);
	if (driven)
		kobject_uevent(&dev->kobj, KOBJ_BIND);
	return dev;
}
EXPORT_SYMBOL_GPL(devfile_stub_add);

/* Does nothing for NULL. */
void devfile_stub_remove(struct device *dev)
{
	if (!dev)
		return;
	if (to_devfile_stub(dev)->bus_entry.bus)
		devfile_bus_entry_remove(&to_devfile_stub(dev)->bus_entry);
	kobject_put(to_devfile_stub(dev)->driver);
	kobject_put(to_devfile_stub(dev)->drivers);
	device_unregister(dev);
}
EXPORT_SYMBOL_GPL(devfile_stub_remove);
