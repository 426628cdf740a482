# SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
# The timer node of all sound cards: sound/core/timer.c. Only the shim opens the forwarded node.
# Programs use the guest's own timer node, to which the shim passes the events of the forwarded
# cards' PCM timers.
spec snd_timer
shim sound
include <sound/asound.h>

match subsystem sound name timer
sharing concurrent
allow read
data bytes

# The calls that are not refused change only the caller's own instance of a timer.
queries SNDRV_TIMER_IOCTL_*

ioctl SNDRV_TIMER_IOCTL_NEXT_DEVICE: inout struct snd_timer_id
ioctl SNDRV_TIMER_IOCTL_TREAD64: in int
ioctl SNDRV_TIMER_IOCTL_SELECT: in struct snd_timer_select {
    refuse ENODEV "only PCM timers are forwarded" if id.dev_class != SNDRV_TIMER_CLASS_PCM
}
ioctl SNDRV_TIMER_IOCTL_INFO: out struct snd_timer_info

# The driver writes the struct back unchanged, so `in` is enough.
ioctl SNDRV_TIMER_IOCTL_PARAMS: in struct snd_timer_params {
    refuse EBUSY "would lock out the timer's other users" if flags & SNDRV_TIMER_PSFLG_EXCLUSIVE
}
ioctl SNDRV_TIMER_IOCTL_START: none

ioctl SNDRV_TIMER_IOCTL_PVERSION, SNDRV_TIMER_IOCTL_TREAD_OLD, SNDRV_TIMER_IOCTL_GINFO,
    SNDRV_TIMER_IOCTL_GPARAMS, SNDRV_TIMER_IOCTL_GSTATUS, SNDRV_TIMER_IOCTL_STATUS,
    SNDRV_TIMER_IOCTL_STOP, SNDRV_TIMER_IOCTL_CONTINUE, SNDRV_TIMER_IOCTL_PAUSE:
    refuse ENOTTY "the guest's own timer node answers this"
optional ioctl SNDRV_TIMER_IOCTL_CREATE, SNDRV_TIMER_IOCTL_TRIGGER:
    refuse ENOTTY "the guest's own timer node answers this"
