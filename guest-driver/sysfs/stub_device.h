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

struct devfile_stub;

__printf(4, 5)
struct devfile_stub *devfile_stub_alloc(IF_HAS(CONST_CLASS, const) struct class *class,
					const char *devtype, struct device *parent,
					const char *fmt, ...);
void devfile_stub_directory(struct devfile_stub *stub, const char *name);
void devfile_stub_bytes(struct devfile_stub *stub, const char *name, const void *bytes,
			size_t len);
__printf(3, 4)
void devfile_stub_file(struct devfile_stub *stub, const char *name, const char *fmt, ...);
__printf(2, 3)
void devfile_stub_variable(struct devfile_stub *stub, const char *fmt, ...);
struct device *devfile_stub_add(struct devfile_stub *stub, const char *driver);
void devfile_stub_remove(struct device *dev);

#endif /* _DEVFILE_STUB_DEVICE_H */
