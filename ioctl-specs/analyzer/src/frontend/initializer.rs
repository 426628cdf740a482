// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Lowers initializers to values at offsets.

use clang_sys::*;

use super::clang::Cursor;
use super::expr::cast;
use super::member_name;
use super::statement::BodyLowering;
use crate::ir::{Global, Initializer, Type};

impl<'u> BodyLowering<'_, '_, 'u> {
    pub(super) fn global(mut self, definition: Cursor<'u>) -> Option<Global> {
        let mut inner = definition.ty();
        let ty = self.unit.ty(inner);
        while inner.kind() == CXType_ConstantArray && !inner.is_const() {
            inner = inner.element();
        }
        let initializer = self.initializer(definition.initializer()?, &ty);
        Some(Global {
            ty,
            constant: inner.is_const(),
            initializer,
        })
    }

    pub(super) fn initializer(&mut self, value: Cursor<'u>, ty: &Type) -> Initializer {
        let mut values = Vec::new();
        self.initialize(value, 0, ty, &mut values);
        values
    }

    fn initialize(&mut self, value: Cursor<'u>, offset: i128, ty: &Type, values: &mut Initializer) {
        if value.kind() != CXCursor_InitListExpr {
            let value = self.value(value);
            match ty {
                Type::Void => {}
                // With its braces omitted, a scalar initializes the first scalar in the aggregate.
                _ if ty.is_aggregate() && !value.ty.is_aggregate() => {
                    values.extend((value.constant() != Some(0)).then_some((offset, value)));
                }
                _ => values.push((offset, cast(value, ty.clone()))),
            }
            return;
        }
        let mut index = 0;
        for item in value.operands() {
            let is_designated =
                item.kind() == CXCursor_UnexposedExpr && item.ty().kind() == CXType_Void;
            let mut designators = if is_designated {
                item.children()
            } else {
                vec![item]
            };
            let Some(item) = designators.pop() else {
                continue;
            };
            let mut targets = Vec::from_iter(nth(ty, index));
            if let Some(first) = designators.first() {
                index = position(ty, *first).unwrap_or(index);
                targets = designate(ty, &designators);
            }
            for (within, ty) in targets {
                self.initialize(item, offset + within, &ty, values);
            }
            index += 1;
        }
    }
}

fn nth(ty: &Type, index: i128) -> Option<(i128, Type)> {
    match ty {
        Type::Array(element, _) => Some((index * element.size(), Type::clone(element))),
        Type::Record(record) => {
            let field = record.fields.get(usize::try_from(index).ok()?)?;
            Some((field.offset, field.ty.clone()))
        }
        scalar => Some((0, scalar.clone())),
    }
}

fn position(ty: &Type, designator: Cursor) -> Option<i128> {
    let Type::Record(record) = ty else {
        return designator.evaluate();
    };
    let name = member_name(designator);
    (0..)
        .zip(&record.fields)
        .find_map(|(index, field)| (field.name == name).then_some(index))
}

/// The offsets and types of the members that designators such as `.a[1].b` or `[1 ... 3]` select.
fn designate(ty: &Type, designators: &[Cursor]) -> Vec<(i128, Type)> {
    let Some((first, mut rest)) = designators.split_first() else {
        return vec![(0, ty.clone())];
    };
    let mut steps = Vec::new();
    match ty {
        Type::Record(_) if member_name(*first).is_empty() => steps.push((0, ty.clone())),
        Type::Record(record) => {
            let field = record.field(&first.name());
            steps.extend(field.map(|(offset, ty)| (offset, ty.clone())));
        }
        Type::Array(element, _) => {
            let (low, mut high) = (first.evaluate().unwrap_or(0), None);
            if let [next, after @ ..] = rest
                && next.is_expression()
                && !matches!(**element, Type::Array(..))
            {
                (high, rest) = (next.evaluate(), after);
            }
            steps.extend((low..=high.unwrap_or(low)).filter_map(|index| nth(ty, index)));
        }
        _ => {}
    }
    let within = |(offset, ty): (i128, Type)| {
        designate(&ty, rest)
            .into_iter()
            .map(move |(inner, ty)| (offset + inner, ty))
    };
    steps.into_iter().flat_map(within).collect()
}
