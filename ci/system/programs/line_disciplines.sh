#!/bin/bash
# SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
# Runs the program that the argument names on both ends of a cable. Devices: the two ports.
set -euo pipefail
# shellcheck disable=SC2086
mapfile -t ports < <(realpath $DEVICES)

await() {
    until "$@" >/dev/null 2>&1; do sleep 0.1; done
}

# Sends pings of every byte value from the interface $1, through the cable, to the interface $2.
ping_across() {
    ip netns add other
    ip link set "$2" netns other
    ip address replace 10.9.0.1 peer 10.9.0.2 dev "$1"
    ip link set "$1" up
    ip -n other address replace 10.9.0.2 peer 10.9.0.1 dev "$2"
    ip -n other link set "$2" up
    ping -q -c 3 -A -W 20 -s 256 10.9.0.2 | grep -o '[0-9]* received'
}

case $1 in
slcand)
    modprobe -a slcan can_raw
    for n in 0 1; do
        slcand -F -S 115200 "${ports[n]}" >/dev/null &
        await ip link set "can$n" up
    done
    for n in 0 1; do
        candump -n 1 "can$((1 - n))" &
        await grep "can$((1 - n)) .*raw" /proc/net/can/rcvlist_all
        cansend "can$n" "12$n#00FF11"
        wait $!
    done
    ;;
pppd)
    modprobe ppp_async
    mkdir -p /run/lock
    for n in 0 1; do
        pppd "${ports[n]}" 115200 nodetach local nocrtscts noauth noccp noipv6 unit "$n" \
            "10.9.0.$((n + 1)):10.9.0.$((2 - n))" >/dev/null &
    done
    await grep -x unknown /sys/class/net/ppp0/operstate
    await grep -x unknown /sys/class/net/ppp1/operstate
    ping_across ppp0 ppp1
    ;;
ldattach)
    modprobe slip
    for n in 0 1; do
        ldattach -d -s 115200 SLIP "${ports[n]}" 2>/dev/null &
        await test -e "/sys/class/net/sl$n"
    done
    ping_across sl0 sl1
    ;;
esac

# shellcheck disable=SC2046
kill $(jobs -p)
wait
[ ! -e /run/netns/other ] || ip netns delete other
