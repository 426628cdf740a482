/* SPDX-License-Identifier: GPL-2.0 */
/* What an open file remembers between calls, under keys that its spec chooses. */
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
 * @region: the kept memory at that address, or NULL
 * @uncertain: direct regions from later calls that the real driver seemed to reject, but may
 *	still use; see devfile_key_add_uncertain()
 * @stamp: the value of devfile_keys.stamp when the entry was last committed
 *
 * Protected by a struct devfile_key_lock that covers the key.
 */
struct devfile_key {
	u64 value;
	struct devfile_region *region;
	struct llist_head uncertain;
	u64 stamp;
};

/**
 * struct devfile_key_lock - an exclusive lock on a range of keys
 * @link: in the file's list of locks
 * @first: the lowest key
 * @last: the highest key
 *
 * A call locks its keys from before it is sent until it has committed them. So keys change in the
 * order in which the real driver saw the calls, and a recall never reads a stale value.
 */
struct devfile_key_lock {
	struct list_head link;
	u64 first;
	u64 last;
};

/**
 * struct devfile_keys - all the keys of one file
 * @entries: struct devfile_key by key
 * @count: the number of @entries
 * @stamp: counts commits
 * @wait: the tasks that wait to lock keys; its spinlock protects @locks
 * @locks: the locked ranges, of which no two overlap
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

/* The caller must have locked the key. */
struct devfile_key *devfile_key_get(struct devfile_keys *keys, u64 key);
void devfile_key_put(struct devfile_keys *keys, u64 key);
void devfile_key_commit(struct file *file, struct devfile_key *entry, u64 value,
			struct devfile_region *region);
void devfile_key_confirm(struct devfile_keys *keys, struct devfile_key *entry);
void devfile_key_add_uncertain(struct file *file, struct devfile_key *entry,
			       struct devfile_region *region);

/* These functions lock the keys themselves. */
int devfile_key_recall(struct file *file, u64 key, u64 *value);
int devfile_key_sync(struct file *file, u64 key, u64 len);
void devfile_key_adopt(struct file *file, u64 key, struct devfile_region *region, u64 stamp);
int devfile_keys_forget(struct file *file, u64 first, u64 last, u64 stamp);

#endif /* _DEVFILE_FILE_STATE_H */
