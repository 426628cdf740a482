#!/bin/sh
# SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
# Unpacks the packages in this directory, which are Debian's QEMU and all that it depends on, and
# writes a script that runs that QEMU in place.
set -eu

for deb in *.deb; do
    dpkg-deb --extract "$deb" tree
done
rm ./*.deb

cat >qemu-system-x86_64 <<'END'
#!/bin/sh
tree=$(dirname "$0")/tree
libraries=$tree/usr/lib/x86_64-linux-gnu
# Debian 12 keeps the C library and its loader outside /usr.
for loader in "$tree"/lib/x86_64-linux-gnu/ld-linux-x86-64.so.2 "$libraries"/ld-linux-x86-64.so.2; do
    [ ! -e "$loader" ] || break
done
export QEMU_MODULE_DIR="$libraries/qemu"
exec "$loader" --library-path "$libraries:$tree/lib/x86_64-linux-gnu" \
    "$tree/usr/bin/qemu-system-x86_64" -L "$tree/usr/share/qemu" -L "$tree/usr/share/seabios" "$@"
END
chmod +x qemu-system-x86_64
