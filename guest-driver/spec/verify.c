// SPDX-License-Identifier: GPL-2.0
/* Checks a table once, so that the walker can index without further checks. */
#include <linux/errno.h>
#include <linux/ioctl.h>
#include <linux/string.h>

#include "format.h"

/* isalnum() will not do, since the kernel's version accepts Latin-1 letters too. */
static bool is_name_char(char c)
{
	return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') ||
	       (c >= '0' && c <= '9') || c == '_' || c == '-';
}

static bool name_is_valid(const char *name)
{
	int i;

	for (i = 0; i < DEVFILE_SPEC_NAME_SIZE; i++)
		if (!is_name_char(name[i]))
			return !name[i];
	return false;
}

static bool section_is_valid(__le32 start, u32 count, size_t item_size, size_t size)
{
	u32 offset = le32_to_cpu(start);

	return offset >= sizeof(struct spec_header) && offset <= size &&
	       count <= (size - offset) / item_size;
}

static bool entry_is_valid(const struct spec_entry *entry, u32 nr_insns)
{
	return le32_to_cpu(entry->first) <= le32_to_cpu(entry->last) &&
	       le16_to_cpu(entry->start) < nr_insns;
}

static bool fetch_is_valid(const struct spec_insn *insn)
{
	return insn->d < SPEC_REGISTERS && (insn->mode & SPEC_MODE_DIR) &&
	       !(insn->mode & ~(SPEC_MODE_DIR | SPEC_MODE_ALWAYS));
}

static bool field_is_valid(const struct spec_insn *insn)
{
	return insn->a < SPEC_REGISTERS && insn->b < SPEC_VIEWS && insn->c < SPEC_REGISTERS;
}

static bool insn_is_valid(const struct spec_insn *insn, u32 nr_insns, u32 nr_kinds)
{
	u32 imm = le32_to_cpu(insn->imm);

	switch (insn->op) {
	case SPEC_OP_END:
		return true;
	case SPEC_OP_REFUSE:
		return imm >= 1 && imm <= SPEC_MAX_ERRNO;
	case SPEC_OP_JUMP_IF_ZERO:
		return insn->b < SPEC_REGISTERS && imm < nr_insns;
	case SPEC_OP_CONST:
		return insn->a < SPEC_REGISTERS;
	case SPEC_OP_LOAD:
		return field_is_valid(insn) && !(insn->mode & ~SPEC_MODE_SIGNED) &&
		       (insn->d == 1 || insn->d == 2 || insn->d == 4 || insn->d == 8);
	case SPEC_OP_LENGTH:
		return insn->a < SPEC_REGISTERS && insn->b < SPEC_VIEWS;
	case SPEC_OP_ARGUMENT:
	case SPEC_OP_EXTEND:
		return fetch_is_valid(insn);
	case SPEC_OP_FOLLOW:
		return insn->a < SPEC_VIEWS && insn->b < insn->a &&
		       insn->c < SPEC_REGISTERS && fetch_is_valid(insn);
	case SPEC_OP_ADD ... SPEC_OP_LESS_SIGNED:
		return insn->a < SPEC_REGISTERS && insn->b < SPEC_REGISTERS &&
		       insn->c < SPEC_REGISTERS;
	case SPEC_OP_DESCRIPTOR_IN:
		return field_is_valid(insn) && !(insn->mode & ~SPEC_MODE_KEYED);
	case SPEC_OP_DESCRIPTOR_OUT:
		return field_is_valid(insn) && le16_to_cpu(insn->scale) < nr_kinds;
	case SPEC_OP_KEEP:
	case SPEC_OP_PIN:
		return field_is_valid(insn) && fetch_is_valid(insn) &&
		       !(insn->mode & SPEC_MODE_ALWAYS);
	case SPEC_OP_AFTER:
		return imm && imm < nr_insns;
	case SPEC_OP_FIND:
		return field_is_valid(insn) && insn->a < SPEC_VIEWS;
	case SPEC_OP_RECALL:
		return field_is_valid(insn) && (insn->d == 4 || insn->d == 8);
	case SPEC_OP_TIMESTAMP:
		return field_is_valid(insn) && insn->mode <= DEVFILE_TIME_TIMEVAL32;
	case SPEC_OP_RENUMBER:
		return field_is_valid(insn);
	case SPEC_OP_ADOPT:
		return insn->a < SPEC_REGISTERS;
	case SPEC_OP_SYNC:
	case SPEC_OP_FORGET:
		return insn->a < SPEC_REGISTERS && insn->d < SPEC_REGISTERS;
	case SPEC_OP_GET_VARIABLE:
		return insn->a < SPEC_REGISTERS && imm < DEVFILE_SPEC_VARIABLES &&
		       (!(insn->mode & SPEC_MODE_KEYED) ||
			(insn->b < SPEC_REGISTERS && insn->c < SPEC_REGISTERS));
	case SPEC_OP_SET_VARIABLE:
		return insn->a < SPEC_REGISTERS && imm < DEVFILE_SPEC_VARIABLES;
	case SPEC_OP_STORE:
		return field_is_valid(insn) && !insn->b &&
		       (insn->d == 1 || insn->d == 2 || insn->d == 4 || insn->d == 8);
	case SPEC_OP_ASK:
		return le16_to_cpu(insn->scale) <= _IOC_SIZE(imm);
	default:
		/* Accept an unknown opcode here. The walker fails only the calls that reach it. */
		return true;
	}
}

static bool code_is_valid(const struct spec_insn *code, u32 nr_insns, u32 nr_kinds)
{
	u32 i;

	for (i = 0; i < nr_insns; i++)
		if (!insn_is_valid(&code[i], nr_insns, nr_kinds))
			return false;
	return nr_insns && code[nr_insns - 1].op == SPEC_OP_END;
}

static bool extras_are_valid(const struct spec_header *header, size_t size)
{
	struct spec_extras extras;
	u32 i, nr_kinds;

	if (le32_to_cpu(header->flags) & SPEC_HAS_EXTRAS &&
	    size < sizeof(*header) + sizeof(extras))
		return false;
	extras = spec_extras(header);

	nr_kinds = le32_to_cpu(extras.nr_kinds);
	if (nr_kinds &&
	    !section_is_valid(extras.kinds_offset, nr_kinds, DEVFILE_SPEC_NAME_SIZE, size))
		return false;
	for (i = 0; i < nr_kinds; i++)
		if (!spec_kind(header, i)[0] || !name_is_valid(spec_kind(header, i)))
			return false;
	return le32_to_cpu(extras.record_size) <= SPEC_MAX_RECORD_SIZE &&
	       le32_to_cpu(extras.mmap_start) <= le32_to_cpu(header->nr_insns) &&
	       le32_to_cpu(extras.write_start) <= le32_to_cpu(header->nr_insns) &&
	       le32_to_cpu(extras.record_start) < le32_to_cpu(header->nr_insns);
}

static bool mapping_rules_are_valid(const struct spec_header *header, size_t size)
{
	const struct spec_mapping_rules *rules = spec_mapping_rules(header);
	size_t end = sizeof(*header) + sizeof(struct spec_extras) + sizeof(*rules);

	return size >= end && le32_to_cpu(rules->cache_start) <= le32_to_cpu(header->nr_insns) &&
	       le32_to_cpu(rules->nr_sync_points) <= (size - end) / sizeof(struct spec_entry);
}

static bool sections_are_valid(const struct spec_header *header, size_t size)
{
	u32 nr_kinds = le32_to_cpu(spec_extras(header).nr_kinds);
	u32 nr_entries = le32_to_cpu(header->nr_entries);
	u32 nr_insns = le32_to_cpu(header->nr_insns);
	u32 i;

	if (!section_is_valid(header->entries_offset, nr_entries,
			      sizeof(struct spec_entry), size) ||
	    !section_is_valid(header->code_offset, nr_insns,
			      sizeof(struct spec_insn), size))
		return false;

	for (i = 0; i < nr_entries; i++)
		if (!entry_is_valid(&spec_entries(header)[i], nr_insns))
			return false;
	return code_is_valid(spec_code(header), nr_insns, nr_kinds);
}

/* Whether @count items of @width, from @start on, end within @limit. */
static bool run_is_within(__le16 start, __le16 count, u32 width, __le16 limit)
{
	return le16_to_cpu(start) + le16_to_cpu(count) * width <= le16_to_cpu(limit);
}

static bool move_is_valid(const struct spec_move *move, const struct spec_layout *layout)
{
	u32 narrow = le16_to_cpu(move->narrow_width), wide = le16_to_cpu(move->wide_width);

	return narrow && narrow <= wide &&
	       run_is_within(move->narrow, move->count, narrow, layout->narrow_size) &&
	       run_is_within(move->wide, move->count, wide, layout->wide_size);
}

static bool layout_is_valid(const struct spec_layout *layout, const struct spec_compat *compat)
{
	u32 i, first = le16_to_cpu(layout->first_move), nr_insns = le16_to_cpu(compat->nr_insns);

	if (!layout->narrow_size ||
	    le16_to_cpu(layout->narrow_size) > le16_to_cpu(layout->wide_size) ||
	    le16_to_cpu(layout->before) >= nr_insns || le16_to_cpu(layout->after) >= nr_insns ||
	    !run_is_within(layout->first_move, layout->nr_moves, 1, compat->nr_moves))
		return false;
	for (i = 0; i < le16_to_cpu(layout->nr_moves); i++)
		if (!move_is_valid(&spec_moves(compat)[first + i], layout))
			return false;
	return true;
}

static bool compat_is_valid(const struct spec_header *header, size_t size)
{
	const struct spec_compat *compat = spec_compat(header);
	u32 nr_entries = le16_to_cpu(compat->nr_entries), nr_insns = le16_to_cpu(compat->nr_insns);
	u32 nr_layouts = le16_to_cpu(compat->nr_layouts), record = le16_to_cpu(compat->record);
	const struct spec_layout *layout;
	u32 i;

	if (size < sizeof(*header) + nr_entries * sizeof(struct spec_compat_entry) +
		   nr_layouts * sizeof(*layout) +
		   le16_to_cpu(compat->nr_moves) * sizeof(struct spec_move) +
		   nr_insns * sizeof(struct spec_insn) + sizeof(*compat))
		return false;
	if (!code_is_valid(spec_compat_code(compat), nr_insns, 0) || record > nr_layouts)
		return false;
	for (i = 0; i < nr_entries; i++) {
		const struct spec_compat_entry *entry = &spec_compat_entries(compat)[i];

		if (!entry_is_valid(&entry->i386, nr_insns) ||
		    !run_is_within(entry->first_layout, entry->nr_layouts, 1, compat->nr_layouts))
			return false;
	}
	for (i = 0; i < nr_layouts; i++) {
		layout = &spec_layouts(compat)[i];
		if (!layout_is_valid(layout, compat) ||
		    (i + 1 == record && (layout->flags || layout->before || layout->after)))
			return false;
	}
	return true;
}

/**
 * devfile_spec_verify() - check a table and describe it
 * @spec: filled in on success
 * @table: the table, which must stay unchanged for as long as @spec is used
 * @size: its size
 *
 * Return: 0, -EPROTONOSUPPORT for another version of the format, or -EINVAL.
 */
int devfile_spec_verify(struct devfile_spec *spec, const void *table, size_t size)
{
	const struct spec_header *header = table;

	if (size < sizeof(*header) || le32_to_cpu(header->magic) != SPEC_MAGIC)
		return -EINVAL;
	if (le32_to_cpu(header->version) != SPEC_VERSION)
		return -EPROTONOSUPPORT;
	if (le32_to_cpu(header->size) != size || size > SPEC_MAX_SIZE)
		return -EINVAL;
	if (!header->name[0] || !name_is_valid(header->name) || !name_is_valid(header->shim))
		return -EINVAL;
	if (!extras_are_valid(header, size) || !sections_are_valid(header, size))
		return -EINVAL;
	if (le32_to_cpu(header->flags) & SPEC_HAS_COMPAT && !compat_is_valid(header, size))
		return -EINVAL;

	spec->nr_sync_points = 0;
	if (le32_to_cpu(header->flags) & SPEC_HAS_MAPPING_RULES) {
		if (!mapping_rules_are_valid(header, size))
			return -EINVAL;
		spec->nr_sync_points = le32_to_cpu(spec_mapping_rules(header)->nr_sync_points);
	}
	spec->table = table;
	memcpy(spec->name, header->name, sizeof(spec->name));
	memcpy(spec->shim, header->shim, sizeof(spec->shim));
	spec->flags = le32_to_cpu(header->flags) & SPEC_KNOWN_FLAGS;
	spec->record_size = le32_to_cpu(spec_extras(header).record_size);
	return 0;
}

bool devfile_spec_fits_this_machine(const struct devfile_spec *spec)
{
	const struct spec_header *header = (const void *)spec->table;

#ifdef CONFIG_ARM64
	return le32_to_cpu(header->flags) & SPEC_FOR_ARM64;
#else
	return !(le32_to_cpu(header->flags) & SPEC_NOT_FOR_X86_64);
#endif
}
