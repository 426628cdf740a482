// SPDX-License-Identifier: GPL-2.0
/* Converts an i386 program's ioctl numbers and buffers, as the last part of the table directs. */
#include <linux/compiler.h>
#include <linux/errno.h>
#include <linux/ioctl.h>
#include <linux/minmax.h>
#include <linux/sched.h>
#include <linux/string.h>

#include "convert.h"
#include "machine.h"

#define SIZE_BITS	(_IOC_SIZEMASK << _IOC_SIZESHIFT)

/**
 * struct converter - the conversion of one buffer, in one direction
 * @m: runs the layout's program. All elements share its limit on steps.
 * @conversion: the call's conversion
 * @layout: the buffer's layout
 * @widening: the direction
 * @narrow: the current element's narrow form
 * @wide: its wide form
 * @active: a bit for each union member that it uses
 */
struct converter {
	struct spec_machine m;
	struct devfile_conversion *conversion;
	const struct spec_layout *layout;
	bool widening;
	u8 *narrow;
	u8 *wide;
	u16 active;
};

static bool has_flag(const struct spec_layout *layout, u16 flag)
{
	return le16_to_cpu(layout->flags) & flag;
}

static u32 count_elements(const struct spec_layout *layout, u32 len, __le16 size)
{
	u32 count = len / le16_to_cpu(size);

	return has_flag(layout, SPEC_LAYOUT_SINGLE) ? min(count, 1U) : count;
}

static u32 scale(const struct spec_layout *layout, u32 len, __le16 from, __le16 to)
{
	u32 count = count_elements(layout, len, from);

	if (count && has_flag(layout, SPEC_LAYOUT_SINGLE))
		return len - le16_to_cpu(from) + le16_to_cpu(to);
	return count * le16_to_cpu(to);
}

/* @narrow_len must be at most that of a narrow form, or 64 KiB, so that the result fits. */
u32 devfile_wide_len(const struct devfile_narrow *narrow, u32 narrow_len)
{
	const struct spec_layout *layout = narrow->layout;

	return scale(layout, narrow_len, layout->narrow_size, layout->wide_size);
}

u32 devfile_narrow_len(const struct devfile_narrow *narrow, u32 wide_len)
{
	const struct spec_layout *layout = narrow->layout;

	return scale(layout, wide_len, layout->wide_size, layout->narrow_size);
}

static const struct spec_compat *find_compat(const struct devfile_spec *spec)
{
	const struct spec_header *header = (const void *)spec->table;

	return le32_to_cpu(header->flags) & SPEC_HAS_COMPAT ? spec_compat(header) : NULL;
}

static const struct spec_compat_entry *find_entry(const struct spec_compat *compat, u32 cmd)
{
	const struct spec_compat_entry *entry = spec_compat_entries(compat);
	u32 left;

	for (left = le16_to_cpu(compat->nr_entries); left; left--, entry++)
		if (spec_entry_covers(&entry->i386, cmd))
			return entry;
	return NULL;
}

static const struct spec_layout *entry_layouts(const struct devfile_conversion *conversion)
{
	return spec_layouts(conversion->compat) + le16_to_cpu(conversion->entry->first_layout);
}

/* Returns the size for the 64-bit number, or a negative errno. */
static int convert_size(const struct devfile_conversion *conversion)
{
	const struct spec_layout *layout = entry_layouts(conversion);
	u32 size = _IOC_SIZE(conversion->cmd);
	struct spec_machine m = {
		.code = spec_compat_code(conversion->compat),
		.next = le16_to_cpu(conversion->entry->i386.start),
		.regs[SPEC_REG_VALUE] = conversion->cmd,
		.regs[SPEC_REG_SIZE] = size,
	};
	const struct spec_insn *insn;
	int ret = m.next ? devfile_spec_advance(&m, &insn) : 0;

	if (ret)
		return ret < 0 ? ret : -ENOTTY;
	if (m.regs[SPEC_REG_SIZE] < size)
		size = m.regs[SPEC_REG_SIZE];
	if (!conversion->entry->nr_layouts || !has_flag(layout, SPEC_LAYOUT_SIZED))
		return size;

	/* An older version of a struct is padded with zeros, as its driver would do. */
	if (has_flag(layout, SPEC_LAYOUT_SINGLE) && size < le16_to_cpu(layout->narrow_size))
		size = le16_to_cpu(layout->narrow_size);
	if (!has_flag(layout, SPEC_LAYOUT_SINGLE) && size % le16_to_cpu(layout->narrow_size))
		return -EINVAL;
	size = scale(layout, size, layout->narrow_size, layout->wide_size);
	return size > _IOC_SIZEMASK ? -EINVAL : (int)size;
}

/**
 * devfile_convert_number() - begin the conversion of an i386 program's ioctl
 * @spec: the file's spec
 * @conversion: its first three fields are set
 * @cmd: the caller's number, which is replaced by the 64-bit one
 *
 * Return: 1 if the ioctl's buffers can be converted, 0 if the table does not say how, or a
 * negative errno for the caller.
 */
int devfile_convert_number(const struct devfile_spec *spec, struct devfile_conversion *conversion,
			   u32 *cmd)
{
	const struct spec_compat_entry *entry;
	u32 mask, number;
	int size;

	conversion->cmd = *cmd;
	conversion->compat = find_compat(spec);
	entry = conversion->compat ? find_entry(conversion->compat, *cmd) : NULL;
	conversion->entry = entry;
	if (!entry)
		return 0;
	size = convert_size(conversion);
	if (size < 0)
		return size;

	mask = le32_to_cpu(entry->i386.mask);
	number = le32_to_cpu(entry->number) + ((*cmd & mask) - le32_to_cpu(entry->i386.first));
	*cmd = mask & SIZE_BITS ? number : (number & ~SIZE_BITS) | size << _IOC_SIZESHIFT;
	if (le16_to_cpu(entry->i386.flags) != SPEC_ENTRY_COMPAT)
		conversion->entry = NULL;
	return !!conversion->entry;
}

/* Describes the narrow form of the @wide_len bytes that the walk fetches at @site. */
void devfile_convert_find(const struct devfile_conversion *conversion, u16 site, u32 wide_len,
			  struct devfile_narrow *narrow)
{
	const struct spec_layout *layout = entry_layouts(conversion);
	u32 left = le16_to_cpu(conversion->entry->nr_layouts);

	for (; left && le16_to_cpu(layout->site) != site; left--)
		layout++;
	*narrow = (struct devfile_narrow) { .layout = left ? layout : NULL };
	if (!left)
		return;
	narrow->count = count_elements(layout, wide_len, layout->wide_size);
	narrow->len = devfile_narrow_len(narrow, wide_len);
	narrow->user_len = narrow->len;
	if (has_flag(layout, SPEC_LAYOUT_SIZED) && _IOC_SIZE(conversion->cmd) < narrow->len)
		narrow->user_len = _IOC_SIZE(conversion->cmd);
}

/* Begins the conversion of the records of a read or write, if the table says how. */
bool devfile_convert_find_records(const struct devfile_spec *spec,
				  struct devfile_conversion *conversion,
				  struct devfile_narrow *narrow)
{
	const struct spec_compat *compat = find_compat(spec);

	if (!compat || !compat->record)
		return false;
	*conversion = (struct devfile_conversion) { .compat = compat };
	*narrow = (struct devfile_narrow) {
		.layout = &spec_layouts(compat)[le16_to_cpu(compat->record) - 1],
	};
	return true;
}

static void move_fields(const struct converter *c, const struct spec_move *move)
{
	u32 width = le16_to_cpu(move->narrow_width), wide_width = le16_to_cpu(move->wide_width);
	bool is_signed = le16_to_cpu(move->flags) & SPEC_MOVE_SIGNED;
	u8 *narrow = c->narrow + le16_to_cpu(move->narrow);
	u8 *wide = c->wide + le16_to_cpu(move->wide);
	u32 left;

	for (left = le16_to_cpu(move->count); left; left--, narrow += width, wide += wide_width) {
		if (c->widening) {
			memcpy(wide, narrow, width);
			memset(wide + width, is_signed && narrow[width - 1] & 0x80 ? 0xff : 0,
			       wide_width - width);
		} else {
			memcpy(narrow, wide, width);
		}
	}
}

/* Padding becomes 0 in the wide form, and is left as it is in the narrow one. */
static void move_element(const struct converter *c)
{
	const struct spec_move *move = spec_moves(c->conversion->compat);
	u32 left;

	if (c->widening)
		memset(c->wide, 0, le16_to_cpu(c->layout->wide_size));
	move += le16_to_cpu(c->layout->first_move);
	for (left = le16_to_cpu(c->layout->nr_moves); left; left--, move++)
		if ((c->active & le16_to_cpu(move->mask)) == le16_to_cpu(move->value))
			move_fields(c, move);
}

static struct spec_view whole_view(const u8 *data, u32 len)
{
	return (struct spec_view) { .data = data, .len = len, .valid = len };
}

static int ask(struct converter *c, const struct spec_insn *insn)
{
	u32 cmd = le32_to_cpu(insn->imm), len = le16_to_cpu(insn->scale);
	const void *answer;
	int err;

	if (!c->widening || len > c->m.views[0].len)
		return -EINVAL;
	err = c->conversion->ask(c->conversion, cmd, c->wide, len, &answer);
	if (!err)
		c->m.views[1] = whole_view(answer, _IOC_SIZE(cmd));
	return err;
}

static int store(struct converter *c, const struct spec_insn *insn)
{
	u32 offset;
	int found = devfile_spec_field(&c->m, insn, insn->d, &offset);

	if (found > 0)
		memcpy(c->wide + offset, &c->m.regs[insn->a], insn->d);
	return found < 0 ? found : 0;
}

static int execute(struct converter *c, const struct spec_insn *insn)
{
	u64 *variables = c->conversion->variables;

	switch (insn->op) {
	case SPEC_OP_CHOOSE:
		c->active |= le16_to_cpu(insn->scale);
		if (c->widening)
			move_element(c);
		return 0;
	case SPEC_OP_STORE:
		return store(c, insn);
	case SPEC_OP_ASK:
		return ask(c, insn);
	case SPEC_OP_GET_VARIABLE:
		c->m.regs[insn->a] = READ_ONCE(variables[le32_to_cpu(insn->imm)]);
		return 0;
	case SPEC_OP_SET_VARIABLE:
		WRITE_ONCE(variables[le32_to_cpu(insn->imm)], c->m.regs[insn->a]);
		return 0;
	default:
		return -ENOTTY;
	}
}

static int run(struct converter *c, u32 start)
{
	const struct spec_insn *insn;
	int ret;

	if (!start)
		return 0;
	c->m.next = start;
	c->m.views[0] = whole_view(c->wide, le16_to_cpu(c->layout->wide_size));
	while ((ret = devfile_spec_advance(&c->m, &insn)) > 0) {
		ret = execute(c, insn);
		if (ret)
			break;
	}
	return ret;
}

static int convert(struct devfile_conversion *conversion, struct devfile_narrow *narrow, u8 *wide,
		   u32 wide_len, bool widening, u32 start)
{
	const struct spec_layout *layout = narrow->layout;
	u32 i, count = count_elements(layout, wide_len, layout->wide_size);
	struct converter c = {
		.m.code = spec_compat_code(conversion->compat),
		.conversion = conversion,
		.layout = layout,
		.widening = widening,
		.narrow = narrow->bytes,
		.wide = wide,
	};

	for (i = 0; i < count; i++) {
		int err;

		c.active = narrow->active ? narrow->active[i] : 0;
		if (widening)
			move_element(&c);
		err = run(&c, start);
		if (err)
			return err;
		if (!widening)
			move_element(&c);
		if (narrow->active)
			narrow->active[i] = c.active;
		c.narrow += le16_to_cpu(layout->narrow_size);
		c.wide += le16_to_cpu(layout->wide_size);
		cond_resched();
	}
	if (count && has_flag(layout, SPEC_LAYOUT_SINGLE))
		memcpy(widening ? c.wide : c.narrow, widening ? c.narrow : c.wide,
		       wide_len - le16_to_cpu(layout->wide_size));
	return 0;
}

/*
 * Fills @wide from @narrow. @wide_len comes from devfile_wide_len(). Returns 0 or a negative errno
 * for the caller.
 */
int devfile_convert_widen(struct devfile_conversion *conversion, struct devfile_narrow *narrow,
			  u8 *wide, u32 wide_len)
{
	return convert(conversion, narrow, wide, wide_len, true,
		       le16_to_cpu(narrow->layout->before));
}

/*
 * Updates the first devfile_narrow_len() bytes of @narrow from the results in @wide, and may
 * change those. Returns 0 or a negative errno for the caller.
 */
int devfile_convert_narrow(struct devfile_conversion *conversion, struct devfile_narrow *narrow,
			   u8 *wide, u32 wide_len, bool succeeded)
{
	return convert(conversion, narrow, wide, wide_len, false,
		       succeeded ? le16_to_cpu(narrow->layout->after) : 0);
}
