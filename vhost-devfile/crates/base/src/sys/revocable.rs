// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Copies to and from a driver's mapping, which the driver may revoke at any moment.
//!
//! Touching a revoked page would raise `SIGBUS`. So each copy is a system call, with a memfd as the
//! staging buffer, and a revoked page gives `EFAULT` instead.

use std::io::IoSlice;
use std::ops::Range;
use std::os::fd::{AsRawFd, OwnedFd};

use nix::Result;
use nix::errno::Errno;
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::uio::{pread, pwritev};

use super::Mapping;

/// The most segments that one system call takes.
const IOV_MAX: usize = 1024;

pub struct RevocableMapping(pub Mapping);

fn staging_file() -> Result<OwnedFd> {
    memfd_create(c"staging", MFdFlags::MFD_CLOEXEC)
}

fn require_all(done: usize, len: usize) -> Result<()> {
    (done == len).then_some(()).ok_or(Errno::EFAULT)
}

impl RevocableMapping {
    fn segment(&self, offset: usize, len: usize) -> Result<libc::iovec> {
        if offset > self.0.len || len > self.0.len - offset {
            return Err(Errno::EINVAL);
        }
        Ok(libc::iovec {
            iov_base: self.0.as_ptr().wrapping_add(offset).cast(),
            iov_len: len,
        })
    }

    pub fn read(&self, offset: usize, into: &mut [u8]) -> Result<()> {
        let (from, file) = (self.segment(offset, into.len())?, staging_file()?);
        // SAFETY: the segment lies in the mapping, and the kernel only reads it.
        let done = Errno::result(unsafe { libc::pwritev(file.as_raw_fd(), &raw const from, 1, 0) });
        require_all(done?.cast_unsigned(), into.len())?;
        require_all(pread(&file, into, 0)?, into.len())
    }

    /// Writes the ranges `parts` of `data`, and no other byte. `data[0]` corresponds to `offset` in
    /// the mapping.
    pub fn write(&self, offset: usize, data: &[u8], parts: &[Range<usize>]) -> Result<()> {
        self.segment(offset, data.len())?;
        let file = staging_file()?;
        for parts in parts.chunks(IOV_MAX) {
            let from = Vec::from_iter(parts.iter().map(|part| IoSlice::new(&data[part.clone()])));
            let to = parts
                .iter()
                .map(|it| self.segment(offset + it.start, it.len()));
            let to = to.collect::<Result<Vec<_>>>()?;
            let len = parts.iter().map(Range::len).sum();
            require_all(pwritev(&file, &from, 0)?, len)?;
            let count = to.len().try_into().map_err(|_| Errno::EINVAL)?;
            // SAFETY: the segments lie in the mapping, to which Rust has no reference.
            let done = unsafe { libc::preadv(file.as_raw_fd(), to.as_ptr(), count, 0) };
            require_all(Errno::result(done)?.cast_unsigned(), len)?;
        }
        Ok(())
    }

    /// Whether the driver maps ordinary pages, and not bare page frames (`VM_PFNMAP`).
    pub fn has_pages(&self) -> bool {
        // SAFETY: this only faults in the mapping's first page.
        unsafe { libc::madvise(self.0.as_ptr().cast(), 1, libc::MADV_POPULATE_READ) == 0 }
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsFd;
    use std::os::unix::fs::FileExt;

    use nix::sys::mman::ProtFlags;

    use super::*;

    #[test]
    fn a_page_that_has_been_taken_away_gives_efault() {
        let file = tempfile::tempfile().unwrap();
        file.write_all_at(&[7; 8192], 0).unwrap();
        let prot = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        let mapping = Mapping::of_file(file.as_fd(), 0, 8192, prot, true).unwrap();
        let mapping = RevocableMapping(mapping);
        let mut bytes = [0; 4];
        mapping.write(4094, &[1, 2, 3, 4], &[0..1, 2..3]).unwrap();
        mapping.read(4094, &mut bytes).unwrap();
        assert_eq!(bytes, [1, 7, 3, 7]);

        file.set_len(4096).unwrap();
        assert_eq!(mapping.read(4094, &mut bytes), Err(Errno::EFAULT));
        assert_eq!(
            mapping.write(4094, &bytes, &[0..1, 2..3]),
            Err(Errno::EFAULT)
        );
        assert_eq!(mapping.read(8190, &mut bytes), Err(Errno::EINVAL));
    }
}
