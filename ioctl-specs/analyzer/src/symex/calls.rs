// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Decides which calls to analyse by inlining them, and executes those.

use std::rc::Rc;

use super::escape::Taint;
use super::memory::Storage;
use super::{Executor, Frame, Result, Value};
use crate::ir::{Expr, ExprKind, Function, Int, Location, Name, Type, short};
use crate::logic::{NEVER, Node, on};

const MAX_DEPTH: usize = 40;
/// How many calls deep to follow values that may be descriptors but cannot be addresses.
const MAX_NARROW_DEPTH: usize = 6;

pub struct Argument<'e> {
    pub value: Value,
    pub ty: &'e Type,
}

impl Executor<'_, '_> {
    pub(super) fn call(
        &mut self,
        callee: &Expr,
        arguments: &[Expr],
        named: usize,
        location: &Location,
        ty: &Type,
    ) -> Result<Value> {
        let in_loop_test = std::mem::take(&mut self.in_loop_test);
        let targets = self.evaluate(callee)?;
        let mut values = Vec::new();
        for argument in arguments {
            values.push(Argument {
                value: self.evaluate(argument)?,
                ty: &argument.ty,
            });
        }
        let is_named = |expr: &Expr| matches!(expr.without_casts().kind, ExprKind::Function(_));
        let is_function = |term| matches!(self.logic.terms.node(term), Node::Function(_));
        let mut passed = arguments.iter().zip(&values);
        let is_looked_up = !is_named(callee)
            || passed.any(|(expr, own)| !is_named(expr) && own.value.terms().any(is_function));
        // Variadic arguments are assumed to be only printed.
        values.truncate(named);

        let (reached, mut after, mut result) = (self.path, NEVER, Value::default());
        for (guard, target) in targets.0 {
            self.path = self.logic.conds.and(reached, guard);
            self.move_to(location);
            let value = match self.logic.terms.node(target).clone() {
                _ if self.path == NEVER || self.logic.terms.is_constant(target) => {
                    continue;
                }
                Node::Function(name) => self.call_function(&name, &values, is_looked_up, ty)?,
                _ => self.call_pointer(callee, &values, ty)?,
            };
            self.merge(&mut result, &value, self.path);
            after = self.logic.conds.or(after, self.path);
        }
        self.move_to(location);
        (self.path, self.in_loop_test) = (after, in_loop_test);
        let result = self.map(&result, |terms, term| terms.wrap(term, ty.int()));
        Ok(self.simplify(result, ty.int()))
    }

    fn call_pointer(&mut self, callee: &Expr, arguments: &[Argument], ty: &Type) -> Result<Value> {
        let member = match &callee.without_casts().kind {
            ExprKind::Load(_, member) => member.as_deref(),
            _ => None,
        };
        let (name, why) = match member {
            Some(member) if self.program.hints.plain.contains(member) => {
                return self.skip_call(arguments, ty);
            }
            Some(member) => (
                member,
                "a function pointer: add a `call` hint, or a `plain` one",
            ),
            None => ("a function pointer", "whose target is not known"),
        };
        self.call_opaque(name, why, arguments, ty)
    }

    /// `is_looked_up` means that the callee, or a function passed to it, came from a function
    /// pointer. That function may implement a command from a table, so the call is followed
    /// whatever its arguments are.
    fn call_function(
        &mut self,
        name: &Name,
        arguments: &[Argument],
        is_looked_up: bool,
        ty: &Type,
    ) -> Result<Value> {
        let values: Vec<_> = arguments.iter().map(|each| each.value.clone()).collect();
        if let Some(result) = self.intrinsic(name, &values, ty)? {
            return Ok(result);
        }
        if let Some(model) = self.program.model(name) {
            let outer = std::mem::replace(&mut self.in_model, true);
            let result = self.enter(name, &model, &values);
            self.in_model = outer;
            return result;
        }
        let is_static = name.contains(':');
        let is_tracepoint = is_static && short(name).starts_with("trace_");
        if is_tracepoint || name.starts_with("__builtin_") {
            return Ok(self.unknown(ty));
        } else if self.program.hints.plain.contains(short(name)) {
            return self.skip_call(arguments, ty);
        }

        let (taint, caller) = (self.taint(arguments), self.location.file.clone());
        let has_own_effects = !self.is_discovering && self.program.has_own_effects(name, &caller);
        let is_wanted = has_own_effects
            || (is_looked_up && !self.is_discovering)
            || taint != Taint::None
            || (is_static && self.is_worth_inlining(name, &values));
        if !is_wanted {
            return self.skip_call(arguments, ty);
        }
        let is_narrow = taint == Taint::Narrow && !is_static && !has_own_effects;
        if self.stack.contains(name) {
            return self.call_opaque(short(name), "which calls itself", arguments, ty);
        } else if self.stack.len() > MAX_DEPTH
            || (is_narrow && self.narrow_depth == MAX_NARROW_DEPTH)
        {
            return self.call_opaque(short(name), "which is too many calls away", arguments, ty);
        }
        let function = match self.program.function(name, &caller) {
            Ok(function) => function,
            Err(reason) => return self.call_opaque(short(name), &reason, arguments, ty),
        };
        self.narrow_depth += usize::from(is_narrow);
        let may_abandon = taint != Taint::Wide && !has_own_effects;
        let result = self.inline_call(name, &function, &values, may_abandon, ty)?;
        self.narrow_depth -= usize::from(is_narrow);
        match result {
            Some(result) => Ok(result),
            None => self.call_opaque(short(name), "which has too many paths", arguments, ty),
        }
    }

    /// Whether a function is simple enough to inline for its result, which may be a length or a
    /// check of one.
    fn is_worth_inlining(&self, name: &Name, values: &[Value]) -> bool {
        let depends = values
            .iter()
            .flat_map(Value::terms)
            .fold(0, |all, term| all | self.logic.terms.depends(term));
        let is_of_call =
            depends & (on::CALLER | on::SIZE) != 0 || (depends == 0 && !values.is_empty());
        let function = self.program.definitions.functions.get(name);
        function.is_some_and(|function| {
            !function.has_loop
                && (function.callees.is_empty() || (is_of_call && !self.is_discovering))
        })
    }

    pub(super) fn enter(
        &mut self,
        name: &Name,
        function: &Rc<Function>,
        arguments: &[Value],
    ) -> Result<Value> {
        let mut frame = Frame {
            function: Some(function.clone()),
            ..Frame::default()
        };
        for (local, (ty, value)) in function.parameters.iter().zip(arguments).enumerate() {
            let object = self.new_object(Storage::Stack);
            let address = self.address_of(object);
            self.store(&address, value, ty)?;
            frame.locals.insert(local, object);
        }
        let caller = std::mem::replace(&mut self.frame, frame);
        self.stack.push(name.clone());
        let ran = self.execute(&function.body);
        self.stack.pop();
        let nothing = self.number(0);
        self.return_value(&nothing);
        let frame = std::mem::replace(&mut self.frame, caller);
        ran?;
        self.path = frame.result.guard(&mut self.logic.conds);
        for object in frame.to_free {
            let local = self.address_of(object);
            let pointer = self.load(&local, Int::ADDRESS)?;
            self.free(&pointer);
        }
        Ok(frame.result)
    }
}
