// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Checks a QEMU, and gives the options that connect it to the daemon.

use std::env;
use std::path::{Path, PathBuf};

use super::{Check, Finding};
use crate::cmd::qemu::{self, FrontEnd, Qemu};

const VERSION: Check = Check("QEMU");
const DEVICE: Check = Check("QEMU's device");
const OPTIONS: Check = Check("QEMU's options");

const PATCHED: &str = "qemu-system-devfile";

const GET_QEMU: &str = "install your distribution's QEMU, or name another with --qemu";

fn default_program() -> PathBuf {
    let directories = env::var_os("PATH").unwrap_or_default();
    match env::split_paths(&directories).any(|directory| directory.join(PATCHED).exists()) {
        true => PATCHED.into(),
        false => qemu::system_program().into(),
    }
}

/// The lines can be pasted into a shell.
fn options(front_end: FrontEnd, socket: Option<&Path>) -> String {
    let path = qemu::option_value(socket.unwrap_or("SOCKET".as_ref()));
    // Quoting fails only at a NUL, which no argument can have.
    let path = shlex::try_quote(&path).unwrap_or_default();
    let (reconnect, device) = (front_end.reconnect_option(), front_end.device());
    format!(
        "-m 2G -object memory-backend-memfd,id=mem,size=2G,share=on -machine memory-backend=mem \\\n\
         -chardev socket,id=devfile,path={path},{reconnect} \\\n\
         -device {device},chardev=devfile"
    )
}

pub fn check(given: Option<&Path>, socket: Option<&Path>) -> Vec<Finding> {
    let program = given.map_or_else(default_program, PathBuf::from);
    let qemu = match Qemu::probe(&program) {
        Ok(qemu) => qemu,
        Err(error) => return vec![VERSION.failure(format!("{error:#}"), GET_QEMU)],
    };
    let version = VERSION.ok(format!("{} is version {}", program.display(), qemu.version));
    let front_end = match qemu.front_end() {
        Ok(front_end) => front_end,
        Err(error) => return vec![version, DEVICE.failure(format!("{error:#}"), GET_QEMU)],
    };
    let device = match front_end {
        FrontEnd::Own => DEVICE.ok("it has virtio-devfile"),
        FrontEnd::BorrowedDisk { .. } => DEVICE.ok(format!(
            "it has {}, which serves for all but RDMA and mappings of a BAR",
            qemu::DISK
        )),
    };
    vec![version, device, OPTIONS.note(options(front_end, socket))]
}
