// SPDX-License-Identifier: GPL-2.0
/* Puts a port in local mode and takes it out again, and translates its settings meanwhile. */
#include <linux/file.h>

#include "tty.h"

/* Returns the real file for fput(), or NULL in direct mode. */
struct file *devfile_tty_get_real(struct devfile_tty *port)
{
	struct file *real;

	spin_lock(&port->spinlock);
	real = port->real ? get_file(port->real) : NULL;
	spin_unlock(&port->spinlock);
	return real;
}

/* The result has c_line 0, since the real port's discipline is always N_TTY. */
static void devfile_tty_export(struct termios2 *to, const struct ktermios *from)
{
	*to = (struct termios2) {
		.c_iflag = from->c_iflag,
		.c_oflag = from->c_oflag,
		.c_cflag = from->c_cflag,
		.c_lflag = from->c_lflag,
		.c_ispeed = from->c_ispeed,
		.c_ospeed = from->c_ospeed,
	};
	memcpy(to->c_cc, from->c_cc, sizeof(to->c_cc));
}

static void devfile_tty_import_hardware(struct ktermios *to, const struct termios2 *from)
{
	to->c_cflag = from->c_cflag;
	to->c_ispeed = from->c_ispeed;
	to->c_ospeed = from->c_ospeed;
}

static void devfile_tty_import(struct ktermios *to, const struct termios2 *from)
{
	to->c_iflag = from->c_iflag;
	to->c_oflag = from->c_oflag;
	to->c_lflag = from->c_lflag;
	memcpy(to->c_cc, from->c_cc, sizeof(to->c_cc));
	devfile_tty_import_hardware(to, from);
}

/*
 * Returns settings under which the real port changes no byte, and marks breaks and errors. It keeps
 * the flags that its driver acts on.
 */
static struct termios2 devfile_tty_raw(const struct tty_struct *tty)
{
	const struct ktermios *wanted = &tty->termios;
	tcflag_t kept = IGNBRK | IGNPAR | INPCK | IXOFF;
	struct termios2 raw = {
		.c_cflag = wanted->c_cflag,
		.c_cc[VMIN] = 1,
		.c_cc[VSTART] = wanted->c_cc[VSTART],
		.c_cc[VSTOP] = wanted->c_cc[VSTOP],
		.c_ispeed = wanted->c_ispeed,
		.c_ospeed = wanted->c_ospeed,
	};

	/*
	 * The real port obeys XOFF a round trip sooner. But at a terminal, Ctrl-C must restart the
	 * output, and other disciplines want to see the byte. And once the guest has seen an XOFF,
	 * it must see the XON too.
	 */
	if (wanted->c_line == N_TTY && !(wanted->c_lflag & ISIG) && !tty->flow.stopped)
		kept |= IXON | IXANY;
	raw.c_iflag = (wanted->c_iflag & kept) | PARMRK;
	return raw;
}

/* Brings the real port up to date with @tty's settings. Returns 1 if it was already. */
int devfile_tty_send_raw(struct tty_struct *tty, struct file *real)
{
	struct devfile_tty *port = devfile_tty_of(tty);
	struct termios2 raw = devfile_tty_raw(tty);
	int err;

	if (!memcmp(&raw, &port->raw, sizeof(raw)))
		return 1;
	devfile_tty_stream_settle(&port->stream);
	err = devfile_kernel_ioctl(real, TCSETS2, &raw);
	if (err < 0)
		return err;
	port->raw = raw;
	WRITE_ONCE(port->stream.ignores_breaks, raw.c_iflag & IGNBRK);
	return 0;
}

/*
 * Likewise, and has @tty's settings show what the hardware has made of them. The caller holds the
 * termios lock for writing.
 */
int devfile_tty_send_settings(struct tty_struct *tty, struct file *real)
{
	struct termios2 result;
	int ret;

	ret = devfile_tty_send_raw(tty, real) ?: devfile_kernel_ioctl(real, TCGETS2, &result);
	if (ret)
		return min(ret, 0);
	devfile_tty_import_hardware(&tty->termios, &result);
	devfile_tty_of(tty)->raw = devfile_tty_raw(tty);
	return 0;
}

int devfile_tty_drop_lines(struct file *real)
{
	int lines = TIOCM_DTR | TIOCM_RTS;

	return devfile_kernel_ioctl_write(real, TIOCMBIC, &lines, sizeof(lines));
}

/* Opening a port raises DTR and RTS, so this uses the program's own real file if that will do. */
static struct file *devfile_tty_open_real(struct devfile_tty *port, struct file *file)
{
	struct file *holder, *real;

	if (file && (file->f_flags & O_ACCMODE) == O_RDWR)
		return devfile_kernel_dup(file);

	holder = devfile_tty_lift_exclusive(port);
	real = devfile_kernel_open_as(port->identity, O_RDWR | O_NONBLOCK);
	if (holder)
		devfile_tty_resume_exclusive(port, holder);
	if (!IS_ERR(real))
		real->f_flags &= ~O_NONBLOCK;
	return real;
}

/**
 * devfile_tty_enter_local() - hand a port to the guest's line discipline
 * @tty: locked, and not hung up
 * @file: an open file of the node, or NULL
 *
 * Return: 0, or an errno with the port still in direct mode.
 */
int devfile_tty_enter_local(struct tty_struct *tty, struct file *file)
{
	struct devfile_tty *port = devfile_tty_of(tty);
	struct ktermios wanted = tty->termios;
	struct termios2 cooked;
	struct winsize size;
	struct file *real;
	int err;

	if (devfile_tty_is_local(port))
		return 0;
	real = devfile_tty_open_real(port, file);
	if (IS_ERR(real))
		return PTR_ERR(real);
	err = devfile_kernel_ioctl(real, TCGETS2, &cooked) ?:
	      devfile_kernel_ioctl_read(real, TIOCGWINSZ, &size, sizeof(size));
	if (err)
		goto err_put;
	devfile_tty_import(&wanted, &cooked);
	tty_set_termios(tty, &wanted);
	scoped_guard(mutex, &tty->winsize_mutex)
		tty->winsize = size;
	/* The port's buffer may have input from the last time that it was in local mode. */
	tty_ldisc_flush(tty);

	port->raw = (struct termios2) {};
	err = devfile_tty_send_raw(tty, real) ?:
	      devfile_tty_stream_start(&port->stream, port->identity, real);
	if (err) {
		/* Put the settings back. Even a call that has failed may have changed them. */
		devfile_kernel_ioctl(real, TCSETS2, &cooked);
		goto err_put;
	}
	scoped_guard(spinlock, &port->spinlock)
		WRITE_ONCE(port->real, real);
	devfile_tty_restart_calls(port, true);
	wake_up_interruptible_all(&tty->read_wait);
	return 0;

err_put:
	fput(real);
	return err < 0 ? err : -EIO;
}

/*
 * Runs at the last close, once the output has had its time to drain, or at a hang-up. Either way no
 * program can change the settings any more.
 */
void devfile_tty_leave_local(struct tty_port *tty_port)
{
	struct devfile_tty *port = container_of(tty_port, struct devfile_tty, port);
	struct tty_struct *tty = tty_port->itty;
	struct file *real = port->real;
	bool files_linger;

	if (!real)
		return;
	scoped_guard(spinlock, &port->spinlock) {
		WRITE_ONCE(port->real, NULL);
		files_linger = !list_empty(&port->files);
	}
	devfile_tty_export(&port->cooked, &tty->termios);

	devfile_kernel_hurry_close(real);
	devfile_tty_stream_end(&port->stream, real);
	port->unrestored = devfile_kernel_ioctl(real, TCSETS2, &port->cooked);
	/* Files that have been hung up keep the real port open, so it would not drop its lines. */
	if (files_linger && C_HUPCL(tty))
		devfile_tty_drop_lines(real);
	fput(real);
}

/* A file that has hung up can change no settings, so the next one must. The tty is locked. */
void devfile_tty_restore_settings(struct devfile_tty *port, struct file *real)
{
	struct termios2 now;

	if (!port->unrestored || devfile_kernel_ioctl(real, TCGETS2, &now))
		return;
	port->unrestored = false;
	/* Someone on the device's machine may have made settings in between. */
	if (now.c_iflag == port->raw.c_iflag && !now.c_oflag && !now.c_lflag)
		devfile_kernel_ioctl(real, TCSETS2, &port->cooked);
}
