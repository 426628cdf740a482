// SPDX-License-Identifier: GPL-2.0
/*
 * Translates the back end's timestamps to the guest's clocks. One round trip gives only a lower
 * and an upper bound for the offset between two clocks. An offset is changed only when it falls
 * outside those bounds, so that intervals between timestamps stay exact.
 */
#include <linux/overflow.h>
#include <linux/timekeeping.h>

#include "call.h"
#include "device.h"

/*
 * Older offsets are checked again. This limits the error from a VM pause that no timestamp
 * reveals.
 */
#define DEVFILE_CLOCK_MAX_AGE	(100 * NSEC_PER_MSEC)
/* An event counts as fresh for this many round trips, and at most for this long. */
#define DEVFILE_FRESH_TRIPS	4
#define DEVFILE_FRESH_MAX_AGE	(10 * NSEC_PER_MSEC)
/* How many round trips are sampled to choose a new offset. */
#define DEVFILE_CLOCK_SAMPLES	4
/* The largest clock reading accepted, so that two differences can be added without overflow. */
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

/*
 * Whether an offset that differs from the sample's by @error still gives a time within the round
 * trip.
 */
static bool devfile_tolerates(const struct devfile_sample *sample, s64 monotonic, s64 error)
{
	return sample->monotonic.low - monotonic <= error &&
	       error <= sample->monotonic.high - monotonic;
}

/* Replaces the offsets that @sample proves wrong, and returns whether there were any. */
static bool devfile_correct_offsets(struct devfile_offsets *offsets,
				    const struct devfile_sample *sample)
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

/*
 * Samples the back end's clocks and corrects the offsets. A failed sample leaves the offsets
 * unchanged and is not reported, so that the caller does not lose its results.
 */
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
		/* Two samples whose ranges do not overlap mean that a VM was paused in between. */
		bool apart = next.monotonic.high < best.monotonic.low ||
			     next.monotonic.low > best.monotonic.high;

		if (apart || devfile_width(&next.monotonic) < devfile_width(&best.monotonic))
			best = next;
	}
	devfile_correct_offsets(&clocks->offsets, &best);
}

/* Makes the check that an earlier read has put off, if any. Returns the current time. */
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
 * Returns the time @remote on the guest's clock, or unchanged if it cannot be translated. *@age
 * gets how long ago that time was: negative if in the future, and S64_MAX if unknown.
 */
static s64 devfile_apply_offset(const struct devfile_offsets *offsets, u64 clock, s64 remote,
				s64 *age)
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
	/* Keep a time from before the guest booted positive, since 0 means "no timestamp". */
	return max_t(s64, time, NSEC_PER_USEC);
}

/*
 * Whether a timestamp is very recent, and later than the start of the read that returned it. Its
 * age then bounds the offset's error, and so the correction that a later check can make.
 */
static bool devfile_is_fresh(const struct devfile_clocks *clocks,
			     const struct devfile_clock_view *view, s64 age)
{
	s64 limit = min_t(s64, DEVFILE_FRESH_TRIPS * clocks->round_trip, DEVFILE_FRESH_MAX_AGE);

	return view->sent && age >= 0 && age <= min(limit, ktime_sub(ktime_get(), view->sent));
}

/*
 * Copies the offsets into @view to translate @remote, checking them first if they are old. A
 * second load of one view means that the offsets gave a time in the future, and forces a check.
 */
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
		/* A program is waiting for this event, so put the check off until its next read. */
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

static s64 devfile_local_time(struct devfile_device *dev, struct devfile_clock_view *view,
			      u64 clock,
			      s64 remote)
{
	s64 time, age;

	if (!view->loaded)
		devfile_view_load(dev, view, clock, remote);
	time = devfile_apply_offset(&view->offsets, clock, remote, &age);
	if (age >= 0 || view->checked)
		return time;
	/*
	 * A time in the future means that the guest was paused, or the back end's wall clock was
	 * set.
	 */
	devfile_view_load(dev, view, clock, remote);
	return devfile_apply_offset(&view->offsets, clock, remote, &age);
}

/* Returns nanoseconds, or 0 if the fields are not a valid time. */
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

/* Translates a timestamp field in place. Leaves 0 and invalid times unchanged. Cannot fail. */
void devfile_clock_translate(struct devfile_device *dev, struct devfile_clock_view *view,
			     u64 clock, enum devfile_time_format format, void *field)
{
	s64 remote = devfile_time_get(format, field);

	if (remote > 0)
		devfile_time_put(format, field, devfile_local_time(dev, view, clock, remote));
}
