// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Lowers expressions.

use clang_sys::*;
use itertools::Itertools;

use super::clang::Cursor;
use super::member_name;
use super::statement::BodyLowering;
use crate::ir::{Expr, ExprKind, Initializer, Int, Op, Statement, Type};

pub const ADDRESS: Type = Type::Int(Int::ADDRESS);

/// The expressions that are evaluated as a whole, if at all. `UnaryExpr` is `sizeof` or `_Alignof`.
const LITERALS: [CXCursorKind; 6] = [
    CXCursor_IntegerLiteral,
    CXCursor_CharacterLiteral,
    CXCursor_UnaryExpr,
    CXCursor_FloatingLiteral,
    CXCursor_StringLiteral,
    CXCursor_AddrLabelExpr,
];

pub fn constant(value: i128, ty: Type) -> Expr {
    Expr::new(ExprKind::Const(ty.int().wrap(value)), ty)
}

pub fn cast(value: Expr, ty: Type) -> Expr {
    match (value.constant(), &value.ty, &ty) {
        (Some(number), _, Type::Bool) => constant((number != 0).into(), ty),
        (Some(number), ..) => constant(number, ty),
        (_, Type::Int(from), Type::Int(to)) if from == to => value,
        (_, _, Type::Array(..) | Type::Record(_)) => value,
        _ => Expr::new(ExprKind::Cast(value.into()), ty),
    }
}

pub fn load(address: Expr, ty: Type) -> Expr {
    match ty {
        // Arrays of 0 or 1 elements are often really flexible, so only longer arrays are bounded.
        Type::Array(_, 2..) => Expr::new(ExprKind::Bounded(address.into(), ty.size()), ty),
        Type::Array(..) | Type::Record(_) => Expr::new(ExprKind::Cast(address.into()), ty),
        _ => Expr::new(ExprKind::Load(address.into(), None), ty),
    }
}

/// Declares the temporary `local`, and then evaluates `value`.
fn with_temporary(local: usize, ty: Type, values: Initializer, value: Expr) -> Expr {
    let declare = Statement::Declare {
        local,
        ty,
        initializer: Some(values),
    };
    let ty = value.ty.clone();
    Expr::new(ExprKind::Block(vec![declare], value.into()), ty)
}

impl<'u> BodyLowering<'_, '_, 'u> {
    pub(super) fn unsupported(&mut self, what: &'static str, cursor: Cursor<'u>) -> Expr {
        Expr::new(
            ExprKind::Unsupported(what, self.unit.location(cursor)),
            ADDRESS,
        )
    }

    /// The type of a variable. Array and function parameters decay to pointers here, because
    /// libclang reports the type as it was written.
    pub(super) fn variable_type(&mut self, declaration: Cursor<'u>) -> Type {
        match self.unit.ty(declaration.ty()) {
            _ if declaration.kind() != CXCursor_ParmDecl => self.unit.ty(declaration.ty()),
            Type::Array(target, _) => Type::pointer_to(target, false),
            Type::Void => Type::pointer_to(Type::Void.into(), false),
            ty => ty,
        }
    }

    /// Lowers an lvalue to its address and type.
    pub(super) fn lvalue(&mut self, cursor: Cursor<'u>) -> (Expr, Type) {
        let value = self.value(cursor);
        let address = match value.kind {
            ExprKind::Load(address, _) => *address,
            // A bit-field or a string literal, neither of which is modelled.
            ExprKind::Unknown => Expr::new(ExprKind::Unknown, ADDRESS),
            kind => Expr::new(kind, ADDRESS),
        };
        (address, value.ty)
    }

    pub(super) fn value(&mut self, cursor: Cursor<'u>) -> Expr {
        let ty = self.unit.ty(cursor.ty());
        let kind = cursor.kind();
        if LITERALS.contains(&kind) {
            return Self::constant_or_unknown(cursor, ty);
        }
        match (kind, &cursor.operands()[..]) {
            (CXCursor_DeclRefExpr, _) => self.reference(cursor, ty),
            (CXCursor_ParenExpr, [inner]) => self.value(*inner),
            (CXCursor_CStyleCastExpr, [.., inner]) => cast(self.value(*inner), ty),
            (CXCursor_UnexposedExpr, operands) => self.unexposed(cursor, operands, ty),
            (CXCursor_MemberRefExpr, [base]) => self.member(cursor, *base),
            (CXCursor_ArraySubscriptExpr, [left, right]) => {
                let (left, right) = (self.value(*left), self.value(*right));
                load(Self::calculate(Op::Add, left, right, ADDRESS), ty)
            }
            (CXCursor_UnaryOperator, [operand]) => self.unary(cursor, *operand, ty),
            (CXCursor_BinaryOperator | CXCursor_CompoundAssignOperator, [left, right]) => {
                self.binary(cursor, *left, *right, ty)
            }
            (CXCursor_ConditionalOperator, [condition, then, otherwise]) => {
                let condition = self.value(*condition);
                self.choose(
                    condition,
                    |body| body.value(*then),
                    |body| body.value(*otherwise),
                    ty,
                )
            }
            (CXCursor_CallExpr, [callee, arguments @ ..]) => {
                self.call(cursor, *callee, arguments, ty)
            }
            (CXCursor_StmtExpr, _) => match cursor.children().pop() {
                Some(compound) => self.block(compound, ty),
                None => self.unsupported("an empty block", cursor),
            },
            (CXCursor_CompoundLiteralExpr, [.., list]) => {
                let (local, values) = (self.temporary(), self.initializer(*list, &ty));
                let address = Expr::new(ExprKind::Local(local), ADDRESS);
                load(with_temporary(local, ty.clone(), values, address), ty)
            }
            (CXCursor_GenericSelectionExpr, [_, arms @ ..]) => self.generic(cursor, arms, ty),
            _ => self.unsupported("this kind of expression", cursor),
        }
    }

    fn constant_or_unknown(cursor: Cursor, ty: Type) -> Expr {
        let value = matches!(ty, Type::Int(_) | Type::Bool)
            .then(|| cursor.evaluate())
            .flatten();
        Expr::new(value.map_or(ExprKind::Unknown, ExprKind::Const), ty)
    }

    fn reference(&mut self, cursor: Cursor<'u>, ty: Type) -> Expr {
        let Some(declaration) = cursor.referenced() else {
            return self.unsupported("this name", cursor);
        };
        let address = match declaration.kind() {
            CXCursor_EnumConstantDecl => return Self::constant_or_unknown(cursor, ty),
            CXCursor_FunctionDecl => {
                let name = self.unit.refer(declaration);
                self.callees.push(name.clone());
                return Expr::new(ExprKind::Function(name), ADDRESS);
            }
            _ if declaration.has_global_storage() => ExprKind::Global(self.unit.refer(declaration)),
            _ => ExprKind::Local(self.local(declaration)),
        };
        load(Expr::new(address, ADDRESS), self.variable_type(declaration))
    }

    fn unexposed(&mut self, cursor: Cursor<'u>, operands: &[Cursor<'u>], ty: Type) -> Expr {
        let source = cursor.source();
        match operands {
            _ if source.starts_with(b"__builtin_offsetof")
                || source.starts_with(b"__builtin_types_compatible_p") =>
            {
                Self::constant_or_unknown(cursor, ty)
            }
            [_] if source.starts_with(b"__builtin_va_arg") => Expr::new(ExprKind::Unknown, ty),
            [] => Self::constant_or_unknown(cursor, ty),
            // An implicit conversion. When a function decays to a pointer, the node may have the
            // function's type, which is lowered to `Void`.
            [inner] if matches!(ty, Type::Void) => self.value(*inner),
            [inner] => cast(self.value(*inner), ty),
            [condition, then, otherwise] if source.starts_with(b"__builtin_choose_expr") => {
                let is_false = condition.evaluate() == Some(0);
                self.value(if is_false { *otherwise } else { *then })
            }
            // `first ?: otherwise`
            [first, _, _, otherwise] => {
                let (local, first) = (self.temporary(), self.value(*first));
                let kept = load(Expr::new(ExprKind::Local(local), ADDRESS), first.ty.clone());

                let arms = [kept.clone(), cast(kept, ty.clone()), self.value(*otherwise)];
                let choice = Expr::new(ExprKind::Choose(arms.into()), ty);
                with_temporary(local, first.ty.clone(), vec![(0, first)], choice)
            }
            _ => self.unsupported("this kind of expression", cursor),
        }
    }

    /// libclang does not say which arm of a `_Generic` is selected, so choose nondeterministically
    /// among those of the right type.
    fn generic(&mut self, cursor: Cursor<'u>, arms: &[Cursor<'u>], ty: Type) -> Expr {
        let fits = |arm: &&Cursor| arm.ty().identity() == cursor.ty().identity();
        let fitting = arms.iter().filter(fits);
        let arms = fitting.map(|arm| self.value(*arm)).collect_vec();
        if arms.iter().all(|arm| arm.constant().is_some()) {
            return Self::constant_or_unknown(cursor, ty);
        }
        let either = |one, other| {
            let arms = [Expr::new(ExprKind::Unknown, Type::Bool), one, other];
            Expr::new(ExprKind::Choose(arms.into()), ty.clone())
        };
        arms.into_iter()
            .reduce(either)
            .unwrap_or(Expr::new(ExprKind::Unknown, ty))
    }

    fn member(&mut self, cursor: Cursor<'u>, mut base: Cursor<'u>) -> Expr {
        while base.kind() == CXCursor_MemberRefExpr
            && member_name(base).is_empty()
            && let Some(outer) = base.operands().pop()
        {
            base = outer;
        }
        let (base, name) = (self.value(base), cursor.name());
        let record = base.ty.target().unwrap_or(&base.ty).clone();
        let Type::Record(layout) = &record else {
            return self.unsupported("a member of this type", cursor);
        };
        let ty = self.unit.ty(cursor.ty());
        let offset = match layout.field(&name) {
            None => return self.unsupported("this member", cursor),
            Some((_, Type::Void)) => return Expr::new(ExprKind::Unknown, ty),
            Some((offset, _)) => offset,
        };
        let tag = layout.name.rsplit(' ').next().unwrap_or_default();
        let is_callable = ty.is_pointer() && cursor.ty().pointee().is_function();
        let callable = is_callable.then(|| format!("{tag}.{name}").into());
        let address = ExprKind::Member {
            base: base.into(),
            record,
            offset,
        };
        let mut value = load(Expr::new(address, ADDRESS), ty);
        if let ExprKind::Load(_, member) = &mut value.kind {
            *member = callable;
        }
        value
    }

    fn call(
        &mut self,
        cursor: Cursor<'u>,
        callee: Cursor<'u>,
        arguments: &[Cursor<'u>],
        ty: Type,
    ) -> Expr {
        let signature = Some(callee.ty()).filter(|ty| ty.is_function());
        let named = signature.unwrap_or(callee.ty().pointee()).parameter_count();
        let callee = self.value(callee);
        let mut named = named.unwrap_or(arguments.len());
        if let ExprKind::Function(name) = &callee.without_casts().kind
            && let Some(builtin) = name.strip_prefix("__builtin_")
        {
            self.callees.pop();
            named = arguments.len();
            match (builtin, arguments) {
                ("constant_p", _) => return constant(cursor.evaluate().unwrap_or(0), ty),
                ("object_size" | "dynamic_object_size", _) => return constant(-1, ty),
                ("expect", [value, _]) => return self.value(*value),
                _ => {}
            }
        }
        let call = ExprKind::Call {
            callee: callee.into(),
            arguments: arguments.iter().map(|each| self.value(*each)).collect(),
            named,
            location: self.unit.location(cursor),
        };
        Expr::new(call, ty)
    }
}
