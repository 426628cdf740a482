// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
/*
 * Runs the guest driver's checks of replies and events in user space. Whatever passes a check is
 * then used as the driver would use it.
 */
#include <signal.h>

#include "fake_call.h"

typedef enum {
	BLK_STS_OK, BLK_STS_NOSPC, BLK_STS_MEDIUM, BLK_STS_NOTSUPP, BLK_STS_IOERR
} blk_status_t;

#include "../../../guest-driver/virtio/reply.c"
#include "shims/block_status.h"
#include "shims/net_batch.h"

void read_bytes(struct input_reader *reader, void *to, size_t len)
{
	size_t taken = min(len, reader->len);

	memset(to, 0, len);
	memcpy(to, reader->bytes, taken);
	reader->bytes += taken;
	reader->len -= taken;
}

u64 read_number(struct input_reader *reader, size_t width)
{
	u64 number = 0;

	read_bytes(reader, &number, width);
	return number;
}

bool rarely(struct input_reader *reader)
{
	return read_number(reader, 1) % 8 == 7;
}

u64 mostly(struct input_reader *reader, u64 usual, size_t width)
{
	return rarely(reader) ? read_number(reader, width) : usual;
}

/*
 * The body and the reply are separate allocations of exactly their size, so that AddressSanitizer
 * detects an access past either.
 */
struct devfile_call *call_alloc(size_t body_len, size_t results_len)
{
	struct devfile_call *call = calloc(1, sizeof(*call));

	call->body = calloc(1, body_len);
	call->reply_len = sizeof(*call->reply) + results_len;
	call->reply = calloc(1, call->reply_len);
	return call;
}

void devfile_call_put(struct devfile_call *call)
{
	if (call->destructor)
		call->destructor(call);
	free(call->reply);
	free(call->body);
	free(call);
}

/*
 * Completes @call, usually with @result and the used length that fits @results_len. @choices can
 * corrupt either, or mark the call as cancelled or failed.
 */
void call_answer(struct devfile_call *call, struct input_reader *choices, s64 result,
		 size_t results_len)
{
	if (rarely(choices))
		result = (__s16)read_number(choices, 2);
	call->reply->result = mostly(choices, result, 8);
	call->used = sizeof(*call->reply) + results_len;
	if (rarely(choices))
		call->used += (__s8)read_number(choices, 1);
	call->used = mostly(choices, call->used, 4);
	call->cancelled = rarely(choices);
	call->error = rarely(choices) ? -ENODEV : 0;
}

/*
 * The back end must not be able to return a kernel-internal errno, which would change the kernel's
 * control flow or reach a program that does not know it.
 */
void call_check_result(const struct devfile_call *call, s64 result, s64 max)
{
	assert(result <= max);
	assert(result >= -EHWPOISON || (result == -ERESTARTSYS && call->cancelled));
}

/* Makes and answers a control call with @room bytes for results. The caller must put the call. */
static struct devfile_call *answer_control(struct input_reader *choices, struct input_reader *data,
					   size_t room, bool is_sized)
{
	struct devfile_call *call = call_alloc(0, room);
	size_t len = min(room, data->len);

	read_bytes(data, devfile_call_results(call), len);
	call_answer(call, choices, is_sized ? len : 0, len);
	return call;
}

static bool check_hello(struct input_reader *choices, struct input_reader *data)
{
	struct devfile_params params = { .features = 1, .calls = 128, .control_calls = 16 };
	struct devfile_call *call;
	bool accepted;

	call = answer_control(choices, data, sizeof(struct virtio_devfile_hello_reply), false);
	accepted = !devfile_call_result(call, 0) && !devfile_reply_hello(call, &params);
	if (accepted) {
		assert(call->used == call->reply_len && params.features <= 1);
		assert(params.calls >= 1 && params.calls <= 128);
		assert(params.control_calls >= 3 && params.control_calls <= 16);
		assert(params.max_transfer >= PAGE_SIZE && params.max_transfer <= SZ_8M);
		assert(params.notify <= VIRTIO_DEVFILE_NOTIFY_ADAPTIVE && params.spin_us <= 1000);
	}
	devfile_call_put(call);
	return accepted;
}

static bool check_nodes(struct input_reader *choices, struct input_reader *data)
{
	size_t head = sizeof(struct virtio_devfile_nodes_reply);
	size_t each = sizeof(struct virtio_devfile_node);
	struct devfile_call *call;
	int count;

	call = answer_control(choices, data, head + VIRTIO_DEVFILE_MAX_NODES * each, false);
	count = devfile_call_result(call, 0) ?: devfile_reply_nodes(call);
	call_check_result(call, count, VIRTIO_DEVFILE_MAX_NODES);
	assert(count < 0 || sizeof(*call->reply) + head + count * each <= call->used);
	devfile_call_put(call);
	return count >= 0;
}

/*
 * A reply that carries a spec or an identity. Only its size is checked here, as their parsers have
 * fuzz targets of their own.
 */
static bool check_sized(struct input_reader *choices, struct input_reader *data)
{
	struct devfile_call *call = answer_control(choices, data, 256, true);
	s64 size = devfile_reply_size(call, devfile_call_result(call, 256));

	call_check_result(call, size, 256);
	assert(size < 0 || sizeof(*call->reply) + size <= call->used);
	assert(size < 0 || call->used <= call->reply_len);
	devfile_call_put(call);
	return size >= 0;
}

static bool check_event(struct input_reader *choices, struct input_reader *data)
{
	u32 len = mostly(choices, sizeof(struct virtio_devfile_event), 4);
	struct virtio_devfile_event event;

	read_bytes(data, &event, sizeof(event));
	if (!devfile_event_is_valid(&event, len))
		return false;
	assert(len == sizeof(event));
	/* The kernel uses a SIGIO event's value as an index into a table. */
	assert(event.kind != VIRTIO_DEVFILE_EVENT_SIGIO || event.value - 1 < 6);
	return true;
}

/* Answers a call of fops/async_io.c, usually with @done bytes, and returns the checked result. */
static s64 transfer(struct input_reader *choices, struct devfile_pins *pins, size_t done)
{
	struct devfile_call *call = call_alloc(0, 0);
	bool reads = pins && pins->writable;
	s64 result;

	call->pins = pins;
	call_answer(call, choices, done, reads ? done : 0);
	result = devfile_reply_transfer(call);
	call_check_result(call, result, pins ? pins->len : 0);
	assert(result < 0 || !reads || sizeof(*call->reply) + result <= call->used);
	devfile_call_put(call);
	return result;
}

static bool check_frames(struct input_reader *choices, struct input_reader *data)
{
	struct devfile_pins pins = { .writable = true, .len = 4 * VIRTIO_DEVFILE_MAX_BATCHED };
	s64 size = transfer(choices, &pins, min(data->len, pins.len));
	bool accepted = size > 0;
	u32 offset = 0;
	void *batch;

	if (!accepted)
		return false;
	batch = malloc(size);
	read_bytes(data, batch, size);
	while (offset < size) {
		u32 len, start = offset;
		const struct virtio_net_hdr *header = devfile_batch_next(batch, size, &offset, &len);

		assert(offset > start);
		accepted &= !!header;
		if (!header)
			continue;
		assert(len >= ETH_HLEN && len <= VIRTIO_DEVFILE_MAX_BATCHED);
		assert((void *)header > batch + start && (void *)(header + 1) + len <= batch + size);
	}
	free(batch);
	return accepted;
}

/* A disk's read, write, or request without data. None may succeed in part. */
static bool check_disk(struct input_reader *choices, struct input_reader *data)
{
	struct devfile_pins pins = { .writable = !read_number(data, 1) };
	s64 result;

	pins.len = 512 * read_number(data, 1);
	result = transfer(choices, pins.len ? &pins : NULL, pins.len);
	if (devfile_disk_status(result, pins.len) != BLK_STS_OK)
		return false;
	assert(result == (s64)pins.len);
	return true;
}

/* The reply that lists where each of a mapping's four pages lies in its range of the window. */
static bool check_order(struct input_reader *choices, struct input_reader *data)
{
	struct devfile_call *call = answer_control(choices, data, 4 * sizeof(u32), false);
	int listed = devfile_call_result(call, 0) ?: devfile_reply_order(call, 4);
	const u32 *indices = devfile_call_results(call);

	for (int i = 0; listed > 0 && i < 4; i++)
		assert(call->used == call->reply_len && indices[i] < 4);
	devfile_call_put(call);
	return listed > 0;
}

/* In the order of `MessageKind` in src/guest_driver/answers.rs. */
static bool (*const checks[])(struct input_reader *, struct input_reader *) = {
	check_hello, check_nodes, check_sized, check_event, check_frames, check_disk, check_order,
};

bool guest_accepts_answer(size_t kind, struct input_reader choices, struct input_reader data)
{
	return checks[kind](&choices, &data);
}
