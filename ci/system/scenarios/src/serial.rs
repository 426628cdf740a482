// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! What only the device's side can do to a port: lock it, send it a break, and unplug it.

use anyhow::{Result, ensure};
use devfile_harness::{Harness, Scenario};
use serde_json::json;
use xtask::cmd::words;
use xtask::rig::{Config, Rig};

pub const SLOW: &[Scenario] = &[Scenario::new(
    "serial/locks-breaks-and-unplugging",
    400,
    run,
)];

/// QEMU's USB adapter can be unplugged, but reports breaks in a way that Linux ignores.
const PORTS: &str = "-chardev null,id=line -device qemu-xhci \
                     -device usb-serial,id=port,chardev=line,always-plugged=on \
                     -chardev null,id=wire -device isa-serial,chardev=wire,index=1";

/// Opens the port, and then does what each line of its input says.
const LOCKER: &str = r#"exec python3 -uc '
import fcntl, os, sys, termios
fd = os.open("/dev/ttyUSB0", os.O_RDWR | os.O_NOCTTY)
print("open")
for line in sys.stdin:
    fcntl.ioctl(fd, getattr(termios, line.strip()))
    print("done")'"#;

/// Prints what a session gets: first a break as a signal, then one as data.
const BREAKS: &str = r#"exec setsid -w python3 -uc '
import os, signal, termios, tty
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
fd = os.open("/dev/ttyDF0", os.O_RDWR)
def set_input_flags(flags):
    settings = termios.tcgetattr(fd)
    settings[tty.IFLAG], settings[tty.LFLAG] = flags, termios.ISIG
    termios.tcsetattr(fd, termios.TCSANOW, settings)
    print("ready")
set_input_flags(termios.BRKINT)
print(signal.sigwait([signal.SIGINT]).name)
set_input_flags(termios.PARMRK)
print(os.read(fd, 10).hex())'"#;

const HANG_UP: &str = r#"exec setsid -w python3 -uc '
import os, signal
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])
os.open("/dev/ttyUSB0", os.O_RDWR)
print("ready")
print(signal.sigwait([signal.SIGHUP]).name)'"#;

fn can_open(rig: &Rig, in_guest: bool) -> Result<bool> {
    let machine = if in_guest { rig.guest() } else { rig.driver() };
    // On the device's side, root is exempt from the lock.
    let user = if in_guest {
        ""
    } else {
        "setpriv --bounding-set=-sys_admin"
    };
    let script = format!("{user} stty -F /dev/ttyUSB0 >/dev/null && echo yes || echo no");
    Ok(machine.sh(&script)?.trim() == "yes")
}

fn locks(rig: &Rig) -> Result<()> {
    let (ours, theirs) = (rig.guest().start(LOCKER)?, rig.driver().start(LOCKER)?);
    ours.expect_line("open")?;
    theirs.expect_line("open")?;

    theirs.write(b"TIOCEXCL\n")?;
    theirs.expect_line("done")?;
    ensure!(!can_open(rig, true)?, "root has passed another's lock");
    ours.write(b"TIOCEXCL\n")?;
    ours.expect_line("done")?;
    ensure!(!can_open(rig, true)?, "locking again has made it ours");

    theirs.write(b"TIOCNXCL\n")?;
    theirs.expect_line("done")?;
    ours.write(b"TIOCEXCL\n")?;
    ours.expect_line("done")?;
    ensure!(can_open(rig, true)?, "root is held by the guest's own lock");
    ensure!(!can_open(rig, false)?, "root's open has undone the lock");
    ours.finish()?;
    ensure!(can_open(rig, false)?, "the lock outlasts the guest's files");
    theirs.finish()
}

fn run(harness: &Harness) -> Result<()> {
    let config = Config::default()
        .devices(["/dev/ttyUSB0", "/dev/ttyS1"])
        .qemu_args(words(PORTS));
    harness.with_rig(config, |rig| {
        locks(rig)?;
        let session = rig.guest().start(BREAKS)?;
        for seen in ["SIGINT", "ff0000"] {
            session.expect_line("ready")?;
            rig.driver()
                .qmp("chardev-send-break", json!({ "id": "wire" }))?;
            session.expect_line(seen)?;
        }
        session.finish()?;

        let session = rig.guest().start(HANG_UP)?;
        session.expect_line("ready")?;
        rig.driver().qmp("device_del", json!({ "id": "port" }))?;
        session.expect_line("SIGHUP")?;
        session.finish()
    })
}
