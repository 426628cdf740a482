// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! The messages between xtask and an agent.

use std::io::{self, Read, Write};

/// The largest capacity of a pipe, so one read of this size empties any pipe.
pub const MAX_PAYLOAD: usize = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, strum::FromRepr)]
pub enum Kind {
    /// To the agent: `NAME=value` strings, an empty one, and the arguments, each ended by NUL.
    Spawn,
    /// To the agent: bytes for standard input, or none for its end.
    Input,
    /// To the agent: one byte, a signal for the process group.
    Signal,
    /// The agent's first message.
    Ready,
    /// The process's id on its machine, as four bytes.
    Started,
    /// An `Input` has been written to the process's standard input.
    Taken,
    Stdout,
    Stderr,
    /// One byte, the status as a shell would give it. It follows all that the process wrote.
    Exit,
}

pub struct Message {
    pub kind: Kind,
    pub process: u32,
    pub payload: Vec<u8>,
}

pub fn send(mut to: impl Write, kind: Kind, process: u32, payload: &[u8]) -> io::Result<()> {
    let length = u32::try_from(payload.len()).map_err(io::Error::other)?;
    let header = [kind as u32, process, length].map(u32::to_le_bytes);
    to.write_all(&[header.as_flattened(), payload].concat())
}

pub fn receive(mut from: impl Read) -> io::Result<Message> {
    let mut header = [[0; 4]; 3];
    from.read_exact(header.as_flattened_mut())?;
    let [kind, process, length] = header.map(u32::from_le_bytes);
    let kind = Kind::from_repr(kind as usize).filter(|_| length as usize <= MAX_PAYLOAD);
    let kind = kind.ok_or(io::ErrorKind::InvalidData)?;
    let mut payload = vec![0; length as usize];
    from.read_exact(&mut payload)?;
    Ok(Message {
        kind,
        process,
        payload,
    })
}
