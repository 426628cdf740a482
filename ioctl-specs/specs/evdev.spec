# SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
# Input event nodes: drivers/input/evdev.c.
spec evdev
shim input
include <linux/input.h>

match subsystem input name event[0-9]*
allow read, write
sharing foreground

# The file's clock id. It starts as 0, which is CLOCK_REALTIME, as in evdev itself.
variable clock
data struct input_event after { time: time clock }

# evdev_write() passes events to every handler: the console, the compositor and SysRq too.
write: refuse EPERM "would type on the host" if
    on_host && !(type in (EV_SYN, EV_LED, EV_SND, EV_REP, EV_FF))

attribute device/name, device/phys, device/uniq, device/properties
attribute device/id/bustype, device/id/vendor, device/id/product, device/id/version
attribute device/capabilities/ev, device/capabilities/key, device/capabilities/rel
attribute device/capabilities/abs, device/capabilities/msc, device/capabilities/led
attribute device/capabilities/snd, device/capabilities/ff, device/capabilities/sw

queries EVIOCGVERSION, EVIOCGID, EVIOCGNAME, EVIOCGPHYS, EVIOCGUNIQ, EVIOCGPROP, EVIOCGBIT
queries EVIOCGKEY*, EVIOCGLED, EVIOCGSND, EVIOCGSW, EVIOCGABS, EVIOCGMTSLOTS, EVIOCGREP
queries EVIOCGEFFECTS, EVIOCGMASK, EVIOCSMASK, EVIOCSCLOCKID, EVIOCREVOKE

# Identity
ioctl EVIOCGVERSION: out int
ioctl EVIOCGID: out struct input_id
ioctl EVIOCGNAME(len), EVIOCGPHYS(len), EVIOCGUNIQ(len): out bytes[len] up_to_result

# Capabilities and state
ioctl EVIOCGBIT(0..EV_MAX, len), EVIOCGPROP(len),
    EVIOCGKEY(len), EVIOCGLED(len), EVIOCGSND(len), EVIOCGSW(len):
    out bytes[len] up_to_result

# bits_to_user() rounds a bitmap up to the caller's long. These have at most 32 bits.
compat EVIOCGPROP, EVIOCGLED, EVIOCGSND, EVIOCGSW { len = min(len, 4) }
compat EVIOCGBIT { if !(cmd & EV_MAX in (EV_KEY, EV_ABS, EV_FF)) { len = min(len, 4) } }

# Older versions of the struct are shorter, and the driver fills only the fields that it knows.
ioctl EVIOCGABS(0..ABS_MAX): inout struct input_absinfo any_size
ioctl EVIOCSABS(0..ABS_MAX): in struct input_absinfo any_size

# The driver reads an axis code from the first word, whatever the length, and then writes one word
# for each slot.
ioctl EVIOCGMTSLOTS(len): inout bytes[max(len, sizeof(__u32))]

# Keys
ioctl EVIOCGREP: out unsigned int[2]
ioctl EVIOCSREP, EVIOCSKEYCODE: in unsigned int[2]
ioctl EVIOCGKEYCODE: inout unsigned int[2]
ioctl EVIOCGKEYCODE_V2: inout struct input_keymap_entry
ioctl EVIOCSKEYCODE_V2: in struct input_keymap_entry

# Force feedback
ioctl EVIOCGEFFECTS: out int
ioctl EVIOCRMFF: value
ioctl EVIOCSFF: inout struct ff_effect {
    if type == FF_PERIODIC && u.periodic.waveform == FF_CUSTOM {
        u.periodic.custom_data: in __s16[u.periodic.custom_len]
    } else {
        u: opaque
    }
}

# This open file
ioctl EVIOCGRAB, EVIOCREVOKE: value
ioctl EVIOCSCLOCKID: in int after { set clock = self }
ioctl EVIOCGMASK: in struct input_mask misdeclared { codes_ptr: inout bytes[codes_size] }
ioctl EVIOCSMASK: in struct input_mask { codes_ptr: in bytes[codes_size] }

# A guest in the background has no real file open, and so queues no events. The escape releases any
# keys that it had pressed, and hides the device's state from it.
state open reusable
on departure: escape input_events
on read: waits
on EVIOCG[!R]*, EVIOCGREP, EVIOCSCLOCKID, EVIOCSMASK: free
on EVIOCGRAB, EVIOCREVOKE: defer

on EVIOCSCLOCKID: replay
on EVIOCSMASK: replay by type
on EVIOCGRAB: replay if arg
on EVIOCGRAB: forget EVIOCGRAB if !arg
on EVIOCREVOKE: replay
