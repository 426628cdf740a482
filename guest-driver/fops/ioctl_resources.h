/* SPDX-License-Identifier: GPL-2.0 */
/* An ioctl's references: the fields that hold a descriptor, or the address of kept memory. */
#ifndef _DEVFILE_IOCTL_RESOURCES_H
#define _DEVFILE_IOCTL_RESOURCES_H

#include "../node/file_state.h"
#include "../spec/spec.h"
#include "fd_passing.h"

struct devfile_call;

/**
 * struct devfile_referent - a reference that the walk has found, and its target
 * @found: the reference
 * @word: the handle or region id that the request carries for the reference
 * @answer: the flags that the reply carries for the reference
 * @value: what the caller gets in the field
 * @entry: the entry of the reference's key, if it has a key
 * @held: for a descriptor passed to the real driver: its file, if this device forwards it
 * @new_fd: for a descriptor that the real driver returns
 * @region: kept memory, or NULL for a bad address; new unless @entry has it
 * @taken: the real driver may be using @region, which is pinned memory that has no key yet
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
 * @file: the file that the ioctl is made on
 * @lock: covers the keys of all the references
 * @locked: @lock is held
 * @answers: the references' words in the reply, which start out as 0
 * @count: the length of @list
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
