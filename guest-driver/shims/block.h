/* SPDX-License-Identifier: GPL-2.0 */
/* The state of a forwarded disk, shared by the files of devfile_block.ko. */
#ifndef _DEVFILE_BLOCK_H
#define _DEVFILE_BLOCK_H

#include <linux/blk-mq.h>

#include "../fops/async_io.h"
#include "../sysfs/shim.h"

#define DEVFILE_DISK_SEGMENTS	128

/**
 * struct devfile_disk - a forwarded block node
 * @identity: the node; holds a reference to its entry
 * @gendisk: its release frees this structure
 * @tags: the tag set, with one hardware queue
 * @index: determines the disk's name, and a SCSI disk's device numbers
 * @scan: looks for partitions
 * @teardown: removes @gendisk
 * @gone: completed by @teardown
 * @users: opens of the disk and its partitions
 * @is_removed: @teardown has removed @gendisk
 * @file: the real file, open while there are @users
 * @handle: the handle of @file, for requests, which read it without a lock
 * @events: an entry on the wait queue of @file, which queues @refresh
 * @refresh: asks @file for the size and the read-only state
 * @cannot_write: @file is open for reading only
 *
 * @users and what follows change under the gendisk's open_mutex.
 */
struct devfile_disk {
	struct devfile_identity *identity;
	struct gendisk *gendisk;
	struct blk_mq_tag_set tags;
	int index;
	struct work_struct scan;
	struct work_struct teardown;
	struct completion gone;

	unsigned int users;
	bool is_removed;
	struct file *file;
	u32 handle;
	wait_queue_entry_t events;
	struct delayed_work refresh;
	bool cannot_write;
};

extern struct workqueue_struct *devfile_disk_wq;

/* block_disk.c */
void devfile_disk_free_index_if_unused(struct devfile_disk *disk);

/* block_file.c */
extern const struct block_device_operations devfile_disk_fops;
void devfile_disk_init_file(struct devfile_disk *disk);
void devfile_disk_set_size(struct devfile_disk *disk, u64 sectors);

/* block_queue.c */
int devfile_disk_alloc_tags(struct devfile_disk *disk);

#endif /* _DEVFILE_BLOCK_H */
