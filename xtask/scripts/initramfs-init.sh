#!/bin/sh
# SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
# The first process of a VM, under busybox. Its disks are the Debian root, this run's own files to
# lay over it, and perhaps those that the kernel's arguments name: the shared directory, more
# packages, and the modules of a kernel other than the root's. What is written stays in memory.
set -e
# Busybox runs its other applets through /proc/self/exe.
/bin/busybox mount -t proc proc /proc
mount -t devtmpfs dev /dev
exec </dev/console >/dev/console 2>&1
for module in /modules/*.ko; do
    [ ! -e "$module" ] || insmod "$module"
done

mkdir /debian /payload /changes /new
mount -t erofs -o ro /dev/vda /debian
mount -t erofs -o ro /dev/vdb /payload
mount -t tmpfs changes /changes
mkdir /changes/upper /changes/work
layers=/payload:/debian
if [ -n "${packages:-}" ]; then
    mkdir /packages
    mount -t erofs -o ro "/dev/$packages" /packages
    layers=/payload:/packages:/debian
fi
mount -t overlay -o "lowerdir=$layers,upperdir=/changes/upper,workdir=/changes/work" root /new
if [ -n "${modules:-}" ]; then
    mount -t erofs -o ro "/dev/$modules" /modules
    mkdir -p /changes/modules /changes/modules-work /payload-modules
    [ ! -d /payload/usr/lib/modules ] || mount -o bind /payload/usr/lib/modules /payload-modules
    mount -t overlay modules /new/usr/lib/modules \
        -o lowerdir=/payload-modules:/modules,upperdir=/changes/modules,workdir=/changes/modules-work
fi
if [ -n "${share:-}" ]; then
    mount -t erofs -o ro "/dev/$share" /new/mnt
fi

mkdir /dev/pts /dev/shm
mount -t devpts -o gid=5,mode=620,ptmxmode=666 devpts /dev/pts
mount -t tmpfs shm /dev/shm
mount -o move /dev /new/dev
mount -t proc proc /new/proc
mount -t sysfs sys /new/sys
mount -t debugfs debug /new/sys/kernel/debug
mount -t tmpfs -o mode=755 run /new/run
mount -t tmpfs tmp /new/tmp
ln -s /proc/self/fd /new/dev/fd
ln -s fd/0 /new/dev/stdin
ln -s fd/1 /new/dev/stdout
ln -s fd/2 /new/dev/stderr

# Opening one of these nodes loads its module.
while read -r _ name number; do
    case $number in
    c*:*)
        number=${number#c}
        case $name in */*) mkdir -p "/new/dev/${name%/*}" ;; esac
        mknod -m 600 "/new/dev/$name" c "${number%:*}" "${number#*:}"
        ;;
    esac
done <"/new/usr/lib/modules/$(uname -r)/modules.devname"
[ ! -d /proc/sys/net/ipv4 ] || ip link set lo up
exec switch_root /new /init
