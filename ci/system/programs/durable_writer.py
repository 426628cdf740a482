# SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
"""Writes numbered blocks to a file until standard input ends: durable_writer.py FILE COUNT_FILE

The blocks wrap around after SLOTS. After each fsync, COUNT_FILE has the number of blocks written so far, so that a
scenario can check that a crash loses none of them.
"""

import os
import select
import sys
from pathlib import Path

SLOTS = 1024
BATCH = 16

path, note = sys.argv[1], Path(sys.argv[2])
fd = os.open(path, os.O_RDWR | os.O_CREAT)
count = 0
while not select.select([sys.stdin], [], [], 0)[0]:
    for number in range(count, count + BATCH):
        os.pwrite(fd, b"LEDGER%010d" % number * 256, number % SLOTS * 4096)
    os.fsync(fd)
    count += BATCH
    note.with_suffix(".new").write_text(str(count))
    note.with_suffix(".new").replace(note)
