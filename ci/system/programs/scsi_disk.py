# SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
"""Makes the SG_IO calls that sg3-utils do not. The device is the SCSI generic node of scsi_debug's disk."""

import os
import struct

from common import DEVICES, buffer, check, holding, peek, syscall

SG_IO = 0x2285
NONE, TO_DEVICE, FROM_DEVICE, UNKNOWN = -1, -2, -3, -5
HEADER = struct.Struct("iiBBHIPPPIIiPBBBBHHiII0P")
BLOCK = 512

fd = os.open(DEVICES[0], os.O_RDWR)


def command(direction, cdb, data=0, length=0, vectors=0, sense=0):
    """Returns the errno's name, or the status, the sense data's length and the residue."""
    pointers = (data, holding(cdb), sense)
    sent = (ord("S"), direction, len(cdb), 64, vectors, length, *pointers, 60000, 0, 7, 0x1234)
    header = holding(HEADER.pack(*sent, *[0] * 9))
    if error := syscall("ioctl", fd, SG_IO, header):
        return error
    returned = HEADER.unpack(peek(header, HEADER.size))
    assert returned[:13] == sent
    return returned[13], returned[16], returned[19]


def blocks(opcode, count):
    return struct.pack(">BxIxHx", opcode, 100, count)


def vector(*parts):
    return holding(b"".join(struct.pack("PN", *part) for part in parts))


write, read, inquiry = blocks(0x2A, 2), blocks(0x28, 2), bytes([0x12, 0, 0, 0, 36, 0])
data = os.urandom(2 * BLOCK)

parts = vector((holding(data[:100]), 100), (0, 0), (holding(data[100:]), len(data) - 100))
check("gathered", command(TO_DEVICE, write, parts, len(data), 3), (0, 0, 0))
first, second = buffer(1000), buffer(1000)
check("scattered", command(FROM_DEVICE, read, vector((first, 1000), (second, 1000)), len(data), 2), (0, 0, 0))
check("the rest is untouched", peek(first, 1000) + peek(second, 1000) == data + b"\xee" * 976, True)

answer = buffer(64)
check("an unknown direction", command(UNKNOWN, inquiry, answer, 64), (0, 0, 28))
print(peek(answer, 36).hex())

sense = buffer(64)
status, length, _ = command(NONE, bytes([0xC7, 0, 0, 0, 0, 0]), sense=sense)
check("check condition", status, 2)
print("sense:", length, peek(sense, 64).hex())

check("an unused pointer", command(NONE, bytes(6), 8, 1 << 24), (0, 0, 0))
check("short source", command(TO_DEVICE, write, buffer(BLOCK), len(data)), "EFAULT")
check("short destination", command(FROM_DEVICE, read, buffer(BLOCK), len(data)), "EFAULT")
check("short command", command(NONE, bytes(2)), "EMSGSIZE")

for name, number, size in [
    ("version", 0x2282, 4),
    ("reserved size", 0x2272, 4),
    ("table size", 0x227F, 4),
    ("id", 0x2276, 32),
    ("id and lun", 0x5382, 8),
    ("sectors", 0x1267, 4),
    ("requests", 0x2286, 16 * 24),
]:
    result = buffer(size)
    check(name, syscall("ioctl", fd, number, result), 0)
    print(peek(result, size).hex())
