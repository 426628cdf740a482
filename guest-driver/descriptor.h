/* SPDX-License-Identifier: GPL-2.0 */
#ifndef _DEVFILE_DESCRIPTOR_H
#define _DEVFILE_DESCRIPTOR_H

#include <linux/fs.h>

struct devfile_node;

/**
 * struct devfile_made - a descriptor that the driver may make; starts zeroed
 * @parent: the file whose call makes it
 * @df: has its handle and its RELEASE, until @file takes it over
 * @file: the file, which the caller does not have yet
 * @fd: reserved for @file
 */
struct devfile_made {
	struct file *parent;
	struct devfile_file *df;
	struct file *file;
	int fd;
};

u32 devfile_descriptor_hold(struct file *parent, s64 fd, struct file **held);

int devfile_made_prepare(struct devfile_made *made, struct file *parent, const char *kind);
struct devfile_file *devfile_made_adopt(const struct devfile_node *node, int *bits);
int devfile_made_reserve(struct devfile_made *made, u32 bits);
void devfile_made_finish(struct devfile_made *made, bool open, bool delivered);

#endif /* _DEVFILE_DESCRIPTOR_H */
