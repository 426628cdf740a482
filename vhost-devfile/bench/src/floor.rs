// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The baselines, or floors: what this machine needs for a round trip between two processes, and
//! for each system call made directly.

use std::fs::File;
use std::io::{Read, stdin, stdout};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use devfile_protocol::PAGE_SIZE;
use devfile_report::Sample;
use devfile_testkit::{Daemon, FLAT_IOCTL, IOCTL_BYTES, Memory, TIMEOUT};
use nix::errno::Errno;
use nix::sys::eventfd::{EfdFlags, EventFd};
use nix::unistd::{read, write};

use crate::measure::{Cpus, measure};

/// The offsets of two counters in one cache line.
const PING: u64 = 0;
const PONG: u64 = 2;

#[derive(Clone, Copy, ValueEnum)]
pub enum PingPong {
    Eventfd,
    CacheLine,
}

pub fn direct_read(path: &str, len: usize) -> Result<Sample> {
    let (mut node, mut buffer) = (File::open(path)?, vec![0; len]);
    measure(&[], || Ok(node.read_exact(&mut buffer)?))
}

/// Times the ioctl of [`devfile_testkit::Workload`] without the daemon, which is the driver's
/// share.
pub fn direct_ioctl() -> Result<Sample> {
    let (node, mut argument) = (File::open("/dev/urandom")?, [0u8; IOCTL_BYTES]);
    let number = FLAT_IOCTL.into();
    measure(&[], || {
        // SAFETY: the driver writes one int.
        Errno::result(unsafe { libc::ioctl(node.as_raw_fd(), number, argument.as_mut_ptr()) })?;
        Ok(())
    })
}

/// Starts this program again as the echo process, which gets pings on stdin and answers on stdout.
fn start_echo(kind: PingPong, ping: impl AsFd, pong: impl AsFd, cpus: Cpus) -> Result<Daemon> {
    let kind = kind
        .to_possible_value()
        .context("a ping-pong has no name")?;
    let echo = Daemon::spawn(
        Command::new(std::env::current_exe()?)
            .args(["--echo", kind.get_name()])
            .stdin(ping.as_fd().try_clone_to_owned()?)
            .stdout(pong.as_fd().try_clone_to_owned()?),
    )?;
    cpus.pin_back_end(echo.pid())?;
    Ok(echo)
}

pub fn ping_pong(kind: PingPong, cpus: Cpus) -> Result<Sample> {
    match kind {
        PingPong::Eventfd => {
            let eventfd = || EventFd::from_flags(EfdFlags::EFD_CLOEXEC);
            let (ping, pong) = (eventfd()?, eventfd()?);
            let echo = start_echo(kind, &ping, &pong, cpus)?;
            measure(&[echo.pid()], || {
                ping.write(1)?;
                pong.read()?;
                Ok(())
            })
        }
        PingPong::CacheLine => {
            let line = Memory::shared(PAGE_SIZE)?;
            let file = line.file().context("shared memory has no file")?;
            let echo = start_echo(kind, file, file, cpus)?;
            let give_up = Instant::now() + TIMEOUT;
            let mut count = 0u16;
            measure(&[echo.pid()], || {
                count = count.wrapping_add(1);
                line.store(PING, count);
                let mut spins = 0u16;
                while line.load(PONG) != count {
                    spins = spins.wrapping_add(1);
                    ensure!(
                        spins != 0 || Instant::now() < give_up,
                        "the echo has stopped"
                    );
                    std::hint::spin_loop();
                }
                Ok(())
            })
        }
    }
}

/// Answers each ping, until this process is killed.
pub fn echo(kind: PingPong) -> Result<()> {
    let ping: OwnedFd = stdin().as_fd().try_clone_to_owned()?;
    let pong: OwnedFd = stdout().as_fd().try_clone_to_owned()?;
    match kind {
        PingPong::Eventfd => loop {
            let mut count = [0; 8];
            read(&ping, &mut count)?;
            write(&pong, &count)?;
        },
        PingPong::CacheLine => {
            let line = Memory::from_file(ping.into())?;
            let mut answered = 0;
            loop {
                let count = line.load(PING);
                if count == answered {
                    std::hint::spin_loop();
                } else {
                    line.store(PONG, count);
                    answered = count;
                }
            }
        }
    }
}
