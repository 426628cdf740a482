/* SPDX-License-Identifier: GPL-2.0 */
/* Moves the data of a large read or write in pieces. See spool.c. */
#ifndef _DEVFILE_SPOOL_H
#define _DEVFILE_SPOOL_H

#include "call.h"

int devfile_spool_max_len(struct devfile_device *dev);
int devfile_spool_move(struct devfile_call *owner, struct iov_iter *iter, u32 offset, u32 size);
void devfile_spool_drop(struct devfile_call *owner);

#endif /* _DEVFILE_SPOOL_H */
