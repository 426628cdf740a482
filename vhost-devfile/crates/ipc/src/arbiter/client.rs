// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! A worker's connection to the arbiter. There is one for each process, so it is a global.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::fd::BorrowedFd;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, OnceLock, Weak, mpsc};

use devfile_base::sys;
use devfile_base::sys::Locked;
use devfile_node::NodeKey;
use devfile_table::model::Sharing;
use nix::Result;
use nix::errno::Errno;

use super::fair_counters::FairCounters;
use super::{GuestPriority, MemberId, Notice, Ownership, Request, SavedIoctl};
use crate::channel;

/// Is told when a member's [`Ownership`] changes. It runs on the thread that reads the arbiter's
/// answers, so it must neither block nor call [`ask`].
pub trait Listener: Send + Sync {
    fn on_ownership_change(
        &self,
        member: MemberId,
        ownership: Ownership,
        originals: Vec<SavedIoctl>,
    );
}

type Answer = (Result<u64>, Option<File>);

struct Client {
    socket: Mutex<UnixStream>,
    /// Stays locked from a request until its answer, so that answers cannot be mixed up.
    answers: Mutex<mpsc::Receiver<Answer>>,
    /// The answers to `SetPriority`. They have their own channel, because a switch of the
    /// foreground waits for threads that need `answers`.
    switches: Mutex<mpsc::Receiver<bool>>,
    listeners: Mutex<BTreeMap<MemberId, Weak<dyn Listener>>>,
    last_member: AtomicU32,
    priority: Mutex<GuestPriority>,
}

static CLIENT: OnceLock<Client> = OnceLock::new();
static WEIGHT: AtomicU32 = AtomicU32::new(1);

/// Connects this process to the arbiter. `on_priority` is called whenever the guest's priority
/// changes, with `true` if the cause is a command from the user. That command does not finish until
/// `on_priority` has returned.
pub fn start(
    socket: UnixStream,
    on_priority: impl Fn(GuestPriority, bool) + Send + 'static,
) -> io::Result<()> {
    let (Notice::GuestPriority(priority, mut last_command), _) = channel::receive(&socket)? else {
        return Err(io::ErrorKind::InvalidData.into());
    };
    WEIGHT.store(priority.weight, Ordering::Relaxed);
    let (answered, answers) = mpsc::channel();
    let (switched, switches) = mpsc::channel();
    let own = Client {
        socket: Mutex::new(socket.try_clone()?),
        answers: Mutex::new(answers),
        switches: Mutex::new(switches),
        listeners: Mutex::default(),
        last_member: AtomicU32::new(0),
        priority: Mutex::new(priority),
    };
    let client = CLIENT.get_or_init(|| own);
    send(&Request::CommandDone(last_command));

    // `on_priority` gets its own thread. It may wait for a driver VM, which may in turn be waiting
    // for a thread that needs an answer from the arbiter.
    let (changed, changes) = mpsc::channel();
    sys::spawn("priority", move || {
        while let Ok(first) = changes.recv() {
            let (priority, command) = changes.try_iter().last().unwrap_or(first);
            let is_new = std::mem::replace(&mut last_command, command) != command;
            on_priority(priority, is_new);
            send(&Request::CommandDone(command));
        }
    })?;
    sys::spawn("arbiter", move || {
        while let Ok((notice, file)) = channel::receive(&socket) {
            match notice {
                Notice::Answer(result) => {
                    _ = answered.send((result.map_err(Errno::from_raw), file))
                }
                Notice::Switched(is_in_time) => _ = switched.send(is_in_time),
                Notice::GuestPriority(priority, command) => {
                    WEIGHT.store(priority.weight, Ordering::Relaxed);
                    *client.priority.locked() = priority;
                    let _ = changed.send((priority, command));
                }
                Notice::Ownership(member, ownership, originals) => {
                    let listener = client.listeners.locked().get(&member).cloned();
                    if let Some(listener) = listener.as_ref().and_then(Weak::upgrade) {
                        listener.on_ownership_change(member, ownership, originals);
                    }
                }
            }
        }
        // The connection has ended, so this worker's devices and pages may be given to another
        // guest. The worker must stop using them.
        std::process::exit(1);
    })
}

/// The guest's current priority, or `None` outside a worker.
pub fn priority() -> Option<GuestPriority> {
    CLIENT.get().map(|client| *client.priority.locked())
}

pub fn weight() -> u32 {
    WEIGHT.load(Ordering::Relaxed)
}

/// Sends a request that has no answer.
pub fn send(request: &Request) {
    if let Some(client) = CLIENT.get() {
        // If the connection has ended, the reading thread notices that too, and exits the process.
        let _ = channel::send(&client.socket.locked(), request, None);
    }
}

/// Sends a request and waits for its answer. Outside a worker there is no other guest, so every
/// request succeeds.
fn round_trip(request: &Request, fd: Option<BorrowedFd>) -> Answer {
    let Some(client) = CLIENT.get() else {
        return (Ok(0), None);
    };
    let answers = client.answers.locked();
    let sent = channel::send(&client.socket.locked(), request, fd);
    let answer = sent.ok().and_then(|()| answers.recv().ok());
    answer.unwrap_or((Err(Errno::EIO), None))
}

/// Sends a request, and waits for its answer.
pub fn ask(request: &Request, fd: Option<BorrowedFd>) -> Result<u64> {
    round_trip(request, fd).0
}

/// Passes on the priority that a relay has sent, and returns once it has taken effect.
pub fn set_priority(priority: GuestPriority) -> Result<()> {
    let Some(client) = CLIENT.get() else {
        return Ok(());
    };
    let switches = client.switches.locked();
    send(&Request::SetPriority(priority));
    let is_in_time = switches.recv().or(Err(Errno::EIO))?;
    is_in_time.then_some(()).ok_or(Errno::ETIMEDOUT)
}

/// A guest's registration as a user of one device. Dropping it releases all that the guest holds of
/// the device.
pub struct Member(MemberId);

impl Member {
    pub fn new(listener: Option<Weak<dyn Listener>>) -> Arc<Self> {
        let Some(client) = CLIENT.get() else {
            return Arc::new(Self(0));
        };
        let id = client.last_member.fetch_add(1, Ordering::Relaxed);
        let listener = listener.map(|listener| (id, listener));
        client.listeners.locked().extend(listener);
        Arc::new(Self(id))
    }

    pub fn id(&self) -> MemberId {
        self.0
    }

    /// Registers for the node `key`. For a concurrent device, returns its counters and the index of
    /// this member's slot in them.
    pub fn join(&self, key: NodeKey, sharing: Sharing) -> Result<Option<(FairCounters, usize)>> {
        let (slot, file) = round_trip(&Request::Join(self.0, key, sharing), None);
        let slot = usize::try_from(slot?).map_err(|_| Errno::EPROTO)?;
        file.map(|file| Ok((FairCounters::map(&file)?, slot)))
            .transpose()
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        if let Some(client) = CLIENT.get() {
            client.listeners.locked().remove(&self.0);
        }
        send(&Request::Leave(self.0));
    }
}
