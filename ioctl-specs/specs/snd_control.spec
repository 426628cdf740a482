# SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
# A sound card's control node: sound/core/control.c.
spec snd_control
shim sound
include <sound/asound.h>

match subsystem sound name controlC[0-9]*
sharing concurrent

# snd_ctl_get_preferred_subdevice() looks for a control file that the same thread has opened.
allow read, same_thread
data struct snd_ctl_event

attribute device/id, dev

# The timer node comes first, so that a PCM node's timers exist by the time that the node appears.
related subsystem/timer, device/pcmC*, device/midiC*

queries SNDRV_CTL_IOCTL_PVERSION, SNDRV_CTL_IOCTL_*_INFO, SNDRV_CTL_IOCTL_*_NEXT_DEVICE
queries SNDRV_CTL_IOCTL_ELEM_LIST, SNDRV_CTL_IOCTL_*_READ, SNDRV_CTL_IOCTL_SUBSCRIBE_EVENTS
queries SNDRV_CTL_IOCTL_*_PREFER_SUBDEVICE

# The card
ioctl SNDRV_CTL_IOCTL_PVERSION, SNDRV_CTL_IOCTL_POWER_STATE: out int
ioctl SNDRV_CTL_IOCTL_CARD_INFO: out struct snd_ctl_card_info after { card: number }
ioctl SNDRV_CTL_IOCTL_SUBSCRIBE_EVENTS, SNDRV_CTL_IOCTL_POWER: inout int

# Elements
ioctl SNDRV_CTL_IOCTL_ELEM_LIST: inout struct snd_ctl_elem_list {
    pids: inout struct snd_ctl_elem_id[space]
}
ioctl SNDRV_CTL_IOCTL_ELEM_INFO: inout struct snd_ctl_elem_info
ioctl SNDRV_CTL_IOCTL_ELEM_LOCK, SNDRV_CTL_IOCTL_ELEM_UNLOCK: in struct snd_ctl_elem_id

# The pointers among the values are obsolete, and no kernel since 2.6.25 follows them.
ioctl SNDRV_CTL_IOCTL_ELEM_READ, SNDRV_CTL_IOCTL_ELEM_WRITE:
    inout struct snd_ctl_elem_value { value: opaque }

# Elements that the caller adds, such as softvol's
ioctl SNDRV_CTL_IOCTL_ELEM_ADD, SNDRV_CTL_IOCTL_ELEM_REPLACE: inout struct snd_ctl_elem_info {
    if type == SNDRV_CTL_ELEM_TYPE_ENUMERATED {
        # The header does not name this limit of snd_ctl_elem_init_enum_names().
        refuse EINVAL "the names are too long" if value.enumerated.names_length > 0x10000
        value.enumerated.names_ptr: in bytes[value.enumerated.names_length]
    }
}
ioctl SNDRV_CTL_IOCTL_ELEM_REMOVE: inout struct snd_ctl_elem_id

# Two types of element have longs. A value does not state its type, so look that up, as
# control_compat.c does.
rules longs {
    if type in (SNDRV_CTL_ELEM_TYPE_BOOLEAN, SNDRV_CTL_ELEM_TYPE_INTEGER) { value.integer: active }
}
compat SNDRV_CTL_IOCTL_ELEM_INFO after { use longs }
compat SNDRV_CTL_IOCTL_ELEM_ADD, SNDRV_CTL_IOCTL_ELEM_REPLACE { use longs }
compat SNDRV_CTL_IOCTL_ELEM_READ, SNDRV_CTL_IOCTL_ELEM_WRITE {
    let type = ask(SNDRV_CTL_IOCTL_ELEM_INFO, id, type)
    use longs
}

# Decibel scales, channel maps and the like
ioctl SNDRV_CTL_IOCTL_TLV_READ, SNDRV_CTL_IOCTL_TLV_WRITE, SNDRV_CTL_IOCTL_TLV_COMMAND:
    inout struct snd_ctl_tlv { tlv: inout bytes[length] }

# The card's other nodes
ioctl SNDRV_CTL_IOCTL_PCM_NEXT_DEVICE: inout int misdeclared
ioctl SNDRV_CTL_IOCTL_RAWMIDI_NEXT_DEVICE, SNDRV_CTL_IOCTL_HWDEP_NEXT_DEVICE: inout int
ioctl SNDRV_CTL_IOCTL_PCM_PREFER_SUBDEVICE, SNDRV_CTL_IOCTL_RAWMIDI_PREFER_SUBDEVICE: in int
ioctl SNDRV_CTL_IOCTL_PCM_INFO: inout struct snd_pcm_info after { card: number }
ioctl SNDRV_CTL_IOCTL_RAWMIDI_INFO: inout struct snd_rawmidi_info after { card: number }
ioctl SNDRV_CTL_IOCTL_HWDEP_INFO: inout struct snd_hwdep_info misdeclared after { card: number }
optional ioctl SNDRV_CTL_IOCTL_UMP_NEXT_DEVICE, SNDRV_CTL_IOCTL_UMP_ENDPOINT_INFO,
    SNDRV_CTL_IOCTL_UMP_BLOCK_INFO: refuse ENOTTY "MIDI 2.0 nodes are not forwarded"
