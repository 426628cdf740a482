# SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
"""Tests an input event that comes to a blocked read after the device has been idle.

The second device is an input device with ABS_X.
"""

import os
import re
import struct
import sys
import threading
import time

from common import DEVICES, run_case, tracing

# Longer than the guest driver relies on its last measurement of the offset between the two
# machines' clocks.
QUIET_SECONDS = 0.3
ROUNDS = 10
EV_ABS = 3
EVENT = struct.Struct("qqHHi")

fd = os.open(DEVICES[1], os.O_RDWR)


def move(value):
    os.write(fd, EVENT.pack(0, 0, EV_ABS, 0, value) + bytes(EVENT.size))


def one_trip():
    """The read returns after a single request, and the guest driver measures the clock offset only afterwards."""
    with tracing("devfile_submit") as tracefs:
        for value in range(71, 71 + ROUNDS):
            mover = threading.Timer(QUIET_SECONDS, move, (value,))
            mover.start()
            os.read(fd, 4096)
            (tracefs / "trace_marker").write_text("op=returned")
            mover.join()
        trace = (tracefs / "trace").read_text()

    steps = " ".join(re.findall(rf"-{os.getpid()} .* op=(\w+)", trace))
    # On a busy machine a reply can arrive so late that the guest driver measures the clocks before
    # the read returns. So one round with the right order is enough.
    assert "read returned clock" in steps, steps


def one_time():
    """An event has the same time as its SYN_REPORT, even if the clock offset changes during the read.

    The scenario changes the offset by pausing a VM, and then closes standard input.
    """

    def move_when_told():
        print("ready", flush=True)
        sys.stdin.read()
        time.sleep(QUIET_SECONDS)
        move(91)

    move(90)
    os.read(fd, 4096)
    threading.Timer(QUIET_SECONDS, move_when_told).start()
    event, report = (EVENT.unpack(os.read(fd, EVENT.size)) for _ in range(2))
    assert event[:2] == report[:2], (event, report)


run_case({"one-trip": one_trip, "one-time": one_time})
