/* SPDX-License-Identifier: GPL-2.0 */
#ifndef _DEVFILE_CLOCK_H
#define _DEVFILE_CLOCK_H

#include <linux/ktime.h>
#include <linux/mutex.h>

#include "../spec/spec.h"

struct devfile_device;

/**
 * struct devfile_offsets - how the far side's clocks relate to ours
 * @known: the rest has been measured
 * @monotonic: our CLOCK_MONOTONIC less the far side's
 * @raw: the same for CLOCK_MONOTONIC_RAW, which runs at a rate of its own
 * @realtime: the far side's CLOCK_MONOTONIC less its CLOCK_REALTIME
 * @boottime: the same for its CLOCK_BOOTTIME
 *
 * The last two lead to @monotonic, so that three clocks share one error.
 */
struct devfile_offsets {
	bool known;
	s64 monotonic;
	s64 raw;
	s64 realtime;
	s64 boottime;
};

/**
 * struct devfile_clocks - what a binding knows of the far side's clocks
 * @lock: protects the other fields; held during a check
 * @offsets: each changes only when a check proves it wrong
 * @checked: when the last check began
 * @round_trip: how long its first sample took
 * @overdue: a check has been left to the next read; also read without @lock
 */
struct devfile_clocks {
	struct mutex lock;	/* nests inside no other */
	struct devfile_offsets offsets;
	ktime_t checked;
	s64 round_trip;
	bool overdue;
};

/**
 * struct devfile_clock_view - the offsets for one call's results; starts zeroed
 * @sent: for a read, from devfile_clock_before_read()
 * @offsets: a copy, so that another caller's check cannot split the results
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
