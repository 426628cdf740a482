/* SPDX-License-Identifier: GPL-2.0 */
/*
 * Verifies a compiled spec, and walks it over an ioctl's argument and results. This folder also
 * builds in user space, where tests compare it with the Rust walker.
 */
#ifndef _DEVFILE_SPEC_H
#define _DEVFILE_SPEC_H

#include <linux/types.h>

#define DEVFILE_SPEC_NAME_SIZE		32

#define DEVFILE_SPEC_READ		0x01	/* read is forwarded */
#define DEVFILE_SPEC_WRITE		0x02	/* write is forwarded */
#define DEVFILE_SPEC_MMAP		0x04	/* mmap is forwarded */
#define DEVFILE_SPEC_STREAM		0x08	/* a transfer may be split */
#define DEVFILE_SPEC_COMPAT_DATA	0x10	/* 32-bit callers may read and write */
#define DEVFILE_SPEC_ASYNC_OWNER	0x20	/* O_ASYNC sets a default owner */
#define DEVFILE_SPEC_COMMANDS		0x200	/* a write is walked as an ioctl is */
#define DEVFILE_SPEC_ANONYMOUS		0x800	/* each mapping is new memory of its own */

/**
 * struct devfile_spec - a verified table
 * @table: the bytes, which the caller keeps
 * @name: the spec's name: letters, digits, '_' and '-'
 * @shim: the shim's name in the same form, or "" for a plain node
 * @flags: DEVFILE_SPEC_*
 * @record_size: if not 0, what read returns needs devfile_spec_walk_read();
 *	at most 4096
 * @nr_sync_points: if not 0, a mapping may be a shadow; see devfile_spec_is_sync_point()
 */
struct devfile_spec {
	const u8 *table;
	char name[DEVFILE_SPEC_NAME_SIZE];
	char shim[DEVFILE_SPEC_NAME_SIZE];
	u32 flags;
	u32 record_size;
	u32 nr_sync_points;
};

#define DEVFILE_DIR_IN			0x1	/* the real driver reads the buffer */
#define DEVFILE_DIR_OUT			0x2	/* the real driver writes the buffer */

#define DEVFILE_NO_PARENT		0xffffffff

/**
 * struct devfile_buffer - a range of the caller's that an ioctl refers to
 * @address: where it starts; may be NULL or otherwise bad
 * @len: its length; may be 0
 * @dir: DEVFILE_DIR_*
 * @parent: the index, in the order of the walk, of the buffer that holds its
 *	address, or DEVFILE_NO_PARENT for the ioctl's argument
 * @slot: where in the parent its 8-byte address lies, always within the
 *	parent's valid bytes
 */
struct devfile_buffer {
	u64 address;
	u32 len;
	u32 dir;
	u32 parent;
	u32 slot;
};

enum devfile_reference_type {
	DEVFILE_DESCRIPTOR_IN,
	DEVFILE_DESCRIPTOR_OUT,
	DEVFILE_KEPT,
};

/**
 * struct devfile_reference - a field that refers to a descriptor or to kept memory
 * @type: what the field refers to
 * @parent: the index of the buffer that has the field; DEVFILE_NO_PARENT for a
 *	DEVFILE_DESCRIPTOR_IN that is the argument itself
 * @slot: the field's offset in that buffer, always within the valid bytes and overlapping no
 *	other slot. A descriptor has 4 bytes, and an address 8. The parent has DEVFILE_DIR_IN, and
 *	for DEVFILE_DESCRIPTOR_OUT both directions.
 * @value: the descriptor, sign-extended, or the address
 * @kind: DEVFILE_DESCRIPTOR_OUT: the name of its spec, in the table
 * @len: DEVFILE_KEPT: the memory's length; may be 0
 * @dir: DEVFILE_KEPT: DEVFILE_DIR_*
 * @keyed: if the call succeeds, the file remembers @value under @key, replacing the old value. A
 *	DEVFILE_KEPT that is not keyed is pinned memory: the real driver needs the pages
 *	themselves, not a copy, and the key comes with the results.
 * @key: chosen by the spec
 */
struct devfile_reference {
	enum devfile_reference_type type;
	u32 parent;
	u32 slot;
	u64 value;
	const char *kind;
	u32 len;
	u32 dir;
	bool keyed;
	u64 key;
};

static inline bool devfile_reference_is_pinned(const struct devfile_reference *reference)
{
	return reference->type == DEVFILE_KEPT && !reference->keyed;
}

#define DEVFILE_SPEC_VARIABLES		4

/**
 * struct devfile_walk - one walk over an ioctl's argument
 * @fetch: called for each buffer in turn. Sets *valid to the number of leading
 *	bytes that are accessible and, for DEVFILE_DIR_IN, *data to a copy of
 *	them that stays unchanged during the walk. An error ends the walk.
 * @refer: called for each reference in turn, at most 64 times. An error ends
 *	the walk.
 * @renumber: optional; called for a 4-byte field, within the valid bytes of a fetched copy, whose
 *	number the shim must translate for the back end
 * @look_up: optional; replaces @variables with those that belong to a key, which the ioctl @cmd
 *	can be asked for. An error ends the walk.
 * @variables: the file's spec variables, which are also sent to the engine
 * @proposed: the values that the walk has assigned to variables, for the walk over the results
 * @proposed_mask: a bit for each variable that the walk has assigned; starts as 0
 * @cmd: the ioctl's number
 * @arg: the ioctl's argument
 * @compat: the caller has the 32-bit ABI, and @fetch does not convert its buffers
 * @command: the call is a write. @arg is the data's address, and @cmd the data's first 32 bits,
 *	with the write's length in the bits where an ioctl number has its size.
 * @max_bytes: the limit on the sum of the buffers' lengths, each padded to 8
 * @wire_arg: out: what to send as the argument
 * @after: out: if not 0, a call that succeeds needs devfile_spec_walk_after()
 * @barred: out: the spec refuses every call of this number; nothing was fetched
 * @site: out: during @fetch, the place of the fetching instruction in the ioctl's program
 */
struct devfile_walk {
	int (*fetch)(struct devfile_walk *walk, const struct devfile_buffer *buffer,
		     const void **data, u32 *valid);
	int (*refer)(struct devfile_walk *walk, const struct devfile_reference *reference);
	void (*renumber)(struct devfile_walk *walk, u32 buffer, u32 offset);
	int (*look_up)(struct devfile_walk *walk, u64 key, u32 cmd);
	u64 variables[DEVFILE_SPEC_VARIABLES];
	u64 proposed[DEVFILE_SPEC_VARIABLES];
	u32 proposed_mask;
	u32 cmd;
	u64 arg;
	bool compat;
	bool command;
	u32 max_bytes;
	u64 wire_arg;
	u32 after;
	bool barred;
	u16 site;
};

enum devfile_action_type {
	DEVFILE_RECALL,		/* set the field to what is remembered under key, or 0 */
	DEVFILE_TIMESTAMP,	/* the field is a time on the back end's clock */
	DEVFILE_SYNC,		/* the real driver has filled the memory kept under key */
	DEVFILE_FORGET,		/* forget the keys from key to last_key, and unpin their memory */
	DEVFILE_RENUMBER,	/* the shim must turn the field's number into the guest's */
	DEVFILE_ADOPT,		/* keep the call's next pinned memory under key */
	DEVFILE_DEVICE,		/* turn the field's major and minor into the guest's */
	DEVFILE_REMEMBER,	/* store the walk's variables under key */
};

enum devfile_time_format {
	DEVFILE_TIME_TIMEVAL,	/* s64 seconds, s64 microseconds */
	DEVFILE_TIME_TIMESPEC,	/* s64 seconds, s64 nanoseconds */
	DEVFILE_TIME_NS,	/* u64 nanoseconds */
	DEVFILE_TIME_TIMEVAL32,	/* u32 seconds, u32 microseconds */
};

/**
 * struct devfile_action - one step that the spec prescribes for a call's results
 * @type: the step
 * @buffer: the index of the buffer that has the field
 * @offset: the field's offset in that buffer; the whole field lies within the length that
 *	devfile_after.bytes returned
 * @width: the field's size
 * @format: DEVFILE_TIMESTAMP: the field's layout
 * @clock: DEVFILE_TIMESTAMP: a clock id, unchecked
 * @key: for all but DEVFILE_TIMESTAMP
 * @last_key: DEVFILE_FORGET: inclusive
 * @len: DEVFILE_SYNC: how many leading bytes; may exceed the memory's length
 */
struct devfile_action {
	enum devfile_action_type type;
	u32 buffer;
	u32 offset;
	u32 width;
	enum devfile_time_format format;
	u64 clock;
	u64 key;
	u64 last_key;
	u64 len;
};

/**
 * struct devfile_after - one walk over results, which the back end has written
 * @bytes: finds the buffer that the first walk fetched for this parent and slot
 *	(DEVFILE_NO_PARENT and 0 for the argument, or for a record). Sets its
 *	*index and *data, and returns the bytes there: those written, or for a
 *	buffer that the driver only reads, the valid ones. 0 if there is none.
 * @act: called for each action in turn; may change the field. An error ends
 *	the walk.
 * @variables: the file's spec variables, which start as 0; the walk may change them
 */
struct devfile_after {
	u32 (*bytes)(struct devfile_after *after, u32 parent, u32 slot, u32 *index,
		     const void **data);
	int (*act)(struct devfile_after *after, const struct devfile_action *action);
	u64 variables[DEVFILE_SPEC_VARIABLES];
};

/* Returned by a walk that has fetched nothing. */
#define DEVFILE_WALK_UNKNOWN		1	/* the spec lacks this ioctl */
#define DEVFILE_WALK_NO_COMPAT		2	/* its 32-bit layout differs */

int devfile_spec_verify(struct devfile_spec *spec, const void *table, size_t size);

/* Whether a verified spec has the numbers and layouts of this kernel's architecture. */
bool devfile_spec_fits_this_machine(const struct devfile_spec *spec);

/* Whether shadow mappings must be synchronized before and after this ioctl. */
bool devfile_spec_is_sync_point(const struct devfile_spec *spec, u32 cmd);

/* Returns 0, a DEVFILE_WALK_* value, or a negative errno for the caller. */
int devfile_spec_walk(const struct devfile_spec *spec, struct devfile_walk *walk);

/* Both return 0 or a negative errno. devfile_spec_walk_read() takes one whole record. */
int devfile_spec_walk_after(const struct devfile_spec *spec, const struct devfile_walk *walk,
			    struct devfile_after *after);
int devfile_spec_walk_read(const struct devfile_spec *spec, struct devfile_after *after);

#endif /* _DEVFILE_SPEC_H */
