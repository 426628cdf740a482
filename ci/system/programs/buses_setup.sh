#!/bin/bash
# SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
# Makes the test controller's SPI devices, and a simulated GPIO chip with links to it in $WORK.
set -euo pipefail
modprobe -a configfs i2c-core
for module in irq_sim gpio-sim test_controller; do
    insmod "$PROGRAMS/modules/$module.ko"
done
mountpoint -q /sys/kernel/config || mount -t configfs none /sys/kernel/config

cd /sys/kernel/config/gpio-sim
mkdir -p board/bank/line0 board/bank/line3/hog board/bank/line7
echo 8 >board/bank/num_lines
echo header >board/bank/label
echo button >board/bank/line0/name
echo led >board/bank/line7/name
echo regulator >board/bank/line3/hog/name
echo output-high >board/bank/line3/hog/direction
echo 1 >board/live

chip=$(cat board/bank/chip_name)
ln -s "/dev/$chip" "$WORK/gpio"
ln -s "/sys/bus/gpio/devices/$chip" "$WORK/lines"
echo pull-up >"$WORK/lines/sim_gpio1/pull"
