# SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
"""Makes input and HID devices, and plays their other end: hid_peer.py DIR [NAME]

DIR/pad and DIR/screen are a uinput gamepad and touch screen, and DIR/token is the hidraw node of a uhid device.
DIR/control is a pty that takes one command a line, as in device_peer.py.
"""

import fcntl
import os
import queue
import struct
import sys
import threading
import time
import tty
from pathlib import Path

from evdev import AbsInfo, InputDevice, UInput
from evdev import ecodes as e

UHID_OUTPUT, UHID_GET_REPORT, UHID_GET_REPORT_REPLY, UHID_CREATE2, UHID_INPUT2 = 6, 9, 10, 11, 12
UHID_SET_REPORT, UHID_SET_REPORT_REPLY = 13, 14
EVIOCGKEYCODE = 0x80084504
# A report descriptor for a vendor-defined usage page, with the 8-byte reports input 1, output 2 and
# feature 3.
DESCRIPTOR = bytes.fromhex("0600ff 0901 a101 1500 26ff00 7508 9508 850109018102 850209019102 85030901b102 c0")


def axis(maximum):
    return AbsInfo(value=0, min=0, max=maximum, fuzz=0, flat=0, resolution=10)


def make_pad(name):
    abilities = {
        e.EV_KEY: [e.BTN_SOUTH, e.BTN_EAST, e.BTN_START],
        e.EV_ABS: [(e.ABS_X, axis(9999)), (e.ABS_Y, axis(9999))],
        e.EV_FF: [e.FF_RUMBLE],
    }
    return UInput(abilities, name=f"{name} pad", vendor=0x1234, product=0x5678, max_effects=2)


def make_screen(name):
    positions = (e.ABS_X, e.ABS_Y, e.ABS_MT_POSITION_X, e.ABS_MT_POSITION_Y)
    axes = [(code, axis(1000)) for code in positions] + [(e.ABS_MT_SLOT, axis(3)), (e.ABS_MT_TRACKING_ID, axis(65535))]
    return UInput({e.EV_KEY: [e.BTN_TOUCH], e.EV_ABS: axes}, name=f"{name} screen", input_props=[e.INPUT_PROP_DIRECT])


def make_token(name):
    """Returns the uhid file and the hidraw node."""
    uhid, serial = os.open("/dev/uhid", os.O_RDWR), f"{name.split()[0]}-1"
    strings = (f"{name} token".encode(), b"here", serial.encode())
    head = struct.pack("=I128s64s64sHHIIII", UHID_CREATE2, *strings, len(DESCRIPTOR), e.BUS_USB, 0x1209, 1, 0x102, 0)
    os.write(uhid, head + DESCRIPTOR)
    while not (nodes := list(Path("/sys/devices/virtual/misc/uhid").glob("*/hidraw/*"))):
        time.sleep(0.1)
    return uhid, f"/dev/{nodes[0].name}"


class Peer:
    def __init__(self, directory, name):
        self.directory = directory
        self.heard = queue.Queue()
        self.feature = b"\x03"
        self.pad, self.screen = make_pad(name), make_screen(name)
        self.uhid, token = make_token(name)
        self.control, slave = os.openpty()
        tty.setraw(slave)
        nodes = {"pad": self.pad.device.path, "screen": self.screen.device.path, "token": token}
        for link, node in {**nodes, "control": os.ttyname(slave)}.items():
            (directory / link).symlink_to(node)

    def serve_pad(self):
        for event in self.pad.read_loop():
            if (event.type, event.code) == (e.EV_UINPUT, e.UI_FF_UPLOAD):
                upload = self.pad.begin_upload(event.value)
                rumble = upload.effect.u.ff_rumble_effect
                self.heard.put(f"upload {rumble.strong_magnitude} {rumble.weak_magnitude}")
                self.pad.end_upload(upload)
            elif (event.type, event.code) == (e.EV_UINPUT, e.UI_FF_ERASE):
                self.heard.put("erase")
                self.pad.end_erase(self.pad.begin_erase(event.value))
            elif event.type == e.EV_FF and event.value:
                self.heard.put(f"play {event.value}")

    def serve_token(self):
        while event := os.read(self.uhid, 8192):
            kind, request, number, size = struct.unpack_from("=IIBxH", event)
            if kind == UHID_GET_REPORT:
                failed = number != self.feature[0]
                head = struct.pack("=IIHH", UHID_GET_REPORT_REPLY, request, failed, len(self.feature))
                os.write(self.uhid, head + self.feature)
            elif kind == UHID_SET_REPORT:
                self.heard.put(f"feature {event[12 : 12 + size].hex()}")
                os.write(self.uhid, struct.pack("=IIH", UHID_SET_REPORT_REPLY, request, 0))
            elif kind == UHID_OUTPUT:
                (size,) = struct.unpack_from("=H", event, 4100)
                self.heard.put(f"output {event[4 : 4 + size].hex()}")

    def next_heard(self):
        return self.heard.get()

    def set_feature(self, report):
        self.feature = bytes.fromhex(report)

    def send_reports(self, *reports):
        for report in map(bytes.fromhex, reports):
            os.write(self.uhid, struct.pack("=IH", UHID_INPUT2, len(report)) + report)

    def emit(self, link, *events):
        """Sends one packet of events, each CODE=VALUE, through any input node in the directory."""
        device = InputDevice(str(self.directory / link))
        for name, value in (event.split("=") for event in events):
            device.write(e.EV_ABS if name.startswith("ABS") else e.EV_KEY, e.ecodes[name], int(value))
        device.write(e.EV_SYN, e.SYN_REPORT, 0)
        device.close()

    def sweep(self, count):
        for position in range(int(count) + 1):
            self.pad.write(e.EV_ABS, e.ABS_X, position)
            self.pad.syn()

    def leds(self, link):
        return InputDevice(str(self.directory / link)).leds()

    def repeat(self, link):
        return tuple(InputDevice(str(self.directory / link)).repeat)

    def keycode(self, link, scancode):
        with (self.directory / link).open("rb") as node:
            return struct.unpack("II", fcntl.ioctl(node, EVIOCGKEYCODE, struct.pack("II", int(scancode), 0)))[1]

    def serve(self):
        for target in (self.serve_pad, self.serve_token):
            threading.Thread(target=target, daemon=True).start()
        for line in os.fdopen(self.control, closefd=False):
            command, *arguments = line.split()
            os.write(self.control, f"{getattr(self, command)(*arguments)}\n".encode())


def main(directory, name="far"):
    peer = Peer(Path(directory), name)
    if os.fork() == 0:
        peer.serve()
    os._exit(0)


main(*sys.argv[1:])
