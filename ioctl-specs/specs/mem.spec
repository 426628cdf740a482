# SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
# /dev/null, zero, full, random and urandom: drivers/char/mem.c and random.c.
spec mem
include <linux/random.h>

match major 1 minor 3,5,7..9
sharing concurrent
allow read, write, mmap, stream
data bytes
mmap: anonymous

queries RNDGETENTCNT

ioctl RNDGETENTCNT: out int
ioctl RNDADDTOENTCNT, RNDADDENTROPY, RNDZAPENTCNT, RNDCLEARPOOL, RNDRESEEDCRNG:
    refuse EPERM "acts on the random pool of the daemon's machine"
ioctl RNDGETPOOL: refuse EINVAL "no longer in Linux"
