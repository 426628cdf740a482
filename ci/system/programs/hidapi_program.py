# SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
"""Tests hidraw with hidapi. Devices: hid_peer.py's token and control, and the hidraw node of QEMU's usb-tablet."""

import os
import select

import hidraw
import udev_view
from common import DEVICES, ask_peer, check, outcome, run_case

TOKEN, _, TABLET = map(os.path.realpath, DEVICES)


def open_token():
    token = hidraw.device()
    token.open(0x1209, 1, "far-1")
    return token


def listed():
    found = {}
    for entry in hidraw.enumerate():
        found.setdefault(entry.pop("path").decode(), []).append(entry)
    print(found[TOKEN], found[TABLET], sep="\n")
    fields = ("vendor_id", "serial_number", "usage_page", "interface_number")
    check("token", [found[TOKEN][0][field] for field in fields], [0x1209, "far-1", 0xFF00, -1])
    check("tablet", [found[TABLET][0][field] for field in fields], [0x0627, "T1", 1, 0])


def udev():
    for node in (TOKEN, TABLET):
        udev_view.show(node)
        parent = udev_view.sysfs(node) / "device"
        print(parent.resolve().name.split(".")[0], (parent / "subsystem").resolve().name)
        print(*(line for line in (parent / "uevent").read_text().splitlines() if line.startswith("HID_")), sep="\n")
        udev_view.show_files(parent, "report_descriptor")


def feature_reports():
    token = open_token()
    check("sent", token.send_feature_report([3, *range(8)]), 9)
    check("heard", ask_peer("next_heard"), "feature 030001020304050607")
    ask_peer("set_feature 03ffeeddcc")
    check("fetched", bytes(token.get_feature_report(3, 64)).hex(), "03ffeeddcc")


def output_report():
    check("written", open_token().write([2, *range(8)]), 9)
    check("heard", ask_peer("next_heard"), "output 020001020304050607")


def one_report_for_each_read():
    fd = os.open(TOKEN, os.O_RDWR | os.O_NONBLOCK)
    reports = [f"01{value:016x}" for value in range(3)]
    ask_peer("send_reports", *reports)
    check("ready", select.select([fd], [], [])[0], [fd])
    check("whole", os.read(fd, 4096).hex(), reports[0])
    check("cut", os.read(fd, 2).hex(), reports[1][:4])
    check("the next", os.read(fd, 4096).hex(), reports[2])
    check("no more", outcome(os.read, fd, 4096), "EAGAIN")


run_case(globals())
