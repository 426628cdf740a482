// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Reads a fuzzer's input as a series of choices.

use zerocopy::{FromBytes, IntoBytes};

/// Reads past the end of the input give zeros. Targets make 0 the well-behaved choice, so that a
/// seed is short and each mutation breaks one rule.
#[derive(Clone)]
pub struct InputReader<'a>(&'a [u8]);

impl<'a> InputReader<'a> {
    pub fn new(input: &'a [u8]) -> Self {
        Self(input)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Takes `len` bytes, or fewer if the input ends.
    pub fn take(&mut self, len: usize) -> &'a [u8] {
        let (taken, rest) = self.0.split_at(len.min(self.0.len()));
        self.0 = rest;
        taken
    }

    /// Takes `len` bytes, padded with zeros if the input ends.
    pub fn bytes(&mut self, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        let taken = self.take(len);
        bytes[..taken.len()].copy_from_slice(taken);
        bytes
    }

    /// Takes a 16-bit length, and then that many bytes.
    pub fn blob(&mut self) -> &'a [u8] {
        let len = self.get::<u16>();
        self.take(len.into())
    }

    /// Encodes `bytes` for a seed, as [`InputReader::blob`] reads them.
    pub fn encode_blob(bytes: &[u8]) -> Vec<u8> {
        let len = u16::try_from(bytes.len()).expect("a seed is short");
        [len.as_bytes(), bytes].concat()
    }

    pub fn get<T: FromBytes + IntoBytes>(&mut self) -> T {
        let mut value = T::new_zeroed();
        let taken = self.take(size_of::<T>());
        value.as_mut_bytes()[..taken.len()].copy_from_slice(taken);
        value
    }

    /// Takes one byte, and returns a number below `limit`.
    pub fn below(&mut self, limit: usize) -> usize {
        usize::from(self.get::<u8>()) % limit
    }

    /// Takes one byte, and returns one of `items` unless there are none.
    pub fn choose<'i, T>(&mut self, items: &'i [T]) -> Option<&'i T> {
        items.get(self.below(items.len().max(1)))
    }

    /// Takes one byte, and returns true for one value in eight.
    pub fn rarely(&mut self) -> bool {
        self.below(8) == 7
    }

    /// Returns `usual`, or in one case of eight a value from the input.
    pub fn mostly<T: FromBytes + IntoBytes>(&mut self, usual: T) -> T {
        if self.rarely() { self.get() } else { usual }
    }
}
