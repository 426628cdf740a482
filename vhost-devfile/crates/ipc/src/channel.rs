// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Sends messages between the daemon's processes. Each is a length followed by JSON, and may carry
//! one descriptor.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::net::UnixStream;

use serde::Serialize;
use serde::de::DeserializeOwned;
use vmm_sys_util::sock_ctrl_msg::ScmSocket;

/// The largest message, which is larger than any list of pages or settings. The supervisor checks
/// it because a worker may be compromised.
const MAX_SIZE: usize = 4 << 20;

pub fn send(
    mut socket: &UnixStream,
    message: &impl Serialize,
    fd: Option<BorrowedFd>,
) -> io::Result<()> {
    let body = serde_json::to_vec(message)?;
    let header = body.len().to_ne_bytes();
    let fd = fd.map(|fd| fd.as_raw_fd());
    let sent = socket.send_with_fds(&[&header[..]], fd.as_slice())?;
    socket.write_all(&[&header[sent..], &body].concat())
}

pub fn receive<T: DeserializeOwned>(mut socket: &UnixStream) -> io::Result<(T, Option<File>)> {
    let mut header = [0; size_of::<usize>()];
    let (got, file) = loop {
        match socket.recv_with_fd(&mut header) {
            Err(error) if error.errno() == libc::EINTR => {}
            // The header has arrived, but this process has no free descriptor for the file sent
            // with it.
            Err(error) if error.errno() == libc::ENOBUFS => break (header.len(), None),
            result => break result?,
        }
    };
    socket.read_exact(&mut header[got..])?;
    let size @ ..=MAX_SIZE = usize::from_ne_bytes(header) else {
        return Err(ErrorKind::InvalidData.into());
    };
    let mut body = vec![0; size];
    socket.read_exact(&mut body)?;
    Ok((serde_json::from_slice(&body)?, file))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_oversized_message_is_refused_unread() {
        let (mut worker, supervisor) = UnixStream::pair().unwrap();
        worker.write_all(&usize::MAX.to_ne_bytes()).unwrap();
        let error = receive::<()>(&supervisor).err().unwrap();
        assert_eq!(error.kind(), ErrorKind::InvalidData);
    }
}
