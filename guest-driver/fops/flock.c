// SPDX-License-Identifier: GPL-2.0
/*
 * flock. The real file gets the lock, so that it holds against programs on the device's machine
 * and against other guests. The guest's kernel records the lock too, for /proc/locks and for the
 * times when the real file is closed.
 */
#include "fops.h"
#include "kernel_io.h"

static int devfile_flock_remote(struct file *file, int type, enum devfile_wait how)
{
	struct virtio_devfile_flock *body;
	struct devfile_call *call;
	int err;

	call = devfile_file_call(file, VIRTIO_DEVFILE_OP_FLOCK, sizeof(*body), 0);
	if (!call)
		return -ENOMEM;
	body = devfile_call_body(call);
	body->kind = cpu_to_le32(type == F_WRLCK ? VIRTIO_DEVFILE_FLOCK_EXCLUSIVE :
				 type == F_RDLCK ? VIRTIO_DEVFILE_FLOCK_SHARED :
						   VIRTIO_DEVFILE_FLOCK_UNLOCK);
	body->wait = cpu_to_le32(how == DEVFILE_WAIT_INTERRUPTIBLE);

	err = devfile_call_run(call, how, 0);
	devfile_call_put(call);
	/* As with a real device, flock succeeds after an unplug. An older engine has no FLOCK. */
	return err == -ENODEV || err == -DEVFILE_UNKNOWN_OP ? 0 : err;
}

/**
 * devfile_kernel_flock() - serve flock for a file that a shim has not handed to the core
 * @real: a forwarded file that holds the lock for @file alone, or NULL to lock only in the guest
 * @file: the caller's file
 * @cmd: as for the file operation
 * @lock: likewise
 *
 * Return: 0 or an errno.
 */
int devfile_kernel_flock(struct file *real, struct file *file, int cmd, struct file_lock *lock)
{
	const struct devfile_file *df = real ? real->private_data : NULL;
	int type = devfile_lock_field(lock, type);
	int err;

	/* Closing drops the real file's lock, unless a shim keeps that file open. */
	if (!real || (devfile_lock_field(lock, flags) & FL_CLOSE)) {
		if (df && refcount_read(&df->users) > 1)
			devfile_flock_remote(real, F_UNLCK, DEVFILE_WAIT_CLEANUP);
		return locks_lock_file_wait(file, lock);
	}

	/*
	 * Drop the local lock first. Otherwise two files that both wait to upgrade would each
	 * keep the lock that the other needs.
	 */
	devfile_lock_field(lock, type) = F_UNLCK;
	err = locks_lock_file_wait(file, lock);
	devfile_lock_field(lock, type) = type;
	if (err)
		return err;

	/*
	 * Try without waiting first. A call that may block needs admission, and could queue
	 * behind calls that are waiting for this file's lock.
	 */
	err = devfile_flock_remote(real, type, DEVFILE_WAIT_KILLABLE);
	if (err == -EAGAIN && IS_SETLKW(cmd))
		err = devfile_flock_remote(real, type, DEVFILE_WAIT_INTERRUPTIBLE);
	if (err || type == F_UNLCK)
		return err;

	err = locks_lock_file_wait(file, lock);
	if (err)
		devfile_flock_remote(real, F_UNLCK, DEVFILE_WAIT_KILLABLE);
	return err;
}
EXPORT_SYMBOL_GPL(devfile_kernel_flock);

int devfile_flock(struct file *file, int cmd, struct file_lock *lock)
{
	return devfile_kernel_flock(file, file, cmd, lock);
}
