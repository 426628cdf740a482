# SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
"""A pty as a controlling terminal, and under other line disciplines. Devices: device_peer.py's data and control."""

import fcntl
import hashlib
import os
import random
import select
import signal
import socket
import struct
import subprocess
import termios
import threading
import tty
from pathlib import Path

from common import (
    DEVICES,
    ask_peer,
    check,
    holding,
    in_child,
    open_port,
    outcome,
    run_case,
    sleeps_in,
    syscall,
    wait_until,
)

PORT = os.path.realpath(DEVICES[0])
TIOCVHANGUP, N_SLCAN = 0x5437, 17
PROMPT = "ready> "


def send(text):
    ask_peer("send", text.encode().hex())


def collect(end):
    """Returns what the far end receives, up to and including `end`."""
    return bytes.fromhex(ask_peer("collect", end.encode().hex())).decode()


def in_session(function):
    def lead():
        os.setsid()
        function()

    check("the session's exit code", in_child(lead), 0)


def take_terminal():
    fd = open_port()
    fcntl.ioctl(fd, termios.TIOCSCTTY, 0)
    return fd


def waiting(fd):
    return struct.unpack("i", fcntl.ioctl(fd, termios.FIONREAD, bytes(4)))[0]


def answer(command):
    """Types a command, and returns the last line before the next prompt."""
    send(command)
    return collect(PROMPT).splitlines()[-2].strip()


def agetty():
    ask_peer("reset")
    login = Path(os.environ["WORK"], "login")
    login.write_text(f"#!/bin/sh\nPS1='{PROMPT}' exec bash --norc --noediting\n")
    login.chmod(0o755)
    getty = subprocess.Popen(
        ["agetty", "--hangup", "--skip-login", "--noissue", "-l", login, PORT.removeprefix("/dev/"), "115200", "dumb"],
        start_new_session=True,
    )
    collect(PROMPT)
    check("/dev/tty", answer("echo $((6 * 7)) >/dev/tty\r"), "42")
    check("ps knows the terminal", "/dev/" + answer("ps -o tty= -p $$\r") == PORT, True)
    check("erase", answer("echo ax\x7fb\r"), "ab")

    send("sh -c 'echo go$((1 + 1)); exec sleep 1000'\r")
    collect("go2")
    check("Ctrl-Z", answer("\x1a").split()[:2], ["[1]+", "Stopped"])
    answer("kill -9 %1; disown -a; echo\r")
    send("sh -c 'echo go$((1 + 2)); exec sleep 1000'\r")
    collect("go3")
    # Ctrl-C also restarts the output that Ctrl-S has stopped.
    send("\x13\x03")
    collect(PROMPT)
    check("Ctrl-C", answer("echo $?\r"), "130")
    check("a background read stops", answer("cat & wait $!; echo $?\r"), "149")

    send("kill -9 %%; exec sh -c 'echo last$((2 + 2)); exit 7'\r")
    collect("last4")
    check("exit status", getty.wait(), 7)
    ask_peer("reopen")


def blocked_read_and_settings():
    """A read that began before the port became a terminal goes on, and the settings outlast the session."""
    fd, received = open_port(), []
    reader = threading.Thread(target=lambda: received.append(os.read(fd, 100)))
    reader.start()
    wait_until(lambda: sleeps_in(reader, "read"))
    edges = select.epoll()
    edges.register(fd, select.EPOLLIN)
    ready, done = os.pipe(), os.pipe()

    if (pid := os.fork()) == 0:
        os.setsid()
        terminal = os.open(PORT, os.O_RDWR | os.O_NOCTTY)
        fcntl.ioctl(terminal, termios.TIOCSCTTY, 0)
        os.write(ready[1], b".")
        os.read(done[0], 1)
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        fcntl.ioctl(terminal, termios.TIOCNOTTY)
        os._exit(0)
    os.read(ready[0], 1)
    ask_peer("send", "ff")
    reader.join()
    check("the earlier read", received, [b"\xff"])
    send("x")
    check("the earlier epoll", edges.poll(), [(fd, select.EPOLLIN)])
    check("read", os.read(fd, 100), b"x")
    subprocess.run(["stty", "-F", PORT, "57600", "icanon", "echo", "onlcr", "rows", "31"], check=True)
    check("speed at the far end", struct.unpack_from("I", bytes.fromhex(ask_peer("settings")), 40)[0], 57600)
    os.write(done[1], b".")
    os.waitpid(pid, 0)
    os.close(fd)
    print("settings at the far end:", ask_peer("settings"))
    subprocess.run(["stty", "-F", PORT, "size"], check=True)


def bulk_data():
    """More than any buffer on the way holds, so the input is throttled before the first read."""

    def session():
        fd, data = take_terminal(), random.Random(2).randbytes(100_000) + b"\xff\x00\x00\xff\xff"
        ask_peer("later", 0, "send", data.hex())
        wait_until(lambda: waiting(fd) > 4000)
        with open(fd, "rb", closefd=False) as port:
            check("read", port.read(len(data)) == data, True)

        ask_peer("expect", len(data))
        termios.tcflow(fd, termios.TCOOFF)
        threading.Timer(0.2, termios.tcflow, (fd, termios.TCOON)).start()
        check("written", os.write(fd, data), len(data))
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        os.close(fd)
        check("arrived", ask_peer("digest"), hashlib.sha256(data).hexdigest())

    in_session(session)


def raw_port_is_not_read_ahead():
    def session():
        ask_peer("reset")
        send("ab")
        for byte in b"a", b"b":
            fd = os.open(PORT, os.O_RDWR)
            check("it is the terminal", os.tcgetpgrp(fd) == os.getpid(), True)
            check("read", os.read(fd, 1), byte)
            os.close(fd)

        fd = os.open(PORT, os.O_RDWR)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        settings = termios.tcgetattr(fd)
        settings[tty.LFLAG] |= termios.ISIG
        termios.tcsetattr(fd, termios.TCSANOW, settings)
        send("\x03")
        check("with ISIG", signal.sigwait([signal.SIGINT]), signal.SIGINT)

    in_session(session)


def flock_ends_with_its_file():
    def session():
        fd = take_terminal()
        other = os.open(PORT, os.O_RDWR | os.O_NOCTTY)
        fcntl.flock(fd, fcntl.LOCK_EX)
        check("while it is open", outcome(fcntl.flock, other, fcntl.LOCK_EX | fcntl.LOCK_NB), "EAGAIN")
        os.close(fd)
        check("afterwards", outcome(fcntl.flock, other, fcntl.LOCK_EX | fcntl.LOCK_NB), None)

    in_session(session)


def vhangup_revokes():
    fd, received = open_port(), []
    reader = threading.Thread(target=lambda: received.append(outcome(os.read, fd, 100)))
    reader.start()
    wait_until(lambda: sleeps_in(reader, "read"))
    fcntl.ioctl(os.open(PORT, os.O_RDWR | os.O_NOCTTY), TIOCVHANGUP)
    reader.join()
    check("the blocked read has ended", received[0] in (b"", "EIO"), True)
    check("write", outcome(os.write, fd, b"x"), "EIO")
    ask_peer("reopen")
    fd = open_port()
    send("y")
    check("a new file", os.read(fd, 100), b"y")


def vhangup_ends_a_drain():
    def session():
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        fd = take_terminal()
        settings = fcntl.ioctl(fd, termios.TCGETS, bytes(36))
        termios.tcflow(fd, termios.TCOOFF)
        os.set_blocking(fd, False)
        outcome(os.write, fd, b"x")
        setter = threading.Thread(target=syscall, args=("ioctl", fd, termios.TCSETSW, holding(settings)))
        setter.start()
        # A native pty keeps no output, so there the call has ended, and the thread's files are gone.
        wait_until(lambda: outcome(sleeps_in, setter, "ioctl"))
        fcntl.ioctl(fd, TIOCVHANGUP)
        setter.join()

    in_session(session)
    ask_peer("reopen")


def far_end_hangs_up():
    def session(unread):
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])
        fd = take_terminal()
        if unread:
            ask_peer("send", "61" * unread)
            wait_until(lambda: waiting(fd) > 4000)
        ask_peer("hang_up")
        check("signal", signal.sigwait([signal.SIGHUP]), signal.SIGHUP)
        check("read", os.read(fd, 1), b"")
        check("write", outcome(os.write, fd, b"x"), "EIO")

    in_session(lambda: session(0))
    # With much unread input, the terminal is throttled.
    in_session(lambda: session(6000))


def slcan():
    subprocess.run(["modprobe", "-a", "slcan", "can_raw"], check=True)
    fd = open_port()
    fcntl.ioctl(fd, termios.TIOCSETD, struct.pack("i", N_SLCAN))
    check("discipline", struct.unpack("i", fcntl.ioctl(fd, termios.TIOCGETD, bytes(4))), (N_SLCAN,))
    subprocess.run(["ip", "link", "set", "can0", "up"], check=True)
    with socket.socket(socket.AF_CAN, socket.SOCK_RAW, socket.CAN_RAW) as bus:
        bus.bind(("can0",))
        bus.send(struct.pack("=IB3x8s", 0x123, 2, b"\xab\xcd"))
        print("sent:", repr(collect("ABCD\r")))
        send("t4561EF\r")
        check("received", struct.unpack("=IB3xB7x", bus.recv(16)), (0x456, 1, 0xEF))
    fcntl.ioctl(fd, termios.TIOCSETD, struct.pack("i", 0))
    send("z")
    check("N_TTY again", os.read(fd, 100), b"z")


run_case(globals())
