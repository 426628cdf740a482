#!/bin/bash
# SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
# Makes a file system on $1, has fio check what it writes there, and checks the result.
set -euo pipefail
place=$(mktemp -d)
mkfs.ext4 -q -F "$1"
mount "$1" "$place"
seq 300000 >"$place/numbers"
fio --directory="$place" --size=4M --rw=randwrite --verify=crc32c --verify_fatal=1 \
    --verify_state_save=0 --thread --minimal \
    --name=queued --ioengine=libaio --iodepth=32 --direct=1 --bsrange=4k-1M \
    --name=cached --bs=16k --fsync=32 >"$place.report"
cut -d ';' -f 3,5,6,47 "$place.report"
umount "$place"
e2fsck -f -n "$1" >/dev/null 2>&1
mount -o ro "$1" "$place"
cksum <"$place/numbers"
umount "$place"
