/* SPDX-License-Identifier: GPL-2.0 */
#ifndef _DEVFILE_IOCTL_RESOURCES_H
#define _DEVFILE_IOCTL_RESOURCES_H

#include "../node/file_state.h"
#include "../spec/spec.h"
#include "fd_passing.h"

struct devfile_call;

/**
 * struct devfile_referent - a reference that the walk has found, and its target
 * @found: the reference
 * @word: its word in the request
 * @answer: its word in the reply
 * @value: what the caller gets in the field
 * @entry: the entry of its key, if it has one
 * @held: a descriptor for the driver: its file, if that is ours
 * @new_fd: a descriptor that the driver makes
 * @region: kept memory, or NULL for a bad address; new unless @entry has it
 * @taken: the driver may have @region, which is pinned and has no key yet
 */
struct devfile_referent {
	struct devfile_reference found;
	u32 word;
	u32 answer;
	u64 value;
	struct devfile_key *entry;
	struct file *held;
	struct devfile_new_fd new_fd;
	struct devfile_region *region;
	bool taken;
};

/**
 * struct devfile_references - an ioctl's references, which may outlive its caller
 * @file: the ioctl's
 * @lock: covers all their keys
 * @locked: @lock is in force
 * @answers: where the reply has its words, which start out as 0
 * @count: how many
 * @list: in the order of the walk
 */
struct devfile_references {
	struct file *file;
	struct devfile_key_lock lock;
	bool locked;
	const __le32 *answers;
	u32 count;
	struct devfile_referent list[];
};

#define devfile_for_each_referent(referent, references) \
	for ((referent) = (references)->list; \
	     (referent) < (references)->list + (references)->count; (referent)++)

static inline bool devfile_referent_is_made(const struct devfile_referent *referent)
{
	return referent->found.type == DEVFILE_DESCRIPTOR_OUT &&
	       referent->answer & VIRTIO_DEVFILE_MADE;
}

int devfile_references_add(struct devfile_references **references,
			   const struct devfile_reference *found);
int devfile_references_prepare(struct devfile_references *references, struct file *file);
int devfile_references_resolve(struct devfile_references *references, bool succeeded);
void devfile_references_adopt(struct devfile_references *references, u64 key, u64 stamp);
void devfile_references_abandon(struct devfile_references *references, struct devfile_call *call);
void devfile_references_finish(struct devfile_references *references, bool delivered);

#endif /* _DEVFILE_IOCTL_RESOURCES_H */
