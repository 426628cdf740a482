// SPDX-License-Identifier: GPL-2.0
/*
 * ioctl: turns an i386 program's call into the 64-bit one. Each buffer is widened as the walk
 * fetches it, and ioctl_reply.c narrows its results as the last step.
 */
#include <linux/compat.h>
#include <linux/ioctl.h>
#include <linux/pagemap.h>

#include "../node/file.h"
#include "ioctl.h"
#include "kernel_io.h"

/* The number that the spec's table has for the current caller's @cmd. */
unsigned int devfile_compat_number(const struct devfile_spec *spec, unsigned int cmd)
{
	struct devfile_conversion conversion;

	if (devfile_caller_is_i386())
		devfile_convert_number(spec, &conversion, &cmd);
	return cmd;
}

static int devfile_compat_ask(struct devfile_conversion *conversion, u32 cmd, const void *start,
			      u32 len, const void **answer)
{
	struct devfile_ioctl *ioctl = container_of(conversion, struct devfile_ioctl, conversion);
	int ret;

	kvfree(ioctl->answer);
	ioctl->answer = kvzalloc(_IOC_SIZE(cmd), GFP_KERNEL_ACCOUNT);
	if (!ioctl->answer)
		return -ENOMEM;
	*answer = memcpy(ioctl->answer, start, len);
	ret = devfile_kernel_ioctl(ioctl->actions.file, cmd, ioctl->answer);
	return min(ret, 0);
}

/* Prepares the walk of a 32-bit caller's ioctl. Returns 0 or an errno for the caller. */
int devfile_compat_begin(struct file *file, struct devfile_ioctl *ioctl)
{
	struct devfile_file *df = file->private_data;
	int ret = 0;

	ioctl->conversion.ask = devfile_compat_ask;
	ioctl->conversion.variables = df->compat_variables;
	if (devfile_caller_is_i386() && !ioctl->walk.command)
		ret = devfile_convert_number(devfile_file_spec(file), &ioctl->conversion,
					     &ioctl->walk.cmd);
	ioctl->walk.compat = ret <= 0;
	return min(ret, 0);
}

/*
 * Fetches a range whose forms differ. An element that the caller can access only in part counts as
 * inaccessible, as it does in the kernel's own handlers, which copy whole structs.
 */
int devfile_compat_fetch(struct devfile_ioctl *ioctl, struct devfile_range *range)
{
	struct devfile_narrow *narrow = &range->narrow;
	bool is_read = range->buffer.dir & DEVFILE_DIR_IN;
	u32 len = narrow->user_len;

	narrow->bytes = kvzalloc(narrow->len, GFP_KERNEL_ACCOUNT);
	narrow->active = kvcalloc(narrow->count, sizeof(*narrow->active), GFP_KERNEL_ACCOUNT);
	if (!narrow->bytes || !narrow->active)
		return -ENOMEM;
	if (range->user && access_ok(range->user, len)) {
		u32 missing = is_read ? copy_from_user(narrow->bytes, range->user, len) :
					fault_in_safe_writeable(range->user, len);

		range->valid = devfile_wide_len(narrow, missing ? len - missing : narrow->len);
	}
	if (!is_read)
		return 0;

	range->copy = kvmalloc(range->valid, GFP_KERNEL_ACCOUNT);
	if (!range->copy)
		return -ENOMEM;
	return devfile_convert_widen(&ioctl->conversion, narrow, range->copy, range->valid);
}
