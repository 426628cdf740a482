# SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
"""The guest program that is using the devices when its VM is saved: snapshot_user.py RUN [--map]

The devices are fault_peer's two ptys, /dev/urandom, /dev/zero, and a disk that is mounted at /tmp/fs. The program goes
into the background, so that it outlasts the connection that started it. Each line written to /tmp/commands names a
method of User, and gets one line in /tmp/answers.
"""

import errno
import mmap
import os
import struct
import sys
import threading
import time
from pathlib import Path

PAGE = 4096
# What the mapping holds when the VM is saved, and what it holds in the future that a restore abandons.
OURS, FOREIGN = 0xA5, 0x5A


class Loop(threading.Thread):
    """Calls `step` with 0, 1, 2 ... until it fails."""

    def __init__(self, step):
        super().__init__(daemon=True)
        self.step, self.count, self.error, self.is_wanted = step, 0, None, True
        self.start()

    def run(self):
        try:
            while self.is_wanted:
                self.step(self.count)
                self.count += 1
                time.sleep(0.02)
        except OSError as error:
            self.error = errno.errorcode[error.errno]

    def outcome(self, count=None):
        # Waits for two more steps, because the first may have been answered before the VM was saved.
        count = count or self.count + 2
        while self.count < count and not self.error:
            time.sleep(0.02)
        return self.error or "works"

    def stop(self):
        self.is_wanted = False
        self.join()


class User:
    def __init__(self, run, with_mapping):
        self.paths = os.environ["DEVICES"].split()
        self.nodes = [os.stat(path).st_ino for path in self.paths]
        quiet, stream, random, zero = (os.open(path, os.O_RDWR | os.O_NOCTTY) for path in self.paths[:4])
        self.disk = os.open(self.paths[4], os.O_RDWR | os.O_DIRECT)
        self.file = os.open("/tmp/fs/file", os.O_WRONLY | os.O_CREAT | os.O_SYNC)
        self.block = mmap.mmap(-1, PAGE)
        self.last_block = os.lseek(self.disk, -PAGE, os.SEEK_END)
        # Only the back end writes these pages, so a migration learns of them from its log alone.
        noise = mmap.mmap(-1, 16 * PAGE)

        self.reader = Loop(lambda _: os.read(quiet, 1))
        self.others = [
            Loop(lambda number: os.write(stream, struct.pack("II", run, number))),
            Loop(lambda _: os.readv(random, [noise])),
        ]
        self.writers = [Loop(self.write_disk), Loop(lambda number: os.pwrite(self.file, b"%9d" % number, 0))]
        self.mapping, self.seen = None, set()
        if with_mapping:
            self.mapping = mmap.mmap(zero, 2 * PAGE)
            self.mapping[0] = OURS
            Loop(self.touch)
        assert all(loop.outcome() == "works" for loop in self.others + self.writers)

    def write_disk(self, number):
        self.block[:9] = b"%9d" % number
        os.pwrite(self.disk, self.block, self.last_block)

    def touch(self, number):
        self.seen.add(self.mapping[0])
        self.mapping[PAGE] = number % 256

    def calls(self):
        """The outcomes of the first read of the quiet pty, of the numbered records, and of the reads of noise."""
        return " ".join([self.reader.outcome(count=1)] + [loop.outcome() for loop in self.others])

    def writes(self):
        """The outcomes of the writes to the disk and to the file. Their errno depends on when they meet the replug."""
        return " ".join("works" if loop.outcome() == "works" else "fails" for loop in self.writers)

    def memory(self):
        if FOREIGN in self.seen:
            return "foreign"
        return {OURS: "intact", 0: "blank"}[self.mapping[0]]

    def diverge(self):
        """Lets go of the disk, and puts other data in the window. The other calls go on."""
        for loop in self.writers:
            loop.stop()
        os.close(self.disk)
        os.close(self.file)
        if self.mapping:
            self.mapping[0] = FOREIGN
        return "done"

    def unplugged(self):
        """Waits until none of the paths leads to its old node."""
        for path, node in zip(self.paths, self.nodes, strict=True):
            try:
                while os.stat(path).st_ino == node:
                    time.sleep(0.02)
            except FileNotFoundError:
                pass
        return "done"

    def pid(self):
        return os.getpid()


def make_fifo(path):
    Path(path).unlink(missing_ok=True)
    os.mkfifo(path)
    return os.open(path, os.O_RDWR)


def main():
    commands, answers = make_fifo("/tmp/commands"), make_fifo("/tmp/answers")
    if os.fork():
        return
    user = User(int(sys.argv[1]), "--map" in sys.argv)
    for line in os.fdopen(commands):
        os.write(answers, f"{getattr(user, line.strip())()}\n".encode())


main()
