/* SPDX-License-Identifier: GPL-2.0 */
/* The state of a forwarded sound card, shared by the files of devfile_sound.ko. */
#ifndef _DEVFILE_SOUND_H
#define _DEVFILE_SOUND_H

#include <linux/completion.h>
#include <sound/core.h>

#include "../sysfs/shim.h"
#include "sound_midi.h"

/**
 * struct devfile_card - a forwarded card; the private data of @card
 * @link: in the list of all cards
 * @card: the guest's card
 * @origin: the virtio device that offers the card
 * @remote_number: the card's number on the device's machine
 * @users: how many nodes the card has
 * @control: overrides the cdev of the control node that @card comes with
 * @timer_node: the timer node of @origin, once there is one; holds a reference
 * @scanner: the thread that lists the card's timers, or NULL
 * @scanned: completed when @scanner has no more to do
 * @control_node: the control node, or NULL
 * @midi: each MIDI node, or NULL, and the device that offers it to the sequencer, or NULL
 * @devices_lock: protects @card's list of devices, to which @scanner also adds
 *
 * Only the shim's add() and remove(), which never run at once, change these.
 */
struct devfile_card {
	struct list_head link;
	struct snd_card *card;
	struct device *origin;
	int remote_number;
	unsigned int users;
	struct cdev *control;
	struct devfile_identity *timer_node;
	struct task_struct *scanner;
	struct completion scanned;
	struct devfile_identity *control_node;
	struct {
		struct devfile_identity *node;
		struct snd_seq_device *seq;
	} midi[SNDRV_RAWMIDI_DEVICES];
	struct mutex devices_lock;	/* never held while stopping @scanner */
};

void devfile_midi_update(struct devfile_card *dc);
void devfile_midi_forget(struct devfile_card *dc, struct devfile_identity *node);

void devfile_timers_add(struct devfile_card *dc, struct devfile_identity *timer_node);
void devfile_timers_remove(struct devfile_card *dc);

#endif /* _DEVFILE_SOUND_H */
