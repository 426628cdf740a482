// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The rows with several guests on one daemon. No thread is pinned to a CPU.

use std::collections::VecDeque;
use std::path::Path;
use std::process::Command;
use std::sync::Barrier;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use devfile_protocol::{Buffer, Ioctl, OP_IOCTL, OP_READ, QUEUE_REQUEST, Reply};
use devfile_report::Target::{AtLeast, AtMost};
use devfile_report::{Row, Sample, Target};
use devfile_testkit::{Daemon, Guest, READ_WRITE, Segment, anonymous_memory, whole_transfer};
use tempfile::TempDir;
use zerocopy::IntoBytes;

use crate::rows::Bench;

const PASS: Duration = Duration::from_millis(500);

/// Calls that a flooding guest keeps in flight.
const FLOOD: usize = 128;

/// Longer than the minimum turn, so that a timed handoff does not wait for the turn to end.
const LONGER_THAN_A_TURN: Duration = Duration::from_millis(80);

/// Builds the chain of a read. It can be in flight many times at once, as its data is ignored.
fn read_chain(guest: &mut Guest, file: u32, len: u32) -> Result<[Segment; 2]> {
    let transfer = whole_transfer(len);
    let request = [guest.request(OP_READ, file).as_bytes(), transfer.as_bytes()].concat();
    let (memory, reply_len) = (&guest.device.memory, size_of::<Reply>() + len as usize);
    let allocate = |len: usize| memory.allocate(len as u64);
    let chain = [
        Segment::readable(allocate(request.len()), request.len().try_into()?),
        Segment::writable(allocate(reply_len), reply_len.try_into()?),
    ];
    memory.write(chain[0].address, &request[..]);
    Ok(chain)
}

/// A daemon with several guests, each of which has the node open.
struct SharedDaemon {
    guests: Vec<(Guest, u32)>,
    daemon: Daemon,
    _directory: TempDir,
}

impl SharedDaemon {
    fn start(bench: &Bench, node: &Path, weights: &[u32], options: &[&str]) -> Result<Self> {
        let directory = TempDir::new()?;
        let sockets = (0..weights.len()).map(|index| directory.path().join(index.to_string()));
        let sockets = Vec::from_iter(sockets);
        let mut command = Command::new(&bench.daemon);
        command
            .args(["--notify=interrupt", "--device"])
            .arg(node)
            .args(options);
        for (socket, weight) in sockets.iter().zip(weights) {
            command.arg("--socket-path").arg(socket);
            command.arg(format!("--weight={}={weight}", socket.display()));
        }
        let mut daemon = Daemon::spawn(&mut command)?;
        let mut guests = Vec::new();
        for socket in &sockets {
            daemon.wait_for_socket(socket)?;
            let mut guest = Guest::connect(socket)?;
            let file = guest.open(0, READ_WRITE)?;
            guests.push((guest, file));
        }
        Ok(Self {
            guests,
            daemon,
            _directory: directory,
        })
    }

    /// Has each guest keep `depth(its index)` reads of `len` bytes in flight. Returns how many
    /// reads each guest has completed.
    fn read(&mut self, depth: impl Fn(usize) -> usize, len: u32) -> Result<Vec<f64>> {
        let start = &Barrier::new(self.guests.len());
        let read = move |(guest, file): &mut (Guest, u32), depth| {
            let chain = read_chain(guest, *file, len)?;
            let queue = &mut guest.device.queues[QUEUE_REQUEST];
            let (mut calls, mut count) = (VecDeque::new(), 0.0);
            start.wait();
            let end = Instant::now() + PASS;
            while Instant::now() < end {
                while calls.len() < depth {
                    calls.push_back(queue.send_chain(&chain)?);
                }
                let oldest = calls.pop_front().context("no call")?;
                ensure!(queue.wait(oldest)? == chain[1].len, "a read failed");
                count += 1.0;
            }
            calls
                .into_iter()
                .try_for_each(|it| queue.wait(it).map(drop))?;
            Ok(count)
        };
        std::thread::scope(|scope| {
            let guests = self.guests.iter_mut().enumerate();
            let threads = Vec::from_iter(guests.map(|(index, guest)| {
                let depth = depth(index);
                scope.spawn(move || read(guest, depth))
            }));
            let counts = threads.into_iter().map(|thread| thread.join());
            counts
                .map(|it| it.unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
                .collect()
        })
    }

    /// The elapsed microseconds divided by the number of reads of all guests together.
    fn time_per_read(&mut self) -> Result<f64> {
        Ok(PASS.as_secs_f64() * 1e6 / self.read(|_| 1, 1)?.iter().sum::<f64>())
    }

    /// The daemon's anonymous memory in KiB, which excludes the guests' RAM and the program's file.
    fn memory(&self) -> Result<f64> {
        let bytes = self.daemon.processes().into_iter().map(anonymous_memory);
        Ok((bytes.sum::<Result<u64>>()? >> 10) as f64)
    }
}

fn on_zero(bench: &Bench, guests: usize) -> Result<SharedDaemon> {
    SharedDaemon::start(bench, "/dev/zero".as_ref(), &vec![1; guests], &[])
}

pub fn throughput(bench: &Bench, name: &str, guests: usize) -> Result<Row> {
    let (mut one, mut all) = (on_zero(bench, 1)?, on_zero(bench, guests)?);
    let run = |_| Ok((Sample::of(all.time_per_read()?), one.time_per_read()?));
    let runs: Result<Vec<_>> = (0..bench.runs).map(run).collect();
    Ok(Row::compare(name, "one guest", Target::None, &runs?))
}

/// The daemon's memory per guest, divided by that of a daemon with one guest.
pub fn memory(bench: &Bench, name: &str, guests: u8) -> Result<Row> {
    let each = |guests: u8| {
        let mut shared = on_zero(bench, guests.into())?;
        shared.time_per_read()?;
        anyhow::Ok(shared.memory()? / f64::from(guests))
    };
    let (one, all) = (each(1)?, each(guests)?);
    eprintln!("{all:.0} KiB for each of {guests} guests, and {one:.0} KiB for one");
    Ok(Row::new(name, all / one, AtMost(1.0)))
}

/// The share of all reads that a guest with one call at a time gets while another guest floods the
/// daemon. The row has the worst run's share.
pub fn fairness(bench: &Bench, name: &str, node: &str, len: u32, weight: u32) -> Result<Row> {
    let mut shared = SharedDaemon::start(bench, node.as_ref(), &[weight, 1], &[])?;
    let mut least = 1.0f64;
    for _ in 0..bench.runs {
        let counts = shared.read(|index| [1, FLOOD][index], len)?;
        least = least.min(counts[0] / (counts[0] + counts[1]));
    }
    // The target is four fifths of the share that the guest's weight entitles it to.
    let target = f64::from(4 * weight) / f64::from(5 * (weight + 1));
    Ok(Row::new(name, least, AtLeast(target)))
}

/// Times a call that has to take a pty from another guest. Each guest sets a different window size,
/// which the handoff must restore.
pub fn handoff(bench: &Bench, name: &str) -> Result<Row> {
    let pty = nix::pty::openpty(None, None)?;
    let node = nix::unistd::ttyname(&pty.slave)?;
    let mut shared = SharedDaemon::start(bench, &node, &[1, 1], &["--sharing=handoff"])?;
    let mut time = |index: usize| {
        let ioctl = Ioctl {
            arg: 1,
            cmd: libc::TIOCSWINSZ.try_into()?,
            nr_buffers: 1,
            ..Ioctl::default()
        };
        let buffer = Buffer { len: 8, valid: 8 };
        let body = [ioctl.as_bytes(), buffer.as_bytes(), index.as_bytes()];
        let (guest, file) = &mut shared.guests[index];
        std::thread::sleep(LONGER_THAN_A_TURN);
        let start = Instant::now();
        ensure!(
            guest.call(OP_IOCTL, *file, &body, 64)?.result == 0,
            "the call failed"
        );
        Ok(start.elapsed().as_secs_f64() * 1e6)
    };
    let run = |_| time(1).and_then(|_| Ok((Sample::of(time(0)?), time(0)?)));
    let runs: Result<Vec<_>> = (0..bench.runs).map(run).collect();
    let beside = "the holder's call";
    Ok(Row::compare(name, beside, Target::None, &runs?))
}
