// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Shadows, which are mappings that the guest has as a copy, and a spec's cache type for mappings.

use devfile_protocol::*;
use devfile_testkit::{Answer, Guest};
use zerocopy::IntoBytes;

use crate::mappings::writable;
use crate::support::{Served, SpecFile, open, open_with_spec};

fn zero_with(rule: &str) -> (Served, Guest, u32) {
    let head = "spec zero\ninclude <linux/random.h>\nallow mmap\nioctl RNDGETENTCNT: out int";
    let spec = SpecFile::new(&format!("{head}\nmmap: {rule}\n"));
    open_with_spec("/dev/zero", &spec)
}

fn shadow(offset: u64, len: u64) -> Shadow {
    Shadow {
        offset,
        len,
        id: 7,
        flags: MAP_READ | MAP_WRITE | MAP_SHARED,
    }
}

#[test]
fn only_the_bytes_that_the_guest_has_changed_are_written() {
    let (_served, mut guest, file) = zero_with("copy at RNDGETENTCNT");
    let mut call = |op, shadow: Shadow, data: &[u8]| {
        let body = [shadow.as_bytes(), data].concat();
        guest.call(op, file, &[&body], 8).unwrap()
    };
    assert_eq!(call(OP_SHADOW, shadow(0, PAGE_SIZE), b"").result, 0);
    assert_eq!(
        call(OP_SHADOW_WRITE, shadow(8, 4), b"\0\0\0\0abcd").result,
        0
    );
    assert_eq!(call(OP_SHADOW_WRITE, shadow(8, 4), b"????X??Y").result, 0);
    assert_eq!(call(OP_SHADOW_READ, shadow(8, 4), b"").data, b"XbcY");

    let past_the_end = call(OP_SHADOW_READ, shadow(PAGE_SIZE - 2, 4), b"");
    assert_eq!(past_the_end, Answer::error(libc::EINVAL));
    let too_long = call(OP_SHADOW_READ, shadow(0, u64::MAX), b"");
    assert_eq!(too_long, Answer::error(libc::EPROTO));
    assert_eq!(call(OP_UNSHADOW, shadow(0, 0), b"").result, 0);
    let afterwards = call(OP_SHADOW_READ, shadow(8, 4), b"");
    assert_eq!(afterwards, Answer::error(libc::ENOENT));
}

#[test]
fn a_page_that_would_be_a_sigbus_gives_efault() {
    let (_served, mut guest, file) = zero_with("copy at RNDGETENTCNT");
    let mut call = |op, shadow: Shadow| guest.call(op, file, &[shadow.as_bytes()], 8).unwrap();
    // The kernel allows a mapping at this offset, but has no page for it.
    assert_eq!(call(OP_SHADOW, shadow(PAGE_SIZE, PAGE_SIZE)).result, 0);
    assert_eq!(
        call(OP_SHADOW_READ, shadow(0, 8)),
        Answer::error(libc::EFAULT)
    );
}

#[test]
fn a_spec_without_sync_points_allows_no_shadow() {
    let (_served, mut guest, file) = zero_with("cache uncached");
    let answer = guest.call(OP_SHADOW, file, &[shadow(0, PAGE_SIZE).as_bytes()], 0);
    assert_eq!(answer.unwrap(), Answer::error(libc::ENODEV));
}

#[test]
fn anonymous_shadows_need_no_sync_points_and_have_a_limit_together() {
    let (_served, mut guest, file) = open("/dev/zero");
    let mut call = |op, id| {
        let request = Shadow {
            id,
            ..shadow(0, 5 << 30)
        };
        guest.call(op, file, &[request.as_bytes()], 0).unwrap()
    };
    assert_eq!(call(OP_SHADOW, 1).result, 0);
    assert_eq!(call(OP_SHADOW, 2), Answer::error(libc::ENOMEM));
    assert_eq!(call(OP_UNSHADOW, 1).result, 0);
    assert_eq!(call(OP_SHADOW, 2).result, 0);
}

#[test]
fn a_mapping_on_the_host_has_the_cache_type_of_its_spec() {
    let (_served, mut guest, file) = zero_with("cache write_combining");
    assert_eq!(
        guest.mmap(file, writable(0, 1)).unwrap(),
        i64::from(CACHE_WC)
    );
}
