# SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
"""Makes test devices and plays their other end. It runs where the devices live: device_peer.py DIR [--input]

DIR/data is a pty whose master this program holds. DIR/control is a pty on which it takes one command a line: the name
of a method of Peer, and its arguments. With --input, DIR/event is a uinput device.
"""

import fcntl
import hashlib
import os
import sys
import termios
import threading
import time
import tty
from pathlib import Path

TCGETS2, TIOCVHANGUP = 0x802C542A, 0x5437


def make_pty(link):
    master, slave = os.openpty()
    # Raw, by the same settings in every version of Python.
    settings = termios.tcgetattr(slave)
    settings[tty.IFLAG] = settings[tty.OFLAG] = settings[tty.LFLAG] = 0
    termios.tcsetattr(slave, termios.TCSANOW, settings)
    link.unlink(missing_ok=True)
    link.symlink_to(os.ttyname(slave))
    return master, slave


def make_input(link):
    from evdev import AbsInfo, UInput, ecodes

    axis = AbsInfo(value=0, min=-100, max=100, fuzz=0, flat=3, resolution=7)
    abilities = {
        ecodes.EV_KEY: [ecodes.BTN_SOUTH, ecodes.BTN_EAST],
        ecodes.EV_ABS: [(ecodes.ABS_X, axis)],
        ecodes.EV_LED: [ecodes.LED_MISC],
    }
    device = UInput(abilities, name="far end pad", vendor=0x1234, product=0x5678)
    link.symlink_to(device.device.path)
    return device


class Peer:
    def __init__(self, directory, with_input):
        self.master, self.slave = make_pty(directory / "data")
        self.path = directory / "data"
        self.control, _ = make_pty(directory / "control")
        self.input = make_input(directory / "event") if with_input else None
        self.raw = termios.tcgetattr(self.slave)

    def reset(self):
        termios.tcsetattr(self.slave, termios.TCSANOW, self.raw)
        termios.tcflush(self.slave, termios.TCIOFLUSH)
        termios.tcflush(self.master, termios.TCIOFLUSH)
        fcntl.ioctl(self.slave, termios.TIOCSWINSZ, bytes(8))

    def later(self, delay, command, *arguments):
        threading.Timer(float(delay), getattr(self, command), arguments).start()

    def send(self, data):
        os.write(self.master, bytes.fromhex(data))

    def trickle(self, count):
        """Sends 0, 1, 2 ... with pauses in between."""
        for value in range(int(count)):
            os.write(self.master, bytes([value % 256]))
            time.sleep(0.001 * (value % 4))

    def expect(self, count):
        """Starts to read `count` bytes in the background, so that a test's write finishes without a further command."""
        self.received = bytearray()

        def receive():
            while missing := int(count) - len(self.received):
                self.received += os.read(self.master, missing)

        self.receiver = threading.Thread(target=receive, daemon=True)
        self.receiver.start()

    def digest(self):
        self.receiver.join()
        return hashlib.sha256(self.received).hexdigest()

    def collect(self, end):
        received = b""
        while not received.endswith(bytes.fromhex(end)):
            received += os.read(self.master, 1)
        return received.hex()

    def hang_up(self):
        fcntl.ioctl(self.slave, TIOCVHANGUP)
        self.reopen()

    def reopen(self):
        """Replaces the slave's file, which a hang-up makes useless."""
        os.dup2(fd := os.open(self.path, os.O_RDWR | os.O_NOCTTY), self.slave)
        os.close(fd)
        termios.tcflow(self.slave, termios.TCOON)

    def settings(self):
        return fcntl.ioctl(self.slave, TCGETS2, bytes(44)).hex()

    def emit(self, kind, code, value):
        self.input.write(int(kind), int(code), int(value))
        self.input.syn()

    def leds(self):
        return self.input.device.leds()

    def serve(self):
        for line in os.fdopen(self.control, closefd=False):
            command, *arguments = line.split()
            os.write(self.control, f"{getattr(self, command)(*arguments)}\n".encode())


def main():
    directory = Path(sys.argv[1])
    directory.mkdir(parents=True, exist_ok=True)
    peer = Peer(directory, "--input" in sys.argv)
    if os.fork() == 0:
        peer.serve()
    os._exit(0)


main()
