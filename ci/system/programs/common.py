# SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
"""Helpers for the Python test programs.

A program prints what it observes, so that a native run can be compared with a forwarded one.
"""

import contextlib
import ctypes
import errno
import mmap
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

DEVICES = os.environ["DEVICES"].split()
PAGE = mmap.PAGESIZE

libc = ctypes.CDLL(None, use_errno=True)
libc.syscall.restype = ctypes.c_long

# The numbers on x86-64 and on arm64.
SYSCALL_NUMBERS = {
    "read": (0, 63),
    "write": (1, 64),
    "lseek": (8, 62),
    "mmap": (9, 222),
    "mprotect": (10, 226),
    "munmap": (11, 215),
    "ioctl": (16, 29),
    "readv": (19, 65),
    "writev": (20, 66),
    "mincore": (27, 232),
}
SYSCALLS = {name: numbers[os.uname().machine == "aarch64"] for name, numbers in SYSCALL_NUMBERS.items()}


def syscall(name, *arguments):
    """Returns the result or the errno's name. Unlike Python's own calls, it does not retry after EINTR."""
    words = [ctypes.c_long(argument) for argument in arguments]
    result = libc.syscall(ctypes.c_long(SYSCALLS[name]), *words)
    return errno.errorcode[ctypes.get_errno()] if result == -1 else result


def outcome(function, *arguments):
    """Returns the function's result, or the errno's name if it raises OSError."""
    try:
        return function(*arguments)
    except OSError as error:
        return errno.errorcode[error.errno]


def buffer(valid, fill=0xEE):
    """Returns the address of `valid` usable bytes. Any access to the 64 KiB after them faults."""
    usable = -(-valid // PAGE) * PAGE
    start = syscall("mmap", 0, usable + 65536, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
    syscall("mprotect", start, usable, mmap.PROT_READ | mmap.PROT_WRITE)
    ctypes.memset(start, fill, usable)
    return start + usable - valid


def holding(data):
    """Returns the address of a copy of `data`, in memory from buffer()."""
    address = buffer(len(data))
    ctypes.memmove(address, data, len(data))
    return address


def peek(address, length):
    return ctypes.string_at(address, length)


def in_child(function):
    """Returns the exit code of a child that runs `function`, or minus the signal that ends it."""
    sys.stdout.flush()
    if (pid := os.fork()) == 0:
        function()
        sys.stdout.flush()
        os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def wait_until(condition):
    while not condition():
        time.sleep(0.05)


def sleeps_in(thread, name):
    """Whether a thread of this process is blocked in the system call `name`."""
    call = Path(f"/proc/self/task/{thread.native_id}/syscall").read_text(encoding="ascii")
    return call.startswith(f"{SYSCALLS[name]} ")


def check(label, seen, expected):
    """Prints a value and asserts that it is the expected one. Values that depend on the kernel use print()."""
    print(f"{label}: {seen}")
    assert seen == expected, f"{label}: expected {expected}"


def ask_peer(*words):
    """Sends a command to device_peer.py or hid_peer.py, and returns the answer.

    The peer's control pty must be the second device.
    """
    fd = os.open(DEVICES[1], os.O_RDWR | os.O_NOCTTY)
    os.write(fd, " ".join(map(str, words)).encode() + b"\n")
    answer = b""
    while not answer.endswith(b"\n"):
        answer += os.read(fd, 4096)
    os.close(fd)
    return answer.decode().strip()


def open_port(flags=0):
    ask_peer("reset")
    return os.open(DEVICES[0], os.O_RDWR | os.O_NOCTTY | flags)


@contextlib.contextmanager
def tracing(event=""):
    """Yields a tracefs mount that records one of the guest driver's tracepoints, or by default all of them."""
    tracefs = Path(tempfile.mkdtemp())
    subprocess.run(["mount", "-t", "tracefs", "none", tracefs], check=True)
    (tracefs / "trace").write_text("")
    enable = tracefs / "events/virtio_devfile" / event / "enable"
    enable.write_text("1")
    yield tracefs
    enable.write_text("0")
    subprocess.run(["umount", tracefs], check=True)


def run_case(cases):
    cases[sys.argv[1]]()
