// SPDX-License-Identifier: GPL-2.0
/*
 * ioctl: handles the reply. Checks the results, restores the caller's pointers and descriptors in
 * them, runs the spec's actions, and copies them to the buffers that the first walk found.
 */
#include <linux/uaccess.h>

#include "../node/file.h"
#include "ioctl.h"

/* Finds each range's bytes in the results. Returns false if they are malformed. */
static bool devfile_ioctl_decode(struct devfile_ioctl *ioctl, u8 *results, size_t len)
{
	size_t offset = devfile_counts_len(ioctl);
	const __le32 *count = (__le32 *)results;
	struct devfile_range *range;

	if (len < offset)
		return false;
	for (range = ioctl->ranges; range < devfile_ranges_end(ioctl); range++) {
		u32 limit = range->buffer.dir & DEVFILE_DIR_OUT ? range->valid : 0;

		range->written = le32_to_cpup(count++);
		range->wire = results + offset;
		offset += ALIGN((size_t)range->written, 8);
		if (range->written > limit || offset > len)
			return false;
	}
	return true;
}

/*
 * Stores @value in the part of a field that the reply holds. Returns whether that is the whole
 * field.
 */
static bool devfile_ioctl_set(struct devfile_ioctl *ioctl, u32 parent, u32 slot, u64 value,
			      u32 width)
{
	struct devfile_range *range = &ioctl->ranges[parent];

	if (slot >= range->written)
		return false;
	memcpy(range->wire + slot, &value, min(width, range->written - slot));
	/* A 32-bit caller gets only whole elements. */
	if (range->narrow.layout && range->written < range->valid)
		return false;
	return width <= range->written - slot;
}

/*
 * Puts the caller's own pointers and descriptors back into the results. Returns false if the
 * reply lacks the field for a new descriptor.
 */
static bool devfile_ioctl_restore(struct devfile_ioctl *ioctl)
{
	struct devfile_referent *referent;
	struct devfile_range *range;

	for (range = ioctl->ranges; range < devfile_ranges_end(ioctl); range++) {
		const struct devfile_buffer *found = &range->buffer;

		if (found->parent != DEVFILE_NO_PARENT)
			devfile_ioctl_set(ioctl, found->parent, found->slot, found->address,
					  sizeof(u64));
	}
	if (!ioctl->references)
		return true;

	devfile_for_each_referent(referent, ioctl->references) {
		const struct devfile_reference *found = &referent->found;
		u32 width = found->type == DEVFILE_KEPT ? sizeof(u64) : sizeof(int);

		if (found->parent == DEVFILE_NO_PARENT)
			continue;
		if (!devfile_ioctl_set(ioctl, found->parent, found->slot, referent->value, width) &&
		    devfile_referent_is_made(referent))
			return false;
	}
	return true;
}

static u8 *devfile_range_results(const struct devfile_range *range)
{
	return range->buffer.dir & DEVFILE_DIR_OUT ? range->wire : range->copy;
}

static u32 devfile_ioctl_bytes(struct devfile_after *after, u32 parent, u32 slot, u32 *index,
			       const void **data)
{
	struct devfile_ioctl *ioctl = container_of(after, struct devfile_ioctl, actions.after);
	struct devfile_range *range;

	for (range = ioctl->ranges; range < devfile_ranges_end(ioctl); range++) {
		if (range->buffer.parent != parent || range->buffer.slot != slot)
			continue;
		*index = range - ioctl->ranges;
		*data = devfile_range_results(range);
		return range->buffer.dir & DEVFILE_DIR_OUT ? range->written : range->valid;
	}
	return 0;
}

static int devfile_ioctl_act(struct devfile_after *after, const struct devfile_action *action)
{
	struct devfile_ioctl *ioctl = container_of(after, struct devfile_ioctl, actions.after);
	u8 *data = NULL;

	if (action->buffer < ioctl->count)
		data = devfile_range_results(&ioctl->ranges[action->buffer]);
	return devfile_run_action(&ioctl->actions, action, data);
}

/* The spec's actions reach a buffer through its parent's results, so those must have its slot. */
static bool devfile_ioctl_is_reachable(struct devfile_ioctl *ioctl)
{
	struct devfile_range *range, *parent;

	for (range = ioctl->ranges; range < devfile_ranges_end(ioctl); range++) {
		if (!range->written || range->buffer.parent == DEVFILE_NO_PARENT)
			continue;
		parent = &ioctl->ranges[range->buffer.parent];
		if (parent->buffer.dir & DEVFILE_DIR_OUT &&
		    parent->written < range->buffer.slot + sizeof(u64))
			return false;
	}
	return true;
}

static int devfile_ioctl_walk_after(struct file *file, struct devfile_ioctl *ioctl)
{
	int err;

	ioctl->actions.after.bytes = devfile_ioctl_bytes;
	ioctl->actions.after.act = devfile_ioctl_act;
	ioctl->actions.references = ioctl->references;
	devfile_actions_load_variables(&ioctl->actions);
	for (unsigned int i = 0; i < DEVFILE_SPEC_VARIABLES; i++)
		if (ioctl->walk.proposed_mask & BIT(i))
			ioctl->actions.after.variables[i] = ioctl->walk.proposed[i];
	err = devfile_spec_walk_after(devfile_file_spec(file), &ioctl->walk, &ioctl->actions.after);
	devfile_actions_save_variables(&ioctl->actions);
	return err;
}

static int devfile_range_copy_back(struct devfile_ioctl *ioctl, struct devfile_range *range,
				   bool succeeded)
{
	struct devfile_narrow *narrow = &range->narrow;
	const u8 *bytes = range->wire;
	u32 len = range->written;

	if (narrow->layout) {
		int err = devfile_convert_narrow(&ioctl->conversion, narrow, range->wire, len,
						 succeeded);

		if (err)
			return err;
		bytes = narrow->bytes;
		len = min(devfile_narrow_len(narrow, len), narrow->user_len);
	}
	if (!copy_to_user(range->user, bytes, len))
		return 0;
	/* Read-only memory is not an error if the real driver has changed nothing. */
	return !range->copy || memcmp(range->copy, range->wire, range->written) ? -EFAULT : 0;
}

static int devfile_ioctl_copy_back(struct devfile_ioctl *ioctl, bool succeeded)
{
	struct devfile_range *range;
	int err = 0;

	for (range = ioctl->ranges; range < devfile_ranges_end(ioctl); range++)
		if (range->written)
			err = devfile_range_copy_back(ioctl, range, succeeded) ?: err;
	return err;
}

/* Runs for failed ioctls too, since some drivers return results along with an error. */
int devfile_ioctl_deliver(struct file *file, struct devfile_ioctl *ioctl, struct devfile_call *call,
			  bool succeeded)
{
	size_t len = devfile_call_results_len(call);
	int err = 0;

	if (ioctl->references)
		err = devfile_references_resolve(ioctl->references, succeeded);
	if (err)
		return err;
	if ((len && !devfile_ioctl_decode(ioctl, devfile_call_results(call), len)) ||
	    !devfile_ioctl_restore(ioctl))
		return devfile_call_malformed(call);
	if (succeeded && ioctl->walk.after && !devfile_ioctl_is_reachable(ioctl))
		return devfile_call_malformed(call);
	if (succeeded && ioctl->walk.after)
		err = devfile_ioctl_walk_after(file, ioctl);
	/*
	 * Copy back even if an action failed, so that the caller can tell which buffer it has
	 * lost.
	 */
	return devfile_ioctl_copy_back(ioctl, succeeded) ?: err;
}
