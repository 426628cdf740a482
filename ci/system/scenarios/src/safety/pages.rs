// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! A page that was mapped into a guest is unmapped there before anyone reuses it.

use std::time::Duration;

use anyhow::{Result, ensure};
use devfile_harness::Harness;
use nix::sys::signal::Signal;
use serde_json::json;
use xtask::agent::Job;
use xtask::cmd::words;
use xtask::rig::{Config, EMULATED_CPU, Mode};

const HOLD: &str = r#"exec python3 -c 'import mmap, os, sys
pages = mmap.mmap(os.open(sys.argv[1], os.O_RDWR), 64 << 12)
pages[0] = 1
print(flush=True)
sys.stdin.read()' $DEVICES"#;

/// Prints the number of pinned pages. The per-CPU counts must be folded in first.
const PINNED: &str = "echo 1 >/proc/sys/vm/stat_refresh
awk '/pin_acquired/ { n += $2 } /pin_released/ { n -= $2 } END { print n }' /proc/vmstat";

const TIMEOUT: Duration = Duration::from_secs(60);

/// Many times what a driver VM needs to free its pages, once it knows that the relay has gone.
const TIME_TO_FREE: Duration = Duration::from_secs(4);

fn with_zero(mode: Mode) -> Config {
    Config::new(mode).devices(["/dev/zero"])
}

/// The guest's QEMU is stopped, and so cannot empty its window when the relay dies.
pub fn dead_relay(harness: &Harness) -> Result<()> {
    harness.with_rig(with_zero(Mode::DriverVm), |rig| {
        let holder = rig.guest().start(HOLD)?;
        holder.line()?;
        rig.driver().expect(PINNED, "64")?;
        rig.guest().qemu().signal(Signal::SIGSTOP)?;
        rig.take_daemon()?.end_with(Signal::SIGKILL)?;
        std::thread::sleep(TIME_TO_FREE);
        rig.driver().expect(PINNED, "64")?;

        rig.guest().qemu().signal(Signal::SIGCONT)?;
        rig.driver().await_output(PINNED, "0")?;
        holder.finish()?;
        rig.start_daemon(&[])?;
        rig.guest()
            .sh("head -c 1 $DEVICES | cmp -n 1 - /dev/zero")
            .map(drop)
    })
}

/// Preloads a library into the outer VM's QEMU, which makes the guest seem to run a nested VM while
/// /tmp/vmcs12 exists.
const FAKE_VMX: &str = r#"gcc -shared -fPIC -o /tmp/fake_vmx.so -x c - <<'END'
#include <fcntl.h>
#include <linux/kvm.h>
#include <sys/syscall.h>
#include <unistd.h>
int ioctl(int fd, unsigned long cmd, struct kvm_nested_state *state)
{
    if ((unsigned)cmd == KVM_SET_NESTED_STATE)
        return 0;
    if ((unsigned)cmd != KVM_GET_NESTED_STATE)
        return syscall(SYS_ioctl, fd, cmd, state);
    int file = open("/tmp/vmcs12", O_RDONLY);
    state->flags = read(file, state->data.vmx[0].vmcs12, 4096) > 0 ? KVM_STATE_NESTED_GUEST_MODE : 0;
    close(file);
    return 0;
}
END
sed -i 's|--library-path|--preload /tmp/fake_vmx.so &|' /usr/local/bin/qemu-system-x86_64
echo 0 >/sys/module/kvm/parameters/report_ignored_msrs
echo 1 >/sys/module/kvm/parameters/ignore_msrs"#;

/// Writes a fake VMCS12. The arguments are the pin-based and processor-based controls, and the
/// addresses of the virtual-APIC page and the posted-interrupt descriptor.
const WRITE_VMCS12: &str = r#"python3 -c 'import struct, sys
pin, cpu, apic, posted = (int(word, 0) for word in sys.argv[1:])
open("/tmp/vmcs12", "wb").write(struct.pack("96xQ8xQ624xII", apic, posted, pin, cpu))'"#;

/// Nested VMX needs Intel's hardware, so `FAKE_VMX` gives QEMU the answers that KVM would.
pub fn nested_vm(harness: &Harness) -> Result<()> {
    let cpu = format!("{EMULATED_CPU},+vmx,x-force-features=on");
    let config = Config {
        setup: Some(FAKE_VMX.into()),
        guest_qemu_args: vec!["-cpu".into(), cpu, "-no-shutdown".into()],
        ..with_zero(Mode::NestedHost)
    };
    harness.with_rig(config, |rig| {
        let (ram, no_ram) = ("0x1000000", "0x4000000000");
        let unmap = |vmcs12: String| {
            rig.outer().sh(&format!("{WRITE_VMCS12} {vmcs12}"))?;
            rig.guest().spawn(Job::shell(HOLD))
        };
        unmap(format!("0x80 0x200000 {ram} {ram}"))?
            .wait()?
            .success()?;
        unmap(format!("0 0 {no_ram} {no_ram}"))?.wait()?.success()?;
        rig.guest().sh("true")?;

        unmap(format!("0x80 0x200000 {no_ram} {ram}"))?;
        // With the rig's -no-reboot, a reset is a shutdown.
        harness.deadline.until("the guest's reset", TIMEOUT, || {
            let status = rig.guest().qmp("query-status", json!({}))?;
            Ok(status["status"] == "shutdown")
        })?;
        rig.guest_mut().kill()
    })
}

pub fn enlightened_vmcs(harness: &Harness) -> Result<()> {
    let args = "-nodefaults -display none -cpu qemu64,+vmx,x-force-features=on,hv-evmcs=on \
        -object memory-backend-memfd,id=mem,size=128M,share=on -machine memory-backend=mem \
        -chardev socket,id=c,path=absent,reconnect-ms=500 -device virtio-devfile,chardev=c";
    let job = Job::new([&harness.artifacts.qemu]).args(words(args));
    let output = harness.host.run(job)?;
    let text = output.describe("QEMU");
    ensure!(output.status == 1 && text.contains("hv-evmcs=off"), text);
    Ok(())
}
