// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Read-only guests share a disk, even through two daemons, and the host can mount it only after
//! the last has closed it.

use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;

use anyhow::{Result, ensure};
use devfile_harness::Harness;
use nix::fcntl::OFlag;
use xtask::agent::Process;
use xtask::rig::{Config, Mode, Rig};

use super::{Loop, TIMEOUT};

const READER: &str = "exec 3<$DEVICES
while read -r _; do dd count=1 iflag=direct status=none <&3 | wc -c; done";

fn start_reading(rig: &Rig) -> Result<Process> {
    let reader = rig.guest().start(READER)?;
    reader.expect("", "512").map(|()| reader)
}

pub fn run(harness: &Harness) -> Result<()> {
    let disk = Loop::new(&harness.work.join("image"), 1 << 20)?;
    let config = Config::new(Mode::Host)
        .devices([disk.0.clone()])
        .daemon_args(["--read-only"]);
    // Opens the disk exclusively, as `mount` does.
    let is_free = || {
        let mut options = File::options();
        options.read(true).custom_flags(OFlag::O_EXCL.bits());
        options.open(&disk.0).is_ok()
    };
    harness.with_rig(config.clone(), |first| {
        harness.with_rig(config, |second| {
            let (early, late) = (start_reading(first)?, start_reading(second)?);
            ensure!(!is_free(), "the host could mount a disk that is being read");
            early.finish()?;
            late.expect("", "512")?;
            ensure!(!is_free(), "the second reader has not taken the disk over");
            late.finish()?;
            (harness.deadline).until("the disk to be free", TIMEOUT, || Ok(is_free()))
        })
    })
}
