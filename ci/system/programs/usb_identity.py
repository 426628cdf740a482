# SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
"""The parents of nodes. Devices: an FTDI adapter behind a hub, an ACM gadget, a tablet's hidraw node, a PCI UART."""

import ctypes
import os
import re
import stat
import subprocess
from pathlib import Path

import udev_view
from common import DEVICES, check, outcome, run_case

FTDI, ACM, TABLET, UART = NODES = [os.path.realpath(device) for device in DEVICES]
BUS = Path("/sys/bus/usb/devices")
NOBODY = 65534
DEVICE_FILES = "devpath descriptors bMaxPacketSize0 bNumConfigurations bmAttributes bMaxPower configuration rx_lanes"
RULE = 'ACTION=="add", SUBSYSTEM=="usb-serial", DRIVER=="ftdi_sio", ATTR{latency_timer}="2"\n'


def device_of(node):
    return udev_view.above(node, "idVendor")


def number(directory, name):
    return int((directory / name).read_text())


def interfaces(device):
    return sorted(device.glob(f"{device.name}:*"))


def sysfs():
    for node in FTDI, ACM, TABLET:
        device = device_of(node)
        bus, address = number(device, "busnum"), number(device, "devnum")
        udev_view.show_files(device, DEVICE_FILES)
        check("name", device.name == f"{bus}-{(device / 'devpath').read_text().strip()}", True)
        raw = os.stat(f"/dev/bus/usb/{bus:03}/{address:03}").st_rdev
        check("raw node", (os.major(raw), Path(f"/sys/dev/char/189:{os.minor(raw)}").resolve() == device), (189, True))
        check("listed", all((BUS / it.name).resolve() == it for it in (device, *interfaces(device))), True)
        for interface in interfaces(device):
            print(interface.name.split("-")[1], (interface / "driver").resolve().name)
            udev_view.show_files(interface, f"{udev_view.USB_INTERFACE_FILES} bAlternateSetting modalias")
    check("ports", device_of(FTDI).name.split("-")[1], "2.3")
    check("interfaces", len(interfaces(device_of(ACM))), 2)


def hardware_database():
    parents = [it for node in (FTDI, ACM, TABLET) for it in (device_of(node), *interfaces(device_of(node)))]
    for path in *NODES, *parents, udev_view.above(UART, "vendor"):
        properties = sorted(udev_view.properties(path).items())
        wanted = ("MODALIAS", "ID_USB_INTERFACES", "ID_AUTOSUSPEND", "ID_BUS")
        print([item for item in properties if item[0] in wanted or item[0].endswith("_FROM_DATABASE")])
    check("class", udev_view.properties(ACM)["ID_USB_CLASS_FROM_DATABASE"], "Communications")
    check("path", udev_view.properties(FTDI)["ID_PATH"].rsplit("-usb-")[-1], "0:2.3:1.0")


def run_lsusb(*arguments):
    """Runs it as a user who may not open the devices, so that a native run has only sysfs too."""
    nobody = ["setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]
    result = subprocess.run([*nobody, "lsusb", *arguments], check=True, capture_output=True, text=True)
    print(result.stderr, end="")
    return re.sub(r"(Bus|Device|Dev) \d{3}", r"\1 N", result.stdout)


def lsusb():
    check("listed", [ids in run_lsusb() for ids in ("0403:6001", "0525:a4a7", "0627:0001")], [True] * 3)
    for ids in "0403:6001", "0525:a4a7", "0627:0001":
        print(run_lsusb("-v", "-d", ids))
    leaves = sorted(line for line in run_lsusb("-t").splitlines() if "hub" not in line)
    print(*leaves, sep="\n")
    check("interfaces", len(leaves), 4)


def libserialport():
    library = ctypes.CDLL("libserialport.so.0")
    library.sp_get_port_usb_serial.restype = ctypes.c_char_p
    for node, expected in (FTDI, (0x0403, 0x6001, b"FAR123")), (ACM, (0x0525, 0xA4A7, b"ACM456")):
        port, vendor, product = ctypes.c_void_p(), ctypes.c_int(), ctypes.c_int()
        check("port", library.sp_get_port_by_name(node.encode(), ctypes.byref(port)), 0)
        check("result", library.sp_get_port_usb_vid_pid(port, ctypes.byref(vendor), ctypes.byref(product)), 0)
        check("ids", (vendor.value, product.value, library.sp_get_port_usb_serial(port)), expected)


def settings():
    port = Path("/sys/bus/usb-serial/devices", os.path.basename(FTDI))
    timer, event, trigger = port / "latency_timer", port / "event_char", udev_view.sysfs(UART) / "rx_trig_bytes"
    print(*(stat.filemode(file.stat().st_mode) for file in (timer, event, trigger)))
    check("at first", timer.read_text(), "16\n")
    check("written", (timer.write_text("1\n"), timer.read_text()), (2, "1\n"))
    check("refused by the driver", (outcome(timer.write_text, "256"), timer.read_text()), ("EINVAL", "1\n"))
    check("write only", (outcome(event.write_text, "0x200"), outcome(event.read_text)), ("EINVAL", "EACCES"))
    check("no setting", outcome((port / "port_number").write_text, "1"), "EACCES")
    for level in "4\n", "8\n":
        check("the node's own", (trigger.write_text(level), trigger.read_text()), (2, level))

    rules = Path("/run/udev/rules.d/99-latency.rules")
    rules.parent.mkdir(exist_ok=True)
    rules.write_text(RULE, encoding="ascii")
    subprocess.run(["udevadm", "control", "--reload"], check=True)
    subprocess.run(["udevadm", "trigger", "--settle", "--action=add", port], check=True)
    rules.unlink()
    check("by a rule", timer.read_text(), "2\n")


run_case(globals())
