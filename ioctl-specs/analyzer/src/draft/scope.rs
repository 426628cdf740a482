// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Renders a term in the spec language, using the names of the fields that are in scope for a rule.

use super::buffer_tree::Element;
use crate::ir::{Field, Op, Type};
use crate::logic::{Node, Term, Terms};

/// The current element of a buffer.
#[derive(Clone)]
pub struct Level {
    pub ty: Type,
    /// The offsets and sizes of the element's pointers and descriptors, which no expression may
    /// read.
    pub hidden: Vec<(i128, i128)>,
}

/// The enclosing elements, from the argument inwards.
#[derive(Clone, Default)]
pub struct Scope(pub Vec<Level>);

/// Replaces the term's reads of the caller's memory by fields of `elements`, where possible.
pub fn to_fields(terms: &mut Terms, term: Term, elements: &[Element]) -> Term {
    terms.replace(term, &|terms, part| {
        let Node::Input { address, size } = *terms.node(part) else {
            return None;
        };
        let field = elements.iter().enumerate().find_map(|(depth, element)| {
            let offset = terms.sub(address, element.start);
            Some(Node::Field {
                depth,
                offset: terms.as_constant(offset)?,
                size,
            })
        });
        Some(field.map_or(part, |field| terms.intern(field)))
    })
}

pub fn from_fields(terms: &mut Terms, term: Term, elements: &[Element]) -> Term {
    terms.replace(term, &|terms, part| {
        let Node::Field {
            depth,
            offset,
            size,
        } = *terms.node(part)
        else {
            return None;
        };
        let address = terms.plus(elements.get(depth)?.start, offset);
        Some(terms.intern(Node::Input { address, size }))
    })
}

/// The field's name in a spec. A name without lower-case letters gets a leading dot, or it would be
/// parsed as a constant.
pub fn field_name(field: &Field) -> String {
    let first = field.name.split(['.', '[']).next().unwrap_or_default();
    match first {
        "" => "self".to_owned(),
        _ if first.contains(|c: char| c.is_ascii_lowercase()) => field.name.clone(),
        _ => format!(".{}", field.name),
    }
}

pub fn number(value: i128) -> String {
    if value > 4096 {
        format!("{value:#x}")
    } else {
        value.to_string()
    }
}

impl Scope {
    fn field(&self, depth: usize, offset: i128, size: i128) -> Option<String> {
        let Level { ty, hidden } = self.0.get(depth)?;
        let overlaps = |&(start, len): &(i128, i128)| offset < start + len && start < offset + size;
        if hidden.iter().any(overlaps) {
            return None;
        }
        let is_it = |leaf: &Field| {
            leaf.offset == offset
                && matches!(leaf.ty, Type::Int(_) | Type::Bool)
                && leaf.ty.size() == size
        };
        let leaf = ty.leaves().into_iter().find(is_it)?;
        let first = leaf.name.split(['.', '[']).next().unwrap_or_default();
        let shadows = |inner: &Level| match &inner.ty {
            Type::Record(record) => record.field(first).is_some(),
            _ => first.is_empty(),
        };
        (!self.0[depth + 1..].iter().any(shadows)).then(|| field_name(&leaf))
    }

    /// Returns `None` if the spec language cannot express the term. The language's arithmetic is
    /// unsigned, so sums with negative parts are rejected.
    pub fn render(&self, terms: &Terms, term: Term) -> Option<String> {
        let operand = |inner: Term| {
            let text = self.render(terms, inner)?;
            Some(if text.contains(' ') {
                format!("({text})")
            } else {
                text
            })
        };
        match *terms.node(term) {
            Node::Size => Some("size".to_owned()),
            Node::Field {
                depth,
                offset,
                size,
            } => self.field(depth, offset, size.into()),
            Node::Sum(constant @ 0.., ref parts) => {
                let product = |&(part, factor): &(Term, i128)| match factor {
                    1 => operand(part),
                    2.. => Some(format!("{} * {}", operand(part)?, number(factor))),
                    _ => None,
                };
                let mut summands = parts.iter().map(product).collect::<Option<Vec<_>>>()?;
                summands.extend((constant != 0 || parts.is_empty()).then(|| number(constant)));
                Some(summands.join(" + "))
            }
            // This mask comes from a cast to a narrower type. Reject it, so that the clearer bound
            // without the mask is chosen.
            Node::Op(Op::And, _, mask) if terms.as_constant(mask) == Some(u32::MAX.into()) => None,
            Node::Op(op, a, b) => {
                let sign = match op {
                    Op::Mul => "*",
                    Op::Div if terms.is_constant(b) => "/",
                    Op::And => "&",
                    Op::Or => "|",
                    Op::Shl => "<<",
                    Op::Shr => ">>",
                    _ => return None,
                };
                Some(format!("{} {sign} {}", operand(a)?, operand(b)?))
            }
            _ => None,
        }
    }
}
