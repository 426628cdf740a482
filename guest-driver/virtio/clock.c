// SPDX-License-Identifier: GPL-2.0
/*
 * Translates the far side's timestamps. A round trip only bounds an offset, so
 * an offset stays as it is while it is within bounds, and intervals are exact.
 */
#include <linux/overflow.h>
#include <linux/timekeeping.h>

#include "call.h"
#include "device.h"

/* Bounds the error from a pause that no timestamp gives away. */
#define DEVFILE_CLOCK_MAX_AGE	(100 * NSEC_PER_MSEC)
/* An event counts as fresh for this many round trips, and at most for this long. */
#define DEVFILE_FRESH_TRIPS	4
#define DEVFILE_FRESH_MAX_AGE	(10 * NSEC_PER_MSEC)
/* The round trips behind a new offset. */
#define DEVFILE_CLOCK_SAMPLES	4
/* Two differences of readings up to here can be added without overflow. */
#define DEVFILE_CLOCK_MAX	(S64_MAX / 2)

struct devfile_bounds {
	s64 low;
	s64 high;
};

/* What one round trip shows; the fields are as in struct devfile_offsets. */
struct devfile_sample {
	struct devfile_bounds monotonic;
	struct devfile_bounds raw;
	s64 realtime;
	s64 boottime;
};

static int devfile_clock_sample(struct devfile_device *dev, struct devfile_sample *sample)
{
	const struct virtio_devfile_clock_reply *reply;
	s64 remote[VIRTIO_DEVFILE_CLOCKS];
	struct devfile_call *call;
	unsigned int i;
	int err;

	call = devfile_call_alloc(dev, VIRTIO_DEVFILE_OP_CLOCK, 0, sizeof(*reply));
	if (!call)
		return -ENOMEM;
	sample->raw.low = ktime_get_raw_ns();
	sample->monotonic.low = ktime_get_ns();
	err = devfile_call_run(call, DEVFILE_WAIT_KILLABLE, 0);
	sample->monotonic.high = ktime_get_ns();
	sample->raw.high = ktime_get_raw_ns();

	if (!err && devfile_call_results_len(call) < sizeof(*reply))
		err = devfile_call_malformed(call);
	reply = devfile_call_results(call);
	for (i = 0; !err && i < ARRAY_SIZE(remote); i++) {
		remote[i] = le64_to_cpu(reply->now[i]);
		if (remote[i] < 0 || remote[i] > DEVFILE_CLOCK_MAX)
			err = devfile_call_malformed(call);
	}
	devfile_call_put(call);
	if (err)
		return err;

	sample->monotonic.low -= remote[CLOCK_MONOTONIC];
	sample->monotonic.high -= remote[CLOCK_MONOTONIC];
	sample->raw.low -= remote[CLOCK_MONOTONIC_RAW];
	sample->raw.high -= remote[CLOCK_MONOTONIC_RAW];
	sample->realtime = remote[CLOCK_MONOTONIC] - remote[CLOCK_REALTIME];
	sample->boottime = remote[CLOCK_MONOTONIC] - remote[CLOCK_BOOTTIME];
	return 0;
}

static bool devfile_within(const struct devfile_bounds *bounds, s64 offset)
{
	return bounds->low <= offset && offset <= bounds->high;
}

static s64 devfile_width(const struct devfile_bounds *bounds)
{
	return bounds->high - bounds->low;
}

static s64 devfile_middle(const struct devfile_bounds *bounds)
{
	return bounds->low + devfile_width(bounds) / 2;
}

/* Whether a clock that is @error off the sample's still lands within the round trip. */
static bool devfile_tolerates(const struct devfile_sample *sample, s64 monotonic, s64 error)
{
	return sample->monotonic.low - monotonic <= error &&
	       error <= sample->monotonic.high - monotonic;
}

/* Replaces the offsets that @sample proves wrong, and returns whether there were any. */
static bool devfile_correct_offsets(struct devfile_offsets *offsets, const struct devfile_sample *sample)
{
	bool known = offsets->known, wrong = false;

	if (!known || !devfile_within(&sample->monotonic, offsets->monotonic)) {
		offsets->monotonic = devfile_middle(&sample->monotonic);
		wrong = true;
	}
	if (!known || !devfile_within(&sample->raw, offsets->raw)) {
		offsets->raw = devfile_middle(&sample->raw);
		wrong = true;
	}
	if (!known ||
	    !devfile_tolerates(sample, offsets->monotonic, offsets->realtime - sample->realtime)) {
		offsets->realtime = sample->realtime;
		wrong = true;
	}
	if (!known ||
	    !devfile_tolerates(sample, offsets->monotonic, offsets->boottime - sample->boottime)) {
		offsets->boottime = sample->boottime;
		wrong = true;
	}
	offsets->known = true;
	return wrong;
}

/* A failure leaves the offsets as they are: the caller's results must not be lost over it. */
static void devfile_clock_check(struct devfile_device *dev)
{
	struct devfile_clocks *clocks = &dev->clocks;
	struct devfile_offsets trial = clocks->offsets;
	struct devfile_sample best, next;
	ktime_t began = ktime_get();
	unsigned int i;

	lockdep_assert_held(&clocks->lock);
	WRITE_ONCE(clocks->overdue, false);
	if (devfile_clock_sample(dev, &best))
		return;
	clocks->checked = began;
	clocks->round_trip = devfile_width(&best.monotonic);
	if (!devfile_correct_offsets(&trial, &best))
		return;

	for (i = 1; i < DEVFILE_CLOCK_SAMPLES && !devfile_clock_sample(dev, &next); i++) {
		/* Bounds that do not meet have a pause between them. */
		bool apart = next.monotonic.high < best.monotonic.low ||
			     next.monotonic.low > best.monotonic.high;

		if (apart || devfile_width(&next.monotonic) < devfile_width(&best.monotonic))
			best = next;
	}
	devfile_correct_offsets(&clocks->offsets, &best);
}

/* Makes the check that an earlier read has put off, and returns the time. */
ktime_t devfile_clock_before_read(struct devfile_device *dev)
{
	struct devfile_clocks *clocks = &dev->clocks;

	if (READ_ONCE(clocks->overdue) && mutex_trylock(&clocks->lock)) {
		devfile_clock_check(dev);
		mutex_unlock(&clocks->lock);
	}
	return ktime_get();
}

/*
 * Returns the time on our clock, or @remote if it has none. *@age is how long ago
 * that was: negative if it is yet to come, and S64_MAX if there is no telling.
 */
static s64 devfile_apply_offset(const struct devfile_offsets *offsets, u64 clock, s64 remote, s64 *age)
{
	s64 offset = offsets->monotonic, base = 0, time;
	s64 now = ktime_get_ns();

	*age = S64_MAX;
	switch (clock) {
	case CLOCK_MONOTONIC:
	case CLOCK_MONOTONIC_COARSE:
		break;
	case CLOCK_MONOTONIC_RAW:
		offset = offsets->raw;
		now = ktime_get_raw_ns();
		break;
	case CLOCK_REALTIME:
	case CLOCK_REALTIME_COARSE:
		offset += offsets->realtime;
		base = ktime_mono_to_real(0);
		break;
	case CLOCK_BOOTTIME:
		offset += offsets->boottime;
		base = ktime_mono_to_any(0, TK_OFFS_BOOT);
		break;
	default:
		return remote;
	}
	if (!offsets->known || check_add_overflow(remote, offset, &time))
		return remote;
	if (check_sub_overflow(now, time, age))
		*age = S64_MAX;
	if (check_add_overflow(time, base, &time))
		return remote;
	/* What happened before we booted must not look like no time at all. */
	return max_t(s64, time, NSEC_PER_USEC);
}

/*
 * Whether a time lands within the read that has brought it, and only just now.
 * Its age bounds the offset's error, and so the step that a later check makes.
 */
static bool devfile_is_fresh(const struct devfile_clocks *clocks,
			     const struct devfile_clock_view *view, s64 age)
{
	s64 limit = min_t(s64, DEVFILE_FRESH_TRIPS * clocks->round_trip, DEVFILE_FRESH_MAX_AGE);

	return view->sent && age >= 0 && age <= min(limit, ktime_sub(ktime_get(), view->sent));
}

/* Loads the offsets for the time @remote. To load them again is to suspect them. */
static void devfile_view_load(struct devfile_device *dev, struct devfile_clock_view *view,
			      u64 clock, s64 remote)
{
	struct devfile_clocks *clocks = &dev->clocks;
	bool suspect = view->loaded;
	bool stale;
	s64 age;

	view->loaded = true;
	if (mutex_lock_killable(&clocks->lock))
		return;
	stale = ktime_sub(ktime_get(), clocks->checked) > DEVFILE_CLOCK_MAX_AGE;
	if (stale) {
		devfile_apply_offset(&clocks->offsets, clock, remote, &age);
		/* Somebody is waiting for this event, so the round trip comes after it. */
		if (devfile_is_fresh(clocks, view, age)) {
			WRITE_ONCE(clocks->overdue, true);
			stale = false;
		}
	}
	if (suspect || stale || !clocks->offsets.known) {
		devfile_clock_check(dev);
		view->checked = true;
	}
	view->offsets = clocks->offsets;
	mutex_unlock(&clocks->lock);
}

static s64 devfile_local_time(struct devfile_device *dev, struct devfile_clock_view *view, u64 clock,
			      s64 remote)
{
	s64 time, age;

	if (!view->loaded)
		devfile_view_load(dev, view, clock, remote);
	time = devfile_apply_offset(&view->offsets, clock, remote, &age);
	if (age >= 0 || view->checked)
		return time;
	/* This is how it looks when we were paused, or the far side's wall clock was set. */
	devfile_view_load(dev, view, clock, remote);
	return devfile_apply_offset(&view->offsets, clock, remote, &age);
}

/* In nanoseconds; 0 for what is not a time. */
static s64 devfile_time_join(u64 seconds, u64 fraction, u32 unit)
{
	if (seconds >= KTIME_SEC_MAX || fraction >= NSEC_PER_SEC / unit)
		return 0;
	return seconds * NSEC_PER_SEC + fraction * unit;
}

static s64 devfile_time_get(enum devfile_time_format format, const void *field)
{
	switch (format) {
	case DEVFILE_TIME_TIMEVAL:
	case DEVFILE_TIME_TIMESPEC:
		return devfile_time_join(get_unaligned_le64(field), get_unaligned_le64(field + 8),
					 format == DEVFILE_TIME_TIMEVAL ? NSEC_PER_USEC : 1);
	case DEVFILE_TIME_TIMEVAL32:
		return devfile_time_join(get_unaligned_le32(field), get_unaligned_le32(field + 4),
					 NSEC_PER_USEC);
	default:
		return get_unaligned_le64(field);
	}
}

static void devfile_time_put(enum devfile_time_format format, void *field, s64 time)
{
	s64 seconds = time / NSEC_PER_SEC, fraction = time % NSEC_PER_SEC;

	if (format != DEVFILE_TIME_TIMESPEC)
		fraction /= NSEC_PER_USEC;
	switch (format) {
	case DEVFILE_TIME_TIMEVAL:
	case DEVFILE_TIME_TIMESPEC:
		put_unaligned_le64(seconds, field);
		put_unaligned_le64(fraction, field + 8);
		break;
	case DEVFILE_TIME_TIMEVAL32:
		put_unaligned_le32(seconds, field);
		put_unaligned_le32(fraction, field + 4);
		break;
	default:
		put_unaligned_le64(time, field);
	}
}

/* Leaves 0 alone, and whatever is not a time. Cannot fail. */
void devfile_clock_translate(struct devfile_device *dev, struct devfile_clock_view *view,
			     u64 clock, enum devfile_time_format format, void *field)
{
	s64 remote = devfile_time_get(format, field);

	if (remote > 0)
		devfile_time_put(format, field, devfile_local_time(dev, view, clock, remote));
}
