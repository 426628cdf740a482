// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Creates or inherits the listening sockets: the vhost-user sockets that workers accept on, and
//! the status socket.

use std::fs::{self, DirBuilder};
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, MetadataExt, lchown};
use std::os::unix::net::{UnixDatagram, UnixListener, UnixStream};
use std::path::{Path, PathBuf};

use devfile_base::sys;
use nix::errno::Errno;
use nix::fcntl::AT_FDCWD;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{
    self, AddressFamily, Backlog, SockFlag, SockType, UnixAddr, getsockopt, sockopt,
};
use nix::sys::stat::{FchmodatFlags, Mode, fchmod, fchmodat};
use nix::unistd::{Gid, Group};
use tokio::sync::oneshot;

use super::socket_proxy;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}: socket is in use: stop the daemon that has it, or choose another path")]
    InUse(PathBuf),
    #[error("{0}: exists and is not a socket: remove it, or choose another path")]
    NotASocket(PathBuf),
    #[error("{0}: cannot create the socket: {1}")]
    Bind(PathBuf, io::Error),
    #[error("{0}: cannot give the socket to --socket-group ({1}): add this user to that group")]
    Group(PathBuf, io::Error),
    #[error("--fd {0}: not an open Unix stream socket")]
    BadDescriptor(RawFd),
    #[error("cannot set up the socket: {0}")]
    Other(io::Error),
}

pub enum Endpoint {
    Path(PathBuf),
    Inherited(OwnedFd),
}

impl Endpoint {
    /// Takes over a descriptor from the parent. Call this before the process opens any descriptor,
    /// which could otherwise be mistaken for the inherited one.
    pub fn inherit(fd: RawFd) -> Result<Self, Error> {
        // SAFETY: F_GETFD takes no argument, and fails cleanly if the descriptor is not open.
        if unsafe { libc::fcntl(fd, libc::F_GETFD) } < 0 {
            return Err(Error::BadDescriptor(fd));
        }
        // SAFETY: the descriptor is open, and the user has handed it to us. It is only borrowed,
        // since it may be a standard stream.
        let borrowed = std::mem::ManuallyDrop::new(unsafe { UnixStream::from_raw_fd(fd) });
        let is_stream = getsockopt(&*borrowed, sockopt::SockType) == Ok(SockType::Stream);
        if !is_stream || borrowed.local_addr().is_err() {
            return Err(Error::BadDescriptor(fd));
        }
        Ok(Self::Inherited(
            borrowed.try_clone().map_err(Error::Other)?.into(),
        ))
    }
}

pub struct Socket {
    listener: UnixListener,
    /// The socket file that we created, and its inode number.
    file: Option<(PathBuf, u64)>,
    hang_up: Option<oneshot::Receiver<()>>,
}

/// Removes a socket file that no process has bound.
fn remove_stale(path: &Path) -> Result<(), Error> {
    let failed = |error| Error::Bind(path.into(), error);
    let metadata = fs::symlink_metadata(path).map_err(failed)?;
    if !metadata.file_type().is_socket() {
        return Err(Error::NotASocket(path.into()));
    }
    match probe(path) {
        Some(Errno::ECONNREFUSED) => fs::remove_file(path).map_err(failed),
        _ => Err(Error::InUse(path.into())),
    }
}

/// Tries to connect a datagram socket. It cannot connect to a stream socket, so a live daemon sees
/// no connection, and the error tells whether the socket is bound.
fn probe(path: &Path) -> Option<Errno> {
    let connected = UnixDatagram::unbound().and_then(|probe| probe.connect(path));
    connected.as_ref().err().map(sys::errno_of)
}

/// Whether a process has bound a stream socket at `path`.
pub fn is_bound(path: &Path) -> bool {
    probe(path) == Some(Errno::EPROTOTYPE)
}

/// Creates the missing parent directories of `path`, accessible only to this user and `group`.
fn make_directories(path: &Path, group: Option<Gid>) -> io::Result<()> {
    let is_missing = |it: &&Path| !it.as_os_str().is_empty() && !it.exists();
    let missing = Vec::from_iter(path.ancestors().skip(1).take_while(is_missing));
    for directory in missing.into_iter().rev() {
        DirBuilder::new().mode(0o700).create(directory)?;
        allow_group(directory, group, 0o750)?;
    }
    Ok(())
}

fn allow_group(path: &Path, group: Option<Gid>, mode: u32) -> io::Result<()> {
    let Some(group) = group else { return Ok(()) };
    lchown(path, None, Some(group.as_raw()))?;
    let mode = Mode::from_bits_truncate(mode);
    fchmodat(AT_FDCWD, path, mode, FchmodatFlags::NoFollowSymlink)?;
    Ok(())
}

fn listen_privately(path: &Path) -> io::Result<UnixListener> {
    let flags = SockFlag::SOCK_CLOEXEC;
    let fd = socket::socket(AddressFamily::Unix, SockType::Stream, flags, None)?;
    // bind() gives the file the socket's mode, so the file is never accessible to others.
    fchmod(&fd, Mode::S_IRUSR | Mode::S_IWUSR)?;
    socket::bind(fd.as_raw_fd(), &UnixAddr::new(path)?)?;
    socket::listen(&fd, Backlog::MAXCONN)?;
    Ok(fd.into())
}

/// Parses the value of `--socket-group`.
pub fn group(text: &str) -> Result<Gid, &'static str> {
    match Group::from_name(text) {
        Ok(Some(group)) => Ok(group.gid),
        _ => text.parse().map(Gid::from_raw).or(Err("no such group")),
    }
}

impl Socket {
    pub fn open(endpoint: Endpoint, group: Option<Gid>) -> Result<Self, Error> {
        match endpoint {
            Endpoint::Path(path) => Self::bind(path, group),
            Endpoint::Inherited(fd) => Self::adopt(fd).map_err(Error::Other),
        }
    }

    /// Only this user and `group` may connect.
    pub fn bind(path: PathBuf, group: Option<Gid>) -> Result<Self, Error> {
        let failed = |error| Error::Bind(path.clone(), error);
        make_directories(&path, group).map_err(failed)?;
        let mut bound = listen_privately(&path);
        if matches!(&bound, Err(error) if error.kind() == ErrorKind::AddrInUse) {
            remove_stale(&path)?;
            bound = listen_privately(&path);
        }
        let listener = bound.map_err(failed)?;
        let file = fs::symlink_metadata(&path).ok();
        let socket = Self {
            listener,
            file: file.map(|metadata| (path.clone(), metadata.ino())),
            hang_up: None,
        };
        allow_group(&path, group, 0o660).map_err(|error| Error::Group(path, error))?;
        Ok(socket)
    }

    fn adopt(fd: OwnedFd) -> io::Result<Self> {
        let (listener, hang_up) = match getsockopt(&fd, sockopt::AcceptConn)? {
            true => (fd.into(), None),
            false => socket_proxy::behind_listener(fd.into()).map(|it| (it.0, Some(it.1)))?,
        };
        Ok(Self {
            listener,
            file: None,
            hang_up,
        })
    }

    /// Returns `None` for a socket that was inherited already connected, or that has no file.
    pub fn path(&self) -> Option<PathBuf> {
        let address = self.listener.local_addr().ok()?;
        let path = address.as_pathname().filter(|_| self.hang_up.is_none())?;
        Some(path.into())
    }

    pub fn listener(&self) -> io::Result<UnixListener> {
        self.listener.try_clone()
    }

    pub fn as_fd(&self) -> BorrowedFd<'_> {
        self.listener.as_fd()
    }

    /// Clears `O_NONBLOCK` first. The flag is shared with the previous worker, which may have set
    /// it.
    pub fn for_worker(&self) -> io::Result<BorrowedFd<'_>> {
        self.listener.set_nonblocking(false)?;
        Ok(self.listener.as_fd())
    }

    /// Whether a connection waits to be accepted.
    pub fn has_caller(&self) -> bool {
        let mut readable = [PollFd::new(self.as_fd(), PollFlags::POLLIN)];
        poll(&mut readable, PollTimeout::ZERO) == Ok(1)
    }

    /// For a socket that was inherited already connected, returns a receiver that resolves when the
    /// connection ends.
    pub fn take_hang_up(&mut self) -> Option<oneshot::Receiver<()>> {
        self.hang_up.take()
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        if let Some((path, inode)) = &self.file
            && fs::symlink_metadata(path).is_ok_and(|metadata| metadata.ino() == *inode)
        {
            let _ = fs::remove_file(path);
        }
    }
}
