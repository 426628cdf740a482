# SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
"""Tests the media controller, output overlays and sync files.

Devices: vivid's capture node, its output node with an overlay, and its media node.
"""

import os
import struct
import time

from common import DEVICES, buffer, check, holding, peek, run_case, syscall

CAPTURE, OUTPUT, MEDIA = (os.open(path, os.O_RDWR) for path in DEVICES[:3])
NEXT_ENTITY = 1 << 31


def ioctl(fd, kind, number, layout, *fields):
    """Makes an _IOWR call. Returns the fields as they come back, or the errno's name."""
    size = struct.calcsize(layout)
    argument = holding(struct.pack(layout, *fields))
    error = syscall("ioctl", fd, 3 << 30 | size << 16 | ord(kind) << 8 | number, argument)
    return error or struct.unpack(layout, peek(argument, size))


def graph():
    print(ioctl(MEDIA, "|", 0, "16s32s208x", b"", b""))

    entity, entities = 0, 0
    while (found := ioctl(MEDIA, "|", 1, "I32s16xHH200x", entity | NEXT_ENTITY, b"", 0, 0)) != "EINVAL":
        entity, name, nr_pads, nr_links = found
        entities += 1
        pads, links = buffer(20 * nr_pads), buffer(52 * nr_links)
        check("links", ioctl(MEDIA, "|", 2, "IPP16x", entity, pads, links) == (entity, pads, links), True)
        print(name.rstrip(b"\0"), peek(pads, 20 * nr_pads).hex(), peek(links, 52 * nr_links).hex())

    layout = "Q" + "I4xQ" * 4
    counts = ioctl(MEDIA, "|", 4, layout, 0, *[0xFFFFFFFF, 0] * 4)[1::2]
    check("entities", counts[0], entities)
    sizes = [count * size for count, size in zip(counts, (96, 112, 32, 40), strict=True)]
    arrays = [buffer(size) for size in sizes]
    fields = [field for pair in zip(counts, arrays, strict=True) for field in pair]
    check("filled", ioctl(MEDIA, "|", 4, layout, 0, *fields)[1:] == tuple(fields), True)
    # The interfaces are left out, because their device numbers differ between the two runs.
    print(*(peek(arrays[index], sizes[index]).hex() for index in (0, 2, 3)), sep="\n")
    check("too few", ioctl(MEDIA, "|", 4, layout, 0, 1, *fields[1:]), "ENOSPC")
    check("no such link", ioctl(MEDIA, "|", 3, "I48x", 0), "EINVAL")


def overlay():
    output_overlay, try_format = 8, 64
    window = "I4x16s8xPI4xP152x"
    kind, rectangle, *clipping = ioctl(OUTPUT, "V", try_format, window, output_overlay, b"", buffer(24), 1, 8)
    print(kind, rectangle.hex())
    check("no clipping", clipping, [0, 0, 0])

    frame_buffer = buffer(48)
    check("frame buffer", syscall("ioctl", OUTPUT, 0x8030560A, frame_buffer), 0)
    print(peek(frame_buffer, 8).hex(), peek(frame_buffer + 16, 32).hex())
    check("set again", syscall("ioctl", OUTPUT, 0x4030560B, frame_buffer), 0)


def fences():
    capture, mapped, read_write = 1, 1, 3
    check("buffers", ioctl(CAPTURE, "V", 8, "III8x", 4, capture, mapped)[0], 4)
    *_, dmabuf = ioctl(CAPTURE, "V", 16, "I12xi44x", capture, -1)

    one, other = (ioctl(dmabuf, "b", 2, "Ii", read_write, -1)[1] for _ in range(2))
    merge = "32sii8x"
    check("no fence", ioctl(one, ">", 3, merge, b"", dmabuf, -1), "ENOENT")
    _, given, merged = ioctl(one, ">", 3, merge, b"both", other, -1)
    check("descriptors", (given == other, len({one, other, merged})), (True, 3))

    info = buffer(80)
    name, status, count, _ = ioctl(merged, ">", 4, "32si4xI4xQ", b"", 0, 1, info)
    check("merged", (name.rstrip(b"\0"), status, count), (b"both", 1, 1))
    check("signalled in the past", struct.unpack("72xq", peek(info, 80))[0] <= time.monotonic_ns(), True)

    check("removed", ioctl(CAPTURE, "V", 104, "III52x", 2, 2, capture), (2, 2, capture))


run_case(globals())
