// SPDX-License-Identifier: GPL-2.0
/* Lets a shim use a node itself, with kernel memory. */
#include <linux/anon_inodes.h>
#include <linux/file.h>

#include "fops.h"
#include "kernel_io.h"

/* Replaced at open. With no .read_iter here, the file could never be read. */
static const struct file_operations devfile_kernel_fops = {
	.owner = THIS_MODULE,
	.read_iter = devfile_read_iter,
};

/**
 * devfile_kernel_open_as() - open a node for the shim's own use
 * @identity: the node, which the caller keeps alive
 * @mode: O_RDONLY or O_RDWR
 *
 * Like every call on the file, this waits for the far side, which may never
 * answer: do it in a task that can be killed.
 *
 * Return: a file for kernel_read(), the functions below and fput(), or an error
 * pointer.
 */
struct file *devfile_kernel_open_as(struct devfile_identity *identity, int mode)
{
	struct file *file = anon_inode_getfile("[devfile]", &devfile_kernel_fops, NULL, mode);
	int err;

	if (IS_ERR(file))
		return file;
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

/* An fput() of the only reference, after which the next open finds the real file closed. */
void devfile_kernel_close(struct file *file)
{
	devfile_file_close(file->private_data);
	file->private_data = NULL;
	fput(file);
}
EXPORT_SYMBOL_GPL(devfile_kernel_close);

/* The file's name in io.h. Once the file is closed, calls that have it give -EBADF. */
u32 devfile_kernel_handle(const struct file *file)
{
	return devfile_file_of(file)->handle;
}
EXPORT_SYMBOL_GPL(devfile_kernel_handle);

/* Woken, in any context, at each event of the file's. Leave it before closing the file. */
wait_queue_head_t *devfile_kernel_wait_queue(const struct file *file)
{
	return &devfile_file_of(file)->wait;
}
EXPORT_SYMBOL_GPL(devfile_kernel_wait_queue);

/* Fills in an ioctl whose argument is one buffer, and returns the place for its bytes. */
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
	ret = devfile_call_run(call, DEVFILE_WAIT_KILLABLE, INT_MAX);
	devfile_call_put(call);
	return ret;
}
EXPORT_SYMBOL_GPL(devfile_kernel_ioctl_value);

static int devfile_kernel_ioctl_buffer(struct file *file, unsigned int cmd, void *arg, size_t in_len,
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

	ret = devfile_call_run(call, DEVFILE_WAIT_KILLABLE, INT_MAX);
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
 * @cmd: its size and direction must be those of the spec, or the engine refuses it
 * @arg: kernel memory; what is written to it is the far side's word, unchecked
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

/* Likewise for one that only returns @len bytes, whatever its number says. */
int devfile_kernel_ioctl_read(struct file *file, unsigned int cmd, void *result, size_t len)
{
	return devfile_kernel_ioctl_buffer(file, cmd, result, 0, len);
}
EXPORT_SYMBOL_GPL(devfile_kernel_ioctl_read);
