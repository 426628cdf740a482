// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The fuzz targets that feed the relay, by playing a driver VM.

pub mod link;
pub mod reply;

use std::time::Duration;

use devfile_relay::arena::Arena;
use devfile_testkit::Memory;
use devfile_testkit::driver_vm::Chain;
use devfile_testkit::ring::Used;

/// A heartbeat timeout so long that it never ends a session.
const NO_TIMEOUT: Duration = Duration::from_secs(3600);

/// Maps the arena a second time, as the driver VM sees it.
fn map_arena(arena: &Arena) -> Memory {
    Memory::from_file(arena.fd().try_clone_to_owned().unwrap().into()).unwrap()
}

/// Writes as much of `reply` as fits in `chain`, and returns the correct used entry for it.
fn fill(arena: &Memory, chain: &Chain, reply: &[u8]) -> Used {
    let len = chain.writable.len.min(reply.len().try_into().unwrap());
    arena.write(chain.writable.address, &reply[..len as usize]);
    Used {
        id: chain.head,
        len,
    }
}
