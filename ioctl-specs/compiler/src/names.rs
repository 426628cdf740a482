// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Compiles many variants of one spec with a single run of the C compiler, which the fuzzer needs
//! for speed.

use std::path::{Path, PathBuf};

use crate::ast::{CName, Form};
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

    /// Compiles a variant, ignoring its `include` lines. A constant or type that the original spec
    /// did not name is an error.
    pub fn compile(&self, text: &str) -> Result<Spec, Error> {
        let stages = || {
            let mut file = parse::parse(text)?;
            let is_known = |c_name: &CName| self.headers.contains(c_name);
            file.ioctls
                .retain(|ioctl| ioctl.form != Form::Optional || ioctl.c_names.iter().all(is_known));
            if let Some(CName::Constant(name) | CName::Type(name)) =
                file.c_names().find(|c_name| !is_known(c_name))
            {
                let message = format!("{} is not among the known names", name.text);
                return Err(Fault::at(name.line, message));
            }
            emit::emit(&file, &self.headers)
        };
        stages().map_err(|fault| fault.in_file(&self.path))
    }
}
