/* SPDX-License-Identifier: GPL-2.0 */
/* Windows: the virtio shared memory regions in which the host maps real drivers' pages. */
#ifndef _DEVFILE_WINDOW_H
#define _DEVFILE_WINDOW_H

#include <linux/maple_tree.h>
#include <linux/rwsem.h>
#include <linux/virtio_devfile.h>
#include <linux/wait.h>
#include <linux/workqueue.h>
#include <linux/xarray.h>

struct virtio_device;

/**
 * struct devfile_window - a shared memory region
 * @first_pfn: the window's first page frame; constant
 * @nr_pages: the window's size, or 0 if the device lacks this window; constant
 * @space: the allocated page ranges; has its own lock
 * @mappings: by their first page; protected by the lock of struct devfile_windows
 * @pagemaps: the parts that have struct pages; protected by the lock in pagemap.c
 * @dma: every device of the VM can reach the window by DMA; protected as @mappings is
 */
struct devfile_window {
	unsigned long first_pfn;
	unsigned long nr_pages;
	struct maple_tree space;
	struct xarray mappings;
	struct xarray pagemaps;
	bool dma;
};

/**
 * struct devfile_windows - a device's windows, and all user mappings of them
 * @window: by VIRTIO_DEVFILE_WINDOW_*
 * @inode: supplies the f_mapping of every open file, so that unmap_mapping_range() finds all
 *	their VMAs; constant
 * @lock: protects @gone, @resident and the state of each mapping. A fault holds it for reading
 *	while it maps pages. It is never held while waiting for the back end.
 * @gone: the device has stopped, so faults get blank pages
 * @resident: the mappings that have pages, those filled longest ago first
 * @wait: woken when a mapping's work item has finished a job
 * @revoked_work: asks the host which mappings' pages the real drivers want back
 * @state_work: acts on struct virtio_devfile_window_state
 */
struct devfile_windows {
	struct devfile_window window[VIRTIO_DEVFILE_WINDOW_RO + 1];
	struct inode *inode;
	struct rw_semaphore lock;
	bool gone;
	struct list_head resident;
	wait_queue_head_t wait;
	struct delayed_work revoked_work;
	struct work_struct state_work;
};

/* window.c */
int devfile_windows_init(struct devfile_windows *windows, struct virtio_device *vdev);
void devfile_windows_exit(struct devfile_windows *windows);

int devfile_window_alloc(struct devfile_window *window, unsigned long nr_pages,
			 unsigned long *first);
void devfile_window_free(struct devfile_window *window, unsigned long first);

int devfile_windowfs_init(void);
void devfile_windowfs_exit(void);

/* pagemap.c */
#ifdef CONFIG_ZONE_DEVICE
bool devfile_pagemap_cover(struct devfile_window *window, unsigned long first,
			   unsigned long nr_pages);
bool devfile_pagemap_in_use(struct devfile_window *window, unsigned long first,
			    unsigned long nr_pages);
void devfile_pagemaps_put(struct devfile_window *window);
#else
static inline bool devfile_pagemap_cover(struct devfile_window *window, unsigned long first,
					 unsigned long nr_pages)
{
	return false;
}

static inline bool devfile_pagemap_in_use(struct devfile_window *window, unsigned long first,
					  unsigned long nr_pages)
{
	return false;
}

static inline void devfile_pagemaps_put(struct devfile_window *window)
{
}
#endif

#endif /* _DEVFILE_WINDOW_H */
