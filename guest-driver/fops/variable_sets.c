// SPDX-License-Identifier: GPL-2.0
/*
 * Keeps a set of a spec's variables for each of a device's objects, such as the entities of a media
 * graph. They give the lengths of arrays that a later ioctl on the object does not state.
 *
 * The caller sizes its arrays by what the driver has told it. So those lengths are used whenever
 * there are any, and a driver that later claims more cannot write past the arrays.
 */
#include <linux/slab.h>

#include "../node/file.h"
#include "kernel_io.h"
#include "variable_sets.h"

/* The back end chooses the keys, so bound their number. */
#define DEVFILE_MAX_VARIABLE_SETS	1024

struct devfile_variable_set {
	u64 key;
	u64 variables[DEVFILE_SPEC_VARIABLES];
};

/**
 * struct devfile_query - an ioctl that the guest makes only for the variables that it sets
 * @walk: finds the program for the results
 * @after: runs that program
 * @argument: the ioctl's only buffer
 * @len: of @argument
 */
struct devfile_query {
	struct devfile_walk walk;
	struct devfile_after after;
	void *argument;
	u32 len;
};

static struct devfile_variable_set *devfile_sets_find(struct devfile_variable_sets *sets, u64 key)
{
	u32 i;

	lockdep_assert_held(&sets->lock);
	for (i = 0; i < sets->count; i++)
		if (sets->list[i].key == key)
			return &sets->list[i];
	return NULL;
}

static struct devfile_variable_set *devfile_sets_add(struct devfile_variable_sets *sets, u64 key)
{
	struct devfile_variable_set *list;

	lockdep_assert_held(&sets->lock);
	if (sets->count == DEVFILE_MAX_VARIABLE_SETS)
		return NULL;
	list = krealloc_array(sets->list, sets->count + 1, sizeof(*list),
			      GFP_KERNEL_ACCOUNT | __GFP_NOWARN);
	if (!list)
		return NULL;
	sets->list = list;
	list[sets->count].key = key;
	return &list[sets->count++];
}

int devfile_variables_remember(struct file *file, u64 key, const u64 *variables)
{
	struct devfile_file *df = file->private_data;
	struct devfile_variable_set *set;

	guard(mutex)(&df->sets.lock);
	set = devfile_sets_find(&df->sets, key);
	if (set) {
		/* The caller may have sized its arrays by any of the answers. */
		for (unsigned int i = 0; i < DEVFILE_SPEC_VARIABLES; i++)
			set->variables[i] = min(set->variables[i], variables[i]);
		return 0;
	}
	set = devfile_sets_add(&df->sets, key);
	if (!set)
		return -ENOMEM;
	memcpy(set->variables, variables, sizeof(set->variables));
	return 0;
}

static bool devfile_variables_recall(struct file *file, u64 key, u64 *variables)
{
	struct devfile_file *df = file->private_data;
	struct devfile_variable_set *set;

	guard(mutex)(&df->sets.lock);
	set = devfile_sets_find(&df->sets, key);
	if (set)
		memcpy(variables, set->variables, sizeof(set->variables));
	return set;
}

static int devfile_query_fetch(struct devfile_walk *walk, const struct devfile_buffer *buffer,
			       const void **data, u32 *valid)
{
	struct devfile_query *query = container_of(walk, struct devfile_query, walk);

	*data = query->argument;
	*valid = query->len;
	return buffer->parent == DEVFILE_NO_PARENT && buffer->len == query->len ? 0 : -ENOTTY;
}

static int devfile_query_refer(struct devfile_walk *walk, const struct devfile_reference *reference)
{
	return -ENOTTY;
}

static u32 devfile_query_bytes(struct devfile_after *after, u32 parent, u32 slot, u32 *index,
			       const void **data)
{
	struct devfile_query *query = container_of(after, struct devfile_query, after);

	*index = 0;
	*data = query->argument;
	return parent == DEVFILE_NO_PARENT ? query->len : 0;
}

/* No caller sees the results, so they need no translation, and are not remembered. */
static int devfile_query_act(struct devfile_after *after, const struct devfile_action *action)
{
	return 0;
}

static int devfile_query_run(struct file *file, struct devfile_query *query)
{
	const struct devfile_spec *spec = devfile_file_spec(file);
	int ret = devfile_spec_walk(spec, &query->walk);

	if (ret)
		return ret < 0 ? ret : -ENOTTY;
	ret = devfile_kernel_ioctl(file, query->walk.cmd, query->argument);
	return ret < 0 ? ret : devfile_spec_walk_after(spec, &query->walk, &query->after);
}

/* Makes the ioctl @cmd with an argument that is all zeros, except for @key at its start. */
static int devfile_variables_query(struct file *file, u32 key, u32 cmd, u64 *variables)
{
	struct devfile_query query = {
		.walk.fetch = devfile_query_fetch,
		.walk.refer = devfile_query_refer,
		.walk.cmd = cmd,
		.walk.arg = 1,
		.walk.max_bytes = ALIGN(_IOC_SIZE(cmd), 8),
		.after.bytes = devfile_query_bytes,
		.after.act = devfile_query_act,
		.len = _IOC_SIZE(cmd),
	};
	int err;

	if (query.len < sizeof(key))
		return -ENOTTY;
	query.argument = kzalloc(query.len, GFP_KERNEL_ACCOUNT);
	if (!query.argument)
		return -ENOMEM;
	memcpy(query.argument, &key, sizeof(key));
	err = devfile_query_run(file, &query);
	if (!err)
		memcpy(variables, query.after.variables, sizeof(query.after.variables));
	kfree(query.argument);
	return err;
}

/* Fills in the variables that the file has under @key. A file with none asks, through @cmd. */
int devfile_variables_look_up(struct file *file, u64 key, u32 cmd, u64 *variables)
{
	struct devfile_file *df = file->private_data;

	if (devfile_variables_recall(file, key, variables))
		return 0;
	/* The back end may have answered the caller's question under another key. */
	if (READ_ONCE(df->sets.count))
		return -EINVAL;
	return devfile_variables_query(file, key, cmd, variables);
}
