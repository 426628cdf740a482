// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Pairs the fields of a type's i386 layout with those of its 64-bit one, by their names.

use std::collections::HashMap;

use devfile_table::format::{MOVE_SIGNED, Move};

use super::{Outcome, Unions};
use crate::c::types::{Kind, Member, Type};

/// A member whose name has one of these may exist in only one of the layouts.
const FILLER_NAMES: [&str; 3] = ["pad", "reserved", "unused"];

/// The members to leave out of a union for which no rule chooses one, tried in turn until the rest
/// agree. A pointer is in use only where a rule follows it, and a byte array beside a struct only
/// gives the union its size.
const UNLIKELY: [fn(&Type) -> bool; 5] = [
    |_| false,
    |ty| ty.kind == Kind::Pointer,
    |ty| ty.kind == Kind::Pointer || is_bytes(ty),
    |ty| !ty.hazards().is_empty(),
    |ty| !ty.hazards().is_empty() || is_bytes(ty),
];

fn is_bytes(ty: &Type) -> bool {
    matches!(&ty.kind, Kind::Array { element, .. } if element.size == 1)
}

/// A value in both layouts.
#[derive(Clone, Copy)]
struct Both<T> {
    narrow: T,
    wide: T,
}

impl Both<u32> {
    fn plus(self, narrow: u32, wide: u32) -> Self {
        Both {
            narrow: self.narrow + narrow,
            wide: self.wide + wide,
        }
    }
}

/// A [`Move`] before it is encoded.
#[derive(Clone, Copy)]
pub struct Span {
    at: Both<u32>,
    width: Both<u32>,
    count: u32,
    signed: bool,
    mask: u16,
    value: u16,
}

impl Span {
    fn new(at: Both<u32>, narrow: u32, wide: u32, signed: bool) -> Span {
        Span {
            at,
            width: Both { narrow, wide },
            count: 1,
            signed: signed && narrow != wide,
            mask: 0,
            value: 0,
        }
    }

    fn only_if(self, mask: u16, value: u16) -> Span {
        Span {
            mask: self.mask | mask,
            value: self.value | value,
            ..self
        }
    }

    fn is_copy(&self) -> bool {
        self.width.narrow == self.width.wide
    }

    /// Whether it leaves its bytes where they are.
    pub fn changes_nothing(&self) -> bool {
        self.is_copy() && self.at.narrow == self.at.wide && self.mask == 0
    }

    /// Each wide byte of a single field, with the narrow byte that it comes from, if any.
    fn bytes(self) -> impl Iterator<Item = (u32, Option<u32>)> {
        let source = move |i: u32| (i < self.width.narrow).then_some(self.at.narrow + i);
        (0..self.width.wide).map(move |i| (self.at.wide + i, source(i)))
    }

    /// Takes `next` in, if it continues this span.
    fn absorb(&mut self, next: &Span) -> bool {
        let continues = next.at.narrow == self.at.narrow + self.count * self.width.narrow
            && next.at.wide == self.at.wide + self.count * self.width.wide
            && (next.signed, next.mask, next.value) == (self.signed, self.mask, self.value);
        if continues && self.is_copy() && next.is_copy() {
            self.width.narrow += next.width.narrow;
            self.width.wide += next.width.wide;
        } else if continues
            && (next.width.narrow, next.width.wide) == (self.width.narrow, self.width.wide)
        {
            self.count += 1;
        } else {
            return false;
        }
        true
    }

    fn encode(&self) -> Option<Move> {
        let half = |value: u32| u16::try_from(value).ok().map(Into::into);
        Some(Move {
            narrow: half(self.at.narrow)?,
            wide: half(self.at.wide)?,
            narrow_width: half(self.width.narrow)?,
            wide_width: half(self.width.wide)?,
            count: half(self.count)?,
            flags: if self.signed { MOVE_SIGNED } else { 0 }.into(),
            mask: self.mask.into(),
            value: self.value.into(),
        })
    }
}

/// Joins adjacent spans. `None` if one lies beyond what a [`Move`] can name.
pub fn encode(spans: &[Span]) -> Option<Vec<Move>> {
    let mut spans = spans.to_vec();
    spans.dedup_by(|next, last| last.absorb(next));
    spans.iter().map(Span::encode).collect()
}

/// Whether every field has the same place and size in both layouts.
pub fn is_same(wide: &Type, narrow: &Type) -> bool {
    wide.size == narrow.size
        && match (&wide.kind, &narrow.kind) {
            (Kind::Integer { .. }, Kind::Integer { .. }) | (Kind::Other, Kind::Other) => true,
            (Kind::Array { element: a, .. }, Kind::Array { element: b, .. }) => is_same(a, b),
            (Kind::Record(a), Kind::Record(b)) => {
                let same = |(a, b): (&Member, &Member)| {
                    (&a.name, a.offset) == (&b.name, b.offset) && is_same(&a.ty, &b.ty)
                };
                a.len() == b.len() && a.iter().zip(b).all(same)
            }
            _ => false,
        }
}

/// Lists the members of the unions that cannot be converted without knowing the active one.
pub fn find_unions(wide: &Type, narrow: &Type) -> Outcome<Unions> {
    Ok(Pairing::run(wide, narrow, &Unions::default())?.0.found)
}

/// The spans that convert an element, given the union members that rules can make active.
pub fn spans(wide: &Type, narrow: &Type, unions: &Unions) -> Outcome<Vec<Span>> {
    let (pairing, spans) = Pairing::run(wide, narrow, unions)?;
    match pairing.undecided {
        Some(name) => Err(format!(
            "nothing tells when `{name}` is its union's active member"
        )),
        None => Ok(spans),
    }
}

struct Pairing<'a> {
    known: &'a Unions,
    found: Unions,
    /// A member of the first union for which there is no conversion if no rule chooses one.
    undecided: Option<String>,
}

/// A union's member, and the spans that convert it.
type Alternative<'a> = (&'a Member, Vec<Span>);

impl<'a> Pairing<'a> {
    fn run(wide: &Type, narrow: &Type, known: &'a Unions) -> Outcome<(Self, Vec<Span>)> {
        let mut pairing = Pairing {
            known,
            found: Unions::default(),
            undecided: None,
        };
        let spans = pairing.pair(wide, narrow, Both { narrow: 0, wide: 0 })?;
        Ok((pairing, spans))
    }

    fn pair(&mut self, wide: &Type, narrow: &Type, at: Both<u32>) -> Outcome<Vec<Span>> {
        let whole = |signed| Ok(vec![Span::new(at, narrow.size, wide.size, signed)]);
        match (&wide.kind, &narrow.kind) {
            _ if wide.size == 0 || narrow.size == 0 => Ok(Vec::new()),
            _ if is_same(wide, narrow) => whole(false),
            (Kind::Pointer, Kind::Pointer) => whole(false),
            (Kind::Integer { .. }, &Kind::Integer { signed }) if narrow.size < wide.size => {
                whole(signed)
            }
            (Kind::Record(wide), Kind::Record(narrow)) => self.members(wide, narrow, at),
            (
                Kind::Array { element, count },
                Kind::Array {
                    element: other,
                    count: other_count,
                },
            ) => {
                let length = wide.size.min(narrow.size);
                // Bytes that pad a struct, or a bitmap of longs.
                if element.is_integer() && (element.size == 1 || wide.size == narrow.size) {
                    return Ok(vec![Span::new(at, length, length, false)]);
                }
                if count != other_count {
                    return Err("an array has another length".to_owned());
                }
                let mut spans = Vec::new();
                for index in 0..*count {
                    let at = at.plus(index * other.size, index * element.size);
                    spans.extend(self.pair(element, other, at)?);
                }
                Ok(spans)
            }
            _ => Err("a field has another type".to_owned()),
        }
    }

    fn members(&mut self, wide: &[Member], narrow: &[Member], at: Both<u32>) -> Outcome<Vec<Span>> {
        let (mut unpaired, mut parts) = (Vec::from_iter(narrow), Vec::new());
        let found_before = self.found.count();
        for member in wide {
            let Some(index) = unpaired.iter().position(|it| it.name == member.name) else {
                check_is_filler(member)?;
                continue;
            };
            let other = unpaired.remove(index);
            let at = at.plus(other.offset, member.offset);
            parts.push((member, self.pair(&member.ty, &other.ty, at)?));
        }
        unpaired.into_iter().try_for_each(check_is_filler)?;
        if parts.len() < 2 || wide.iter().any(|member| member.offset != 0) {
            return Ok(parts.into_iter().flat_map(|(_, spans)| spans).collect());
        }

        let merged = merge(parts.iter()).filter(|_| self.found.count() == found_before);
        Ok(merged.unwrap_or_else(|| self.ambiguous_union(parts, at.wide)))
    }

    /// Converts the active member if a rule names one, and otherwise all the rest.
    fn ambiguous_union(&mut self, parts: Vec<Alternative>, offset: u32) -> Vec<Span> {
        let (mut spans, mut rest, mut any) = (Vec::new(), Vec::new(), 0);
        for (member, own) in parts {
            self.found.add(offset, &member.ty);
            match self.known.bit(offset, &member.ty) {
                0 => rest.push((member, own)),
                bit => {
                    any |= bit;
                    spans.extend(own.into_iter().map(|it| it.only_if(bit, bit)));
                }
            }
        }
        let usual = UNLIKELY.iter().find_map(|is_unlikely| {
            let mut likely = rest.iter().filter(|it| !is_unlikely(&it.0.ty)).peekable();
            (rest.is_empty() || likely.peek().is_some()).then(|| merge(likely))?
        });
        if usual.is_none() && self.undecided.is_none() {
            self.undecided = Some(rest[0].0.name.clone().unwrap_or_default());
        }
        spans.extend(usual.into_iter().flatten().map(|it| it.only_if(any, 0)));
        spans
    }
}

fn check_is_filler(member: &Member) -> Outcome<()> {
    let name = member.name.as_deref().unwrap_or("a nameless member");
    match member.ty.size == 0 || FILLER_NAMES.iter().any(|word| name.contains(word)) {
        true => Ok(()),
        false => Err(format!("only one of the layouts has `{name}`")),
    }
}

/// Returns spans that convert all of these members at once, unless they put a byte in different
/// places. Where they only disagree on a sign, the first member counts.
fn merge<'a, 'm: 'a>(members: impl Iterator<Item = &'a Alternative<'m>>) -> Option<Vec<Span>> {
    let (mut sources, mut targets, mut merged) = (HashMap::new(), HashMap::new(), Vec::new());
    for span in members.flat_map(|(_, spans)| spans) {
        let known = sources.len();
        for (wide, narrow) in span.bytes() {
            if *sources.entry(wide).or_insert(narrow) != narrow
                || narrow.is_some_and(|narrow| *targets.entry(narrow).or_insert(wide) != wide)
            {
                return None;
            }
        }
        if sources.len() > known {
            merged.push(*span);
        }
    }
    Some(merged)
}
