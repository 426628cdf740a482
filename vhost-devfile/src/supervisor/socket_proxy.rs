// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Proxies a connected socket through a listening one, because `vhost-user-backend` accepts only a
//! listener. Only set-up messages pass through here: the data path is shared memory and eventfds.

use std::io::{self, IoSliceMut, Write};
use std::net::Shutdown;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};

use devfile_base::sys;
use nix::errno::Errno;
use nix::sys::socket::{ControlMessageOwned, MsgFlags, recvmsg};
use tokio::sync::oneshot;
use vhost::vhost_user::message::MAX_ATTACHED_FD_ENTRIES;
use vmm_sys_util::sock_ctrl_msg::ScmSocket;

/// The size of a vhost-user header: request, flags, and the size of the payload.
const HEADER: usize = 12;

/// Returns a listener with one pending connection, which is proxied to `peer`, and a receiver that
/// resolves when the connection ends.
pub fn behind_listener(peer: UnixStream) -> io::Result<(UnixListener, oneshot::Receiver<()>)> {
    let private = tempfile::Builder::new()
        .permissions(PermissionsExt::from_mode(0o700))
        .tempdir()?;
    let path = private.path().join("s");
    let listener = UnixListener::bind(&path)?;
    let worker = UnixStream::connect(&path)?;
    peer.set_nonblocking(false)?;
    Ok((listener, join(peer, worker)?))
}

/// Passes messages both ways, and returns a receiver that resolves when either side has gone.
pub fn join(peer: UnixStream, worker: UnixStream) -> io::Result<oneshot::Receiver<()>> {
    let (ended, hang_up) = oneshot::channel();
    let (from_peer, to_worker) = (peer.try_clone()?, worker.try_clone()?);
    sys::spawn("socket-proxy", move || copy(&worker, &peer))?;
    sys::spawn("socket-proxy", move || {
        copy(&from_peer, &to_worker);
        let _ = ended.send(());
    })?;
    Ok(hang_up)
}

fn copy(from: &UnixStream, to: &UnixStream) {
    while copy_message(from, to).is_ok() {}
    let _ = from.shutdown(Shutdown::Both);
    let _ = to.shutdown(Shutdown::Both);
}

/// Copies exactly one message, because descriptors must arrive with the header that they were sent
/// with.
fn copy_message(mut from: &UnixStream, mut to: &UnixStream) -> io::Result<()> {
    let mut message = vec![0; HEADER];
    let fds = receive_header(from, &mut message)?;
    let size = u32::from_ne_bytes([message[8], message[9], message[10], message[11]]) as usize;
    if size > vhost::vhost_user::message::MAX_MSG_SIZE {
        return Err(Errno::EMSGSIZE.into());
    }
    message.resize(HEADER + size, 0);
    io::Read::read_exact(&mut from, &mut message[HEADER..])?;

    let raw: Vec<_> = fds.iter().map(AsRawFd::as_raw_fd).collect();
    let sent = to.send_with_fds(&[&message[..]], &raw)?;
    to.write_all(&message[sent..])
}

/// `ScmSocket` cannot do this: it does not set close-on-exec, so a worker could inherit the
/// descriptors.
fn receive_header(mut from: &UnixStream, header: &mut [u8]) -> io::Result<Vec<OwnedFd>> {
    let mut control = nix::cmsg_space!([libc::c_int; MAX_ATTACHED_FD_ENTRIES]);
    let mut data = [IoSliceMut::new(header)];
    let received = recvmsg::<()>(
        from.as_raw_fd(),
        &mut data,
        Some(&mut control),
        MsgFlags::MSG_CMSG_CLOEXEC,
    )?;
    let mut fds = Vec::new();
    for message in received.cmsgs()? {
        if let ControlMessageOwned::ScmRights(raw) = message {
            // SAFETY: the kernel has just made these descriptors for us.
            let own = |fd| unsafe { OwnedFd::from_raw_fd(fd) };
            fds.extend(raw.into_iter().map(own));
        }
    }
    let got = received.bytes;
    io::Read::read_exact(&mut from, &mut header[got..])?;
    Ok(fds)
}
