# SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
"""V4L2 capture on vivid. Devices: a single-planar node and a multi-planar one."""

import ctypes
import hashlib
import mmap
import os
import select
import struct
import threading
import time

from common import DEVICES, buffer, check, holding, peek, run_case, syscall
from v4l2 import (
    DQBUF,
    QBUF,
    QUERYBUF,
    REQBUFS,
    STREAMOFF,
    STREAMON,
    on_buffer,
    prepare,
    request_buffers,
    stream,
    v4l2_ctl,
)

SUBSCRIBE_EVENT, G_EXT_CTRLS, S_EXT_CTRLS = 0x4020565A, 0xC0205647, 0xC0205648
FLAG_MAPPED = 1
BRIGHTNESS, INTEGER_64_BITS = 0x980900, 0x98F903


def capture(device, how, frame_size):
    """Takes more frames than there are buffers, with a new picture for each stream."""
    digests = set()
    for pattern in (0, 3):
        v4l2_ctl(device, "-c", f"test_pattern={pattern}")
        data = v4l2_ctl(device, how, "--stream-count=6", "--stream-to=-")
        check("bytes", len(data), 6 * frame_size)
        digests.add(digest := hashlib.sha256(data).hexdigest())
        print(digest)
    check("different pictures", len(digests), 2)


def frames():
    prepare(DEVICES[0], 640, 360)
    capture(DEVICES[0], "--stream-mmap=3", 640 * 360 * 2)


def frames_1080p():
    prepare(DEVICES[0], 1920, 1080)
    capture(DEVICES[0], "--stream-mmap=3", 1920 * 1080 * 2)


def frames_multi_planar():
    prepare(DEVICES[1], 640, 360, "NM12")
    capture(DEVICES[1], "--stream-mmap=3", 640 * 360 * 3 // 2)


def frames_by_read():
    prepare(DEVICES[0], 640, 360)
    fd = os.open(DEVICES[0], os.O_RDONLY)
    for size, expected in ((1000, 1000), (1 << 20, 459800), (1 << 20, 460800)):
        data = os.read(fd, size)
        check("bytes", len(data), expected)
        print(hashlib.sha256(data).hexdigest())


def controls():
    device = DEVICES[0]
    prepare(device, 640, 360)
    v4l2_ctl(device, "-c", "string=abcd,integer_64_bits=1234567890123,u32_1_element_array=77")
    check("string", v4l2_ctl(device, "-C", "string"), b"string: 'abcd'\n")
    print(v4l2_ctl(device, "-C", "integer_64_bits,u32_1_element_array,u16_8x16_matrix").decode())
    print(v4l2_ctl(device, "--list-formats-ext", "--list-inputs", "-V", "-P").decode())

    # The kernel reports which control is at fault even though the call fails.
    array = holding(struct.pack("=IIIq", 0x98FFFF, 0, 0, 0))
    argument = holding(struct.pack("IIIiIQ", 0, 1, 99, 0, 0, array))
    check("unknown", syscall("ioctl", os.open(device, os.O_RDWR), G_EXT_CTRLS, argument), "EINVAL")
    check("index and pointer", struct.unpack("8xI12xQ", peek(argument, 32)) == (1, array), True)

    # V4L2 takes the value of a control that has a size for a pointer. For a plain control the call
    # may fail, but the control must not end up holding an address.
    array = holding(struct.pack("=IIIq", INTEGER_64_BITS, 8, 0, 1234567890123))
    argument = holding(struct.pack("IIIiIQ", 0, 1, 0, 0, 0, array))
    syscall("ioctl", os.open(device, os.O_RDWR), S_EXT_CTRLS, argument)
    value = v4l2_ctl(device, "-C", "integer_64_bits")
    check("plain control with a size", value, b"integer_64_bits: 1234567890123\n")


def mappings():
    prepare(DEVICES[0], 640, 360)
    fd = os.open(DEVICES[0], os.O_RDWR)
    check("NULL", syscall("ioctl", fd, REQBUFS, 0), "EFAULT")
    check("request", request_buffers(fd, 2), 0)
    _, _, offset, length = on_buffer(fd, QUERYBUF)

    def map_buffer(prot=mmap.PROT_READ | mmap.PROT_WRITE, flags=mmap.MAP_SHARED, extra=0, at=offset):
        return syscall("mmap", 0, length + extra, prot, flags, fd, at)

    def is_mapped():
        return bool(on_buffer(fd, QUERYBUF)[1] & FLAG_MAPPED)

    check("private", map_buffer(flags=mmap.MAP_PRIVATE), "EINVAL")
    check("write-only", map_buffer(prot=mmap.PROT_WRITE), "EINVAL")
    check("too long", map_buffer(extra=1 << 20), "EINVAL")
    check("bad offset", map_buffer(at=1 << 29), "EINVAL")
    check("mapped", is_mapped(), False)
    view = map_buffer(prot=mmap.PROT_READ)
    check("mapped", is_mapped(), True)
    syscall("munmap", view, length)
    check("mapped", is_mapped(), False)

    old, view = map_buffer(), map_buffer(prot=mmap.PROT_READ)
    ctypes.memmove(old + length - 3, b"old", 3)
    check("seen through a second mapping", peek(view + length - 3, 3), b"old")
    check("reallocate", (request_buffers(fd, 0), request_buffers(fd, 2)), (0, 0))
    new = map_buffer()
    os.close(fd)
    check("same offset", (peek(old + length - 3, 3), peek(new + length - 3, 3)), (b"old", bytes(3)))


def waiting():
    prepare(DEVICES[0], 640, 360)
    fd = os.open(DEVICES[0], os.O_RDWR)
    poller = select.poll()
    poller.register(fd, select.POLLPRI)
    event = holding(struct.pack("III20x", 3, BRIGHTNESS, 0))
    check("subscribe", syscall("ioctl", fd, SUBSCRIBE_EVENT, event), 0)
    threading.Timer(0.3, v4l2_ctl, (DEVICES[0], "-c", "brightness=100")).start()
    check("control event", poller.poll(), [(fd, select.POLLPRI)])

    # If the poll above had asked for POLLIN, videobuf2 would have started capturing, and REQBUFS
    # would fail with EBUSY.
    check("request", request_buffers(fd, 2), 0)
    poller.modify(fd, select.POLLIN)
    check("not streaming", poller.poll(0), [(fd, select.POLLERR)])
    check("start", (on_buffer(fd, QBUF, 0)[0], on_buffer(fd, QBUF, 1)[0], stream(fd, STREAMON)), (0, 0, 0))
    for _ in range(2):
        check("frame", (poller.poll(), on_buffer(fd, DQBUF)[0]), ([(fd, select.POLLIN)], 0))

    threading.Timer(0.5, stream, (fd, STREAMOFF)).start()
    check("DQBUF ended by STREAMOFF", on_buffer(fd, DQBUF)[0], "EINVAL")
    check("free", request_buffers(fd, 0), 0)
    time.sleep(0.3)
    check("nothing has polled since", request_buffers(fd, 2), 0)
    check("unknown ioctl", syscall("ioctl", fd, 0xFFFF56FF, buffer(16383)), "ENOTTY")


run_case(globals())
