// SPDX-License-Identifier: GPL-2.0
/* read and write. */
#include <linux/compat.h>
#include <linux/sched/signal.h>

#include "action.h"
#include "device.h"
#include "file.h"

/* Up to here a copy is cheaper than a pin. */
#define DEVFILE_COPY_MAX	PAGE_SIZE

/*
 * Counts the caller's segments in the next @len bytes, and stores their lengths
 * if @lengths is given. There are none unless the call is vectored.
 */
static u32 devfile_segments(const struct iov_iter *iter, size_t len, __le32 *lengths)
{
	size_t skip = iter->iov_offset;
	u32 count;

	static_assert(UIO_MAXIOV <= VIRTIO_DEVFILE_MAX_SEGMENTS);
	if (!iter_is_iovec(iter))
		return 0;
	for (count = 0; len; count++, skip = 0) {
		size_t part = min(len, iter_iov(iter)[count].iov_len - skip);

		if (lengths)
			lengths[count] = cpu_to_le32(part);
		len -= part;
	}
	return count;
}

/* Builds a READ or WRITE of @len bytes. Does not advance @iter. */
static struct devfile_call *devfile_transfer_call(struct kiocb *iocb, const struct iov_iter *iter,
						  size_t len)
{
	u32 nr_segments = devfile_segments(iter, len, NULL);
	bool reading = iov_iter_rw(iter) == READ;
	struct virtio_devfile_transfer *body;
	struct devfile_pins *pins = NULL;
	size_t head, bounced, valid = len;
	struct devfile_call *call;

	/* Records are translated before the caller can see them. */
	if (len > DEVFILE_COPY_MAX && user_backed_iter(iter) &&
	    !(reading && devfile_file_spec(iocb->ki_filp)->record_size))
		pins = devfile_pin(iter, len);
	if (!pins && reading)
		valid -= fault_in_iov_iter_writeable(iter, len);
	bounced = pins ? 0 : valid;

	head = sizeof(*body) + ALIGN(nr_segments * sizeof(__le32), 8);
	if (reading)
		call = devfile_file_call(iocb->ki_filp, VIRTIO_DEVFILE_OP_READ, head, bounced);
	else
		call = devfile_file_call(iocb->ki_filp, VIRTIO_DEVFILE_OP_WRITE, head + bounced, 0);
	if (!call) {
		if (pins)
			devfile_unpin(pins);
		return NULL;
	}
	call->pins = pins;
	/* splice holds its pipe's lock. */
	call->under_lock = !user_backed_iter(iter);
	body = devfile_call_body(call);

	if (!pins && !reading) {
		struct iov_iter source = *iter;

		valid = copy_from_iter(devfile_call_body(call) + head, len, &source);
		call->request_len -= len - valid;
	}
	body->offset = cpu_to_le64(iocb->ki_pos);
	body->len = cpu_to_le32(len);
	body->valid = cpu_to_le32(valid);
	body->nr_segments = cpu_to_le32(nr_segments);
	devfile_segments(iter, len, (__le32 *)(body + 1));
	return call;
}

/* Accounts for the @count bytes that the real driver has moved. */
static ssize_t devfile_transfer_finish(struct file *file, struct devfile_call *call,
				       struct iov_iter *iter, size_t count, ktime_t sent)
{
	bool reading = iov_iter_rw(iter) == READ;
	int err;

	if (reading && devfile_call_results_len(call) < count)
		return devfile_call_malformed(call);
	if (reading && devfile_file_spec(file)->record_size) {
		err = devfile_act_on_records(file, devfile_call_results(call), count, sent);
		if (err)
			return err;
	}
	/* This falls short only if another thread has unmapped the buffer. */
	if (reading && !call->pins)
		return copy_to_iter(devfile_call_results(call), count, iter) ?: -EFAULT;
	iov_iter_advance(iter, count);
	return count;
}

static ssize_t devfile_transfer_piece(struct kiocb *iocb, struct iov_iter *iter, size_t len)
{
	struct file *file = iocb->ki_filp;
	struct devfile_call *call;
	ktime_t sent = 0;
	ssize_t ret;

	if (iov_iter_rw(iter) == READ && devfile_file_spec(file)->record_size)
		sent = devfile_clock_before_read(devfile_file_node(file)->dev);
	call = devfile_transfer_call(iocb, iter, len);
	if (!call)
		return -ENOMEM;
	ret = devfile_call_run(call, DEVFILE_WAIT_INTERRUPTIBLE, len);
	if (ret > 0)
		ret = devfile_transfer_finish(file, call, iter, ret, sent);
	if (ret > 0 && !(file->f_mode & FMODE_STREAM))
		iocb->ki_pos += ret;
	devfile_call_put(call);
	return ret;
}

static bool devfile_transfer_goes_on(struct file *file, const struct iov_iter *iter)
{
	if (!iov_iter_count(iter) || !(devfile_file_spec(file)->flags & DEVFILE_SPEC_STREAM) ||
	    signal_pending(current))
		return false;
	/* A read that has data must not block for more. */
	return iov_iter_rw(iter) == WRITE || !file_can_poll(file) ||
	       devfile_poll_now(file, EPOLLIN) & EPOLLIN;
}

static ssize_t devfile_transfer(struct kiocb *iocb, struct iov_iter *iter, u32 spec_flag)
{
	const struct devfile_spec *spec = devfile_file_spec(iocb->ki_filp);
	struct devfile_node *node = devfile_file_node(iocb->ki_filp);
	ssize_t ret, total = 0;
	size_t len;

	if (!(spec->flags & spec_flag))
		return -EINVAL;
	if (in_compat_syscall() && !(spec->flags & DEVFILE_SPEC_COMPAT_DATA)) {
		dev_warn_ratelimited(&node->sysfs,
				     "%s: its data has another layout for 32-bit %s: use a 64-bit program\n",
				     node->identity.source, current->comm);
		return -EOPNOTSUPP;
	}

	do {
		len = min_t(size_t, iov_iter_count(iter), node->dev->max_transfer);
		ret = devfile_transfer_piece(iocb, iter, len);
		if (ret < 0)
			return total ?: ret;
		total += ret;
	} while (ret == len && devfile_transfer_goes_on(iocb->ki_filp, iter));
	return total;
}

ssize_t devfile_read_iter(struct kiocb *iocb, struct iov_iter *iter)
{
	return devfile_transfer(iocb, iter, DEVFILE_SPEC_READ);
}

ssize_t devfile_write_iter(struct kiocb *iocb, struct iov_iter *iter)
{
	if (devfile_file_spec(iocb->ki_filp)->flags & DEVFILE_SPEC_COMMANDS)
		return devfile_command(iocb, iter);
	return devfile_transfer(iocb, iter, DEVFILE_SPEC_WRITE);
}
