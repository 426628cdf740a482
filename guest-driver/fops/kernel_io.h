/* SPDX-License-Identifier: GPL-2.0 */
/* Synchronous calls, for a shim that uses a node itself. */
#ifndef _DEVFILE_KERNEL_IO_H
#define _DEVFILE_KERNEL_IO_H

#include <linux/fs.h>

#include "../node/identity.h"

struct file *devfile_kernel_open(struct devfile_identity *identity);
struct file *devfile_kernel_open_as(struct devfile_identity *identity, int mode);
void devfile_kernel_close(struct file *file);
struct file *devfile_kernel_dup(struct file *file);
void devfile_kernel_hurry_close(struct file *file);
void devfile_kernel_note_stall(struct devfile_identity *identity);
bool devfile_kernel_is_stalled(struct devfile_identity *identity);
u32 devfile_kernel_handle(const struct file *file);
wait_queue_head_t *devfile_kernel_wait_queue(const struct file *file);
int devfile_kernel_ioctl(struct file *file, unsigned int cmd, void *arg);
int devfile_kernel_ioctl_value(struct file *file, unsigned int cmd, u64 value);
int devfile_kernel_ioctl_read(struct file *file, unsigned int cmd, void *result, size_t len);
int devfile_kernel_ioctl_write(struct file *file, unsigned int cmd, void *arg, size_t len);
int devfile_kernel_ioctl_update(struct file *file, unsigned int cmd, void *arg);
int devfile_kernel_ioctl_nested(struct file *file, unsigned int cmd, void *arg, size_t slot,
				const void *data, u32 data_len);
int devfile_kernel_flock(struct file *real, struct file *file, int cmd, struct file_lock *lock);

#endif /* _DEVFILE_KERNEL_IO_H */
