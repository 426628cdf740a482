/* SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause */
/*
 * A fake of the guest driver's call structure, and a fake back end that answers a call from the
 * fuzzer's input.
 */
#include <asm/byteorder.h>
#include <assert.h>
#include <errno.h>
#include <limits.h>
#include <stddef.h>
#include <stdlib.h>

#include "virtio/reply.h"

#define ERESTARTSYS		512
#define PAGE_SIZE		4096
#define SZ_4M			(4U << 20)
#define SZ_8M			(8U << 20)
#define le64_to_cpu		__le64_to_cpu
#define min_t(type, a, b)	min((type)(a), (type)(b))

/* Replaces virtio/call.h, which also needs the virtqueues, with the part that the checks use. */
#define _DEVFILE_CALL_H

struct devfile_pins {
	bool writable;
	size_t len;
};

struct devfile_call {
	void (*destructor)(struct devfile_call *call);
	void *context;
	bool abandoned;
	bool cancelled;
	int error;
	u32 used;
	void *body;
	struct virtio_devfile_reply *reply;
	size_t reply_len;
	struct devfile_pins *pins;
};

#define devfile_call_body(call)		((call)->body)
#define devfile_call_results(call)	((void *)((call)->reply + 1))
#define devfile_call_malformed(call)	(-EIO)

/*
 * Like InputReader in src/input_reader.rs: reads past the end give zeros, and 0 is always the
 * well-behaved choice.
 */
struct input_reader {
	const u8 *bytes;
	size_t len;
};

void read_bytes(struct input_reader *reader, void *to, size_t len);
u64 read_number(struct input_reader *reader, size_t width);
bool rarely(struct input_reader *reader);
u64 mostly(struct input_reader *reader, u64 usual, size_t width);

struct devfile_call *call_alloc(size_t body_len, size_t results_len);
void call_answer(struct devfile_call *call, struct input_reader *choices, s64 result,
		 size_t results_len);
void call_check_result(const struct devfile_call *call, s64 result, s64 max);
void devfile_call_put(struct devfile_call *call);
