// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The vhost-user back end of one VM's device.
//!
//! `vhost-user-backend` speaks the protocol and reports when a ring starts or stops. It serves each
//! ring on one thread, which would have to pass every call that may block to another thread. So
//! once a ring has started, this module takes it over from the library, kicks included.
//!
//! This project's QEMU device owns config space and the windows, and never asks the back end about
//! them. An unpatched QEMU lends us its disk: see [`borrowed`].

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::{Arc, Mutex, OnceLock, Weak};

use anyhow::anyhow;
use devfile_base::sys::Locked;
use devfile_protocol::{self as wire, link};
use vhost::vhost_user::message::VhostUserShMemConfig;
use vhost::vhost_user::{self, Listener, VhostUserProtocolFeatures, VhostUserVirtioFeatures};
use vhost_user_backend::{
    VhostUserBackend, VhostUserDaemon, VringEpollHandler, VringState, VringT,
};
use virtio_bindings::virtio_config::VIRTIO_F_VERSION_1;
use virtio_bindings::virtio_ring::VIRTIO_RING_F_INDIRECT_DESC;
use virtio_queue::{Queue, QueueT};
use vm_memory::{GuestAddressSpace, GuestMemoryAtomic};
use vmm_sys_util::epoll::EventSet;
use vmm_sys_util::event::{
    EventConsumer, EventFlag, EventNotifier, new_event_consumer_and_notifier,
};

use crate::borrowed::{self, Marks, Rings};
use crate::dirty_log::CurrentLog;
use crate::fence::FencedVring;
use crate::window::Channel;
use crate::{DirtyLog, Memory, Ram, Ring, busy};

/// QEMU's limit.
const MAX_QUEUE_SIZE: usize = 1024;

const WRONG_DEVICE: &str = "QEMU has connected a device of another type: use vhost-user-blk-pci or \
                            virtio-devfile, as `vhost-devfile doctor` shows";

/// Such a QEMU has dropped its handler for the socket's events, and takes the new connection for
/// the old one. It sends neither its features nor the VM's memory again, so it cannot be served.
const NOT_GREETED: &str = "QEMU has missed that the last daemon ended while the VM was paused or \
                           had no driver bound, as QEMU before 9.1 does: unplug the device and \
                           plug it in again, or start QEMU again";

/// What differs between a guest's device and a driver VM's link.
pub struct DeviceType {
    /// The feature bit that names the type.
    pub feature: u32,
    queues: usize,
    /// The block size of a borrowed disk.
    magic: u32,
    /// The queue that ends a borrowed disk's epoch.
    start_over_queue: usize,
    /// Whether every write to the VM's RAM enters the dirty log.
    logs_writes: bool,
}

impl DeviceType {
    pub const GUEST: Self = Self {
        feature: wire::F_GUEST,
        queues: wire::MAX_QUEUES,
        magic: wire::MAGIC,
        start_over_queue: wire::QUEUE_EVENT,
        logs_writes: true,
    };

    pub const LINK: Self = Self {
        feature: wire::F_LINK,
        queues: link::QUEUE_CHANNEL + link::CHANNELS,
        magic: link::MAGIC,
        start_over_queue: link::QUEUE_CHANNEL,
        logs_writes: false,
    };
}

pub trait Device: Send + Sync + 'static {
    /// The state that lasts from the start of the first ring to the next reset. It is dropped while
    /// QEMU waits for a reply, so its `drop` must not wait for the same QEMU.
    type Session: Send;

    const TYPE: DeviceType;

    /// Called when a QEMU has connected, and again when it has gone.
    fn set_connected(connected: bool);

    fn begin(&self, rings: &[Arc<Ring>]) -> io::Result<Self::Session>;

    /// Called just before the first ring stops, and just before it starts. QEMU waits meanwhile.
    fn set_stopped(_session: &Self::Session, _is_stopped: bool) {}

    /// Called before the session is dropped, if the cause is the end of the connection. Unlike
    /// after a reset, the VM may then go on using its rings.
    fn on_disconnect(_session: &Self::Session) {}
}

/// Accepts one front end and serves it until it has gone.
pub fn serve_one<D: Device>(
    listener: &mut Listener,
    device: impl FnOnce(Channel) -> D,
) -> anyhow::Result<()> {
    let channel = Channel::default();
    let backend = Arc::new(Backend {
        device: device(channel.clone()),
        channel,
        event_loop: OnceLock::new(),
        state: Mutex::new(State {
            memory: Memory::default(),
            log: CurrentLog::default(),
            rings: Vec::new(),
            vrings: Vec::new(),
            session: None,
            is_greeted: false,
            driver: Driver::Direct,
            marks: Marks::default(),
            has_sent_start_over: false,
        }),
    });
    let describe = |error| anyhow!("vhost-user: {error}");
    let memory = GuestMemoryAtomic::new(Ram::new());
    let mut daemon =
        VhostUserDaemon::new("vhost-user".into(), backend.clone(), memory).map_err(describe)?;
    for event_loop in daemon.get_epoll_handlers() {
        backend
            .event_loop
            .get_or_init(|| Arc::downgrade(&event_loop));
    }
    daemon.start(listener).map_err(describe)?;
    D::set_connected(true);
    match busy::refuse_others(listener, || daemon.wait())? {
        Ok(())
        | Err(vhost_user_backend::Error::HandleRequest(
            vhost_user::Error::Disconnected | vhost_user::Error::PartialMessage,
        )) => {}
        Err(error) => log::warn!("dropping a vhost-user connection: {error}"),
    }
    // This joins the library's thread, which could otherwise begin another session.
    drop(daemon);
    if let Some(session) = &backend.state.locked().session {
        D::on_disconnect(session);
    }
    backend.reset_device();
    D::set_connected(false);
    Ok(())
}

/// Who has set the rings up, as the accepted features show.
#[derive(Clone, Copy, PartialEq)]
enum Driver {
    /// Our driver, on a device that passes our feature bit.
    Direct,
    /// Our driver, on a borrowed disk.
    Borrowing,
    /// Firmware, or another driver that takes the device for a disk. Its rings are not served.
    Foreign,
}

struct State<S> {
    /// Whether QEMU has asked for the protocol's features, as it does first on a new connection.
    is_greeted: bool,
    driver: Driver,
    marks: Marks,
    /// For stale rings, since they were last started.
    has_sent_start_over: bool,
    memory: Memory,
    log: CurrentLog,
    rings: Vec<Arc<Ring>>,
    vrings: Vec<FencedVring>,
    session: Option<S>,
}

impl<S> State<S> {
    fn end_session(&mut self) {
        self.rings.drain(..).for_each(|ring| ring.kill());
        self.session = None;
        self.marks = Marks::default();
    }

    /// Returns whether a borrowed disk's rings may be served. If they are stale, this ends the
    /// epoch through `start_over`, once that queue runs.
    fn accept_borrowed(
        &mut self,
        vrings: &[FencedVring],
        start_over: &FencedVring,
    ) -> io::Result<bool> {
        match self.marks.examine(vrings, &self.memory) {
            Rings::Unchanged => {}
            Rings::New => {
                self.end_session();
                self.marks = Marks::write(vrings, &self.memory);
            }
            Rings::Stale => {
                self.end_session();
                let can_send = !self.has_sent_start_over && is_running(&start_over.get_ref());
                if can_send && borrowed::send_start_over(start_over, &self.memory)? {
                    log::info!("a VM was restored or has outlived a daemon: it starts over");
                    self.has_sent_start_over = true;
                }
                return Ok(false);
            }
        }
        Ok(true)
    }
}

struct Backend<D: Device> {
    device: D,
    channel: Channel,
    event_loop: OnceLock<Weak<VringEpollHandler<Arc<Self>>>>,
    state: Mutex<State<D::Session>>,
}

fn is_running(vring: &VringState<GuestMemoryAtomic<Ram>>) -> bool {
    vring.is_enabled() && vring.get_queue().ready()
}

impl<D: Device> Backend<D> {
    fn take_over(&self, index: usize, vrings: &[FencedVring]) -> io::Result<()> {
        let mut state = self.state.locked();
        let vring = vrings[index].clone();
        let is_served = match state.driver {
            Driver::Direct => true,
            Driver::Borrowing => {
                let is_running = is_running(&vring.get_ref());
                is_running && state.accept_borrowed(vrings, &vrings[D::TYPE.start_over_queue])?
            }
            Driver::Foreign => false,
        };
        if !is_served {
            return Ok(());
        }
        let (queue, kick, call) = {
            let vring = vring.get_ref();
            let Some(kick) = vring.get_kick().as_ref().filter(|_| is_running(&vring)) else {
                return Ok(());
            };
            if let Some(event_loop) = self.event_loop.get().and_then(Weak::upgrade) {
                // This fails if the kick has been taken over already.
                let _ = event_loop.unregister_listener(kick.as_raw_fd(), EventSet::IN, u64::MAX);
            }
            // SAFETY: the vring is locked, so its descriptors stay open.
            let duplicate = |fd| unsafe { BorrowedFd::borrow_raw(fd) }.try_clone_to_owned();
            let call = vring.get_call().as_ref().map(AsRawFd::as_raw_fd);
            (
                Queue::try_from(vring.get_queue().state()).map_err(io::Error::other)?,
                duplicate(kick.as_raw_fd())?,
                call.map(duplicate).transpose()?,
            )
        };
        if state.session.is_none() {
            state.rings = vrings
                .iter()
                .map(|_| Ring::new(state.memory.clone()))
                .collect();
            for (ring, vring) in state.rings.iter().zip(vrings) {
                ring.set_error_fd(vring.error_fd());
            }
            state.vrings = vrings.to_vec();
            state.session = Some(self.device.begin(&state.rings)?);
        }
        if let (0, Some(session)) = (index, &state.session) {
            D::set_stopped(session, false);
        }
        state.rings[index].set_call_fd(call);
        state.rings[index].start(queue, kick, move || {
            // This fails only if the front end has not read 2^64 interrupts.
            let _ = vring.signal_used_queue();
        })
    }
}

impl<D: Device> VhostUserBackend for Backend<D> {
    type Bitmap = DirtyLog;
    type Vring = FencedVring;

    fn num_queues(&self) -> usize {
        D::TYPE.queues
    }

    fn max_queue_size(&self) -> usize {
        MAX_QUEUE_SIZE
    }

    fn features(&self) -> u64 {
        let log_all = VhostUserVirtioFeatures::LOG_ALL.bits();
        1 << D::TYPE.feature
            | if D::TYPE.logs_writes { log_all } else { 0 }
            | borrowed::FEATURES
            | 1 << VIRTIO_F_VERSION_1
            | 1 << VIRTIO_RING_F_INDIRECT_DESC
            | VhostUserVirtioFeatures::PROTOCOL_FEATURES.bits()
    }

    /// Called before the rings start, and again when a migration begins or ends.
    fn acked_features(&self, features: u64) {
        let state = &mut *self.state.locked();
        if !state.is_greeted {
            log::warn!("{NOT_GREETED}");
        }
        // Look for a disk's features first, since our own bits have another meaning for a disk.
        state.driver = if borrowed::is_our_driver(features) {
            self.channel.forbid();
            Driver::Borrowing
        } else if features & (borrowed::FEATURES | 1 << D::TYPE.feature) == 1 << D::TYPE.feature {
            Driver::Direct
        } else {
            // An older QEMU reports no reset, so another driver may be the first sign of one.
            state.end_session();
            Driver::Foreign
        };
        if features & VhostUserVirtioFeatures::LOG_ALL.bits() == 0 {
            state.log.stop(&state.memory);
        }
    }

    fn protocol_features(&self) -> VhostUserProtocolFeatures {
        self.state.locked().is_greeted = true;
        VhostUserProtocolFeatures::MQ
            | VhostUserProtocolFeatures::LOG_SHMFD
            | VhostUserProtocolFeatures::REPLY_ACK
            | VhostUserProtocolFeatures::BACKEND_REQ
            | VhostUserProtocolFeatures::BACKEND_SEND_FD
            | VhostUserProtocolFeatures::CONFIG
            | VhostUserProtocolFeatures::RESET_DEVICE
            | VhostUserProtocolFeatures::CONFIGURE_MEM_SLOTS
            | VhostUserProtocolFeatures::SHMEM
    }

    /// Does nothing, as `VIRTIO_RING_F_EVENT_IDX` is not offered.
    fn set_event_idx(&self, _enabled: bool) {}

    fn update_memory(&self, memory: GuestMemoryAtomic<Ram>) -> io::Result<()> {
        let state = &mut *self.state.locked();
        let new = memory.memory().into_inner();
        state.log.carry_over(&state.memory, &new)?;
        state.memory = new;
        state
            .rings
            .iter()
            .for_each(|ring| ring.set_memory(state.memory.clone()));
        Ok(())
    }

    fn set_backend_req_fd(&self, backend: vhost_user::Backend) {
        self.channel.connect(backend);
    }

    fn get_config(&self, offset: u32, size: u32) -> Vec<u8> {
        if offset != 0 || !borrowed::is_disk_config(size as usize) {
            log::warn!("{WRONG_DEVICE}");
            return Vec::new();
        }
        borrowed::config(D::TYPE.magic, size as usize)
    }

    /// Only QEMU's generic device asks this.
    fn get_shmem_config(&self) -> io::Result<VhostUserShMemConfig> {
        log::warn!("{WRONG_DEVICE}");
        Err(io::ErrorKind::Unsupported.into())
    }

    fn exit_event(&self, _thread: usize) -> Option<(EventConsumer, EventNotifier)> {
        new_event_consumer_and_notifier(EventFlag::NONBLOCK | EventFlag::CLOEXEC).ok()
    }

    /// Called when a ring has been enabled, and for a kick that came before the ring was taken
    /// over.
    fn handle_event(
        &self,
        index: u16,
        _: EventSet,
        vrings: &[FencedVring],
        _: usize,
    ) -> io::Result<()> {
        if let Err(error) = self.take_over(index.into(), vrings) {
            log::warn!("cannot start queue {index}: {error}");
        }
        Ok(())
    }

    fn stop_vring(&self, index: u32) -> io::Result<()> {
        let (state, index) = (&mut *self.state.locked(), index as usize);
        state.has_sent_start_over = false;
        if let (0, Some(session)) = (index, &state.session) {
            D::set_stopped(session, true);
        }
        if let Some(next) = state.rings.get(index).and_then(|ring| ring.stop()) {
            state.vrings[index].set_queue_next_avail(next);
        }
        if let Some(vring) = state.vrings.get(index) {
            state.marks.renew(index, vring, &state.memory);
        }
        Ok(())
    }

    fn reset_device(&self) {
        self.state.locked().end_session();
    }
}
