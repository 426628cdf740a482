/* SPDX-License-Identifier: GPL-2.0 */
/*
 * Asynchronous calls, for shims whose subsystem issues requests of its own, such as disks. A
 * struct devfile_aio is allocated once and makes one call at a time. Starting a call neither
 * sleeps nor fails: every outcome goes to the done() callback.
 */
#ifndef _DEVFILE_ASYNC_IO_H
#define _DEVFILE_ASYNC_IO_H

#include <linux/scatterlist.h>

#include "kernel_io.h"

struct devfile_aio;

/*
 * Runs in any context, perhaps before the function that started the call has returned, and must
 * not start a call itself. @result is a negative errno, or at most the call's length.
 */
typedef void (*devfile_aio_done_t)(void *context, s64 result);

/**
 * struct devfile_transfer - a read or a write
 * @handle: from devfile_kernel_handle()
 * @write: the direction
 * @flags: VIRTIO_DEVFILE_TRANSFER_*
 * @offset: in the file
 * @len: from 1 to devfile_aio_max_len()
 * @sg: exactly @len bytes in at most devfile_aio_max_segments() entries, or NULL to use the start
 *	of the aio's own buffer
 */
struct devfile_transfer {
	u32 handle;
	bool write;
	u32 flags;
	u64 offset;
	u32 len;
	struct scatterlist *sg;
};

/* The longest argument for devfile_aio_ioctl(). */
#define DEVFILE_AIO_MAX_ARGUMENT	16

u32 devfile_aio_max_len(const struct devfile_identity *identity);
unsigned int devfile_aio_max_segments(const struct devfile_identity *identity);
struct devfile_aio *devfile_aio_alloc(struct devfile_identity *identity, size_t buffer_size,
				      devfile_aio_done_t done, void *context);
void *devfile_aio_buffer(const struct devfile_aio *io);
void devfile_aio_cancel(struct devfile_aio *io);
void devfile_aio_abandon(struct devfile_aio *io);
void devfile_aio_free(struct devfile_aio *io);

void devfile_aio_transfer(struct devfile_aio *io, const struct devfile_transfer *transfer);
void devfile_aio_fsync(struct devfile_aio *io, u32 handle);
void devfile_aio_ioctl(struct devfile_aio *io, u32 handle, unsigned int cmd, const void *arg,
		       size_t len);
void devfile_aio_ioctl_value(struct devfile_aio *io, u32 handle, unsigned int cmd, u64 value);

#endif /* _DEVFILE_ASYNC_IO_H */
