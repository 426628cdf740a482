# SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
"""Large transfers, seeking and mmap. Devices: /dev/zero, /dev/null and /dev/urandom."""

import ctypes
import mmap
import os
import resource
import select
import signal

from common import DEVICES, PAGE, buffer, check, in_child, outcome, peek, run_case, syscall

ZERO, NULL, URANDOM = (os.open(path, os.O_RDWR) for path in DEVICES)
READ_WRITE = mmap.PROT_READ | mmap.PROT_WRITE


def sizes():
    for size in (1, 127, 128, 129, PAGE - 1, PAGE, PAGE + 1, 70001, 8 << 20, (20 << 20) + 3):
        start = buffer(size + 2)
        check(f"read {size}", syscall("read", ZERO, start + 1, size), size)
        check("exactly there", peek(start, size + 2) == b"\xee" + bytes(size) + b"\xee", True)
        check(f"write {size}", syscall("write", NULL, start + 1, size), size)
    check("end of file", os.read(NULL, 100000), b"")
    check("byte values in random data", len(set(os.read(URANDOM, 100000))), 256)


def bad_addresses():
    check("read", syscall("read", ZERO, buffer(0), 100), "EFAULT")
    for valid in (100, 50000):
        check("short read", syscall("read", ZERO, buffer(valid), valid + 9000), valid)
        check("unread write", syscall("write", NULL, buffer(valid), valid + 9000), valid + 9000)
    check("unread write", syscall("write", NULL, 0, 100), 100)
    check("write", syscall("write", URANDOM, 0, 100), "EFAULT")
    check("kernel address", syscall("read", ZERO, -PAGE, 1), "EFAULT")


def seeking():
    for fd in (ZERO, URANDOM):
        for whence in (os.SEEK_SET, os.SEEK_CUR, os.SEEK_END, 99):
            os.read(fd, 5)
            print("lseek", whence, syscall("lseek", fd, 77, whence))
    check("pread", os.pread(ZERO, 2, 1 << 40), bytes(2))
    check("fsync", outcome(os.fsync, ZERO), "EINVAL")
    check("epoll", outcome(select.epoll().register, ZERO), "EPERM")
    check("select", select.select([ZERO], [ZERO], [], 0), ([ZERO], [ZERO], []))


def mappings():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    fd = os.open(DEVICES[0], os.O_RDWR)
    shared, private, read_only = (
        syscall("mmap", 0, 4 * PAGE, prot, flags, fd, 0)
        for prot, flags in (
            (READ_WRITE, mmap.MAP_SHARED),
            (READ_WRITE, mmap.MAP_PRIVATE),
            (mmap.PROT_READ, mmap.MAP_SHARED),
        )
    )
    os.close(fd)

    def scribble():
        for page in range(4):
            ctypes.memset(shared + page * PAGE, page + 1, 1)
            ctypes.memset(private + page * PAGE, 9, 1)

    def firsts(start, pages):
        return [peek(start + page * PAGE, 1)[0] for page in pages]

    check("child", in_child(scribble), 0)
    check("shared with the child", firsts(shared, range(4)), [1, 2, 3, 4])
    check("private", firsts(private, range(4)), [0, 0, 0, 0])
    check("read-only", firsts(read_only, range(4)), [0, 0, 0, 0])
    check("written all the same", in_child(lambda: ctypes.memset(read_only, 1, 1)), -signal.SIGSEGV)

    check("munmap the middle", syscall("munmap", shared + PAGE, 2 * PAGE), 0)
    check("the ends", firsts(shared, (0, 3)), [1, 4])
    check("munmap the start", syscall("munmap", shared, PAGE), 0)
    check("the end", firsts(shared, (3,)), [4])
    check("read into a mapping", syscall("read", ZERO, shared + 3 * PAGE, PAGE), PAGE)
    check("the end", firsts(shared, (3,)), [0])

    # The two have the same offset in one file, and one instruction of the copy needs a page of each.
    source, copy = (mmap.mmap(ZERO, 4 * PAGE) for _ in range(2))
    source[:] = b"x" * len(source)
    copy[1:] = memoryview(source)[1:]
    check("copied to another mapping", (source[:2], copy[:2], copy[-1:]), (b"xx", b"\0x", b"x"))


def mappings_are_given_back():
    """Maps more in total than a window holds, so it fails unless munmap frees the window's space."""
    for _ in range(70):
        with mmap.mmap(ZERO, 16 << 20) as mapping:
            assert mapping[-1] == 0
            mapping[-1] = 1
    print("mapped 70 times")


run_case(globals())
