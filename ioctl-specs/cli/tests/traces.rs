// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Tests `devfile-spec learn` and `verify` on synthetic traces, for cases that no real driver in
//! the system tests produces.

use std::fs::{self, File};
use std::process::Command;

use devfile_tracer::trace::{Access, Call, Chunk, Kind, Node, Record, Writer};
use tempfile::TempDir;

const HEADER: &str = "\
#include <linux/ioctl.h>
#include <linux/types.h>
struct toy_list { __u32 count; __s32 fd; __u64 items; };
#define TOY_LIST _IOWR('t', 1, struct toy_list)
#define TOY_SPEED _IOW('t', 2, unsigned long)
";
const TOY_LIST: u32 = 0xc010_7401;
const TOY_SPEED: u32 = 0x4008_7402;
const ARG: u64 = 0x7ffd_0000_1000;
/// The array lies straight after the argument, as it might on a caller's stack.
const ITEMS: u64 = ARG + 16;
const SOUND: &str = "inout struct toy_list { items: inout bytes[count * 12] }";

fn argument(count: u32, fd: i32) -> Vec<Chunk> {
    let bytes = [
        &count.to_le_bytes()[..],
        &fd.to_le_bytes(),
        &ITEMS.to_le_bytes(),
    ]
    .concat();
    vec![Chunk {
        address: ARG,
        bytes,
    }]
}

/// A call in which the driver fills `used` of `room` items, one at a time, and returns their count.
fn list(room: u32, used: u32) -> Call {
    let items = (0..used.into()).map(|index: u64| Access::new(Kind::Write, ITEMS + 12 * index, 12));
    let accesses = [Access::new(Kind::Read, ARG, 16)]
        .into_iter()
        .chain(items)
        .chain([Access::new(Kind::Write, ARG, 16)]);
    Call {
        cmd: TOY_LIST,
        arg: ARG,
        accesses: accesses.collect(),
        before: argument(room, -1),
        after: argument(used, -1),
        ..Call::default()
    }
}

struct Bench(TempDir);

impl Bench {
    fn new(calls: &[Call], lost: u64) -> Self {
        let bench = Bench(tempfile::tempdir().unwrap());
        bench.write("toy.h", HEADER);
        let node = Node {
            name: "toy3".into(),
            subsystem: "toys".into(),
            major: 240,
            minor: 3,
            named: true,
        };
        let mut writer = Writer::new(File::create(bench.0.path().join("trace")).unwrap()).unwrap();
        writer.write(&Record::Open(0, node)).unwrap();
        for call in calls {
            writer.write(&Record::Ioctl(call.clone())).unwrap();
        }
        let failed = false;
        writer.write(&Record::End { lost, failed }).unwrap();
        bench
    }

    fn write(&self, name: &str, text: &str) {
        fs::write(self.0.path().join(name), text).unwrap();
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.0.path().join(name)).unwrap()
    }

    fn run(&self, args: &str) -> Result<String, String> {
        let mut command = Command::new(env!("CARGO_BIN_EXE_devfile-spec"));
        let output = command
            .current_dir(&self.0)
            .args(args.split(' '))
            .output()
            .unwrap();
        let printed = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        if output.status.success() {
            Ok(printed)
        } else {
            Err(printed)
        }
    }

    fn learn(&self) -> String {
        self.run("learn trace --include toy.h -o toy.spec").unwrap();
        self.read("toy.spec")
    }

    fn verify(&self, argument: &str) -> Result<String, String> {
        self.write(
            "own.spec",
            &format!("spec own\ninclude \"toy.h\"\nioctl TOY_LIST: {argument}\n"),
        );
        self.run("verify --spec own.spec trace")
    }
}

#[track_caller]
fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "no `{part}` in:\n{text}");
}

#[test]
fn count_then_fill_is_learnt_with_the_headers_names() {
    let bench = Bench::new(&[list(0, 0), list(8, 3), list(2, 2)], 0);
    let draft = bench.learn();
    assert_has(&draft, "match subsystem toys name toy[0-9]*\n");
    assert_has(
        &draft,
        "\n\nioctl TOY_LIST: inout struct toy_list {\n    items: inout bytes[count * 12]\n}",
    );
    bench.run("verify --spec toy.spec trace").unwrap();
}

#[test]
fn without_a_header_one_is_made_up() {
    let bench = Bench::new(&[list(8, 3), list(2, 2)], 0);
    bench.run("learn trace -o toy.spec").unwrap();
    assert_has(
        &bench.read("toy.spec"),
        "pointer0_at_8: inout bytes[field0_at_0 * 12]",
    );
    bench.run("verify --spec toy.spec trace").unwrap();
}

#[test]
fn an_address_that_was_never_followed_does_not_reach_the_driver() {
    let draft = Bench::new(&[list(0, 0)], 0).learn();
    assert_has(&draft, "# CHECK: items held an address");
    assert_has(&draft, "items: in bytes[0]");
}

#[test]
fn one_length_proves_nothing() {
    assert_has(
        &Bench::new(&[list(2, 2)], 0).learn(),
        "# CHECK: That count gives the length of items",
    );
}

#[test]
fn a_descriptor_that_is_made_gets_a_spec() {
    let maker = Call {
        made: vec![(7, 1)],
        after: argument(0, 7),
        ..list(0, 0)
    };
    let on_it = Call {
        file: 1,
        cmd: TOY_SPEED,
        arg: 9600,
        ..Call::default()
    };
    let bench = Bench::new(&[maker, on_it], 0);
    assert_has(&bench.learn(), "fd: fd out toy_c0107401");
    assert_has(&bench.read("toy_c0107401.spec"), "ioctl TOY_SPEED: value");
    let report = bench.run("verify --spec toy.spec --spec toy_c0107401.spec trace");
    assert_has(&report.unwrap(), "toy_c0107401: 1 call");
}

#[test]
fn what_the_trace_does_not_explain_is_refused() {
    for stray in [
        Access::new(Kind::Read, 0x5555_0000, 4),
        Access::new(Kind::PinToWrite, ARG, 4096),
    ] {
        let mut call = list(2, 2);
        call.accesses.push(stray);
        assert_has(
            &Bench::new(&[call], 0).learn(),
            "ioctl TOY_LIST:\n    refuse ENOTTY",
        );
    }
}

#[test]
fn an_edited_draft_is_not_overwritten() {
    let bench = Bench::new(&[list(2, 2)], 0);
    bench.write("toy.spec", "mine");
    assert_has(
        &bench.run("learn trace -o toy.spec").unwrap_err(),
        "--force",
    );
    assert_eq!(bench.read("toy.spec"), "mine");
}

#[test]
fn verify_is_exact_to_the_byte_and_the_direction() {
    let bench = Bench::new(&[list(2, 2)], 0);
    bench.verify(SOUND).unwrap();
    let short = bench.verify(&SOUND.replace("* 12", "* 12 - 1"));
    assert_has(
        &short.unwrap_err(),
        "wrote undeclared memory: 1 byte at arg[8] + 23",
    );
    let read_only = bench.verify(&SOUND.replace("inout bytes", "in bytes"));
    assert_has(&read_only.unwrap_err(), "changed what is only `in`");
    let write_only = bench.verify("out struct toy_list misdeclared");
    assert_has(&write_only.unwrap_err(), "read what is only `out`");
}

#[test]
fn a_length_may_come_from_an_earlier_calls_argument() {
    let speed = |arg| Call {
        cmd: TOY_SPEED,
        arg,
        ..Call::default()
    };
    let rules = "inout struct toy_list { items: inout bytes[room] }
        ioctl TOY_SPEED: value { set room = arg }";
    let verify = |room| {
        let bench = Bench::new(&[speed(room), list(2, 2)], 0);
        let spec = format!("spec own\ninclude \"toy.h\"\nvariable room\nioctl TOY_LIST: {rules}");
        bench.write("own.spec", &spec);
        bench.run("verify --spec own.spec trace")
    };
    verify(24).unwrap();
    assert_has(&verify(23).unwrap_err(), "wrote undeclared memory");
}

#[test]
fn a_lacking_ioctl_is_named_from_the_headers() {
    let speed = Call {
        cmd: TOY_SPEED,
        ..Call::default()
    };
    let report = Bench::new(&[speed], 0).verify(SOUND);
    assert_has(
        &report.unwrap_err(),
        "error: own: TOY_SPEED: the spec lacks it",
    );
}

#[test]
fn a_trace_with_holes_or_nothing_in_it_verifies_nothing() {
    assert_has(
        &Bench::new(&[list(2, 2)], 3).verify(SOUND).unwrap_err(),
        "lost 3 events",
    );
    assert_has(
        &Bench::new(&[], 0).verify(SOUND).unwrap_err(),
        "no ioctl was made",
    );
    let bench = Bench::new(&[list(2, 2)], 0);
    bench.write(
        "trace",
        bench.read("trace").trim_end().rsplit_once('\n').unwrap().0,
    );
    assert_has(&bench.verify(SOUND).unwrap_err(), "cut short");
}

#[test]
fn calls_on_another_node_do_not_verify_a_spec() {
    let bench = Bench::new(&[list(2, 2)], 0);
    let used = "spec used\nmatch subsystem toys\ninclude \"toy.h\"\nioctl TOY_LIST:";
    bench.write("used.spec", &format!("{used} {SOUND}\n"));
    bench.write("idle.spec", "spec idle\nmatch subsystem other\n");
    bench.run("verify --spec used.spec trace").unwrap();
    let report = bench.run("verify --spec used.spec --spec idle.spec trace");
    assert_has(&report.unwrap_err(), "error: idle: no ioctl was made");
}

#[test]
fn trace_of_a_program_that_failed_verifies_nothing() {
    let bench = Bench::new(&[list(2, 2)], 0);
    let trace = bench.read("trace");
    bench.write(
        "trace",
        &trace.replace("\"failed\":false", "\"failed\":true"),
    );
    assert_has(&bench.verify(SOUND).unwrap_err(), "the program failed");
}

#[test]
fn pointer_that_only_a_failed_call_followed_is_not_passed_on() {
    let failed = Call {
        result: -5,
        ..list(2, 2)
    };
    let draft = Bench::new(&[list(0, 0), failed], 0).learn();
    assert_has(&draft, "only a failed call followed the pointer at byte 8");
}
