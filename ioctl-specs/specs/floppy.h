/* SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause */
/*
 * The one ioctl from <linux/fd.h> that blkid tries on every disk. That header is not included,
 * because `devfile-spec check` would take its flags for ioctls.
 */
#include <linux/ioctl.h>

#define FDGETFDCSTAT	_IOR(2, 0x15, char[40])
