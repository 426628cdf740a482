// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Mappings of a host node.

use devfile_protocol::*;
use devfile_testkit::{Guest, READ_WRITE};

use crate::support::{Pty, assert_errno, error, open};

/// A shared, writable mapping of `pages` at page `first` of its window.
pub fn writable(first: u64, pages: u64) -> Mmap {
    Mmap {
        offset: 0,
        len: pages * PAGE_SIZE,
        window_offset: first * PAGE_SIZE,
        window: WINDOW_RW,
        flags: MAP_READ | MAP_WRITE | MAP_SHARED,
    }
}

pub fn mapped_pages(guest: &Guest) -> [usize; 2] {
    [WINDOW_RW, WINDOW_RO].map(|id| guest.device.window(id).mapped_pages())
}

#[test]
fn mapping_outlives_release_and_ends_at_munmap() {
    let (_served, mut guest, file) = open("/dev/zero");
    assert_eq!(
        guest.mmap(file, writable(2, 3)).unwrap(),
        i64::from(CACHE_WB)
    );
    let last = 5 * PAGE_SIZE - 1;
    guest.device.window(WINDOW_RW).memory.write(last, &7u8);
    guest.release(file).unwrap();
    assert_eq!(mapped_pages(&guest), [3, 0]);
    assert_eq!(guest.device.window(WINDOW_RW).memory.read::<u8>(last), 7);

    assert_errno(guest.munmap(WINDOW_RW, 3 * PAGE_SIZE), libc::ENOENT);
    assert_eq!(guest.munmap(WINDOW_RW, 2 * PAGE_SIZE).unwrap(), 0);
    assert_eq!(mapped_pages(&guest), [0, 0]);
    assert_eq!(guest.device.window(WINDOW_RW).memory.read::<u8>(last), 0);
}

#[test]
fn overlap_is_refused_but_neighbours_and_the_other_window_are_not() {
    let (_served, mut guest, file) = open("/dev/zero");
    assert_eq!(guest.mmap(file, writable(4, 4)).unwrap(), 0);
    for (first, pages) in [(4, 4), (3, 2), (7, 2), (5, 1), (0, 12)] {
        let result = guest.mmap(file, writable(first, pages)).unwrap();
        assert_eq!(result, error(libc::EEXIST), "{first}+{pages}");
    }
    let private = Mmap {
        window: WINDOW_RO,
        flags: MAP_READ | MAP_WRITE,
        ..writable(4, 4)
    };
    for mmap in [writable(3, 1), writable(8, 1), private] {
        assert_eq!(guest.mmap(file, mmap).unwrap(), 0, "{mmap:?}");
    }
    assert_eq!(mapped_pages(&guest), [6, 4]);
}

#[test]
fn bad_mapping_is_refused_and_takes_no_room() {
    let (_served, mut guest, file) = open("/dev/zero");
    let good = writable(0, 1);
    let at = |window_offset| Mmap {
        window_offset,
        ..good
    };
    let in_window = |window| Mmap { window, ..good };
    let with_flags = |flags| Mmap { flags, ..good };
    let from = |offset| Mmap { offset, ..good };
    let cases = [
        (Mmap { len: 0, ..good }, libc::EINVAL),
        (Mmap { len: 100, ..good }, libc::EINVAL),
        (at(1), libc::EINVAL),
        (in_window(WINDOW_RO), libc::EINVAL),
        (with_flags(MAP_READ | MAP_SHARED), libc::EINVAL),
        (at(0u64.wrapping_sub(PAGE_SIZE)), libc::EINVAL),
        (at(1 << 40), libc::ENOMEM),
        // The kernel allows a mapping at this offset, but any access to it raises SIGBUS.
        (from(PAGE_SIZE), libc::ENOMEM),
    ];
    for (mmap, errno) in cases {
        assert_eq!(guest.mmap(file, mmap).unwrap(), error(errno), "{mmap:?}");
    }
    assert_eq!(mapped_pages(&guest), [0, 0]);
    assert_eq!(guest.mmap(file, good).unwrap(), 0);
}

#[test]
fn refusal_has_the_native_errno() {
    let (_served, mut guest, _) = open("/dev/zero");
    let read_only = guest.open(0, OPEN_READ).unwrap();
    assert_errno(guest.mmap(read_only, writable(0, 1)), libc::EACCES);

    let pty = Pty::new();
    for path in ["/dev/null", &pty.path] {
        let (_served, mut guest, file) = open(path);
        let answer = guest.mmap(file, writable(0, 1)).unwrap();
        assert_eq!(answer, error(libc::ENODEV), "{path}");
    }
}

#[test]
fn mapping_made_after_a_reset_is_not_undone_by_its_clean_up() {
    let (served, mut guest, mut file) = open("/dev/zero");
    for _ in 0..20 {
        assert_eq!(guest.mmap(file, writable(0, 2)).unwrap(), 0);
        guest.start_mmap(file, writable(8, 1)).unwrap();
        guest.reset().unwrap();
        file = guest.open(0, READ_WRITE).unwrap();
    }
    assert_eq!(guest.mmap(file, writable(1, 3)).unwrap(), 0);
    served.expect_idle();
    assert_eq!(mapped_pages(&guest), [3, 0]);
}
