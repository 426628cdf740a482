// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Tests compiling from stored constants and layouts, as the build does for the shipped specs.

mod common;

use std::fs;
use std::path::Path;

use common::{CONSTRUCTS, test_file};
use devfile_spec::{Error, Names, Spec};

fn compile(abi: &str, declarations: &str) -> Result<Spec, Error> {
    let text = format!("spec toy\ninclude <not/installed.h>\n{declarations}");
    Names::parse(abi, Path::new("specs/toy.spec"))?.compile(&text)
}

#[test]
fn every_construct_survives_the_text_form() {
    let path = test_file("data/constructs.spec");
    let text = fs::read_to_string(&path).unwrap();
    let stored = Names::of(&text, &path).unwrap().to_string();
    let names = Names::parse(&stored, &path).unwrap();
    assert_eq!(names.to_string(), stored);
    let spec = names.compile(&text).unwrap();
    assert!(spec.does_the_same_as(&CONSTRUCTS));
    let [stored, fresh] = [&spec, &*CONSTRUCTS].map(|it| it.table().compat().to_bytes());
    assert_eq!(stored, fresh);
}

#[test]
fn an_optional_ioctl_is_left_out_only_if_it_is_known_to_be_absent() {
    let (abi, both) = ("constant OLD = 0x7400\n", "optional ioctl OLD, NEW: none");
    let spec = compile(&format!("absent NEW\n{abi}"), both).unwrap();
    assert_eq!(spec.ioctl_names(), ["OLD"]);
    assert_eq!(
        compile(abi, both).unwrap_err().to_string(),
        "specs/toy.spec:3: NEW is not among the known names"
    );
}

#[test]
fn a_damaged_entry_is_reported_with_its_line() {
    for entry in [
        "<<<<<<< HEAD",
        "constant A = ten",
        "type int = signed",
        "type struct s = record 4\n    0 a [x] signed 4",
        "    0 orphan signed 4",
    ] {
        let error = compile(&format!("# comment\n{entry}\n"), "").unwrap_err();
        assert_eq!(
            error.to_string(),
            "specs/abi/toy.abi:2: this entry is damaged"
        );
    }
}
