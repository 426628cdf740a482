# SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
# MIDI 1.0 byte streams: sound/core/rawmidi.c.
spec snd_rawmidi
shim sound
include <sound/asound.h>

match subsystem sound name midiC[0-9]*
allow read, write, same_thread
data bytes

attribute device/id
related subsystem/timer, device/controlC*, device/pcmC*p

queries SNDRV_RAWMIDI_IOCTL_*PVERSION, SNDRV_RAWMIDI_IOCTL_INFO, SNDRV_RAWMIDI_IOCTL_STATUS

# alsa-lib needs this to read. It sets up the input's buffer and framing, as any reader may.
queries SNDRV_RAWMIDI_IOCTL_PARAMS

ioctl SNDRV_RAWMIDI_IOCTL_PVERSION: out int
ioctl SNDRV_RAWMIDI_IOCTL_USER_PVERSION, SNDRV_RAWMIDI_IOCTL_DROP, SNDRV_RAWMIDI_IOCTL_DRAIN: in int
ioctl SNDRV_RAWMIDI_IOCTL_INFO: inout struct snd_rawmidi_info misdeclared after { card: number }
ioctl SNDRV_RAWMIDI_IOCTL_PARAMS: inout struct snd_rawmidi_params

# The driver leaves `tstamp` 0.
ioctl SNDRV_RAWMIDI_IOCTL_STATUS: inout struct snd_rawmidi_status

optional ioctl SNDRV_UMP_IOCTL_ENDPOINT_INFO, SNDRV_UMP_IOCTL_BLOCK_INFO:
    refuse ENOTTY "MIDI 2.0 nodes are not forwarded"
