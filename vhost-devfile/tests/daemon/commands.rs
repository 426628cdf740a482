// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Commands, which are structures sent by `write`, from a hostile guest. The node is a pty, so its
//! master shows the bytes that reached the driver.

use devfile_protocol::*;
use devfile_testkit::{Guest, whole_transfer};
use zerocopy::{FromBytes, IntoBytes};

use crate::support::{Pty, Served, SpecFile, error, open_with_spec};

const HEADER: &str = "
struct head { __u32 number; __u32 spare; };
struct body { __u64 address; };
enum { PLAIN = 1, POINTS, PINS };
";

const SPEC: &str = r#"spec commands
include "commands.h"
host_only "it pins memory"
commands struct head
command PLAIN: struct body
command POINTS: struct body { address: out bytes[8] }
command PINS: struct body { address: inout bytes[4096] pinned }
"#;

const PLAIN: u32 = 1;
const POINTS: u32 = 2;
const PINS: u32 = 3;
const RAW: u64 = 0x1234_5678_9000;
const WHOLE: Buffer = Buffer { len: 16, valid: 16 };

struct Fixture {
    pty: Pty,
    _served: Served,
    guest: Guest,
    file: u32,
}

impl Fixture {
    fn new() -> Self {
        let spec = SpecFile::new(SPEC).with_file("commands.h", HEADER);
        let pty = Pty::new();
        let (_served, guest, file) = open_with_spec(&pty.path, &spec);
        Self {
            pty,
            _served,
            guest,
            file,
        }
    }

    fn call(&mut self, op: u16, body: &[&[u8]]) -> i64 {
        self.guest.call(op, self.file, body, 64).unwrap().result
    }

    /// Sends a command whose request names `numbers[0]`, and whose data has `numbers[1]` and a raw
    /// address.
    fn send(&mut self, op: u16, numbers: [u32; 2], buffers: &[Buffer], words: &[u32]) -> i64 {
        let ioctl = Ioctl {
            arg: 1,
            cmd: numbers[0] | buffers[0].len << 16,
            nr_buffers: buffers.len().try_into().unwrap(),
            nr_references: words.len().try_into().unwrap(),
            ..Ioctl::default()
        };
        let words = Vec::from_iter(words.iter().copied().map(u64::from));
        let data = [numbers[1].into(), RAW, RAW];
        let (lists, words) = (buffers.as_bytes(), words.as_bytes());
        self.call(op, &[ioctl.as_bytes(), lists, words, data.as_bytes()])
    }

    /// The number and the address of the first command that has reached the driver.
    fn received(&self) -> [u64; 2] {
        FromBytes::read_from_bytes(&self.pty.receive(16)).unwrap()
    }

    fn assert_nothing_was_written(&mut self) {
        assert_eq!(self.send(OP_COMMAND, [PLAIN; 2], &[WHOLE], &[]), 16);
        assert_eq!(self.received(), [PLAIN.into(), RAW]);
    }

    fn keep(&mut self, region: u32, runs: &[Run]) {
        let keep = Keep {
            region,
            flags: KEEP_READ | KEEP_WRITE,
            len: 4096,
            nr_runs: runs.len().try_into().unwrap(),
            ..Keep::default()
        };
        assert_eq!(self.call(OP_KEEP, &[keep.as_bytes(), runs.as_bytes()]), 0);
    }
}

#[test]
fn raw_pointer_in_a_command_is_replaced() {
    let mut fixture = Fixture::new();
    let buffers = [WHOLE, Buffer { len: 8, valid: 8 }];
    assert_eq!(fixture.send(OP_COMMAND, [POINTS; 2], &buffers, &[]), 16);
    let [number, address] = fixture.received();
    assert_eq!(number, u64::from(POINTS));
    assert!(![0, RAW].contains(&address), "{address:#x}");
}

#[test]
fn command_cannot_take_the_rules_of_another() {
    let mut fixture = Fixture::new();
    let result = fixture.send(OP_COMMAND, [PLAIN, POINTS], &[WHOLE], &[]);
    assert_eq!(result, error(libc::EINVAL));
    fixture.assert_nothing_was_written();
}

#[test]
fn command_that_is_short_long_or_cut_reaches_no_driver() {
    let mut fixture = Fixture::new();
    for (len, valid, errno) in [
        (8, 8, libc::EINVAL),
        (24, 24, libc::EINVAL),
        (16, 8, libc::EFAULT),
    ] {
        let result = fixture.send(OP_COMMAND, [POINTS; 2], &[Buffer { len, valid }], &[]);
        assert_eq!(result, error(errno), "{valid} of {len}");
    }
    fixture.assert_nothing_was_written();
}

#[test]
fn no_other_operation_carries_a_command() {
    let mut fixture = Fixture::new();
    let result = fixture.send(OP_IOCTL, [PLAIN; 2], &[WHOLE], &[]);
    assert_eq!(result, error(libc::ENOTTY));
    let transfer = whole_transfer(16);
    let data = [POINTS.into(), RAW];
    let result = fixture.call(OP_WRITE, &[transfer.as_bytes(), data.as_bytes()]);
    assert_eq!(result, error(libc::EINVAL));
    let result = fixture.send(OP_COMMAND, [99; 2], &[WHOLE], &[]);
    assert_eq!(result, error(libc::EOPNOTSUPP));
    fixture.assert_nothing_was_written();
}

#[test]
fn pinned_memory_is_the_guests_own_and_never_a_copy() {
    let mut fixture = Fixture::new();
    fixture.keep(1, &[]);
    let result = fixture.send(OP_COMMAND, [PINS; 2], &[WHOLE], &[1]);
    assert_eq!(result, error(libc::EPROTO));
    fixture.assert_nothing_was_written();

    let address = fixture.guest.device.memory.allocate(PAGE_SIZE);
    let len = PAGE_SIZE;
    fixture.keep(2, &[Run { address, len }]);
    assert_eq!(fixture.send(OP_COMMAND, [PINS; 2], &[WHOLE], &[2]), 16);
    assert!(![0, RAW].contains(&fixture.received()[1]));
}
