/* SPDX-License-Identifier: GPL-2.0 */
#ifndef _DEVFILE_SHADOW_H
#define _DEVFILE_SHADOW_H

#include <linux/mutex.h>
#include <linux/workqueue.h>

struct vm_area_struct;

/**
 * struct devfile_shadows - the shadows of a node, and of the descriptors that it has made
 * @lock: protects @list, @last_write and every shadow's pages. Held across calls, and
 *	taken inside mmap_lock.
 * @list: the shadows
 * @last_write: when a page last became writable, in jiffies
 * @writeback: sends what programs have written once they pause, without a sync point
 */
struct devfile_shadows {
	struct mutex lock;	/* taken outside the lock of a shadow's page */
	struct list_head list;
	unsigned long last_write;
	struct delayed_work writeback;
};

void devfile_shadows_init(struct devfile_shadows *shadows);
int devfile_shadows_sync(struct devfile_shadows *shadows, bool after);
int devfile_shadow_mmap(struct vm_area_struct *vma, u32 flags);

#endif /* _DEVFILE_SHADOW_H */
