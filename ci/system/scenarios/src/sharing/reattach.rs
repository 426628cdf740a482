// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! A guest writes to a USB serial port while that is replugged, and while its driver VM crashes.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use devfile_harness::Harness;
use nix::sys::signal::Signal;
use serde_json::json;
use xtask::rig::{Config, Rig};

use super::REPL;

const TIMEOUT: Duration = Duration::from_secs(120);

const QEMU_ARGS: &str = "-device qemu-xhci -chardev ringbuf,id=line,size=1M \
                         -device usb-serial,id=port,chardev=line,serial=ours,always-plugged=on";

/// The port's settings as the guest's program reports them: the rate that was set, DTR off, and RTS
/// on.
const LINE: &str = "(True, False, True)";

/// What has come out of the port.
struct Wire(String);

impl Wire {
    fn numbers(&self) -> Vec<u32> {
        let records = self.0.split('<').filter_map(|it| it.strip_suffix('>'));
        records.flat_map(str::parse).collect()
    }

    fn drain(&mut self, rig: &Rig) -> Result<usize> {
        let read = json!({ "device": "line", "size": 1 << 20 });
        self.0 += rig
            .driver()
            .qmp("ringbuf-read", read)?
            .as_str()
            .context("no text")?;
        Ok(self.numbers().len())
    }

    fn await_more(&mut self, harness: &Harness, rig: &Rig) -> Result<()> {
        let before = self.drain(rig)?;
        harness.deadline.until("the port's output", TIMEOUT, || {
            Ok(self.drain(rig)? > before + 3)
        })
    }
}

fn replug(harness: &Harness, rig: &Rig) -> Result<()> {
    rig.driver().qmp("device_del", json!({ "id": "port" }))?;
    harness.deadline.until("the port to go", TIMEOUT, || {
        Ok(rig.driver().sh("ls /dev | sed -n /ttyUSB/p")?.is_empty())
    })?;
    let device = json!({
        "driver": "usb-serial", "id": "port", "chardev": "line", "serial": "ours",
        "always-plugged": true,
    });
    rig.driver().qmp("device_add", device).map(drop)
}

fn crash(rig: &mut Rig) -> Result<()> {
    rig.check_kernels()?;
    rig.take_engine()?;
    rig.driver().panic(TIMEOUT)?;
    rig.driver_mut().reset()?;
    rig.driver_mut().excuse_console();
    rig.set_up_driver_vm()?;
    rig.start_engine()
}

fn kill_engine(rig: &mut Rig) -> Result<()> {
    rig.take_engine()?.end_with(Signal::SIGKILL).map(drop)
}

pub fn run(harness: &Harness) -> Result<()> {
    let config = Config::default()
        .setup("modprobe -a xhci_pci ftdi_sio")
        .devices(["/dev/ttyUSB0", "/dev/zero"])
        .qemu_args(QEMU_ARGS.split(' '))
        .daemon_args(["--reattach", "--reattach-timeout=900"]);
    harness.with_rig(config, |rig| {
        let (guest, mut wire) = (rig.guest().start(REPL)?, Wire(String::new()));
        guest.expect("line(port := node(0))", "(False, True, True)")?;
        guest.expect("set_line(port) or line(port)", LINE)?;
        guest.say("(counter := Counter(port))")?;
        wire.await_more(harness, rig)?;

        for _ in 0..2 {
            replug(harness, rig)?;
            wire.await_more(harness, rig)?;
            guest.expect("line(port)", LINE).context("after a replug")?;
        }
        guest.expect("counter.errors", "[]")?;

        crash(rig)?;
        wire.await_more(harness, rig)?;
        guest.expect("line(port)", LINE).context("after a crash")?;
        guest.send("os.read(port, 64)")?;
        kill_engine(rig)?;
        rig.start_engine()?;
        wire.await_more(harness, rig)?;
        let numbers = wire.numbers();
        ensure!(
            numbers.is_sorted_by(|a, b| a < b),
            "a record came twice: {numbers:?}"
        );

        // While a file is open whose spec has no state model, a crash cannot be hidden, and is an
        // unplug.
        let second = rig.guest().start(REPL)?;
        harness.deadline.until("the other node", TIMEOUT, || {
            Ok(second.say("len(os.read(zero := node(1), 1))")? == "1")
        })?;
        kill_engine(rig)?;
        ensure!(guest.line()? == "ENODEV", "the blocked read has not failed");
        // Before the unplug, a write may have failed only if an engine died after starting it.
        let errors = guest.say("counter.stop()")?;
        let begun = errors.split(' ').filter(|it| *it == "EIO").count();
        let is_expected = |it| ["", "EIO", "ENODEV"].contains(&it);
        ensure!(
            begun <= 2 && errors.split(' ').all(is_expected),
            "writes gave {errors}"
        );
        second.expect("os.read(zero, 1)", "ENODEV")
    })
}
