// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Capabilities and resource limits.

use caps::{CapSet, Capability};
use nix::sys::prctl;
use nix::sys::resource::{Resource, getrlimit, setrlimit};

use crate::limits::{MAX_DESCRIPTORS, MAX_KEPT};

/// Drivers take a caller's privilege from its capabilities: `CAP_SYS_ADMIN` ignores `TIOCEXCL`,
/// and lets `TIOCSSERIAL` move a port's registers. So even root keeps none.
pub fn drop_privileges() -> anyhow::Result<()> {
    let wanted = MAX_DESCRIPTORS as u64;
    if setrlimit(Resource::RLIMIT_NOFILE, wanted, wanted).is_err() {
        let (_, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
        setrlimit(Resource::RLIMIT_NOFILE, hard, hard)?;
    }
    // A driver's pins can outlast the regions that the engine counts.
    let lockable = getrlimit(Resource::RLIMIT_MEMLOCK)?.0.min(MAX_KEPT as u64);
    setrlimit(Resource::RLIMIT_MEMLOCK, lockable, lockable)?;
    if caps::has_cap(None, CapSet::Effective, Capability::CAP_SETPCAP)? {
        caps::clear(None, CapSet::Bounding)?;
    }
    // The ambient set follows these.
    for set in [CapSet::Effective, CapSet::Permitted, CapSet::Inheritable] {
        caps::clear(None, set)?;
    }
    Ok(prctl::set_no_new_privs()?)
}

/// Runs `check` with the access to files that a worker has.
pub fn without_capabilities<T>(check: impl FnOnce() -> T) -> T {
    // A failure only moves the refusal from the check to the worker's own attempt.
    let effective = caps::read(None, CapSet::Effective).unwrap_or_default();
    let _ = caps::clear(None, CapSet::Effective);
    let result = check();
    let _ = caps::set(None, CapSet::Effective, &effective);
    result
}
