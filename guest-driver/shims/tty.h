/* SPDX-License-Identifier: GPL-2.0 */
/*
 * The shim for terminals and serial ports. Each port is a tty of the guest's, and has two modes:
 *
 * Direct: every call goes to the real port, whose own line discipline handles it. Nothing is read
 * before a program asks for it, and no byte waits in the guest.
 *
 * Local: the guest's line discipline runs, on a real port in raw mode. A port enters this mode
 * when it gets another discipline, or must signal a session. It stays in it until its last close
 * or a hang-up.
 */
#ifndef _DEVFILE_TTY_H
#define _DEVFILE_TTY_H

#include <linux/serial.h>
#include <linux/tty.h>

#include "../sysfs/shim.h"
#include "tty_stream.h"

/* The fields before the first pointer, which are the same for 32-bit programs. */
#define DEVFILE_SERIAL_COMMON_SIZE	offsetofend(struct serial_struct, closing_wait2)

struct devfile_tty_family;

/**
 * struct devfile_tty - a port
 * @port: holds the reference count
 * @identity: the node; holds a reference to its entry
 * @family: which names the port has
 * @driver: has only this port; holds a reference
 * @cdev: takes the opens of the port's node
 * @parent: the usb-serial port above the node in sysfs, or NULL
 * @stream: runs in local mode
 * @spinlock: protects @real and @callers
 * @real: the real file that @stream uses, or NULL in direct mode; changed under the tty's lock too
 * @callers: the tasks that are in a call of the real port's
 * @raw: the settings that the real port was last given in local mode; under the termios lock
 * @unrestored: the real port hung up in raw mode, and should get @cooked; under the tty's lock
 * @cooked: the settings that programs had made when local mode ended
 * @lock: protects the fields below; taken inside the tty's lock
 * @files: the open files of the node; changed under @spinlock too
 * @exclusive: it was this guest that set TIOCEXCL on the real port
 * @own_waits: the guest has set @close_delay and @closing_wait, which replace the real port's
 * @close_delay: as in struct serial_struct
 * @closing_wait: likewise
 */
struct devfile_tty {
	struct tty_port port;
	struct devfile_identity *identity;
	struct devfile_tty_family *family;
	struct tty_driver *driver;
	struct cdev *cdev;
	struct device *parent;
	struct devfile_tty_stream stream;

	spinlock_t spinlock;	/* never taken in interrupts */
	struct file *real;
	struct list_head callers;
	struct termios2 raw;
	bool unrestored;
	struct termios2 cooked;

	struct mutex lock;	/* held across calls */
	struct list_head files;
	bool exclusive;
	bool own_waits;
	u16 close_delay;
	u16 closing_wait;
};

/**
 * struct devfile_tty_file - an open file of the node
 * @port: holds a reference
 * @link: in @port->files
 * @file: the program's file, which is a forwarded one
 * @direct: the core's operations on @file
 * @local: a second file, which the tty core has opened; holds a reference
 * @tty: that of @local
 */
struct devfile_tty_file {
	struct devfile_tty *port;
	struct list_head link;
	struct file *file;
	const struct file_operations *direct;
	struct file *local;
	struct tty_struct *tty;
};

/**
 * struct devfile_tty_caller - a task that is in a call of the real port's, which may block
 * @link: in the port's list
 * @task: the task
 * @is_read: the call would take input
 */
struct devfile_tty_caller {
	struct list_head link;
	struct task_struct *task;
	bool is_read;
};

static inline struct devfile_tty *devfile_tty_of(const struct tty_struct *tty)
{
	return container_of(tty->port, struct devfile_tty, port);
}

static inline bool devfile_tty_is_local(const struct devfile_tty *port)
{
	return READ_ONCE(port->real);
}

/* tty_main.c */
struct devfile_tty *devfile_tty_get(dev_t devt);

/* tty_file.c */
extern const struct file_operations devfile_tty_fops;
void devfile_tty_caller_enter(struct devfile_tty *port, struct devfile_tty_caller *caller,
			      bool is_read);
void devfile_tty_caller_leave(struct devfile_tty *port, struct devfile_tty_caller *caller);
void devfile_tty_restart_calls(struct devfile_tty *port, bool only_reads);
void devfile_tty_end_sigio(struct devfile_tty_file *tf);
int devfile_tty_review_mode(struct devfile_tty_file *tf);

/* tty_open.c */
extern const struct file_operations devfile_tty_open_fops;
int devfile_tty_release(struct inode *inode, struct file *file);

/* tty_local.c */
int devfile_tty_enter_local(struct tty_struct *tty, struct file *file);
void devfile_tty_leave_local(struct tty_port *tty_port);
void devfile_tty_restore_settings(struct devfile_tty *port, struct file *real);
struct file *devfile_tty_get_real(struct devfile_tty *port);
int devfile_tty_send_settings(struct tty_struct *tty, struct file *real);
int devfile_tty_send_raw(struct tty_struct *tty, struct file *real);
int devfile_tty_drop_lines(struct file *real);

/* tty_ops.c */
extern const struct tty_operations devfile_tty_ops;

/* tty_privileged.c */
int devfile_tty_set_exclusive(struct devfile_tty_file *tf, bool exclusive);
struct file *devfile_tty_lift_exclusive(struct devfile_tty *port);
void devfile_tty_resume_exclusive(struct devfile_tty *port, struct file *holder);
int devfile_tty_get_serial(struct file *real, struct devfile_tty *port, struct serial_struct *ss);
int devfile_tty_set_serial(struct file *real, struct devfile_tty *port,
			   const struct serial_struct *ss);

#endif /* _DEVFILE_TTY_H */
