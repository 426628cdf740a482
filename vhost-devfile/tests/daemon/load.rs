// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! What a guest's load costs the daemon in memory and address space.

use std::fs;
use std::os::unix::process::CommandExt;

use devfile_protocol::*;
use devfile_testkit::{Daemon, READ_WRITE, anonymous_memory};
use nix::sys::resource::{Resource, setrlimit};
use zerocopy::IntoBytes;

use crate::relay::{FILE, Relayed};
use crate::support::{Pty, Served, command, eventually, open};

const MIB: u64 = 1 << 20;

/// The worker's resident anonymous memory, in bytes.
fn worker_memory(daemon: &Daemon) -> u64 {
    anonymous_memory(daemon.processes()[1]).unwrap()
}

fn arena_memory(daemon: &Daemon) -> u64 {
    let fds = fs::read_dir(format!("/proc/{}/fd", daemon.processes()[1])).unwrap();
    let arena = fds.flatten().map(|fd| fd.path()).find(|fd| {
        fs::read_link(fd).is_ok_and(|it| it.to_string_lossy().contains("devfile-arena"))
    });
    std::os::unix::fs::MetadataExt::blocks(&fs::metadata(arena.unwrap()).unwrap()) * 512
}

#[test]
fn idle_engine_gives_back_the_memory_of_large_reads() {
    let (served, mut guest, file) = open("/dev/urandom");
    let (before, len) = (worker_memory(&served.daemon), guest.limits.max_transfer);
    for call in [(); 4].map(|()| guest.start_read(file, len).unwrap()) {
        assert_eq!(guest.finish(call).unwrap().result, i64::from(len));
    }
    eventually("the memory to be given back", || {
        worker_memory(&served.daemon) < before + 4 * MIB
    });
}

#[test]
fn relay_gives_back_the_arena_after_large_writes() {
    let mut relayed = Relayed::new();
    let data = vec![1; 8 << 20];
    let calls = [(); 4].map(|()| relayed.guest.start_write(FILE, &data).unwrap());
    let chains = calls.map(|_| relayed.vm.take(QUEUE_REQUEST));
    assert!(arena_memory(&relayed.served.daemon) >= 32 * MIB);
    for (call, chain) in calls.into_iter().zip(chains) {
        relayed.vm.answer(&chain, 0, &[]);
        relayed.guest.finish(call).unwrap();
    }
    eventually("the arena to be given back", || {
        arena_memory(&relayed.served.daemon) < 10 * MIB
    });
}

#[test]
fn all_calls_and_kept_memory_fit_in_4_gib_of_address_space() {
    let (pty, mut command) = (Pty::new(), command());
    // SAFETY: the closure makes one system call, and allocates nothing.
    unsafe { command.pre_exec(|| Ok(setrlimit(Resource::RLIMIT_AS, 4 << 30, 4 << 30)?)) };
    let served = Served::start_as(command, &["--device", &pty.path]);
    let mut guest = served.guest();
    let file = guest.open(0, READ_WRITE).unwrap();

    let waiting = guest.limits.max_calls as usize - 1;
    let reads = Vec::from_iter((0..waiting).map(|_| guest.start_read(file, 1).unwrap()));
    let keep = Keep {
        region: 1,
        len: 16 << 20,
        ..Keep::default()
    };
    let kept = guest.call(OP_KEEP, file, &[keep.as_bytes()], 0);
    assert_eq!(kept.unwrap().result, 0);
    pty.send(&vec![7; waiting]);
    for read in reads {
        assert_eq!(guest.finish(read).unwrap().data, [7]);
    }
}
