// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The *fence*: a socket through which QEMU kills a worker that it has disconnected.
//!
//! After a disconnection the VM reuses its rings and buffers, which the worker still has mapped. No
//! check in the worker could prevent a late write, as a thread may have been stopped in the middle
//! of a copy. So QEMU passes a socket as a ring's error descriptor, and the worker has the kernel
//! turn any datagram on that socket into `SIGKILL`.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex};

use devfile_base::sys;
use devfile_base::sys::Locked;
use nix::fcntl::OFlag;
use vhost_user_backend::{VringMutex, VringStateGuard, VringStateMutGuard, VringT};
use virtio_queue::Error;
use vm_memory::GuestMemoryAtomic;

use crate::Ram;

type Space = GuestMemoryAtomic<Ram>;

/// Makes input on `fence` raise `SIGKILL`. This has no effect on the eventfd that other front ends
/// pass, as an eventfd raises no signal.
fn arm(fence: &File) -> nix::Result<()> {
    sys::file::redirect_sigio(fence.as_fd(), libc::SIGKILL)?;
    sys::file::set_status_flag(fence.as_fd(), OFlag::O_ASYNC, true)
}

/// Wraps the vring of `vhost-user-backend` to capture its error descriptor, which the library does
/// not expose.
#[derive(Clone)]
pub(crate) struct FencedVring(VringMutex<Space>, Arc<Mutex<Option<Arc<File>>>>);

impl FencedVring {
    pub(crate) fn error_fd(&self) -> Option<Arc<File>> {
        self.1.locked().clone()
    }
}

impl<'a> VringStateGuard<'a, Space> for FencedVring {
    type G = <VringMutex<Space> as VringStateGuard<'a, Space>>::G;
}

impl<'a> VringStateMutGuard<'a, Space> for FencedVring {
    type G = <VringMutex<Space> as VringStateMutGuard<'a, Space>>::G;
}

macro_rules! delegate {
    ($(fn $name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)?;)*) => {
        $(fn $name(&self, $($argument: $type),*) $(-> $result)? {
            self.0.$name($($argument),*)
        })*
    };
}

impl VringT<Space> for FencedVring {
    fn new(memory: Space, max_queue_size: u16) -> Result<Self, Error> {
        VringMutex::new(memory, max_queue_size).map(|vring| Self(vring, Arc::default()))
    }

    fn set_err(&self, file: Option<File>) {
        if let Some(Err(errno)) = file.as_ref().map(arm) {
            log::warn!("cannot arm QEMU's fence, so do not stop this process: {errno}");
        }
        *self.1.locked() = file.map(Arc::new);
    }

    delegate! {
        fn get_ref() -> <Self as VringStateGuard<'_, Space>>::G;
        fn get_mut() -> <Self as VringStateMutGuard<'_, Space>>::G;
        fn add_used(head: u16, len: u32) -> Result<(), Error>;
        fn signal_used_queue() -> io::Result<()>;
        fn enable_notification() -> Result<bool, Error>;
        fn disable_notification() -> Result<(), Error>;
        fn needs_notification() -> Result<bool, Error>;
        fn set_enabled(enabled: bool);
        fn set_queue_info(descriptors: u64, available: u64, used: u64) -> Result<(), Error>;
        fn queue_next_avail() -> u16;
        fn set_queue_next_avail(index: u16);
        fn set_queue_next_used(index: u16);
        fn queue_used_idx() -> Result<u16, Error>;
        fn set_queue_size(size: u16);
        fn set_queue_event_idx(enabled: bool);
        fn set_queue_ready(ready: bool);
        fn set_kick(file: Option<File>);
        fn read_kick() -> io::Result<bool>;
        fn set_call(file: Option<File>);
    }
}
