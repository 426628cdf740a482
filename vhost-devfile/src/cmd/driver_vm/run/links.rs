// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The QEMU devices that link a driver VM to its relays.

use std::io::{self, Write};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use devfile_protocol::link::{CHANNELS, QUEUE_CHANNEL, RAM_ARENA_SIZE};
use serde_json::json;

use crate::cmd::qemu::{DISK, FrontEnd, option_value};
use crate::supervisor::socket;

const QUEUES: usize = QUEUE_CHANNEL + CHANNELS;

/// The chassis numbers below this one are left for the ports of PCI devices.
const FIRST_CHASSIS: usize = 128;

pub struct Links {
    front_end: FrontEnd,
    sockets: Vec<PathBuf>,
}

/// The first link's id has no number, because the user's own QEMU arguments may refer to its
/// chardev as `link`.
fn id(index: usize) -> String {
    match index {
        0 => "link".into(),
        _ => format!("link{index}"),
    }
}

impl Links {
    pub fn new(front_end: FrontEnd, sockets: Vec<PathBuf>) -> Self {
        Self { front_end, sockets }
    }

    /// The MiB that the VM needs for arenas in its own RAM, with the kernel's bookkeeping for them.
    pub fn memory(&self) -> usize {
        match self.front_end {
            FrontEnd::Own => 0,
            FrontEnd::BorrowedDisk { .. } => self.sockets.len() * ((RAM_ARENA_SIZE >> 20) + 2),
        }
    }

    /// Returns QEMU's arguments, and the links that [`Self::plug`] must add later. An unpatched
    /// QEMU would not start the VM until every relay has answered.
    pub fn args(&self) -> (Vec<String>, Vec<usize>) {
        let (mut args, mut late) = (Vec::new(), Vec::new());
        let reconnect = self.front_end.reconnect_option();
        for (index, path) in self.sockets.iter().enumerate() {
            let id = id(index);
            let device = if self.front_end == FrontEnd::Own {
                format!("virtio-devfile-link,chardev={id}")
            } else if socket::is_bound(path) {
                format!("{DISK},chardev={id},num-queues={QUEUES}")
            } else {
                let chassis = FIRST_CHASSIS + index;
                let port = format!("pcie-root-port,id={id}-port,chassis={chassis}");
                args.extend(["-device".into(), port]);
                late.push(index);
                continue;
            };
            let path = option_value(path);
            let chardev = format!("socket,id={id},path={path},{reconnect}");
            args.extend(["-chardev".into(), chardev, "-device".into(), device]);
        }
        (args, late)
    }

    /// Hot-plugs those of the `late` links whose relay has come, and takes them off the list.
    pub fn plug(&self, late: &mut Vec<usize>, mut monitor: &UnixStream) -> io::Result<()> {
        let reconnect = self.front_end.reconnect_option();
        let (reconnect, delay) = reconnect.split_once('=').unwrap_or_default();
        let delay: u32 = delay.parse().map_err(io::Error::other)?;
        let has_relay = |index: &mut usize| socket::is_bound(&self.sockets[*index]);
        for index in late.extract_if(.., has_relay) {
            let id = id(index);
            let address = json!({ "type": "unix", "data": { "path": self.sockets[index] } });
            let options = json!({ "addr": address, "server": false, reconnect: delay });
            let chardev = json!({ "id": id, "backend": { "type": "socket", "data": options } });
            let device = json!({
                "driver": DISK,
                "chardev": id,
                "num-queues": QUEUES,
                "bus": format!("{id}-port"),
            });
            for (command, arguments) in [("chardev-add", chardev), ("device_add", device)] {
                let message = json!({ "execute": command, "arguments": arguments });
                monitor.write_all(message.to_string().as_bytes())?;
            }
        }
        Ok(())
    }
}
