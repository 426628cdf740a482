/* SPDX-License-Identifier: GPL-2.0 */
#ifndef _DEVFILE_USB_MINOR_H
#define _DEVFILE_USB_MINOR_H

#include <linux/tty.h>

#define DEVFILE_USB_SERIAL_MAJOR	188
#define DEVFILE_ACM_MAJOR		166

struct tty_struct *devfile_usb_minor_reserve(unsigned int major);

#endif /* _DEVFILE_USB_MINOR_H */
