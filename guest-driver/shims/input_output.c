// SPDX-License-Identifier: GPL-2.0
/* What goes to an input device: lights, sounds, the repeat rate, and force feedback. */
#include <linux/sizes.h>
#include <linux/uaccess.h>

#include "input.h"

/* The most samples of a custom waveform. The drivers that have such effects take a few hundred. */
#define DEVFILE_INPUT_MAX_SAMPLES	SZ_64K

/* The input core calls this function with interrupts off, so the control thread does the write. */
int devfile_input_event(struct input_dev *dev, unsigned int type, unsigned int code, int value)
{
	struct devfile_input *in = input_get_drvdata(dev);
	struct input_value output = { type, code, value };
	unsigned long flags;

	if (type != EV_LED && type != EV_SND && type != EV_REP && type != EV_FF)
		return 0;
	if (code >= FF_CNT || (in_task() && READ_ONCE(in->reporter) == current))
		return 0;

	spin_lock_irqsave(&in->lock, flags);
	in->light_changes += type == EV_LED;
	if (!kfifo_put(&in->outputs, output))
		in->must_send_state = true;
	spin_unlock_irqrestore(&in->lock, flags);
	devfile_input_kick(in);
	return 0;
}

/* Adds an event to the next write, and returns how many that then has. */
static unsigned int devfile_input_add_output(struct devfile_input *in, unsigned int count,
					     struct input_value output)
{
	if (output.type == EV_FF && output.code < FF_MAX_EFFECTS) {
		const struct ff_effect *effect = &in->effects[output.code].effect;

		if (!effect->type || effect->id < 0)
			return count;
		output.code = effect->id;
	}
	in->written[count] = (struct input_event){
		.type = output.type,
		.code = output.code,
		.value = output.value,
	};
	return count + 1;
}

static unsigned int devfile_input_add_state(struct devfile_input *in)
{
	struct input_dev *dev = in->dev;
	unsigned int code, count = 0;

	for_each_set_bit(code, dev->ledbit, LED_CNT)
		count = devfile_input_add_output(in, count, (struct input_value){
			EV_LED, code, test_bit(code, dev->led)
		});
	for (code = 0; test_bit(EV_REP, dev->evbit) && code < REP_CNT; code++)
		count = devfile_input_add_output(in, count, (struct input_value){
			EV_REP, code, READ_ONCE(dev->rep[code])
		});
	return count;
}

/* Takes events for one write, and returns how many. The whole state comes last, being newest. */
static unsigned int devfile_input_take_outputs(struct devfile_input *in)
{
	struct input_value output;
	unsigned int count = 0;

	lockdep_assert_held(&in->lock);
	while (count < DEVFILE_INPUT_BATCH - 1 && kfifo_get(&in->outputs, &output)) {
		if (in->file)
			count = devfile_input_add_output(in, count, output);
		else if (output.type == EV_LED || output.type == EV_REP)
			in->must_send_state = true;
	}
	if (count || !in->must_send_state || !in->file)
		return count;
	in->must_send_state = false;
	return devfile_input_add_state(in);
}

static void devfile_input_erase_real(struct devfile_input *in, struct ff_effect *effect)
{
	if (effect->type && effect->id >= 0)
		devfile_input_ioctl_value(in, EVIOCRMFF, effect->id);
	effect->id = -1;
}

/* Makes one write. Returns false if there was nothing to write. */
static bool devfile_input_write(struct devfile_input *in)
{
	unsigned int count, changes;
	loff_t position = 0;

	spin_lock_irq(&in->lock);
	count = devfile_input_take_outputs(in);
	changes = kfifo_is_empty(&in->outputs) ? in->light_changes : in->lights_sent;
	spin_unlock_irq(&in->lock);

	if (count && !in->read_only) {
		in->written[count] = (struct input_event){ .type = EV_SYN, .code = SYN_REPORT };
		kernel_write(in->file, in->written, (count + 1) * sizeof(*in->written), &position);
	}
	spin_lock_irq(&in->lock);
	in->lights_sent = changes;
	spin_unlock_irq(&in->lock);
	return count;
}

/* For the control thread. Without the real file, the events are dropped. */
void devfile_input_send_outputs(struct devfile_input *in)
{
	/* Enough for a full queue and the state. Whoever adds more has kicked the thread again. */
	unsigned int id, writes = DIV_ROUND_UP(DEVFILE_INPUT_OUTPUTS, DEVFILE_INPUT_BATCH - 1) + 1;

	while (writes-- && devfile_input_write(in))
		;
	for_each_set_bit(id, in->erased, FF_MAX_EFFECTS) {
		clear_bit(id, in->erased);
		devfile_input_erase_real(in, &in->effects[id].effect);
		kvfree(in->effects[id].samples);
		memset(&in->effects[id], 0, sizeof(in->effects[id]));
	}
}

/* Uploads an effect, and sets its id if that is -1. */
static int devfile_input_upload_real(struct devfile_input *in, struct devfile_input_effect *stored)
{
	const size_t slot = offsetof(struct ff_effect, u.periodic.custom_data);
	struct ff_effect effect = stored->effect;
	int err;

	if (!in->file || fatal_signal_pending(current))
		return -ENOTCONN;
	if (stored->samples)
		err = devfile_kernel_ioctl_nested(in->file, EVIOCSFF, &effect, slot,
						  stored->samples,
						  effect.u.periodic.custom_len * sizeof(s16));
	else
		err = devfile_input_ioctl_update(in, EVIOCSFF, &effect);
	if (err < 0)
		return err;
	if (effect.id < 0 || effect.id >= FF_MAX_EFFECTS)
		return -EIO;
	stored->effect.id = effect.id;
	return 0;
}

/* The control thread's part of EVIOCSFF. Leaves the samples that are to be freed in @request. */
int devfile_input_send_effect(struct devfile_input *in, struct devfile_input_request *request)
{
	struct devfile_input_effect *stored = &in->effects[request->arg.effect.id];
	struct devfile_input_effect new = { request->arg.effect, request->samples };
	int err;

	new.effect.id = stored->effect.type ? stored->effect.id : -1;
	err = devfile_input_upload_real(in, &new);
	if (err && !devfile_input_is_put_off(err))
		return err;
	request->samples = stored->samples;
	*stored = new;
	return 0;
}

/*
 * The engine closes the real file while the guest is in the background, which erases its effects.
 * It may also have stayed open, so erase all old ids before any of them is given out again.
 */
void devfile_input_restore_effects(struct devfile_input *in)
{
	unsigned int id;

	for (id = 0; id < FF_MAX_EFFECTS; id++)
		devfile_input_erase_real(in, &in->effects[id].effect);
	for (id = 0; id < FF_MAX_EFFECTS; id++)
		if (in->effects[id].effect.type && !test_bit(id, in->erased))
			devfile_input_upload_real(in, &in->effects[id]);
}

/* The real file has been closed. */
void devfile_input_drop_effects(struct devfile_input *in)
{
	unsigned int id;

	for (id = 0; id < FF_MAX_EFFECTS; id++)
		in->effects[id].effect.id = -1;
}

static int devfile_input_upload(struct input_dev *dev, struct ff_effect *effect,
				struct ff_effect *old)
{
	struct devfile_input_request request = { .cmd = EVIOCSFF, .arg.effect = *effect };
	struct ff_periodic_effect *periodic = &request.arg.effect.u.periodic;
	struct devfile_input *in = input_get_drvdata(dev);

	if (effect->type == FF_PERIODIC && periodic->waveform == FF_CUSTOM) {
		if (!periodic->custom_len || periodic->custom_len > DEVFILE_INPUT_MAX_SAMPLES)
			return -EINVAL;
		request.samples = vmemdup_user(periodic->custom_data,
					       periodic->custom_len * sizeof(s16));
		if (IS_ERR(request.samples))
			return PTR_ERR(request.samples);
	}
	/* No type of effect has other data there, and the back end must see no address. */
	periodic->custom_data = NULL;
	/* An earlier upload with this id may have succeeded after its caller had given up. */
	if (!old)
		set_bit(effect->id, in->erased);
	return devfile_input_ask(in, &request, DEVFILE_INPUT_ANSWER_TIMEOUT);
}

/* Cannot fail, so that the effects of a program that was killed stop too. */
static int devfile_input_erase(struct input_dev *dev, int id)
{
	struct devfile_input *in = input_get_drvdata(dev);

	set_bit(id, in->erased);
	devfile_input_settle(in);
	return 0;
}

/* Called only to stop an effect before it is erased, which the real device does by itself. */
static int devfile_input_playback(struct input_dev *dev, int id, int value)
{
	return 0;
}

int devfile_input_create_ff(struct devfile_input *in, unsigned int max_effects)
{
	struct input_dev *dev = in->dev;
	int err = input_ff_create(dev, max_effects);

	if (err)
		return err;
	dev->ff->upload = devfile_input_upload;
	dev->ff->erase = devfile_input_erase;
	dev->ff->playback = devfile_input_playback;
	/* Replace input_ff_event(): the real device checks these events itself. */
	dev->event = devfile_input_event;
	return 0;
}
