// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Analyses the small test drivers in `kernel/`. `cargo xtask analyze` covers real drivers.

use std::fs;
use std::path::{Path, PathBuf};

use devfile_spec_analyzer::{Draft, Hints, Kernel, Outcome, Report, Request, Verdict, analyze};
use devfile_spec_compiler::{Spec, compile};

fn source(driver: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/kernel/drivers/{driver}/{driver}.c"))
}

fn try_draft(
    file: PathBuf,
    kernel: &Kernel,
    hints: &Hints,
    other: Option<&Spec>,
) -> anyhow::Result<Draft> {
    analyze(&Request {
        kernel,
        files: &[file],
        handler: None,
        hints,
        name: "draft",
        path: Path::new("draft.spec"),
        compare_with: other,
        progress: &|_| {},
    })
}

fn draft_with(driver: &str, hints: &Hints, other: Option<&Spec>) -> Draft {
    let kernel = Kernel::find(&source(driver), None, None, &[]).unwrap();
    let draft = try_draft(source(driver), &kernel, hints, other).unwrap();
    assert_eq!(draft.problem, None);
    draft
}

fn draft(driver: &str) -> Draft {
    draft_with(driver, &Hints::default(), None)
}

fn hints(text: &str) -> anyhow::Result<Hints> {
    let file = tempfile::NamedTempFile::new()?;
    fs::write(&file, text)?;
    Hints::load(file.path())
}

fn command<'a>(draft: &'a Draft, name: &str) -> &'a Report {
    draft
        .commands
        .iter()
        .find(|command| command.name == name)
        .expect(name)
}

/// The rule of each resolved command, on one line.
fn rules(draft: &Draft) -> Vec<String> {
    let line = |command: &Report| match &command.outcome {
        Outcome::Resolved(rule) => Some(format!(
            "{}: {}",
            command.name,
            Vec::from_iter(rule.split_whitespace()).join(" ")
        )),
        _ => None,
    };
    draft.commands.iter().filter_map(line).collect()
}

#[test]
fn directions_and_sizes_come_from_the_copies() {
    let draft = draft("plain");
    assert_eq!(
        rules(&draft),
        [
            "PLAIN_OLD: value",
            "PLAIN_RESET: none",
            "PLAIN_GET: out struct plain_pair",
            "PLAIN_GET_FIRST: inout struct plain_pair",
            "PLAIN_SET: in __u32",
            "PLAIN_BACKWARDS: in __u32 misdeclared",
            "PLAIN_NAME(size): out bytes[size] up_to_result",
            "PLAIN_ATTACH: value { arg: fd in }",
            "PLAIN_BLOB: in struct plain_blob { data: in bytes[len] }",
            "PLAIN_AXIS(0..7): out __s32",
        ]
    );
    assert_eq!(command(&draft, "PLAIN_GONE").outcome, Outcome::AlwaysFails);
    assert!(matches!(
        command(&draft, "0x7777").outcome,
        Outcome::Unresolved(_)
    ));
    assert_eq!(draft.commands.len(), 12);
}

#[test]
fn nested_copies_and_descriptors_get_rules() {
    let draft = draft("nested");
    assert_eq!(
        rules(&draft),
        [
            "NESTED_UPLOAD: in struct nested_list { address: in __u32[count] }",
            "NESTED_LIST: inout struct nested_list { address: inout __u32[count] }",
            "NESTED_TRANSFER: in struct nested_list { address: in struct nested_part[count] { \
             if is_read == 0 { data: in bytes[len] } else { data: inout bytes[len] } } }",
            "NESTED_TAGGED: in struct nested_tagged { if kind == 2 { text: in bytes[len] } else { text: opaque } }",
            "NESTED_IMPORT: in struct nested_handle { fd: fd in }",
            "NESTED_EXPORT: inout struct nested_handle { fd: fd out stream }",
            "NESTED_RETRY: in struct nested_list { address: in __u32[count] }",
            "NESTED_ONE_MORE: in struct nested_list { address: in __u32[count + 1] }",
            "NESTED_CHUNKS: in struct nested_list { address: in bytes[count] }",
            "NESTED_SCOPED: in struct nested_tagged { text: out bytes[len] }",
            "NESTED_UNTIL_FULL: in struct nested_list { address: inout __u32[count] }",
        ]
    );
    assert!(command(&draft, "NESTED_UPLOAD").is_nested);
    assert!(!command(&draft, "NESTED_IMPORT").is_nested);
}

#[test]
fn what_is_not_resolved_is_refused_with_its_line_and_reason() {
    let (draft, text) = (
        draft("nested"),
        fs::read_to_string(source("nested")).unwrap(),
    );
    for (name, reason) in [
        ("NESTED_UNBOUNDED", "no limit to the length"),
        (
            "NESTED_CALLBACK",
            "goes to nested.submit, a function pointer",
        ),
        (
            "NESTED_UNSEEN",
            "goes to helper_without_source, whose source was not found",
        ),
        ("NESTED_KEEP", "keeps a pointer"),
        (
            "NESTED_FLUSH",
            "neither from the argument nor from an earlier copy",
        ),
        ("NESTED_PIN", "pin_user_pages() reaches"),
        ("NESTED_OPEN", "makes a descriptor"),
        ("NESTED_LEND", "where code that was not followed may use it"),
        ("NESTED_BEFORE", "may start before"),
    ] {
        let line = 1 + text
            .lines()
            .position(|line| line.ends_with(&format!("/* {name} */")))
            .unwrap();
        let Outcome::Unresolved(why) = &command(&draft, name).outcome else {
            panic!("{name} is resolved")
        };
        assert!(
            why.starts_with(&format!("drivers/nested/nested.c:{line}: ")) && why.contains(reason),
            "{name}: {why}"
        );
        assert!(
            draft
                .text
                .contains(&format!("ioctl {name}:\n    refuse ENOTTY \"{why}\""))
        );
    }
}

#[test]
fn a_table_gives_its_entries_and_no_others() {
    let draft = draft("table");
    assert_eq!(
        rules(&draft),
        [
            "TABLE_NOTHING: in __u32",
            "TABLE_TEXT: inout struct table_text always { text: out bytes[len] }",
            "TABLE_OPEN: inout __s32 { self: fd out stream }"
        ]
    );
    assert_eq!(draft.commands.len(), 3);
}

#[test]
fn hints_lead_through_function_pointers() {
    let hints =
        hints("call nested.submit: submit_now  # the only one\nplain helper_without_source\n")
            .unwrap();
    let rules = rules(&draft_with("nested", &hints, None));
    assert!(rules.contains(
        &"NESTED_CALLBACK: in struct nested_list { address: in __u32[count] }".to_owned()
    ));
    assert!(rules.contains(&"NESTED_UNSEEN: in struct nested_tagged { text: opaque }".to_owned()));
}

#[test]
fn a_bad_hint_is_named_by_its_line() {
    let error = hints("\ncall submit\n").err().unwrap().to_string();
    assert!(error.contains(":2: not a hint"), "{error}");
}

#[test]
fn a_comparison_finds_each_kind_of_difference() {
    let text = r#"
        spec other
        include "nested.h"
        ioctl NESTED_UPLOAD: in struct nested_list { address: in bytes[4 * count] }
        ioctl NESTED_LIST: inout struct nested_list { address: out __u32[count] }
        ioctl NESTED_ONE_MORE: in struct nested_list { address: in __u32[count] }
        ioctl NESTED_TAGGED: in struct nested_tagged { text: in bytes[len] }
        ioctl NESTED_IMPORT: in struct nested_handle
        ioctl NESTED_EXPORT: refuse EINVAL "not wanted"
    "#;
    let other = compile(text, &source("nested")).unwrap();
    let draft = draft_with("nested", &Hints::default(), Some(&other));
    let verdict = |name| command(&draft, name).verdict.clone();
    assert_eq!(verdict("NESTED_UPLOAD"), Some(Verdict::Agrees));
    assert_eq!(verdict("NESTED_EXPORT"), Some(Verdict::Refused));
    assert_eq!(verdict("NESTED_PIN"), None);
    for (name, difference) in [
        ("NESTED_LIST", "offset 0: draft inout, spec out"),
        ("NESTED_ONE_MORE", "offset 0: draft longer, spec shorter"),
        ("NESTED_TAGGED", "offset 8: draft nothing, spec in"),
        ("NESTED_IMPORT", "offset 4: draft fd in, spec nothing"),
        ("NESTED_RETRY", "the spec lacks it"),
    ] {
        assert!(
            matches!(verdict(name), Some(Verdict::Differs(all)) if all.contains(difference)),
            "{name}: {:?}",
            verdict(name)
        );
    }
}

#[test]
fn recorded_flags_are_used_and_a_file_with_an_error_is_not() {
    let scratch = tempfile::tempdir().unwrap();
    let (driver, commands) = (
        scratch.path().join("outside.c"),
        scratch.path().join("compile_commands.json"),
    );
    fs::write(
        &driver,
        "#include <table.c>\nconst struct file_operations own = { OPEN, table_ioctl };\n",
    )
    .unwrap();
    let top = source("table").ancestors().nth(3).unwrap().to_owned();
    let with_flags = |flags: &str| {
        let command = format!("gcc -fgcc-only -I./include -I drivers/table {flags} -c outside.c");
        fs::write(
            &commands,
            serde_json::json!([{ "directory": top, "file": driver, "command": command }])
                .to_string(),
        )
        .unwrap();
        let kernel = Kernel::find(&driver, Some(&top), Some(&commands), &[]).unwrap();
        try_draft(driver.clone(), &kernel, &Hints::default(), None)
    };
    assert!(
        with_flags("-D'OPEN=(void *)0'")
            .unwrap()
            .text
            .contains("table_ioctl()")
    );
    let error = with_flags("").err().unwrap().to_string();
    assert!(
        error.contains("outside.c:2") && error.contains("--cflag"),
        "{error}"
    );
}
