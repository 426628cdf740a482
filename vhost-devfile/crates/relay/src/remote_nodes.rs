// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The relay's calls that greet an engine and list and bind its nodes. Each answer comes from the
//! driver VM, so its size is bounded and its contents are checked.

use anyhow::{Context, ensure};
use devfile_control::node_registry::{Binding, NodeProvider};
use devfile_ipc::arbiter::GuestPriority;
use devfile_node::{Description, NodeKey, Origin, is_valid_name};
use devfile_protocol::link::{self, OP_BIND, OP_DESCRIBE, OP_HELLO, OP_KIND, OP_WATCH};
use devfile_protocol::{self as wire, MAX_IDENTITY_SIZE, MAX_NODES};
use devfile_table::Table;
use devfile_virtio::Notify;
use nix::Result;
use nix::errno::Errno;
use zerocopy::{FromBytes, IntoBytes};

use crate::link::Link;

/// Exchanges the *greeting*, which is the `HELLO` that opens a session and its answer. It checks
/// the engine's version, and enables those of `features` that the engine has too.
pub fn greet(link: &Link, notify: Notify, features: u64) -> anyhow::Result<()> {
    let hello = link::Hello {
        version: wire::VERSION,
        notify: notify.to_wire(),
        features,
    };
    let reply = link.call(OP_HELLO, 0, hello.as_bytes(), size_of::<wire::Hello>())?;
    let hello = wire::Hello::read_from_bytes(&reply).ok();
    let hello = hello.context("malformed greeting")?;
    let version = hello.version;
    ensure!(
        version == wire::VERSION,
        "it speaks version {version}, not {}: update it",
        wire::VERSION
    );
    link.set_features(hello.features & features);
    Ok(())
}

pub(crate) fn send_priority(link: &Link, priority: GuestPriority) -> Result<()> {
    let priority = link::Seat {
        guest: priority.guest,
        weight: priority.weight,
        foreground: priority.foreground.into(),
    };
    match link.call(link::OP_SEAT, 0, priority.as_bytes(), 0) {
        // A timeout means that another guest's engine is slow to release a device. This engine is
        // not at fault.
        Ok(_) | Err(Errno::ETIMEDOUT) => Ok(()),
        Err(errno) => Err(errno),
    }
}

fn parse_description(raw: &link::Description) -> Option<Description> {
    Some(Description {
        path: wire::text(&raw.path)?.into(),
        origin: match raw.origin {
            link::ORIGIN_PATH => Origin::Path,
            link::ORIGIN_USB => Origin::Usb,
            link::ORIGIN_RELATED => Origin::Related,
            _ => return None,
        },
        name: wire::text(&raw.name)
            .filter(|name| is_valid_name(name))?
            .into(),
        subsystem: wire::text(&raw.subsystem)?.into(),
        major: raw.major,
        minor: raw.minor,
        is_raw_input: raw.flags & link::NODE_RAW_INPUT != 0,
        required_class: None,
    })
}

/// The length of `bytes`, as a 32-bit field.
fn size(bytes: &[u8]) -> Result<u32> {
    bytes.len().try_into().map_err(|_| Errno::E2BIG)
}

fn nul_terminated(texts: &[String]) -> Vec<u8> {
    texts
        .iter()
        .flat_map(|text| text.bytes().chain([0]))
        .collect()
}

impl NodeProvider for Link {
    const IS_REMOTE: bool = true;

    fn list(&self) -> Result<Vec<(NodeKey, Description)>> {
        let size = size_of::<link::Description>();
        let mut nodes = Vec::new();
        for raw in self
            .call(OP_DESCRIBE, 0, &[], MAX_NODES * size)?
            .chunks(size)
        {
            let raw = link::Description::read_from_bytes(raw).map_err(|_| Errno::EPROTO)?;
            match parse_description(&raw) {
                Some(node) => nodes.push((raw.key, node)),
                None => log::warn!(
                    "the driver VM's node {} has a malformed description: not offered",
                    raw.key
                ),
            }
        }
        Ok(nodes)
    }

    fn add_kind(&self, table: &Table) -> Result<()> {
        let table = table.as_bytes();
        let kind = link::Kind {
            size: size(table)?,
            reserved: 0,
        };
        self.call(OP_KIND, 0, &[kind.as_bytes(), table].concat(), 0)
            .map(drop)
    }

    fn bind(&self, key: NodeKey, id: u32, binding: &Binding) -> Result<Vec<u8>> {
        let table = binding.table.as_bytes();
        let (attributes, related) = (
            nul_terminated(binding.attributes),
            nul_terminated(binding.related),
        );
        let sharing = match self.has(link::FEATURE_SHARING) {
            true => {
                serde_json::to_vec(&(binding.sharing, &binding.away)).map_err(|_| Errno::EINVAL)?
            }
            false => Vec::new(),
        };
        let bind = link::Bind {
            key,
            node: id,
            size: size(table)?,
            attributes_size: size(&attributes)?,
            related_size: size(&related)?,
            sharing_size: size(&sharing)?,
        };
        let mut body = [bind.as_bytes(), table, &attributes, &related, &sharing].concat();
        body.extend(nul_terminated(binding.settings));
        self.call(OP_BIND, 0, &body, MAX_IDENTITY_SIZE)
    }

    fn watch(&self) -> Result<()> {
        self.call(OP_WATCH, 0, &[], 0).map(drop)
    }
}
