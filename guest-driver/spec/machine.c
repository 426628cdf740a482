// SPDX-License-Identifier: GPL-2.0
/* Runs the instructions that all programs share: loads, arithmetic and jumps. */
#include <linux/bitops.h>
#include <linux/errno.h>
#include <linux/math64.h>
#include <linux/minmax.h>
#include <linux/overflow.h>

#include "machine.h"

/* Bytes past the valid ones read as 0, as for a driver that extends a short struct. */
u64 devfile_spec_view_read(const struct spec_view *view, u32 offset, u32 width)
{
	u64 value = 0;

	if (offset >= view->valid)
		return 0;
	width = min(width, view->valid - offset);
	while (width--)
		value = value << 8 | view->data[offset + width];
	return value;
}

static int get_offset(const struct spec_machine *m, const struct spec_insn *insn, u32 *offset)
{
	u64 imm = le32_to_cpu(insn->imm);

	return check_add_overflow(m->regs[insn->c], imm, offset) ? -EINVAL : 0;
}

static int load(struct spec_machine *m, const struct spec_insn *insn)
{
	u32 offset;
	u64 value;
	int err;

	err = get_offset(m, insn, &offset);
	if (err)
		return err;

	value = devfile_spec_view_read(&m->views[insn->b], offset, insn->d);
	if (insn->mode & SPEC_MODE_SIGNED)
		value = sign_extend64(value, 8 * insn->d - 1);
	m->regs[insn->a] = value;
	return 0;
}

/*
 * Finds the instruction's field. Returns 1 if it is within the valid bytes, 0 if
 * it is wholly beyond them, or a negative errno.
 */
int devfile_spec_field(const struct spec_machine *m, const struct spec_insn *insn,
		       u32 width, u32 *offset)
{
	u32 valid = m->views[insn->b].valid;
	int err = get_offset(m, insn, offset);

	if (err || *offset >= valid)
		return err;
	return valid - *offset < width ? -EFAULT : 1;
}

/* Returns false if the result is undefined or does not fit. */
static bool calculate(u8 op, u64 left, u64 right, u64 *result)
{
	switch (op) {
	case SPEC_OP_ADD:
		return !check_add_overflow(left, right, result);
	case SPEC_OP_SUB:
		return !check_sub_overflow(left, right, result);
	case SPEC_OP_MUL:
		return !check_mul_overflow(left, right, result);
	case SPEC_OP_DIV:
		if (!right)
			return false;
		*result = div64_u64(left, right);
		return true;
	case SPEC_OP_AND:
		*result = left & right;
		return true;
	case SPEC_OP_OR:
		*result = left | right;
		return true;
	case SPEC_OP_SHIFT_LEFT:
		return right < 64 && !check_mul_overflow(left, BIT_ULL(right), result);
	case SPEC_OP_SHIFT_RIGHT:
		if (right >= 64)
			return false;
		*result = left >> right;
		return true;
	case SPEC_OP_MIN:
		*result = min(left, right);
		return true;
	case SPEC_OP_MAX:
		*result = max(left, right);
		return true;
	case SPEC_OP_EQUAL:
		*result = left == right;
		return true;
	case SPEC_OP_LESS:
		*result = left < right;
		return true;
	case SPEC_OP_LESS_SIGNED:
		*result = (s64)left < (s64)right;
		return true;
	default:
		return false;
	}
}

/*
 * Runs the program up to the next instruction that the caller must execute. Returns 1 with that
 * instruction in *@next, 0 at the program's end, or a negative errno.
 */
int devfile_spec_advance(struct spec_machine *m, const struct spec_insn **next)
{
	while (m->steps++ < SPEC_MAX_STEPS) {
		const struct spec_insn *insn = &m->code[m->next++];
		u32 imm = le32_to_cpu(insn->imm);
		int err;

		switch (insn->op) {
		case SPEC_OP_END:
			return 0;
		case SPEC_OP_REFUSE:
			return -(int)imm;
		case SPEC_OP_JUMP_IF_ZERO:
			if (!m->regs[insn->b])
				m->next = imm;
			break;
		case SPEC_OP_CONST:
			m->regs[insn->a] = imm;
			break;
		case SPEC_OP_LOAD:
			err = load(m, insn);
			if (err)
				return err;
			break;
		case SPEC_OP_LENGTH:
			m->regs[insn->a] = m->views[insn->b].len;
			break;
		case SPEC_OP_ADD ... SPEC_OP_LESS_SIGNED:
			if (!calculate(insn->op, m->regs[insn->b], m->regs[insn->c],
				       &m->regs[insn->a]))
				return -EINVAL;
			break;
		default:
			*next = insn;
			return 1;
		}
	}
	return -E2BIG;
}
