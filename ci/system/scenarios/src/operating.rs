// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! `list`, `doctor`, `status` and `--trace`, with a real QEMU, guest driver and devices.

use std::time::Duration;

use anyhow::{Result, ensure};
use devfile_harness::{Harness, Scenario};
use serde_json::{Value, json};
use xtask::agent::Job;
use xtask::rig::{Config, Mode, Rig};

const TIMEOUT: Duration = Duration::from_secs(300);

pub const ALL: &[Scenario] = &[Scenario::new("operating/host", 300, host)];

pub const SLOW: &[Scenario] = &[Scenario::new("operating/driver-vm", 300, driver_vm)];

/// Makes a call that the guest's driver itself refuses, and keeps a file and a mapping.
const HOLD_ZERO: &str = r#"
import fcntl, mmap, os, sys
fd = os.open(os.environ["DEVICES"], os.O_RDWR)
os.write(fd, b"hi\n")
try:
    fcntl.ioctl(fd, 0x5204)
except PermissionError:
    pages = mmap.mmap(fd, 8192)
    print("holding", flush=True)
    sys.stdin.read()
"#;

/// Keeps a camera, a mapped buffer, and a descriptor that VIDIOC_EXPBUF has made.
const HOLD_BUFFER: &str = r#"
import fcntl, mmap, os, struct, sys
fd = os.open(os.environ["DEVICES"].split()[0], os.O_RDWR)
fcntl.ioctl(fd, 0xC0145608, struct.pack("III8x", 2, 1, 1))
fcntl.ioctl(fd, 0xC0405610, struct.pack("I60x", 1))
pages = mmap.mmap(fd, 8192)
try:
    fcntl.ioctl(fd, 0xC0045627, bytes(4))
except PermissionError:
    print("holding", flush=True)
    sys.stdin.read()
"#;

/// Runs `doctor` on nodes that root, without its capabilities, cannot open or can only read.
const DOCTOR_ON_NODES: &str = r#"cd /dev
mknod -m 660 grouped c 1 5
chown nobody:video grouped
mknod -m 400 readable c 1 5
chown nobody:dialout ttyS0
if vhost-devfile doctor --device grouped --device readable; then exit 1; fi
vhost-devfile doctor || test $? = 1
vhost-devfile list"#;

/// Checks that `output` contains each text, ignoring differences in white space.
fn expect(output: &str, texts: &[&str]) -> Result<()> {
    let words = Vec::from_iter(output.split_whitespace()).join(" ");
    for text in texts {
        ensure!(words.contains(text), "no `{text}` in:\n{output}");
    }
    Ok(())
}

fn on_host(harness: &Harness, arguments: &[&str]) -> Result<String> {
    let product = harness.artifacts.product()?;
    let job = Job::new([&product.daemon]).args(arguments);
    Ok(String::from_utf8(harness.host.run(job)?.success()?)?)
}

fn socket(harness: &Harness) -> String {
    harness.work.join("daemon.status").display().to_string()
}

fn with_status_socket(harness: &Harness, option: &str) -> Vec<String> {
    vec![
        format!("--status-socket={}", socket(harness)),
        option.into(),
    ]
}

fn status(harness: &Harness) -> Result<Value> {
    let arguments = ["status", "--json", "--interval=0.01", &socket(harness)];
    Ok(serde_json::from_str::<Value>(&on_host(harness, &arguments)?)?[0].take())
}

/// Checks the status while `program` holds `files` and two mapped pages, and after it.
fn check_status(
    harness: &Harness,
    rig: &Rig,
    program: &str,
    files: u64,
    refusal: Value,
) -> Result<()> {
    let held = |status: &Value| {
        ["open_files", "mappings", "mapped_bytes"].map(|key| status["guests"][0][key].as_u64())
    };
    let holder = Job::new(["python3", "-c", program]).keep_stdin();
    let holder = rig.guest().spawn(holder)?;
    holder.expect_line("holding")?;
    let during = status(harness)?;
    ensure!(held(&during) == [files, 1, 8192].map(Some), "{during:#}");
    ensure!(during["refusals"][0] == refusal, "{during:#}");

    let text = on_host(harness, &["status", "--interval=0.01", &socket(harness)])?;
    expect(
        &text,
        &[&format!("open files: {files}; mappings: 1 (8 KiB)")],
    )?;

    holder.finish()?;
    harness.deadline.until("all to be let go", TIMEOUT, || {
        Ok(held(&status(harness)?) == [Some(0); 3])
    })
}

fn host(harness: &Harness) -> Result<()> {
    let qemu = format!("--qemu={}", harness.artifacts.qemu.display());
    let findings = on_host(harness, &["doctor", &qemu, "--device=/dev/zero"])?;
    expect(&findings, &["ok QEMU's device it has virtio-devfile"])?;

    let config = Config::new(Mode::Host)
        .devices(["/dev/zero"])
        .daemon_args(with_status_socket(harness, "--trace-payload=8"));
    harness.with_rig(config, |rig| {
        let call = "ioctl RNDZAPENTCNT";
        let refusal = json!({ "node": "zero", "call": call, "error": "EPERM", "count": 1 });
        check_status(harness, rig, HOLD_ZERO, 1, refusal)?;
        expect(
            &rig.guest().sh(DOCTOR_ON_NODES)?,
            &[
                "FAIL nodes grouped: permission denied Fix: add this user to the group \"video\"",
                "warn nodes readable: this user may only read it Fix:",
                "/dev/ttyS0: permission denied Fix: add this user to the group \"dialout\"",
                "/dev/ttyS0 tty tty denied",
            ],
        )?;
        expect(
            &rig.end_daemon_for_log()?,
            &[
                "open(\"zero\", O_RDWR) = ",
                "<zero>, \"hi\\n\", 3) = 3",
                "<zero>, RNDZAPENTCNT) = -1 EPERM (Operation not permitted) (refused)",
            ],
        )
    })
}

fn driver_vm(harness: &Harness) -> Result<()> {
    let tablet = ["-device", "qemu-xhci", "-device", "usb-tablet,serial=T1"];
    let mut daemon_args = with_status_socket(harness, "--trace");
    daemon_args.push("--deny-ioctl=VIDIOC_S_INPUT".into());
    let config = Config::default()
        .setup("modprobe vivid node_types=0x1; udevadm settle")
        .devices(["/dev/video0"])
        .qemu_args(tablet)
        .daemon_args(daemon_args);
    harness.with_rig(config, |rig| {
        let call = "ioctl VIDIOC_S_INPUT";
        let refusal = json!({ "node": "video0", "call": call, "error": "EPERM", "count": 1 });
        check_status(harness, rig, HOLD_BUFFER, 2, refusal)?;
        let survey =
            "vhost-devfile doctor --device usb:0627:0001 || test $? = 1; vhost-devfile list";
        expect(
            &rig.driver().sh(survey)?,
            &[
                "/dev/hidraw0 has the spec \"hidraw\"",
                "/dev/video0 video4linux v4l2 read-write vivid-000-vid-cap",
                "/dev/hidraw0 hidraw hidraw read-write usb:0627:0001:T1",
                "usb - read-write QEMU USB Tablet",
            ],
        )?;
        // The engine loses its link, and may end.
        rig.take_engine()?;
        expect(
            &rig.end_daemon_for_log()?,
            &[
                "<video0>, VIDIOC_EXPBUF, ...) = 0 (made ",
                "<video0>, 8192, PROT_READ|PROT_WRITE, MAP_SHARED, 0x0) = rw:",
            ],
        )
    })
}
