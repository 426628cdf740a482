// SPDX-License-Identifier: GPL-2.0
/* Allocates and frees the state of an open file, and builds calls that name its handle. */
#include "../virtio/device.h"
#include "file.h"
#include "user_mem.h"

#define DEVFILE_HANDLES \
	XA_LIMIT(VIRTIO_DEVFILE_HANDLE_CLOSED + 1, VIRTIO_DEVFILE_HANDLE_FOREIGN - 1)

/* If no task polls the file any more, flags the request so that the engine stops watching it. */
static void devfile_poll_note_idle(struct devfile_file *df, struct virtio_devfile_request *request)
{
	/*
	 * Pairs with the increment in devfile_poll_call(). The task that armed this sequence had
	 * joined the wait queue before, so the test below sees it unless it has left. A task that
	 * joins later arms a later sequence, which this request does not cancel.
	 */
	s64 sequence = atomic64_read_acquire(&df->sequence);

	if (!sequence || waitqueue_active(&df->wait))	/* ordered by the acquire */
		return;
	request->flags |= cpu_to_le16(VIRTIO_DEVFILE_REQ_POLL_IDLE);
	request->poll_idle = cpu_to_le32(sequence);
}

/* Updates the poll state for a request on an open file. */
static void devfile_poll_note_call(struct devfile_file *df, struct virtio_devfile_request *request)
{
	if (le16_to_cpu(request->op) != VIRTIO_DEVFILE_OP_POLL)
		atomic_long_inc(&df->readiness.other_calls);
	devfile_poll_note_idle(df, request);
}

/* Allocates a call on @df, which need not be attached to @file yet. */
struct devfile_call *devfile_handle_call(struct devfile_file *df, struct file *file, u16 op,
					 size_t body_len, size_t results_len)
{
	struct devfile_call *call = devfile_call_alloc(df->node->dev, op, body_len, results_len);

	if (!call)
		return NULL;
	call->node_id = df->node->id;
	call->request->handle = cpu_to_le32(df->handle);
	if (READ_ONCE(file->f_flags) & O_NONBLOCK)
		call->request->flags = cpu_to_le16(VIRTIO_DEVFILE_REQ_NONBLOCK);
	devfile_poll_note_call(df, call->request);
	return call;
}

/* Allocates a call on an open file. */
struct devfile_call *devfile_file_call(struct file *file, u16 op, size_t body_len,
				       size_t results_len)
{
	return devfile_handle_call(file->private_data, file, op, body_len, results_len);
}

/* Allocates a file with a new handle, which is not open at the back end yet. */
struct devfile_file *devfile_file_alloc(struct devfile_node *node, const struct devfile_spec *spec)
{
	struct devfile_file *df = kzalloc(sizeof(*df), GFP_KERNEL_ACCOUNT);
	struct devfile_device *dev = node->dev;

	if (!df)
		return NULL;
	refcount_set(&df->users, 1);
	init_waitqueue_head(&df->wait);
	spin_lock_init(&df->readiness.lock);
	sema_init(&df->transfers[READ], DEVFILE_TRANSFERS_PER_FILE);
	sema_init(&df->transfers[WRITE], DEVFILE_TRANSFERS_PER_FILE);
	devfile_keys_init(&df->keys);
	mutex_init(&df->sets.lock);
	xa_init_flags(&df->regions, XA_FLAGS_ALLOC1 | XA_FLAGS_ACCOUNT);
	df->release = devfile_call_alloc(dev, VIRTIO_DEVFILE_OP_RELEASE, 0, 0);
	if (!df->release)
		goto err_free;
	/*
	 * Allocate handles cyclically, so that a late event or RELEASE does not reach a new file.
	 */
	if (xa_alloc_cyclic_irq(&dev->files, &df->handle, df, DEVFILE_HANDLES, &dev->next_handle,
				GFP_KERNEL) < 0)
		goto err_call;

	df->release->request->handle = cpu_to_le32(df->handle);
	get_device(&node->sysfs);
	df->node = node;
	df->spec = spec;
	return df;

err_call:
	devfile_call_put(df->release);
err_free:
	kfree(df);
	return NULL;
}

/* Frees a file whose handle is not open at the back end. */
void devfile_file_free(struct devfile_file *df)
{
	if (df->release)
		devfile_call_put(df->release);
	if (df->readiness.late)
		devfile_call_put(df->readiness.late);
	devfile_keys_exit(&df->keys);
	kfree(df->sets.list);
	put_device(df->keep);
	xa_erase_irq(&df->node->dev->files, df->handle);
	put_device(&df->node->sysfs);
	kfree(df);
}

/* Sends RELEASE for a file whose handle is open, and frees the file. */
void devfile_file_close(struct devfile_file *df)
{
	devfile_regions_release(df);
	devfile_call_run(df->release, DEVFILE_WAIT_CLEANUP, 0);
	devfile_file_free(df);
}
