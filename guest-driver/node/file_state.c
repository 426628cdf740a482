// SPDX-License-Identifier: GPL-2.0
/*
 * What an open file remembers between calls, under keys that its spec chooses. For example,
 * V4L2's QBUF stores a buffer's address under the buffer's index, and DQBUF recalls it.
 */
#include <linux/slab.h>

#include "file.h"
#include "user_mem.h"

/* Enough for a V4L2 queue of 1,024 buffers, each with three planes and a request. */
#define DEVFILE_MAX_KEYS	4096

static struct devfile_keys *devfile_file_keys(const struct file *file)
{
	struct devfile_file *df = file->private_data;

	return &df->keys;
}

void devfile_keys_init(struct devfile_keys *keys)
{
	xa_init_flags(&keys->entries, XA_FLAGS_ACCOUNT);
	init_waitqueue_head(&keys->wait);
	INIT_LIST_HEAD(&keys->locks);
}

/*
 * Frees only the entries. Their regions are also in devfile_file.regions, and are freed from
 * there.
 */
void devfile_keys_exit(struct devfile_keys *keys)
{
	struct devfile_key *entry;
	unsigned long key;

	xa_for_each(&keys->entries, key, entry)
		kfree(entry);
	xa_destroy(&keys->entries);
}

static bool devfile_keys_are_locked(struct devfile_keys *keys, const struct devfile_key_lock *lock)
{
	struct devfile_key_lock *other;

	list_for_each_entry(other, &keys->locks, link)
		if (other->first <= lock->last && lock->first <= other->last)
			return true;
	return false;
}

static bool devfile_keys_trylock(struct devfile_keys *keys, struct devfile_key_lock *lock)
{
	bool free;

	spin_lock_irq(&keys->wait.lock);
	free = !devfile_keys_are_locked(keys, lock);
	if (free)
		list_add(&lock->link, &keys->locks);
	spin_unlock_irq(&keys->wait.lock);
	return free;
}

/* Pass !@interruptible once the real driver has run the call, which can then not be restarted. */
int devfile_keys_lock(struct devfile_keys *keys, struct devfile_key_lock *lock, bool interruptible)
{
	if (interruptible)
		return wait_event_interruptible(keys->wait, devfile_keys_trylock(keys, lock));
	return wait_event_killable(keys->wait, devfile_keys_trylock(keys, lock)) ? -EINTR : 0;
}

void devfile_keys_unlock(struct devfile_keys *keys, struct devfile_key_lock *lock)
{
	spin_lock_irq(&keys->wait.lock);
	list_del(&lock->link);
	wake_up_all_locked(&keys->wait);
	spin_unlock_irq(&keys->wait.lock);
}

static struct devfile_key *devfile_key_make(struct devfile_keys *keys, u64 key, int max_keys)
{
	struct devfile_key *entry = xa_load(&keys->entries, key);

	if (entry)
		return entry;
	if (atomic_inc_return(&keys->count) <= max_keys)
		entry = kzalloc(sizeof(*entry), GFP_KERNEL_ACCOUNT);
	if (entry && !xa_insert(&keys->entries, key, entry, GFP_KERNEL))
		return entry;
	kfree(entry);
	atomic_dec(&keys->count);
	return NULL;
}

/* Finds or creates an entry before a call, so that committing cannot fail. NULL means no room. */
struct devfile_key *devfile_key_get(struct devfile_keys *keys, u64 key)
{
	return devfile_key_make(keys, key, DEVFILE_MAX_KEYS);
}

/* Frees the key's entry if it holds no value and no kept memory. */
void devfile_key_put(struct devfile_keys *keys, u64 key)
{
	struct devfile_key *entry = xa_load(&keys->entries, key);

	if (entry->value || entry->region || !llist_empty(&entry->uncertain))
		return;
	kfree(xa_erase(&keys->entries, key));
	atomic_dec(&keys->count);
}

/* Records that the real driver still uses what the entry holds. */
void devfile_key_confirm(struct devfile_keys *keys, struct devfile_key *entry)
{
	entry->stamp = atomic64_inc_return(&keys->stamp);
}

/* Stores a new value and region. The real driver has let go of the key's other regions. */
void devfile_key_commit(struct file *file, struct devfile_key *entry, u64 value,
			struct devfile_region *region)
{
	struct llist_node *uncertain = __llist_del_all(&entry->uncertain);
	struct devfile_region *old, *next;

	llist_for_each_entry_safe(old, next, uncertain, link)
		devfile_region_unkeep(file, old);
	if (entry->region && entry->region != region)
		devfile_region_unkeep(file, entry->region);
	entry->value = value;
	entry->region = region;
	devfile_key_confirm(devfile_file_keys(file), entry);
}

/*
 * Handles a new region that the real driver seems to have rejected. A call can fail after the
 * driver has taken the memory: vb2_core_qbuf() leaves the buffer prepared if streaming does not
 * start. So a direct region stays pinned until the key's next commit, or the driver could write
 * to pages that the guest has reused.
 */
void devfile_key_add_uncertain(struct file *file, struct devfile_key *entry,
			       struct devfile_region *region)
{
	if (!region->direct) {
		devfile_region_unkeep(file, region);
		return;
	}
	__llist_add(&region->link, &entry->uncertain);
	devfile_key_confirm(devfile_file_keys(file), entry);
}

int devfile_key_recall(struct file *file, u64 key, u64 *value)
{
	struct devfile_key_lock lock = { .first = key, .last = key };
	struct devfile_keys *keys = devfile_file_keys(file);
	struct devfile_key *entry;
	int err;

	err = devfile_keys_lock(keys, &lock, false);
	if (err)
		return err;
	entry = xa_load(&keys->entries, key);
	*value = entry ? entry->value : 0;
	devfile_keys_unlock(keys, &lock);
	return 0;
}

int devfile_key_sync(struct file *file, u64 key, u64 len)
{
	struct devfile_key_lock lock = { .first = key, .last = key };
	struct devfile_keys *keys = devfile_file_keys(file);
	struct devfile_key *entry;
	int err;

	err = devfile_keys_lock(keys, &lock, false);
	if (err)
		return err;
	entry = xa_load(&keys->entries, key);
	if (entry && entry->region)
		err = devfile_region_fetch(file, entry->region, len);
	devfile_keys_unlock(keys, &lock);
	return err;
}

/*
 * Stores a pinned region under the key that the real driver has returned for it. @stamp is from
 * before the call was sent. The driver uses the memory whatever goes wrong here, so after an
 * error the region stays pinned until the file is released.
 */
void devfile_key_adopt(struct file *file, u64 key, struct devfile_region *region, u64 stamp)
{
	struct devfile_key_lock lock = { .first = key, .last = key };
	struct devfile_keys *keys = devfile_file_keys(file);
	struct devfile_key *entry;

	if (devfile_keys_lock(keys, &lock, false))
		return;
	/*
	 * DEVFILE_MAX_KEYS is not needed here, since the limit on kept memory bounds these
	 * entries.
	 */
	entry = devfile_key_make(keys, key, INT_MAX);
	/*
	 * The key was not locked during the call, so the driver may have returned it for a later
	 * call already.
	 */
	if (entry && entry->stamp > stamp)
		devfile_key_add_uncertain(file, entry, region);
	else if (entry)
		devfile_key_commit(file, entry, region->address, region);
	devfile_keys_unlock(keys, &lock);
}

/*
 * Forgets the keys from @first to @last. Skips those committed after @stamp, which is from before
 * the call was sent: the real driver may have got them after this call.
 */
int devfile_keys_forget(struct file *file, u64 first, u64 last, u64 stamp)
{
	struct devfile_key_lock lock = { .first = first, .last = last };
	struct devfile_keys *keys = devfile_file_keys(file);
	struct devfile_key *entry;
	unsigned long key;
	int err;

	if (first > last)
		return 0;
	err = devfile_keys_lock(keys, &lock, false);
	if (err)
		return err;
	xa_for_each_range(&keys->entries, key, entry, first, last) {
		if (entry->stamp > stamp)
			continue;
		devfile_key_commit(file, entry, 0, NULL);
		devfile_key_put(keys, key);
	}
	devfile_keys_unlock(keys, &lock);
	return 0;
}
