// SPDX-License-Identifier: GPL-2.0
/* Opens and closes a node. Each open makes a forwarded file, and one of the guest's tty. */
#include <linux/file.h>

#include "tty.h"

/* A task that is in devfile_tty_open_local(), and the operations that its second open is to get. */
struct devfile_tty_opener {
	struct list_head link;
	struct task_struct *task;
	const struct file_operations *fops;
};

static DEFINE_SPINLOCK(devfile_tty_openers_lock);
static LIST_HEAD(devfile_tty_openers);

/* Returns NULL unless the caller is in devfile_tty_open_local(). */
static const struct file_operations *devfile_tty_opener_fops(void)
{
	const struct file_operations *fops = NULL;
	struct devfile_tty_opener *opener;

	spin_lock(&devfile_tty_openers_lock);
	list_for_each_entry(opener, &devfile_tty_openers, link)
		if (opener->task == current)
			fops = opener->fops;
	spin_unlock(&devfile_tty_openers_lock);
	return fops;
}

/*
 * Does what the real driver would at the last close, where it cannot. It does not know the guest's
 * closing_wait, and it still counts the files that have been hung up in the guest.
 */
static void devfile_tty_close_last(struct devfile_tty_file *tf, bool others_linger)
{
	struct devfile_tty *port = tf->port;
	struct termios2 settings;

	if (!READ_ONCE(port->own_waits) && !others_linger)
		return;
	if (port->port.closing_wait != ASYNC_CLOSING_WAIT_NONE)
		devfile_tty_drain(tf->tty, port->identity, tf->file, port->port.closing_wait);
	devfile_kernel_hurry_close(tf->file);
	if (others_linger && !devfile_kernel_ioctl(tf->file, TCGETS2, &settings) &&
	    settings.c_cflag & HUPCL)
		devfile_tty_drop_lines(tf->file);
}

static void devfile_tty_remove_file(struct devfile_tty_file *tf)
{
	struct devfile_tty *port = tf->port;
	bool is_last = true, others_linger;
	struct devfile_tty_file *other;

	mutex_lock(&port->lock);
	scoped_guard(spinlock, &port->spinlock)
		list_del(&tf->link);
	list_for_each_entry(other, &port->files, link)
		is_last &= tty_hung_up_p(other->local);
	others_linger = !list_empty(&port->files);
	/* The real port may stay open, and the guest could then never lift its lock. */
	if (!others_linger && port->exclusive) {
		devfile_kernel_ioctl_value(tf->file, TIOCNXCL, 0);
		port->exclusive = false;
	}
	mutex_unlock(&port->lock);

	devfile_tty_end_sigio(tf);
	if (is_last && !devfile_tty_is_local(port) && !tty_hung_up_p(tf->local))
		devfile_tty_close_last(tf, others_linger);
}

/* Undoes as much of the open as has been done. */
static void devfile_tty_file_free(struct devfile_tty_file *tf)
{
	if (!list_empty(&tf->link))
		devfile_tty_remove_file(tf);
	if (tf->direct) {
		tf->direct->release(file_inode(tf->file), tf->file);
		fops_put(tf->direct);
	}
	if (tf->local)
		fput(tf->local);
	tty_port_put(&tf->port->port);
	kfree(tf);
}

int devfile_tty_release(struct inode *inode, struct file *file)
{
	devfile_tty_file_free(devfile_shim_file_data(file));
	return 0;
}

/* This is the open that waits for the carrier. */
static int devfile_tty_open_direct(struct devfile_tty_file *tf)
{
	struct file *file = tf->file, *holder;
	unsigned int flags = file->f_flags;
	int err;

	err = devfile_identity_open(tf->port->identity, file, NULL);
	holder = err == -EBUSY && capable(CAP_SYS_ADMIN) ? devfile_tty_lift_exclusive(tf->port) :
							   NULL;
	if (holder) {
		file->f_flags |= O_NONBLOCK;
		err = devfile_identity_open(tf->port->identity, file, NULL);
		file->f_flags = flags;
		devfile_tty_resume_exclusive(tf->port, holder);
	}
	if (err)
		return err;

	/* The cdev keeps this module loaded. */
	tf->direct = file->f_op;
	__module_get(THIS_MODULE);
	file->f_op = &devfile_tty_fops;
	devfile_shim_set_file_data(file, tf);
	return 0;
}

/*
 * Opens the node a second time, for the tty core, which also decides whether the port becomes the
 * caller's controlling terminal.
 */
static int devfile_tty_open_local(struct devfile_tty_file *tf)
{
	int flags = (tf->file->f_flags & (O_ACCMODE | O_NOCTTY)) | O_NONBLOCK;
	struct tty_driver *driver = tf->port->driver;
	/* The tty core's operations are not exported, but the driver's cdev has them. */
	struct devfile_tty_opener opener = { .task = current, .fops = driver->cdevs[0]->ops };
	struct file *local;

	scoped_guard(spinlock, &devfile_tty_openers_lock)
		list_add(&opener.link, &devfile_tty_openers);
	local = dentry_open(&tf->file->f_path, flags, tf->file->f_cred);
	scoped_guard(spinlock, &devfile_tty_openers_lock)
		list_del(&opener.link);
	if (IS_ERR(local))
		return PTR_ERR(local);
	tf->local = local;
	tf->tty = ((struct tty_file_private *)local->private_data)->tty;
	/* Another port may have taken the number while the real one was being opened. */
	return tf->tty->driver == driver ? 0 : -ENODEV;
}

static int devfile_tty_open_file(struct devfile_tty_file *tf)
{
	int err = devfile_tty_open_direct(tf) ?: devfile_tty_open_local(tf);
	struct devfile_tty *port = tf->port;

	if (err)
		return err;
	mutex_lock(&port->lock);
	scoped_guard(spinlock, &port->spinlock)
		list_add(&tf->link, &port->files);
	mutex_unlock(&port->lock);

	tty_lock(tf->tty);
	devfile_tty_restore_settings(port, tf->file);
	tty_unlock(tf->tty);
	return devfile_tty_review_mode(tf);
}

static int devfile_tty_open(struct inode *inode, struct file *file)
{
	const struct file_operations *tty_fops = devfile_tty_opener_fops();
	struct devfile_tty_file *tf;
	int err;

	/* This is the second open, from devfile_tty_open_local(). */
	if (tty_fops) {
		replace_fops(file, fops_get(tty_fops));
		return file->f_op->open(inode, file);
	}

	tf = kzalloc(sizeof(*tf), GFP_KERNEL_ACCOUNT);
	if (!tf)
		return -ENOMEM;
	tf->port = devfile_tty_get(inode->i_rdev);
	if (!tf->port) {
		kfree(tf);
		return -ENODEV;
	}
	tf->file = file;
	INIT_LIST_HEAD(&tf->link);
	err = devfile_tty_open_file(tf);
	if (err)
		devfile_tty_file_free(tf);
	return err;
}

const struct file_operations devfile_tty_open_fops = {
	.owner = THIS_MODULE,
	.open = devfile_tty_open,
};
