/* SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause */
/* The one of <linux/fd.h> that blkid tries on every disk. That header's flags look like ioctls. */
#include <linux/ioctl.h>

#define FDGETFDCSTAT	_IOR(2, 0x15, char[40])
