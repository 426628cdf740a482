// SPDX-License-Identifier: GPL-2.0
/* Allocates and frees calls, and builds their descriptor chains. */
#include <linux/mm.h>

#include "call.h"
#include "device.h"

/* Room for a page of data, in an allocation small enough not to fail in practice. */
#define DEVFILE_STORAGE_MAX	(2 * PAGE_SIZE - sizeof(struct devfile_call))

static void devfile_call_set_header(struct devfile_call *call, u16 op)
{
	call->request->id = cpu_to_le64(atomic64_inc_return(&call->dev->last_id));
	call->request->op = cpu_to_le16(op);
}

/* The request and the reply start out zeroed, so that the back end sees no stale kernel memory. */
struct devfile_call *devfile_call_alloc(struct devfile_device *dev, u16 op, size_t body_len,
					size_t results_len)
{
	size_t request_len = sizeof(struct virtio_devfile_request) + body_len;
	size_t reply_len = sizeof(struct virtio_devfile_reply) + results_len;
	size_t size = ALIGN(request_len, 8) + reply_len;
	bool small = size <= DEVFILE_STORAGE_MAX;
	struct devfile_call *call;
	void *memory;

	call = kzalloc(struct_size(call, storage, small ? size : 0), GFP_KERNEL);
	if (!call)
		return NULL;
	call->sgbuf = small ? NULL : devfile_sgbuf_alloc(dev, size);
	if (!small && !call->sgbuf) {
		kfree(call);
		return NULL;
	}

	refcount_set(&call->refs, 1);
	init_completion(&call->done);
	call->dev = devfile_device_get(dev);
	memory = small ? call->storage : call->sgbuf->data;
	call->request = memory;
	call->request_len = request_len;
	call->reply = memory + ALIGN(request_len, 8);
	call->reply_len = reply_len;
	devfile_call_set_header(call, op);
	return call;
}

/*
 * Resets a finished call for another request. The lengths must not exceed those it was allocated
 * with.
 */
void devfile_call_reuse(struct devfile_call *call, u16 op, size_t body_len, size_t results_len)
{
	call->request_len = sizeof(*call->request) + body_len;
	call->reply_len = sizeof(*call->reply) + results_len;
	memset(call->request, 0, call->request_len);
	memset(call->reply, 0, call->reply_len);
	devfile_call_set_header(call, op);
	call->pins = NULL;
	call->answered = false;
	call->cancelled = false;
	call->chain.deadline = 0;
}

static void devfile_call_free(struct devfile_call *call)
{
	if (call->destructor)
		call->destructor(call);
	if (call->pins)
		devfile_unpin(call->pins);
	devfile_sgbuf_free(call->sgbuf);
	devfile_admission_leave(call);
	devfile_device_put(call->dev);
	kfree(call);
}

void devfile_call_put(struct devfile_call *call)
{
	if (refcount_dec_and_test(&call->refs))
		devfile_call_free(call);
}

static void devfile_call_free_work(struct work_struct *work)
{
	devfile_call_free(container_of(work, struct devfile_call, free_work));
}

void devfile_call_put_atomic(struct devfile_call *call)
{
	if (refcount_dec_and_test(&call->refs)) {
		INIT_WORK(&call->free_work, devfile_call_free_work);
		queue_work(devfile_wq, &call->free_work);
	}
}

static unsigned int devfile_chain_len(const struct devfile_chain *chain)
{
	unsigned int i, len = 0;

	for (i = 0; i < chain->nr_readable + chain->nr_writable; i++)
		len += sg_nents(chain->sgs[i]);
	return len;
}

/* Chooses the call's queue, and builds its chain. Cannot fail. */
void devfile_call_prepare(struct devfile_call *call)
{
	struct scatterlist *readable = call->sgbuf ? call->sgbuf->sg : call->sg, *writable;
	struct devfile_chain *chain = &call->chain;
	struct devfile_device *dev = call->dev;
	unsigned int n = 0;

	call->request->thread = cpu_to_le32(task_pid_nr(current));
	if (devfile_call_is_control(call)) {
		call->queue = &dev->queues[VIRTIO_DEVFILE_QUEUE_CONTROL];
		call->slots = le16_to_cpu(call->request->op) == VIRTIO_DEVFILE_OP_REVOKED ?
			      &dev->revoked_slots : &dev->control_slots;
	} else {
		unsigned int count = dev->nr_queues - VIRTIO_DEVFILE_QUEUE_REQUEST;
		unsigned int index = raw_smp_processor_id() % count;

		call->queue = &dev->queues[VIRTIO_DEVFILE_QUEUE_REQUEST + index];
		call->slots = &dev->request_slots;
	}

	sg_init_table(call->sg, ARRAY_SIZE(call->sg));
	writable = devfile_sg_build(readable, call->request, call->request_len);
	devfile_sg_build(writable, call->reply, call->reply_len);

	chain->call = call;
	chain->sgs[n++] = readable;
	if (call->pins && !call->pins->writable)
		chain->sgs[n++] = call->pins->sg;
	chain->nr_readable = n;
	chain->sgs[n++] = writable;
	if (call->pins && call->pins->writable)
		chain->sgs[n++] = call->pins->sg;
	chain->nr_writable = n - chain->nr_readable;
	/*
	 * Virtio forbids a chain longer than its queue, though neither the ring nor the daemon
	 * checks.
	 */
	WARN_ON_ONCE(devfile_chain_len(chain) > call->queue->size);
}

/* Starts a call that nobody waits for, and drops the caller's reference. */
void devfile_call_post(struct devfile_call *call)
{
	devfile_call_prepare(call);
	devfile_queue_submit(call);
	devfile_call_put(call);
}

int devfile_call_malformed(const struct devfile_call *call)
{
	dev_err_ratelimited(&call->dev->vdev->dev,
			    "malformed reply to operation %u: the back end is faulty\n",
			    le16_to_cpu(call->request->op));
	return -EIO;
}
