// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! `vhost-devfile libvirt`: edits a domain so that it gets forwarded devices, and runs its daemon
//! from libvirt's hook. See `docs/user/libvirt.md`.

mod acceptor;
mod check;
mod command_line;
mod domain;
mod hook;
mod metadata;
mod runtime;
mod setting;
#[cfg(test)]
mod tests;
mod virsh;
mod xml;

use std::io::{self, Write};
use std::path::{self, Path, PathBuf};

use anyhow::{Result, anyhow, bail, ensure};
use clap::Subcommand;
use devfile_class::tap;

use self::domain::Qemu;
use self::metadata::Entry;
use self::runtime::Runtime;
use self::virsh::Virsh;
use self::xml::Xml;
use crate::supervisor::inventory::record::Record;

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
    /// Forward devices to a domain, from its next start on
    Attach {
        #[command(flatten)]
        change: Change,

        /// Use this spec, a file or a built-in name, for these devices
        #[arg(long, requires = "device")]
        spec: Option<String>,

        /// Use this QEMU, which has our device [default: the packaged one]
        #[arg(long, value_name = "PATH")]
        emulator: Option<String>,

        /// Keep the domain's QEMU, 11.1 or later, and do without mmap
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
    /// What libvirt's hook runs, with the domain on standard input
    #[command(hide = true)]
    Hook { operation: String },
    /// What the hook leaves running
    #[command(name = "gate", hide = true)]
    Acceptor {
        pid_file: PathBuf,
        #[arg(last = true)]
        args: Vec<String>,
    },
}

#[derive(clap::Args)]
struct Change {
    /// A name or UUID; with -, read XML from standard input and print the result
    domain: String,

    /// A node, or the USB device usb:VVVV:PPPP[:SERIAL]; may be repeated
    #[allow(rustdoc::broken_intra_doc_links, reason = "the brackets are help text")]
    #[arg(long, value_name = "PATH")]
    device: Vec<String>,

    /// One more option for the domain's daemon, as --NAME or --NAME=VALUE; may be repeated
    #[arg(long, value_name = "OPTION", allow_hyphen_values = true)]
    daemon_arg: Vec<String>,

    /// Print the new XML, and leave the domain as it is
    #[arg(long)]
    print: bool,
}

/// Stored paths must be absolute, because the daemon will run in another directory.
fn absolute(text: &str) -> Result<String> {
    let path = path::absolute(text)?.into_os_string().into_string();
    path.map_err(|path| anyhow!("{}: a domain's XML holds only UTF-8", path.display()))
}

fn load(virsh: &Virsh, domain: &str, secrets: bool) -> Result<Xml> {
    match domain {
        STDIN => Xml::new(io::read_to_string(io::stdin())?),
        _ => virsh.definition(domain, secrets),
    }
}

impl Change {
    fn entries(&self, spec: Option<String>) -> Result<Vec<Entry>> {
        let spec = match spec {
            Some(file) if Path::new(&file).is_file() => Some(absolute(&file)?),
            name => name,
        };
        let mut entries = Vec::new();
        for text in &self.device {
            let is_selector = text.starts_with("usb:") || text.starts_with(tap::PREFIX);
            let path = match is_selector {
                true => text.clone(),
                false => absolute(text)?,
            };
            let node = devfile_class::find(path.as_ref()).ok();
            let node = node.filter(|_| !is_selector);
            entries.push(Entry::Device {
                record: node.and_then(|it| Record::of(path.as_ref(), &it).map(String::from)),
                spec: spec.clone(),
                path,
            });
        }
        for option in &self.daemon_arg {
            ensure!(
                option.starts_with("--"),
                "--daemon-arg {option}: write an option and its value as one word, --NAME=VALUE"
            );
            entries.push(Entry::Argument(option.clone()));
        }
        Ok(entries)
    }

    fn only_prints(&self) -> bool {
        self.print || self.domain == STDIN
    }

    fn runtime(&self, virsh: &Virsh) -> Result<Runtime> {
        let uri = match self.domain.as_str() {
            STDIN => virsh.uri.clone().unwrap_or_default(),
            _ => virsh.actual_uri()?,
        };
        let is_session = uri.split('?').next().unwrap_or("").ends_with("/session");
        if !uri.contains(":///") && !uri.is_empty() && (is_session || !self.only_prints()) {
            bail!("{uri} is another machine: run this there, where the devices are");
        }
        if is_session {
            Runtime::session()
        } else {
            Ok(Runtime::system())
        }
    }

    fn apply(&self, virsh: &Virsh, edit: impl FnOnce(&mut Xml) -> Result<()>) -> Result<()> {
        let before = load(virsh, &self.domain, true)?;
        let mut after = before.clone();
        edit(&mut after)?;
        let mut out = io::stdout();
        if self.only_prints() {
            return Ok(out.write_all(after.text().as_bytes())?);
        }
        let name = domain::name(&after)?;
        if after == before {
            return Ok(writeln!(out, "{name}: nothing to change")?);
        }
        ensure!(
            virsh.persistent_domains()?.contains(&domain::uuid(&after)?),
            "{name} is transient: give --print, and create it from that"
        );
        virsh.define(&after)?;
        Ok(writeln!(out, "{name}: changed, from its next start on")?)
    }
}

/// Formats a device or an option as the command line gave it.
fn describe(entry: &Entry) -> Option<String> {
    match entry {
        Entry::Device { path, spec, .. } => Some(match spec {
            Some(spec) => format!("{path}\t--spec={spec}"),
            None => path.clone(),
        }),
        Entry::Argument(option) => Some(format!("--daemon-arg={option}")),
        Entry::UnpatchedQemu => Some("--unpatched-qemu".into()),
        Entry::Changed { .. } => None,
    }
}

fn list(virsh: &Virsh, domain: Option<String>) -> Result<()> {
    let domains = domain.map_or_else(|| virsh.persistent_domains(), |one| Ok(vec![one]))?;
    for domain in domains {
        let xml = load(virsh, &domain, false)?;
        let name = domain::name(&xml)?;
        let entries = metadata::read(&xml).map_err(|error| error.context(name.clone()))?;
        for line in entries.iter().filter_map(describe) {
            writeln!(io::stdout(), "{name}\t{line}")?;
        }
    }
    Ok(())
}

fn detach(xml: &mut Xml, removed: &[Entry]) -> Result<()> {
    let present = metadata::read(xml)?;
    let is_absent = |entry: &&Entry| !present.iter().any(|other| domain::is_same(entry, other));
    for absent in removed.iter().filter(is_absent).filter_map(describe) {
        log::warn!("{absent} is not attached: `vhost-devfile libvirt list` shows what is");
    }
    domain::detach(xml, removed)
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
            let qemu = match emulator {
                Some(path) => Qemu::Patched(absolute(&path)?),
                None if unpatched_qemu => Qemu::Unpatched,
                None => Qemu::Same,
            };
            let (added, runtime) = (change.entries(spec)?, change.runtime(&virsh)?);
            change.apply(&virsh, |xml| {
                domain::attach(xml, &added, qemu, &runtime)?;
                if change.only_prints() {
                    return Ok(());
                }
                check::will_start(xml)
            })
        }
        Action::Detach(change) => {
            let removed = change.entries(None)?;
            change.apply(&virsh, |xml| detach(xml, &removed))
        }
        Action::List { domain } => list(&virsh, domain),
        Action::Hook { operation } => hook::run(&operation),
        Action::Acceptor { pid_file, args } => acceptor::run(&pid_file, &args),
    }
}
