// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Writes the text of the drafted specs and their header, and checks that each rule compiles.

use std::fs;
use std::path::{self, Path};

use anyhow::{Context, Result, anyhow};
use devfile_spec::survey::{Command, Survey};
use devfile_table::format::NAME_SIZE;
use itertools::Itertools;

use super::ioctl::{self, Ioctl, Reason};
use super::{Draft, Usage};
use crate::trace::{Call, Node, Operation};
use crate::verify::{format_ioctl_number, plural};

const PREAMBLE: &str = "\
# A draft by `devfile-spec learn`. It knows only the calls that were traced: a field that they left
# at 0 may be a pointer or a descriptor. Settle each CHECK before a guest that you distrust gets it.
";

pub struct DraftWriter<'a> {
    usages: &'a [Usage],
    output: &'a Path,
    name: &'a str,
    /// The `include` lines.
    includes: String,
    survey: Survey,
    commands: Vec<Command>,
    /// The text of the generated header, which defines what the user's headers lack.
    header: String,
    drafts: Vec<Draft>,
}

/// A header that exists as a file is included by a path that is valid from the spec's directory.
/// Any other is taken for a system header.
fn include_line(header: &str, output: &Path) -> Result<String> {
    let header = header.trim_matches(['<', '>', '"']);
    if !Path::new(header).is_file() {
        return Ok(format!("include <{header}>\n"));
    }
    let (header, output) = (path::absolute(header)?, path::absolute(output)?);
    let directory = output.parent();
    let beside = directory.and_then(|directory| header.strip_prefix(directory).ok());
    let header = beside.unwrap_or(&header).display();
    Ok(format!("include \"{header}\"\n"))
}

fn match_line(node: &Node) -> String {
    let (name, subsystem) = (&node.name, &node.subsystem);
    let stem = name.trim_end_matches(|c: char| c.is_ascii_digit());
    match (subsystem.is_empty(), stem == name) {
        (true, _) => format!("match major {} minor {}\n", node.major, node.minor),
        (false, true) => format!("match subsystem {subsystem} name {name}\n"),
        (false, false) => format!("match subsystem {subsystem} name {stem}[0-9]*\n"),
    }
}

fn allow_lines(usage: &Usage) -> String {
    let words: Vec<_> = usage.operations.iter().map(|it| it.name()).collect();
    let mut text = String::new();
    if usage.operations.contains(&Operation::Write) {
        text += "# CHECK: the driver must take no pointer or descriptor from what is written.\n";
    }
    if !words.is_empty() {
        text += &format!("allow {}\n", words.join(", "));
    }
    text
}

/// The errno for a refused ioctl. A program that probes for the ioctl should get the errno that the
/// driver gave.
fn errno(calls: &[Call]) -> &'static str {
    let is_einval = |call: &Call| call.result == -i64::from(libc::EINVAL);
    match calls.iter().all(is_einval) {
        true => "EINVAL",
        false => "ENOTTY",
    }
}

impl<'a> DraftWriter<'a> {
    pub fn new(
        usages: &'a [Usage],
        headers: &[String],
        output: &'a Path,
        name: &'a str,
    ) -> Result<Self> {
        let includes = headers.iter().map(|it| include_line(it, output));
        let includes: String = includes.try_collect()?;
        let of_includes = |error: devfile_spec::Error| anyhow!("--include: {}", error.message);
        let survey =
            Survey::new(&format!("spec {name}\n{includes}"), output).map_err(of_includes)?;
        let commands = survey.commands().map_err(of_includes)?;
        Ok(Self {
            usages,
            output,
            name,
            includes,
            survey,
            commands,
            header: String::new(),
            drafts: Vec::new(),
        })
    }

    pub fn write(mut self, node: &Node, usage: usize) -> Result<Vec<Draft>> {
        self.spec(self.name, &match_line(node), usage)?;
        self.drafts.reverse();
        if !self.header.is_empty() {
            self.drafts.push(Draft {
                path: self.output.with_file_name(self.header_name()),
                text: format!(
                    "/* Made up by `devfile-spec learn`, for {}. */\n{}",
                    self.name, self.header
                ),
                summary: "the numbers and structs that no header gave; keep it beside the spec"
                    .into(),
            });
        }
        Ok(self.drafts)
    }

    fn header_name(&self) -> String {
        format!("{}_learnt.h", self.name)
    }

    fn spec(&mut self, name: &str, matches: &str, usage: usize) -> Result<()> {
        let usage = &self.usages[usage];
        let mut numbers: Vec<_> = usage.calls.keys().copied().collect();
        numbers.sort_by_key(|cmd| cmd & 0xffff);
        let (mut body, mut refused) = (String::new(), 0);
        for cmd in numbers {
            let calls = &usage.calls[&cmd];
            let mut stem = self.name.replace('-', "_");
            let suffix = format!("_{cmd:08x}");
            if !stem.starts_with(|c: char| c.is_ascii_alphabetic()) {
                stem.insert(0, 'x');
            }
            stem.truncate(NAME_SIZE - 1 - suffix.len());
            stem += &suffix;

            let (macro_name, drafted) = self.ioctl(cmd, calls, &stem)?;
            body += "\n";
            match drafted {
                Ok(ioctl) => {
                    self.header += &ioctl.definitions;
                    body.extend(ioctl.checks.iter().map(|it| format!("# CHECK: {it}\n")));
                    body += &format!("ioctl {macro_name}: {}\n", ioctl.argument);
                    if let Some(&made) = usage.makes.get(&cmd) {
                        self.spec(&stem, "", made)?;
                    }
                }
                Err(reason) => {
                    refused += 1;
                    let (errno, reason) = (errno(calls), reason.replace('"', "'"));
                    body += &format!("ioctl {macro_name}:\n    refuse {errno} \"{reason}\"\n");
                }
            }
        }

        let mut includes = self.includes.clone();
        if !self.header.is_empty() {
            includes += &format!("include \"{}\"\n", self.header_name());
        }
        let allow = allow_lines(usage);
        let rest = format!("spec {name}\n{includes}\n{matches}{allow}{body}");
        let summary = format!(
            "{} drafted, {refused} refused, {} to settle",
            plural(usage.calls.len() - refused, "ioctl", "ioctls"),
            plural(rest.matches("# CHECK").count(), "CHECK", "CHECKs"),
        );
        let path = match name == self.name {
            true => self.output.to_owned(),
            false => self.output.with_file_name(format!("{name}.spec")),
        };
        self.drafts.push(Draft {
            path,
            text: format!("{PREAMBLE}{rest}"),
            summary,
        });
        Ok(())
    }

    /// Returns the name of the ioctl's macro, and its rule or the reason to refuse it.
    fn ioctl(
        &mut self,
        cmd: u32,
        calls: &[Call],
        stem: &str,
    ) -> Result<(String, Result<Ioctl, Reason>)> {
        let mut commands = self.commands.iter();
        let command = commands.find(|it| it.number == cmd && !it.has_parameters);
        let name = command.map_or_else(|| stem.to_uppercase(), |it| it.name.clone());
        let define = format!("\n#define {name} {}\n", format_ioctl_number(cmd));
        if command.is_none() && !self.header.contains(&define) {
            self.header += &define;
        }
        let declared = command.and_then(|it| it.argument.as_deref());
        let declared = declared.and_then(|name| Some((name, self.survey.layout(name)?)));
        let mut drafted = ioctl::draft(calls, declared, stem);
        if let Ok(ioctl) = &mut drafted {
            if self.header.contains(&ioctl.definitions) {
                ioctl.definitions.clear();
            }
            if let Some(compile_error) = self.compile_error(&name, ioctl)? {
                drafted = Err(format!("its draft does not compile: {compile_error}"));
            }
        }
        Ok((name, drafted))
    }

    fn compile_error(&self, name: &str, ioctl: &Ioctl) -> Result<Option<String>> {
        let header =
            tempfile::NamedTempFile::new().context("cannot make a temporary file: set TMPDIR")?;
        fs::write(&header, format!("{}{}", self.header, ioctl.definitions))?;
        let (includes, header) = (&self.includes, header.path().display());
        let text = format!(
            "spec draft\n{includes}include \"{header}\"\nioctl {name}: {}\n",
            ioctl.argument
        );
        Ok(devfile_spec::compile(&text, self.output)
            .err()
            .map(|error| error.message))
    }
}
