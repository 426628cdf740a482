# SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
"""Every call of spidev, on the two devices of ci/modules/test_controller.c."""

import os
import struct

from common import DEVICES, buffer, check, holding, outcome, peek, syscall

WRITE, READ = 1, 2
MODE, LSB_FIRST, BITS_PER_WORD, MAX_SPEED_HZ, MODE32 = 1, 2, 3, 4, 5
CPHA, CPOL, LSB, THREE_WIRE, TX_DUAL = 0x1, 0x2, 0x8, 0x10, 0x100
FAILING_HZ = 13


def ioctl(fd, direction, number, size, address):
    return syscall("ioctl", fd, direction << 30 | size << 16 | ord("k") << 8 | number, address)


def transfer(tx, rx, length, speed=0, bits=0):
    return struct.pack("QQIIHB5x", tx, rx, length, speed, 0, bits)


def message(fd, *transfers):
    array = b"".join(transfers)
    return ioctl(fd, WRITE, 0, len(array), holding(array))


def answer(sent, select=0):
    """Returns what a device sends back during all but the first byte of `sent`."""
    return bytes(~byte + select & 0xFF for byte in sent[:-1])


def get(fd, number, size):
    address = buffer(size)
    return ioctl(fd, READ, number, size, address) or int.from_bytes(peek(address, size), "little")


def put(fd, number, size, value):
    return ioctl(fd, WRITE, number, size, holding(value.to_bytes(size, "little")))


def settings(fd):
    for name, number, size, value, usual in [
        ("mode", MODE, 1, CPOL | CPHA, 0),
        ("mode32", MODE32, 4, TX_DUAL | LSB | CPOL, 0),
        ("bit order", LSB_FIRST, 1, 1, 0),
        ("word size", BITS_PER_WORD, 1, 16, 8),
        ("speed", MAX_SPEED_HZ, 4, 250_000, 10_000_000),
    ]:
        check(name, get(fd, number, size), usual)
        check(f"set {name}", (put(fd, number, size, value), get(fd, number, size)), (0, value))
        put(fd, number, size, usual)
    check("a mode that the controller lacks", put(fd, MODE, 1, THREE_WIRE), "EINVAL")
    check("no argument", ioctl(fd, READ, MODE, 1, 0), "EFAULT")


def half_duplex(fd, select):
    check("write", os.write(fd, b"ab"), 2)
    check("read", os.read(fd, 3), answer(b"b\0\0\0", select))
    check("too long", outcome(os.write, fd, bytes(4097)), "EMSGSIZE")


def messages(fd):
    sent, both, only_in, in_place = holding(b"duplex"), buffer(6), buffer(2), holding(b"same")
    total = message(
        fd,
        transfer(holding(b"cmd"), 0, 3),
        transfer(sent, both, 6),
        transfer(0, only_in, 2),
        transfer(holding(b"x"), 0, 1),
        transfer(0, 0, 0),
        transfer(in_place, in_place, 4),
    )
    check("six transfers", total, 16)
    check("what was sent is unchanged", peek(sent, 6), b"duplex")
    check("both ways", peek(both, 6), answer(b"dduplex"))
    check("nothing sent", peek(only_in, 2), answer(b"x\0\0"))
    check("in place", peek(in_place, 4), answer(b"xsame"))

    data, reply = bytes(i % 251 for i in range(4096)), buffer(4096)
    check("the largest", message(fd, transfer(holding(data), reply, 4096)), 4096)
    check("its reply is right", peek(reply, 4096) == answer(b"e" + data), True)
    many = (transfer(holding(bytes([i % 256])), reply + i, 1) for i in range(511))
    check("the most transfers", message(fd, *many), 511)
    check("their reply is right", peek(reply + 1, 510) == answer(bytes(range(256)) * 2)[:510], True)


def failures(fd):
    reply = buffer(4)
    check("no transfers", message(fd), 0)
    check("half a transfer", message(fd, bytes(48)), "EINVAL")
    check("no array", ioctl(fd, WRITE, 0, 32, 0), "EFAULT")
    check("short tx", message(fd, transfer(buffer(3), reply, 4)), "EFAULT")
    check("short rx", message(fd, transfer(0, buffer(3), 4)), "EFAULT")
    check("too long", message(fd, transfer(0, buffer(4097), 4097)), "EMSGSIZE")
    check("odd word size", message(fd, transfer(0, reply, 4, bits=9)), "EINVAL")
    check("the bus fails", message(fd, transfer(0, reply, 4, speed=FAILING_HZ)), "EIO")
    check("failures write nothing", peek(reply, 4), b"\xee" * 4)


paths = [path for path in DEVICES if "spidev" in path]
check("nodes", paths, [f"/dev/{name}" for name in sorted(os.listdir("/sys/class/spidev"))])
first, second = (os.open(path, os.O_RDWR) for path in paths)
print("major", os.major(os.fstat(first).st_rdev))
settings(first)
half_duplex(first, 0)
half_duplex(second, 1)
messages(first)
failures(first)
