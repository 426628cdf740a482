// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Refuses a machine whose memory the daemon cannot work with. Only arm64 kernels can be
//! configured that way.

use anyhow::{Context, ensure};
use devfile_protocol::PAGE_SIZE;
use nix::unistd::{SysconfVar, sysconf};

use super::reserve::ZONES_END;

pub fn check() -> anyhow::Result<()> {
    let page_size = sysconf(SysconfVar::PAGE_SIZE)?.context("the page size is unknown")?;
    // The stack is at the top of the address space.
    check_memory(page_size.cast_unsigned(), (&raw const page_size).addr())
}

fn check_memory(page_size: u64, stack: usize) -> anyhow::Result<()> {
    ensure!(
        page_size == PAGE_SIZE,
        "this kernel has pages of {} KiB, and guests map and pin memory in pages of 4 KiB: boot a \
         kernel with CONFIG_ARM64_4K_PAGES",
        page_size >> 10
    );
    ensure!(
        stack > ZONES_END,
        "this kernel gives a process too few addresses for the guards between buffers: boot one \
         with CONFIG_ARM64_VA_BITS of 48 or more"
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn large_pages_and_short_addresses_are_refused_with_their_reasons() {
        let refusal = |page_size, stack| check_memory(page_size, stack).unwrap_err().to_string();
        check().unwrap();
        assert!(refusal(16384, 1 << 47).contains("pages of 16 KiB"));
        assert!(refusal(4096, 1 << 39).contains("CONFIG_ARM64_VA_BITS"));
    }
}
