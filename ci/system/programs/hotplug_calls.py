# SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
"""The guest's programs for the scenario hotplug/mishaps."""

import contextlib
import os
import select
import struct

from common import DEVICES, libc, run_case

IN_CREATE = 0x100


def polls():
    """After each line of input, polls a serial port that has room to write and nothing to read."""
    first, second, third = (os.open(DEVICES[0], os.O_RDWR | os.O_NOCTTY) for _ in range(3))
    poll, epoll = select.poll(), select.epoll()
    input("open\n")
    poll.register(first, select.POLLIN)
    epoll.register(second, select.EPOLLIN)
    input(f"{poll.poll(100)} {select.select([third], [], [], 0.1)[0]} {epoll.poll(0.1)}\n")
    epoll.modify(second, select.EPOLLOUT | select.EPOLLET)
    print("waiting", flush=True)
    input(f"{[events for _, events in epoll.poll()]}\n")
    poll.modify(first, select.POLLOUT)
    print("asking", flush=True)
    print([events for _, events in poll.poll(0)])


def open_at_once():
    """Opens each new node at real-time priority, before the thread that created the node can run again."""
    inotify = libc.inotify_init()
    watches = {libc.inotify_add_watch(inotify, path, IN_CREATE): path for path in (b"/dev/", b"/dev/snd/")}
    os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))
    print("watching", flush=True)
    while events := os.read(inotify, 4096):
        while events:
            watch, length = struct.unpack_from("i8xI", events)
            name, events = events[16 : 16 + length].rstrip(b"\0"), events[16 + length :]
            with contextlib.suppress(OSError):
                os.close(os.open(watches[watch] + name, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY))


run_case(globals())
