/* SPDX-License-Identifier: GPL-2.0 */
/*
 * The interface for shims. A shim gives a node its identity in one of the
 * guest's own subsystems, and hands each open to the core, which does the rest.
 */
#ifndef _DEVFILE_SHIM_H
#define _DEVFILE_SHIM_H

#include <linux/cdev.h>
#include <linux/device.h>
#include <linux/fs.h>
#include <linux/module.h>
#include <linux/virtio_devfile.h>
#include <linux/virtio_devfile_identity.h>

struct devfile_identity;

/* Returns the far side's number for one of the guest's, or the reverse. */
typedef s32 (*devfile_renumber_t)(struct devfile_identity *identity, s32 number, bool to_far);

/**
 * struct devfile_identity - what a shim knows of a node
 * @entry: the node's entry in the devfile class; a reference to it keeps this
 *	structure alive
 * @parent: the parent for the shim's devices, until remove() returns; NULL if
 *	the node has no hardware
 * @source: the far side's name for the node, checked to be a harmless file name
 * @dev: set by the shim's add(): the device that has the node's number. If its
 *	uevents are suppressed, the core announces it.
 * @directory: set by the shim's add() if the node is not directly in /dev, as
 *	"input/", or to NULL if it has no file there
 * @data: the shim's own
 * @renumber: see devfile_identity_set_renumber()
 */
struct devfile_identity {
	struct device *entry;
	struct device *parent;
	char source[VIRTIO_DEVFILE_NAME_SIZE];
	struct device *dev;
	const char *directory;
	void *data;
	devfile_renumber_t renumber;
};

/**
 * struct devfile_shim - a device class
 * @name: as specs name it
 * @add: makes the node appear. As far as the subsystem allows, opening must
 *	work and its attributes must exist before its uevent is sent.
 * @remove: undoes @add; files may stay open, and opens may be under way
 * @subsystem: optional; a module that makes the shim's nodes, but that it uses
 *	no symbol of. The core keeps it loaded while the shim is registered.
 * @held: the core's own
 * @link: the core's own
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
int devfile_identity_route(struct devfile_identity *identity, dev_t devt);
int devfile_identity_shadow(struct devfile_identity *identity, dev_t devt, struct module *owner);
void devfile_identity_set_renumber(struct devfile_identity *identity, devfile_renumber_t renumber);
int devfile_identity_open(struct devfile_identity *identity, struct file *file,
			  struct device *keep);

/* For a shim that uses a node itself. */
struct file *devfile_client_open(struct devfile_identity *identity);
struct file *devfile_client_open_as(struct devfile_identity *identity, int mode);
void devfile_client_close(struct file *file);
u32 devfile_client_handle(const struct file *file);
wait_queue_head_t *devfile_client_events(const struct file *file);
int devfile_client_ioctl(struct file *file, unsigned int cmd, void *arg);
int devfile_client_command(struct file *file, unsigned int cmd, u64 value);
int devfile_client_query(struct file *file, unsigned int cmd, void *result, size_t len);

/* The files that the node's spec names in its attribute lines. */
const void *devfile_identity_bytes(const struct devfile_identity *identity, const char *path,
				   size_t *len);
char *devfile_identity_text(const struct devfile_identity *identity, const char *path, char *text,
			    size_t size);
char *devfile_identity_variable(const struct devfile_identity *identity, const char *path,
				const char *prefix, char *text, size_t size);
u32 devfile_identity_number(const struct devfile_identity *identity, const char *path,
			    unsigned int base, u32 max);

#endif /* _DEVFILE_SHIM_H */
