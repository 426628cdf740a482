// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The handoff thread, which takes a guest's files off the device and later puts them back with
//! their context.
//!
//! A share has this thread only while there is something to do or to wait for.

use std::os::fd::AsFd;
use std::sync::{Arc, MutexGuard};
use std::time::{Duration, Instant};

use devfile_base::sys;
use devfile_base::sys::interrupt::Interrupter;
use devfile_base::sys::{Locked, errno_in, negated};
use devfile_ipc::arbiter::{Request, SavedIoctl};
use devfile_node::Node;
use devfile_table::model::Sharing;
use nix::Result;
use nix::errno::Errno;
use nix::fcntl::OFlag;

use super::state::{Attachment, FileState, Phase, State};
use super::{Share, ShareEvent, saved_ioctl, settings, sysfs_settings};
use crate::File;

/// How often the holder tells the waiting guests that it is not idle.
const PROGRESS_TICK: Duration = Duration::from_millis(100);

/// How long a guest that was only waiting for input delays its request for the next turn. Two such
/// guests would otherwise hand the device back and forth without pause.
const PASSIVE_DELAY: Duration = Duration::from_secs(1);

/// How long each `on departure` call may take when the user switches the foreground.
const FOREGROUND_TIMEOUT: Duration = Duration::from_secs(1);

/// How long a reopen retries after `EBUSY`. When another guest's worker is killed, its QEMU keeps
/// the mapped files open for a moment.
const BUSY_TIMEOUT: Duration = Duration::from_secs(1);
const BUSY_TICK: Duration = Duration::from_millis(20);

enum Task {
    Arrive,
    Leave,
    Ask,
    Sleep(Instant),
}

type Files = [(u64, Arc<File>)];

impl Share {
    /// The handoff thread's next step, or `None` if the thread is not needed.
    fn task(&self, state: &State) -> Option<Task> {
        let is_handoff = self.policy.sharing == Sharing::Handoff;
        let is_in = state.phase == Phase::In;
        if !self.needs_admission() {
            None
        } else if state.is_lost
            || (is_in && (self.must_leave(state) || (is_handoff && state.is_unused())))
        {
            Some(Task::Leave)
        } else if self.guest_has_device(state)
            && (!is_in || state.files.values().any(FileState::awaits_attach))
        {
            Some(Task::Arrive)
        } else if is_in && state.ownership.wanted {
            let tick = Instant::now() + PROGRESS_TICK;
            let reusable = state.reusable_at(&self.policy.model);
            Some(Task::Sleep(reusable.map_or(tick, |at| at.min(tick))))
        } else {
            state.ask_at.map(|at| match at <= Instant::now() {
                true => Task::Ask,
                false => Task::Sleep(at),
            })
        }
    }

    /// Call this after every change to the state that may matter to a waiting call, the interposer
    /// or the handoff thread.
    pub(super) fn state_changed(&self, state: &mut State) {
        self.notify_interposer(state, ShareEvent::StateChanged);
        self.start_handoff_thread(state);
        self.changed.notify_all();
    }

    pub(super) fn start_handoff_thread(&self, state: &mut State) {
        if !state.has_handoff_thread
            && self.task(state).is_some()
            && let Some(share) = self.weak_self.upgrade()
        {
            let started = sys::spawn("handoff", move || share.serve());
            if let Err(error) = &started {
                log::warn!("{}: cannot start a thread: {error}", self.bound_spec.label);
            }
            state.has_handoff_thread = started.is_ok();
        }
    }

    fn serve(&self) {
        let mut state = self.state.locked();
        let mut next_report = Instant::now();
        while let Some(task) = self.task(&state) {
            state = match task {
                Task::Arrive => self.arrive(state),
                Task::Leave => self.leave(state),
                Task::Ask => {
                    state.ask_for_turn();
                    state
                }
                Task::Sleep(until) => {
                    let is_due = state.ownership.wanted && next_report <= Instant::now();
                    if is_due && std::mem::take(&mut state.has_progressed) {
                        state.tell_arbiter(Request::Progress);
                        next_report = Instant::now() + PROGRESS_TICK;
                    }
                    state = self.changed.wait(&self.state, state, Some(until));
                    continue;
                }
            };
            self.changed.notify_all();
        }
        state.has_handoff_thread = false;
    }

    fn wait<'a>(
        &'a self,
        mut state: MutexGuard<'a, State>,
        done: impl Fn(&State) -> bool,
    ) -> MutexGuard<'a, State> {
        while !done(&state) {
            state = self.changed.wait(&self.state, state, None);
        }
        state
    }

    /// Ends the turn: preempts the running calls, detaches the files, and releases the device.
    fn leave<'a>(&'a self, mut state: MutexGuard<'a, State>) -> MutexGuard<'a, State> {
        state.phase = Phase::Leaving;
        let was_interrupted = !state.running.is_empty();
        let preempters = state.running.iter().filter_map(|it| it.preempter.as_ref());
        preempters.for_each(|preempter| preempter.preempt());
        state = self.wait(state, |state| state.running.is_empty());

        let is_lost = state.is_lost;
        let is_handoff = self.policy.sharing == Sharing::Handoff;
        let files = state.files_where(|it| {
            it.attachment == Attachment::Attached
                || (is_lost && it.attachment == Attachment::Detached)
        });
        // Check again: a preempted call may have succeeded anyway, and changed its file's state.
        let stays = !(is_lost || self.must_leave(&state) || (is_handoff && files.is_empty()));
        if stays {
            state.phase = Phase::In;
        }
        let turn = state.ownership.turn;
        drop(state);

        let is_armed = files.iter().any(|(_, file)| file.is_armed());
        if stays {
            files.iter().for_each(|(_, file)| file.notify());
        } else {
            self.detach_files(&files, is_lost);
        }
        drop(files);
        if stays {
            return self.state.locked();
        }

        let is_closed = |state: &State| !state.files.values().any(FileState::is_closing);
        let mut state = self.wait(self.state.locked(), is_closed);
        // Tell the interposer before the arbiter, so that the interposer has released the device
        // when the next guest gets it.
        state.phase = Phase::Out;
        self.notify_interposer(&state, ShareEvent::StateChanged);
        if is_lost {
            (state.is_lost, state.needs_restore) = (false, true);
        } else if !state.is_lost {
            state.released = turn.unwrap_or(0);
            state.tell_arbiter(Request::Release);
        }
        let is_polled = std::mem::take(&mut state.is_polled) || is_armed;
        let has_waiting_calls = is_handoff && (was_interrupted || is_polled);
        state.ask_at = has_waiting_calls.then(|| Instant::now() + PASSIVE_DELAY);
        self.notifier.set_held(self.id, false);
        state
    }

    fn detach_files(&self, files: &Files, is_lost: bool) {
        if let Some((_, file)) = files.first().filter(|_| !is_lost) {
            self.depart(file);
        }
        for (serial, file) in files {
            let has_leftovers = self
                .interposer()
                .is_some_and(|it| it.detach_file(self, *serial));
            let mut attachment = file.detach(is_lost || self.policy.model.closes);
            if let Some(file_state) = self.state.locked().files.get_mut(serial) {
                if file_state.reusable_at(&self.policy.model).is_none() {
                    attachment = Attachment::Dead;
                }
                file_state.attachment = attachment;
            }
            if has_leftovers {
                file.signal();
            }
            if has_leftovers || attachment == Attachment::Dead {
                file.notify();
            }
        }
    }

    /// Makes the model's `on departure` calls, which leave the device fit for another guest. Then
    /// reads this guest's settings back into its context.
    pub(super) fn depart(&self, file: &File) {
        let timeout = match self.policy.sharing {
            Sharing::Foreground => FOREGROUND_TIMEOUT,
            _ => self.policy.handoff_timeout / 2,
        };
        for &(cmd, arg) in &self.policy.model.on_departure {
            let mut alarm = Interrupter::for_this_thread();
            alarm.iter_mut().for_each(|it| it.start_after(timeout));
            self.run_model_call(file, cmd, arg);
        }
        let mut settings = self.state.locked().context.of(None);
        settings.retain(|it| sysfs_settings::parse(it).is_none());
        for setting in settings {
            let now =
                saved_ioctl::read_again(&file.bound_spec, file.fd(), &self.policy.model, &setting);
            let context = &mut self.state.locked().context;
            match now {
                Ok(now) => context.set(None, now),
                // The setting no longer applies, like the crop of a video input that is no longer
                // selected.
                Err(_) => context.forget(None, setting.cmd, Some(&setting.key)),
            }
        }
    }

    /// Makes an `on arrival` or `on departure` call. Errors are ignored, because not every driver
    /// of a class has every call.
    fn run_model_call(&self, file: &File, cmd: u32, arg: u64) {
        let call = SavedIoctl {
            cmd,
            arg,
            ..SavedIoctl::default()
        };
        let _ = saved_ioctl::run(&file.bound_spec, file.fd(), &call);
    }

    /// Puts the guest's waiting files on the device, and begins a turn if none is in progress.
    fn arrive<'a>(&'a self, mut state: MutexGuard<'a, State>) -> MutexGuard<'a, State> {
        let is_new_turn = state.phase == Phase::Out;
        let began = Instant::now();
        if is_new_turn {
            state.phase = Phase::Arriving;
            state.needs_wipe |= state.ownership.after_another && self.changes_hands();
            state.needs_restore |= state.needs_wipe;
            state = self.wait(state, |state| state.running.is_empty());
        }
        let (node, files) = (
            state.node.clone(),
            state.files_where(FileState::awaits_attach),
        );
        drop(state);

        if let Some(node) = node {
            if is_new_turn && let Some(interposer) = self.interposer() {
                interposer.begin_turn(&node);
            }
            self.attach_files(&node, &files);
        }
        if !files.is_empty() {
            let (label, time) = (&self.bound_spec.label, began.elapsed());
            log::debug!("{label}: the guest's context is restored, in {time:?}");
        }
        drop(files);

        let mut state = self.state.locked();
        state.phase = Phase::In;
        self.notify_interposer(&state, ShareEvent::StateChanged);
        if is_new_turn {
            state.arrived = Instant::now();
            (state.has_served, state.ask_at) = (false, None);
            if self.changes_hands() && !state.is_lost {
                state.tell_arbiter(Request::Arrived);
                self.notifier.set_held(self.id, true);
            }
        }
        state
    }

    fn attach_files(&self, node: &Node, files: &Files) {
        let claimed = match *self.users.locked() {
            0 => Ok(()),
            _ => self.claim(),
        };
        // Reopen all files before replaying any context, because a replayed call may make later
        // opens fail.
        let open = |(serial, file): &(_, Arc<File>)| {
            claimed.and_then(|()| self.reopen(node, *serial, file))
        };
        let opened = Vec::from_iter(files.iter().map(open));
        let first = files.iter().zip(&opened).find(|(_, opened)| opened.is_ok());
        let restored = first.map_or(Ok(()), |((_, file), _)| self.restore_settings(file));
        let is_back = node.is_present();

        for ((serial, file), opened) in files.iter().zip(opened) {
            let outcome = opened.and(restored);
            let outcome = outcome.and_then(|()| self.restore_file(*serial, file));
            let attachment = match outcome.and_then(|()| file.attach()) {
                Ok(()) => Attachment::Attached,
                Err(_) if !is_back && self.has_been_unplugged(|| false) => file.detach(true),
                Err(errno) => {
                    let label = &self.bound_spec.label;
                    log::warn!(
                        "{label}: cannot restore a file ({errno}): its calls fail from now on"
                    );
                    file.detach(true);
                    self.notifier.checkpoint_changed();
                    Attachment::Dead
                }
            };
            if let Some(file_state) = self.state.locked().files.get_mut(serial) {
                file_state.attachment = attachment;
            }
            file.notify();
        }
    }

    fn reopen(&self, node: &Node, serial: u64, file: &File) -> Result<()> {
        let state = self.state.locked();
        let file_state = state.files.get(&serial);
        let closed = file_state
            .filter(|it| it.attachment == Attachment::Closed)
            .map(|it| it.flags);
        drop(state);
        let Some(flags) = closed else { return Ok(()) };
        let deadline = Instant::now() + BUSY_TIMEOUT;
        loop {
            match node.open(flags | OFlag::O_NONBLOCK) {
                Ok(fd) => return sys::file::redirect(file.fd(), fd.as_fd()),
                Err(result) if result == negated(Errno::EBUSY) && Instant::now() < deadline => {
                    std::thread::sleep(BUSY_TICK);
                }
                Err(result) => return Err(errno_in(result)),
            }
        }
    }

    /// Undoes other guests' settings in reverse order, and then applies this guest's.
    fn restore_settings(&self, file: &File) -> Result<()> {
        let state = self.state.locked();
        if !state.needs_restore {
            return Ok(());
        }
        let (guest_settings, mut originals) = (state.context.of(None), state.originals.clone());
        let needs_wipe = state.needs_wipe;
        drop(state);
        // These settings come from other guests' workers, which may be compromised. Replay only the
        // spec's setters: any other ioctl could block for ever.
        let is_setting = |it: &SavedIoctl| {
            saved_ioctl::getter(&self.policy.model, it.cmd).is_some()
                || sysfs_settings::parse(it).is_some()
        };
        originals.retain(|it| {
            is_setting(it) && !guest_settings.iter().any(|setting| setting.replaces(it))
        });
        let set = |setting: &SavedIoctl| {
            let Some((path, value)) = sysfs_settings::parse(setting) else {
                return saved_ioctl::run(&file.bound_spec, file.fd(), setting).map(drop);
            };
            // Do not fail the guest's files: the driver may be seeing this value for the first time.
            if let Err(errno) = self.apply_setting(path, value) {
                log::info!("{}: cannot restore {path:?}: {errno}", self.label());
            }
            Ok(())
        };
        // Try the failures a second time, because a setting may be valid only once another has been
        // undone.
        originals.reverse();
        originals.retain(|it| set(it).is_err());
        for original in &originals {
            let _ = settings::restore(&self.policy.model, [original], set);
        }
        let restored = settings::restore(&self.policy.model, &guest_settings, set);
        for &(cmd, arg) in self.policy.model.on_arrival.iter().filter(|_| needs_wipe) {
            self.run_model_call(file, cmd, arg);
        }
        // Clear the flags only now, because a file that is opened meanwhile must wait for the
        // restore.
        let mut state = self.state.locked();
        (state.needs_restore, state.needs_wipe) = (false, false);
        // Drop settings that cannot be restored, or else every later open would fail too.
        restored.inspect_err(|_| state.context.clear_settings())
    }

    fn restore_file(&self, serial: u64, file: &File) -> Result<()> {
        let calls = self.state.locked().context.of(Some(serial));
        for call in &calls {
            if self
                .interposer()
                .is_some_and(|it| !it.before_replay(self, serial, call))
            {
                continue;
            }
            match saved_ioctl::run(&file.bound_spec, file.fd(), call) {
                // Do not fail the file: the program would have carried on if the deferred call had
                // failed.
                Err(errno) if saved_ioctl::is_deferred(&self.policy.model, call) => {
                    let label = &self.bound_spec.label;
                    log::info!(
                        "{label}: a deferred ioctl {:#010x} fails: {errno}",
                        call.cmd
                    );
                }
                result => _ = result?,
            }
        }
        if let Some(interposer) = self.interposer() {
            interposer.file_restored(self, serial, file.fd());
        }
        Ok(())
    }
}
