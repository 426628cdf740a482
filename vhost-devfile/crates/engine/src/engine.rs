// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The [`Engine`]: one guest's nodes and open files, and the dispatch of its requests.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use devfile_base::sys;
use devfile_base::sys::Locked;
use devfile_base::sys::interrupt::Interrupter;
use devfile_ipc::SharePolicy;
use devfile_node::{Description, Node};
use devfile_protocol as wire;
use devfile_table::Table;
use devfile_table::model::Call;
use devfile_virtio::message::{EventSink, Message, Service};
use nix::Result;
use nix::errno::Errno;
use nix::time::{ClockId, clock_gettime};
use zerocopy::{FromZeros, IntoBytes};

use crate::bound_spec::BoundSpec;
use crate::cancel::{Caller, Callers};
use crate::file::{self, File};
use crate::file_table::FileTable;
use crate::hooks::{FindHooks, Target};
use crate::host_notifier::HostNotifier;
use crate::kept_memory::{DirectMemory, KeptMemory};
use crate::opener::Openers;
use crate::readiness::Readiness;
use crate::scratch::Scratch;
use crate::sharing::{Share, ShareHandle};
use crate::transfer::{self, spool};
use crate::{ioctl, setting, shadow};

/// How long a reset waits for drivers to release the guest's pages.
const RESET_GRACE: Duration = Duration::from_secs(2);

/// Serves one guest from one reset to the next.
pub struct Engine {
    /// The guest's share of each node, by node id.
    pub(crate) shares: Mutex<BTreeMap<u32, Arc<Share>>>,
    /// The specs for descriptors that drivers make, by name.
    pub(crate) kinds: Mutex<BTreeMap<String, Arc<BoundSpec>>>,
    find_hooks: FindHooks,
    pub(crate) files: FileTable,
    on_host: bool,
    kept_memory: Arc<KeptMemory>,
    callers: Arc<Callers>,
    openers: Openers,
    pub(crate) readiness: Arc<Readiness>,
    pub notifier: Arc<HostNotifier>,
    /// The relay stores checkpoints. If this engine crashes, the relay sends the calls that it had
    /// not begun to the next engine.
    has_checkpoints: AtomicBool,
}

/// What each of the engine's threads reuses from one call to the next.
pub struct Thread {
    pub(crate) caller: Caller,
    pub(crate) scratch: Scratch,
    pub(crate) ioctl: ioctl::WalkLists,
    pub(crate) segments: Vec<libc::iovec>,
}

impl Engine {
    /// `direct` is given only on the host, where drivers can use the guest's own pages as kept
    /// memory.
    pub fn start(
        events: impl EventSink,
        direct: Option<DirectMemory>,
        find_hooks: FindHooks,
    ) -> io::Result<Arc<Self>> {
        Ok(Arc::new(Self {
            shares: Mutex::default(),
            kinds: Mutex::default(),
            find_hooks,
            files: FileTable::new(),
            on_host: direct.is_some(),
            kept_memory: KeptMemory::new(direct),
            callers: Arc::default(),
            openers: Openers::default(),
            readiness: Readiness::start(events)?,
            notifier: Arc::default(),
            has_checkpoints: AtomicBool::new(false),
        }))
    }

    /// Registers a node. The guest can open it after [`Share::attach`].
    pub fn add_node(
        &self,
        id: u32,
        node: &Description,
        spec: &Table,
        policy: SharePolicy,
    ) -> Result<Arc<Share>> {
        let target = Target {
            spec,
            node: Some(node),
            policy: Some(&policy),
        };
        let bound_spec = BoundSpec::new(node.path.display().to_string(), &target, self.find_hooks);
        match self.shares.locked().entry(id) {
            Entry::Vacant(entry) => {
                let share = Share::new(id, bound_spec, policy, self.notifier.clone(), self.on_host);
                Ok(entry.insert(share).clone())
            }
            Entry::Occupied(_) => Err(Errno::EEXIST),
        }
    }

    /// Unregisters a node. Its open files stay open, and their calls fail as the driver decides.
    pub fn remove_node(&self, id: u32) {
        let share = self.shares.locked().remove(&id);
        share.inspect(|share| share.end());
        self.notifier.checkpoint_changed();
    }

    /// Sends `POLLPRI` on each of the node's files, so that the guest reads the node's properties,
    /// such as its size, again.
    pub fn announce_change(&self, share: &Share) {
        for (handle, file) in self.files.all() {
            if Arc::ptr_eq(&file.bound_spec, &share.bound_spec) {
                self.readiness
                    .notify(handle, libc::POLLPRI.cast_unsigned().into());
            }
        }
    }

    /// Describes those of the guest's nodes that are present.
    pub fn nodes(&self) -> Vec<Description> {
        let shares = Vec::from_iter(self.shares.locked().values().cloned());
        shares.iter().filter_map(|it| it.description()).collect()
    }

    pub(crate) fn share(&self, id: u32) -> Result<Arc<Share>> {
        self.shares.locked().get(&id).cloned().ok_or(Errno::ENODEV)
    }

    /// From now on, no call is answered until the relay has stored a checkpoint that includes its
    /// effect.
    pub fn enable_checkpoints(&self) {
        self.notifier.enable_checkpoints();
        self.has_checkpoints.store(true, Ordering::SeqCst);
    }

    /// Registers the spec for one kind of descriptor that drivers make.
    pub fn add_kind(&self, spec: &Table) {
        let name = spec.name().to_owned();
        let target = Target {
            spec,
            node: None,
            policy: None,
        };
        let bound_spec = BoundSpec::new(format!("a {name} descriptor"), &target, self.find_hooks);
        self.kinds.locked().insert(name, bound_spec);
    }

    pub fn file(&self, handle: u32) -> Result<Arc<File>> {
        self.files.get(handle)
    }

    /// Cancels all calls and closes all files. No request may be admitted later.
    pub fn close(&self) {
        self.readiness.stop();
        self.notifier.close();
        self.callers.cancel(|_| true);
        let shares = std::mem::take(&mut *self.shares.locked());
        shares.values().for_each(|share| share.end());
        let files = self.files.close().unwrap_or_default().into_values();
        let (mut in_close_order, others): (Vec<_>, Vec<_>) =
            files.partition(|file| file.regions.has_any());
        in_close_order.extend(others);
        // A driver may block in close, so close the files on another thread. If no thread can be
        // started, they are closed here.
        let _ = sys::spawn("close", move || {
            // Interrupt each close, as for a killed process, so that a serial port, for example,
            // does not wait for its output to drain.
            let mut interrupter = Interrupter::for_this_thread();
            interrupter.iter_mut().for_each(Interrupter::start);
            drop(in_close_order);
        });
        self.kept_memory.wait_for_guest_pages(RESET_GRACE);
    }

    fn open(&self, caller: &Caller, message: &mut Message) -> Result<i64> {
        let header = message.header;
        let open: wire::Open = message.get()?;
        let share = self.share(open.node)?;
        // The previous engine may have opened this handle, and crashed before it replied.
        if self.has_checkpoints.load(Ordering::Relaxed) {
            let _ = self.files.remove(header.handle);
        }
        self.files.check_vacant(header.handle)?;
        let (bound_spec, flags) = (&share.bound_spec, file::open_flags(&header, open.flags));
        if !bound_spec.allows(flags) {
            return Err(Errno::EACCES);
        }
        let same_thread = bound_spec.spec.flags() & devfile_table::SAME_THREAD != 0;
        let opener = same_thread
            .then(|| self.openers.get(header.thread))
            .transpose()?;
        let open = |node: Arc<Node>| match &opener {
            Some(opener) => opener.open(node, flags, caller),
            None => node.open(flags),
        };
        let wrap = |fd, share_handle| {
            let (mut file, _) = File::new(fd, header.handle, bound_spec.clone(), &self.readiness)?;
            (file.opener, file.share_handle) = (opener.clone(), Some(share_handle));
            Ok(Arc::new(file))
        };
        match share.open(caller, flags, open, wrap) {
            Ok(file) => {
                let abilities = file.abilities();
                self.files.insert(header.handle, file)?;
                Ok(abilities.into())
            }
            Err(result) => Ok(result),
        }
    }

    /// Adds a descriptor that a driver has made to the guest's files. Returns its `MADE*` and
    /// `FILE_*` bits.
    pub(crate) fn adopt(
        &self,
        fd: OwnedFd,
        handle: u32,
        bound_spec: Arc<BoundSpec>,
        share_handle: Option<ShareHandle>,
    ) -> Result<u32> {
        let (mut file, made) = File::new(fd, handle, bound_spec, &self.readiness)?;
        file.share_handle = share_handle;
        self.files.insert(handle, Arc::new(file)).map(|()| made)
    }

    /// Runs one request. `Ok` holds the kernel's result, which may be a negated errno.
    fn dispatch(&self, thread: &mut Thread, message: &mut Message) -> Result<i64> {
        let header = message.header;
        let file = || {
            let file = self.file(header.handle)?;
            file.apply_header(&header)?;
            Ok::<_, Errno>(file)
        };
        match header.op {
            wire::OP_OPEN => self.open(&thread.caller, message),
            wire::OP_RELEASE => self.files.remove(header.handle).map(|_| 0),
            wire::OP_READ => transfer::read(&*file()?, thread, message),
            wire::OP_WRITE => transfer::write(&*file()?, self.on_host, thread, message),
            wire::OP_IOCTL | wire::OP_COMMAND => ioctl::replay(self, &*file()?, thread, message),
            wire::OP_POLL => file()?.poll(&message.get()?),
            wire::OP_FASYNC => file()?.fasync(&message.get()?),
            wire::OP_FLOCK => file()?.flock(&thread.caller, &message.get()?),
            wire::OP_LLSEEK => {
                let (file, seek) = (file()?, message.get()?);
                file.call(&thread.caller, Call::Other, None, || file.llseek(&seek))
            }
            wire::OP_FSYNC => {
                let (file, fsync) = (file()?, message.get()?);
                file.call(&thread.caller, Call::Fsync, None, || file.fsync(&fsync))
            }
            wire::OP_KEEP => {
                let file = file()?;
                file.regions.keep(&self.kept_memory, file.spec(), message)
            }
            wire::OP_UNKEEP => file()?.regions.unkeep(&message.get()?),
            wire::OP_STORE => file()?.regions.store(&mut thread.scratch, message),
            wire::OP_FETCH => file()?.regions.fetch(&mut thread.scratch, message),
            wire::OP_SPOOL_WRITE => file()?.spools.write(message),
            wire::OP_SPOOL_READ => file()?.spools.read(message),
            wire::OP_SPOOL_DROP => Ok(self.file(header.handle)?.spools.discard(&message.get()?)),
            wire::OP_FEATURES => message.put(&features()).map(|()| 0),
            wire::OP_SHADOW => shadow::open(&*file()?, &message.get()?),
            wire::OP_UNSHADOW => file()?.shadows.close(&message.get()?),
            wire::OP_SHADOW_READ => file()?.shadows.read(message),
            wire::OP_SHADOW_WRITE => file()?.shadows.write(message),
            wire::OP_SETTING_READ => setting::read(self, message),
            wire::OP_SETTING_WRITE => setting::write(self, &thread.caller, message),
            wire::OP_CLOCK => message.put(&read_clocks()).map(|()| 0),
            _ => Err(Errno::ENOSYS),
        }
    }

    /// Whether the next engine may run this request again after a crash. Peeking at the request is
    /// safe: only the relay, which is trusted, could change it before it is read again.
    fn may_repeat(&self, message: &mut Message) -> Result<bool> {
        let call = match message.header.op {
            wire::OP_WRITE => Call::Write,
            wire::OP_FSYNC => Call::Fsync,
            wire::OP_FEATURES | wire::OP_FLOCK => return Ok(true),
            wire::OP_IOCTL => {
                let mut ioctl = wire::Ioctl::new_zeroed();
                message.peek_request(size_of::<wire::Request>(), ioctl.as_mut_bytes())?;
                Call::Ioctl(ioctl.cmd)
            }
            _ => return Ok(false),
        };
        let file = self.file(message.header.handle)?;
        Ok(file
            .share_handle
            .as_ref()
            .is_some_and(|it| it.may_repeat(call)))
    }

    /// Runs one request in such a way that, after a crash at any point, the relay can tell whether
    /// to send it again or to fail it.
    fn dispatch_with_checkpoint(&self, thread: &mut Thread, message: &mut Message) -> Result<i64> {
        if !self.may_repeat(message).unwrap_or(false) {
            message.mark_begun()?;
        }
        let result = self.dispatch(thread, message);
        if let wire::OP_OPEN | wire::OP_RELEASE | wire::OP_FASYNC | wire::OP_FLOCK =
            message.header.op
        {
            self.notifier.checkpoint_changed();
        }
        self.notifier.wait_until_stored();
        result
    }
}

fn features() -> wire::FeaturesReply {
    wire::FeaturesReply {
        features: wire::FEATURE_SPOOL,
        max_spool: spool::max_len(),
        reserved: 0,
    }
}

fn read_clocks() -> wire::ClockReply {
    let mut reply = wire::ClockReply::default();
    // The other clocks count CPU time, or are coarse forms of these four.
    for id in [
        libc::CLOCK_REALTIME,
        libc::CLOCK_MONOTONIC,
        libc::CLOCK_MONOTONIC_RAW,
        libc::CLOCK_BOOTTIME,
    ] {
        let now = clock_gettime(ClockId::from_raw(id))
            .map(Duration::from)
            .unwrap_or_default();
        reply.now[id.unsigned_abs() as usize] = now.as_nanos().try_into().unwrap_or(u64::MAX);
    }
    reply
}

impl Service for Engine {
    type Thread = Thread;

    fn new_thread(&self) -> io::Result<Thread> {
        Ok(Thread {
            caller: Caller::for_this_thread(&self.callers)?,
            scratch: Scratch::default(),
            ioctl: ioctl::WalkLists::default(),
            segments: Vec::new(),
        })
    }

    /// Calls are registered in queue order, so a cancel, which is queued after its call, always
    /// finds the call.
    fn admit(&self, thread: &mut Thread, header: &wire::Request) {
        if header.op != wire::OP_CANCEL {
            thread.caller.begin(header.id);
        }
    }

    fn has_spare(&self, thread: &Thread) -> bool {
        thread.scratch.is_warm()
    }

    fn free_spare(&self, thread: &mut Thread) {
        thread.scratch = Scratch::default();
    }

    fn run(&self, thread: &mut Thread, message: &mut Message) -> Result<i64> {
        if message.header.op == wire::OP_CANCEL {
            self.callers.cancel(|id| id == message.header.id);
            return Ok(0);
        }
        if !thread.caller.in_call() {
            return Err(Errno::EAGAIN);
        }
        let result = match self.has_checkpoints.load(Ordering::Relaxed) {
            true => self.dispatch_with_checkpoint(thread, message),
            false => self.dispatch(thread, message),
        };
        thread.caller.end();
        thread.scratch.clear();
        result
    }
}
