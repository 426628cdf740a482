// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Compiles the text of a spec to a table.
//!
//! `parse` reads the text, `headers` asks the C compiler about the names in it,
//! `lower` checks each ioctl and makes its program, and `link` joins them.

mod ast;
mod ctype;
mod cursor;
mod dwarf;
mod headers;
pub mod input;
mod link;
mod link_model;
mod lower;
mod names;
mod parse;
mod parse_command;
mod parse_expr;
mod parse_model;
mod parse_rule;
pub mod survey;

use std::fmt;
use std::path::{Path, PathBuf};

pub use devfile_table::Spec;
pub use names::Names;

/// Shown as one line: `FILE:LINE: what is wrong: how to fix it`.
#[derive(Debug)]
pub struct Error {
    pub path: PathBuf,
    pub line: Option<u32>,
    pub message: String,
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.path.display())?;
        if let Some(line) = self.line {
            write!(f, ":{line}")?;
        }
        write!(f, ": {}", self.message)
    }
}

impl std::error::Error for Error {}

/// An [`Error`] that does not know its file yet.
struct Fault {
    line: Option<u32>,
    message: String,
}

type Result<T, E = Fault> = std::result::Result<T, E>;

impl Fault {
    fn at(line: u32, message: impl Into<String>) -> Fault {
        Fault {
            line: Some(line),
            message: message.into(),
        }
    }

    fn general(message: impl Into<String>) -> Fault {
        Fault {
            line: None,
            message: message.into(),
        }
    }

    fn in_file(self, path: &Path) -> Error {
        Error {
            path: path.to_owned(),
            line: self.line,
            message: self.message,
        }
    }
}

macro_rules! bail {
    ($line:expr, $($format:tt)+) => {
        return Err($crate::Fault::at($line, format!($($format)+)))
    };
}
use bail;

/// `path` names the text in errors, and is where `include "FILE"` starts from.
pub fn compile(text: &str, path: &Path) -> Result<Spec, Error> {
    let stages = || {
        let mut file = parse::parse(text)?;
        check_lengths(&file)?;
        let headers = headers::Headers::query(&mut file, directory_of(path))?;
        link::link(&file, &headers)
    };
    stages().map_err(|fault| fault.in_file(path))
}

/// Comes before the C compiler, which is slow on long lists.
fn check_lengths(file: &ast::File) -> Result<()> {
    // No table has room for more ioctls, and no identity for more attributes.
    let lists = [
        ("ioctls", file.ioctls.len(), 4096),
        ("`on` lines", file.model.rules.len(), 4096),
        ("`queries` names", file.queries.len(), 4096),
        ("`match` lines", file.matchers.len(), 4096),
        ("`include` lines", file.includes.len(), 256),
        ("attributes", file.attributes.len(), 256),
        ("`related` patterns", file.related.len(), 256),
    ];
    match lists.into_iter().find(|(_, count, max)| count > max) {
        Some((what, count, max)) => Err(Fault::general(format!(
            "it has {count} {what}: give at most {max}"
        ))),
        None => Ok(()),
    }
}

fn directory_of(path: &Path) -> &Path {
    let directory = path.parent().filter(|parent| *parent != Path::new(""));
    directory.unwrap_or(Path::new("."))
}
