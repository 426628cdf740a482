/* SPDX-License-Identifier: GPL-2.0 */
/* The device on ALSA's sequencer bus through which devfile_sound.ko offers a MIDI node. */
#ifndef _DEVFILE_SOUND_MIDI_H
#define _DEVFILE_SOUND_MIDI_H

#include <sound/core.h>
#include <sound/rawmidi.h>
#include <sound/seq_device.h>

#include "../node/identity.h"

#define DEVFILE_SEQ_ID		"seq-devfile"
/* The name under which ALSA looks for the driver. */
#define DEVFILE_SEQ_ALIAS	"snd-" DEVFILE_SEQ_ID

/**
 * struct devfile_seq_args - the device's argument; both nodes outlast the device
 * @midi: the MIDI node
 * @control: its card's control node, which describes the subdevices and selects one
 */
struct devfile_seq_args {
	struct devfile_identity *midi;
	struct devfile_identity *control;
};

#endif /* _DEVFILE_SOUND_MIDI_H */
