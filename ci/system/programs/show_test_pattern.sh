#!/bin/bash
# SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
# Shows modetest's colour bars at 640x480 until standard input ends.
#
# Usage: show_test_pattern.sh DRIVER legacy|atomic [OPTION]
set -euo pipefail
driver=$1 interface=$2
shift 2

# The first id below a heading of modetest's listing.
first() {
    echo "$listing" | sed -n "/^$1:/{n;n;s/\t.*//p}"
}
listing=$(modetest -M "$driver" -c -p)
crtc=$(first CRTCs)
if [ "$interface" = atomic ]; then
    set -- -a -P "$(first Planes)@$crtc:640x480" "$@"
fi
exec modetest -M "$driver" -s "$(first Connectors)@$crtc:640x480" "$@"
