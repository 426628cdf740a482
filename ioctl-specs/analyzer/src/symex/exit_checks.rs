// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Checks the state when the handler returns. No pointer from the caller may have escaped into
//! long-lived kernel memory, and each new descriptor must have been returned in a field.

use super::memory::{Data, Source, Storage, UNBOUNDED};
use super::{Executor, Result, fail};
use crate::ir::Location;
use crate::logic::{NEVER, Range, Term};

const WHOLE: Range = (-UNBOUNDED, UNBOUNDED);

impl Executor<'_, '_> {
    pub(super) fn check_exit_state(&mut self) -> Result<()> {
        self.check_kept()?;
        self.check_published_pointers()?;
        let mut made = self.findings.new_descriptors.iter();
        match made.find(|(descriptor, _)| !self.findings.returned_descriptors.contains(descriptor))
        {
            Some((_, location)) => fail(
                location,
                "the driver makes a descriptor, and does not return it in a field",
            ),
            None => Ok(()),
        }
    }

    fn ignore_writes(&mut self, object: usize, is_ignored: fn(&Source) -> bool) {
        for write in &mut self.memory.objects[object].log {
            if matches!(&write.data, Data::Bytes(_, source) if is_ignored(source)) {
                write.path = NEVER;
            }
        }
    }

    fn check_kept(&mut self) -> Result<()> {
        for object in 0..self.memory.objects.len() {
            if matches!(self.storage(object), Storage::Heap | Storage::Kernel) {
                // Unanalysed code may have overwritten a pointer, but assume that it has not.
                self.ignore_writes(object, |source| matches!(source, Source::Unknown(_)));
                for held in self.held_addresses(object, WHOLE) {
                    if held.is_pointer {
                        return fail(
                            &held.location,
                            "the driver keeps a pointer of the caller's after the call",
                        );
                    }
                    self.findings.kept.insert(held.location);
                }
            }
        }
        Ok(())
    }

    /// Unanalysed code may use any pointer that is reachable from a long-lived kernel object, even
    /// if only for part of the call. Accept such a pointer only if the analysed code also copies
    /// through it.
    fn check_published_pointers(&mut self) -> Result<()> {
        let objects = self.memory.objects.iter();
        let objects = objects.filter(|object| object.storage == Storage::Kernel);
        let mut stored: Vec<(Term, Location)> = Vec::new();
        for write in objects.flat_map(|object| &object.log) {
            if let Data::Scalar(8, value) = &write.data {
                stored.extend(value.terms().map(|term| (term, write.location.clone())));
            }
        }
        for (term, location) in stored {
            let base = self.caller_base(term);
            let mut published =
                Vec::from_iter(base.filter(|base| self.findings.pointers.contains_key(base)));
            if let Some(pointer) = self.pointer(term)
                && matches!(self.storage(pointer.object), Storage::Stack | Storage::Heap)
            {
                self.ignore_writes(pointer.object, |source| matches!(source, Source::Zero));
                let held = self.held_addresses(pointer.object, WHOLE).into_iter();
                published.extend(held.filter(|held| held.is_pointer).map(|held| held.base));
            }
            let is_used = |base: &Term| {
                let mut accesses = self.findings.accesses.iter();
                accesses.any(|access| self.logic.terms.factor(access.address, *base) == 1)
            };
            if !published.iter().all(is_used) {
                return fail(
                    &location,
                    "the driver puts a pointer of the caller's where code that was not followed may use it",
                );
            }
        }
        Ok(())
    }
}
