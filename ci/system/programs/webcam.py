# SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
"""Emulates a USB camera for the real uvcvideo driver, through vhci-hcd. It is plugged in until this program ends.

The camera has a brightness, an exposure time with an automatic mode, and a vendor's control of two bytes.
"""

import errno
import socket
import struct
from dataclasses import dataclass
from pathlib import Path

WIDTH, HEIGHT, INTERVAL = 32, 16, 333333
FRAME = bytes(index % 251 for index in range(WIDTH * HEIGHT * 2))
CAMERA, PROCESSING, EXTENSION, OUTPUT = 1, 2, 3, 4
STREAMING_INTERFACE, ENDPOINT = 1, 0x81

# From the USB and UVC 1.0 specifications.
DEVICE, CONFIGURATION, STRING, INTERFACE, ENDPOINT_TYPE, ASSOCIATION, CLASS_SPECIFIC = 1, 2, 3, 4, 5, 11, 0x24
GET_DESCRIPTOR, CLASS_REQUEST, VIDEO_CLASS = 6, 0x20, 14
SET_CUR, GET_CUR, GET_MIN, GET_MAX, GET_RES, GET_LEN, GET_INFO, GET_DEF = 0x01, *range(0x81, 0x88)
MANUAL, APERTURE_PRIORITY = 1, 8

# From Documentation/usb/usbip_protocol.rst.
CMD_SUBMIT, RET_SUBMIT, RET_UNLINK, HIGH_SPEED = 1, 3, 4, 3
COMMAND = struct.Struct(">II4xII4xI12x8s")
RETURN = struct.Struct(">II12xiI20x")


@dataclass
class Control:
    size: int
    default: int
    maximum: int
    step: int = 1
    value: int | None = None

    def get(self, request):
        if request == GET_LEN:
            return struct.pack("<H", self.size)
        if request == GET_INFO:
            return bytes([0b11])
        current = self.default if self.value is None else self.value
        numbers = {GET_CUR: current, GET_MIN: 0, GET_MAX: self.maximum, GET_RES: self.step, GET_DEF: self.default}
        return numbers[request].to_bytes(self.size, "little")


# The keys are a unit and a control selector. For the exposure mode, `step` (GET_RES) is the bitmap
# of the modes.
CONTROLS = {
    (CAMERA, 2): Control(1, APERTURE_PRIORITY, APERTURE_PRIORITY, MANUAL | APERTURE_PRIORITY),
    (CAMERA, 4): Control(4, 100, 1000),
    (PROCESSING, 2): Control(2, 50, 100),
    (EXTENSION, 1): Control(2, 0x0102, 0xFFFF),
}


def descriptor(kind, layout, *fields):
    body = struct.pack("<" + layout, *fields)
    return bytes([2 + len(body), kind]) + body


def configuration():
    units = [
        descriptor(CLASS_SPECIFIC, "BBH8xBH1x", 2, CAMERA, 0x0201, 3, 0b1010),
        descriptor(CLASS_SPECIFIC, "BBB2xBH1x", 5, PROCESSING, CAMERA, 2, 0b1),
        descriptor(CLASS_SPECIFIC, "BB16s5B1x", 6, EXTENSION, b"a vendor's unit.", 1, 1, PROCESSING, 1, 0b1),
        descriptor(CLASS_SPECIFIC, "BBH1xB1x", 3, OUTPUT, 0x0101, EXTENSION),
    ]
    yuyv, rate = b"YUY2" + bytes.fromhex("0000 1000 8000 00aa 0038 9b71"), 8 * 30 * len(FRAME)
    formats = [
        descriptor(CLASS_SPECIFIC, "BBB16sBB4x", 4, 1, 1, yuyv, 16, 1),
        descriptor(CLASS_SPECIFIC, "BB1xHH4IBI", 5, 1, WIDTH, HEIGHT, rate, rate, len(FRAME), INTERVAL, 1, INTERVAL),
    ]
    parts = [
        descriptor(ASSOCIATION, "6B", 0, 2, VIDEO_CLASS, 3, 0, 0),
        descriptor(INTERFACE, "7B", 0, 0, 0, VIDEO_CLASS, 1, 0, 0),
        descriptor(CLASS_SPECIFIC, "BHHIBB", 1, 0x0100, 13 + sum(map(len, units)), 10**6, 1, STREAMING_INTERFACE),
        *units,
        descriptor(INTERFACE, "7B", STREAMING_INTERFACE, 0, 1, VIDEO_CLASS, 2, 0, 0),
        descriptor(CLASS_SPECIFIC, "BBHB1xB3xB1x", 1, 1, 14 + sum(map(len, formats)), ENDPOINT, OUTPUT, 1),
        *formats,
        descriptor(ENDPOINT_TYPE, "BBH1x", ENDPOINT, 2, 512),
    ]
    return descriptor(CONFIGURATION, "H5B", 9 + sum(map(len, parts)), 2, 1, 0, 0x80, 100) + b"".join(parts)


def string(text):
    return descriptor(STRING, f"{2 * len(text)}s", text.encode("utf-16-le"))


DESCRIPTORS = {
    (DEVICE, 0): descriptor(DEVICE, "H4B3H4B", 0x0200, 0xEF, 2, 1, 64, 0x1209, 0x0001, 0x0100, 0, 1, 2, 1),
    (CONFIGURATION, 0): configuration(),
    (STRING, 0): descriptor(STRING, "H", 0x0409),
    (STRING, 1): string("Test camera"),
    (STRING, 2): string("CAM789"),
}


def answer(setup, sent):
    """Returns the data for a control transfer, or None to stall."""
    kind, request, low, high, interface, unit = struct.unpack("6B2x", setup)
    if not kind & CLASS_REQUEST:
        return DESCRIPTORS.get((high, low)) if request == GET_DESCRIPTOR else bytes(2)
    if interface == STREAMING_INTERFACE:
        return struct.pack("<2xBBI10xII", 1, 1, INTERVAL, len(FRAME), 2 * len(FRAME))
    if (control := CONTROLS.get((unit, high))) is None:
        return None
    if request != SET_CUR:
        return control.get(request)
    control.value = int.from_bytes(sent, "little")
    return b""


def serve(link):
    end_of_frame, end_of_header, frames = 0x02, 0x80, 0
    while header := link.recv(COMMAND.size, socket.MSG_WAITALL):
        command, sequence, is_read, endpoint, length, setup = COMMAND.unpack(header)
        # Each transfer is answered at once, so there is never one to unlink.
        if command != CMD_SUBMIT:
            link.sendall(RETURN.pack(RET_UNLINK, sequence, 0, 0))
            continue
        if endpoint:
            frames += 1
            data = bytes([2, end_of_header | end_of_frame | frames % 2]) + FRAME
        else:
            data = answer(setup, b"" if is_read or not length else link.recv(length, socket.MSG_WAITALL))
        if data is None:
            link.sendall(RETURN.pack(RET_SUBMIT, sequence, -errno.EPIPE, 0))
        elif is_read:
            link.sendall(RETURN.pack(RET_SUBMIT, sequence, 0, len(data[:length])) + data[:length])
        else:
            link.sendall(RETURN.pack(RET_SUBMIT, sequence, 0, length))


own_end, kernel_end = socket.socketpair()
Path("/sys/devices/platform/vhci_hcd.0/attach").write_text(f"0 {kernel_end.fileno()} 1 {HIGH_SPEED}")
serve(own_end)
