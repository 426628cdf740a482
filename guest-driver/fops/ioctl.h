/* SPDX-License-Identifier: GPL-2.0 */
/* The state of one ioctl, shared by the code that sends it and the code that reads its reply. */
#ifndef _DEVFILE_IOCTL_H
#define _DEVFILE_IOCTL_H

#include "../spec/convert.h"
#include "../virtio/call.h"
#include "ioctl_resources.h"
#include "result_actions.h"

/* Enough for most ioctls. */
#define DEVFILE_INLINE_RANGES	4

/**
 * struct devfile_range - a buffer of the caller's that the spec walk has found
 * @buffer: the buffer's address, length and direction
 * @user: where the caller has it
 * @narrow: the form in which an i386 program has it. The other fields are about the wide form.
 * @valid: how many leading bytes the caller can access
 * @copy: a copy of those bytes, if the real driver reads them
 * @written: how many bytes of the buffer the reply holds
 * @wire: points at the buffer's bytes in the request, and later at those in the reply
 */
struct devfile_range {
	struct devfile_buffer buffer;
	void __user *user;
	struct devfile_narrow narrow;
	u32 valid;
	void *copy;
	u32 written;
	u8 *wire;
};

/**
 * struct devfile_ioctl - one ioctl, private to its caller
 * @walk: the walk of the spec over the argument
 * @conversion: has an entry if the caller is an i386 program whose buffers are converted
 * @answer: the results of the last ioctl that the conversion has asked for, or NULL
 * @ranges: the buffers that the walk has found, in order
 * @count: the number of @ranges
 * @capacity: the room in @ranges
 * @in_len: the bytes of data in the request
 * @out_len: the most bytes of data in the reply
 * @references: the descriptors and kept memory that the walk has found, or NULL
 * @actions: the second walk, over the results
 * @delivered: all results have been copied to the caller
 * @inline_ranges: the storage for @ranges until that has to grow
 */
struct devfile_ioctl {
	struct devfile_walk walk;
	struct devfile_conversion conversion;
	void *answer;
	struct devfile_range *ranges;
	u32 count;
	u32 capacity;
	size_t in_len;
	size_t out_len;
	struct devfile_references *references;
	struct devfile_actions actions;
	bool delivered;
	struct devfile_range inline_ranges[DEVFILE_INLINE_RANGES];
};

static inline struct devfile_range *devfile_ranges_end(const struct devfile_ioctl *ioctl)
{
	return ioctl->ranges + ioctl->count;
}

static inline u32 devfile_nr_references(const struct devfile_ioctl *ioctl)
{
	return ioctl->references ? ioctl->references->count : 0;
}

/* The size of the words that precede the data in a reply: one for each buffer and reference. */
static inline size_t devfile_counts_len(const struct devfile_ioctl *ioctl)
{
	return ALIGN((ioctl->count + devfile_nr_references(ioctl)) * sizeof(__le32), 8);
}

/* ioctl.c */
long devfile_ioctl_run(struct file *file, unsigned int cmd, unsigned long arg, bool command);

/* ioctl_compat.c */
unsigned int devfile_compat_number(const struct devfile_spec *spec, unsigned int cmd);
int devfile_compat_begin(struct file *file, struct devfile_ioctl *ioctl);
int devfile_compat_fetch(struct devfile_ioctl *ioctl, struct devfile_range *range);

/* ioctl_reply.c */
int devfile_ioctl_deliver(struct file *file, struct devfile_ioctl *ioctl, struct devfile_call *call,
			  bool succeeded);

#endif /* _DEVFILE_IOCTL_H */
