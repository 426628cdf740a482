/* SPDX-License-Identifier: GPL-2.0 */
/*
 * Converts buffers between an i386 program's layout, the narrow form, and the 64-bit one, the wide
 * form. The walks and the back end see only wide forms.
 */
#ifndef _DEVFILE_SPEC_CONVERT_H
#define _DEVFILE_SPEC_CONVERT_H

#include "spec.h"

struct spec_compat;
struct spec_compat_entry;
struct spec_layout;

/**
 * struct devfile_conversion - the conversion of one ioctl, or of the records of one read or write
 * @compat: the table's conversions
 * @entry: the ioctl's entry among them
 * @cmd: the number that the caller gave
 * @ask: makes the ioctl @cmd, whose argument is plain data, with @len bytes from @start and then
 *	zeros. Points *@answer at the results, which must last until the next call or the end of
 *	the conversion. Returns 0 or a negative errno.
 * @variables: the file's variables for conversions; accessed with READ_ONCE() and WRITE_ONCE()
 *
 * The caller sets the last two, which only an ioctl's buffers need.
 */
struct devfile_conversion {
	const struct spec_compat *compat;
	const struct spec_compat_entry *entry;
	u32 cmd;
	int (*ask)(struct devfile_conversion *conversion, u32 cmd, const void *start, u32 len,
		   const void **answer);
	u64 *variables;
};

/**
 * struct devfile_narrow - the narrow form of one buffer
 * @layout: how to convert it, or NULL if both forms are the same
 * @len: its length, which is at most that of the wide form
 * @user_len: how much of it the caller has. A struct of an older version is shorter than @len.
 * @count: the number of its elements
 * @bytes: @len bytes, which the caller provides
 * @active: which members of its unions each element uses. The caller provides @count zeros, or
 *	NULL for records.
 */
struct devfile_narrow {
	const struct spec_layout *layout;
	u32 len;
	u32 user_len;
	u32 count;
	u8 *bytes;
	u16 *active;
};

int devfile_convert_number(const struct devfile_spec *spec, struct devfile_conversion *conversion,
			   u32 *cmd);
void devfile_convert_find(const struct devfile_conversion *conversion, u16 site, u32 wide_len,
			  struct devfile_narrow *narrow);
bool devfile_convert_find_records(const struct devfile_spec *spec,
				  struct devfile_conversion *conversion,
				  struct devfile_narrow *narrow);

/* Both leave out an incomplete last element. */
u32 devfile_wide_len(const struct devfile_narrow *narrow, u32 narrow_len);
u32 devfile_narrow_len(const struct devfile_narrow *narrow, u32 wide_len);

int devfile_convert_widen(struct devfile_conversion *conversion, struct devfile_narrow *narrow,
			  u8 *wide, u32 wide_len);
int devfile_convert_narrow(struct devfile_conversion *conversion, struct devfile_narrow *narrow,
			   u8 *wide, u32 wide_len, bool succeeded);

#endif /* _DEVFILE_SPEC_CONVERT_H */
