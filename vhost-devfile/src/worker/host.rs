// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Host placement: the engine serves the guest's rings directly.

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;

use devfile_base::limits::MAX_CALLS;
use devfile_base::sys;
use devfile_base::sys::revocable::RevocableMapping;
use devfile_control::monitor;
use devfile_control::monitor::Monitored;
use devfile_control::node_registry::NodeRegistry;
use devfile_control::offer::Offer;
use devfile_control::queue::{Control, MapReply, Mapper};
use devfile_control::spec_registry::SpecRegistry;
use devfile_engine::sharing::TurnGuard;
use devfile_engine::{DirectMemory, Engine, File};
use devfile_protocol as wire;
use devfile_virtio::pool::Pool;
use devfile_virtio::vhost::{Device, DeviceType, serve_one};
use devfile_virtio::window::{Place, Run, SessionWindows, Windows, limit_exceeded};
use devfile_virtio::{EventRing, MigrationBlocker, Notify, Ring};
use nix::Result;
use nix::errno::Errno;
use vhost::vhost_user::Listener;

use super::inventory;
use super::local_nodes::LocalNodes;

/// Serves one guest until its QEMU has gone.
pub fn run(
    mut listener: Listener,
    inventory: Arc<inventory::Client>,
    spec_registry: SpecRegistry,
    notify: Notify,
) -> anyhow::Result<()> {
    serve_one(&mut listener, |channel| Host {
        inventory,
        spec_registry: Arc::new(spec_registry),
        notify,
        windows: Windows::new(channel.clone()),
        blocker: MigrationBlocker::new(move |is_set| channel.set_migration_blocker(is_set)),
    })
}

struct Host {
    inventory: Arc<inventory::Client>,
    spec_registry: Arc<SpecRegistry>,
    notify: Notify,
    windows: Arc<Windows<Option<TurnGuard>>>,
    blocker: Arc<MigrationBlocker>,
}

struct Session {
    pools: Vec<Pool>,
    provider: Arc<LocalNodes>,
    offer: Arc<Offer>,
    windows: SessionWindows<Option<TurnGuard>>,
}

impl Device for Host {
    type Session = Session;

    const TYPE: DeviceType = DeviceType::GUEST;

    fn set_connected(connected: bool) {
        monitor::set_connected(Self::TYPE.feature, connected);
    }

    fn begin(&self, rings: &[Arc<Ring>]) -> io::Result<Session> {
        let engine = Engine::start(
            EventRing::new(rings[wire::QUEUE_EVENT].clone()),
            Some(DirectMemory {
                pages: rings[wire::QUEUE_CONTROL].clone(),
                blocker: self.blocker.clone(),
            }),
            devfile_class::hooks,
        )?;
        let mut session = Session {
            pools: Vec::new(),
            provider: Arc::new(LocalNodes::new(self.inventory.clone(), engine.clone())),
            offer: Offer::new(self.spec_registry.clone()),
            windows: self.windows.for_session(),
        };
        let (provider, offer) = (session.provider.clone(), session.offer.clone());
        let mut node_registry = NodeRegistry::new(self.spec_registry.clone());
        node_registry.update(&*provider).map_err(io::Error::other)?;
        node_registry.publish(&offer);
        sys::spawn("node-registry", move || {
            let error = node_registry.follow(&*provider, &offer);
            if !provider.is_closed() {
                log::warn!("{error:#}: the nodes are withdrawn");
                offer.withdraw();
            }
        })?;

        let (notifier, monitor) = (engine.notifier.clone(), session.offer.monitor.clone());
        sys::spawn("held-nodes", move || {
            let mut known = 0;
            while let Some((sequence, held)) = notifier.next(known) {
                monitor.set_held(held);
                known = sequence;
            }
        })?;

        let control = Control {
            spec_registry: self.spec_registry.clone(),
            notify: self.notify,
            offer: session.offer.clone(),
            mapper: DeviceMapper {
                engine: engine.clone(),
                windows: session.windows.clone(),
            },
        };
        session.pools.push(control.serve(rings)?);
        let requests = &rings[wire::QUEUE_REQUEST..];
        let engine = Monitored::new(engine, session.offer.monitor.clone());
        let pool = Pool::start(engine, requests, self.notify, MAX_CALLS)?;
        session.pools.push(pool);
        Ok(session)
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.pools.clear();
        self.offer.withdraw();
        self.provider.close();
        self.windows.end_later();
    }
}

/// Logs that QEMU was denied a mapping that this process can make, and returns the guest's errno.
/// `ENOMEM` makes the guest try a shadow, which needs sync points.
fn denied(file: &File) -> Errno {
    log::warn!(
        "{}: QEMU may not map it: allow it this node in its AppArmor profile or SELinux policy",
        file.label()
    );
    match file.spec().sync_points() {
        [] => Errno::EACCES,
        _ => Errno::ENOMEM,
    }
}

/// Has QEMU map the device's own descriptor.
struct DeviceMapper {
    engine: Arc<Engine>,
    windows: SessionWindows<Option<TurnGuard>>,
}

impl Mapper for DeviceMapper {
    const FEATURES: u64 = wire::FEATURE_DIRECT;

    fn map(&self, handle: u32, mmap: &wire::Mmap, place: Place, _room: usize) -> Result<MapReply> {
        let file = self.engine.file(handle)?;
        file.check_mappable(mmap.offset)?;
        let turn_guard = file.keep_turn()?;
        if let Some(copy) = file.substitute(mmap.offset)? {
            let run = Run {
                fd: copy.as_fd(),
                offset: 0,
                len: mmap.len,
            };
            self.windows.map(place, &[run], turn_guard)?;
            return Ok(MapReply::default());
        }
        // QEMU always maps shared and readable, and reports no errno. So this process also tries
        // the mapping: beforehand if the caller wants other flags, and after a failure to learn the
        // driver's errno.
        let as_qemu_maps = wire::MAP_SHARED | wire::MAP_READ;
        if mmap.flags & as_qemu_maps != as_qemu_maps {
            file.map(mmap)?;
        }
        let run = Run {
            fd: file.fd(),
            offset: mmap.offset,
            len: mmap.len,
        };
        match self.windows.map(place, &[run], turn_guard) {
            Ok(()) => Ok(MapReply {
                cache: file.spec().cache_type(mmap.offset),
                has_pages: mmap.flags & wire::MAP_PAGES != 0
                    && file
                        .map(mmap)
                        .is_ok_and(|it| RevocableMapping(it).has_pages()),
                order: Vec::new(),
            }),
            // Evicting another mapping cannot make room, because the host placement cannot refill
            // one.
            Err(Errno::ENOSPC) => Err(limit_exceeded()),
            Err(Errno::EACCES) => Err(file.map(mmap).err().unwrap_or_else(|| denied(&file))),
            Err(errno) => Err(file.map(mmap).err().unwrap_or(errno)),
        }
    }

    /// The guest asks for an eviction once the driver has revoked the mapping for good. It is never
    /// refilled, because mapping the file again could give another buffer.
    fn evict(&self, place: Place) -> Result<()> {
        self.windows.cover(place, None).map(drop)
    }

    fn unmap(&self, place: Place) -> Result<()> {
        self.windows.unmap(place).map(drop)
    }
}
