// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Escape analysis: finds the caller's values that a callee can reach through its arguments, and
//! models calls that are not analysed.

use super::calls::Argument;
use super::memory::{Data, Pointer, Source, Storage, UNBOUNDED, Write};
use super::{Executor, Result, Value};
use crate::ir::{Location, Type};
use crate::logic::{Cond, NEVER, Node, Range, Term, on};

/// How much a value from the caller matters to a spec. Decides whether a call is followed.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Taint {
    None,
    /// A value that may be a descriptor, or is derived from a 64-bit value of the caller's.
    Narrow,
    /// A value that may be an address in the caller's memory.
    Wide,
}

/// A 64-bit value from the caller that is stored in a kernel object, and may be an address.
pub struct HeldAddress {
    pub base: Term,
    pub is_pointer: bool,
    name: Option<String>,
    pub location: Location,
}

impl Executor<'_, '_> {
    /// The range of offsets that a callee may access if it gets `pointer` with the type `ty`. A
    /// pointer to the start of an object that this ioctl created covers the whole object, since
    /// that may be an array, or a larger struct with `ty` as its first member.
    fn extent(&self, pointer: Pointer, ty: &Type) -> Range {
        let Some(start) = self.logic.terms.as_constant(pointer.offset) else {
            return (0, self.end_of(pointer));
        };
        let is_part = start != 0 || self.memory.objects[pointer.object].storage == Storage::Kernel;
        match ty.target().unwrap_or(ty) {
            Type::Record(record) if is_part && pointer.end.is_none() => {
                (start, start + record.size)
            }
            Type::Record(record) if start != 0 => (start, start + record.size),
            _ => (start, self.end_of(pointer)),
        }
    }

    /// The writes to an object that may overlap the given range of offsets.
    fn writes_in(&self, object: usize, (start, end): Range) -> impl Iterator<Item = &Write> {
        self.memory.objects[object].log.iter().filter(move |write| {
            let (low, high) = self.logic.terms.range(write.offset);
            let reach = match write.data {
                Data::Scalar { size, .. } => size.into(),
                Data::Bytes { len, .. } => self.logic.terms.range(len).1,
                Data::Strided { .. } => UNBOUNDED,
            };
            low < end && high.saturating_add(reach).min(write.end) > start
        })
    }

    /// The parts of objects that are reachable from the arguments, and the highest taint among
    /// them.
    fn reachable(&mut self, arguments: &[Argument]) -> (Vec<(usize, Range)>, Taint) {
        let (mut parts, mut taint) = (Vec::new(), Taint::None);
        for Argument { value, ty } in arguments {
            for term in value.terms() {
                taint = taint.max(self.taint_of(term));
                if ty.int().size == 8
                    && let Some(pointer) = self.pointer(term)
                {
                    parts.push((pointer.object, self.extent(pointer, ty)));
                }
            }
        }
        let mut next = 0;
        while let Some(&(object, extent)) = parts.get(next) {
            next += 1;
            let storage = self.memory.objects[object].storage;
            if storage == Storage::Constant {
                continue;
            }
            let (mut terms, mut linked, mut own) = (Vec::new(), Vec::new(), Taint::None);
            for write in self.writes_in(object, extent) {
                match &write.data {
                    Data::Scalar { value, .. } => terms.extend(value.terms()),
                    Data::Strided { terms: each, .. } => terms.extend(each),
                    Data::Bytes {
                        source: Source::Caller(_),
                        len,
                    } if !self.is_discovering => {
                        own = own.max(self.taint_of_copy(object, write.offset, *len));
                    }
                    Data::Bytes {
                        source: Source::Object { object, .. },
                        ..
                    } => linked.push((*object, (0, UNBOUNDED))),
                    Data::Bytes { .. } => {}
                }
            }
            for term in terms {
                own = own.max(self.taint_of(term));
                let parts = self.logic.terms.parts(term).1;
                if parts
                    .iter()
                    .any(|(part, _)| matches!(self.logic.terms.node(*part), Node::Address { .. }))
                    && let Some(pointer) = self.pointer(term)
                {
                    linked.push((
                        pointer.object,
                        (
                            self.logic.terms.as_constant(pointer.offset).unwrap_or(0),
                            self.end_of(pointer),
                        ),
                    ));
                }
            }
            // Almost everything is reachable from a long-lived kernel object, so do not follow its
            // pointers, and count only addresses in it. `exit_checks` examines those objects at the
            // end.
            if storage != Storage::Kernel || own == Taint::Wide {
                taint = taint.max(own);
            }
            for part in linked {
                if storage != Storage::Kernel && !parts.contains(&part) {
                    parts.push(part);
                }
            }
        }
        (parts, taint)
    }

    /// The taint of a copy from the caller, by the widest field of the types through which the
    /// driver has accessed it. With no such type, the copy may hold anything.
    fn taint_of_copy(&self, object: usize, offset: Term, len: Term) -> Taint {
        let holds_all = |(at, ty): &&(Term, Type)| {
            *at == offset
                && matches!(ty, Type::Record(_) | Type::Int(_))
                && ty.size() >= self.logic.terms.range(len).1
        };
        let views = self.views(object).iter().filter(holds_all);
        let widest = views.map(|(_, ty)| {
            ty.leaves()
                .iter()
                .map(|leaf| leaf.ty.size())
                .max()
                .unwrap_or(0)
        });
        match widest.max() {
            Some(..4) => Taint::None,
            Some(4) => Taint::Narrow,
            _ => Taint::Wide,
        }
    }

    fn taint_of(&mut self, term: Term) -> Taint {
        let depends = self.logic.terms.depends(term);
        if self.is_discovering {
            // Only terms that vary with the command's `nr` matter. Its size and direction do not
            // tell commands apart.
            let values = [0, 1, 0x22, 0xff].map(|nr| self.logic.terms.evaluate(term, nr));
            return if values.iter().any(|value| *value != values[0]) {
                Taint::Wide
            } else {
                Taint::None
            };
        }
        let is_descriptor = matches!(self.logic.terms.node(term), Node::Descriptor { .. });
        if self.caller_base(term).is_some() {
            Taint::Wide
        } else if is_descriptor || depends & on::WIDE != 0 || self.descriptor_input(term).is_some()
        {
            Taint::Narrow
        } else {
            Taint::None
        }
    }

    pub(super) fn taint(&mut self, arguments: &[Argument]) -> Taint {
        self.reachable(arguments).1
    }

    /// The possible addresses in the caller's memory that part of an object holds on the current
    /// path.
    pub(super) fn held_addresses(&mut self, object: usize, extent: Range) -> Vec<HeldAddress> {
        let (mut places, mut copied) = (Vec::new(), None);
        for write in self.writes_in(object, extent) {
            let is_wide = |term: Term| self.logic.terms.depends(term) & on::WIDE != 0;
            match &write.data {
                Data::Scalar { size: 8, value } if value.terms().any(is_wide) => {
                    places.push((write.offset, None, write.location.clone()))
                }
                Data::Strided {
                    terms,
                    copied: false,
                    ..
                } if terms.iter().copied().any(is_wide) => {
                    places.push((write.offset, None, write.location.clone()))
                }
                Data::Bytes {
                    source: Source::Caller(_) | Source::Object { .. },
                    ..
                }
                | Data::Strided { copied: true, .. } => {
                    copied = Some(write.location.clone());
                }
                _ => {}
            }
        }
        // Copied bytes count as addresses only where the driver has accessed them through a type
        // with a 64-bit field.
        for (start, ty) in if copied.is_some() {
            self.views(object).to_vec()
        } else {
            Vec::new()
        } {
            for leaf in ty.leaves().into_iter().filter(|leaf| leaf.ty.size() == 8) {
                let offset = self.logic.terms.plus(start, leaf.offset);
                let (low, high) = self.logic.terms.range(offset);
                if low < extent.1 && high >= extent.0 {
                    places.push((offset, Some(leaf), copied.clone().unwrap_or_default()));
                }
            }
        }
        let mut held = Vec::new();
        for (offset, leaf, location) in places {
            let mut value = Value::default();
            self.read(
                Pointer::unbounded(object, offset),
                8,
                usize::MAX,
                self.path,
                &mut value,
            );
            for term in value.terms() {
                if let Some(base) = self.caller_base(term) {
                    let is_pointer = self.findings.pointers.contains_key(&base)
                        || leaf.as_ref().is_some_and(|leaf| leaf.ty.is_pointer());
                    let name = leaf
                        .as_ref()
                        .map(|leaf| leaf.name.clone())
                        .filter(|name| !name.is_empty());
                    held.push(HeldAddress {
                        base,
                        is_pointer,
                        name,
                        location: location.clone(),
                    });
                }
            }
        }
        held.sort_by_key(|held| !held.is_pointer);
        held
    }

    /// Models a call that cannot be analysed. Fails if a possible address in the caller's memory
    /// escapes to the callee.
    pub(super) fn call_opaque(
        &mut self,
        name: &str,
        why: &str,
        arguments: &[Argument],
        ty: &Type,
    ) -> Result<Value> {
        if self.is_discovering {
            if self.taint(arguments) != Taint::None {
                self.findings.opaque_calls.insert(format!(
                    "{}: the command goes to {name}, {why}",
                    self.location
                ));
            }
            return self.skip_call(arguments, ty);
        }
        let escapes = |is_pointer, field: Option<String>| {
            let what = if is_pointer {
                "a pointer of the caller's"
            } else {
                "what may be an address of the caller's"
            };
            let field = field.map(|field| format!(" ({field})")).unwrap_or_default();
            format!("{what}{field} goes to {name}, {why}")
        };
        for Argument { value, ty } in arguments {
            for (guard, term) in &value.0 {
                let is_made_of_callers =
                    ty.is_pointer() && self.logic.terms.depends(*term) == on::CALLER | on::WIDE;
                let is_address =
                    is_made_of_callers || (self.caller_base(*term).is_some() && ty.int().size == 8);
                if is_address && self.logic.conds.and(self.path, *guard) != NEVER {
                    return self.fail(escapes(ty.is_pointer(), None));
                }
            }
        }
        let (parts, taint) = self.reachable(arguments);
        for (object, extent) in parts {
            if self.memory.objects[object].storage != Storage::Constant
                && let Some(held) = self.held_addresses(object, extent).into_iter().next()
            {
                return self.fail(escapes(held.is_pointer, held.name));
            }
        }
        if taint != Taint::None {
            self.findings.opaque_calls.insert(name.to_owned());
        }
        self.skip_call(arguments, ty)
    }

    /// Models a call that need not be analysed: its result is unknown, and so is whatever its
    /// non-const pointer arguments point to.
    pub(super) fn skip_call(&mut self, arguments: &[Argument], ty: &Type) -> Result<Value> {
        for Argument { value, ty } in arguments {
            self.note_use(value);
            if !matches!(
                ty,
                Type::Pointer {
                    constant: false,
                    ..
                } | Type::Array(..)
            ) {
                continue;
            }
            for (guard, term) in &value.0 {
                let Some(pointer) = self.pointer(*term) else {
                    continue;
                };
                let (path, (start, end)) = (
                    self.logic.conds.and(self.path, *guard),
                    self.extent(pointer, ty),
                );
                if path != NEVER && self.memory.objects[pointer.object].storage != Storage::Constant
                {
                    self.havoc(pointer.object, (start, end), path);
                }
            }
        }
        Ok(self.unknown(ty))
    }

    /// Makes a range of an object unknown, under the condition `path`.
    pub(super) fn havoc(&mut self, object: usize, (start, end): Range, path: Cond) {
        let (offset, len) = (
            self.logic.terms.constant(start),
            self.logic.terms.constant(end - start),
        );
        let source = Source::Unknown {
            created_at: self.tick(),
        };
        self.write(
            Pointer::unbounded(object, offset),
            path,
            Data::Bytes { len, source },
        );
    }
}
