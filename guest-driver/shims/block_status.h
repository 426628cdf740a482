/* SPDX-License-Identifier: GPL-2.0 */
/* What a disk's request ends with. This also builds in user space, for a fuzzer. */
#ifndef _DEVFILE_BLOCK_STATUS_H
#define _DEVFILE_BLOCK_STATUS_H

#include <linux/blk_types.h>

/* Not errno_to_blk_status(), some of whose results steer the block layer. */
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
