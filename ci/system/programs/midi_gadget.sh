#!/bin/bash
# SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
# Plugs in or unplugs a USB MIDI interface named Keys, for the real snd-usb-audio. What it is sent on
# one of its first two cables comes back on the other. Its third cable has only one direction.
set -eu
gadget=/sys/kernel/config/usb_gadget/midi

create() {
    # With the default buffers, a long SysEx message would not get through natively.
    modprobe snd_seq_midi input_buffer_size=262144 output_buffer_size=262144
    modprobe -a snd_usb_audio dummy_hcd libcomposite usb_f_midi
    mountpoint -q /sys/kernel/config || mount -t configfs none /sys/kernel/config
    mkdir $gadget $gadget/{strings/0x409,configs/c.1,functions/midi.0}
    cd $gadget
    echo 0x1d6b >idVendor
    echo 0x0104 >idProduct
    echo Keys >strings/0x409/product
    echo K1 >strings/0x409/serialnumber
    # The gadget's own card keeps out of the way of the others' numbers.
    echo 7 >functions/midi.0/index
    echo 3 >functions/midi.0/in_ports
    echo 2 >functions/midi.0/out_ports
    ln -s functions/midi.0 configs/c.1
}

case $1 in
plug)
    [ -d $gadget ] || create
    echo dummy_udc.0 >$gadget/UDC
    aconnect f_midi:0 f_midi:1
    aconnect f_midi:1 f_midi:0
    until [ -e /proc/asound/Keys ]; do sleep 0.1; done
    ;;
unplug)
    echo >$gadget/UDC
    ;;
esac
