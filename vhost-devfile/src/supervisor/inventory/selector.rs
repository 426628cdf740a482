// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Selectors: the parsed values of `--device`.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, anyhow, bail, ensure};
use devfile_node::identity::UsbIds;
use devfile_node::{Error, Node, last_component};
use devfile_protocol::MAX_NODES;

use super::directory_watcher::WatchSet;
use super::path_tracker::PathTracker;
use super::record::Records;

#[derive(Clone, Debug, PartialEq)]
pub enum Selector {
    Path(PathBuf),
    Usb(UsbSelector),
    /// A form that a class defines, such as `tap:NAME`. The text includes the prefix.
    Named(String),
}

#[derive(Clone, Debug, PartialEq)]
pub struct UsbSelector {
    /// The selector as the user wrote it.
    pub text: PathBuf,
    vendor: u16,
    product: u16,
    serial: Option<String>,
}

/// Parses a vendor or product id, which has exactly four hex digits.
pub fn usb_id(text: &str) -> Option<u16> {
    let is_id = text.len() == 4 && text.bytes().all(|byte| byte.is_ascii_hexdigit());
    u16::from_str_radix(text, 16).ok().filter(|_| is_id)
}

impl UsbSelector {
    fn parse(text: &Path) -> Option<Self> {
        let mut fields = text.to_str()?.splitn(4, ':').skip(1);
        let (vendor, product) = (usb_id(fields.next()?)?, usb_id(fields.next()?)?);
        let serial = fields.next();
        (serial != Some("")).then(|| Self {
            text: text.into(),
            vendor,
            product,
            serial: serial.map(str::to_owned),
        })
    }

    pub fn matches(&self, ids: &UsbIds) -> bool {
        (self.vendor, self.product) == (ids.vendor, ids.product)
            && (self.serial.is_none() || self.serial == ids.serial)
    }
}

impl Selector {
    fn parse(path: &Path) -> anyhow::Result<Self> {
        let Some(text) = path.to_str() else {
            let path = path.display();
            bail!("--device {path}: the path is not UTF-8: name a symbolic link to it");
        };
        if let Some((selector, name)) = devfile_class::selector(text) {
            (selector.check)(name).map_err(|why| anyhow!("--device {text}: {why}"))?;
            return Ok(Self::Named(text.into()));
        }
        if !text.starts_with("usb:") {
            return Ok(Self::Path(text.into()));
        }
        UsbSelector::parse(path).map(Self::Usb).with_context(|| {
            format!(
                "--device {text}: not a USB device's ids: write usb:VVVV:PPPP or \
                 usb:VVVV:PPPP:SERIAL, with four hex digits each, as lsusb shows them"
            )
        })
    }

    pub(super) fn is_wildcard(&self) -> bool {
        matches!(self, Self::Usb(usb) if usb.serial.is_none())
    }

    /// Whether the selector names a device by what or where it is, and not by the kernel's name.
    pub(super) fn is_lasting(&self) -> bool {
        match self {
            Self::Path(path) => {
                let directory = path.parent().map(last_component);
                directory.is_some_and(|name| name.starts_with("by-"))
            }
            Self::Usb(_) => true,
            Self::Named(_) => false,
        }
    }
}

impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Path(text) | Self::Usb(UsbSelector { text, .. }) => text.display().fmt(f),
            Self::Named(text) => text.fmt(f),
        }
    }
}

/// Finds the node of a [`Selector::Named`].
pub(super) fn find_named(text: &str) -> Result<Arc<Node>, Error> {
    let (selector, name) = devfile_class::selector(text).ok_or(Error::Missing(text.into()))?;
    (selector.find)(name).map(Arc::new)
}

/// The checked `--device` options.
pub struct Devices {
    pub(super) selectors: Vec<Selector>,
    pub(super) tracker: PathTracker,
}

impl Devices {
    /// Also returns the nodes that the paths lead to now. Unless `may_wait` is set, a missing or
    /// inaccessible node is an error.
    pub fn check(
        texts: &[PathBuf],
        may_wait: bool,
        records: Records,
    ) -> anyhow::Result<(Self, Vec<Arc<Node>>)> {
        ensure!(
            texts.len() <= MAX_NODES,
            "--device: one daemon serves at most {MAX_NODES} nodes"
        );
        let selectors = texts.iter().map(|text| Selector::parse(text));
        let selectors = selectors.collect::<Result<Vec<_>, _>>()?;
        let mut tracker = PathTracker::new(records);
        let mut nodes = Vec::new();
        for (index, selector) in selectors.iter().enumerate() {
            let found = match selector {
                Selector::Path(path) => tracker.find(index, path, &mut WatchSet::default()),
                Selector::Named(text) => find_named(text),
                Selector::Usb(_) => continue,
            };
            match found.and_then(|node| devfile_class::check_access(&node).map(|()| node)) {
                Ok(node) => nodes.push(node),
                Err(Error::Missing(_) | Error::NotInGroup(..) | Error::Denied(_)) if may_wait => {}
                // Not an error: the guest still gets its other devices, and this one when it is
                // plugged in.
                Err(Error::NotAsRecorded(..)) => {}
                Err(error) => return Err(error.into()),
            }
        }
        Ok((Self { selectors, tracker }, nodes))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn selects(text: &str, product: u16, serial: Option<&str>) -> bool {
        let ids = UsbIds {
            vendor: 0x0403,
            product,
            serial: serial.map(str::to_owned),
        };
        UsbSelector::parse(text.as_ref()).unwrap().matches(&ids)
    }

    #[test]
    fn a_serial_number_narrows_the_choice() {
        assert!(selects("usb:0403:6A01", 0x6a01, None));
        assert!(selects("usb:0403:6a01", 0x6a01, Some("x")));
        assert!(selects("usb:0403:6a01:1-0:a", 0x6a01, Some("1-0:a")));
        assert!(!selects("usb:0403:6a01", 0x6a02, None));
        assert!(!selects("usb:0403:6a01:x", 0x6a01, None));
        assert!(!selects("usb:0403:6a01:x", 0x6a01, Some("xy")));
    }

    #[test]
    fn malformed_ids_are_not_taken_for_a_path() {
        for text in [
            "usb:",
            "usb:0403",
            "usb:403:6001",
            "usb:+403:6001",
            "usb:0403:6001:",
            "tap:",
            "tap:../lo",
            "tap:sixteen-letters-",
        ] {
            assert!(Selector::parse(text.as_ref()).is_err(), "{text}");
        }
        let path = Path::new("./usb:1");
        assert_eq!(Selector::parse(path).unwrap(), Selector::Path(path.into()));
    }
}
