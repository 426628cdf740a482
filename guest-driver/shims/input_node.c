// SPDX-License-Identifier: GPL-2.0
/*
 * /dev/input/eventN. The guest's own evdev serves it, but tells a driver nothing of opens, grabs,
 * locks or the axes' ranges, all of which must reach the real device. So the shim takes over the
 * node's number, passes each file operation on to evdev, and adds what evdev leaves out.
 */
#include <linux/anon_inodes.h>
#include <linux/compat.h>
#include <linux/file.h>
#include <linux/poll.h>

#include "input.h"

typedef long (*devfile_input_ioctl_t)(struct file *file, unsigned int cmd, unsigned long arg);

static struct devfile_input *devfile_input_of(const struct file *file)
{
	return container_of(file_inode(file)->i_cdev, struct devfile_input, cdev);
}

static const struct file_operations *devfile_input_evdev(const struct file *file)
{
	return devfile_input_of(file)->evdev->i_cdev->ops;
}

/*
 * Opens the real file first. The program then learns if the device is busy, and does not get the
 * events that bring the device's state up to date.
 */
static int devfile_input_node_open(struct inode *inode, struct file *file)
{
	struct devfile_input *in = devfile_input_of(file);
	int err = devfile_input_get(in, false);

	/* With --reattach, the device may be away for longer. Its events come when it is back. */
	if (err == -ETIMEDOUT)
		err = 0;
	if (!err && (file->f_mode & FMODE_WRITE) && READ_ONCE(in->read_only))
		err = -EACCES;
	if (!err)
		err = devfile_input_evdev(file)->open(in->evdev, file);
	devfile_input_put(in);
	return err;
}

static void devfile_input_end_grab(struct devfile_input *in, struct file *file)
{
	if (cmpxchg(&in->grabber, file, NULL) == file)
		devfile_input_settle(in);
}

static int devfile_input_node_release(struct inode *inode, struct file *file)
{
	struct devfile_input *in = devfile_input_of(file);
	struct file *lock_file = xa_erase(&in->lock_files, (unsigned long)file);

	if (lock_file)
		devfile_kernel_close(lock_file);
	devfile_input_end_grab(in, file);
	return devfile_input_evdev(file)->release(in->evdev, file);
}

static ssize_t devfile_input_node_read(struct file *file, char __user *buffer, size_t count,
				       loff_t *position)
{
	return devfile_input_evdev(file)->read(file, buffer, count, position);
}

/* As on the real node, a light is on by the time that the write returns. */
static ssize_t devfile_input_node_write(struct file *file, const char __user *buffer, size_t count,
					loff_t *position)
{
	ssize_t ret = devfile_input_evdev(file)->write(file, buffer, count, position);

	if (ret > 0)
		devfile_input_settle(devfile_input_of(file));
	return ret;
}

static __poll_t devfile_input_node_poll(struct file *file, poll_table *table)
{
	return devfile_input_evdev(file)->poll(file, table);
}

static int devfile_input_node_fasync(int fd, struct file *file, int on)
{
	return devfile_input_evdev(file)->fasync(fd, file, on);
}

/* A lock belongs to an open file, so each file that takes one needs a real file of its own. */
static int devfile_input_node_flock(struct file *file, int cmd, struct file_lock *lock)
{
	struct devfile_input *in = devfile_input_of(file);
	struct file *real = xa_load(&in->lock_files, (unsigned long)file);
	int err;

	if (real || devfile_lock_field(lock, type) == F_UNLCK)
		return devfile_kernel_flock(real, file, cmd, lock);
	real = devfile_kernel_open(in->identity);
	/* As with a real device, flock succeeds after an unplug. */
	if (IS_ERR(real))
		return READ_ONCE(in->gone) ? devfile_kernel_flock(NULL, file, cmd, lock) :
					     PTR_ERR(real);
	err = xa_insert(&in->lock_files, (unsigned long)file, real, GFP_KERNEL);
	if (err)
		devfile_kernel_close(real);
	if (err == -ENOMEM)
		return err;
	return devfile_kernel_flock(xa_load(&in->lock_files, (unsigned long)file), file, cmd, lock);
}

static long devfile_input_node_grab(struct file *file, unsigned long arg,
				    devfile_input_ioctl_t evdev)
{
	struct devfile_input_request request = { .cmd = EVIOCGRAB };
	struct devfile_input *in = devfile_input_of(file);
	long err;

	err = evdev(file, EVIOCGRAB, arg);
	if (err)
		return err;
	if (!arg) {
		devfile_input_end_grab(in, file);
		return 0;
	}
	WRITE_ONCE(in->grabber, file);
	err = devfile_input_ask(in, &request, DEVFILE_INPUT_ANSWER_TIMEOUT);
	if (!err || err == -ENOTCONN)
		return 0;
	evdev(file, EVIOCGRAB, 0);
	devfile_input_end_grab(in, file);
	return err;
}

static long devfile_input_node_set_axis(struct devfile_input *in, unsigned int cmd,
					void __user *arg)
{
	unsigned int code = _IOC_NR(cmd) & ABS_MAX;
	struct devfile_input_request request = { .cmd = EVIOCSABS(code) };
	struct input_absinfo axis = {};
	struct input_dev *dev = in->dev;
	int err;

	if (!dev->absinfo)
		return -EINVAL;
	if (copy_from_user(&axis, arg, min_t(size_t, _IOC_SIZE(cmd), sizeof(axis))))
		return -EFAULT;
	if (code == ABS_MT_SLOT)
		return -EINVAL;
	request.arg.axis = axis;
	err = devfile_input_ask(in, &request, DEVFILE_INPUT_ANSWER_TIMEOUT);
	if (err && !devfile_input_is_put_off(err))
		return err;

	spin_lock_irq(&dev->event_lock);
	set_bit(code, in->changed_axes);
	WRITE_ONCE(in->fuzz[code], axis.fuzz);
	dev->absinfo[code] = axis;
	spin_unlock_irq(&dev->event_lock);
	return 0;
}

/* evdev may have read the axis while the reader had taken its fuzz away. */
static long devfile_input_node_put_fuzz(struct devfile_input *in, unsigned int cmd,
					struct input_absinfo __user *axis)
{
	if (_IOC_SIZE(cmd) < offsetofend(struct input_absinfo, fuzz))
		return 0;
	return put_user(READ_ONCE(in->fuzz[_IOC_NR(cmd) & ABS_MAX]), &axis->fuzz);
}

static long devfile_input_node_set_repeat(struct devfile_input *in, void __user *arg)
{
	struct devfile_input_request request = { .cmd = EVIOCSREP };
	int err;

	if (copy_from_user(request.arg.pair, arg, sizeof(request.arg.pair)))
		return -EFAULT;
	err = devfile_input_ask(in, &request, DEVFILE_INPUT_ANSWER_TIMEOUT);
	return devfile_input_is_put_off(err) ? 0 : err;
}

/* Whether @cmd is the ioctl @first for any axis, with an argument of any size. */
static bool devfile_input_is_for_axis(unsigned int cmd, unsigned int first)
{
	return !((cmd ^ first) & ~(IOCSIZE_MASK | ABS_MAX));
}

/* None of the ioctls that the shim handles itself has another layout for a 32-bit program. */
static long devfile_input_node_run_ioctl(struct file *file, unsigned int cmd, unsigned long arg,
					 devfile_input_ioctl_t evdev)
{
	struct devfile_input *in = devfile_input_of(file);
	void __user *pointer = (void __user *)arg;
	long ret;

	/* A file that has been revoked must not reach the real device. */
	if (devfile_input_node_poll(file, NULL) & EPOLLHUP)
		return -ENODEV;
	if (devfile_input_is_for_axis(cmd, EVIOCSABS(0)))
		return devfile_input_node_set_axis(in, cmd, pointer);
	if (devfile_input_is_for_axis(cmd, EVIOCGABS(0)))
		return evdev(file, cmd, arg) ?: devfile_input_node_put_fuzz(in, cmd, pointer);

	switch (cmd) {
	case EVIOCGRAB:
		if (mutex_lock_killable(&in->grab_lock))
			return -EINTR;
		ret = devfile_input_node_grab(file, arg, evdev);
		mutex_unlock(&in->grab_lock);
		return ret;
	case EVIOCREVOKE:
		ret = evdev(file, cmd, arg);
		if (!ret)
			devfile_input_end_grab(in, file);
		return ret;
	case EVIOCSREP:
		/* evdev ignores the new rate while another file has the grab. */
		if (!test_bit(EV_REP, in->dev->evbit) || (READ_ONCE(in->grabber) ?: file) != file)
			return evdev(file, cmd, arg);
		return devfile_input_node_set_repeat(in, pointer) ?: evdev(file, cmd, arg);
	case EVIOCGKEYCODE:
	case EVIOCGKEYCODE_V2:
	case EVIOCSKEYCODE:
	case EVIOCSKEYCODE_V2:
		ret = devfile_input_keymap_ioctl(in, cmd, pointer);
		return ret == -ENOIOCTLCMD ? evdev(file, cmd, arg) : ret;
	default:
		return evdev(file, cmd, arg);
	}
}

static long devfile_input_node_ioctl(struct file *file, unsigned int cmd, unsigned long arg)
{
	return devfile_input_node_run_ioctl(file, cmd, arg,
					    devfile_input_evdev(file)->unlocked_ioctl);
}

#ifdef CONFIG_COMPAT
static long devfile_input_node_compat_ioctl(struct file *file, unsigned int cmd, unsigned long arg)
{
	return devfile_input_node_run_ioctl(file, cmd, (unsigned long)compat_ptr(arg),
					    devfile_input_evdev(file)->compat_ioctl);
}
#endif

static const struct file_operations devfile_input_node_fops = {
	.owner = THIS_MODULE,
	.open = devfile_input_node_open,
	.release = devfile_input_node_release,
	.read = devfile_input_node_read,
	.write = devfile_input_node_write,
	.poll = devfile_input_node_poll,
	.fasync = devfile_input_node_fasync,
	.flock = devfile_input_node_flock,
	.unlocked_ioctl = devfile_input_node_ioctl,
#ifdef CONFIG_COMPAT
	.compat_ioctl = devfile_input_node_compat_ioctl,
#endif
};

/*
 * Returns an inode that is bound to the cdev of @devt, and keeps the reference to that cdev which
 * an open file would have. Opening the number is the only way for a module to find its cdev.
 */
static struct inode *devfile_input_bind_inode(dev_t devt)
{
	static const struct file_operations no_fops;
	struct file *file = anon_inode_getfile("[evdev]", &no_fops, NULL, O_RDONLY);
	struct inode *inode;
	int err;

	if (IS_ERR(file))
		return ERR_CAST(file);
	inode = alloc_anon_inode(file_inode(file)->i_sb);
	if (IS_ERR(inode))
		goto out;
	init_special_inode(inode, S_IFCHR, devt);
	err = inode->i_fop->open(inode, file);
	if (err) {
		iput(inode);
		inode = ERR_PTR(err);
	} else {
		file->f_op->release(inode, file);
	}
	replace_fops(file, &no_fops);
out:
	fput(file);
	return inode;
}

/* Undoes devfile_input_bind_inode(), once no file is open. */
void devfile_input_release_node(struct devfile_input *in)
{
	struct module *owner;
	struct cdev *cdev;

	if (!in->evdev)
		return;
	cdev = in->evdev->i_cdev;
	owner = cdev->owner;
	iput(in->evdev);
	in->evdev = NULL;
	kobject_put(&cdev->kobj);
	module_put(owner);
}

/* Takes over the opens of evdev's device @event. If this succeeds, the caller deletes the cdev. */
int devfile_input_wrap_node(struct devfile_input *in, struct device *event)
{
	struct inode *inode = devfile_input_bind_inode(event->devt);
	const struct file_operations *evdev;
	int err = -EOPNOTSUPP;

	if (IS_ERR(inode))
		return PTR_ERR(inode);
	in->evdev = inode;
	evdev = inode->i_cdev->ops;
	cdev_init(&in->cdev, &devfile_input_node_fops);
	in->cdev.owner = THIS_MODULE;
	cdev_set_parent(&in->cdev, &in->kobj);
	/* A later kernel may have only read_iter and write_iter. */
	if (evdev->read && evdev->write)
		err = cdev_add(&in->cdev, event->devt, 1);
	if (err) {
		devfile_input_release_node(in);
		return err;
	}
	devfile_cdev_claim_node(&in->cdev, "input/", event);
	return 0;
}
