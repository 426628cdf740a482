/* SPDX-License-Identifier: GPL-2.0 */
/* A spec's rules "remember" and "look_up". Each set has DEVFILE_SPEC_VARIABLES values. */
#ifndef _DEVFILE_VARIABLE_SETS_H
#define _DEVFILE_VARIABLE_SETS_H

#include <linux/fs.h>

int devfile_variables_remember(struct file *file, u64 key, const u64 *variables);
int devfile_variables_look_up(struct file *file, u64 key, u32 cmd, u64 *variables);

#endif /* _DEVFILE_VARIABLE_SETS_H */
