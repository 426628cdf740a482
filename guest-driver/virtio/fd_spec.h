/* SPDX-License-Identifier: GPL-2.0 */
/* A cache of the specs for descriptors that real drivers return, such as a dma-buf. */
#ifndef _DEVFILE_FD_SPEC_H
#define _DEVFILE_FD_SPEC_H

#include <linux/list.h>
#include <linux/mutex.h>

struct devfile_device;
struct devfile_spec;

/**
 * struct devfile_fd_specs - the specs that a device has fetched, one for each kind of descriptor
 * @lock: protects @list; held while the host is asked for a spec
 * @list: only grows, until the device is freed
 */
struct devfile_fd_specs {
	struct mutex lock;	/* taken with no other lock of ours held */
	struct list_head list;
};

void devfile_fd_specs_init(struct devfile_fd_specs *kinds);
void devfile_fd_specs_exit(struct devfile_fd_specs *kinds);
const struct devfile_spec *devfile_fd_spec_get(struct devfile_device *dev, const char *name);

#endif /* _DEVFILE_FD_SPEC_H */
