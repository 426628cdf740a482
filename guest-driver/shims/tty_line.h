/* SPDX-License-Identifier: GPL-2.0 */
#ifndef _DEVFILE_TTY_LINE_H
#define _DEVFILE_TTY_LINE_H

#include <linux/xarray.h>

/**
 * struct devfile_tty_family - the ports whose names differ only in their number
 * @prefix: of the names
 * @major: of the nodes
 * @shared: a driver of the guest's gives out the same numbers
 * @lines: by number: the tty that reserves it in that driver, or else a value entry
 */
struct devfile_tty_family {
	const char *prefix;
	unsigned int major;
	bool shared;
	struct xarray lines;
};

int devfile_tty_lines_init(void);
void devfile_tty_lines_exit(void);
struct devfile_tty_family *devfile_tty_family(const char *source);
int devfile_tty_line_get(struct devfile_tty_family *family);
void devfile_tty_line_put(struct devfile_tty_family *family, unsigned int line);

#endif /* _DEVFILE_TTY_LINE_H */
