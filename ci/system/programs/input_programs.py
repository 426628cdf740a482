# SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
"""Tests input devices with libinput and python-evdev.

Devices: QEMU's usb-tablet, hid_peer.py's control, QEMU's usb-kbd, and hid_peer.py's pad and screen.
"""

import fcntl
import os
import re
import select
import struct
import subprocess

import udev_view
from common import DEVICES, ask_peer, check, outcome, run_case
from evdev import InputDevice, ff
from evdev import ecodes as e

TABLET, _, KEYBOARD, PAD, SCREEN = map(os.path.realpath, DEVICES)
INPUT_FILES = "name phys uniq properties id/bustype id/vendor id/product id/version"
EVIOCGMTSLOTS_OF_4 = 0x8014450A


def udev():
    for node in (TABLET, KEYBOARD, PAD, SCREEN):
        udev_view.show(node)
        parent = udev_view.sysfs(node) / "device"
        udev_view.show_files(parent, INPUT_FILES)
        udev_view.show_files(parent / "capabilities", "ev key rel abs msc led snd ff sw")
        # A native device's uevent also lists empty strings and bitmaps, so those are left out of
        # the comparison.
        variables = (parent / "uevent").read_text().splitlines()
        print(*sorted(line for line in variables if not re.match(r'MODALIAS=|.*=(""|0)$', line)), sep="\n")
    for node, kind in ((TABLET, "MOUSE"), (KEYBOARD, "KEYBOARD"), (PAD, "JOYSTICK"), (SCREEN, "TOUCHSCREEN")):
        check(kind, udev_view.properties(node).get(f"ID_INPUT_{kind}"), "1")
    check("links", [len(udev_view.links_by_id(node)) for node in (TABLET, KEYBOARD)], [1, 1])


def list_devices():
    entries = subprocess.check_output(["libinput", "list-devices"], text=True).split("\n\n")
    by_node = {found[1]: entry for entry in entries if (found := re.search(r"Kernel: +(\S+)", entry))}
    for node in (TABLET, KEYBOARD, SCREEN):
        print(re.sub(r"(Kernel|Group):.*\n", "", by_node[node]))
    check("libinput takes a gamepad", PAD in by_node, False)


def debug_events():
    steps = (
        ("keyboard KEY_A=1", "KEYBOARD_KEY"),
        ("keyboard KEY_A=0", "KEYBOARD_KEY"),
        ("tablet ABS_X=8192 ABS_Y=16384", "POINTER_MOTION_ABSOLUTE"),
        ("tablet BTN_LEFT=1", "POINTER_BUTTON"),
        ("tablet BTN_LEFT=0", "POINTER_BUTTON"),
        ("tablet ABS_X=0 ABS_Y=0", "POINTER_MOTION_ABSOLUTE"),
        (f"screen {finger(0, 100, 200)} BTN_TOUCH=1", "TOUCH_DOWN"),
        (f"screen {finger(1, 700, 900)}", "TOUCH_DOWN"),
        ("screen ABS_MT_POSITION_X=750", "TOUCH_MOTION"),
        (f"screen {lift(1)}", "TOUCH_UP"),
        (f"screen {lift(0)} BTN_TOUCH=0", "TOUCH_UP"),
    )
    command = ["stdbuf", "-oL", "libinput", "debug-events", "--show-keycodes", TABLET, KEYBOARD, SCREEN]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as program:
        lines = (re.match(r".event\d+ +([A-Z_]+) +(?:\d+ +)?(?:[+-][\d.]+s)?(.*)", line) for line in program.stdout)
        events = (line.groups() for line in lines if line and line[1] != "TOUCH_FRAME")

        def expect(wanted):
            kind, details = next(events)
            print(*details.split())
            check("event", kind, wanted)

        try:
            for _ in range(3):
                expect("DEVICE_ADDED")
            for packet, kind in steps:
                ask_peer("emit", packet)
                expect(kind)
        finally:
            program.terminate()


def finger(slot, x, y):
    return f"ABS_MT_SLOT={slot} ABS_MT_TRACKING_ID={slot + 10} ABS_MT_POSITION_X={x} ABS_MT_POSITION_Y={y}"


def lift(slot):
    return f"ABS_MT_SLOT={slot} ABS_MT_TRACKING_ID=-1"


def pending(device):
    events = []
    while select.select([device], [], [], 0)[0]:
        events += [(event.type, event.code, event.value) for event in device.read()]
    return events


def grab():
    holder, other = InputDevice(PAD), InputDevice(PAD)
    holder.grab()
    check("second grab", outcome(other.grab), "EBUSY")
    ask_peer("emit pad BTN_SOUTH=1")
    check("grabbed", (len(pending(holder)), len(pending(other))), (2, 0))
    holder.ungrab()
    ask_peer("emit pad BTN_SOUTH=0")
    check("released", (len(pending(holder)), len(pending(other))), (2, 2))


def leds():
    keyboard = InputDevice(KEYBOARD)
    for value, lit in ((1, [e.LED_CAPSL]), (0, [])):
        keyboard.set_led(e.LED_CAPSL, value)
        check("at the far end", ask_peer("leds keyboard"), str(lit))
        check("read back", keyboard.leds(), lit)


def rumble():
    pad = InputDevice(PAD)
    motors = ff.EffectType(ff_rumble_effect=ff.Rumble(strong_magnitude=40000, weak_magnitude=123))
    effect = pad.upload_effect(ff.Effect(e.FF_RUMBLE, -1, 0, ff.Trigger(0, 0), ff.Replay(500, 0), motors))
    check("effect", effect, 0)
    pad.write(e.EV_FF, effect, 3)
    pad.erase_effect(effect)
    check("the pad", [ask_peer("next_heard") for _ in range(3)], ["upload 40000 123", "play 3", "erase"])


def multitouch():
    screen = InputDevice(SCREEN)

    def slots(code):
        return struct.unpack("5i", fcntl.ioctl(screen.fd, EVIOCGMTSLOTS_OF_4, struct.pack("i16x", code)))[1:]

    ask_peer("emit screen", finger(2, 11, 12), finger(3, 21, 22))
    check("ids", slots(e.ABS_MT_TRACKING_ID), (-1, -1, 12, 13))
    check("positions", slots(e.ABS_MT_POSITION_X)[2:], (11, 21))
    pending(screen)
    ask_peer("emit screen", lift(2), lift(3))
    lifted = [(e.EV_ABS, *event) for slot in (2, 3) for event in ((e.ABS_MT_SLOT, slot), (e.ABS_MT_TRACKING_ID, -1))]
    check("events", pending(screen), [*lifted, (e.EV_SYN, e.SYN_REPORT, 0)])


def syn_dropped():
    ask_peer("sweep 0")
    pad = InputDevice(PAD)
    ask_peer("sweep 1000")
    events = pending(pad)
    check("within the queue", len(events) < 128, True)
    check("first", events[0], (e.EV_SYN, e.SYN_DROPPED, 0))
    check("last", events[-2], (e.EV_ABS, e.ABS_X, 1000))
    check("state", pad.absinfo(e.ABS_X).value, 1000)


run_case(globals())
