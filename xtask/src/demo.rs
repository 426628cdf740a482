// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! `cargo xtask demo`: a guest uses a driver VM's camera, gamepad and serial port.

use anyhow::{Result, ensure};
use xtask::agent::{Deadline, Job, Sink};
use xtask::checkout;
use xtask::rig::{self, Config, Rig};
use xtask::setup::Artifacts;
use xtask::setup::stock_qemu::StockQemu;

const LIMIT: std::time::Duration = std::time::Duration::from_secs(600);

#[derive(clap::Args)]
pub struct Args {
    /// Build our own QEMU and use its virtio-devfile device, in place of Debian 13's QEMU
    #[arg(long)]
    own_device: bool,
}

pub fn run(args: Args) -> Result<()> {
    let artifacts = Artifacts::for_demo((!args.own_device).then_some(StockQemu::Trixie))?;
    let deadline = Deadline::default();
    deadline.set(LIMIT);

    // Two 16550 serial ports in the driver VM, with a cable between them.
    let (_owner, dir) = rig::scratch_agent(deadline.clone())?;
    let cable = rig::option_value(&dir.join("cable"));
    let qemu_args = [
        "-chardev",
        &format!("socket,id=near,path={cable},server=on,wait=off"),
        "-chardev",
        &format!("socket,id=far,path={cable}"),
        "-device",
        "pci-serial,chardev=near",
        "-device",
        "pci-serial,chardev=far",
    ];
    let config = Config {
        setup: Some("sh /mnt/driver-vm.sh".into()),
        devices: ["/run/camera", "/run/gamepad", "/run/serial"]
            .map(Into::into)
            .into(),
        share: Some(checkout::top().join("xtask/demo")),
        qemu_args: qemu_args.map(Into::into).into(),
        ..Config::default()
    };
    eprintln!("xtask: booting a driver VM with a camera, a gamepad and a serial port, and a guest");
    let rig = Rig::boot(&artifacts, config, deadline)?;
    let png = use_devices(&rig).map_err(|error| rig.explain(error))?;
    rig.check_kernels()?;

    let path = checkout::target_dir()?.join("demo/frame.png");
    checkout::write(&path, png)?;
    println!(
        "\nThe frame that the guest captured is in {}",
        path.display()
    );
    Ok(())
}

/// Returns the captured frame.
fn use_devices(rig: &Rig) -> Result<Vec<u8>> {
    let job = Job::new(["sh", "/mnt/guest.sh"]).output(Sink::Stdout, Sink::Stderr);
    let output = rig.guest().run(job)?;
    ensure!(output.status == 0, output.describe("xtask/demo/guest.sh"));
    rig.guest()
        .run(Job::new(["cat", "/tmp/frame.png"]))?
        .success()
}
