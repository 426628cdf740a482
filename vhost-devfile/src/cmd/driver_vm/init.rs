// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Process 1 of a driver VM. It loads the image's modules, starts the engine, and sends a *pulse*:
//! a periodic byte on a serial port, which shows `driver-vm run` that the VM is alive. Any failure
//! ends the VM, which `driver-vm run` then restarts.

use std::convert::Infallible;
use std::ffi::{CStr, CString};
use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use devfile_base::{logging, sys};
use nix::errno::Errno;
use nix::sys::wait::{WaitStatus, wait};

use super::nic;

/// The daemon's place in the image, where the kernel looks for its first program.
pub const PATH: &str = "/init";

/// Holds `NUMBER-NAME.ko`, to be loaded in order, each with its parameters in a file beside it.
pub const MODULES: &str = "/modules";
pub const PARAMETERS_EXTENSION: &str = "parameters";

/// Each file system's type and mount point.
pub const MOUNTS: [(&CStr, &CStr); 3] = [
    (c"devtmpfs", c"/dev"),
    (c"proc", c"/proc"),
    (c"sysfs", c"/sys"),
];

/// The pulse uses a plain UART, which needs no module, and whose interrupt is served only if the
/// whole kernel works.
const PULSE_PORT: &str = "/dev/ttyS1";
pub const PULSE_PERIOD: Duration = Duration::from_secs(2);

/// The link nodes, of which there is one for each guest.
const LINK_NODES: &str = "/dev/devfile-link*";

/// Also checks the program's name, since in a container the ordinary daemon may be process 1.
pub fn is_this_process() -> bool {
    std::process::id() == 1 && std::env::args_os().next().is_some_and(|name| name == PATH)
}

pub fn run() -> ! {
    logging::init(log::LevelFilter::Info);
    let Err(error) = serve();
    logging::line(format_args!("{error:#}"));
    // SAFETY: neither call takes a pointer.
    unsafe {
        libc::tcdrain(libc::STDERR_FILENO);
        libc::reboot(libc::RB_AUTOBOOT);
    }
    // If the reboot failed, the kernel panics when process 1 exits, which also ends the VM.
    std::process::exit(1)
}

fn serve() -> Result<Infallible> {
    for (kind, place) in MOUNTS {
        mount(kind, place).with_context(|| format!("cannot mount {kind:?}"))?;
    }
    // The boot is quiet because a UART is slow. Raise the log level now, to get the drivers'
    // messages.
    let _ = fs::write("/proc/sys/kernel/printk", "7");
    load_modules()?;

    // Take only words that begin with `--`: the kernel also passes init those of its own arguments
    // that it does not know.
    let mut options = Vec::new();
    for word in std::env::args_os().filter(|word| word.as_encoded_bytes().starts_with(b"--")) {
        match word.to_str().and_then(|it| it.strip_prefix(nic::OPTION)) {
            Some(name) => {
                let name = name.to_owned();
                sys::spawn("nic", move || nic::serve(&name))?;
            }
            None => options.push(word),
        }
    }
    let engine = Command::new(PATH)
        .arg0("vhost-devfile")
        .args(["--link", LINK_NODES, "--hotplug"])
        .args(options)
        .spawn()
        .context("cannot start the engine")?;
    sys::spawn("pulse", || {
        let Err(error) = pulse();
        log::warn!("{PULSE_PORT}: cannot show that this VM is alive: {error}");
    })?;
    loop {
        let (pid, how) = match wait() {
            Ok(WaitStatus::Exited(pid, code)) => (pid, format!("status {code}")),
            Ok(WaitStatus::Signaled(pid, signal, _)) => (pid, signal.to_string()),
            Ok(_) | Err(Errno::EINTR) => continue,
            Err(errno) => return Err(errno).context("cannot wait for the engine"),
        };
        if pid.as_raw().cast_unsigned() == engine.id() {
            bail!("the engine has ended with {how}");
        }
    }
}

fn mount(kind: &CStr, place: &CStr) -> nix::Result<()> {
    let (kind, place) = (kind.as_ptr(), place.as_ptr());
    // SAFETY: the strings end in NUL and outlive the call, and the data may be null.
    let result = unsafe { libc::mount(kind, place, kind, libc::MS_NOSUID, std::ptr::null()) };
    Errno::result(result).map(drop)
}

fn load_modules() -> Result<()> {
    for path in glob::glob(&format!("{MODULES}/*.ko"))? {
        let path = path?;
        let stem = path.file_stem().unwrap_or_default().to_string_lossy();
        let name = stem.split_once('-').map_or(&*stem, |(_, name)| name);
        match load(&path) {
            Ok(()) => {}
            // Not fatal. For example, an algorithm may have several modules, of which only some
            // suit this processor.
            Err(error) if sys::errno_of(&error) == Errno::ENODEV => {
                log::warn!("module {name}: found no device for it");
            }
            Err(error) => return Err(error).context(format!("cannot load the module {name}")),
        }
    }
    // Free the memory that the files take in the initramfs.
    Ok(fs::remove_dir_all(MODULES)?)
}

fn load(path: &Path) -> io::Result<()> {
    let module = File::open(path)?;
    let parameters = CString::new(fs::read(path.with_extension(PARAMETERS_EXTENSION))?)?;
    let (fd, parameters) = (module.as_raw_fd(), parameters.as_ptr());
    // SAFETY: the string ends in NUL and outlives the call.
    Errno::result(unsafe { libc::syscall(libc::SYS_finit_module, fd, parameters, 0) })?;
    Ok(())
}

/// Sends the pulse for ever. The first one tells the host that the VM is up, so it is delayed until
/// the engine has had time to reject its options.
fn pulse() -> io::Result<Infallible> {
    let mut port = File::options()
        .write(true)
        .custom_flags(libc::O_NOCTTY | libc::O_NONBLOCK)
        .open(PULSE_PORT)?;
    loop {
        std::thread::sleep(PULSE_PERIOD);
        match port.write_all(b".") {
            Err(error) if error.kind() != ErrorKind::WouldBlock => return Err(error),
            _ => {}
        }
    }
}
