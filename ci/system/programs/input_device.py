# SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
"""evtest and evdev on a uinput device. Devices: device_peer.py's data, control and event."""

import fcntl
import os
import re
import select
import signal
import struct
import subprocess

from common import DEVICES, ask_peer, buffer, check, holding, outcome, peek, run_case, syscall

NODE = os.path.realpath(DEVICES[2])
EVENT = struct.Struct("qqHHi")
EV_KEY, EV_ABS, EV_LED = 1, 3, 0x11
BTN_SOUTH, LED_MISC = 0x130, 8
EVIOCGRAB, EVIOCREVOKE, EVIOCGMASK, EVIOCSMASK = 0x40044590, 0x40044591, 0x80104592, 0x40104593


def events(data):
    return [event[2:] for event in EVENT.iter_unpack(data)]


def key_events(value):
    return [(EV_KEY, BTN_SOUTH, value), (0, 0, 0)]


def key_soon(value):
    ask_peer("later", 0.3, "emit", EV_KEY, BTN_SOUTH, value)


def evtest():
    listing = subprocess.run(["evtest"], input="", capture_output=True, text=True, check=False)
    check("listed", f"{NODE}:\tfar end pad" in listing.stderr, True)

    with subprocess.Popen(["evtest", NODE], stdout=subprocess.PIPE, text=True) as program:
        for line in program.stdout:
            print(line, end="")
            if line.startswith("Testing"):
                break
        for event in ((EV_KEY, BTN_SOUTH, 1), (EV_KEY, BTN_SOUTH, 0), (EV_ABS, 0, -42), (EV_ABS, 0, 0)):
            ask_peer("emit", *event)
        lines = [re.sub(r"time [0-9.]+, ", "", program.stdout.readline()) for _ in range(8)]
        program.terminate()
    print(*lines, sep="", end="")
    check("reports", sum("SYN_REPORT" in line for line in lines), 4)


def by_read():
    fd = os.open(NODE, os.O_RDONLY)
    check("too small a buffer", outcome(os.read, fd, 10), "EINVAL")
    for value in (1, 0):
        key_soon(value)
        check("events", events(os.read(fd, 4096)), key_events(value))

    # evdev has no read_iter, so each segment is a read of its own.
    ask_peer("emit", EV_KEY, BTN_SOUTH, 1)
    check("readv", os.readv(fd, [bytearray(30), bytearray(30)]), 24)
    ask_peer("emit", EV_KEY, BTN_SOUTH, 0)


def by_epoll():
    for mode in (0, select.EPOLLET):
        fd = os.open(NODE, os.O_RDONLY | os.O_NONBLOCK)
        epoll = select.epoll()
        epoll.register(fd, select.EPOLLIN | mode)
        for value in (1, 0):
            check("idle", (epoll.poll(0.1), outcome(os.read, fd, 24)), ([], "EAGAIN"))
            key_soon(value)
            check("woken", epoll.poll(), [(fd, select.EPOLLIN)])
            check("reported again", bool(epoll.poll(0.1)), mode == 0)
            check("events", events(os.read(fd, 4096)), key_events(value))
        check("revoke", syscall("ioctl", fd, EVIOCREVOKE, 0), 0)
        check("hung up", epoll.poll(), [(fd, select.EPOLLHUP | select.EPOLLERR)])
        check("read", outcome(os.read, fd, 24), "ENODEV")


def by_sigio():
    fd = os.open(NODE, os.O_RDONLY)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGIO, signal.SIGRTMIN])
    fcntl.fcntl(fd, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(fd, fcntl.F_SETFL, os.O_ASYNC)
    for value, number in ((1, signal.SIGIO), (0, signal.SIGRTMIN)):
        fcntl.fcntl(fd, fcntl.F_SETSIG, number)
        key_soon(value)
        info = signal.sigwaitinfo([number])
        check("code and band", (info.si_code, info.si_band), (1, select.POLLIN | select.POLLRDNORM))
        check("events", events(os.read(fd, 4096)), key_events(value))
    fcntl.fcntl(fd, fcntl.F_SETFL, 0)
    for value in (1, 0):
        ask_peer("emit", EV_KEY, BTN_SOUTH, value)
    check("switched off", signal.sigtimedwait([signal.SIGIO, signal.SIGRTMIN], 0.3), None)


def ioctls():
    fd, other = os.open(NODE, os.O_RDWR), os.open(NODE, os.O_RDWR)
    for length, valid in ((0, 0), (5, 8), (20, 20), (256, 14), (256, 4)):
        into = buffer(valid)
        result = syscall("ioctl", fd, 0x80004506 | length << 16, into)
        print(f"name, {length} in {valid}:", result, result != "EFAULT" and peek(into, valid))

    check("grab", syscall("ioctl", fd, EVIOCGRAB, 1), 0)
    check("second grab", syscall("ioctl", other, EVIOCGRAB, 1), "EBUSY")
    os.close(fd)
    check("grab once the first is closed", syscall("ioctl", other, EVIOCGRAB, 1), 0)

    codes = buffer(16)
    for request, address in ((EVIOCSMASK, holding(b"\x05" + bytes(15))), (EVIOCGMASK, codes)):
        mask = struct.pack("IIQ", EV_ABS, 16, address)
        argument = holding(mask)
        check("mask", (syscall("ioctl", other, request, argument), peek(argument, 16) == mask), (0, True))
        for bad in (0, buffer(0)):
            argument = holding(struct.pack("IIQ", EV_ABS, 16, bad))
            check("bad nested pointer", syscall("ioctl", other, request, argument), "EFAULT")
    check("mask read back", peek(codes, 16), b"\x05" + bytes(15))

    for value, lit in ((1, [LED_MISC]), (0, [])):
        check("write", os.write(other, EVENT.pack(0, 0, EV_LED, LED_MISC, value) + bytes(24)), 48)
        check("lit at the far end", ask_peer("leds"), str(lit))


run_case(globals())
