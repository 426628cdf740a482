# SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
"""Checks that an input event after a quiet time reaches a blocked read in one trip.

The guest driver must measure the clock offset only afterwards. The second and third devices are device_peer.py's
control and event.
"""

import os
import re

from common import DEVICES, ask_peer, tracing

# Longer than the guest driver relies on its last measurement of the offset between the two
# machines' clocks.
QUIET_SECONDS = 0.3
ROUNDS = 10
EV_ABS = 3

fd = os.open(DEVICES[2], os.O_RDWR)
with tracing("devfile_submit") as tracefs:
    waking = tracefs / "events/sched/sched_waking"
    (waking / "filter").write_text(f"pid == {os.getpid()}")
    (waking / "enable").write_text("1")
    for value in range(71, 71 + ROUNDS):
        ask_peer("later", QUIET_SECONDS, "emit", EV_ABS, 0, value)
        os.read(fd, 4096)
    trace = (tracefs / "trace").read_text()
    (waking / "enable").write_text("0")

# What the shim's reader has done, outside interrupts.
steps = " ".join(re.findall(r"(?m)^ *devfile-input.*\] ..[^hHs].* (?:op=|sched_)(\w+)", trace))
# On a busy machine a reply can arrive so late that the guest driver measures the clocks before it
# reports the event. So one round with the right order is enough.
assert "read waking clock" in steps, steps
