// SPDX-License-Identifier: GPL-2.0
/*
 * What the guest's root may do to a port, but the daemon may not, as it has no capabilities: open
 * it despite TIOCEXCL, and change how long close() waits.
 */
#include "tty.h"

/**
 * devfile_tty_set_exclusive() - TIOCEXCL and TIOCNXCL
 * @tf: the caller's file
 * @exclusive: which of the two
 *
 * The real port gets the lock too, which keeps others on the device's machine out.
 *
 * Return: 0 or an errno.
 */
int devfile_tty_set_exclusive(struct devfile_tty_file *tf, bool exclusive)
{
	struct devfile_tty *port = tf->port;
	int err, was_locked = 0;

	if (mutex_lock_killable(&port->lock))
		return -EINTR;
	err = exclusive ? devfile_kernel_ioctl(tf->file, TIOCGEXCL, &was_locked) : 0;
	if (!err)
		err = devfile_kernel_ioctl_value(tf->file, exclusive ? TIOCEXCL : TIOCNXCL, 0);
	if (!err) {
		/* A lock that another has set does not become ours to lift. */
		port->exclusive = exclusive && (port->exclusive || !was_locked);
		assign_bit(TTY_EXCLUSIVE, &tf->tty->flags, exclusive);
	}
	mutex_unlock(&port->lock);
	return err;
}

/*
 * Takes this guest's own lock off the real port, for one open that does not block. The guest's tty
 * keeps unprivileged programs out meanwhile. Returns a file for devfile_tty_resume_exclusive(), or
 * NULL if the guest holds no lock.
 */
struct file *devfile_tty_lift_exclusive(struct devfile_tty *port)
{
	struct devfile_tty_file *tf;

	if (mutex_lock_killable(&port->lock))
		return NULL;
	/* A file whose real one has hung up refuses the call. */
	list_for_each_entry(tf, &port->files, link)
		if (port->exclusive && !devfile_kernel_ioctl_value(tf->file, TIOCNXCL, 0))
			return tf->file;
	mutex_unlock(&port->lock);
	return NULL;
}

void devfile_tty_resume_exclusive(struct devfile_tty *port, struct file *holder)
{
	devfile_kernel_ioctl_value(holder, TIOCEXCL, 0);
	mutex_unlock(&port->lock);
}

static void devfile_tty_show_own_waits(const struct devfile_tty *port, struct serial_struct *ss)
{
	lockdep_assert_held(&port->lock);
	if (port->own_waits) {
		ss->close_delay = port->close_delay;
		ss->closing_wait = port->closing_wait;
	}
}

int devfile_tty_get_serial(struct file *real, struct devfile_tty *port, struct serial_struct *ss)
{
	int err = devfile_kernel_ioctl_read(real, TIOCGSERIAL, ss, sizeof(*ss));

	if (err)
		return err;
	if (mutex_lock_killable(&port->lock))
		return -EINTR;
	devfile_tty_show_own_waits(port, ss);
	mutex_unlock(&port->lock);
	return 0;
}

static void devfile_tty_set_own_waits(struct devfile_tty *port, const struct serial_struct *ss)
{
	WRITE_ONCE(port->own_waits, true);
	port->close_delay = ss->close_delay;
	port->closing_wait = ss->closing_wait;
	port->port.closing_wait = ss->closing_wait == ASYNC_CLOSING_WAIT_NONE ?
				  ASYNC_CLOSING_WAIT_NONE : msecs_to_jiffies(ss->closing_wait * 10);
}

/* Keeps the two waits in the guest, and gives the other settings to the real port. */
int devfile_tty_set_serial(struct file *real, struct devfile_tty *port,
			   const struct serial_struct *ss)
{
	struct serial_struct now, next;
	bool changes_waits;
	int err;

	err = devfile_kernel_ioctl_read(real, TIOCGSERIAL, &now, sizeof(now));
	if (err)
		return err;
	/* The other fields are addresses of the hardware, which cannot be changed. */
	memcpy(&next, &now, sizeof(next));
	memcpy(&next, ss, DEVFILE_SERIAL_COMMON_SIZE);
	next.close_delay = now.close_delay;
	next.closing_wait = now.closing_wait;

	if (mutex_lock_killable(&port->lock))
		return -EINTR;
	devfile_tty_show_own_waits(port, &now);
	changes_waits = ss->close_delay != now.close_delay || ss->closing_wait != now.closing_wait;
	if (changes_waits && !capable(CAP_SYS_ADMIN))
		err = -EPERM;
	else
		err = devfile_kernel_ioctl_write(real, TIOCSSERIAL, &next, sizeof(next));
	if (!err && changes_waits)
		devfile_tty_set_own_waits(port, ss);
	mutex_unlock(&port->lock);
	return err;
}
