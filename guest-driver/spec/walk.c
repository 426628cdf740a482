// SPDX-License-Identifier: GPL-2.0
/* Runs an ioctl's program to find the buffers and references of a call. */
#include <linux/align.h>
#include <linux/bitops.h>
#include <linux/errno.h>
#include <linux/ioctl.h>
#include <linux/limits.h>
#include <linux/minmax.h>

#include "machine.h"

#define DESCRIPTOR_SIZE	4

struct walker {
	struct spec_machine m;
	const struct spec_header *header;
	struct devfile_walk *walk;
	const struct spec_insn *first;
	u32 nr_buffers;
	u32 nr_references;
	u32 bytes_left;
	bool by_value;
};

static int fetch(struct walker *w, const struct spec_insn *insn,
		 struct devfile_buffer *buffer, struct spec_view *view)
{
	u64 len = w->m.regs[insn->d];
	const void *data = NULL;
	u32 valid = 0;
	int err;

	if (w->nr_buffers == SPEC_MAX_BUFFERS)
		return -E2BIG;
	if (len > w->bytes_left || ALIGN(len, 8) > w->bytes_left)
		return -ENOMEM;
	w->bytes_left -= ALIGN(len, 8);

	buffer->len = len;
	buffer->dir = insn->mode & SPEC_MODE_DIR;
	w->walk->site = insn - w->first;
	err = w->walk->fetch(w->walk, buffer, &data, &valid);
	if (err)
		return err;

	*view = (struct spec_view) {
		.data = data,
		.index = w->nr_buffers++,
		.len = buffer->len,
		.valid = buffer->dir & DEVFILE_DIR_IN ? min(valid, buffer->len) : 0,
		.dir = buffer->dir,
	};
	return 0;
}

static int argument(struct walker *w, const struct spec_insn *insn)
{
	struct devfile_buffer buffer = {
		.address = w->walk->arg,
		.parent = DEVFILE_NO_PARENT,
	};

	if (w->by_value || w->nr_buffers)
		return -EINVAL;
	w->walk->wire_arg = !!buffer.address;
	return fetch(w, insn, &buffer, &w->m.views[0]);
}

static int extend(struct walker *w, const struct spec_insn *insn)
{
	struct devfile_buffer buffer = {
		.address = w->walk->arg,
		.parent = DEVFILE_NO_PARENT,
	};

	if (w->nr_buffers != 1 || w->nr_references)
		return -EINVAL;
	return fetch(w, insn, &buffer, &w->m.views[0]);
}

static int refer_by_value(struct walker *w)
{
	struct devfile_reference reference = {
		.type = DEVFILE_DESCRIPTOR_IN,
		.parent = DEVFILE_NO_PARENT,
		.value = sign_extend64(w->walk->arg, 8 * DESCRIPTOR_SIZE - 1),
	};

	if (!w->by_value || w->nr_references++)
		return -EINVAL;
	w->walk->wire_arg = (s64)reference.value < 0 ? -1 : 0;
	return w->walk->refer ? w->walk->refer(w->walk, &reference) : -ENOTTY;
}

/*
 * Reads a pointer or descriptor field, whose bytes will be replaced, and checks that it overlaps
 * no earlier one. Returns as devfile_spec_field().
 */
static int claim(struct walker *w, const struct spec_insn *insn, u32 width, u32 *slot, u64 *value)
{
	struct spec_view *parent = &w->m.views[insn->b];
	int found = devfile_spec_field(&w->m, insn, width, slot);

	if (found <= 0)
		return found;
	if (*slot < parent->next_slot)
		return -EINVAL;
	parent->next_slot = *slot + width;
	*value = devfile_spec_view_read(parent, *slot, width);
	return 1;
}

static int follow(struct walker *w, const struct spec_insn *insn)
{
	struct devfile_buffer buffer = { .parent = w->m.views[insn->b].index };
	int found = claim(w, insn, SPEC_POINTER_SIZE, &buffer.slot, &buffer.address);

	w->m.views[insn->a] = (struct spec_view) {};
	return found <= 0 ? found : fetch(w, insn, &buffer, &w->m.views[insn->a]);
}

static int refer(struct walker *w, const struct spec_insn *insn)
{
	bool is_memory = insn->op == SPEC_OP_KEEP || insn->op == SPEC_OP_PIN;
	u32 width = is_memory ? SPEC_POINTER_SIZE : DESCRIPTOR_SIZE;
	const struct spec_view *parent = &w->m.views[insn->b];
	struct devfile_reference reference = { .parent = parent->index };
	int found = claim(w, insn, width, &reference.slot, &reference.value);

	/*
	 * Fail early if the field for a new descriptor is inaccessible. The real driver would
	 * create the file before it faults, and nobody would learn its number.
	 */
	if (!found && insn->op == SPEC_OP_DESCRIPTOR_OUT)
		return -EFAULT;
	if (found <= 0)
		return found;
	if (w->nr_references++ == SPEC_MAX_REFERENCES)
		return -E2BIG;
	reference.value = sign_extend64(reference.value, 8 * width - 1);

	switch (insn->op) {
	case SPEC_OP_DESCRIPTOR_IN:
		reference.type = DEVFILE_DESCRIPTOR_IN;
		reference.keyed = insn->mode & SPEC_MODE_KEYED;
		break;
	case SPEC_OP_DESCRIPTOR_OUT:
		if (!(parent->dir & DEVFILE_DIR_OUT))
			return -EINVAL;
		reference.type = DEVFILE_DESCRIPTOR_OUT;
		reference.kind = spec_kind(w->header, le16_to_cpu(insn->scale));
		break;
	default:
		if (w->m.regs[insn->d] > U32_MAX)
			return -ENOMEM;
		reference.type = DEVFILE_KEPT;
		reference.len = w->m.regs[insn->d];
		reference.dir = insn->mode;
		reference.keyed = insn->op == SPEC_OP_KEEP;
	}
	if (reference.keyed)
		reference.key = w->m.regs[insn->a];
	return w->walk->refer(w->walk, &reference);
}

static int renumber(struct walker *w, const struct spec_insn *insn)
{
	u32 offset;
	int found = devfile_spec_field(&w->m, insn, sizeof(s32), &offset);

	if (found > 0 && w->walk->renumber)
		w->walk->renumber(w->walk, w->m.views[insn->b].index, offset);
	return found < 0 ? found : 0;
}

static int get_variable(struct walker *w, const struct spec_insn *insn)
{
	u64 *variable = &w->walk->variables[le32_to_cpu(insn->imm)];

	if (insn->mode & SPEC_MODE_KEYED && w->walk->look_up) {
		int err = w->walk->look_up(w->walk, w->m.regs[insn->b], w->m.regs[insn->c]);

		if (err)
			return err;
		*variable = w->m.regs[insn->b];
	}
	w->m.regs[insn->a] = *variable;
	return 0;
}

static int execute(struct walker *w, const struct spec_insn *insn)
{
	switch (insn->op) {
	case SPEC_OP_ARGUMENT:
		return argument(w, insn);
	case SPEC_OP_EXTEND:
		return extend(w, insn);
	case SPEC_OP_DESCRIPTOR_VALUE:
		return refer_by_value(w);
	case SPEC_OP_FOLLOW:
		return follow(w, insn);
	case SPEC_OP_DESCRIPTOR_IN:
	case SPEC_OP_DESCRIPTOR_OUT:
	case SPEC_OP_KEEP:
	case SPEC_OP_PIN:
		return refer(w, insn);
	case SPEC_OP_GET_VARIABLE:
		return get_variable(w, insn);
	case SPEC_OP_SET_VARIABLE:
		w->walk->proposed[le32_to_cpu(insn->imm)] = w->m.regs[insn->a];
		w->walk->proposed_mask |= 1U << le32_to_cpu(insn->imm);
		return 0;
	case SPEC_OP_RENUMBER:
		return renumber(w, insn);
	case SPEC_OP_ESCAPE:
		return 0;
	case SPEC_OP_AFTER:
		w->walk->after = le32_to_cpu(insn->imm);
		return 0;
	default:
		return -ENOTTY;
	}
}

static int run(struct walker *w)
{
	const struct spec_insn *insn;
	int ret;

	while ((ret = devfile_spec_advance(&w->m, &insn)) > 0) {
		ret = execute(w, insn);
		if (ret)
			break;
	}
	return ret;
}

static const struct spec_entry *find_entry(const struct spec_header *header, u32 cmd)
{
	const struct spec_entry *entry = spec_entries(header);
	u32 left;

	for (left = le32_to_cpu(header->nr_entries); left; left--, entry++)
		if (spec_entry_covers(entry, cmd))
			return entry;
	return NULL;
}

int devfile_spec_walk(const struct devfile_spec *spec, struct devfile_walk *walk)
{
	const struct spec_header *header = (const void *)spec->table;
	const struct spec_entry *entry = find_entry(header, walk->cmd);
	struct walker w = { .header = header, .walk = walk, .bytes_left = walk->max_bytes };
	u16 flags;

	walk->wire_arg = 0;
	walk->after = 0;
	walk->barred = false;
	if (!entry)
		return DEVFILE_WALK_UNKNOWN;

	flags = le16_to_cpu(entry->flags);
	if (walk->command != !!(flags & SPEC_ENTRY_COMMAND))
		return DEVFILE_WALK_UNKNOWN;
	if (flags & ~(SPEC_ENTRY_COMPAT | SPEC_ENTRY_VALUE | SPEC_ENTRY_COMMAND))
		return -ENOTTY;
	if (walk->compat && !(flags & SPEC_ENTRY_COMPAT))
		return DEVFILE_WALK_NO_COMPAT;

	w.by_value = flags & SPEC_ENTRY_VALUE;
	if (w.by_value)
		walk->wire_arg = walk->arg;
	w.m.regs[SPEC_REG_VALUE] = walk->wire_arg;
	w.m.regs[SPEC_REG_SIZE] = _IOC_SIZE(walk->cmd);
	w.m.code = spec_code(header);
	w.m.next = le16_to_cpu(entry->start);
	w.first = &w.m.code[w.m.next];
	walk->barred = w.first->op == SPEC_OP_REFUSE;
	return run(&w);
}

bool devfile_spec_is_sync_point(const struct devfile_spec *spec, u32 cmd)
{
	const struct spec_header *header = (const void *)spec->table;
	u32 i;

	for (i = 0; i < spec->nr_sync_points; i++)
		if (spec_entry_covers(&spec_mapping_rules(header)->sync_points[i], cmd))
			return true;
	return false;
}
