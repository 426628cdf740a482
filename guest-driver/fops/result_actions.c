// SPDX-License-Identifier: GPL-2.0
/*
 * Carries out the actions that a spec prescribes for the results of an ioctl or a read:
 * translating timestamps and numbers, and recalling, syncing or forgetting keys.
 */
#include "../node/file.h"
#include "ioctl_resources.h"
#include "result_actions.h"
#include "variable_sets.h"

/* Call before the request is sent. */
void devfile_actions_init(struct devfile_actions *actions, struct file *file)
{
	struct devfile_file *df = file->private_data;

	actions->file = file;
	actions->stamp = atomic64_read(&df->keys.stamp);
}

void devfile_read_variables(const struct file *file, u64 *variables)
{
	const struct devfile_file *df = file->private_data;
	unsigned int i;

	for (i = 0; i < DEVFILE_SPEC_VARIABLES; i++)
		variables[i] = READ_ONCE(df->variables[i]);
}

void devfile_actions_load_variables(struct devfile_actions *actions)
{
	devfile_read_variables(actions->file, actions->variables);
	memcpy(actions->after.variables, actions->variables, sizeof(actions->variables));
}

/* Saves only the variables that the walk has changed, so as not to undo another call's change. */
void devfile_actions_save_variables(const struct devfile_actions *actions)
{
	struct devfile_file *df = actions->file->private_data;
	unsigned int i;

	for (i = 0; i < DEVFILE_SPEC_VARIABLES; i++)
		if (actions->after.variables[i] != actions->variables[i])
			WRITE_ONCE(df->variables[i], actions->after.variables[i]);
}

/* @data is the buffer that holds the action's field, for the actions that have a field. */
int devfile_run_action(struct devfile_actions *actions, const struct devfile_action *action,
		       u8 *data)
{
	struct file *file = actions->file;
	u64 value;
	int err;

	switch (action->type) {
	case DEVFILE_RECALL:
		err = devfile_key_recall(file, action->key, &value);
		if (!err)
			memcpy(data + action->offset, &value,
			       min_t(size_t, action->width, sizeof(value)));
		return err;
	case DEVFILE_TIMESTAMP:
		devfile_clock_translate(devfile_file_node(file)->dev, &actions->clocks,
					action->clock, action->format, data + action->offset);
		return 0;
	case DEVFILE_SYNC:
		return devfile_key_sync(file, action->key, action->len);
	case DEVFILE_FORGET:
		return devfile_keys_forget(file, action->key, action->last_key, actions->stamp);
	case DEVFILE_RENUMBER:
		devfile_renumber(file, data + action->offset, false);
		return 0;
	case DEVFILE_DEVICE:
		return devfile_translate_device(file, data + action->offset);
	case DEVFILE_REMEMBER:
		return devfile_variables_remember(file, action->key, actions->after.variables);
	case DEVFILE_ADOPT:
		if (actions->references)
			devfile_references_adopt(actions->references, action->key, actions->stamp);
		return 0;
	}
	return -EINVAL;
}

/**
 * struct devfile_read_walk - the walks over what one read has returned
 * @actions: shared by all records
 * @record: the record being walked
 * @size: the size of each record
 */
struct devfile_read_walk {
	struct devfile_actions actions;
	u8 *record;
	u32 size;
};

static struct devfile_read_walk *to_devfile_read_walk(struct devfile_after *after)
{
	return container_of(after, struct devfile_read_walk, actions.after);
}

static u32 devfile_record_bytes(struct devfile_after *after, u32 parent, u32 slot, u32 *index,
				const void **data)
{
	struct devfile_read_walk *walk = to_devfile_read_walk(after);

	*index = 0;
	*data = walk->record;
	return parent == DEVFILE_NO_PARENT ? walk->size : 0;
}

static int devfile_record_act(struct devfile_after *after, const struct devfile_action *action)
{
	struct devfile_read_walk *walk = to_devfile_read_walk(after);

	return devfile_run_action(&walk->actions, action, walk->record);
}

/* Translates a throwaway copy of a timestamp, only to trigger a clock check if one is needed. */
static int devfile_record_probe(struct devfile_after *after, const struct devfile_action *action)
{
	struct devfile_read_walk *walk = to_devfile_read_walk(after);
	struct devfile_action probe = *action;
	u64 copy[2] = {};

	if (action->type != DEVFILE_TIMESTAMP)
		return 0;
	memcpy(copy, walk->record + action->offset, min_t(size_t, action->width, sizeof(copy)));
	probe.offset = 0;
	return devfile_run_action(&walk->actions, &probe, (u8 *)copy);
}

/* Walks each whole record in @data. @sent is from devfile_clock_before_read(). */
int devfile_run_read_actions(struct file *file, u8 *data, size_t len, ktime_t sent)
{
	const struct devfile_spec *spec = devfile_file_spec(file);
	struct devfile_read_walk walk = {
		.actions.after.bytes = devfile_record_bytes,
		.actions.clocks.sent = sent,
		.size = spec->record_size,
	};
	struct devfile_after *after = &walk.actions.after;
	size_t i, count = len / walk.size;
	int err = 0;

	devfile_actions_init(&walk.actions, file);
	/*
	 * All records must get the same clock offset. The newest timestamp is the one that would
	 * reveal a pause of the VM, so probe that first.
	 */
	if (count > 1) {
		devfile_actions_load_variables(&walk.actions);
		walk.record = data + (count - 1) * walk.size;
		after->act = devfile_record_probe;
		err = devfile_spec_walk_read(spec, after);
	}

	devfile_actions_load_variables(&walk.actions);
	after->act = devfile_record_act;
	for (i = 0; i < count && !err; i++) {
		walk.record = data + i * walk.size;
		err = devfile_spec_walk_read(spec, after);
		cond_resched();
	}
	devfile_actions_save_variables(&walk.actions);
	return err;
}
