# SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
"""Single-planar V4L2 capture with mapped buffers, for the test programs."""

import struct
import subprocess

from common import holding, peek, syscall

REQBUFS, QUERYBUF, QBUF, DQBUF = 0xC0145608, 0xC0585609, 0xC058560F, 0xC0585611
STREAMON, STREAMOFF = 0x40045612, 0x40045613
CAPTURE = MEMORY_MMAP = 1


def v4l2_ctl(device, *arguments):
    command = ["v4l2-ctl", "-d", device, *arguments]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout


def prepare(device, width, height, pixels="YUYV"):
    """Sets the format, and a still picture without text, so that the frames are the same in every run."""
    v4l2_ctl(device, "-c", "osd_text_mode=2,test_pattern=0,horizontal_movement=3,brightness=128")
    v4l2_ctl(device, "-v", f"width={width},height={height},pixelformat={pixels}")


def request_buffers(fd, count):
    return syscall("ioctl", fd, REQBUFS, holding(struct.pack("III8x", count, CAPTURE, MEMORY_MMAP)))


def on_buffer(fd, request, index=0):
    """Returns the result, and the buffer's flags, offset and length."""
    argument = holding(struct.pack("II52xI24x", index, CAPTURE, MEMORY_MMAP))
    result = syscall("ioctl", fd, request, argument)
    return result, *struct.unpack("12xI48xI4xI12x", peek(argument, 88))


def stream(fd, request):
    return syscall("ioctl", fd, request, holding(struct.pack("I", CAPTURE)))
