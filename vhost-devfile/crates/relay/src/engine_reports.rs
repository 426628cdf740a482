// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Receives an engine's reports: which nodes its guest holds, whether a chord has brought the guest
//! to the foreground, and the latest checkpoint.

use std::convert::Infallible;
use std::sync::Mutex;
use std::time::Duration;

use devfile_base::sys::Locked;
use devfile_control::monitor::Monitor;
use devfile_ipc::arbiter::{Request, client};
use devfile_protocol::link::{Known, MAX_CHECKPOINT, OP_REPORT, Report};
use nix::Result;
use nix::errno::Errno;
use zerocopy::{FromBytes, IntoBytes};

use crate::link::Link;

/// The pause after each report, so that a driver VM cannot keep the relay busy. It is short because
/// a call that changes a setting waits until its checkpoint is acknowledged.
const PAUSE: Duration = Duration::from_millis(1);

/// The engine's latest checkpoint, which the relay stores without parsing it. `None` if the engine
/// has reported that its state cannot be restored.
pub(crate) type Checkpoint = Mutex<Option<Vec<u8>>>;

/// Runs until the link is over, or the engine has broken the protocol.
pub fn follow(
    link: &Link,
    monitor: &Monitor,
    checkpoint: Option<&Checkpoint>,
) -> Result<Infallible> {
    let room = size_of::<Report>() + checkpoint.map_or(0, |_| MAX_CHECKPOINT);
    let mut last = Report::default();
    loop {
        let known = Known {
            sequence: last.sequence,
        };
        let reply = link.call(OP_REPORT, 0, known.as_bytes(), room)?;
        let (report, rest) = Report::read_from_prefix(&reply).map_err(|_| Errno::EPROTO)?;
        let held = report.held.get(..report.nr_held as usize);
        monitor.set_held(held.ok_or(Errno::EPROTO)?.iter().copied().collect());
        if report.chords != last.chords {
            client::send(&Request::Foreground);
        }
        if let Some(checkpoint) = checkpoint {
            *checkpoint.locked() = (!rest.is_empty()).then(|| rest.to_vec());
        }
        last = report;
        std::thread::sleep(PAUSE);
    }
}
