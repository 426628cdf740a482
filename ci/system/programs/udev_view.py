# SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
"""Prints what udev and sysfs say about nodes, except for what depends on device numbers: udev_view.py NODE..."""

import grp
import os
import stat
import subprocess
import sys
from pathlib import Path

NUMBERED = ("DEVPATH", "DEVNAME", "DEVLINKS", "MAJOR", "MINOR", "USEC_", "ID_PATH", "ID_FOR_SEAT")
USB_DEVICE_FILES = (
    "idVendor idProduct bcdDevice version speed bDeviceClass bDeviceSubClass bDeviceProtocol "
    "bNumInterfaces bConfigurationValue manufacturer product serial"
)
USB_INTERFACE_FILES = "bInterfaceNumber bInterfaceClass bInterfaceSubClass bInterfaceProtocol bNumEndpoints interface"


def sysfs(node):
    number = os.stat(node).st_rdev
    return Path(f"/sys/dev/char/{os.major(number)}:{os.minor(number)}").resolve()


def above(node, file):
    """The nearest directory above a node that has `file`."""
    return next((directory for directory in sysfs(node).parents if (directory / file).is_file()), None)


def properties(node):
    lines = subprocess.check_output(["udevadm", "info", "--query=property", node], text=True)
    return dict(line.split("=", 1) for line in lines.splitlines())


def links_by_id(node):
    return sorted(link for link in properties(node).get("DEVLINKS", "").split() if "/by-id/" in link)


def show_files(directory, names):
    for name in names.split():
        print(f"  {name}:", (directory / name).read_bytes() if (directory / name).exists() else None)


def show(node):
    status = os.stat(node)
    print(sysfs(node).name.rstrip("0123456789"), stat.filemode(status.st_mode), grp.getgrgid(status.st_gid).gr_name)
    for name, value in sorted(properties(node).items()):
        # udev lists tags in the order of a hash with a random key.
        if name.endswith("TAGS"):
            print(f"  {name}={sorted(value.split(':'))}")
        elif not name.startswith(NUMBERED):
            print(f"  {name}={value}")
    for link in links_by_id(node):
        print(" ", link)
        assert os.path.samefile(link, node)
    if interface := above(node, "bInterfaceNumber"):
        print("  driver:", (interface / "driver").resolve().name)
        show_files(interface, USB_INTERFACE_FILES)
        show_files(interface.parent, USB_DEVICE_FILES)


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        show(argument)
