#!/bin/bash
# SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
# Runs libgpiod's tools, with gpio_wire.py as the peer. The tools find the chip and its lines by
# name.
set -euo pipefail

gpiodetect
# A line keeps its direction from an earlier run. Reading the line makes it an input again.
gpioget led
gpioinfo
gpioget --chip "${DEVICES%% *}" 0 1
gpioget --chip 0 --active-low --numeric 0 1
gpioget --chip 0 --bias pull-up 2
gpioget --chip 0 --bias pull-down 2
if gpioget --chip 0 3 2>&1; then exit 1; fi

dir=$(mktemp -d)
mkfifo "$dir/edges" "$dir/changes"
# gpiomon and gpionotify print a banner once they are listening.
gpiomon --banner --num-events 2 --format '%E on %l' button >"$dir/edges" &
monitor=$!
exec 3<"$dir/edges"
gpionotify --banner --num-events 2 --format '%l is %E' led >"$dir/changes" &
notifier=$!
exec 4<"$dir/changes"
relay() { read -r line && echo "$line"; }
relay <&3
relay <&4

gpioset --consumer blinker led=1 &
setter=$!
relay <&4
relay <&3
gpioinfo button led
kill $setter
relay <&4
relay <&3
wait $monitor
wait $notifier
wait
gpioinfo button led
