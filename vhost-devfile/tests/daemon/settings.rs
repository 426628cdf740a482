// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! A guest reaches the sysfs files that a spec names as settings, and no others. Only files that
//! nobody can write are used here: the system tests change real settings.

use devfile_protocol::*;
use devfile_testkit::{Answer, Guest};
use zerocopy::IntoBytes;

use crate::support::{Served, SpecFile};

const SPEC: &str = "spec tunable\nallow read\ndata bytes\nsetting dev, power, subsystem\n";

fn serve() -> Served {
    let spec = SpecFile::new(SPEC);
    let pin = spec.option_for("/dev/zero");
    Served::start(["--device", "/dev/zero", &pin])
}

fn call(guest: &mut Guest, op: u16, path: &str, len: u32) -> Answer {
    let path = field(path).unwrap();
    let setting = Setting { node: 0, len, path };
    let body = [setting.as_bytes(), b"1:5\n"];
    guest.call(op, 0, &body, MAX_SETTING_SIZE).unwrap()
}

#[test]
fn only_a_named_file_is_read() {
    let served = serve();
    let mut guest = served.guest();
    let mut read = |path, len| call(&mut guest, OP_SETTING_READ, path, len);
    assert_eq!(read("dev", 100), Answer::bytes(b"1:5\n"));
    assert_eq!(read("dev", 2), Answer::bytes(b"1:"));
    assert_eq!(read("dev", u32::MAX), Answer::error(libc::EPROTO));
    assert_eq!(read("subsystem", 100), Answer::error(libc::ELOOP));
    for path in ["uevent", "power", "../null/dev", "/proc/version", ""] {
        assert_eq!(read(path, 100), Answer::error(libc::ENOENT), "{path}");
    }
}

#[test]
fn a_file_that_the_daemon_may_not_write_is_reported_with_the_way_out() {
    let served = serve();
    let answer = call(&mut served.guest(), OP_SETTING_WRITE, "dev", 4);
    assert_eq!(answer, Answer::error(libc::EACCES));
    served.expect_log("cannot change dev in sysfs: permission denied: let this user write");
}
