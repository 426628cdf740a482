// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Answers a guest's control queue. This runs on the host in every placement.

use std::collections::BTreeSet;
use std::io;
use std::sync::{Arc, Condvar, Mutex};

use devfile_protocol::{self as wire, PAGE_SIZE};
use devfile_spec::model::Sharing;
use nix::Result;
use nix::errno::Errno;

use crate::catalog::Catalog;
use crate::limits::{MAX_CALLS, MAX_CONTROL_CALLS, MAX_MAPPED, MAX_TRANSFER};
use crate::message::{Message, Service};
use crate::monitor::{Monitor, Watched};
use crate::sys::Locked;
use crate::transport::pool::Pool;
use crate::transport::window::Place;
use crate::transport::{Notify, Ring, SPIN_MICROSECONDS};

/// What has been put into a window.
#[derive(Default)]
pub struct Filled {
    pub cache: u32,
    /// They are ordinary pages, which devices can reach.
    pub has_pages: bool,
    /// If not empty: for each page of the mapping, its index among those in the window.
    pub order: Vec<u32>,
}

/// Fills the guest's windows, each placement in its own way.
pub trait Mapper: Send + Sync + 'static {
    /// The protocol's features that this placement has.
    const FEATURES: u64;

    /// The reply has `room` bytes for [`Filled::order`].
    fn map(&self, handle: u32, mmap: &wire::Mmap, place: Place, room: usize) -> Result<Filled>;
    fn unmap(&self, place: Place) -> Result<()>;
    /// Takes a mapping's pages out of the window. The driver still counts it as a mapping.
    fn evict(&self, place: Place) -> Result<()>;

    /// Puts in the pages that the driver has for the mapping now.
    fn refill(&self, _place: Place, _room: usize) -> Result<Filled> {
        Err(Errno::EFAULT)
    }

    /// Waits for mappings whose pages the driver wants back. The guest has given up those of the
    /// last answer.
    fn revoked(&self) -> Result<Vec<Place>> {
        Err(Errno::EOPNOTSUPP)
    }
}

#[derive(Clone, PartialEq)]
pub struct OfferedNode {
    pub entry: wire::Node,
    pub identity: Arc<[u8]>,
    pub sharing: Sharing,
}

#[derive(Default)]
struct Offered {
    generation: u32,
    nodes: Vec<OfferedNode>,
    /// The ids of the specs that the nodes' descriptors may have.
    kinds: BTreeSet<usize>,
    withdrawn: bool,
}

/// The nodes that a guest is offered.
pub struct Offer {
    state: Mutex<Offered>,
    changed: Condvar,
    /// Watches what the guest does with them.
    pub monitor: Arc<Monitor>,
}

impl Offer {
    pub fn new(catalog: Arc<Catalog>) -> Arc<Self> {
        Arc::new(Self {
            state: Mutex::default(),
            changed: Condvar::new(),
            monitor: Monitor::new(catalog),
        })
    }

    pub fn publish(&self, nodes: Vec<OfferedNode>, kinds: BTreeSet<usize>) {
        let entries = nodes.iter().map(|node| (node.entry, node.sharing));
        self.monitor.set_nodes(entries);
        let mut state = self.state.locked();
        state.kinds = kinds;
        if !state.withdrawn && state.nodes != nodes {
            state.nodes = nodes;
            state.generation = state.generation.wrapping_add(1);
            self.changed.notify_all();
        }
    }

    /// Tells the guest that it must reset the device.
    pub fn withdraw(&self) {
        self.monitor.close();
        let mut state = self.state.locked();
        state.nodes.clear();
        state.withdrawn = true;
        self.changed.notify_all();
    }

    fn list(&self, message: &mut Message) -> Result<i64> {
        let (generation, nodes) = {
            let state = self.state.locked();
            let nodes: Vec<_> = state.nodes.iter().map(|node| node.entry).collect();
            (state.generation, nodes)
        };
        let count = nodes.len().try_into().map_err(|_| Errno::EOVERFLOW)?;
        message.put(&wire::NodesReply { generation, count })?;
        message.put(&nodes[..]).map(|()| 0)
    }

    fn identity(&self, id: u32) -> Option<Arc<[u8]>> {
        let state = self.state.locked();
        let node = state.nodes.iter().find(|node| node.entry.id == id)?;
        Some(node.identity.clone())
    }

    fn watch(&self, known: u32) -> Result<i64> {
        let state = self.state.locked_when(&self.changed, |state| {
            state.withdrawn || state.generation != known
        });
        if state.withdrawn {
            Err(Errno::ECONNRESET)
        } else {
            Ok(0)
        }
    }
}

/// Answers with `bytes`, and their number as the result.
fn put_sized(message: &mut Message, bytes: &[u8]) -> Result<i64> {
    message.put(bytes)?;
    bytes.len().try_into().map_err(|_| Errno::EOVERFLOW)
}

fn put_filled(message: &mut Message, filled: &Filled) -> Result<i64> {
    message.put(&filled.order[..])?;
    let pages = if filled.has_pages {
        wire::MAPPED_PAGES
    } else {
        0
    };
    Ok((filled.cache | pages).into())
}

fn get_place(message: &mut Message) -> Result<Place> {
    let named: wire::Munmap = message.get()?;
    Ok(Place {
        window: named.window,
        offset: named.window_offset,
    })
}

pub struct Control<M> {
    pub catalog: Arc<Catalog>,
    pub notify: Notify,
    pub offer: Arc<Offer>,
    pub mapper: M,
}

impl<M: Mapper> Control<M> {
    /// Withdraw the offer when the pool is dropped, or a thread stays in `WATCH`.
    pub fn serve(self, rings: &[Arc<Ring>]) -> io::Result<Pool> {
        let ring = &rings[wire::QUEUE_CONTROL..=wire::QUEUE_CONTROL];
        let monitor = self.offer.monitor.clone();
        let service = Watched::new(Arc::new(self), monitor);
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
        let table = self.catalog.table(id as usize).ok_or(Errno::ENOENT)?;
        put_sized(message, table.as_bytes())
    }

    fn kind(&self, message: &mut Message) -> Result<i64> {
        let name = message.get::<wire::Kind>()?.name;
        let (_, spec) = wire::text(&name)
            .and_then(|name| self.catalog.kind(name))
            .filter(|(id, _)| self.offer.state.locked().kinds.contains(id))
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
        put_filled(message, &self.mapper.map(handle, &mmap, place, room)?)
    }

    fn refill(&self, message: &mut Message) -> Result<i64> {
        let filled = self.mapper.refill(get_place(message)?, message.room())?;
        put_filled(message, &filled)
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
