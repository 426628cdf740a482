// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Tests the loading of spec files, both text and compiled.

mod common;

use std::fs;
use std::path::Path;

use common::{CONSTRUCTS, test_file};
use devfile_spec::Spec;
use devfile_table::format::{FOR_ARM64, Header, NOT_FOR_X86_64};
use zerocopy::FromBytes;

fn load(contents: impl AsRef<[u8]>) -> Result<Vec<u8>, String> {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("my.spec");
    fs::copy(
        test_file("data/constructs.h"),
        directory.path().join("constructs.h"),
    )
    .unwrap();
    fs::write(&path, contents).unwrap();
    devfile_spec::load(&path)
        .map(|spec| spec.to_bytes())
        .map_err(|error| error.to_string())
}

#[test]
fn an_editors_habits_change_nothing() {
    let text = fs::read_to_string(test_file("data/constructs.spec")).unwrap();
    let variants = [
        text.replace('\n', "\r\n").into_bytes(),
        text.replace('\n', "\r").into_bytes(),
        text.replace('\n', " \t\n\n").into_bytes(),
        text.replace(' ', "\t").into_bytes(),
        text.replace(' ', "\u{a0}").into_bytes(),
        text.trim_end().into(),
        format!("\u{feff}{text}").into_bytes(),
        [b"# caf\xe9\n", text.as_bytes()].concat(),
    ];
    for (index, variant) in variants.iter().enumerate() {
        assert_eq!(load(variant), Ok(CONSTRUCTS.to_bytes()), "variant {index}");
    }
}

#[test]
fn crlf_counts_as_one_line() {
    assert!(
        load("spec a\r\n\r\nbad\r\n")
            .unwrap_err()
            .contains("my.spec:3: ")
    );
}

#[test]
fn an_endless_list_is_refused_before_its_names_are_looked_up() {
    let names = Vec::from_iter((0..50_000).map(|index| format!("X{index}"))).join(", ");
    let ioctls = load(format!("spec a\nioctl {names}: none\n")).unwrap_err();
    assert!(ioctls.ends_with("it has 50000 ioctls: give at most 4096"));
    let attributes = load(format!("spec a\nattribute {names}\n")).unwrap_err();
    assert!(attributes.ends_with("it has 50000 attributes: give at most 256"));
}

#[test]
fn what_is_no_spec_says_so() {
    assert!(
        load("")
            .unwrap_err()
            .contains("my.spec:1: expected `spec NAME`")
    );
    assert!(
        load(b"\xff\xfes\0p\0")
            .unwrap_err()
            .contains("save it as UTF-8")
    );
    let error = |path| devfile_spec::load(Path::new(path)).unwrap_err().to_string();
    assert!(error("/dev/zero").starts_with("/dev/zero: a device, not a regular file"));
    assert!(load(vec![b'#'; 2 << 20]).unwrap_err().contains("too large"));
    let device = load("spec a\ninclude </dev/zero>\n").unwrap_err();
    assert!(
        device.contains("my.spec:2: </dev/zero> is a device"),
        "{device}"
    );
    assert!(error("absent.spec").starts_with("absent.spec: No such file"));
}

#[test]
fn a_truncated_compiled_spec_is_refused() {
    let file = CONSTRUCTS.to_bytes();
    for len in [4, 200, file.len() - 1] {
        assert!(
            load(&file[..len])
                .unwrap_err()
                .ends_with("compile the spec again")
        );
    }
}

#[test]
fn serde_carries_a_spec_and_verifies_it() {
    let json = serde_json::to_string(&*CONSTRUCTS).unwrap();
    assert_eq!(
        serde_json::from_str::<Spec>(&json).unwrap().to_bytes(),
        CONSTRUCTS.to_bytes()
    );
    assert!(serde_json::from_str::<Spec>(&json.replacen("127", "126", 1)).is_err());
}

#[test]
fn the_manuals_examples_compile() {
    let manual = include_str!("../../docs/reference/specs.md");
    let examples = manual
        .split("```")
        .filter(|block| block.starts_with("\nspec "));
    let errors: Vec<_> = examples.map(|example| load(example).err()).collect();
    assert_eq!(errors, [None]);
}

#[test]
fn a_spec_that_was_compiled_for_another_architecture_is_refused() {
    let mut file = CONSTRUCTS.to_bytes();
    let (header, _) = Header::mut_from_prefix(&mut file).unwrap();
    header.flags ^= FOR_ARM64 | NOT_FOR_X86_64;
    let error = load(file).unwrap_err();
    assert!(
        error.contains("compiled for another architecture"),
        "{error}"
    );
}
