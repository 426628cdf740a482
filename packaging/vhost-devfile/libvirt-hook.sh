#!/bin/sh
# SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
# As /etc/libvirt/hooks/qemu.d/virtio-devfile, starts and stops the daemon with each domain that
# has forwarded devices. It stays when its package is removed, and must not fail then.
case $2 in
start | release) ;;
*) exit 0 ;;
esac

# A hook that fails stops the domain. So for one without our device, no program is run at all.
xml=
while IFS= read -r line || [ -n "$line" ]; do
    xml="$xml$line
"
done
case $xml in
*=[\"\']urn:virtio-devfile:libvirt[\"\']*) ;;
*) exit 0 ;;
esac

PATH=/usr/local/bin:/usr/bin
daemon=$(command -v vhost-devfile) || exit 0
printf %s "$xml" | "$daemon" libvirt hook "$2"
status=$?
if [ "$status" = 126 ]; then
    echo "libvirt may not run $daemon: add the line '$daemon PUx,' to" \
        "/etc/apparmor.d/local/usr.sbin.libvirtd, and reload that profile" >&2
fi
exit "$status"
