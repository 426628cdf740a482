// SPDX-License-Identifier: GPL-2.0
/*
 * An input device's reader: reports the real device's events to the input core, and fetches the
 * device's state when events are missing. The input core checks each event's type and code.
 */
#include <linux/input/mt.h>
#include <linux/sched/signal.h>

#include "input.h"

#define DEVFILE_INPUT_RESTART_DELAY	(HZ / 50)
/* In each period, all readers together get this much CPU time at a raised priority. */
#define DEVFILE_INPUT_BUDGET_PERIOD	(HZ / 10)
#define DEVFILE_INPUT_BUDGET_NS		(10 * NSEC_PER_MSEC)

/* The real device has applied the fuzz already, and the input core cannot be told so. */
static void devfile_input_report_axis(struct devfile_input *in, unsigned int code, s32 value)
{
	struct input_dev *dev = in->dev;

	if (code >= ABS_CNT || !test_bit(code, dev->absbit))
		return;
	WRITE_ONCE(dev->absinfo[code].fuzz, 0);
	input_report_abs(dev, code, value);
	WRITE_ONCE(dev->absinfo[code].fuzz, READ_ONCE(in->fuzz[code]));
}

static void devfile_input_report_bits(struct input_dev *dev, unsigned int type,
				      const unsigned long *declared, const unsigned long *state,
				      unsigned int count)
{
	unsigned int code;

	for_each_set_bit(code, declared, count)
		input_event(dev, type, code, state && test_bit(code, state));
}

static void devfile_input_release_keys(struct input_dev *dev)
{
	devfile_input_report_bits(dev, EV_KEY, dev->key, NULL, KEY_CNT);
}

static void devfile_input_lift_fingers(struct input_dev *dev)
{
	int slot;

	for (slot = 0; dev->mt && slot < dev->mt->num_slots; slot++) {
		input_mt_slot(dev, slot);
		input_report_abs(dev, ABS_MT_TRACKING_ID, -1);
	}
}

/* Gets the bitmap that the ioctl @cmd returns, given with a length of 0. */
static bool devfile_input_query(struct devfile_input *in, unsigned int cmd, unsigned long *bits,
				unsigned int count)
{
	cmd |= BITS_TO_LONGS(count) * sizeof(long) << _IOC_SIZESHIFT;
	return devfile_input_ioctl(in, cmd, bits) >= 0;
}

static void devfile_input_fetch_keys(struct devfile_input *in)
{
	DECLARE_BITMAP(down, KEY_CNT);

	if (test_bit(EV_KEY, in->dev->evbit) &&
	    devfile_input_query(in, EVIOCGKEY(0), down, KEY_CNT))
		devfile_input_report_bits(in->dev, EV_KEY, in->dev->keybit, down, KEY_CNT);
}

/* The identity lacks the keys that another guest had mapped away when the node appeared. */
static void devfile_input_fetch_key_codes(struct devfile_input *in)
{
	struct input_dev *dev = in->dev;
	DECLARE_BITMAP(codes, KEY_CNT);

	if (!in->nr_keys || !test_bit(EV_KEY, dev->evbit) ||
	    !devfile_input_query(in, EVIOCGBIT(EV_KEY, 0), codes, KEY_CNT))
		return;
	bitmap_and(codes, codes, in->allowed_keys, KEY_CNT);
	__clear_bit(KEY_RESERVED, codes);
	spin_lock_irq(&dev->event_lock);
	bitmap_or(dev->keybit, dev->keybit, codes, KEY_CNT);
	spin_unlock_irq(&dev->event_lock);
}

/* Whether the real device has all of the guest's changes to lights. @changes gets their count. */
static bool devfile_input_lights_are_sent(struct devfile_input *in, unsigned int *changes)
{
	bool sent;

	spin_lock_irq(&in->lock);
	*changes = in->light_changes;
	sent = in->lights_sent == in->light_changes && !in->must_send_state;
	spin_unlock_irq(&in->lock);
	return sent;
}

/* Takes over the real device's lights, unless the guest has changes that are newer. */
static void devfile_input_fetch_lights(struct devfile_input *in)
{
	DECLARE_BITMAP(lit, LED_CNT);
	unsigned int before, after;

	if (!test_bit(EV_LED, in->dev->evbit) || !devfile_input_lights_are_sent(in, &before) ||
	    !devfile_input_query(in, EVIOCGLED(0), lit, LED_CNT) ||
	    !devfile_input_lights_are_sent(in, &after) || before != after)
		return;
	WRITE_ONCE(in->reporter, current);
	devfile_input_report_bits(in->dev, EV_LED, in->dev->ledbit, lit, LED_CNT);
	WRITE_ONCE(in->reporter, NULL);
}

static void devfile_input_fetch_slots(struct devfile_input *in, unsigned int code)
{
	int slot, count = in->dev->mt->num_slots;
	s32 *values = kcalloc(1 + count, sizeof(*values), GFP_KERNEL);

	if (!values)
		return;
	values[0] = code;
	if (!devfile_input_ioctl_update(in, EVIOCGMTSLOTS((1 + count) * sizeof(*values)), values)) {
		for (slot = 0; slot < count; slot++) {
			input_mt_slot(in->dev, slot);
			devfile_input_report_axis(in, code, values[1 + slot]);
		}
	}
	kfree(values);
}

/* Also takes over the axis's range, which udev on the device's machine may have corrected. */
static void devfile_input_fetch_axis(struct devfile_input *in, unsigned int code)
{
	struct input_dev *dev = in->dev;
	struct input_absinfo axis;
	s32 value;

	if (devfile_input_read_axis(in, code, &axis))
		return;
	value = axis.value;
	spin_lock_irq(&dev->event_lock);
	if (code != ABS_MT_SLOT && !test_bit(code, in->changed_axes)) {
		axis.value = dev->absinfo[code].value;
		dev->absinfo[code] = axis;
		WRITE_ONCE(in->fuzz[code], axis.fuzz);
	}
	spin_unlock_irq(&dev->event_lock);
	if (!input_is_mt_value(code))
		devfile_input_report_axis(in, code, value);
}

static void devfile_input_fetch_axes_and_switches(struct devfile_input *in)
{
	struct input_dev *dev = in->dev;
	DECLARE_BITMAP(on, SW_CNT);
	unsigned int code;

	/* The tracking ids go first, as they begin the touches that the other values describe. */
	if (dev->mt)
		devfile_input_fetch_slots(in, ABS_MT_TRACKING_ID);
	for_each_set_bit(code, dev->absbit, ABS_CNT)
		if (dev->mt && input_is_mt_value(code) && code != ABS_MT_TRACKING_ID)
			devfile_input_fetch_slots(in, code);
	/* This includes the current slot, which further events refer to without naming it. */
	for_each_set_bit(code, dev->absbit, ABS_CNT)
		devfile_input_fetch_axis(in, code);
	if (test_bit(EV_SW, dev->evbit) && devfile_input_query(in, EVIOCGSW(0), on, SW_CNT))
		devfile_input_report_bits(dev, EV_SW, dev->swbit, on, SW_CNT);
}

/* Reports how the real device's state differs from ours. For the reader, or while there is none. */
void devfile_input_fetch_state(struct devfile_input *in)
{
	/* An inhibited device is opened again just before the input core takes its events again. */
	in->state_ignored = READ_ONCE(in->dev->inhibited);
	devfile_input_fetch_key_codes(in);
	devfile_input_fetch_keys(in);
	devfile_input_fetch_axes_and_switches(in);
	devfile_input_fetch_lights(in);
	input_sync(in->dev);
}

/*
 * The guest has got the device back. It sees no key that is down already, so the keys are not
 * fetched: that would also drop the keystrokes that are waiting to be read.
 */
static void devfile_input_arrive(struct devfile_input *in)
{
	devfile_input_release_keys(in->dev);
	devfile_input_fetch_key_codes(in);
	devfile_input_fetch_axes_and_switches(in);
	input_sync(in->dev);

	spin_lock_irq(&in->lock);
	in->must_restore = true;
	in->must_send_state = true;
	spin_unlock_irq(&in->lock);
	devfile_input_kick(in);
}

/*
 * input_event() ignores SYN_DROPPED, as other drivers lose no events, so add it to the packet
 * directly. The input core needs room for three more values.
 */
static void devfile_input_report_loss(struct input_dev *dev)
{
	spin_lock_irq(&dev->event_lock);
	if (!dev->inhibited && dev->num_vals + 3 < dev->max_vals)
		dev->vals[dev->num_vals++] = (struct input_value){ EV_SYN, SYN_DROPPED };
	spin_unlock_irq(&dev->event_lock);
}

/* The read has moved the time to the guest's CLOCK_REALTIME. It must not run backwards or ahead. */
static void devfile_input_stamp(struct devfile_input *in, const struct input_event *event)
{
	ktime_t time = (u64)event->input_event_sec * NSEC_PER_SEC +
		       (u64)event->input_event_usec * NSEC_PER_USEC - ktime_mono_to_real(0);

	in->last_time = min(max(time, in->last_time), ktime_get());
	input_set_timestamp(in->dev, in->last_time);
}

/* Reports an event other than SYN_REPORT. Returns false if it is left out. */
static bool devfile_input_report(struct devfile_input *in, const struct input_event *event)
{
	struct input_dev *dev = in->dev;

	switch (event->type) {
	case EV_SYN:
		if (event->code == SYN_MT_REPORT)
			input_mt_sync(dev);
		else if (event->code == SYN_DROPPED)
			devfile_input_report_loss(dev);
		else if (event->code == SYN_CONFIG)
			devfile_input_arrive(in);
		return true;
	case EV_ABS:
		devfile_input_report_axis(in, event->code, event->value);
		return true;
	case EV_KEY:
	case EV_REL:
	case EV_MSC:
	case EV_SW:
		input_event(dev, event->type, event->code, event->value);
		return true;
	case EV_LED:
		if (event->code >= LED_CNT || test_bit(event->code, dev->led) == !!event->value)
			return false;
		/* Someone else has set the light, or this is the late echo of an earlier write. */
		devfile_input_fetch_lights(in);
		return true;
	default:
		/* The echo of a sound, a repeat rate or an effect. */
		return false;
	}
}

/*
 * Other drivers report from interrupts, so busy programs must not delay events. But a back end that
 * floods the guest must not starve its programs either. @charged is the reader's CPU time as of its
 * last call.
 */
static void devfile_input_set_priority(u64 *charged)
{
	static DEFINE_SPINLOCK(budget_lock);
	static unsigned long period_start;
	static u64 used;
	u64 runtime = READ_ONCE(current->se.sum_exec_runtime);
	bool is_spent;

	spin_lock(&budget_lock);
	if (jiffies - period_start >= DEVFILE_INPUT_BUDGET_PERIOD) {
		period_start = jiffies;
		used = 0;
	}
	used += runtime - *charged;
	is_spent = used > DEVFILE_INPUT_BUDGET_NS;
	spin_unlock(&budget_lock);
	*charged = runtime;
	set_user_nice(current, is_spent ? 0 : MIN_NICE);
}

/* Whether @event is a SYN_CONFIG, and another follows before @end. Each costs many calls. */
static bool devfile_input_is_superseded(const struct input_event *event,
					const struct input_event *end)
{
	if (event->type != EV_SYN || event->code != SYN_CONFIG)
		return false;
	while (++event < end)
		if (event->type == EV_SYN && event->code == SYN_CONFIG)
			return true;
	return false;
}

static int devfile_input_read_events(struct devfile_input *in)
{
	bool in_packet = false, has_lost = false;
	const struct input_event *event, *end;
	loff_t position = 0;
	u64 charged = 0;
	ssize_t len;

	while (!READ_ONCE(in->stop_reading)) {
		devfile_input_set_priority(&charged);
		len = kernel_read(in->file, in->read, sizeof(in->read), &position);
		if (len == -ERESTARTSYS || len == -EINTR || len == -EAGAIN || len == -ENOMEM) {
			schedule_timeout_interruptible(DEVFILE_INPUT_RESTART_DELAY);
			continue;
		}
		/* ENOTCONN is the shim's code for a file that it may open again at once. */
		if (len <= 0 || len % sizeof(*event))
			return len < 0 && len != -ENOTCONN ? len : -EIO;
		if (in->state_ignored && !READ_ONCE(in->dev->inhibited)) {
			in->state_ignored = false;
			devfile_input_fetch_axes_and_switches(in);
		}

		end = in->read + len / sizeof(*event);
		for (event = in->read; event < end; event++) {
			if (devfile_input_is_superseded(event, end))
				continue;
			if (event->type != EV_SYN || event->code != SYN_REPORT) {
				has_lost |= event->type == EV_SYN && event->code == SYN_DROPPED;
				in_packet |= devfile_input_report(in, event);
			} else if (in_packet) {
				devfile_input_stamp(in, event);
				input_event(in->dev, EV_SYN, SYN_REPORT, event->value);
				in_packet = false;
			}
		}
		if (has_lost) {
			devfile_input_fetch_state(in);
			/* A full buffer may have left events that are older than the state. */
			has_lost = len == sizeof(in->read);
		}
		cond_resched();
	}
	return 0;
}

int devfile_input_read(void *data)
{
	struct devfile_input *in = data;
	int err;

	/* A signal from before this call is lost, but @stop_reading was set before it. */
	allow_kernel_signal(SIGKILL);
	err = devfile_input_read_events(in);

	devfile_input_lift_fingers(in->dev);
	devfile_input_release_keys(in->dev);
	input_sync(in->dev);
	WRITE_ONCE(in->read_error, err);
	devfile_input_kick(in);
	return 0;
}
