/* SPDX-License-Identifier: GPL-2.0 */
/* Mappings that show a real driver's pages through a window. */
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
 * @unmap: the MUNMAP call; allocated up front, so that unmapping cannot fail. Its destructor
 *	frees this structure, and it keeps the device alive.
 * @release: a reference to the file's RELEASE call. The mapping keeps the real file open, so the
 *	real driver may use kept memory until MUNMAP has been answered.
 * @owner: the process that called mmap
 * @window: the window that holds the mapping
 * @first: the mapping's first page in @window
 * @nr_pages: the mapping's length
 * @pgoff: the file offset of the first page, which only the real driver interprets
 * @mapped: MMAP has succeeded, so the host needs a MUNMAP
 * @unmap_sent: @unmap has been run
 * @work: sends EVICT and REFILL. Sending both from one work item keeps them in order, even if the
 *	caller is killed.
 * @jobs: a bit for each enum devfile_mapping_job that is yet to be done
 * @refill_error: the outcome of the last refill
 * @release_work: waits until no I/O has the pages pinned
 * @blanks: the zeroed pages that the mapping shows once the device has gone
 * @resident: the host has put the real driver's pages into the window
 * @resident_link: in devfile_windows.resident
 * @generation: counts how often the pages have been taken away
 * @cache: VIRTIO_DEVFILE_CACHE_*
 * @order: as in struct devfile_pfnmap
 * @paged: the range has struct pages, which programs may have pinned
 * @faulty: QEMU has reported a fault on this mapping, and reports no other until this one has
 *	left the window
 * @lost: @owner has been sent SIGBUS, because an access may have reached the wrong memory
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
