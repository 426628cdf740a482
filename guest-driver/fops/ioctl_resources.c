// SPDX-License-Identifier: GPL-2.0
/*
 * An ioctl's references: the fields that hold a descriptor, or the address of kept memory. They
 * are added by the spec walk, prepared for the request, resolved from the reply, and finished
 * once the caller has its results.
 */
#include <linux/file.h>
#include <linux/slab.h>

#include "../node/file.h"
#include "../node/user_mem.h"
#include "ioctl_resources.h"

static struct devfile_keys *devfile_references_keys(const struct devfile_references *references)
{
	struct devfile_file *df = references->file->private_data;

	return &df->keys;
}

/* Appends a reference to *@references, which starts as NULL. The walk bounds their number. */
int devfile_references_add(struct devfile_references **references,
			   const struct devfile_reference *found)
{
	struct devfile_references *old = *references, *grown;
	u32 i, count = old ? old->count : 0;

	for (i = 0; i < count && found->keyed; i++)
		if (old->list[i].found.keyed && old->list[i].found.key == found->key)
			return -EINVAL;

	grown = krealloc(old, struct_size(grown, list, count + 1), GFP_KERNEL_ACCOUNT);
	if (!grown)
		return -ENOMEM;
	if (!count)
		*grown = (struct devfile_references) { .lock.first = U64_MAX };
	grown->list[grown->count++] = (struct devfile_referent) {
		.found = *found,
		.value = found->value,
	};
	if (found->keyed) {
		grown->lock.first = min(grown->lock.first, found->key);
		grown->lock.last = max(grown->lock.last, found->key);
	}
	*references = grown;
	return 0;
}

static bool devfile_referent_has_new_region(const struct devfile_referent *referent)
{
	return referent->region && referent->region != referent->entry->region;
}

static int devfile_referent_keep(struct devfile_referent *referent, struct file *file)
{
	struct devfile_region *region = referent->entry->region;

	if (!region || !devfile_region_is(region, &referent->found))
		region = devfile_region_keep(file, &referent->found);
	if (IS_ERR_OR_NULL(region))
		return PTR_ERR_OR_ZERO(region);
	referent->region = region;
	referent->word = region->id;

	/*
	 * Send only memory that the real driver reads, so that it cannot see the old contents of
	 * an output buffer. Bytes that the driver skips therefore come back as zeros.
	 */
	if (region->dir & DEVFILE_DIR_IN)
		return devfile_region_store(file, region);
	return 0;
}

static int devfile_referent_pin(struct devfile_referent *referent, struct file *file)
{
	struct devfile_region *region = devfile_region_keep(file, &referent->found);

	if (IS_ERR(region))
		return PTR_ERR(region);
	if (!region)
		return referent->found.len ? -EFAULT : 0;
	referent->region = region;
	referent->word = region->id;
	return 0;
}

static int devfile_referent_prepare(struct devfile_referent *referent, struct file *file)
{
	const struct devfile_reference *found = &referent->found;
	struct devfile_file *df = file->private_data;
	int err;

	if (found->keyed) {
		referent->entry = devfile_key_get(&df->keys, found->key);
		if (!referent->entry)
			return -ENOMEM;
	}
	switch (found->type) {
	case DEVFILE_DESCRIPTOR_IN:
		referent->word = devfile_passed_fd_get(file, found->value, &referent->held);
		return 0;
	case DEVFILE_DESCRIPTOR_OUT:
		err = devfile_new_fd_prepare(&referent->new_fd, file, found->kind);
		if (!err)
			referent->word = referent->new_fd.df->handle;
		return err;
	default:
		if (devfile_reference_is_pinned(found))
			return devfile_referent_pin(referent, file);
		return devfile_referent_keep(referent, file);
	}
}

/*
 * Locks the keys, and finds the handle or region id to send for each reference. The caller needs
 * devfile_references_finish() even after a failure.
 */
int devfile_references_prepare(struct devfile_references *references, struct file *file)
{
	struct devfile_referent *referent;
	int err;

	references->file = file;
	if (references->lock.first <= references->lock.last) {
		err = devfile_keys_lock(devfile_references_keys(references), &references->lock,
					true);
		if (err)
			return err;
		references->locked = true;
	}
	devfile_for_each_referent(referent, references) {
		err = devfile_referent_prepare(referent, file);
		if (err)
			return err;
	}
	return 0;
}

static void devfile_references_unlock(struct devfile_references *references)
{
	struct devfile_referent *referent;

	if (!references->locked)
		return;
	devfile_for_each_referent(referent, references) {
		if (!referent->entry)
			continue;
		/* A new region that is still here belongs to a call that was never sent. */
		if (devfile_referent_has_new_region(referent))
			devfile_region_unkeep(references->file, referent->region);
		devfile_key_put(devfile_references_keys(references), referent->found.key);
	}
	devfile_keys_unlock(devfile_references_keys(references), &references->lock);
	references->locked = false;
}

static void devfile_references_commit(struct devfile_references *references, bool succeeded)
{
	struct devfile_referent *referent;
	struct file *file = references->file;

	devfile_for_each_referent(referent, references) {
		bool ignored = referent->answer & VIRTIO_DEVFILE_IGNORED;
		struct devfile_key *entry = referent->entry;

		referent->taken = succeeded && devfile_reference_is_pinned(&referent->found);
		if (!entry)
			continue;
		if (succeeded && !ignored)
			devfile_key_commit(file, entry, referent->value, referent->region);
		else if (devfile_referent_has_new_region(referent))
			devfile_key_add_uncertain(file, entry, referent->region);
		if (succeeded && ignored) {
			devfile_key_confirm(devfile_references_keys(references), entry);
			referent->value = entry->value;
		}
		referent->region = NULL;
	}
	devfile_references_unlock(references);
}

static void devfile_references_read_answers(struct devfile_references *references)
{
	u32 i;

	for (i = 0; i < references->count; i++)
		references->list[i].answer = le32_to_cpu(READ_ONCE(references->answers[i]));
}

/*
 * Reads the reply, and sets the value that the caller gets for each reference. Fails if a
 * descriptor that the real driver has returned cannot be created in the guest.
 */
int devfile_references_resolve(struct devfile_references *references, bool succeeded)
{
	struct devfile_referent *referent;
	int err = 0;

	devfile_references_read_answers(references);
	devfile_for_each_referent(referent, references) {
		if (!devfile_referent_is_made(referent))
			continue;
		err = devfile_new_fd_reserve(&referent->new_fd, referent->answer);
		if (err)
			break;
		referent->value = referent->new_fd.fd;
	}
	devfile_references_commit(references, succeeded);
	return err;
}

/*
 * Stores the call's next pinned region under @key. A region that never gets a key stays pinned
 * until the file is released.
 */
void devfile_references_adopt(struct devfile_references *references, u64 key, u64 stamp)
{
	struct devfile_referent *referent;

	devfile_for_each_referent(referent, references) {
		if (!referent->taken)
			continue;
		if (referent->region)
			devfile_key_adopt(references->file, key, referent->region, stamp);
		referent->region = NULL;
		referent->taken = false;
		return;
	}
}

/* Frees @references. @delivered: the caller has its results. */
void devfile_references_finish(struct devfile_references *references, bool delivered)
{
	struct devfile_referent *referent;

	devfile_references_unlock(references);
	devfile_for_each_referent(referent, references) {
		if (devfile_reference_is_pinned(&referent->found) && referent->region &&
		    !referent->taken)
			devfile_region_unkeep(references->file, referent->region);
		if (referent->held)
			fput(referent->held);
		devfile_new_fd_finish(&referent->new_fd, devfile_referent_is_made(referent),
				      delivered);
	}
	kfree(references);
}

/*
 * The destructor of an abandoned ioctl. Other processes may share the file, so its keys must
 * still be updated to match what the real driver did.
 */
static void devfile_references_answered(struct devfile_call *call)
{
	struct devfile_references *references = call->context;
	struct file *file = references->file;

	devfile_references_read_answers(references);
	devfile_references_commit(references, devfile_call_result(call, INT_MAX) >= 0);
	devfile_references_finish(references, false);
	fput(file);
}

/* The caller was killed: @call takes over @references, and keeps their file open. */
void devfile_references_abandon(struct devfile_references *references, struct devfile_call *call)
{
	get_file(references->file);
	call->context = references;
	call->destructor = devfile_references_answered;
}
