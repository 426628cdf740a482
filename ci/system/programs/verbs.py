# SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
"""ctypes bindings for as much of libibverbs as the tests need. The VMs have the library, but not its headers."""

import ctypes
import mmap
import os
import struct
import time

LOCAL_WRITE, REMOTE_WRITE, REMOTE_READ, REMOTE_ATOMIC, ON_DEMAND = 1, 2, 4, 8, 64
ALL_ACCESS = LOCAL_WRITE | REMOTE_WRITE | REMOTE_READ | REMOTE_ATOMIC
WRITE, SEND, READ, FETCH_AND_ADD = 0, 2, 4, 6
# The first GID is link-local, and the second has rdma_setup.sh's address.
GID_INDEX = 1

# Indexes into struct ibv_context_ops. The inline functions of verbs.h call through that table.
OPS = {"poll_cq": 11, "req_notify_cq": 12, "post_srq_recv": 20, "post_send": 25, "post_recv": 26}

lib = ctypes.CDLL("libibverbs.so.1", use_errno=True)


def words(arguments):
    return [ctypes.c_long(it) if isinstance(it, int) else it for it in arguments]


def make(name, *arguments):
    """Calls a function that returns a pointer."""
    function = getattr(lib, f"ibv_{name}")
    function.restype = ctypes.c_void_p
    if not (made := function(*words(arguments))):
        raise OSError(ctypes.get_errno(), name)
    return made


def call(name, *arguments):
    """Calls a function that returns 0, an errno, or -1."""
    if result := getattr(lib, f"ibv_{name}")(*words(arguments)):
        raise OSError(result if result > 0 else ctypes.get_errno(), name)


def packed(layout, *values, size=256):
    return ctypes.create_string_buffer(struct.pack(layout, *values), size)


def field(address, offset, layout):
    return struct.unpack(layout, ctypes.string_at(address + offset, struct.calcsize(layout)))[0]


def address_of(memory):
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


def private_memory(size):
    return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)


class Context:
    def __init__(self):
        self.address = make("open_device", field(make("get_device_list", 0), 0, "P"))
        self.fd = field(self.address, 264, "i")
        self.async_fd = field(self.address, 268, "i")
        self.pd = make("alloc_pd", self.address)

    def op(self, name, *arguments):
        function = field(self.address, 8 + 8 * OPS[name], "P")
        return ctypes.CFUNCTYPE(ctypes.c_int)(function)(*words(arguments))

    def gid(self, index=GID_INDEX):
        gid = ctypes.create_string_buffer(16)
        call("query_gid", self.address, 1, index, gid)
        return gid.raw

    def register(self, address, size, access=ALL_ACCESS):
        return make("reg_mr", self.pd, address, size, access)

    def poll(self, cq):
        """Returns a completion's status and length, or None."""
        completion = ctypes.create_string_buffer(48)
        if self.op("poll_cq", cq, 1, completion):
            return struct.unpack_from("8xI8xI", completion)
        return None

    def wait(self, cq):
        deadline = time.monotonic() + 60
        while not (completion := self.poll(cq)):
            assert time.monotonic() < deadline, "no completion"
            os.sched_yield()
        return completion


class Region:
    """Registered memory that does not start on a page."""

    OFFSET = 104

    def __init__(self, context, size, access=ALL_ACCESS):
        memory = private_memory(self.OFFSET + size)
        self.bytes = memoryview(memory)[self.OFFSET :]
        self.address = address_of(memory) + self.OFFSET
        self.mr = context.register(self.address, size, access)
        self.lkey, self.rkey = field(self.mr, 36, "I"), field(self.mr, 40, "I")

    def piece(self, size):
        return packed("QII", self.address, size, self.lkey)


class QueuePair:
    DEPTH = 512

    def __init__(self, context, channel=0, srq=0):
        self.context, self.srq = context, srq
        self.cq = make("create_cq", context.address, 2 * self.DEPTH, 0x1234, channel, 0)
        limits = (self.DEPTH, self.DEPTH, 1, 1, 0)
        reliable, signal_all = 2, 1
        wanted = packed("4P5Iii", 0, self.cq, self.cq, srq, *limits, reliable, signal_all)
        self.qp = make("create_qp", context.pd, wanted)
        self.number = field(self.qp, 52, "I")

    def connect(self, peer):
        mtu_4096, route = 5, (self.context.gid(), GID_INDEX, 1, 1, 1)
        # Each state, IBV_QPS_INIT, IBV_QPS_RTR and IBV_QPS_RTS, with the mask of the attributes
        # that it requires.
        for state, mask in [(1, 0x39), (2, 0x129181), (3, 0x12E01)]:
            head = (state, mtu_4096, peer.number, ALL_ACCESS)
            retries = (1, 1, 12, 1, 18, 7, 7)
            attributes = packed("I4xI16xII20x16s4xBB7xBB39x7B", *head, *route, *retries)
            call("modify_qp", self.qp, attributes, mask)

    def post(self, name, queue, piece, layout="", *rest):
        request = packed(f"QPPi{layout}", 0, 0, ctypes.addressof(piece), 1, *rest)
        assert self.context.op(name, queue, request, packed("P", 0)) == 0, name

    def receive(self, region, size):
        name, queue = ("post_srq_recv", self.srq) if self.srq else ("post_recv", self.qp)
        self.post(name, queue, region.piece(size))

    def send(self, opcode, region, size, remote=None, add=0):
        target = (remote.address, remote.rkey) if remote else (0, 0)
        if opcode == FETCH_AND_ADD:
            rest = ("i8xQQ8xI", opcode, remote.address, add, remote.rkey)
        else:
            rest = ("i8xQI", opcode, *target)
        self.post("post_send", self.qp, region.piece(size), *rest)

    def wait(self):
        return self.context.wait(self.cq)


def connected(context, **second):
    one, other = QueuePair(context), QueuePair(context, **second)
    one.connect(other)
    other.connect(one)
    return one, other
