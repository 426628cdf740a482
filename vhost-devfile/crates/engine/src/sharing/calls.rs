// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Runs a file's calls under its share's policy and state model: admits each call, follows the
//! file's state, and records changed settings in the guest's context.

use std::ops::ControlFlow::Break;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Instant;

use devfile_base::sys::{Locked, errno_in, negated};
use devfile_ipc::arbiter::{Request, SavedIoctl};
use devfile_table::model::{Call, Effect, Field, Rule, Sharing};
use nix::Result;
use nix::errno::Errno;
use nix::fcntl::OFlag;

use super::admission::{Admission, Waiter, is_hung_up};
use super::state::Attachment;
use super::{OwnedNames, ShareEvent, ShareHandle, Transfer, saved_ioctl};
use crate::File;
use crate::cancel::Caller;
use crate::scratch::Scratch;

/// A guest's ioctl that has been walked.
pub trait Ioctl {
    fn cmd(&self) -> u32;

    /// Whether the spec names an `escape` check for the ioctl. Such a check may read
    /// [`OwnedNames`].
    fn has_escape(&self) -> bool;

    /// Makes the ioctl on `fd`, and returns the kernel's result.
    fn issue(&mut self, fd: BorrowedFd, names: Option<&OwnedNames>) -> Result<i64>;

    /// The values of `field`, and whether all of its bytes were present. Bytes that the caller has
    /// left out count as 0.
    fn field(&self, field: Field) -> (Vec<u64>, bool);

    fn argument(&mut self) -> &mut [u8];

    fn save(&self) -> SavedIoctl;
}

/// A transfer's data: the scratch memory, the buffer's index in it, and the buffer's segments. This
/// is not a slice, because no Rust reference to the buffer may be alive while the driver uses it.
pub(crate) type Data<'a> = Option<(&'a mut Scratch, usize, &'a [libc::iovec])>;

/// What a rule adds to the context if its call succeeds.
enum ContextEntry {
    /// A setting of the device: the getter's number, and the setter call whose data the getter
    /// fills in.
    Setting(u32, SavedIoctl),
    /// A call that is replayed on its file as it is.
    Replay(SavedIoctl),
}

fn key(ioctl: &dyn Ioctl, fields: &[Field]) -> Vec<u64> {
    fields.iter().flat_map(|it| ioctl.field(*it).0).collect()
}

pub(super) fn condition_holds(rule: &Rule, ioctl: Option<&dyn Ioctl>) -> bool {
    rule.condition.is_none_or(|(field, wanted)| {
        ioctl.is_some_and(|it| it.field(field).0.iter().any(|value| *value != 0) == wanted)
    })
}

impl ShareHandle {
    /// The state model's rules for `call` in the file's present state.
    fn rules(&self, call: Call) -> impl Iterator<Item = &Rule> + Clone {
        let share = self.share();
        let mut rules = share.policy.model.rules_for(call).peekable();
        let state = rules.peek().and_then(|_| {
            let state = share.state.locked();
            state
                .files
                .get(&self.serial)
                .map(|file_state| file_state.model_state)
        });
        let bit = 1u32.checked_shl(state.unwrap_or(0)).unwrap_or(0);
        rules.filter(move |rule| rule.states & bit != 0)
    }

    fn check_refusal(&self, call: Call, ioctl: Option<&dyn Ioctl>) -> Result<()> {
        let mut rules = self.rules(call).filter(|_| self.share().changes_hands());
        rules.try_for_each(|rule| match rule.effect {
            Effect::Refuse(errno) if condition_holds(rule, ioctl) => Err(Errno::from_raw(errno)),
            _ => Ok(()),
        })
    }

    /// Moves the file to its next state in the model, after a call that has succeeded.
    fn advance_state(&self, call: Call, ioctl: Option<&dyn Ioctl>) {
        let entered = self.rules(call).filter_map(|rule| match rule.effect {
            Effect::Enter(state) if condition_holds(rule, ioctl) => Some(state),
            _ => None,
        });
        let (Some(next), share) = (entered.last(), self.share()) else {
            return;
        };
        let model = &share.policy.model;
        if let Some(file_state) = share.state.locked().files.get_mut(&self.serial) {
            let was_reusable = file_state.reusable_at(model).is_some();
            (file_state.model_state, file_state.entered) = (next, Instant::now());
            if file_state.reusable_at(model).is_some() != was_reusable {
                share.notifier.checkpoint_changed();
            }
        }
    }

    /// Runs a call. On a concurrent device that other guests use too, first waits in the fair
    /// queue.
    fn run_fairly(
        &self,
        caller: &Caller,
        call: Call,
        run: impl FnOnce() -> Result<i64>,
    ) -> Result<i64> {
        let Some(fair_queue) = self
            .fair_queue
            .as_ref()
            .filter(|fair_queue| fair_queue.is_shared())
        else {
            return run();
        };
        let mut rules = self.share().policy.model.rules_for(call);
        let waits = rules.any(|rule| rule.effect == Effect::Waits);
        match fair_queue.admit(caller, waits) {
            Ok(_admitted) => run(),
            Err(result) => Ok(result),
        }
    }

    /// Waits for admission and calls `attempt`, and repeats both until `attempt` returns a result.
    fn run_admitted<'a>(
        &'a self,
        mut waiter: Waiter<'a>,
        mut attempt: impl FnMut(&Admission) -> Result<Option<i64>>,
    ) -> Result<i64> {
        let share = self.share();
        loop {
            let result = match share.enter(&mut waiter) {
                Ok(admission) => attempt(&admission)?,
                Err(result) => Some(result),
            };
            if let Some(result) = result {
                return Ok(result);
            }
        }
    }

    /// Runs any call other than an ioctl. For a read or a write, `data` is its buffer.
    pub(crate) fn call(
        &self,
        file: &File,
        caller: &Caller,
        call: Call,
        data: Data,
        run: impl Fn() -> i64,
    ) -> Result<i64> {
        let share = self.share();
        let run = || self.with_hooks(&share.bound_spec.hooks, file, call, &mut || Ok(run()));
        if !self.needs_admission() {
            return self.run_fairly(caller, call, run);
        }
        let mut transfer = Transfer {
            serial: self.serial,
            call,
            data,
        };
        let mut waiter = Waiter::to_call(share, caller, self.serial, call, file.is_nonblocking());
        if let Some(interposer) = share.interposer() {
            waiter.reads_queue = interposer.reads_queue(&mut transfer);
            interposer.notify(share, &share.state.locked(), ShareEvent::CallArrived);
        }
        self.run_admitted(waiter, |admission| {
            self.check_refusal(call, None)?;
            if let Some(interposer) = share.interposer()
                && let Break(result) =
                    interposer.transfer(share, &mut transfer, admission.has_turn(), &run)?
            {
                return Ok(result);
            }
            if !admission.has_turn() {
                return Ok((call != Call::Read).then_some(negated(Errno::EBUSY)));
            }
            let result = self.run_fairly(caller, call, run)?;
            // A read of a hung-up file, such as a tty, may return 0 instead of an error.
            let is_empty = call == Call::Read && result == 0 && share.policy.reattach.is_some();
            if admission.must_repeat(result, Some(file.fd()))
                || (is_empty && share.has_been_unplugged(|| is_hung_up(file.fd())))
            {
                return Ok(None);
            }
            if result > 0 || (result == 0 && call != Call::Read) {
                self.advance_state(call, None);
            }
            Ok(Some(result))
        })
    }

    pub(crate) fn ioctl(&self, file: &File, caller: &Caller, ioctl: &mut dyn Ioctl) -> Result<i64> {
        let (share, call) = (self.share(), Call::Ioctl(ioctl.cmd()));
        let issue = |ioctl: &mut dyn Ioctl| {
            self.run_fairly(caller, call, || {
                let has_model = file.spec().name() == share.bound_spec.spec.name();
                let mut issue = || match share.policy.sharing == Sharing::Concurrent && has_model {
                    true => (share.name_tracker).issue(
                        &share.policy.model,
                        self.serial,
                        file.fd(),
                        ioctl,
                    ),
                    false => ioctl.issue(file.fd(), None),
                };
                self.with_hooks(&share.bound_spec.hooks, file, call, &mut issue)
            })
        };
        if !self.needs_admission() {
            return issue(ioctl);
        }
        let waiter = Waiter::to_call(share, caller, self.serial, call, file.is_nonblocking());
        self.run_admitted(waiter, |admission| {
            self.check_refusal(call, Some(ioctl))?;
            let entries = self.context_entries(ioctl)?;
            let result = if admission.has_turn() {
                self.report_originals(file, &entries);
                let answer = share
                    .interposer()
                    .map(|it| it.before_ioctl(share, self.serial, file.fd(), ioctl));
                match answer.transpose()?.flatten() {
                    Some(result) => result,
                    None => issue(ioctl)?,
                }
            } else {
                self.without_turn(file, ioctl)?
            };
            if admission.must_repeat(result, admission.has_turn().then(|| file.fd())) {
                return Ok(None);
            }
            if result >= 0 {
                if let Some(interposer) = share.interposer() {
                    let (mut state, fd) = (
                        share.state.locked(),
                        admission.has_turn().then(|| file.fd()),
                    );
                    interposer.after_ioctl(share, &state, self.serial, fd, ioctl);
                    share.state_changed(&mut state);
                }
                self.record(file, entries, ioctl);
                self.advance_state(call, Some(ioctl));
            }
            Ok(Some(result))
        })
    }

    /// Serves an ioctl while another guest has the device. A deferred ioctl succeeds without
    /// reaching the driver. A free one runs on the detached file, or on a temporary file if the
    /// real file is closed.
    fn without_turn(&self, file: &File, ioctl: &mut dyn Ioctl) -> Result<i64> {
        let has = |effect| (self.rules(Call::Ioctl(ioctl.cmd()))).any(|rule| rule.effect == effect);
        if has(Effect::Defer) {
            return Ok(0);
        }
        if !has(Effect::Free) {
            return Ok(negated(Errno::EBUSY));
        }
        let state = self.share().state.locked();
        let file_state = state.files.get(&self.serial).ok_or(Errno::ENODEV)?;
        let (attachment, flags, node) =
            (file_state.attachment, file_state.flags, state.node.clone());
        drop(state);
        if attachment == Attachment::Detached {
            return ioctl.issue(file.fd(), None);
        }
        let opened = node.map(|node| node.open(flags | OFlag::O_NONBLOCK));
        match opened.unwrap_or(Err(negated(Errno::ENODEV))) {
            Ok(fd) => ioctl.issue(fd.as_fd(), None),
            Err(result) => Ok(result),
        }
    }

    /// The entries that the ioctl would add to the context. Their keys are read now, before the
    /// driver can change the argument. Fails if the context is full.
    fn context_entries(&self, ioctl: &dyn Ioctl) -> Result<Vec<(&Rule, ContextEntry)>> {
        let mut entries = Vec::new();
        for rule in self.rules(Call::Ioctl(ioctl.cmd())) {
            let saved = |cmd, fields| SavedIoctl {
                cmd,
                key: key(ioctl, fields),
                order: rule.order,
                ..ioctl.save()
            };
            let entry = match &rule.effect {
                Effect::Save { get, set, key } => ContextEntry::Setting(*get, saved(*set, key)),
                Effect::Replay { key } => ContextEntry::Replay(saved(ioctl.cmd(), key)),
                _ => continue,
            };
            let (owner, call) = match &entry {
                ContextEntry::Setting(_, call) => (None, call),
                ContextEntry::Replay(call) => (Some(self.serial), call),
            };
            if !self.share().state.locked().context.has_room(owner, call) {
                log::warn!(
                    "{}: the guest's context is full",
                    self.share().bound_spec.label
                );
                return Err(Errno::ENOMEM);
            }
            entries.push((rule, entry));
        }
        Ok(entries)
    }

    /// Before a setting is first changed by any guest, reads its original value and sends that to
    /// the arbiter.
    fn report_originals(&self, file: &File, entries: &[(&Rule, ContextEntry)]) {
        let share = self.share();
        for (_, entry) in entries.iter().filter(|_| share.changes_hands()) {
            let ContextEntry::Setting(get, set_call) = entry else {
                continue;
            };
            let state = share.state.locked();
            if state.context.has(None, set_call)
                || state.originals.iter().any(|it| it.replaces(set_call))
            {
                continue;
            }
            drop(state);
            if let Ok(original) = saved_ioctl::read(&file.bound_spec, file.fd(), *get, set_call) {
                (share.state.locked()).tell_arbiter(|member| Request::Original(member, original));
            }
        }
    }

    /// Updates the context after an ioctl that has succeeded.
    fn record(&self, file: &File, entries: Vec<(&Rule, ContextEntry)>, ioctl: &dyn Ioctl) {
        let (share, this_file) = (self.share(), Some(self.serial));
        for rule in self.rules(Call::Ioctl(ioctl.cmd())) {
            if let Effect::Forget { cmd, key: fields } = &rule.effect
                && condition_holds(rule, Some(ioctl))
            {
                let key = (!fields.is_empty()).then(|| key(ioctl, fields));
                share
                    .state
                    .locked()
                    .context
                    .forget(this_file, *cmd, key.as_deref());
                share.notifier.checkpoint_changed();
            }
        }
        for (_, entry) in entries
            .into_iter()
            .filter(|it| condition_holds(it.0, Some(ioctl)))
        {
            // Without this lock, two concurrent calls could store their readings in the wrong
            // order.
            let _order = share.recording.locked();
            let (owner, call) = match entry {
                ContextEntry::Setting(get, set_call) => (
                    None,
                    saved_ioctl::read(&file.bound_spec, file.fd(), get, &set_call),
                ),
                ContextEntry::Replay(sent) => {
                    let buffers = ioctl.save().buffers;
                    (this_file, Ok(SavedIoctl { buffers, ..sent }))
                }
            };
            // A value that cannot be read back, such as that of a button control, is not a setting.
            if let Ok(call) = call {
                share.state.locked().context.set(owner, call);
                share.notifier.checkpoint_changed();
            }
        }
    }

    /// Polls the file. While the file is off the device, reports only what an interposer can serve,
    /// and asks the arbiter for the turn.
    pub(crate) fn poll(
        &self,
        file: &File,
        events: u16,
        run: impl FnOnce() -> Result<i64>,
    ) -> Result<i64> {
        if !self.needs_admission() {
            return run();
        }
        let share = self.share();
        let mut state = share.wait_until_attached(self.serial);
        share.notify_interposer(&state, ShareEvent::CallArrived);
        let interposer = share.interposer();
        let mut ready = 0;
        if interposer
            .and_then(|it| it.queue_state(self.serial))
            .is_some_and(|it| it.has_data)
        {
            ready |= libc::POLLIN | libc::POLLRDNORM;
        }
        let admission = share.try_enter(&mut state, &Waiter::to_poll(self.serial));
        if let Ok(None) = admission {
            if interposer.is_some() {
                ready |= libc::POLLOUT | libc::POLLWRNORM;
            }
            state.is_polled |= state.is_given_turn();
            if share.policy.sharing == Sharing::Handoff && state.ask_at.is_none() {
                state.ask_for_turn();
            }
        }
        drop(state);
        let ready = i64::from(ready.cast_unsigned() & events);
        let Some(_admission) = admission.map_err(errno_in)? else {
            return Ok(ready);
        };
        let mut result = run()?;
        // Reads are served from the interposer's queue, so ignore whether the real file is
        // readable.
        if interposer.is_some() {
            result &= !i64::from(libc::POLLIN | libc::POLLRDNORM);
        }
        let has_failed = result & i64::from(libc::POLLHUP | libc::POLLERR) != 0;
        Ok(
            match has_failed && share.has_been_unplugged(|| is_hung_up(file.fd())) {
                true => ready,
                false => ready | result,
            },
        )
    }
}
