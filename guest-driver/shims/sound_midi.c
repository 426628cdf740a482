// SPDX-License-Identifier: GPL-2.0
/*
 * Offers a card's MIDI nodes to the guest's sequencer. As for a local card, the driver for the
 * sequencer is a module of its own, devfile_seq.ko, so that PCM streams do not depend on it.
 */
#include <linux/kmod.h>

#include "sound.h"

static int devfile_midi_offer(struct devfile_card *dc, unsigned int device)
{
	struct devfile_seq_args *args;
	struct snd_seq_device *seq;
	int err;

	err = snd_seq_device_new(dc->card, device, DEVFILE_SEQ_ID, sizeof(*args), &seq);
	if (err)
		return err;
	args = SNDRV_SEQ_DEVICE_ARGPTR(seq);
	args->midi = dc->midi[device].node;
	args->control = dc->control_node;
	err = snd_device_register(dc->card, seq);
	if (err) {
		snd_device_free(dc->card, seq);
		return err;
	}
	dc->midi[device].seq = seq;
	/* ALSA does this itself only if the sequencer has been loaded. */
	if (!READ_ONCE(seq->dev.driver))
		request_module(DEVFILE_SEQ_ALIAS);
	return 0;
}

/* Offers each MIDI node for as long as both it and the control node are there. */
void devfile_midi_update(struct devfile_card *dc)
{
	unsigned int i;
	int err;

	if (!IS_ENABLED(CONFIG_SND_SEQ_MIDI_EVENT))
		return;
	guard(mutex)(&dc->devices_lock);
	for (i = 0; i < ARRAY_SIZE(dc->midi); i++) {
		bool wanted = dc->midi[i].node && dc->control_node;

		if (wanted && !dc->midi[i].seq) {
			err = devfile_midi_offer(dc, i);
			if (err)
				dev_warn(dc->midi[i].node->dev, "gets no sequencer ports: %pe\n",
					 ERR_PTR(err));
		} else if (!wanted && dc->midi[i].seq) {
			snd_device_free(dc->card, dc->midi[i].seq);
			dc->midi[i].seq = NULL;
		}
	}
}

/* Ends the sequencer's use of a node, which may be any of the card's. */
void devfile_midi_forget(struct devfile_card *dc, struct devfile_identity *node)
{
	unsigned int i;

	if (dc->control_node == node)
		dc->control_node = NULL;
	for (i = 0; i < ARRAY_SIZE(dc->midi); i++)
		if (dc->midi[i].node == node)
			dc->midi[i].node = NULL;
	devfile_midi_update(dc);
}
