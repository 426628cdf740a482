// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Tests of the product as a user installs it: from packages, under libvirt, or with cargo.

mod apparmor;
mod cargo_install;
mod container;
mod groups;
mod host;
mod libvirt;
mod packages;
mod port;
mod portable;
mod readme;

use anyhow::Result;
use devfile_harness::{Harness, Scenario};

const LIBVIRT: Scenario = scenario("installed/libvirt-lifecycle", libvirt::lifecycle);
const OWN_DEVICE: Scenario = scenario("installed/libvirt-own-device", libvirt::own_device);
const SNAPSHOTS: Scenario = scenario("installed/libvirt-snapshots", libvirt::snapshots);
const MANAGED_SAVE: Scenario = scenario("installed/libvirt-managed-save", libvirt::managed_save);
const RUNNING: Scenario = scenario("installed/libvirt-running", libvirt::running);
const UPGRADE: Scenario = scenario("installed/libvirt-upgrade", libvirt::upgrade);
const GROUPS: Scenario = scenario("installed/libvirt-driver-vm", groups::run);
const APPARMOR: Scenario = scenario("installed/apparmor", apparmor::run);
const PACKAGES: Scenario = scenario("installed/packages", packages::run);
const README: Scenario = scenario("installed/readme", readme::three_commands);
const BY_HAND: Scenario = scenario("installed/by-hand", readme::by_hand);
const CARGO: Scenario = scenario("installed/cargo", cargo_install::run);
const STATIC: Scenario = scenario("installed/static-daemon", portable::static_daemon);
const TARBALL: Scenario = scenario("installed/driver-tarball", portable::driver_tarball);

pub const ALL: &[Scenario] = &[LIBVIRT];
pub const SLOW: &[Scenario] = &[
    OWN_DEVICE,
    SNAPSHOTS,
    MANAGED_SAVE,
    RUNNING,
    UPGRADE,
    GROUPS,
    APPARMOR,
    PACKAGES,
    README,
    BY_HAND,
    CARGO,
    STATIC,
    TARBALL,
];
pub const ROOT_ONLY: &[Scenario] = &[
    LIBVIRT,
    OWN_DEVICE,
    SNAPSHOTS,
    MANAGED_SAVE,
    RUNNING,
    UPGRADE,
    GROUPS,
    APPARMOR,
    PACKAGES,
    README,
    BY_HAND,
    TARBALL,
];

/// The time limit is long because a first run must build the containers' layers.
const fn scenario(name: &'static str, run: fn(&Harness) -> Result<()>) -> Scenario {
    Scenario::new(name, 1200, run)
}
