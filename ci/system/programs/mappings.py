# SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
"""Tests mappings whose pages the driver moves or revokes, and mappings that a debugger, a disk or a driver accesses.

Devices: the two nodes of test_buffers.ko, a vivid capture node, and a disk. The second node's spec has sync points.
"""

import errno
import fcntl
import hashlib
import mmap
import os
import random
import signal
import struct
import subprocess
import sys
import threading
import time
import zlib

from common import DEVICES, PAGE, check, holding, in_child, outcome, run_case, syscall
from v4l2 import DQBUF, QBUF, QUERYBUF, REQBUFS, STREAMON, on_buffer, prepare, request_buffers, stream

MOVE, REVOKE, FILL, CRC, NONBLOCK = range(0x7400, 0x7405)
PFNS, PAGES, FIRST_PAGE_THROUGHOUT = (kind << 30 for kind in range(3))
SIZE = 64 * PAGE


class Buffer:
    def __init__(self, kind, device=DEVICES[0], whole=False, flags=0):
        self.fd = os.open(device, os.O_RDWR | flags)
        self.call(MOVE, whole)
        self.memory = mmap.mmap(self.fd, SIZE, offset=kind)

    def call(self, request, value=0):
        return fcntl.ioctl(self.fd, request, value)

    def driver_sees(self, data):
        return self.call(CRC) == zlib.crc32(data) & 0x7FFFFFFF


def both_ways(buffer, whole):
    """Moves the buffer between each write and the read that must see it."""
    for number in range(1, 4):
        data = random.Random(number).randbytes(SIZE)
        buffer.memory[:] = data
        buffer.call(MOVE, whole)
        assert buffer.driver_sees(data) and buffer.memory[:] == data
        buffer.call(MOVE, whole)
        buffer.call(FILL, number)
        assert buffer.memory[:] == bytes([number]) * SIZE
    return True


def moved():
    check("page frames", both_ways(Buffer(PFNS), False), True)
    check("ordinary pages", both_ways(Buffer(PAGES), False), True)


def moved_with_sync_points():
    check("ordinary pages", both_ways(Buffer(PAGES, DEVICES[1]), False), True)


def moved_while_written():
    buffer, done = Buffer(PFNS), threading.Event()
    expected = bytearray(SIZE)

    def write():
        for index in random.Random(0).sample(range(SIZE), SIZE):
            buffer.memory[index] = expected[index] = 1
            if done.is_set():
                return
            if index % 64 == 0:
                time.sleep(0)

    writer = threading.Thread(target=write)
    writer.start()
    for _ in range(20):
        buffer.call(MOVE)
    done.set()
    writer.join()
    check("no write is lost", any(expected) and buffer.driver_sees(expected), True)


def uncounted():
    check("without sync points", both_ways(Buffer(PFNS, whole=True), True), True)


def uncounted_with_sync_points():
    """KVM before Linux 6.13 cannot map pages without a reference count, so there the mapping is a shadow."""
    buffer = Buffer(PFNS, DEVICES[1], whole=True)
    check("both ways", both_ways(buffer, True), True)

    other = mmap.mmap(buffer.fd, SIZE)
    buffer.memory[5], other[6] = 50, 60
    check("two mappings see each other", (other[5], buffer.memory[6]), (50, 60))

    # The two buffers have the same offset in their files, and one instruction of the copy needs a
    # page of each.
    source = Buffer(PFNS, DEVICES[1], whole=True)
    source.call(FILL, 3)
    buffer.memory[8:] = memoryview(source.memory)[8:]

    def write_and_die():
        other[7] = 70
        os.kill(os.getpid(), signal.SIGKILL)

    in_child(write_and_die)
    check("a killed writer", buffer.driver_sees(bytes([3] * 5 + [50, 60, 70]) + bytes([3]) * (SIZE - 8)), True)
    buffer.call(REVOKE)
    check("revoked", in_child(lambda: other[0]), -signal.SIGBUS)


def revoked():
    for name, kind in ("page frames", PFNS), ("ordinary pages", PAGES):
        buffer, bystander = Buffer(kind), Buffer(kind, DEVICES[1])
        buffer.memory[0] = bystander.memory[0] = 9
        buffer.call(REVOKE)
        check(name, in_child(lambda buffer=buffer: buffer.memory[0]), -signal.SIGBUS)
        check("another mapping", bystander.memory[0], 9)


def what_kvm_refuses():
    """For a scenario in host placement, on a KVM before Linux 6.13, which cannot map pages without a reference count.
    """
    check("mmap", outcome(Buffer, PFNS, DEVICES[0], True), errno.errorcode[errno.ENOMEM])

    def move_and_read():
        buffer = Buffer(PFNS)
        buffer.call(MOVE, True)
        assert buffer.memory[PAGE] is None

    check("after a move", in_child(move_and_read), -signal.SIGBUS)

    def revoke_and_copy():
        """With one CPU, nothing else runs in the guest while its kernel waits for the page."""
        buffer = Buffer(PFNS)
        buffer.memory[0] = 1
        buffer.call(REVOKE)
        if outcome(os.write, os.pipe()[1], memoryview(buffer.memory)[:1]) == "EFAULT":
            signal.raise_signal(signal.SIGBUS)
        time.sleep(10)

    check("within a system call", in_child(revoke_and_copy), -signal.SIGBUS)


def too_many_runs():
    """The three mappings together have more runs of contiguous pages than QEMU can keep mapped at once."""
    fd, size = os.open(DEVICES[0], os.O_RDWR), 70 << 20
    views = [mmap.mmap(fd, size, offset=FIRST_PAGE_THROUGHOUT) for _ in range(3)]
    views[2][-1] = 5
    check("through the first, which has had to make room", views[0][PAGE - 1], 5)


def nonblocking():
    check("after mmap", Buffer(PFNS, flags=os.O_NONBLOCK).call(NONBLOCK), 1)


def peek_and_poke(device):
    fd = os.open(device, os.O_RDWR)
    fcntl.ioctl(fd, FILL, 7)
    address = syscall("mmap", 0, SIZE, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, fd, PAGES)
    memory = os.open("/proc/self/mem", os.O_RDWR)
    os.pwrite(memory, b"poke", address + PAGE - 2)
    expected = bytes([7]) * (PAGE - 2) + b"poke" + bytes([7]) * (SIZE - PAGE - 2)
    check("read", os.pread(memory, SIZE, address) == expected, True)
    check("the driver", fcntl.ioctl(fd, CRC), zlib.crc32(expected) & 0x7FFFFFFF)


def debugger():
    peek_and_poke(DEVICES[0])


def debugger_with_sync_points():
    """Here the mapping has struct pages, or is a shadow."""
    peek_and_poke(DEVICES[1])


def captured(prot=mmap.PROT_READ | mmap.PROT_WRITE):
    prepare(DEVICES[2], 640, 360)
    fd = os.open(DEVICES[2], os.O_RDWR)
    assert request_buffers(fd, 2) == 0
    _, _, offset, length = on_buffer(fd, QUERYBUF)
    frame = mmap.mmap(fd, length, prot=prot, offset=offset)
    results = on_buffer(fd, QBUF, 0), on_buffer(fd, QBUF, 1), [stream(fd, STREAMON)], on_buffer(fd, DQBUF)
    assert [result[0] for result in results] == [0, 0, 0, 0]
    return fd, frame


def direct_io():
    """Uses a mapped frame as the buffer for O_DIRECT, on a local loop device, a forwarded disk and QEMU's /dev/vda."""
    subprocess.run(["modprobe", "loop"], check=True)
    with open("/tmp/backing", "wb") as backing:
        backing.truncate(1 << 20)
    own = subprocess.check_output(["losetup", "--find", "--show", "/tmp/backing"], text=True).strip()
    for prot in mmap.PROT_READ, mmap.PROT_READ | mmap.PROT_WRITE:
        fd, frame = captured(prot)
        size = len(frame) // PAGE * PAGE
        with frame, memoryview(frame)[:size] as view:
            print(hashlib.sha256(view).hexdigest())
            for disk in own, DEVICES[3]:
                direct, back = os.open(disk, os.O_RDWR | os.O_DIRECT), mmap.mmap(-1, size)
                os.pwrite(direct, back, 0)
                check("written", os.pwrite(direct, view, 0), size)
                os.preadv(direct, [back], 0)
                check("on the disk", back[:] == view, True)
                os.close(direct)
            for disk in (DEVICES[3], "/dev/vda") if prot & mmap.PROT_WRITE else ():
                with open(disk, "rb") as plain:
                    expected = os.pread(plain.fileno(), size, PAGE)
                direct = os.open(disk, os.O_RDONLY | os.O_DIRECT)
                check("read", (os.preadv(direct, [view], PAGE), view == expected), (size, True))
                os.close(direct)
        os.close(fd)
    subprocess.run(["losetup", "--detach", own], check=True)


def lent_to_a_driver():
    """vivid captures into USERPTR buffers that lie in a mapping of another device."""
    prepare(DEVICES[2], 320, 180)
    lender, size = os.open(DEVICES[1], os.O_RDWR), 320 * 180 * 2
    address = syscall("mmap", 0, SIZE, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, lender, PAGES)
    fd = os.open(DEVICES[2], os.O_RDWR)
    assert syscall("ioctl", fd, REQBUFS, holding(struct.pack("III8x", 2, 1, 2))) == 0
    for index in range(2):
        queued = holding(struct.pack("II52xIQI12x", index, 1, 2, address + index * SIZE // 2, size))
        check("queued", syscall("ioctl", fd, QBUF, queued), 0)
    assert stream(fd, STREAMON) == 0
    for _ in range(2):
        check("dequeued", syscall("ioctl", fd, DQBUF, holding(struct.pack("II52xI24x", 0, 1, 2))), 0)
    print(crc := fcntl.ioctl(lender, CRC))
    assert crc != zlib.crc32(bytes(SIZE)) & 0x7FFFFFFF


def lent_to_its_own_driver():
    """Checks that a cycle of references is freed when its process exits.

    The file keeps the mapping's pages pinned, and the mapping keeps the real file open.
    """

    def lend():
        prepare(DEVICES[2], 320, 180)
        fd = os.open(DEVICES[2], os.O_RDWR)
        assert request_buffers(fd, 2) == 0
        _, _, offset, length = on_buffer(fd, QUERYBUF)
        address = syscall("mmap", 0, length, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, fd, offset)
        assert syscall("ioctl", fd, REQBUFS, holding(struct.pack("III8x", 2, 1, 2))) == 0
        check("queued", syscall("ioctl", fd, QBUF, holding(struct.pack("II52xIQI12x", 0, 1, 2, address, length))), 0)

    check("the lender", in_child(lend), 0)
    fd = os.open(DEVICES[2], os.O_RDWR)
    while (result := request_buffers(fd, 2)) == "EBUSY":
        time.sleep(0.1)
    check("the next user", result, 0)


def written_across_a_pause():
    """For a scenario, which pauses the guest and moves the buffer while this function writes to it."""
    buffer, expected, done = Buffer(PFNS), bytearray(SIZE), threading.Event()
    threading.Thread(target=lambda: (sys.stdin.read(), done.set())).start()
    print("writing", flush=True)
    count = 0
    while not done.is_set():
        count += 1
        index = count * 4099 % SIZE
        assert buffer.memory[index] == expected[index]
        buffer.memory[index] = expected[index] = count % 251
    check("the driver", buffer.driver_sees(expected), True)


run_case(globals())
