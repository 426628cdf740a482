# SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
"""Uses the ALSA sequencer's ports for the interface of midi_gadget.sh."""

import contextlib
import fcntl
import os
import random
import struct
import subprocess
import sys
from pathlib import Path

from common import check, outcome, run_case, wait_until

CREATE_PORT = 0xC0A85320
SUBSCRIBE_PORT = 0x40505330
UNSUBSCRIBE_PORT = 0x40505331
CLIENT_ID = 0x80045301
SET_CLIENT_POOL = 0x4058534C
QUERY_NEXT_CLIENT = 0xC0BC5351
QUERY_NEXT_PORT = 0xC0A85352

CLIENT_INFO = struct.Struct("i4x64s52xi60x")
PORT_INFO = struct.Struct("BB64s5I21xB58x")
EVENT = struct.Struct("BBxB8xBBBB12s")

NOTE_ON, PORT_UNSUBSCRIBED, SYSEX = 6, 67, 130
VARIABLE_LENGTH = 4
DIRECT, SUBSCRIBERS = 253, 254
READ_AND_WRITE = 0x63
GADGET_CARD = 7


def text(field):
    return field.split(b"\0")[0].decode()


class Client:
    """A client with one port, and the largest pool for input that there can be."""

    def __init__(self):
        wait_until(lambda: os.path.exists("/dev/snd/seq"))
        self.fd = os.open("/dev/snd/seq", os.O_RDWR)
        (self.number,) = struct.unpack("i", fcntl.ioctl(self.fd, CLIENT_ID, bytes(4)))
        fcntl.ioctl(self.fd, CREATE_PORT, PORT_INFO.pack(self.number, 0, b"test", READ_AND_WRITE, *[0] * 5))
        fcntl.ioctl(self.fd, SET_CLIENT_POOL, struct.pack("3i76x", self.number, 0, 2000))
        self.address = (self.number, 0)
        self.unread = b""

    def clients(self):
        """Yields the number, name and card of each client."""
        info = bytearray(CLIENT_INFO.pack(-1, b"", 0))
        while outcome(fcntl.ioctl, self.fd, QUERY_NEXT_CLIENT, info) == 0:
            number, name, card = CLIENT_INFO.unpack(info)
            yield number, text(name), card

    def ports(self, client):
        info = bytearray(PORT_INFO.pack(client, 255, b"", *[0] * 6))
        while outcome(fcntl.ioctl, self.fd, QUERY_NEXT_PORT, info) == 0:
            _, number, name, *properties = PORT_INFO.unpack(info)
            yield number, text(name), properties

    def find(self, wanted, ports):
        """Waits for a client to have all its ports, and returns its number and card."""

        def found():
            named = [(number, card) for number, name, card in self.clients() if name == wanted]
            return [it for it in named if len(list(self.ports(it[0]))) == ports]

        wait_until(found)
        return found()[0]

    def cable(self, number):
        return self.find("Keys", 3)[0], number

    def connect(self, sender, receiver, request=SUBSCRIBE_PORT):
        fcntl.ioctl(self.fd, request, struct.pack("4B76x", *sender, *receiver))
        return "done"

    def listen(self, cable, request=SUBSCRIBE_PORT):
        return self.connect(self.cable(cable), self.address, request)

    def talk(self, cable, request=SUBSCRIBE_PORT):
        return self.connect(self.address, self.cable(cable), request)

    def send(self, kind, data, flags=0, extra=b""):
        os.write(self.fd, EVENT.pack(kind, flags, DIRECT, *self.address, SUBSCRIBERS, 0, data) + extra)

    def send_sysex(self, message):
        self.send(SYSEX, struct.pack("I", len(message)), VARIABLE_LENGTH, message)

    def receive(self):
        """Returns the next event's type, the port that sent it, and its data."""
        self.unread = self.unread or os.read(self.fd, 1 << 20)
        kind, flags, _, _, port, _, _, data = EVENT.unpack_from(self.unread)
        size = EVENT.size
        if flags & VARIABLE_LENGTH:
            (length,) = struct.unpack_from("I", data)
            data = self.unread[size : size + length]
            size += -(-length // EVENT.size) * EVENT.size
        self.unread = self.unread[size:]
        return kind, port, data

    def close(self):
        os.close(self.fd)


def show_ports(client, number):
    for port, name, (capability, kind, *rest) in client.ports(number):
        print(f"  {port} {name!r}: capability {capability:#x}, type {kind:#x}, {rest}")


def ports():
    client = Client()
    show_ports(client, client.find("Keys", 3)[0])


def listing():
    """Lists the interface and the two virtual nodes, whose cards must have their native numbers."""
    client = Client()
    client.cable(0)
    for device in range(2):
        client.find(f"Virtual Raw MIDI 1-{device}", 1)
    for number, name, card in client.clients():
        if 0 <= card < GADGET_CARD:
            print(f"{number} {name!r} of card {card}")
            show_ports(client, number)


def notes():
    """Each cable's notes come back in order, and only on the other cable."""
    listener = Client()
    for cable in range(2):
        listener.listen(cable)
    for cable in range(2):
        talker = Client()
        talker.talk(cable)
        sent = [bytes([index % 3, index % 128, 1 + index % 127]) for index in range(1500)]
        for note in sent:
            talker.send(NOTE_ON, note)
        talker.close()
        heard = [(kind, port, data[:3]) for kind, port, data in (listener.receive() for _ in sent)]
        check(f"the notes of cable {cable}", heard == [(NOTE_ON, 1 - cable, note) for note in sent], True)


def sysex():
    """The sender leaves at once, while most of its message is still queued."""
    message = b"\xf0" + bytes(byte & 0x7F for byte in random.Random(0).randbytes(40000)) + b"\xf7"
    listener, talker = Client(), Client()
    listener.listen(0)
    talker.talk(1)
    talker.send_sysex(message)
    talker.close()
    pieces = [listener.receive()[2]]
    while not pieces[-1].endswith(b"\xf7"):
        pieces.append(listener.receive()[2])
    check("the message is intact", b"".join(pieces) == message, True)
    print("its pieces have", sorted({len(piece) for piece in pieces}), "bytes")


def busy():
    """A subdevice is taken for just as long as the sequencer or a program uses it."""
    client = Client()
    card = client.find("Keys", 3)[1]
    wait_until(lambda: os.path.exists(f"/dev/snd/midiC{card}D0"))

    def amidi(cable, *options):
        command = ["amidi", "-p", f"hw:{card},0,{cable}", *options]
        return subprocess.run(command, capture_output=True, text=True, check=False).stderr.split(": ")[-1].strip()

    node = os.open(f"/dev/snd/midiC{card}D0", os.O_RDWR)
    for use, options in (client.listen, ["-d", "-t", "0.01"]), (client.talk, ["-S", "fe"]):
        check(f"{use.__name__} on the cable that a program has", outcome(use, 0), "EAGAIN")
        check(f"{use.__name__} on another", outcome(use, 1), "done")
        check("amidi meanwhile", amidi(1, *options), "Device or resource busy")
        use(1, UNSUBSCRIBE_PORT)
        check("amidi afterwards", amidi(1, *options), "")
    os.close(node)
    check("once the program has closed it", [client.listen(0), client.talk(0)], ["done", "done"])


@contextlib.contextmanager
def running(*command, **options):
    with subprocess.Popen(command, text=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def tools():
    Client().cable(0)
    track = bytes.fromhex("00 903c7f 00 f0057e7f0601f7 10 803c40 00 ff2f00")
    song = Path(os.environ["WORK"], "song.mid")
    song.write_bytes(b"MThd" + struct.pack(">I3H4sI", 6, 0, 1, 96, b"MTrk", len(track)) + track)
    for command in ["aconnect", "-l"], ["aseqdump", "-l"], ["aplaymidi", "-l"]:
        lines = subprocess.check_output(command, text=True).splitlines()
        print(*(line for line in lines if "Keys" in line), sep="\n")
    with running("stdbuf", "-oL", "aseqdump", "-p", "Keys:1", stdout=subprocess.PIPE) as dump:
        print(dump.stdout.readline(), dump.stdout.readline(), sep="", end="")
        subprocess.run(["aplaymidi", "-d", "0", "-p", "Keys:0", song], check=True)
        for event in "Note on", "System exclusive", "Note off":
            line = dump.stdout.readline()
            print(line, end="")
            assert event in line


def virtual():
    """A port of a virtual card leads to the node's far end, where the suite has connected the two nodes."""
    client = Client()
    first, second = ((client.find(f"Virtual Raw MIDI 1-{device}", 1)[0], 0) for device in range(2))
    client.connect(client.address, first)
    client.connect(second, client.address)
    client.send(NOTE_ON, b"\0\x3c\x7f")
    check("heard", client.receive()[2][:3].hex(), "003c7f")


def pipewire():
    Client().cable(0)
    work = Path(os.environ["WORK"])
    settings = work / "pipewire/pipewire.conf.d"
    settings.mkdir(parents=True, exist_ok=True)
    # A session manager would make this node.
    (settings / "midi.conf").write_text(
        "context.properties = { support.dbus = false }\n"
        "context.objects = [ { factory = spa-node-factory\n"
        "    args = { factory.name = api.alsa.seq.bridge node.name = Midi-Bridge } } ]\n"
    )
    os.environ.update(XDG_RUNTIME_DIR=str(work), XDG_CONFIG_HOME=str(work), DISABLE_RTKIT="1")

    def listed():
        assert server.poll() is None, "pipewire has ended"
        lines = subprocess.run(["pw-link", "-io"], capture_output=True, text=True, check=False).stdout.splitlines()
        return sorted(line for line in lines if "Keys" in line)

    with running("pipewire") as server:
        wait_until(lambda: len(listed()) >= 5)
        print(*listed(), sep="\n")


def try_cable():
    """For scenarios: says whether the second cable can be used in each direction."""
    client = Client()
    print(outcome(client.listen, 1), outcome(client.talk, 1))


def try_output():
    print(outcome(Client().talk, 1))


def hold():
    """For scenarios: uses the second cable until the interface has gone."""
    client = Client()
    client.listen(1)
    client.talk(1)
    print("connected")
    sys.stdout.flush()
    for _ in range(2):
        assert client.receive()[0] == PORT_UNSUBSCRIBED
    wait_until(lambda: all(name != "Keys" for _, name, _ in client.clients()))
    print("gone")


run_case(globals())
