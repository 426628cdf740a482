# SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
"""Tests the UVC controls of the camera that webcam.py emulates, which is the first device."""

import os
import struct
import sys
import zlib

import udev_view
from common import DEVICES, buffer, check, holding, peek, run_case, syscall
from v4l2 import v4l2_ctl

CTRL_MAP, CTRL_QUERY = 0xC0607520, 0xC0107521
G_CTRL, S_CTRL, QUERYMENU, S_EXT_CTRLS = 0xC008561B, 0xC008561C, 0xC02C5625, 0xC0205648
SET_CUR, GET_CUR, GET_LEN = 0x01, 0x81, 0x85
EXTENSION, INTEGER, MENU, UNSIGNED = 3, 1, 3, 2
IDS = {"brightness": 0x00980900, "mode": 0x009A0901, "exposure": 0x009A0902}

fd = os.open(DEVICES[0], os.O_RDWR)


def query(request, data, size=2, unit=EXTENSION):
    return syscall("ioctl", fd, CTRL_QUERY, holding(struct.pack("BBBHP", unit, 1, request, size, data)))


def map_control(control, offset, kind, menu=0, count=0):
    """Makes one byte of the vendor's control a V4L2 control."""
    fields = control, b"mapped", b"a vendor's unit.", 1, 8, offset, kind, UNSIGNED, menu, count
    return syscall("ioctl", fd, CTRL_MAP, holding(struct.pack("I32s16sBBBIIPI20x", *fields)))


def get(control):
    argument = holding(struct.pack("Ii", control, 0))
    return syscall("ioctl", fd, G_CTRL, argument) or struct.unpack("4xi", peek(argument, 8))[0]


def vendor_controls():
    """The mappings last until the camera is unplugged."""
    data = buffer(2)
    check("length", (query(GET_LEN, data), peek(data, 2)), (0, b"\2\0"))
    check("set", query(SET_CUR, holding(b"\x09\x05")), 0)
    check("get", (query(GET_CUR, data), peek(data, 2)), (0, b"\x09\x05"))
    check("another size", query(GET_CUR, data, size=1), "ENOBUFS")
    check("another unit", query(GET_CUR, data, unit=9), "ENOENT")
    check("bad addresses", [query(GET_CUR, buffer(1)), query(SET_CUR, 0)], ["EFAULT", "EFAULT"])

    number, choice = 0x0A046D01, 0x0A046D02
    entries = struct.pack("I32sI32s", 4, b"four", 5, b"five")
    check("number", (map_control(number, 0, INTEGER, menu=1), get(number)), (0, 9))
    check("again", map_control(number, 0, INTEGER), "EEXIST")
    check("long menu", map_control(choice, 8, MENU, holding(entries), 33), "EINVAL")
    check("short menu", map_control(choice, 8, MENU, holding(entries), 3), "EACCES")
    check("menu", (map_control(choice, 8, MENU, holding(entries), 2), get(choice)), (0, 1))
    entry = holding(struct.pack("II36x", choice, 1))
    check("entry", (syscall("ioctl", fd, QUERYMENU, entry), peek(entry + 8, 5)), (0, b"five\0"))

    frames = v4l2_ctl(DEVICES[0], "--stream-mmap", "--stream-count=3", "--stream-to=-")
    check("frames", len(frames), 3 * 32 * 16 * 2)
    print(zlib.crc32(frames))
    interface = udev_view.above(DEVICES[0], "bInterfaceNumber")
    udev_view.show_files(interface, "modalias")
    bus, path, number = ((interface.parent / name).read_text().strip() for name in ("busnum", "devpath", "devnum"))
    check("address", (f"{bus}-{path}" == interface.parent.name, number.isdigit()), (True, True))


def settings():
    """Sets each line's NAME=VALUE pairs in one call, and prints the result and the controls."""
    for line in sys.stdin:
        pairs = [(IDS[name], int(value)) for name, value in (word.split("=") for word in line.split())]
        if len(pairs) == 1:
            result = syscall("ioctl", fd, S_CTRL, holding(struct.pack("Ii", *pairs[0])))
        else:
            controls = holding(b"".join(struct.pack("=I8xi4x", *pair) for pair in pairs))
            result = pairs and syscall("ioctl", fd, S_EXT_CTRLS, holding(struct.pack("4xI16xP", len(pairs), controls)))
        print(result or "ok", *(f"{name}={get(control)}" for name, control in IDS.items()), flush=True)


run_case(globals())
