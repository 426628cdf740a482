// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Tests that the shipped specs refuse calls that would harm the device's machine.

mod common;

use common::{call, number, shipped, walk_call, words};
use devfile_table::Refusal;

const EPERM: i32 = 1;
const EFAULT: i32 = 14;

fn event(kind: u32) -> Vec<u8> {
    words(&[0, 0, 0, 0, kind, 1])
}

#[test]
fn keys_can_be_injected_in_a_driver_vm_but_not_on_the_host() {
    let evdev = shipped("evdev");
    let (syn, key, led) = (event(0), event(1), event(0x11));
    let hidden_key = [&led[..], &syn, &key].concat();
    assert_eq!(evdev.table().check_write(&hidden_key, true), Err(EPERM));
    assert_eq!(evdev.table().check_write(&hidden_key, false), Ok(()));
    // evdev ignores a partial record.
    assert_eq!(evdev.table().check_write(&hidden_key[..71], true), Ok(()));
}

#[test]
fn no_descriptor_is_made_that_could_not_be_reported() {
    let v4l2 = shipped("v4l2");
    let export = call(number(&v4l2, "VIDIOC_EXPBUF"));
    let walk = |valid: usize| walk_call(v4l2.table(), &export, &[vec![0; valid]]).result;
    assert_eq!(walk(64), Ok(1));
    assert_eq!(walk(16), Err(Refusal::Errno(EFAULT)));
    assert_eq!(walk(0), Err(Refusal::Errno(EFAULT)));
}
