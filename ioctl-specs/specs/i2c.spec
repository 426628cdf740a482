# SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
# I2C and SMBus adapters: drivers/i2c/i2c-dev.c. A node reaches every chip on its bus.
spec i2c
shim i2c
include <linux/i2c.h>
include <linux/i2c-dev.h>

match subsystem i2c-dev name i2c-[0-9]*
sharing concurrent
attribute name

allow read, write
data bytes

queries I2C_FUNCS

ioctl I2C_SLAVE, I2C_SLAVE_FORCE, I2C_TENBIT, I2C_PEC, I2C_RETRIES, I2C_TIMEOUT: value
ioctl I2C_FUNCS: out unsigned long

ioctl I2C_RDWR: in struct i2c_rdwr_ioctl_data {
    refuse EINVAL "too many messages" if nmsgs > I2C_RDWR_IOCTL_MAX_MSGS
    msgs: in struct i2c_msg[nmsgs] {
        # The driver also reads the buffer of a read message, and with I2C_M_RECV_LEN fills only a
        # part.
        if flags & I2C_M_RD {
            buf: inout bytes[len]
        } else {
            buf: in bytes[len]
        }
    }
}

# As in i2cdev_ioctl_smbus(). The caller's buffer may be only as large as the union member in use.
rules smbus_data {
    if read_write == I2C_SMBUS_READ || size in (I2C_SMBUS_PROC_CALL, I2C_SMBUS_BLOCK_PROC_CALL) {
        data: inout bytes[len]
    } else {
        data: in bytes[len]
    }
}
ioctl I2C_SMBUS: in struct i2c_smbus_ioctl_data {
    if size == I2C_SMBUS_QUICK || (size == I2C_SMBUS_BYTE && read_write == I2C_SMBUS_WRITE) {
        data: in bytes[0]
    } else if size in (I2C_SMBUS_BYTE, I2C_SMBUS_BYTE_DATA) {
        let len = sizeof(__u8)
        use smbus_data
    } else if size in (I2C_SMBUS_WORD_DATA, I2C_SMBUS_PROC_CALL) {
        let len = sizeof(__u16)
        use smbus_data
    } else {
        let len = sizeof(union i2c_smbus_data)
        use smbus_data
    }
}
