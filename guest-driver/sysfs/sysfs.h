/* SPDX-License-Identifier: GPL-2.0 */
/* Adds and removes nodes. Private to virtio_devfile.ko; shims use shim.h. */
#ifndef _DEVFILE_SYSFS_H
#define _DEVFILE_SYSFS_H

#include "../node/node.h"
#include "shim.h"

#define DEVFILE_DIRECTORY	"devfile/"

/* A node as the host describes it. Only @name has been checked. */
struct devfile_node_info {
	u32 id;
	const char *name;
	const void *table;
	size_t table_size;
	const void *identity;
	size_t identity_size;
};

/* node_class.c */
int devfile_node_add(struct devfile_device *dev, const struct devfile_node_info *info);
void devfile_node_remove(struct devfile_node *node);
int devfile_nodes_init(void);
void devfile_nodes_exit(void);

/* parent_device.c */
int devfile_parents_attach(struct devfile_node *node);
void devfile_parents_detach(struct devfile_node *node);
int devfile_parents_init(void);
void devfile_parents_exit(void);

/* settings.c */
void devfile_settings_init(struct devfile_node *node);
int devfile_settings_add(struct devfile_node *node);
void devfile_settings_remove(struct devfile_node *node);

/* shim_registry.c */
int devfile_shim_attach(struct devfile_node *node);
void devfile_shim_detach(struct devfile_node *node);
ssize_t devfile_shim_show_name(struct devfile_node *node, char *buf);
ssize_t devfile_shim_show_devname(struct devfile_node *node, char *buf);
extern const struct attribute_group devfile_shim_group;

/* plain_shim.c */
extern struct devfile_shim devfile_plain_shim;
int devfile_plain_init(void);
void devfile_plain_exit(void);

#endif /* _DEVFILE_SYSFS_H */
