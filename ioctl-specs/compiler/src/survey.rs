// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Lists the ioctls and struct layouts that a spec's headers define, for the tools that check and
//! draft specs.

use std::path::{Path, PathBuf};

use crate::ast::CText;
use crate::c::headers::Probe;
use crate::c::types::{Kind, Type};
use crate::{Error, directory_of, parse};

/// `_IOC` is redefined to expand to this word, which shows which macros are ioctl numbers.
const MARK: &str = "devfile_ioc";
/// The range of old ioctl numbers, such as the tty's, which predate `_IOC` and have only a type
/// byte and a number byte.
const PLAIN_NUMBERS: std::ops::RangeInclusive<u32> = 0x100..=0xffff;
/// The elements of a longer array are not listed.
const MAX_ELEMENTS: u32 = 64;

/// A macro that names an ioctl, or that might.
#[derive(Clone, Debug)]
pub struct Command {
    pub name: String,
    /// The macro's value, with 0 for each of its parameters.
    pub number: u32,
    pub has_parameters: bool,
    /// The macro is a bare number that does not use `_IOC`, so it might be a flag or a limit
    /// instead.
    pub is_plain: bool,
    /// The C type whose size is in the number.
    pub argument: Option<String>,
    pub header: PathBuf,
    pub line: u32,
}

#[derive(Clone, Debug)]
pub struct Layout {
    pub size: u32,
    pub fields: Vec<Field>,
}

#[derive(Clone, Debug)]
pub struct Field {
    /// The field's path in the syntax of a spec, such as `m.planes` or `dims[0]`.
    pub path: String,
    pub offset: u32,
    pub size: u32,
    pub class: Class,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    Integer,
    Pointer,
    FlexibleArray,
    Other,
}

pub struct Survey {
    includes: Vec<CText>,
    spec: PathBuf,
}

struct Macro<'a> {
    name: &'a str,
    parameters: Option<usize>,
    body: &'a str,
    header: &'a str,
    line: u32,
}

impl Macro<'_> {
    fn call(&self) -> String {
        match self.parameters {
            Some(count) => format!("{}({})", self.name, vec!["0"; count].join(", ")),
            None => self.name.to_owned(),
        }
    }

    fn command(&self, number: u32, is_plain: bool, argument: Option<String>) -> Command {
        Command {
            name: self.name.to_owned(),
            has_parameters: self.parameters.is_some(),
            header: self.header.into(),
            line: self.line,
            number,
            is_plain,
            argument,
        }
    }

    fn plain_number(&self) -> Option<u32> {
        let digits = self.body.trim_matches(['(', ')', ' ']).strip_prefix("0x")?;
        let number = u32::from_str_radix(digits.trim_end_matches(['U', 'L']), 16).ok()?;
        (self.parameters.is_none() && PLAIN_NUMBERS.contains(&number)).then_some(number)
    }
}

impl Survey {
    /// Surveys the headers that a spec includes. The arguments are as for
    /// [`compile`](crate::compile).
    pub fn new(text: &str, path: &Path) -> Result<Survey, Error> {
        let file = parse::parse(text).map_err(|fault| fault.in_file(path))?;
        Ok(Survey {
            includes: file.includes,
            spec: path.to_owned(),
        })
    }

    fn directory(&self) -> &Path {
        directory_of(&self.spec)
    }

    /// The macros that use `_IOC` and then the bare numbers, each in the order of their
    /// definitions.
    pub fn commands(&self) -> Result<Vec<Command>, Error> {
        self.find_commands()
            .map_err(|fault| fault.in_file(&self.spec))
    }

    fn find_commands(&self) -> crate::Result<Vec<Command>> {
        let probe = Probe::new(&self.includes);
        let defines = probe.preprocess("", self.directory())?;
        let macros = macros(&defines);

        // A macro with parameters that other macros use, such as DRM_IOWR, builds ioctl numbers but
        // is not an ioctl itself.
        let is_helper = |it: &Macro| {
            let call = format!("{}(", it.name);
            let is_used = || macros.iter().any(|other| other.body.contains(&call));
            it.parameters.is_some() && (it.name.starts_with("_IO") || is_used())
        };
        let mut question = format!("#undef _IOC\n#define _IOC(dir, type, nr, size) {MARK} size\n");
        for (index, it) in macros.iter().enumerate() {
            if it.body.contains("IO") && !it.body.contains('#') && !is_helper(it) {
                question += &format!("@{index} {}\n", it.call());
            }
        }
        let mut found: Vec<(CText, Option<String>)> = Vec::new();
        // The preprocessor breaks lines where it leaves or enters a system header's macro.
        let answer = probe.preprocess(&question, self.directory())?;
        let answer: String = answer
            .lines()
            .filter(|line| !line.starts_with('#'))
            .collect();
        for expansion in answer.split('@').skip(1) {
            if let Some((index, size)) = expansion.split_once(MARK)
                && let Ok(index) = index.trim_end_matches(['(', ' ']).parse::<u32>()
                && let Some(it) = macros.get(index as usize)
            {
                found.push((CText::new(it.call(), index + 1), sized_type(size)));
            }
        }

        // Some macros name a type that only the kernel defines, and do not compile. Each has its
        // own line number, so drop the one that the error cites and try again.
        let numbers = loop {
            let mut probe = Probe::new(&self.includes);
            found.iter().for_each(|(call, _)| probe.constant(call));
            match probe.run(self.directory()) {
                Ok(numbers) => break numbers,
                Err(fault) => {
                    let culprit = found
                        .iter()
                        .position(|(call, _)| Some(call.line) == fault.line);
                    found.remove(culprit.ok_or(fault)?);
                }
            }
        };
        let made = found.into_iter().filter_map(|(call, argument)| {
            let number = u32::try_from(numbers.constant(&call) & 0xffff_ffff).ok()?;
            Some(macros[call.line as usize - 1].command(number, false, argument))
        });
        let plain = |it: &Macro| Some(it.command(it.plain_number()?, true, None));
        Ok(made.chain(macros.iter().filter_map(plain)).collect())
    }

    /// The layout of a type, or `None` if the headers do not define it.
    pub fn layout(&self, name: &str) -> Option<Layout> {
        let name = CText::new(name, 1);
        let mut probe = Probe::new(&self.includes);
        probe.ctype(&name);
        let ty = probe.run(self.directory()).ok()?.ctype(&name);
        let mut fields = Vec::new();
        flatten(&ty, "", 0, &mut fields);
        Some(Layout {
            size: ty.size,
            fields,
        })
    }
}

/// Parses the output of `cc -E -dD`, leaving out the compiler's built-in macros.
fn macros(defines: &str) -> Vec<Macro<'_>> {
    let (mut macros, mut header, mut line) = (Vec::<Macro>::new(), "<", 0);
    for text in defines.lines() {
        if let Some((number, rest)) = text.strip_prefix("# ").and_then(|t| t.split_once(" \"")) {
            header = rest.split('"').next().unwrap_or_default();
            line = number.parse().unwrap_or(0);
            continue;
        }
        if let Some(name) = text.strip_prefix("#undef ") {
            macros.retain(|it| it.name != name);
        } else if let Some(define) = text.strip_prefix("#define ")
            && !header.starts_with('<')
        {
            let (head, body) = define.split_once(' ').unwrap_or((define, ""));
            let (name, parameters) = match head.split_once('(') {
                Some((name, ")")) => (name, Some(0)),
                Some((name, list)) => (name, Some(list.split(',').count())),
                None => (head, None),
            };
            macros.push(Macro {
                name,
                parameters,
                body,
                header,
                line,
            });
        }
        line += 1;
    }
    macros
}

/// Extracts `T` from `sizeof(T)` in any number of brackets.
fn sized_type(size: &str) -> Option<String> {
    let inside = size.trim_matches(['(', ')', ' ']).strip_prefix("sizeof")?;
    let words: Vec<_> = inside.trim_matches(['(', ' ']).split_whitespace().collect();
    Some(words.join(" ")).filter(|name| !name.contains(['(', ')']))
}

fn flatten(ty: &Type, path: &str, offset: u32, fields: &mut Vec<Field>) {
    let class = match &ty.kind {
        Kind::Record(members) => {
            for member in members {
                let path = match &member.name {
                    Some(name) if path.is_empty() => name.clone(),
                    Some(name) => format!("{path}.{name}"),
                    None => path.to_owned(),
                };
                flatten(&member.ty, &path, offset + member.offset, fields);
            }
            return;
        }
        Kind::Array { count: 0, .. } => Class::FlexibleArray,
        Kind::Array { element, count } if *count <= MAX_ELEMENTS && element.size > 1 => {
            for index in 0..*count {
                let offset = offset + index * element.size;
                flatten(element, &format!("{path}[{index}]"), offset, fields);
            }
            return;
        }
        Kind::Integer { .. } => Class::Integer,
        Kind::Pointer => Class::Pointer,
        Kind::Array { .. } | Kind::Other => Class::Other,
    };
    let path = if path.is_empty() { "self" } else { path }.to_owned();
    fields.push(Field {
        path,
        offset,
        size: ty.size,
        class,
    });
}
