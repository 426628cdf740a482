// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Tests `devfile-spec check`.

use std::fs;
use std::process::Command;

const HEADER: &str = "\
#include <linux/ioctl.h>
#define TOY_IOW(nr, type) _IOW('t', nr, type)
#define TOY_RESET _IO('t', 0)
#define TOY_SET TOY_IOW(1, int)
#define TOY_NAME(len) _IOC(_IOC_READ, 't', 2, len)
#define TOY_INTERNAL _IOR('t', 3, struct only_in_the_kernel)
#define TOY_OLD 0x7404
#define TOY_LIMIT 0x1000
#define OTHER_CLASS _IO('o', 0)
";
const SPEC: &str = "spec toy\ninclude \"toy.h\"\nioctl TOY_RESET: none\n";

/// Checks `spec`, and returns whether it passed and everything that the command printed.
fn check(spec: &str, args: &[&str]) -> (bool, String) {
    let directory = tempfile::tempdir().unwrap();
    fs::write(directory.path().join("toy.h"), HEADER).unwrap();
    fs::write(directory.path().join("toy.spec"), spec).unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_devfile-spec"));
    let output = command
        .current_dir(&directory)
        .arg("check")
        .args(args)
        .output()
        .unwrap();
    let printed = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    (output.status.success(), printed)
}

#[test]
fn the_shipped_specs_leave_no_command_out() {
    let (passed, printed) = check("", &["--strict"]);
    assert!(passed, "{printed}");
    assert_eq!(
        printed.matches(": valid;").count(),
        devfile_spec::builtin().len()
    );
}

#[test]
fn commands_that_are_left_out_are_listed() {
    let expected = "\
toy.spec: valid; ioctls: 1 allowed, 0 refused, 3 left out
./toy.h:4: TOY_SET is neither allowed nor refused by toy.spec
./toy.h:5: TOY_NAME is neither allowed nor refused by toy.spec
./toy.h:7: TOY_OLD is neither allowed nor refused by toy.spec
";
    assert_eq!(check(SPEC, &["toy.spec"]), (true, expected.into()));
    assert_eq!(
        check(SPEC, &["toy.spec", "--strict"]),
        (false, expected.into())
    );
}

#[test]
fn an_editors_habits_change_nothing() {
    let untidy = format!("\u{feff}{}", SPEC.replace(' ', "\t").replace('\n', " \r\n"));
    assert_eq!(check(&untidy, &["toy.spec"]), check(SPEC, &["toy.spec"]));
}

#[test]
fn an_error_has_its_line_and_spares_the_other_specs() {
    for wrong in [
        "ioctl TOY_SET: in long",
        "ioctl TOY_SET: inout int { self: fd out absent }",
    ] {
        let (passed, printed) = check(&format!("{SPEC}{wrong}\n"), &["toy.spec", "mem"]);
        assert!(!passed && printed.starts_with("mem: valid"), "{printed}");
        assert!(printed.contains("\ntoy.spec:4: "), "{printed}");
    }
}
