/* SPDX-License-Identifier: GPL-2.0 */
/*
 * The layout of a compiled spec, private to its verifier and walker. It must match
 * ioctl-specs/table/src/format.rs; docs/internals/spec-tables.md explains both.
 */
#ifndef _DEVFILE_SPEC_FORMAT_H
#define _DEVFILE_SPEC_FORMAT_H

#include <linux/types.h>
#include <asm/byteorder.h>

#include "spec.h"

#define SPEC_MAGIC		0x5346447f	/* "\x7fDFS" */
#define SPEC_VERSION		1
#define SPEC_MAX_SIZE		65536
#define SPEC_KNOWN_FLAGS	0xbbf
#define SPEC_HAS_EXTRAS		0x40	/* struct spec_extras follows the header */
#define SPEC_HAS_MAPPING_RULES	0x400	/* struct spec_mapping_rules follows the extras */
#define SPEC_FOR_ARM64		0x10000	/* it has arm64's numbers and layouts */
#define SPEC_NOT_FOR_X86_64	0x20000
#define SPEC_HAS_COMPAT		0x40000	/* the table ends with struct spec_compat */

#define SPEC_REGISTERS		16
#define SPEC_VIEWS		8
#define SPEC_MAX_BUFFERS	2048
#define SPEC_MAX_REFERENCES	64
#define SPEC_MAX_RECORD_SIZE	4096
#define SPEC_MAX_STEPS		262144
#define SPEC_MAX_ERRNO		133

#define SPEC_REG_VALUE		1	/* initially the argument, if that is a value */
#define SPEC_REG_SIZE		2	/* initially the size in the ioctl number */

struct spec_header {
	__le32 magic;
	__le32 version;
	__le32 size;
	__le32 flags;
	char name[DEVFILE_SPEC_NAME_SIZE];
	char shim[DEVFILE_SPEC_NAME_SIZE];
	__le32 entries_offset;
	__le32 nr_entries;
	__le32 code_offset;
	__le32 nr_insns;
} __packed;

/* Locates the names of the specs for returned descriptors, and the program for read records. */
struct spec_extras {
	__le32 kinds_offset;
	__le32 nr_kinds;
	__le32 record_size;
	__le32 record_start;
	__le32 mmap_start;	/* only the engine uses this and write_start */
	__le32 write_start;
} __packed;

#define SPEC_ENTRY_COMPAT	0x1	/* the same for 32-bit callers */
#define SPEC_ENTRY_VALUE	0x2	/* the argument is a value */
#define SPEC_ENTRY_COMMAND	0x4	/* for write, not ioctl */

/* Selects the program for the ioctl numbers whose bits under mask lie from first to last. */
struct spec_entry {
	__le32 first;
	__le32 last;
	__le32 mask;
	__le16 start;
	__le16 flags;
} __packed;

struct spec_mapping_rules {
	__le32 cache_start;	/* only the engine uses this */
	__le32 nr_sync_points;
	struct spec_entry sync_points[];
} __packed;

#define SPEC_MODE_SIGNED	0x1	/* LOAD */
#define SPEC_MODE_DIR		0x3	/* ARGUMENT, FOLLOW, KEEP, PIN: DEVFILE_DIR_* */
#define SPEC_MODE_ALWAYS	0x4	/* only the engine uses this, and scale */
#define SPEC_MODE_KEYED		0x1	/* DESCRIPTOR_IN, GET_VARIABLE, SET_VARIABLE */
#define SPEC_MODE_DEVICE	0x1	/* RENUMBER, in results: 8 bytes of major and minor */

struct spec_insn {
	u8 op;
	u8 a;
	u8 b;
	u8 c;
	u8 d;
	u8 mode;
	__le16 scale;
	__le32 imm;
} __packed;

/*
 * Below, r[] is the registers and v[] the views, each of which shows one fetched buffer. "The
 * field" lies at offset r[c] + imm in v[b].
 */
enum spec_op {
	SPEC_OP_END,		/* accept the call */
	SPEC_OP_REFUSE,		/* fail the call with errno imm */
	SPEC_OP_JUMP_IF_ZERO,	/* continue at imm if r[b] is 0 */
	SPEC_OP_CONST,		/* r[a] = imm */
	SPEC_OP_LOAD,		/* r[a] = the d bytes at r[c] + imm in v[b] */
	SPEC_OP_LENGTH,		/* r[a] = the length of v[b] */
	SPEC_OP_ARGUMENT,	/* v[0] = the r[d] bytes that the argument points to */
	SPEC_OP_FOLLOW,		/* v[a] = the same for the pointer at r[c] + imm in v[b] */
	SPEC_OP_ADD,		/* to LESS_SIGNED: r[a] = r[b] OP r[c] */
	SPEC_OP_SUB,
	SPEC_OP_MUL,
	SPEC_OP_DIV,
	SPEC_OP_AND,
	SPEC_OP_OR,
	SPEC_OP_SHIFT_LEFT,
	SPEC_OP_SHIFT_RIGHT,
	SPEC_OP_MIN,
	SPEC_OP_MAX,
	SPEC_OP_EQUAL,
	SPEC_OP_LESS,
	SPEC_OP_LESS_SIGNED,
	SPEC_OP_DESCRIPTOR_IN,	/* the field is a descriptor, perhaps with key r[a] */
	SPEC_OP_DESCRIPTOR_OUT,	/* the field gets a new descriptor, of kind number scale */
	SPEC_OP_KEEP,		/* the field points to r[d] bytes, kept under key r[a] */
	SPEC_OP_AFTER,		/* the program at imm runs over the results */
	SPEC_OP_FIND,		/* v[a] = the field's buffer; v[0] = the argument's */
	SPEC_OP_RECALL,		/* the field's d bytes get what key r[a] has */
	SPEC_OP_TIMESTAMP,	/* the field is a time on clock r[a], in format mode */
	SPEC_OP_SYNC,		/* r[d] bytes under key r[a] have been filled */
	SPEC_OP_FORGET,		/* forget the keys from r[a] to r[d] */
	SPEC_OP_GET_VARIABLE,	/* r[a] = variable imm; if keyed, look r[b] up with ioctl r[c] */
	SPEC_OP_SET_VARIABLE,	/* variable imm = r[a]; if keyed, remember all under r[a] */
	SPEC_OP_RENUMBER,	/* the shim translates the field's 4 bytes */
	SPEC_OP_ESCAPE,		/* the engine runs its check number imm */
	SPEC_OP_EXTEND,		/* follows ARGUMENT: a longer v[0], which the driver gets instead */
	SPEC_OP_DESCRIPTOR_VALUE, /* the argument is a descriptor for the driver */
	SPEC_OP_PIN,		/* as KEEP, but with no key yet, and never a copy */
	SPEC_OP_ADOPT,		/* the call's next pinned memory gets the key r[a] */

	/* Only in a layout's programs, where v[0] is one element in its 64-bit form. */
	SPEC_OP_CHOOSE = 64,	/* the union members with the bits in scale are active */
	SPEC_OP_STORE,		/* the field's d bytes = r[a] */
	SPEC_OP_ASK,		/* v[1] = the results of ioctl imm on scale bytes of v[0] */
};

/*
 * Counts the parts that convert the calls of i386 programs. They precede it, in this order. Their
 * programs have code of their own, in which the start 0 stands for no program.
 */
struct spec_compat {
	__le16 nr_entries;
	__le16 nr_layouts;
	__le16 nr_moves;
	__le16 nr_insns;
	__le16 record;		/* the index of the layout for read and write plus 1, or 0 */
} __packed;

/*
 * Maps i386 ioctl numbers to the 64-bit ones from number on. The program at i386.start may lower
 * the size in SPEC_REG_SIZE. Unless i386.flags is SPEC_ENTRY_COMPAT, the argument cannot be
 * converted.
 */
struct spec_compat_entry {
	struct spec_entry i386;
	__le32 number;
	__le16 first_layout;
	__le16 nr_layouts;
} __packed;

#define SPEC_LAYOUT_SINGLE	0x1	/* one element, and then bytes that need no conversion */
#define SPEC_LAYOUT_SIZED	0x2	/* the size in the ioctl number is the buffer's length */

/* Converts the elements of the buffer that the instruction number site of a program fetches. */
struct spec_layout {
	__le16 site;
	__le16 flags;
	__le16 narrow_size;
	__le16 wide_size;
	__le16 first_move;
	__le16 nr_moves;
	__le16 before;		/* runs over each element once it has been widened */
	__le16 after;		/* runs over each element of the results of a call that succeeds */
} __packed;

#define SPEC_MOVE_SIGNED	0x1

/* Locates count adjacent fields in both forms. Applies if the active bits under mask are value. */
struct spec_move {
	__le16 narrow;
	__le16 wide;
	__le16 narrow_width;
	__le16 wide_width;
	__le16 count;
	__le16 flags;
	__le16 mask;
	__le16 value;
} __packed;

/* The following are valid only for a table with SPEC_HAS_COMPAT. */
static inline const struct spec_compat *spec_compat(const struct spec_header *header)
{
	return (const void *)header + le32_to_cpu(header->size) - sizeof(struct spec_compat);
}

static inline const struct spec_insn *spec_compat_code(const struct spec_compat *compat)
{
	return (const struct spec_insn *)compat - le16_to_cpu(compat->nr_insns);
}

static inline const struct spec_move *spec_moves(const struct spec_compat *compat)
{
	return (const struct spec_move *)spec_compat_code(compat) - le16_to_cpu(compat->nr_moves);
}

static inline const struct spec_layout *spec_layouts(const struct spec_compat *compat)
{
	return (const struct spec_layout *)spec_moves(compat) - le16_to_cpu(compat->nr_layouts);
}

static inline const struct spec_compat_entry *spec_compat_entries(const struct spec_compat *compat)
{
	return (const struct spec_compat_entry *)spec_layouts(compat) -
	       le16_to_cpu(compat->nr_entries);
}

static inline const struct spec_entry *spec_entries(const struct spec_header *header)
{
	return (const void *)header + le32_to_cpu(header->entries_offset);
}

static inline const struct spec_insn *spec_code(const struct spec_header *header)
{
	return (const void *)header + le32_to_cpu(header->code_offset);
}

static inline struct spec_extras spec_extras(const struct spec_header *header)
{
	if (!(le32_to_cpu(header->flags) & SPEC_HAS_EXTRAS))
		return (struct spec_extras) {};
	return *(const struct spec_extras *)(header + 1);
}

/* Valid only for a table with SPEC_HAS_MAPPING_RULES. */
static inline const struct spec_mapping_rules *spec_mapping_rules(const struct spec_header *header)
{
	return (const void *)(header + 1) + sizeof(struct spec_extras);
}

static inline bool spec_entry_covers(const struct spec_entry *entry, u32 cmd)
{
	cmd &= le32_to_cpu(entry->mask);
	return cmd >= le32_to_cpu(entry->first) && cmd <= le32_to_cpu(entry->last);
}

static inline const char *spec_kind(const struct spec_header *header, u32 kind)
{
	return (const char *)header + le32_to_cpu(spec_extras(header).kinds_offset) +
	       kind * DEVFILE_SPEC_NAME_SIZE;
}

#endif /* _DEVFILE_SPEC_FORMAT_H */
