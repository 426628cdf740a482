# SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
"""Makes some calls on /dev/zero. A native run prints their results.

A forwarded run prints the results that the guest driver's tracepoints have recorded, which must be the same.
"""

import fcntl
import os
import re
import sys
import termios

from common import tracing

MEM_MAJOR = 1
EVENT = re.compile(
    r"devfile_(submit|complete): virtio\d+ id=(\d+) op=(\w+) (?:handle=\d+ arg|result)=(\S+)"
)


def make_calls(path):
    fd = os.open(path, os.O_RDWR)
    calls = [("read", 5, len(os.read(fd, 5))), ("write", 3, os.write(fd, b"abc"))]
    try:
        fcntl.ioctl(fd, termios.TCGETS, bytes(64))
    except OSError as error:
        calls.append(("ioctl", termios.TCGETS, -error.errno))
    os.close(fd)
    return [*calls, ("release", 0, 0)]


def traced_calls(path):
    with tracing() as tracefs:
        make_calls(path)
        trace = (tracefs / "trace").read_text()
    submitted, calls = {}, []
    for event, call, op, value in EVENT.findall(trace):
        if event == "submit":
            submitted[call] = int(value, 16)
        elif op != "open":
            calls.append((op, submitted[call], int(value)))
    return calls


node = sys.argv[1]
is_native = os.major(os.stat(node).st_rdev) == MEM_MAJOR
print(*(make_calls if is_native else traced_calls)(node), sep="\n")
