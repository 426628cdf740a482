// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! The model of kernel memory. Each object is a log of the guarded writes to it.
//!
//! The target of each unknown pointer is a separate object, which is assumed not to alias any
//! other.

use itertools::Itertools;
use rustc_hash::FxHashMap;

use super::{Executor, Result, Value};
use crate::ir::{Int, Location, Name, Type};
use crate::logic::{ALWAYS, Cond, NEVER, Node, Term, Terms};

/// A length that covers any object.
pub const UNBOUNDED: i128 = 1 << 62;

#[derive(Clone, Copy, PartialEq)]
pub enum Storage {
    Stack,
    Heap,
    /// The object existed before the ioctl, and outlives it.
    Kernel,
    Constant,
}

pub struct Object {
    pub storage: Storage,
    pub created_at: usize,
    pub log: Vec<Write>,
    /// The types through which the driver has accessed the object, each with its offset.
    pub views: Vec<(Term, Type)>,
}

#[derive(Clone)]
pub struct Write {
    pub path: Cond,
    pub offset: Term,
    /// The write stays below this offset.
    pub end: i128,
    pub data: Data,
    pub location: Location,
}

#[derive(Clone)]
pub enum Data {
    /// The size in bytes, and the value.
    Scalar(u8, Value),
    /// The length, and where the bytes come from.
    Bytes(Term, Source),
    /// A summary of a loop's writes at `offset + stride * iteration`. Each element is one of
    /// `terms`, or, if `copied`, a copy of the caller's memory at that address.
    Strided {
        iteration: Term,
        stride: i128,
        size: i128,
        terms: Vec<Term>,
        copied: bool,
    },
}

impl Data {
    /// The greatest number of bytes that the write may cover.
    pub fn max_len(&self, terms: &Terms) -> i128 {
        match *self {
            Data::Scalar(size, _) => size.into(),
            Data::Bytes(len, _) => terms.range(len).1,
            Data::Strided { .. } => UNBOUNDED,
        }
    }
}

#[derive(Clone, Copy)]
pub enum Source {
    Zero,
    /// Bytes that unanalysed code may have changed, at the given time. Addresses among them are
    /// assumed to be unchanged.
    Unknown(usize),
    Caller(Term),
    /// A copy from another object, as that was when its log had the given length.
    Object(Pointer, usize),
}

#[derive(Default)]
pub struct Memory {
    pub objects: Vec<Object>,
    /// The object of each write, in order, so that writes can be rolled back.
    pub journal: Vec<usize>,
    globals: FxHashMap<Name, usize>,
    behind: FxHashMap<Term, usize>,
}

impl Memory {
    pub fn record(&mut self, object: usize, write: Write) {
        self.objects[object].log.push(write);
        self.journal.push(object);
    }
}

#[derive(Clone, Copy)]
pub struct Pointer {
    pub object: usize,
    pub offset: Term,
    pub end: Option<Term>,
}

impl Pointer {
    pub fn new(object: usize, offset: Term, end: Option<Term>) -> Pointer {
        Pointer {
            object,
            offset,
            end,
        }
    }

    pub fn unbounded(object: usize, offset: Term) -> Pointer {
        Pointer::new(object, offset, None)
    }
}

impl Executor<'_, '_> {
    pub(super) fn new_object(&mut self, storage: Storage) -> usize {
        let created_at = self.tick();
        self.memory.objects.push(Object {
            storage,
            created_at,
            log: Vec::new(),
            views: Vec::new(),
        });
        self.memory.objects.len() - 1
    }

    pub(super) fn address_of(&mut self, object: usize) -> Value {
        let address = Node::Address { object, end: None };
        self.logic.terms.intern(address).into()
    }

    pub(super) fn global(&mut self, name: &Name) -> Result<Value> {
        if let Some(object) = self.memory.globals.get(name) {
            return Ok(self.address_of(*object));
        }
        let global = self.program.definitions.globals.get(name);
        let global = global.filter(|global| global.constant).cloned();
        let object = self.new_object(match global {
            Some(_) => Storage::Constant,
            None => Storage::Kernel,
        });
        self.memory.globals.insert(name.clone(), object);
        match global {
            Some(global) => {
                let frame = std::mem::take(&mut self.frame);
                let path = std::mem::replace(&mut self.path, ALWAYS);
                self.initialize(object, &global.ty, Some(&global.initializer))?;
                (self.frame, self.path) = (frame, path);
            }
            None => self.memory.objects[object].created_at = 0,
        }
        Ok(self.address_of(object))
    }

    /// Resolves an address to a kernel object. Returns `None` for a constant, and for an address in
    /// the caller's memory.
    pub(super) fn pointer(&mut self, address: Term) -> Option<Pointer> {
        let address = self.logic.terms.strip_wraps(address);
        let terms = &self.logic.terms;
        let (_, parts) = terms.parts(address);
        let bases = parts.into_iter().filter(|(_, factor)| *factor == 1);
        let rank = |part: &Term| match terms.node(*part) {
            Node::Address { .. } => 0,
            Node::Content { size: 8, .. } => 1,
            _ if terms.range(*part).1 > i128::from(u32::MAX) => 2,
            _ => 3,
        };
        let base = bases.map(|(part, _)| part).min_by_key(rank)?;
        let offset = self.logic.terms.sub(address, base);
        let object = match *self.logic.terms.node(base) {
            Node::Address { object, end } => return Some(Pointer::new(object, offset, end)),
            Node::Argument | Node::Input { .. } | Node::Function(_) => return None,
            _ => self.memory.behind.get(&base).copied(),
        };
        let object = object.unwrap_or_else(|| {
            let object = self.new_object(Storage::Kernel);
            self.memory.objects[object].created_at = self.logic.terms.created_at(base);
            self.memory.behind.insert(base, object);
            object
        });
        Some(Pointer::unbounded(object, offset))
    }

    /// The possible targets of `address` on the current path, each with its condition.
    pub(super) fn targets(&mut self, address: &Value) -> Result<Vec<(Cond, Option<Pointer>)>> {
        let mut targets = Vec::new();
        for (guard, term) in &address.0 {
            let path = self.path_where(*guard);
            if path != NEVER {
                let pointer = self.pointer(*term);
                if pointer.is_none() && self.caller_base(*term).is_some() {
                    return self
                        .fail("the driver uses an address from the caller as one of the kernel's");
                }
                targets.push((path, pointer));
            }
        }
        Ok(targets)
    }

    pub(super) fn bound(&mut self, address: &Value, size: i128) -> Value {
        let mut bounded = Value::default();
        for (guard, mut term) in address.0.iter().copied() {
            if let Some(Pointer { object, offset, .. }) = self.pointer(term) {
                let end = Some(self.logic.terms.plus(offset, size));
                let start = self.logic.terms.intern(Node::Address { object, end });
                term = self.logic.terms.add(start, offset);
            }
            bounded.add(&mut self.logic.conds, guard, term);
        }
        bounded
    }

    /// Records that the driver uses `address` as a pointer to `ty`.
    pub(super) fn view(&mut self, address: &Value, ty: &Type) {
        let is_same = |known: &Type| match (known, ty) {
            (Type::Record(known), Type::Record(new)) => known.name == new.name,
            _ => {
                std::mem::discriminant(known) == std::mem::discriminant(ty)
                    && known.size() == ty.size()
            }
        };
        for term in address.terms() {
            if let Some(Pointer { object, offset, .. }) = self.pointer(term) {
                let Object { views, storage, .. } = &mut self.memory.objects[object];
                let is_new = !views
                    .iter()
                    .any(|(at, known)| *at == offset && is_same(known));
                if is_new && *storage != Storage::Constant && !matches!(ty, Type::Void) {
                    views.push((offset, ty.clone()));
                }
            } else if let Some(base) = self.caller_base(term) {
                let types = self.findings.pointers.entry(base).or_default();
                if !types.iter().any(is_same) {
                    types.push(ty.clone());
                }
            }
        }
    }

    pub(super) fn end_of(&self, pointer: Pointer) -> i128 {
        let constant = |end| self.logic.terms.as_constant(end);
        pointer.end.and_then(constant).unwrap_or(UNBOUNDED)
    }

    pub(super) fn write(&mut self, pointer: Pointer, path: Cond, data: Data) {
        let write = Write {
            path,
            offset: pointer.offset,
            end: self.end_of(pointer),
            data,
            location: self.location.clone(),
        };
        self.memory.record(pointer.object, write);
    }

    pub(super) fn storage(&self, object: usize) -> Storage {
        self.memory.objects[object].storage
    }

    pub(super) fn is_older(&self, object: usize, clock: usize) -> bool {
        let object = &self.memory.objects[object];
        object.created_at < clock && object.storage != Storage::Constant
    }

    /// Removes and returns the writes made since the journal had the length `journal`, to objects
    /// created before `clock`. Newer objects keep their writes, since a pointer to one may survive.
    pub(super) fn roll_back(&mut self, journal: usize, clock: usize) -> Vec<(usize, Write)> {
        let (mut writes, created_at) = (Vec::new(), self.tick());
        let mut younger = self.memory.journal.split_off(journal);
        for &object in younger.iter().rev() {
            if self.is_older(object, clock) {
                let write = self.memory.objects[object].log.pop();
                writes.extend(write.map(|write| (object, write)));
            }
        }
        writes.reverse();
        younger.retain(|object| !self.is_older(*object, clock));
        for object in younger.into_iter().sorted_unstable().dedup() {
            for index in 0..self.memory.objects[object].log.len() {
                // This copy refers to writes that were just removed, so its contents become
                // unknown.
                if let Data::Bytes(len, Source::Object(from, writes)) =
                    self.memory.objects[object].log[index].data
                    && writes > self.memory.objects[from.object].log.len()
                {
                    self.memory.objects[object].log[index].data =
                        Data::Bytes(len, Source::Unknown(created_at));
                }
            }
        }
        writes
    }

    /// Stores `value` at `address`. For an array or a record, `value` is the address to copy from.
    pub(super) fn store(&mut self, address: &Value, value: &Value, ty: &Type) -> Result<()> {
        if ty.is_aggregate() {
            let len = self.number(ty.size());
            self.view(address, ty);
            return self.copy(address, value, &len);
        }
        for (path, pointer) in self.targets(address)? {
            if let Some(pointer) = pointer {
                if self.storage(pointer.object) != Storage::Stack {
                    self.note_use(value);
                }
                self.write(pointer, path, Data::Scalar(ty.int().size, value.clone()));
            }
        }
        Ok(())
    }

    pub(super) fn fill(&mut self, address: &Value, len: &Value, source: Source) -> Result<()> {
        for (path, pointer) in self.targets(address)? {
            for (guard, len) in &len.0 {
                let path = self.logic.conds.and(path, *guard);
                let len = self.logic.terms.strip_wraps(*len);
                let is_empty = path == NEVER || self.logic.terms.as_constant(len) == Some(0);
                if let Some(pointer) = pointer.filter(|_| !is_empty) {
                    self.write(pointer, path, Data::Bytes(len, source));
                }
            }
        }
        Ok(())
    }

    pub(super) fn copy(&mut self, to: &Value, from: &Value, len: &Value) -> Result<()> {
        let outer = self.path;
        for (path, pointer) in self.targets(from)? {
            let source = match pointer {
                Some(from) => Source::Object(from, self.memory.objects[from.object].log.len()),
                None => Source::Unknown(self.tick()),
            };
            self.path = path;
            self.fill(to, len, source)?;
        }
        self.path = outer;
        Ok(())
    }

    pub(super) fn load(&mut self, address: &Value, int: Int) -> Result<Value> {
        let (mut bits, in_loop_test) = (Value::default(), std::mem::take(&mut self.in_loop_test));
        for (path, pointer) in self.targets(address)? {
            match pointer {
                Some(pointer) => self.read(pointer, int.size, usize::MAX, path, &mut bits),
                None => {
                    let term = self.unknown_in(int.range());
                    bits.add(&mut self.logic.conds, path, term);
                }
            }
        }
        self.in_loop_test = in_loop_test;
        let value = self.map(&bits, |terms, term| terms.wrap(term, int));
        Ok(self.simplify(value, int))
    }
}
