// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Evaluates IR expressions to symbolic values.

use super::memory::Storage;
use super::{Executor, Result, Value};
use crate::ir::{Expr, ExprKind, Name, Type};
use crate::logic::{Cond, NEVER, Node};

impl Executor<'_, '_> {
    pub(super) fn condition(&mut self, expr: &Expr) -> Result<Cond> {
        Ok(match &expr.kind {
            ExprKind::Not(inner) => {
                let holds = self.condition(inner)?;
                self.logic.conds.not(holds)
            }
            ExprKind::Less(operands) => {
                let (a, b) = (self.evaluate(&operands[0])?, self.evaluate(&operands[1])?);
                self.compare(&a, &b, |executor, a, b| executor.logic.less(a, b))
            }
            ExprKind::Equal(operands, location) => {
                let (a, b) = (self.evaluate(&operands[0])?, self.evaluate(&operands[1])?);
                self.move_to(location);
                self.compare(&a, &b, |executor, a, b| executor.equal(a, b, executor.path))
            }
            _ => {
                let value = self.evaluate(expr)?;
                self.truth(&value)
            }
        })
    }

    pub(super) fn evaluate(&mut self, expr: &Expr) -> Result<Value> {
        let ty = &expr.ty;
        Ok(match &expr.kind {
            _ if self.path == NEVER => Value::default(),
            ExprKind::Const(value) => self.number(*value),
            ExprKind::Unknown => self.unknown(ty),
            ExprKind::Local(local) => {
                let known = self.frame.locals.get(local).copied();
                let object = known.unwrap_or_else(|| self.new_object(Storage::Stack));
                self.frame.locals.insert(*local, object);
                self.address_of(object)
            }
            ExprKind::Global(name) => self.global(name)?,
            ExprKind::Function(name) => {
                self.logic.terms.intern(Node::Function(name.clone())).into()
            }
            ExprKind::Member {
                base,
                record,
                offset,
            } => {
                let base = self.evaluate(base)?;
                self.view(&base, record);
                self.offset_by(&base, *offset)
            }
            ExprKind::Bounded(address, size) => {
                let address = self.evaluate(address)?;
                self.bound(&address, *size)
            }
            ExprKind::Load(address, member) => self.fetch(address, member.as_ref(), ty)?,
            ExprKind::Store(operands) => {
                let (value, address) = (self.evaluate(&operands[1])?, self.evaluate(&operands[0])?);
                self.store(&address, &value, ty)?;
                value
            }
            ExprKind::Update {
                address,
                op,
                operand,
                postfix,
            } => {
                let (operand, address) = (self.evaluate(operand)?, self.evaluate(address)?);
                let old = self.load(&address, ty.int())?;
                let new = self.calculate(*op, &old, &operand, ty.int());
                self.store(&address, &new, ty)?;
                if *postfix { old } else { new }
            }
            ExprKind::Cast(inner) if !matches!(ty, Type::Bool) => self.cast(inner, ty)?,
            ExprKind::Cast(inner) => {
                let holds = self.condition(inner)?;
                self.boolean(holds)
            }
            ExprKind::Not(_) | ExprKind::Less(_) | ExprKind::Equal(..) => {
                let holds = self.condition(expr)?;
                self.boolean(holds)
            }
            ExprKind::Binary(op, operands) => {
                let (a, b) = (self.evaluate(&operands[0])?, self.evaluate(&operands[1])?);
                self.calculate(*op, &a, &b, ty.int())
            }
            ExprKind::Choose(operands) => self.choose(operands, ty)?,
            ExprKind::Call {
                callee,
                arguments,
                named,
                location,
            } => self.call(callee, arguments, *named, location, ty)?,
            ExprKind::Block(code, value) => {
                self.execute(code)?;
                self.evaluate(value)?
            }
            ExprKind::Assembly {
                outputs,
                inputs,
                location,
            } => {
                self.move_to(location);
                self.assembly(outputs, inputs)?;
                self.number(0)
            }
            ExprKind::Unsupported(what, location) => {
                self.move_to(location);
                let reason = format!("the analyser cannot read {what}");
                self.findings
                    .opaque_calls
                    .insert(format!("{}: {reason}", self.location));
                return self.fail(reason);
            }
        })
    }

    fn fetch(&mut self, address: &Expr, member: Option<&Name>, ty: &Type) -> Result<Value> {
        let address = self.evaluate(address)?;
        if let Some(targets) = member.and_then(|member| self.program.hints.calls.get(&**member)) {
            let mut terms = Vec::new();
            for target in targets {
                let Some(name) = self.program.named(target, &self.location.file) else {
                    return self.fail(format!(
                        "a hint names {target}, which was not found: add a `source` hint"
                    ));
                };
                terms.push(self.logic.terms.intern(Node::Function(name)));
            }
            return Ok(match terms[..] {
                [] => self.number(0),
                _ => self.any_of(&terms),
            });
        }
        if let Some(Type::Record(record)) = ty.target()
            && let Some(name) = self.program.driver_structs.get(&record.name).cloned()
        {
            return self.global(&name);
        }
        self.load(&address, ty.int())
    }

    fn cast(&mut self, inner: &Expr, ty: &Type) -> Result<Value> {
        let value = self.evaluate(inner)?;
        if ty.is_pointer() {
            for target in [ty.target(), inner.ty.target()].into_iter().flatten() {
                self.view(&value, target);
            }
        }
        let (from, to) = (inner.ty.int(), ty.int());
        if to.size < from.size {
            self.note_use(&value);
        }
        if from == to {
            return Ok(value);
        }
        Ok(self.map(&value, |terms, term| terms.convert(term, from, to)))
    }

    fn choose(&mut self, [condition, then, otherwise]: &[Expr; 3], ty: &Type) -> Result<Value> {
        let holds = self.condition(condition)?;
        let paths = self.logic.conds.split(self.path, holds);
        let (mut result, mut after) = (Value::default(), NEVER);
        for (path, arm) in paths.into_iter().zip([then, otherwise]) {
            self.path = path;
            let value = self.evaluate(arm)?;
            self.merge(&mut result, &value, self.path);
            after = self.logic.conds.or(after, self.path);
        }
        self.path = after;
        Ok(self.simplify(result, ty.int()))
    }

    fn assembly(&mut self, outputs: &[Expr], inputs: &[Expr]) -> Result<()> {
        for input in inputs {
            let value = self.evaluate(input)?;
            self.note_use(&value);
            if input.ty.is_pointer() && value.terms().any(|term| self.caller_base(term).is_some()) {
                return self.fail("a pointer of the caller's goes to assembly code");
            }
        }
        for output in outputs {
            if let ExprKind::Load(address, _) = &output.kind {
                let (address, value) = (self.evaluate(address)?, self.unknown(&output.ty));
                self.store(&address, &value, &output.ty)?;
            }
        }
        Ok(())
    }
}
