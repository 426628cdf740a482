/* SPDX-License-Identifier: GPL-2.0 */
/* Translates timestamps from the back end's clocks to the guest's. */
#ifndef _DEVFILE_CLOCK_H
#define _DEVFILE_CLOCK_H

#include <linux/ktime.h>
#include <linux/mutex.h>

#include "../spec/spec.h"

struct devfile_device;

/**
 * struct devfile_offsets - how the back end's clocks relate to the guest's
 * @known: the other fields have been measured
 * @monotonic: the guest's CLOCK_MONOTONIC minus the back end's
 * @raw: the same for CLOCK_MONOTONIC_RAW, which runs at a rate of its own
 * @realtime: the back end's CLOCK_MONOTONIC minus its CLOCK_REALTIME
 * @boottime: the back end's CLOCK_MONOTONIC minus its CLOCK_BOOTTIME
 *
 * @realtime and @boottime are applied on top of @monotonic, so that all three clocks have the
 * same measurement error.
 */
struct devfile_offsets {
	bool known;
	s64 monotonic;
	s64 raw;
	s64 realtime;
	s64 boottime;
};

/**
 * struct devfile_clocks - what a device knows of the back end's clocks
 * @lock: protects the other fields; held during a check, which is a CLOCK round trip
 * @offsets: each changes only when a check proves it wrong
 * @checked: when the last check began
 * @round_trip: how long the first sample of that check took
 * @overdue: a check has been put off until the next read; also read without @lock
 */
struct devfile_clocks {
	struct mutex lock;	/* taken with no other lock of ours held */
	struct devfile_offsets offsets;
	ktime_t checked;
	s64 round_trip;
	bool overdue;
};

/**
 * struct devfile_clock_view - the offsets for one call's results; starts zeroed
 * @sent: for a read, from devfile_clock_before_read()
 * @offsets: a copy, so that all results get the same offsets even if another caller's check
 *	changes the device's
 * @loaded: @offsets is set
 * @checked: a check has been made since the results came
 */
struct devfile_clock_view {
	ktime_t sent;
	struct devfile_offsets offsets;
	bool loaded;
	bool checked;
};

ktime_t devfile_clock_before_read(struct devfile_device *dev);
void devfile_clock_translate(struct devfile_device *dev, struct devfile_clock_view *view,
			     u64 clock, enum devfile_time_format format, void *field);

#endif /* _DEVFILE_CLOCK_H */
