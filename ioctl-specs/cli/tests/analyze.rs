// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Tests `devfile-spec analyze` on the analyser's small test drivers.

use std::fs;
use std::path::Path;
use std::process::{Command, Output};

fn analyze(output: &Path, more: &[&str]) -> Output {
    let driver = concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/../analyzer/tests/kernel/drivers/nested/nested.c"
    );
    let mut command = Command::new(env!("CARGO_BIN_EXE_devfile-spec"));
    command
        .args(["analyze", driver, "-o"])
        .arg(output)
        .args(more)
        .output()
        .unwrap()
}

#[test]
fn a_draft_loads_and_uses_the_hints_beside_it() {
    let directory = tempfile::tempdir().unwrap();
    let draft = directory.path().join("my driver.spec");
    fs::write(
        draft.with_extension("hints"),
        "call nested.submit: submit_now\n",
    )
    .unwrap();
    let output = analyze(&draft, &[]);
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(
        output.status.success() && errors.contains("NESTED_PIN is refused: "),
        "{errors}"
    );
    assert!(!errors.contains("NESTED_CALLBACK"), "{errors}");
    assert_eq!(
        devfile_spec::load(&draft).unwrap().table().name(),
        "my_driver"
    );
}

#[test]
fn an_existing_spec_is_overwritten_only_by_force() {
    let directory = tempfile::tempdir().unwrap();
    let draft = directory.path().join("mine.spec");
    fs::write(&draft, "my work").unwrap();
    assert!(!analyze(&draft, &[]).status.success());
    assert_eq!(fs::read_to_string(&draft).unwrap(), "my work");
    assert!(analyze(&draft, &["--force"]).status.success());
    assert!(fs::read_to_string(&draft).unwrap().contains("spec mine"));
}
