# SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
"""Lets a scenario use devices step by step, through the functions below.

Evaluates each line of standard input as a Python expression, and prints the value or the errno's name. Variables and
open files last from one line to the next.
"""

import fcntl
import os
import select
import struct
import sys
import termios
import threading
import time

from common import DEVICES, outcome

EVENT = struct.Struct("qqHHi")
EV_KEY, EV_ABS, EV_LED, EV_FF = 1, 3, 0x11, 0x15
EVIOCGKEY, EVIOCGRAB, EVIOCGNAME = 0x80604518, 0x40044590, 0x80404506
EVIOCGKEYCODE, EVIOCSKEYCODE, EVIOCGLED = 0x80084504, 0x40084504, 0x80014519
EVIOCREVOKE, EVIOCGBIT_KEY, EVIOCGABS_X, EVIOCSFF = 0x40044591, 0x80604521, 0x80184540, 0x40304580
FF_RUMBLE, SYN_DROPPED = 0x50, 3
KEYBOARD_PAGE = 0x70000

# For each DRM ioctl, its number and its struct's size.
DRM = {
    "flink": (0x0A, 8),
    "gem_open": (0x0B, 16),
    "add_fb": (0xAE, 28),
    "get_fb": (0xAD, 28),
    "remove_fb": (0xAF, 4),
    "create_dumb": (0xB2, 32),
}


def node(index, flags=0):
    return os.open(DEVICES[index], os.O_RDWR | os.O_NOCTTY | flags)


def press(fd, *keys):
    """Presses each key in turn. A negative code releases the key."""
    for key in keys:
        os.write(fd, EVENT.pack(0, 0, EV_KEY, abs(key), key > 0) + bytes(EVENT.size))


def keys(fd, count):
    """Waits up to a minute for each of `count` key events. Returns all that have come, in the form that press() takes.
    """
    seen = []
    while select.select([fd], [], [], 60 if len(seen) < count else 0)[0]:
        events = EVENT.iter_unpack(os.read(fd, 4096))
        seen += [code if value else -code for _, _, kind, code, value in events if kind == EV_KEY and value != 2]
    return seen


def down(fd, request=EVIOCGKEY):
    bits = int.from_bytes(fcntl.ioctl(fd, request, bytes(96)), "little")
    return [key for key in range(768) if bits >> key & 1]


def declared(fd):
    return down(fd, EVIOCGBIT_KEY)


def console():
    fd = os.open("/dev/tty1", os.O_RDWR | os.O_NOCTTY)
    termios.tcflush(fd, termios.TCIFLUSH)
    return fd


def typed(tty, wait=60):
    """Returns the next line that is typed at the console, or None."""
    return os.read(tty, 99).decode().strip() if select.select([tty], [], [], wait)[0] else None


def axis(fd):
    """Returns the value and the maximum of ABS_X."""
    return struct.unpack("i4xi12x", fcntl.ioctl(fd, EVIOCGABS_X, bytes(24)))


def move(fd, value):
    os.write(fd, EVENT.pack(0, 0, EV_ABS, 0, value) + bytes(EVENT.size))


def await_loss(fd):
    while (0, SYN_DROPPED) not in (event[2:4] for event in EVENT.iter_unpack(os.read(fd, 4096))):
        pass


def upload(fd, strength):
    """Uploads a rumble effect, and returns its id."""
    effect = fcntl.ioctl(fd, EVIOCSFF, struct.pack("Hh12xH30x", FF_RUMBLE, -1, strength))
    return struct.unpack_from("2xh", effect)[0]


def play(fd, effect):
    os.write(fd, EVENT.pack(0, 0, EV_FF, effect, 1))


def until(expression, value):
    """Waits until the expression, which is text, has this value or fails with this errno."""
    for _ in range(600):
        if (seen := outcome(eval, expression, globals())) == value:
            return
        time.sleep(0.05)
    sys.exit(f"{expression} stays {seen}")


def grab(fd):
    return fcntl.ioctl(fd, EVIOCGRAB, 1)


def keycode(fd, usage):
    return struct.unpack("II", fcntl.ioctl(fd, EVIOCGKEYCODE, struct.pack("II", KEYBOARD_PAGE + usage, 0)))[1]


def remap(fd, usage, code):
    fcntl.ioctl(fd, EVIOCSKEYCODE, struct.pack("II", KEYBOARD_PAGE + usage, code))


def light(fd, code):
    os.write(fd, EVENT.pack(0, 0, EV_LED, code, 1) + bytes(EVENT.size))


def lights(fd):
    return fcntl.ioctl(fd, EVIOCGLED, bytes(1))[0]


def reports(fd):
    """Returns the key in each report that is waiting on hid_keyboard.py's hidraw node."""
    seen = []
    while isinstance(report := outcome(os.read, fd, 8), bytes):
        seen.append(report[1])
    return seen


def name(fd):
    return fcntl.ioctl(fd, EVIOCGNAME, bytes(64)).rstrip(b"\0").decode()


def drm(fd, call, *words):
    number, size = DRM[call]
    argument = bytearray(struct.pack(f"{len(words)}I", *words).ljust(size, b"\0"))
    fcntl.ioctl(fd, 0xC0006400 | size << 16 | number, argument)
    return struct.unpack(f"{size // 4}I", argument)


def publish(fd):
    """Makes a buffer, and returns its flink name and the id of a framebuffer."""
    _, _, _, _, handle, pitch, *_ = drm(fd, "create_dumb", 64, 64, 32)
    return drm(fd, "flink", handle)[1], drm(fd, "add_fb", 0, 64, 64, pitch, 32, 24, handle)[0]


def reach(fd, flink, framebuffer):
    calls = ("gem_open", flink), ("get_fb", framebuffer)
    return [outcome(lambda call=call: drm(fd, *call) and "ok") for call in calls]


def set_line(fd):
    """Sets a rate and modem lines that both differ from those of a newly opened port."""
    settings = termios.tcgetattr(fd)
    settings[1] = settings[3] = 0
    settings[4] = settings[5] = termios.B57600
    termios.tcsetattr(fd, termios.TCSANOW, settings)
    fcntl.ioctl(fd, termios.TIOCMBIC, struct.pack("i", termios.TIOCM_DTR))


def line(fd):
    (lines,) = struct.unpack("i", fcntl.ioctl(fd, termios.TIOCMGET, bytes(4)))
    is_fast = termios.tcgetattr(fd)[4] == termios.B57600
    return is_fast, bool(lines & termios.TIOCM_DTR), bool(lines & termios.TIOCM_RTS)


class Counter(threading.Thread):
    """Writes numbered records until it is told to stop."""

    def __init__(self, fd):
        super().__init__(daemon=True)
        self.fd, self.errors, self.stopping = fd, [], threading.Event()
        self.start()

    def run(self):
        number = 0
        while not self.stopping.wait(0.05):
            number += 1
            if isinstance(result := outcome(os.write, self.fd, b"<%d>" % number), str):
                self.errors.append(result)

    def stop(self):
        self.stopping.set()
        self.join()
        return " ".join(self.errors)


for command in sys.stdin:
    print(outcome(eval, command, globals()), flush=True)
