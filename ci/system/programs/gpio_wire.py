# SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
"""Acts as a wire from line 7 of the simulated GPIO chip to line 0, and prints each change of level."""

import os
import select
import sys
from pathlib import Path

LINES = Path(os.environ["WORK"], "lines")

level = "0"
(LINES / "sim_gpio0/pull").write_text("pull-down")
print("ready", flush=True)
while not select.select([sys.stdin], [], [], 0.01)[0]:
    if (driven := (LINES / "sim_gpio7/value").read_text().strip()) != level:
        level = driven
        print("the wire carries", level)
        (LINES / "sim_gpio0/pull").write_text("pull-up" if level == "1" else "pull-down")
