/* SPDX-License-Identifier: GPL-2.0 */
/* Carries out a spec's actions on the results of an ioctl or a read. */
#ifndef _DEVFILE_RESULT_ACTIONS_H
#define _DEVFILE_RESULT_ACTIONS_H

#include <linux/fs.h>

#include "../spec/spec.h"
#include "../virtio/clock.h"

struct devfile_references;

/**
 * struct devfile_actions - the state of one call's actions
 * @after: the walk over the results; the caller sets its callbacks
 * @file: the file that the call was made on
 * @references: the call's references to descriptors and kept memory, or NULL
 * @stamp: the stamp of the file's keys before the call was sent
 * @variables: the file's spec variables as they were before the walk
 * @clocks: the clock offsets that translate the call's timestamps
 */
struct devfile_actions {
	struct devfile_after after;
	struct file *file;
	struct devfile_references *references;
	u64 stamp;
	u64 variables[DEVFILE_SPEC_VARIABLES];
	struct devfile_clock_view clocks;
};

void devfile_read_variables(const struct file *file, u64 *variables);
void devfile_actions_init(struct devfile_actions *actions, struct file *file);
void devfile_actions_load_variables(struct devfile_actions *actions);
void devfile_actions_save_variables(const struct devfile_actions *actions);
int devfile_run_action(struct devfile_actions *actions, const struct devfile_action *action,
		       u8 *data);

int devfile_run_read_actions(struct file *file, u8 *data, size_t len, ktime_t sent);

#endif /* _DEVFILE_RESULT_ACTIONS_H */
