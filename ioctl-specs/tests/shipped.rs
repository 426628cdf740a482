// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Tests the shipped specs against numbers and layouts that are written out here, independently of
//! the headers.

mod common;

use common::*;
use devfile_table::format::TimeFormat;
use devfile_table::{
    ANONYMOUS, ASYNC_OWNER, Action, COMMANDS, COMPAT_DATA, Call, DIR_IN as IN, DIR_OUT as OUT,
    MMAP, READ, Refusal, SAME_THREAD, STREAM, Target, WRITE,
};
use libc::{EINVAL, EIO, ENOTTY, EPERM};

const INOUT: u32 = IN | OUT;

type Shape = Result<Vec<(u32, u32)>, Refusal>;

fn shape(spec: &str, cmd: u32, contents: &[Vec<u8>]) -> Shape {
    walk_call(shipped(spec).table(), &call(cmd), contents).shape()
}

/// A struct of `size` bytes that is all 0, except for the words at the given offsets.
fn sparse(size: usize, fields: &[(usize, u32)]) -> Vec<u8> {
    let mut all = vec![0; size / 4];
    fields
        .iter()
        .for_each(|&(offset, word)| all[offset / 4] = word);
    words(&all)
}

#[test]
fn each_node_has_one_spec_or_none() {
    let cases = [
        (("tty", "ttyS0", 4, 64), "tty"),
        (("tty", "ttyUSB0", 188, 0), "tty"),
        (("tty", "ttyACM1", 166, 1), "tty"),
        (("", "pts3", 136, 3), "tty"),
        (("tty", "tty", 5, 0), ""),
        (("tty", "console", 5, 1), ""),
        (("tty", "ptmx", 5, 2), ""),
        (("tty", "ttyprintk", 5, 3), ""),
        (("tty", "tty1", 4, 1), ""),
        (("input", "event3", 13, 67), "evdev"),
        (("input", "mice", 13, 63), ""),
        (("video4linux", "video0", 81, 0), "v4l2"),
        (("video4linux", "v4l-subdev0", 81, 1), "v4l2_subdev"),
        (("video4linux", "vbi0", 81, 2), "v4l2"),
        (("media", "media0", 240, 0), "media"),
        (("hidraw", "hidraw2", 241, 2), "hidraw"),
        (("scsi_generic", "sg0", 21, 0), "sg"),
        (("i2c-dev", "i2c-3", 89, 3), "i2c"),
        (("sound", "controlC1", 116, 5), "snd_control"),
        (("sound", "pcmC0D1c", 116, 3), "snd_pcm"),
        (("sound", "midiC0D0", 116, 4), "snd_rawmidi"),
        (("sound", "timer", 116, 33), "snd_timer"),
        (("sound", "seq", 116, 1), ""),
        (("sound", "hwC0D0", 116, 6), ""),
        (("drm", "card0", 226, 0), "drm"),
        (("drm", "renderD128", 226, 128), "drm"),
        (("gpio", "gpiochip0", 254, 0), "gpio"),
        (("spidev", "spidev0.1", 153, 1), "spidev"),
        (("block", "nvme0n1p2", 259, 2), "block"),
        (("block", "ram5", 1, 5), "block"),
        (("macvtap", "tap7", 240, 1), "tap"),
        (("net", "tap0", 10, 200), "tap"),
        (("misc", "tun", 10, 200), ""),
        (("infiniband_verbs", "uverbs0", 231, 192), "uverbs"),
        (("infiniband_mad", "umad0", 231, 0), ""),
        (("misc", "rdma_cm", 10, 121), "rdma_cm"),
        (("mem", "zero", 1, 5), "mem"),
        (("mem", "urandom", 1, 9), "mem"),
        (("mem", "mem", 1, 1), ""),
        (("mem", "port", 1, 4), ""),
        (("mem", "kmsg", 1, 11), ""),
    ];
    let specs = devfile_spec::builtin();
    for ((subsystem, name, major, minor), expected) in cases {
        let matching = specs
            .iter()
            .filter(|spec| spec.matches(subsystem, name, major, minor));
        assert_eq!(
            matching.map(|spec| spec.table().name()).collect::<String>(),
            expected,
            "{name}"
        );
    }
}

#[test]
fn each_spec_has_its_shim_and_operations() {
    let specs = devfile_spec::builtin();
    let tables = specs.iter().map(devfile_spec::Spec::table);
    let found: Vec<_> = tables
        .map(|table| (table.name(), table.shim(), table.flags()))
        .collect();
    let bytes = READ | WRITE | COMPAT_DATA;
    let expected = [
        ("block", "block", bytes),
        ("dmabuf", "", MMAP),
        ("drm", "drm", READ | COMPAT_DATA | MMAP),
        ("evdev", "input", READ | WRITE),
        ("gpio", "gpio", READ | COMPAT_DATA),
        ("gpio_lines", "", READ | COMPAT_DATA),
        ("gpio_v1_event", "", READ),
        ("gpio_v1_handle", "", 0),
        ("hidraw", "hidraw", bytes),
        ("i2c", "i2c", bytes),
        ("media", "media", 0),
        ("media_request", "", 0),
        ("mem", "", bytes | STREAM | MMAP | ANONYMOUS),
        ("rdma_cm", "rdma_cm", COMMANDS),
        ("sg", "sg", MMAP),
        ("snd_control", "sound", READ | COMPAT_DATA | SAME_THREAD),
        ("snd_pcm", "sound", bytes | MMAP | SAME_THREAD),
        ("snd_rawmidi", "sound", bytes | SAME_THREAD),
        ("snd_timer", "sound", READ | COMPAT_DATA),
        ("spidev", "spi", bytes),
        ("stream", "", bytes | STREAM),
        ("sync_file", "", 0),
        ("syncobj", "", 0),
        ("tap", "net", bytes),
        ("tty", "tty", bytes | STREAM | ASYNC_OWNER),
        ("uverbs", "uverbs", COMMANDS | READ | MMAP),
        ("uverbs_events", "", READ),
        ("v4l2", "v4l2", bytes | MMAP),
        ("v4l2_subdev", "v4l2_subdev", 0),
    ];
    assert_eq!(found, expected);
}

#[test]
fn a_disk_is_never_taken_from_a_guest_and_repeats_no_scsi_command() {
    use devfile_spec::model::{Call, Effect, Sharing};

    let block = shipped("block");
    let model = block.model();
    assert!(!model.allows(Sharing::Handoff) && !model.allows(Sharing::Foreground));
    let repeats = |call| {
        model
            .rules_for(call)
            .any(|it| it.effect == Effect::Repeatable)
    };
    let (discard, sg_io) = (Call::Ioctl(0x1277), Call::Ioctl(0x2285));
    assert_eq!(
        [Call::Write, Call::Fsync, discard, sg_io].map(repeats),
        [true, true, true, false]
    );
}

#[test]
fn termios_is_the_kernels_and_not_glibcs() {
    assert_eq!(shape("tty", 0x5401, &[]), Ok(vec![(36, OUT)]));
    assert_eq!(shape("tty", 0x402c_542b, &[]), Ok(vec![(44, IN)]));
}

#[test]
fn a_tty_cannot_act_on_the_daemons_machine() {
    let tty = shipped("tty");
    for name in [
        "TIOCSTI",
        "TIOCCONS",
        "TIOCSETD",
        "TIOCSCTTY",
        "TIOCVHANGUP",
    ] {
        assert_eq!(walk(&tty, name, &[]).result, errno(EPERM), "{name}");
    }
}

#[test]
fn evdev_lengths_come_from_the_number() {
    let (key_bits_96, mt_slots_2) = (0x8060_4521, 0x8002_450a);
    assert_eq!(shape("evdev", key_bits_96, &[]), Ok(vec![(96, OUT)]));
    assert_eq!(shape("evdev", mt_slots_2, &[]), Ok(vec![(4, INOUT)]));
}

#[test]
fn only_a_custom_effect_has_a_waveform() {
    let upload = |kind, waveform| {
        shape(
            "evdev",
            0x4030_4580,
            &[sparse(48, &[(0, kind), (16, waveform), (36, 5)])],
        )
    };
    let (rumble, periodic, sine, custom) = (0x50, 0x51, 0x5a, 0x5d);
    assert_eq!(upload(periodic, custom), Ok(vec![(48, INOUT), (10, IN)]));
    assert_eq!(upload(periodic, sine), Ok(vec![(48, INOUT)]));
    assert_eq!(upload(rumble, custom), Ok(vec![(48, INOUT)]));
}

#[test]
fn a_tlv_is_as_long_as_its_header_says() {
    let read = shape("snd_control", 0xc008_551a, &[words(&[1, 100])]);
    assert_eq!(read, Ok(vec![(8, INOUT), (108, INOUT)]));
}

#[test]
fn samples_are_as_long_as_the_files_format_makes_them() {
    let ten_frames_of_16_bit_stereo = |cmd| {
        let mut contents = [sparse(24, &[(16, 10)]), vec![0; 16]].into_iter();
        let next = |_: &_| contents.next().unwrap_or_default();
        walk_with(shipped("snd_pcm").table(), &call(cmd), [16, 2, 0, 0], next).shape()
    };
    let (writei, writen) = (0x4018_4150, 0x4018_4152);
    let interleaved = vec![(24, INOUT), (40, IN)];
    assert_eq!(ten_frames_of_16_bit_stereo(writei), Ok(interleaved));
    let separate = vec![(24, INOUT), (16, IN), (20, IN), (20, IN)];
    assert_eq!(ten_frames_of_16_bit_stereo(writen), Ok(separate));
}

#[test]
fn a_driver_cannot_raise_the_frame_size() {
    let (pcm, call) = (shipped("snd_pcm"), call(0xc260_4111));
    let walk = walk_call(pcm.table(), &call, &[vec![0; 608]]);
    let chosen = |bits, channels| {
        let reply = [sparse(608, &[(260, bits), (284, channels)])];
        walk_after(pcm.table(), &call, &walk, [16, 8, 0, 0], &reply).variables
    };
    assert_eq!(chosen(16, 2), [16, 2, 0, 0]);
    assert_eq!(chosen(4096, 128), [16, 8, 0, 0]);
}

#[test]
fn a_driver_that_widens_refined_parameters_is_not_heard_again() {
    const S16_LE: u32 = 1 << 2;
    const FLOAT64_LE: u32 = 1 << 16;
    let (pcm, refine) = (shipped("snd_pcm"), call(0xc260_4110));
    let params = |formats, most_channels| sparse(608, &[(36, formats), (288, most_channels)]);
    let walk = walk_call(pcm.table(), &refine, &[params(S16_LE, 2)]);
    let next_call = |reply: Vec<u8>| {
        let asked = [0, 0, 0, 2 * 256 + 16];
        let variables = walk_after(pcm.table(), &refine, &walk, asked, &[reply]).variables;
        walk_with(pcm.table(), &call(0xc260_4111), variables, |_| vec![0; 608]).result
    };
    assert_eq!(next_call(params(S16_LE, 2)), Ok(1));
    assert_eq!(next_call(params(S16_LE, 3)), Err(Refusal::Errno(EIO)));
    assert_eq!(next_call(params(FLOAT64_LE, 2)), Err(Refusal::Errno(EIO)));
}

#[test]
fn a_linked_streams_descriptor_stays_in_the_guest() {
    let link = Call {
        arg: 5,
        ..call(0x4004_4160)
    };
    let walk = walk_call(shipped("snd_pcm").table(), &link, &[]);
    let found: Vec<_> = walk
        .references
        .iter()
        .map(|r| (r.target, r.value))
        .collect();
    assert_eq!(
        (walk.result, found),
        (Ok(0), vec![(Target::DescriptorIn, 5)])
    );
}

#[test]
fn each_kind_is_shipped() {
    for spec in devfile_spec::builtin() {
        spec.table().kinds().for_each(|kind| drop(shipped(kind)));
    }
}

#[test]
fn an_input_event_is_on_the_clock_that_the_file_chose() {
    let (evdev, boottime) = (shipped("evdev"), [words(&[7])]);
    let (table, call) = (evdev.table(), call(0x4004_45a0));
    let walk = walk_call(table, &call, &boottime);
    let chosen = walk_after(table, &call, &walk, [0; 4], &boottime);
    let time = |clock| [time(0, TimeFormat::Timeval, clock)];
    assert_eq!(walk_read(table, [0; 4], vec![0; 24]).actions, time(0));
    assert_eq!(
        walk_read(table, chosen.variables, vec![0; 24]).actions,
        time(7)
    );
}

const CAPTURE: u32 = 1;
const OUTPUT: u32 = 2;
const CAPTURE_MPLANE: u32 = 9;
const MEMORY_MMAP: u32 = 1;
const USERPTR: u32 = 2;
const DMABUF: u32 = 4;
const REQUEST: u32 = 0x80_0000;

/// A `v4l2_buffer` with index 5, 100 bytes used and a timestamp.
fn v4l2_buffer(kind: u32, flags: u32, memory: u32, length: u32) -> Vec<u8> {
    sparse(
        88,
        &[
            (0, 5),
            (4, kind),
            (8, 100),
            (12, flags),
            (24, 1),
            (60, memory),
            (72, length),
        ],
    )
}

#[test]
fn v4l2_queues_each_kind_of_memory() {
    let v4l2 = shipped("v4l2");
    let queue = |kind, flags, memory, length| {
        let planes = sparse(128, &[(4, 10), (68, 20)]);
        let walk = walk(
            &v4l2,
            "VIDIOC_QBUF",
            &[v4l2_buffer(kind, flags, memory, length), planes],
        );
        let references = walk
            .references
            .iter()
            .map(|r| (r.parent, r.slot, r.key.unwrap(), r.target));
        walk.result.map(|_| references.collect::<Vec<_>>())
    };
    let (kept, fd) = (|len, dir| Target::Kept { len, dir }, Target::DescriptorIn);
    assert_eq!(queue(CAPTURE, 0, MEMORY_MMAP, 4096), Ok(vec![]));
    assert_eq!(
        queue(CAPTURE, 0, USERPTR, 99),
        Ok(vec![(0, 64, key(1, 5, 0), kept(99, OUT))])
    );
    assert_eq!(
        queue(OUTPUT, 0, USERPTR, 99),
        Ok(vec![(0, 64, key(2, 5, 0), kept(99, IN))])
    );
    assert_eq!(
        queue(CAPTURE_MPLANE, 0, USERPTR, 2),
        Ok(vec![
            (1, 8, key(9, 5, 0), kept(10, OUT)),
            (1, 72, key(9, 5, 1), kept(20, OUT))
        ])
    );
    assert_eq!(
        queue(CAPTURE, REQUEST, DMABUF, 0),
        Ok(vec![(0, 64, key(1, 5, 0), fd), (0, 80, key(1, 5, 8), fd)])
    );
    assert_eq!(queue(CAPTURE_MPLANE, 0, MEMORY_MMAP, 9), errno(EINVAL));
}

#[test]
fn v4l2_results_name_only_the_callers_own_things() {
    let v4l2 = shipped("v4l2");
    let results = |name, kind, flags, memory| {
        let sent = [v4l2_buffer(kind, 0, 0, 8)];
        let returned = [v4l2_buffer(kind, flags, memory, 1), sparse(512, &[(0, 70)])];
        actions(&v4l2, name, &sent, &returned).unwrap()
    };

    let sync = |key, len| Action::Sync { key, len };
    let (single, multi) = (key(1, 5, 0), key(9, 5, 0));
    assert_eq!(
        results("VIDIOC_QUERYBUF", CAPTURE, 0, USERPTR),
        [recall(0, 64, 8, single)]
    );
    assert_eq!(
        results("VIDIOC_DQBUF", CAPTURE, 0, USERPTR),
        [recall(0, 64, 8, single), sync(single, 100)]
    );
    assert_eq!(
        results("VIDIOC_DQBUF", OUTPUT, 0, USERPTR),
        [recall(0, 64, 8, key(2, 5, 0))]
    );
    assert_eq!(
        results("VIDIOC_DQBUF", CAPTURE_MPLANE, 0, USERPTR),
        [recall(1, 8, 8, multi), sync(multi, 70)]
    );
    assert_eq!(
        results("VIDIOC_DQBUF", CAPTURE, REQUEST, DMABUF),
        [recall(0, 64, 4, single), recall(0, 80, 4, key(1, 5, 8))]
    );

    let (monotonic, copied) = (0x2000, 0x4000);
    let time = time(24, TimeFormat::Timeval, 1);
    assert_eq!(
        results("VIDIOC_DQBUF", CAPTURE, monotonic, MEMORY_MMAP),
        [time]
    );
    assert_eq!(results("VIDIOC_DQBUF", CAPTURE, copied, MEMORY_MMAP), []);
}

#[test]
fn media_arrays_need_a_length() {
    let (topology, links) = (0xc048_7c04, 0xc028_7c02);
    let pads_only = sparse(72, &[(8, u32::MAX), (40, 3), (48, 0x1000)]);
    assert_eq!(
        shape("media", topology, &[pads_only]),
        Ok(vec![(72, INOUT), (96, INOUT)])
    );

    let media = shipped("media");
    let links_of = |entity| {
        let (id, pads, count) = (7, 2, 3);
        let sent = sparse(40, &[(0, entity), (8, 0x1000)]);
        walk_with(media.table(), &call(links), [id, pads, count, 0], |_| {
            sent.clone()
        })
        .shape()
    };
    assert_eq!(links_of(7), Ok(vec![(40, INOUT), (40, OUT), (156, OUT)]));
    assert_eq!(links_of(8), errno(ENOTTY));
}

#[test]
fn only_the_interfaces_that_the_driver_filled_are_translated() {
    let topology = |count| sparse(72, &[(24, count), (32, 0x1000)]);
    let (sent, filled) = ([topology(3), vec![0; 336]], [topology(2), vec![0; 336]]);
    let devices = [48, 160].map(|offset| Action::Device { buffer: 1, offset });
    assert_eq!(
        actions(&shipped("media"), "MEDIA_IOC_G_TOPOLOGY", &sent, &filled),
        Ok(devices.into())
    );
}

#[test]
fn v4l2_controls_have_a_payload_if_they_have_a_size() {
    let get = |which| {
        let controls = words(&[1, 0, 0, 7, 0, 2, 33, 0, 1, 0]);
        shape(
            "v4l2",
            0xc020_5647,
            &[sparse(32, &[(0, which), (4, 2)]), controls],
        )
    };
    let (current, request) = (0, 0x0f01_0000);
    assert_eq!(
        get(current),
        Ok(vec![(32, INOUT), (40, INOUT), (33, INOUT)])
    );
    assert_eq!(get(request), get(current));
}

#[test]
fn compat_callers_get_what_is_the_same_for_them() {
    let cases = [
        ("tty", "TCGETS", true),
        ("tty", "TCSETS2", true),
        ("tty", "TCFLSH", true),
        ("tty", "TIOCGSERIAL", false),
        ("evdev", "EVIOCGNAME", true),
        ("evdev", "EVIOCGBIT", false),
        ("evdev", "EVIOCSMASK", false),
        ("v4l2", "VIDIOC_QUERYCAP", true),
        ("v4l2", "VIDIOC_ENUMINPUT", false),
        ("v4l2", "VIDIOC_DQEVENT", false),
    ];
    let found = cases.map(|(spec, name, _)| (spec, name, allows_compat(&shipped(spec), name)));
    assert_eq!(found, cases);
}

#[test]
fn scsi_data_is_overwritten_only_where_the_driver_fills_it() {
    let read = |flags| {
        let from_device = (-3i32).cast_unsigned();
        let header = sparse(88, &[(4, from_device), (12, 512), (44, flags)]);
        shape("sg", 0x2285, &[header]).map(|shape| shape[1])
    };
    let (direct, mapped, no_transfer) = (1, 4, 0x1_0000);
    assert_eq!(
        [0, mapped, no_transfer, direct].map(read),
        [
            Ok((512, OUT)),
            Ok((512, INOUT)),
            Ok((512, INOUT)),
            errno(EINVAL)
        ]
    );
}
