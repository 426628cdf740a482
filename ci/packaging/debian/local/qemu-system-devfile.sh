#!/bin/sh
# SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
# Runs our QEMU. A symbolic link would not do: libvirtd's AppArmor profile allows programs in
# /usr/bin but not in /usr/lib/virtio-devfile, and AppArmor checks a link's target.
exec /usr/lib/virtio-devfile/bin/qemu-system-x86_64 "$@"
