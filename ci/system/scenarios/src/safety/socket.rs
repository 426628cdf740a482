// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! QEMU gives the guest's memory only to a daemon of a user whom it trusts.

use anyhow::{Result, ensure};
use xtask::agent::Job;
use xtask::rig::Rig;

/// Starts a daemon as another user, and connects QEMU to it. `$PROPERTIES` is appended to the
/// device's properties.
const CONNECT: &str = r#"setpriv --reuid 65534 vhost-devfile --socket-path /tmp/other.sock --device /dev/null &
trap "kill $!; wait" EXIT
until [ -e /tmp/other.sock ]; do sleep 0.1; done
echo quit | qemu-system-x86_64 -S -nodefaults -display none -monitor stdio -m 16 \
    -object memory-backend-memfd,id=mem,size=16M,share=on -machine memory-backend=mem \
    -chardev socket,id=c,path=/tmp/other.sock -device virtio-devfile,chardev=c$PROPERTIES"#;

/// Needs an outer VM, in which the test is root and can run the daemon as another user.
pub fn run(rig: &Rig) -> Result<()> {
    let connect = |properties| {
        rig.host()
            .run(Job::shell(CONNECT).env("PROPERTIES", properties))
    };
    let refused = connect("")?;
    let complaint = String::from_utf8_lossy(&refused.stderr);
    ensure!(
        refused.status != 0 && complaint.contains("add backend-uid=65534"),
        "QEMU says: {complaint}"
    );
    connect(",backend-uid=65534")?.success().map(drop)
}
