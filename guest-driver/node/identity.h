/* SPDX-License-Identifier: GPL-2.0 */
/* A node's identity as shims see it: its name, its parent, and sysfs files of the real device. */
#ifndef _DEVFILE_IDENTITY_H
#define _DEVFILE_IDENTITY_H

#include <linux/device.h>
#include <linux/virtio_devfile.h>
#include <linux/virtio_devfile_identity.h>

struct devfile_identity;

/* Translates a number, such as a sound card's, from the guest's to the back end's or back. */
typedef s32 (*devfile_renumber_t)(struct devfile_identity *identity, s32 number, bool to_remote);

/**
 * struct devfile_identity - what a shim knows of a node
 * @entry: the node's entry in the devfile class; a reference to it keeps this
 *	structure alive
 * @parent: the parent for the shim's devices, until remove() returns; NULL if
 *	the node has no hardware
 * @source: the node's name on the device's machine, checked to be a harmless file name
 * @dev: set by the shim's add(): the device that has the node's number. If its
 *	uevents are suppressed, the core announces it.
 * @directory: set by the shim's add() if the node is not directly in /dev, as
 *	"input/", or to NULL if it has no file there
 * @data: private to the shim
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

void devfile_identity_set_renumber(struct devfile_identity *identity, devfile_renumber_t renumber);

/* Read the sysfs files that the node's spec names in its attribute lines. */
const void *devfile_identity_bytes(const struct devfile_identity *identity, const char *path,
				   size_t *len);
char *devfile_identity_text(const struct devfile_identity *identity, const char *path, char *text,
			    size_t size);
char *devfile_identity_variable(const struct devfile_identity *identity, const char *path,
				const char *prefix, char *text, size_t size);
u32 devfile_identity_number(const struct devfile_identity *identity, const char *path,
			    unsigned int base, u32 max);

#endif /* _DEVFILE_IDENTITY_H */
