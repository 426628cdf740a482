/* SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause */
/*
 * Definitions that current drivers have, but older headers lack. A copy of a spec needs them there.
 * Include this after the class's own header.
 */
#include <linux/ioctl.h>
#include <linux/types.h>

/* VIDIOC_REQBUFS reports support for this ioctl, so programs rely on it. */
#ifndef VIDIOC_REMOVE_BUFS
struct v4l2_remove_buffers {
	__u32 index;
	__u32 count;
	__u32 type;
	__u32 reserved[13];
};
#define VIDIOC_REMOVE_BUFS	_IOWR('V', 104, struct v4l2_remove_buffers)
#endif

#ifndef HIDIOCREVOKE
#define HIDIOCREVOKE		_IOW('H', 0x0D, int)
#endif

#ifndef SG_FLAG_MMAP_IO
#define SG_FLAG_MMAP_IO		4
#endif
