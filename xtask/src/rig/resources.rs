// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! What a rig's VMs and daemons share: the configuration, disk images, sockets and logs, and the
//! agent that owns their processes.

use std::cell::RefCell;
use std::collections::HashMap;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::{env, fs};

use anyhow::{Result, ensure};

use super::{Config, Vm, option_value};
use crate::agent::{self, Agent, Deadline, Job, Process, Sink};
use crate::cmd::Run;
use crate::setup::stock_qemu::StockQemu;
use crate::setup::{Artifacts, extra_packages};
use crate::{checkout, command};

const INIT: &str = include_str!("../../scripts/init.sh");
const DAEMON: &str = "usr/local/bin/vhost-devfile";

pub struct Resources<'a> {
    pub artifacts: &'a Artifacts,
    /// The artifacts for `config.outer_kernel`.
    outer_artifacts: Option<Artifacts>,
    pub config: Config,
    pub deadline: Deadline,
    /// The outer VM, which is the host in the nested modes. It must be dropped before `local`,
    /// which runs its QEMU.
    pub outer: Option<Rc<Vm>>,
    pub local: Agent,
    /// A directory for sockets and disk images, which is removed with the rig.
    pub scratch: PathBuf,
    pub logs: PathBuf,
    /// The root's image and this rig's own files, in the order in which the initramfs expects them.
    pub disks: [PathBuf; 2],
    /// An image of the shared directory.
    pub share: Option<PathBuf>,
    /// An image of `config.packages`.
    pub packages: Option<PathBuf>,
    listeners: RefCell<HashMap<String, UnixListener>>,
}

impl<'a> Resources<'a> {
    pub fn new(artifacts: &'a Artifacts, config: Config, deadline: Deadline) -> Result<Self> {
        let (local, scratch) = scratch_agent(deadline.clone())?;
        let logs = config.logs.clone().unwrap_or(scratch.clone());
        fs::create_dir_all(&logs)?;

        let disks = [artifacts.root.image.clone(), payload(artifacts, &scratch)?];
        let share = config.share.as_ref().map(|share| {
            ensure!(
                share.is_dir(),
                "cannot share {}: not a directory",
                share.display()
            );
            artifacts.root.make_image(share, &scratch, "share.img")
        });
        let packages = (!config.packages.is_empty())
            .then(|| extra_packages::image(&artifacts.root, &config.packages));
        Ok(Self {
            share: share.transpose()?,
            packages: packages.transpose()?,
            outer_artifacts: config.outer_kernel.map(Artifacts::native).transpose()?,
            artifacts,
            config,
            deadline,
            outer: None,
            local,
            scratch,
            logs,
            disks,
            listeners: RefCell::default(),
        })
    }

    /// The unpatched QEMU that the VM `id` runs on, if any.
    pub fn stock_qemu_of(&self, id: &str) -> Option<StockQemu> {
        let chosen = match id {
            "driver-vm" => self.config.driver_vm_stock_qemu,
            _ => self.config.stock_qemu.filter(|_| id.starts_with("guest")),
        };
        chosen.or(self.artifacts.stock_qemu)
    }

    /// The option that makes a socket chardev of the VM `id` reconnect.
    pub fn reconnect_option(&self, id: &str) -> &'static str {
        let qemu = self.stock_qemu_of(id);
        qemu.map_or("reconnect-ms=200", StockQemu::reconnect_option)
    }

    /// The artifacts of the VM called `id`.
    pub fn artifacts_of(&self, id: &str) -> &Artifacts {
        match (id, &self.outer_artifacts) {
            ("outer-vm", Some(artifacts)) => artifacts,
            ("outer-vm", None) => self.artifacts.of_outer_vm(),
            ("driver-vm", _) => self.artifacts.of_driver_vm(),
            _ => self.artifacts,
        }
    }

    /// The machine on which the daemon and the rig's VMs run: this one, or the outer VM.
    pub fn host(&self) -> &Agent {
        self.outer.as_deref().map_or(&self.local, |outer| outer)
    }

    pub fn set_host_env(&mut self, name: &str, value: &str) {
        match &mut self.outer {
            Some(outer) => Rc::get_mut(outer)
                .expect("no inner VM runs yet")
                .set_env(name, value),
            None => self.local.set_env(name, value),
        }
    }

    /// A path for a socket on the host.
    pub fn socket(&self, name: &str) -> PathBuf {
        match self.outer {
            Some(_) => Path::new("/run").join(name),
            None => self.scratch.join(name),
        }
    }

    pub fn exists_on_host(&self, path: &Path) -> Result<bool> {
        match &self.outer {
            Some(outer) => Ok(outer.run(Job::new(["test", "-e"]).args([path]))?.status == 0),
            None => Ok(path.exists()),
        }
    }

    pub fn console(&self, vm: &str) -> PathBuf {
        self.logs.join(format!("{vm}-console.log"))
    }

    fn agent_socket(&self, vm: &str) -> PathBuf {
        self.scratch.join(format!("{vm}.agent"))
    }

    /// Returns the socket to which a VM's agent connects. The first call creates it.
    pub fn agent_listener(&self, vm: &str) -> Result<UnixListener> {
        let mut listeners = self.listeners.borrow_mut();
        if !listeners.contains_key(vm) {
            let listener = UnixListener::bind(self.agent_socket(vm))?;
            listener.set_nonblocking(true)?;
            listeners.insert(vm.into(), listener);
        }
        Ok(listeners[vm].try_clone()?)
    }

    /// The chardevs that lead to a VM's console log and to its agent's socket, by name.
    pub fn channels(&self, vm: &str, id_prefix: &str) -> [(&'static str, String); 2] {
        let (console, agent) = (self.console(vm), self.agent_socket(vm));
        let (console, agent) = (option_value(&console), option_value(&agent));
        let reconnect = self.reconnect_option(vm);
        [
            (
                "console",
                format!("file,id={id_prefix}console,path={console}"),
            ),
            (
                "agent",
                format!("socket,id={id_prefix}agent,path={agent},{reconnect}"),
            ),
        ]
    }

    /// Starts a command whose output belongs in the rig's log called `name`.
    pub fn spawn_logged(&self, agent: &Agent, name: &str, job: Job) -> Result<Process> {
        let sink = match &self.config.logs {
            Some(dir) => Sink::File(dir.join(format!("{name}.log"))),
            None => Sink::Stderr,
        };
        agent.spawn(job.output(sink.clone(), sink))
    }

    /// The rig's own copy of the daemon, which a later build does not replace.
    pub fn daemon(&self) -> PathBuf {
        match self.outer {
            Some(_) => Path::new("/").join(DAEMON),
            None if self.artifacts.arm64.is_some() => self.scratch.join(DAEMON),
            None => self.scratch.join("payload").join(DAEMON),
        }
    }
}

/// Starts an agent on this machine, with a private directory that it removes when it ends.
pub fn scratch_agent(deadline: Deadline) -> Result<(Agent, PathBuf)> {
    // The path of a socket must fit in 108 bytes.
    let base = Some(env::temp_dir()).filter(|dir| dir.as_os_str().len() < 60);
    let scratch = tempfile::Builder::new()
        .prefix("devfile-")
        .permissions(fs::Permissions::from_mode(0o700))
        .tempdir_in(base.unwrap_or("/tmp".into()))?;
    Ok((Agent::local(scratch.path(), deadline)?, scratch.keep()))
}

/// Makes the disk that the VMs lay over their root, with the agent, init, the daemon and our
/// modules.
fn payload(artifacts: &Artifacts, scratch: &Path) -> Result<PathBuf> {
    let dir = scratch.join("payload");
    let arm64 = artifacts.arm64.as_ref();
    let agent = arm64.map_or(Path::new(agent::SELF), |arm64| &arm64.agent);
    checkout::copy(agent, &dir.join("xtask"))?;
    fs::write(dir.join("init"), INIT)?;
    match (&artifacts.product, arm64) {
        (Some(product), None) => checkout::copy(&product.daemon, &dir.join(DAEMON))?,
        (Some(product), Some(arm64)) => {
            checkout::copy(&product.daemon, &scratch.join(DAEMON))?;
            checkout::copy(&arm64.daemon, &dir.join(DAEMON))?;
        }
        (None, _) => {}
    }
    let products = [artifacts, artifacts.of_driver_vm()].map(|artifacts| &artifacts.product);
    for product in products.into_iter().flatten() {
        let modules = &product.modules;
        command!("cp -r {modules}/usr {dir}").run()?;
    }
    // In the overlay, these directories' modes replace those of the root's, so they must not depend
    // on the user's umask.
    command!("chmod -R 755 {dir}").run()?;
    artifacts.root.make_image(&dir, scratch, "payload.img")
}
