// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! A guest that lies about an ioctl. A pty stores any 8 bytes as its window size, so that shows
//! what a driver would be given under any spec.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::sync::atomic::{AtomicBool, Ordering};

use devfile_protocol::*;
use devfile_testkit::{Answer, Guest, Segment, wait_for};
use zerocopy::IntoBytes;

use crate::support::{Pty, Served, error, open_with};

const HEADER: &str = "struct counted { short tag; short count; char items[]; };
    struct padded { long value; long unused[8]; };";
const POINTER: &str = "inout __u64 misdeclared { self: in bytes[16] }";
const FORBIDDEN: u64 = 666;

struct Rig {
    served: Served,
    guest: Guest,
    file: u32,
    slave: File,
    _pty: Pty,
}

fn body(buffers: &[(u32, u32)], data: &[&[u8]]) -> Vec<u8> {
    let ioctl = Ioctl {
        arg: 0xdead_0000,
        cmd: libc::TIOCSWINSZ.try_into().unwrap(),
        nr_buffers: buffers.len().try_into().unwrap(),
        ..Ioctl::default()
    };
    let buffers = Vec::from_iter(buffers.iter().map(|&(len, valid)| Buffer { len, valid }));
    [ioctl.as_bytes(), buffers.as_bytes(), &data.concat()].concat()
}

impl Rig {
    fn new(argument: &str) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let spec = directory.path().join("window.spec");
        fs::write(directory.path().join("own.h"), HEADER).unwrap();
        let head = "spec window\ninclude <asm/ioctls.h>\ninclude \"own.h\"";
        fs::write(&spec, format!("{head}\nioctl TIOCSWINSZ: {argument}\n")).unwrap();
        let pty = Pty::new();
        let option = format!("--spec={}={}", pty.path, spec.display());
        let (served, guest, file) = open_with(&pty.path, &[&option]);
        let slave = File::options()
            .read(true)
            .custom_flags(libc::O_NOCTTY)
            .open(&pty.path);
        Self {
            served,
            guest,
            file,
            slave: slave.unwrap(),
            _pty: pty,
        }
    }

    fn ioctl(&mut self, buffers: &[(u32, u32)], data: &[&[u8]]) -> Answer {
        self.guest
            .call(OP_IOCTL, self.file, &[&body(buffers, data)], 64)
            .unwrap()
    }

    /// What the driver was last given.
    fn stored(&self) -> u64 {
        let mut stored = 0u64;
        // SAFETY: TIOCGWINSZ writes 8 bytes.
        let result =
            unsafe { libc::ioctl(self.slave.as_raw_fd(), libc::TIOCGWINSZ, &raw mut stored) };
        assert_eq!(result, 0);
        stored
    }

    fn worker_bytes(&self, address: u64) -> [u8; 16] {
        let worker = *self.served.daemon.processes().last().unwrap();
        let mut bytes = [0; 16];
        let memory = File::open(format!("/proc/{worker}/mem")).unwrap();
        memory.read_exact_at(&mut bytes, address).unwrap();
        bytes
    }
}

#[test]
fn raw_pointer_becomes_one_to_the_granted_bytes_and_never_comes_back() {
    const GRANTED: &[u8; 16] = b"the granted ones";
    let mut rig = Rig::new(POINTER);
    for raw in [1u64, 0x7fff_ffff_e000, 0xffff_ffff_8100_0000] {
        let answer = rig.ioctl(&[(8, 8), (16, 16)], &[raw.as_bytes(), GRANTED]);
        assert_eq!(
            (answer.result, &answer.data[..]),
            (0, [8u32, 0, 0, 0].as_bytes())
        );
        assert_eq!(&rig.worker_bytes(rig.stored()), GRANTED);
    }
}

#[test]
fn lengths_that_differ_from_the_engines_walk_reach_no_driver() {
    let mut rig = Rig::new(POINTER);
    let processes = rig.served.daemon.processes();
    let cases: [(&[(u32, u32)], usize); 8] = [
        (&[], 16),
        (&[(8, 8)], 16),
        (&[(8, 8), (8, 8)], 16),
        (&[(8, 8), (24, 24)], 24),
        (&[(8, 8), (16, 17)], 24),
        (&[(8, 8), (16, 16)], 15),
        (&[(8, 8), (16, 16), (0, 0)], 16),
        (&[(u32::MAX, u32::MAX), (16, 16)], 16),
    ];
    for (buffers, sent) in cases {
        let answer = rig.ioctl(buffers, &[0x1000u64.as_bytes(), &vec![1; sent]]);
        assert_eq!(answer, Answer::error(libc::EPROTO), "{buffers:?}");
    }
    // The half of a pointer that is valid would otherwise pass as it is.
    let answer = rig.ioctl(&[(8, 4)], &[0x1000u64.as_bytes()]);
    assert_eq!(answer, Answer::error(libc::EFAULT));
    assert_eq!(
        (rig.stored(), rig.served.daemon.processes()),
        (0, processes)
    );
}

#[test]
fn second_copy_of_a_header_cannot_replace_the_one_that_was_judged() {
    let mut rig = Rig::new(
        "in struct counted misdeclared {\nrefuse EPERM \"\" if tag == 666\nitems: in bytes[count]\n}",
    );
    let (judged, swapped) = ([1u16, 4, 0, 0], [666u16, 999, 7, 8]);
    let answer = rig.ioctl(&[(4, 4), (8, 8)], &[judged.as_bytes(), swapped.as_bytes()]);
    assert_eq!(answer.result, 0);
    assert_eq!(rig.stored().as_bytes(), [1u16, 4, 7, 8].as_bytes());

    // A header that seemed to fault has not been judged at all.
    let answer = rig.ioctl(&[(4, 0), (4, 4)], &[swapped.as_bytes()]);
    assert_eq!(answer, Answer::error(libc::EFAULT));
}

/// Calls until each outcome has been seen often, while another thread keeps changing the argument.
/// The lists push that past the start of the request, which is copied as its chain is taken.
#[test]
fn request_that_changes_while_it_is_read_is_judged_as_the_driver_gets_it() {
    const ENOUGH: usize = 200;
    let mut rig = Rig::new(
        "in struct padded misdeclared {\nrefuse EPERM \"\" if value == 666\neach unused { self: in bytes[0] }\n}",
    );
    let memory = rig.guest.device.memory.clone();
    let buffers = [&[(72, 72)], &[(0, 0); 8][..]].concat();
    let request = [
        rig.guest.request(OP_IOCTL, rig.file).as_bytes(),
        &body(&buffers, &[&[0; 72]]),
    ]
    .concat();
    let address = memory.allocate(PAGE_SIZE);
    memory.write(address, &request[..]);
    let len = request.len().try_into().unwrap();
    let (first, reply) = (address + u64::from(len) - 72, address + 2048);
    let chain = [(address, len, false), (reply, 8, true)];
    let chain = chain.map(|(address, len, writable)| Segment {
        address,
        len,
        writable,
    });

    let (done, mut seen) = (AtomicBool::new(false), [0; 2]);
    let mut attempt = || {
        let queue = &mut rig.guest.device.queues[QUEUE_REQUEST];
        queue
            .send_chain(&chain)
            .and_then(|ticket| queue.wait(ticket))
            .ok()?;
        let refused = memory.read::<Reply>(reply).result == error(libc::EPERM);
        seen[usize::from(refused)] += 1;
        (rig.stored() == FORBIDDEN || seen.iter().all(|&count| count >= ENOUGH)).then_some(())
    };
    let outcome = std::thread::scope(|scope| {
        scope.spawn(|| {
            let values = [1, FORBIDDEN].into_iter().cycle();
            for value in values.take_while(|_| !done.load(Ordering::Relaxed)) {
                memory.write(first, &value);
                std::thread::yield_now();
            }
        });
        let outcome = wait_for("both outcomes", || (0..ENOUGH).find_map(|_| attempt()));
        done.store(true, Ordering::Relaxed);
        outcome
    });
    outcome.unwrap();
    assert_ne!(rig.stored(), FORBIDDEN);
}
