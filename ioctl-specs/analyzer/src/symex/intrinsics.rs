// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! The intrinsics on which `c/models.c` and `c/prelude.h` are built, and the compiler's builtins.

use devfile_table::{DIR_IN, DIR_OUT};
use itertools::Itertools;

use super::memory::{Data, Pointer, Source, Storage, UNBOUNDED};
use super::{Access, DescriptorTransfer, Executor, Result, Value};
use crate::ir::{Int, Op, Type};
use crate::logic::{Cond, NEVER, Node, Term, on};

impl Executor<'_, '_> {
    pub(super) fn intrinsic(
        &mut self,
        name: &str,
        arguments: &[Value],
        ty: &Type,
    ) -> Result<Option<Value>> {
        match (name, arguments) {
            ("__devfile_read", [to, from, len]) => self.transfer(from, to, len, DIR_IN)?,
            ("__devfile_write", [to, from, len]) => self.transfer(to, from, len, DIR_OUT)?,
            ("__devfile_move", [to, from, len]) => self.copy(to, from, len)?,
            ("__devfile_fill", [to, byte, len]) => {
                let source = match *byte == self.number(0) {
                    true => Source::Zero,
                    false => Source::Unknown(self.tick()),
                };
                self.fill(to, len, source)?;
            }
            ("__devfile_allocate", [len]) => {
                let object = self.new_object(Storage::Heap);
                return Ok(Some(self.map(len, |terms, len| {
                    let end = Some(terms.strip_wraps(len));
                    terms.intern(Node::Address { object, end })
                })));
            }
            ("__devfile_free", [address]) => self.free(address),
            ("__devfile_take_descriptor", [descriptor]) => {
                self.take_descriptor(descriptor)?;
                return Ok(Some(self.unknown(ty)));
            }
            ("__devfile_new_descriptor", []) => {
                let created_at = self.tick();
                let descriptor = self.logic.terms.intern(Node::Descriptor { created_at });
                self.findings
                    .new_descriptors
                    .push((descriptor, self.location.clone()));
                return Ok(Some(descriptor.into()));
            }
            ("__devfile_pin", []) => {
                let function = self.stack.last().map_or("", |name| crate::ir::short(name));
                return self.fail(format!(
                    "{function}() reaches the caller's memory without a copy"
                ));
            }
            ("__devfile_unknown", []) => return Ok(Some(self.unknown(ty))),
            ("__builtin_unreachable" | "__builtin_trap", []) => self.path = NEVER,
            ("__builtin_add_overflow", [a, b, to]) => self.checked(Op::Add, a, b, to)?,
            ("__builtin_sub_overflow", [a, b, to]) => self.checked(Op::Sub, a, b, to)?,
            ("__builtin_mul_overflow", [a, b, to]) => self.checked(Op::Mul, a, b, to)?,
            _ => return Ok(None),
        }
        Ok(Some(self.number(0)))
    }

    fn checked(&mut self, op: Op, a: &Value, b: &Value, to: &Value) -> Result<()> {
        for (path, pointer) in self.targets(to)? {
            let Some(pointer) = pointer else { continue };
            let is_here = |(offset, ty): &(Term, Type)| match ty {
                Type::Int(int) if *offset == pointer.offset => Some(*int),
                _ => None,
            };
            let mut views = self.views(pointer.object).iter().rev();
            let int = views.find_map(is_here).unwrap_or(Int::ADDRESS);
            let value = self.calculate(op, a, b, int);
            self.write(pointer, path, Data::Scalar(int.size, value));
        }
        Ok(())
    }

    /// Models freeing as zeroing, so that a freed object holds no pointer from the caller.
    pub(super) fn free(&mut self, address: &Value) {
        for (guard, term) in &address.0 {
            if let Some(pointer) = self.pointer(*term)
                && self.storage(pointer.object) == Storage::Heap
            {
                let (path, len) = (
                    self.path_where(*guard),
                    self.logic.terms.constant(UNBOUNDED),
                );
                let whole = Pointer::unbounded(pointer.object, pointer.offset);
                self.write(whole, path, Data::Bytes(len, Source::Zero));
            }
        }
    }

    fn transfer(&mut self, caller: &Value, kernel: &Value, len: &Value, dir: u32) -> Result<()> {
        let pairs = self.pairs(caller, len);
        for (path, pointer) in self.targets(kernel)? {
            for &(guard, address, len) in &pairs {
                let path = self.logic.conds.and(path, guard);
                let address = self.logic.terms.strip_wraps(address);
                let len = self.logic.terms.strip_wraps(len);
                // Skip a copy that must fail at once: its address is NULL, or its length is an
                // errno.
                let is_void = self.logic.terms.as_constant(address) == Some(0)
                    || self.logic.terms.range(len).1 <= 0;
                if path == NEVER || is_void {
                    continue;
                }
                let room = pointer.and_then(|Pointer { offset, end, .. }| {
                    let used = self.logic.terms.add(offset, len);
                    Some(self.logic.terms.sub(end?, used))
                });

                let end = self.logic.terms.add(address, len);
                for path in self.split_path(end, path) {
                    self.findings.accesses.push(Access {
                        address,
                        len,
                        dir,
                        path,
                        location: self.location.clone(),
                        object: pointer.map(|at| (at.object, at.offset)),
                        room,
                    });
                }
                match pointer {
                    Some(to) if dir == DIR_IN => {
                        self.write(to, path, Data::Bytes(len, Source::Caller(address)))
                    }
                    Some(from) => self.return_descriptors(from, address, len, path),
                    None => {}
                }
            }
        }
        Ok(())
    }

    /// Splits `path` into cases, by the tests on the kernel values in `end`. After `i < min(a, b)`
    /// no single test holds on the whole path, but each case has its own bound for `i`.
    fn split_path(&mut self, end: Term, path: Cond) -> Vec<Cond> {
        const MAX_CASES: usize = 8;
        let mut cases = vec![path];
        for (part, _) in self.logic.terms.parts(end).1 {
            if self.logic.terms.depends(part) & on::KERNEL == 0 {
                continue;
            }
            for test in self.logic.tests_of(part) {
                if cases.len() < MAX_CASES {
                    let conds = &mut self.logic.conds;
                    let halves = cases.iter().flat_map(|case| conds.split(*case, test));
                    cases = halves.filter(|case| *case != NEVER).collect();
                }
            }
        }
        cases
    }

    /// Records the new descriptors among the bytes that are copied to `address` in the caller's
    /// memory.
    fn return_descriptors(&mut self, from: Pointer, address: Term, len: Term, path: Cond) {
        if self.findings.new_descriptors.is_empty() {
            return;
        }
        let log = &self.memory.objects[from.object].log;
        let words = log
            .iter()
            .filter(|write| matches!(write.data, Data::Scalar(4, _)));
        for offset in words.map(|write| write.offset).sorted().dedup() {
            let within = self.logic.terms.sub(offset, from.offset);
            let terms = &self.logic.terms;
            let is_copied = |within| (0..terms.range(len).1).contains(&within);
            if !terms.as_constant(within).is_some_and(is_copied) {
                continue;
            }
            let value = self.value_at(Pointer { offset, ..from }, 4, path);
            for (path, term) in value.0 {
                if let Node::Descriptor { .. } = self.logic.terms.node(term) {
                    let address = Some(self.logic.terms.add(address, within));
                    self.findings.returned_descriptors.insert(term);
                    self.findings.descriptor_transfers.push(DescriptorTransfer {
                        address,
                        is_new: true,
                        path,
                        location: self.location.clone(),
                    });
                }
            }
        }
    }

    fn take_descriptor(&mut self, descriptor: &Value) -> Result<()> {
        for (guard, term) in &descriptor.0 {
            let path = self.path_where(*guard);
            let is_own = matches!(self.logic.terms.node(*term), Node::Descriptor { .. });
            if path == NEVER || is_own || self.logic.terms.is_constant(*term) {
                continue;
            }
            let Some(given) = self.descriptor_input(*term) else {
                return self.fail("the driver looks up a descriptor whose origin is not known");
            };
            let address = match self.logic.terms.node(given) {
                Node::Input { address, .. } => Some(*address),
                _ => None,
            };
            self.findings.descriptor_transfers.push(DescriptorTransfer {
                address,
                is_new: false,
                path,
                location: self.location.clone(),
            });
        }
        Ok(())
    }
}
