// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Starts and stops the daemon in each of its roles, and finds the nodes that it offers.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::sys::signal::Signal;

use super::{Rig, Vm, daemon_args, numbered, vm};
use crate::agent::{Job, Process};
use crate::setup::stock_qemu;

const TIMEOUT: Duration = Duration::from_secs(60);
/// An emulated driver VM on a busy machine can miss heartbeats for many seconds.
const EMULATED_HEARTBEAT_TIMEOUT: &str = "--heartbeat-timeout=60";

/// Prints `ID PATH` for each node that the guest has, and `ID NAME` for each interface.
const LIST_NODES: &str = r#"for node in /sys/class/devfile/devfile*-*; do
    name=; read -r name 2>/dev/null <"$node/devname" || true
    if [ -n "$name" ] && [ -e "/dev/$name" ]; then echo "${node##*-} /dev/$name"; fi
done
for link in /sys/class/net/*/devfile; do
    [ -e "$link" ] && node=$(readlink "$link") || continue
    name=${link%/*}; echo "${node##*-} ${name##*/}"
done"#;

impl Rig<'_> {
    /// Starts the daemon again after it was stopped or killed, and waits for the guest's nodes.
    pub fn start_daemon(&mut self, args: &[String]) -> Result<()> {
        self.resources.config.daemon_args = args.to_vec();
        // On an unpatched QEMU, a guest keeps its old nodes until the next daemon has come.
        let old = self.node_inodes()?;
        self.start_on_host()?;
        self.start_engine()?;
        let deadline = &self.resources.deadline;
        deadline.until("the guest's old nodes to go", TIMEOUT, || {
            Ok(self.node_inodes()?.is_disjoint(&old))
        })?;
        self.wait_for_nodes()
    }

    /// The inode number of each guest's nodes in sysfs, which changes when a node comes back.
    fn node_inodes(&self) -> Result<BTreeSet<(usize, String)>> {
        let mut inodes = BTreeSet::new();
        for (index, guest) in self.guests.iter().enumerate().filter(|it| !it.1.is_off()) {
            let list = guest.sh("stat -c %i /sys/class/devfile/devfile*-* 2>/dev/null || true")?;
            inodes.extend(list.lines().map(|inode| (index, inode.into())));
        }
        Ok(inodes)
    }

    /// Ends the daemon in all its roles, and on our own QEMU waits until the guest's nodes have
    /// gone.
    pub fn stop_daemon(&mut self) -> Result<()> {
        for process in [self.engine.take(), self.daemon.take()]
            .into_iter()
            .flatten()
        {
            process.signal(Signal::SIGTERM)?;
            process
                .wait_for(TIMEOUT)?
                .context("the daemon ignores SIGTERM")?;
        }
        if self.resources.stock_qemu_of("guest").is_some() {
            return Ok(());
        }
        self.resources
            .deadline
            .until("the guest's nodes to go", TIMEOUT, || {
                let running = self.guests().iter().filter(|it| !it.is_off());
                let lists: Result<String> = running.map(|it| it.sh(LIST_NODES)).collect();
                Ok(lists?.is_empty())
            })
    }

    /// Stops the daemon, and starts it again with other arguments.
    pub fn restart_daemon(&mut self, args: &[String]) -> Result<()> {
        self.stop_daemon()?;
        self.start_daemon(args)
    }

    /// Ends the daemon on this machine, and returns its standard error.
    pub fn end_daemon_for_log(&mut self) -> Result<String> {
        let output = self.take_daemon()?.end_with(Signal::SIGTERM)?;
        Ok(String::from_utf8(output.stderr)?)
    }

    /// Runs one of the daemon's commands on the host, with a guest's socket as its last argument.
    pub fn command(&self, words: &[&str], guest: usize) -> Result<Vec<u8>> {
        let socket = self.socket(&numbered("guest", guest));
        let job = Job::new([self.resources.daemon()])
            .args(words)
            .args([socket]);
        self.host().run(job)?.success()
    }

    /// The daemon on this machine: with a driver VM, the relay.
    pub fn daemon(&self) -> Result<&Process> {
        self.daemon.as_ref().context("the daemon is not running")
    }

    pub fn engine(&self) -> Result<&Process> {
        self.engine.as_ref().context("the engine is not running")
    }

    /// Hands over the daemon on this machine (with a driver VM, the relay), for the caller to
    /// signal and wait for. Its end is then no failure of the rig.
    pub fn take_daemon(&mut self) -> Result<Process> {
        self.daemon.take().context("the daemon is not running")
    }

    /// As `take_daemon`, for the engine in the driver VM.
    pub fn take_engine(&mut self) -> Result<Process> {
        self.engine.take().context("the engine is not running")
    }

    /// Starts the engine in the driver VM, if there is one and it has none.
    pub fn start_engine(&mut self) -> Result<()> {
        let config = &self.resources.config;
        if !config.mode.is_relayed() || self.engine.is_some() || !self.has_devices() {
            return Ok(());
        }
        let link = match config.guests {
            1 => "/dev/devfile-link0",
            _ => "/dev/devfile-link*",
        };
        let job = Job::new(["vhost-devfile", "--link", link])
            .args(self.device_args())
            .args(daemon_args::split(&config.daemon_args).engine);
        self.engine = Some(self.resources.spawn_logged(self.driver(), "engine", job)?);
        Ok(())
    }

    /// Waits until each guest has a node for each device, and sets `$DEVICES` there.
    pub fn wait_for_nodes(&mut self) -> Result<()> {
        for index in 0..self.guests.len() {
            let nodes = self.nodes_of(&self.guests[index])?;
            self.guests[index].set_env("DEVICES", nodes);
        }
        Ok(())
    }

    fn nodes_of(&self, guest: &Vm) -> Result<String> {
        let devices = &self.resources.config.devices;
        let mut nodes = Vec::new();
        // A node that is named twice is offered once.
        let mut distinct = Vec::new();
        for device in devices {
            let resolve = Job::new(["realpath", "-m", "--", device]);
            let real = self.device_side().run(resolve)?.success()?;
            let id = distinct.iter().position(|other| *other == real);
            let id = id.unwrap_or_else(|| {
                distinct.push(real);
                distinct.len() - 1
            });
            let what = format!("{device} to appear in the guest");
            nodes.push(self.resources.deadline.retry(&what, TIMEOUT, || {
                self.check_running()?;
                let list = guest.sh(LIST_NODES)?;
                let mut lines = list.lines();
                Ok(lines
                    .find_map(|l| l.strip_prefix(&format!("{id} ")))
                    .map(str::to_owned))
            })?);
        }
        guest.sh("udevadm settle")?;
        Ok(nodes.join(" "))
    }

    pub(super) fn start_on_host(&mut self) -> Result<()> {
        let config = &self.resources.config;
        if self.daemon.is_some() || (!config.mode.is_relayed() && !self.has_devices()) {
            return Ok(());
        }
        let for_each_guest =
            |option, name| (0..config.guests).map(move |index| (option, numbered(name, index)));
        let mut sockets = Vec::from_iter(for_each_guest("--socket-path", "guest"));
        let mut job = Job::new([self.resources.daemon()]);
        if !config.mode.is_relayed() {
            job = job.args(self.device_args()).args(&config.daemon_args);
        } else {
            sockets.extend(for_each_guest("--link-socket", "link"));
            job = job.args(daemon_args::split(&config.daemon_args).relay);
            if !daemon_args::has(&config.daemon_args, "--allow-class") {
                job = job.args(["--allow-class=*"]);
            }
            let is_emulated = !vm::has_kvm() || self.resources.artifacts.arm64.is_some();
            if is_emulated && !daemon_args::has(&config.daemon_args, "--heartbeat-timeout") {
                job = job.args([EMULATED_HEARTBEAT_TIMEOUT]);
            }
        }
        let sockets = Vec::from_iter(sockets.iter().map(|it| (it.0, self.socket(&it.1))));
        for (option, path) in &sockets {
            job = job.args([option.as_ref(), path.as_os_str()]);
        }
        self.daemon = Some(
            self.resources
                .spawn_logged(self.resources.host(), "daemon", job)?,
        );
        self.resources
            .deadline
            .retry("the daemon's socket", TIMEOUT, || {
                self.check_running()?;
                for (_, path) in &sockets {
                    if !self.resources.exists_on_host(path)? {
                        return Ok(None);
                    }
                }
                Ok(Some(()))
            })
    }

    pub(super) fn check_daemon(&self) -> Result<()> {
        let host = if !self.resources.config.mode.is_relayed() {
            "the daemon"
        } else {
            "the relay"
        };
        for (name, process) in [(host, &self.daemon), ("the engine", &self.engine)] {
            process.iter().try_for_each(|it| it.check_running(name))?;
        }
        Ok(())
    }

    /// The arguments that give the VM `vm` a device, connected to the daemon's socket `name`.
    pub(super) fn vhost_user_args(&self, vm: &str, id: &str, name: &str) -> Result<Vec<String>> {
        self.resources.artifacts.product()?;
        let device = match (vm, self.resources.stock_qemu_of(vm)) {
            ("driver-vm", None) => "virtio-devfile-link",
            ("driver-vm", Some(_)) => stock_qemu::LINK_DEVICE,
            (_, None) => self.resources.config.guest_device,
            (_, Some(_)) => stock_qemu::DEVICE,
        };
        let path = vm::option_value(&self.socket(name));
        let reconnect = self.resources.reconnect_option(vm);
        Ok(vec![
            "-chardev".into(),
            format!("socket,id={id}-socket,path={path},{reconnect}"),
            "-device".into(),
            format!("{device},id={id},chardev={id}-socket"),
        ])
    }

    /// The daemon's socket for the `guest` or for the `link`.
    pub fn socket(&self, name: &str) -> PathBuf {
        self.resources.socket(&format!("{name}.sock"))
    }

    fn has_devices(&self) -> bool {
        let config = &self.resources.config;
        !config.devices.is_empty() || daemon_args::has(&config.daemon_args, "--device")
    }

    pub(super) fn device_args(&self) -> impl Iterator<Item = &str> {
        self.resources
            .config
            .devices
            .iter()
            .flat_map(|path| ["--device", path])
    }
}
