// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Lowers statements to labels and jumps, and then recovers loops from the backward jumps.

use clang_sys::*;
use rustc_hash::FxHashMap;

use super::Lowering;
use super::clang::Cursor;
use crate::ir::{Case, Expr, ExprKind, Function, Label, Name, Statement, Type};

/// The state for lowering one function, or one variable's initializer.
pub struct BodyLowering<'l, 'a, 'u> {
    pub(super) unit: &'l mut Lowering<'a, 'u>,
    pub(super) callees: Vec<Name>,
    /// Each local's number, by its declaration.
    locals: FxHashMap<usize, usize>,
    local_count: usize,
    named_labels: FxHashMap<usize, Label>,
    labels: Vec<Label>,
    code: Vec<Statement>,
    /// The jumps so far in the current list of statements: the index of each, and its target.
    jumps: Vec<(usize, Label)>,
    breaks: Vec<Label>,
    continues: Vec<Label>,
    switches: Vec<(Vec<Case>, Option<Label>)>,
    has_loop: bool,
}

impl<'l, 'a, 'u> BodyLowering<'l, 'a, 'u> {
    pub(super) fn new(unit: &'l mut Lowering<'a, 'u>) -> Self {
        BodyLowering {
            unit,
            callees: Vec::new(),
            locals: FxHashMap::default(),
            local_count: 0,
            named_labels: FxHashMap::default(),
            labels: Vec::new(),
            code: Vec::new(),
            jumps: Vec::new(),
            breaks: Vec::new(),
            continues: Vec::new(),
            switches: Vec::new(),
            has_loop: false,
        }
    }

    pub(super) fn function(mut self, definition: Cursor<'u>) -> Function {
        let (mut parameters, mut body) = (Vec::new(), Vec::new());
        for child in definition.children() {
            match child.kind() {
                CXCursor_ParmDecl => {
                    self.local(child);
                    parameters.push(self.variable_type(child));
                }
                CXCursor_CompoundStmt => body = self.list(|body| body.statement(child)).0,
                _ => {}
            }
        }
        self.callees.sort();
        self.callees.dedup();
        Function {
            parameters,
            labels: self.labels,
            body,
            callees: self.callees,
            has_loop: self.has_loop,
        }
    }

    pub(super) fn temporary(&mut self) -> usize {
        self.local_count += 1;
        self.local_count - 1
    }

    pub(super) fn local(&mut self, declaration: Cursor) -> usize {
        if let Some(local) = self.locals.get(&declaration.identity()) {
            return *local;
        }
        let local = self.temporary();
        self.locals.insert(declaration.identity(), local);
        local
    }

    fn label(&mut self) -> Label {
        self.labels.push(self.labels.len());
        self.labels.len() - 1
    }

    fn named_label(&mut self, statement: Cursor) -> Label {
        let fresh = self.label();
        *self
            .named_labels
            .entry(statement.identity())
            .or_insert(fresh)
    }

    fn jump(&mut self, label: Label) {
        // `scoped_guard()` exits by jumping backwards to a label on a `break`. Redirect that label
        // to the target of the `break`, so that the jump does not count as a loop.
        if let Some(Statement::Label(here)) = self.code.last()
            && self.named_labels.values().any(|named| named == here)
            && self.breaks.last() == Some(&label)
        {
            self.labels[*here] = label;
        }
        self.jumps.push((self.code.len(), self.labels[label]));
        self.code.push(Statement::Jump(label));
    }

    fn jump_unless(&mut self, condition: Expr, label: Label, ends_loop: bool) {
        match condition.constant() {
            Some(0) => self.jump(label),
            Some(_) => {}
            None => {
                self.jumps.push((self.code.len(), label));
                self.code.push(Statement::JumpUnless {
                    condition,
                    label,
                    ends_loop,
                });
            }
        }
    }

    /// Collects the statements that `fill` emits into a separate list, and nests its loops.
    fn list<T>(&mut self, fill: impl FnOnce(&mut Self) -> T) -> (Vec<Statement>, T) {
        let outer_code = std::mem::take(&mut self.code);
        let outer_jumps = std::mem::take(&mut self.jumps);
        let result = fill(self);
        let code = std::mem::replace(&mut self.code, outer_code);
        let jumps = std::mem::replace(&mut self.jumps, outer_jumps);
        let here = self.code.len();
        self.jumps
            .extend(jumps.iter().map(|(_, label)| (here, *label)));

        let last_jumps: FxHashMap<_, _> = jumps.iter().map(|&(at, label)| (label, at)).collect();
        let loop_end = |(at, statement): (usize, &Statement)| match statement {
            Statement::Label(label) => last_jumps.get(label).copied().filter(|last| *last > at),
            _ => None,
        };
        let loop_ends: Vec<_> = code.iter().enumerate().map(loop_end).collect();
        self.has_loop |= loop_ends.iter().any(Option::is_some);
        let mut numbered = code.into_iter().enumerate();
        (nest(&mut numbered, &loop_ends, usize::MAX).0, result)
    }

    /// Lowers a statement expression, `({ ... })`.
    pub(super) fn block(&mut self, compound: Cursor<'u>, ty: Type) -> Expr {
        let mut children = compound.children();
        let last = children.pop();
        let (code, value) = self.list(|body| {
            children.into_iter().for_each(|child| body.statement(child));
            let mut last = last?;
            while last.kind() == CXCursor_LabelStmt {
                let label = body.named_label(last);
                body.code.push(Statement::Label(label));
                last = last.children().pop()?;
            }
            if last.is_expression() {
                return Some(body.value(last));
            }
            body.statement(last);
            None
        });
        let value = value.unwrap_or(Expr::new(ExprKind::Const(0), Type::Void));
        if code.is_empty() {
            value
        } else {
            Expr::new(ExprKind::Block(code, value.into()), ty)
        }
    }

    fn statement(&mut self, cursor: Cursor<'u>) {
        if cursor.is_expression() {
            return self.evaluate(cursor);
        }
        let children = cursor.children();
        match (cursor.kind(), &children[..]) {
            (CXCursor_CompoundStmt | CXCursor_UnexposedStmt | CXCursor_NullStmt, _) => {
                children.into_iter().for_each(|child| self.statement(child));
            }
            (CXCursor_DeclStmt, _) => children.into_iter().for_each(|child| self.declare(child)),
            (CXCursor_IfStmt, [condition, then, otherwise @ ..]) => {
                self.conditional(*condition, *then, otherwise.first().copied());
            }
            (CXCursor_WhileStmt, [test, body]) => self.lower_loop(Some(*test), *body, None, None),
            (CXCursor_DoStmt, [body, test]) => self.lower_loop(None, *body, None, Some(*test)),
            (CXCursor_ForStmt, [parts @ .., body]) => self.for_loop(cursor, parts, *body),
            (CXCursor_SwitchStmt, [value, body]) => self.switch(*value, *body),
            (CXCursor_CaseStmt | CXCursor_DefaultStmt, [values @ .., body]) => {
                self.case(cursor, values);
                self.statement(*body);
            }
            (CXCursor_LabelStmt, [body]) => {
                let label = self.named_label(cursor);
                self.code.push(Statement::Label(label));
                self.statement(*body);
            }
            (CXCursor_GotoStmt, _) if cursor.referenced().is_some() => {
                let label = self.named_label(cursor.referenced().unwrap_or(cursor));
                self.jump(label);
            }
            (CXCursor_BreakStmt, _) if !self.breaks.is_empty() => {
                self.jump(self.breaks[self.breaks.len() - 1]);
            }
            (CXCursor_ContinueStmt, _) if !self.continues.is_empty() => {
                self.jump(self.continues[self.continues.len() - 1]);
            }
            (CXCursor_ReturnStmt, _) => {
                let value = children.first().map(|value| self.value(*value));
                self.code.push(Statement::Return(value));
            }
            (CXCursor_AsmStmt, _) => self.assembly(cursor),
            _ => self.give_up("this kind of statement", cursor),
        }
    }

    fn give_up(&mut self, what: &'static str, cursor: Cursor<'u>) {
        let unsupported = self.unsupported(what, cursor);
        self.code.push(Statement::Evaluate(unsupported));
    }

    fn evaluate(&mut self, cursor: Cursor<'u>) {
        let value = self.value(cursor);
        if value.constant().is_none() {
            self.code.push(Statement::Line(self.unit.location(cursor)));
            self.code.push(Statement::Evaluate(value));
        }
    }

    fn declare(&mut self, declaration: Cursor<'u>) {
        if declaration.kind() == CXCursor_VarDecl && !declaration.has_global_storage() {
            let (local, ty) = (self.local(declaration), self.unit.ty(declaration.ty()));
            let initializer = declaration
                .initializer()
                .map(|value| self.initializer(value, &ty));
            let is_cleanup = |child: &Cursor| {
                child.kind() == CXCursor_UnexposedAttr && child.source().starts_with(b"__cleanup__")
            };
            let is_freed = ty.is_pointer() && declaration.children().iter().any(is_cleanup);
            self.code.push(Statement::Declare {
                local,
                ty,
                initializer,
            });
            self.code
                .extend(is_freed.then_some(Statement::FreeOnReturn(local)));
        }
    }

    fn conditional(&mut self, condition: Cursor<'u>, then: Cursor<'u>, other: Option<Cursor<'u>>) {
        let (skip, end) = (self.label(), self.label());
        let condition = self.value(condition);
        self.jump_unless(condition, skip, false);
        self.statement(then);
        self.jump(end);
        self.code.push(Statement::Label(skip));
        other.into_iter().for_each(|other| self.statement(other));
        self.code.push(Statement::Label(end));
    }

    fn for_loop(&mut self, cursor: Cursor<'u>, parts: &[Cursor<'u>], body: Cursor<'u>) {
        // libclang omits the empty parts of a `for` without saying which they are, so look at the
        // source.
        let present = if parts.len() == 3 {
            [true; 3]
        } else {
            parts_of_for(cursor.source())
        };
        if present.iter().filter(|present| **present).count() != parts.len() {
            return self.give_up("a `for` with a macro that is empty", cursor);
        }
        let mut parts = parts.iter().copied();
        let [start, test, step] = present.map(|present| present.then(|| parts.next()).flatten());
        start.into_iter().for_each(|start| self.statement(start));
        self.lower_loop(test, body, step, None);
    }

    fn lower_loop(
        &mut self,
        first_test: Option<Cursor<'u>>,
        body: Cursor<'u>,
        step: Option<Cursor<'u>>,
        last_test: Option<Cursor<'u>>,
    ) {
        let (head, next, end) = (self.label(), self.label(), self.label());
        self.code.push(Statement::Label(head));
        if let Some(test) = first_test {
            let test = self.value(test);
            self.jump_unless(test, end, true);
        }
        self.breaks.push(end);
        self.continues.push(next);
        self.statement(body);
        self.breaks.pop();
        self.continues.pop();
        self.code.push(Statement::Label(next));
        step.into_iter().for_each(|step| self.statement(step));
        let last_test = last_test.map(|test| self.value(test));
        if last_test.as_ref().and_then(Expr::constant) != Some(0) {
            last_test
                .into_iter()
                .for_each(|test| self.jump_unless(test, end, false));
            self.jump(head);
        }
        self.code.push(Statement::Label(end));
    }

    fn switch(&mut self, value: Cursor<'u>, body: Cursor<'u>) {
        let (value, end) = (self.value(value), self.label());
        let at = self.code.len();
        self.code.push(Statement::Jump(end));
        self.switches.push(Default::default());
        self.breaks.push(end);
        self.statement(body);
        self.breaks.pop();
        let (mut cases, default) = self.switches.pop().unwrap_or_default();
        for Case { values, .. } in &mut cases {
            *values = (value.ty.int().wrap(values.0), value.ty.int().wrap(values.1));
        }
        self.code[at] = Statement::Switch {
            value,
            cases,
            default: default.unwrap_or(end),
        };
        self.code.push(Statement::Label(end));
    }

    fn case(&mut self, cursor: Cursor<'u>, values: &[Cursor<'u>]) {
        let (label, location) = (self.label(), self.unit.location(cursor));
        self.code.push(Statement::Label(label));
        let ends = [values.first(), values.last()].map(|end| end.and_then(|end| end.evaluate()));
        match (self.switches.last_mut(), ends) {
            (Some((cases, _)), [Some(low), Some(high)]) => {
                cases.push(Case {
                    values: (low, high),
                    label,
                    location,
                });
            }
            (Some((_, default)), _) => *default = Some(label),
            (None, _) => {}
        }
    }

    fn assembly(&mut self, cursor: Cursor<'u>) {
        let (mut outputs, mut inputs, mut targets) = (Vec::new(), Vec::new(), Vec::new());
        for operand in cursor.operands() {
            if operand.kind() == CXCursor_AddrLabelExpr {
                targets.extend(operand.children().pop().and_then(Cursor::referenced));
                continue;
            }
            let value = self.value(operand);
            // An input is converted to an rvalue, which libclang shows as an unexposed node. An
            // output is not.
            match value.kind {
                ExprKind::Load(..) if operand.kind() != CXCursor_UnexposedExpr => {
                    outputs.push(value)
                }
                _ => inputs.push(value),
            }
        }
        let location = self.unit.location(cursor);
        let assembly = ExprKind::Assembly {
            outputs,
            inputs,
            location,
        };
        let assembly = Expr::new(assembly, Type::Void);
        self.code.push(Statement::Evaluate(assembly));
        for target in targets {
            let label = self.named_label(target);
            self.jump_unless(Expr::new(ExprKind::Unknown, Type::Bool), label, false);
        }
    }
}

/// Takes statements up to the index `end`, or further if an inner loop extends past it, and nests
/// the inner loops. Also returns the last index taken.
fn nest(
    code: &mut impl Iterator<Item = (usize, Statement)>,
    loop_ends: &[Option<usize>],
    end: usize,
) -> (Vec<Statement>, usize) {
    let (mut list, mut reached) = (Vec::new(), 0);
    while let Some((at, statement)) = code.next() {
        reached = at;
        list.push(match (statement, loop_ends[at]) {
            (Statement::Label(head), Some(inner_end)) => {
                let body;
                (body, reached) = nest(code, loop_ends, inner_end);
                Statement::Loop { head, body }
            }
            (statement, _) => statement,
        });
        if reached >= end {
            break;
        }
    }
    (list, reached)
}

/// Which of its three parts are present in the `for` statement at the start of `source`.
fn parts_of_for(source: &[u8]) -> [bool; 3] {
    let (mut present, mut part, mut depth, mut in_comment) = ([false; 3], 0, 0, false);
    let mut bytes = source.iter().peekable();
    while let Some(&byte) = bytes.next() {
        match byte {
            b'*' if in_comment => in_comment = bytes.next_if_eq(&&b'/').is_none(),
            _ if in_comment => {}
            b'/' if bytes.next_if_eq(&&b'*').is_some() => in_comment = true,
            b')' if depth == 1 => break,
            b';' if depth == 1 => part = (part + 1).min(2),
            b'\\' | b' ' | b'\t' | b'\n' => {}
            _ => {
                present[part] |= depth > 0;
                depth += i32::from(byte == b'(') - i32::from(byte == b')');
            }
        }
    }
    present
}
