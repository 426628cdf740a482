// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Drops a worker's capabilities and sets its resource limits.

use caps::{CapSet, Capability};
use nix::sys::prctl;
use nix::sys::resource::{Resource, getrlimit, setrlimit};

use crate::limits::{MAX_DESCRIPTORS, MAX_KEPT};

/// Drops all capabilities, even root's, because drivers grant privileges by them: `CAP_SYS_ADMIN`
/// overrides `TIOCEXCL`, and lets `TIOCSSERIAL` move a port's registers.
pub fn drop_privileges() -> anyhow::Result<()> {
    let wanted = MAX_DESCRIPTORS as u64;
    if setrlimit(Resource::RLIMIT_NOFILE, wanted, wanted).is_err() {
        let (_, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
        setrlimit(Resource::RLIMIT_NOFILE, hard, hard)?;
    }
    // A driver can keep pages pinned after the engine has stopped counting their region, so the
    // kernel must enforce the limit too.
    let lockable = getrlimit(Resource::RLIMIT_MEMLOCK)?.0.min(MAX_KEPT as u64);
    setrlimit(Resource::RLIMIT_MEMLOCK, lockable, lockable)?;
    if caps::has_cap(None, CapSet::Effective, Capability::CAP_SETPCAP)? {
        caps::clear(None, CapSet::Bounding)?;
    }
    // The kernel clears the ambient set along with these.
    for set in [CapSet::Effective, CapSet::Permitted, CapSet::Inheritable] {
        caps::clear(None, set)?;
    }
    Ok(prctl::set_no_new_privs()?)
}

/// Runs `check` without effective capabilities, so that it has the same file access as a worker.
pub fn without_capabilities<T>(check: impl FnOnce() -> T) -> T {
    // Errors are ignored: at worst the check passes, and the worker's own `open` is refused later.
    let effective = caps::read(None, CapSet::Effective).unwrap_or_default();
    let _ = caps::clear(None, CapSet::Effective);
    let result = check();
    let _ = caps::set(None, CapSet::Effective, &effective);
    result
}
