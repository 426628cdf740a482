/* SPDX-License-Identifier: GPL-2.0 */
#ifndef _DEVFILE_NODE_H
#define _DEVFILE_NODE_H

#include "shadow.h"
#include "shim.h"
#include "spec.h"

struct devfile_device;
struct devfile_parent;

#define DEVFILE_DIRECTORY	"devfile/"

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

/* What the host has said about a node. Only @name has been checked. */
struct devfile_offer {
	u32 id;
	const char *name;
	const void *table;
	size_t table_size;
	const void *identity;
	size_t identity_size;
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
 * @shadow: the cdev on that number, if it has one of its own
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
	struct cdev *shadow;
	struct devfile_identity identity;
};

/* node.c */
int devfile_node_add(struct devfile_device *dev, const struct devfile_offer *offer);
void devfile_node_remove(struct devfile_node *node);
int devfile_nodes_init(void);
void devfile_nodes_exit(void);

/* identity.c */
bool devfile_name_is_valid(const char *name, size_t size);
int devfile_records_load(struct devfile_records *records, const void *bytes, size_t size);

/* parent.c */
int devfile_parents_attach(struct devfile_node *node);
void devfile_parents_detach(struct devfile_node *node);
int devfile_parents_init(void);
void devfile_parents_exit(void);

/* shim.c */
int devfile_shim_attach(struct devfile_node *node);
void devfile_shim_detach(struct devfile_node *node);
ssize_t devfile_shim_show_name(struct devfile_node *node, char *buf);
ssize_t devfile_shim_show_devname(struct devfile_node *node, char *buf);
extern const struct attribute_group devfile_shim_group;

/* plain.c */
extern struct devfile_shim devfile_plain_shim;
int devfile_plain_init(void);
void devfile_plain_exit(void);

#endif /* _DEVFILE_NODE_H */
