// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Checks that the guest driver refuses to be built for an ABI that the specs do not describe.

use anyhow::{Result, ensure};
use devfile_harness::{Harness, Scenario};
use xtask::checkout;
use xtask::cmd::Run;

pub const ALL: &[Scenario] = &[Scenario::new("architectures/refusals", 60, refusals)];

/// Debian's name for an architecture's headers, the kernel's configuration, and the reason.
const KERNELS: &[(&str, &str, Option<&str>)] = &[
    ("x86_64-linux-gnu", "64BIT X86_64", None),
    ("aarch64-linux-gnu", "64BIT ARM64 ARM64_4K_PAGES", None),
    ("aarch64-linux-gnu", "64BIT ARM64", Some("4 KiB pages")),
    (
        "s390x-linux-gnu",
        "64BIT CPU_BIG_ENDIAN",
        Some("little-endian"),
    ),
    ("arm-linux-gnueabihf", "ARM", Some("64-bit")),
    ("powerpc64le-linux-gnu", "64BIT", Some("ioctl numbers")),
    ("mips64el-linux-gnuabi64", "64BIT", Some("ioctl numbers")),
    ("riscv64-linux-gnu", "64BIT", Some("layouts of structs")),
];

fn refusals(harness: &Harness) -> Result<()> {
    let header = checkout::top().join("guest-driver/include/arch.h");
    checkout::copy(&header, &harness.work.join("arch.h"))?;
    for &(headers, config, reason) in KERNELS {
        let mut gcc = harness.artifacts.root.command(&harness.work, "gcc");
        gcc.args(["-E", "-nostdinc", "arch.h"])
            .args([&format!("-I/usr/include/{headers}"), "-I/usr/include"])
            .args(config.split(' ').map(|option| format!("-DCONFIG_{option}")));
        let error = gcc.read().err().map(|error| error.to_string());
        let as_expected = match (&error, reason) {
            (Some(error), Some(reason)) => error.contains(reason),
            (error, reason) => error.is_none() && reason.is_none(),
        };
        ensure!(as_expected, "{headers} with {config} gives {error:?}");
    }
    Ok(())
}
