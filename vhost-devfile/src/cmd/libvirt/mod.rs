// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! `vhost-devfile libvirt`: edits a domain so that it gets forwarded devices, and runs its daemon
//! from libvirt's hook. See `docs/user/libvirt.md`.

mod acceptor;
mod apparmor;
mod background;
mod change;
mod check;
mod command_line;
mod disk;
mod domain;
mod group;
mod group_daemon;
mod hook;
mod live;
mod metadata;
mod runtime;
mod selection;
mod service;
mod setting;
#[cfg(test)]
mod tests;
mod virsh;
mod xml;

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::Result;
use clap::Subcommand;

use self::change::Change;
use self::domain::Emulator;
use self::metadata::Entry;
use self::virsh::Virsh;
use self::xml::Xml;

/// The domain name that means: read the XML from standard input.
const STDIN: &str = "-";

#[derive(clap::Args)]
pub struct Args {
    /// qemu:///system or qemu:///session [default: as virsh]
    #[arg(short, long, value_name = "URI", global = true)]
    connect: Option<String>,

    #[command(subcommand)]
    action: Action,
}

#[derive(Subcommand)]
enum Action {
    /// Forward devices to a domain
    Attach {
        #[command(flatten)]
        change: Change,

        /// Use this spec, a file or a built-in name, for these devices
        #[arg(long, requires = "device")]
        spec: Option<String>,

        /// Use this QEMU, such as /usr/bin/qemu-system-devfile [default: the domain's own]
        #[arg(long, value_name = "PATH")]
        emulator: Option<String>,

        /// Go back to the QEMU that the domain had before an --emulator
        #[arg(long, conflicts_with = "emulator")]
        unpatched_qemu: bool,
    },
    /// Stop forwarding some devices, or all; with the last, undo what attach did
    Detach(Change),
    /// Print the forwarded devices of one domain, or of all
    List {
        /// A name or UUID, or - for XML on standard input
        domain: Option<String>,
    },
    /// Adapt all domains' QEMU options after an upgrade of QEMU or of this program
    Refresh,
    /// What libvirt's hook runs, with the domain on standard input
    #[command(hide = true)]
    Hook { operation: String },
    /// What the hook leaves running
    #[command(name = "gate", hide = true)]
    Acceptor {
        pid_file: PathBuf,
        #[arg(long)]
        group_socket: Option<PathBuf>,
        #[arg(last = true)]
        args: Vec<String>,
    },
    /// What keeps a group's daemon running
    #[command(hide = true)]
    Keep {
        #[arg(long)]
        user: Option<String>,
        #[arg(last = true)]
        args: Vec<String>,
    },
}

fn load(virsh: &Virsh, domain: &str, secrets: bool) -> Result<Xml> {
    match domain {
        STDIN => Xml::new(io::read_to_string(io::stdin())?),
        _ => virsh.definition(domain, secrets),
    }
}

/// Formats devices and options as the command line gave them, one to a line.
fn describe(entry: &Entry) -> Vec<String> {
    match entry {
        Entry::Device { path, spec, .. } => vec![match spec {
            Some(spec) => format!("{path}\t--spec={spec}"),
            None => path.clone(),
        }],
        Entry::Argument(option) => vec![format!("--daemon-arg={option}")],
        Entry::Group(group) => {
            let name = format!("--group={}", group.name);
            let image = group
                .driver_vm
                .iter()
                .map(|it| format!("--driver-vm={}", it.image));
            let lines = image.chain(group.entries.iter().flat_map(describe));
            let lines = Vec::from_iter(lines.map(|line| format!("{line}\t{name}")));
            if lines.is_empty() { vec![name] } else { lines }
        }
        Entry::UnpatchedQemu | Entry::Changed { .. } => Vec::new(),
    }
}

fn list(virsh: &Virsh, domain: Option<String>) -> Result<()> {
    let domains = domain.map_or_else(|| virsh.persistent_domains(), |one| Ok(vec![one]))?;
    for domain in domains {
        let xml = load(virsh, &domain, false)?;
        let name = domain::name(&xml)?;
        let entries = metadata::read(&xml).map_err(|error| error.context(name.clone()))?;
        for line in entries.iter().flat_map(describe) {
            writeln!(io::stdout(), "{name}\t{line}")?;
        }
    }
    Ok(())
}

pub fn run(Args { connect, action }: Args) -> Result<()> {
    let virsh = Virsh { uri: connect };
    match action {
        Action::Attach {
            change,
            spec,
            emulator,
            unpatched_qemu,
        } => {
            let emulator = match emulator {
                Some(path) => Emulator::Other(selection::absolute(&path)?),
                None if unpatched_qemu => Emulator::Original,
                None => Emulator::Same,
            };
            change.attach(&virsh, spec.as_deref(), &emulator)
        }
        Action::Detach(change) => change.detach(&virsh),
        Action::List { domain } => list(&virsh, domain),
        Action::Refresh => change::refresh(&virsh),
        Action::Hook { operation } => hook::run(&operation),
        Action::Acceptor {
            pid_file,
            group_socket,
            args,
        } => acceptor::run(&pid_file, group_socket.as_deref(), &args),
        Action::Keep { user, args } => group_daemon::keep(user.as_deref(), &args),
    }
}
