// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
/*
 * Widens one buffer of an i386 program with the guest's code, changes it as a driver might, and
 * narrows it again. common/round_trip.rs does the same in Rust, and describes the arguments.
 */
#include <errno.h>
#include <linux/ioctl.h>
#include <stdlib.h>

#include "spec/convert.h"

struct trip {
	struct devfile_conversion conversion;
	u8 salt;
	u8 *answer;
};

static void *scrambled(const void *start, u32 len, u32 size, u8 salt)
{
	u8 *bytes = memcpy(calloc(size, 1), start, len);

	for (u32 i = 0; i < size; i += 4)
		bytes[i] ^= salt;
	return bytes;
}

static int ask(struct devfile_conversion *conversion, u32 cmd, const void *start, u32 len,
	       const void **answer)
{
	struct trip *trip = (struct trip *)conversion;

	free(trip->answer);
	*answer = trip->answer = scrambled(start, len, _IOC_SIZE(cmd), trip->salt);
	return trip->salt == 7 ? -ENOENT : 0;
}

/* Returns 1 if the call is converted, 0 if it is not, or a negative errno. */
int guest_round_trip(const struct devfile_spec *spec, u32 *cmd, int site, u8 *bytes, u8 *wide,
		     u32 wide_len, u8 salt, u64 *variables)
{
	struct trip trip = { .conversion = { .ask = ask, .variables = variables }, .salt = salt };
	struct devfile_narrow narrow = {};
	int ret;

	if (site < 0) {
		ret = devfile_convert_find_records(spec, &trip.conversion, &narrow);
	} else {
		ret = devfile_convert_number(spec, &trip.conversion, cmd);
		if (ret > 0)
			devfile_convert_find(&trip.conversion, site, wide_len, &narrow);
		narrow.active = calloc(narrow.count, sizeof(*narrow.active));
	}
	narrow.bytes = bytes;
	if (narrow.layout)
		ret = devfile_convert_widen(&trip.conversion, &narrow, wide, wide_len) ?: 1;
	if (narrow.layout && ret > 0) {
		u8 *results = scrambled(wide, wide_len, wide_len, salt);

		ret = devfile_convert_narrow(&trip.conversion, &narrow, results, wide_len,
					     salt != 3) ?: 1;
		free(results);
	}
	free(narrow.active);
	free(trip.answer);
	return ret;
}
