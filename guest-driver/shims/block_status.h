/* SPDX-License-Identifier: GPL-2.0 */
/* Turns a call's result into a block status. This file also builds in user space, for a fuzzer. */
#ifndef _DEVFILE_BLOCK_STATUS_H
#define _DEVFILE_BLOCK_STATUS_H

#include <linux/blk_types.h>

/*
 * errno_to_blk_status() would let the back end choose a status that changes what the block layer
 * does.
 */
static inline blk_status_t devfile_disk_status(s64 result, u32 data_len)
{
	switch (result) {
	case -ENOSPC:
		return BLK_STS_NOSPC;
	case -ENODATA:
		return BLK_STS_MEDIUM;
	case -EOPNOTSUPP:
		return BLK_STS_NOTSUPP;
	default:
		return result == data_len ? BLK_STS_OK : BLK_STS_IOERR;
	}
}

#endif /* _DEVFILE_BLOCK_STATUS_H */
