// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! What no spec can say of RDMA: rxe's rings, and the number of the connection manager's ids.

mod ids;
mod ring;
mod rxe;

use devfile_table::Table;
use devfile_table::format::{Escape, Op};

pub use self::ids::Ids;
pub use self::rxe::Rxe;
use crate::node::Description;

#[derive(Clone, Copy)]
pub enum Kind {
    Rxe,
    ConnectionManager,
}

impl Kind {
    pub fn of(node: &Description, spec: &Table) -> Option<Self> {
        let mut escapes = spec.code().iter().filter(|it| it.op() == Some(Op::Escape));
        if escapes.any(|it| it.escape() == Some(Escape::UverbsRxe)) {
            return Some(Self::Rxe);
        }
        (node.subsystem == "misc" && node.name == "rdma_cm").then_some(Self::ConnectionManager)
    }
}

/// What is known of one open file.
pub enum Rdma {
    Rxe(std::sync::Arc<Rxe>),
    ConnectionManager(Ids),
}

/// A written command that is ready for the driver.
pub trait Command {
    /// With its header.
    fn request(&self) -> &[u8];

    /// The first buffer that it points to.
    fn response(&self) -> &[u8];

    /// Returns the kernel's result.
    fn run(&mut self) -> nix::Result<i64>;
}

impl Rdma {
    pub fn new(kind: Kind, fd: std::os::fd::BorrowedFd) -> nix::Result<Self> {
        Ok(match kind {
            Kind::Rxe => Self::Rxe(Rxe::new(fd)?),
            Kind::ConnectionManager => Self::ConnectionManager(Ids::new()),
        })
    }

    pub fn run(&self, command: &mut dyn Command) -> nix::Result<i64> {
        // Any command may bring a message for which the guest has just posted a receive.
        rxe::forward_receives();
        match self {
            Self::Rxe(rxe) => rxe.run(command),
            Self::ConnectionManager(ids) => ids.run(command),
        }
    }
}

impl Drop for Rdma {
    fn drop(&mut self) {
        if let Self::Rxe(rxe) = self {
            rxe.close();
        }
    }
}

fn word(bytes: &[u8], offset: usize) -> Option<u32> {
    Some(u32::from_ne_bytes(*bytes.get(offset..)?.first_chunk()?))
}
