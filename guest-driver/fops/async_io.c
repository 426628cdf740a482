// SPDX-License-Identifier: GPL-2.0
/* Asynchronous calls for shims: see async_io.h. */
#include <linux/sched/mm.h>

#include "../virtio/device.h"
#include "async_io.h"
#include "fops.h"

#define DEVFILE_AIO_IOCTL_LEN \
	(sizeof(struct virtio_devfile_ioctl) + sizeof(struct virtio_devfile_buffer))
/* The results of an ioctl with one buffer: the count of bytes written, padded to 8. */
#define DEVFILE_AIO_RESULTS_LEN	8

/**
 * struct devfile_aio - a reusable asynchronous call
 * @call: its destructor frees this structure
 * @done: NULL once abandoned; called within an RCU read section
 * @context: for @done
 * @buffer: the aio's own buffer, or NULL
 * @pins: the data of the current transfer; the shim keeps those pages alive
 * @bounce: a copy of pages that the back end cannot reach; reused by later transfers
 * @bounce_len: the length of @bounce
 * @bounced: the pages of the current transfer if it goes through @bounce, or NULL
 * @bounce_work: allocates and fills @bounce, which may sleep
 */
struct devfile_aio {
	struct devfile_call *call;
	devfile_aio_done_t done;
	void *context;
	struct devfile_sgbuf *buffer;
	struct devfile_pins pins;
	struct devfile_sgbuf *bounce;
	size_t bounce_len;
	struct scatterlist *bounced;
	struct work_struct bounce_work;
};

static const struct devfile_node *devfile_aio_node(const struct devfile_identity *identity)
{
	return container_of(identity, struct devfile_node, identity);
}

u32 devfile_aio_max_len(const struct devfile_identity *identity)
{
	return devfile_aio_node(identity)->dev->max_transfer;
}
EXPORT_SYMBOL_GPL(devfile_aio_max_len);

unsigned int devfile_aio_max_segments(const struct devfile_identity *identity)
{
	return devfile_aio_node(identity)->dev->max_segments;
}
EXPORT_SYMBOL_GPL(devfile_aio_max_segments);

static void devfile_aio_finish(struct devfile_call *call)
{
	s64 result = devfile_reply_transfer(call);
	struct devfile_aio *io = call->context;
	devfile_aio_done_t done;

	if (result > 0 && io->bounced && call->pins->writable)
		sg_copy_from_buffer(io->bounced, sg_nents(io->bounced), io->bounce->data, result);
	io->bounced = NULL;
	/* Leave the admission before done(), after which the shim may start the next call. */
	devfile_admission_leave(call);
	rcu_read_lock();
	done = READ_ONCE(io->done);
	if (done)
		done(io->context, result);
	rcu_read_unlock();
}

static void devfile_aio_release(struct devfile_call *call)
{
	struct devfile_aio *io = call->context;

	call->pins = NULL;
	devfile_sgbuf_free(io->bounce);
	devfile_sgbuf_free(io->buffer);
	kfree(io);
}

/**
 * devfile_aio_alloc() - allocate all that a series of calls needs
 * @identity: the node
 * @buffer_size: the size of the aio's own buffer; may be 0
 * @done: gets each call's outcome
 * @context: for @done
 *
 * Return: the aio, or NULL.
 */
struct devfile_aio *devfile_aio_alloc(struct devfile_identity *identity, size_t buffer_size,
				      devfile_aio_done_t done, void *context)
{
	struct devfile_aio *io = kzalloc(sizeof(*io), GFP_KERNEL);

	if (!io)
		return NULL;
	io->call = devfile_call_alloc(devfile_aio_node(identity)->dev, 0,
				      DEVFILE_AIO_IOCTL_LEN + DEVFILE_AIO_MAX_ARGUMENT,
				      DEVFILE_AIO_RESULTS_LEN);
	if (!io->call) {
		kfree(io);
		return NULL;
	}
	io->call->node_id = devfile_aio_node(identity)->id;
	io->call->context = io;
	io->call->finish = devfile_aio_finish;
	io->call->destructor = devfile_aio_release;
	io->done = done;
	io->context = context;
	if (!buffer_size)
		return io;

	io->buffer = devfile_sgbuf_alloc(io->call->dev, buffer_size);
	if (!io->buffer) {
		devfile_aio_free(io);
		return NULL;
	}
	return io;
}
EXPORT_SYMBOL_GPL(devfile_aio_alloc);

void *devfile_aio_buffer(const struct devfile_aio *io)
{
	return io->buffer->data;
}
EXPORT_SYMBOL_GPL(devfile_aio_buffer);

/**
 * devfile_aio_abandon() - cancel a call without waiting for the back end
 * @io: its call must use no memory but the aio's own buffer; only devfile_aio_free() may follow
 *
 * After the next RCU grace period, done() is neither running nor called again.
 */
void devfile_aio_abandon(struct devfile_aio *io)
{
	WRITE_ONCE(io->done, NULL);
	if (io->call->queue && !devfile_admission_withdraw(io->call) &&
	    !devfile_queue_withdraw(io->call))
		devfile_queue_cancel(io->call);
}
EXPORT_SYMBOL_GPL(devfile_aio_abandon);

/* Interrupts the call that was last started, as a signal would. done() gets its real outcome. */
void devfile_aio_cancel(struct devfile_aio *io)
{
	devfile_queue_cancel(io->call);
}
EXPORT_SYMBOL_GPL(devfile_aio_cancel);

/* The aio must be idle or abandoned. */
void devfile_aio_free(struct devfile_aio *io)
{
	devfile_call_put(io->call);
}
EXPORT_SYMBOL_GPL(devfile_aio_free);

/* Returns the request's body, zeroed. */
static void *devfile_aio_begin(struct devfile_aio *io, u16 op, u32 handle, size_t body_len,
			       size_t results_len)
{
	struct devfile_call *call = io->call;

	devfile_call_reuse(call, op, body_len, results_len);
	call->request->handle = cpu_to_le32(handle);
	return devfile_call_body(call);
}

static void devfile_aio_start(struct devfile_aio *io)
{
	devfile_call_prepare(io->call);
	devfile_admit_and_submit(io->call, io->call->pins ? io->pins.len : 0);
}

static bool devfile_sg_is_ram(struct scatterlist *sg)
{
	for (; sg; sg = sg_next(sg)) {
		struct page *page = sg_page(sg);

		if (!devfile_pages_are_ram(&page, 1))
			return false;
	}
	return true;
}

/* For direct I/O between a disk and a mapping of another forwarded node. */
static void devfile_aio_bounce(struct work_struct *work)
{
	struct devfile_aio *io = container_of(work, struct devfile_aio, bounce_work);
	size_t len = io->pins.len;

	if (io->bounce_len < len) {
		unsigned int noio = memalloc_noio_save();

		devfile_sgbuf_free(io->bounce);
		io->bounce = devfile_sgbuf_alloc(io->call->dev, len);
		io->bounce_len = io->bounce ? len : 0;
		memalloc_noio_restore(noio);
	}
	if (!io->bounce) {
		io->bounced = NULL;
		io->done(io->context, -ENOMEM);
		return;
	}
	if (io->pins.writable)
		memset(io->bounce->data, 0, len);
	else
		sg_copy_to_buffer(io->bounced, sg_nents(io->bounced), io->bounce->data, len);
	io->pins.sg = io->bounce->sg;
	devfile_sg_build(io->pins.sg, io->bounce->data, len);
	devfile_aio_start(io);
}

void devfile_aio_transfer(struct devfile_aio *io, const struct devfile_transfer *transfer)
{
	u16 op = transfer->write ? VIRTIO_DEVFILE_OP_WRITE : VIRTIO_DEVFILE_OP_READ;
	struct virtio_devfile_transfer *body;
	struct devfile_call *call = io->call;

	body = devfile_aio_begin(io, op, transfer->handle, sizeof(*body), 0);
	body->offset = cpu_to_le64(transfer->offset);
	body->len = cpu_to_le32(transfer->len);
	body->valid = cpu_to_le32(transfer->len);
	body->flags = cpu_to_le32(transfer->flags);

	io->pins.writable = !transfer->write;
	io->pins.len = transfer->len;
	io->pins.sg = transfer->sg ?: io->buffer->sg;
	call->pins = &io->pins;
	if (!devfile_sg_is_ram(transfer->sg)) {
		io->bounced = transfer->sg;
		INIT_WORK(&io->bounce_work, devfile_aio_bounce);
		queue_work(devfile_wq, &io->bounce_work);
		return;
	}
	/*
	 * Zero a read's pages unless the engine is on the host. A driver VM may claim to have
	 * filled pages that it has not. Their old contents would then pass for its data, and
	 * could be written back to it.
	 */
	if (!transfer->sg)
		devfile_sg_build(io->buffer->sg, io->buffer->data, transfer->len);
	else if (!transfer->write && !(call->dev->features & VIRTIO_DEVFILE_FEATURE_DIRECT))
		sg_zero_buffer(transfer->sg, sg_nents(transfer->sg), transfer->len, 0);
	devfile_aio_start(io);
}
EXPORT_SYMBOL_GPL(devfile_aio_transfer);

void devfile_aio_fsync(struct devfile_aio *io, u32 handle)
{
	struct virtio_devfile_fsync *body;

	body = devfile_aio_begin(io, VIRTIO_DEVFILE_OP_FSYNC, handle, sizeof(*body), 0);
	body->datasync = cpu_to_le32(1);
	devfile_aio_start(io);
}
EXPORT_SYMBOL_GPL(devfile_aio_fsync);

/* Starts an ioctl whose argument is @len input bytes without pointers. It gives 0 or an errno. */
void devfile_aio_ioctl(struct devfile_aio *io, u32 handle, unsigned int cmd, const void *arg,
		       size_t len)
{
	void *body = devfile_aio_begin(io, VIRTIO_DEVFILE_OP_IOCTL, handle,
				       DEVFILE_AIO_IOCTL_LEN + ALIGN(len, 8),
				       DEVFILE_AIO_RESULTS_LEN);

	memcpy(devfile_encode_flat_ioctl(body, cmd, len), arg, len);
	devfile_aio_start(io);
}
EXPORT_SYMBOL_GPL(devfile_aio_ioctl);

/* Starts an ioctl whose argument is a number. It gives 0 or an errno. */
void devfile_aio_ioctl_value(struct devfile_aio *io, u32 handle, unsigned int cmd, u64 value)
{
	struct virtio_devfile_ioctl *body;

	body = devfile_aio_begin(io, VIRTIO_DEVFILE_OP_IOCTL, handle, sizeof(*body), 0);
	body->cmd = cpu_to_le32(cmd);
	body->arg = cpu_to_le64(value);
	devfile_aio_start(io);
}
EXPORT_SYMBOL_GPL(devfile_aio_ioctl_value);
