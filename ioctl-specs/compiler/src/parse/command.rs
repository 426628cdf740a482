// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Parses the declarations of commands: writes whose data is walked as an ioctl's argument is.

use devfile_table::{COMMANDS, DIR_IN};

use super::Parser;
use crate::ast::*;
use crate::c::headers::PART_SEPARATOR;
use crate::{Result, bail};

impl Parser<'_> {
    pub fn command_header(&mut self) -> Result<()> {
        let header = self.c_type()?;
        let line = header.line;
        if self.file.command_header.replace(header).is_some() {
            bail!(
                line,
                "all commands have one header: remove one `commands` line"
            );
        }
        self.file.flags |= COMMANDS;
        Ok(())
    }

    pub fn command(&mut self) -> Result<()> {
        let line = self.cursor.line;
        let Some(header) = self.file.command_header.clone() else {
            bail!(
                line,
                "commands need a header: put `commands TYPE` above this line"
            );
        };
        let numbers = self.numbers()?;
        let argument = match self.cursor.eat("refuse") {
            true => Argument::Refused(self.refusal()?),
            false => Argument::Pointer(self.command_data(header)?),
        };
        self.add_ioctls(numbers, argument, Form::Command)
    }

    fn command_data(&mut self, header: CText) -> Result<Target> {
        let line = self.cursor.line;
        let mut parts = vec![header.text.clone(), self.c_type()?.text];
        while self.cursor.eat_with_newlines("+") {
            parts.push(self.c_type()?.text);
        }
        let element = CText::new(parts.join(PART_SEPARATOR), line);
        self.c_names
            .extend([header, element.clone()].map(CName::Type));
        let modifiers = Modifiers {
            any_size: self.cursor.eat("any_size"),
            // Unlike an ioctl's number, a command's number encodes no size or direction to check.
            misdeclared: true,
            no_compat: true,
            ..Modifiers::default()
        };
        let target = Target::single(DIR_IN, element, self.optional_block()?);
        Ok(Target {
            modifiers,
            ..target
        })
    }
}
