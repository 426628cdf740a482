/* SPDX-License-Identifier: GPL-2.0 */
#ifndef _DEVFILE_NODE_H
#define _DEVFILE_NODE_H

#include <linux/mutex.h>
#include <linux/workqueue.h>

#include "../spec/spec.h"
#include "identity.h"

struct cdev;
struct devfile_device;
struct devfile_parent;
struct devfile_shim;

/* Room for a name and a suffix. */
#define DEVFILE_UNIQUE_NAME_SIZE	(VIRTIO_DEVFILE_NAME_SIZE + 16)

/**
 * struct devfile_records - a node's identity as it was sent, verified
 * @bytes: all records, with the parents' strings sanitized
 * @size: of @bytes
 * @kind: of @hardware, or 0
 * @hardware: the USB, PCI or platform device's record, or NULL
 * @interface: may be NULL
 */
struct devfile_records {
	void *bytes;
	size_t size;
	u32 kind;
	const void *hardware;
	const struct virtio_devfile_identity_usb_interface *interface;
};

/**
 * struct devfile_shadows - the shadows of a node, and of the descriptors that it has made
 * @lock: protects @list, @last_write and every shadow's pages. Held across calls, and
 *	taken inside mmap_lock.
 * @list: the shadows
 * @last_write: when a page last became writable, in jiffies
 * @writeback: sends what programs have written once they pause, without a sync point
 */
struct devfile_shadows {
	struct mutex lock;	/* taken outside the lock of a shadow's page */
	struct list_head list;
	unsigned long last_write;
	struct delayed_work writeback;
};

/**
 * struct devfile_node - a node that the host offers
 * @sysfs: its entry in the devfile class; also counts references to it
 * @dev: referenced
 * @id: the host's number for it
 * @spec: verified, over a table that the node owns
 * @records: its identity
 * @parent: the hardware above it, or NULL
 * @shadows: its mappings that are copies; has its own lock
 * @device_link: in the device's list, and protected as that is
 * @shim_link: in the list of all nodes
 * @shim: what has given it its identity; NULL if that has been unloaded
 * @name: in /dev/devfile; with a suffix if another node has the same
 * @devt: the device number that leads to it, or 0
 * @cdev: the cdev on that number, if it has one of its own
 * @identity: shared with @shim
 *
 * @shim_link to @identity are protected by the lock in shim.c. The rest are
 * constant.
 */
struct devfile_node {
	struct device sysfs;
	struct devfile_device *dev;
	u32 id;
	struct devfile_spec spec;
	struct devfile_records records;
	struct devfile_parent *parent;
	struct devfile_shadows shadows;
	struct list_head device_link;

	struct list_head shim_link;
	struct devfile_shim *shim;
	char name[DEVFILE_UNIQUE_NAME_SIZE];
	dev_t devt;
	struct cdev *cdev;
	struct devfile_identity identity;
};

/* identity.c */
bool devfile_name_is_valid(const char *name, size_t size);
int devfile_records_load(struct devfile_records *records, const void *bytes, size_t size);

#endif /* _DEVFILE_NODE_H */
