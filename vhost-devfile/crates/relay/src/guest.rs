// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The guest's side of the relay: pairs each session of the guest's device with an engine, and runs
//! the data path between them.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, mpsc};
use std::time::{Duration, Instant};

use anyhow::Context;
use devfile_base::sys;
use devfile_base::sys::{Locked, Waker};
use devfile_control::monitor;
use devfile_control::node_registry::NodeRegistry;
use devfile_control::offer::Offer;
use devfile_control::queue::{Control, MapReply, Mapper};
use devfile_protocol as wire;
use devfile_protocol::link::{
    FEATURE_KVM, FEATURE_REATTACH, FEATURE_REVOKE, FEATURE_SHARING, OP_RESTORE,
};
use devfile_virtio::Ring;
use devfile_virtio::pool::Pool;
use devfile_virtio::vhost::{Device, DeviceType};
use devfile_virtio::window::{Channel, Place, Windows};
use nix::Result;
use nix::errno::Errno;

use crate::engine_reports::Checkpoint;
use crate::link::Link;
use crate::mappings::Mappings;
use crate::pages::Claims;
use crate::pending_calls::PendingCalls;
use crate::pump::Pump;
use crate::revocations::Revocations;
use crate::{Relay, bypass, engine_reports, remote_nodes};

/// How often the guest's rings are polled while the relay waits for an engine to reattach.
const NO_ENGINE_POLL_INTERVAL: Duration = Duration::from_millis(20);

pub(crate) struct GuestDevice {
    relay: Arc<Relay>,
    windows: Arc<Windows<Claims>>,
}

impl GuestDevice {
    pub(crate) fn new(relay: Arc<Relay>, channel: Channel) -> Self {
        Self {
            relay,
            windows: Windows::new(channel),
        }
    }
}

impl Device for GuestDevice {
    type Session = Session;

    const TYPE: DeviceType = DeviceType::GUEST;

    fn set_connected(connected: bool) {
        monitor::set_connected(Self::TYPE.feature, connected);
    }

    fn begin(&self, rings: &[Arc<Ring>]) -> io::Result<Session> {
        let options = &self.relay.options;
        let guest = Arc::new(Guest {
            relay: self.relay.clone(),
            rings: rings.to_vec(),
            offer: Offer::new(self.relay.spec_registry.clone()),
            windows: self.windows.clone(),
            revocations: Arc::default(),
            waker: Arc::new(Waker::new()?),
            link: Mutex::new(None),
            gone: AtomicBool::new(false),
        });
        let control = Control {
            spec_registry: self.relay.spec_registry.clone(),
            notify: options.notify,
            offer: guest.offer.clone(),
            mapper: LinkMapper(guest.clone()),
        };
        let session = Session {
            _pool: control.serve(rings)?,
            guest: guest.clone(),
        };
        sys::spawn("relay", move || guest.serve())?;
        Ok(session)
    }
}

pub(crate) struct Session {
    _pool: Pool,
    guest: Arc<Guest>,
}

impl Drop for Session {
    fn drop(&mut self) {
        let guest = &self.guest;
        guest.relay.pending_link.cancel(&guest.gone);
        if let Some((link, mappings)) = &*guest.link.locked() {
            link.end();
            mappings.windows.end_later();
        }
        guest.revocations.close();
        guest.offer.withdraw();
    }
}

/// The relay's state for a guest, from one reset to the next.
struct Guest {
    relay: Arc<Relay>,
    rings: Vec<Arc<Ring>>,
    offer: Arc<Offer>,
    windows: Arc<Windows<Claims>>,
    revocations: Arc<Revocations>,
    waker: Arc<Waker>,
    link: Mutex<Option<(Arc<Link>, Arc<Mappings>)>>,
    gone: AtomicBool,
}

/// With `--reattach`: the state that is carried over from an engine that has gone to the next one.
struct ReattachState {
    node_registry: NodeRegistry,
    checkpoint: Vec<u8>,
    /// The unfinished work of the request queues, then that of the event queue.
    pending: [PendingCalls; 2],
    deadline: Instant,
}

impl Guest {
    /// Pairs the guest with the first engine that works, and relays until either has gone. With
    /// `--reattach`, another engine may take over.
    fn serve(&self) {
        let mut reattach = None;
        while let Some(link) = self.next_link(reattach.as_mut()) {
            match self.prepare(&link, reattach.as_ref()) {
                Ok(node_registry) => {
                    reattach = self.relay_through(&link, node_registry, reattach);
                    if reattach.is_none() {
                        break;
                    }
                }
                // If a fault has ended the link, it has been logged already.
                Err(_) if link.is_over() => {}
                Err(error) => log::warn!("cannot use the driver VM's engine: {error:#}"),
            }
            link.end();
        }
        self.offer.withdraw();
    }

    /// Waits for an engine. Returns `None` if the guest goes or the time to reattach runs out.
    fn next_link(&self, reattach: Option<&mut ReattachState>) -> Option<Arc<Link>> {
        let pending_link = &self.relay.pending_link;
        let Some(reattach) = reattach else {
            return pending_link.take(&self.gone, None);
        };
        while !self.gone.load(Ordering::SeqCst) {
            if reattach.deadline <= Instant::now() {
                log::warn!("the driver VM has not come back in time: its nodes are withdrawn");
                break;
            }
            reattach.pending[0].poll_guest(&self.rings[wire::QUEUE_REQUEST..], &self.offer.monitor);
            if let Some(link) =
                pending_link.take(&self.gone, Some(Instant::now() + NO_ENGINE_POLL_INTERVAL))
            {
                return Some(link);
            }
        }
        None
    }

    /// Greets the engine, restores the previous engine's state if there is any, and binds the
    /// nodes.
    fn prepare(
        &self,
        link: &Arc<Link>,
        reattach: Option<&ReattachState>,
    ) -> anyhow::Result<NodeRegistry> {
        self.greet(link)?;
        let mut node_registry = NodeRegistry::new(self.relay.spec_registry.clone());
        if let Some(reattach) = reattach {
            anyhow::ensure!(link.has(FEATURE_REATTACH), "it cannot reattach: update it");
            node_registry = reattach.node_registry.clone();
            let left = reattach.deadline.saturating_duration_since(Instant::now());
            let expected = node_registry.expect_back(&**link, left);
            let restored =
                expected.and_then(|()| link.call(OP_RESTORE, 0, &reattach.checkpoint, 0));
            restored.context("it cannot take over the guest's files")?;
        }
        node_registry.update(&**link)?;
        Ok(node_registry)
    }

    /// Exchanges the greeting with the engine, which settles whether calls go through KVM or the
    /// relay. Then sends the engine the guest's priority.
    fn greet(&self, link: &Arc<Link>) -> anyhow::Result<()> {
        let (options, sharing) = (&self.relay.options, &self.relay.spec_registry.sharing);
        let connect = || bypass::connect(&self.rings, &link.rings);
        let linked = options.use_kvm && link.link_in_kvm(connect);
        let offered = FEATURE_SHARING
            | FEATURE_REVOKE
            | if linked { FEATURE_KVM } else { 0 }
            | sharing.reattach.map_or(0, |_| FEATURE_REATTACH);
        remote_nodes::greet(link, options.notify, offered)?;
        if link.has(FEATURE_SHARING) {
            self.relay.send_priority_to(link)?;
        } else if sharing.any() {
            log::warn!("the driver VM's engine ignores --sharing and --reattach: update it");
        }
        if link.has(FEATURE_KVM) {
            log::info!("the guest's calls go through KVM");
            return Ok(());
        }
        if linked {
            log::warn!(
                "the driver VM cannot make KVM's hypercall: turn off Hyper-V and dirty rings"
            );
            link.unlink_in_kvm();
        }
        log::info!("the guest's calls go through the relay");
        Ok(())
    }

    /// Relays until the link is over. Returns the state for the next engine, if one may take over.
    fn relay_through(
        &self,
        link: &Arc<Link>,
        node_registry: NodeRegistry,
        reattach: Option<ReattachState>,
    ) -> Option<ReattachState> {
        let (checkpoint, mut pending) = match reattach {
            Some(reattach) => (reattach.checkpoint, reattach.pending),
            None => Default::default(),
        };
        let checkpoint = Arc::new(Mutex::new(Some(checkpoint)));
        // An error means that either VM has gone.
        let registry_receiver = self.carry_calls(link, node_registry, &checkpoint, &mut pending);
        link.end();
        let timeout = self.relay.spec_registry.sharing.reattach;
        let timeout =
            timeout.filter(|_| link.has(FEATURE_REATTACH) && !self.gone.load(Ordering::SeqCst));
        let reattach = timeout.and_then(|timeout| {
            Some(ReattachState {
                node_registry: registry_receiver.ok()?.recv().ok()?.for_next_provider()?,
                checkpoint: checkpoint.locked().take()?,
                pending,
                deadline: Instant::now() + timeout,
            })
        });
        match &reattach {
            Some(reattach) => {
                log::info!("the driver VM's engine has gone: calls wait for the next");
                self.offer.monitor.set_held(Default::default());
                reattach.node_registry.publish(&self.offer);
            }
            None => self.offer.withdraw(),
        }
        link.end_and_unmap();
        reattach
    }

    /// Carries the guest's calls until the link is over. Returns the channel on which the thread
    /// that follows the nodes hands the node registry back.
    fn carry_calls(
        &self,
        link: &Arc<Link>,
        node_registry: NodeRegistry,
        checkpoint: &Arc<Checkpoint>,
        pending: &mut [PendingCalls; 2],
    ) -> Result<mpsc::Receiver<NodeRegistry>> {
        // Attach the mappings to the link before any can be made, so that ending the link is sure
        // to remove them all.
        let mappings = Mappings::new(self.windows.for_session(), self.revocations.clone());
        link.attach(mappings.clone(), self.waker.clone())?;
        *self.link.locked() = Some((link.clone(), mappings));
        if self.gone.load(Ordering::SeqCst) {
            return Err(Errno::ENODEV);
        }
        if let Some(kvm) = link.kvm() {
            bypass::start(&kvm, &self.rings, &link.rings)?;
            let registry_receiver = self.start_listeners(link, node_registry, checkpoint)?;
            bypass::watch(link, &kvm, &self.rings, &self.waker);
            return Ok(registry_receiver);
        }
        let mut pump = Pump::new(link, &self.rings, &self.waker, &self.offer.monitor)?;
        let registry_receiver = self.start_listeners(link, node_registry, checkpoint)?;
        pump.resume(std::mem::take(pending));
        if let Err(violation) = pump.run(self.relay.options.notify) {
            link.fail(&violation);
        }
        *pending = pump.take_pending();
        Ok(registry_receiver)
    }

    /// Publishes the nodes, and starts the threads that wait for the engine's node changes and
    /// reports.
    fn start_listeners(
        &self,
        link: &Arc<Link>,
        mut node_registry: NodeRegistry,
        checkpoint: &Arc<Checkpoint>,
    ) -> Result<mpsc::Receiver<NodeRegistry>> {
        node_registry.publish(&self.offer);
        let (done, registry_receiver) = mpsc::channel();
        self.spawn_listener("nodes", link, move |link, offer| {
            let error = node_registry.follow(link, offer);
            let _ = done.send(node_registry);
            error
        })?;
        if link.has(FEATURE_SHARING) {
            let checkpoint = link.has(FEATURE_REATTACH).then(|| checkpoint.clone());
            self.spawn_listener("reports", link, move |link, offer| {
                let Err(errno) =
                    engine_reports::follow(link, &offer.monitor, checkpoint.as_deref());
                anyhow::Error::new(errno).context("cannot get its report")
            })?;
        }
        Ok(registry_receiver)
    }

    fn spawn_listener(
        &self,
        name: &str,
        link: &Arc<Link>,
        run: impl FnOnce(&Link, &Offer) -> anyhow::Error + Send + 'static,
    ) -> Result<()> {
        let (link, offer) = (link.clone(), self.offer.clone());
        let started = sys::spawn(name, move || {
            let error = run(&link, &offer);
            if !link.is_over() {
                log::warn!("cannot use the driver VM's engine: {error:#}");
                link.end();
            }
        });
        started.map_err(|error| {
            log::warn!("cannot start a thread: {error}");
            sys::errno_of(&error)
        })
    }

    fn link(&self) -> Result<(Arc<Link>, Arc<Mappings>)> {
        let link = self.link.locked().clone();
        link.filter(|it| !it.0.is_over()).ok_or(Errno::ENODEV)
    }
}

/// Fills the guest's windows with pages of whichever driver VM the guest is linked to.
struct LinkMapper(Arc<Guest>);

impl Mapper for LinkMapper {
    const FEATURES: u64 = 0;

    fn map(&self, handle: u32, mmap: &wire::Mmap, place: Place, room: usize) -> Result<MapReply> {
        let (link, mappings) = self.0.link()?;
        mappings.map(&link, handle, mmap, place, room)
    }

    fn unmap(&self, place: Place) -> Result<()> {
        let (link, mappings) = self.0.link()?;
        mappings.unmap(&link, place)
    }

    fn evict(&self, place: Place) -> Result<()> {
        self.0.link()?.1.evict(place)
    }

    fn refill(&self, place: Place, room: usize) -> Result<MapReply> {
        let (link, mappings) = self.0.link()?;
        mappings.refill(&link, place, room)
    }

    fn revoked(&self) -> Result<Vec<Place>> {
        self.0.revocations.next()
    }
}
