// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Tests of mappings that cannot be comparisons, because they have no native run.

use anyhow::Result;
use devfile_harness::VM_PROGRAMS;
use devfile_harness::{Harness, Scenario};
use xtask::rig::{Config, Mode};

pub const NESTED: &[Scenario] = &[
    Scenario::new("mappings/what-kvm-refuses", 400, what_kvm_refuses),
    Scenario::new("mappings/moved-during-a-pause", 400, moved_during_a_pause),
];

fn with_test_buffers(mode: Mode) -> Config {
    Config::new(mode)
        .setup("insmod $PROGRAMS/modules/test_buffers.ko")
        .devices(["/dev/test_buffers"])
        .daemon_args([format!("--spec={VM_PROGRAMS}/test_buffers.spec")])
}

fn what_kvm_refuses(harness: &Harness) -> Result<()> {
    harness.with_rig(with_test_buffers(Mode::NestedHost), |rig| {
        rig.guest()
            .sh("python3 $PROGRAMS/mappings.py what_kvm_refuses")?;
        rig.guest_mut().power_off()
    })
}

/// Moves one file's buffer, which makes test_buffers revoke the mappings of all its files.
const MOVE: &str =
    r#"python3 -c 'import fcntl; fcntl.ioctl(open("/dev/test_buffers"), 0x7400, 0)'"#;

fn moved_during_a_pause(harness: &Harness) -> Result<()> {
    harness.with_rig(with_test_buffers(Mode::Kvm), |rig| {
        let script = "exec python3 $PROGRAMS/mappings.py written_across_a_pause";
        let writer = rig.guest().start(script)?;
        writer.line()?;
        rig.guest().pause()?;
        rig.driver().sh(MOVE)?;
        rig.guest().resume()?;
        rig.driver().sh(MOVE)?;
        writer.finish()
    })
}
