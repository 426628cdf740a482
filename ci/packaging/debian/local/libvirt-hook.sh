#!/bin/sh
# SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
# A libvirt hook, installed as /etc/libvirt/hooks/qemu.d/virtio-devfile. It starts and stops the
# daemon with each domain that has forwarded devices. As a configuration file it stays when its
# package is removed, so it must succeed when the daemon is missing.
case $2 in
start | release) ;;
*) exit 0 ;;
esac

# A hook that fails keeps the domain from starting. So that nothing can fail for a domain without
# our device, the XML is searched with shell builtins alone.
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
