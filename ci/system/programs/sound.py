# SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
"""Runs ALSA's stock tools on the cards of sound.toml.

The buffers hold several seconds, so that a stalled VM causes no underrun.
"""

import os
import random
import struct
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from common import check, run_case

RATE = 48000
FRAME = 4
FORMAT = ["-t", "raw", "-f", "S16_LE", "-c", "2", "-r", str(RATE)]
SIZES = [f"--buffer-size={4 * RATE}", f"--period-size={RATE // 4}", "--fatal-errors"]
NODES = ["pcmC0D0p", "pcmC0D0c", "pcmC1D0p", "pcmC1D1c", "pcmC1D1p", "midiC2D0", "midiC2D1"]

# dmix ignores the sizes that a program asks for, and looks up its own by the card's id.
ASOUNDRC = f"""
defaults.pcm.dmix.format S16_LE
defaults.dmix.Loopback {{ period_size {RATE // 4} periods 16 }}
defaults.dmix.Intel {{ period_size {RATE // 4} periods 16 }}
"""


def wait_until(condition):
    while not condition():
        time.sleep(0.1)


def ready():
    """Waits for all the cards' nodes, which appear after the control nodes that the suite names."""
    wait_until(lambda: all(os.path.exists(f"/dev/snd/{node}") for node in NODES))
    subprocess.run(["udevadm", "settle"], check=True)


def show(*command):
    print(subprocess.check_output(command, text=True), end="")


def listing():
    ready()
    show("aplay", "-l")
    show("arecord", "-l")
    show("amidi", "-l")
    for node in ["controlC0", *NODES]:
        show("stat", "-c", "%n: major %Hr, group %G", f"/dev/snd/{node}")
    for file in ["card0/id", "card1/id", "card1/number", "pcmC0D0p/pcm_class"]:
        show("cat", f"/sys/class/sound/{file}")
    names = "--property=SOUND_INITIALIZED,ID_BUS,ID_VENDOR_ID,ID_MODEL_ID"
    query = ["udevadm", "info", "-qproperty", names, "/sys/class/sound/card0"]
    print(sorted(subprocess.check_output(query, text=True).split()))
    show("grep", "^P", "/proc/asound/timers")


def mixer():
    ready()
    show("amixer", "-c", "0", "info")
    show("amixer", "-c", "0", "get", "Master")
    show("amixer", "-c", "0", "--", "set", "Master", "-10dB", "mute")
    show("amixer", "-c", "0", "cget", "name=Master Playback Volume")
    show("amixer", "-c", "0", "cget", "iface=PCM,name=Playback Channel Map")


def noise(seed, frames):
    """Returns random samples without a zero byte, so that they cannot be mistaken for silence."""
    return random.Random(seed).randbytes(frames * FRAME).replace(b"\0", b"\1")


class Recording:
    """A context manager that records with arecord. The `with` block starts once samples arrive."""

    def __init__(self, device, *options):
        self.directory = tempfile.TemporaryDirectory()
        self.files = [Path(self.directory.name, "in")]
        command = ["arecord", "-q", "-D", device, *FORMAT, *SIZES, *options, self.files[0]]
        if "-I" in options:
            self.files = [self.files[0].with_suffix(f".{channel}") for channel in range(2)]
        self.process = subprocess.Popen(command)

    def size(self):
        assert self.process.poll() is None, "arecord has ended"
        return sum(file.stat().st_size for file in self.files if file.exists())

    def __enter__(self):
        wait_until(self.size)
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()

    def finish(self):
        """Waits for a whole period of silence after the sound, and returns each file's bytes."""
        silence = bytes(RATE // 4 * FRAME // len(self.files))
        while True:
            self.size()
            heard = [file.read_bytes() for file in self.files]
            if all(part.endswith(silence) and part.strip(b"\0") for part in heard):
                return heard
            time.sleep(0.3)


def through_loopback(subdevice, options):
    """Plays more than the buffer holds, so that it fills and wraps."""
    sound = noise(subdevice, 9 * RATE // 2)
    parts = [sound[: len(sound) // 2], sound[len(sound) // 2 :]] if "-I" in options else [sound]
    with Recording(f"hw:1,1,{subdevice}", *options) as recording:
        files = [Path(recording.directory.name, f"out{index}") for index in range(len(parts))]
        for file, part in zip(files, parts, strict=True):
            file.write_bytes(part)
            # When playback ends, snd-aloop clears the capture buffer as if it were interleaved, and
            # so wipes samples that have not been read. Padding the file with silence keeps playback
            # going until all the sound has been recorded.
            os.truncate(file, 200 * RATE * FRAME)
        play = ["aplay", "-q", "-D", f"hw:1,0,{subdevice}", *FORMAT, *SIZES, *options, *files]
        with subprocess.Popen(play) as player:
            heard = recording.finish()
            assert player.poll() is None, "aplay has ended"
            player.kill()
    return [part.strip(b"\0") for part in heard] == parts


def loopback():
    """Tests three ways of transfer at once, each on the subdevice that it asks for."""
    ready()
    modes = {"read and write": [], "mmap": ["-M"], "a buffer for each channel": ["-I"]}
    with ThreadPoolExecutor() as pool:
        results = pool.map(through_loopback, [3, 2, 1], modes.values())
        for mode, exact in zip(modes, results, strict=True):
            check(f"bit-exact by {mode}", exact, True)


def open_default(card):
    """Returns an aplay that has set the `default` device up, and waits for samples."""
    home = Path(os.environ["WORK"])
    (home / ".asoundrc").write_text(ASOUNDRC)
    environment = os.environ | {"HOME": str(home), "ALSA_CARD": str(card)}
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE}
    player = subprocess.Popen(["aplay", "-v", *FORMAT], env=environment, **pipes)
    # aplay reads the start of its input, in search of a header, before it sets the device up.
    player.stdin.write(bytes(1024))
    player.stdin.flush()
    said = b""
    while b"Direct Stream Mixing" not in said:
        line = player.stderr.readline()
        assert line, said
        said += line
    return player


def play(player, sound):
    # dmix may skip to its next period when a client starts.
    silence = bytes(RATE // 2 * FRAME)
    errors = player.communicate(silence + sound + silence[:RATE])[1]
    assert player.returncode == 0, errors


def default_device():
    """Plays from two programs at once through dmix, one on each channel. The second opens the stream with O_APPEND."""
    ready()
    sounds = [noise(channel, RATE // 4) for channel in range(2)]
    stereo = [bytearray(2 * len(sound)) for sound in sounds]
    for channel, sound in enumerate(sounds):
        memoryview(stereo[channel]).cast("h")[channel::2] = memoryview(sound).cast("h")
    players = [open_default(1) for _ in sounds]
    with Recording("hw:1,1,0") as recording, ThreadPoolExecutor() as pool:
        list(pool.map(play, players, stereo))
        heard = memoryview(recording.finish()[0]).cast("h")
    for channel, sound in enumerate(sounds):
        check(f"program {channel} is heard", sound in heard[channel::2].tobytes(), True)


def intel_hda():
    ready()
    for options in [], ["-M"]:
        command = ["-q", "-D", "hw:0", *FORMAT, *SIZES, *options]
        subprocess.run(["aplay", *command], input=noise(0, RATE // 4), check=True)
        recorded = subprocess.check_output(["arecord", *command, f"--samples={RATE // 4}"])
        check(f"played and recorded with {options}", len(recorded), RATE // 4 * FRAME)


def play_ramp():
    """For a scenario that records the emulated codec's output. Frame n holds the samples n and $TAG."""
    frames = (struct.pack("<hh", n, int(os.environ["TAG"])) for n in range(1, RATE // 2))
    play(open_default(os.environ["CARD"]), b"".join(frames))


def midi():
    ready()
    port = os.open("/dev/snd/midiC2D1", os.O_RDONLY)
    os.set_blocking(port, False)
    # The driver starts to collect input only at the first read.
    try:
        os.read(port, 1)
    except BlockingIOError:
        os.set_blocking(port, True)
    message = "90 3c 7f f0 7e 7f 06 01 f7"
    subprocess.run(["amidi", "-p", "hw:2,0", "-S", message], check=True)
    heard = b""
    while not heard.endswith(b"\xf7"):
        heard += os.read(port, 64)
    check("heard", heard.hex(" "), message)


run_case(globals())
