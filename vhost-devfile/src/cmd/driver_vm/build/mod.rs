// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! `vhost-devfile driver-vm build`: makes an image from an installed kernel, the chosen modules and
//! their firmware, and this program.

mod archive;
mod modules;
mod program;
mod system;

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use self::archive::Archive;
use self::modules::{Index, Module, Selection};
use self::system::System;
use super::image::{Image, Manifest, USB_CONTROLLER};
use super::init;

const LINK_MODULE: &str = "virtio_devfile_link";

#[derive(clap::Args)]
pub struct Args {
    /// The directory to put the image in
    #[arg(value_name = "IMAGE")]
    image: PathBuf,

    /// A module's name or .ko file, and perhaps its parameters, as in 'vivid n_devs=2'. They load
    /// in this order, each after those that it needs
    #[arg(value_name = "MODULE")]
    modules: Vec<String>,

    /// Take the kernel, modules and firmware from the system in this directory
    #[arg(long, value_name = "DIR", default_value = "/")]
    root: PathBuf,

    /// The kernel's release [default: the running one, or the only one under --root]
    #[arg(long, value_name = "RELEASE")]
    release: Option<String>,

    /// The kernel of that release, if it is not in its usual place
    #[arg(long, value_name = "FILE")]
    kernel: Option<PathBuf>,

    /// Add firmware that no module declares, by its name or a pattern under /lib/firmware; may be
    /// repeated
    #[arg(long, value_name = "NAME")]
    firmware: Vec<String>,
}

pub fn run(args: &Args) -> Result<()> {
    let system = System::find(&args.root, args.release.as_deref())?;
    let index = Index::read(&system)?;
    let modules = select(&index, &args.modules, &system.release)?;
    let kernel = system.read_kernel(args.kernel.as_deref())?;

    let mut archive = Archive::default();
    for (_, place) in init::MOUNTS {
        archive.add_directory(Path::new(place.to_str()?));
    }
    archive.add_directory(Path::new(init::MODULES));
    archive.add_console();
    program::add(&mut archive)?;
    for (number, module) in modules.iter().enumerate() {
        let path = Path::new(init::MODULES).join(format!("{number:04}-{}.ko", module.name));
        archive.add_file(&path, &module.object)?;
        let parameters = path.with_extension(init::PARAMETERS_EXTENSION);
        archive.add_file(&parameters, module.parameters.as_bytes())?;
        let mut missing = Vec::new();
        for name in &module.firmware {
            if !system.add_firmware(&mut archive, name)? {
                missing.push(name);
            }
        }
        // Only a warning, because a module declares the firmware of every device that it can drive.
        if let Some(first) = missing.first() {
            log::warn!(
                "module {}: {} of its {} firmware files are not installed, such as {first}: \
                 install the one that your device needs, and build again",
                module.name,
                missing.len(),
                module.firmware.len()
            );
        }
    }
    for name in &args.firmware {
        ensure!(
            system.add_firmware(&mut archive, name)?,
            "--firmware {name}: no such file in {}: install the package that has it",
            system.firmware.display()
        );
    }
    let initramfs = archive.finish();

    let names: Vec<_> = modules.into_iter().map(|module| module.name).collect();
    let image = Image {
        directory: args.image.clone(),
        manifest: Manifest {
            version: env!("CARGO_PKG_VERSION").into(),
            release: system.release.clone(),
            usb: index.is_built_in(USB_CONTROLLER) || names.iter().any(|n| n == USB_CONTROLLER),
            modules: names,
            built_in: index.built_in_among(&args.modules),
        },
    };
    image.write(&kernel, &initramfs)?;
    log::info!(
        "{}: Linux {}, an initramfs of {} KiB, and the modules {}",
        args.image.display(),
        system.release,
        initramfs.len() >> 10,
        image.manifest.modules.join(" ")
    );
    Ok(())
}

/// The user's modules, and those that every driver VM needs.
fn select(index: &Index, requests: &[String], release: &str) -> Result<Vec<Module>> {
    let mut selection = Selection::new(index, requests)?;
    // Some kernels have the following modules built in.
    selection.add_if_known("virtio_pci")?;
    if selection.has("usbcore") {
        selection.add_if_known(USB_CONTROLLER)?;
    }
    selection.add_if_known(LINK_MODULE)?;
    ensure!(
        selection.has(LINK_MODULE),
        "Linux {release} has no module {LINK_MODULE}: install the guest driver for this kernel \
         and run depmod, or add the path of {LINK_MODULE}.ko to the list of modules"
    );
    Ok(selection.into_modules())
}
