// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Kept memory and descriptors in ioctls. A pty stores any 8 bytes as its window size, so a spec
//! that declares them a reference shows what a driver would be given. The test then uses that value
//! as the driver would, through /proc.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use devfile_protocol::*;
use devfile_testkit::{Answer, Guest};
use zerocopy::IntoBytes;

use crate::support::{Pty, QUIET_PERIOD, Served, SpecFile, error, eventually, open_with_spec};

const KEPT: &str = "in __u64 misdeclared { self: inout bytes[5000] kept as (1) }";
const DESCRIPTORS: &str = "in int[2] misdeclared { self: fd in }";

const KEEP: Keep = Keep {
    region: 7,
    flags: KEEP_READ | KEEP_WRITE,
    len: 5000,
    page_offset: 0,
    nr_runs: 0,
    reserved: 0,
};

struct Fixture {
    pty: Pty,
    served: Served,
    guest: Guest,
    file: u32,
}

impl Fixture {
    fn new(argument: &str) -> Self {
        let head = "spec window\ninclude <asm/ioctls.h>\ninclude <linux/types.h>";
        let spec = SpecFile::new(&format!("{head}\nioctl TIOCSWINSZ: {argument}\n"));
        let pty = Pty::new();
        let (served, guest, file) = open_with_spec(&pty.path, &spec);
        Self {
            pty,
            served,
            guest,
            file,
        }
    }

    fn call(&mut self, op: u16, body: &[&[u8]]) -> Answer {
        self.guest.call(op, self.file, body, 8192).unwrap()
    }

    fn keep(&mut self, keep: Keep, runs: &[(u64, u64)]) -> i64 {
        let runs = Vec::from_iter(runs.iter().map(|&(address, len)| Run { address, len }));
        let keep = Keep {
            nr_runs: runs.len().try_into().unwrap(),
            ..keep
        };
        self.call(OP_KEEP, &[keep.as_bytes(), runs.as_bytes()])
            .result
    }

    /// Returns what the driver got in place of `field`, or the call's error.
    fn refer(&mut self, field: u64, words: &[u32]) -> Result<u64, i64> {
        let ioctl = Ioctl {
            arg: 1,
            cmd: libc::TIOCSWINSZ.try_into().unwrap(),
            nr_buffers: 1,
            nr_references: words.len().try_into().unwrap(),
            ..Ioctl::default()
        };
        let (buffer, mut padded) = (Buffer { len: 8, valid: 8 }, [0u32; 2]);
        padded[..words.len()].copy_from_slice(words);
        let body = [
            ioctl.as_bytes(),
            buffer.as_bytes(),
            padded.as_bytes(),
            field.as_bytes(),
        ];
        match self.call(OP_IOCTL, &body).result {
            0 => {}
            result => return Err(result),
        }
        Ok(self.pty.window_size())
    }

    fn worker(&self, entry: &str) -> String {
        let worker = *self.served.daemon.processes().last().unwrap();
        format!("/proc/{worker}/{entry}")
    }

    fn memory(&self) -> File {
        let path = self.worker("mem");
        File::options().read(true).write(true).open(path).unwrap()
    }

    /// The permissions of the worker's memory at `address`, such as `rw-s`, or `unmapped`.
    fn permissions(&self, address: u64) -> String {
        let maps = fs::read_to_string(self.worker("maps")).unwrap();
        let containing = |line: &str| {
            let fields = Vec::from_iter(line.splitn(3, ' '));
            let (start, end) = fields[0].split_once('-')?;
            let range = u64::from_str_radix(start, 16).ok()?..u64::from_str_radix(end, 16).ok()?;
            range.contains(&address).then(|| fields[1].to_owned())
        };
        let found = maps.lines().find_map(containing);
        found.unwrap_or_else(|| "unmapped".into())
    }

    /// Allocates two pages of guest RAM, and returns their address.
    fn two_pages(&self) -> u64 {
        self.guest.device.memory.allocate(2 * PAGE_SIZE)
    }
}

fn part(offset: u32, len: u32) -> Region {
    Region {
        region: KEEP.region,
        offset,
        len,
        reserved: 0,
    }
}

#[test]
fn a_driver_gets_the_guests_own_pages_until_they_are_let_go() {
    let mut fixture = Fixture::new(KEPT);
    let pages = fixture.two_pages();
    let swapped = [(pages + PAGE_SIZE, PAGE_SIZE), (pages, PAGE_SIZE)];
    let mut keep = KEEP;
    keep.page_offset = 100;
    assert_eq!(fixture.keep(keep, &swapped), 0);
    let address = fixture.refer(1, &[KEEP.region]).unwrap();

    let (ram, worker) = (fixture.guest.device.memory.clone(), fixture.memory());
    ram.write(pages + PAGE_SIZE + 100, b"from the guest");
    let mut seen = [0; 14];
    worker.read_exact_at(&mut seen, address).unwrap();
    assert_eq!(&seen, b"from the guest");
    let second_page = address - 100 + PAGE_SIZE;
    worker
        .write_all_at(b"from the driver", second_page)
        .unwrap();
    assert_eq!(ram.bytes(pages, 15), b"from the driver");
    assert_eq!(fixture.permissions(address - 100 + 2 * PAGE_SIZE), "---p");

    assert_eq!(fixture.call(OP_UNKEEP, &[part(0, 0).as_bytes()]).result, 0);
    assert_eq!(fixture.permissions(address), "unmapped");
    assert_eq!(fixture.refer(1, &[KEEP.region]), Err(error(libc::EPROTO)));
}

#[test]
fn migration_is_blocked_only_while_a_driver_can_write_the_guests_pages() {
    let mut fixture = Fixture::new(KEPT);
    let runs = [(fixture.two_pages(), 2 * PAGE_SIZE)];
    let is_blocked = |fixture: &Fixture| fixture.guest.device.is_migration_blocked();
    let keep = |region, flags| Keep {
        region,
        flags,
        ..KEEP
    };
    assert_eq!(fixture.keep(keep(1, KEEP_WRITE), &[]), 0);
    assert_eq!(fixture.keep(keep(2, KEEP_READ), &runs), 0);
    assert!(!is_blocked(&fixture));

    assert_eq!(fixture.keep(KEEP, &runs), 0);
    assert!(is_blocked(&fixture));
    assert_eq!(fixture.call(OP_UNKEEP, &[part(0, 0).as_bytes()]).result, 0);
    eventually("the blocker to go", || !is_blocked(&fixture));

    assert_eq!(fixture.keep(KEEP, &runs), 0);
    assert_eq!(fixture.keep(keep(3, KEEP_WRITE), &runs), 0);
    assert_eq!(fixture.call(OP_UNKEEP, &[part(0, 0).as_bytes()]).result, 0);
    std::thread::sleep(QUIET_PERIOD);
    assert!(is_blocked(&fixture));
    fixture.guest.reset().unwrap();
    eventually("the blocker to go at a reset", || !is_blocked(&fixture));
}

#[test]
fn a_node_that_keeps_no_memory_cannot_block_migration() {
    let mut fixture = Fixture::new(DESCRIPTORS);
    let runs = [(fixture.two_pages(), 2 * PAGE_SIZE)];
    assert_eq!(fixture.keep(KEEP, &runs), error(libc::EPROTO));
    assert!(!fixture.guest.device.is_migration_blocked());
}

#[test]
fn during_a_migration_a_driver_can_write_only_a_copy() {
    let mut fixture = Fixture::new(KEPT);
    let runs = [(fixture.two_pages(), 2 * PAGE_SIZE)];
    fixture.guest.device.start_log().unwrap();
    assert_eq!(fixture.keep(KEEP, &runs), error(libc::ENOMEM));
    assert_eq!(fixture.keep(KEEP, &[]), 0);

    fixture.guest.device.stop_log().unwrap();
    assert_eq!(fixture.keep(Keep { region: 8, ..KEEP }, &runs), 0);
    assert!(fixture.guest.device.is_migration_blocked());
}

#[test]
fn only_whole_pages_of_the_guests_ram_can_be_kept() {
    let mut fixture = Fixture::new(KEPT);
    let (pages, end) = (fixture.two_pages(), fixture.guest.device.memory.size());
    for run in [
        (end - PAGE_SIZE, 2 * PAGE_SIZE),
        (pages + 8, 2 * PAGE_SIZE),
        (pages, PAGE_SIZE),
        (pages, 3 * PAGE_SIZE),
    ] {
        assert_eq!(fixture.keep(KEEP, &[run]), error(libc::EINVAL), "{run:?}");
    }
    let flags = KEEP_READ;
    let read_only = Keep { flags, ..KEEP };
    assert_eq!(fixture.keep(read_only, &[(pages, 2 * PAGE_SIZE)]), 0);
    let address = fixture.refer(1, &[KEEP.region]).unwrap();
    assert_eq!(fixture.permissions(address), "r--s");
}

#[test]
fn a_copy_is_stored_and_fetched_within_its_bounds() {
    let mut fixture = Fixture::new(KEPT);
    assert_eq!(fixture.keep(KEEP, &[]), 0);
    let address = fixture.refer(1, &[KEEP.region]).unwrap();
    let stored = fixture.call(OP_STORE, &[part(4996, 2).as_bytes(), b"ab"]);
    assert_eq!(stored.result, 0);
    fixture
        .memory()
        .write_all_at(b"cd", address + 4998)
        .unwrap();
    assert_eq!(
        fixture.call(OP_FETCH, &[part(4995, 5).as_bytes()]).data,
        b"\0abcd"
    );
    assert_eq!(
        fixture.call(OP_FETCH, &[part(4996, 5).as_bytes()]),
        Answer::error(libc::EPROTO)
    );
    assert_eq!(
        fixture.call(OP_STORE, &[part(4999, 2).as_bytes(), b"ab"]),
        Answer::error(libc::EPROTO)
    );
}

#[test]
fn kept_memory_counts_against_a_limit_until_its_file_is_closed() {
    let mut fixture = Fixture::new(KEPT);
    let len = 1 << 30;
    assert_eq!(fixture.keep(Keep { len, ..KEEP }, &[]), 0);
    assert_eq!(
        fixture.keep(Keep { region: 8, ..KEEP }, &[]),
        error(libc::ENOMEM)
    );
    fixture.guest.release(fixture.file).unwrap();
    fixture.file = fixture.guest.open(0, OPEN_READ).unwrap();
    assert_eq!(fixture.keep(KEEP, &[]), 0);
}

#[test]
fn no_address_of_the_guests_reaches_a_driver() {
    let mut fixture = Fixture::new(KEPT);
    assert_eq!(fixture.refer(0, &[0]), Ok(0));
    let address = fixture.refer(0x1234_5000, &[0]).unwrap();
    assert_eq!(fixture.permissions(address), "---p");
    assert_eq!(fixture.refer(0x1234_5000, &[]), Err(error(libc::EPROTO)));
}

#[test]
fn no_descriptor_of_the_guests_reaches_a_driver() {
    let mut fixture = Fixture::new(DESCRIPTORS);
    let standard_streams = 2 << 32 | 1;
    let mut targets = |words: [u32; 2]| {
        let fds: [i32; 2] = zerocopy::transmute!(fixture.refer(standard_streams, &words).unwrap());
        fds.map(|fd| fs::read_link(fixture.worker(&format!("fd/{fd}"))).ok())
    };
    let [closed, foreign] = targets([HANDLE_CLOSED, HANDLE_FOREIGN]);
    assert_eq!(closed, None);
    let foreign = foreign.unwrap();
    let streams = [1, 2].map(|fd| fs::read_link(fixture.worker(&format!("fd/{fd}"))).unwrap());
    assert!(foreign.to_string_lossy().starts_with("pipe:") && !streams.contains(&foreign));

    let file = fixture.file;
    let own = fixture.refer(standard_streams, &[file, file]).unwrap() & 0xffff_ffff;
    let target = fs::read_link(fixture.worker(&format!("fd/{own}"))).unwrap();
    assert_eq!(target.to_str(), Some(&*fixture.pty.path));
    assert_eq!(
        fixture.refer(standard_streams, &[file, file + 1]),
        Err(error(libc::EBADF))
    );
}
