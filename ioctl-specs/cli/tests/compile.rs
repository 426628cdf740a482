// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Tests `devfile-spec compile` and `dump`.

use std::process::{Command, Output};

fn devfile_spec(cc: &str, args: &[&str]) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_devfile-spec"));
    command
        .current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/data"))
        .env("CC", cc)
        .args(args)
        .output()
        .unwrap()
}

#[test]
fn a_compiled_spec_needs_no_c_compiler() {
    let compiled = tempfile::NamedTempFile::new().unwrap();
    let compiled = compiled.path().to_str().unwrap();
    assert!(
        devfile_spec("cc", &["compile", "constructs.spec", "-o", compiled])
            .status
            .success()
    );

    let dump = String::from_utf8(devfile_spec("absent-cc", &["dump", compiled]).stdout).unwrap();
    assert!(
        dump.contains("T_TRANSFER") && dump.contains("v2 = follow v1"),
        "{dump}"
    );
    assert!(
        devfile_spec("absent-cc", &["dump", "tty"])
            .stdout
            .starts_with(b"spec tty")
    );
}

#[test]
fn a_missing_c_compiler_gets_one_line() {
    let output = devfile_spec("absent-cc", &["dump", "constructs.spec"]);
    let error = String::from_utf8(output.stderr).unwrap();
    assert_eq!((output.status.code(), error.lines().count()), (Some(1), 1));
    assert!(
        error.starts_with("constructs.spec: cannot run the C compiler `absent-cc`"),
        "{error}"
    );
}
