# SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
"""For the identity scenarios: checks a guest that has local devices beside forwarded ones of the same class."""

import os
import subprocess
import sys
from pathlib import Path

import hidraw
import serial
import udev_view
from common import DEVICES, check, run_case
from evdev import InputDevice, list_devices
from serial.tools import list_ports


def stable_links():
    for entry in Path("/sys/class/devfile").iterdir():
        name, node = ((entry / file).read_text().strip() for file in ("name", "devname"))
        check(name, os.path.realpath(f"/dev/devfile/{name}"), f"/dev/{node}")


def ports():
    """Checks the USB serial ports. The arguments are NAME=SERIAL, one for each port that must exist."""
    stable_links()
    found = [port for port in list_ports.comports() if port.vid]
    check("ports", sorted(f"{port.name}={port.serial_number}" for port in found), sorted(sys.argv[2:]))
    for port in found:
        check("link", [port.serial_number in link for link in udev_view.links_by_id(port.device)], [True])


def open_ports():
    for port in list_ports.comports():
        if port.vid:
            serial.Serial(port.device).close()


def others():
    """Checks the other classes. Devices: hid_peer.py's pad and token, /dev/zero, and vivid's second node."""
    stable_links()
    pads = [device.name.split()[0] for device in map(InputDevice, list_devices()) if device.name.endswith("pad")]
    check("pads", sorted(pads), ["far", "own"])
    for name in ("far", "own"):
        token = hidraw.device()
        token.open(0x1209, 1, f"{name}-1")
        check("feature", token.get_feature_report(3, 9), [3])

    camera = udev_view.sysfs(DEVICES[3])
    check("cameras", len(list(Path("/dev").glob("video*"))), 3)
    check("name", (camera / "name").read_text(), "vivid-000-vid-out\n")
    check("index", (camera / "index").read_text(), "1\n")
    (media,) = (camera / "device").glob("media*")
    check("media node", f"/dev/{media.name}", os.path.realpath("/dev/devfile/media0"))
    check("model", (media / "model").read_text(), "vivid\n")
    check("bus", (camera / "device/subsystem").resolve().name, "platform")
    check("found", "Media Driver Info" in subprocess.check_output(["v4l2-ctl", "-Dd", DEVICES[3]], text=True), True)


def nothing_injected():
    """Checks that a device's name cannot add variables to its uevent.

    The names of the forwarded devices contain a line that sets MODALIAS.
    """
    for node in DEVICES[:2]:
        parent = udev_view.sysfs(node) / "device"
        variables = dict(line.split("=", 1) for line in (parent / "uevent").read_text().splitlines())
        check("named", "far" in variables.get("NAME", variables.get("HID_NAME")), True)
        check("mode", variables.get("DEVMODE"), None)
        # The input core makes an alias of numbers alone, which only its own handlers have.
        check("alias", variables.get("MODALIAS", "")[:7], "input:b" if "NAME" in variables else "")
        check("driver", (parent / "driver").exists(), False)
    check("devices on the HID bus", os.listdir("/sys/bus/hid/devices"), [])


run_case(globals())
