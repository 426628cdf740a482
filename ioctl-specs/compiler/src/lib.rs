// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Compiles the text of a spec to a table.
//!
//! There are four stages. `parse` reads the text into an `ast`. `c` asks the C compiler for the
//! constants and types that the text names. `lower` checks each ioctl's rules and generates its
//! program. `emit` joins the programs into a table, and adds the metadata. It has `compat` derive
//! the conversions for i386 programs, from that ABI's answers to the same questions.

mod ast;
mod c;
mod compat;
mod emit;
pub mod input;
mod lower;
mod names;
mod parse;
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

/// An [`Error`] without the file's path, which is added on the way out of the crate.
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

/// Compiles a spec. `path` is the file name for error messages, and `include "FILE"` looks in its
/// directory.
pub fn compile(text: &str, path: &Path) -> Result<Spec, Error> {
    let stages = || {
        let mut file = parse::parse(text)?;
        check_lengths(&file)?;
        let headers = c::headers::Headers::query(&mut file, directory_of(path))?;
        emit::emit(&file, &headers)
    };
    stages().map_err(|fault| fault.in_file(path))
}

/// Rejects overlong lists before the C compiler runs, because it is slow on them.
fn check_lengths(file: &ast::File) -> Result<()> {
    // A table has no room for more ioctls, and a node's identity has none for more attributes.
    let lists = [
        ("ioctls", file.ioctls.len(), 4096),
        ("`on` lines", file.model.rules.len(), 4096),
        ("`queries` names", file.queries.len(), 4096),
        ("`match` lines", file.matchers.len(), 4096),
        ("`include` lines", file.includes.len(), 256),
        ("attributes", file.attributes.len(), 256),
        ("settings", file.settings.len(), 32),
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
