# SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
"""Puts known bytes in a camera's buffers, for a scenario that searches for them. Device: a vivid capture node.

First queues a USERPTR buffer that holds a secret, which the driver may only write. Then captures a 1080p frame of noise
into a mapped buffer, and writes a mark into the frame without a system call. Prints some bytes of the frame, the mark
and the secret, and waits for standard input to end.
"""

import mmap
import os
import struct
import sys

from common import DEVICES, holding, syscall
from v4l2 import DQBUF, QBUF, QUERYBUF, REQBUFS, STREAMON, on_buffer, prepare, request_buffers, stream, v4l2_ctl

NOISE = 21
CAPTURE, USERPTR = 1, 2
SECRET = os.urandom(8)

prepare(DEVICES[0], 1920, 1080)
v4l2_ctl(DEVICES[0], "-c", f"test_pattern={NOISE}")
fd = os.open(DEVICES[0], os.O_RDWR)
lent = SECRET * (1920 * 1080 // 4)
assert syscall("ioctl", fd, REQBUFS, holding(struct.pack("III8x", 2, CAPTURE, USERPTR))) == 0
assert (
    syscall("ioctl", fd, QBUF, holding(struct.pack("II52xIQI12x", 0, CAPTURE, USERPTR, holding(lent), len(lent)))) == 0
)

assert request_buffers(fd, 2) == 0
_, _, offset, length = on_buffer(fd, QUERYBUF)
frame = mmap.mmap(fd, length, offset=offset)
results = on_buffer(fd, QBUF, 0), on_buffer(fd, QBUF, 1), [stream(fd, STREAMON)], on_buffer(fd, DQBUF)
assert [result[0] for result in results] == [0, 0, 0, 0]

sample, mark = frame[1 << 20 : (1 << 20) + 64], os.urandom(8)
assert len(set(sample)) > 16
frame[-8:] = mark
print(sample.hex(), mark.hex(), SECRET.hex(), flush=True)
sys.stdin.read()
