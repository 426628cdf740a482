// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! libvirt's `qemu` hook. It starts a [`Service`] for each of a domain's sockets before QEMU
//! starts, and stops them after QEMU has ended.

use std::io;

use anyhow::{Context, Result, ensure};

use super::runtime::Runtime;
use super::service::{self, Service};
use super::xml::Xml;
use super::{command_line, domain, metadata};

/// Prints nothing, because for some operations libvirt takes the hook's output as the domain's new
/// XML.
pub fn run(operation: &str) -> Result<()> {
    let text = io::read_to_string(io::stdin())?;
    // Do not even parse a domain without our metadata, so that no error of ours can keep it from
    // starting.
    if !text.contains(metadata::NAMESPACE) {
        return Ok(());
    }
    match operation {
        "start" => start(&Xml::new(text)?),
        "release" => release(&Xml::new(text)?),
        _ => Ok(()),
    }
}

fn start(xml: &Xml) -> Result<()> {
    let (entries, sockets) = (metadata::read(xml)?, domain::sockets(xml)?);
    let (name, uuid) = (domain::name(xml)?, domain::uuid(xml)?);
    let cure = format!("run `vhost-devfile libvirt attach {name}`");
    ensure!(
        !command_line::is_outdated(xml)?,
        "{name} has a QEMU device that this release no longer serves: {cure}"
    );
    let no_socket = || format!("{name} has no socket of its own: {cure}");
    let has_socket = |group: &Option<String>| sockets.iter().any(|it| it.0 == *group);
    ensure!(
        metadata::daemons(&entries).iter().all(has_socket),
        no_socket()
    );
    for (group, socket) in &sockets {
        // Check that the socket has this domain's UUID: a cloned domain still names the original's
        // socket.
        let runtime = Runtime::of_socket(socket)
            .filter(|it| it.socket(&uuid, group.as_deref()) == *socket && it.is_safe())
            .with_context(no_socket)?;
        Service::new(&runtime, &uuid, group.as_deref()).start(xml, &entries)?;
    }
    Ok(())
}

fn release(xml: &Xml) -> Result<()> {
    let runtime = match domain::sockets(xml)?.first() {
        Some((_, socket)) => Runtime::of_socket(socket),
        None => Some(Runtime::usual()),
    };
    match runtime.filter(Runtime::is_safe) {
        Some(runtime) => service::stop_all(&runtime, &domain::uuid(xml)?),
        None => Ok(()),
    }
}
