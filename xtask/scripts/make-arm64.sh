#!/bin/bash
# SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
# Runs in ./tree, which has the cross tools and the arm64 kernel of release $1. Completes that and
# the VMs' ./system, whose packages are only unpacked, and makes root.img. Of the kernel's modules
# it keeps those in the other arguments.
set -euo pipefail
release=$1
shift
modules=tree/usr/lib/modules/$release

keep() {
    local name file needed
    for name; do
        file=$(find "$modules" -name "${name//[-_]/[-_]}.ko.xz")
        # Otherwise it is built in, or has been kept already.
        if [ -n "$file" ]; then
            busybox unxz "$file"
            IFS=, read -r -a needed <<<"$(modinfo --field depends "${file%.xz}")"
            keep "${needed[@]}"
        fi
    done
}
keep "$@"
find "$modules" -name '*.ko.xz' -delete
depmod --basedir tree "$release"
mkdir -p system/usr/lib/modules system/mnt
cp -a "$modules" system/usr/lib/modules

# What the packages' own scripts would have done.
ln -s mawk tree/usr/bin/awk
ln -s mawk system/usr/bin/awk
cp system/usr/share/base-passwd/passwd.master system/etc/passwd
cp system/usr/share/base-passwd/group.master system/etc/group
python3 -m compileall -q -s system --invalidation-mode unchecked-hash system/usr/lib/python3*

cp system/usr/bin/busybox tree/boot/busybox
rm -rf {tree,system}/usr/share/{doc,locale,man}
mkfs.erofs --quiet --all-root -x-1 root.img system
rm -rf system

cat >qemu-system-aarch64 <<'END'
#!/bin/sh
tree=$(dirname "$0")/tree
libraries=$tree/usr/lib/x86_64-linux-gnu
export QEMU_MODULE_DIR="$libraries/qemu"
exec "$libraries/ld-linux-x86-64.so.2" --library-path "$libraries" \
    "$tree/usr/bin/qemu-system-aarch64" -L "$tree/usr/share/qemu" "$@"
END
# The linker must see cargo's files at their own paths, and Rust itself may be in /usr/local.
cat >linker <<'END'
#!/bin/sh
exec bwrap --dev-bind / / --ro-bind "$(dirname "$0")/tree/usr" /usr --ro-bind /usr/local /usr/local \
    /usr/bin/aarch64-linux-gnu-gcc "$@"
END
chmod +x qemu-system-aarch64 linker
