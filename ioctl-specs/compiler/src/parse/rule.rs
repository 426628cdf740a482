// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Parses blocks, and the rules in them.

use devfile_table::format::{Escape, NAME_SIZE, is_name};
use devfile_table::{DIR_IN, DIR_OUT};

use super::Parser;
use crate::ast::*;
use crate::{Result, bail};

/// Bounds the expansion of `use`. A chain of rules that each use the previous one twice would
/// otherwise grow exponentially.
const MAX_STATEMENTS: u32 = 1 << 15;

impl Parser<'_> {
    pub fn target(&mut self, expected: &str) -> Result<Target> {
        let dir = match self.cursor.peek_word() {
            "in" => DIR_IN,
            "out" => DIR_OUT,
            "inout" => DIR_IN | DIR_OUT,
            _ => return self.cursor.expected(expected),
        };
        self.cursor.word("a direction")?;
        let element = self.c_type()?;
        let mut count = None;
        if self.cursor.eat("[") {
            count = Some(self.expr()?);
            self.cursor.expect("]")?;
        }

        let mut modifiers = Modifiers::default();
        loop {
            *match self.cursor.peek_word() {
                "" | "kept" | "pinned" | "after" => break,
                "always" => &mut modifiers.always,
                "up_to_result" => &mut modifiers.up_to_result,
                "any_size" => &mut modifiers.any_size,
                "misdeclared" => &mut modifiers.misdeclared,
                "no_compat" => &mut modifiers.no_compat,
                _ => {
                    return self.cursor.expected(
                        "`always`, `up_to_result`, `any_size`, `misdeclared` or `no_compat`",
                    );
                }
            } = true;
            self.cursor.word("a modifier")?;
        }
        Ok(Target {
            dir,
            element,
            count,
            modifiers,
            block: self.optional_block()?,
        })
    }

    pub fn optional_block(&mut self) -> Result<Vec<Statement>> {
        match self.cursor.sees("{") {
            true => self.block(),
            false => Ok(Vec::new()),
        }
    }

    pub fn block(&mut self) -> Result<Vec<Statement>> {
        let line = self.cursor.line;
        self.cursor.expect("{")?;
        self.cursor.skip_lines();
        let mut block = Vec::new();
        while !self.cursor.eat("}") {
            if self.cursor.at_end() || (self.cursor.peek_word() == "ioctl" && !self.sees_rule()) {
                bail!(line, "this `{{` is never closed: add a `}}`");
            }
            self.nested(|parser| parser.statement(&mut block))?;
            if !self.cursor.sees("}") {
                self.cursor.expect_line_end()?;
            }
        }
        Ok(block)
    }

    /// Whether `WORD:` or `WORD =` comes next. That tells a field named `use` or `each` from the keyword.
    fn sees_rule(&self) -> bool {
        let mut ahead = self.cursor.clone();
        ahead.word("a field").is_ok() && (ahead.sees(":") || ahead.sees("="))
    }

    fn statement(&mut self, block: &mut Vec<Statement>) -> Result<()> {
        let line = self.cursor.line;
        self.statements += 1;
        if self.sees_rule() {
            block.push(self.field_rule()?);
        } else if self.cursor.eat("use") {
            let name = self.cursor.word("the name of some rules")?;
            let Some(rules) = self.rules.get_mut(name) else {
                bail!(
                    line,
                    "there are no rules `{name}`: put `rules {name} {{ ... }}` above this line"
                );
            };
            rules.used = true;
            self.statements += rules.statements;
            if self.statements > MAX_STATEMENTS {
                bail!(
                    line,
                    "with this `use`, the spec has over {MAX_STATEMENTS} rules: simplify it"
                );
            }
            block.extend_from_slice(&rules.block);
            self.c_names.extend_from_slice(&rules.c_names);
        } else if self.cursor.eat("refuse") {
            let refusal = self.refusal()?;
            block.push(self.with_condition(refusal)?);
        } else if self.cursor.eat("escape") {
            block.push(Statement::Escape(line, self.escape()?));
        } else if self.cursor.eat("look_up") {
            block.push(Statement::LookUp(self.look_up()?));
        } else if self.cursor.eat("if") {
            block.push(self.conditional()?);
        } else if self.cursor.eat("each") {
            block.push(Statement::Each(self.field()?, self.block()?));
        } else if self.cursor.eat("let") {
            let name = self.new_name()?;
            self.cursor.expect("=")?;
            block.push(Statement::Let(name, self.expr()?));
        } else if let Some(action) = self.action()? {
            block.push(Statement::Action(line, action));
        } else {
            block.push(self.field_rule()?);
        }
        Ok(())
    }

    fn escape(&mut self) -> Result<Escape> {
        if self.cursor.eat("drm_properties") {
            Ok(Escape::DrmProperties)
        } else if self.cursor.eat("v4l2_payloads") {
            Ok(Escape::V4l2Payloads)
        } else if self.cursor.eat("uverbs_rxe") {
            Ok(Escape::UverbsRxe)
        } else {
            self.cursor
                .expected("`drm_properties`, `uverbs_rxe` or `v4l2_payloads`")
        }
    }

    fn look_up(&mut self) -> Result<LookUp> {
        let (variable, key) = self.assignment()?;
        self.cursor.expect("with")?;
        let name = self.cursor.word("the name of an ioctl")?;
        Ok(LookUp {
            variable,
            key,
            ioctl: self.constant(name.to_owned()),
        })
    }

    /// Parses `VARIABLE = EXPR`.
    fn assignment(&mut self) -> Result<(u32, Expr)> {
        let line = self.cursor.line;
        let name = self.cursor.word("a variable")?;
        let Some(index) = self.file.variable(name) else {
            bail!(
                line,
                "there is no variable `{name}`: put `variable {name}` above this line"
            );
        };
        self.cursor.expect("=")?;
        Ok((index, self.expr()?))
    }

    /// Parses the optional `if` that follows a refusal.
    pub fn with_condition(&mut self, refusal: Refusal) -> Result<Statement> {
        let refuse = Statement::Refuse(refusal);
        Ok(match self.cursor.eat_with_newlines("if") {
            true => Statement::If(self.expr()?, vec![refuse], Vec::new()),
            false => refuse,
        })
    }

    fn field_rule(&mut self) -> Result<Statement> {
        let field = self.field()?;
        if self.cursor.eat_with_newlines("=") {
            return Ok(Statement::Assign(field, self.expr()?));
        }
        self.cursor.expect(":")?;
        let line = field.line;
        Ok(if self.cursor.eat("opaque") {
            Statement::Opaque(field)
        } else if self.cursor.eat("active") {
            Statement::Active(field)
        } else if self.cursor.eat("fd") {
            Statement::Reference(field, self.descriptor()?)
        } else if self.cursor.eat("recall") {
            Statement::Action(line, Action::Recall(field, Some(self.whole_key()?)))
        } else if self.cursor.eat("clear") {
            Statement::Action(line, Action::Recall(field, None))
        } else if self.cursor.eat("number") {
            Statement::Renumber(field)
        } else if self.cursor.eat("device") {
            Statement::Action(line, Action::Device(field))
        } else if self.cursor.eat("seconds") {
            Statement::Action(line, Action::Seconds(field, self.expr()?))
        } else if self.cursor.eat("time") {
            Statement::Action(line, Action::Timestamp(field, self.expr()?))
        } else {
            let target =
                self.target("`in`, `out`, `inout`, `opaque`, `fd`, `recall`, `clear`, `number`, `device`, `seconds` or `time`")?;
            if self.cursor.eat("pinned") {
                return Ok(Statement::Reference(field, Reference::Kept(target, None)));
            }
            if !self.cursor.eat("kept") {
                return Ok(Statement::Follow(field, target));
            }
            self.cursor.expect("as")?;
            Statement::Reference(field, Reference::Kept(target, Some(self.whole_key()?)))
        })
    }

    fn descriptor(&mut self) -> Result<Reference> {
        if self.cursor.eat("in") {
            let key = self.cursor.eat("as").then(|| self.whole_key());
            return Ok(Reference::DescriptorIn(key.transpose()?));
        }
        if !self.cursor.eat("out") {
            return self.cursor.expected("`in` or `out`");
        }
        let line = self.cursor.line;
        let name = self.cursor.word("the name of the new file's spec")?;
        let kinds = &mut self.file.kinds;
        let known = kinds.iter().position(|kind| kind == name);
        let kind = known.unwrap_or_else(|| {
            kinds.push(name.to_owned());
            kinds.len() - 1
        });
        match u16::try_from(kind) {
            Ok(kind) if is_name(name) => Ok(Reference::DescriptorOut(kind)),
            _ => bail!(
                line,
                "no spec can be named `{name}`: use under {NAME_SIZE} characters"
            ),
        }
    }

    fn action(&mut self) -> Result<Option<Action>> {
        Ok(Some(if self.cursor.eat("sync") {
            let len = self.expr()?;
            self.cursor.expect("of")?;
            Action::Sync(len, self.whole_key()?)
        } else if self.cursor.eat("keep") {
            self.cursor.expect("as")?;
            Action::Adopt(self.whole_key()?)
        } else if self.cursor.eat("forget") {
            let first = self.key_parts()?;
            let mut last = first.clone();
            if self.cursor.eat_with_newlines("..") {
                last.pop();
                last.push(self.expr()?);
            }
            self.cursor.expect(")")?;
            Action::Forget(first, last)
        } else if self.cursor.eat("set") {
            let (variable, value) = self.assignment()?;
            Action::Set(variable, value)
        } else if self.cursor.eat("remember") {
            let (variable, key) = self.assignment()?;
            Action::Remember(variable, key)
        } else {
            return Ok(None);
        }))
    }

    fn whole_key(&mut self) -> Result<Key> {
        let key = self.key_parts()?;
        self.cursor.expect(")")?;
        Ok(key)
    }

    /// Parses a key up to its closing bracket, which is left for the caller.
    fn key_parts(&mut self) -> Result<Key> {
        self.cursor.expect("(")?;
        let key = self.list(Self::expr)?;
        if key.len() > KEY_BITS.len() {
            let max = KEY_BITS.len();
            bail!(
                self.cursor.line,
                "a key has at most {max} parts: pack two into one"
            );
        }
        Ok(key)
    }

    fn conditional(&mut self) -> Result<Statement> {
        let (condition, then) = (self.expr()?, self.block()?);
        let otherwise = if !self.cursor.eat("else") {
            Vec::new()
        } else if self.cursor.eat("if") {
            vec![self.nested(Self::conditional)?]
        } else {
            self.block()?
        };
        Ok(Statement::If(condition, then, otherwise))
    }
}
