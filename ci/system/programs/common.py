# SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
"""What the test programs share. Each prints what it sees, and runs natively and forwarded."""

import contextlib
import ctypes
import errno
import mmap
import os
import subprocess
import sys
import tempfile
from pathlib import Path

DEVICES = os.environ["DEVICES"].split()
PAGE = mmap.PAGESIZE

libc = ctypes.CDLL(None, use_errno=True)
libc.syscall.restype = ctypes.c_long

SYSCALLS = {
    "read": 0,
    "write": 1,
    "lseek": 8,
    "mmap": 9,
    "mprotect": 10,
    "munmap": 11,
    "ioctl": 16,
    "readv": 19,
    "writev": 20,
    "mincore": 27,
}


def syscall(name, *arguments):
    """Returns the result or the errno's name. Unlike Python's own calls, it never retries."""
    words = [ctypes.c_long(argument) for argument in arguments]
    result = libc.syscall(ctypes.c_long(SYSCALLS[name]), *words)
    return errno.errorcode[ctypes.get_errno()] if result == -1 else result


def outcome(function, *arguments):
    try:
        return function(*arguments)
    except OSError as error:
        return errno.errorcode[error.errno]


def buffer(valid, fill=0xEE):
    """Returns the address of `valid` bytes, behind which 64 KiB fault."""
    usable = -(-valid // PAGE) * PAGE
    start = syscall("mmap", 0, usable + 65536, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
    syscall("mprotect", start, usable, mmap.PROT_READ | mmap.PROT_WRITE)
    ctypes.memset(start, fill, usable)
    return start + usable - valid


def holding(data):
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


def check(label, seen, expected):
    """For what has one right value. What depends on the kernel is only printed."""
    print(f"{label}: {seen}")
    assert seen == expected, f"{label}: expected {expected}"


def far_end(*words):
    """Has far_end.py run a command. Its control pty is the second device."""
    fd = os.open(DEVICES[1], os.O_RDWR | os.O_NOCTTY)
    os.write(fd, " ".join(map(str, words)).encode() + b"\n")
    answer = b""
    while not answer.endswith(b"\n"):
        answer += os.read(fd, 4096)
    os.close(fd)
    return answer.decode().strip()


def open_port(flags=0):
    far_end("reset")
    return os.open(DEVICES[0], os.O_RDWR | os.O_NOCTTY | flags)


@contextlib.contextmanager
def tracing(event=""):
    """Gives a tracefs that records one of the guest driver's tracepoints, or all of them."""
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
