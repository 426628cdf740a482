// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Lowers operators, and folds those whose operands are constant.

use clang_sys::*;

use super::clang::Cursor;
use super::expr::{ADDRESS, cast, constant, load};
use super::statement::BodyLowering;
use crate::ir::{Expr, ExprKind, Int, Op, Statement, Type};

const LONG: Type = Type::Int(Int::signed(8));

fn constants(left: &Expr, right: &Expr) -> Option<(i128, i128)> {
    left.constant().zip(right.constant())
}

fn binary(op: Op, left: Expr, right: Expr, ty: Type) -> Expr {
    match constants(&left, &right).and_then(|(a, b)| op.apply(a, b)) {
        Some(value) => constant(value, ty),
        None => Expr::new(ExprKind::Binary(op, [left, right].into()), ty),
    }
}

fn not(value: Expr) -> Expr {
    match value.constant() {
        Some(number) => constant((number == 0).into(), Type::Bool),
        None => Expr::new(ExprKind::Not(value.into()), Type::Bool),
    }
}

fn less(left: Expr, right: Expr) -> Expr {
    match constants(&left, &right) {
        Some((a, b)) => constant((a < b).into(), Type::Bool),
        None => Expr::new(ExprKind::Less([left, right].into()), Type::Bool),
    }
}

/// Scales `amount` to bytes, if the type that it is added to is a pointer.
fn scaled(amount: Expr, pointer: &Type) -> Expr {
    match pointer.target() {
        Some(target) if target.size() != 1 => {
            binary(Op::Mul, amount, constant(target.size(), LONG), LONG)
        }
        _ => amount,
    }
}

fn arithmetic(operator: CXBinaryOperatorKind) -> Option<Op> {
    Some(match operator {
        CXBinaryOperator_Add | CXBinaryOperator_AddAssign => Op::Add,
        CXBinaryOperator_Sub | CXBinaryOperator_SubAssign => Op::Sub,
        CXBinaryOperator_Mul | CXBinaryOperator_MulAssign => Op::Mul,
        CXBinaryOperator_Div | CXBinaryOperator_DivAssign => Op::Div,
        CXBinaryOperator_Rem | CXBinaryOperator_RemAssign => Op::Rem,
        CXBinaryOperator_And | CXBinaryOperator_AndAssign => Op::And,
        CXBinaryOperator_Or | CXBinaryOperator_OrAssign => Op::Or,
        CXBinaryOperator_Xor | CXBinaryOperator_XorAssign => Op::Xor,
        CXBinaryOperator_Shl | CXBinaryOperator_ShlAssign => Op::Shl,
        CXBinaryOperator_Shr | CXBinaryOperator_ShrAssign => Op::Shr,
        _ => return None,
    })
}

impl<'u> BodyLowering<'_, '_, 'u> {
    pub(super) fn unary(&mut self, cursor: Cursor<'u>, operand: Cursor<'u>, ty: Type) -> Expr {
        match cursor.unary_operator() {
            CXUnaryOperator_AddrOf => {
                let (mut address, target) = self.lvalue(operand);
                if matches!(address.kind, ExprKind::Member { .. }) && !target.is_aggregate() {
                    address = Expr::new(ExprKind::Bounded(address.into(), target.size()), ADDRESS);
                }
                Expr::new(ExprKind::Cast(address.into()), ty)
            }
            CXUnaryOperator_Deref if cursor.ty().is_function() => self.value(operand),
            CXUnaryOperator_Deref => load(self.value(operand), ty),
            CXUnaryOperator_Plus | CXUnaryOperator_Extension => self.value(operand),
            CXUnaryOperator_Minus => {
                binary(Op::Sub, constant(0, ty.clone()), self.value(operand), ty)
            }
            CXUnaryOperator_Not => {
                binary(Op::Xor, self.value(operand), constant(-1, ty.clone()), ty)
            }
            CXUnaryOperator_LNot => not(self.value(operand)),
            step @ CXUnaryOperator_PostInc..=CXUnaryOperator_PreDec => {
                let up = matches!(step, CXUnaryOperator_PostInc | CXUnaryOperator_PreInc);
                let postfix = matches!(step, CXUnaryOperator_PostInc | CXUnaryOperator_PostDec);
                let op = if up { Op::Add } else { Op::Sub };
                self.update(operand, op, constant(1, LONG), postfix)
            }
            _ => self.unsupported("this operator", cursor),
        }
    }

    fn update(&mut self, target: Cursor<'u>, op: Op, operand: Expr, postfix: bool) -> Expr {
        let (address, ty) = self.lvalue(target);
        let update = ExprKind::Update {
            address: address.into(),
            op,
            operand: scaled(operand, &ty).into(),
            postfix,
        };
        Expr::new(update, ty)
    }

    pub(super) fn calculate(op: Op, left: Expr, right: Expr, ty: Type) -> Expr {
        if let (Some(target), Some(_)) = (left.ty.target(), right.ty.target()) {
            let size = constant(target.size().max(1), LONG);
            return binary(Op::Div, binary(op, left, right, LONG), size, ty);
        }
        let (left_type, right_type) = (left.ty.clone(), right.ty.clone());
        binary(op, scaled(left, &right_type), scaled(right, &left_type), ty)
    }

    pub(super) fn choose(
        &mut self,
        condition: Expr,
        then: impl FnOnce(&mut Self) -> Expr,
        otherwise: impl FnOnce(&mut Self) -> Expr,
        ty: Type,
    ) -> Expr {
        match condition.constant() {
            Some(0) => otherwise(self),
            Some(_) => then(self),
            None => Expr::new(
                ExprKind::Choose([condition, then(self), otherwise(self)].into()),
                ty,
            ),
        }
    }

    pub(super) fn binary(
        &mut self,
        cursor: Cursor<'u>,
        left: Cursor<'u>,
        right: Cursor<'u>,
        ty: Type,
    ) -> Expr {
        let operator = cursor.binary_operator();
        if operator == CXBinaryOperator_Assign {
            let (address, ty) = self.lvalue(left);
            return Expr::new(ExprKind::Store([address, self.value(right)].into()), ty);
        }
        if let (CXCursor_CompoundAssignOperator, Some(op)) = (cursor.kind(), arithmetic(operator)) {
            let operand = self.value(right);
            return self.update(left, op, operand, false);
        }
        let left = self.value(left);
        let truth = |body: &mut Self| cast(body.value(right), Type::Bool);
        match operator {
            CXBinaryOperator_LAnd => {
                return self.choose(left, truth, |_| constant(0, Type::Bool), ty);
            }
            CXBinaryOperator_LOr => {
                return self.choose(left, |_| constant(1, Type::Bool), truth, ty);
            }
            _ => {}
        }
        let right = self.value(right);
        match (operator, arithmetic(operator)) {
            (_, Some(op)) => Self::calculate(op, left, right, ty),
            (CXBinaryOperator_LT, _) => less(left, right),
            (CXBinaryOperator_GT, _) => less(right, left),
            (CXBinaryOperator_LE, _) => not(less(right, left)),
            (CXBinaryOperator_GE, _) => not(less(left, right)),
            (CXBinaryOperator_EQ, _) => self.equal(cursor, left, right),
            (CXBinaryOperator_NE, _) => not(self.equal(cursor, left, right)),
            (CXBinaryOperator_Comma, _) => Expr::new(
                ExprKind::Block(vec![Statement::Evaluate(left)], right.into()),
                ty,
            ),
            _ => self.unsupported("this operator", cursor),
        }
    }

    fn equal(&mut self, cursor: Cursor<'u>, left: Expr, right: Expr) -> Expr {
        match constants(&left, &right) {
            Some((a, b)) => constant((a == b).into(), Type::Bool),
            None => Expr::new(
                ExprKind::Equal([left, right].into(), self.unit.location(cursor)),
                Type::Bool,
            ),
        }
    }
}
