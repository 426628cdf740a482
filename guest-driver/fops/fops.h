/* SPDX-License-Identifier: GPL-2.0 */
/* The file operations of a forwarded node. fops.c has their table. */
#ifndef _DEVFILE_FOPS_H
#define _DEVFILE_FOPS_H

#include "../node/file.h"

/* fops.c */
const struct file_operations *devfile_file_fops(u32 bits);
void devfile_file_attach(struct devfile_file *df, struct file *file, u32 bits);
struct devfile_file *devfile_file_of(const struct file *file);
int devfile_file_open(struct devfile_node *node, struct file *file, struct device *keep);

/* read_write.c */
ssize_t devfile_read_iter(struct kiocb *iocb, struct iov_iter *iter);
ssize_t devfile_write_iter(struct kiocb *iocb, struct iov_iter *iter);

/* write_command.c */
ssize_t devfile_write_command(struct kiocb *iocb, struct iov_iter *iter);

/* poll.c */
__poll_t devfile_poll(struct file *file, poll_table *table);
__poll_t devfile_poll_now(struct file *file, __poll_t events);
int devfile_fasync(int fd, struct file *file, int on);

/* flock.c */
int devfile_flock(struct file *file, int cmd, struct file_lock *lock);

/* kernel_io.c */
void *devfile_encode_flat_ioctl(struct virtio_devfile_ioctl *body, unsigned int cmd, size_t len);

#endif /* _DEVFILE_FOPS_H */
