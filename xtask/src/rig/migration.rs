// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Migrates a rig's guest to another QEMU.

use std::time::Duration;

use anyhow::{Result, ensure};
use serde_json::json;

use super::{Rig, Vm};
use crate::agent::{Job, Process};

const TIMEOUT: Duration = Duration::from_secs(120);

impl Rig<'_> {
    /// Starts a second daemon with the same devices, on the socket `name`. It plays the daemon of
    /// the host to which a guest migrates.
    pub fn start_second_daemon(&self, name: &str) -> Result<Process> {
        ensure!(!self.is_relayed(), "the devices are in a driver VM");
        let (resources, socket) = (&self.resources, self.socket(name));
        let job = Job::new([resources.daemon()])
            .args(["--socket-path".as_ref(), socket.as_os_str()])
            .args(self.device_args());
        let daemon = resources.spawn_logged(self.host(), "second-daemon", job)?;
        let listens = || resources.exists_on_host(&socket);
        resources.deadline.until("its socket", TIMEOUT, listens)?;
        Ok(daemon)
    }

    /// Starts a QEMU like the guest's, which loads a VM from `uri` and leaves it paused. Its device
    /// connects to the daemon's socket `name`. `id` names its files, and must begin with `guest`.
    pub fn launch_destination(&self, id: &str, name: &str, uri: &str) -> Result<Vm> {
        let mut args = self.vhost_user_args(id, "devfile", name)?;
        args.extend_from_slice(&self.resources.config.guest_qemu_args);
        args.extend(["-S", "-incoming", "defer"].map(String::from));
        let vm = Vm::launch(&self.resources, id, &args)?;
        self.await_run_state(&vm, "inmigrate")?;
        vm.qmp("migrate-incoming", json!({ "uri": uri }))?;
        Ok(vm)
    }

    /// Sends the guest to `uri`, and waits until all of it has gone. It is then stopped.
    pub fn migrate(&self, uri: &str) -> Result<()> {
        self.guest().qmp("migrate", json!({ "uri": uri }))?;
        let deadline = &self.resources.deadline;
        deadline.until("the migration", TIMEOUT, || {
            let info = self.guest().qmp("query-migrate", json!({}))?;
            ensure!(info["status"] != "failed", "cannot migrate: {info}");
            Ok(info["status"] == "completed")
        })
    }

    /// Waits until `destination` has loaded its VM, and makes it the guest. The old guest must have
    /// been killed. No process that ran in it can be reached through its `Process`.
    pub fn adopt_destination(&mut self, destination: Vm) -> Result<()> {
        self.await_run_state(&destination, "paused")?;
        self.check_kernels()?;
        self.guests[0] = destination;
        Ok(())
    }

    fn await_run_state(&self, vm: &Vm, state: &str) -> Result<()> {
        let what = format!("QEMU's state to be {state}");
        self.resources.deadline.until(&what, TIMEOUT, || {
            vm.check_running()?;
            // The monitor's socket may not exist yet.
            let answer = vm.qmp("query-status", json!({}));
            Ok(answer.is_ok_and(|it| it["status"] == state))
        })
    }
}
