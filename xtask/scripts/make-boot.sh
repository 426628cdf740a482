#!/bin/bash
# SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
# Runs in the VMs' root. Makes vmlinux and initramfs.cpio for the kernel release $1, given ./init.
set -euo pipefail
release=$1
bzimage=/boot/vmlinuz-$release
busybox=/usr/bin/busybox

# QEMU starts an unpacked kernel seconds sooner. The offsets are those of the x86 boot protocol;
# the payload ends with its unpacked size.
field() { od --address-radix=n --skip-bytes="$1" --read-bytes="$2" --format="u$2" "$bzimage"; }
if [[ $release = *-arm64 ]]; then
    cp "$bzimage" vmlinux
    busybox=/boot/busybox
elif [ -e "$bzimage" ]; then
    start=$((($(field 0x1f1 1) + 1) * 512 + $(field 0x248 4)))
    length=$(($(field 0x24c 4) - 4))
    # zstd also reads xz.
    dd if="$bzimage" iflag=skip_bytes,count_bytes skip="$start" count="$length" bs=1M status=none |
        zstd --decompress >vmlinux
else
    # The debug kernel stays packed, as it does not survive the PVH entry.
    cp "/boot/bzImage-$release" vmlinux
fi

mkdir -p /tmp/initramfs/bin /tmp/initramfs/dev /tmp/initramfs/modules /tmp/initramfs/proc
install init /tmp/initramfs/init
install "$busybox" /tmp/initramfs/bin/busybox
ln -s busybox /tmp/initramfs/bin/sh

# Numbered in the order in which they load.
number=10
modprobe --set-version "$release" --show-depends --all \
    virtio_pci virtio_console virtio_blk erofs overlay |
    awk '$1 == "insmod" && $2 !~ /\/arch\// && !seen[$2]++ { print $2 }' |
    while read -r module; do
        case $module in
        *.xz) busybox xzcat "$module" ;;
        *) cat "$module" ;;
        esac >"/tmp/initramfs/modules/$number.ko"
        number=$((number + 1))
    done

(cd /tmp/initramfs && find . | busybox cpio -o -H newc -R 0:0 2>/dev/null) >initramfs.cpio
