# SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
"""Prints what the open files of a serial port do once the port has been unplugged."""

import fcntl
import os
import select
import termios
import threading
import tty

from common import DEVICES, outcome, sleeps_in, wait_until

fd = os.open(DEVICES[0], os.O_RDWR | os.O_NOCTTY)
tty.setraw(fd)
results = []
reader = threading.Thread(target=lambda: results.append(outcome(os.read, fd, 1)))
reader.start()
wait_until(lambda: sleeps_in(reader, "read"))
poller = select.epoll()
poller.register(fd, select.EPOLLIN)
print("before:", poller.poll(0), flush=True)

poller.poll()
reader.join()
wait_until(lambda: not os.path.exists(DEVICES[0]))
print("blocked read:", results)
print("epoll:", [events for _, events in poller.poll(0)])
print("read:", outcome(os.read, fd, 1))
print("write:", outcome(os.write, fd, b"x"))
print("TCGETS:", outcome(fcntl.ioctl, fd, termios.TCGETS, bytes(64)))
print("TIOCMGET:", outcome(fcntl.ioctl, fd, termios.TIOCMGET, bytes(4)))
print("open:", outcome(os.open, DEVICES[0], os.O_RDWR | os.O_NOCTTY))
print("close:", outcome(os.close, fd))
