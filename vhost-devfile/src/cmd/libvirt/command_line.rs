// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Edits the four arguments that we add to a domain's `<qemu:commandline>`: `-chardev` and
//! `-device`, each with its value.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use devfile_protocol as wire;
use devfile_virtio::vhost::GENERIC_CONFIG;
use roxmltree::Node;

use super::xml;
use super::xml::{Edit, Name, Xml, plain};

const NAMESPACE: &str = "http://libvirt.org/schemas/domain/qemu/1.0";
const PATH: [Name; 1] = [(Some(NAMESPACE), "commandline")];

// These ids distinguish our arguments from the user's. Stored domains have them, so they must not
// change.
const CHARDEV_ID: &str = "id=virtio-devfile-socket";
const DEVICE_ID: &str = "id=virtio-devfile";

pub const OUR_DEVICE: &str = "virtio-devfile-pci";
pub const GENERIC_DEVICE: &str = "vhost-user-test-device-pci";

/// Splits a list of QEMU options, in which two commas stand for a literal one.
fn options(list: &str) -> Vec<String> {
    let list = list.replace(",,", "\0");
    list.split(',').map(|s| s.replace('\0', ",")).collect()
}

fn value<'a>(word: Node<'a, '_>) -> &'a str {
    word.attribute("value").unwrap_or_default()
}

fn ours<'a, 't>(top: Node<'a, 't>) -> Vec<Node<'a, 't>> {
    let words: Vec<_> = xml::children(top, PATH[0])
        .flat_map(|line| xml::children(line, (Some(NAMESPACE), "arg")))
        .collect();
    let is_ours = |pair: &&[Node]| {
        let id = match value(pair[0]) {
            "-chardev" => CHARDEV_ID,
            "-device" => DEVICE_ID,
            _ => return false,
        };
        options(value(pair[1])).iter().any(|option| option == id)
    };
    let pairs = words.windows(2).filter(is_ours);
    pairs.flatten().copied().collect()
}

/// The socket that QEMU will connect to.
pub fn socket(xml: &Xml) -> Result<Option<PathBuf>> {
    xml.read(|top| {
        let mut all = ours(top).into_iter().flat_map(|word| options(value(word)));
        Ok(all.find_map(|option| option.strip_prefix("path=").map(PathBuf::from)))
    })
}

pub fn machine(xml: &Xml) -> Result<Option<String>> {
    xml.read(|top| {
        let os = xml::find(top, &[plain("os"), plain("type")]);
        Ok(os.and_then(|os| os.attribute("machine")).map(str::to_owned))
    })
}

/// Chooses a PCI address that libvirt will not assign to another device. libvirt assigns only empty
/// slots, from the lowest up. On q35, use a spare function of the chipset's slot. On pc, ACPI
/// misroutes that slot's legacy interrupt, so use one of the last slots.
fn address(xml: &Xml) -> Result<String> {
    let (bus, places) = match machine(xml)?.as_deref().unwrap_or("pc") {
        name if name.contains("q35") => ("pcie.0", [7, 6, 5, 4].map(|function| (0x1f, function))),
        name if name.split('-').next() == Some("pc") => {
            ("pci.0", [0x1f, 0x1e, 0x1d, 0x1c].map(|slot| (slot, 0)))
        }
        name => bail!("the machine type {name} is not supported: use q35 or pc"),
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
    let (slot, function) = xml.read(|top| {
        let is_free = |place: &_| !top.descendants().any(|node| is_at(*place, node));
        let place = places.into_iter().find(is_free);
        place.context("the last addresses of PCI bus 0 are taken: move the device in slot 0x1f")
    })?;
    Ok(format!("bus={bus},addr={slot:#x}.{function}"))
}

pub fn words(xml: &Xml, socket: &Path, unpatched: bool) -> Result<Vec<String>> {
    let path = socket.to_string_lossy().replace(',', ",,");
    let mut chardev = format!("socket,{CHARDEV_ID},path={path}");
    let device = if unpatched {
        format!(
            "{GENERIC_DEVICE},virtio-id={},num_vqs={},vq_size=512,config_size={}",
            wire::BORROWED_ID,
            GENERIC_CONFIG.num_queues,
            size_of::<wire::Config>()
        )
    } else {
        chardev += ",reconnect-ms=500";
        OUR_DEVICE.into()
    };
    let backend = CHARDEV_ID.replace("id=", "chardev=");
    let device = format!("{device},{DEVICE_ID},{backend},{}", address(xml)?);
    Ok(vec!["-chardev".into(), chardev, "-device".into(), device])
}

/// Replaces our arguments with `wanted`, and leaves the user's alone.
pub fn write(xml: &mut Xml, wanted: &[String]) -> Result<()> {
    if xml.read(|top| Ok(ours(top).into_iter().map(value).eq(wanted)))? {
        return Ok(());
    }
    xml.edit(|top| Ok(ours(top).into_iter().map(Edit::remove).collect()))?;
    let attributes = format!(" xmlns:qemu='{NAMESPACE}'");
    xml.ensure(&PATH, "qemu:commandline", &attributes)?;
    xml.edit(|top| {
        let line = xml::find(top, &PATH).context("the domain has lost its command line")?;
        let name = xml::qualified(line, "arg");
        let element = |word: &String| format!("<{name} value='{}'/>", xml::escape(word));
        let elements: Vec<_> = wanted.iter().map(element).collect();
        let edit = (!wanted.is_empty()).then(|| Edit::append(line, &elements.join("\n")));
        Ok(Vec::from_iter(edit))
    })?;
    xml.prune(&PATH)
}
