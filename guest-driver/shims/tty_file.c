// SPDX-License-Identifier: GPL-2.0
/*
 * The file operations of a port's node. Each call goes either to the forwarded file or to the
 * guest's tty, according to the port's mode.
 */
#include <linux/compat.h>
#include <linux/poll.h>
#include <linux/sched/signal.h>

#include "tty.h"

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

/* Enter before looking at the mode, so that no change of it is missed. */
void devfile_tty_caller_enter(struct devfile_tty *port, struct devfile_tty_caller *caller,
			      bool is_read)
{
	caller->task = current;
	caller->is_read = is_read;
	spin_lock(&port->spinlock);
	list_add(&caller->link, &port->callers);
	spin_unlock(&port->spinlock);
}

void devfile_tty_caller_leave(struct devfile_tty *port, struct devfile_tty_caller *caller)
{
	spin_lock(&port->spinlock);
	list_del(&caller->link);
	spin_unlock(&port->spinlock);
}

/*
 * Interrupts calls that are blocked in the real driver. No signal is delivered, so each system call
 * starts again, and then finds the port in its new state.
 */
void devfile_tty_restart_calls(struct devfile_tty *port, bool only_reads)
{
	struct devfile_tty_caller *caller;

	spin_lock(&port->spinlock);
	list_for_each_entry(caller, &port->callers, link) {
		if (only_reads && !caller->is_read)
			continue;
		set_tsk_thread_flag(caller->task, TIF_NOTIFY_SIGNAL);
		wake_up_process(caller->task);
	}
	spin_unlock(&port->spinlock);
}

static ssize_t devfile_tty_transfer(struct kiocb *iocb, struct iov_iter *iter)
{
	struct devfile_tty_file *tf = devfile_shim_file_data(iocb->ki_filp);
	bool is_read = iov_iter_rw(iter) == READ;
	struct devfile_tty_caller caller;
	ssize_t ret;

	devfile_tty_caller_enter(tf->port, &caller, is_read);
	if (devfile_tty_uses_local(tf)) {
		devfile_tty_caller_leave(tf->port, &caller);
		return devfile_tty_local_transfer(tf, iter);
	}
	ret = is_read ? tf->direct->read_iter(iocb, iter) : tf->direct->write_iter(iocb, iter);
	devfile_tty_caller_leave(tf->port, &caller);
	return ret;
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

/* Takes the file off both lists. Its one FASYNC flag cannot tell which it is on. Never sleeps. */
void devfile_tty_end_sigio(struct devfile_tty_file *tf)
{
	fasync_helper(-1, tf->file, 0, &tf->tty->fasync);
	tf->direct->fasync(-1, tf->file, 0);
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
	if (on && tty_hung_up_p(tf->local))
		err = -ENOTTY;
	if (err < 0)
		devfile_tty_end_sigio(tf);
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
int devfile_tty_review_mode(struct devfile_tty_file *tf)
{
	struct termios2 settings;
	int lines;

	if (devfile_tty_uses_local(tf))
		return 0;
	/* A discipline outlasts a hang-up for as long as a file is open. */
	if (READ_ONCE(tf->tty->termios.c_line) != N_TTY)
		return devfile_tty_go_local_for_session(tf);
	if (!READ_ONCE(tf->tty->ctrl.session) || devfile_kernel_ioctl(tf->file, TCGETS2, &settings))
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
		if (copy_from_user(&ss, user, DEVFILE_SERIAL_COMMON_SIZE))
			return -EFAULT;
		return devfile_tty_set_serial(tf->file, tf->port, &ss);
	}
	err = devfile_tty_pass_ioctl(tf->direct, tf->file, cmd, arg);
	if (!err && copy_to_user(user, &ss, DEVFILE_SERIAL_COMMON_SIZE))
		return -EFAULT;
	return err;
}

static long devfile_tty_real_ioctl(struct devfile_tty_file *tf, unsigned int cmd, unsigned long arg)
{
	struct devfile_tty_caller caller;
	long ret = -EIO;

	devfile_tty_caller_enter(tf->port, &caller, false);
	if (!tty_hung_up_p(tf->local))
		ret = devfile_tty_pass_ioctl(tf->direct, tf->file, cmd, arg);
	devfile_tty_caller_leave(tf->port, &caller);
	return ret;
}

static long devfile_tty_set_real_termios(struct devfile_tty_file *tf, unsigned int cmd,
					 unsigned long arg)
{
	long ret = devfile_tty_real_ioctl(tf, cmd, arg);

	if (ret)
		return ret;
	/* The port may be going into local mode, whose raw settings this call has then undone. */
	tty_lock(tf->tty);
	tty_unlock(tf->tty);
	if (!devfile_tty_is_local(tf->port))
		return devfile_tty_review_mode(tf);
	scoped_guard(rwsem_write, &tf->tty->termios_rwsem)
		tf->port->raw = (struct termios2) {};
	return devfile_tty_local_ioctl(tf, cmd, arg);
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
			return devfile_tty_local_ioctl(tf, cmd, arg);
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
		return devfile_tty_set_real_termios(tf, cmd, arg);
	}
	return devfile_tty_real_ioctl(tf, cmd, arg);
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

const struct file_operations devfile_tty_fops = {
	.owner = THIS_MODULE,
	.release = devfile_tty_release,
	.read_iter = devfile_tty_transfer,
	.write_iter = devfile_tty_transfer,
	.splice_read = copy_splice_read,
	.splice_write = iter_file_splice_write,
	.poll = devfile_tty_poll,
	.unlocked_ioctl = devfile_tty_ioctl,
	.compat_ioctl = devfile_tty_ioctl,
	.fasync = devfile_tty_fasync,
	.flock = devfile_tty_flock,
};
