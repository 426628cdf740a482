// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Hands the data path to the KVM extension. The relay keeps the control queue and the heartbeat.

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Duration;

use devfile_base::sys::{Waker, kvm};
use devfile_control::monitor;
use devfile_protocol::link::{CHANNEL_EVENT, CHANNEL_REQUEST, QUEUE_CHANNEL};
use devfile_protocol::{QUEUE_EVENT, QUEUE_REQUEST};
use devfile_virtio::{Chain, Delegate, Ring};
use nix::Result;
use nix::errno::Errno;
use virtio_queue::{Queue, QueueT};

use crate::link::Link;

/// QEMU passes its VM's port as this ring's error descriptor.
const PORT_RING: usize = 1;

/// How often the relay looks at calls that no longer pass through it.
const POLL_INTERVAL: Duration = Duration::from_millis(500);

/// Links the two VMs, if both QEMUs have given their consent.
pub(crate) fn connect(guest: &[Arc<Ring>], driver_vm: &[Arc<Ring>]) -> Option<kvm::Link> {
    let port = |rings: &[Arc<Ring>]| rings.get(PORT_RING)?.error_fd();
    match kvm::Link::connect(&*port(driver_vm)?, &*port(guest)?) {
        Ok(link) => Some(link),
        // One is the usual eventfd.
        Err(Errno::ENOTTY | Errno::EBADF) => None,
        Err(errno) => {
            log::warn!("KVM cannot link the two VMs: {errno}");
            None
        }
    }
}

fn log_failure(started: Result<()>) {
    // Whoever has ended the link says why.
    if let Err(errno) = started
        && errno != Errno::ENODEV
    {
        log::warn!("KVM cannot serve a queue: {errno}");
    }
}

/// One of the guest's queues.
struct GuestQueue {
    kvm: Arc<kvm::Link>,
    index: u16,
}

impl Delegate for GuestQueue {
    fn start(&self, queue: &Queue, kick: BorrowedFd, call: BorrowedFd) {
        log_failure(self.kvm.start_queue(kvm::QueueArgs {
            descriptors: queue.desc_table(),
            available: queue.avail_ring(),
            used: queue.used_ring(),
            index: self.index,
            channel: match usize::from(self.index) {
                QUEUE_EVENT => CHANNEL_EVENT,
                _ => CHANNEL_REQUEST,
            },
            size: queue.size(),
            next_available: queue.next_avail(),
            kick,
            call,
        }));
    }

    fn stop(&self) -> Option<u16> {
        self.kvm.stop_queue(self.index).ok()
    }
}

/// A queue of the driver VM's, of which only the interrupt is used.
struct ChannelInterrupt {
    kvm: Arc<kvm::Link>,
    channel: u16,
}

impl Delegate for ChannelInterrupt {
    fn start(&self, _: &Queue, _: BorrowedFd, call: BorrowedFd) {
        log_failure(self.kvm.set_irq(self.channel, call));
    }

    fn stop(&self) -> Option<u16> {
        None
    }
}

pub(crate) fn start(
    kvm: &Arc<kvm::Link>,
    guest: &[Arc<Ring>],
    driver_vm: &[Arc<Ring>],
) -> Result<()> {
    for (channel, ring) in (0..).zip(&driver_vm[QUEUE_CHANNEL..]) {
        // The link module hears the interrupts only of a ring that has a used buffer.
        let (mut live, mut chain) = (ring.wait_live()?, Chain::default());
        if live.take(&mut chain) {
            live.complete(&chain, 0);
        } else {
            drop(live);
        }
        let kvm = kvm.clone();
        ring.delegate(ChannelInterrupt { kvm, channel });
    }
    for (index, ring) in (0..).zip(guest).skip(QUEUE_EVENT) {
        let kvm = kvm.clone();
        ring.delegate(GuestQueue { kvm, index });
    }
    Ok(())
}

/// Runs until the link is over.
pub(crate) fn watch(link: &Link, kvm: &kvm::Link, guest: &[Arc<Ring>], waker: &Waker) {
    // The counters go when either QEMU revokes its port.
    while let (false, Ok(stats)) = (link.is_over(), kvm.stats()) {
        if stats.broken_queues > 0 {
            log::warn!("the guest has broken a ring, or KVM cannot reach it: starting over");
            break;
        }
        monitor::set_kvm(Some(&stats));
        let live = guest[QUEUE_REQUEST..].iter().map(|ring| ring.lock_live());
        link.set_guest_calls(live.flatten().map(|mut live| live.outstanding()).sum());
        waker.wait(Some(POLL_INTERVAL));
    }
    monitor::set_kvm(None);
}
