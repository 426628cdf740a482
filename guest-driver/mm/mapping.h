/* SPDX-License-Identifier: GPL-2.0 */
#ifndef _DEVFILE_MAPPING_H
#define _DEVFILE_MAPPING_H

#include <linux/mm.h>

#include "../node/file.h"
#include "../virtio/device.h"

/* What a mapping's work can be asked to do. */
enum devfile_mapping_job {
	DEVFILE_EVICT,
	DEVFILE_REFILL,
};

/**
 * struct devfile_mapping - a piece of a window that one mmap call has taken
 * @refs: one for each VMA that fork, mremap and partial munmap have made of it,
 *	and one while @work is queued
 * @unmap: allocated up front, so that unmapping cannot fail. It owns this
 *	structure, and keeps the device alive.
 * @release: its file's, referenced. The mapping keeps the real file open, so the
 *	driver may use kept memory until MUNMAP has been answered.
 * @owner: the process that made it
 * @window: where it is
 * @first: its first page there
 * @nr_pages: its length
 * @pgoff: the file offset of its first page, which is only the driver's cookie
 * @mapped: the host knows of it
 * @unmap_sent: @unmap has been run
 * @work: sends EVICT and REFILL. So they never overtake each other, even if the
 *	caller is killed.
 * @jobs: a bit for each enum devfile_mapping_job that is yet to be done
 * @refill_error: the outcome of the last refill
 * @release_work: waits for I/O to let go of its pages
 * @blanks: the pages that it shows once the device has gone
 * @resident: the window has its pages
 * @resident_link: in the list of such mappings
 * @generation: counts the times that it has lost its pages
 * @cache: VIRTIO_DEVFILE_CACHE_*
 * @order: as in struct devfile_pfnmap
 * @paged: its range has struct pages, which programs may have pinned
 * @faulty: QEMU has reported it, and reports no other until it has left the window
 * @lost: its owner has been told that an access went astray
 *
 * The lock of the device's windows protects @resident to @lost.
 */
struct devfile_mapping {
	refcount_t refs;
	struct devfile_call *unmap;
	struct devfile_call *release;
	struct pid *owner;
	struct devfile_window *window;
	unsigned long first;
	unsigned long nr_pages;
	pgoff_t pgoff;
	bool mapped;
	bool unmap_sent;

	struct work_struct work;
	unsigned long jobs;
	int refill_error;
	struct delayed_work release_work;
	struct xarray blanks;

	bool resident;
	struct list_head resident_link;
	unsigned long generation;
	u32 cache;
	u32 *order;
	bool paged;
	bool faulty;
	bool lost;
};

static inline struct devfile_windows *devfile_mapping_windows(struct devfile_mapping *mapping)
{
	return &mapping->unmap->dev->windows;
}

static inline bool devfile_mapping_in_use(struct devfile_mapping *mapping)
{
	return mapping->paged &&
	       devfile_pagemap_in_use(mapping->window, mapping->first, mapping->nr_pages);
}

/* mmap.c */
int devfile_mmap(struct file *file, struct vm_area_struct *vma);

/* mapping.c */
struct devfile_mapping *devfile_mapping_make(struct vm_area_struct *vma, u32 window, u32 flags);
void devfile_mapping_put(struct devfile_mapping *mapping);
void devfile_mapping_sigbus(struct devfile_mapping *mapping);
void devfile_mapping_zap(struct devfile_mapping *mapping);
void devfile_mapping_queue(struct devfile_mapping *mapping, enum devfile_mapping_job job);
int devfile_mapping_refill(struct devfile_mapping *mapping);

/* fault.c */
extern const struct vm_operations_struct devfile_mapping_vm_ops;

#endif /* _DEVFILE_MAPPING_H */
