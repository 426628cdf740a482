// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Compiles a spec with answers that the C compiler gave earlier. The shipped specs are built from
//! stored answers, and the fuzzer compiles many variants of one spec with a single set.

use std::fmt;
use std::path::{Path, PathBuf};

use crate::ast::CName;
use crate::c::abi_file;
use crate::c::headers::Headers;
use crate::{Error, Fault, Spec, directory_of, emit, parse};

/// The values of the constants, and the layouts of the types, that one spec names.
pub struct Names {
    headers: Headers,
    path: PathBuf,
}

impl Names {
    /// Asks the C compiler about the spec's names. The arguments are as for
    /// [`compile`](crate::compile).
    pub fn of(text: &str, path: &Path) -> Result<Names, Error> {
        let headers = parse::parse(text)
            .and_then(|mut file| Headers::query(&mut file, directory_of(path)))
            .map_err(|fault| fault.in_file(path))?;
        let path = path.to_owned();
        Ok(Names { headers, path })
    }

    /// Reads the text that `to_string` gave for the spec at `path`.
    pub fn parse(text: &str, path: &Path) -> Result<Names, Error> {
        let headers = abi_file::parse(text).map_err(|it| it.in_file(&Self::file_of(path)))?;
        let path = path.to_owned();
        Ok(Names { headers, path })
    }

    /// Where the names of the shipped spec at `path` are stored.
    pub fn file_of(path: &Path) -> PathBuf {
        let name = path.file_name().unwrap_or_default();
        let file = directory_of(path).join("abi").join(name);
        file.with_extension("abi")
    }

    /// Compiles the spec or a variant, ignoring its `include` lines. A constant or type that the
    /// original spec did not name is an error.
    pub fn compile(&self, text: &str) -> Result<Spec, Error> {
        let stages = || {
            let mut file = parse::parse(text)?;
            file.leave_out(&self.headers.absent);
            if let Some(CName::Constant(name) | CName::Type(name)) =
                file.c_names().find(|c_name| !self.headers.contains(c_name))
            {
                let message = format!("{} is not among the known names", name.text);
                return Err(Fault::at(name.line, message));
            }
            emit::emit(&file, &self.headers)
        };
        stages().map_err(|fault| fault.in_file(&self.path))
    }
}

impl fmt::Display for Names {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.headers.fmt(f)
    }
}
