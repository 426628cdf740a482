// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! libvirt's `qemu` hook. It starts a domain's [acceptor] before QEMU starts, and ends it after
//! QEMU has ended.

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt, chown};
use std::os::unix::net::UnixListener;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, Result, ensure};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::{Pid, User};

use super::metadata::Entry;
use super::runtime::Runtime;
use super::xml::{Xml, plain};
use super::{acceptor, command_line, domain, metadata, xml};
use crate::supervisor::status;

/// How long the daemon gets to exit before it is killed. libvirt is blocked meanwhile.
const STOP_TIMEOUT: Duration = Duration::from_secs(5);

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
        "release" => {
            let xml = Xml::new(text)?;
            match command_line::socket(&xml)?.and_then(|socket| Runtime::of_socket(&socket)) {
                Some(runtime) if runtime.is_safe() => stop(&runtime, &domain::uuid(&xml)?),
                _ => Ok(()),
            }
        }
        _ => Ok(()),
    }
}

fn start(xml: &Xml) -> Result<()> {
    let entries = metadata::read(xml)?;
    if !entries.iter().any(Entry::is_device) {
        return Ok(());
    }
    let (name, uuid) = (domain::name(xml)?, domain::uuid(xml)?);
    // Check that the socket has this domain's UUID: a cloned domain still names the original's
    // socket.
    let runtime = command_line::socket(xml)?
        .and_then(|socket| Runtime::of_socket(&socket).filter(|r| r.socket(&uuid) == socket))
        .filter(Runtime::is_safe)
        .with_context(|| {
            format!("{name} has no socket of its own: run `vhost-devfile libvirt attach {name}`")
        })?;
    let mut args = metadata::daemon_args(&entries);
    // Devices whose entries have no record are recorded in a file, because a hook cannot change the
    // domain's XML.
    let records = runtime.records(&uuid);
    args.push(format!("--record-file={}", records.display()));
    stop(&runtime, &uuid)?;
    acceptor::check_daemon_args(&args)?;

    let socket = runtime.socket(&uuid);
    let listener = listen(&runtime.directory(), &socket, qemu_user(xml)?)
        .with_context(|| format!("cannot create {}", socket.display()))?;
    let log = open_private(&runtime.log(&name))?;
    let mut pid_file = open_private(&runtime.lock(&uuid))?;
    // The locked file is the acceptor's standard output, so each supervisor inherits the lock, but
    // no worker does.
    let lock = File::open(runtime.lock(&uuid))?;
    lock.try_lock()?;
    let acceptor = Command::new(env::current_exe()?)
        .args(["libvirt", "gate"])
        .arg(runtime.qemu_pid_file(&name))
        .args(["--", "--status-socket"])
        .arg(status::socket_beside(&socket))
        .args(args)
        .current_dir("/")
        .stdin(OwnedFd::from(listener))
        .stdout(lock)
        .stderr(log)
        .process_group(0)
        .spawn()?;
    Ok(writeln!(pid_file, "{}", acceptor.id())?)
}

fn open_private(path: &Path) -> Result<File> {
    let file = File::options()
        .create(true)
        .append(true)
        .mode(0o600)
        .open(path);
    file.with_context(|| format!("cannot open {}", path.display()))
}

fn listen(directory: &Path, socket: &Path, owner: Option<u32>) -> io::Result<UnixListener> {
    fs::create_dir_all(directory)?;
    fs::set_permissions(directory, Permissions::from_mode(0o755))?;
    let listener = UnixListener::bind(socket)?;
    fs::set_permissions(socket, Permissions::from_mode(0o600))?;
    chown(socket, owner, None)?;
    Ok(listener)
}

/// The user that QEMU will run as, or `None` if that is libvirtd's own user.
fn qemu_user(xml: &Xml) -> Result<Option<u32>> {
    xml.read(|top| {
        let label = xml::children(top, plain("seclabel"))
            .filter(|label| label.attribute("model") == Some("dac"))
            .find_map(|label| xml::find(label, &[plain("label")])?.text());
        let Some((user, _group)) = label.and_then(|label| label.split_once(':')) else {
            return Ok(None);
        };
        // libvirt writes a numeric id with a plus sign, which matches no name and which `parse`
        // accepts.
        let id = match User::from_name(user) {
            Ok(Some(user)) => Ok(user.uid.as_raw()),
            _ => user.parse(),
        };
        id.map(Some)
            .with_context(|| format!("the domain's <seclabel> names the unknown user {user}"))
    })
}

fn stop(runtime: &Runtime, uuid: &str) -> Result<()> {
    let path = runtime.lock(uuid);
    if let Ok(lock) = File::open(&path)
        && lock.try_lock().is_err()
    {
        let group = fs::read_to_string(&path)?.trim().parse().unwrap_or(0);
        ensure!(group > 1, "{} holds no process id", path.display());
        // This fails if the group has just ended.
        let _ = killpg(Pid::from_raw(group), Signal::SIGTERM);
        let start = Instant::now();
        while lock.try_lock().is_err() && start.elapsed() < STOP_TIMEOUT {
            thread::sleep(Duration::from_millis(10));
        }
        if lock.try_lock().is_err() {
            let _ = killpg(Pid::from_raw(group), Signal::SIGKILL);
        }
    }
    let socket = runtime.socket(uuid);
    for path in [status::socket_beside(&socket), socket, path] {
        match fs::remove_file(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            result => result.with_context(|| format!("cannot remove {}", path.display()))?,
        }
    }
    Ok(())
}
