// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! One guest's share of one node; see `docs/internals/sharing.md`.
//!
//! If the node changes hands or can be reattached, each call first waits for `admission`, and the
//! `handoff` thread moves the guest's files on and off the device. If guests use the node
//! concurrently, each call waits in the `fair_queue`.

mod admission;
mod calls;
mod checkpoint;
mod context;
mod fair_queue;
mod global_names;
mod handoff;
mod interposer;
mod quota;
mod saved_ioctl;
mod settings;
mod state;
mod sysfs_settings;

use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::time::Instant;

use devfile_base::sys::{InterruptibleCondvar, Locked, errno_in, negated};
use devfile_ipc::SharePolicy;
use devfile_ipc::arbiter::client::{Listener, Member};
use devfile_ipc::arbiter::{Ownership, Request, SavedIoctl, client};
use devfile_node::{Description, Node, NodeKey};
use devfile_table::model::{Call, Effect, Sharing};
use nix::Result;
use nix::errno::Errno;
use nix::fcntl::OFlag;

use self::admission::{Admission, Waiter};
pub(crate) use self::calls::Data;
pub use self::calls::Ioctl;
use self::fair_queue::FairQueue;
use self::global_names::NameTracker;
pub use self::global_names::OwnedNames;
pub use self::interposer::{Interposer, QueueState, ShareEvent, Transfer};
use self::quota::{Charge, Quota};
pub use self::saved_ioctl::run as replay;
pub use self::state::{Attachment, FileState, Phase, State};
use crate::cancel::Caller;
use crate::hooks::Hooks;
use crate::{BoundSpec, File, HostNotifier};

/// One guest's access to one node. It outlasts a replug of the node.
pub struct Share {
    /// The guest's id for the node.
    id: u32,
    pub(crate) bound_spec: Arc<BoundSpec>,
    policy: SharePolicy,
    notifier: Arc<HostNotifier>,
    on_host: bool,
    /// The number of [`ClaimRef`]s: files, descriptors and mappings. Stays locked while the arbiter
    /// is asked for the claim.
    users: Mutex<usize>,
    /// No [`File`] may be dropped while this is locked, because dropping a file locks it too.
    state: Mutex<State>,
    changed: InterruptibleCondvar,
    /// Held from reading a setting back until it is stored in the context.
    recording: Mutex<()>,
    name_tracker: NameTracker,
    quota: Quota,
    weak_self: Weak<Self>,
}

/// A counted reference to the guest's claim on the node. The first takes the claim, and the last
/// releases it.
struct ClaimRef(Arc<Share>);

/// Keeps the node from changing hands while the guest has a mapping, a lock, or a descriptor that
/// the driver has made.
pub struct TurnGuard(ClaimRef);

/// Ties a file to its node's share.
pub struct ShareHandle {
    claim: ClaimRef,
    /// Identifies the file within the share. Unlike a handle, a serial number is never reused.
    serial: u64,
    /// The flags with which the guest has opened the file.
    flags: OFlag,
    fair_queue: Option<Arc<FairQueue>>,
    /// Set for a descriptor that a driver has made. It keeps the turn, so its calls need no
    /// admission.
    turn_guard: Option<TurnGuard>,
    _charge: Charge,
}

impl Share {
    /// The node is away until [`Self::attach`].
    pub(crate) fn new(
        id: u32,
        bound_spec: Arc<BoundSpec>,
        policy: SharePolicy,
        notifier: Arc<HostNotifier>,
        on_host: bool,
    ) -> Arc<Self> {
        Arc::new_cyclic(|weak_self| Self {
            id,
            bound_spec,
            policy,
            notifier,
            on_host,
            users: Mutex::new(0),
            state: Mutex::new(State::new()),
            changed: InterruptibleCondvar::default(),
            recording: Mutex::new(()),
            name_tracker: NameTracker::default(),
            quota: Quota::default(),
            weak_self: weak_self.clone(),
        })
    }

    /// Names the node in the log.
    pub fn label(&self) -> &str {
        &self.bound_spec.label
    }

    pub fn policy(&self) -> &SharePolicy {
        &self.policy
    }

    /// Whether the engine runs on the host, and not in a driver VM.
    pub fn is_on_host(&self) -> bool {
        self.on_host
    }

    /// Locks the state. No [`File`] may be dropped while the guard lives, because that locks it
    /// too.
    pub fn lock(&self) -> MutexGuard<'_, State> {
        self.state.locked()
    }

    pub fn downgrade(&self) -> Weak<Self> {
        self.weak_self.clone()
    }

    /// Wakes the calls that are waiting for admission, so that they check the state again.
    pub fn wake_waiters(&self) {
        self.changed.notify_all();
    }

    fn interposer(&self) -> Option<&dyn Interposer> {
        self.bound_spec.hooks.iter().find_map(|it| it.interposer())
    }

    fn notify_interposer(&self, state: &State, event: ShareEvent) {
        if let Some(interposer) = self.interposer() {
            interposer.notify(self, state, event);
        }
    }

    /// Whether guests take turns on the device.
    pub fn changes_hands(&self) -> bool {
        matches!(self.policy.sharing, Sharing::Handoff | Sharing::Foreground)
    }

    /// Whether calls must wait for admission. If not, a file stays on its device from open to
    /// close.
    fn needs_admission(&self) -> bool {
        let has_queues =
            || self.policy.sharing != Sharing::Concurrent && self.interposer().is_some();
        self.changes_hands() || self.policy.reattach.is_some() || has_queues()
    }

    /// Gives the share its node, for the first time or after a replug.
    pub fn attach(&self, key: NodeKey, node: Arc<Node>) -> Result<()> {
        let mut state = self.state.locked();
        if let Some(earlier) = &state.medium
            && !node
                .medium
                .as_ref()
                .is_some_and(|now| now.may_succeed(earlier))
        {
            log::warn!(
                "{}: not reattached, as nothing proves that this is the disk that the guest had: \
                 the guest's open files fail, and it gets this disk as a new one",
                self.bound_spec.label
            );
            return Err(Errno::ENODEV);
        }
        state.medium = node.medium.clone();
        if state.medium.is_some() {
            self.notifier.checkpoint_changed();
        }
        self.notify_interposer(&state, ShareEvent::NodeAttached);
        let member = Member::new(Some(self.weak_self.clone()));
        state.member = Some(member.clone());
        drop(state);
        let counters = member.join(key, self.policy.sharing)?;
        let mut state = self.state.locked();
        state.fair_queue =
            counters.map(|(counters, slot)| Arc::new(FairQueue::new(counters, slot)));
        state.node = Some(node);
        self.state_changed(&mut state);
        Ok(())
    }

    /// The node's description, or `None` while the node is away.
    pub(crate) fn description(&self) -> Option<Description> {
        let state = self.state.locked();
        state.node.as_ref().map(|node| node.description.clone())
    }

    /// Marks the node as unplugged. It may come back through [`Self::attach`].
    pub fn lose(&self) {
        self.lose_locked(&mut self.state.locked());
    }

    fn lose_locked(&self, state: &mut State) {
        if state.node.take().is_some() {
            (state.is_lost, state.member) = (true, None);
            (state.ownership, state.released) = (Ownership::default(), 0);
            state.has_asked = false;
            self.state_changed(state);
        }
    }

    /// Marks the node as gone for good. Calls on files that are still attached fail as the driver
    /// decides.
    pub fn end(&self) {
        let mut state = self.state.locked();
        state.has_ended = true;
        self.state_changed(&mut state);
        let files = state.files_where(|file_state| file_state.attachment != Attachment::Attached);
        drop(state);
        files.iter().for_each(|(_, file)| file.notify());
    }

    /// Takes the class's lock and the arbiter's claim, which keep others off the device while the
    /// guest has files. A node that is away is claimed when it comes back.
    fn claim(&self) -> Result<()> {
        let (node, only_reads) = (
            self.state.locked().node.clone(),
            !self.bound_spec.allows(OFlag::O_RDWR),
        );
        let lock = node.and_then(|node| {
            let mut hooks = self.bound_spec.hooks.iter();
            hooks.find_map(|it| it.lock_node(&node, only_reads).transpose())
        });
        let lock = lock.transpose()?;
        self.ask_arbiter(Request::Claim, true)?;
        self.state.locked().node_lock = lock;
        Ok(())
    }

    fn unclaim(&self) {
        let lock = self.state.locked().node_lock.take();
        drop(lock);
        // The request fails only if there is no claim to release.
        let _ = self.ask_arbiter(Request::Unclaim, false);
    }

    fn ask_arbiter(&self, request: fn(u32) -> Request, is_held: bool) -> Result<()> {
        let member = self.state.locked().member.clone();
        let Some(member) = member.filter(|_| self.policy.sharing != Sharing::Concurrent) else {
            return Ok(());
        };
        client::ask(&request(member.id()), None)?;
        if self.policy.sharing == Sharing::Exclusive {
            self.notifier.set_held(self.id, is_held);
        }
        Ok(())
    }

    /// Opens a file once the call is admitted. `open` opens the real file, and `wrap` makes a
    /// [`File`] of it. An error is a negated errno.
    pub(crate) fn open(
        self: &Arc<Self>,
        caller: &Caller,
        flags: OFlag,
        open: impl Fn(Arc<Node>) -> std::result::Result<OwnedFd, i64>,
        wrap: impl FnOnce(OwnedFd, ShareHandle) -> Result<Arc<File>>,
    ) -> std::result::Result<Arc<File>, i64> {
        let mut waiter = Waiter::to_open(self, caller);
        loop {
            let admission = self.needs_admission().then(|| self.enter(&mut waiter));
            let admission = admission.transpose()?;
            let node = self.state.locked().node.clone();
            let node = match node {
                Some(node) => node,
                None if admission.is_some() => continue,
                None => return Err(negated(Errno::ENODEV)),
            };
            let charge = self.quota.charge().map_err(negated)?;
            let claim = ClaimRef::new(self).map_err(negated)?;
            let must_repeat = |result| {
                admission
                    .as_ref()
                    .is_some_and(|it| it.must_repeat(result, None))
            };
            let fd = match open(node) {
                Err(result) if must_repeat(result) => continue,
                opened => opened?,
            };
            let file = wrap(fd, ShareHandle::new(claim, charge, flags, None)).map_err(negated)?;
            if let Some(admission) = admission {
                self.register_file(&file, flags, admission);
            }
            return Ok(file);
        }
    }

    /// Adds a new file to the share's state, and waits until the guest's context is on the device.
    fn register_file(&self, file: &Arc<File>, flags: OFlag, admission: Admission) {
        let Some(serial) = file.share_handle.as_ref().map(|it| it.serial) else {
            return;
        };
        let mut file_state = FileState::new(file, flags, Attachment::Attached);
        if !admission.has_turn() || self.state.locked().needs_restore {
            let closes = !admission.has_turn() && self.policy.model.closes;
            file_state.attachment = file.detach(closes);
        }
        if let Some(interposer) = self.interposer() {
            interposer.add_file(
                serial,
                flags,
                (file_state.attachment == Attachment::Attached).then(|| file.fd()),
            );
        }
        let mut state = self.state.locked();
        // Let the interposer read pending data first, so that the new file gets none from before
        // its open.
        self.notify_interposer(&state, ShareEvent::CallArrived);
        state.files.insert(serial, file_state);
        self.state_changed(&mut state);
        drop((state, admission));
        drop(self.wait_until_attached(serial));
    }
}

impl Listener for Share {
    fn on_ownership_change(&self, member: u32, ownership: Ownership, originals: Vec<SavedIoctl>) {
        let mut state = self.state.locked();
        if state.member.as_ref().is_none_or(|it| it.id() != member) {
            return;
        }
        let before = std::mem::replace(&mut state.ownership, ownership);
        if ownership.turn.is_some() && ownership.turn != before.turn {
            (state.originals, state.has_asked) = (originals, false);
        }
        if ownership.progress != before.progress {
            state.last_progress = Instant::now();
        }
        self.notify_interposer(&state, ShareEvent::OwnershipChanged { before });
        self.state_changed(&mut state);
    }
}

impl ClaimRef {
    fn new(share: &Arc<Share>) -> Result<Self> {
        let mut users = share.users.locked();
        if *users == 0 {
            share.claim()?;
        }
        *users += 1;
        Ok(Self(share.clone()))
    }
}

impl Drop for ClaimRef {
    fn drop(&mut self) {
        let mut users = self.0.users.locked();
        *users -= 1;
        if *users == 0 {
            self.0.unclaim();
        }
    }
}

impl TurnGuard {
    fn new(share: &Arc<Share>) -> Result<Self> {
        let claim = ClaimRef::new(share)?;
        share.state.locked().turn_guards += 1;
        share.notifier.count_turn_guards(1);
        Ok(Self(claim))
    }
}

impl Drop for TurnGuard {
    fn drop(&mut self) {
        let share = &self.0.0;
        let mut state = share.state.locked();
        state.turn_guards -= 1;
        share.state_changed(&mut state);
        share.notifier.count_turn_guards(-1);
    }
}

impl ShareHandle {
    fn new(claim: ClaimRef, charge: Charge, flags: OFlag, turn_guard: Option<TurnGuard>) -> Self {
        let mut state = claim.0.state.locked();
        state.last_serial += 1;
        let (serial, fair_queue) = (state.last_serial, state.fair_queue.clone());
        drop(state);
        Self {
            claim,
            serial,
            flags,
            fair_queue,
            turn_guard,
            _charge: charge,
        }
    }

    pub fn share(&self) -> &Arc<Share> {
        &self.claim.0
    }

    /// The flags with which the guest has opened the file.
    pub fn open_flags(&self) -> OFlag {
        self.flags
    }

    /// Runs a call inside the [`Hooks::around_call`] of each of `hooks`.
    fn with_hooks(
        &self,
        hooks: &[Box<dyn Hooks>],
        file: &File,
        call: Call,
        run: &mut impl FnMut() -> Result<i64>,
    ) -> Result<i64> {
        match hooks {
            [] => run(),
            [first, rest @ ..] => first.around_call(self, file, call, &mut || {
                self.with_hooks(rest, file, call, run)
            }),
        }
    }

    fn needs_admission(&self) -> bool {
        self.turn_guard.is_none() && self.share().needs_admission()
    }

    /// Whether the next engine may repeat the call after a crash, even if this engine has begun it.
    pub(crate) fn may_repeat(&self, call: Call) -> bool {
        let mut rules = self.share().policy.model.rules_for(call);
        self.needs_admission() && rules.any(|rule| rule.effect == Effect::Repeatable)
    }

    /// Makes the share handle for a descriptor that an ioctl on this file may return.
    pub(crate) fn for_new_descriptor(&self) -> Result<Self> {
        let share = self.share();
        let charge = share.quota.charge()?;
        let turn_guard = Some(TurnGuard::new(share)?);
        Ok(Self::new(
            ClaimRef::new(share)?,
            charge,
            OFlag::empty(),
            turn_guard,
        ))
    }

    /// Waits until there is a real file to `flock`. If a handoff would close that file and so lose
    /// the lock, returns a guard that keeps the turn. An error is the result to give the guest.
    pub(crate) fn keep_turn_for_lock(
        &self,
        caller: &Caller,
        waits: bool,
        is_closed: bool,
    ) -> std::result::Result<Option<TurnGuard>, i64> {
        let policy = &self.share().policy;
        let keeps = policy.sharing == Sharing::Handoff && policy.model.closes;
        // Under the foreground policy, a lock neither keeps the device nor waits for it.
        if !(keeps || is_closed)
            || policy.sharing == Sharing::Foreground
            || self.turn_guard.is_some()
        {
            return Ok(None);
        }
        let _admission = loop {
            match (self.share()).enter(&mut Waiter::to_lock(caller, self.serial, waits)) {
                Err(result) if result == negated(Errno::EBUSY) && waits => {}
                Err(result) if result == negated(Errno::EBUSY) => {
                    return Err(negated(Errno::EAGAIN));
                }
                entered => break entered?,
            }
        };
        let turn_guard = keeps.then(|| TurnGuard::new(self.share()));
        turn_guard.transpose().map_err(negated)
    }

    /// Waits for the turn, and returns a guard that keeps it for a mapping.
    pub(crate) fn keep_turn(&self) -> Result<TurnGuard> {
        let mut waiter = Waiter::to_map(self.serial);
        let admission = self
            .needs_admission()
            .then(|| self.share().enter(&mut waiter));
        let _admission = admission.transpose().map_err(errno_in)?;
        TurnGuard::new(self.share())
    }

    /// Called before the real file is closed.
    pub(crate) fn closing(&self, file: &File) {
        let share = self.share();
        share.name_tracker.forget(self.serial);
        if self.needs_admission()
            && share.changes_hands()
            && share.state.locked().is_last(self.serial)
        {
            share.depart(file);
        }
    }
}

/// A share handle is dropped after its real file has been closed.
impl Drop for ShareHandle {
    fn drop(&mut self) {
        if self.needs_admission() {
            let share = self.share();
            let mut state = share.state.locked();
            state.files.remove(&self.serial);
            share.notify_interposer(&state, ShareEvent::FileClosed(self.serial));
            state.context.close(self.serial);
            share.state_changed(&mut state);
        }
    }
}
