// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! `vhost-devfile list`: lists this machine's nodes from sysfs. It opens no node, because opening
//! alone resets some devices.

use std::cmp::Ordering;
use std::fs;
use std::io::{self, Write};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::anyhow;
use devfile_base::sandbox;
use devfile_class::disk;
use devfile_control::spec_registry::SpecRegistry;
use devfile_node::{Description, Origin, identity};
use nix::fcntl::{AT_FDCWD, AtFlags};
use nix::unistd::{AccessFlags, faccessat};
use serde::Serialize;

use super::output;
use super::output::LEFT;
use crate::supervisor::inventory::sysfs::{ancestor_with, attribute, needs_own_path, uevent_value};
use crate::supervisor::specs;

/// The sysfs files that may hold a device's name, relative to its node's directory.
const LABELS: [&str; 3] = ["name", "device/name", "device/model"];

#[derive(clap::Args)]
pub struct Args {
    /// Leave out the nodes that no spec covers
    #[arg(long)]
    covered: bool,

    /// Try this spec too, as the daemon would; may be repeated
    #[arg(long, value_name = "[PATH=]SPEC")]
    spec: Vec<String>,

    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Access {
    ReadWrite,
    Read,
    Write,
    Denied,
    /// /dev lacks the node, as in a container.
    Absent,
}

impl Access {
    /// The access that a worker would have, which has no capabilities.
    pub fn of(node: &Description) -> Self {
        let number = libc::makedev(node.major, node.minor);
        let is_it = |found: fs::Metadata| {
            found.file_type().is_block_device() == node.is_block() && found.rdev() == number
        };
        let may = |mode| {
            let access = || faccessat(AT_FDCWD, &node.path, mode, AtFlags::AT_EACCESS);
            sandbox::without_capabilities(access).is_ok()
        };
        match (may(AccessFlags::R_OK), may(AccessFlags::W_OK)) {
            _ if !fs::metadata(&node.path).is_ok_and(is_it) => Self::Absent,
            (true, true) => Self::ReadWrite,
            (true, false) => Self::Read,
            (false, true) => Self::Write,
            (false, false) => Self::Denied,
        }
    }

    fn word(self) -> &'static str {
        match self {
            Self::ReadWrite => "read-write",
            Self::Read => "read",
            Self::Write => "write",
            Self::Denied => "denied",
            Self::Absent => "absent",
        }
    }
}

#[derive(Serialize)]
pub struct ListedNode {
    pub path: PathBuf,
    /// The kernel's subsystem.
    class: String,
    pub spec: Option<String>,
    pub access: Access,
    /// The node leads to a disk that this machine is using.
    in_use: bool,
    major: u32,
    minor: u32,
    /// The `usb:` selector for `--device` that matches the node.
    usb: Option<String>,
    label: Option<String>,
}

fn last_component(path: io::Result<PathBuf>) -> Option<String> {
    Some(path.ok()?.file_name()?.to_str()?.into())
}

fn label(directory: &Path) -> Option<String> {
    let usb_product = || {
        let directory = fs::canonicalize(directory).ok()?;
        attribute(ancestor_with(&directory, "idVendor")?, "product")
    };
    let own = LABELS.iter().find_map(|file| attribute(directory, file));
    own.or_else(|| uevent_value(&directory.join("device"), "HID_NAME"))
        .or_else(usb_product)
}

impl ListedNode {
    /// `None` if the device has gone, or has no name in /dev.
    fn read(directory: &Path, spec_registry: &SpecRegistry) -> Option<Self> {
        let (major, minor) = directory.file_name()?.to_str()?.split_once(':')?;
        let node = Description {
            path: Path::new("/dev").join(uevent_value(directory, "DEVNAME")?),
            // Not `Origin::Path`: a single --spec would then cover every node.
            origin: Origin::Usb,
            is_raw_input: false,
            required_class: None,
            name: last_component(fs::read_link(directory))?,
            subsystem: last_component(fs::read_link(directory.join("subsystem")))?,
            major: major.parse().ok()?,
            minor: minor.parse().ok()?,
        };
        // A `usb:` selector matches neither a raw usbfs node nor storage.
        let ids = identity::usb_ids(directory);
        let ids = ids.filter(|_| node.subsystem != "usb" && !needs_own_path(&node));
        let usb = ids.map(|ids| {
            let serial = ids.serial.map(|serial| format!(":{serial}"));
            let serial = serial.unwrap_or_default();
            format!("usb:{:04x}:{:04x}{serial}", ids.vendor, ids.product)
        });
        let spec = spec_registry
            .fitting(&node)
            .map(|id| &spec_registry.specs()[id]);
        Some(Self {
            spec: spec.map(|spec| spec.table().name().into()),
            in_use: disk::leads_to_disk_in_use(&node),
            access: Access::of(&node),
            path: node.path,
            class: node.subsystem,
            major: node.major,
            minor: node.minor,
            usb,
            label: label(directory),
        })
    }

    /// Whether `selector` names this node's USB device, with or without the serial number.
    pub fn belongs_to(&self, selector: &str) -> bool {
        let Some(usb) = &self.usb else { return false };
        let mut fields = usb.splitn(4, ':').zip(selector.splitn(4, ':')).enumerate();
        selector.len() <= usb.len()
            && fields.all(|(index, (own, wanted))| match index {
                1 | 2 => own.eq_ignore_ascii_case(wanted),
                _ => own == wanted,
            })
    }

    /// Sorts the nodes that a spec covers first, then by class and device number.
    fn order(&self, other: &Self) -> Ordering {
        let [own, other] =
            [self, other].map(|it| (it.spec.is_none(), &it.class, it.major, it.minor));
        own.cmp(&other)
    }

    fn row(&self) -> [String; 5] {
        let device = Vec::from_iter(self.usb.iter().chain(&self.label).map(String::as_str));
        [
            printable(&self.path.to_string_lossy()),
            self.class.clone(),
            self.spec.clone().unwrap_or("-".into()),
            if self.in_use {
                "in use".into()
            } else {
                self.access.word().into()
            },
            printable(&device.join(" ")),
        ]
    }
}

/// Replaces control characters. A device chooses its own name, and must not be able to control the
/// terminal.
fn printable(text: &str) -> String {
    text.replace(char::is_control, "?")
}

pub fn nodes(spec_registry: &SpecRegistry) -> anyhow::Result<Vec<ListedNode>> {
    nodes_in(Path::new("/sys/dev/char"), spec_registry)
}

/// Disks are not part of [`nodes`], which `doctor` uses: most are this machine's own, and it must
/// not advise anyone to widen their permissions.
fn disks(spec_registry: &SpecRegistry) -> Vec<ListedNode> {
    nodes_in(Path::new("/sys/dev/block"), spec_registry).unwrap_or_default()
}

fn nodes_in(directory: &Path, spec_registry: &SpecRegistry) -> anyhow::Result<Vec<ListedNode>> {
    let entries = fs::read_dir(directory)
        .map_err(|error| anyhow!("{}: {error}: mount sysfs", directory.display()))?;
    let read = |entry: fs::DirEntry| ListedNode::read(&entry.path(), spec_registry);
    let mut nodes: Vec<_> = entries.flatten().filter_map(read).collect();
    nodes.sort_by(ListedNode::order);
    Ok(nodes)
}

fn write(out: &mut dyn Write, nodes: &[ListedNode]) -> io::Result<()> {
    let columns = ["NODE", "CLASS", "SPEC", "ACCESS", "DEVICE"].map(|title| (title, LEFT));
    output::write_table(out, columns, nodes.iter().map(ListedNode::row))
}

pub fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let spec_registry = specs::load(&args.spec, &[])?;
    let mut nodes = nodes(&spec_registry)?;
    nodes.extend(disks(&spec_registry));
    nodes.sort_by(ListedNode::order);
    nodes.retain(|node| node.spec.is_some() || !args.covered);
    output::print(|out| match args.json {
        true => output::write_json(out, &nodes),
        false => write(out, &nodes),
    })?;
    Ok(ExitCode::SUCCESS)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn covered_nodes_come_first_and_labels_are_tamed() {
        let sysfs = tempfile::tempdir().unwrap();
        let by_number = sysfs.path().join("char");
        fs::create_dir(&by_number).unwrap();
        let devices = [
            ("4001:0", "odd", "misc", "Odd"),
            ("4002:10", "video10", "video4linux", "Tenth"),
            ("4002:2", "video2", "video4linux", "Cam\x1b[2J\n"),
        ];
        for (number, name, class, label) in devices {
            let device = sysfs.path().join(name);
            fs::create_dir(&device).unwrap();
            fs::write(device.join("uevent"), format!("DEVNAME={name}\n")).unwrap();
            fs::write(device.join("name"), label).unwrap();
            symlink(format!("../class/{class}"), device.join("subsystem")).unwrap();
            symlink(&device, by_number.join(number)).unwrap();
        }
        let spec_registry = specs::load(&["stream".into()], &[]).unwrap();
        let mut text = Vec::new();
        write(&mut text, &nodes_in(&by_number, &spec_registry).unwrap()).unwrap();
        assert_eq!(
            String::from_utf8(text).unwrap(),
            "NODE          CLASS        SPEC  ACCESS  DEVICE\n\
             /dev/video2   video4linux  v4l2  absent  Cam?[2J\n\
             /dev/video10  video4linux  v4l2  absent  Tenth\n\
             /dev/odd      misc         -     absent  Odd\n"
        );
    }
}
