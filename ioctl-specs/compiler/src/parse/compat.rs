// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Parses `compat` lines, which complete the conversion of i386 programs' calls.

use super::Parser;
use crate::ast::{Argument, CompatRules, Form};
use crate::{Result, bail};

impl Parser<'_> {
    pub(super) fn compat(&mut self) -> Result<()> {
        if self.cursor.eat("variable") {
            return self.variable(|file| &mut file.compat_variables);
        }
        let line = self.cursor.line;
        let names = self.list(|parser| parser.cursor.word("an ioctl").map(str::to_owned))?;
        let rules = CompatRules {
            line,
            before: self.optional_block()?,
            after: self.after()?,
        };
        for name in names {
            let mut ioctls = self.file.ioctls.iter_mut();
            let found = ioctls.find(|it| it.number.name.text == name && it.form != Form::Command);
            let Some(ioctl) = found.filter(|it| matches!(it.argument, Argument::Pointer(_))) else {
                bail!(
                    line,
                    "no ioctl {name} with a pointer argument stands above this line: put it there"
                );
            };
            if ioctl.compat.replace(rules.clone()).is_some() {
                bail!(line, "{name} has a `compat` line already: join the two");
            }
            ioctl.c_names.extend_from_slice(&self.c_names);
        }
        Ok(())
    }
}
