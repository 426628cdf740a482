// SPDX-License-Identifier: GPL-2.0
/*
 * read and write. Small data is copied into the call. Larger data is pinned in place or bounced,
 * and what does not fit in one chain goes through a spool.
 */
#include <linux/compat.h>
#include <linux/sched/signal.h>

#include "../spec/convert.h"
#include "../virtio/device.h"
#include "../virtio/spool.h"
#include "fops.h"
#include "result_actions.h"

/* Up to this size, copying the data is cheaper than pinning its pages. */
#define DEVFILE_COPY_MAX	PAGE_SIZE

/* The most bytes of converted records in one call. A larger read or write is a short one. */
#define DEVFILE_CONVERT_MAX	SZ_64K

/*
 * Counts the iovec segments in the next @len bytes, and stores their lengths if @lengths is
 * given. Returns 0 unless the call is a readv or writev.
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

/* Builds a READ or WRITE of @len bytes, with room for the data only if that is small. */
static struct devfile_call *devfile_transfer_call(struct kiocb *iocb, const struct iov_iter *iter,
						  size_t len)
{
	u32 nr_segments = devfile_segments(iter, len, NULL);
	size_t head, room = len <= DEVFILE_COPY_MAX ? len : 0;
	struct virtio_devfile_transfer *body;
	struct devfile_call *call;

	head = sizeof(*body) + ALIGN(nr_segments * sizeof(__le32), 8);
	if (iov_iter_rw(iter) == READ)
		call = devfile_file_call(iocb->ki_filp, VIRTIO_DEVFILE_OP_READ, head, room);
	else
		call = devfile_file_call(iocb->ki_filp, VIRTIO_DEVFILE_OP_WRITE, head + room, 0);
	if (!call)
		return NULL;
	body = devfile_call_body(call);
	body->offset = cpu_to_le64(iocb->ki_pos);
	body->len = cpu_to_le32(len);
	body->nr_segments = cpu_to_le32(nr_segments);
	devfile_segments(iter, len, (__le32 *)(body + 1));
	return call;
}

/*
 * Each devfile_grant_*() attaches the caller's buffer to the call, and returns how many of its
 * bytes are accessible, or an errno.
 */
static ssize_t devfile_grant_small(struct devfile_call *call, const struct iov_iter *iter,
				   size_t len)
{
	struct iov_iter source = *iter;
	size_t valid;

	if (iov_iter_rw(iter) == READ) {
		valid = len - fault_in_iov_iter_writeable(iter, len);
		call->reply_len -= len - valid;
	} else {
		void *data = (void *)call->request + call->request_len - len;

		valid = copy_from_iter(data, len, &source);
		call->request_len -= len - valid;
	}
	return valid;
}

static int devfile_transfer_bounce(struct devfile_call *call, const struct iov_iter *iter,
				   size_t len)
{
	struct devfile_pins *pins = len ? devfile_bounce(call->dev, iter, len) : NULL;

	if (IS_ERR(pins))
		return PTR_ERR(pins);
	call->pins = pins;
	return 0;
}

static void devfile_transfer_use_spool(struct devfile_call *call)
{
	struct virtio_devfile_transfer *body = devfile_call_body(call);

	body->flags = cpu_to_le32(VIRTIO_DEVFILE_TRANSFER_SPOOL);
	call->destructor = devfile_spool_drop;
}

/*
 * A read may wait for long, and then return little. So with @lazily, grant only the pages that
 * are in memory already, or else a small bounce buffer, and let a spool take the rest.
 */
static ssize_t devfile_grant_read(struct file *file, struct devfile_call *call,
				  const struct iov_iter *iter, size_t len, bool spools, bool lazily)
{
	struct devfile_pins *pins = NULL;
	size_t valid;
	int err;

	/*
	 * Records must be translated before the caller can see them, so never read them in place.
	 */
	if (!devfile_file_spec(file)->record_size)
		pins = devfile_pin(call->dev, iter, min_t(size_t, len, DEVFILE_MAX_PIECE),
				   spools && lazily);
	call->pins = pins;
	if (pins && pins->len == len)
		return len;

	valid = devfile_accessible_len(iter, len);
	if (pins && (!spools || pins->len < DEVFILE_COPY_MAX || pins->len > valid)) {
		devfile_unpin(pins);
		call->pins = NULL;
	}
	if (!call->pins) {
		err = devfile_transfer_bounce(call, iter,
					      spools ? min(valid, DEVFILE_COPY_MAX) : valid);
		if (err)
			return err;
	}
	if (spools && (len > call->dev->max_transfer || (valid && call->pins->len < valid)))
		devfile_transfer_use_spool(call);
	return valid;
}

static ssize_t devfile_grant_write(struct devfile_call *call, const struct iov_iter *iter,
				   size_t len, bool spools)
{
	struct iov_iter source = *iter;
	struct devfile_pins *pins;
	size_t valid;
	int err;

	pins = len <= DEVFILE_MAX_PIECE ? devfile_pin(call->dev, iter, len, false) : NULL;
	if (pins && pins->len == len) {
		call->pins = pins;
		return len;
	}
	if (pins)
		devfile_unpin(pins);

	valid = devfile_accessible_len(iter, len);
	if (!spools || len <= min_t(size_t, DEVFILE_MAX_PIECE, call->dev->max_transfer)) {
		err = devfile_transfer_bounce(call, iter, valid);
	} else {
		devfile_transfer_use_spool(call);
		err = devfile_spool_move(call, &source, 0, valid);
	}
	return err ?: (ssize_t)valid;
}

/*
 * Copies a read's @count bytes to @iter: the first @present from the reply, the rest from the
 * spool.
 */
static ssize_t devfile_read_collect(struct devfile_call *call, struct iov_iter *iter,
				    size_t present, size_t count, bool is_stream)
{
	size_t copied, room = iov_iter_count(iter);
	int err;

	if (call->pins)
		copied = devfile_pins_advance(call->pins, iter, present);
	else
		copied = copy_to_iter(devfile_call_results(call), present, iter);
	/* The copy falls short only if the buffer has been unmapped since it was granted. */
	if (copied < present)
		return copied ?: -EFAULT;
	err = devfile_spool_move(call, iter, present, count);
	/* The device has already consumed a stream's bytes, so report those that did arrive. */
	if (err && is_stream && iov_iter_count(iter) < room)
		return room - iov_iter_count(iter);
	if (err)
		return err;
	/* The engine frees a spool once its last byte has been read, so no SPOOL_DROP is needed. */
	call->destructor = NULL;
	return count;
}

static ssize_t devfile_read_records(struct file *file, struct devfile_call *call,
				    struct iov_iter *iter, size_t present, size_t count,
				    ktime_t sent)
{
	struct kvec records = { kvmalloc(count, GFP_KERNEL_ACCOUNT), count };
	struct iov_iter own;
	ssize_t ret;

	if (!records.iov_base)
		return -ENOMEM;
	iov_iter_kvec(&own, ITER_DEST, &records, 1, count);
	ret = devfile_read_collect(call, &own, present, count, false);
	if (ret >= 0)
		ret = devfile_run_read_actions(file, records.iov_base, count, sent);
	if (ret >= 0)
		ret = copy_to_iter(records.iov_base, count, iter) ?: -EFAULT;
	kvfree(records.iov_base);
	return ret;
}

/* Accounts for the @count bytes that the real driver has moved. */
static ssize_t devfile_transfer_finish(struct file *file, struct devfile_call *call,
				       struct iov_iter *iter, size_t valid, size_t count,
				       ktime_t sent)
{
	size_t present = min(count, call->pins ? call->pins->len : valid);

	if (iov_iter_rw(iter) == WRITE) {
		/* The engine frees a spool once it has written it, so no SPOOL_DROP is needed. */
		call->destructor = NULL;
		iov_iter_advance(iter, count);
		return count;
	}
	if (count > valid || devfile_call_results_len(call) < present)
		return devfile_call_malformed(call);
	if (devfile_file_spec(file)->record_size)
		return devfile_read_records(file, call, iter, present, count, sent);
	return devfile_read_collect(call, iter, present, count,
				    devfile_file_spec(file)->flags & DEVFILE_SPEC_STREAM);
}

/* Grants the buffer, sends the call, and collects its result. The call has been admitted. */
static ssize_t devfile_transfer_run(struct file *file, struct devfile_call *call,
				    struct iov_iter *iter, bool spools, bool first)
{
	struct virtio_devfile_transfer *body = devfile_call_body(call);
	bool reading = iov_iter_rw(iter) == READ;
	size_t len = le32_to_cpu(body->len);
	ssize_t valid, count;
	ktime_t sent = 0;

	if (len <= DEVFILE_COPY_MAX)
		valid = devfile_grant_small(call, iter, len);
	else if (reading)
		valid = devfile_grant_read(file, call, iter, len, spools, first);
	else
		valid = devfile_grant_write(call, iter, len, spools);
	if (valid < 0)
		return valid;
	body->valid = cpu_to_le32(valid);

	if (reading && devfile_file_spec(file)->record_size)
		sent = devfile_clock_before_read(call->dev);
	count = devfile_call_run(call, DEVFILE_WAIT_INTERRUPTIBLE, len);
	if (count > 0)
		return devfile_transfer_finish(file, call, iter, valid, count, sent);
	/* A read that has returned nothing has left no spool. */
	if (reading && !call->abandoned)
		call->destructor = NULL;
	return count;
}

/*
 * Makes one system call on the real file. Pins or copies no data until the call has been
 * admitted.
 */
static ssize_t devfile_transfer_piece(struct kiocb *iocb, struct iov_iter *iter, size_t len,
				      bool spools, bool first, bool under_lock)
{
	struct file *file = iocb->ki_filp;
	struct devfile_file *df = file->private_data;
	struct semaphore *turn = &df->transfers[iov_iter_rw(iter)];
	struct devfile_call *call;
	__poll_t events = 0;
	ssize_t ret = -ENOMEM;

	/*
	 * A blocking call may wait for the device. Admission polls for these events to tell if it
	 * would.
	 */
	if (!(READ_ONCE(file->f_flags) & O_NONBLOCK) && file_can_poll(file))
		events = iov_iter_rw(iter) == READ ? EPOLLIN : EPOLLOUT;
	if (events && down_interruptible(turn))
		return -ERESTARTSYS;
	call = devfile_transfer_call(iocb, iter, len);
	if (call) {
		call->under_lock = under_lock;
		ret = devfile_admit(call, len, file, &df->wait, events) ?:
		      devfile_transfer_run(file, call, iter, spools, first);
		devfile_call_put(call);
	}
	if (events)
		up(turn);
	if (ret > 0 && !(file->f_mode & FMODE_STREAM))
		iocb->ki_pos += ret;
	return ret;
}

/* The most bytes in one system call on the real file. */
static size_t devfile_transfer_max_len(const struct devfile_spec *spec,
				       const struct devfile_device *dev, u32 max_spool)
{
	if (spec->flags & DEVFILE_SPEC_STREAM)
		return min_t(size_t, dev->max_transfer, DEVFILE_MAX_PIECE);
	return max_spool ?: dev->max_transfer;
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

/* Moves the records in @wide, which has their 64-bit form, and converts them from or to @iter. */
static ssize_t devfile_transfer_converted(struct kiocb *iocb, struct iov_iter *iter,
					  struct devfile_conversion *conversion,
					  struct devfile_narrow *narrow, const struct kvec *wide)
{
	size_t len = devfile_narrow_len(narrow, wide->iov_len);
	bool reading = iov_iter_rw(iter) == READ;
	struct iov_iter own = *iter;
	ssize_t ret;

	/* The conversion of records has no programs, and so cannot fail. */
	if (!reading) {
		if (copy_from_iter(narrow->bytes, len, &own) != len)
			return -EFAULT;
		devfile_convert_widen(conversion, narrow, wide->iov_base, wide->iov_len);
	}
	iov_iter_kvec(&own, iov_iter_rw(iter), wide, 1, wide->iov_len);
	ret = devfile_transfer_piece(iocb, &own, wide->iov_len, false, true, false);
	if (ret <= 0)
		return ret;

	len = devfile_narrow_len(narrow, ret);
	if (!len)
		return -EIO;
	if (!reading) {
		iov_iter_advance(iter, len);
		return len;
	}
	devfile_convert_narrow(conversion, narrow, wide->iov_base, ret, true);
	return copy_to_iter(narrow->bytes, len, iter) ?: -EFAULT;
}

/* A 32-bit program's read or write of records that have another layout for it. */
static ssize_t devfile_transfer_compat(struct kiocb *iocb, struct iov_iter *iter)
{
	struct devfile_node *node = devfile_file_node(iocb->ki_filp);
	u32 max_len = min_t(u32, node->dev->max_transfer, DEVFILE_CONVERT_MAX);
	struct devfile_conversion conversion;
	struct devfile_narrow narrow;
	ssize_t ret = -ENOMEM;
	struct kvec wide;
	size_t len;

	if (!devfile_caller_is_i386() ||
	    !devfile_convert_find_records(devfile_file_spec(iocb->ki_filp), &conversion, &narrow)) {
		dev_warn_ratelimited(&node->sysfs,
				     "%s: its spec has no layout of the data for 32-bit %s: use a 64-bit program\n",
				     node->identity.source, current->comm);
		return -EOPNOTSUPP;
	}

	/* Ask only for the whole records that the caller has room for, so that none is lost. */
	len = min_t(size_t, iov_iter_count(iter), devfile_narrow_len(&narrow, max_len));
	wide.iov_len = devfile_wide_len(&narrow, devfile_accessible_len(iter, len));
	if (iov_iter_count(iter) && !wide.iov_len)
		return devfile_wide_len(&narrow, len) ? -EFAULT : -EINVAL;

	wide.iov_base = kvmalloc(wide.iov_len, GFP_KERNEL_ACCOUNT);
	narrow.bytes = kvzalloc(len, GFP_KERNEL_ACCOUNT);
	if (wide.iov_base && narrow.bytes)
		ret = devfile_transfer_converted(iocb, iter, &conversion, &narrow, &wide);
	kvfree(narrow.bytes);
	kvfree(wide.iov_base);
	return ret;
}

static ssize_t devfile_transfer(struct kiocb *iocb, struct iov_iter *iter, u32 spec_flag)
{
	const struct devfile_spec *spec = devfile_file_spec(iocb->ki_filp);
	struct devfile_node *node = devfile_file_node(iocb->ki_filp);
	ssize_t ret, total = 0;
	size_t len, max_len;
	int max_spool = 0;

	if (!(spec->flags & spec_flag))
		return -EINVAL;
	/* A shim's own buffers have the 64-bit layout, whichever task it runs in. */
	if (in_compat_syscall() && user_backed_iter(iter) &&
	    !(spec->flags & DEVFILE_SPEC_COMPAT_DATA))
		return devfile_transfer_compat(iocb, iter);

	if (iov_iter_count(iter) > DEVFILE_COPY_MAX)
		max_spool = devfile_spool_max_len(node->dev);
	if (max_spool < 0)
		return max_spool;
	max_len = devfile_transfer_max_len(spec, node->dev, max_spool);

	do {
		len = min(iov_iter_count(iter), max_len);
		/* splice, whose pages are the kernel's, holds its pipe's lock. */
		ret = devfile_transfer_piece(iocb, iter, len, max_spool, !total,
					     !user_backed_iter(iter));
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
		return devfile_write_command(iocb, iter);
	return devfile_transfer(iocb, iter, DEVFILE_SPEC_WRITE);
}
