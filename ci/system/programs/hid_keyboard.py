# SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
"""Makes a HID keyboard, and prints its event and hidraw nodes. Each line of input, "MODIFIERS USAGE", is a report."""

import os
import struct
import subprocess
import sys
import time
from pathlib import Path

UHID_CREATE2, UHID_INPUT2, BUS_USB = 11, 12, 3
# A report descriptor with eight modifiers, one key and eight LEDs.
DESCRIPTOR = bytes.fromhex(
    "0501 0906 a101 0507 19e0 29e7 1500 2501 7501 9508 8102 0508 1901 2908 9102 0507 1900 2965 2565 7508 9501 8100 c0"
)

uhid = os.open("/dev/uhid", os.O_RDWR)
head = struct.pack("=I128s64s64sHHIIII", UHID_CREATE2, b"keyboard", b"", b"", len(DESCRIPTOR), BUS_USB, 0x1209, 2, 0, 0)
os.write(uhid, head + DESCRIPTOR)
device = Path("/sys/devices/virtual/misc/uhid")
while not (raw := list(device.glob("*/hidraw/*"))):
    time.sleep(0.1)
subprocess.run(["udevadm", "settle"], check=True)
(event,) = device.glob("*/input/*/event*")
print(f"/dev/input/{event.name} /dev/{raw[0].name}", flush=True)
for line in sys.stdin:
    os.write(uhid, struct.pack("=IH2B", UHID_INPUT2, 2, *map(int, line.split())))
    print("sent", flush=True)
