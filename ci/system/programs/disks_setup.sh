#!/bin/bash
# SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
# Makes a RAM disk, a SCSI disk and two loop devices, the second read-only. QEMU provides the NVMe
# disk.
set -euo pipefail
modprobe -a loop nvme sd_mod
modprobe brd rd_nr=1 rd_size=32768
modprobe scsi_debug dev_size_mb=32 delay=0 physblk_exp=3 lbpu=1 lbprz=1
truncate -s 32M "$WORK/image"
seq 200000 >"$WORK/fixed"
truncate -s 1M "$WORK/fixed"
losetup --sector-size 4096 /dev/loop0 "$WORK/image"
losetup --read-only /dev/loop1 "$WORK/fixed"
