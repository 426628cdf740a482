// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
/*
 * Runs the guest's verifier and walker on the records that agreement.rs writes
 * to standard input, and prints a line for each. Every table and buffer has an
 * allocation of its exact size, so that AddressSanitizer sees any overrun.
 */
#include <errno.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>

#include "spec/format.h"

int guest_round_trip(const struct devfile_spec *spec, u32 *cmd, int site, u8 *bytes, u8 *wide,
		     u32 wide_len, u8 salt, u64 *variables);

struct replay {
	struct devfile_walk walk;
	struct devfile_after after;
	struct devfile_buffer *buffers;
	void **contents;
	u32 *valid;
	u32 count;
	u32 next;
};

static void read_exactly(void *to, size_t size)
{
	if (size && fread(to, size, 1, stdin) != 1)
		abort();
}

static u64 read_number(void)
{
	u64 number;

	read_exactly(&number, sizeof(number));
	return number;
}

static void *read_bytes(u32 *size)
{
	void *bytes;

	*size = read_number();
	bytes = malloc(*size);
	read_exactly(bytes, *size);
	return bytes;
}

static void read_contents(struct replay *replay)
{
	u32 i;

	replay->count = read_number();
	replay->contents = calloc(replay->count, sizeof(*replay->contents));
	replay->valid = calloc(replay->count, sizeof(*replay->valid));
	for (i = 0; i < replay->count; i++)
		replay->contents[i] = read_bytes(&replay->valid[i]);
}

static void free_contents(struct replay *replay)
{
	u32 i;

	for (i = 0; i < replay->count; i++)
		free(replay->contents[i]);
	free(replay->contents);
	free(replay->valid);
}

static int fetch(struct devfile_walk *walk, const struct devfile_buffer *buffer,
		 const void **data, u32 *valid)
{
	struct replay *replay = (struct replay *)walk;

	printf("[%llu %u %u %u %u] ", buffer->address, buffer->len, buffer->dir,
	       buffer->parent, buffer->slot);
	if (replay->next == replay->count)
		return -EPROTO;
	replay->buffers[replay->next] = *buffer;
	if (buffer->dir & DEVFILE_DIR_IN)
		*data = replay->contents[replay->next];
	*valid = replay->valid[replay->next++];
	return 0;
}

static int refer(struct devfile_walk *walk, const struct devfile_reference *r)
{
	(void)walk;
	printf("<%u %u %llu %d %llu ", r->parent, r->slot, r->value, r->keyed, r->key);
	if (r->type == DEVFILE_DESCRIPTOR_IN)
		printf("in> ");
	else if (r->type == DEVFILE_DESCRIPTOR_OUT)
		printf("out %s> ", r->kind);
	else
		printf("kept %u %u> ", r->len, r->dir);
	return 0;
}

/* The Rust walker does not report this step, so only check the bounds. */
static void renumber(struct devfile_walk *walk, u32 buffer, u32 offset)
{
	struct replay *replay = (struct replay *)walk;

	if (buffer >= replay->next || !(replay->buffers[buffer].dir & DEVFILE_DIR_IN) ||
	    offset + sizeof(u32) > replay->valid[buffer])
		abort();
}

static u32 bytes(struct devfile_after *after, u32 parent, u32 slot, u32 *index, const void **data)
{
	struct replay *replay = (void *)((char *)after - offsetof(struct replay, after));
	u32 i;

	for (i = 0; i < replay->count; i++) {
		if (replay->buffers[i].parent == parent && replay->buffers[i].slot == slot) {
			*index = i;
			*data = replay->contents[i];
			return replay->valid[i];
		}
	}
	return 0;
}

static int act(struct devfile_after *after, const struct devfile_action *a)
{
	(void)after;
	if (a->type == DEVFILE_RECALL)
		printf("recall %u %u %u %llu, ", a->buffer, a->offset, a->width, a->key);
	else if (a->type == DEVFILE_TIMESTAMP)
		printf("time %u %u %u %u %llu, ", a->buffer, a->offset, a->width, a->format,
		       a->clock);
	else if (a->type == DEVFILE_RENUMBER)
		printf("renumber %u %u, ", a->buffer, a->offset);
	else if (a->type == DEVFILE_DEVICE)
		printf("device %u %u, ", a->buffer, a->offset);
	else if (a->type == DEVFILE_REMEMBER)
		printf("remember %llu, ", a->key);
	else if (a->type == DEVFILE_ADOPT)
		printf("adopt %llu, ", a->key);
	else if (a->type == DEVFILE_SYNC)
		printf("sync %llu %llu, ", a->key, a->len);
	else
		printf("forget %llu %llu, ", a->key, a->last_key);
	return 0;
}

/* Walks the results of the last walk, or a record that was read. */
static void replay_after(const struct devfile_spec *spec, struct replay *replay, bool is_record)
{
	u64 *v = replay->after.variables;
	int result;

	read_exactly(v, sizeof(replay->after.variables));
	read_contents(replay);
	if (is_record) {
		replay->buffers[0] = (struct devfile_buffer) { .parent = DEVFILE_NO_PARENT };
		result = devfile_spec_walk_read(spec, &replay->after);
	} else {
		result = devfile_spec_walk_after(spec, &replay->walk, &replay->after);
	}
	printf("[%llu, %llu, %llu, %llu] after %d\n", v[0], v[1], v[2], v[3], -result);
	free_contents(replay);
}

static void replay_walk(const struct devfile_spec *spec, struct replay *replay)
{
	int result;

	replay->walk.cmd = read_number();
	replay->walk.arg = read_number();
	replay->walk.compat = read_number();
	replay->walk.command = read_number();
	replay->walk.max_bytes = read_number();
	read_exactly(replay->walk.variables, sizeof(replay->walk.variables));
	replay->next = 0;
	read_contents(replay);

	result = devfile_spec_walk(spec, &replay->walk);
	if (result == DEVFILE_WALK_UNKNOWN)
		puts("Err(Unknown)");
	else if (result == DEVFILE_WALK_NO_COMPAT)
		puts("Err(NoCompat)");
	else if (result)
		printf("Err(Errno(%d))\n", -result);
	else
		printf("%u Ok(%llu)\n", replay->walk.after, replay->walk.wire_arg);
	free_contents(replay);
}

static void print_hex(const u8 *bytes, u32 len)
{
	while (len--)
		printf("%02x", *bytes++);
	putchar(' ');
}

static void replay_conversion(const struct devfile_spec *spec)
{
	u32 cmd = read_number(), len, wide_len;
	int site = read_number(), result;
	u8 salt = read_number(), *narrow, *wide;
	u64 v[DEVFILE_SPEC_VARIABLES];

	wide_len = read_number();
	wide = calloc(wide_len, 1);
	read_exactly(v, sizeof(v));
	narrow = read_bytes(&len);
	result = guest_round_trip(spec, &cmd, site, narrow, wide, wide_len, salt, v);
	if (result < 0) {
		printf("conversion %d\n", -result);
	} else {
		printf("%u ", cmd);
		print_hex(narrow, len);
		print_hex(wide, wide_len);
		printf("[%llu, %llu, %llu, %llu] converted %d\n", v[0], v[1], v[2], v[3], result);
	}
	free(narrow);
	free(wide);
}

int main(void)
{
	static struct devfile_buffer buffers[SPEC_MAX_BUFFERS];
	struct replay replay = {
		.walk = { .fetch = fetch, .refer = refer, .renumber = renumber },
		.after = { .bytes = bytes, .act = act },
		.buffers = buffers,
	};
	struct devfile_spec spec;
	void *table = NULL;
	u32 size;
	int kind;

	while ((kind = getchar()) != EOF) {
		if (kind == 'W') {
			replay_walk(&spec, &replay);
			continue;
		}
		if (kind == 'C') {
			replay_conversion(&spec);
			continue;
		}
		if (kind == 'A' || kind == 'R') {
			replay_after(&spec, &replay, kind == 'R');
			continue;
		}
		free(table);
		table = read_bytes(&size);
		if (devfile_spec_verify(&spec, table, size))
			puts("invalid");
		else
			printf("%s %s %u %u\n", spec.name, spec.shim, spec.flags, spec.record_size);
	}
	free(table);
	return 0;
}
