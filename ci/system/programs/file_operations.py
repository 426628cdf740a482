# SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
"""Tests the system calls on a pty, including their errors. Devices: device_peer.py's data and control."""

import fcntl
import hashlib
import mmap
import os
import select
import signal
import struct
import termios
import threading
import time

from common import (
    DEVICES,
    ask_peer,
    buffer,
    check,
    holding,
    open_port,
    outcome,
    peek,
    run_case,
    syscall,
)


def catch_alarm(restart):
    signal.signal(signal.SIGALRM, lambda *_: None)
    signal.siginterrupt(signal.SIGALRM, not restart)


def wait_for_input(fd, count):
    while struct.unpack("i", fcntl.ioctl(fd, termios.FIONREAD, bytes(4)))[0] < count:
        time.sleep(0.01)


def eintr_and_restart():
    fd, into = open_port(), buffer(8)
    catch_alarm(restart=False)
    signal.setitimer(signal.ITIMER_REAL, 0.1, 0.1)
    check("without SA_RESTART", syscall("read", fd, into, 8), "EINTR")

    catch_alarm(restart=True)
    ask_peer("later", 1, "send", b"ok".hex())
    check("with SA_RESTART", syscall("read", fd, into, 8), 2)
    check("buffer", peek(into, 4), b"ok\xee\xee")

    catch_alarm(restart=False)
    big = 1 << 20
    written = syscall("write", fd, buffer(big), big)
    check("an interrupted write is short", 0 < written < big, True)
    signal.setitimer(signal.ITIMER_REAL, 0)


def signal_storm():
    fd, into, count = open_port(), buffer(64), 600
    ask_peer("later", 0, "trickle", count)
    catch_alarm(restart=False)
    signal.setitimer(signal.ITIMER_REAL, 0.003, 0.003)
    received, never_blocking = b"", set()
    while len(received) < count:
        if (result := syscall("read", fd, into, 64)) != "EINTR":
            received += peek(into, result)
        never_blocking.add(syscall("ioctl", fd, termios.TCGETS, into))
    signal.setitimer(signal.ITIMER_REAL, 0)
    check("each byte came once", received == bytes(i % 256 for i in range(count)), True)
    check("results of a call that never blocks", never_blocking, {0})


def killed_reader():
    fd = open_port()
    for _ in range(3):
        if (pid := os.fork()) == 0:
            syscall("read", fd, buffer(1 << 20), 1 << 20)
            os._exit(1)
        time.sleep(0.3)
        os.kill(pid, signal.SIGKILL)
        check("ended by", os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), -signal.SIGKILL)
    ask_peer("send", b"z".hex())
    check("next reader", os.read(fd, 8), b"z")


def blocked_calls_delay_no_other():
    fd, received = open_port(), []
    readers = [threading.Thread(target=lambda: received.append(os.read(fd, 1))) for _ in range(40)]
    for reader in readers:
        reader.start()
    time.sleep(0.5)
    ask_peer("expect", 2)
    check("write on the same file", os.write(fd, b"hi"), 2)
    check("arrived", ask_peer("digest"), hashlib.sha256(b"hi").hexdigest())
    ask_peer("send", bytes(range(40)).hex())
    for reader in readers:
        reader.join()
    check("read", b"".join(sorted(received)), bytes(range(40)))


def nonblocking():
    fd = open_port(os.O_NONBLOCK)
    check("from open", outcome(os.read, fd, 1), "EAGAIN")
    fcntl.fcntl(fd, fcntl.F_SETFL, 0)
    ask_peer("later", 0.5, "send", b"a".hex())
    check("cleared by F_SETFL", os.read(fd, 1), b"a")
    fcntl.ioctl(fd, termios.FIONBIO, struct.pack("i", 1))
    check("set by FIONBIO", outcome(os.read, fd, 1), "EAGAIN")
    check("a large write is short", 0 < os.write(fd, bytes(1 << 20)) < 1 << 20, True)


def bad_addresses():
    fd = open_port(os.O_NONBLOCK)
    check("read, no data", syscall("read", fd, buffer(0), 8), "EAGAIN")
    check("write", syscall("write", fd, buffer(0), 8), "EFAULT")
    for request in (termios.TCGETS, termios.TCSETS, termios.TIOCGWINSZ):
        check("NULL", syscall("ioctl", fd, request, 0), "EFAULT")
        check("too short", syscall("ioctl", fd, request, buffer(3)), "EFAULT")
    check("just long enough", syscall("ioctl", fd, termios.TCGETS, buffer(36)), 0)

    read_only = syscall("mmap", 0, 4096, mmap.PROT_READ, mmap.MAP_PRIVATE | mmap.MAP_ANON, -1, 0)
    check("read-only", syscall("ioctl", fd, termios.TCGETS, read_only), "EFAULT")

    for valid, asked in ((0, 8), (3, 8), (6, 8), (6, 60000), (3, 60000)):
        ask_peer("reset")
        ask_peer("send", b"abcdef".hex())
        wait_for_input(fd, 6)
        into = buffer(valid)
        print(f"read {asked} into {valid}:", syscall("read", fd, into, asked), peek(into, valid))
    print("write 5000 from 3000:", syscall("write", fd, buffer(3000), 5000))


def vectored():
    fd = open_port()
    parts = [b"one", b"", b"two" * 3000, b"three"]
    ask_peer("expect", sum(map(len, parts)))
    check("writev", os.writev(fd, parts), 9008)
    check("arrived", ask_peer("digest"), hashlib.sha256(b"".join(parts)).hexdigest())

    ask_peer("send", b"abcdef".hex())
    wait_for_input(fd, 6)
    into = [bytearray(b".."), bytearray(), bytearray(b"......"), bytearray(b"." * 9000)]
    check("readv", os.readv(fd, into), 6)
    check("segments", b"|".join(part[:6] for part in into), b"ab||cdef..|......")

    segments = struct.pack("4Q", holding(b"good"), 4, buffer(0), 4)
    print("writev, second segment bad:", syscall("writev", fd, holding(segments), 2))
    check("empty", (os.read(fd, 0), os.write(fd, b"")), (b"", 0))


def unsupported():
    fd = open_port()
    check("lseek", outcome(os.lseek, fd, 0, os.SEEK_SET), "ESPIPE")
    check("pread", outcome(os.pread, fd, 1, 0), "ESPIPE")
    check("fsync", outcome(os.fsync, fd), "EINVAL")
    check("mmap", syscall("mmap", 0, 4096, mmap.PROT_READ, mmap.MAP_SHARED, fd, 0), "ENODEV")
    check("unknown ioctl", syscall("ioctl", fd, 0xFFFF5A5A, buffer(16383)), "ENOTTY")
    check("modem lines of a pty", syscall("ioctl", fd, termios.TIOCMGET, buffer(4)), "ENOTTY")
    write_only = os.open(DEVICES[0], os.O_WRONLY | os.O_NOCTTY)
    check("read on a write-only file", outcome(os.read, write_only, 1), "EBADF")


def readiness():
    fd = open_port(os.O_NONBLOCK)
    check("select", select.select([fd], [fd], [fd], 0), ([], [fd], []))
    poller = select.poll()
    poller.register(fd, select.POLLIN)
    check("poll times out", poller.poll(100), [])
    ask_peer("later", 0.3, "send", b"a".hex())
    check("poll is woken", poller.poll(), [(fd, select.POLLIN)])

    other = os.open(DEVICES[0], os.O_RDWR | os.O_NOCTTY)
    os.read(other, 1)
    check("emptied through another file", poller.poll(0), [])

    ask_peer("send", b"b".hex())
    wait_for_input(fd, 1)
    edges = select.epoll()
    edges.register(other, select.EPOLLIN | select.EPOLLET)
    check("ready when added", edges.poll(), [(other, select.EPOLLIN)])
    for _ in range(3):
        check("no edge", edges.poll(0.3), [])
        ask_peer("later", 0.2, "send", b"c".hex())
        check("an edge, though still ready", edges.poll(), [(other, select.EPOLLIN)])
    edges.modify(other, select.EPOLLOUT)
    check("another mask", edges.poll(), [(other, select.EPOLLOUT)])


def sigio_without_an_owner():
    fd = open_port()
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGIO])
    fcntl.fcntl(fd, fcntl.F_SETFL, os.O_ASYNC)
    ask_peer("send", b"a".hex())
    check("signal", signal.sigwaitinfo([signal.SIGIO]).si_signo, signal.SIGIO)
    check("read", os.read(fd, 8), b"a")


run_case(globals())
