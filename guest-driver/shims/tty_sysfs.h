/* SPDX-License-Identifier: GPL-2.0 */
#ifndef _DEVFILE_TTY_SYSFS_H
#define _DEVFILE_TTY_SYSFS_H

#include "../node/identity.h"

int devfile_tty_sysfs_init(void);
void devfile_tty_sysfs_exit(void);
struct device *devfile_usb_serial_port_add(struct devfile_identity *identity, int line);
void devfile_usb_serial_port_remove(struct device *port);

#endif /* _DEVFILE_TTY_SYSFS_H */
