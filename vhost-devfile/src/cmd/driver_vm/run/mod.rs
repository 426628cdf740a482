// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! `vhost-devfile driver-vm run`: starts a driver VM and optionally its relay, and restarts the VM
//! when it fails.

mod child;
mod classes;
mod console;
pub mod input;
mod links;
mod pci;
mod qemu;
mod relay;
mod usb;
mod watchdog;

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::{ArgGroup, value_parser};
use devfile_class::tap;
use devfile_control::input_kinds::InputKind;
use tokio::signal::unix::{SignalKind, signal};

use self::console::Console;
use self::qemu::Qemu;
use self::relay::Relay;
use self::watchdog::Watchdog;
use super::image::{Image, USB_CONTROLLER};
use super::init::PULSE_PERIOD;
use super::nic;

#[derive(clap::Args)]
#[command(group(ArgGroup::new("relay").required(true).multiple(true)))]
pub struct Args {
    /// The directory that `driver-vm build` made
    #[arg(value_name = "IMAGE")]
    image: PathBuf,

    /// Run the relay too, and create this vhost-user socket for a guest's QEMU; may be repeated
    #[arg(long, value_name = "PATH", group = "relay")]
    socket_path: Vec<PathBuf>,

    /// Let this group connect to the relay's sockets
    #[arg(long, value_name = "GROUP", requires = "socket_path")]
    socket_group: Option<String>,

    /// Connect to the relay that has this --link-socket; one for each guest, and any further ones
    /// for guests that are added later [default: each --socket-path and ".link"]
    #[arg(long, value_name = "PATH", group = "relay")]
    link_socket: Vec<PathBuf>,

    /// Give the VM this PCI device, which must be bound to vfio-pci; may be repeated
    #[arg(long, value_name = "[DDDD:]BB:DD.F")]
    pci: Vec<pci::Address>,

    /// Give the VM the USB device with these ids, or in this port; may be repeated
    #[arg(long, value_name = "VVVV:PPPP|BUS-PORT")]
    usb: Vec<usb::Choice>,

    /// Forward this node of the VM, or those of usb:VVVV:PPPP[:SERIAL]; may be repeated
    /// [default: the nodes of each --usb device]
    #[allow(rustdoc::broken_intra_doc_links, reason = "the brackets are help text")]
    #[arg(long, value_name = "PATH")]
    device: Vec<String>,

    /// Forward this network interface of the VM, such as eth0; may be repeated
    #[arg(long, value_name = "NAME", value_parser = nic::parse)]
    nic: Vec<String>,

    /// Let the VM offer only nodes whose spec has this name; may be repeated [default: those
    /// of the image's modules, and of each --device]
    #[arg(long, value_name = "NAME", requires = "socket_path")]
    allow_class: Vec<String>,

    /// Let the VM send only the events of a keyboard, pointer or gamepad; may be repeated
    /// [default: gamepad, and what the host sees each --usb device to be]
    #[arg(
        long,
        value_name = "KIND",
        value_delimiter = ',',
        requires = "socket_path"
    )]
    allow_input: Vec<InputKind>,

    /// For `libvirt attach`: what the host has seen a --usb device to be
    #[arg(long, value_name = "DEVICE=KIND,...", hide = true)]
    usb_input: Vec<input::Record>,

    /// The VM's memory; an unpatched QEMU gets 66 MiB more for each link
    #[arg(long, value_name = "MIB", default_value = "128")]
    memory: u32,

    /// The VM's processors
    #[arg(long, value_name = "N", default_value = "1", value_parser = value_parser!(u8).range(1..))]
    cpus: u8,

    /// How to run the VM [default: kvm if it can be used]
    #[arg(long)]
    accel: Option<qemu::Accelerator>,

    /// Keep the last 1 to 2 MiB of the VM's console in this file and in FILE.old
    #[arg(long, value_name = "FILE")]
    console_log: Option<PathBuf>,

    /// Restart a VM that has shown no sign of life for this long
    #[arg(long, value_name = "SECONDS", default_value = "10")]
    #[arg(value_parser = value_parser!(u32).range(PULSE_PERIOD.as_secs().cast_signed() + 1..))]
    hang_timeout: u32,

    /// The same, before the VM's first sign of life
    #[arg(long, value_name = "SECONDS", default_value = "120")]
    #[arg(value_parser = value_parser!(u32).range(1..))]
    boot_timeout: u32,

    /// QEMU 7.2 or later, with or without our device [default: qemu-system-devfile if it is
    /// installed, or qemu-system-x86_64]
    #[arg(long, value_name = "PROGRAM")]
    qemu: Option<PathBuf>,

    /// Add this to the kernel's command line; may be repeated
    #[arg(long, value_name = "ARG")]
    kernel_arg: Vec<String>,

    /// Give the engine in the VM this option, as in --engine-arg=--log-level=debug; may be repeated
    #[arg(long, value_name = "--OPTION[=VALUE]", allow_hyphen_values = true)]
    engine_arg: Vec<String>,

    /// Give the relay this argument, as in --relay-arg=--spec=my.spec; may be repeated
    #[arg(long, value_name = "ARG", allow_hyphen_values = true)]
    #[arg(requires = "socket_path")]
    relay_arg: Vec<String>,

    /// More arguments for QEMU
    #[arg(last = true, value_name = "QEMU-ARG")]
    qemu_args: Vec<String>,
}

impl Args {
    fn link_sockets(&self) -> Vec<PathBuf> {
        let unnamed = self.socket_path.iter().skip(self.link_socket.len());
        let defaults = unnamed.cloned().map(|mut path| {
            path.as_mut_os_string().push(".link");
            path
        });
        self.link_socket.iter().cloned().chain(defaults).collect()
    }
}

/// Checks all that can be known before a VM starts, and returns the engine's `--device` values.
fn check(args: &Args, image: &Image) -> Result<Vec<String>> {
    let (name, version) = (args.image.display(), &image.manifest.version);
    if version != env!("CARGO_PKG_VERSION") {
        log::warn!("{name}: holds version {version} of the daemon: build the image again");
    }
    image.check_memory(args.memory)?;
    ensure!(
        args.usb.is_empty() || image.manifest.usb,
        "--usb: {name} has no USB driver: build it with the device's module, or {USB_CONTROLLER}"
    );

    let root = Path::new("/");
    for address in &args.pci {
        address.check(root)?;
    }
    if !args.pci.is_empty() {
        pci::check_lockable(args.memory)?;
    }
    let mut devices = args.device.clone();
    for choice in &args.usb {
        choice.check(root)?;
        if args.device.is_empty() && args.nic.is_empty() {
            devices.push(choice.selector(root)?);
        }
    }
    let tap = |name: &String| format!("{}{}", tap::PREFIX, nic::tap_name(name));
    devices.extend(args.nic.iter().map(tap));
    ensure!(
        !devices.is_empty(),
        "nothing to forward: give --device with a node's path in the VM, such as /dev/video0"
    );
    Ok(devices)
}

// The runtime has one thread, since a child's parent-death signal is tied to the thread that
// started it.
#[tokio::main(flavor = "current_thread")]
pub async fn run(args: &Args) -> Result<()> {
    let image = Image::open(&args.image)?;
    let devices = check(args, &image)?;
    let mut watchdog = Watchdog {
        qemu: Qemu::new(args, &image, &devices)?,
        console: Console::new(args.console_log.as_deref())?,
        boot_timeout: Duration::from_secs(args.boot_timeout.into()),
        hang_timeout: Duration::from_secs(args.hang_timeout.into()),
        running: None,
    };
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;

    let classes = classes::of(&image.manifest, &devices);
    let mut relay = Relay::start(args, &classes, &input::seen(args))?;
    let serve = async {
        relay.wait_until_ready().await?;
        tokio::select! {
            error = relay.failure() => Err(error),
            error = watchdog.keep_running() => Err(error),
        }
    };
    let result = tokio::select! {
        biased;
        _ = terminate.recv() => Ok(()),
        _ = interrupt.recv() => Ok(()),
        result = serve => result,
    };
    // Stop the VM first, because QEMU waits for the relay while it stops the link.
    watchdog.stop().await;
    relay.stop().await;
    result
}
