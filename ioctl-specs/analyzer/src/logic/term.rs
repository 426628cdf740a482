// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Symbolic integers. Terms are hash-consed, so equal terms have equal ids, and linear sums are
//! kept in a normal form.

use rustc_hash::FxHashMap;

use crate::ir::{Int, Name, Op};

/// The greatest size that an ioctl number can encode.
pub const MAX_SIZE: i128 = 0x3fff;

/// Bit flags for the inputs that a term depends on.
pub mod on {
    /// The ioctl's argument, or the caller's memory.
    pub const CALLER: u8 = 1;
    /// A 64-bit value from the caller, which could be an address.
    pub const WIDE: u8 = 2;
    pub const COMMAND: u8 = 4;
    pub const SIZE: u8 = 8;
    pub const KERNEL: u8 = 16;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Term(usize);

pub type Range = (i128, i128);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Node {
    /// A constant plus multiples of terms. Those terms are sorted, and are not sums themselves.
    Sum(i128, Vec<(Term, i128)>),
    Argument,
    /// The ioctl number, which is symbolic only while commands are being discovered.
    Command,
    /// The size in the ioctl number, for a command that accepts any size.
    Size,
    /// An unsigned integer read from the caller's memory.
    Input {
        address: Term,
        size: u8,
    },
    /// An `Input` as a spec refers to it: a field in the current element of the buffer at `depth`.
    Field {
        depth: usize,
        offset: i128,
        size: u8,
    },
    Unknown {
        created_at: usize,
        range: Range,
    },
    /// A descriptor that the driver has created.
    Descriptor {
        created_at: usize,
    },
    /// An unknown unsigned integer in kernel memory, unchanged since the time `created_at`.
    Content {
        object: usize,
        offset: Term,
        size: u8,
        created_at: usize,
    },
    /// The start of a kernel object. Accesses through this pointer stay below the offset `end`.
    Address {
        object: usize,
        end: Option<Term>,
    },
    Function(Name),
    Op(Op, Term, Term),
    /// A term reinterpreted as another integer type, keeping its low bits.
    Wrap(Int, Term),
}

struct Entry {
    node: Node,
    range: Range,
    depends: u8,
    /// The latest `created_at` of the term and its operands.
    created_at: usize,
}

#[derive(Default)]
pub struct Terms {
    entries: Vec<Entry>,
    numbers: FxHashMap<Node, Term>,
    stripped: FxHashMap<Term, Term>,
}

impl Terms {
    pub fn node(&self, term: Term) -> &Node {
        &self.entries[term.0].node
    }

    pub fn range(&self, term: Term) -> Range {
        self.entries[term.0].range
    }

    pub fn depends(&self, term: Term) -> u8 {
        self.entries[term.0].depends
    }

    pub fn created_at(&self, term: Term) -> usize {
        self.entries[term.0].created_at
    }

    pub fn as_constant(&self, term: Term) -> Option<i128> {
        let (low, high) = self.range(term);
        (low == high).then_some(low)
    }

    pub fn is_constant(&self, term: Term) -> bool {
        self.as_constant(term).is_some()
    }

    /// Whether `term` depends on a 64-bit value from the caller.
    pub fn is_wide(&self, term: Term) -> bool {
        self.depends(term) & on::WIDE != 0
    }

    /// Whether `sum` contains the address of a kernel object.
    pub fn has_address(&self, sum: Term) -> bool {
        let is_address =
            |(part, _): &(Term, i128)| matches!(self.node(*part), Node::Address { .. });
        self.parts(sum).1.iter().any(is_address)
    }

    pub fn intern(&mut self, node: Node) -> Term {
        if let Some(term) = self.numbers.get(&node) {
            return *term;
        }
        let inner = node.operands();
        let inherited = inner.iter().fold(0, |all, term| all | self.depends(*term));
        let (depends, created_at) = match node {
            Node::Argument | Node::Input { size: 8, .. } => (on::CALLER | on::WIDE, 0),
            Node::Input { .. } | Node::Field { .. } => (on::CALLER, 0),
            Node::Command => (on::COMMAND, 0),
            Node::Size => (on::SIZE, 0),
            Node::Unknown { created_at, .. }
            | Node::Descriptor { created_at }
            | Node::Content { created_at, .. } => (on::KERNEL, created_at),
            Node::Address { .. } | Node::Function(_) => (on::KERNEL, 0),
            Node::Sum(..) | Node::Op(..) | Node::Wrap(..) => (inherited, 0),
        };
        let created_at = inner
            .iter()
            .map(|term| self.created_at(*term))
            .fold(created_at, usize::max);
        let (range, mut term) = (self.range_of(&node), Term(self.entries.len()));
        self.entries.push(Entry {
            node: node.clone(),
            range,
            depends,
            created_at,
        });
        if depends == on::SIZE && !matches!(node, Node::Sum(..) | Node::Size) {
            term = self.simplify_size(term);
        }
        self.numbers.insert(node, term);
        term
    }

    /// Simplifies a term that depends only on the size to a constant or to the size itself, if it
    /// is one. That undoes the shifts and masks with which a driver decodes an ioctl number.
    fn simplify_size(&mut self, term: Term) -> Term {
        let first = self.evaluate(term, 0);
        let always = |value: &dyn Fn(i128) -> Option<i128>| {
            (0..=MAX_SIZE).all(|size| self.evaluate(term, size) == value(size))
        };
        match first {
            Some(first) if always(&|_| Some(first)) => self.constant(first),
            _ if always(&Some) => self.intern(Node::Size),
            _ => term,
        }
    }

    /// The value of a term that depends only on the command, or only on the size.
    pub fn evaluate(&self, term: Term, given: i128) -> Option<i128> {
        match self.node(term) {
            Node::Command | Node::Size => Some(given),
            Node::Sum(constant, parts) => {
                parts.iter().try_fold(*constant, |sum, (part, factor)| {
                    sum.checked_add(self.evaluate(*part, given)?.checked_mul(*factor)?)
                })
            }
            Node::Op(op, a, b) => op.apply(self.evaluate(*a, given)?, self.evaluate(*b, given)?),
            Node::Wrap(int, inner) => Some(int.wrap(self.evaluate(*inner, given)?)),
            _ => None,
        }
    }

    fn range_of(&self, node: &Node) -> Range {
        const ANY: Range = (i128::MIN / 2, i128::MAX / 2);
        match *node {
            Node::Sum(constant, ref parts) => {
                let (mut least, mut most) = (constant, constant);
                for &(part, factor) in parts {
                    let (low, high) = self.range(part);
                    let (a, b) = (low.saturating_mul(factor), high.saturating_mul(factor));
                    least = least.saturating_add(a.min(b));
                    most = most.saturating_add(a.max(b));
                }
                (least, most)
            }
            Node::Argument => Int::ADDRESS.range(),
            Node::Command => Int::unsigned(4).range(),
            Node::Size => (0, MAX_SIZE),
            Node::Input { size, .. } | Node::Field { size, .. } | Node::Content { size, .. } => {
                Int::unsigned(size).range()
            }
            Node::Unknown { range, .. } => range,
            Node::Descriptor { .. } => (0, i32::MAX.into()),
            // Any range will do that excludes NULL and error pointers.
            Node::Address { .. } | Node::Function(_) => (1 << 40, 1 << 60),
            Node::Wrap(int, _) => int.range(),
            Node::Op(op, a, b) => match (op, self.range(a), self.range(b)) {
                (Op::And, (0.., a), (0.., b)) => (0, a.min(b)),
                (Op::And, (0.., high), _) | (Op::And, _, (0.., high)) => (0, high),
                (Op::Or | Op::Xor, (0.., a), (0.., b)) => {
                    (0, i128::MAX >> (a.max(b).max(1).leading_zeros() - 1))
                }
                (Op::Mul, (0.., a), (0.., b)) => (0, a.saturating_mul(b)),
                (Op::Div, (0.., high), (least @ 0.., _)) => (0, high / least.max(1)),
                (Op::Rem, (0.., _), (0.., high)) => (0, high.max(2) - 1),
                (Op::Shr, (0.., high), _) => (0, high),
                _ => ANY,
            },
        }
    }

    pub fn constant(&mut self, value: i128) -> Term {
        self.intern(Node::Sum(value, Vec::new()))
    }

    pub fn parts(&self, term: Term) -> (i128, Vec<(Term, i128)>) {
        match self.node(term) {
            Node::Sum(constant, parts) => (*constant, parts.clone()),
            _ => (0, vec![(term, 1)]),
        }
    }

    pub fn factor(&self, sum: Term, part: Term) -> i128 {
        match self.node(sum) {
            Node::Sum(_, parts) => parts
                .iter()
                .find(|(own, _)| *own == part)
                .map_or(0, |own| own.1),
            _ => (sum == part).into(),
        }
    }

    fn sum(&mut self, constant: i128, mut parts: Vec<(Term, i128)>) -> Term {
        parts.sort_unstable();
        parts.dedup_by(|next, kept| {
            let is_same = next.0 == kept.0;
            kept.1 += if is_same { next.1 } else { 0 };
            is_same
        });
        parts.retain(|(_, factor)| *factor != 0);
        match parts[..] {
            [(only, 1)] if constant == 0 => only,
            _ => self.intern(Node::Sum(constant, parts)),
        }
    }

    /// `a + b * factor`
    pub fn add_scaled(&mut self, a: Term, b: Term, factor: i128) -> Term {
        const LIMIT: u128 = 1 << 96;
        let ((constant, mut parts), (other, more)) = (self.parts(a), self.parts(b));
        let fits = |number: i128| {
            number
                .checked_mul(factor)
                .is_some_and(|product| product.unsigned_abs() < LIMIT)
        };
        if !fits(other) || !more.iter().all(|(_, own)| fits(*own)) {
            let factor = self.constant(factor);
            parts.push((self.intern(Node::Op(Op::Mul, b, factor)), 1));
            return self.sum(constant, parts);
        }
        parts.extend(more.into_iter().map(|(part, own)| (part, own * factor)));
        self.sum(constant + other * factor, parts)
    }

    pub fn add(&mut self, a: Term, b: Term) -> Term {
        self.add_scaled(a, b, 1)
    }

    pub fn sub(&mut self, a: Term, b: Term) -> Term {
        self.add_scaled(a, b, -1)
    }

    pub fn plus(&mut self, term: Term, amount: i128) -> Term {
        let (constant, parts) = self.parts(term);
        self.sum(constant + amount, parts)
    }

    pub fn times(&mut self, term: Term, factor: i128) -> Term {
        let zero = self.constant(0);
        self.add_scaled(zero, term, factor)
    }

    /// The greatest common divisor of the sum's factors, ignoring its constant. Returns 0 for a
    /// constant term.
    pub fn stride(&self, term: Term) -> i128 {
        fn gcd(a: i128, b: i128) -> i128 {
            if b == 0 { a.abs() } else { gcd(b, a % b) }
        }
        let (_, parts) = self.parts(term);
        parts.iter().fold(0, |all, (_, factor)| gcd(all, *factor))
    }

    pub fn divide_exactly(&mut self, term: Term, divisor: i128) -> Option<Term> {
        let (constant, parts) = self.parts(term);
        let divides = divisor != 0 && constant % divisor == 0 && self.stride(term) % divisor == 0;
        let quotients = parts.iter().map(|&(part, own)| (part, own / divisor));
        divides.then(|| self.sum(constant / divisor, quotients.collect()))
    }

    pub fn op(&mut self, op: Op, a: Term, b: Term) -> Term {
        let (low, high) = self.range(a);
        match (op, self.as_constant(a), self.as_constant(b)) {
            (_, Some(a), Some(b)) if op.apply(a, b).is_some() => {
                self.constant(op.apply(a, b).unwrap_or(0))
            }
            (Op::Add, ..) => self.add(a, b),
            (Op::Sub, ..) => self.sub(a, b),
            (Op::Mul | Op::And | Op::Or | Op::Xor, Some(_), None) => self.op(op, b, a),
            (Op::Mul, _, Some(factor)) => self.times(a, factor),
            (Op::Shl, _, Some(shift @ 0..64)) => self.times(a, 1 << shift),
            (Op::Shr, _, Some(shift @ 0..64)) if low >= 0 => {
                let divisor = self.constant(1 << shift);
                self.op(Op::Div, a, divisor)
            }
            (Op::Div, _, Some(divisor)) => self
                .divide_exactly(a, divisor)
                .unwrap_or_else(|| self.intern(Node::Op(op, a, b))),
            (Op::And, _, Some(0)) => b,
            (Op::And, _, Some(mask)) if low >= 0 && high <= mask && mask & (mask + 1) == 0 => a,
            (Op::Or | Op::Xor, _, Some(0)) => a,
            _ => self.intern(Node::Op(op, a, b)),
        }
    }

    /// Wraps a term to an integer type. Non-negative 64-bit sums are assumed not to overflow, which
    /// keeps addresses linear.
    pub fn wrap(&mut self, term: Term, int: Int) -> Term {
        let ((low, high), (least, most)) = (self.range(term), int.range());
        match *self.node(term) {
            _ if low == high => self.constant(int.wrap(low)),
            _ if least <= low && high <= most => term,
            Node::Sum(..) if int == Int::ADDRESS && low >= 0 => term,
            Node::Wrap(inner, of) if inner.size >= int.size => self.wrap(of, int),
            _ => self.intern(Node::Wrap(int, term)),
        }
    }

    pub fn convert(&mut self, term: Term, from: Int, to: Int) -> Term {
        let ((low, high), (least, most)) = (self.range(term), to.range());
        if to.size >= from.size || (least <= low && high <= most) {
            return self.wrap(term, to);
        }
        let mask = self.constant(to.mask());
        let low_bits = self.op(Op::And, term, mask);
        self.wrap(low_bits, to)
    }

    /// Removes the `Wrap` nodes from a sum. The value is the same provided that nothing overflows
    /// or changes sign.
    pub fn strip_wraps(&mut self, term: Term) -> Term {
        if let Some(known) = self.stripped.get(&term) {
            return *known;
        }
        let plain = match *self.node(term) {
            Node::Wrap(_, inner) => self.strip_wraps(inner),
            Node::Sum(..) => self.rebuild(term, &mut Self::strip_wraps),
            _ => term,
        };
        self.stripped.insert(term, plain);
        plain
    }

    /// Rebuilds a term with `change` applied to each of its operands.
    fn rebuild(&mut self, term: Term, change: &mut dyn FnMut(&mut Self, Term) -> Term) -> Term {
        let mut node = self.node(term).clone();
        match node {
            Node::Sum(constant, parts) => {
                let start = self.constant(constant);
                return parts.into_iter().fold(start, |sum, (part, factor)| {
                    let part = change(self, part);
                    self.add_scaled(sum, part, factor)
                });
            }
            Node::Op(op, a, b) => {
                let (a, b) = (change(self, a), change(self, b));
                return self.op(op, a, b);
            }
            Node::Wrap(int, inner) => {
                let inner = change(self, inner);
                return self.wrap(inner, int);
            }
            Node::Input {
                ref mut address, ..
            } => *address = change(self, *address),
            Node::Content { ref mut offset, .. } => *offset = change(self, *offset),
            Node::Address { ref mut end, .. } => *end = end.map(|end| change(self, end)),
            _ => return term,
        }
        self.intern(node)
    }

    /// Replaces the outermost subterms for which `with` returns a replacement.
    pub fn replace(&mut self, term: Term, with: &dyn Fn(&mut Self, Term) -> Option<Term>) -> Term {
        with(self, term)
            .unwrap_or_else(|| self.rebuild(term, &mut |terms, inner| terms.replace(inner, with)))
    }

    pub fn substitute(&mut self, term: Term, old: Term, new: Term) -> Term {
        let created_at = self.created_at(old);
        self.replace(term, &|terms, part| match part == old {
            true => Some(new),
            false => (terms.created_at(part) < created_at).then_some(part),
        })
    }
}

impl Node {
    pub fn operands(&self) -> Vec<Term> {
        match self {
            Node::Sum(_, parts) => parts.iter().map(|(part, _)| *part).collect(),
            Node::Op(_, a, b) => vec![*a, *b],
            Node::Input { address: inner, .. }
            | Node::Content { offset: inner, .. }
            | Node::Wrap(_, inner) => vec![*inner],
            Node::Address { end, .. } => Vec::from_iter(*end),
            _ => Vec::new(),
        }
    }
}
