// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The driver VM's side of the relay: the link device and its session queue.

use std::io;
use std::sync::{Arc, Condvar, Mutex};

use devfile_base::sys;
use devfile_base::sys::Locked;
use devfile_control::monitor;
use devfile_protocol::WINDOW_RW;
use devfile_protocol::link::{
    OP_REVOKE, OP_START, OP_STOP, OP_WAIT, QUEUE_DOORBELL, QUEUE_SESSION,
};
use devfile_virtio::message::{Message, Service};
use devfile_virtio::pool::Pool;
use devfile_virtio::vhost::{Device, DeviceType};
use devfile_virtio::window::{Channel, Place, Run, SessionWindows, Windows};
use devfile_virtio::{Notify, Ring};
use nix::Result;
use nix::errno::Errno;

use crate::Relay;
use crate::arena::Arena;
use crate::arena_in_ram::ArenaPages;
use crate::link::Link;

const ARENA_PLACE: Place = Place {
    window: WINDOW_RW,
    offset: 0,
};

/// One each of `WAIT`, `STOP`, `START` and `REVOKE`.
const MAX_SESSION_CALLS: u32 = 4;

pub(crate) struct LinkDevice {
    relay: Arc<Relay>,
    windows: Arc<Windows<()>>,
}

impl LinkDevice {
    pub(crate) fn new(relay: Arc<Relay>, channel: Channel) -> Self {
        Self {
            relay,
            windows: Windows::new(channel),
        }
    }
}

impl Device for LinkDevice {
    type Session = Session;

    const TYPE: DeviceType = DeviceType::LINK;

    fn set_connected(connected: bool) {
        monitor::set_connected(Self::TYPE.feature, connected);
    }

    fn begin(&self, rings: &[Arc<Ring>]) -> io::Result<Session> {
        let session_ring = &rings[..QUEUE_DOORBELL];
        let service = Arc::new(SessionQueue {
            relay: self.relay.clone(),
            rings: rings.to_vec(),
            windows: self.windows.for_session(),
            starting: Mutex::new(()),
            current: Mutex::default(),
            resumed: Condvar::new(),
        });
        let pool = Pool::start(
            service.clone(),
            session_ring,
            Notify::Interrupt,
            MAX_SESSION_CALLS,
        )?;
        Ok(Session {
            service,
            _pool: pool,
        })
    }

    fn set_stopped(session: &Session, is_stopped: bool) {
        let mut current = session.service.current.locked();
        current.is_stopped = is_stopped;
        match &current.link {
            Some(link) if is_stopped => link.detach_arena(),
            Some(link) => link.attach_arena(),
            None => {}
        }
        session.service.resumed.notify_all();
    }

    fn on_disconnect(session: &Session) {
        if let Some(link) = session.service.link() {
            link.abandon_arena();
        }
    }
}

pub(crate) struct Session {
    service: Arc<SessionQueue>,
    _pool: Pool,
}

impl Drop for Session {
    /// The driver VM may reuse its pages as soon as its reset returns, so this waits until the
    /// guest's QEMU has unmapped them.
    fn drop(&mut self) {
        self.service.windows.end_later();
        self.service.current.locked().reset = true;
        self.service.resumed.notify_all();
        self.service.stop();
    }
}

#[derive(Default)]
struct Current {
    link: Option<Arc<Link>>,
    reset: bool,
    is_stopped: bool,
}

struct SessionQueue {
    relay: Arc<Relay>,
    rings: Vec<Arc<Ring>>,
    windows: SessionWindows<()>,
    /// Serialises `START`s. It is held while waiting for the driver VM's QEMU, so a reset, for
    /// which that QEMU waits, must never take it.
    starting: Mutex<()>,
    current: Mutex<Current>,
    resumed: Condvar,
}

impl SessionQueue {
    fn link(&self) -> Option<Arc<Link>> {
        self.current.locked().link.clone()
    }

    fn stop(&self) {
        self.link().iter().for_each(|link| link.end_and_release());
    }

    fn arena_in_window(&self) -> Result<Arc<Arena>> {
        // This fails for the first session, which has no earlier arena to unmap.
        let _ = self.windows.unmap(ARENA_PLACE);
        let arena = Arena::new().map_err(|error| sys::errno_of(&error))?;
        let (fd, len) = (arena.fd(), arena.size() as u64);
        let run = Run { fd, offset: 0, len };
        self.windows.map(ARENA_PLACE, &[run], ()).inspect_err(|_| {
            log::warn!("cannot map the arena: virtio-devfile-link needs a window of {len} bytes");
        })?;
        Ok(arena)
    }

    fn start(&self, pages: Option<ArenaPages>) -> Result<i64> {
        let _starting = self.starting.locked();
        self.stop();
        let lock_running = || {
            let is_settled = |current: &Current| current.reset || !current.is_stopped;
            let current = self.current.locked_when(&self.resumed, is_settled);
            (!current.reset).then_some(current).ok_or(Errno::ENODEV)
        };
        let (arena, mut current) = match pages {
            None => (self.arena_in_window()?, lock_running()?),
            Some(pages) => {
                // Lock first, so that the rings cannot stop before there is a link to detach.
                let current = lock_running()?;
                let arena = Arena::in_ram(pages, &self.rings[QUEUE_SESSION].memory());
                (arena.map_err(|error| sys::errno_of(&error))?, current)
            }
        };
        let size = arena.size().try_into().map_err(|_| Errno::EOVERFLOW)?;
        let link = Link::start(arena, &self.rings, self.relay.options.heartbeat_timeout)
            .map_err(|error| sys::errno_of(&error))?;
        current.link = Some(link.clone());
        self.relay.pending_link.put(link);
        Ok(size)
    }
}

impl Service for SessionQueue {
    /// The link that was current when the request was taken from the queue. A later `START` must
    /// not redirect the request to the new session.
    type Thread = Option<Arc<Link>>;

    fn new_thread(&self) -> io::Result<Self::Thread> {
        Ok(None)
    }

    fn admit(&self, link: &mut Self::Thread, _header: &devfile_protocol::Request) {
        *link = self.link();
    }

    fn run(&self, link: &mut Self::Thread, message: &mut Message) -> Result<i64> {
        let link = link.take();
        match message.header.op {
            OP_START => return self.start(ArenaPages::offered(message)?),
            OP_WAIT => link.iter().for_each(|link| link.wait_until_over()),
            OP_STOP => link.iter().for_each(|link| link.end_and_release()),
            OP_REVOKE => {
                let token = message.get()?;
                link.iter().for_each(|link| link.revoke(token));
            }
            _ => return Err(Errno::ENOSYS),
        }
        Ok(0)
    }
}
