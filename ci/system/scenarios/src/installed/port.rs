// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Runs commands in a guest through its forwarded serial port, so that each command also tests the
//! forwarding. The port is a pty on this machine.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result};
use devfile_harness::Harness;
use xtask::agent::{Job, Process};
use xtask::checkout;
use xtask::setup::layers::Bind;

const PORT_SHELL: &str = include_str!("port-shell.sh");

pub const KERNEL_ARGS: &str =
    "console=ttyS0 loglevel=6 oops=panic cryptomgr.notests mitigations=off no_timer_check";

/// Prints the name of a new pty, and copies data between its master and the standard streams.
const PTY_PEER: &str = r#"
import os, select, sys, tty
master, slave = os.openpty()
tty.setraw(slave)
print(os.ttyname(slave), flush=True)
while ready := select.select([0, master], [], [], 240)[0]:
    data = os.read(ready[0], 4096) or sys.exit()
    os.write(master if ready[0] == 0 else 1, data)
sys.exit("the guest says nothing on its port")
"#;

pub struct Port(Process);

impl Port {
    /// Makes an image of `payload`, with port-shell.sh added as /port-shell, to lay over the VMs'
    /// root. Also returns the bind mounts that a container needs to run that guest: its files in
    /// /srv, and the port as /dev/ttyUSB0.
    pub fn prepare(harness: &Harness, payload: &Path) -> Result<(Self, Vec<Bind>)> {
        let shell = payload.join("port-shell");
        checkout::write(&shell, PORT_SHELL)?;
        for path in [payload, &shell] {
            fs::set_permissions(path, PermissionsExt::from_mode(0o755))?;
        }
        let (root, boot) = (&harness.artifacts.root, &harness.artifacts.boot);
        let image = root.make_image(payload, &harness.work, "payload.img")?;
        let job = Job::new(["python3", "-c", PTY_PEER]).keep_stdin();
        let peer = harness.host.spawn(job)?;
        let binds = [
            (peer.line()?.into(), "/dev/ttyUSB0"),
            (boot.kernel.clone(), "/srv/kernel"),
            (boot.initramfs.clone(), "/srv/initramfs"),
            (root.image.clone(), "/srv/root.img"),
            (image, "/srv/payload.img"),
        ];
        let binds = binds.map(|(file, place)| (file, place.to_owned()));
        Ok((Self(peer), binds.into()))
    }

    /// Waits until the guest has opened the port again, and returns the guest's boot id.
    pub fn opened(&self) -> Result<String> {
        let line = self.0.line()?;
        let id = line.strip_prefix("booted ");
        Ok(id
            .with_context(|| format!("the guest said {line:?}"))?
            .into())
    }

    /// Runs a command that must succeed and print `expected`, with its lines joined by spaces.
    pub fn expect(&self, command: &str, expected: &str) -> Result<()> {
        self.0.expect(command, &format!("0 {expected}"))
    }
}
