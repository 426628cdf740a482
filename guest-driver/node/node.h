/* SPDX-License-Identifier: GPL-2.0 */
/* A node is a device file that the host offers to this guest. */
#ifndef _DEVFILE_NODE_H
#define _DEVFILE_NODE_H

#include <linux/completion.h>
#include <linux/mutex.h>
#include <linux/workqueue.h>

#include "../spec/spec.h"
#include "identity.h"

struct cdev;
struct devfile_device;
struct devfile_shim;

/* Room for a node's name and the suffix that makes it unique. */
#define DEVFILE_UNIQUE_NAME_SIZE	(VIRTIO_DEVFILE_NAME_SIZE + 16)

/**
 * struct devfile_records - a node's identity records, after verification
 * @bytes: all records, with the parents' strings sanitized
 * @size: of @bytes
 * @kind: the record type of @hardware, or 0
 * @hardware: the USB, PCI or platform device's record, or NULL
 * @interface: the USB interface's record, or NULL
 */
struct devfile_records {
	void *bytes;
	size_t size;
	u32 kind;
	const void *hardware;
	const struct virtio_devfile_identity_usb_interface *interface;
};

/**
 * struct devfile_shadows - the shadows of a node and of the descriptors that it has returned
 * @lock: protects @list, @last_fault and every shadow's pages. Held across calls, and
 *	taken inside mmap_lock.
 * @list: the shadows
 * @last_fault: when a fault was last served, in jiffies
 * @writeback: sends programs' writes to the engine once they pause, without waiting for a sync
 *	point
 * @expiry: drops the pages a while after they were read, so that programs see the driver's writes
 *	without a sync point
 * @peer_link: in devfile_device.peers, or empty
 */
struct devfile_shadows {
	struct mutex lock;	/* taken before the lock of a shadow's page */
	struct list_head list;
	unsigned long last_fault;
	struct delayed_work writeback;
	struct delayed_work expiry;
	struct list_head peer_link;
};

/**
 * struct devfile_node - a node that the host offers
 * @sysfs: the node's entry in the devfile class; also holds the node's reference count
 * @dev: the virtio device; holds a reference
 * @id: the host's number for the node
 * @spec: verified; points into a table that the node owns
 * @records: the identity records
 * @shadows: the node's shadow mappings; has its own lock
 * @setting_turn: counts the calls for the node's settings that may still start: 1 or 0
 * @settings_closing: the settings' files are being removed, so their calls stop waiting
 * @device_link: in devfile_device.nodes, and protected as that list is
 * @shim_link: in the list of all nodes
 * @shim: the shim that has published the node; NULL if that has been unloaded
 * @name: the name in /dev/devfile; gets a suffix if another node has the same name
 * @devt: the device number whose opens lead to the node, or 0
 * @shown_devt: the number of the node's file in /dev, or 0; may be read with READ_ONCE()
 * @cdev: the node's own cdev on @devt, from devfile_identity_override(), or NULL
 * @settings: the sysfs files of the node's settings, while it is published
 * @identity: shared with @shim
 *
 * @shim_link to @identity are protected by the lock in sysfs/shim_registry.c. The other fields
 * are constant.
 */
struct devfile_node {
	struct device sysfs;
	struct devfile_device *dev;
	u32 id;
	struct devfile_spec spec;
	struct devfile_records records;
	struct devfile_shadows shadows;
	struct completion setting_turn;
	bool settings_closing;
	struct list_head device_link;

	struct list_head shim_link;
	struct devfile_shim *shim;
	char name[DEVFILE_UNIQUE_NAME_SIZE];
	dev_t devt;
	dev_t shown_devt;
	struct cdev *cdev;
	struct list_head settings;
	struct devfile_identity identity;
};

/* identity.c */
bool devfile_name_is_valid(const char *name, size_t size);
int devfile_records_load(struct devfile_records *records, const void *bytes, size_t size);
const void *devfile_records_find(const struct devfile_records *records, u32 kind, size_t *offset,
				 size_t *len);
const char *devfile_setting_name(const struct virtio_devfile_identity_setting *setting);

#endif /* _DEVFILE_NODE_H */
