// SPDX-License-Identifier: GPL-2.0
/* Descriptors that an ioctl passes to the real driver, or gets from it. */
#include <linux/anon_inodes.h>
#include <linux/file.h>

#include "descriptor.h"
#include "device.h"
#include "file.h"

/* A task that opens a node for a handle that is open already. The VFS passes no argument. */
struct devfile_clone {
	struct list_head link;
	struct task_struct *task;
	struct devfile_made *made;
	u32 bits;
};

static DEFINE_SPINLOCK(devfile_clones_lock);
static LIST_HEAD(devfile_clones);

/* Returns the word for a descriptor of the caller's, and may set *@held, to be put. */
u32 devfile_descriptor_hold(struct file *parent, s64 fd, struct file **held)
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
	*held = file;
	return df->handle;
}

/* Before the call: gets all that is needed to release what the driver makes. */
int devfile_made_prepare(struct devfile_made *made, struct file *parent, const char *kind)
{
	struct devfile_node *node = devfile_file_node(parent);
	const struct devfile_spec *spec = devfile_kind_spec(node->dev, kind);

	if (IS_ERR(spec))
		return PTR_ERR(spec);
	made->parent = parent;
	made->df = devfile_file_alloc(node, spec);
	return made->df ? 0 : -ENOMEM;
}

static int devfile_made_flags(u32 bits)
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

/* For an open of @node: returns the handle that this task has brought along, if any. */
struct devfile_file *devfile_made_adopt(const struct devfile_node *node, int *bits)
{
	struct devfile_file *df = NULL;
	struct devfile_clone *clone;

	spin_lock(&devfile_clones_lock);
	list_for_each_entry(clone, &devfile_clones, link) {
		if (clone->task != current || !clone->made->df)
			continue;
		/* After a replug, the device number may lead elsewhere. */
		df = clone->made->df->node == node ? clone->made->df : ERR_PTR(-ENODEV);
		if (!IS_ERR(df))
			clone->made->df = NULL;
		*bits = clone->bits;
	}
	spin_unlock(&devfile_clones_lock);
	return df;
}

/* A descriptor with its node's own spec, such as a DRM lease, is another open file of that node. */
static bool devfile_made_is_clone(const struct devfile_made *made)
{
	return S_ISCHR(file_inode(made->parent)->i_mode) &&
	       !strcmp(made->df->spec->name, devfile_file_spec(made->parent)->name);
}

/* Opens the parent's path as the real driver has, so that fstat() and /proc show the node. */
static struct file *devfile_made_clone(struct devfile_made *made, u32 bits)
{
	struct devfile_clone clone = { .task = current, .made = made, .bits = bits };
	struct file *file;

	spin_lock(&devfile_clones_lock);
	list_add(&clone.link, &devfile_clones);
	spin_unlock(&devfile_clones_lock);
	file = dentry_open(&made->parent->f_path, devfile_made_flags(bits) | O_LARGEFILE,
			   made->parent->f_cred);
	spin_lock(&devfile_clones_lock);
	list_del(&clone.link);
	spin_unlock(&devfile_clones_lock);

	/* The number now belongs to a driver of the guest's. */
	if (!IS_ERR(file) && made->df) {
		fput(file);
		return ERR_PTR(-ENODEV);
	}
	return file;
}

static struct file *devfile_made_anonymous(struct devfile_made *made, u32 bits)
{
	struct file *file;

	/* An inode of its own, since programs tell buffers apart by their numbers. */
	file = anon_inode_create_getfile(made->df->spec->name, devfile_file_fops(bits), made->df,
					 devfile_made_flags(bits), NULL);
	if (IS_ERR(file))
		return file;
	file->f_mode |= FMODE_LSEEK | FMODE_PREAD | FMODE_PWRITE;
	devfile_file_attach(made->df, file, bits);
	return file;
}

/* The driver has made it, with these VIRTIO_DEVFILE_MADE_* and VIRTIO_DEVFILE_FILE_*. */
int devfile_made_reserve(struct devfile_made *made, u32 bits)
{
	int fd = get_unused_fd_flags(bits & VIRTIO_DEVFILE_MADE_CLOEXEC ? O_CLOEXEC : 0);
	struct file *file;

	if (fd < 0)
		return fd;
	file = devfile_made_is_clone(made) ? devfile_made_clone(made, bits) :
					     devfile_made_anonymous(made, bits);
	if (IS_ERR(file)) {
		put_unused_fd(fd);
		return PTR_ERR(file);
	}
	*made = (struct devfile_made) { .file = file, .fd = fd };
	return 0;
}

/* @open: the driver has made it. @delivered: the caller has been told its number. */
void devfile_made_finish(struct devfile_made *made, bool open, bool delivered)
{
	if (made->file && delivered) {
		fd_install(made->fd, made->file);
	} else if (made->file) {
		put_unused_fd(made->fd);
		fput(made->file);
	} else if (made->df && open) {
		devfile_file_close(made->df);
	} else if (made->df) {
		devfile_file_free(made->df);
	}
}
