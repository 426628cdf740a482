// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The virtio-devfile wire protocol; `docs/internals/protocol.md` gives the rules.

#[cfg(not(target_endian = "little"))]
compile_error!("wire structures use native integers, so the target must be little-endian");

#[macro_use]
mod define;
mod guest;
pub mod identity;
pub mod link;

pub use guest::*;

pub const PAGE_SIZE: u64 = 4096;

/// Variable-length parts of a message are padded to 8 bytes.
pub const fn padded(len: usize) -> usize {
    len.next_multiple_of(8)
}

/// Returns the text in a NUL-terminated field.
pub fn text(field: &[u8]) -> Option<&str> {
    core::ffi::CStr::from_bytes_until_nul(field)
        .ok()?
        .to_str()
        .ok()
}

/// Makes a NUL-terminated field, if `text` fits.
pub fn field<const N: usize>(text: &str) -> Option<[u8; N]> {
    let mut field = [0; N];
    field[..N - 1]
        .get_mut(..text.len())?
        .copy_from_slice(text.as_bytes());
    Some(field)
}

#[cfg(test)]
mod tests;
