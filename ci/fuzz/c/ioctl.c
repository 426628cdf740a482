// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
/*
 * Runs the guest driver's ioctl path in user space, from the walk to the copy back to the caller.
 * The caller's memory and the back end's answer come from the fuzzer's input. Keys, kept memory and
 * clocks are fakes.
 */
#include <linux/ioctl.h>

#include "fake_call.h"
#include "spec/spec.h"

#define _DEVFILE_CLOCK_H
#define _DEVFILE_DEVICE_H
#define _DEVFILE_FILE_H
#define _DEVFILE_FILE_STATE_H
#define _DEVFILE_KERNEL_IO_H
#define _DEVFILE_USER_MEM_H

#define BIT(n)				(1U << (n))
#define IS_ERR(pointer)			false
#define IS_ERR_OR_NULL(pointer)		(!(pointer))
#define PTR_ERR(pointer)		0
#define PTR_ERR_OR_ZERO(pointer)	0
#define U64_MAX				(~0ULL)
#define __user
#define access_ok(address, len)		true
#define atomic64_read(counter)		(*(counter))
#define container_of(at, type, field)	((type *)((char *)(at) - offsetof(type, field)))
#define cpu_to_le16			__cpu_to_le16
#define cpu_to_le32			__cpu_to_le32
#define cpu_to_le64			__cpu_to_le64
#define dev_warn_ratelimited(...)
#define fput(file)			((void)(file))
#define get_file(file)
#define devfile_caller_is_i386()	run.is_i386
#define in_compat_syscall()		run.is_i386
#define kfree				free
#define krealloc(old, size, flags)	realloc(old, size)
#define kvcalloc(n, size, flags)	calloc(n, size)
#define kvfree				free
#define kvzalloc(size, flags)		calloc(size, 1)
#define kvmalloc(size, flags)		malloc(size)
#define kvmalloc_array(n, size, flags)	calloc(n, size)
#define le32_to_cpup(at)		(*(at))
#define put_unaligned_le32(value, at)	memcpy(at, &(u32){ value }, 4)
#define put_unaligned_le64(value, at)	memcpy(at, &(u64){ value }, 8)
#define struct_size(at, array, count)	(sizeof(*(at)) + (count) * sizeof(*(at)->array))
#define u64_to_user_ptr(address)	((void *)(address))
#undef static_assert
#define static_assert(holds)		_Static_assert(holds, #holds)

typedef s64 ktime_t;

struct devfile_clock_view { ktime_t sent; };
struct devfile_key_lock { u64 first, last; };
struct devfile_region { u32 id, dir; };
struct devfile_key { u64 value; struct devfile_region *region; };
struct devfile_keys { u64 stamp; };
struct devfile_device { u32 max_transfer; };
struct devfile_node { struct devfile_device *dev; };
struct devfile_file {
	u32 handle;
	struct devfile_keys keys;
	u64 variables[DEVFILE_SPEC_VARIABLES], compat_variables[DEVFILE_SPEC_VARIABLES];
};
struct file { void *private_data; };

#include "fops/ioctl.h"

#define MAX_BUFFERS	2048
#define NEW_FD		77

/* The state of the current ioctl, with the caller's buffers that its walk has found. */
static _Thread_local struct run {
	struct input_reader choices, data;
	struct devfile_spec spec;
	struct devfile_node node;
	struct devfile_file new_file;
	struct devfile_key key;
	struct devfile_region region;
	struct devfile_ioctl *ioctl;
	int (*fetch)(struct devfile_walk *walk, const struct devfile_buffer *buffer,
		     const void **data, u32 *valid);
	struct devfile_buffer found[MAX_BUFFERS];
	u32 valid[MAX_BUFFERS];
	u32 count, next_copy, nr_new_fds;
	bool cancelled, is_i386;
} run;

#define devfile_file_node(file)				(&run.node)
#define devfile_file_spec(file)				(&run.spec)
#define devfile_file_call(file, op, body, results)	((void)(op), call_alloc(body, results))
#define devfile_call_run(call, how, max)		answer(call, max)
#define devfile_keys_lock(keys, claim, interruptible)	((void)(keys), 0)
#define devfile_keys_unlock(...)
#define devfile_keys_forget(...)			0
#define devfile_key_get(keys, number)			((void)(keys), &run.key)
#define devfile_key_put(...)
#define devfile_key_commit(file, ...)			((void)(file))
#define devfile_key_confirm(...)			((void)0)
#define devfile_key_add_uncertain(...)			((void)0)
#define devfile_key_adopt(...)				((void)0)
#define devfile_key_recall(file, key, value)		(*(value) = 0, 0)
#define devfile_key_sync(...)				0
#define devfile_region_keep(...)			(&run.region)
#define devfile_region_is(...)				false
#define devfile_region_store(...)			0
#define devfile_region_unkeep(...)			((void)0)

/* Writes the whole field, so that AddressSanitizer checks that it lies within its buffer. */
#define devfile_clock_translate(dev, view, clock, format, field) \
	memset(field, 1, (format) <= DEVFILE_TIME_TIMESPEC ? 16 : 8)

void devfile_renumber(struct file *file, void *field, bool to_remote)
{
	memset(field, 1, 4);
}

int devfile_translate_device(struct file *file, void *field)
{
	memset(field, 1, 8);
	return 0;
}

int devfile_variables_remember(struct file *file, u64 key, const u64 *variables)
{
	return 0;
}

int devfile_variables_look_up(struct file *file, u64 key, u32 cmd, u64 *variables)
{
	for (u32 i = 0; i < DEVFILE_SPEC_VARIABLES; i++)
		variables[i] = mostly(&run.choices, 1, 1);
	return 0;
}

static int devfile_kernel_ioctl(struct file *file, unsigned int cmd, void *arg)
{
	read_bytes(&run.data, arg, _IOC_SIZE(cmd));
	return rarely(&run.choices) ? -ENOENT : 0;
}

u32 devfile_passed_fd_get(struct file *parent, s64 fd, struct file **held)
{
	return VIRTIO_DEVFILE_HANDLE_FOREIGN;
}

int devfile_new_fd_prepare(struct devfile_new_fd *new_fd, struct file *parent, const char *kind)
{
	new_fd->df = &run.new_file;
	run.nr_new_fds++;
	return 0;
}

int devfile_new_fd_reserve(struct devfile_new_fd *new_fd, u32 bits)
{
	assert(new_fd->df);
	new_fd->fd = NEW_FD;
	return 0;
}

void devfile_new_fd_finish(struct devfile_new_fd *new_fd, bool open, bool delivered)
{
	run.nr_new_fds -= !!new_fd->df;
}

/* Returns how many bytes at the end of a buffer are not mapped in the caller. */
static size_t fault_in_safe_writeable(const void *address, size_t len)
{
	size_t missing = mostly(&run.choices, 0, 1);

	return min(len, missing);
}

static size_t copy_from_user(void *to, const void *address, size_t len)
{
	size_t missing = fault_in_safe_writeable(address, len);

	read_bytes(&run.data, to, len - missing);
	return missing;
}

/*
 * Whether a copy to @address stays within the writable buffer number @index, and leaves the
 * caller's own pointers in that buffer.
 */
static bool is_granted(u32 index, const void *address, const void *bytes, size_t len)
{
	const struct devfile_buffer *buffer = &run.found[index];
	const struct devfile_narrow *narrow = &run.ioctl->ranges[index].narrow;
	u64 start = run.ioctl->conversion.entry ? (u32)buffer->address : buffer->address;

	if (start != (u64)address || !(buffer->dir & DEVFILE_DIR_OUT) || len > run.valid[index])
		return false;
	/* The slots are offsets in the wide form, from which the narrow one was made. */
	if (narrow->layout) {
		if (len > narrow->user_len || len > devfile_narrow_len(narrow, run.valid[index]))
			return false;
		bytes = run.ioctl->ranges[index].wire;
		len = run.ioctl->ranges[index].written;
	}
	for (u32 i = index + 1; i < run.count; i++) {
		const struct devfile_buffer *child = &run.found[i];
		u64 pointer = 0;

		if (child->parent != index || child->slot + sizeof(pointer) > len)
			continue;
		memcpy(&pointer, bytes + child->slot, sizeof(pointer));
		/* A spec may set a pointer to NULL. */
		if (pointer && pointer != child->address)
			return false;
	}
	return true;
}

static size_t copy_to_user(void *address, const void *bytes, size_t len)
{
	void *copy = memcpy(malloc(len), bytes, len);

	/* A reply may end within a converted buffer's first element. */
	if (!len) {
		free(copy);
		return 0;
	}
	while (run.next_copy < run.count && !is_granted(run.next_copy, address, copy, len))
		run.next_copy++;
	assert(run.next_copy++ < run.count);
	free(copy);
	return rarely(&run.choices) ? len : 0;
}

static int record_buffer(struct devfile_walk *walk, const struct devfile_buffer *buffer,
			 const void **data, u32 *valid)
{
	int err = run.fetch(walk, buffer, data, valid);

	assert((!err || run.is_i386) && run.count < MAX_BUFFERS);
	if (err)
		return err;
	run.found[run.count] = *buffer;
	run.valid[run.count++] = *valid;
	return 0;
}

static int walk_and_record(const struct devfile_spec *spec, struct devfile_walk *walk)
{
	run.ioctl = container_of(walk, struct devfile_ioctl, walk);
	run.fetch = walk->fetch;
	walk->fetch = record_buffer;
	return devfile_spec_walk(spec, walk);
}

/*
 * Answers as an engine would if the driver filled every buffer and returned every descriptor,
 * except where the fuzzer's choices corrupt the answer.
 */
static s64 answer(struct devfile_call *call, s64 max)
{
	size_t len = devfile_counts_len(run.ioctl), room = call->reply_len - sizeof(*call->reply);
	u32 *words = devfile_call_results(call);
	s64 result;

	for (u32 i = 0; i < run.count; i++) {
		u32 written = run.found[i].dir & DEVFILE_DIR_OUT ? run.valid[i] : 0;

		if (rarely(&run.choices))
			written += (__s8)read_number(&run.choices, 1);
		*words++ = written = mostly(&run.choices, written, 4);
		len += ALIGN((size_t)written, 8);
	}
	for (u32 i = 0; i < devfile_nr_references(run.ioctl); i++)
		*words++ = mostly(&run.choices, VIRTIO_DEVFILE_MADE, 4);
	read_bytes(&run.data, devfile_call_results(call) + devfile_counts_len(run.ioctl),
		   room - devfile_counts_len(run.ioctl));
	call_answer(call, &run.choices, 0, len);

	run.cancelled = call->cancelled;
	call->abandoned = rarely(&run.choices);
	result = call->abandoned ? -EINTR : devfile_call_result(call, max);
	call_check_result(call, result, max);
	return result;
}

#define devfile_spec_walk walk_and_record
#include "../../../guest-driver/fops/result_actions.c"
#include "../../../guest-driver/fops/ioctl.c"
#include "../../../guest-driver/fops/ioctl_compat.c"
#include "../../../guest-driver/fops/ioctl_resources.c"
#include "../../../guest-driver/fops/ioctl_reply.c"

bool guest_accepts_results(const void *table, size_t size, u32 cmd, bool command, bool is_i386,
			   struct input_reader choices, struct input_reader data)
{
	struct devfile_device dev = { .max_transfer = 1 << 15 };
	struct devfile_file df = {};
	struct file file = { &df };
	long result;

	run.choices = choices;
	run.data = data;
	run.node.dev = &dev;
	run.count = run.next_copy = run.nr_new_fds = 0;
	run.cancelled = false;
	run.is_i386 = is_i386;
	assert(!devfile_spec_verify(&run.spec, table, size));
	for (u32 i = 0; i < DEVFILE_SPEC_VARIABLES; i++)
		df.variables[i] = mostly(&run.choices, 1, 1);

	result = devfile_ioctl_run(&file, cmd, 0x7000, command);
	call_check_result(&(struct devfile_call){ .cancelled = run.cancelled }, result, INT_MAX);
	/* A handle that is neither delivered nor released would leak in the back end. */
	assert(!run.nr_new_fds);
	return result >= 0;
}
