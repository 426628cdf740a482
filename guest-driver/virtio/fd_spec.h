/* SPDX-License-Identifier: GPL-2.0 */
#ifndef _DEVFILE_FD_SPEC_H
#define _DEVFILE_FD_SPEC_H

#include <linux/list.h>
#include <linux/mutex.h>

struct devfile_device;
struct devfile_spec;

/**
 * struct devfile_fd_specs - the specs of the descriptors that drivers make
 * @lock: protects @list; held while the host is asked for a spec
 * @list: only grows, until the binding is freed
 */
struct devfile_fd_specs {
	struct mutex lock;	/* nests inside no other */
	struct list_head list;
};

void devfile_fd_specs_init(struct devfile_fd_specs *kinds);
void devfile_fd_specs_exit(struct devfile_fd_specs *kinds);
const struct devfile_spec *devfile_fd_spec_get(struct devfile_device *dev, const char *name);

#endif /* _DEVFILE_FD_SPEC_H */
