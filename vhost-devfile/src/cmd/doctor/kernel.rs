// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Checks that this machine's kernel has what the daemon and QEMU need.

use std::{fs, io};

use devfile_base::sandbox::Mechanism;
use devfile_base::{sandbox, sys};
use nix::errno::Errno;
use nix::unistd::{AccessFlags, eaccess};

use super::{Check, Finding};

const SANDBOX: Check = Check("sandbox");
const MEMORY: Check = Check("memory");
const KVM: Check = Check("KVM");
const EXTENSION: Check = Check("KVM extension");

pub fn check() -> Vec<Finding> {
    let mut findings = Vec::from(sandbox::probe().map(sandbox_mechanism));
    if let Err(why) = sys::machine::check() {
        findings.push(MEMORY.failure("the daemon will not start", why.to_string()));
    }
    let cpuinfo = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let access = eaccess("/dev/kvm", AccessFlags::R_OK | AccessFlags::W_OK);
    findings.push(kvm(&cpuinfo, access));
    findings.push(extension(sys::kvm::has_extension()));
    findings
}

fn extension(present: io::Result<bool>) -> Finding {
    let relayed = "so a driver VM's calls go through the relay, and its BARs cannot be mapped";
    match present {
        Ok(true) => {
            EXTENSION.ok("KVM has it, so a driver VM's calls need not go through the relay")
        }
        Ok(false) => EXTENSION.note(format!(
            "KVM lacks it, {relayed}; it is optional: see kvm-patches/README.md"
        )),
        Err(error) => EXTENSION.note(format!("cannot ask /dev/kvm ({error}), {relayed}")),
    }
}

fn sandbox_mechanism((mechanism, present): (Mechanism, bool)) -> Finding {
    let (name, remedy) = (mechanism.name(), mechanism.remedy());
    if present {
        return SANDBOX.ok(format!("the kernel has {name}"));
    }
    SANDBOX.failure(
        format!("the kernel lacks {name}, so the daemon will not start"),
        format!("{remedy}, or give the daemon --allow-weak-sandbox"),
    )
}

fn kvm(cpuinfo: &str, access: nix::Result<()>) -> Finding {
    let slow = |why, fix| KVM.warning(format!("{why}, so VMs will be emulated, and slow"), fix);
    let mut flags = cpuinfo.split_whitespace();
    match access {
        Err(Errno::ENOENT) if cfg!(target_arch = "aarch64") => slow(
            "there is no /dev/kvm",
            "use firmware that starts Linux at EL2",
        ),
        _ if cfg!(target_arch = "x86_64") && !flags.any(|flag| flag == "vmx" || flag == "svm") => {
            slow(
                "the processor offers neither VT-x nor AMD-V",
                "turn virtualization on in the firmware, or in a VM turn nesting on",
            )
        }
        Ok(()) => KVM.ok("this user may use /dev/kvm"),
        Err(Errno::ENOENT) => slow("there is no /dev/kvm", "modprobe kvm-intel or kvm-amd"),
        Err(_) => slow(
            "this user may not use /dev/kvm",
            "add the user who runs QEMU to the group \"kvm\"",
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::super::Verdict;
    use super::*;

    #[test]
    #[cfg(target_arch = "x86_64")]
    fn each_lack_of_kvm_has_its_own_fix() {
        let fix = |cpuinfo, access| kvm(cpuinfo, access).fix.unwrap_or_default();
        assert_eq!(fix("flags : fpu svm", Ok(())), "");
        assert!(fix("flags : fpu svm_lock", Ok(())).contains("firmware"));
        assert!(fix("flags : vmx", Err(Errno::ENOENT)).contains("modprobe"));
        assert!(fix("flags : vmx", Err(Errno::EACCES)).contains("group"));
    }

    #[test]
    fn a_missing_mechanism_fails_with_its_remedy() {
        let finding = sandbox_mechanism((Mechanism::Landlock, false));
        assert_eq!(finding.verdict, Verdict::Failure);
        assert!(finding.fix.unwrap().contains("CONFIG_SECURITY_LANDLOCK"));
    }
}
