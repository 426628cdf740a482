/* SPDX-License-Identifier: GPL-2.0 */
/* Parses a batch of frames from the back end. This file also builds in user space, for a fuzzer. */
#ifndef _DEVFILE_NET_BATCH_H
#define _DEVFILE_NET_BATCH_H

#include <linux/if_ether.h>
#include <linux/virtio_devfile.h>
#include <linux/virtio_net.h>

/**
 * devfile_batch_next() - step over one frame
 * @batch: the bytes that a read has returned
 * @size: the length of @batch
 * @offset: less than @size; is advanced, to the end if the batch is malformed
 * @len: gets the length of the frame, which follows its offload header
 *
 * Return: the offload header, or NULL if the batch is malformed.
 */
static inline const struct virtio_net_hdr *devfile_batch_next(const void *batch, u32 size,
							      u32 *offset, u32 *len)
{
	const struct virtio_devfile_batched *head = batch + *offset;
	u32 left = size - *offset;
	u32 whole = left < sizeof(*head) ? 0 : le32_to_cpu(head->len);

	if (whole < sizeof(struct virtio_net_hdr) + ETH_HLEN ||
	    whole > VIRTIO_DEVFILE_MAX_BATCHED || whole > left - sizeof(*head)) {
		*offset = size;
		return NULL;
	}
	*offset += sizeof(*head) + ALIGN(whole, 8);
	*len = whole - sizeof(struct virtio_net_hdr);
	return (const void *)(head + 1);
}

#endif /* _DEVFILE_NET_BATCH_H */
