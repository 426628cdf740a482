# SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
"""Makes calls whose granted buffers lie next to a secret, and leaves some of the calls in flight. Device: a pty.

Prints the secret, then the bytes that each kind of call has granted, and waits for standard input to end.
"""

import os
import sys
import termios
import threading

from common import DEVICES, check, holding, sleeps_in, syscall, wait_until

SECRET = os.urandom(8)
fd = os.open(DEVICES[0], os.O_RDWR | os.O_NOCTTY)
granted = []


def between_secrets(data):
    return holding(SECRET * 600 + data + SECRET * 601 + b"odd") + 8 * 600


def grant(size):
    granted.append(os.urandom(8))
    return between_secrets(granted[-1] * (size // 8))


def leave_in_flight(name, address, size):
    threading.Thread(target=syscall, args=(name, fd, address, size), daemon=True).start()


assert syscall("ioctl", fd, termios.TIOCGWINSZ, between_secrets(SECRET)) == 0
assert syscall("ioctl", fd, termios.TIOCSWINSZ, grant(8)) == 0
assert syscall("write", fd, grant(64), 64) == 64
# Nothing reads the pty's master, so this write blocks, with its pages pinned.
leave_in_flight("write", grant(200000), 200000)
# A read's buffer is granted only for writing, so the secret in it must not reach the driver VM.
for size in (64, 200000):
    leave_in_flight("read", between_secrets(SECRET * (size // 8)), size)

for thread in threading.enumerate()[1:]:
    wait_until(lambda thread=thread: sleeps_in(thread, "read") or sleeps_in(thread, "write"))
# Requests pass the relay in order. So once this call returns, all the others have reached the
# driver VM.
result = syscall("ioctl", fd, termios.TIOCGWINSZ, holding(bytes(8)))
print(SECRET.hex(), *(token.hex() for token in granted), flush=True)
check("last call", result, 0)
sys.stdin.read()
os._exit(0)
