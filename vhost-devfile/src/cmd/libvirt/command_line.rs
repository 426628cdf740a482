// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Edits the four arguments that we add to a domain's `<qemu:commandline>` for each of its daemons:
//! `-chardev` and `-device`, each with its value.
//!
//! libvirt has an element for a vhost-user disk, but refuses internal snapshots of a domain that
//! has one. So that serves only for [hot-plugging](super::disk).

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use itertools::Itertools;
use roxmltree::Node;

use super::xml::{Edit, Name, Xml, plain};
use super::{group, xml};
use crate::cmd::qemu::{self, FrontEnd};

const NAMESPACE: &str = "http://libvirt.org/schemas/domain/qemu/1.0";
const PATH: [Name; 1] = [(Some(NAMESPACE), "commandline")];

// These ids distinguish our arguments from the user's. Stored domains have them, so they must not
// change. For a group, a dot and its name follow.
const CHARDEV_ID: &str = "virtio-devfile-socket";
const DEVICE_ID: &str = "virtio-devfile";

fn id(base: &str, group: Option<&str>) -> String {
    group.map_or(base.into(), |name| format!("{base}.{name}"))
}

/// Splits a list of QEMU options, in which two commas stand for a literal one.
fn options(list: &str) -> Vec<String> {
    let list = list.replace(",,", "\0");
    list.split(',').map(|s| s.replace('\0', ",")).collect()
}

fn value<'a>(word: Node<'a, '_>) -> &'a str {
    word.attribute("value").unwrap_or_default()
}

/// One of our options, with its value.
struct Argument<'a, 't> {
    words: [Node<'a, 't>; 2],
    group: Option<String>,
}

impl<'a, 't> Argument<'a, 't> {
    fn parse(words: [Node<'a, 't>; 2]) -> Option<Self> {
        let base = match value(words[0]) {
            "-chardev" => CHARDEV_ID,
            "-device" => DEVICE_ID,
            _ => return None,
        };
        let mut argument = Self { words, group: None };
        argument.group = match argument.property("id")?.strip_prefix(base)? {
            "" => None,
            rest => Some(group::parse_name(rest.strip_prefix('.')?).ok()?),
        };
        Some(argument)
    }

    fn property(&self, name: &str) -> Option<String> {
        let options = options(value(self.words[1]));
        let mut pairs = options.iter().filter_map(|option| option.split_once('='));
        pairs.find(|pair| pair.0 == name).map(|pair| pair.1.into())
    }

    fn is_for(&self, group: Option<&str>) -> bool {
        self.group.as_deref() == group
    }
}

fn ours<'a, 't>(top: Node<'a, 't>) -> Vec<Argument<'a, 't>> {
    let words =
        xml::children(top, PATH[0]).flat_map(|line| xml::children(line, (Some(NAMESPACE), "arg")));
    let pairs = words.tuple_windows();
    pairs
        .filter_map(|(option, value)| Argument::parse([option, value]))
        .collect()
}

fn words_for<'a, 't>(top: Node<'a, 't>, group: Option<&str>) -> Vec<Node<'a, 't>> {
    let arguments = ours(top).into_iter().filter(|it| it.is_for(group));
    arguments.flat_map(|it| it.words).collect()
}

/// The sockets that QEMU will connect to, each with its group.
pub fn sockets(xml: &Xml) -> Result<Vec<(Option<String>, PathBuf)>> {
    let socket = |it: Argument| Some((it.group.clone(), it.property("path")?.into()));
    xml.read(|top| Ok(ours(top).into_iter().filter_map(socket).collect()))
}

/// The types of our QEMU devices.
pub fn drivers(xml: &Xml) -> Result<Vec<String>> {
    xml.read(|top| {
        let devices = ours(top)
            .into_iter()
            .filter(|it| value(it.words[0]) == "-device");
        let driver = |it: Argument| options(value(it.words[1])).into_iter().next();
        Ok(devices.filter_map(driver).collect())
    })
}

/// Whether the first release has given the domain a type of device that no daemon serves any more.
pub fn is_outdated(xml: &Xml) -> Result<bool> {
    let is_served = |driver: &String| driver == qemu::DISK || driver.starts_with(DEVICE_ID);
    Ok(!drivers(xml)?.iter().all(is_served))
}

pub fn machine(xml: &Xml) -> Result<Option<String>> {
    xml.read(|top| {
        let os = xml::find(top, &[plain("os"), plain("type")]);
        Ok(os.and_then(|os| os.attribute("machine")).map(str::to_owned))
    })
}

/// Chooses a PCI address that libvirt will not assign to another device. libvirt assigns only empty
/// slots, from the lowest up. On q35, use a spare function of the chipset's slot. On pc, ACPI
/// misroutes that slot's legacy interrupt, so use one of the last slots. A device that has
/// such an address keeps it, so that the guest sees no change.
fn address(xml: &Xml, group: Option<&str>) -> Result<String> {
    let last_slots = [0x1f, 0x1e, 0x1d, 0x1c].map(|slot| (slot, 0));
    let (bus, places) = match machine(xml)?.as_deref().unwrap_or("pc") {
        name if name.contains("q35") => ("pcie.0", [7, 6, 5, 4].map(|function| (0x1f, function))),
        name if name.split('-').next() == Some("pc") => ("pci.0", last_slots),
        name if name.split('-').next() == Some("virt") => ("pcie.0", last_slots),
        name => bail!("the machine type {name} is not supported: use q35 or pc, or on Arm virt"),
    };
    let is_at = |(slot, function): (u32, u32), node: Node| {
        let number = |name| match node.attribute(name).unwrap_or("0") {
            text if text.starts_with("0x") => u32::from_str_radix(&text[2..], 16).ok(),
            text => text.parse().ok(),
        };
        node.has_tag_name("address")
            && node.attribute("type") == Some("pci")
            && ["bus", "slot", "function"].map(number) == [0, slot, function].map(Some)
    };
    let address = xml.read(|top| {
        let is_free = |place: &_| !top.descendants().any(|node| is_at(*place, node));
        let free = places.into_iter().filter(is_free);
        let mut free = Vec::from_iter(free.map(|(slot, function)| format!("{slot:#x}.{function}")));
        for argument in ours(top) {
            match argument.property("addr").filter(|it| free.contains(it)) {
                Some(address) if argument.is_for(group) => return Ok(address),
                Some(address) => free.retain(|it| *it != address),
                None => {}
            }
        }
        free.into_iter().next().context(
            "the last four addresses of PCI bus 0 are taken: move the device in slot 0x1f, or \
             use fewer groups",
        )
    })?;
    Ok(format!("bus={bus},addr={address}"))
}

/// Adds or replaces the QEMU device for one daemon.
pub fn set(xml: &mut Xml, group: Option<&str>, socket: &Path, front_end: FrontEnd) -> Result<()> {
    let (chardev_id, device_id) = (id(CHARDEV_ID, group), id(DEVICE_ID, group));
    let (path, reconnect) = (qemu::option_value(socket), front_end.reconnect_option());
    let chardev = format!("socket,id={chardev_id},path={path},{reconnect}");
    let (device, address) = (front_end.device(), address(xml, group)?);
    let device = format!("{device},id={device_id},chardev={chardev_id},{address}");
    write(xml, group, &["-chardev", &chardev, "-device", &device])
}

pub fn remove(xml: &mut Xml, group: Option<&str>) -> Result<()> {
    write(xml, group, &[])
}

/// Replaces one daemon's arguments with `wanted`, and leaves all others alone.
fn write(xml: &mut Xml, group: Option<&str>, wanted: &[&str]) -> Result<()> {
    if xml.read(|top| Ok(Vec::from_iter(words_for(top, group).into_iter().map(value)) == wanted))? {
        return Ok(());
    }
    xml.edit(|top| {
        Ok(words_for(top, group)
            .into_iter()
            .map(Edit::remove)
            .collect())
    })?;
    let attributes = format!(" xmlns:qemu='{NAMESPACE}'");
    xml.ensure(&PATH, "qemu:commandline", &attributes)?;
    xml.edit(|top| {
        let line = xml::find(top, &PATH).context("the domain has lost its command line")?;
        let name = xml::qualified(line, "arg");
        let element = |word: &&str| format!("<{name} value='{}'/>", xml::escape(word));
        let elements: Vec<_> = wanted.iter().map(element).collect();
        let edit = (!wanted.is_empty()).then(|| Edit::append(line, &elements.join("\n")));
        Ok(Vec::from_iter(edit))
    })?;
    xml.prune(&PATH)
}
