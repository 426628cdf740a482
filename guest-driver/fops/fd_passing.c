// SPDX-License-Identifier: GPL-2.0
/* File descriptors that an ioctl passes to the real driver, or gets from it. */
#include <linux/anon_inodes.h>
#include <linux/file.h>

#include "../mm/sync_point.h"
#include "../virtio/device.h"
#include "fd_passing.h"
#include "fops.h"

/*
 * Records that a task is opening a node to wrap a handle that is already open. The VFS passes no
 * argument to open(), so devfile_new_fd_adopt() finds the handle in this list.
 */
struct devfile_clone {
	struct list_head link;
	struct task_struct *task;
	struct devfile_new_fd *new_fd;
	u32 bits;
};

static DEFINE_SPINLOCK(devfile_clones_lock);
static LIST_HEAD(devfile_clones);

/*
 * Returns the handle to send for the caller's descriptor @fd. If this device forwards that file,
 * sets *@held to a reference that the caller must fput().
 */
u32 devfile_passed_fd_get(struct file *parent, s64 fd, struct file **held)
{
	struct file *file = fd < 0 ? NULL : fget(fd);
	struct devfile_file *df;

	if (!file)
		return VIRTIO_DEVFILE_HANDLE_CLOSED;
	df = devfile_file_of(file);
	if (!df || df->node->dev != devfile_file_node(parent)->dev) {
		fput(file);
		return VIRTIO_DEVFILE_HANDLE_FOREIGN;
	}
	if (df->spec->nr_sync_points)
		devfile_peers_add(devfile_file_node(parent), df->node);
	*held = file;
	return df->handle;
}

/* Call before the ioctl is sent. Allocates all that is needed to release the descriptor later. */
int devfile_new_fd_prepare(struct devfile_new_fd *new_fd, struct file *parent, const char *kind)
{
	struct devfile_node *node = devfile_file_node(parent);
	const struct devfile_spec *spec = devfile_fd_spec_get(node->dev, kind);

	if (IS_ERR(spec))
		return PTR_ERR(spec);
	new_fd->parent = parent;
	new_fd->df = devfile_file_alloc(node, spec);
	return new_fd->df ? 0 : -ENOMEM;
}

static int devfile_new_fd_flags(u32 bits)
{
	int flags = bits & VIRTIO_DEVFILE_MADE_NONBLOCK ? O_NONBLOCK : 0;

	switch (bits & (VIRTIO_DEVFILE_MADE_READ | VIRTIO_DEVFILE_MADE_WRITE)) {
	case VIRTIO_DEVFILE_MADE_READ:
		return flags | O_RDONLY;
	case VIRTIO_DEVFILE_MADE_WRITE:
		return flags | O_WRONLY;
	case VIRTIO_DEVFILE_MADE_READ | VIRTIO_DEVFILE_MADE_WRITE:
		return flags | O_RDWR;
	default:
		return flags | O_ACCMODE;
	}
}

/* Called when @node is opened. Returns the open handle that this task is wrapping, if any. */
struct devfile_file *devfile_new_fd_adopt(const struct devfile_node *node, int *bits)
{
	struct devfile_file *df = NULL;
	struct devfile_clone *clone;

	spin_lock(&devfile_clones_lock);
	list_for_each_entry(clone, &devfile_clones, link) {
		if (clone->task != current || !clone->new_fd->df)
			continue;
		/* After a replug, the device number may lead to another node. */
		df = clone->new_fd->df->node == node ? clone->new_fd->df : ERR_PTR(-ENODEV);
		if (!IS_ERR(df))
			clone->new_fd->df = NULL;
		*bits = clone->bits;
	}
	spin_unlock(&devfile_clones_lock);
	return df;
}

/* A descriptor with its node's own spec, such as a DRM lease, is another open file of that node. */
static bool devfile_new_fd_is_clone(const struct devfile_new_fd *new_fd)
{
	return S_ISCHR(file_inode(new_fd->parent)->i_mode) &&
	       !strcmp(new_fd->df->spec->name, devfile_file_spec(new_fd->parent)->name);
}

/*
 * Opens the parent's path again, as the real driver did, so that fstat() and /proc show the node.
 */
static struct file *devfile_new_fd_clone(struct devfile_new_fd *new_fd, u32 bits)
{
	struct devfile_clone clone = { .task = current, .new_fd = new_fd, .bits = bits };
	struct file *file;

	spin_lock(&devfile_clones_lock);
	list_add(&clone.link, &devfile_clones);
	spin_unlock(&devfile_clones_lock);
	file = dentry_open(&new_fd->parent->f_path, devfile_new_fd_flags(bits) | O_LARGEFILE,
			   new_fd->parent->f_cred);
	spin_lock(&devfile_clones_lock);
	list_del(&clone.link);
	spin_unlock(&devfile_clones_lock);

	/* The open did not adopt the handle: the device number now belongs to another driver. */
	if (!IS_ERR(file) && new_fd->df) {
		fput(file);
		return ERR_PTR(-ENODEV);
	}
	return file;
}

static struct file *devfile_new_fd_anonymous(struct devfile_new_fd *new_fd, u32 bits)
{
	struct file *file;

	/* Give the file an inode of its own, since programs tell buffers apart by inode number. */
	file = anon_inode_create_getfile(new_fd->df->spec->name, devfile_file_fops(bits),
					 new_fd->df,
					 devfile_new_fd_flags(bits), NULL);
	if (IS_ERR(file))
		return file;
	file->f_mode |= FMODE_LSEEK | FMODE_PREAD | FMODE_PWRITE;
	devfile_file_attach(new_fd->df, file, bits);
	return file;
}

/*
 * Creates the file, and reserves a number, for a descriptor that the real driver has returned.
 * @bits are VIRTIO_DEVFILE_MADE_* and VIRTIO_DEVFILE_FILE_*.
 */
int devfile_new_fd_reserve(struct devfile_new_fd *new_fd, u32 bits)
{
	int fd = get_unused_fd_flags(bits & VIRTIO_DEVFILE_MADE_CLOEXEC ? O_CLOEXEC : 0);
	struct file *file;

	if (fd < 0)
		return fd;
	file = devfile_new_fd_is_clone(new_fd) ? devfile_new_fd_clone(new_fd, bits) :
					     devfile_new_fd_anonymous(new_fd, bits);
	if (IS_ERR(file)) {
		put_unused_fd(fd);
		return PTR_ERR(file);
	}
	*new_fd = (struct devfile_new_fd) { .file = file, .fd = fd };
	return 0;
}

/*
 * Installs or releases the descriptor. @open: the real driver has returned one. @delivered: the
 * caller has been told its number.
 */
void devfile_new_fd_finish(struct devfile_new_fd *new_fd, bool open, bool delivered)
{
	if (new_fd->file && delivered) {
		fd_install(new_fd->fd, new_fd->file);
	} else if (new_fd->file) {
		put_unused_fd(new_fd->fd);
		fput(new_fd->file);
	} else if (new_fd->df && open) {
		devfile_file_close(new_fd->df);
	} else if (new_fd->df) {
		devfile_file_free(new_fd->df);
	}
}
