// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Records what the Rust verifier and walker do, has the guest's C code repeat it, and compares the
//! two.

use std::fs;
use std::process::Command;

use devfile_table::Target;

use super::round_trip::Trip;
use super::*;

/// Kernel headers that the guest's code includes. They are replaced by empty files, and
/// `c/kernel.h` has the definitions.
const KERNEL_HEADERS: &str = "align bitops compiler math64 minmax overflow sched string";

/// The input for `c/replay.c`, and the lines that it must print.
#[derive(Default)]
pub struct Script {
    input: Vec<u8>,
    pub expected: Vec<String>,
}

impl Script {
    fn bytes(&mut self, bytes: &[u8]) {
        self.input.extend((bytes.len() as u64).to_le_bytes());
        self.input.extend(bytes);
    }

    pub fn verify(&mut self, bytes: &[u8]) -> Option<Table> {
        self.input.push(b'V');
        self.bytes(bytes);
        let table = Table::parse(bytes).ok();
        let describe = |table: &Table| {
            format!(
                "{} {} {} {}",
                table.name(),
                table.shim(),
                table.flags(),
                table.record_size()
            )
        };
        self.expected
            .push(table.as_ref().map_or("invalid".to_owned(), describe));
        table
    }

    fn numbers(&mut self, numbers: &[u64]) {
        self.input
            .extend(numbers.iter().flat_map(|number| number.to_le_bytes()));
    }

    fn contents(&mut self, contents: &[Vec<u8>]) {
        self.numbers(&[contents.len() as u64]);
        contents.iter().for_each(|content| self.bytes(content));
    }

    pub fn walk(&mut self, table: &Table, call: &Call, walk: &Walk) {
        self.input.push(b'W');
        self.numbers(&[
            call.cmd.into(),
            call.arg,
            call.compat.into(),
            is_command(table, call).into(),
            call.max_bytes.into(),
        ]);
        self.numbers(&walk.variables);
        self.contents(&walk.contents);

        let mut buffers = walk.buffers.iter().map(describe_buffer);
        let mut line = String::new();
        let mut printed = 0;
        for (reference, &earlier) in walk.references.iter().zip(&walk.buffers_before) {
            line.extend(buffers.by_ref().take(earlier - printed));
            line += &describe_reference(table, reference);
            printed = earlier;
        }
        line.extend(buffers);
        if walk.result.is_ok() {
            line += &format!("{} ", walk.after);
        }
        self.expected.push(format!("{line}{:?}", walk.result));
    }

    /// Adds a walk over results. It must come straight after [`Script::walk`] for the same call.
    pub fn after(
        &mut self,
        table: &Table,
        call: &Call,
        walk: &Walk,
        variables: [u64; 4],
        results: &[Vec<u8>],
    ) -> Vec<Action> {
        self.input.push(b'A');
        self.numbers(&variables);
        self.contents(results);
        let after = walk_after(table, call, walk, variables, results);
        self.expected.push(describe_after(&after));
        after.actions
    }

    pub fn read(&mut self, table: &Table, variables: [u64; 4], record: Vec<u8>) {
        self.input.push(b'R');
        self.numbers(&variables);
        self.contents(std::slice::from_ref(&record));
        self.expected
            .push(describe_after(&walk_read(table, variables, record)));
    }

    pub fn convert(&mut self, table: &Table, mut trip: Trip) {
        self.input.push(b'C');
        self.numbers(&[
            trip.cmd.into(),
            trip.site.map_or(u64::MAX, u64::from),
            trip.salt.into(),
            trip.wide.len() as u64,
        ]);
        self.numbers(&trip.variables);
        self.bytes(&trip.narrow);
        self.expected.push(match trip.run(table.compat()) {
            Ok(converted) => {
                let hex =
                    |bytes: &[u8]| String::from_iter(bytes.iter().map(|it| format!("{it:02x}")));
                let (cmd, narrow, wide) = (trip.cmd, hex(&trip.narrow), hex(&trip.wide));
                let (variables, converted) = (trip.variables, u8::from(converted));
                format!("{cmd} {narrow} {wide} {variables:?} converted {converted}")
            }
            Err(errno) => format!("conversion {errno}"),
        });
    }

    pub fn assert_c_agrees(&self) {
        let scratch = tempfile::tempdir().unwrap();
        let (input, replay) = (scratch.path().join("input"), scratch.path().join("replay"));
        fs::write(&input, &self.input).unwrap();
        fs::create_dir(scratch.path().join("linux")).unwrap();
        for name in KERNEL_HEADERS.split(' ') {
            fs::write(scratch.path().join(format!("linux/{name}.h")), "").unwrap();
        }

        let driver = test_file("../../guest-driver");
        stdout_of(
            Command::new("cc")
                .args(["-O1", "-g", "-Wall", "-Wextra", "-Werror"])
                .args([
                    "-fsanitize=address,undefined",
                    "-fno-sanitize-recover=all",
                    "-include",
                ])
                .arg(test_file("c/kernel.h"))
                .args([
                    "-I".as_ref(),
                    scratch.path(),
                    "-iquote".as_ref(),
                    &driver,
                    "-o".as_ref(),
                    &replay,
                ])
                .args([
                    test_file("c/replay.c"),
                    test_file("c/round_trip.c"),
                    driver.join("spec/convert.c"),
                    driver.join("spec/verify.c"),
                    driver.join("spec/machine.c"),
                    driver.join("spec/walk.c"),
                    driver.join("spec/walk_results.c"),
                ]),
        );
        // The code under test allocates nothing, so there are no leaks to look for.
        let printed = stdout_of(
            Command::new(&replay)
                .env("ASAN_OPTIONS", "detect_leaks=0")
                .stdin(fs::File::open(input).unwrap()),
        );
        for (index, (c, rust)) in printed.lines().zip(&self.expected).enumerate() {
            assert_eq!(
                c, rust,
                "C (left) and Rust (right) differ at record {index}"
            );
        }
        assert_eq!(printed.lines().count(), self.expected.len());
    }
}

fn describe_buffer(buffer: &Buffer) -> String {
    let Buffer {
        address,
        len,
        dir,
        slot,
        ..
    } = buffer;
    let parent = buffer.parent.unwrap_or(u32::MAX);
    format!("[{address} {len} {dir} {parent} {slot}] ")
}

fn describe_reference(table: &Table, reference: &Reference) -> String {
    let Reference {
        parent,
        slot,
        value,
        key,
        target,
    } = *reference;
    let target = match target {
        Target::DescriptorIn => "in".to_owned(),
        Target::DescriptorOut { kind } => format!("out {}", table.kinds().nth(kind).unwrap()),
        Target::Kept { len, dir } => format!("kept {len} {dir}"),
    };
    let (keyed, key) = (u8::from(key.is_some()), key.unwrap_or(0));
    format!("<{parent} {slot} {value} {keyed} {key} {target}> ")
}

fn describe_after(after: &After) -> String {
    let describe = |action: &Action| match *action {
        Action::Recall {
            buffer,
            offset,
            width,
            key,
        } => format!("recall {buffer} {offset} {width} {key}, "),
        Action::Timestamp {
            buffer,
            offset,
            format,
            clock,
        } => {
            format!(
                "time {buffer} {offset} {} {} {clock}, ",
                format.width(),
                format as u8
            )
        }
        Action::Renumber { buffer, offset } => format!("renumber {buffer} {offset}, "),
        Action::Device { buffer, offset } => format!("device {buffer} {offset}, "),
        Action::Remember { key } => format!("remember {key}, "),
        Action::Sync { key, len } => format!("sync {key} {len}, "),
        Action::Adopt { key } => format!("adopt {key}, "),
        Action::Forget { key, last_key } => format!("forget {key} {last_key}, "),
    };
    let actions: String = after.actions.iter().map(describe).collect();
    let errno = after.result.err().unwrap_or(0);
    format!("{actions}{:?} after {errno}", after.variables)
}

fn stdout_of(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(
        output.status.success(),
        "{command:?}: {}",
        String::from_utf8_lossy(&output.stderr)
    );
    String::from_utf8(output.stdout).unwrap()
}
