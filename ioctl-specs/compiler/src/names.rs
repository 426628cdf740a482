// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Compiles variants of one spec without running the C compiler again, as a fuzzer must.

use std::path::{Path, PathBuf};

use crate::ast::{Form, Need};
use crate::headers::Headers;
use crate::{Error, Fault, Spec, directory_of, link, parse};

/// What the headers say of the constants and types that one spec names.
pub struct Names {
    headers: Headers,
    path: PathBuf,
}

impl Names {
    /// Takes what [`compile`](crate::compile) takes.
    pub fn of(text: &str, path: &Path) -> Result<Names, Error> {
        let headers = parse::parse(text)
            .and_then(|mut file| Headers::query(&mut file, directory_of(path)))
            .map_err(|fault| fault.in_file(path))?;
        let path = path.to_owned();
        Ok(Names { headers, path })
    }

    /// Ignores the text's `include` lines. Any other name from C is an error.
    pub fn compile(&self, text: &str) -> Result<Spec, Error> {
        let stages = || {
            let mut file = parse::parse(text)?;
            let is_known = |need: &Need| self.headers.answers(need);
            file.ioctls
                .retain(|ioctl| ioctl.form != Form::Optional || ioctl.needs.iter().all(is_known));
            if let Some(Need::Constant(name) | Need::Type(name)) =
                file.needs().find(|need| !is_known(need))
            {
                let message = format!("{} is not among the known names", name.text);
                return Err(Fault::at(name.line, message));
            }
            link::link(&file, &self.headers)
        };
        stages().map_err(|fault| fault.in_file(&self.path))
    }
}
