// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! One guest's share of one node; see `docs/sharing.md`.
//!
//! A call passes the `gate` if the node changes hands or may be away, and the `fair` queue if it
//! is concurrent. The `steward` moves the guest's files on and off the device.

mod calls;
mod capture;
mod checkpoint;
mod context;
mod fair;
mod gate;
mod input;
mod names;
mod quota;
mod saved;
mod settings;
mod state;
mod steward;
mod storage;
mod watcher;

use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::Instant;

use devfile_spec::model::{Call, Effect, Sharing};
use nix::Result;
use nix::errno::Errno;
use nix::fcntl::OFlag;

pub use self::calls::{Data, Ioctl};
use self::fair::Fair;
use self::gate::{Entry, Errand};
use self::names::Names;
pub use self::names::Owned;
use self::quota::{Charge, Quota};
#[cfg(any(test, fuzzing))]
pub use self::saved::run as replay;
pub use self::state::Place;
use self::state::{State, Tenant};
use super::cancel::Caller;
use super::{Bulletin, Class, File};
use crate::message::{errno_in, negated};
use crate::node::evdev::Codes;
use crate::node::{Description, Node};
use crate::roster::Key;
use crate::sharing::client::{self, Listener, Member};
use crate::sharing::{Request, Saved, Standing, Terms};
use crate::sys::{Bell, Locked};

pub struct Share {
    /// The guest's id for the node.
    id: u32,
    pub(super) class: Arc<Class>,
    terms: Terms,
    bulletin: Arc<Bulletin>,
    on_host: bool,
    /// Files, descriptors and mappings. Locked while the arbiter is asked.
    users: Mutex<usize>,
    /// No [`File`] may be dropped while this is locked.
    state: Mutex<State>,
    changed: Bell,
    /// Held from reading a setting to storing it.
    recording: Mutex<()>,
    names: Names,
    quota: Quota,
    /// Each call reads this, and most need not look further.
    is_storage: AtomicBool,
    own: Weak<Self>,
}

/// Keeps the node claimed.
struct Use(Arc<Share>);

/// Keeps the node from changing hands, for a mapping or a descriptor that its driver has made.
pub struct Pin(Use);

/// What ties a file to its node's share.
pub struct Tenancy {
    share: Use,
    /// Unique among the share's files, which a handle is not.
    serial: u64,
    /// As the guest has opened it.
    flags: OFlag,
    fair: Option<Arc<Fair>>,
    /// For a descriptor that a driver has made. Its calls pass no gate.
    pin: Option<Pin>,
    _charge: Charge,
}

impl Share {
    /// The node is away until [`Self::attach`].
    pub(super) fn new(
        id: u32,
        class: Arc<Class>,
        terms: Terms,
        bulletin: Arc<Bulletin>,
        on_host: bool,
    ) -> Arc<Self> {
        Arc::new_cyclic(|own| Self {
            id,
            class,
            terms,
            bulletin,
            on_host,
            users: Mutex::new(0),
            state: Mutex::new(State::new()),
            changed: Bell::default(),
            recording: Mutex::new(()),
            names: Names::default(),
            quota: Quota::default(),
            is_storage: AtomicBool::new(false),
            own: own.clone(),
        })
    }

    fn changes_hands(&self) -> bool {
        matches!(self.terms.sharing, Sharing::Handoff | Sharing::Foreground)
    }

    /// Otherwise a file stays on its device from open to close, and its calls pass no gate.
    fn is_gated(&self) -> bool {
        self.changes_hands() || self.terms.reattach.is_some() || self.keeps_keys()
    }

    /// Gives the share its node, at first or when that has come back.
    pub fn attach(&self, key: Key, node: Arc<Node>) -> Result<()> {
        let mut state = self.state.locked();
        if let Some(earlier) = &state.medium
            && !node.medium().is_some_and(|now| now.may_succeed(earlier))
        {
            log::warn!(
                "{}: not reattached: it may be another disk",
                self.class.label
            );
            return Err(Errno::ENODEV);
        }
        state.medium = node.medium().cloned();
        if state.medium.is_some() {
            self.bulletin.touch();
        }
        (self.is_storage).store(node.description.is_storage(), Ordering::SeqCst);
        state.has_announced_changes = false;
        let member = Member::new(Some(self.own.clone()));
        state.member = Some(member.clone());
        drop(state);
        let tally = member.join(key, self.terms.sharing)?;
        let mut state = self.state.locked();
        state.fair = tally.map(|(tally, slot)| Arc::new(Fair::new(tally, slot)));
        state.node = Some(node);
        self.rouse(&mut state);
        Ok(())
    }

    /// `None` while the node is away.
    pub(super) fn description(&self) -> Option<Description> {
        let state = self.state.locked();
        state.node.as_ref().map(|node| node.description.clone())
    }

    /// The node has gone, and may come back.
    pub fn lose(&self) {
        self.lose_in(&mut self.state.locked());
    }

    fn lose_in(&self, state: &mut State) {
        if state.node.take().is_some() {
            (state.is_lost, state.member) = (true, None);
            (state.standing, state.released) = (Standing::default(), 0);
            state.has_asked = false;
            self.rouse(state);
        }
    }

    /// The node will not come back. Files that are on it fail as their driver sees fit.
    pub fn end(&self) {
        let mut state = self.state.locked();
        state.has_ended = true;
        self.rouse(&mut state);
        let files = state.files(|tenant| tenant.place != Place::On);
        drop(state);
        files.iter().for_each(|(_, file)| file.notify());
    }

    /// Keeps others out, from the guest's first file on. A node that is away is claimed when it is
    /// back.
    fn claim(&self) -> Result<()> {
        let hold = self.take_hold()?;
        self.ask_arbiter(Request::Claim, true)?;
        self.state.locked().hold = hold;
        Ok(())
    }

    fn unclaim(&self) {
        let hold = self.state.locked().hold.take();
        drop(hold);
        // This fails only if there is no claim.
        let _ = self.ask_arbiter(Request::Unclaim, false);
    }

    fn ask_arbiter(&self, request: fn(u32) -> Request, is_held: bool) -> Result<()> {
        let member = self.state.locked().member.clone();
        let Some(member) = member.filter(|_| self.terms.sharing != Sharing::Concurrent) else {
            return Ok(());
        };
        client::ask(&request(member.id()), None)?;
        if self.terms.sharing == Sharing::Exclusive {
            self.bulletin.set_held(self.id, is_held);
        }
        Ok(())
    }

    /// Opens a file through `open`, whose error is the kernel's result, and `wrap`.
    pub(super) fn open(
        self: &Arc<Self>,
        caller: &Caller,
        flags: OFlag,
        open: impl Fn(Arc<Node>) -> std::result::Result<OwnedFd, i64>,
        wrap: impl FnOnce(OwnedFd, Tenancy) -> Result<Arc<File>>,
    ) -> std::result::Result<Arc<File>, i64> {
        let mut errand = Errand::to_open(self, caller);
        loop {
            let entry = self.is_gated().then(|| self.enter(&mut errand));
            let entry = entry.transpose()?;
            let node = self.state.locked().node.clone();
            let node = match node {
                Some(node) => node,
                None if entry.is_some() => continue,
                None => return Err(negated(Errno::ENODEV)),
            };
            let charge = self.quota.charge().map_err(negated)?;
            let share = Use::new(self).map_err(negated)?;
            let must_repeat = |result| {
                entry
                    .as_ref()
                    .is_some_and(|it| it.must_repeat(result, None))
            };
            let fd = match open(node) {
                Err(result) if must_repeat(result) => continue,
                opened => opened?,
            };
            let file = wrap(fd, Tenancy::new(share, charge, flags, None)).map_err(negated)?;
            if let Some(entry) = entry {
                self.admit(&file, flags, entry);
            }
            return Ok(file);
        }
    }

    /// Makes a new file a tenant, and returns once the guest's context is on it.
    fn admit(&self, file: &Arc<File>, flags: OFlag, entry: Entry) {
        let Some(serial) = file.tenancy.as_ref().map(|it| it.serial) else {
            return;
        };
        let mut tenant = Tenant::new(file, flags, Place::On);
        if !entry.has_turn() || self.state.locked().is_unrestored {
            let closes = !entry.has_turn() && self.terms.model.closes;
            tenant.place = file.detach(closes);
        } else if self.terms.model.input_events {
            tenant.input.stale = self.refresh_stale_keys(file.fd());
        }
        let mut state = self.state.locked();
        // What has happened before the open is not for this file.
        self.pump(&mut state);
        state.tenants.insert(serial, tenant);
        self.rouse(&mut state);
        drop((state, entry));
        drop(self.settled(serial));
    }

    fn refresh_stale_keys(&self, fd: impl AsFd) -> Codes {
        if self.state.locked().stale_keys.is_empty() {
            return Codes::default();
        }
        let down = Codes::down_on(fd.as_fd());
        let mut state = self.state.locked();
        state.stale_keys.retain(&down);
        state.stale_keys
    }
}

impl Listener for Share {
    fn hear(&self, member: u32, standing: Standing, originals: Vec<Saved>) {
        let mut state = self.state.locked();
        if state.member.as_ref().is_none_or(|own| own.id() != member) {
            return;
        }
        let before = std::mem::replace(&mut state.standing, standing);
        if standing.grant.is_some() && standing.grant != before.grant {
            (state.originals, state.has_asked) = (originals, false);
        }
        if standing.progress != before.progress {
            state.last_progress = Instant::now();
        }
        // A chord that has switched nothing.
        if standing.chord != before.chord && !standing.wanted {
            self.unmute(&mut state);
        }
        self.rouse(&mut state);
    }
}

impl Use {
    fn new(share: &Arc<Share>) -> Result<Self> {
        let mut users = share.users.locked();
        if *users == 0 {
            share.claim()?;
        }
        *users += 1;
        Ok(Self(share.clone()))
    }
}

impl Drop for Use {
    fn drop(&mut self) {
        let mut users = self.0.users.locked();
        *users -= 1;
        if *users == 0 {
            self.0.unclaim();
        }
    }
}

impl Pin {
    fn new(share: &Arc<Share>) -> Result<Self> {
        let pin = Use::new(share)?;
        share.state.locked().pins += 1;
        share.bulletin.count_pins(1);
        Ok(Self(pin))
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        let share = &self.0.0;
        let mut state = share.state.locked();
        state.pins -= 1;
        share.rouse(&mut state);
        share.bulletin.count_pins(-1);
    }
}

impl Tenancy {
    fn new(share: Use, charge: Charge, flags: OFlag, pin: Option<Pin>) -> Self {
        let mut state = share.0.state.locked();
        state.last_serial += 1;
        let (serial, fair) = (state.last_serial, state.fair.clone());
        drop(state);
        Self {
            share,
            serial,
            flags,
            fair,
            pin,
            _charge: charge,
        }
    }

    fn share(&self) -> &Arc<Share> {
        &self.share.0
    }

    fn is_gated(&self) -> bool {
        self.pin.is_none() && self.share().is_gated()
    }

    /// Whether the next engine may make this call again, however far this one gets.
    pub fn may_repeat(&self, call: Call) -> bool {
        let mut rules = self.share().terms.model.rules_for(call);
        self.is_gated() && rules.any(|rule| rule.effect == Effect::Repeatable)
    }

    /// For a descriptor that this file's driver may make.
    pub fn offspring(&self) -> Result<Self> {
        let share = self.share();
        let charge = share.quota.charge()?;
        let pin = Some(Pin::new(share)?);
        Ok(Self::new(Use::new(share)?, charge, OFlag::empty(), pin))
    }

    /// Waits until a real file is there to be locked. If it would be closed for the next guest, the
    /// lock must keep the turn. The error is the call's result.
    pub fn pin_for_lock(
        &self,
        caller: &Caller,
        waits: bool,
        is_closed: bool,
    ) -> std::result::Result<Option<Pin>, i64> {
        let terms = &self.share().terms;
        let keeps = terms.sharing == Sharing::Handoff && terms.model.closes;
        // No lock keeps the foreground, or waits for it.
        if !(keeps || is_closed) || terms.sharing == Sharing::Foreground || self.pin.is_some() {
            return Ok(None);
        }
        let _entry = loop {
            match (self.share()).enter(&mut Errand::to_lock(caller, self.serial, waits)) {
                Err(result) if result == negated(Errno::EBUSY) && waits => {}
                Err(result) if result == negated(Errno::EBUSY) => {
                    return Err(negated(Errno::EAGAIN));
                }
                entered => break entered?,
            }
        };
        let pin = keeps.then(|| Pin::new(self.share()));
        pin.transpose().map_err(negated)
    }

    /// Waits for the turn, and keeps it for a mapping.
    pub fn pin(&self) -> Result<Pin> {
        let mut errand = Errand::to_map(self.serial);
        let entry = self.is_gated().then(|| self.share().enter(&mut errand));
        let _entry = entry.transpose().map_err(errno_in)?;
        Pin::new(self.share())
    }

    /// Called before the real file is closed.
    pub fn closing(&self, file: &File) {
        let share = self.share();
        share.names.forget(self.serial);
        if self.is_gated() && share.changes_hands() && share.state.locked().is_last(self.serial) {
            share.depart(file);
        }
    }
}

/// This comes after the real file has been closed.
impl Drop for Tenancy {
    fn drop(&mut self) {
        if self.is_gated() {
            let share = self.share();
            let mut state = share.state.locked();
            state.tenants.remove(&self.serial);
            state.context.close(self.serial);
            share.rouse(&mut state);
        }
    }
}
