// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! `cargo xtask footprint`: what an idle driver VM with a serial port and a keyboard costs.

use std::fs;
use std::path::{Path, PathBuf};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use devfile_harness::compare::inhibit_input;
use devfile_harness::launcher::{self, KEYBOARD, LONG_TIMEOUTS, Launcher, SERIAL, USE_PORT};
use nix::unistd::Pid;
use xtask::agent::{Agent, Deadline, Job};
use xtask::checkout;
use xtask::cmd::Run;
use xtask::rig::{self, Rig};
use xtask::setup::Artifacts;

const MEMORY_MIB: u32 = 128;
const MEMORY_STEP_MIB: u32 = 4;

/// How long to wait for the work that follows a boot to end.
const SETTLE: Duration = Duration::from_secs(15);
const TIMEOUT: Duration = Duration::from_secs(180);

/// Takes the daemon's place in the image that is measured for comparison.
const BARE_INIT: &str = r#"#!/busybox sh
for module in /modules/*.ko; do /busybox insmod "$module" || exit; done
/busybox rm -r /modules
echo "vhost-devfile: absent"
exec /busybox sleep 1000000
"#;

/// The kernel unpacks archives in turn, so the second /init replaces the first.
const APPEND_BARE_INIT: &str = "cp /usr/bin/busybox . && chmod 755 init &&
printf 'busybox\\ninit\\n' | busybox cpio -o -H newc -R 0:0 >>initramfs";

#[derive(clap::Args)]
pub struct Args {
    /// How long to watch the idle VMs
    #[arg(long, default_value = "60", value_parser = clap::value_parser!(u64).range(1..))]
    seconds: u64,
    /// Also search for the least memory that works
    #[arg(long)]
    least_memory: bool,
}

struct Fixture<'a> {
    artifacts: &'a Artifacts,
    host: &'a Agent,
    work: PathBuf,
    deadline: Deadline,
}

pub fn run(args: Args) -> Result<()> {
    let artifacts = Artifacts::all()?;
    let deadline = Deadline::default();
    let (host, work) = rig::scratch_agent(deadline.clone())?;
    let (image, bare_image) = (work.join("image"), work.join("bare-image"));
    let modules = [launcher::SERIAL_MODULES, launcher::KEYBOARD_MODULES].concat();
    for image in [&image, &bare_image] {
        launcher::build(&host, &artifacts, image, &modules)?;
    }
    checkout::write(&bare_image.join("init"), BARE_INIT)?;
    let mut append = artifacts.root.command(&bare_image, "sh");
    append.args(["-c", APPEND_BARE_INIT]).read()?;

    let fixture = Fixture {
        artifacts: &artifacts,
        host: &host,
        work,
        deadline: deadline.clone(),
    };
    deadline.set(TIMEOUT);
    let mut full = fixture.start(&image, "guest", MEMORY_MIB, TIMEOUT)?;
    // A VM without the daemon never reports that it is up, so give it a boot timeout that cannot
    // run out.
    let mut bare = fixture.start(&bare_image, "nobody", MEMORY_MIB, 1000 * TIMEOUT)?;
    let config = launcher::guest_of(&[&fixture.work.join("guest")]);
    let rig = Rig::boot(&artifacts, config, deadline.clone())?;
    let qemu = full.up()?;
    bare.expect("in the driver VM: absent")?;
    let bare_qemu = fixture.qemu_of("nobody")?;
    rig.guest().sh(USE_PORT)?;
    // An idle guest has no call in flight, but its console would keep reading the keyboard.
    let keyboard = "test -e /dev/input/by-id/usb-QEMU*-event-kbd";
    rig.guest().await_true(keyboard, TIMEOUT)?;
    inhibit_input(rig.guest(), true)?;

    sleep(SETTLE);
    let (start, before) = (Instant::now(), [cpu_time(qemu)?, cpu_time(bare_qemu)?]);
    sleep(Duration::from_secs(args.seconds));
    let (after, elapsed) = ([cpu_time(qemu)?, cpu_time(bare_qemu)?], start.elapsed());

    let how = if rig::has_kvm() { "KVM" } else { "emulation" };
    println!("A driver VM of {MEMORY_MIB} MiB, idle for {elapsed:.0?}, under {how}\n");
    println!("| QEMU's process | CPU | Resident | Of that, the VM's RAM and arena |");
    println!("|---|---|---|---|");
    let rows = [("With the daemon", qemu), ("Without", bare_qemu)];
    for (index, (name, pid)) in rows.into_iter().enumerate() {
        let used = after[index].saturating_sub(before[index]);
        let percent = 100.0 * used.div_duration_f64(elapsed);
        let (resident, shared) = (status_mib(pid, "VmRSS")?, status_mib(pid, "RssShmem")?);
        println!("| {name} | {percent:.3}% | {resident} MiB | {shared} MiB |");
    }
    let size = |name| fs::metadata(image.join(name)).map(|file| file.len() >> 10);
    let (kernel, initramfs) = (size("kernel")?, size("initramfs")?);
    println!("\nKernel: {kernel} KiB. Initramfs: {initramfs} KiB.");

    deadline.set(TIMEOUT);
    full.stop()?;
    bare.stop()?;
    if args.least_memory {
        let least = fixture.least_memory(&rig, &image)?;
        println!("Least memory, to {MEMORY_STEP_MIB} MiB: {least} MiB.");
    }
    Ok(())
}

impl Fixture<'_> {
    fn start(&self, image: &Path, socket: &str, mib: u32, boot: Duration) -> Result<Launcher> {
        let fifo = self.work.join(format!("{socket}-{mib}.line"));
        let job = launcher::command(self.artifacts, image)?
            .args([Path::new("--socket-path"), &self.work.join(socket)])
            .args([SERIAL, KEYBOARD])
            .args(LONG_TIMEOUTS)
            .args([format!("--memory={mib}")])
            .args([format!("--boot-timeout={}", boot.as_secs())])
            .args(["--", "-pidfile"])
            .args([self.work.join(format!("{socket}.pid"))])
            .args(launcher::looped_port(&fifo)?)
            .args(["-device", "usb-kbd"]);
        Launcher::start(self.host, job)
    }

    fn qemu_of(&self, socket: &str) -> Result<Pid> {
        let pid = fs::read_to_string(self.work.join(format!("{socket}.pid")))?;
        Ok(Pid::from_raw(pid.trim().parse()?))
    }

    fn least_memory(&self, rig: &Rig, image: &Path) -> Result<u32> {
        let (mut fails, mut works) = (0, MEMORY_MIB);
        while works - fails > MEMORY_STEP_MIB {
            let mib = fails.midpoint(works);
            self.deadline.set(TIMEOUT);
            rig.guest()
                .sh("while [ -e /dev/ttyUSB0 ]; do sleep 0.1; done")?;
            let mut launcher = self.start(image, "guest", mib, Duration::from_secs(45))?;
            let user = rig.guest().spawn(Job::shell(USE_PORT))?;
            let worked = launcher.up().is_ok()
                && (user.wait_for(Duration::from_secs(20))?).is_some_and(|end| end.status == 0);
            eprintln!("xtask: {mib} MiB {}", if worked { "work" } else { "fail" });
            *(if worked { &mut works } else { &mut fails }) = mib;
            for process in [&user, &launcher.process] {
                process.end_with(nix::sys::signal::Signal::SIGTERM)?;
            }
        }
        Ok(works)
    }
}

/// Sums the CPU time of a process's threads from `schedstat`, because `stat` counts only in steps
/// of 10 ms.
fn cpu_time(pid: Pid) -> Result<Duration> {
    let mut total = 0;
    for thread in fs::read_dir(format!("/proc/{pid}/task"))? {
        let text = fs::read_to_string(thread?.path().join("schedstat"))?;
        total += text.split(' ').next().unwrap_or_default().parse::<u64>()?;
    }
    ensure!(total > 0, "this kernel does not fill in /proc/*/schedstat");
    Ok(Duration::from_nanos(total))
}

fn status_mib(pid: Pid, field: &str) -> Result<u64> {
    let status = fs::read_to_string(format!("/proc/{pid}/status"))?;
    let mut words = status.split_whitespace();
    words.find(|word| word.strip_suffix(':') == Some(field));
    let kib: u64 = words.next().context(field.to_owned())?.parse()?;
    Ok(kib >> 10)
}
