// SPDX-License-Identifier: GPL-2.0
/*
 * The file operations of a port's node. Each open makes a forwarded file and a file of the guest's
 * tty, and each call goes to the one that the port's mode calls for.
 */
#include <linux/compat.h>
#include <linux/file.h>
#include <linux/poll.h>
#include <linux/sched/signal.h>

#include "tty.h"

/* The fields before the first pointer, which are the same for 32-bit programs. */
#define DEVFILE_SERIAL_COMMON_SIZE	offsetofend(struct serial_struct, closing_wait2)

/* A task that is in a direct read. */
struct devfile_tty_reader {
	struct list_head link;
	struct task_struct *task;
};

static bool devfile_tty_uses_local(const struct devfile_tty_file *tf)
{
	return devfile_tty_is_local(tf->port) || tty_hung_up_p(tf->local);
}

/* A hang-up replaces the operations at any time. */
static const struct file_operations *devfile_tty_local_fops(const struct devfile_tty_file *tf)
{
	return READ_ONCE(tf->local->f_op);
}

static ssize_t devfile_tty_local_transfer(struct devfile_tty_file *tf, struct iov_iter *iter)
{
	const struct file_operations *fops = devfile_tty_local_fops(tf);
	struct file *local = tf->local;
	struct kiocb iocb;

	scoped_guard(spinlock, &local->f_lock)
		local->f_flags = (local->f_flags & ~O_NONBLOCK) |
				 (READ_ONCE(tf->file->f_flags) & O_NONBLOCK);
	init_sync_kiocb(&iocb, local);
	return iov_iter_rw(iter) == READ ? fops->read_iter(&iocb, iter) :
					   fops->write_iter(&iocb, iter);
}

/*
 * Interrupts the direct reads, which would otherwise take input away from the guest's line
 * discipline. No signal is delivered, so each system call starts again.
 */
void devfile_tty_restart_reads(struct devfile_tty *port)
{
	struct devfile_tty_reader *reader;

	guard(spinlock)(&port->spinlock);
	list_for_each_entry(reader, &port->readers, link) {
		set_tsk_thread_flag(reader->task, TIF_NOTIFY_SIGNAL);
		wake_up_process(reader->task);
	}
}

static ssize_t devfile_tty_read(struct kiocb *iocb, struct iov_iter *to)
{
	struct devfile_tty_file *tf = devfile_shim_file_data(iocb->ki_filp);
	struct devfile_tty_reader reader = { .task = current };
	struct devfile_tty *port = tf->port;
	bool local;
	ssize_t ret;

	scoped_guard(spinlock, &port->spinlock) {
		local = devfile_tty_uses_local(tf);
		if (!local)
			list_add(&reader.link, &port->readers);
	}
	if (local)
		return devfile_tty_local_transfer(tf, to);
	ret = tf->direct->read_iter(iocb, to);
	scoped_guard(spinlock, &port->spinlock)
		list_del(&reader.link);
	return ret;
}

static ssize_t devfile_tty_write(struct kiocb *iocb, struct iov_iter *from)
{
	struct devfile_tty_file *tf = devfile_shim_file_data(iocb->ki_filp);

	if (devfile_tty_uses_local(tf))
		return devfile_tty_local_transfer(tf, from);
	return tf->direct->write_iter(iocb, from);
}

static __poll_t devfile_tty_poll(struct file *file, poll_table *table)
{
	struct devfile_tty_file *tf = devfile_shim_file_data(file);

	/* Join these queues in either mode, as the mode may change while the caller waits. */
	poll_wait(file, &tf->tty->read_wait, table);
	poll_wait(file, &tf->tty->write_wait, table);
	if (devfile_tty_uses_local(tf))
		return devfile_tty_local_fops(tf)->poll(tf->local, NULL);
	return tf->direct->poll ? tf->direct->poll(file, table) : DEFAULT_POLLMASK;
}

/* As the tty core does, sends SIGIO to the foreground process group, or else to the caller. */
static int devfile_tty_set_owner(struct devfile_tty_file *tf)
{
	struct pid *group = tty_get_pgrp(tf->tty);
	int err = f_setown(tf->file, group ? -pid_vnr(group) : task_tgid_vnr(current), 0);

	put_pid(group);
	return err;
}

static int devfile_tty_fasync(int fd, struct file *file, int on)
{
	struct devfile_tty_file *tf = devfile_shim_file_data(file);
	int err;

	/* The guest's tty raises SIGIO only in local mode, so the file can always join its list. */
	err = fasync_helper(fd, file, on, &tf->tty->fasync);
	if (err < 0)
		return err;
	if (on && devfile_tty_uses_local(tf))
		err = devfile_tty_set_owner(tf);
	else
		err = tf->direct->fasync(fd, file, on);
	if (err < 0)
		fasync_helper(fd, file, 0, &tf->tty->fasync);
	return err;
}

static int devfile_tty_flock(struct file *file, int cmd, struct file_lock *lock)
{
	struct devfile_tty_file *tf = devfile_shim_file_data(file);

	return tf->direct->flock(file, cmd, lock);
}

static long devfile_tty_pass_ioctl(const struct file_operations *fops, struct file *file,
				   unsigned int cmd, unsigned long arg)
{
	if (in_compat_syscall())
		return fops->compat_ioctl(file, cmd, arg);
	return fops->unlocked_ioctl(file, cmd, arg);
}

static long devfile_tty_local_ioctl(struct devfile_tty_file *tf, unsigned int cmd,
				    unsigned long arg)
{
	return devfile_tty_pass_ioctl(devfile_tty_local_fops(tf), tf->local, cmd, arg);
}

static int devfile_tty_go_local(struct devfile_tty_file *tf)
{
	int err = -EIO;

	tty_lock(tf->tty);
	if (!tty_hung_up_p(tf->local))
		err = devfile_tty_enter_local(tf->tty, tf->file);
	tty_unlock(tf->tty);
	return err;
}

/* A port whose settings cannot be changed, as under --read-only, still has its session. */
static int devfile_tty_go_local_for_session(struct devfile_tty_file *tf)
{
	int err = devfile_tty_go_local(tf);

	return err == -ERESTARTSYS || err == -EINTR ? err : 0;
}

/*
 * Any session leader that opens a port without O_NOCTTY gets it as its controlling terminal, mostly
 * without meaning to. Such a port stays in direct mode for as long as neither a key nor the carrier
 * can raise a signal.
 */
static int devfile_tty_review_mode(struct devfile_tty_file *tf)
{
	struct termios2 settings;
	int lines;

	if (!READ_ONCE(tf->tty->ctrl.session) || devfile_tty_uses_local(tf) ||
	    devfile_kernel_ioctl(tf->file, TCGETS2, &settings))
		return 0;
	if (settings.c_lflag & ISIG ||
	    (!(settings.c_cflag & CLOCAL) &&
	     !devfile_kernel_ioctl_read(tf->file, TIOCMGET, &lines, sizeof(lines))))
		return devfile_tty_go_local_for_session(tf);
	return 0;
}

static int devfile_tty_serial_ioctl(struct devfile_tty_file *tf, unsigned int cmd,
				    unsigned long arg)
{
	struct serial_struct __user *user = (void __user *)arg;
	struct serial_struct ss;
	int err;

	err = devfile_tty_get_serial(tf->file, tf->port, &ss);
	if (err)
		return err;
	if (cmd == TIOCSSERIAL) {
		/* The other fields are addresses of the hardware, which cannot be changed. */
		if (copy_from_user(&ss, user, DEVFILE_SERIAL_COMMON_SIZE))
			return -EFAULT;
		return devfile_tty_set_serial(tf->file, tf->port, &ss);
	}
	err = devfile_tty_pass_ioctl(tf->direct, tf->file, cmd, arg);
	if (!err && copy_to_user(user, &ss, DEVFILE_SERIAL_COMMON_SIZE))
		return -EFAULT;
	return err;
}

static long devfile_tty_direct_ioctl(struct devfile_tty_file *tf, unsigned int cmd,
				     unsigned long arg)
{
	int discipline;

	switch (cmd) {
	case TIOCGDEV:
	case TIOCGETD:
	case TIOCGPGRP:
	case TIOCGSID:
	case TIOCNOTTY:
		return devfile_tty_local_ioctl(tf, cmd, arg);
	case TIOCSCTTY:
	case TIOCSPGRP:
		return devfile_tty_local_ioctl(tf, cmd, arg) ?:
		       devfile_tty_go_local_for_session(tf);
	case TIOCSETD:
		if (get_user(discipline, (int __user *)arg))
			return -EFAULT;
		if (discipline == N_TTY)
			return 0;
		fallthrough;
	case TIOCSTI:
		return devfile_tty_go_local(tf) ?: devfile_tty_local_ioctl(tf, cmd, arg);
	case TIOCCONS:
	case TIOCSLCKTRMIOS:
	case TIOCVHANGUP:
		if (!capable(CAP_SYS_ADMIN))
			return -EPERM;
		return devfile_tty_go_local(tf) ?: devfile_tty_local_ioctl(tf, cmd, arg);
	case TIOCGSERIAL:
	case TIOCSSERIAL:
		return devfile_tty_serial_ioctl(tf, cmd, arg);
	case TCSETA:
	case TCSETAF:
	case TCSETAW:
	case TCSETS:
	case TCSETS2:
	case TCSETSF:
	case TCSETSF2:
	case TCSETSW:
	case TCSETSW2:
	case TIOCSSOFTCAR:
		return devfile_tty_pass_ioctl(tf->direct, tf->file, cmd, arg) ?:
		       devfile_tty_review_mode(tf);
	}
	return devfile_tty_pass_ioctl(tf->direct, tf->file, cmd, arg);
}

static long devfile_tty_ioctl(struct file *file, unsigned int cmd, unsigned long arg)
{
	struct devfile_tty_file *tf = devfile_shim_file_data(file);

	if ((cmd == TIOCEXCL || cmd == TIOCNXCL) && !tty_hung_up_p(tf->local))
		return devfile_tty_set_exclusive(tf, cmd == TIOCEXCL);
	if (devfile_tty_uses_local(tf))
		return devfile_tty_local_ioctl(tf, cmd, arg);
	return devfile_tty_direct_ioctl(tf, cmd, arg);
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

static int devfile_tty_release(struct inode *inode, struct file *file)
{
	devfile_tty_file_free(devfile_shim_file_data(file));
	return 0;
}

static const struct file_operations devfile_tty_fops = {
	.owner = THIS_MODULE,
	.release = devfile_tty_release,
	.read_iter = devfile_tty_read,
	.write_iter = devfile_tty_write,
	.splice_read = copy_splice_read,
	.splice_write = iter_file_splice_write,
	.poll = devfile_tty_poll,
	.unlocked_ioctl = devfile_tty_ioctl,
	.compat_ioctl = devfile_tty_ioctl,
	.fasync = devfile_tty_fasync,
	.flock = devfile_tty_flock,
};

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
	file->f_op = fops_get(&devfile_tty_fops);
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
	struct devfile_tty *port = tf->port;
	struct file *local;

	if (mutex_lock_interruptible(&port->opener_lock))
		return -ERESTARTSYS;
	WRITE_ONCE(port->opener, current);
	local = dentry_open(&tf->file->f_path, flags, tf->file->f_cred);
	WRITE_ONCE(port->opener, NULL);
	mutex_unlock(&port->opener_lock);
	if (IS_ERR(local))
		return PTR_ERR(local);
	tf->local = local;

	/* If the port has been replaced meanwhile, the open has reached the new one. */
	if (devfile_tty_local_fops(tf) == &devfile_tty_fops)
		return -ENODEV;
	tf->tty = ((struct tty_file_private *)local->private_data)->tty;
	return tf->tty->driver == port->driver ? 0 : -ENODEV;
}

static int devfile_tty_open_file(struct devfile_tty_file *tf)
{
	int err = devfile_tty_open_direct(tf) ?: devfile_tty_open_local(tf);

	if (err)
		return err;
	scoped_guard(mutex, &tf->port->lock)
		list_add(&tf->link, &tf->port->files);
	tty_lock(tf->tty);
	devfile_tty_restore_settings(tf->port, tf->file);
	tty_unlock(tf->tty);
	return devfile_tty_review_mode(tf);
}

static int devfile_tty_open(struct inode *inode, struct file *file)
{
	struct devfile_tty *port = devfile_tty_get(inode->i_rdev);
	struct devfile_tty_file *tf;
	int err;

	if (!port)
		return -ENODEV;
	if (READ_ONCE(port->opener) == current) {
		/* The tty core's operations are not exported, but the driver's cdev has them. */
		replace_fops(file, fops_get(port->driver->cdevs[0]->ops));
		tty_port_put(&port->port);
		return file->f_op->open(inode, file);
	}

	tf = kzalloc(sizeof(*tf), GFP_KERNEL_ACCOUNT);
	if (!tf) {
		tty_port_put(&port->port);
		return -ENOMEM;
	}
	tf->port = port;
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
