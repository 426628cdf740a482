#!/bin/sh
# SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
# Runs in a guest that has no agent. Takes one command a line from its forwarded serial port, and
# answers each with a line: the status, and the output.
export PATH=/usr/sbin:/usr/bin
port=/dev/devfile/ttyUSB0

if [ $$ = 1 ]; then
    /usr/lib/systemd/systemd-udevd --daemon
    for device in /sys/bus/virtio/devices/*; do
        echo add >"$device/uevent"
    done
    # Obey `virsh shutdown` and `virsh reboot`, which press the power button.
    modprobe -a button evdev
    for name in /sys/class/input/event*/device/name; do
        event=${name%/device/name}
        grep -q 'Power Button' "$name" || continue
        head -c 24 "/dev/input/${event##*/}" >/dev/null && busybox poweroff -f &
    done
    echo "port-shell is ready"
fi

# The port's node disappears when the daemon ends, and comes back with the next daemon.
while sleep 0.5; do
    [ -e $port ] || continue
    {
        echo "booted $(cat /proc/sys/kernel/random/boot_id)"
        while read -r command; do
            output=$(sh -eo pipefail -c "$command" 2>&1 </dev/null)
            echo "$? $(printf %s "$output" | tr '\n' ' ')"
        done
    } <>$port >&0
done
