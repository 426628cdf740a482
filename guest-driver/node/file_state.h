/* SPDX-License-Identifier: GPL-2.0 */
#ifndef _DEVFILE_FILE_STATE_H
#define _DEVFILE_FILE_STATE_H

#include <linux/fs.h>
#include <linux/llist.h>
#include <linux/wait.h>
#include <linux/xarray.h>

struct devfile_region;

/**
 * struct devfile_key - what a file remembers under a key
 * @value: the caller's address or descriptor
 * @region: the memory at that address, or NULL
 * @uncertain: direct regions that the driver was offered since, and may have taken
 * @stamp: when it was last committed
 *
 * Protected by a claim on the key.
 */
struct devfile_key {
	u64 value;
	struct devfile_region *region;
	struct llist_head uncertain;
	u64 stamp;
};

/**
 * struct devfile_key_lock - the sole use of a range of keys
 * @link: among the file's claims
 * @first: the lowest key
 * @last: the highest
 *
 * A call claims its keys from before it is sent until it has committed them. So
 * keys change in the driver's order, and a recall never finds one out of date.
 */
struct devfile_key_lock {
	struct list_head link;
	u64 first;
	u64 last;
};

/**
 * struct devfile_keys - a file's memory
 * @entries: struct devfile_key by key
 * @count: how many
 * @stamp: counts commits
 * @wait: those who wait to claim; its lock protects @locks
 * @locks: no two overlap
 */
struct devfile_keys {
	struct xarray entries;
	atomic_t count;
	atomic64_t stamp;
	wait_queue_head_t wait;
	struct list_head locks;
};

void devfile_keys_init(struct devfile_keys *keys);
void devfile_keys_exit(struct devfile_keys *keys);

int devfile_keys_lock(struct devfile_keys *keys, struct devfile_key_lock *lock, bool interruptible);
void devfile_keys_unlock(struct devfile_keys *keys, struct devfile_key_lock *lock);

/* These need a claim. */
struct devfile_key *devfile_key_get(struct devfile_keys *keys, u64 key);
void devfile_key_put(struct devfile_keys *keys, u64 key);
void devfile_key_commit(struct file *file, struct devfile_key *entry, u64 value,
			struct devfile_region *region);
void devfile_key_confirm(struct devfile_keys *keys, struct devfile_key *entry);
void devfile_key_add_uncertain(struct file *file, struct devfile_key *entry, struct devfile_region *region);

/* These make their own. */
int devfile_key_recall(struct file *file, u64 key, u64 *value);
int devfile_key_sync(struct file *file, u64 key, u64 len);
void devfile_key_adopt(struct file *file, u64 key, struct devfile_region *region, u64 stamp);
int devfile_keys_forget(struct file *file, u64 first, u64 last, u64 stamp);

#endif /* _DEVFILE_FILE_STATE_H */
