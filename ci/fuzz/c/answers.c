// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
/* Runs the guest's checks of replies and events, and uses what they pass as the driver does. */
#include <signal.h>

#include "answers.h"

typedef enum {
	BLK_STS_OK, BLK_STS_NOSPC, BLK_STS_MEDIUM, BLK_STS_NOTSUPP, BLK_STS_IOERR
} blk_status_t;

#include "../../../guest-driver/virtio/reply.c"
#include "shims/block_status.h"
#include "shims/net_batch.h"

void tape_read(struct tape *tape, void *to, size_t len)
{
	size_t taken = min(len, tape->len);

	memset(to, 0, len);
	memcpy(to, tape->bytes, taken);
	tape->bytes += taken;
	tape->len -= taken;
}

u64 tape_number(struct tape *tape, size_t width)
{
	u64 number = 0;

	tape_read(tape, &number, width);
	return number;
}

bool tape_rarely(struct tape *tape)
{
	return tape_number(tape, 1) % 8 == 7;
}

u64 tape_mostly(struct tape *tape, u64 usual, size_t width)
{
	return tape_rarely(tape) ? tape_number(tape, width) : usual;
}

/* Each part has exactly its size, so that AddressSanitizer sees an access past it. */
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

/* Mostly with this result, and with the length that suits it. */
void call_answer(struct devfile_call *call, struct tape *choices, s64 result, size_t results_len)
{
	if (tape_rarely(choices))
		result = (__s16)tape_number(choices, 2);
	call->reply->result = tape_mostly(choices, result, 8);
	call->used = sizeof(*call->reply) + results_len;
	if (tape_rarely(choices))
		call->used += (__s8)tape_number(choices, 1);
	call->used = tape_mostly(choices, call->used, 4);
	call->cancelled = tape_rarely(choices);
	call->error = tape_rarely(choices) ? -ENODEV : 0;
}

/* An errno of the kernel's own would steer it, or reach a program that does not know it. */
void call_check_result(const struct devfile_call *call, s64 result, s64 max)
{
	assert(result <= max);
	assert(result >= -EHWPOISON || (result == -ERESTARTSYS && call->cancelled));
}

/* Answers a control call that has room for @room bytes. Its user must put it. */
static struct devfile_call *answer_control(struct tape *choices, struct tape *data, size_t room,
					   bool is_sized)
{
	struct devfile_call *call = call_alloc(0, room);
	size_t len = min(room, data->len);

	tape_read(data, devfile_call_results(call), len);
	call_answer(call, choices, is_sized ? len : 0, len);
	return call;
}

static bool hello(struct tape *choices, struct tape *data)
{
	struct devfile_params terms = { .features = 1, .calls = 128, .control_calls = 16 };
	struct devfile_call *call;
	bool accepted;

	call = answer_control(choices, data, sizeof(struct virtio_devfile_hello_reply), false);
	accepted = !devfile_call_result(call, 0) && !devfile_reply_hello(call, &terms);
	if (accepted) {
		assert(call->used == call->reply_len && terms.features <= 1);
		assert(terms.calls >= 1 && terms.calls <= 128);
		assert(terms.control_calls >= 3 && terms.control_calls <= 16);
		assert(terms.max_transfer >= PAGE_SIZE && terms.max_transfer <= SZ_8M);
		assert(terms.notify <= VIRTIO_DEVFILE_NOTIFY_ADAPTIVE && terms.spin_us <= 1000);
	}
	devfile_call_put(call);
	return accepted;
}

static bool nodes(struct tape *choices, struct tape *data)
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

/* A spec or an identity, whose parsers have targets of their own. */
static bool sized(struct tape *choices, struct tape *data)
{
	struct devfile_call *call = answer_control(choices, data, 256, true);
	s64 size = devfile_reply_size(call, devfile_call_result(call, 256));

	call_check_result(call, size, 256);
	assert(size < 0 || sizeof(*call->reply) + size <= call->used);
	assert(size < 0 || call->used <= call->reply_len);
	devfile_call_put(call);
	return size >= 0;
}

static bool event(struct tape *choices, struct tape *data)
{
	u32 len = tape_mostly(choices, sizeof(struct virtio_devfile_event), 4);
	struct virtio_devfile_event event;

	tape_read(data, &event, sizeof(event));
	if (!devfile_event_is_valid(&event, len))
		return false;
	assert(len == sizeof(event));
	/* The kernel indexes a table with it. */
	assert(event.kind != VIRTIO_DEVFILE_EVENT_SIGIO || event.value - 1 < 6);
	return true;
}

/* Answers a call of io.c's, mostly with @done bytes, and returns the checked result. */
static s64 transfer(struct tape *choices, struct devfile_pins *pins, size_t done)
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

static bool frames(struct tape *choices, struct tape *data)
{
	struct devfile_pins pins = { .writable = true, .len = 4 * VIRTIO_DEVFILE_MAX_BATCHED };
	s64 size = transfer(choices, &pins, min(data->len, pins.len));
	bool accepted = size > 0;
	u32 offset = 0;
	void *batch;

	if (!accepted)
		return false;
	batch = malloc(size);
	tape_read(data, batch, size);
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

/* A read, a write, or a request without data. None may succeed in part. */
static bool disk(struct tape *choices, struct tape *data)
{
	struct devfile_pins pins = { .writable = !tape_number(data, 1) };
	s64 result;

	pins.len = 512 * tape_number(data, 1);
	result = transfer(choices, pins.len ? &pins : NULL, pins.len);
	if (devfile_disk_status(result, pins.len) != BLK_STS_OK)
		return false;
	assert(result == (s64)pins.len);
	return true;
}

/* Where a mapping's four pages lie in its range of the window. */
static bool order(struct tape *choices, struct tape *data)
{
	struct devfile_call *call = answer_control(choices, data, 4 * sizeof(u32), false);
	int listed = devfile_call_result(call, 0) ?: devfile_reply_order(call, 4);
	const u32 *indices = devfile_call_results(call);

	for (int i = 0; listed > 0 && i < 4; i++)
		assert(call->used == call->reply_len && indices[i] < 4);
	devfile_call_put(call);
	return listed > 0;
}

/* In the order of `Subject` in src/answers.rs. */
static bool (*const subjects[])(struct tape *, struct tape *) = {
	hello, nodes, sized, event, frames, disk, order,
};

bool guest_accepts_answer(size_t subject, struct tape choices, struct tape data)
{
	return subjects[subject](&choices, &data);
}
