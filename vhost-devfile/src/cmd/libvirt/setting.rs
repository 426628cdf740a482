// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The settings of a domain that `attach` may have to change, and `detach` restores.

use anyhow::Result;
use roxmltree::Node;

use super::xml;
use super::xml::{Edit, Name, Xml, plain};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Setting {
    Emulator,
    MemorySource,
    MemoryAccess,
}

impl Setting {
    const ALL: [Self; 3] = [Self::Emulator, Self::MemorySource, Self::MemoryAccess];

    /// The setting's name in our metadata.
    pub fn name(self) -> &'static str {
        match self {
            Self::Emulator => "emulator",
            Self::MemorySource => "memory-source",
            Self::MemoryAccess => "memory-access",
        }
    }

    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|setting| setting.name() == name)
    }

    /// The element's path, and the attribute that holds the value. With `None`, the element's text
    /// is the value.
    fn place(self) -> ([Name; 2], Option<&'static str>) {
        match self {
            Self::Emulator => ([plain("devices"), plain("emulator")], None),
            Self::MemorySource => ([plain("memoryBacking"), plain("source")], Some("type")),
            Self::MemoryAccess => ([plain("memoryBacking"), plain("access")], Some("mode")),
        }
    }

    pub fn get(self, xml: &Xml) -> Result<Option<String>> {
        let (path, attribute) = self.place();
        let value = |element: Node| match attribute {
            Some(attribute) => element.attribute(attribute).map(str::to_owned),
            None => element.text().map(str::to_owned),
        };
        xml.read(|top| Ok(xml::find(top, &path).and_then(value)))
    }

    pub fn set(self, xml: &mut Xml, value: &str) -> Result<()> {
        let (path @ [(_, parent), (_, name)], attribute) = self.place();
        let value = xml::escape(value);
        let whole = match attribute {
            Some(attribute) => format!("<{name} {attribute}='{value}'/>"),
            None => format!("<{name}>{value}</{name}>"),
        };
        let edit = xml.read(|top| {
            Ok(xml::find(top, &path).map(|element| {
                match attribute.and_then(|attribute| element.attribute_node(attribute)) {
                    Some(attribute) => Edit(attribute.range_value(), value),
                    None => Edit(element.range(), whole.clone()),
                }
            }))
        })?;
        if let Some(edit) = edit {
            return xml.edit(|_| Ok(vec![edit]));
        }
        xml.ensure(&path[..1], parent, "")?;
        xml.append(&path[..1], &whole)
    }

    pub fn unset(self, xml: &mut Xml) -> Result<()> {
        let (path, _) = self.place();
        xml.edit(|top| Ok(Vec::from_iter(xml::find(top, &path).map(Edit::remove))))?;
        xml.prune(&path[..1])
    }
}
