# SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
"""Tests input devices with libinput, python-evdev, and the kernel's own handlers.

Devices: QEMU's usb-tablet, hid_peer.py's control, QEMU's usb-kbd, and hid_peer.py's pad and screen.
"""

import fcntl
import itertools
import os
import re
import select
import struct
import subprocess
import termios
from pathlib import Path

import udev_view
from common import DEVICES, ask_peer, check, outcome, run_case, wait_until
from evdev import InputDevice, ff
from evdev import ecodes as e

TABLET, _, KEYBOARD, PAD, SCREEN = map(os.path.realpath, DEVICES)
INPUT_FILES = "name phys uniq properties id/bustype id/vendor id/product id/version"
EVIOCGMTSLOTS_OF_4 = 0x8014450A
EVIOCGKEYCODE, EVIOCSKEYCODE, KDGETKEYCODE, KDSETKEYCODE = 0x80084504, 0x40084504, 0x4B4C, 0x4B4D
# The scan codes of A and B on a USB keyboard.
USAGE_A, USAGE_B = 0x70004, 0x70005


def udev():
    for node in (TABLET, KEYBOARD, PAD, SCREEN):
        udev_view.show(node)
        parent = udev_view.sysfs(node) / "device"
        udev_view.show_files(parent, INPUT_FILES)
        udev_view.show_files(parent / "capabilities", "ev key rel abs msc led snd ff sw")
        print((parent / "uevent").read_text())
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


def packet(device):
    """Waits for the next events, and returns all that have come."""
    select.select([device], [], [])
    return pending(device)


def grab():
    holder, other = InputDevice(PAD), InputDevice(PAD)
    holder.grab()
    check("second grab", outcome(other.grab), "EBUSY")
    ask_peer("emit pad BTN_SOUTH=1")
    check("grabbed", (len(packet(holder)), len(pending(other))), (2, 0))
    holder.ungrab()
    ask_peer("emit pad BTN_SOUTH=0")
    check("released", (len(packet(holder)), len(pending(other))), (2, 2))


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
    packet(screen)
    check("ids", slots(e.ABS_MT_TRACKING_ID), (-1, -1, 12, 13))
    check("positions", slots(e.ABS_MT_POSITION_X)[2:], (11, 21))
    ask_peer("emit screen", lift(2), lift(3))
    lifted = [(e.EV_ABS, *event) for slot in (2, 3) for event in ((e.ABS_MT_SLOT, slot), (e.ABS_MT_TRACKING_ID, -1))]
    check("events", packet(screen), [*lifted, (e.EV_SYN, e.SYN_REPORT, 0)])


def syn_dropped():
    ask_peer("sweep 0")
    pad = InputDevice(PAD)
    ask_peer("sweep 1000")
    wait_until(lambda: pad.absinfo(e.ABS_X).value == 1000)
    events = pending(pad)
    check("within the queue", len(events) < 128, True)
    check("first", events[0], (e.EV_SYN, e.SYN_DROPPED, 0))
    check("last", events[-1], (e.EV_SYN, e.SYN_REPORT, 0))


def fuzz():
    """The driver smooths small moves. Doing that twice would give other values."""
    ask_peer("emit pad ABS_Y=0")
    pad = InputDevice(PAD)
    pad.set_absinfo(e.ABS_Y, fuzz=100)
    for raw, smoothed in ((1000, 1000), (1150, 1075), (1135, 1090)):
        ask_peer(f"emit pad ABS_Y={raw}")
        check("moved", packet(pad)[0], (e.EV_ABS, e.ABS_Y, smoothed))
    check("fuzz", pad.absinfo(e.ABS_Y).fuzz, 100)
    pad.set_absinfo(e.ABS_Y, fuzz=0)


def autorepeat():
    keyboard = InputDevice(KEYBOARD)
    before, keyboard.repeat = keyboard.repeat, (100, 100)
    check("at the far end", ask_peer("repeat keyboard"), "(100, 100)")
    ask_peer("emit keyboard KEY_LEFTSHIFT=1")
    repeats = (event.timestamp() for event in keyboard.read_loop() if (event.type, event.value) == (e.EV_KEY, 2))
    times = list(itertools.islice(repeats, 7))
    ask_peer("emit keyboard KEY_LEFTSHIFT=0")
    keyboard.repeat = before
    # No timer fires early, and two of them would give seven repeats in 0.3 s.
    check("one timer", times[-1] - times[0] > 0.45, True)


def tap(*keys):
    for key, value in itertools.product(keys, (1, 0)):
        ask_peer(f"emit keyboard KEY_{key}={value}")


def beside(node, pattern):
    """The one entry in the sysfs directory of a node's input device that fits the pattern."""
    (found,) = (udev_view.sysfs(node) / "device").glob(pattern)
    return found


def console():
    tty = os.open("/dev/tty1", os.O_RDWR | os.O_NOCTTY)
    termios.tcflush(tty, termios.TCIFLUSH)
    light = Path("/sys/class/leds", beside(KEYBOARD, "*::capslock").name, "brightness")
    tap("H", "CAPSLOCK", "I", "ENTER")
    check("typed", os.read(tty, 99), b"hI\n")
    wait_until(lambda: ask_peer("leds keyboard") == str([e.LED_CAPSL]))
    check("light", light.read_text(), "1\n")

    holder = InputDevice(KEYBOARD)
    holder.grab()
    tap("X")
    wait_until(lambda: (e.EV_KEY, e.KEY_X, 0) in packet(holder))
    holder.ungrab()
    tap("CAPSLOCK", "O", "ENTER")
    check("typed without the grab", os.read(tty, 99), b"o\n")
    wait_until(lambda: ask_peer("leds keyboard") == "[]")

    for value, lit in (("1", [e.LED_COMPOSE]), ("0", [])):
        (beside(KEYBOARD, "*::compose") / "brightness").write_text(value)
        wait_until(lambda lit=lit: ask_peer("leds keyboard") == str(lit))


def joystick_and_mouse():
    subprocess.run(["modprobe", "-a", "joydev", "mousedev"], check=True)
    ask_peer("emit pad ABS_X=9999 ABS_Y=0")
    stick = os.open(f"/dev/input/{beside(PAD, 'js*').name}", os.O_RDONLY)
    print("at first:", [struct.unpack("4xhBB", os.read(stick, 8)) for _ in range(5)])
    ask_peer("emit pad BTN_EAST=1 BTN_EAST=0 ABS_X=2500")
    print("then:", [struct.unpack("4xhBB", os.read(stick, 8)) for _ in range(3)])

    mouse = os.open(f"/dev/input/{beside(TABLET, 'mouse*').name}", os.O_RDONLY)
    for value in (1, 0):
        ask_peer(f"emit tablet BTN_LEFT={value}")
        check("left button", os.read(mouse, 3)[0] & 1, value)

    entries = Path("/proc/bus/input/devices").read_text(encoding="utf-8").split("\n\n")
    for node in (TABLET, KEYBOARD, PAD, SCREEN):
        (entry,) = (it for it in entries if f"{Path(node).name} " in it)
        handlers = re.search(r"Handlers=(.*)", entry)[1].split()
        print(re.sub(r"[SH]: .*\n", "", entry), sorted(name.rstrip("0123456789") for name in handlers))


def remap():
    keyboard, tty = InputDevice(KEYBOARD), os.open("/dev/tty1", os.O_RDWR | os.O_NOCTTY)

    def call(fd, request, usage, code=0):
        return struct.unpack("II", fcntl.ioctl(fd, request, struct.pack("II", usage, code)))[1]

    # An entry of udev's hardware database sets the same variable.
    rule = Path("/run/udev/rules.d/99-remap.rules")
    rule.parent.mkdir(exist_ok=True)
    rule.write_text(f'ENV{{KEYBOARD_KEY_{USAGE_A:x}}}="prog1"\nIMPORT{{builtin}}="keyboard"\n', encoding="ascii")
    subprocess.run(f"udevadm control --reload; udevadm trigger --settle {KEYBOARD}", shell=True, check=True)
    rule.unlink()
    subprocess.run(["udevadm", "control", "--reload"], check=True)
    check("by udev", call(keyboard.fd, EVIOCGKEYCODE, USAGE_A), e.KEY_PROG1)
    check("declared", {e.KEY_A, e.KEY_PROG1} & set(InputDevice(KEYBOARD).capabilities()[e.EV_KEY]), {e.KEY_PROG1})
    tap("PROG1")
    check("sent", packet(keyboard)[0], (e.EV_KEY, e.KEY_PROG1, 1))
    call(keyboard.fd, EVIOCSKEYCODE, USAGE_A, e.KEY_A)
    check("unknown scan code", outcome(call, keyboard.fd, EVIOCSKEYCODE, 0x123456, e.KEY_A), "EINVAL")

    for code in (e.KEY_Z, e.KEY_B):
        call(tty, KDSETKEYCODE, USAGE_B, code)
        check("by the console", call(tty, KDGETKEYCODE, USAGE_B), code)
        wait_until(lambda code=code: ask_peer("keycode keyboard", USAGE_B) == str(code))


run_case(globals())
