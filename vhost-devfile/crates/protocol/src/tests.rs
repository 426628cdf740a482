// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Checks that the Rust definitions equal those of the C headers.

use std::fmt::Write;
use std::path::PathBuf;
use std::process::Command;

pub(crate) struct Definitions {
    pub constants: Vec<(&'static str, String)>,
    pub structs: Vec<(&'static str, usize)>,
    pub fields: Vec<(&'static str, &'static str, usize, usize)>,
}

/// Has the C compiler check each Rust definition against the header.
fn assert_header_agrees(prefix: &str, rust: &Definitions) {
    let header = PathBuf::from(env!("CARGO_MANIFEST_DIR")).join(format!(
        "../../../guest-driver/include/uapi/linux/{prefix}.h"
    ));
    let macro_prefix = prefix.to_uppercase();
    let mut source = format!("#include <stddef.h>\n#include {header:?}\n");
    let mut check =
        |claim: String| writeln!(source, "_Static_assert({claim}, {claim:?});").unwrap();
    for (name, value) in &rust.constants {
        check(match value.starts_with('"') {
            true => format!("!__builtin_strcmp({macro_prefix}_{name}, {value})"),
            false => format!("{macro_prefix}_{name} == {value}"),
        });
    }
    for (name, size) in &rust.structs {
        check(format!("sizeof(struct {prefix}_{name}) == {size}"));
    }
    for (name, field, offset, size) in &rust.fields {
        check(format!(
            "offsetof(struct {prefix}_{name}, {field}) == {offset}"
        ));
        check(format!(
            "sizeof(((struct {prefix}_{name} *)0)->{field}) == {size}"
        ));
    }
    let file = tempfile::Builder::new().suffix(".c").tempfile().unwrap();
    std::fs::write(&file, source).unwrap();
    let output = Command::new("cc")
        .arg("-fsyntax-only")
        .arg(file.path())
        .output()
        .unwrap();
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );

    // Every Rust definition is in the header, so equal counts show that the header has no others.
    let text = std::fs::read_to_string(header).unwrap();
    let count = |start: String| text.lines().filter(|line| line.starts_with(&start)).count();
    assert_eq!(
        count(format!("#define {macro_prefix}_")),
        rust.constants.len()
    );
    assert_eq!(count(format!("struct {prefix}_")), rust.structs.len());
}

#[test]
fn guest_header_equals_rust() {
    assert_header_agrees("virtio_devfile", &crate::guest::definitions());
}

#[test]
fn link_header_equals_rust() {
    assert_header_agrees("virtio_devfile_link", &crate::link::definitions());
}

#[test]
fn identity_header_equals_rust() {
    assert_header_agrees("virtio_devfile_identity", &crate::identity::definitions());
}

#[test]
fn a_field_always_has_room_for_its_terminator() {
    assert_eq!(crate::field::<4>("abc"), Some(*b"abc\0"));
    assert_eq!(crate::field::<4>("abcd"), None);
    assert_eq!(crate::text(b"abc\0"), Some("abc"));
    assert_eq!(crate::text(b"abcd"), None);
}
