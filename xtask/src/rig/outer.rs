// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! The outer VM, which is the host in the nested modes.
//!
//! An inner VM's console and agent each pass through a virtio serial port of the outer VM. They end
//! at the same log file and socket on this machine as those of a VM that is not nested.

use std::path::PathBuf;

use anyhow::Result;

use super::{Mode, Resources, Vm, nesting, numbered};
use crate::setup::{Artifacts, kvm};

/// The patched modules, for the outer VM's kernel. The first call takes minutes.
pub fn kvm_modules(artifacts: &Artifacts) -> Result<PathBuf> {
    kvm::modules(&artifacts.of_outer_vm().root, &kvm::source()?)
}

/// The chardev by which an inner QEMU reaches the outer VM's port for the channel `name` of `vm`.
pub(super) fn port(vm: &str, name: &str) -> String {
    format!("pipe,id=xtask-{name},path=/dev/virtio-ports/{vm}-{name}")
}

pub(super) fn boot(resources: &Resources) -> Result<Vm> {
    let (patched, mut extras) = (
        resources.config.mode == Mode::Kvm,
        resources.config.outer_extras.clone(),
    );
    if patched {
        extras.push(("kvm", kvm_modules(resources.artifacts_of("outer-vm"))?));
    }
    let mut args = nesting::make(resources.artifacts, &resources.scratch, &extras)?;
    args.extend(["-device".into(), "virtio-serial-pci,id=inner".into()]);
    let guests = (0..resources.config.guests).map(|index| numbered("guest", index));
    let later = resources.config.later_inner_vms.iter().cloned();
    for vm in guests.chain(["driver-vm".into()]).chain(later) {
        // Listen before QEMU starts. QEMU would retry a failed connection, but prints an error
        // first.
        resources.agent_listener(&vm)?;
        for (name, chardev) in resources.channels(&vm, &format!("{vm}-")) {
            let port = format!("virtserialport,bus=inner.0,chardev={vm}-{name},name={vm}-{name}");
            args.extend(["-chardev".into(), chardev, "-device".into(), port]);
        }
    }
    args.extend_from_slice(&resources.config.outer_qemu_args);
    if resources.config.mode == Mode::NestedHost {
        args.extend_from_slice(&resources.config.qemu_args);
    }

    let outer = Vm::launch(resources, "outer-vm", &args)?;
    outer.wait_ready()?;
    outer.sh(nesting::INSTALL)?;
    outer.sh(&match patched {
        true => nesting::load_kvm("/srv/kvm"),
        false => nesting::LOAD_STOCK_KVM.into(),
    })?;
    outer.sh("modprobe evdev; udevadm trigger --subsystem-match=virtio-ports; udevadm settle")?;
    if let Some(script) = &resources.config.outer_setup {
        outer.sh(script)?;
    }
    Ok(outer)
}
