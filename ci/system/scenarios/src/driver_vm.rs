// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! `vhost-devfile driver-vm` builds and supervises a driver VM, whose devices a guest uses.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use devfile_harness::launcher::{
    self, KEYBOARD, KEYBOARD_MODULES, LONG_TIMEOUTS, Launcher, SERIAL, SERIAL_MODULES, USE_PORT,
};
use devfile_harness::{Harness, Scenario};
use nix::sys::signal::{Signal, kill};
use serde_json::json;
use xtask::agent::{Job, Process};
use xtask::checkout::{self, Snapshot};
use xtask::rig::{Rig, option_value, qmp};
use xtask::setup::modules;
use xtask::setup::stock_qemu::StockQemu;

const TIMEOUT: Duration = Duration::from_secs(400);
const GUARANTEED_TIME: Duration = Duration::from_secs(5);

pub const ALL: &[Scenario] = &[Scenario::new(
    "driver-vm/port-returns-after-a-panic",
    400,
    panic,
)];

pub const SLOW: &[Scenario] = &[
    Scenario::new(
        "driver-vm/shared-vm-returns-after-a-hang-and-a-kill",
        400,
        hang_and_kill,
    ),
    Scenario::new("driver-vm/a-vm-each-within-its-classes", 400, a_vm_each),
    Scenario::new("driver-vm/stuck-driver-is-replaced", 400, stuck_driver),
    Scenario::new(
        "driver-vm/guests-share-a-port-that-outlasts-a-panic",
        400,
        |harness| shared_and_reattached(harness, None),
    ),
    Scenario::new("driver-vm/shared-port/debian-12", 400, |harness| {
        shared_and_reattached(harness, Some(StockQemu::Bookworm))
    }),
    Scenario::new("driver-vm/shared-port/debian-13", 400, |harness| {
        shared_and_reattached(harness, Some(StockQemu::Trixie))
    }),
    Scenario::new("driver-vm/disk-and-nic-outlast-a-panic", 400, disk_and_nic),
];

/// Lets QMP's `inject-nmi` panic the kernel.
const NMI_PANICS: &str = "--kernel-arg=unknown_nmi_panic";

const REATTACH: [&str; 2] = [
    "--relay-arg=--reattach",
    "--relay-arg=--reattach-timeout=300",
];

/// Makes 16 reads of 8 MiB at once, which together are as large as the driver VM's memory.
const LARGE_READS: &str = "until [ -e /dev/devfile/zero ]; do sleep 0.1; done
seq 16 | xargs -P16 -I{} dd if=/dev/devfile/zero of=/dev/null bs=8M count=2 status=none";

const FIND_KEYBOARD: &str = "until [ -e /dev/input/by-id/usb-QEMU*-event-kbd ]; do sleep 0.1; done";

/// Prints a line when it is ready, and then the type, code and value of the first key's event.
const READ_KEY: &str = r#"
import glob, struct
[path] = glob.glob("/dev/input/by-id/usb-QEMU*-event-kbd")
with open(path, "rb", buffering=0) as node:
    print("open", flush=True)
    while (event := struct.unpack("16xHHi", node.read(24)))[0] != 1:
        pass
    print(*event)
"#;

struct Files {
    qemu: PathBuf,
    image: PathBuf,
    socket: PathBuf,
    monitor: PathBuf,
}

impl Files {
    fn build(harness: &Harness, name: &str, modules: &[&str]) -> Result<Self> {
        let image = harness.work.join(name);
        launcher::build(&harness.host, harness.artifacts, &image, modules)?;
        Ok(Self {
            qemu: harness.artifacts.qemu.clone(),
            socket: image.with_extension("sock"),
            monitor: image.with_extension("qmp"),
            image,
        })
    }

    /// Starts a VM that has a serial port and a keyboard, whether or not it has their drivers.
    fn start(&self, harness: &Harness, relay_option: &str, options: &[&str]) -> Result<Launcher> {
        let monitor = format!("unix:{},server=on,wait=off", option_value(&self.monitor));
        let job = launcher::command_on(&self.qemu, harness.artifacts, &self.image)?
            .args([Path::new(relay_option), &self.socket])
            .args(options)
            .args(["--", "-qmp", &monitor])
            .args(launcher::looped_port(&self.image.with_extension("line"))?)
            .args(["-device", "usb-kbd"]);
        Launcher::start(&harness.host, job)
    }

    fn inject_nmi(&self) -> Result<()> {
        qmp::execute(&self.monitor, "inject-nmi", json!({})).map(drop)
    }

    fn use_keyboard(&self, rig: &Rig) -> Result<()> {
        rig.guest().sh(FIND_KEYBOARD)?;
        let reader = rig.guest().spawn(Job::new(["python3", "-c", READ_KEY]))?;
        reader.line()?;
        let keys = json!({ "keys": [{ "type": "qcode", "data": "a" }] });
        qmp::execute(&self.monitor, "send-key", keys)?;
        let event = reader.line()?;
        ensure!(event == "1 30 1", "KEY_A came as {event}");
        Ok(())
    }
}

/// Starts a read of the port that nothing will answer.
fn blocked_reader(harness: &Harness, rig: &Rig) -> Result<Process> {
    let reader = Job::shell("echo $$; exec cat /dev/ttyUSB0");
    let reader = rig.guest().spawn(reader)?;
    let pid = reader.line()?;
    harness.deadline.until("the read to block", TIMEOUT, || {
        // The file starts with the number of the blocked system call (0, read) and its descriptor
        // (3).
        let call = rig.guest().sh(&format!("cat /proc/{pid}/syscall"))?;
        Ok(call.starts_with("0 0x3 "))
    })?;
    Ok(reader)
}

fn check_released(reader: &Process) -> Result<()> {
    let output = reader
        .wait_for(GUARANTEED_TIME)?
        .context("the read still blocks")?;
    let error = String::from_utf8_lossy(&output.stderr);
    ensure!(error.contains("No such device"), output.describe("cat"));
    Ok(())
}

fn panic(harness: &Harness) -> Result<()> {
    let files = Files::build(harness, "serial", SERIAL_MODULES)?;
    let console = harness.work.join("console");
    let log = format!("--console-log={}", console.display());
    let own = [
        SERIAL,
        "--device=/dev/zero",
        "--memory=128",
        NMI_PANICS,
        &log,
    ];
    let options = [&own[..], &LONG_TIMEOUTS].concat();
    let mut launcher = files.start(harness, "--socket-path", &options)?;
    harness.with_rig(launcher::guest_of(&[&files.socket]), |rig| {
        launcher.up()?;
        rig.guest().sh(LARGE_READS)?;
        rig.guest().sh(USE_PORT)?;

        let reader = blocked_reader(harness, rig)?;
        files.inject_nmi()?;
        launcher.fails("Kernel panic - not syncing: NMI")?;
        check_released(&reader)?;
        let qemu = launcher.up()?;
        rig.guest().sh(USE_PORT)?;

        let status = std::fs::read_to_string(format!("/proc/{qemu}/status"))?;
        ensure!(status.contains("Seccomp:\t2"), "QEMU has no sandbox");
        let console = std::fs::read_to_string(&console)?;
        let boots = console.matches("now attached to ttyUSB0").count();
        ensure!(boots == 2, "the console's log lacks a boot:\n{console}");

        launcher.stop()?;
        ensure!(kill(qemu, None).is_err(), "QEMU outlives its supervisor");
        ensure!(!files.socket.exists(), "the relay's socket is left");
        Ok(())
    })
}

/// Two drivers share a VM, and the relay is started separately from the launcher.
fn hang_and_kill(harness: &Harness) -> Result<()> {
    let modules = [SERIAL_MODULES, KEYBOARD_MODULES].concat();
    let files = Files::build(harness, "shared", &modules)?;
    let guest_socket = harness.work.join("guest.sock");
    let relay = Job::new([&harness.artifacts.product()?.daemon])
        .args([Path::new("--socket-path"), &guest_socket])
        .args([Path::new("--link-socket"), &files.socket])
        .args(["--heartbeat-timeout=60"])
        .args(["--allow-class=tty", "--allow-class=evdev"])
        .args(["--allow-input=keyboard"]);
    harness.host.spawn(relay)?;
    // With this option, a kernel that has panicked spins for ever instead of rebooting.
    let hangs = "--kernel-arg=panic=0";
    let options = [SERIAL, KEYBOARD, NMI_PANICS, hangs, "--hang-timeout=12"];
    let mut launcher = files.start(harness, "--link-socket", &options)?;

    harness.with_rig(launcher::guest_of(&[&guest_socket]), |rig| {
        let use_both = || {
            rig.guest()
                .sh(USE_PORT)
                .and_then(|_| files.use_keyboard(rig))
        };
        launcher.up()?;
        use_both()?;

        let reader = blocked_reader(harness, rig)?;
        files.inject_nmi()?;
        launcher.fails("no sign of life")?;
        check_released(&reader)?;
        let qemu = launcher.up()?;
        use_both().context("after a hang")?;

        let reader = blocked_reader(harness, rig)?;
        kill(qemu, Signal::SIGKILL)?;
        check_released(&reader)?;
        launcher.fails("SIGKILL")?;
        launcher.up()?;
        use_both().context("after a kill")?;
        launcher.stop()
    })
}

fn a_vm_each(harness: &Harness) -> Result<()> {
    let modules = [SERIAL_MODULES, KEYBOARD_MODULES].concat();
    let start = |class: &str| {
        let files = Files::build(harness, class, &modules)?;
        let options = [
            &[SERIAL, KEYBOARD, "--allow-class", class][..],
            &LONG_TIMEOUTS,
        ]
        .concat();
        let launcher = files.start(harness, "--socket-path", &options)?;
        anyhow::Ok((files, launcher))
    };
    let (serial_files, mut serial) = start("tty")?;
    let (input_files, mut input) = start("evdev")?;
    let config = launcher::guest_of(&[&serial_files.socket, &input_files.socket]);
    harness.with_rig(config, |rig| {
        // Each VM offers both devices, and its relay lets one through.
        serial.expect("class \"evdev\" is not allowed")?;
        input.expect("class \"tty\" is not allowed")?;
        rig.guest().sh(USE_PORT)?;
        input_files.use_keyboard(rig)?;
        let nodes = rig.guest().sh("cat /sys/class/devfile/*/devname")?;
        ensure!(nodes.lines().count() == 2, "the guest has:\n{nodes}");

        let reader = blocked_reader(harness, rig)?;
        serial.stop()?;
        check_released(&reader)?;
        input_files.use_keyboard(rig)
    })
}

/// A driver hangs while the rest of its VM works, so the launcher and the relay still get their
/// heartbeats. Only the kernel's hung-task check notices.
fn stuck_driver(harness: &Harness) -> Result<()> {
    let source = Snapshot::take(
        &checkout::top().join("ci/system/scenarios/modules/stuck"),
        |_| true,
    )?;
    modules::make(&harness.artifacts.root, &source, &harness.work, &[])?;
    let module = format!("{}/stuck.ko node=tarpit", harness.work.display());
    let files = Files::build(harness, "image", &[&module])?;
    let options = [
        "--device=/dev/tarpit",
        "--relay-arg=--spec=stream",
        "--kernel-arg=sysctl.kernel.hung_task_timeout_secs=8",
    ];
    let options = [&options[..], &LONG_TIMEOUTS].concat();
    let mut launcher = files.start(harness, "--socket-path", &options)?;
    harness.with_rig(launcher::guest_of(&[&files.socket]), |rig| {
        let open =
            "until [ -e /dev/devfile/tarpit ]; do sleep 0.1; done; exec </dev/devfile/tarpit";
        launcher.up()?;
        let reader = rig.guest().spawn(Job::shell(&format!("{open}; cat")))?;
        launcher.fails("hung_task")?;
        check_released(&reader)?;
        launcher.up()?;
        rig.guest().sh(open).map(drop)
    })
}

/// Holds the serial port open. Sends each line of standard input through it, and prints what comes
/// back, with the port's speed.
const ECHO_LINES: &str = r#"exec 3<>/dev/ttyUSB0
stty raw -echo 57600 <&3
while read -r line; do
    echo "$line" >&3
    read -r back <&3
    echo "$back at $(stty speed <&3)"
done"#;

/// The one guest has three virtio-devfile devices, which the daemon takes for three guests. `qemu`
/// is for the driver VM.
fn shared_and_reattached(harness: &Harness, qemu: Option<StockQemu>) -> Result<()> {
    let mut files = Files::build(harness, "serial", SERIAL_MODULES)?;
    files.qemu = qemu.map_or(Ok(files.qemu), StockQemu::get)?;
    let path = |name: &str| harness.work.join(name);
    let option = |flag: &str, name| format!("--{flag}={}", path(name).display());
    let own = [
        option("socket-path", "second.sock"),
        option("link-socket", "first.link"),
        option("link-socket", "second.link"),
        option("link-socket", "spare.link"),
    ];

    let own = own.each_ref().map(String::as_str);
    let options = [&[SERIAL, NMI_PANICS][..], &own, &REATTACH, &LONG_TIMEOUTS].concat();
    let mut launcher = files.start(harness, "--socket-path", &options)?;
    let config = launcher::guest_of(&[&files.socket, &path("second.sock"), &path("late.sock")]);
    harness.with_rig(config, |rig| {
        let await_ports = |count| {
            let ports = "$(ls /dev | grep -c ttyUSB)";
            rig.guest()
                .sh(&format!("until [ {ports} = {count} ]; do sleep 0.1; done"))
        };
        launcher.up()?;
        await_ports(2)?;
        let holder = rig.guest().start(ECHO_LINES)?;
        let echo = |word: &str| {
            holder.expect(word, &format!("{word} at 57600"))?;
            let open = "for port in /dev/ttyUSB*; do (: <$port) 2>&1 || true; done | grep -c busy";
            rig.guest().sh(open)
        };
        ensure!(echo("before")? == "1", "the port is not exclusive");

        let add = Job::new([&harness.artifacts.product()?.daemon])
            .args([Path::new("guest"), Path::new("add"), &files.socket])
            .args([
                option("socket-path", "late.sock"),
                option("link-socket", "spare.link"),
            ]);
        harness.host.run(add)?.success()?;
        await_ports(3)?;

        files.inject_nmi()?;
        launcher.fails("Kernel panic - not syncing: NMI")?;
        ensure!(echo("after")? == "2", "the port is no longer exclusive");
        launcher.stop()
    })
}

/// The other end of the forwarded NIC's cable is the guest's own virtio-net device, in a network
/// namespace.
const USE_DISK_AND_NIC: &str = "modprobe virtio_net
until [ -e /dev/vdfwda ] && [ -e /sys/class/net/fwd0 ]; do sleep 0.1; done
udevadm settle
$PROGRAMS/ext4.sh /dev/vdfwda >/dev/null
mkdir /tmp/fs; mount /dev/vdfwda /tmp/fs
own=$(ls /sys/bus/virtio/drivers/virtio_net/*/net)
ip netns add peer; ip link set $own netns peer up
ip -n peer address add 10.0.0.1/24 dev $own
ip link set fwd0 up; ip address add 10.0.0.2/24 dev fwd0
cat /sys/class/net/fwd0/address";

const STILL_WORK: &str = "cp /tmp/fs/numbers /tmp/fs/copy; sync /tmp/fs/copy
until ping -c 1 -W 1 10.0.0.1; do :; done";

fn disk_and_nic(harness: &Harness) -> Result<()> {
    let files = Files::build(harness, "server", &["nvme", "e1000e", "macvtap"])?;
    let [disk, cable] = ["disk", "cable"].map(|name| harness.work.join(name));
    std::fs::File::create(&disk)?.set_len(32 << 20)?;
    let cable = format!(
        "stream,id=net,addr.type=unix,addr.path={}",
        option_value(&cable)
    );
    let monitor = format!("unix:{},server=on,wait=off", option_value(&files.monitor));
    let job = launcher::command(harness.artifacts, &files.image)?
        .args([Path::new("--socket-path"), &files.socket])
        .args(["--device=/dev/nvme0n1", "--nic=eth0", NMI_PANICS])
        .args(REATTACH)
        .args(LONG_TIMEOUTS)
        .args(["--", "-qmp", &monitor])
        .args(["-device", "nvme,drive=disk,serial=ours"])
        .args([
            "-drive",
            &format!("if=none,id=disk,format=raw,file={}", option_value(&disk)),
        ])
        .args(["-netdev", &format!("{cable},server=off,reconnect-ms=200")])
        .args([
            "-device",
            "e1000e,netdev=net,romfile=,mac=02:00:00:00:00:02",
        ]);
    let mut launcher = Launcher::start(&harness.host, job)?;
    let mut config = launcher::guest_of(&[&files.socket]);
    let own = format!("{cable},server=on");
    let own = [
        "-netdev",
        &own,
        "-device",
        "virtio-net-pci,netdev=net,romfile=",
    ];
    config.guest_qemu_args.extend(own.map(String::from));
    harness.with_rig(config, |rig| {
        launcher.up()?;
        let address = rig.guest().sh(USE_DISK_AND_NIC)?;
        ensure!(address == "02:00:00:00:00:02", "the guest has {address}");
        rig.guest().sh(STILL_WORK)?;
        files.inject_nmi()?;
        launcher.fails("Kernel panic - not syncing: NMI")?;
        rig.guest().sh(STILL_WORK)?;
        rig.guest().sh("umount /tmp/fs; e2fsck -f -n /dev/vdfwda")?;
        launcher.stop()
    })
}
