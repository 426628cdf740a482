/* SPDX-License-Identifier: GPL-2.0 */
/*
 * Kept memory: a caller's buffer that the real driver goes on using after the ioctl returns, such
 * as a V4L2 USERPTR buffer. The protocol calls each such buffer a region.
 */
#ifndef _DEVFILE_USER_MEM_H
#define _DEVFILE_USER_MEM_H

#include <linux/fs.h>
#include <linux/llist.h>

struct devfile_device;
struct devfile_file;
struct devfile_reference;

/**
 * struct devfile_region - memory of a caller's that the real driver keeps
 * @id: identifies the region to the back end, and in devfile_file.regions
 * @mm: the address space; held with mmgrab(), and never used to access memory
 * @address: the start address in @mm
 * @len: the length, not 0
 * @dir: DEVFILE_DIR_*
 * @direct: the engine may have the pages mapped; otherwise it has a copy
 * @locked: the pages count against the RLIMIT_MEMLOCK of @mm
 * @stuck: a call on the region was abandoned, so the region stays until the file is released
 * @link: in devfile_key.uncertain, and later in the list of regions that wait for a RELEASE
 * @nr_pages: the length of @pages
 * @pages: pinned, and counted in devfile_device.kept_pages
 *
 * A region belongs to one key, and is protected by the lock on that key. Until it has a key, it
 * is private to the call that made it.
 */
struct devfile_region {
	u32 id;
	struct mm_struct *mm;
	u64 address;
	u32 len;
	u32 dir;
	bool direct;
	bool locked;
	bool stuck;
	struct llist_node link;
	unsigned int nr_pages;
	struct page *pages[];
};

struct page *devfile_shadow_page_alloc(void);
void devfile_shadow_page_put(struct page *page);
struct devfile_region *devfile_region_keep(struct file *file, const struct devfile_reference *kept);
bool devfile_region_is(const struct devfile_region *region, const struct devfile_reference *kept);
void devfile_region_unkeep(struct file *file, struct devfile_region *region);
int devfile_region_store(struct file *file, struct devfile_region *region);
int devfile_region_fetch(struct file *file, struct devfile_region *region, u64 len);

void devfile_regions_release(struct devfile_file *df);
void devfile_orphans_free(struct devfile_device *dev);

#endif /* _DEVFILE_USER_MEM_H */
