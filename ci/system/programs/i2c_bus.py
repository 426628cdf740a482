# SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
"""Makes the I2C calls that i2c-tools do not. The second device is the test controller, with a memory at 0x50."""

import os
import struct

from common import DEVICES, buffer, check, holding, peek, syscall

I2C_SLAVE, I2C_RDWR, I2C_SMBUS = 0x703, 0x707, 0x720
I2C_M_RD, I2C_M_RECV_LEN = 0x1, 0x400
SMBUS_WRITE, SMBUS_READ = 0, 1
BYTE_DATA, PROC_CALL = 2, 4

fd = os.open(DEVICES[1], os.O_RDWR)


def transfer(*messages):
    packed = b"".join(struct.pack("HHHP", 0x50, *message) for message in messages)
    return syscall("ioctl", fd, I2C_RDWR, holding(struct.pack("PII", holding(packed), len(messages), 0)))


def smbus(direction, command, size, data):
    return syscall("ioctl", fd, I2C_SMBUS, holding(struct.pack("BBIP", direction, command, size, data)))


check("address", syscall("ioctl", fd, I2C_SLAVE, 0x50), 0)
check("write", os.write(fd, b"\0\2abcd"), 6)
os.write(fd, b"\1")
check("read", os.read(fd, 4), b"abcd")

rewind, block = (0, 1, holding(b"\0")), holding(b"\1" + b"." * 32)
check("block", transfer(rewind, (I2C_M_RD | I2C_M_RECV_LEN, 33, block)), 2)
check("only its length is filled", peek(block, 5), b"\2ab..")
check("42 messages", transfer(*[rewind] * 42), 42)
check("43 messages", transfer(*[rewind] * 43), "EINVAL")
check("short buffer", transfer((I2C_M_RD, 8, buffer(4))), "EFAULT")

byte, word = buffer(1), holding(b"xy")
check("one byte is enough", (smbus(SMBUS_READ, 1, BYTE_DATA, byte), peek(byte, 1)), (0, b"a"))
check("a call goes both ways", (smbus(SMBUS_WRITE, 1, PROC_CALL, word), peek(word, 2)), (0, b"cd"))
check("no data", smbus(SMBUS_READ, 1, BYTE_DATA, 0), "EINVAL")
