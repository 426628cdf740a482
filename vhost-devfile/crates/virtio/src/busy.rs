// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Hangs up on a second QEMU while a socket serves the first. An unpatched QEMU would otherwise
//! wait for its first answer without a time limit, and its monitor with it.

use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use vhost::vhost_user::Listener;
use vmm_sys_util::epoll::{ControlOperation, Epoll, EpollEvent, EventSet};
use vmm_sys_util::eventfd::{EFD_CLOEXEC, EventFd};

/// How long a new connection may wait. A QEMU that restarts or reconnects can arrive a moment
/// before the end of the old connection has been seen.
const GRACE: Duration = Duration::from_secs(1);

/// Runs `serve`, and meanwhile closes each connection that arrives on `listener`.
pub(crate) fn refuse_others<T>(listener: &Listener, serve: impl FnOnce() -> T) -> io::Result<T> {
    let (epoll, wake) = (Epoll::new()?, EventFd::new(EFD_CLOEXEC)?);
    for fd in [listener.as_raw_fd(), wake.as_raw_fd()] {
        epoll.ctl(ControlOperation::Add, fd, EpollEvent::new(EventSet::IN, 0))?;
    }
    let (serving, served) = mpsc::channel::<()>();
    let refuse = move || {
        loop {
            let woken = epoll.wait(-1, &mut [EpollEvent::default()]);
            if woken.is_err_and(|error| error.kind() == ErrorKind::Interrupted) {
                continue;
            }
            if served.recv_timeout(GRACE) != Err(RecvTimeoutError::Timeout) {
                return;
            }
            // A connection stays in the queue even if its client has gone, so this cannot block.
            drop(listener.accept());
            log::warn!("refusing a second QEMU on one socket: give each VM its own");
        }
    };
    thread::scope(|scope| {
        let builder = thread::Builder::new().name("busy".into());
        builder.spawn_scoped(scope, refuse)?;
        let result = serve();
        drop(serving);
        wake.write(1).map(|()| result)
    })
}
