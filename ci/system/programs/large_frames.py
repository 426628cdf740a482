# SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
"""Frames that are larger than a request, by read and write.

Devices: a vivid capture node, and for writing an output node.
"""

import ctypes
import hashlib
import mmap
import os
import struct

from common import DEVICES, buffer, check, holding, peek, run_case, syscall
from v4l2 import prepare, v4l2_ctl

UHD = 3840 * 2160 * 2


def untouched(size):
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    return syscall("mmap", 0, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, 0)


def digest(address, length):
    return hashlib.md5((ctypes.c_char * length).from_address(address)).hexdigest()


def read_frames(width, height):
    prepare(DEVICES[0], width, height)
    fd, size = os.open(DEVICES[0], os.O_RDONLY), width * height * 2

    into = untouched(2 * size)
    check("read", syscall("read", fd, into, 2 * size), size)
    print(frame := digest(into, size))

    into = buffer(size + 2)
    segments = holding(struct.pack("4Q", into + 1, 5, into + 6, size - 5))
    check("readv", syscall("readv", fd, segments, 2), size)
    check("the same frame", digest(into + 1, size), frame)
    check("around it", peek(into, 1) + peek(into + size + 1, 1), b"\xee\xee")
    check("bad address", syscall("read", fd, into + 1000, size), "EFAULT")


def read_4k():
    read_frames(3840, 2160)


def read_8k():
    # vivid's HDMI input scales by up to four, so 1080p timings allow an 8K frame.
    v4l2_ctl(DEVICES[0], "--set-input=1")
    v4l2_ctl(DEVICES[0], "--set-dv-bt-timings=cvt,width=1920,height=1080,fps=30")
    read_frames(7680, 4320)


def write_once(name, *arguments):
    fd = os.open(DEVICES[1], os.O_WRONLY)
    result = syscall(name, fd, *arguments)
    os.close(fd)
    return result


def write_4k():
    """vivid fails the write that completes a frame, so most of these stop just short of one."""
    v4l2_ctl(DEVICES[1], "--set-fmt-video-out=width=3840,height=2160,pixelformat=YUYV")
    size = UHD - 1000
    data = buffer(size)
    check("write", write_once("write", data, size), size)
    segments = holding(struct.pack("4Q", data, 5, data + 5, size - 5))
    check("writev", write_once("writev", segments, 2), size)
    check("bad address", write_once("write", data + 100, size), "EFAULT")
    # The bad address is not 0, because videobuf2 refuses NULL before it tries to copy.
    check("no valid byte", write_once("write", mmap.PAGESIZE, size), "EFAULT")
    print("more than a frame:", write_once("write", buffer(UHD + 1000), UHD + 1000))


run_case(globals())
