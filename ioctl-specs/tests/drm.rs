// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Tests the drm spec against numbers and layouts that are written out here, independently of the
//! headers.

mod common;

use common::*;
use devfile_table::format::TimeFormat;
use devfile_table::{Action, DIR_IN as IN, DIR_OUT as OUT};
use libc::{E2BIG, EINVAL};

const PRIME_HANDLE_TO_FD: u32 = 0xc00c_642d;
const PRIME_FD_TO_HANDLE: u32 = 0xc00c_642e;
const MODE_ATOMIC: u32 = 0xc038_64bc;

fn walk_drm(cmd: u32, contents: &[Vec<u8>]) -> Walk {
    walk_call(shipped("drm").table(), &call(cmd), contents)
}

fn monotonic(offset: u32, format: TimeFormat) -> Vec<Action> {
    vec![time(offset, format, 1)]
}

#[test]
fn a_commit_has_as_many_properties_as_its_objects_together() {
    let commit = words(&[0, 2, 1, 0, 1, 0, 1, 0, 1, 0, 0, 0, 0, 0]);
    let contents = [commit, words(&[31, 32]), words(&[3, 4])];
    let expected = vec![(56, IN | OUT), (8, IN), (8, IN), (28, IN), (56, IN)];
    assert_eq!(walk_drm(MODE_ATOMIC, &contents).shape(), Ok(expected));
}

#[test]
fn a_struct_cannot_end_before_its_descriptor() {
    for cmd in [PRIME_HANDLE_TO_FD, PRIME_FD_TO_HANDLE] {
        let result = |size| walk_drm(with_size(cmd, size), &[vec![0; size as usize]]).result;
        let refused = errno(EINVAL);
        assert_eq!([0, 8, 12, 16].map(result), [refused, refused, Ok(1), Ok(1)]);
    }
}

#[test]
fn a_newer_struct_may_not_use_its_new_fields() {
    let newer = with_size(PRIME_FD_TO_HANDLE, 16);
    let result = walk_drm(newer, &[words(&[0, 0, 0, 1])]).result;
    assert_eq!(result, errno(E2BIG));
}

#[test]
fn private_numbers_are_refused_in_each_direction() {
    for cmd in [0x6440, 0x4008_6442, 0x8004_6460, 0xc010_649f] {
        assert_eq!(walk_drm(cmd, &[]).result, errno(EINVAL), "{cmd:#x}");
    }
}

#[test]
fn each_event_has_its_time_translated() {
    let drm = shipped("drm");
    let read = |kind| walk_read(drm.table(), [0; 4], words(&[kind, 32, 0, 0, 1, 1, 0, 0])).actions;
    assert_eq!(read(1), monotonic(16, TimeFormat::Timeval32));
    assert_eq!(read(2), monotonic(16, TimeFormat::Timeval32));
    assert_eq!(read(3), monotonic(16, TimeFormat::Nanoseconds));
    assert_eq!(read(0x8000_0000), vec![]);
}

#[test]
fn a_vblank_wait_returns_a_time_unless_it_asks_for_an_event() {
    let wait = |kind| {
        let union = [words(&[kind, 0, 5, 0, 5, 0])];
        actions(&shipped("drm"), "DRM_IOCTL_WAIT_VBLANK", &union, &union)
    };
    assert_eq!(wait(1), Ok(monotonic(8, TimeFormat::Timeval)));
    assert_eq!(wait(0x400_0001), Ok(vec![]));
}
