// SPDX-License-Identifier: GPL-2.0
/*
 * The table of file operations, and open, release, llseek and fsync. Start here to follow a
 * system call.
 */
#include "../mm/mapping.h"
#include "../mm/sync_point.h"
#include "../virtio/device.h"
#include "fd_passing.h"
#include "fops.h"
#include "ioctl.h"

#define DEVFILE_FILE_BITS \
	(VIRTIO_DEVFILE_FILE_LSEEK | VIRTIO_DEVFILE_FILE_PREAD | VIRTIO_DEVFILE_FILE_POLL)

static loff_t devfile_llseek(struct file *file, loff_t offset, int whence)
{
	struct virtio_devfile_llseek *body;
	struct devfile_call *call;
	loff_t position;

	call = devfile_file_call(file, VIRTIO_DEVFILE_OP_LLSEEK, sizeof(*body), 0);
	if (!call)
		return -ENOMEM;
	body = devfile_call_body(call);
	body->offset = cpu_to_le64(offset);
	body->position = cpu_to_le64(file->f_pos);
	body->whence = cpu_to_le32(whence);

	position = devfile_call_run(call, DEVFILE_WAIT_INTERRUPTIBLE, S64_MAX);
	devfile_call_put(call);
	if (position >= 0)
		file->f_pos = position;
	return position;
}

static int devfile_fsync(struct file *file, loff_t start, loff_t end, int datasync)
{
	struct virtio_devfile_fsync *body;
	struct devfile_call *call;
	int err;

	call = devfile_file_call(file, VIRTIO_DEVFILE_OP_FSYNC, sizeof(*body), 0);
	if (!call)
		return -ENOMEM;
	body = devfile_call_body(call);
	body->datasync = cpu_to_le32(!!datasync);

	err = devfile_call_run(call, DEVFILE_WAIT_INTERRUPTIBLE, 0);
	devfile_call_put(call);
	return err;
}

static long devfile_ioctl(struct file *file, unsigned int cmd, unsigned long arg)
{
	const struct devfile_spec *spec = devfile_file_spec(file);
	struct devfile_node *node = devfile_file_node(file);
	long ret;
	int err;

	if (!devfile_spec_is_sync_point(spec, devfile_compat_number(spec, cmd)))
		return devfile_ioctl_run(file, cmd, arg, false);
	err = devfile_sync_point(node, false);
	if (err)
		return err;
	ret = devfile_ioctl_run(file, cmd, arg, false);
	/*
	 * Skip the second sync after EAGAIN. It drops the shadows' pages, so a thread that polls
	 * with this ioctl would keep taking them from the other threads. If it fails, the caller
	 * must still learn that the ioctl has run. The pages are then read at their next fault.
	 */
	if (ret != -EAGAIN)
		devfile_sync_point(node, true);
	return ret;
}

static int devfile_release(struct inode *inode, struct file *file)
{
	struct devfile_file *df = file->private_data;
	u16 flags = file->f_flags & O_NONBLOCK ? VIRTIO_DEVFILE_REQ_NONBLOCK : 0;

	/* devfile_kernel_close() has closed the handle already. */
	if (!df || !refcount_dec_and_test(&df->users))
		return 0;
	df->release->request->flags = cpu_to_le16(flags);
	devfile_file_close(df);
	return 0;
}

#define DEVFILE_COMMON_FOPS				\
	.owner = THIS_MODULE,				\
	.release = devfile_release,			\
	.read_iter = devfile_read_iter,			\
	.write_iter = devfile_write_iter,		\
	.splice_read = copy_splice_read,		\
	.splice_write = iter_file_splice_write,		\
	.unlocked_ioctl = devfile_ioctl,		\
	.compat_ioctl = devfile_ioctl,			\
	.mmap = devfile_mmap,				\
	.fasync = devfile_fasync,			\
	.flock = devfile_flock,				\
	.llseek = devfile_llseek,			\
	.fsync = devfile_fsync

static const struct file_operations devfile_fops = {
	DEVFILE_COMMON_FOPS,
	.poll = devfile_poll,
};

/* Without .poll, epoll refuses the file as it does the real one. */
static const struct file_operations devfile_unpollable_fops = {
	DEVFILE_COMMON_FOPS,
};

/* Returns the operations for a real file that has the capabilities @bits, VIRTIO_DEVFILE_FILE_*. */
const struct file_operations *devfile_file_fops(u32 bits)
{
	return bits & VIRTIO_DEVFILE_FILE_POLL ? &devfile_fops : &devfile_unpollable_fops;
}

/* Returns NULL for a file that this driver does not forward. */
struct devfile_file *devfile_file_of(const struct file *file)
{
	/* f_op is set before any descriptor leads to the file, so no lock is needed. */
	if (file->f_op != &devfile_fops && file->f_op != &devfile_unpollable_fops)
		return NULL;
	return file->private_data;
}

/* Links @file to @df, and disables the seeking that the real file lacks according to @bits. */
void devfile_file_attach(struct devfile_file *df, struct file *file, u32 bits)
{
	if (!(bits & (VIRTIO_DEVFILE_FILE_LSEEK | VIRTIO_DEVFILE_FILE_PREAD)))
		stream_open(file_inode(file), file);
	if (!(bits & VIRTIO_DEVFILE_FILE_LSEEK))
		file->f_mode &= ~FMODE_LSEEK;
	if (!(bits & VIRTIO_DEVFILE_FILE_PREAD))
		file->f_mode &= ~(FMODE_PREAD | FMODE_PWRITE);
	file->private_data = df;
	file->f_mapping = df->node->dev->windows.inode->i_mapping;
}

static u32 devfile_open_flags(const struct file *file)
{
	return (file->f_mode & FMODE_READ ? VIRTIO_DEVFILE_OPEN_READ : 0) |
	       (file->f_mode & FMODE_WRITE ? VIRTIO_DEVFILE_OPEN_WRITE : 0) |
	       (file->f_flags & O_APPEND ? VIRTIO_DEVFILE_OPEN_APPEND : 0) |
	       (file->f_flags & O_EXCL ? VIRTIO_DEVFILE_OPEN_EXCL : 0) |
	       (file->f_flags & O_DSYNC ? VIRTIO_DEVFILE_OPEN_SYNC : 0);
}

/* The opener was killed: close the real file if it did open. */
static void devfile_open_abandoned(struct devfile_call *call)
{
	struct devfile_call *release = call->context;

	if (devfile_call_result(call, DEVFILE_FILE_BITS) >= 0)
		devfile_call_post(release);
	else
		devfile_call_put(release);
}

/* Returns VIRTIO_DEVFILE_FILE_*, or an errno. */
static int devfile_open_remote(struct devfile_file *df, struct file *file)
{
	struct virtio_devfile_open *body;
	struct devfile_call *call;
	int ret;

	call = devfile_handle_call(df, file, VIRTIO_DEVFILE_OP_OPEN, sizeof(*body), 0);
	if (!call)
		return -ENOMEM;
	body = devfile_call_body(call);
	body->node = cpu_to_le32(df->node->id);
	body->flags = cpu_to_le32(devfile_open_flags(file));
	/*
	 * An open that does not come through a character device is a shim's, which may hold a
	 * lock.
	 */
	call->under_lock = !S_ISCHR(file_inode(file)->i_mode);

	ret = devfile_call_run(call, DEVFILE_WAIT_INTERRUPTIBLE, DEVFILE_FILE_BITS);
	if (call->abandoned) {
		df->release->request->flags = call->request->flags;
		call->context = df->release;
		call->destructor = devfile_open_abandoned;
		df->release = NULL;
	}
	devfile_call_put(call);
	return ret;
}

static struct devfile_file *devfile_open_handle(struct devfile_node *node, struct file *file,
						int *bits)
{
	struct devfile_file *df = devfile_file_alloc(node, &node->spec);

	if (!df)
		return ERR_PTR(-ENOMEM);
	*bits = devfile_open_remote(df, file);
	if (*bits >= 0)
		return df;
	devfile_file_free(df);
	return ERR_PTR(*bits);
}

/*
 * Opens @node and gives @file this module's operations. The caller's cdev keeps this module
 * loaded meanwhile, directly or through a shim.
 */
int devfile_file_open(struct devfile_node *node, struct file *file, struct device *keep)
{
	struct devfile_file *df;
	int bits;

	df = devfile_new_fd_adopt(node, &bits) ?: devfile_open_handle(node, file, &bits);
	if (IS_ERR(df))
		return PTR_ERR(df);

	df->keep = keep;
	devfile_file_attach(df, file, bits);
	__module_get(THIS_MODULE);
	replace_fops(file, devfile_file_fops(bits));
	return 0;
}
