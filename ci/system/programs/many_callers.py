# SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
"""Tests with far more callers blocked on one node than the request ring has slots.

Devices: device_peer.py's data and control, and for one_file_of_many its event.
"""

import collections
import fcntl
import hashlib
import mmap
import os
import signal
import termios
import threading
import time
from pathlib import Path

from common import (
    DEVICES,
    PAGE,
    ask_peer,
    buffer,
    check,
    open_port,
    outcome,
    peek,
    run_case,
    sleeps_in,
    syscall,
)

EVIOCGRAB = 0x40044590
EV_KEY, BTN_SOUTH = 1, 0x130

threading.stack_size(256 << 10)


class Callers:
    """Threads that each make one system call. The constructor returns once all have blocked in it."""

    def __init__(self, name, each):
        self.results = []
        self.threads = [self.start(name, arguments) for arguments in each]
        for thread in self.threads:
            while not self.results and not sleeps_in(thread, name):
                time.sleep(0.01)
        check(f"of {len(self.threads)} calls of {name}, these have returned", self.results, [])

    def start(self, name, arguments):
        thread = threading.Thread(
            target=lambda: self.results.append(syscall(name, *arguments)), daemon=True
        )
        thread.start()
        return thread

    def interrupt(self, index):
        signal.signal(signal.SIGUSR1, lambda *_: None)
        signal.pthread_kill(self.threads[index].ident, signal.SIGUSR1)
        self.threads[index].join()
        return self.results.pop()

    def join(self):
        for thread in self.threads:
            thread.join()
        return dict(collections.Counter(self.results))


def another_file(flags=0):
    return os.open(DEVICES[0], os.O_RDWR | os.O_NOCTTY | flags)


def readers():
    """Blocks 1000 readers, most on one file. Each ask_peer() call shows that another node still works."""
    fd, into = open_port(), buffer(1)
    files = [fd] * 700 + [another_file() for _ in range(300)]
    callers = Callers("read", [(file, into, 1) for file in files])

    ask_peer("expect", 2)
    check("write on the same file", os.write(fd, b"hi"), 2)
    check("arrived", ask_peer("digest"), hashlib.sha256(b"hi").hexdigest())
    check("non-blocking read", outcome(os.read, another_file(os.O_NONBLOCK), 1), "EAGAIN")
    check("ioctl", syscall("ioctl", fd, termios.FIONREAD, buffer(4)), 0)
    check("signals", [callers.interrupt(index) for index in (0, 699, 999)], ["EINTR"] * 3)
    ask_peer("send", bytes(997).hex())
    check("results", callers.join(), {1: 997})


def writers():
    """TCSETSW waits for the writers to finish. Linux does not let a signal end that wait."""
    fd, data, settings = open_port(), buffer(8, fill=7), buffer(64)
    syscall("ioctl", fd, termios.TCGETS, settings)
    termios.tcflow(fd, termios.TCOOFF)
    writing = Callers("write", [(another_file(), data, 8) for _ in range(250)])
    draining = Callers("ioctl", [(fd, termios.TCSETSW, settings)] * 250)

    ask_peer("send", b"hi".hex())
    check("read", os.read(fd, 8), b"hi")
    check("signal", writing.interrupt(-1), "EINTR")
    ask_peer("expect", 249 * 8)
    termios.tcflow(fd, termios.TCOON)
    check("results", [writing.join(), draining.join()], [{8: 249}, {0: 250}])
    check("arrived", ask_peer("digest"), hashlib.sha256(bytes([7]) * 249 * 8).hexdigest())


def available_mib():
    lines = Path("/proc/meminfo").read_text(encoding="ascii").splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("MemAvailable")) >> 10


def resident(address, length):
    pages = length // PAGE
    flags = buffer(pages)
    assert syscall("mincore", address, length, flags) == 0
    return sum(flag & 1 for flag in peek(flags, pages))


def untouched_buffers():
    size, flags = 8 << 20, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    files = [open_port()] + [another_file() for _ in range(39)]
    buffers = [syscall("mmap", 0, size, mmap.PROT_WRITE, flags, -1, 0) for _ in files]
    before = available_mib()
    callers = Callers("read", [(file, into, size) for file, into in zip(files, buffers, strict=True)])
    # The limit is generous because the threads' own memory can take some huge pages.
    check("they take a fraction of their 320 MiB", before - available_mib() < 64, True)
    check("pages of the buffers in memory", sum(resident(into, size) for into in buffers), 0)
    for count in range(1, 41):
        ask_peer("send", "00")
        while len(callers.results) < count:
            time.sleep(0.001)
    check("results", callers.join(), {1: 40})


def one_file_of_many():
    """A grab sends events only to the last reader, which must get them although 119 others wait ahead of it."""
    files = [os.open(DEVICES[2], os.O_RDONLY) for _ in range(120)]
    fcntl.ioctl(files[-1], EVIOCGRAB, 1)
    into = buffer(48)
    callers = Callers("read", [(file, into, 48) for file in files])
    ask_peer("emit", EV_KEY, BTN_SOUTH, 1)
    callers.threads[-1].join()
    check("the last reader", callers.results, [48])
    fcntl.ioctl(files[-1], EVIOCGRAB, 0)
    ask_peer("emit", EV_KEY, BTN_SOUTH, 0)
    check("results", callers.join(), {48: 120})


run_case(globals())
