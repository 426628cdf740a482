// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Runs a group's daemon, from the start of its first domain until its last domain has stopped.
//!
//! No QEMU can reach the daemon's sockets. Each domain's [acceptor](super::acceptor) checks its
//! QEMU, and passes the connection on.

use std::ffi::CString;
use std::fs::{self, DirBuilder, File};
use std::io::{self, Seek, SeekFrom, Write};
use std::os::unix::fs::{DirBuilderExt, chown};
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, Result, bail, ensure};
use nix::sys::resource::{RLIM_INFINITY, Resource, setrlimit};
use nix::unistd::{User, geteuid, initgroups, setgid, setuid};

use super::background;
use super::group::Group;
use super::runtime::Runtime;
use crate::supervisor::status::socket_beside;

/// How long the daemon gets to create its sockets.
const START_TIMEOUT: Duration = Duration::from_secs(60);

/// A daemon that exits sooner than this has refused its options, and would do so again.
const REFUSAL_TIME: Duration = Duration::from_secs(5);

const RESTART_PAUSE: Duration = Duration::from_secs(1);

/// Excludes other hooks and commands while it exists, as libvirt starts domains in parallel.
pub struct GroupDaemon<'a> {
    runtime: &'a Runtime,
    name: &'a str,
    _lock: File,
}

fn user_named(name: &str) -> Result<User> {
    let user = User::from_name(name)?;
    user.with_context(|| format!("there is no user {name} to run the driver VM: attach it again"))
}

/// All that the daemon is started with, except for its sockets.
fn settings(group: &Group) -> String {
    let user = group.driver_vm.as_ref().map(|it| &it.user);
    serde_json::json!([user, group.daemon_args()]).to_string()
}

impl<'a> GroupDaemon<'a> {
    pub fn lock(runtime: &'a Runtime, name: &'a str) -> Result<Self> {
        runtime.create_directory()?;
        let lock = background::open_private(&runtime.directory().join("groups.lock"))?;
        lock.lock()?;
        Ok(Self {
            runtime,
            name,
            _lock: lock,
        })
    }

    fn directory(&self) -> PathBuf {
        self.runtime.group_directory(self.name)
    }

    /// A file of ours. The directory itself may be another user's.
    fn beside(&self, extension: &str) -> PathBuf {
        self.directory()
            .with_extension(format!("group.{extension}"))
    }

    pub fn socket(&self, uuid: &str) -> PathBuf {
        self.directory().join(uuid)
    }

    /// The status socket is the last that the daemon creates for a guest.
    pub fn serves(&self, uuid: &str) -> bool {
        socket_beside(&self.socket(uuid)).exists()
    }

    fn is_running(&self) -> bool {
        background::is_running(&self.beside("pid"))
    }

    pub fn has_settings_of(&self, group: &Group) -> bool {
        fs::read_to_string(self.beside("json")).is_ok_and(|it| it == settings(group))
    }

    /// Whether it runs with the settings of `group`, and has a socket for each of its domains.
    pub fn is_current(&self, group: &Group) -> bool {
        self.is_running()
            && self.has_settings_of(group)
            && group.domains.iter().all(|uuid| self.serves(uuid))
    }

    /// Each domain that uses the daemon has a link to its status socket in the runtime directory.
    pub fn users(&self) -> Vec<PathBuf> {
        let leads_here = |it: &PathBuf| {
            it.read_link()
                .is_ok_and(|it| it.starts_with(self.directory()))
        };
        self.runtime
            .files()
            .into_iter()
            .filter(leads_here)
            .collect()
    }

    /// Returns `None` unless the daemon runs for some domain.
    pub fn status_socket(&self) -> Option<PathBuf> {
        self.users().pop().filter(|_| self.is_running())
    }

    /// Does nothing if the daemon runs, whatever its settings are.
    pub fn start(&self, group: &Group) -> Result<()> {
        if self.is_running() {
            return Ok(());
        }
        self.stop()?;
        let mut command = background::command()?;
        command.args(["libvirt", "keep"]).stdin(Stdio::null());
        DirBuilder::new().mode(0o700).create(self.directory())?;
        if let Some(driver_vm) = &group.driver_vm {
            let user = user_named(&driver_vm.user)?;
            chown(self.directory(), Some(user.uid.as_raw()), None)?;
            command.arg(format!("--user={}", user.name));
        }
        command.arg("--").args(group.daemon_args());
        for uuid in &group.domains {
            command.arg("--socket-path").arg(self.socket(uuid));
        }
        let stem = format!("{}.group", self.name);
        if group.driver_vm.is_none() {
            command
                .arg("--record-file")
                .arg(self.runtime.records(&stem));
        }
        let mut file = background::open_private(&self.beside("json"))?;
        file.write_all(settings(group).as_bytes())?;

        let log = self.runtime.log(&stem);
        let earlier = log.metadata().map_or(0, |it| it.len());
        let mut keeper = background::start(command, &self.beside("pid"), &log)?;
        let start = Instant::now();
        while !group.domains.iter().all(|uuid| self.serves(uuid)) {
            if keeper.try_wait()?.is_some() || start.elapsed() > START_TIMEOUT {
                self.stop()?;
                let mut log = File::open(log)?;
                log.seek(SeekFrom::Start(earlier))?;
                let why = io::read_to_string(log)?.replace("vhost-devfile: ", "");
                bail!("the group {} has not started: {}", self.name, why.trim());
            }
            thread::sleep(background::POLL_PERIOD);
        }
        Ok(())
    }

    pub fn stop(&self) -> Result<()> {
        background::stop(&self.beside("pid"))?;
        background::remove(&self.beside("json"))?;
        if self.directory().exists() {
            fs::remove_dir_all(self.directory())?;
        }
        Ok(())
    }

    pub fn stop_if_unused(&self) -> Result<()> {
        match self.users().is_empty() {
            true => self.stop(),
            false => Ok(()),
        }
    }
}

fn become_user(user: &User, args: &[String]) -> Result<()> {
    // VFIO locks all of a VM's memory.
    if args.iter().any(|it| it.starts_with("--pci")) {
        setrlimit(Resource::RLIMIT_MEMLOCK, RLIM_INFINITY, RLIM_INFINITY)?;
    }
    initgroups(&CString::new(user.name.as_str())?, user.gid)?;
    setgid(user.gid)?;
    Ok(setuid(user.uid)?)
}

/// The hidden subcommand `libvirt keep`: runs the daemon, and starts it again if it is killed or
/// fails, until a signal ends the process group.
pub fn keep(user: Option<&str>, args: &[String]) -> Result<()> {
    // Look the path up now, before an upgrade can replace the file.
    let program = env::current_exe()?;
    if let Some(user) = user.map(user_named).transpose()?
        && user.uid != geteuid()
    {
        become_user(&user, args).with_context(|| format!("cannot run as {}", user.name))?;
    }
    loop {
        let start = Instant::now();
        let status = Command::new(&program).args(args).status();
        let status = status.with_context(|| format!("cannot run {}", program.display()))?;
        ensure!(
            status.signal().is_some() || start.elapsed() > REFUSAL_TIME,
            "the daemon has ended ({status})"
        );
        log::warn!("the daemon has ended ({status}): starting another");
        thread::sleep(RESTART_PAUSE);
    }
}
