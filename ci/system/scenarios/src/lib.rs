// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! The system tests that need more than a comparison of two outputs. There is one module for each
//! topic, and the lists here decide when each scenario runs.

mod architectures;
mod arm64;
mod device_add;
pub mod disks;
mod display;
mod driver_vm;
mod hotplug;
mod identity;
mod installed;
mod isolation;
mod kvm;
mod kvm_costs;
mod kvm_selftests;
mod lifecycle;
mod mappings;
pub mod network;
mod operating;
mod passthrough;
mod policy;
pub mod rdma;
mod recovery;
mod references;
mod safety;
pub mod self_test;
mod serial;
pub mod sharing;
mod short_queue;
mod snapshots;
mod sound;
mod spec_tools;
mod stock_qemu;
mod timestamps;
mod usb_identity;

use devfile_harness::Scenario;

pub const ALL: &[&[Scenario]] = &[
    architectures::ALL,
    device_add::ALL,
    disks::ALL,
    display::ALL,
    driver_vm::ALL,
    hotplug::ALL,
    identity::ALL,
    installed::ALL,
    isolation::ALL,
    lifecycle::ALL,
    network::ALL,
    operating::ALL,
    policy::ALL,
    recovery::ALL,
    references::ALL,
    safety::ALL,
    sharing::ALL,
    snapshots::ALL,
    sound::ALL,
    spec_tools::ALL,
    stock_qemu::ALL,
    timestamps::ALL,
];

/// These run only with `--slow`, and otherwise count as skipped.
pub const SLOW: &[&[Scenario]] = &[
    arm64::SLOW,
    disks::SLOW,
    display::SLOW,
    driver_vm::SLOW,
    hotplug::SLOW,
    identity::SLOW,
    installed::SLOW,
    lifecycle::SLOW,
    network::SLOW,
    operating::SLOW,
    passthrough::SLOW,
    recovery::SLOW,
    safety::SLOW,
    serial::SLOW,
    sharing::SLOW,
    short_queue::SLOW,
    snapshots::SLOW,
    sound::SLOW,
    spec_tools::SLOW,
    stock_qemu::SLOW,
    usb_identity::SLOW,
];

/// These build systems of their own around the default kernel, or trace that kernel, so they are
/// skipped when another is chosen.
pub const DEFAULT_KERNEL_ONLY: &[&[Scenario]] = &[
    arm64::SLOW,
    driver_vm::ALL,
    driver_vm::SLOW,
    installed::ALL,
    installed::SLOW,
    passthrough::SLOW,
    spec_tools::ALL,
    spec_tools::SLOW,
];

/// These run systems in namespaces of their own or make loop devices, and are skipped for any user
/// but root.
pub const ROOT_ONLY: &[&[Scenario]] = &[installed::ROOT_ONLY, snapshots::ROOT_ONLY];

/// These need VMs within a VM. Most run only with `--nested`, and otherwise count as skipped.
pub const NESTED: &[&[Scenario]] = &[
    NESTED_BY_DEFAULT,
    kvm_selftests::NESTED,
    kvm::NESTED,
    kvm_costs::NESTED,
    mappings::NESTED,
    rdma::NESTED,
    safety::NESTED,
    sharing::NESTED,
    snapshots::NESTED,
    stock_qemu::NESTED,
];
pub const NESTED_BY_DEFAULT: &[Scenario] = &[kvm_selftests::OURS, kvm::STOPPED_RELAY];
