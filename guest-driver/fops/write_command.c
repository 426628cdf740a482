// SPDX-License-Identifier: GPL-2.0
/*
 * write() on a node whose data is a command with pointers in it, as for RDMA verbs. The command
 * is walked and forwarded like an ioctl.
 */
#include <linux/cred.h>
#include <linux/uaccess.h>
#include <linux/uio.h>

#include "fops.h"
#include "ioctl.h"

ssize_t devfile_write_command(struct kiocb *iocb, struct iov_iter *iter)
{
	size_t len = iov_iter_count(iter);
	struct file *file = iocb->ki_filp;
	const u32 __user *data;
	u32 number;
	long ret;

	/*
	 * As in ib_safe_file_access(): a set-user-ID program that is given the file as its
	 * standard error would otherwise have its memory written to.
	 */
	if (file->f_cred != current_cred())
		return -EACCES;
	/* Pointers mean nothing in data that comes from a pipe or the kernel. */
	if (!iter_is_ubuf(iter) || !is_sync_kiocb(iocb))
		return -EINVAL;
	if (len < sizeof(number) || len > _IOC_SIZEMASK)
		return -EINVAL;

	/*
	 * The data is copied again later. The engine refuses the command if its number has
	 * changed by then.
	 */
	data = iter->ubuf + iter->iov_offset;
	if (get_user(number, data))
		return -EFAULT;
	if (_IOC_SIZE(number))
		return -EINVAL;

	ret = devfile_ioctl_run(file, number | len << _IOC_SIZESHIFT, (unsigned long)data, true);
	if (ret > (long)len)
		return -EIO;
	if (ret > 0)
		iov_iter_advance(iter, ret);
	return ret;
}
