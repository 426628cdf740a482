// SPDX-License-Identifier: GPL-2.0
/*
 * ioctl: builds and sends the request. The guest's own walk of the spec decides which bytes are
 * sent and where results may go. The back end never sees or names an address of the caller's.
 */
#include <linux/compat.h>
#include <linux/pagemap.h>

#include "../node/file.h"
#include "../virtio/device.h"
#include "ioctl.h"
#include "variable_sets.h"

/*
 * Lower than the limit on a transfer, since the request and the reply both hold the data at once.
 */
#define DEVFILE_MAX_IOCTL_DATA	SZ_4M

static int devfile_ioctl_grow(struct devfile_ioctl *ioctl)
{
	struct devfile_range *ranges;

	ranges = kvmalloc_array(2 * ioctl->capacity, sizeof(*ranges), GFP_KERNEL_ACCOUNT);
	if (!ranges)
		return -ENOMEM;
	memcpy(ranges, ioctl->ranges, ioctl->count * sizeof(*ranges));
	if (ioctl->ranges != ioctl->inline_ranges)
		kvfree(ioctl->ranges);
	ioctl->ranges = ranges;
	ioctl->capacity *= 2;
	return 0;
}

static void devfile_ioctl_free(struct devfile_ioctl *ioctl)
{
	struct devfile_range *range;

	if (ioctl->references)
		devfile_references_finish(ioctl->references, ioctl->delivered);
	for (range = ioctl->ranges; range < devfile_ranges_end(ioctl); range++) {
		kvfree(range->copy);
		kvfree(range->narrow.bytes);
		kvfree(range->narrow.active);
	}
	kvfree(ioctl->answer);
	if (ioctl->ranges != ioctl->inline_ranges)
		kvfree(ioctl->ranges);
}

static int devfile_range_fetch(struct devfile_range *range)
{
	u32 len = range->buffer.len;

	/* NULL stays NULL for the real driver, even if this caller has mapped address 0. */
	if (!range->user || !access_ok(range->user, len))
		len = 0;
	if (range->buffer.dir & DEVFILE_DIR_IN) {
		range->copy = kvmalloc(len, GFP_KERNEL_ACCOUNT);
		if (!range->copy)
			return -ENOMEM;
		range->valid = len - copy_from_user(range->copy, range->user, len);
	} else {
		range->valid = len - fault_in_safe_writeable(range->user, len);
	}
	return 0;
}

/* The walk bounds the number of buffers and the sum of their lengths. */
static int devfile_ioctl_fetch(struct devfile_walk *walk, const struct devfile_buffer *buffer,
			       const void **data, u32 *valid)
{
	struct devfile_ioctl *ioctl = container_of(walk, struct devfile_ioctl, walk);
	struct devfile_range *range;
	u64 address = buffer->address;
	int err;

	if (ioctl->count == ioctl->capacity && devfile_ioctl_grow(ioctl))
		return -ENOMEM;
	range = &ioctl->ranges[ioctl->count++];
	*range = (struct devfile_range) { .buffer = *buffer };
	if (ioctl->conversion.entry) {
		devfile_convert_find(&ioctl->conversion, walk->site, buffer->len, &range->narrow);
		/* As compat_ptr(): a cast to a 64-bit field may have extended the address's sign. */
		address = (u32)address;
	}
	range->user = u64_to_user_ptr(address);
	err = range->narrow.layout ? devfile_compat_fetch(ioctl, range) : devfile_range_fetch(range);
	if (err)
		return err;

	if (buffer->dir & DEVFILE_DIR_IN)
		ioctl->in_len += ALIGN(range->valid, 8);
	if (buffer->dir & DEVFILE_DIR_OUT)
		ioctl->out_len += ALIGN(range->valid, 8);
	*data = range->copy;
	*valid = range->valid;
	return 0;
}

static int devfile_ioctl_refer(struct devfile_walk *walk, const struct devfile_reference *reference)
{
	struct devfile_ioctl *ioctl = container_of(walk, struct devfile_ioctl, walk);

	return devfile_references_add(&ioctl->references, reference);
}

static void devfile_ioctl_renumber(struct devfile_walk *walk, u32 buffer, u32 offset)
{
	struct devfile_ioctl *ioctl = container_of(walk, struct devfile_ioctl, walk);

	devfile_renumber(ioctl->actions.file, ioctl->ranges[buffer].copy + offset, true);
}

static int devfile_ioctl_look_up(struct devfile_walk *walk, u64 key, u32 cmd)
{
	struct devfile_ioctl *ioctl = container_of(walk, struct devfile_ioctl, walk);

	return devfile_variables_look_up(ioctl->actions.file, key, cmd, walk->variables);
}

static void devfile_ioctl_encode_references(struct devfile_ioctl *ioctl, __le32 *words)
{
	struct devfile_referent *referent;

	devfile_for_each_referent(referent, ioctl->references) {
		const struct devfile_reference *found = &referent->found;
		u8 *field;

		*words++ = cpu_to_le32(referent->word);
		if (found->parent == DEVFILE_NO_PARENT)
			continue;
		field = ioctl->ranges[found->parent].wire + found->slot;
		if (found->type == DEVFILE_KEPT)
			put_unaligned_le64(!!found->value, field);
		else if (found->type == DEVFILE_DESCRIPTOR_IN)
			put_unaligned_le32((s64)found->value < 0 ? -1 : 0, field);
	}
}

static struct devfile_call *devfile_ioctl_encode(struct file *file, struct devfile_ioctl *ioctl)
{
	size_t words_len = ALIGN(devfile_nr_references(ioctl) * sizeof(__le32), 8);
	u16 op = ioctl->walk.command ? VIRTIO_DEVFILE_OP_COMMAND : VIRTIO_DEVFILE_OP_IOCTL;
	struct virtio_devfile_buffer *buffer;
	struct virtio_devfile_ioctl *body;
	struct devfile_range *range;
	struct devfile_call *call;
	unsigned int i;
	u8 *data;

	call = devfile_file_call(file, op,
				 sizeof(*body) + ioctl->count * sizeof(*buffer) + words_len +
				 ioctl->in_len,
				 devfile_counts_len(ioctl) + ioctl->out_len);
	if (!call)
		return NULL;
	body = devfile_call_body(call);
	body->arg = cpu_to_le64(ioctl->walk.wire_arg);
	body->cmd = cpu_to_le32(ioctl->walk.cmd);
	body->nr_buffers = cpu_to_le16(ioctl->count);
	body->nr_references = cpu_to_le16(devfile_nr_references(ioctl));
	static_assert(DEVFILE_SPEC_VARIABLES == VIRTIO_DEVFILE_VARIABLES);
	for (i = 0; i < DEVFILE_SPEC_VARIABLES; i++)
		body->variables[i] = cpu_to_le64(ioctl->walk.variables[i]);
	buffer = (void *)(body + 1);
	data = (u8 *)(buffer + ioctl->count) + words_len;

	for (range = ioctl->ranges; range < devfile_ranges_end(ioctl); range++) {
		const struct devfile_buffer *found = &range->buffer;

		buffer->len = cpu_to_le32(found->len);
		buffer->valid = cpu_to_le32(range->valid);
		buffer++;
		if (found->dir & DEVFILE_DIR_IN) {
			range->wire = memcpy(data, range->copy, range->valid);
			data += ALIGN(range->valid, 8);
		}
		/*
		 * Replace the pointer with 0 or 1. The parent has been copied to the request
		 * already, since it precedes its children and has DEVFILE_DIR_IN.
		 */
		if (found->parent != DEVFILE_NO_PARENT)
			put_unaligned_le64(!!found->address,
					   ioctl->ranges[found->parent].wire + found->slot);
	}
	if (ioctl->references) {
		devfile_ioctl_encode_references(ioctl, (__le32 *)buffer);
		ioctl->references->answers = (__le32 *)devfile_call_results(call) + ioctl->count;
	}
	return call;
}

static long devfile_ioctl_forward(struct file *file, struct devfile_ioctl *ioctl)
{
	struct devfile_call *call;
	int err = 0;
	long ret;

	if (ioctl->references)
		err = devfile_references_prepare(ioctl->references, file);
	if (err)
		return err;
	call = devfile_ioctl_encode(file, ioctl);
	if (!call)
		return -ENOMEM;

	ret = devfile_call_run(call, DEVFILE_WAIT_INTERRUPTIBLE, INT_MAX);
	if (!call->abandoned) {
		err = devfile_ioctl_deliver(file, ioctl, call, ret >= 0);
		ioctl->delivered = !err;
	} else if (ioctl->references) {
		devfile_references_abandon(ioctl->references, call);
		ioctl->references = NULL;
	}
	devfile_call_put(call);
	return err ?: ret;
}

/*
 * Walks, forwards and completes one ioctl. With @command, it is a write: see struct devfile_walk.
 */
long devfile_ioctl_run(struct file *file, unsigned int cmd, unsigned long arg, bool command)
{
	struct devfile_node *node = devfile_file_node(file);
	long unknown = command ? -EOPNOTSUPP : -ENOTTY;
	struct devfile_ioctl ioctl = {
		.walk.fetch = devfile_ioctl_fetch,
		.walk.refer = devfile_ioctl_refer,
		.walk.renumber = devfile_ioctl_renumber,
		.walk.look_up = devfile_ioctl_look_up,
		.walk.cmd = cmd,
		.walk.arg = arg,
		.walk.command = command,
		.walk.max_bytes = min_t(u32, node->dev->max_transfer, DEVFILE_MAX_IOCTL_DATA),
		.ranges = ioctl.inline_ranges,
		.capacity = DEVFILE_INLINE_RANGES,
	};
	long ret;

	devfile_actions_init(&ioctl.actions, file);
	devfile_read_variables(file, ioctl.walk.variables);
	ret = in_compat_syscall() ? devfile_compat_begin(file, &ioctl) : 0;
	if (!ret)
		ret = devfile_spec_walk(devfile_file_spec(file), &ioctl.walk);
	switch (ret) {
	case 0:
		ret = devfile_ioctl_forward(file, &ioctl);
		break;
	case DEVFILE_WALK_UNKNOWN:
		/* The ioctl fails anyway. Send it only so that the daemon can log it. */
		ioctl.walk.wire_arg = 0;
		ret = devfile_ioctl_forward(file, &ioctl) == -ENODEV ? -ENODEV : unknown;
		break;
	case DEVFILE_WALK_NO_COMPAT:
		dev_warn_ratelimited(&node->sysfs,
				     "%s: its spec has no layout of %s %#x for 32-bit %s: use a 64-bit program\n",
				     node->identity.source, command ? "command" : "ioctl", cmd,
				     current->comm);
		ret = unknown;
		break;
	default:
		/*
		 * Send an ioctl that the spec bars too, so that it shows in the daemon's status
		 * and trace.
		 */
		ioctl.walk.wire_arg = 0;
		if (ioctl.walk.barred && devfile_ioctl_forward(file, &ioctl) == -ENODEV)
			ret = -ENODEV;
		break;
	}
	devfile_ioctl_free(&ioctl);
	return ret;
}
