// SPDX-License-Identifier: GPL-2.0
/*
 * A spool is a buffer in the engine for a read or write whose data does not travel in its own
 * chain. The data crosses in pieces, before the write or after the read. So a transfer can be
 * longer than a chain, and a read that waits needs no memory.
 */
#include "device.h"
#include "spool.h"

/* The guest's own limit, which applies even if the engine allows more. */
#define DEVFILE_MAX_SPOOL	SZ_1G

static int devfile_spool_ask(struct devfile_device *dev)
{
	const struct virtio_devfile_features_reply *reply;
	struct devfile_call *call;
	int ret;

	call = devfile_call_alloc(dev, VIRTIO_DEVFILE_OP_FEATURES, 0, sizeof(*reply));
	if (!call)
		return -ENOMEM;
	reply = devfile_call_results(call);
	ret = devfile_call_run(call, DEVFILE_WAIT_KILLABLE, 0);
	if (!ret && devfile_call_results_len(call) < sizeof(*reply))
		ret = devfile_call_malformed(call);
	if (!ret && le64_to_cpu(reply->features) & VIRTIO_DEVFILE_FEATURE_SPOOL &&
	    le32_to_cpu(reply->max_spool) >= DEVFILE_MAX_PIECE)
		ret = min_t(u32, le32_to_cpu(reply->max_spool), DEVFILE_MAX_SPOOL);
	devfile_call_put(call);
	return ret == -DEVFILE_UNKNOWN_OP ? 0 : ret;
}

/* Returns the longest transfer through a spool, 0 if the engine has none, or an errno. */
int devfile_spool_max_len(struct devfile_device *dev)
{
	int len = READ_ONCE(dev->max_spool);

	if (len >= 0)
		return len;
	len = devfile_spool_ask(dev);
	if (len >= 0)
		WRITE_ONCE(dev->max_spool, len);
	return len;
}

static struct devfile_call *devfile_spool_call(const struct devfile_call *owner, u16 op)
{
	struct virtio_devfile_spool *body;
	struct devfile_call *call = devfile_call_alloc(owner->dev, op, sizeof(*body), 0);

	if (!call)
		return NULL;
	call->request->handle = owner->request->handle;
	body = devfile_call_body(call);
	body->id = owner->request->id;
	return call;
}

/*
 * The destructor of a transfer that may have left a spool. If SPOOL_DROP cannot be sent, the
 * engine frees the spool when the file is closed.
 */
void devfile_spool_drop(struct devfile_call *owner)
{
	struct devfile_call *call = devfile_spool_call(owner, VIRTIO_DEVFILE_OP_SPOOL_DROP);

	if (call)
		devfile_call_post(call);
}

static void devfile_spool_piece_freed(struct devfile_call *piece)
{
	devfile_call_put(piece->context);
}

/* Returns the bytes moved, at least one, or an errno. */
static int devfile_spool_move_piece(struct devfile_call *owner, struct iov_iter *iter, u32 offset,
				    u32 size)
{
	size_t len = min_t(size_t, size - offset, DEVFILE_MAX_PIECE);
	bool reading = iov_iter_rw(iter) == READ;
	struct virtio_devfile_spool *body;
	struct devfile_pins *pins;
	struct devfile_call *call;
	int ret;

	pins = devfile_pin(owner->dev, iter, len, false) ?: devfile_bounce(owner->dev, iter, len);
	if (IS_ERR(pins))
		return PTR_ERR(pins);
	call = devfile_spool_call(owner, reading ? VIRTIO_DEVFILE_OP_SPOOL_READ :
						   VIRTIO_DEVFILE_OP_SPOOL_WRITE);
	if (!call) {
		devfile_unpin(pins);
		return -ENOMEM;
	}
	call->pins = pins;
	body = devfile_call_body(call);
	body->size = cpu_to_le32(size);
	body->offset = cpu_to_le32(offset);
	body->len = cpu_to_le32(pins->len);
	/*
	 * Hold the transfer, so that its destructor does not drop the spool before an abandoned
	 * piece has been answered.
	 */
	refcount_inc(&owner->refs);
	call->context = owner;
	call->destructor = devfile_spool_piece_freed;

	ret = devfile_call_run(call, DEVFILE_WAIT_KILLABLE, 0);
	if (!ret && reading && devfile_call_results_len(call) < pins->len)
		ret = devfile_call_malformed(call);
	len = pins->len;
	if (!ret && devfile_pins_advance(pins, iter, len) < len)
		ret = -EFAULT;
	devfile_call_put(call);
	return ret ?: (int)len;
}

/**
 * devfile_spool_move() - fill the spool of a write, or empty that of a read
 * @owner: the transfer
 * @iter: the caller's buffer, positioned at @offset; is advanced
 * @offset: how many bytes have been moved already
 * @size: the spool's whole size
 *
 * Return: 0 or an errno. Only a fatal signal interrupts it.
 */
int devfile_spool_move(struct devfile_call *owner, struct iov_iter *iter, u32 offset, u32 size)
{
	while (offset < size) {
		int moved = devfile_spool_move_piece(owner, iter, offset, size);

		if (moved < 0)
			return moved;
		offset += moved;
	}
	return 0;
}
