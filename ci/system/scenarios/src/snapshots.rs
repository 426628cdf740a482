// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! A guest is saved, restored and migrated while snapshot_user.py uses its devices.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use devfile_harness::{Harness, Scenario, VM_WORK};
use serde_json::json;
use xtask::rig::{Config, Mode, Rig, Vm, has_kvm};
use xtask::setup::stock_qemu::StockQemu::{self, Bookworm, Trixie};

use crate::disks::Loop;
use crate::kvm;

pub const ALL: &[Scenario] = &[
    Scenario::new("snapshots/restore/driver-vm", 400, |it| {
        run(it, None, Mode::DriverVm, &[restore])
    }),
    Scenario::new("snapshots/kept-memory", 400, kept_memory),
    MIGRATE_ON_BOOKWORM,
];

pub const SLOW: &[Scenario] = &[
    Scenario::new("snapshots/migrate/driver-vm", 400, |it| {
        let steps = [driver_vm_stays, save, migrate_to_file];
        run(it, None, Mode::DriverVm, &steps)
    }),
    Scenario::new("snapshots/debian-13/driver-vm", 400, |it| {
        let steps = [restore, save, migrate_to_file];
        run(it, Some(Trixie), Mode::DriverVm, &steps)
    }),
    RESTORE_ON_BOOKWORM,
    ON_TRIXIE,
    ON_OURS,
];

pub const NESTED: &[Scenario] = &[Scenario::new("snapshots/kvm", 400, |it| {
    let steps = [uses_kvm, migrate_to_file, uses_kvm, restore];
    run(it, None, Mode::Kvm, &steps)
})];

/// These make a loop device.
pub const ROOT_ONLY: &[Scenario] = &[MIGRATE_ON_BOOKWORM, RESTORE_ON_BOOKWORM, ON_TRIXIE, ON_OURS];

const MIGRATE_ON_BOOKWORM: Scenario =
    Scenario::new("snapshots/debian-12/migrate/host", 400, |it| {
        run(it, Some(Bookworm), Mode::Host, &[migrate])
    });
const RESTORE_ON_BOOKWORM: Scenario =
    Scenario::new("snapshots/debian-12/restore/host", 400, |it| {
        run(it, Some(Bookworm), Mode::Host, &[restore, save])
    });
const ON_TRIXIE: Scenario = Scenario::new("snapshots/debian-13/host", 400, |it| {
    run(it, Some(Trixie), Mode::Host, &[restore, save, migrate])
});
const ON_OURS: Scenario = Scenario::new("snapshots/host", 400, |it| {
    run(it, None, Mode::Host, &[restore, save, migrate])
});

const TIMEOUT: Duration = Duration::from_secs(60);
const MEMORY_MIB: u32 = 320;
const DISK_MIB: u64 = 8;

/// The size of kvmclock's wall clock, which KVM writes to the guest's RAM when QEMU loads a VM.
const WALL_CLOCK_BYTES: u64 = 12;

/// A qcow2 file for `savevm`, which QEMU makes and removes by itself.
const ADD_DRIVE: &str = "drive_add 0 if=none,id=saved,driver=null-co,size=1M,snapshot=on";

/// The file system leaves the disk's last block to the program.
const FORMAT: &str = "mkdir /tmp/fs /tmp/fresh
mkfs.ext4 -q -E lazy_itable_init=0,lazy_journal_init=0 ${DEVICES##* } 6M";

/// Runs a command of the human monitor, which reports a failure only in its text.
fn hmp(vm: &Vm, line: &str) -> Result<()> {
    let answer = vm.qmp("human-monitor-command", json!({ "command-line": line }))?;
    let text = answer.as_str().unwrap_or_default().trim();
    ensure!(matches!(text, "" | "OK"), "{line}: {text}");
    Ok(())
}

/// A script that sends a command to a program through the FIFOs in `dir`, and prints the answer.
fn ask(dir: &str, command: &str) -> String {
    format!("echo {command} >{dir}/commands; read -r answer <{dir}/answers; echo $answer")
}

struct Fixture<'a, 'b> {
    harness: &'a Harness<'a>,
    rig: &'a mut Rig<'b>,
    /// fault_peer's directory and the disk, where the devices live.
    far: String,
    disk: String,
    /// A directory on the machine that runs the guest's QEMU.
    work: PathBuf,
    runs_on_kvm: bool,
    has_windows: bool,
    is_mapped: bool,
    runs: u32,
}

type Step = fn(&mut Fixture) -> Result<()>;

fn run(harness: &Harness, qemu: Option<StockQemu>, mode: Mode, steps: &[Step]) -> Result<()> {
    let on_host = mode == Mode::Host;
    let image = on_host.then(|| Loop::new(&harness.work.join("image"), DISK_MIB << 20));
    let image = image.transpose()?;
    let (far, disk, make_disk) = match &image {
        Some(image) => (harness.work.join("far"), image.0.clone(), String::new()),
        None => (
            Path::new(VM_WORK).join("far"),
            "/dev/sda".into(),
            format!("modprobe sd_mod; modprobe scsi_debug dev_size_mb={DISK_MIB} delay=0"),
        ),
    };
    let far = far.display().to_string();
    let [quiet, stream] = ["quiet", "stream"].map(|name| format!("{far}/{name}"));
    let mut config = Config::new(mode)
        .setup(format!("$PROGRAMS/fault_peer {far}\n{make_disk}"))
        .devices([&quiet, &stream, "/dev/urandom", "/dev/zero", &disk]);
    (config.stock_qemu, config.memory_mib) = (qemu, MEMORY_MIB);
    config.later_inner_vms = vec![destination_id(1)];
    if qemu == Some(Bookworm) {
        // Under emulation, QEMU 7.2 can miss the guest's own writes to RAM whose size is a multiple
        // of 256 KiB: for such a block it clears the dirty bits without telling the emulated TLB.
        config.extra_kib = 8;
    }
    harness.with_rig(config, |rig| {
        rig.guest().sh(FORMAT)?;
        let mut fixture = Fixture {
            work: match mode.is_nested() {
                true => "/tmp".into(),
                false => harness.work.clone(),
            },
            runs_on_kvm: mode.is_nested() || has_kvm(),
            has_windows: qemu.or(harness.artifacts.stock_qemu).is_none(),
            is_mapped: false,
            runs: 0,
            harness,
            rig,
            far,
            disk,
        };
        steps.iter().try_for_each(|step| step(&mut fixture))
    })
}

fn destination_id(run: u32) -> String {
    format!("guest-{run}")
}

impl Fixture<'_, '_> {
    fn start_user(&mut self, wants_mapping: bool) -> Result<()> {
        self.runs += 1;
        self.is_mapped = wants_mapping && self.has_windows;
        let (run, option) = (self.runs, if self.is_mapped { "--map" } else { "" });
        self.rig.guest().sh(&format!(
            "mount ${{DEVICES##* }} /tmp/fs
            python3 $PROGRAMS/snapshot_user.py {run} {option} >/dev/console 2>&1"
        ))?;
        self.expect_user("writes", "works works")
    }

    fn expect_user(&self, command: &str, expected: &str) -> Result<()> {
        self.rig.guest().expect(&ask("/tmp", command), expected)
    }

    fn ask_peer(&self, command: &str) -> Result<String> {
        self.rig.device_side().sh(&ask(&self.far, command))
    }

    fn await_release(&self) -> Result<()> {
        let state = ask(&self.far, "state");
        self.rig.device_side().await_output(&state, "released")
    }

    fn checksum(&self) -> Result<String> {
        let script = format!("dd if={} iflag=direct bs=1M status=none | cksum", self.disk);
        self.rig.device_side().sh(&script)
    }

    /// Resumes a guest that has just been loaded, and checks that it sees a replug and does no harm.
    fn resume_restored(&mut self) -> Result<()> {
        let before = self.checksum()?;
        self.rig.guest().resume()?;
        self.expect_user("calls", "ENODEV ENODEV ENODEV")?;
        self.expect_user("writes", "fails fails")?;
        self.expect_user("unplugged", "done")?;
        self.rig.wait_for_nodes()?;
        // The old file system is still mounted, and must not reach the new disk either.
        let write = "{ echo stale >/tmp/fs/file; } 2>/dev/null || true; sync";
        self.rig.guest().sh(write)?;
        ensure!(self.checksum()? == before, "the disk has been written to");
        if self.is_mapped {
            self.expect_user("memory", "blank")?;
        }
        let tally = self.ask_peer("tally")?;
        let is_exact = tally.ends_with(" 0 repeated, 0 missing");
        ensure!(is_exact, "the device has got {tally}");
        Ok(())
    }

    fn end_user(&self) -> Result<()> {
        let pid = self.rig.guest().sh(&ask("/tmp", "pid"))?;
        let script = format!("kill {pid}; until umount /tmp/fs 2>/dev/null; do sleep 0.1; done");
        self.rig.guest().sh(&script)?;
        self.await_release()
    }

    /// Copies the RAM of the guest, which is stopped, to a file in `work`.
    fn dump(&self, name: &str) -> Result<()> {
        let (pid, work) = (self.rig.guest().qemu().pid()?, self.work.display());
        let script = format!(
            "ram=$(find /proc/{pid}/fd -lname '/memfd:memory-backend-memfd*' -print -quit)
            cp --sparse=always $ram '{work}/{name}'"
        );
        self.rig.host().sh(&script).map(drop)
    }

    /// Checks that the dumps `sent` and `loaded` are the same, and removes them.
    fn compare_dumps(&self) -> Result<()> {
        let script = format!(
            "cd '{}'
            {{ cmp -l sent loaded || [ $? = 1 ]; }} | awk 'NR <= 100 {{ print $1 - 1 }}'
            rm sent loaded",
            self.work.display()
        );
        let addresses = self.rig.host().sh(&script)?;
        let addresses: Result<Vec<u64>, _> = addresses.lines().map(str::parse).collect();
        let addresses = addresses?;
        let ends = addresses.first().zip(addresses.last());
        ensure!(
            ends.is_none_or(|(first, last)| self.runs_on_kvm && last - first < WALL_CLOCK_BYTES),
            "bytes have arrived out of date, at {addresses:x?}"
        );
        Ok(())
    }

    /// Checks that the log has not made QEMU send most of the RAM again.
    fn check_pages_sent(&self) -> Result<()> {
        let info = self.rig.guest().qmp("query-migrate", json!({}))?;
        let count = |name| info["ram"][name].as_u64().context(name);
        let sent = (count("normal")? + count("duplicate")?) * count("page-size")?;
        ensure!(sent < count("total")? * 3 / 2, "too many pages: {info}");
        Ok(())
    }

    /// Ends the QEMU that the guest has left, and continues on the one that `destination` gives.
    fn move_to(&mut self, destination: impl FnOnce(&Rig) -> Result<Vm>) -> Result<()> {
        self.check_pages_sent()?;
        self.dump("sent")?;
        self.rig.guest_mut().kill()?;
        self.await_release()?;
        let destination = destination(self.rig)?;
        self.rig.adopt_destination(destination)?;
        self.dump("loaded")?;
        self.compare_dumps()?;
        self.resume_restored()?;
        self.end_user()
    }

    fn move_through_file(&mut self) -> Result<()> {
        let (file, id) = (self.work.join("vm"), destination_id(self.runs));
        self.rig.migrate(&format!("exec:cat >{}", file.display()))?;
        let uri = format!("exec:cat {}", file.display());
        self.move_to(|rig| rig.launch_destination(&id, "guest", &uri))
    }
}

/// Takes a snapshot, lets the guest and the disk move on, and goes back to the snapshot twice.
fn restore(fixture: &mut Fixture) -> Result<()> {
    fixture.start_user(true)?;
    hmp(fixture.rig.guest(), ADD_DRIVE)?;
    hmp(fixture.rig.guest(), "savevm before")?;
    fixture.ask_peer("send")?;
    fixture.expect_user("calls", "works works works")?;
    fixture.expect_user("writes", "works works")?;
    if fixture.is_mapped {
        fixture.expect_user("memory", "intact")?;
    }
    fixture.expect_user("diverge", "done")?;
    let script = "echo first >/tmp/fs/note; umount /tmp/fs";
    fixture.rig.guest().sh(script)?;

    for (found, left) in [("first", "second"), ("second", "third")] {
        fixture.rig.guest().pause()?;
        hmp(fixture.rig.guest(), "loadvm before")?;
        fixture.resume_restored().context(found)?;
        // A new mount sees the disk as it is, beside the old mount that has never seen the note.
        let script = format!(
            "mount ${{DEVICES##* }} /tmp/fresh; cat /tmp/fresh/note
            echo {left} >/tmp/fresh/note; umount /tmp/fresh"
        );
        fixture.rig.guest().expect(&script, found)?;
    }
    fixture.end_user()?;
    let check = "e2fsck -f -n ${DEVICES##* }";
    fixture.rig.guest().sh(check).map(drop)
}

/// Does what `virsh save` and `virsh restore` do.
fn save(fixture: &mut Fixture) -> Result<()> {
    fixture.start_user(false)?;
    fixture.rig.guest().pause()?;
    fixture.move_through_file()
}

/// Migrates a running guest by way of a file, since no second daemon can have the same driver VM.
fn migrate_to_file(fixture: &mut Fixture) -> Result<()> {
    fixture.start_user(true)?;
    fixture.move_through_file()
}

/// Migrates a running guest to a QEMU that has a daemon of its own, which must come last.
fn migrate(fixture: &mut Fixture) -> Result<()> {
    const NAME: &str = "guest-migrated";
    fixture.start_user(true)?;
    let uri = format!("unix:{}", fixture.harness.work.join("migration").display());
    let daemon = fixture.rig.start_second_daemon(NAME)?;
    let destination = fixture.rig.launch_destination(NAME, NAME, &uri)?;
    fixture.rig.migrate(&uri)?;
    fixture.move_to(|_| Ok(destination))?;
    // The devices work through the second daemon.
    fixture.start_user(true)?;
    fixture.ask_peer("send")?;
    fixture.expect_user("calls", "works works works")?;
    daemon.check_running("the second daemon")
}

fn uses_kvm(fixture: &mut Fixture) -> Result<()> {
    let is_linked = || Ok(!kvm::counters(fixture.rig)?.is_null());
    (fixture.harness.deadline).until("KVM to carry the calls", TIMEOUT, is_linked)
}

fn driver_vm_stays(fixture: &mut Fixture) -> Result<()> {
    let info = fixture.rig.driver().qmp("query-migrate", json!({}))?;
    ensure!(info["blocked-reasons"].is_array(), "QEMU has said: {info}");
    Ok(())
}

/// A pty stores any 8 bytes as its window size, so this spec makes it a driver that keeps memory.
const KEEPING_SPEC: &str = "spec keeping
include <asm/ioctls.h>
include <linux/types.h>
ioctl TIOCSWINSZ: in __u64 misdeclared { self: inout bytes[4096] kept as (1) }
";

const KEEPER: &str = r#"exec python3 -c 'import array, fcntl, struct, termios
pages = array.array("B", bytes(4096))
fcntl.ioctl(3, termios.TIOCSWINSZ, struct.pack("Q", pages.buffer_info()[0]))
print("kept", flush=True)
open(0).read()' 3<$DEVICES"#;

/// QEMU refuses only while a driver can write to the guest's own pages.
fn kept_memory(harness: &Harness) -> Result<()> {
    const REASON: &str = "a driver on the host can write to guest memory";
    let (far, spec) = (harness.work.join("far"), harness.work.join("keeping.spec"));
    fs::write(&spec, KEEPING_SPEC)?;
    let quiet = far.join("quiet").display().to_string();
    let mut config = Config::new(Mode::Host)
        .setup(format!("$PROGRAMS/fault_peer {}", far.display()))
        .daemon_args([format!("--spec={quiet}={}", spec.display())])
        .devices([quiet]);
    config.memory_mib = MEMORY_MIB;
    harness.with_rig(config, |rig| {
        let guest = rig.guest();
        let keep = || {
            let keeper = guest.start(KEEPER)?;
            keeper.expect_line("kept").map(|()| keeper)
        };
        let query = || guest.qmp("query-migrate", json!({}));
        let is_blocked = || query().map(|info| info.to_string().contains(REASON));
        hmp(guest, ADD_DRIVE)?;

        let keeper = keep()?;
        for refused in [rig.migrate("exec:cat >/dev/null"), hmp(guest, "savevm a")] {
            let error = format!("{:#}", refused.err().context("QEMU has not refused")?);
            ensure!(error.contains(REASON), "QEMU has said: {error}");
        }
        keeper.finish()?;
        (harness.deadline).until("the blocker to go", TIMEOUT, || Ok(!is_blocked()?))?;
        hmp(guest, "savevm a")?;

        // During a migration, which at this rate does not end, the driver gets a copy.
        guest.qmp("migrate-set-parameters", json!({ "max-bandwidth": 4096 }))?;
        guest.qmp("migrate", json!({ "uri": "exec:cat >/dev/null" }))?;
        let keeper = keep()?;
        let info = query()?;
        ensure!(info["status"] == "active" && !is_blocked()?, "{info}");
        guest.qmp("migrate_cancel", json!({}))?;
        keeper.finish()
    })
}
