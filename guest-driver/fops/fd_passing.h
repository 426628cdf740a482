/* SPDX-License-Identifier: GPL-2.0 */
/* File descriptors that an ioctl passes to the real driver, or gets from it. */
#ifndef _DEVFILE_FD_PASSING_H
#define _DEVFILE_FD_PASSING_H

#include <linux/fs.h>

struct devfile_node;

/**
 * struct devfile_new_fd - a descriptor that the real driver may return; starts zeroed
 * @parent: the file that the ioctl is made on
 * @df: holds the new handle and its RELEASE call, until @file takes it over
 * @file: the new file, which is not installed yet
 * @fd: the descriptor number reserved for @file
 */
struct devfile_new_fd {
	struct file *parent;
	struct devfile_file *df;
	struct file *file;
	int fd;
};

u32 devfile_passed_fd_get(struct file *parent, s64 fd, struct file **held);

int devfile_new_fd_prepare(struct devfile_new_fd *new_fd, struct file *parent, const char *kind);
struct devfile_file *devfile_new_fd_adopt(const struct devfile_node *node, int *bits);
int devfile_new_fd_reserve(struct devfile_new_fd *new_fd, u32 bits);
void devfile_new_fd_finish(struct devfile_new_fd *new_fd, bool open, bool delivered);

#endif /* _DEVFILE_FD_PASSING_H */
