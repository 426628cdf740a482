// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! A guest that lies about an ioctl. A pty stores any 8 bytes as its window size, so `TIOCSWINSZ`
//! under a test's own spec shows what a driver would be given.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicBool, Ordering};

use devfile_protocol::*;
use devfile_testkit::{Answer, Guest, Segment, wait_for};
use zerocopy::IntoBytes;

use crate::support::{Pty, Served, SpecFile, error, open_with_spec};

const HEADER: &str = "struct counted { short tag; short count; char items[]; };
    struct padded { long value; long unused[8]; };";
const POINTER: &str = "inout __u64 misdeclared { self: in bytes[16] }";
const FORBIDDEN: u64 = 666;

struct Fixture {
    served: Served,
    guest: Guest,
    file: u32,
    pty: Pty,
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

impl Fixture {
    fn new(argument: &str) -> Self {
        let head = "spec window\ninclude <asm/ioctls.h>\ninclude \"own.h\"";
        let text = format!("{head}\nioctl TIOCSWINSZ: {argument}\n");
        let spec = SpecFile::new(&text).with_file("own.h", HEADER);
        let pty = Pty::new();
        let (served, guest, file) = open_with_spec(&pty.path, &spec);
        Self {
            served,
            guest,
            file,
            pty,
        }
    }

    fn ioctl(&mut self, buffers: &[(u32, u32)], data: &[&[u8]]) -> Answer {
        self.guest
            .call(OP_IOCTL, self.file, &[&body(buffers, data)], 64)
            .unwrap()
    }

    /// The 8 bytes that the driver was last given.
    fn stored(&self) -> u64 {
        self.pty.window_size()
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
    let mut fixture = Fixture::new(POINTER);
    for raw in [1u64, 0x7fff_ffff_e000, 0xffff_ffff_8100_0000] {
        let answer = fixture.ioctl(&[(8, 8), (16, 16)], &[raw.as_bytes(), GRANTED]);
        assert_eq!(
            (answer.result, &answer.data[..]),
            (0, [8u32, 0, 0, 0].as_bytes())
        );
        assert_eq!(&fixture.worker_bytes(fixture.stored()), GRANTED);
    }
}

#[test]
fn each_escape_of_an_ioctl_can_refuse_it() {
    // On a pty, the DRM check fails and the V4L2 check finds nothing to object to.
    let result = |escapes: &[&str]| {
        let rules = String::from_iter(escapes.iter().map(|it| format!("escape {it}\n")));
        let mut fixture = Fixture::new(&format!("in __u64 misdeclared {{\n{rules}}}"));
        fixture.ioctl(&[(8, 8)], &[1u64.as_bytes()]).result
    };
    assert_eq!(result(&["v4l2_payloads"]), 0);
    for both in [
        ["drm_properties", "v4l2_payloads"],
        ["v4l2_payloads", "drm_properties"],
    ] {
        assert_eq!(result(&both), error(libc::ENOTTY), "{both:?}");
    }
}

#[test]
fn lengths_that_differ_from_the_engines_walk_reach_no_driver() {
    let mut fixture = Fixture::new(POINTER);
    let processes = fixture.served.daemon.processes();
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
        let answer = fixture.ioctl(buffers, &[0x1000u64.as_bytes(), &vec![1; sent]]);
        assert_eq!(answer, Answer::error(libc::EPROTO), "{buffers:?}");
    }
    // If only half of a pointer is accessible, the call must fail. That half would otherwise reach
    // the driver unchanged.
    let answer = fixture.ioctl(&[(8, 4)], &[0x1000u64.as_bytes()]);
    assert_eq!(answer, Answer::error(libc::EFAULT));
    assert_eq!(
        (fixture.stored(), fixture.served.daemon.processes()),
        (0, processes)
    );
}

#[test]
fn second_copy_of_a_header_cannot_replace_the_one_that_was_judged() {
    let mut fixture = Fixture::new(
        "in struct counted misdeclared {\nrefuse EPERM \"\" if tag == 666\nitems: in bytes[count]\n}",
    );
    let (checked, swapped) = ([1u16, 4, 0, 0], [666u16, 999, 7, 8]);
    let answer = fixture.ioctl(&[(4, 4), (8, 8)], &[checked.as_bytes(), swapped.as_bytes()]);
    assert_eq!(answer.result, 0);
    assert_eq!(fixture.stored().as_bytes(), [1u16, 4, 7, 8].as_bytes());

    // A header that the guest reports as inaccessible has not been checked, so the call must fail.
    let answer = fixture.ioctl(&[(4, 0), (4, 4)], &[swapped.as_bytes()]);
    assert_eq!(answer, Answer::error(libc::EFAULT));
}

/// Repeats a call while another thread keeps changing its argument, until it has often been both
/// accepted and refused. The list of buffers pushes the argument past the start of the request,
/// which the daemon copies as soon as it takes the chain.
#[test]
fn request_that_changes_while_it_is_read_is_judged_as_the_driver_gets_it() {
    const ENOUGH: usize = 200;
    let mut fixture = Fixture::new(
        "in struct padded misdeclared {\nrefuse EPERM \"\" if value == 666\neach unused { self: in bytes[0] }\n}",
    );
    let memory = fixture.guest.device.memory.clone();
    let buffers = [&[(72, 72)], &[(0, 0); 8][..]].concat();
    let header = fixture.guest.request(OP_IOCTL, fixture.file);
    let request = [header.as_bytes(), &body(&buffers, &[&[0; 72]])].concat();
    let address = memory.allocate(PAGE_SIZE);
    memory.write(address, &request[..]);
    let len = request.len().try_into().unwrap();
    let (first, reply) = (address + u64::from(len) - 72, address + 2048);
    let chain = [Segment::readable(address, len), Segment::writable(reply, 8)];

    let (done, mut seen) = (AtomicBool::new(false), [0; 2]);
    let mut attempt = || {
        let queue = fixture.guest.request_queue();
        let ticket = queue.send_chain(&chain).ok()?;
        queue.wait(ticket).ok()?;
        let refused = memory.read::<Reply>(reply).result == error(libc::EPERM);
        seen[usize::from(refused)] += 1;
        (fixture.stored() == FORBIDDEN || seen.iter().all(|&count| count >= ENOUGH)).then_some(())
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
    assert_ne!(fixture.stored(), FORBIDDEN);
}
