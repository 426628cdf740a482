// SPDX-License-Identifier: GPL-2.0
/*
 * Gives an input device its properties: from the node's identity, and then from the real file.
 * This is also where the host's limits take effect, as the input core drops each event whose code
 * the device has not declared.
 */
#include <linux/input/mt.h>

#include "input.h"

/* The limit of input_mt_init_slots() in recent kernels. */
#define DEVFILE_INPUT_MAX_SLOTS		1024
/* The packet size that hid-input and uinput declare for a multitouch device without slots. */
#define DEVFILE_INPUT_SLOTLESS_PACKET	60

/* Parses words in hexadecimal, the highest first. Any other text counts as an empty bitmap. */
static void devfile_input_parse_bitmap(char *text, unsigned long *bits, unsigned int count)
{
	unsigned int i;
	char *space;

	bitmap_zero(bits, count);
	for (i = 0; i < BITS_TO_LONGS(count); i++) {
		space = strrchr(text, ' ');
		if (kstrtoul(space ? space + 1 : text, 16, &bits[i])) {
			bitmap_zero(bits, count);
			return;
		}
		if (!space)
			break;
		*space = '\0';
	}
	bits[BITS_TO_LONGS(count) - 1] &= BITMAP_LAST_WORD_MASK(count);
}

/* Reads what the host allows of the bitmap at @path. A host that sets no limit says nothing. */
static void devfile_input_allowed(struct devfile_input *in, const char *path, unsigned long *bits,
				  unsigned int count)
{
	char limit[VIRTIO_DEVFILE_IDENTITY_PATH_SIZE], text[DEVFILE_INPUT_TEXT_SIZE];

	snprintf(limit, sizeof(limit), VIRTIO_DEVFILE_IDENTITY_ALLOWED "%s", path);
	if (*devfile_identity_text(in->identity, limit, text, sizeof(text)))
		devfile_input_parse_bitmap(text, bits, count);
	else
		bitmap_fill(bits, count);
}

/* Reads the bitmap at @path. Returns whether the host withholds any of it. */
static bool devfile_input_bitmap(struct devfile_input *in, const char *path, unsigned long *bits,
				 unsigned int count)
{
	char text[DEVFILE_INPUT_TEXT_SIZE];
	DECLARE_BITMAP(allowed, KEY_CNT);
	bool withheld;

	devfile_input_allowed(in, path, allowed, count);
	devfile_identity_text(in->identity, path, text, sizeof(text));
	devfile_input_parse_bitmap(text, bits, count);
	withheld = !bitmap_subset(bits, allowed, count);
	bitmap_and(bits, bits, allowed, count);
	return withheld;
}

static void devfile_input_describe_codes(struct devfile_input *in)
{
	struct input_dev *dev = in->dev;
	const struct {
		const char *path;
		unsigned long *bits;
		unsigned int count;
	} bitmaps[] = {
		{ "device/properties", dev->propbit, INPUT_PROP_CNT },
		{ "device/capabilities/ev", dev->evbit, EV_CNT },
		{ "device/capabilities/key", dev->keybit, KEY_CNT },
		{ "device/capabilities/rel", dev->relbit, REL_CNT },
		{ "device/capabilities/abs", dev->absbit, ABS_CNT },
		{ "device/capabilities/msc", dev->mscbit, MSC_CNT },
		{ "device/capabilities/led", dev->ledbit, LED_CNT },
		{ "device/capabilities/snd", dev->sndbit, SND_CNT },
		{ "device/capabilities/ff", dev->ffbit, FF_CNT },
		{ "device/capabilities/sw", dev->swbit, SW_CNT },
	};
	bool withheld = false;
	unsigned int i;

	for (i = 0; i < ARRAY_SIZE(bitmaps); i++)
		withheld |= devfile_input_bitmap(in, bitmaps[i].path, bitmaps[i].bits,
						 bitmaps[i].count);
	if (withheld)
		dev_notice_ratelimited(in->identity->entry,
				       "%s: the host withholds some of its events: see --allow-input in the daemon's log\n",
				       in->identity->source);
	devfile_input_allowed(in, "device/capabilities/key", in->allowed_keys, KEY_CNT);
	/* These two type nothing, and are how a key map turns a key off. */
	__set_bit(KEY_RESERVED, in->allowed_keys);
	__set_bit(KEY_UNKNOWN, in->allowed_keys);
	/* This type would only load and bind the handler that suspends the machine. */
	__clear_bit(EV_PWR, dev->evbit);
	if (!test_bit(EV_ABS, dev->evbit))
		bitmap_zero(dev->absbit, ABS_CNT);
}

static const char *devfile_input_string(struct devfile_input *in, const char *path, char *text)
{
	devfile_identity_text(in->identity, path, text, DEVFILE_INPUT_TEXT_SIZE);
	return *text ? text : NULL;
}

/* Sets all that the identity tells. */
int devfile_input_describe(struct devfile_input *in)
{
	struct devfile_identity *identity = in->identity;
	struct input_dev *dev = in->dev;

	dev->name = devfile_input_string(in, "device/name", in->name);
	dev->phys = devfile_input_string(in, "device/phys", in->phys);
	dev->uniq = devfile_input_string(in, "device/uniq", in->uniq);
	dev->id.bustype = devfile_identity_number(identity, "device/id/bustype", 16, U16_MAX);
	dev->id.vendor = devfile_identity_number(identity, "device/id/vendor", 16, U16_MAX);
	dev->id.product = devfile_identity_number(identity, "device/id/product", 16, U16_MAX);
	dev->id.version = devfile_identity_number(identity, "device/id/version", 16, U16_MAX);
	devfile_input_describe_codes(in);
	/* The real device repeats its keys. The input core does not if a rate has been set. */
	dev->rep[REP_DELAY] = 250;
	dev->rep[REP_PERIOD] = 33;

	if (!test_bit(EV_ABS, dev->evbit))
		return 0;
	input_alloc_absinfo(dev);
	return dev->absinfo ? 0 : -ENOMEM;
}

/* Asks the real device for an axis. A range that would overflow a handler's division becomes 0. */
int devfile_input_read_axis(struct devfile_input *in, unsigned int code, struct input_absinfo *axis)
{
	s32 range;
	int err;

	memset(axis, 0, sizeof(*axis));
	err = devfile_input_ioctl_update(in, EVIOCGABS(code), axis);
	if (err < 0)
		return err;
	if (check_sub_overflow(axis->maximum, axis->minimum, &range) || range == -1) {
		axis->minimum = 0;
		axis->maximum = 0;
	}
	return 0;
}

/* sysfs shows an empty string and a missing one alike, but evdev does not. */
static void devfile_input_probe_string(struct devfile_input *in, unsigned int cmd,
				       const char **string)
{
	char first;

	if (!*string && devfile_input_ioctl(in, cmd, &first) > 0)
		*string = "";
}

static int devfile_input_probe_slots(struct devfile_input *in)
{
	struct input_absinfo axis;
	int last = 0;

	if (!test_bit(ABS_MT_SLOT, in->dev->absbit)) {
		if (test_bit(ABS_MT_POSITION_X, in->dev->absbit))
			input_set_events_per_packet(in->dev, DEVFILE_INPUT_SLOTLESS_PACKET);
		return 0;
	}
	if (in->file && !devfile_input_read_axis(in, ABS_MT_SLOT, &axis))
		last = clamp(axis.maximum, 0, DEVFILE_INPUT_MAX_SLOTS - 1);
	return input_mt_init_slots(in->dev, last + 1, 0);
}

static int devfile_input_probe_effects(struct devfile_input *in)
{
	int count = 1;

	if (!test_bit(EV_FF, in->dev->evbit))
		return 0;
	if (in->file)
		devfile_input_ioctl(in, EVIOCGEFFECTS, &count);
	return devfile_input_create_ff(in, clamp(count, 1, FF_MAX_EFFECTS));
}

/*
 * Sets what only the real file tells, or placeholders if that is not open. The host may refuse any
 * ioctl, so one that fails is no error. The axes' ranges come with the device's state.
 */
int devfile_input_probe(struct devfile_input *in)
{
	struct input_dev *dev = in->dev;
	int err, rate[REP_CNT];

	if (!in->registered) {
		err = devfile_input_probe_slots(in) ?: devfile_input_probe_effects(in);
		if (err)
			return err;
	}
	if (!in->file)
		return 0;

	devfile_input_probe_string(in, EVIOCGNAME(1), &dev->name);
	devfile_input_probe_string(in, EVIOCGPHYS(1), &dev->phys);
	devfile_input_probe_string(in, EVIOCGUNIQ(1), &dev->uniq);
	if (test_bit(EV_REP, dev->evbit) && !devfile_input_ioctl(in, EVIOCGREP, rate) &&
	    (rate[REP_DELAY] || rate[REP_PERIOD])) {
		WRITE_ONCE(dev->rep[REP_DELAY], rate[REP_DELAY]);
		WRITE_ONCE(dev->rep[REP_PERIOD], rate[REP_PERIOD]);
	}
	err = devfile_input_load_keymap(in);
	in->probed = !err;
	return err;
}
