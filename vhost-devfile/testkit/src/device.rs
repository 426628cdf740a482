// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Plays QEMU's part of one vhost-user connection, sending the messages in QEMU's order.

use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use devfile_protocol::{F_GUEST, F_LINK, QUEUE_REQUEST, link};
use vhost::vhost_user::message::{VhostUserConfigFlags, VhostUserHeaderFlag};
use vhost::vhost_user::{
    Frontend, VhostUserFrontend, VhostUserProtocolFeatures as Protocol, VhostUserVirtioFeatures,
};
use vhost::{VhostBackend, VhostUserMemoryRegionInfo, VringConfigData};
use virtio_bindings::virtio_blk::VIRTIO_BLK_F_MQ;
use virtio_bindings::virtio_config::VIRTIO_F_VERSION_1;
use virtio_bindings::virtio_ring::VIRTIO_RING_F_INDIRECT_DESC;

use crate::window::{BackendRequestServer, Windows};
use crate::{DirtyLog, Memory, Queue, Window, connect};

const RAM_SIZE: u64 = 64 << 20;
const WINDOW_SIZE: u64 = 256 << 20;

const PROTOCOL_FEATURES: Protocol = Protocol::MQ
    .union(Protocol::LOG_SHMFD)
    .union(Protocol::REPLY_ACK)
    .union(Protocol::BACKEND_REQ)
    .union(Protocol::CONFIG)
    .union(Protocol::RESET_DEVICE)
    .union(Protocol::CONFIGURE_MEM_SLOTS)
    .union(Protocol::SHMEM);

/// Which of the two virtio devices to play: a guest's, or a driver VM's link. Each is either our own
/// device, or the disk that an unpatched QEMU lends.
#[derive(Clone, Copy, Debug)]
pub enum Role {
    Guest,
    Link,
    BorrowedGuest,
    BorrowedLink,
}

struct DeviceParams {
    feature: u32,
    queues: usize,
    queue_size: u16,
    windows: u32,
}

impl Role {
    fn params(self) -> DeviceParams {
        match self {
            Self::Guest => DeviceParams {
                feature: F_GUEST,
                queues: QUEUE_REQUEST + 1,
                queue_size: 1024,
                windows: 2,
            },
            Self::Link => DeviceParams {
                feature: F_LINK,
                queues: link::QUEUE_DOORBELL + link::DOORBELLS,
                queue_size: 16,
                windows: 1,
            },
            Self::BorrowedGuest => DeviceParams {
                feature: VIRTIO_BLK_F_MQ,
                ..Self::Guest.params()
            },
            Self::BorrowedLink => DeviceParams {
                feature: VIRTIO_BLK_F_MQ,
                queues: link::QUEUE_CHANNEL + link::CHANNELS,
                ..Self::Link.params()
            },
        }
    }
}

/// Sends all that comes before the start of the rings.
fn negotiate(
    frontend: &mut Frontend,
    features: u64,
    queues: usize,
    memory: &Memory,
    windows: &Arc<Windows>,
) -> Result<BackendRequestServer> {
    let missing = features & !frontend.get_features()?;
    ensure!(missing == 0, "the back end lacks the features {missing:#x}");
    let missing = PROTOCOL_FEATURES.difference(frontend.get_protocol_features()?);
    ensure!(missing.is_empty(), "the back end lacks {missing:?}");
    frontend.set_protocol_features(PROTOCOL_FEATURES)?;
    // QEMU asks for few replies. Ask for all, so that an error is reported by the message that
    // caused it.
    frontend.set_hdr_flags(VhostUserHeaderFlag::NEED_REPLY);
    let offered = frontend.get_queue_num()?;
    ensure!(
        offered >= queues as u64,
        "the back end has only {offered} queues"
    );

    let server = BackendRequestServer::start(frontend, windows.clone())?;
    frontend.set_owner()?;
    frontend.reset_device()?;

    frontend.set_features(features)?;
    frontend.add_mem_region(&VhostUserMemoryRegionInfo {
        guest_phys_addr: 0,
        memory_size: memory.size(),
        userspace_addr: memory.as_ptr() as u64,
        mmap_offset: 0,
        mmap_handle: memory.file().context("guest RAM has no file")?.as_raw_fd(),
    })?;
    Ok(server)
}

pub struct Device {
    /// Guest RAM, at guest address 0.
    pub memory: Arc<Memory>,
    pub queues: Vec<Queue>,
    /// The features that the driver accepts at the next start.
    pub features: u64,
    frontend: Frontend,
    running: bool,
    windows: Arc<Windows>,
    _server: BackendRequestServer,
}

impl Device {
    /// Negotiates with the back end, and starts the queues.
    pub fn new(socket: UnixStream, role: Role) -> Result<Self> {
        Self::with_memory(socket, role, Arc::new(Memory::shared(RAM_SIZE)?))
    }

    /// Like [`Self::new`], but with the RAM of another device of the same VM.
    pub fn with_memory(socket: UnixStream, role: Role, memory: Arc<Memory>) -> Result<Self> {
        let params = role.params();
        let mut frontend = Frontend::from_stream(socket, params.queues as u64);
        let features = 1 << VIRTIO_F_VERSION_1
            | 1 << VIRTIO_RING_F_INDIRECT_DESC
            | 1 << params.feature
            | VhostUserVirtioFeatures::PROTOCOL_FEATURES.bits();
        let windows = Arc::new(Windows::new(params.windows, WINDOW_SIZE)?);
        let server = negotiate(&mut frontend, features, params.queues, &memory, &windows)?;
        let queues = (0..params.queues).map(|_| Queue::new(memory.clone(), params.queue_size));
        let mut device = Self {
            queues: queues.collect::<Result<_>>()?,
            memory,
            frontend,
            features,
            running: false,
            windows,
            _server: server,
        };
        device.start()?;
        Ok(device)
    }

    pub fn window(&self, id: u32) -> &Window {
        &self.windows.0[id as usize]
    }

    /// Reads config space from the back end, as only an unpatched QEMU does.
    pub fn read_config(&mut self, size: u32) -> Result<Vec<u8>> {
        let (flags, room) = (VhostUserConfigFlags::empty(), vec![0; size as usize]);
        Ok(self.frontend.get_config(0, size, flags, &room)?.1)
    }

    /// Asks how many windows the back end wants, as only QEMU's generic device does.
    pub fn ask_for_windows(&mut self) -> Result<u32> {
        Ok(self.frontend.get_shmem_config()?.nregions)
    }

    /// Has the back end log its writes, as when a migration begins. The log also covers the place
    /// of [`Self::mirror_memory`].
    pub fn start_log(&mut self) -> Result<DirtyLog> {
        self.windows.migration().is_running = true;
        let log = DirtyLog::new(2 * self.memory.size())?;
        self.frontend.set_log_base(0, Some(log.region()?))?;
        self.features |= VhostUserVirtioFeatures::LOG_ALL.bits();
        self.frontend.set_features(self.features)?;
        Ok(log)
    }

    pub fn stop_log(&mut self) -> Result<()> {
        self.windows.migration().is_running = false;
        self.features &= !VhostUserVirtioFeatures::LOG_ALL.bits();
        Ok(self.frontend.set_features(self.features)?)
    }

    pub fn is_migration_blocked(&self) -> bool {
        self.windows.migration().is_blocked
    }

    /// Changes the memory map of a stopped device, so that the RAM appears a second time, right
    /// after itself. Like QEMU, it removes before it adds.
    pub fn mirror_memory(&mut self) -> Result<()> {
        let file = self.memory.file().context("guest RAM has no file")?;
        let at = |address| VhostUserMemoryRegionInfo {
            guest_phys_addr: address,
            memory_size: self.memory.size(),
            userspace_addr: self.memory.as_ptr() as u64 + address,
            mmap_offset: 0,
            mmap_handle: file.as_raw_fd(),
        };
        self.frontend.remove_mem_region(&at(0))?;
        self.frontend.add_mem_region(&at(0))?;
        self.frontend.add_mem_region(&at(self.memory.size()))?;
        Ok(())
    }

    /// Starts the rings, as when the driver is ready or the VM resumes.
    pub fn start(&mut self) -> Result<()> {
        let ram = self.memory.as_ptr() as u64;
        self.frontend.set_features(self.features)?;
        for (index, queue) in self.queues.iter().enumerate() {
            let addresses = VringConfigData {
                queue_max_size: queue.layout.size,
                queue_size: queue.layout.size,
                flags: 0,
                desc_table_addr: ram + queue.layout.descriptors,
                used_ring_addr: ram + queue.layout.used,
                avail_ring_addr: ram + queue.layout.available,
                log_addr: None,
            };
            self.frontend.set_vring_num(index, queue.layout.size)?;
            self.frontend.set_vring_base(index, queue.base)?;
            self.frontend.set_vring_addr(index, &addresses)?;
            self.frontend.set_vring_kick(index, &queue.kick)?;
            queue.kick()?;
            self.frontend.set_vring_call(index, &queue.call)?;
        }
        self.enable(true)
    }

    /// Stops the rings, as when the VM is paused.
    pub fn stop(&mut self) -> Result<()> {
        self.enable(false)?;
        for (index, queue) in self.queues.iter_mut().enumerate() {
            queue.base = self.frontend.get_vring_base(index)?.try_into()?;
        }
        Ok(())
    }

    fn enable(&mut self, on: bool) -> Result<()> {
        for index in 0..self.queues.len() {
            self.frontend.set_vring_enable(index, on)?;
        }
        self.running = on;
        Ok(())
    }

    /// Has the next start resume at each ring's used index, as QEMU does when it knows no better.
    pub fn rewind(&mut self) {
        for queue in &mut self.queues {
            queue.base = self.memory.load(queue.layout.used_index());
        }
    }

    /// Connects anew and starts the same rings, as an unpatched QEMU does after losing the daemon.
    pub fn reconnect(&mut self, path: &Path) -> Result<()> {
        let count = self.queues.len();
        self.frontend = Frontend::from_stream(connect(path)?, count as u64);
        let (frontend, features) = (&mut self.frontend, self.features);
        self._server = negotiate(frontend, features, count, &self.memory, &self.windows)?;
        self.rewind();
        self.start()
    }

    /// Resets the device and starts it with new rings, as when the guest reboots.
    pub fn reset(&mut self) -> Result<()> {
        if self.running {
            self.stop()?;
        }
        self.frontend.reset_device()?;
        self.windows.clear()?;
        self.renew_rings()
    }

    /// Starts new rings without announcing a reset, as an older QEMU does.
    pub fn renew_rings(&mut self) -> Result<()> {
        if self.running {
            self.stop()?;
        }
        for queue in &mut self.queues {
            *queue = Queue::new(self.memory.clone(), queue.layout.size)?;
        }
        self.start()
    }
}
