// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Opener threads, each of which opens files on behalf of one thread of the guest.
//!
//! Some drivers care which thread opens a file. ALSA, for example, applies a preference that is set
//! through one file to the next open by the thread that opened that file. Such opens need a
//! long-lived thread that serves only one guest thread.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, Weak, mpsc};

use devfile_base::limits::MAX_OPENERS;
use devfile_base::sys;
use devfile_base::sys::interrupt::Interrupter;
use devfile_base::sys::{Locked, negated};
use devfile_node::Node;
use nix::Result;
use nix::errno::Errno;
use nix::fcntl::OFlag;

use crate::cancel::Caller;

type Opened = std::result::Result<OwnedFd, i64>;

/// The connection to an opener thread.
struct Channel {
    requests: mpsc::Sender<(Arc<Node>, OFlag)>,
    results: mpsc::Receiver<Opened>,
    interrupter: Interrupter,
}

/// An opener thread. The thread ends when the last file that it opened is closed.
pub(crate) struct Opener(Mutex<Channel>);

impl Opener {
    fn start() -> Result<Self> {
        let (requests, inbox) = mpsc::channel::<(Arc<Node>, OFlag)>();
        let (outbox, results) = mpsc::channel();
        let (started, start) = mpsc::channel();
        sys::spawn("opener", move || {
            // A send fails only if the receiver has gone, and then nobody needs the value.
            let _ = started.send(Interrupter::for_this_thread());
            for (node, flags) in inbox {
                let _ = outbox.send(node.open(flags));
            }
        })
        .map_err(|error| sys::errno_of(&error))?;
        let interrupter = start.recv().map_err(|_| Errno::EIO)??;
        Ok(Self(Mutex::new(Channel {
            requests,
            results,
            interrupter,
        })))
    }

    /// Opens `node` on the opener thread. An error is a negated errno. A guest thread makes one
    /// call at a time, so the opener is busy only if the guest has abandoned an earlier open.
    pub(crate) fn open(&self, node: Arc<Node>, flags: OFlag, caller: &Caller) -> Opened {
        let mut channel = self.0.try_lock().map_err(|_| negated(Errno::EBUSY))?;
        let Channel {
            requests,
            results,
            interrupter,
        } = &mut *channel;
        caller.wait_for_thread(interrupter, || {
            let result = requests
                .send((node, flags))
                .ok()
                .and_then(|()| results.recv().ok());
            result.unwrap_or(Err(negated(Errno::EIO)))
        })
    }
}

/// The opener threads, by the token that identifies the guest's thread.
#[derive(Default)]
pub(crate) struct Openers(Mutex<BTreeMap<u32, Weak<Opener>>>);

impl Openers {
    pub(crate) fn get(&self, token: u32) -> Result<Arc<Opener>> {
        let mut openers = self.0.locked();
        if let Some(opener) = openers.get(&token).and_then(Weak::upgrade) {
            return Ok(opener);
        }
        openers.retain(|_, opener| opener.strong_count() > 0);
        if openers.len() >= MAX_OPENERS {
            return Err(Errno::ENFILE);
        }
        let opener = Arc::new(Opener::start()?);
        openers.insert(token, Arc::downgrade(&opener));
        Ok(opener)
    }
}
