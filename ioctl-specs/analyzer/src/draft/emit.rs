// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Writes the text of the draft, and compiles it. A rule that does not compile is replaced by a
//! refusal.

use std::collections::BTreeSet;
use std::fmt::Write;
use std::path::Path;

use devfile_spec_compiler::{Spec, compile};
use itertools::Itertools;

use crate::{Analysis, Command, Outcome};

/// What a line of the draft was generated from, so that a compile error can be traced back.
#[derive(Clone, PartialEq)]
enum Origin {
    Nothing,
    Header(String),
    Command(usize),
}

#[derive(Default)]
struct Text {
    text: String,
    lines: Vec<Origin>,
}

impl Text {
    fn add(&mut self, lines: &str, origin: &Origin) {
        for line in lines.split('\n') {
            _ = writeln!(self.text, "{line}");
            self.lines.push(origin.clone());
        }
    }
}

/// A uapi header is included by its installed name, and any other header by its path.
fn include(header: &str) -> String {
    match header.rsplit_once("/uapi/") {
        Some((_, installed)) => format!("<{installed}>"),
        None => format!("\"{header}\""),
    }
}

fn rule(command: &Command, is_optional: bool) -> String {
    let optional = if is_optional { "optional " } else { "" };
    let head = format!("{optional}ioctl {}:", command.number.name);
    match &command.outcome {
        Outcome::Resolved(rule) => {
            let notes = command.notes.iter();
            let notes = notes.map(|note| format!("# Check: {note}.\n")).join("");
            format!("{notes}{head} {rule}")
        }
        Outcome::Unresolved(why) => {
            let why = why.replace(['"', '\\', '\n'], "'");
            format!("{head}\n    refuse ENOTTY \"{why}\"")
        }
        Outcome::AlwaysFails => format!("{head} refuse EINVAL \"the driver always fails it\""),
    }
}

/// The changes made so far to get the draft to compile.
#[derive(Default)]
struct Workarounds {
    /// Some uapi headers rely on the C library's types.
    needs_libc: bool,
    /// The commands that the installed headers may lack.
    optional: BTreeSet<usize>,
    /// The commands that are commented out, because even a refusal of them does not compile.
    left_out: BTreeSet<usize>,
}

fn write(analysis: &Analysis, name: &str, workarounds: &Workarounds) -> Text {
    let Analysis { handler, file, .. } = analysis;
    let mut text = Text::default();
    let opening = format!(
        "# Drafted by `devfile-spec analyze` from {handler}() in {file}.\n\
         # It has never run. Read it beside the driver, and add `allow` and `data` lines for the\n\
         # node's other operations.\n\
         spec {name}"
    );
    text.add(&opening, &Origin::Nothing);
    if workarounds.needs_libc {
        text.add(
            "include <stdint.h>\ninclude <sys/types.h>",
            &Origin::Nothing,
        );
    }
    let headers = analysis.commands.iter();
    let headers =
        headers.flat_map(|command| [&command.number.header].into_iter().chain(&command.headers));
    for header in headers.map(|header| include(header)).unique() {
        text.add(&format!("include {header}"), &Origin::Header(header));
    }
    text.add("", &Origin::Nothing);
    for (index, command) in analysis.commands.iter().enumerate() {
        let mut rule = rule(command, workarounds.optional.contains(&index));
        if workarounds.left_out.contains(&index) {
            rule = format!("# {}", rule.replace('\n', "\n# "));
        }
        text.add(&rule, &Origin::Command(index));
    }
    for gap in &analysis.gaps {
        text.add(&format!("# Not in this spec: {gap}."), &Origin::Nothing);
    }
    text
}

/// Returns the draft's text, and the compiled spec or the reason why there is none. The text is
/// useful even if one of its headers does not compile. `path` is where the draft will be written.
pub fn draft(analysis: &mut Analysis, name: &str, path: &Path) -> (String, Result<Spec, String>) {
    let mut workarounds = Workarounds::default();
    loop {
        let Text { text, lines } = write(analysis, name, &workarounds);
        let error = match compile(&text, path) {
            Ok(spec) => return (text, Ok(spec)),
            Err(error) => error,
        };
        let cause = error
            .message
            .rsplit_once(": ")
            .map_or(&*error.message, |(cause, _advice)| cause);
        match error
            .line
            .and_then(|line| lines.get((line as usize).checked_sub(1)?))
        {
            Some(&Origin::Command(index)) if !workarounds.left_out.contains(&index) => {
                let command = &mut analysis.commands[index];
                let macro_name = command.number.name.split('(').next().unwrap_or_default();
                if cause.contains(macro_name) && workarounds.optional.insert(index) {
                    continue;
                }
                if let Outcome::Resolved(_) = command.outcome {
                    command.headers.clear();
                    workarounds.optional.remove(&index);
                    let why = format!(
                        "{}: its rule does not compile with the installed headers ({cause})",
                        command.number.location
                    );
                    command.outcome = Outcome::Unresolved(why);
                } else {
                    workarounds.left_out.insert(index);
                }
            }
            Some(Origin::Header(_)) if !workarounds.needs_libc => workarounds.needs_libc = true,
            Some(Origin::Header(header)) => {
                let why = format!(
                    "the draft needs {header}, which does not compile here ({cause}): \
                     set CC to \"cc -I DIR\", with this kernel's exported headers in DIR"
                );
                return (text, Err(why));
            }
            _ => {
                let why = format!("the draft does not compile: {}", error.message);
                return (text, Err(why));
            }
        }
    }
}
