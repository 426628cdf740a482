# SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
"""stty and pyserial on a pty. Devices: device_peer.py's data and control."""

import hashlib
import os
import pty
import random
import signal
import struct
import subprocess
import termios
import time

import serial
from common import DEVICES, ask_peer, check, open_port, run_case

PORT = DEVICES[0]


def stty():
    ask_peer("reset")
    subprocess.run(["stty", "-F", PORT, "57600", "cstopb", "intr", "^A", "rows", "31"], check=True)
    subprocess.run(["stty", "-F", PORT, "-a"], check=True)
    settings = bytes.fromhex(ask_peer("settings"))
    check("speed at the far end", struct.unpack_from("I", settings, 40)[0], 57600)


def all_byte_values():
    ask_peer("reset")
    data = bytes(range(256))
    with serial.Serial(PORT, 115200) as port:
        ask_peer("expect", 256)
        port.write(data)
        port.flush()
        check("written", ask_peer("digest"), hashlib.sha256(data).hexdigest())
        ask_peer("send", data.hex())
        check("read", port.read(256).hex(), data.hex())
        check("waiting", port.in_waiting, 0)


def odd_rates():
    ask_peer("reset")
    for rate in (74880, 250000, 1234567):
        with serial.Serial(PORT, rate):
            settings = bytes.fromhex(ask_peer("settings"))
            check("speeds at the far end", struct.unpack_from("II", settings, 36), (rate, rate))


def vmin_and_vtime():
    fd = open_port()

    def set_limits(vmin, vtime):
        settings = termios.tcgetattr(fd)
        settings[6][termios.VMIN], settings[6][termios.VTIME] = vmin, vtime
        termios.tcsetattr(fd, termios.TCSANOW, settings)

    set_limits(0, 0)
    check("neither", os.read(fd, 10), b"")

    set_limits(0, 3)
    start = time.monotonic()
    check("VTIME alone", os.read(fd, 10), b"")
    check("waited", time.monotonic() - start > 0.25, True)

    set_limits(3, 0)
    ask_peer("send", b"ab".hex())
    ask_peer("later", 0.5, "send", b"c".hex())
    check("VMIN alone", os.read(fd, 10), b"abc")

    set_limits(5, 2)
    ask_peer("later", 0.5, "send", b"de".hex())
    check("both", os.read(fd, 10), b"de")


def megabyte_then_close():
    data = random.Random(1).randbytes(1 << 20)
    fd = open_port()
    ask_peer("expect", len(data))
    written = os.write(fd, data)
    os.close(fd)
    check("written", written, len(data))
    check("arrived", ask_peer("digest"), hashlib.sha256(data).hexdigest())


def ctrl_c():
    fd = open_port()
    pid, terminal = pty.fork()
    if pid == 0:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        os.execvp("cat", ["cat", PORT])
    ask_peer("send", b"x".hex())
    check("cat is reading", os.read(terminal, 10), b"x")
    time.sleep(0.5)
    os.write(terminal, b"\x03")
    check("cat ended by", os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), -signal.SIGINT)
    ask_peer("send", b"y".hex())
    check("its read took nothing with it", os.read(fd, 10), b"y")


run_case(globals())
