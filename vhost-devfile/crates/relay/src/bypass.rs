// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Hands the data path to the KVM extension. The relay keeps only the control queue and the
//! heartbeat.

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

/// How often the relay reads KVM's counters and counts the guest's calls in flight.
const POLL_INTERVAL: Duration = Duration::from_millis(500);

/// Has KVM link the two VMs. `None` unless both QEMUs have consented by passing a port.
pub(crate) fn connect(guest: &[Arc<Ring>], driver_vm: &[Arc<Ring>]) -> Option<kvm::Link> {
    let port = |rings: &[Arc<Ring>]| rings.get(PORT_RING)?.error_fd();
    match kvm::Link::connect(&*port(driver_vm)?, &*port(guest)?) {
        Ok(link) => Some(link),
        // One of the descriptors is the usual eventfd, not a port.
        Err(Errno::ENOTTY | Errno::EBADF) => None,
        Err(errno) => {
            log::warn!("KVM cannot link the two VMs: {errno}");
            None
        }
    }
}

fn log_failure(started: Result<()>) {
    // `ENODEV` means that the link has ended, and the cause is logged where it was ended.
    if let Err(errno) = started
        && errno != Errno::ENODEV
    {
        log::warn!("KVM cannot serve a queue: {errno}");
    }
}

/// Has KVM serve one of the guest's queues whenever that is running.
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

/// Gives KVM the interrupt of one of the link device's channel queues. The queue carries no data.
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

/// Hands the guest's event and request queues, and the driver VM's channel interrupts, to KVM.
pub(crate) fn start(
    kvm: &Arc<kvm::Link>,
    guest: &[Arc<Ring>],
    driver_vm: &[Arc<Ring>],
) -> Result<()> {
    for (channel, ring) in (0..).zip(&driver_vm[QUEUE_CHANNEL..]) {
        // Virtio ignores the interrupt of a ring that has no used buffer, so return one buffer,
        // which the link module never takes back.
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

/// Until the link is over, publishes KVM's counters, and tells the heartbeat whether calls are in
/// flight.
pub(crate) fn watch(link: &Link, kvm: &kvm::Link, guest: &[Arc<Ring>], waker: &Waker) {
    // Reading the counters fails once either QEMU has revoked its port.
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
