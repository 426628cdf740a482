// SPDX-License-Identifier: GPL-2.0
/* The operations that the tty core and line disciplines call. Most matter only in local mode. */
#include <linux/file.h>

#include "tty.h"

static int devfile_tty_install(struct tty_driver *driver, struct tty_struct *tty)
{
	struct devfile_tty *port = devfile_tty_get(MKDEV(driver->major, driver->minor_start));

	if (!port)
		return -ENODEV;
	if (port->driver != driver) {
		tty_port_put(&port->port);
		return -ENODEV;
	}
	return tty_port_install(&port->port, driver, tty);
}

static void devfile_tty_cleanup(struct tty_struct *tty)
{
	tty_port_put(tty->port);
}

static int devfile_tty_open(struct tty_struct *tty, struct file *file)
{
	int err = tty_port_open(tty->port, tty, file);

	/* A file of /dev/tty has no forwarded file for direct calls. */
	if (!err && file_inode(file)->i_rdev != tty_devnum(tty))
		err = devfile_tty_enter_local(tty, NULL);
	return err;
}

static void devfile_tty_close(struct tty_struct *tty, struct file *file)
{
	tty_port_close(tty->port, tty, file);
}

/* Makes an ioctl on the real port. @function is one of devfile_kernel_ioctl*(). */
#define devfile_tty_call(tty, function, ...) ({					\
	struct file *real_ = devfile_tty_get_real(devfile_tty_of(tty));	\
	int ret_ = -EIO;							\
										\
	if (real_) {								\
		ret_ = function(real_, __VA_ARGS__);				\
		fput(real_);							\
	}									\
	ret_;									\
})

static struct devfile_tty_stream *devfile_tty_stream(struct tty_struct *tty)
{
	return &devfile_tty_of(tty)->stream;
}

static int devfile_tty_tiocmget(struct tty_struct *tty)
{
	int err, lines;

	err = devfile_tty_call(tty, devfile_kernel_ioctl_read, TIOCMGET, &lines, sizeof(lines));
	return err < 0 ? err : lines & INT_MAX;
}

static int devfile_tty_tiocmset(struct tty_struct *tty, unsigned int set, unsigned int clear)
{
	unsigned int cmd = clear ? TIOCMBIC : TIOCMBIS;
	int lines = clear ?: set;

	devfile_tty_stream_settle(devfile_tty_stream(tty));
	/* Some boards are reset unless DTR and RTS change in one call. */
	if (set && clear) {
		lines = devfile_tty_tiocmget(tty);
		if (lines < 0)
			return lines;
		lines = (lines & ~clear) | set;
		cmd = TIOCMSET;
	}
	return devfile_tty_call(tty, devfile_kernel_ioctl_write, cmd, &lines, sizeof(lines));
}

static void devfile_tty_hangup(struct tty_struct *tty)
{
	struct devfile_tty *port = devfile_tty_of(tty);
	struct devfile_tty_file *tf;

	devfile_tty_restart_calls(port, false);
	scoped_guard(spinlock, &port->spinlock)
		list_for_each_entry(tf, &port->files, link)
			devfile_tty_end_sigio(tf);
	devfile_tty_stream_settle(&port->stream);
	tty_port_hangup(tty->port);
}

static devfile_tty_ssize_t devfile_tty_write(struct tty_struct *tty, const u8 *bytes,
					     devfile_tty_size_t count)
{
	return devfile_tty_stream_write(devfile_tty_stream(tty), bytes, count);
}

static unsigned int devfile_tty_write_room(struct tty_struct *tty)
{
	return devfile_tty_stream_room(devfile_tty_stream(tty));
}

static unsigned int devfile_tty_chars_in_buffer(struct tty_struct *tty)
{
	/* A hang-up waits for those who wait for the output, so they must not wait for it. */
	if (test_bit(TTY_HUPPING, &tty->flags))
		return 0;
	return devfile_tty_stream_pending(devfile_tty_stream(tty));
}

static void devfile_tty_flush_buffer(struct tty_struct *tty)
{
	/*
	 * Keep the output at a hang-up, and let devfile_tty_hangup() give it a moment. A session's
	 * exit hangs up at once, when a native port would already have sent its last bytes.
	 */
	if (!test_bit(TTY_HUPPING, &tty->flags))
		devfile_tty_stream_flush(devfile_tty_stream(tty));
}

static void devfile_tty_wait_until_sent(struct tty_struct *tty, int timeout)
{
	struct devfile_tty *port = devfile_tty_of(tty);
	struct file *real = devfile_tty_get_real(port);

	if (!real)
		return;
	devfile_tty_drain(tty, port->identity, real, timeout);
	fput(real);
}

static void devfile_tty_stop(struct tty_struct *tty)
{
	devfile_tty_stream_set_stopped(devfile_tty_stream(tty), true);
}

static void devfile_tty_start(struct tty_struct *tty)
{
	devfile_tty_stream_set_stopped(devfile_tty_stream(tty), false);
}

static void devfile_tty_throttle(struct tty_struct *tty)
{
	devfile_tty_stream_set_throttled(devfile_tty_stream(tty), true);
}

static void devfile_tty_unthrottle(struct tty_struct *tty)
{
	devfile_tty_stream_set_throttled(devfile_tty_stream(tty), false);
}

static void devfile_tty_set_termios(struct tty_struct *tty, const struct ktermios *old)
{
	struct file *real = devfile_tty_get_real(devfile_tty_of(tty));

	if (!real)
		return;
	if (devfile_tty_send_settings(tty, real) && old)
		tty_termios_copy_hw(&tty->termios, old);
	fput(real);
}

static void devfile_tty_set_ldisc(struct tty_struct *tty)
{
	struct file *real = devfile_tty_get_real(devfile_tty_of(tty));

	if (!real)
		return;
	devfile_tty_send_raw(tty, real);
	fput(real);
}

static int devfile_tty_break_ctl(struct tty_struct *tty, int on)
{
	return devfile_tty_call(tty, devfile_kernel_ioctl_value, on ? TIOCSBRK : TIOCCBRK, 0);
}

static int devfile_tty_resize(struct tty_struct *tty, struct winsize *size)
{
	devfile_tty_call(tty, devfile_kernel_ioctl_write, TIOCSWINSZ, size, sizeof(*size));
	return tty_do_resize(tty, size);
}

static int devfile_tty_get_icount(struct tty_struct *tty, struct serial_icounter_struct *counts)
{
	return devfile_tty_call(tty, devfile_kernel_ioctl_read, TIOCGICOUNT, counts,
				sizeof(*counts));
}

static int devfile_tty_op_get_serial(struct tty_struct *tty, struct serial_struct *ss)
{
	return devfile_tty_call(tty, devfile_tty_get_serial, devfile_tty_of(tty), ss);
}

static int devfile_tty_op_set_serial(struct tty_struct *tty, struct serial_struct *ss)
{
	return devfile_tty_call(tty, devfile_tty_set_serial, devfile_tty_of(tty), ss);
}

/* Makes a program's own ioctl, which may block until a hang-up. */
static int devfile_tty_user_ioctl(struct file *real, struct tty_struct *tty, unsigned int cmd,
				  unsigned long arg)
{
	struct devfile_tty *port = devfile_tty_of(tty);
	struct devfile_tty_caller caller;
	int ret = -EIO;

	devfile_tty_caller_enter(port, &caller, false);
	if (!test_bit(TTY_HUPPING, &tty->flags) && devfile_tty_is_local(port))
		ret = real->f_op->unlocked_ioctl(real, cmd, arg);
	devfile_tty_caller_leave(port, &caller);
	return ret;
}

static int devfile_tty_output_queue(struct tty_struct *tty, int __user *result)
{
	int err, count;

	err = devfile_tty_call(tty, devfile_kernel_ioctl_read, TIOCOUTQ, &count, sizeof(count));
	return err ?: put_user(count + devfile_tty_chars_in_buffer(tty), result);
}

/* Runs before the line discipline's own ioctl(), which gets the call after -ENOIOCTLCMD. */
static int devfile_tty_ioctl(struct tty_struct *tty, unsigned int cmd, unsigned long arg)
{
	int err;

	switch (cmd) {
	case TIOCOUTQ:
		return devfile_tty_output_queue(tty, (int __user *)arg);
	case TCFLSH:
		if (arg != TCIFLUSH && arg != TCIOFLUSH)
			return -ENOIOCTLCMD;
		/* This first flush is for its job control check. */
		err = tty_perform_flush(tty, TCIFLUSH);
		if (err)
			return err;
		devfile_tty_call(tty, devfile_kernel_ioctl_value, TCFLSH, TCIFLUSH);
		/* Discard also what has left the real port just before. */
		flush_delayed_work(&devfile_tty_stream(tty)->work);
		tty_ldisc_flush(tty);
		return -ENOIOCTLCMD;
	case TCXONC:
		/*
		 * An XON or XOFF must overtake the output. And output that the guest has not
		 * stopped may have been stopped in direct mode.
		 */
		if (arg == TCIOFF || arg == TCION || (arg == TCOON && !tty->flow.stopped))
			return devfile_tty_call(tty, devfile_tty_user_ioctl, tty, cmd, arg);
		return -ENOIOCTLCMD;
	case TIOCMIWAIT:
	case TIOCSERGETLSR:
	case TIOCGRS485:
	case TIOCSRS485:
	case TIOCGISO7816:
	case TIOCSISO7816:
		devfile_tty_stream_settle(devfile_tty_stream(tty));
		return devfile_tty_call(tty, devfile_tty_user_ioctl, tty, cmd, arg);
	}
	return -ENOIOCTLCMD;
}

const struct tty_operations devfile_tty_ops = {
	.install = devfile_tty_install,
	.cleanup = devfile_tty_cleanup,
	.open = devfile_tty_open,
	.close = devfile_tty_close,
	.hangup = devfile_tty_hangup,
	.write = devfile_tty_write,
	.write_room = devfile_tty_write_room,
	.chars_in_buffer = devfile_tty_chars_in_buffer,
	.flush_buffer = devfile_tty_flush_buffer,
	.wait_until_sent = devfile_tty_wait_until_sent,
	.stop = devfile_tty_stop,
	.start = devfile_tty_start,
	.throttle = devfile_tty_throttle,
	.unthrottle = devfile_tty_unthrottle,
	.set_termios = devfile_tty_set_termios,
	.set_ldisc = devfile_tty_set_ldisc,
	.break_ctl = devfile_tty_break_ctl,
	.resize = devfile_tty_resize,
	.tiocmget = devfile_tty_tiocmget,
	.tiocmset = devfile_tty_tiocmset,
	.get_icount = devfile_tty_get_icount,
	.get_serial = devfile_tty_op_get_serial,
	.set_serial = devfile_tty_op_set_serial,
	.ioctl = devfile_tty_ioctl,
};
