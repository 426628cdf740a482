// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The arbiter's state for one device: which guest has it, and which guests wait for it.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;

use devfile_base::limits::MAX_CONTEXT;
use devfile_class::SettingsUndo;
use devfile_ipc::arbiter::{GuestId, MemberId, Ownership, SavedIoctl, fair_counters};
use devfile_node::Node;
use devfile_table::model::Sharing;
use itertools::Itertools;
use nix::Result;
use nix::errno::Errno;

use super::daemon_lock::DaemonLock;

/// Identifies a member: the worker's serial number, and the id that the worker chose.
pub type MemberKey = (u64, MemberId);

/// One worker's use of one device.
pub struct Member {
    pub guest: GuestId,
    pub sharing: Sharing,
    pub ownership: Ownership,
    /// The member's position in the queue, while it waits for a turn. The lowest is served first.
    ticket: Option<u64>,
    pub arrived: bool,
    pub has_files: bool,
    pub has_yielded: bool,
    slot: usize,
}

#[derive(Default)]
pub struct Device {
    /// Set while the device has members.
    pub node: Option<Arc<Node>>,
    lock: Option<DaemonLock>,
    /// Undoes settings that outlast a member's files. Set once a member has changed one.
    settings: Option<Box<dyn SettingsUndo>>,
    pub members: BTreeMap<MemberKey, Member>,
    last_holder: Option<(MemberKey, GuestId)>,
    has_changed_hands: bool,
    /// The values that settings had before any guest changed them, in the order of first change.
    pub originals: Vec<SavedIoctl>,
    counters: Option<Arc<File>>,
    /// The source of tickets and turn numbers.
    sequence: u64,
    progress: u64,
}

impl Device {
    /// Returns the member's slot in the fair counters, and for a concurrent device their file.
    pub fn join(
        &mut self,
        key: MemberKey,
        guest: GuestId,
        sharing: Sharing,
    ) -> Result<(usize, Option<Arc<File>>)> {
        let is_vacant = |slot: &usize| self.members.values().all(|member| member.slot != *slot);
        let slot = (0..fair_counters::SLOTS)
            .find(is_vacant)
            .ok_or(Errno::EUSERS)?;
        if sharing == Sharing::Concurrent && self.counters.is_none() {
            self.counters = Some(Arc::new(fair_counters::create()?));
        }
        let member = Member {
            guest,
            sharing,
            ownership: Ownership::default(),
            ticket: None,
            arrived: false,
            has_files: false,
            has_yielded: false,
            slot,
        };
        self.members.insert(key, member);
        self.publish_slot_count();
        Ok((slot, self.counters.clone()))
    }

    pub fn leave(&mut self, leaves: impl Fn(MemberKey) -> bool) {
        self.members.retain(|key, _| !leaves(*key));
        self.settings.iter_mut().for_each(|it| it.forget(&leaves));
        self.publish_slot_count();
        self.counters.take_if(|_| self.members.is_empty());
    }

    fn publish_slot_count(&self) {
        let Some(file) = self.counters.as_ref().filter(|_| !self.members.is_empty()) else {
            return;
        };
        let is_shared = !self.members.values().map(|it| it.guest).all_equal();
        let slots = self.members.values().map(|member| member.slot + 1);
        fair_counters::set_extent(file, slots.max().filter(|_| is_shared).unwrap_or(0));
    }

    fn holder(&self) -> Option<GuestId> {
        let mut members = self.members.values();
        let holder = members.find(|member| member.ownership.turn.is_some());
        holder.map(|member| member.guest)
    }

    pub fn open_first(&mut self, key: MemberKey) -> Result<()> {
        if self.lock.is_none() {
            self.lock = self.node.as_deref().map(DaemonLock::take).transpose()?;
        }
        let member = self.members.get(&key);
        if member.is_some_and(|it| it.sharing == Sharing::Exclusive) {
            self.begin_turn(key)?;
        }
        self.members.get_mut(&key).ok_or(Errno::ENODEV)?.has_files = true;
        Ok(())
    }

    pub fn close_last(&mut self, key: MemberKey) {
        if let Some(member) = self.members.get_mut(&key) {
            member.has_files = false;
            if member.sharing == Sharing::Exclusive {
                member.ownership.turn = None;
            }
        }
    }

    pub fn expect_changes(&mut self, key: MemberKey) {
        if let Some(node) = &self.node
            && let Some(new) = devfile_class::of(&node.description).settings_undo()
        {
            self.settings.get_or_insert(new).expect_changes(key);
        }
    }

    fn apply_settings(&mut self) {
        let (Some(node), Some(settings)) = (&self.node, &mut self.settings) else {
            return;
        };
        if (self.members.values()).any(|it| it.sharing == Sharing::Concurrent) {
            return settings.apply_shared(node);
        }
        let holder = self.members.iter().find(|it| it.1.ownership.turn.is_some());
        let holder = holder.filter(|it| !it.1.has_yielded);
        settings.apply(
            node,
            holder.map(|it| *it.0),
            holder.is_some_and(|it| it.1.has_files),
        );
    }

    /// For a node with raw input, pairs its `input_parent` with each guest that has the node open.
    pub fn raw_readers(&self) -> impl Iterator<Item = (PathBuf, GuestId)> {
        let parent = self.node.as_ref().and_then(|it| it.input_parent.as_ref());
        let readers = self.members.values().filter(|member| member.has_files);
        readers.filter_map(move |member| Some((parent?.clone(), member.guest)))
    }

    pub fn note_raw_readers(&mut self, readers: &[(PathBuf, GuestId)]) {
        let sysfs = self.node.as_deref().and_then(Node::sysfs);
        for member in self.members.values_mut() {
            let reads = |(parent, guest): &(PathBuf, _)| {
                *guest == member.guest && sysfs.is_some_and(|it| it.starts_with(parent))
            };
            member.ownership.is_read_raw = readers.iter().any(reads);
        }
    }

    /// Fails with `EBUSY` if another guest has the device. A member of the same guest is no
    /// obstacle: after a reset, the guest's old member may still be closing its files.
    fn begin_turn(&mut self, key: MemberKey) -> Result<()> {
        let holder = self.holder();
        let member = self.members.get_mut(&key).ok_or(Errno::ENODEV)?;
        if holder.is_some_and(|holder| holder != member.guest) {
            return Err(Errno::EBUSY);
        }
        self.sequence += 1;
        self.progress += 1;
        let last = self.last_holder.replace((key, member.guest));
        self.has_changed_hands |= last.is_some_and(|last| last.1 != member.guest);
        // Compare members, not guests: a guest may have been reset before it had cleared the
        // settings of the guest before it.
        member.ownership.after_another =
            self.has_changed_hands && last.is_some_and(|last| last.0 != key);
        member.ownership.turn = Some(self.sequence);
        (member.ticket, member.arrived) = (None, false);
        Ok(())
    }

    pub fn want(&mut self, key: MemberKey, wants: bool) {
        self.sequence += 1;
        if let Some(member) = self.members.get_mut(&key) {
            let waits = wants && member.ownership.turn.is_none();
            member.ticket = member.ticket.or(Some(self.sequence)).filter(|_| waits);
        }
    }

    pub fn release(&mut self, key: MemberKey) {
        if let Some(member) = self.members.get_mut(&key) {
            member.ownership.turn = None;
        }
    }

    fn holds(&self, key: MemberKey) -> bool {
        let member = self.members.get(&key);
        member.is_some_and(|member| member.ownership.turn.is_some())
    }

    pub fn note_progress(&mut self, key: MemberKey) {
        self.progress += u64::from(self.holds(key));
    }

    pub fn note_original(&mut self, key: MemberKey, setting: SavedIoctl) {
        let all = self.originals.iter().chain([&setting]);
        let cost: usize = all.map(SavedIoctl::cost).sum();
        let is_new = !self.originals.iter().any(|known| known.replaces(&setting));
        if self.holds(key) && is_new && cost <= MAX_CONTEXT {
            self.originals.push(setting);
        }
    }

    /// Starts the next turn if the device is free, and updates each member's `Ownership`. `chord`
    /// is the current round, or `None` if a chord would not change the foreground.
    pub fn update_ownership(&mut self, foreground: Option<GuestId>, chord: Option<u64>) {
        let follows = |(_, member): &(&MemberKey, &Member)| member.sharing == Sharing::Foreground;
        let followers = self.members.iter().filter(follows);
        let followers =
            Vec::from_iter(followers.map(|(key, it)| (*key, Some(it.guest) == foreground)));
        for &(key, is_in_front) in &followers {
            self.want(key, is_in_front);
        }
        while let Some(next) = self.next_in_line()
            && self.begin_turn(next).is_ok()
        {}
        self.apply_settings();
        self.lock
            .take_if(|_| !self.members.values().any(|it| it.has_files));
        self.node.take_if(|_| self.members.is_empty());

        // One worker watches for the chord. Prefer the foreground guest's, but use another if that
        // guest is not running.
        let watcher = followers
            .iter()
            .max_by_key(|(key, in_front)| (*in_front, *key));
        let anyone_waits = self.next_in_line().is_some();
        for (key, member) in &mut self.members {
            let ownership = &mut member.ownership;
            let follows = member.sharing == Sharing::Foreground;
            let is_behind = Some(member.guest) != foreground;
            ownership.wanted =
                ownership.turn.is_some() && if follows { is_behind } else { anyone_waits };
            ownership.progress = member.ticket.map_or(0, |_| self.progress);
            ownership.chord = chord.filter(|_| follows);
            ownership.watches = chord.is_some() && watcher.is_some_and(|it| it.0 == *key);
        }
    }

    fn next_in_line(&self) -> Option<MemberKey> {
        let waiting = self.members.iter();
        let waiting = waiting.filter_map(|(key, member)| Some((member.ticket?, *key)));
        waiting.min().map(|(_, key)| key)
    }

    /// Whether the foreground guest, and no other, gets the device's input.
    pub fn has_switched(&self, foreground: Option<GuestId>) -> bool {
        let members = self.members.values();
        let mut followers = members.filter(|member| member.sharing == Sharing::Foreground);
        followers.all(|member| match member.ownership.turn {
            Some(_) => Some(member.guest) == foreground && member.arrived,
            None => Some(member.guest) != foreground,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Guest `n` is the member `(n, 0)`.
    fn shared(sharing: Sharing) -> Device {
        let mut device = Device::default();
        for guest in 0..3 {
            device.join((guest, 0), guest, sharing).unwrap();
        }
        device
    }

    #[test]
    fn turns_come_in_the_order_of_asking() {
        let mut device = shared(Sharing::Handoff);
        let mut holders = Vec::new();
        for guest in [1, 2, 0] {
            device.want((guest, 0), true);
        }
        for _ in 0..5 {
            device.update_ownership(None, None);
            let holder = device.holder().unwrap();
            assert!(device.members[&(holder, 0)].ownership.wanted);
            device.release((holder, 0));
            device.want((holder, 0), true);
            holders.push(holder);
        }
        assert_eq!(holders, [1, 2, 0, 1, 2]);
    }

    #[test]
    fn the_next_foreground_guest_waits_until_the_last_has_let_go() {
        let mut device = shared(Sharing::Foreground);
        device.update_ownership(Some(0), None);
        device.update_ownership(Some(2), None);
        assert_eq!(device.holder(), Some(0));
        device.release((0, 0));
        device.update_ownership(Some(2), None);
        assert_eq!(device.holder(), Some(2));
        assert!(device.members[&(2, 0)].ownership.after_another);
    }

    #[test]
    fn a_reset_does_not_hide_that_another_guest_has_had_the_device() {
        let mut device = shared(Sharing::Handoff);
        device.join((1, 1), 1, Sharing::Handoff).unwrap();
        let follows_another = [(1, 0), (1, 1), (0, 0), (1, 0), (1, 0), (1, 1)].map(|key| {
            device.begin_turn(key).unwrap();
            device.release(key);
            device.members[&key].ownership.after_another
        });
        assert_eq!(follows_another, [false, false, true, true, false, true]);
    }

    #[test]
    fn only_the_holder_says_what_a_setting_was_and_only_once() {
        let mut device = shared(Sharing::Handoff);
        let setting = |arg| SavedIoctl {
            arg,
            ..SavedIoctl::default()
        };
        device.begin_turn((0, 0)).unwrap();
        for (guest, value) in [(1, 1), (0, 2), (0, 3)] {
            device.note_original((guest, 0), setting(value));
        }
        assert_eq!(device.originals, [setting(2)]);
    }
}
