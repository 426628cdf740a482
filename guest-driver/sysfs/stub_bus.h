/* SPDX-License-Identifier: GPL-2.0 */
/* Lists a stub in /sys/bus/NAME/devices. Private to virtio_devfile.ko. */
#ifndef _DEVFILE_STUB_BUS_H
#define _DEVFILE_STUB_BUS_H

#include "stub_device.h"

/**
 * struct devfile_bus_entry - a stub's link in a bus's directory
 * @bus: the bus
 * @dev: the stub
 * @link: in devfile_stub_bus.entries
 * @exists: the link is there now
 */
struct devfile_bus_entry {
	struct devfile_stub_bus *bus;
	struct device *dev;
	struct list_head link;
	bool exists;
};

void devfile_bus_entry_add(struct devfile_bus_entry *entry);
void devfile_bus_entry_remove(struct devfile_bus_entry *entry);

#endif /* _DEVFILE_STUB_BUS_H */
