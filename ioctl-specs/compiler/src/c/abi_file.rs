// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! The text form of what the C compiler has said about a spec's names. The shipped specs are built
//! from such files, so that they do not depend on the build machine's headers.
//!
//! ```text
//! absent NAME               an optional ioctl that the headers lack
//! constant NAME = VALUE
//! type NAME = TYPE
//!     OFFSET NAME TYPE      a member of the record above; `-` stands for no name
//! abi NAME                  what follows is for i386, where that differs from the ABI above
//! ```
//!
//! A `TYPE` is `signed`, `unsigned`, `pointer`, `record` or `other`, and then its size in bytes.
//! Before that may come `[COUNT]` for an array, and `varying` for a type whose size 32-bit programs
//! may see differently.

use std::fmt;
use std::iter::Peekable;
use std::rc::Rc;

use devfile_table::format::FOR_ARM64;

use crate::c::headers::Headers;
use crate::c::types::{Kind, Member, Type};
use crate::{Fault, Result};

const INDENT: &str = "    ";
const NO_NAME: &str = "-";

/// The names of [`Headers::i386`].
const I386_NAMES: [&str; 2] = ["i386", "i386-time64"];

impl fmt::Display for Headers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for name in &self.absent {
            writeln!(f, "absent {name}")?;
        }
        write_differences(f, self, &Headers::default())?;
        let mut above = self;
        for (headers, name) in self.i386.iter().zip(I386_NAMES) {
            writeln!(f, "abi {name}")?;
            write_differences(f, headers, above)?;
            above = headers;
        }
        Ok(())
    }
}

fn write_differences(f: &mut fmt::Formatter<'_>, own: &Headers, above: &Headers) -> fmt::Result {
    for (name, value) in &own.constants {
        match value {
            _ if above.constants.get(name) == Some(value) => {}
            ..0x100 => writeln!(f, "constant {name} = {value}")?,
            _ => writeln!(f, "constant {name} = {value:#x}")?,
        }
    }
    for (name, ty) in &own.types {
        if above.types.get(name) != Some(ty) {
            write!(f, "type {name} = ")?;
            write_type(f, ty, 1)?;
        }
    }
    Ok(())
}

/// Ends the current line with `ty`. A record's members follow, indented `depth` times.
fn write_type(f: &mut fmt::Formatter<'_>, ty: &Type, depth: usize) -> fmt::Result {
    if ty.varies_by_abi {
        write!(f, "varying ")?;
    }
    let (word, members) = match &ty.kind {
        Kind::Array { element, count } => {
            write!(f, "[{count}] ")?;
            return write_type(f, element, depth);
        }
        Kind::Integer { signed: true } => ("signed", &[][..]),
        Kind::Integer { signed: false } => ("unsigned", &[][..]),
        Kind::Pointer => ("pointer", &[][..]),
        Kind::Record(members) => ("record", &members[..]),
        Kind::Other => ("other", &[][..]),
    };
    writeln!(f, "{word} {}", ty.size)?;
    for Member { name, offset, ty } in members {
        let name = name.as_deref().unwrap_or(NO_NAME);
        write!(f, "{}{offset} {name} ", INDENT.repeat(depth))?;
        write_type(f, ty, depth + 1)?;
    }
    Ok(())
}

pub fn parse(text: &str) -> Result<Headers> {
    let lines = text.lines().zip(1..);
    let mut lines = lines.filter(|(line, _)| !line.starts_with('#')).peekable();
    // A test checks that the stored files are also what arm64's compiler and headers give.
    let mut headers = Headers {
        architectures: FOR_ARM64,
        ..Headers::default()
    };
    let (mut i386, mut names) = (Vec::<Headers>::new(), I386_NAMES.into_iter().peekable());
    while let Some((line, number)) = lines.next() {
        let current = i386.last_mut().unwrap_or(&mut headers);
        let begins = |name: &&str| line.strip_prefix("abi ") == Some(*name);
        if names.next_if(begins).is_some() {
            let next = current.clone();
            i386.push(next);
            continue;
        }
        parse_entry(line, &mut lines, current)
            .ok_or_else(|| Fault::at(number, "this entry is damaged"))?;
    }
    headers.i386 = i386;
    Ok(headers)
}

fn parse_entry<'a>(
    line: &str,
    lines: &mut Peekable<impl Iterator<Item = (&'a str, u32)>>,
    headers: &mut Headers,
) -> Option<()> {
    let (keyword, rest) = line.split_once(' ')?;
    match (keyword, rest.rsplit_once(" = ")) {
        ("absent", None) => headers.absent.push(rest.to_owned()),
        ("constant", Some((name, value))) => {
            let value = match value.strip_prefix("0x") {
                Some(digits) => i128::from_str_radix(digits, 16),
                None => value.parse(),
            };
            headers.constants.insert(name.to_owned(), value.ok()?);
        }
        ("type", Some((name, ty))) => {
            let ty = Rc::new(parse_type(ty, lines, 1)?);
            headers.types.insert(name.to_owned(), ty);
        }
        _ => return None,
    }
    Some(())
}

/// The inverse of [`write_type`].
fn parse_type<'a>(
    text: &str,
    lines: &mut Peekable<impl Iterator<Item = (&'a str, u32)>>,
    depth: usize,
) -> Option<Type> {
    let (word, rest) = text.split_once(' ')?;
    let kind = match word {
        "varying" => {
            return Some(Type {
                varies_by_abi: true,
                ..parse_type(rest, lines, depth)?
            });
        }
        "signed" => Kind::Integer { signed: true },
        "unsigned" => Kind::Integer { signed: false },
        "pointer" => Kind::Pointer,
        "other" => Kind::Other,
        "record" => {
            let (indent, mut members) = (INDENT.repeat(depth), Vec::new());
            while let Some((line, _)) = lines.next_if(|(line, _)| line.starts_with(&indent)) {
                let (offset, rest) = line[indent.len()..].split_once(' ')?;
                let (name, ty) = rest.split_once(' ')?;
                members.push(Member {
                    name: (name != NO_NAME).then(|| name.to_owned()),
                    offset: offset.parse().ok()?,
                    ty: Rc::new(parse_type(ty, lines, depth + 1)?),
                });
            }
            Kind::Record(members)
        }
        _ => {
            let count = word.strip_prefix('[')?.strip_suffix(']')?.parse().ok()?;
            let element = Rc::new(parse_type(rest, lines, depth)?);
            let size = element.size.checked_mul(count)?;
            return Some(Type::new(size, Kind::Array { element, count }));
        }
    };
    Some(Type::new(rest.parse().ok()?, kind))
}
