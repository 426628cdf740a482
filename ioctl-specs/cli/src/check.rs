// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! `devfile-spec check`: compiles specs, and lists the ioctls in their headers that they neither
//! allow nor refuse.

use std::collections::BTreeSet;
use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use devfile_spec::Spec;
use devfile_spec::input;
use devfile_spec::survey::{Command, Survey};
use devfile_table::format::{Entry, Op, ioc_size};
use itertools::Itertools;

#[derive(clap::Args)]
pub struct Args {
    /// Files, or shipped specs' names [default: all the shipped ones]
    #[arg(value_name = "SPEC")]
    specs: Vec<PathBuf>,
    /// Fail if a header has a command that its spec neither allows nor refuses
    #[arg(long)]
    strict: bool,
}

struct LoadedSpec {
    /// The name or path that the user gave.
    label: String,
    path: PathBuf,
    spec: Spec,
    /// For a shipped spec, the copy that was compiled into this program, from the stored ABI.
    built_in: Option<Spec>,
}

/// Returns whether every spec passed.
pub fn run(Args { mut specs, strict }: Args, out: &mut impl Write) -> Result<bool> {
    let shipped = devfile_spec::builtin();
    let sources = tempfile::tempdir().context("cannot make a temporary directory: set TMPDIR")?;
    for (name, text) in devfile_spec::SOURCES {
        fs::write(sources.path().join(name), text)?;
    }
    let without_directory =
        |text: String| text.replace(&format!("{}/", sources.path().display()), "");
    if specs.is_empty() {
        specs.extend(shipped.iter().map(|spec| spec.table().name().into()));
    }

    let (mut loaded, mut passed) = (Vec::new(), true);
    for name in specs {
        let built_in = shipped
            .iter()
            .find(|spec| name.as_os_str() == spec.table().name());
        let path = match built_in {
            Some(_) => sources.path().join(&name).with_extension("spec"),
            None => name.clone(),
        };
        match devfile_spec::load(&path) {
            Ok(spec) => {
                let (label, built_in) = (name.display().to_string(), built_in.cloned());
                loaded.push(LoadedSpec {
                    label,
                    path,
                    spec,
                    built_in,
                });
            }
            Err(error) => {
                eprintln!("{}", without_directory(error.to_string()));
                passed = false;
            }
        }
    }

    let known: Vec<_> = loaded.iter().map(|it| &it.spec).chain(&shipped).collect();
    for spec in &loaded {
        let mut report = String::new();
        match spec.check(&known, &mut report) {
            Ok(complete) => passed &= complete || !strict,
            Err(error) => {
                eprintln!("{}", without_directory(format!("{error:#}")));
                passed = false;
            }
        }
        out.write_all(without_directory(report).as_bytes())?;
    }
    Ok(passed)
}

impl LoadedSpec {
    /// Returns whether the spec allows or refuses every ioctl in its headers.
    fn check(&self, known: &[&Spec], report: &mut String) -> Result<bool> {
        let (label, path, spec) = (&self.label, &self.path, &self.spec);
        let file = input::read(path, input::MAX_TEXT_SIZE)
            .with_context(|| format!("cannot read {label}"))?;
        let text = (!Spec::is_compiled(&file)).then(|| String::from_utf8_lossy(&file));
        let table = spec.table();
        if let Some(kind) = table.kinds().find(|kind| find(known, kind).is_none()) {
            let line = text.and_then(|text| line_that_makes(&text, kind));
            let line = line.map_or(String::new(), |line| format!(":{line}"));
            anyhow::bail!(
                "{label}{line}: no spec is named `{kind}`: check the name, or give its file too"
            );
        }

        let first_op = |entry: &Entry| table.code()[usize::from(entry.start.get())].op();
        let first_ops = table.entries().iter().map(first_op);
        let refused = first_ops.filter(|op| *op == Some(Op::Refuse)).count();
        let allowed = table.entries().len() - refused;
        *report += &format!("{label}: valid; ioctls: {allowed} allowed, {refused} refused");
        let Some(text) = text else {
            *report += "; compiled, so not compared with the headers\n";
            return Ok(true);
        };
        let left_out = left_out(spec, known, &text, path).inspect_err(|_| report.clear())?;
        *report += &format!(", {} left out\n", left_out.len());
        for Command {
            header, line, name, ..
        } in &left_out
        {
            let header = header.display();
            *report +=
                &format!("{header}:{line}: {name} is neither allowed nor refused by {label}\n");
        }
        if let Some(built_in) = &self.built_in
            && !built_in.does_the_same_as(spec)
        {
            *report += &difference(label, built_in, spec);
        }
        Ok(left_out.is_empty())
    }
}

fn find<'a>(known: &[&'a Spec], name: &str) -> Option<&'a Spec> {
    known
        .iter()
        .copied()
        .find(|spec| spec.table().name() == name)
}

fn line_that_makes(text: &str, kind: &str) -> Option<usize> {
    let makes = |line: &str| {
        let code = line.split('#').next().unwrap_or_default();
        let words = code.split(|c: char| c.is_whitespace() || "{}:".contains(c));
        let words = words.filter(|word| !word.is_empty());
        words
            .tuple_windows()
            .any(|three: (_, _, _)| three == ("fd", "out", kind))
    };
    Some(text.lines().position(makes)? + 1)
}

fn difference(label: &str, built_in: &Spec, fresh: &Spec) -> String {
    let numbered = |spec: &Spec| -> BTreeSet<_> {
        let numbers = spec.table().entries().iter().map(|entry| entry.first.get());
        spec.ioctl_names().iter().cloned().zip(numbers).collect()
    };
    let (old, new) = (numbered(built_in), numbered(fresh));
    let names = old.symmetric_difference(&new).map(|(name, _)| name);
    let what = match old == new {
        true => "a struct or a constant".to_owned(),
        false => names.dedup().join(", "),
    };
    format!("{label}: the installed headers differ from those of the built-in spec, in {what}\n")
}

fn type_of(command: &Command) -> u32 {
    (command.number >> 8) & 0xff
}

/// The ioctls that the spec neither allows nor refuses, among those that share a header and an
/// `_IOC_TYPE` with one that it names. The type matters because one header may serve several
/// classes, as ALSA's does.
fn left_out(spec: &Spec, known: &[&Spec], text: &str, path: &Path) -> Result<Vec<Command>> {
    let mut commands = Survey::new(text, path)?.commands()?;
    // The FIO* ioctls apply to all files, although they are in the tty header.
    commands.retain(|command| {
        !(command.name.starts_with("FIO") && type_of(command) == u32::from(b'T'))
    });
    let is_named = |command: &&Command| spec.ioctl_names().contains(&command.name);
    let named: Vec<_> = commands.iter().filter(is_named).cloned().collect();
    let belongs = |command: &Command| {
        let is_like = |other: &Command| {
            (&other.header, type_of(other)) == (&command.header, type_of(command))
                && (!command.is_plain || ioc_size(other.number) == 0)
        };
        named.iter().any(is_like) || (spec.ioctl_names().is_empty() && !command.is_plain)
    };
    let sibling_specs = sibling_specs(spec, known);
    let is_covered = |command: &Command| {
        sibling_specs
            .iter()
            .any(|spec| spec.ioctl_names().contains(&command.name))
            || spec.table().entry(command.number).is_some()
    };
    commands.retain(|command| belongs(command) && !is_covered(command));
    commands.sort_by(|a, b| (&a.header, a.line).cmp(&(&b.header, b.line)));
    Ok(commands)
}

/// The specs that may share a header's ioctls with `spec`: itself, the specs that create
/// descriptors with it, and the specs of all descriptors that any of these create.
fn sibling_specs<'a>(spec: &'a Spec, known: &[&'a Spec]) -> Vec<&'a Spec> {
    let makes_it = |other: &&Spec| other.table().kinds().contains(&spec.table().name());
    let makers = known.iter().copied().filter(makes_it);
    let makers = makers.chain([spec]).collect_vec();
    let kinds = makers.iter().flat_map(|maker| maker.table().kinds());
    let kinds: Vec<_> = kinds.filter_map(|kind| find(known, kind)).collect();
    [makers, kinds].concat()
}
