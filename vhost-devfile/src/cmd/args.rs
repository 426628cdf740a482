// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The daemon's options, and their conversion to the supervisor's checked `Config`.

use std::os::fd::RawFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{bail, ensure};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{ArgGroup, Parser, ValueEnum};
use devfile_base::limits::MAX_GUESTS;
use devfile_base::sandbox::Sandbox;
use devfile_control::input_kinds::{InputKind, InputKinds};
use devfile_control::spec_registry::{ANY_CLASS, SpecRegistry};
use devfile_node::Node;
use devfile_virtio::Notify;
use log::LevelFilter;
use nix::unistd::Gid;

use super::restrictions::Restrictions;
use super::{Command, sharing};
use crate::supervisor;
use crate::supervisor::inventory::{Devices, Records, record};
use crate::supervisor::{Config, Endpoint, monitoring, specs};
use crate::worker::{Role, VmChannels};

const ROLES: &str = "\
Roles:
  Serve this machine's nodes:     --socket-path S --device PATH...
  Relay a driver VM's nodes:      --socket-path S --link-socket L
  Serve them, in the driver VM:   --link /dev/devfile-link0 --device PATH...";

/// Forwards device files into a QEMU guest, from the host or from a driver VM.
#[derive(Parser)]
#[command(version, after_help = ROLES, args_override_self = true)]
#[command(args_conflicts_with_subcommands = true, subcommand_negates_reqs = true)]
#[command(group(ArgGroup::new("peer").required(true).args(["socket_path", "fd", "link"])))]
#[command(group(ArgGroup::new("source").required(true).args(["device", "link_socket"])))]
pub struct Args {
    #[command(subcommand)]
    pub command: Option<Command>,

    /// Read settings from this TOML file, whose keys are the names of these flags; a flag wins
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,

    /// Create this vhost-user socket for a guest's QEMU; may be repeated, once for each guest
    #[arg(long, value_name = "PATH")]
    socket_path: Vec<PathBuf>,

    /// Let this group connect to the sockets, which are otherwise for this user alone
    #[arg(long, value_name = "GROUP", value_parser = supervisor::group, conflicts_with = "link")]
    socket_group: Option<Gid>,

    /// Use this inherited vhost-user socket, listening or connected
    #[arg(long, value_name = "FDNUM", value_parser = clap::value_parser!(RawFd).range(0..))]
    fd: Option<RawFd>,

    /// Forward this node, which may be a symbolic link, the nodes of the USB device
    /// usb:VVVV:PPPP[:SERIAL], or the tap or macvtap tap:NAME; may be repeated
    #[allow(rustdoc::broken_intra_doc_links, reason = "the brackets are help text")]
    #[arg(long, value_name = "PATH")]
    device: Vec<PathBuf>,

    /// Start even if a --device is absent, and offer it when it comes
    #[arg(long, conflicts_with = "link_socket")]
    hotplug: bool,

    #[command(flatten)]
    records: record::Options,

    /// Be the relay, and create this vhost-user socket for the driver VM's QEMU; one for each
    /// guest, in the same order
    #[arg(long, value_name = "PATH", conflicts_with = "link")]
    link_socket: Vec<PathBuf>,

    /// Be the engine in a driver VM, and reach the relay through this node; one for each guest.
    /// * stands for any characters, also in nodes that come later
    #[arg(long, value_name = "NODE")]
    link: Vec<PathBuf>,

    /// Use this spec, a file or a built-in name: for the node PATH, or else for the nodes that
    /// it matches and those of unknown class; may be repeated
    #[arg(long, value_name = "[PATH=]SPEC", conflicts_with = "link")]
    spec: Vec<String>,

    /// Offer only nodes whose spec has this name, or with * any; may be repeated [default: any
    /// of this machine's, and of a driver VM's only those of a --spec]
    #[arg(long, value_name = "NAME", conflicts_with = "link")]
    allow_class: Vec<String>,

    /// For `driver-vm run`: a class to allow if there is no --allow-class
    #[arg(long, value_name = "NAME", hide = true, conflicts_with = "link")]
    image_class: Vec<String>,

    /// Let input devices send only the events of a keyboard, pointer or gamepad; may be repeated
    /// [default: any from this machine or with --allow-class '*', and otherwise gamepad]
    #[arg(
        long,
        value_name = "KIND",
        value_delimiter = ',',
        conflicts_with = "link"
    )]
    allow_input: Vec<InputKind>,

    /// For `driver-vm run`: a further kind to allow if there is no --allow-input
    #[arg(long, value_name = "KIND", hide = true, conflicts_with = "link")]
    seen_input: Vec<InputKind>,

    #[command(flatten)]
    restrictions: Restrictions,

    #[command(flatten)]
    sharing: sharing::Options,

    /// Go on if the kernel lacks seccomp or Landlock
    #[arg(long)]
    allow_weak_sandbox: bool,

    /// How both ends wait for each other [default: adaptive; in a driver VM, as the relay]
    #[arg(long, value_name = "MODE")]
    notify: Option<NotifyMode>,

    /// Give a driver VM up when it has not answered for this long
    #[arg(long, value_name = "SECONDS", default_value = "3", value_parser = seconds)]
    #[arg(conflicts_with = "link")]
    heartbeat_timeout: Duration,

    /// Pass a driver VM's calls through the relay even if KVM has the extension
    #[arg(long, conflicts_with = "link")]
    no_kvm_extension: bool,

    #[command(flatten)]
    monitoring: monitoring::Options,

    /// How much to log
    #[arg(long, value_name = "LEVEL", default_value = "info", ignore_case = true)]
    #[arg(value_parser = log_level())]
    pub log_level: LevelFilter,

    /// Print the back end's capabilities as JSON, and exit
    #[arg(long)]
    print_capabilities: bool,
}

/// The values of `--notify`.
#[derive(Clone, Copy, ValueEnum)]
enum NotifyMode {
    /// Sleep until notified
    Interrupt,
    /// Spin for a bounded time, then sleep
    Poll,
    /// Spin only while that has recently paid, and briefly unless a CPU is free
    Adaptive,
}

impl From<NotifyMode> for Notify {
    fn from(mode: NotifyMode) -> Self {
        match mode {
            NotifyMode::Interrupt => Self::Interrupt,
            NotifyMode::Poll => Self::Poll,
            NotifyMode::Adaptive => Self::Adaptive,
        }
    }
}

fn log_level() -> impl TypedValueParser<Value = LevelFilter> {
    PossibleValuesParser::new(["off", "error", "warn", "info", "debug"])
        .try_map(|level| level.parse::<LevelFilter>())
}

pub fn seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text
        .parse()
        .ok()
        .and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    seconds
        .filter(|seconds| !seconds.is_zero())
        // The cap keeps `Instant + Duration` from overflowing.
        .map(|seconds| seconds.min(Duration::from_secs(u32::MAX.into())))
        .ok_or("expected a positive number of seconds")
}

impl Args {
    /// Returns each guest's channels and weight.
    fn guests(&self) -> anyhow::Result<Vec<(VmChannels<Endpoint>, u32)>> {
        let weights = &self.sharing.weight;
        if let Some((path, _)) = weights.iter().find(|it| !self.socket_path.contains(&it.0)) {
            bail!(
                "--weight {}=...: no --socket-path has this path",
                path.display()
            );
        }
        let inherited = self.fd.map(Endpoint::inherit).transpose()?;
        let mut sockets = Vec::from_iter(inherited.map(|fd| (fd, 1)));
        sockets.extend(self.socket_path.iter().map(|path| {
            let weight = weights.iter().rfind(|it| it.0 == *path);
            (Endpoint::Path(path.clone()), weight.map_or(1, |it| it.1))
        }));
        let (guests, links) = (sockets.len(), self.link_socket.len());
        ensure!(
            links == 0 || links == guests,
            "{guests} guests and {links} links: give a --link-socket for each --socket-path"
        );
        ensure!(
            guests + self.link.len() <= MAX_GUESTS,
            "a daemon serves at most {MAX_GUESTS} guests"
        );
        let mut links = self.link_socket.iter().cloned().map(Endpoint::Path);
        let guests = sockets
            .into_iter()
            .map(|(guest, weight)| match links.next() {
                Some(link) => (VmChannels::GuestAndLink(guest, link), weight),
                None => (VmChannels::Guest(guest), weight),
            });
        let nodes = self.link.iter().cloned().map(VmChannels::LinkNode);
        Ok(guests.chain(nodes.map(|node| (node, 1))).collect())
    }

    /// What an input device may be, or `None` for anything. The host's own drivers are trusted.
    fn input_kinds(&self) -> Option<InputKinds> {
        if !self.allow_input.is_empty() {
            return Some(self.allow_input.iter().copied().collect());
        }
        let is_trusted =
            self.link_socket.is_empty() || self.allow_class.iter().any(|it| it == ANY_CLASS);
        let seen = self.seen_input.iter().copied();
        (!is_trusted).then(|| seen.chain([InputKind::Gamepad]).collect())
    }

    fn role(&self, nodes: &[Arc<Node>]) -> anyhow::Result<Role> {
        if !self.link.is_empty() {
            let notify = self.notify.map(Notify::from);
            return Ok(Role::Engine { notify });
        }
        let mut spec_registry = specs::load(&self.spec, &self.allow_class)?;
        self.restrictions.apply(spec_registry.specs_mut())?;
        spec_registry.sharing = (&self.sharing).into();
        spec_registry.input_kinds = self.input_kinds();
        let notify = self.notify.map_or(Notify::Adaptive, Notify::from);
        if !self.link_socket.is_empty() {
            if self.allow_class.is_empty() {
                let classes = spec_registry.allow_only(&self.image_class).join(", ");
                match classes.as_str() {
                    "" => log::warn!(
                        "the driver VM may offer no node: name its device's class, as in \
                         --allow-class tty"
                    ),
                    classes => log::info!("the driver VM may offer these classes: {classes}"),
                }
            }
            let options = devfile_relay::Options {
                notify,
                heartbeat_timeout: self.heartbeat_timeout,
                // `--reattach` rules out KVM, because only the relay can hold calls back while
                // there is no driver VM.
                use_kvm: !self.no_kvm_extension && !self.sharing.reattach,
            };
            return Ok(Role::Relay {
                spec_registry,
                options,
            });
        }
        self.check_choices(&spec_registry, nodes)?;
        Ok(Role::Host {
            spec_registry,
            notify,
        })
    }

    /// On the host the nodes are known, so a `--spec` or `--sharing` that would have no effect is
    /// an error.
    fn check_choices(
        &self,
        spec_registry: &SpecRegistry,
        nodes: &[Arc<Node>],
    ) -> anyhow::Result<()> {
        let specs = spec_registry.pinned_paths().map(|path| ("spec", path));
        let shared = spec_registry.sharing.pinned_paths();
        let mut pinned = specs.chain(shared.map(|path| ("sharing", path)));
        if let Some((flag, path)) = pinned.find(|it| !self.device.iter().any(|path| path == it.1)) {
            bail!("--{flag} {}=...: no --device has this path", path.display());
        }
        let mut specs = Vec::new();
        for node in nodes {
            let (_, spec) = spec_registry.choose(&node.description)?;
            spec_registry.sharing.policy_for(&node.description, spec)?;
            specs.push(spec);
        }
        if let Some(policy) = spec_registry.sharing.general()
            && specs.len() == self.device.len()
            && !specs.iter().any(|spec| spec.model().allows(policy))
        {
            bail!("--sharing {policy}: no --device has a state model for this: choose another");
        }
        Ok(())
    }
}

impl TryFrom<Args> for Config {
    type Error = anyhow::Error;

    fn try_from(args: Args) -> anyhow::Result<Self> {
        // This must come first: a descriptor that we open could be mistaken for that of `--fd`.
        let guests = args.guests()?;
        let records = Records::load(&args.records, &args.device)?;
        let (devices, nodes) = Devices::check(&args.device, args.hotplug, records)?;
        Ok(Self {
            sandbox: Sandbox::plan(args.allow_weak_sandbox)?,
            role: args.role(&nodes)?,
            guests,
            socket_group: args.socket_group,
            devices,
            read_only: args.restrictions.read_only,
            monitoring: args.monitoring,
        })
    }
}
