# SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
"""Tests RDMA verbs on rxe. Each argument names a function below, which is run."""

import ctypes
import mmap
import os
import random
import resource
import select
import statistics
import struct
import sys
import time
from pathlib import Path

import verbs
from common import PAGE, buffer, check, in_child, outcome
from verbs import Context, Region, call, connected, field, make, packed

MIB = 1 << 20
NOBODY = 65534


def fill(region):
    region.bytes[:] = random.randbytes(len(region.bytes))


def pinned_kib():
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("VmPin:"))


def transfers():
    context = Context()
    one, other = connected(context)
    ours, theirs = Region(context, MIB), Region(context, MIB)
    for name, opcode in [("send", verbs.SEND), ("write", verbs.WRITE), ("read", verbs.READ)]:
        for size in [1, PAGE + 1, MIB]:
            fill(ours)
            fill(theirs)
            source, target = (theirs, ours) if opcode == verbs.READ else (ours, theirs)
            wanted = bytes(source.bytes[:size]) + bytes(target.bytes[size:])
            if opcode == verbs.SEND:
                other.receive(theirs, MIB)
            one.send(opcode, ours, size, theirs)
            assert one.wait()[0] == 0
            assert opcode != verbs.SEND or other.wait() == (0, size)
            check(f"{name} {size}", target.bytes == wanted, True)

    theirs.bytes[:8] = struct.pack("Q", 40)
    one.send(verbs.FETCH_AND_ADD, ours, 8, theirs, add=2)
    assert one.wait()[0] == 0
    check("fetch and add", [field(it.address, 0, "Q") for it in (ours, theirs)], [40, 42])

    call("dereg_mr", theirs.mr)
    before, remote_access_error = bytes(theirs.bytes), 10
    one.send(verbs.WRITE, ours, PAGE, theirs)
    check("write after deregistering", one.wait()[0], remote_access_error)
    check("unchanged", theirs.bytes == before, True)


def events():
    context = Context()
    channel = make("create_comp_channel", context.address)
    srq = make("create_srq", context.pd, packed("P3I", 0, 4, 1, 0))
    one, other = connected(context, channel=channel, srq=srq)
    ours, theirs = Region(context, PAGE), Region(context, PAGE)
    files = {field(channel, 8, "i"): "completion", context.async_fd: "asynchronous"}

    def ready(seconds):
        return [files[fd] for fd in select.select(files, [], [], seconds)[0]]

    # Each of these two calls replaces the ring that the caller has mapped.
    call("resize_cq", other.cq, 4096)
    call("modify_srq", srq, packed("3I", 200, 1, 0), 1)
    for _ in range(100):
        other.receive(theirs, PAGE)
    assert context.op("req_notify_cq", other.cq, 0) == 0
    check("at first", ready(0), [])

    fill(ours)
    one.send(verbs.SEND, ours, PAGE)
    check("after a send", ready(60), ["completion"])
    cq, cookie = ctypes.c_void_p(), ctypes.c_void_p()
    call("get_cq_event", channel, ctypes.byref(cq), ctypes.byref(cookie))
    check("event", (cq.value == other.cq, cookie.value), (True, 0x1234))
    check("received", (other.wait(), theirs.bytes == ours.bytes), ((0, PAGE), True))

    call("modify_srq", srq, packed("3I", 0, 0, 150), 2)
    one.send(verbs.SEND, ours, PAGE)
    check("below the limit", ready(60), ["asynchronous"])
    event, srq_limit_reached = packed(""), 15
    call("get_async_event", context.address, event)
    element, kind = struct.unpack_from("Pi", event)
    check("event", (element == srq, kind), (True, srq_limit_reached))


def registration():
    context = Context()

    def register(*arguments):
        mr = outcome(context.register, *arguments)
        return mr if isinstance(mr, str) else call("dereg_mr", mr) or "registered"

    before = pinned_kib()
    regions = [Region(context, MIB) for _ in range(3)]
    check("pinned", pinned_kib() - before, 3 * (MIB + PAGE) // 1024)
    for region in regions:
        call("dereg_mr", region.mr)
    check("pinned afterwards", pinned_kib() - before, 0)

    check("past the end", register(buffer(100), 2 * PAGE), "EFAULT")
    check("NULL", register(0, PAGE), "EFAULT")
    constant = buffer(PAGE)
    ctypes.CDLL(None).mprotect(ctypes.c_void_p(constant), PAGE, mmap.PROT_READ)
    check("read-only, to read", register(constant, PAGE, verbs.REMOTE_READ), "registered")
    check("read-only, to write", register(constant, PAGE), "EFAULT")
    # The errno depends on the kernel.
    check("no such domain", bad_domain(context) in ("EINVAL", "ENOENT"), True)
    check("pinned after failures", pinned_kib() - before, 0)

    def as_user():
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (MIB, MIB))
        os.setuid(NOBODY)
        check("another user's file", outcome(os.write, context.fd, bytes(16)), "EACCES")
        own = Context()
        Region(own, MIB // 2)
        check("past RLIMIT_MEMLOCK", outcome(Region, own, MIB // 2), "ENOMEM")

    check("as a user", in_child(as_user), 0)


def bad_domain(context):
    response, page, reg_mr = packed(""), buffer(PAGE), 9
    body = (ctypes.addressof(response), page, PAGE, page, 1000, verbs.LOCAL_WRITE)
    return outcome(os.write, context.fd, struct.pack("IHH4QII", reg_mr, 12, 3, *body))


def refusals():
    """Calls that work natively but are refused to a guest."""
    context = Context()
    response = packed("")
    alloc_pd = struct.pack("IHHQ", 3, 4, 1, ctypes.addressof(response))
    check("a command", outcome(os.write, context.fd, alloc_pd), len(alloc_pd))
    longer = struct.pack("IHHQQ", 3, 6, 1, ctypes.addressof(response), 1)
    check("with private data", outcome(os.write, context.fd, longer), "EINVAL")
    reader, writer = os.pipe()
    os.write(writer, alloc_pd)
    check("from a pipe", outcome(os.splice, reader, context.fd, len(alloc_pd)), "EINVAL")
    check("on demand", outcome(Region, context, PAGE, verbs.ON_DEMAND), "ENOTSUP")
    kernel_address_in_the_ring()
    too_many_ids()


def kernel_address_in_the_ring():
    """Posts IB_WR_REG_MR, whose argument is a kernel pointer. Natively rxe would dereference the pointer."""
    context, reg_mr, flush_error = Context(), 0x20, 5
    one, _ = connected(context)
    region = Region(context, PAGE)
    one.post("post_send", one.qp, region.piece(8), "i8xQ", reg_mr, 0xDEAD0000DEAD0000)
    check("a kernel address", one.wait()[0], flush_error)


def too_many_ids():
    response, tcp, reliable = packed(""), 0x106, 2
    create_id = struct.pack("IHHQQHB5x", 0, 24, 4, 0, ctypes.addressof(response), tcp, reliable)
    fd, count = os.open("/dev/infiniband/rdma_cm", os.O_RDWR), 0
    while count <= 4096 and (result := outcome(os.write, fd, create_id)) == len(create_id):
        count += 1
    check("ids", (count, result), (4096, "ENOMEM"))
    destroy_id = struct.pack("IHHQ4s4x", 1, 16, 4, ctypes.addressof(response), response.raw[:4])
    os.write(fd, destroy_id)
    check("in place of one", outcome(os.write, fd, create_id), len(create_id))
    os.close(fd)
    fd = os.open("/dev/infiniband/rdma_cm", os.O_RDWR)
    check("after a close", outcome(os.write, fd, create_id), len(create_id))


def contexts():
    """Prints the outcome of asking each node for a context."""
    response = packed("")
    get_context = struct.pack("IHHQ", 0, 4, 2, ctypes.addressof(response))
    for node in sorted(Path("/dev/infiniband").glob("uverbs*")):
        print(outcome(os.write, os.open(node, os.O_RDWR), get_context))


def fill_limit():
    """Prints how many half mebibytes can be registered, and again once they are deregistered."""
    context = Context()
    for _ in range(2):
        regions = []
        while isinstance(region := outcome(Region, context, MIB // 2 - Region.OFFSET), Region):
            regions.append(region)
        print(len(regions), region)
        for region in regions:
            call("dereg_mr", region.mr)


def in_steps():
    """Waits for a line before each step, so that the daemon's counters can be read."""
    context = Context()
    one, other = connected(context)
    ours, theirs = Region(context, MIB // 16), Region(context, MIB // 16)
    count, size = one.DEPTH // 2, len(ours.bytes)

    def step(done):
        print(done, flush=True)
        sys.stdin.readline()

    step("ready")
    for _ in range(count):
        other.receive(theirs, size)
        assert context.poll(other.cq) is None
    step(f"posted {count}")
    for _ in range(count):
        fill(ours)
        one.send(verbs.SEND, ours, size)
        assert one.wait()[0] == 0 and other.wait() == (0, size)
        assert theirs.bytes == ours.bytes
    step(f"sent {count}")
    print(outcome(Region, context, PAGE), flush=True)


def time_write():
    """Prints the median from posting 8 bytes to their completion, in microseconds."""
    context, times = Context(), []
    one, _ = connected(context)
    ours, theirs = Region(context, PAGE), Region(context, PAGE)
    for _ in range(201):
        start = time.perf_counter()
        one.send(verbs.WRITE, ours, 8, theirs)
        assert one.wait()[0] == 0
        times.append(time.perf_counter() - start)
    print(statistics.median(times) * 1e6)


def time_registration(size):
    """Prints the median time to register `size` bytes, in microseconds."""
    context, memory, times = Context(), verbs.private_memory(size), []
    memory.write(bytes(size))
    address = verbs.address_of(memory)
    for _ in range(31):
        start = time.perf_counter()
        mr = context.register(address, size)
        times.append(time.perf_counter() - start)
        call("dereg_mr", mr)
    print(statistics.median(times) * 1e6)


def time_page():
    time_registration(PAGE)


def time_mebibyte():
    time_registration(MIB)


for argument in sys.argv[1:]:
    globals()[argument]()
