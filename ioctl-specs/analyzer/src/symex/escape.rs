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
        let is_part = start != 0 || self.storage(pointer.object) == Storage::Kernel;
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
            let reach = write.data.max_len(&self.logic.terms);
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
            let storage = self.storage(object);
            if storage == Storage::Constant {
                continue;
            }
            let (mut terms, mut linked, mut own) = (Vec::new(), Vec::new(), Taint::None);
            for write in self.writes_in(object, extent) {
                match &write.data {
                    Data::Scalar(_, value) => terms.extend(value.terms()),
                    Data::Strided { terms: each, .. } => terms.extend(each),
                    Data::Bytes(len, Source::Caller(_)) if !self.is_discovering => {
                        own = own.max(self.taint_of_copy(object, write.offset, *len));
                    }
                    Data::Bytes(_, Source::Object(from, _)) => {
                        linked.push((from.object, (0, UNBOUNDED)))
                    }
                    Data::Bytes(..) => {}
                }
            }
            for term in terms {
                own = own.max(self.taint_of(term));
                if self.logic.terms.has_address(term)
                    && let Some(pointer) = self.pointer(term)
                {
                    let start = self.logic.terms.as_constant(pointer.offset).unwrap_or(0);
                    linked.push((pointer.object, (start, self.end_of(pointer))));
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
                .fold(0, i128::max)
        });
        match widest.max() {
            Some(..4) => Taint::None,
            Some(4) => Taint::Narrow,
            _ => Taint::Wide,
        }
    }

    fn taint_of(&mut self, term: Term) -> Taint {
        if self.is_discovering {
            // Only terms that vary with the command's `nr` matter. Its size and direction do not
            // tell commands apart.
            let values = [0, 1, 0x22, 0xff].map(|nr| self.logic.terms.evaluate(term, nr));
            let varies = values.iter().any(|value| *value != values[0]);
            return if varies { Taint::Wide } else { Taint::None };
        }
        let is_descriptor = matches!(self.logic.terms.node(term), Node::Descriptor { .. });
        let is_wide = self.logic.terms.is_wide(term);
        if self.caller_base(term).is_some() {
            Taint::Wide
        } else if is_descriptor || is_wide || self.descriptor_input(term).is_some() {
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
            let is_wide = |term: Term| self.logic.terms.is_wide(term);
            match &write.data {
                Data::Scalar(8, value) if value.terms().any(is_wide) => {
                    places.push((write.offset, None, write.location.clone()))
                }
                Data::Strided {
                    terms,
                    copied: false,
                    ..
                } if terms.iter().copied().any(is_wide) => {
                    places.push((write.offset, None, write.location.clone()))
                }
                Data::Bytes(_, Source::Caller(_) | Source::Object(..))
                | Data::Strided { copied: true, .. } => {
                    copied = Some(write.location.clone());
                }
                _ => {}
            }
        }
        // Copied bytes count as addresses only where the driver has accessed them through a type
        // with a 64-bit field.
        let views = copied.as_ref().map(|_| self.views(object).to_vec());
        for (start, ty) in views.unwrap_or_default() {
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
            let value = self.value_at(Pointer::unbounded(object, offset), 8, self.path);
            for term in value.terms() {
                if let Some(base) = self.caller_base(term) {
                    let is_pointer = self.findings.pointers.contains_key(&base)
                        || leaf.as_ref().is_some_and(|leaf| leaf.ty.is_pointer());
                    let name = leaf.as_ref().map(|leaf| leaf.name.clone());
                    held.push(HeldAddress {
                        base,
                        is_pointer,
                        name: name.filter(|name| !name.is_empty()),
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
                if is_address && self.path_where(*guard) != NEVER {
                    return self.fail(escapes(ty.is_pointer(), None));
                }
            }
        }
        let (parts, taint) = self.reachable(arguments);
        for (object, extent) in parts {
            if self.storage(object) != Storage::Constant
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
            match ty {
                Type::Pointer { constant, .. } if !constant => {}
                Type::Array(..) => {}
                _ => continue,
            }
            for (guard, term) in &value.0 {
                let Some(pointer) = self.pointer(*term) else {
                    continue;
                };
                let path = self.path_where(*guard);
                if path != NEVER && self.storage(pointer.object) != Storage::Constant {
                    self.havoc(pointer.object, self.extent(pointer, ty), path);
                }
            }
        }
        Ok(self.unknown(ty))
    }

    /// Makes a range of an object unknown, under the condition `path`.
    pub(super) fn havoc(&mut self, object: usize, (start, end): Range, path: Cond) {
        let pointer = Pointer::unbounded(object, self.logic.terms.constant(start));
        let len = self.logic.terms.constant(end - start);
        let source = Source::Unknown(self.tick());
        self.write(pointer, path, Data::Bytes(len, source));
    }
}
