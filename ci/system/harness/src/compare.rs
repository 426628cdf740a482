// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! The standard form of a system test: one program, run natively and forwarded, prints the same.

use std::collections::HashMap;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use xtask::agent::{Agent, Job};
use xtask::rig::{Config, Mode, Rig};

use crate::suite::{Group, Notify, Run, Test};
use crate::{Harness, Prerequisites, VM_PROGRAMS, VM_WORK, verdict};

/// The time limit for a boot with its set-up, for a restart of the daemon, and for powering off.
const RIG_LIMIT: Duration = Duration::from_secs(300);

/// A rig on which the tests of one group run in turn.
pub struct SharedRig<'a> {
    rig: Rig<'a>,
    harness: Harness<'a>,
    group: &'a Group<'a>,
    notify: Notify,
    has_input_devices: bool,
    /// The native run's output, by test name. It does not depend on `--notify`, so each test runs
    /// natively once.
    native_outputs: HashMap<String, Vec<u8>>,
}

impl<'a> SharedRig<'a> {
    pub fn boot(built: &'a Prerequisites, group: &'a Group, first: &Run) -> Result<Self> {
        let harness = Harness::new(built, &first.name)?;
        let suite = group.suite;
        let work = if group.mode == Mode::Host {
            &harness.work
        } else {
            Path::new(VM_WORK)
        };
        let config = Config {
            setup: suite.setup.clone(),
            devices: expand(&suite.devices, work),
            qemu_args: expand(&suite.qemu_args, on_host(&harness, group).0),
            daemon_args: daemon_args(&harness, group, first.notify),
            ..suite.machines(group.mode)
        };
        let booted = harness.within(RIG_LIMIT, || {
            let rig = harness.boot(harness.artifacts, config)?;
            if let Some(devices) = guests_own_devices(group) {
                rig.run_setup(rig.guest(), &devices)?;
            }
            let has_input_devices = rig.guest().sh("echo $DEVICES")?.contains("/dev/input/");
            Ok((rig, has_input_devices))
        });
        let (rig, has_input_devices) =
            booted.map_err(|error| harness.conclude(Err(error)).unwrap_err())?;
        Ok(Self {
            rig,
            harness,
            group,
            notify: first.notify,
            has_input_devices,
            native_outputs: HashMap::new(),
        })
    }

    /// Runs one test. Returns the rig for the next test, unless this one is the `last`.
    pub fn run(mut self, run: &Run, last: bool) -> Result<Option<Self>> {
        let result = self.compare_runs(run, last);
        let result = verdict(&self.rig, result);
        if result.is_err() || last {
            return self.harness.conclude(result).map(|()| None);
        }
        Ok(Some(self))
    }

    fn compare_runs(&mut self, run: &Run, last: bool) -> Result<()> {
        let Self {
            rig,
            harness,
            group,
            ..
        } = self;
        if self.notify != run.notify {
            self.notify = run.notify;
            harness.within(RIG_LIMIT, || {
                rig.restart_daemon(&daemon_args(harness, group, run.notify))
            })?;
        }
        let test = run.test;
        let limit = Duration::from_secs(test.limit);
        if !self.native_outputs.contains_key(&test.name) {
            let natively = || match guests_own_devices(group) {
                Some(devices) => execute(test, rig.guest(), rig.guest(), Some(&devices)),
                None => execute(test, rig.device_side(), rig.device_side(), None),
            };
            let output = harness.within(limit, || match self.has_input_devices {
                true => with_input_inhibited(rig.guest(), natively),
                false => natively(),
            });
            self.native_outputs
                .insert(test.name.clone(), output.context("native run")?);
        }
        let native = &self.native_outputs[&test.name];
        harness.log(&format!("{}.native", test.name), native)?;
        let forwarded = harness.within(limit, || {
            execute(test, rig.device_side(), rig.guest(), None)
        });
        let forwarded = forwarded.context("forwarded run")?;
        harness.log(&format!("{}.forwarded", test.name), &forwarded)?;
        compare(native, &forwarded)?;
        if last {
            // Shut down in order, because many of a driver's bugs show only when it releases its
            // devices.
            harness.within(RIG_LIMIT, || {
                rig.stop_daemon()?;
                rig.guest_mut().power_off()?;
                rig.scan_for_leaks()
            })?;
        }
        Ok(())
    }
}

/// Has a guest let go of its forwarded input devices, or take them again. Otherwise its console and
/// its lights keep them open, and the devices' machine gets none of their events.
pub fn inhibit_input(guest: &Agent, is_inhibited: bool) -> Result<()> {
    let script = format!(
        "for node in /sys/class/input/event*; do
            if [ -e $node/devfile ]; then echo {} >$node/device/inhibited; fi
        done",
        u8::from(is_inhibited)
    );
    guest.sh(&script).map(drop)
}

/// Makes a native run on input devices that are also forwarded to `guest`.
pub fn with_input_inhibited<T>(guest: &Agent, run: impl FnOnce() -> Result<T>) -> Result<T> {
    inhibit_input(guest, true)?;
    let result = run()?;
    inhibit_input(guest, false).map(|()| result)
}

/// The devices for the native run, if that is made in the guest.
fn guests_own_devices(group: &Group) -> Option<Vec<String>> {
    let wanted = group.mode == Mode::Host && group.suite.native_in_guest;
    wanted.then(|| expand(&group.suite.devices, Path::new(VM_WORK)))
}

/// The values of `$WORK` and `$PROGRAMS` on the machine that runs the daemon and QEMU. In the nested
/// modes, that is the outer VM.
fn on_host<'a>(harness: &'a Harness, group: &Group) -> (&'a Path, &'a Path) {
    match group.mode.is_nested() {
        true => (Path::new(VM_WORK), Path::new(VM_PROGRAMS)),
        false => (&harness.work, harness.programs),
    }
}

fn daemon_args(harness: &Harness, group: &Group, notify: Notify) -> Vec<String> {
    let (work, programs) = on_host(harness, group);
    let programs = programs.to_string_lossy();
    let args = expand(&group.suite.daemon_args, work);
    let args = args.iter().map(|arg| arg.replace("$PROGRAMS", &programs));
    args.chain([format!("--notify={notify}")]).collect()
}

fn expand(words: &[String], work: &Path) -> Vec<String> {
    words
        .iter()
        .map(|word| word.replace("$WORK", &work.to_string_lossy()))
        .collect()
}

/// Makes one run, and returns the output of the program and then of its peer.
fn execute(
    test: &Test,
    device_side: &Agent,
    user: &Agent,
    devices: Option<&[String]>,
) -> Result<Vec<u8>> {
    let job = |script: &str| {
        let job = Job::shell(script);
        devices
            .into_iter()
            .fold(job, |job, devices| job.env("DEVICES", devices.join(" ")))
    };
    if let Some(script) = &test.before {
        device_side.run(job(script))?.success()?;
    }
    let start_peer = |script: &str| {
        let peer = device_side.spawn(job(script).keep_stdin())?;
        peer.line().map(|_| peer)
    };
    let peer = test.peer.as_deref().map(start_peer).transpose()?;
    let result = user.run(job(&test.run)).and_then(|output| output.success());
    let Some(peer) = peer else { return result };
    let mut output = result.map_err(|error| match peer.ended() {
        Some(ended) => anyhow::anyhow!("{error:#}\n  {}", ended.describe("its peer")),
        None => error,
    })?;
    peer.close_stdin();
    output.extend(peer.wait()?.success()?);
    Ok(output)
}

/// Fails unless the two outputs are the same, and not empty.
pub fn compare(native: &[u8], forwarded: &[u8]) -> Result<()> {
    ensure!(
        !native.is_empty(),
        "the native run printed nothing, so there is nothing to compare"
    );
    let lines = |output| {
        <[u8]>::split_inclusive(output, |&byte| byte == b'\n')
            .map(Some)
            .chain([None])
    };
    let mut pairs = lines(native).zip(lines(forwarded)).enumerate();
    let Some((index, (native, forwarded))) = pairs.find(|(_, (a, b))| a != b) else {
        return Ok(());
    };
    let show = |line: Option<&[u8]>| match line {
        Some(line) => line[..line.len().min(200)].escape_ascii().to_string(),
        None => "(the end)".to_owned(),
    };
    bail!(
        "the outputs differ at line {}:\n    native:    {}\n    forwarded: {}",
        index + 1,
        show(native),
        show(forwarded)
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_equal_output_that_is_not_empty_passes() {
        compare(b"a\nb\n", b"a\nb\n").unwrap();
        compare(b"", b"").unwrap_err();
        for forwarded in [&b""[..], b"a\n", b"a\nb", b"a\nc\n", b"a\nb\n\n"] {
            compare(b"a\nb\n", forwarded).unwrap_err();
        }
    }
}
