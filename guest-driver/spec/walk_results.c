// SPDX-License-Identifier: GPL-2.0
/*
 * Runs a spec's program over a call's results, or over a record that was read. The back end has
 * written those bytes. They can change which way the program goes, but cannot lead it to a buffer
 * that the first walk did not fetch.
 */
#include <linux/errno.h>
#include <linux/ioctl.h>

#include "machine.h"

static int find(struct spec_machine *m, const struct spec_insn *insn, struct devfile_after *after)
{
	u32 parent = DEVFILE_NO_PARENT, slot = 0;
	struct spec_view view = {};
	const void *data = NULL;
	int found = 1;

	if (insn->a) {
		parent = m->views[insn->b].index;
		found = devfile_spec_field(m, insn, SPEC_POINTER_SIZE, &slot);
		if (found < 0)
			return found;
	}
	if (found)
		view.len = after->bytes(after, parent, slot, &view.index, &data);
	view.data = data;
	view.valid = view.len;
	m->views[insn->a] = view;
	return 0;
}

static int act_on_field(const struct spec_machine *m, const struct spec_insn *insn,
			struct devfile_after *after, struct devfile_action *action)
{
	int found = devfile_spec_field(m, insn, action->width, &action->offset);

	action->buffer = m->views[insn->b].index;
	return found <= 0 ? found : after->act(after, action);
}

static int execute(struct spec_machine *m, const struct spec_insn *insn,
		   struct devfile_after *after)
{
	struct devfile_action action = {};

	switch (insn->op) {
	case SPEC_OP_FIND:
		return find(m, insn, after);
	case SPEC_OP_RECALL:
		action.type = DEVFILE_RECALL;
		action.width = insn->d;
		action.key = m->regs[insn->a];
		return act_on_field(m, insn, after, &action);
	case SPEC_OP_TIMESTAMP:
		action.type = DEVFILE_TIMESTAMP;
		action.format = insn->mode;
		action.width = action.format >= DEVFILE_TIME_NS ? sizeof(u64) : 2 * sizeof(s64);
		action.clock = m->regs[insn->a];
		return act_on_field(m, insn, after, &action);
	case SPEC_OP_RENUMBER:
		action.type = insn->mode & SPEC_MODE_DEVICE ? DEVFILE_DEVICE : DEVFILE_RENUMBER;
		action.width = action.type == DEVFILE_DEVICE ? 2 * sizeof(u32) : sizeof(s32);
		return act_on_field(m, insn, after, &action);
	case SPEC_OP_SYNC:
		action.type = DEVFILE_SYNC;
		action.key = m->regs[insn->a];
		action.len = m->regs[insn->d];
		return after->act(after, &action);
	case SPEC_OP_FORGET:
		action.type = DEVFILE_FORGET;
		action.key = m->regs[insn->a];
		action.last_key = m->regs[insn->d];
		return after->act(after, &action);
	case SPEC_OP_ADOPT:
		action.type = DEVFILE_ADOPT;
		action.key = m->regs[insn->a];
		return after->act(after, &action);
	case SPEC_OP_GET_VARIABLE:
		m->regs[insn->a] = after->variables[le32_to_cpu(insn->imm)];
		return 0;
	case SPEC_OP_SET_VARIABLE:
		after->variables[le32_to_cpu(insn->imm)] = m->regs[insn->a];
		action.type = DEVFILE_REMEMBER;
		action.key = m->regs[insn->a];
		return insn->mode & SPEC_MODE_KEYED ? after->act(after, &action) : 0;
	default:
		return -ENOTTY;
	}
}

static int run(struct spec_machine *m, struct devfile_after *after)
{
	const struct spec_insn *insn;
	int ret;

	while ((ret = devfile_spec_advance(m, &insn)) > 0) {
		ret = execute(m, insn, after);
		if (ret)
			break;
	}
	return ret;
}

int devfile_spec_walk_after(const struct devfile_spec *spec, const struct devfile_walk *walk,
			    struct devfile_after *after)
{
	struct spec_machine m = {
		.code = spec_code((const void *)spec->table),
		.next = walk->after,
		.regs[SPEC_REG_VALUE] = walk->wire_arg,
		.regs[SPEC_REG_SIZE] = _IOC_SIZE(walk->cmd),
	};

	return walk->after ? run(&m, after) : 0;
}

int devfile_spec_walk_read(const struct devfile_spec *spec, struct devfile_after *after)
{
	const struct spec_header *header = (const void *)spec->table;
	struct spec_machine m = {
		.code = spec_code(header),
		.next = le32_to_cpu(spec_extras(header).record_start),
	};

	return spec->record_size ? run(&m, after) : 0;
}
