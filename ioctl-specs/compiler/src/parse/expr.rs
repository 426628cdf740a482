// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Parses expressions, and reduces them to the few forms that a table has.

use devfile_table::format::Op;

use super::Parser;
use crate::ast::{CText, Expr, Field, PathStep};
use crate::{Result, bail};

/// The binary operators, from lowest precedence to highest. Unlike in C, `flags & X == Y` means
/// `(flags & X) == Y`.
const LEVELS: [&[&str]; 8] = [
    &["||"],
    &["&&"],
    &["==", "!=", "<=", ">=", "<", ">", "in"],
    &["|"],
    &["&"],
    &["<<", ">>"],
    &["+", "-"],
    &["*", "/", "%"],
];

/// The limit for one expression. Each operand can deepen the tree, which later stages traverse by
/// recursion.
const MAX_OPERANDS: u32 = 256;

/// Tells a constant from a field by its case, because the headers have not been read yet.
pub fn is_constant(word: &str) -> bool {
    word.contains(|c: char| c.is_ascii_uppercase())
        && !word.contains(|c: char| c.is_ascii_lowercase())
}

fn combine(operator: &str, left: Expr, right: Expr) -> Expr {
    let (left, right) = (Box::new(left), Box::new(right));
    let not = |expr| Expr::Not(Box::new(expr));
    let op = match operator {
        "||" => return Expr::Or(left, right),
        "&&" => return Expr::And(left, right),
        "%" => return Expr::Remainder(left, right),
        "!=" => return not(Expr::Binary(Op::Equal, left, right)),
        "<=" => return not(Expr::Binary(Op::Less, right, left)),
        ">=" => return not(Expr::Binary(Op::Less, left, right)),
        ">" => return Expr::Binary(Op::Less, right, left),
        "==" => Op::Equal,
        "<" => Op::Less,
        "|" => Op::Or,
        "&" => Op::And,
        "<<" => Op::ShiftLeft,
        ">>" => Op::ShiftRight,
        "+" => Op::Add,
        "-" => Op::Sub,
        "*" => Op::Mul,
        "/" => Op::Div,
        _ => unreachable!("`{operator}` is not in LEVELS"),
    };
    Expr::Binary(op, left, right)
}

impl Parser<'_> {
    pub fn expr(&mut self) -> Result<Expr> {
        self.operands = 0;
        self.inner_expr()
    }

    fn inner_expr(&mut self) -> Result<Expr> {
        self.nested(|parser| parser.level(0))
    }

    fn level(&mut self, level: usize) -> Result<Expr> {
        let Some(operators) = LEVELS.get(level) else {
            return self.operand();
        };
        let before = self.operands;
        let mut left = self.level(level + 1)?;
        while let Some(operator) = self.operator(operators) {
            left = match operator {
                "in" => self.one_of(&left, self.operands - before)?,
                _ => combine(operator, left, self.level(level + 1)?),
            };
        }
        Ok(left)
    }

    fn operator(&mut self, operators: &[&'static str]) -> Option<&'static str> {
        operators.iter().copied().find(|operator| {
            // Do not take the first half of `&&` for `&`, and likewise for `||`, `<<` and `>>`.
            !self.cursor.sees(&operator.repeat(2)) && self.cursor.eat_with_newlines(operator)
        })
    }

    /// Expands `value in (A, B)` to `value == A || value == B`. Each copy of `value` counts its
    /// `operands` against the limit again.
    fn one_of(&mut self, value: &Expr, operands: u32) -> Result<Expr> {
        self.cursor.expect("(")?;
        self.cursor.skip_lines();
        let mut any = combine("==", value.clone(), self.inner_expr()?);
        while self.cursor.eat_with_newlines(",") {
            self.operands += operands - 1;
            any = combine("||", any, combine("==", value.clone(), self.inner_expr()?));
        }
        self.cursor.skip_lines();
        self.cursor.expect(")")?;
        Ok(any)
    }

    fn operand(&mut self) -> Result<Expr> {
        self.operands += 1;
        if self.operands > MAX_OPERANDS {
            bail!(
                self.cursor.line,
                "the expression is too long: use at most {MAX_OPERANDS} operands"
            );
        }
        let word = self.cursor.peek_word();
        let mut after_word = self.cursor.clone();
        if self.cursor.eat("!") {
            Ok(Expr::Not(Box::new(self.nested(Self::operand)?)))
        } else if self.cursor.eat("-") {
            let Ok(magnitude) = i64::try_from(self.cursor.number()?) else {
                bail!(
                    self.cursor.line,
                    "the number is too far below 0: use at most 63 bits"
                );
            };
            Ok(Expr::Literal((-magnitude).into()))
        } else if self.cursor.eat_with_newlines("(") {
            let inner = self.inner_expr()?;
            self.cursor.expect(")")?;
            Ok(inner)
        } else if word.starts_with(|c: char| c.is_ascii_digit()) {
            Ok(Expr::Literal(self.cursor.number()?.into()))
        } else if word.is_empty() && !self.cursor.sees(".") {
            self.cursor.expected("a field, a constant or a number")
        } else if !word.is_empty() && after_word.eat(word) && after_word.eat("(") {
            self.cursor = after_word;
            let call = self.call(word)?;
            self.cursor.expect(")")?;
            Ok(call)
        } else if is_constant(word) {
            self.cursor.expect(word)?;
            Ok(Expr::Constant(self.constant(word.to_owned())))
        } else {
            Ok(Expr::Field(self.field()?))
        }
    }

    fn call(&mut self, function: &str) -> Result<Expr> {
        Ok(match function {
            "null" => Expr::Null(self.field()?),
            "negative" => Expr::Negative(self.field()?),
            "position" => Expr::Position(self.cursor.line),
            "sizeof" => {
                let name = self.c_type()?;
                Expr::Constant(self.constant(format!("sizeof({})", name.text)))
            }
            "min" | "max" => {
                let op = if function == "min" { Op::Min } else { Op::Max };
                let left = self.inner_expr()?;
                self.cursor.expect(",")?;
                Expr::Binary(op, Box::new(left), Box::new(self.inner_expr()?))
            }
            "ask" => {
                let ioctl = CText::new(self.cursor.word("an ioctl")?, self.cursor.line);
                self.cursor.expect(",")?;
                let given = self.field()?;
                self.cursor.expect(",")?;
                Expr::Ask(ioctl, given, self.field()?)
            }
            "sum" => {
                let pointer = self.field()?;
                self.file.summed.insert(pointer.path.clone());
                let term = self.cursor.eat(",").then(|| self.inner_expr());
                Expr::Sum(pointer, term.transpose()?.map(Box::new))
            }
            _ => bail!(
                self.cursor.line,
                "there is no function `{function}`: use `ask`, `max`, `min`, `negative`, `null`, `position`, `sizeof` or `sum`"
            ),
        })
    }

    /// A leading dot marks a field whose name looks like a constant.
    pub fn field(&mut self) -> Result<Field> {
        let line = self.cursor.line;
        self.cursor.eat(".");
        let mut path = vec![PathStep::Member(self.cursor.word("a field")?.to_owned())];
        loop {
            if !self.cursor.sees("..") && self.cursor.eat(".") {
                path.push(PathStep::Member(self.cursor.word("a field")?.to_owned()));
            } else if self.cursor.eat("[") {
                path.push(PathStep::Index(
                    self.cursor.number()?.try_into().unwrap_or(u32::MAX),
                ));
                self.cursor.expect("]")?;
            } else {
                return Ok(Field { path, line });
            }
        }
    }
}
