/* SPDX-License-Identifier: GPL-2.0 */
/* The register machine that runs a spec's programs, for both walk.c and walk_results.c. */
#ifndef _DEVFILE_SPEC_MACHINE_H
#define _DEVFILE_SPEC_MACHINE_H

#include "format.h"

#define SPEC_POINTER_SIZE	8

/**
 * struct spec_view - a program's view of one buffer; all zero for an empty view
 * @data: its valid bytes
 * @index: its place in the order of the walk
 * @len: its length
 * @valid: the bytes that the program may read
 * @dir: DEVFILE_DIR_*
 * @next_slot: the lowest offset for the next pointer or descriptor field. Such fields must come
 *	in ascending order, so that none can overlap another.
 */
struct spec_view {
	const u8 *data;
	u32 index;
	u32 len;
	u32 valid;
	u32 dir;
	u32 next_slot;
};

struct spec_machine {
	const struct spec_insn *code;
	u32 next;
	u32 steps;
	u64 regs[SPEC_REGISTERS];
	struct spec_view views[SPEC_VIEWS];
};

u64 devfile_spec_view_read(const struct spec_view *view, u32 offset, u32 width);
int devfile_spec_field(const struct spec_machine *m, const struct spec_insn *insn,
		       u32 width, u32 *offset);
int devfile_spec_advance(struct spec_machine *m, const struct spec_insn **next);

#endif /* _DEVFILE_SPEC_MACHINE_H */
