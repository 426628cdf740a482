// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Serves a guest's calls on an input device from the queues that the capture fills.

use std::ops::ControlFlow::{self, Break, Continue};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex};

use devfile_base::sys::{Locked, negated};
use devfile_engine::File;
use devfile_engine::hooks::Hooks;
use devfile_engine::sharing::{
    Interposer, Ioctl, QueueState, Share, ShareEvent, ShareHandle, State, Transfer,
};
use devfile_ipc::arbiter::{Request, SavedIoctl, client};
use devfile_node::Node;
use devfile_table::model::{Call, Field, Sharing};
use nix::Result;
use nix::errno::Errno;
use nix::fcntl::OFlag;

use super::capture::{Input, LockedInput};
use super::ioctls::{self, Codes, Event, NR_GRAB, NR_KEYCODE, NR_SET_MASK};
use super::queue::{self, Queue};

#[derive(Default)]
pub(super) struct EvdevHooks(Arc<Mutex<Input>>);

impl Hooks for EvdevHooks {
    fn interposer(&self) -> Option<&dyn Interposer> {
        Some(self)
    }

    /// The calls on a concurrent device may pass the interposer by, but a guest's settings must not
    /// outlast the guest there either.
    fn around_call(
        &self,
        handle: &ShareHandle,
        _: &File,
        call: Call,
        run: &mut dyn FnMut() -> Result<i64>,
    ) -> Result<i64> {
        if matches!(call, Call::Ioctl(cmd) if ioctls::is_setter(cmd)) {
            self.announce_changes(handle.share())?;
        }
        run()
    }
}

/// The part of a read's buffer that the driver would fill. `readv` reads into each segment
/// separately, and stops after the first segment that is not filled completely.
fn room_for_events<'a>(transfer: &'a mut Transfer) -> &'a mut [u8] {
    let segments = transfer.segments();
    let uneven = segments.iter().position(|it| it.iov_len % Event::SIZE != 0);
    let end = uneven.map(|last| segments[..=last].iter().map(|it| it.iov_len).sum());
    let all = transfer.bytes();
    let len = all.len().min(end.unwrap_or(usize::MAX));
    &mut all[..len]
}

impl EvdevHooks {
    fn locked<T>(&self, share: &Share, run: impl FnOnce(&mut LockedInput) -> T) -> T {
        run(&mut LockedInput::new(share, &share.lock(), &self.0))
    }

    /// The keys that were pressed for another machine, and are still down.
    fn refresh_stale_keys(&self, fd: BorrowedFd) -> Codes {
        if self.0.locked().stale_keys.is_empty() {
            return Codes::default();
        }
        let down = Codes::down_on(fd);
        let mut input = self.0.locked();
        input.stale_keys.retain(&down);
        input.stale_keys
    }

    /// Has the supervisor save the device's settings before the guest first changes one, so that it
    /// can undo the changes.
    fn announce_changes(&self, share: &Share) -> Result<()> {
        let member = self.locked(share, |it| {
            (it.state.member.clone()).filter(|_| !it.input.has_announced_changes)
        });
        if let Some(member) = member {
            client::ask(&Request::WillChange(member.id()), None)?;
            self.0.locked().has_announced_changes = true;
        }
        Ok(())
    }
}

impl Interposer for EvdevHooks {
    fn notify(&self, share: &Share, state: &State, event: ShareEvent) {
        let mut locked = LockedInput::new(share, state, &self.0);
        match event {
            ShareEvent::NodeAttached => locked.input.has_announced_changes = false,
            ShareEvent::OwnershipChanged { before } => {
                // The arbiter has ended the chord's round and the guest keeps the device, so
                // nothing was switched.
                if state.ownership.chord != before.chord && !state.ownership.wanted {
                    locked.unmute();
                }
            }
            ShareEvent::StateChanged => {
                locked.adjust_chord_watcher();
                locked.adjust_capture();
            }
            ShareEvent::CallArrived => locked.pump(),
            ShareEvent::FileClosed(serial) => _ = locked.input.queues.remove(&serial),
        }
    }

    fn add_file(&self, serial: u64, flags: OFlag, fd: Option<BorrowedFd>) {
        let mut queue = Queue::new(flags.contains(OFlag::O_APPEND));
        if let Some(fd) = fd {
            queue.stale = self.refresh_stale_keys(fd);
        }
        self.0.locked().queues.insert(serial, queue);
    }

    fn queue_state(&self, serial: u64) -> Option<QueueState> {
        self.0.locked().queues.get(&serial).map(|queue| QueueState {
            has_data: queue.has_events(),
            has_ended: queue.has_ended,
        })
    }

    /// A read without room for one event goes to the driver, which answers it at once.
    fn reads_queue(&self, transfer: &mut Transfer) -> bool {
        transfer.call == Call::Read && room_for_events(transfer).len() >= Event::SIZE
    }

    fn transfer(
        &self,
        share: &Share,
        transfer: &mut Transfer,
        has_turn: bool,
        run: &dyn Fn() -> Result<i64>,
    ) -> Result<ControlFlow<Option<i64>>> {
        if !has_turn && self.reads_queue(transfer) {
            let taken = self.locked(share, |it| {
                let queue = it.input.queues.get_mut(&transfer.serial)?;
                queue.take(room_for_events(transfer)).try_into().ok()
            });
            // Another reader of the file may have taken the events.
            return Ok(Break(taken.filter(|len| *len > 0)));
        }
        if transfer.call != Call::Write {
            return Ok(Continue(()));
        }
        let discarded = Break(transfer.bytes().len().try_into().ok());
        // Only the guest in the foreground may set lights and rumble.
        if !has_turn {
            return Ok(discarded);
        }
        self.announce_changes(share)?;
        if share.policy().sharing != Sharing::Exclusive {
            return Ok(Continue(()));
        }
        // Write with the share locked, so that the grab cannot end meanwhile. Without the grab,
        // injected events could type on the host.
        self.locked(share, |it| match it.is_yielded() {
            true => Ok(discarded),
            false => run().map(|result| Break(Some(result))),
        })
    }

    fn before_ioctl(
        &self,
        share: &Share,
        serial: u64,
        fd: BorrowedFd,
        ioctl: &mut dyn Ioctl,
    ) -> Result<Option<i64>> {
        let cmd = ioctl.cmd();
        if ioctls::is_setter(cmd) {
            if self.locked(share, |it| it.is_yielded()) {
                return Ok(Some(negated(Errno::EBUSY)));
            }
            // A guest that remapped the chord's keys could keep the keyboard for ever.
            let remapping =
                (cmd & 0xff == NR_KEYCODE).then(|| ioctls::remapping(fd, ioctl.argument()));
            let chord = &share.policy().chord;
            let is_in_chord = |code: u32| chord.iter().any(|key| u32::from(*key) == code);
            if (remapping.flatten()).is_some_and(|(old, new)| old != new && is_in_chord(old)) {
                return Ok(Some(negated(Errno::EPERM)));
            }
        }
        Ok(self.locked(share, |it| {
            it.pump();
            (cmd & 0xff == NR_GRAB).then(|| {
                let grabs = ioctl.field(Field::Value).0 != [0];
                it.grab_for(serial, grabs).map_or_else(negated, |()| 0)
            })
        }))
    }

    fn after_ioctl(
        &self,
        share: &Share,
        state: &State,
        serial: u64,
        fd: Option<BorrowedFd>,
        ioctl: &mut dyn Ioctl,
    ) {
        let (number, value) = (ioctl.cmd() & 0xff, ioctl.field(Field::Value).0);
        let mut locked = LockedInput::new(share, state, &self.0);
        let is_muted = locked.is_muted();
        let Some(queue) = locked.input.queues.get_mut(&serial) else {
            return;
        };
        queue.follow_setting(number, value != [0], ioctl.argument());
        match fd {
            Some(fd) if number == NR_SET_MASK => queue.read_masks(fd),
            Some(_) if !is_muted => queue.follow_query(number, ioctl.argument()),
            _ => queue::hide_state(number, ioctl.argument()),
        }
    }

    fn begin_turn(&self, node: &Node) {
        let probe = node.open(OFlag::O_RDONLY | OFlag::O_NONBLOCK);
        let keys = probe.map_or(Codes::default(), |fd| Codes::down_on(fd.as_fd()));
        self.0.locked().stale_keys = keys;
    }

    /// Queues a release for each key that the guest has seen pressed.
    fn detach_file(&self, share: &Share, serial: u64) -> bool {
        self.locked(share, |it| {
            it.pump();
            it.input.queues.get_mut(&serial).is_some_and(|queue| {
                queue.release_all();
                queue.has_ended = true;
                queue.has_events()
            })
        })
    }

    /// A file's grab is emulated among the queues, and is not replayed. The capture holds the real
    /// grab.
    fn before_replay(&self, share: &Share, serial: u64, call: &SavedIoctl) -> bool {
        let number = call.cmd & 0xff;
        self.locked(share, |it| {
            if let Some(queue) = it.input.queues.get_mut(&serial) {
                let argument = call.buffers.first().map_or(&[][..], Vec::as_slice);
                queue.follow_setting(number, call.arg != 0, argument);
            }
        });
        number != NR_GRAB
    }

    fn file_restored(&self, share: &Share, serial: u64, fd: BorrowedFd) {
        let down = Codes::down_on(fd);
        self.locked(share, |it| {
            let input = &mut *it.input;
            if let Some(queue) = input.queues.get_mut(&serial) {
                queue.enter_foreground(&input.stale_keys, down);
                queue.read_masks(fd);
            }
        });
    }
}
