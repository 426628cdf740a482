/* SPDX-License-Identifier: GPL-2.0 */
/*
 * The interface for shims. A shim is a small module that makes one class of nodes appear in the
 * matching subsystem of the guest. It hands each open to the core, virtio_devfile.ko, which
 * forwards the file's operations. shims/devfile_media.c is the smallest example.
 */
#ifndef _DEVFILE_SHIM_H
#define _DEVFILE_SHIM_H

#include <linux/cdev.h>
#include <linux/device.h>
#include <linux/fs.h>
#include <linux/module.h>

#include "../node/identity.h"

/**
 * struct devfile_shim - a device class
 * @name: the name by which specs select the shim
 * @add: makes the node appear. As far as the subsystem allows, the node must be ready to open,
 *	and its attributes must exist, before its uevent is sent.
 * @remove: undoes @add; files may stay open, and opens may be under way
 * @subsystem: optional; the name of a module that creates the shim's nodes, but from which the
 *	shim imports no symbol. The core keeps that module loaded while the shim is registered.
 * @held: private to the core
 * @link: private to the core
 *
 * No two calls of @add and @remove run at once, even for different shims.
 */
struct devfile_shim {
	const char *name;
	int (*add)(struct devfile_identity *identity);
	void (*remove)(struct devfile_identity *identity);
	const char *subsystem;
	struct module *held;
	struct list_head link;
};

#define DEVFILE_SHIM_ALIAS_PREFIX	"devfile-shim-"
#define MODULE_ALIAS_DEVFILE_SHIM(name)	MODULE_ALIAS(DEVFILE_SHIM_ALIAS_PREFIX name)

int devfile_shim_register(struct devfile_shim *shim);
void devfile_shim_unregister(struct devfile_shim *shim);
void devfile_shim_add_again(struct devfile_shim *shim,
			    bool (*wanted)(const struct devfile_identity *identity));

struct cdev *devfile_cdev_add(dev_t first, unsigned int count, struct module *owner);
void devfile_cdev_claim_node(const struct cdev *cdev, const char *directory, struct device *dev);
int devfile_identity_add_late(struct devfile_identity *identity,
			      int (*add)(struct devfile_identity *identity));
int devfile_identity_route(struct devfile_identity *identity, dev_t devt);
int devfile_identity_override(struct devfile_identity *identity, dev_t devt, struct module *owner);
int devfile_identity_open(struct devfile_identity *identity, struct file *file,
			  struct device *keep);
void devfile_shim_set_file_data(struct file *file, void *data);
void *devfile_shim_file_data(const struct file *file);

#endif /* _DEVFILE_SHIM_H */
