# SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
"""Tests a camera's media graph, and the nodes that it leads to.

Usage: camera_graph.py CASE NODE, where NODE is one of the camera's video nodes. Nodes are printed by
their names in sysfs, because their numbers differ between the two runs.
"""

import fcntl
import os
import re
import struct
import subprocess
import sys
from pathlib import Path

from common import buffer, check, outcome, peek, run_case

ENUM_ENTITIES, ENUM_LINKS, G_TOPOLOGY = 0xC1007C01, 0xC0287C02, 0xC0487C04
ENTITY, NEXT_ENTITY = struct.Struct("I32s16xHH16xII176x"), 1 << 31
TOPOLOGY, INTERFACE = struct.Struct("8x16xI4xQ32x"), struct.Struct("48xII56x")
PAD_SIZE, LINK_SIZE = 20, 52


def sysfs(path):
    number = os.stat(path).st_rdev
    return Path(f"/sys/dev/char/{os.major(number)}:{os.minor(number)}")


def name_of(directory):
    return (directory / "name").read_text().strip()


def interfaces(media):
    """Returns the device numbers in the topology."""
    with open(media) as file:
        count, _ = TOPOLOGY.unpack(fcntl.ioctl(file, G_TOPOLOGY, TOPOLOGY.pack(0, 0)))
        array = buffer(INTERFACE.size * (count + 1))
        fcntl.ioctl(file, G_TOPOLOGY, TOPOLOGY.pack(count + 1, array))
    *numbers, spare = INTERFACE.iter_unpack(peek(array, INTERFACE.size * (count + 1)))
    assert spare == (0xEEEEEEEE, 0xEEEEEEEE), "the entry that the driver left alone has changed"
    return numbers


def entities(file):
    """Yields each entity's id, name, counts of pads and links, and device number."""
    last = 0
    while (found := outcome(fcntl.ioctl, file, ENUM_ENTITIES, struct.pack("I252x", last | NEXT_ENTITY))) != "EINVAL":
        last, name, nr_pads, nr_links, *number = ENTITY.unpack(found)
        yield last, name.rstrip(b"\0").decode(), nr_pads, nr_links, tuple(number)


def find_media(node):
    number = os.stat(node).st_rdev
    candidates = (f"/dev/{media.name}" for media in (sysfs(node) / "device").glob("media*"))
    (media,) = (media for media in candidates if (os.major(number), os.minor(number)) in interfaces(media))
    return media


NODE = os.path.realpath(sys.argv[2])
MEDIA = find_media(NODE)
IS_FORWARDED = (sysfs(NODE) / "devfile").exists()


def describe(number):
    if number == (0, 0):
        return "no node"
    directory = Path("/sys/dev/char/{}:{}".format(*number)).resolve()
    assert (directory / "devfile").exists() == IS_FORWARDED, f"{directory} is another machine's"
    return f"{directory.name.rstrip('0123456789')} {name_of(directory)}"


def nodes():
    for number in interfaces(MEDIA):
        print(describe(number))
        assert number != (0, 0)
    with open(MEDIA) as file:
        for _, name, _, _, number in entities(file):
            print(f"{name}: {describe(number)}")


def links_of(file, entity, nr_pads, nr_links):
    """A write past either array would fault."""
    pads, links = buffer(PAD_SIZE * nr_pads), buffer(LINK_SIZE * nr_links)
    fcntl.ioctl(file, ENUM_LINKS, struct.pack("IPP16x", entity, pads, links))
    return peek(pads, PAD_SIZE * nr_pads).hex(), peek(links, LINK_SIZE * nr_links).hex()


def links():
    with open(MEDIA) as enumerated, open(MEDIA) as fresh:
        for entity, name, *counts, _ in list(entities(enumerated)):
            found = links_of(enumerated, entity, *counts)
            print(name, *found)
            check("on another file", links_of(fresh, entity, *counts) == found, True)
            check("as the next one", links_of(fresh, entity - 1 | NEXT_ENTITY, *counts) == found, True)
        check("no such entity", outcome(links_of, enumerated, 9999, 1, 1), "EINVAL")


def with_names(text):
    return re.sub(r"/dev/(video|v4l-subdev|vbi|radio|swradio|v4l-touch)\d+", lambda it: name_of(sysfs(it[0])), text)


def media_ctl():
    print(with_names(subprocess.check_output(["media-ctl", "--device", MEDIA, "--print-topology"], text=True)))


def compliance():
    """Tests the media node, and then each node of its graph. Some drivers fail tests natively too."""
    report = subprocess.run(["v4l2-compliance", "--media-device", MEDIA], stdout=subprocess.PIPE, text=True).stdout
    for line in with_names(report).replace(MEDIA, "MEDIA").splitlines():
        if re.match(r"\ttest |\t\tfail: |Total|Grand", line):
            print(line)
    check("nodes", report.count("\nTotal for "), 1 + len(interfaces(MEDIA)))


def beside_own_camera():
    """In the guest, a camera of its own takes the numbers that the forwarded nodes had."""
    before = sorted(map(describe, interfaces(MEDIA)))
    if IS_FORWARDED:
        subprocess.run("udevadm settle && rmmod devfile_v4l2", shell=True, check=True)
        subprocess.run(["modprobe", "vivid", "node_types=0x10d"], check=True)
        assert set(interfaces(MEDIA)) == {(0, 0)}
        with open(MEDIA) as file:
            assert {entity[-1] for entity in entities(file)} == {(0, 0)}
        subprocess.run("modprobe devfile_v4l2 && udevadm settle", shell=True, check=True)
    check("the same nodes", sorted(map(describe, interfaces(MEDIA))), before)
    nodes()
    media_ctl()


run_case(globals())
