#!/bin/bash
# SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
# libcamera_capture.sh NAME [STREAM]: prints the formats of libcamera's camera NAME, and the
# checksums of three frames. Run it in a mount namespace of its own.
set -euo pipefail

# libcamera names a USB camera after its controller's firmware node, and vhci-hcd has none. So show
# a directory that has one in place of the controller's.
controller=/sys/devices/platform/vhci_hcd.0
if [ -d $controller/usb1 ]; then
    view=$(mktemp -d)
    mkdir "$view/usb1" "$view/firmware_node"
    echo VHCI >"$view/firmware_node/path"
    mount --bind $controller/usb1 "$view/usb1"
    mount --rbind "$view" $controller
fi

cameras=$(cam --list)
echo "$cameras" >&2
index=$(sed -n "s/^\([0-9]*\): .*'$1'.*/\1/p" <<<"$cameras")
frames=$(mktemp -d)
cam --camera "$index" --info --capture=3 --file="$frames/#.bin" ${2:+--stream "$2"} | grep -E '^ +[*-] '
set -- "$frames"/*
test $# = 3
for frame; do
    test "$(tr -d '\0' <"$frame" | wc -c)" -gt 0
    sha256sum <"$frame"
done
