// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Tests of the product as a user installs it: from packages, under libvirt, or with cargo.

mod apparmor;
mod cargo_install;
mod container;
mod libvirt;
mod packages;
mod port;
mod portable;
mod readme;

use anyhow::Result;
use devfile_harness::{Harness, Scenario};

const LIBVIRT: Scenario = scenario("installed/libvirt-lifecycle", libvirt::lifecycle);
const UNPATCHED: Scenario = scenario("installed/libvirt-unpatched-qemu", libvirt::unpatched_qemu);
const APPARMOR: Scenario = scenario("installed/apparmor", apparmor::run);
const PACKAGES: Scenario = scenario("installed/packages", packages::run);
const README: Scenario = scenario("installed/readme", readme::run);
const CARGO: Scenario = scenario("installed/cargo", cargo_install::run);
const STATIC: Scenario = scenario("installed/static-daemon", portable::static_daemon);
const TARBALL: Scenario = scenario("installed/driver-tarball", portable::driver_tarball);

pub const ALL: &[Scenario] = &[LIBVIRT];
pub const SLOW: &[Scenario] = &[
    UNPATCHED, APPARMOR, PACKAGES, README, CARGO, STATIC, TARBALL,
];
pub const ROOT_ONLY: &[Scenario] = &[LIBVIRT, UNPATCHED, APPARMOR, PACKAGES, README, TARBALL];

/// The time limit is long because a first run must build the containers' layers.
const fn scenario(name: &'static str, run: fn(&Harness) -> Result<()>) -> Scenario {
    Scenario::new(name, 1200, run)
}
