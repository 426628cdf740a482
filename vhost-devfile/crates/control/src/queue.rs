// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Answers a guest's control queue. This runs on the host in every placement.

use std::io;
use std::sync::Arc;

use devfile_base::limits::{MAX_CALLS, MAX_CONTROL_CALLS, MAX_MAPPED, MAX_TRANSFER};
use devfile_protocol::{self as wire, PAGE_SIZE};
use devfile_virtio::message::{Message, Service};
use devfile_virtio::pool::Pool;
use devfile_virtio::window::Place;
use devfile_virtio::{Notify, Ring, SPIN_MICROSECONDS};
use nix::Result;
use nix::errno::Errno;

use crate::monitor::Monitored;
use crate::offer::Offer;
use crate::spec_registry::SpecRegistry;

/// The result of putting a mapping's pages into a window, from which the reply to `MMAP` or
/// `REFILL` is made.
#[derive(Default)]
pub struct MapReply {
    pub cache: u32,
    /// Whether the pages are ordinary RAM pages, which the guest's devices can reach.
    pub has_pages: bool,
    /// For each page of the mapping, its index among the pages in the window. Empty if the order is
    /// the same.
    pub order: Vec<u32>,
}

/// Puts pages into the guest's windows. The engine on the host and the relay each implement this.
pub trait Mapper: Send + Sync + 'static {
    /// The protocol's features that this placement has.
    const FEATURES: u64;

    /// Maps a range of the file `handle` at `place`. The reply has `room` bytes for
    /// [`MapReply::order`].
    fn map(&self, handle: u32, mmap: &wire::Mmap, place: Place, room: usize) -> Result<MapReply>;
    fn unmap(&self, place: Place) -> Result<()>;
    /// Takes a mapping's pages out of the window. The driver still counts it as a mapping.
    fn evict(&self, place: Place) -> Result<()>;

    /// Replaces a mapping's pages in the window with those that the driver has for it now.
    fn refill(&self, _place: Place, _room: usize) -> Result<MapReply> {
        Err(Errno::EFAULT)
    }

    /// Waits until a driver wants the pages of some mappings back, and returns their places. The
    /// call also acknowledges that the guest has stopped using those of the previous answer.
    fn revoked(&self) -> Result<Vec<Place>> {
        Err(Errno::EOPNOTSUPP)
    }
}

/// Puts `bytes` into the reply, and returns their length as the result.
fn put_sized(message: &mut Message, bytes: &[u8]) -> Result<i64> {
    message.put(bytes)?;
    bytes.len().try_into().map_err(|_| Errno::EOVERFLOW)
}

fn put_map_reply(message: &mut Message, reply: &MapReply) -> Result<i64> {
    message.put(&reply.order[..])?;
    let pages = if reply.has_pages {
        wire::MAPPED_PAGES
    } else {
        0
    };
    Ok((reply.cache | pages).into())
}

fn get_place(message: &mut Message) -> Result<Place> {
    let named: wire::Munmap = message.get()?;
    Ok(Place {
        window: named.window,
        offset: named.window_offset,
    })
}

pub struct Control<M> {
    pub spec_registry: Arc<SpecRegistry>,
    pub notify: Notify,
    pub offer: Arc<Offer>,
    pub mapper: M,
}

impl<M: Mapper> Control<M> {
    /// Starts the threads that serve the control queue. Whoever drops the pool must also withdraw
    /// the offer, or the thread that handles `WATCH` waits for ever.
    pub fn serve(self, rings: &[Arc<Ring>]) -> io::Result<Pool> {
        let ring = &rings[wire::QUEUE_CONTROL..=wire::QUEUE_CONTROL];
        let monitor = self.offer.monitor.clone();
        let service = Monitored::new(Arc::new(self), monitor);
        Pool::start(service, ring, Notify::Interrupt, MAX_CONTROL_CALLS)
    }

    fn hello(&self, message: &mut Message) -> Result<i64> {
        let hello: wire::Hello = message.get()?;
        if hello.version < wire::VERSION {
            return Err(Errno::EPROTONOSUPPORT);
        }
        message.put(&wire::HelloReply {
            version: wire::VERSION,
            notify: self.notify.to_wire(),
            features: hello.features & (M::FEATURES | wire::FEATURE_REVOKE),
            spin_us: SPIN_MICROSECONDS,
            max_calls: MAX_CALLS,
            max_control_calls: MAX_CONTROL_CALLS,
            max_transfer: MAX_TRANSFER,
        })?;
        Ok(0)
    }

    fn spec(&self, message: &mut Message) -> Result<i64> {
        let id = message.get::<wire::SpecRequest>()?.spec;
        let table = self.spec_registry.table(id as usize).ok_or(Errno::ENOENT)?;
        put_sized(message, table.as_bytes())
    }

    fn kind(&self, message: &mut Message) -> Result<i64> {
        let name = message.get::<wire::Kind>()?.name;
        let (_, spec) = wire::text(&name)
            .and_then(|name| self.spec_registry.kind(name))
            .filter(|(id, _)| self.offer.has_kind(*id))
            .ok_or(Errno::ENOENT)?;
        put_sized(message, spec.table().as_bytes())
    }

    fn identity(&self, message: &mut Message) -> Result<i64> {
        let id = message.get::<wire::Identify>()?.node;
        put_sized(message, &self.offer.identity(id).ok_or(Errno::ENOENT)?)
    }

    fn mmap(&self, message: &mut Message) -> Result<i64> {
        let mmap: wire::Mmap = message.get()?;
        let writes_through = wire::MAP_WRITE | wire::MAP_SHARED;
        let window = match mmap.flags & writes_through {
            flags if flags == writes_through => wire::WINDOW_RW,
            _ => wire::WINDOW_RO,
        };
        let aligned = (mmap.offset | mmap.len | mmap.window_offset).is_multiple_of(PAGE_SIZE);
        let others = wire::MAP_READ | wire::MAP_REVOCABLE | wire::MAP_PAGES;
        let known_flags = mmap.flags & !(writes_through | others) == 0;
        if !aligned || !known_flags || mmap.len == 0 || mmap.window != window {
            return Err(Errno::EINVAL);
        }
        if mmap.offset.checked_add(mmap.len).is_none() {
            return Err(Errno::EOVERFLOW);
        }
        if mmap.len > MAX_MAPPED {
            return Err(Errno::ENOMEM);
        }
        let place = Place {
            window,
            offset: mmap.window_offset,
        };
        let (handle, room) = (message.header.handle, message.room());
        put_map_reply(message, &self.mapper.map(handle, &mmap, place, room)?)
    }

    fn refill(&self, message: &mut Message) -> Result<i64> {
        let reply = self.mapper.refill(get_place(message)?, message.room())?;
        put_map_reply(message, &reply)
    }

    fn revoked(&self, message: &mut Message) -> Result<i64> {
        message.need_room(wire::MAX_REVOKED * size_of::<wire::Munmap>())?;
        for place in self.mapper.revoked()? {
            message.put(&wire::Munmap {
                window_offset: place.offset,
                window: place.window,
                reserved: 0,
            })?;
        }
        Ok(0)
    }
}

impl<M: Mapper> Service for Control<M> {
    type Thread = ();

    fn new_thread(&self) -> io::Result<()> {
        Ok(())
    }

    fn run(&self, (): &mut (), message: &mut Message) -> Result<i64> {
        match message.header.op {
            wire::OP_HELLO => self.hello(message),
            wire::OP_NODES => self.offer.list(message),
            wire::OP_SPEC => self.spec(message),
            wire::OP_KIND => self.kind(message),
            wire::OP_IDENTITY => self.identity(message),
            wire::OP_WATCH => self.offer.watch(message.get::<wire::Watch>()?.generation),
            wire::OP_MMAP => self.mmap(message),
            wire::OP_MUNMAP => self.mapper.unmap(get_place(message)?).map(|()| 0),
            wire::OP_EVICT => self.mapper.evict(get_place(message)?).map(|()| 0),
            wire::OP_REFILL => self.refill(message),
            wire::OP_REVOKED => self.revoked(message),
            _ => Err(Errno::ENOSYS),
        }
    }
}
