// SPDX-License-Identifier: GPL-2.0
/* Allocates space in the windows, and the inode through which all their user mappings are found. */
#include <linux/fs_context.h>
#include <linux/mm.h>
#include <linux/mount.h>
#include <linux/pseudo_fs.h>
#include <linux/virtio_config.h>

#include "window.h"

/*
 * A private file system that supplies one inode for each device. A node's inode in /dev will not
 * do, since there may be several, and they may outlive the device.
 */
static struct vfsmount *devfile_windowfs;

int devfile_windows_init(struct devfile_windows *windows, struct virtio_device *vdev)
{
	struct virtio_shm_region region;
	unsigned int id;

	windows->inode = alloc_anon_inode(devfile_windowfs->mnt_sb);
	if (IS_ERR(windows->inode))
		return PTR_ERR(windows->inode);
	init_rwsem(&windows->lock);
	INIT_LIST_HEAD(&windows->resident);
	init_waitqueue_head(&windows->wait);
	for (id = 0; id < ARRAY_SIZE(windows->window); id++) {
		struct devfile_window *window = &windows->window[id];

		mt_init_flags(&window->space, MT_FLAGS_ALLOC_RANGE);
		xa_init_flags(&window->mappings, XA_FLAGS_ACCOUNT);
		xa_init(&window->pagemaps);
		if (virtio_get_shm_region(vdev, &region, id) && PAGE_ALIGNED(region.addr)) {
			window->first_pfn = PHYS_PFN(region.addr);
			window->nr_pages = PHYS_PFN(region.len);
		}
	}
	return 0;
}

void devfile_windows_exit(struct devfile_windows *windows)
{
	unsigned int id;

	for (id = 0; id < ARRAY_SIZE(windows->window); id++) {
		mtree_destroy(&windows->window[id].space);
		devfile_pagemaps_put(&windows->window[id]);
	}
	iput(windows->inode);
}

int devfile_window_alloc(struct devfile_window *window, unsigned long nr_pages,
			 unsigned long *first)
{
	if (nr_pages > window->nr_pages)
		return -ENOMEM;
	/*
	 * I/O from an earlier epoch may still have a range pinned. Leave that allocated, and try
	 * the next.
	 */
	do {
		if (mtree_alloc_range(&window->space, first, window, nr_pages, 0,
				      window->nr_pages - 1, GFP_KERNEL))
			return -ENOMEM;
	} while (devfile_pagemap_in_use(window, *first, nr_pages));
	return 0;
}

void devfile_window_free(struct devfile_window *window, unsigned long first)
{
	mtree_erase(&window->space, first);
}

static int devfile_windowfs_init_context(struct fs_context *fc)
{
	return init_pseudo(fc, VIRTIO_DEVFILE_MAGIC) ? 0 : -ENOMEM;
}

/* The type has no .owner, since the module's own mount would then keep the module loaded. */
static struct file_system_type devfile_windowfs_type = {
	.name = "devfile",
	.init_fs_context = devfile_windowfs_init_context,
	.kill_sb = kill_anon_super,
};

int __init devfile_windowfs_init(void)
{
	devfile_windowfs = kern_mount(&devfile_windowfs_type);
	return PTR_ERR_OR_ZERO(devfile_windowfs);
}

void devfile_windowfs_exit(void)
{
	kern_unmount(devfile_windowfs);
	/* Inodes are freed after a grace period. */
	rcu_barrier();
}
