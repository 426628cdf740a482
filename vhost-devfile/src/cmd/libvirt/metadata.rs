// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Reads and writes our element under a domain's `<metadata>`.
//!
//! Users' domains store this element, so the meaning of a version never changes, and every later
//! release must read it. Anything that an earlier release would misread needs a new version.

use anyhow::{Context, Result, bail, ensure};
use roxmltree::{Attribute, Node};

use super::group::{self, DriverVm, Group};
use super::setting::Setting;
use super::xml::{Edit, Name, Xml, plain};
use super::{domain, xml};

pub const NAMESPACE: &str = "urn:virtio-devfile:libvirt";
/// Version 2 adds the attribute `record`, and version 3 the element `group`.
const VERSION: u32 = 3;
const PATH: [Name; 2] = [plain("metadata"), (Some(NAMESPACE), "forward")];

#[derive(Clone, Debug, PartialEq)]
pub enum Entry {
    Device {
        path: String,
        spec: Option<String>,
        /// Identifies the device that was at the path when it was attached.
        record: Option<String>,
    },
    /// One more word for the daemon's command line.
    Argument(String),
    Group(Group),
    /// The first release wrote this. It has no effect, and `attach` removes it.
    UnpatchedQemu,
    /// A setting that `attach` changed, and that `detach` must restore.
    Changed {
        setting: Setting,
        from: Option<String>,
        to: String,
    },
}

impl Entry {
    pub fn is_device(&self) -> bool {
        matches!(self, Self::Device { .. })
    }

    /// Whether this is a setting of the daemon of `group`, or with `None` of the domain's own.
    pub fn is_for(&self, group: Option<&str>) -> bool {
        match self {
            Self::Device { .. } | Self::Argument(_) => group.is_none(),
            Self::Group(it) => group == Some(&it.name),
            Self::UnpatchedQemu | Self::Changed { .. } => false,
        }
    }

    fn parse(element: Node) -> Result<Self> {
        let optional = |name: &str| element.attribute(name).map(str::to_owned);
        let required = |name| optional(name).with_context(|| format!("it lacks \"{name}\""));
        let entry = match element.tag_name().name() {
            "device" => Self::Device {
                path: required("path")?,
                spec: optional("spec"),
                record: optional("record"),
            },
            "argument" => Self::Argument(required("value")?),
            "group" => Self::Group(Group {
                name: group::parse_name(&required("name")?)?,
                domains: (required("domains")?.split_whitespace())
                    .map(domain::parse_uuid)
                    .collect::<Result<_>>()?,
                driver_vm: match optional("driver-vm") {
                    Some(image) => Some(DriverVm {
                        image,
                        user: required("user")?,
                    }),
                    None => None,
                },
                entries: (element.children().filter(Node::is_element))
                    .map(Self::parse_in_group)
                    .collect::<Result<_>>()?,
            }),
            "unpatched-qemu" => Self::UnpatchedQemu,
            "changed" => Self::Changed {
                setting: Setting::named(&required("setting")?).context("unknown setting")?,
                from: optional("from"),
                to: required("to")?,
            },
            _ => bail!("unknown element: write device, argument or group"),
        };
        let (_, known) = entry.parts();
        for name in element.attributes().map(|attribute| attribute.name()) {
            let is_known = known.iter().any(|(known, _)| *known == name);
            ensure!(is_known, "unknown attribute \"{name}\": remove it");
        }
        Ok(entry)
    }

    fn parse_in_group(element: Node) -> Result<Self> {
        let is_allowed = matches!(element.tag_name().name(), "device" | "argument");
        ensure!(is_allowed, "a group holds only device and argument");
        Self::parse(element)
    }

    /// The element's name and attributes.
    fn parts(&self) -> (&'static str, Vec<(&'static str, Option<String>)>) {
        match self.clone() {
            Self::Device { path, spec, record } => (
                "device",
                vec![("path", Some(path)), ("spec", spec), ("record", record)],
            ),
            Self::Argument(value) => ("argument", vec![("value", Some(value))]),
            Self::Group(group) => {
                let (image, user) = group.driver_vm.map(|it| (it.image, it.user)).unzip();
                let attributes = vec![
                    ("name", Some(group.name)),
                    ("domains", Some(group.domains.join(" "))),
                    ("driver-vm", image),
                    ("user", user),
                ];
                ("group", attributes)
            }
            Self::UnpatchedQemu => ("unpatched-qemu", Vec::new()),
            Self::Changed { setting, from, to } => (
                "changed",
                vec![
                    ("setting", Some(setting.name().into())),
                    ("from", from),
                    ("to", Some(to)),
                ],
            ),
        }
    }

    /// Each element's name gets `prefix`.
    fn to_xml(&self, prefix: &str) -> String {
        let (name, attributes) = self.parts();
        let attributes: String = attributes
            .into_iter()
            .filter_map(|(name, value)| Some(format!(" {name}=\"{}\"", xml::escape(&value?))))
            .collect();
        let Self::Group(group) = self else {
            return format!("<{prefix}{name}{attributes}/>");
        };
        let line = |entry: &Entry| format!("  {}\n", entry.to_xml(prefix));
        let children = String::from_iter(group.entries.iter().map(line));
        format!("<{prefix}{name}{attributes}>\n{children}</{prefix}{name}>")
    }

    /// The first version that has this entry.
    fn version(&self) -> u32 {
        match self {
            Self::Group(_) => 3,
            Self::Device { record, .. } if record.is_some() => 2,
            _ => 1,
        }
    }
}

/// The lowest version that suffices, so that an earlier release can still read the domain.
fn version_for(entries: &[Entry]) -> u32 {
    entries.iter().map(Entry::version).max().unwrap_or(1)
}

pub fn groups(entries: &[Entry]) -> impl Iterator<Item = &Group> {
    entries.iter().filter_map(|entry| match entry {
        Entry::Group(group) => Some(group),
        _ => None,
    })
}

pub fn group<'a>(entries: &'a [Entry], name: &str) -> Option<&'a Group> {
    groups(entries).find(|group| group.name == name)
}

/// The daemons that `entries` ask for: each group's by its name, and the domain's own as `None`.
pub fn daemons(entries: &[Entry]) -> Vec<Option<String>> {
    let own = entries.iter().any(Entry::is_device).then_some(None);
    let names = groups(entries).map(|group| Some(group.name.clone()));
    own.into_iter().chain(names).collect()
}

fn entries<'a, 't>(top: Node<'a, 't>) -> Result<Vec<(Entry, Node<'a, 't>)>> {
    let Some(ours) = xml::find(top, &PATH) else {
        return Ok(Vec::new());
    };
    let version = ours
        .attribute("version")
        .and_then(|v| v.parse::<u32>().ok());
    match version {
        Some(1..=VERSION) => {}
        Some(later) if later > VERSION => bail!(
            "the domain's <forward> has version {later}, and this release reads up to \
             {VERSION}: upgrade vhost-devfile"
        ),
        _ => bail!("the domain's <forward> has no valid version: write version=\"{VERSION}\""),
    }
    let parse = |element: Node<'a, 't>| {
        let source = &top.document().input_text()[element.range()];
        let entry = Entry::parse(element).with_context(|| source.to_owned())?;
        Ok((entry, element))
    };
    ours.children()
        .filter(Node::is_element)
        .map(parse)
        .collect()
}

pub fn read(xml: &Xml) -> Result<Vec<Entry>> {
    xml.read(|top| Ok(entries(top)?.into_iter().map(|(entry, _)| entry).collect()))
}

/// Adds and removes only the entries that differ, so that the user's comments among them stay.
pub fn write(xml: &mut Xml, wanted: &[Entry]) -> Result<()> {
    xml.edit(|top| {
        let mut stale = entries(top)?;
        stale.retain(|(entry, _)| !wanted.contains(entry));
        Ok(stale.iter().map(|(_, node)| Edit::remove(*node)).collect())
    })?;
    let version = version_for(wanted);
    xml.edit(|top| {
        let old = xml::find(top, &PATH).and_then(|ours| ours.attribute_node("version"));
        let old = old.filter(|it| it.value().parse().is_ok_and(|old: u32| old < version));
        let raise = |old: Attribute| Edit(old.range_value(), version.to_string());
        Ok(old.map(raise).into_iter().collect())
    })?;
    for entry in wanted {
        if read(xml)?.contains(entry) {
            continue;
        }
        xml.ensure(&PATH[..1], "metadata", "")?;
        let attributes = format!(" xmlns:devfile=\"{NAMESPACE}\" version=\"{version}\"");
        xml.ensure(&PATH, "devfile:forward", &attributes)?;
        xml.edit(|top| {
            let append = |ours| Edit::append(ours, &entry.to_xml(&xml::qualified(ours, "")));
            Ok(xml::find(top, &PATH).map(append).into_iter().collect())
        })?;
    }
    if xml.has(&PATH)? {
        xml.prune(&PATH)?;
        xml.prune(&PATH[..1])?;
    }
    Ok(())
}

/// Our whole element as `virsh metadata` takes it, which adds the namespace.
pub fn element(entries: &[Entry]) -> String {
    let children = String::from_iter(entries.iter().map(|entry| entry.to_xml("")));
    let version = version_for(entries);
    format!("<forward version=\"{version}\">{children}</forward>")
}

/// The arguments of a daemon on the host, except for its sockets.
pub fn daemon_args(entries: &[Entry]) -> Vec<String> {
    // A domain must be able to start while its devices are unplugged.
    let mut args = vec!["--hotplug".to_owned()];
    for entry in entries {
        match entry {
            Entry::Device { path, spec, record } => {
                args.push(format!("--device={path}"));
                args.extend(spec.iter().map(|spec| format!("--spec={path}={spec}")));
                args.extend(record.iter().map(|it| format!("--record={path}={it}")));
            }
            Entry::Argument(value) => args.push(value.clone()),
            Entry::Group(_) | Entry::UnpatchedQemu | Entry::Changed { .. } => {}
        }
    }
    args
}
