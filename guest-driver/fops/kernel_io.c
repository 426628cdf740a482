// SPDX-License-Identifier: GPL-2.0
/* Lets a shim open a node and make synchronous calls on it, with buffers in kernel memory. */
#include <linux/anon_inodes.h>
#include <linux/file.h>

#include "../virtio/device.h"
#include "fops.h"
#include "kernel_io.h"

/*
 * The open replaces these operations, but the VFS sets FMODE_CAN_READ and FMODE_CAN_WRITE only if
 * they have .read_iter and .write_iter.
 */
static const struct file_operations devfile_kernel_fops = {
	.owner = THIS_MODULE,
	.read_iter = devfile_read_iter,
	.write_iter = devfile_write_iter,
};

/**
 * devfile_kernel_open_as() - open a node for the shim's own use
 * @identity: the node, which the caller keeps alive
 * @mode: O_RDONLY, O_WRONLY or O_RDWR, and optionally O_NONBLOCK and O_APPEND
 *
 * Like every call on the file, the open waits for the back end, which may never answer. So call
 * this function from a task that can be killed.
 *
 * Return: a file for kernel_read(), kernel_write(), the functions below and fput(), or an error
 * pointer.
 */
struct file *devfile_kernel_open_as(struct devfile_identity *identity, int mode)
{
	struct file *file = anon_inode_getfile("[devfile]", &devfile_kernel_fops, NULL, mode);
	int err;

	if (IS_ERR(file))
		return file;
	file->f_flags |= mode & O_APPEND;
	err = devfile_file_open(container_of(identity, struct devfile_node, identity), file, NULL);
	if (err) {
		fput(file);
		return ERR_PTR(err);
	}
	return file;
}
EXPORT_SYMBOL_GPL(devfile_kernel_open_as);

struct file *devfile_kernel_open(struct devfile_identity *identity)
{
	return devfile_kernel_open_as(identity, O_RDONLY);
}
EXPORT_SYMBOL_GPL(devfile_kernel_open);

/*
 * Drops the only reference to @file. Unlike fput(), closes the real file before it returns, so
 * that the next open does not find the device busy.
 */
void devfile_kernel_close(struct file *file)
{
	devfile_file_close(file->private_data);
	file->private_data = NULL;
	fput(file);
}
EXPORT_SYMBOL_GPL(devfile_kernel_close);

/**
 * devfile_kernel_dup() - share a program's real file
 * @file: a forwarded file that can be polled, and is open for reading and writing
 *
 * The real file stays open until both files have been released.
 *
 * Return: a blocking file for the functions below and fput(), or an error pointer.
 */
struct file *devfile_kernel_dup(struct file *file)
{
	struct devfile_file *df = file->private_data;
	struct file *dup;

	dup = anon_inode_getfile("[devfile]", devfile_file_fops(VIRTIO_DEVFILE_FILE_POLL), df,
				 O_RDWR);
	if (!IS_ERR(dup))
		refcount_inc(&df->users);
	return dup;
}
EXPORT_SYMBOL_GPL(devfile_kernel_dup);

/*
 * Has the real file closed as if a signal were pending, so that its driver waits for nothing. The
 * ioctls that follow count as cleanups, for which a kernel thread waits only a limited time.
 */
void devfile_kernel_hurry_close(struct file *file)
{
	struct devfile_file *df = file->private_data;

	df->release->cancelled = true;
}
EXPORT_SYMBOL_GPL(devfile_kernel_hurry_close);

/*
 * Notes that a wait for the node's back end has run out. Until its next answer, a shim can then
 * skip such waits on all of its nodes, so that they do not add up.
 */
void devfile_kernel_note_stall(struct devfile_identity *identity)
{
	WRITE_ONCE(container_of(identity, struct devfile_node, identity)->dev->stalled, true);
}
EXPORT_SYMBOL_GPL(devfile_kernel_note_stall);

bool devfile_kernel_is_stalled(struct devfile_identity *identity)
{
	return READ_ONCE(container_of(identity, struct devfile_node, identity)->dev->stalled);
}
EXPORT_SYMBOL_GPL(devfile_kernel_is_stalled);

/* The handle to pass to devfile_aio_*(). Once the file is closed, calls on it give -EBADF. */
u32 devfile_kernel_handle(const struct file *file)
{
	const struct devfile_file *df = file->private_data;

	return df->handle;
}
EXPORT_SYMBOL_GPL(devfile_kernel_handle);

/*
 * Returns the wait queue that each event on the file wakes, in any context. Remove your entry
 * from it before closing the file.
 */
wait_queue_head_t *devfile_kernel_wait_queue(const struct file *file)
{
	return &devfile_file_of(file)->wait;
}
EXPORT_SYMBOL_GPL(devfile_kernel_wait_queue);

/* Fills in an ioctl whose argument is one buffer without pointers. Returns where its bytes go. */
void *devfile_encode_flat_ioctl(struct virtio_devfile_ioctl *body, unsigned int cmd, size_t len)
{
	struct virtio_devfile_buffer *buffer = (void *)(body + 1);

	body->cmd = cpu_to_le32(cmd);
	body->arg = cpu_to_le64(1);
	body->nr_buffers = cpu_to_le16(1);
	buffer->len = cpu_to_le32(len);
	buffer->valid = cpu_to_le32(len);
	return buffer + 1;
}

static enum devfile_wait devfile_kernel_wait(const struct file *file)
{
	const struct devfile_file *df = file->private_data;

	/* A task that is exiting cannot be killed. */
	return df->release->cancelled || current->flags & PF_EXITING ? DEVFILE_WAIT_CLEANUP :
								       DEVFILE_WAIT_KILLABLE;
}

/* Makes an ioctl whose argument is a number. */
int devfile_kernel_ioctl_value(struct file *file, unsigned int cmd, u64 value)
{
	struct virtio_devfile_ioctl *body;
	struct devfile_call *call;
	int ret;

	call = devfile_file_call(file, VIRTIO_DEVFILE_OP_IOCTL, sizeof(*body), 0);
	if (!call)
		return -ENOMEM;
	body = devfile_call_body(call);
	body->cmd = cpu_to_le32(cmd);
	body->arg = cpu_to_le64(value);
	ret = devfile_call_run(call, devfile_kernel_wait(file), INT_MAX);
	devfile_call_put(call);
	return ret;
}
EXPORT_SYMBOL_GPL(devfile_kernel_ioctl_value);

static int devfile_kernel_ioctl_buffer(struct file *file, unsigned int cmd, void *arg,
				       size_t in_len,
				       size_t out_len)
{
	size_t head = sizeof(struct virtio_devfile_ioctl) + sizeof(struct virtio_devfile_buffer);
	size_t counts_len = ALIGN(sizeof(__le32), 8);
	struct devfile_call *call;
	int ret;

	call = devfile_file_call(file, VIRTIO_DEVFILE_OP_IOCTL, head + ALIGN(in_len, 8),
				 counts_len + ALIGN(out_len, 8));
	if (!call)
		return -ENOMEM;
	memcpy(devfile_encode_flat_ioctl(devfile_call_body(call), cmd, max(in_len, out_len)), arg,
	       in_len);

	ret = devfile_call_run(call, devfile_kernel_wait(file), INT_MAX);
	if (ret >= 0 && out_len) {
		if (devfile_call_results_len(call) < counts_len + out_len)
			ret = devfile_call_malformed(call);
		else
			memcpy(arg, devfile_call_results(call) + counts_len, out_len);
	}
	devfile_call_put(call);
	return ret;
}

/**
 * devfile_kernel_ioctl() - make an ioctl whose argument holds only numbers
 * @file: from devfile_kernel_open()
 * @cmd: the ioctl number, whose size and direction must match the spec's, or the engine refuses
 *	the call
 * @arg: kernel memory; the results in it come from the back end, and are not checked
 *
 * Return: the driver's result, or an errno.
 */
int devfile_kernel_ioctl(struct file *file, unsigned int cmd, void *arg)
{
	size_t len = _IOC_SIZE(cmd);

	if (!len)
		return devfile_kernel_ioctl_value(file, cmd, 0);
	return devfile_kernel_ioctl_buffer(file, cmd, arg, _IOC_DIR(cmd) & _IOC_WRITE ? len : 0,
					   _IOC_DIR(cmd) & _IOC_READ ? len : 0);
}
EXPORT_SYMBOL_GPL(devfile_kernel_ioctl);

/* Makes an ioctl that only returns @len bytes, whatever size and direction @cmd encodes. */
int devfile_kernel_ioctl_read(struct file *file, unsigned int cmd, void *result, size_t len)
{
	return devfile_kernel_ioctl_buffer(file, cmd, result, 0, len);
}
EXPORT_SYMBOL_GPL(devfile_kernel_ioctl_read);

/* Makes an ioctl that only takes @len bytes, whatever size and direction @cmd encodes. */
int devfile_kernel_ioctl_write(struct file *file, unsigned int cmd, void *arg, size_t len)
{
	return devfile_kernel_ioctl_buffer(file, cmd, arg, len, 0);
}
EXPORT_SYMBOL_GPL(devfile_kernel_ioctl_write);

/* Makes an ioctl that reads and writes its argument, whatever direction @cmd encodes. */
int devfile_kernel_ioctl_update(struct file *file, unsigned int cmd, void *arg)
{
	return devfile_kernel_ioctl_buffer(file, cmd, arg, _IOC_SIZE(cmd), _IOC_SIZE(cmd));
}
EXPORT_SYMBOL_GPL(devfile_kernel_ioctl_update);

/**
 * devfile_kernel_ioctl_nested() - make an ioctl whose argument points to data for the driver
 * @file: from devfile_kernel_open()
 * @cmd: the ioctl number, which gives the argument's size
 * @arg: the argument, which the driver reads and writes; the results are not checked
 * @slot: the offset in @arg of its only pointer, whose value is ignored
 * @data: what the driver is to read there
 * @data_len: its length, which must be the one that the spec finds in @arg
 *
 * Return: the driver's result, or an errno.
 */
int devfile_kernel_ioctl_nested(struct file *file, unsigned int cmd, void *arg, size_t slot,
				const void *data, u32 data_len)
{
	size_t len = _IOC_SIZE(cmd), counts_len = 2 * sizeof(__le32);
	struct virtio_devfile_buffer *buffers;
	struct virtio_devfile_ioctl *body;
	struct devfile_call *call;
	void *bytes;
	int ret;

	call = devfile_file_call(file, VIRTIO_DEVFILE_OP_IOCTL,
				 sizeof(*body) + 2 * sizeof(*buffers) + ALIGN(len, 8) +
				 ALIGN(data_len, 8), counts_len + ALIGN(len, 8));
	if (!call)
		return -ENOMEM;
	body = devfile_call_body(call);
	buffers = devfile_encode_flat_ioctl(body, cmd, len);
	body->nr_buffers = cpu_to_le16(2);
	buffers->len = cpu_to_le32(data_len);
	buffers->valid = cpu_to_le32(data_len);
	bytes = memcpy(buffers + 1, arg, len);
	put_unaligned_le64(1, bytes + slot);
	memcpy(bytes + ALIGN(len, 8), data, data_len);

	ret = devfile_call_run(call, DEVFILE_WAIT_KILLABLE, INT_MAX);
	if (ret >= 0 && devfile_call_results_len(call) < counts_len + len)
		ret = devfile_call_malformed(call);
	else if (ret >= 0)
		memcpy(arg, devfile_call_results(call) + counts_len, len);
	devfile_call_put(call);
	return ret;
}
EXPORT_SYMBOL_GPL(devfile_kernel_ioctl_nested);
