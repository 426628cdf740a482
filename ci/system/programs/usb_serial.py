# SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
"""Serial hardware. Devices: QEMU's usb-serial, a PCI UART wired to it, and two ports of one ACM device."""

import fcntl
import grp
import os
import select
import signal
import struct
import sys
import termios
import time
import tty

import serial
import udev_view
from common import DEVICES, check, in_child, libc, outcome, run_case
from serial.tools import list_ports

NODES = [os.path.realpath(device) for device in DEVICES]
BOTH_LINES = termios.TIOCM_DTR | termios.TIOCM_RTS
TIOCSBRK, TIOCCBRK, TIOCGEXCL, TIOCGDEV = 0x5427, 0x5428, 0x80045440, 0x80045432
CLOSING_WAIT_OFFSET, CLOSING_WAIT_NONE = 40, 65535
NOBODY = 65534


def listed():
    ports = {port.device: port for port in list_ports.comports()}
    for port in (ports[node] for node in NODES[:1] + NODES[2:]):
        print(port.subsystem, port.vid, port.pid, port.serial_number, port.manufacturer, port.product, port.interface)
    ftdi = ports[NODES[0]]
    check("ids", f"{ftdi.vid:04x}:{ftdi.pid:04x} {ftdi.serial_number}", "0403:6001 FAR123")


def udev():
    for node in NODES[:1] + NODES[2:]:
        udev_view.show(node)
    check("link", udev_view.links_by_id(NODES[0]), ["/dev/serial/by-id/usb-QEMU_QEMU_USB_SERIAL_FAR123-if00-port0"])
    check("port's driver", (udev_view.sysfs(NODES[0]) / "device/driver").resolve().name, "ftdi_sio")
    check("devices above the ACM ports", len({udev_view.above(node, "idVendor") for node in NODES[2:]}), 1)
    check("their interfaces", len({udev_view.above(node, "bInterfaceNumber") for node in NODES[2:]}), 2)


def numbers():
    for node in NODES[:1] + NODES[2:]:
        number = os.stat(node).st_rdev
        print(node, os.major(number), os.minor(number))
        fd = os.open(node, os.O_RDWR | os.O_NOCTTY)
        check("TIOCGDEV", struct.unpack("I", fcntl.ioctl(fd, TIOCGDEV, bytes(4))), (number,))


def pci_ids():
    seen = udev_view.properties(NODES[1])
    check("ids", [seen["ID_BUS"], seen["ID_VENDOR_ID"], seen["ID_MODEL_ID"]], ["pci", "0x1b36", "0x0002"])
    udev_view.show_files(udev_view.above(NODES[1], "vendor"), "subsystem_vendor subsystem_device class revision")


def open_as_user(*groups):
    """Returns how an open ends for a user without privilege."""

    def attempt():
        os.setgroups([grp.getgrnam(group).gr_gid for group in groups])
        os.setgid(NOBODY)
        os.setuid(NOBODY)
        result = outcome(os.open, NODES[0], os.O_RDWR | os.O_NOCTTY)
        os.write(writer, b"opened" if isinstance(result, int) else result.encode())

    reader, writer = os.pipe()
    assert in_child(attempt) == 0
    return os.read(reader, 100).decode()


def dialout():
    check("in no group", open_as_user(), "EACCES")
    check("in dialout", open_as_user("dialout"), "opened")


def exclusive():
    fd = os.open(NODES[0], os.O_RDWR | os.O_NOCTTY)
    for request, state, second in ((termios.TIOCEXCL, 1, "EBUSY"), (termios.TIOCNXCL, 0, "opened")):
        fcntl.ioctl(fd, request)
        os.close(os.open(NODES[0], os.O_RDWR | os.O_NOCTTY))
        check("exclusive, after root's open", struct.unpack("i", fcntl.ioctl(fd, TIOCGEXCL, bytes(4))), (state,))
        check("second open", open_as_user("dialout"), second)


def data():
    with serial.Serial(NODES[0], 115200) as usb, serial.Serial(NODES[1], 115200) as uart:
        for sender, receiver in ((usb, uart), (uart, usb)):
            for start in range(0, 256, 16):
                sender.write(sent := bytes(range(start, start + 16)))
                assert receiver.read(16) == sent
            print("all byte values arrive")


def open_first_port():
    """With the argument `terminal`, the port becomes the caller's controlling terminal."""
    fd = os.open(NODES[0], os.O_RDWR | os.O_NOCTTY)
    if "terminal" in sys.argv:
        fcntl.ioctl(fd, termios.TIOCSCTTY, 0)
    return fd


def modem_lines():
    fd = open_first_port()
    for lines in (termios.TIOCM_DTR, termios.TIOCM_RTS, 0, BOTH_LINES):
        fcntl.ioctl(fd, termios.TIOCMSET, struct.pack("i", lines))
        (seen,) = struct.unpack("i", fcntl.ioctl(fd, termios.TIOCMGET, bytes(4)))
        check("lines", seen & BOTH_LINES, lines)
    os.close(fd)


def send_break():
    fd = open_first_port()
    termios.tcsendbreak(fd, 0)
    fcntl.ioctl(fd, TIOCSBRK)
    fcntl.ioctl(fd, TIOCCBRK)
    os.close(fd)


def with_unsent_bytes():
    """Returns an open port whose output cannot drain, because nothing reads the gadget's end."""
    fd = os.open(NODES[2], os.O_RDWR | os.O_NOCTTY)
    tty.setraw(fd, termios.TCSANOW)
    os.write(fd, bytes(100))
    assert struct.unpack("i", fcntl.ioctl(fd, termios.TIOCOUTQ, bytes(4))) != (0,)
    return fd


def signal_ends_close():
    def killed():
        with_unsent_bytes()
        os.kill(os.getpid(), signal.SIGTERM)

    def interrupted():
        signal.signal(signal.SIGALRM, lambda *_: None)
        fd = with_unsent_bytes()
        signal.setitimer(signal.ITIMER_REAL, 0.2, 0.2)
        check("close", libc.close(fd), 0)

    for program in killed, interrupted:
        start = time.monotonic()
        print("exit code:", in_child(program))
        os.close(os.open(NODES[2], os.O_RDWR | os.O_NOCTTY | os.O_NONBLOCK))
        # Without a signal, the driver waits 30 s for the bytes to go.
        check("the port is free", time.monotonic() - start < 25, True)


def set_closing_wait(fd, centiseconds):
    settings = bytearray(fcntl.ioctl(fd, termios.TIOCGSERIAL, bytes(72)))
    struct.pack_into("H", settings, CLOSING_WAIT_OFFSET, centiseconds)
    fcntl.ioctl(fd, termios.TIOCSSERIAL, bytes(settings))
    return struct.unpack_from("H", fcntl.ioctl(fd, termios.TIOCGSERIAL, bytes(72)), CLOSING_WAIT_OFFSET)[0]


def closing_wait():
    def unprivileged():
        os.setuid(NOBODY)
        check("a user changes it", outcome(set_closing_wait, fd, 1), "EPERM")
        check("a user keeps it", set_closing_wait(fd, wait), wait)

    for wait in CLOSING_WAIT_NONE, 20:
        fd = with_unsent_bytes()
        check("closing_wait", set_closing_wait(fd, wait), wait)
        assert in_child(unprivileged) == 0
        start = time.monotonic()
        os.close(fd)
        check("close does not wait for the default 30 s", time.monotonic() - start < 25, True)
    set_closing_wait(os.open(NODES[2], os.O_RDWR | os.O_NOCTTY), 3000)


def watch():
    """Prints and returns the requests that reach the FTDI chip, until standard input ends."""
    monitor = os.open("/dev/usbmon0", os.O_RDONLY)
    print("watching", flush=True)
    requests = []
    while monitor in select.select([monitor, sys.stdin], [], [])[0]:
        # From a struct usbmon_packet: the event's type, the flag for "no setup packet", and the
        # setup packet's start.
        kind, no_setup, direction, request, value = struct.unpack_from("8xc5x?25xBBH", os.read(monitor, 65536))
        # A port that becomes a terminal has its flow control, which is request 2, set once more.
        if (kind, no_setup, direction) == (b"S", False, 0x40) and not (request == 2 and "terminal" in sys.argv):
            print(f"request {request}: {value:#06x}", flush=True)
            requests.append((request, value))
    return requests


def watch_modem_lines():
    # In each value, the high byte says which lines change. open() raises both lines, and close()
    # drops both.
    values = [value for request, value in watch() if request == 1]
    check("one request for each call", values[-5:], [0x301, 0x302, 0x300, 0x303, 0x300])


def watch_break():
    states = [value >> 14 for request, value in watch() if request == 4]
    check("break", states[-4:], [1, 0, 1, 0])


run_case(globals())
