// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Arranges a command's copies and descriptors into a tree of buffers, whose root is the argument
//! and whose edges are pointer fields.

use std::collections::BTreeMap;

use devfile_table::{DIR_IN, DIR_OUT};

use crate::ir::{Location, Type};
use crate::logic::{Assumptions, Cond, Node, Term};
use crate::symex::{Executor, Result, fail};

/// The element of a buffer that holds the pointer to the next buffer.
#[derive(Clone, Copy)]
pub struct Element {
    pub start: Term,
    /// The distance between elements, or 0 if the driver does not index the buffer.
    pub stride: i128,
}

/// A copy, or the transfer of a descriptor.
#[derive(Clone)]
pub struct Use {
    /// The buffer's address.
    pub base: Term,
    pub offset: Term,
    pub len: Term,
    pub dir: u32,
    pub assumptions: Assumptions,
    pub location: Location,
    /// The element of each enclosing buffer, from the argument inwards.
    pub elements: Vec<Element>,
}

#[derive(Default)]
pub struct Buffer {
    pub uses: Vec<Use>,
    /// The types through which the driver has accessed the start of the buffer.
    pub types: Vec<Type>,
    /// `pointers` and `descriptors` are keyed by their field's offset within an element.
    pub pointers: BTreeMap<i128, Buffer>,
    pub descriptors: BTreeMap<i128, Vec<Use>>,
}

impl Buffer {
    pub fn has_rules(&self) -> bool {
        !self.pointers.is_empty() || !self.descriptors.is_empty()
    }

    /// The offsets and sizes of the fields that hold pointers and descriptors.
    pub fn slots(&self) -> impl Iterator<Item = (i128, i128)> {
        let pointers = self.pointers.keys().map(|offset| (*offset, 8));
        pointers.chain(self.descriptors.keys().map(|offset| (*offset, 4)))
    }

    /// The uses of all nested buffers and descriptors, at any depth.
    pub fn inner_uses(&self) -> Vec<&Use> {
        let behind = self
            .pointers
            .values()
            .flat_map(|inner| inner.uses.iter().chain(inner.inner_uses()));
        behind.chain(self.descriptors.values().flatten()).collect()
    }
}

/// Returns the buffer that holds the field at `address`, the elements that lead to the field, and
/// the field's offset in its element.
fn locate_field<'b>(
    executor: &mut Executor,
    root: &'b mut Buffer,
    address: Term,
) -> Option<(&'b mut Buffer, Vec<Element>, i128)> {
    let base = executor.caller_base(address)?;
    let (buffer, mut elements) = locate(executor, root, base)?;
    let terms = &mut executor.logic.terms;
    let within = terms.sub(address, base);
    let (constant, stride) = (terms.parts(within).0, terms.stride(within));
    let offset = constant.checked_rem_euclid(stride).unwrap_or(constant);
    elements.push(Element {
        start: terms.plus(address, -offset),
        stride,
    });
    Some((buffer, elements, offset))
}

/// Returns the buffer that starts at `base`, and the elements that lead to it.
fn locate<'b>(
    executor: &mut Executor,
    root: &'b mut Buffer,
    base: Term,
) -> Option<(&'b mut Buffer, Vec<Element>)> {
    let Node::Input { address, .. } = *executor.logic.terms.node(base) else {
        return Some((root, Vec::new()));
    };
    let (parent, elements, offset) = locate_field(executor, root, address)?;
    Some((parent.pointers.entry(offset).or_default(), elements))
}

/// Returns the argument's buffer, and the conditions under which the argument is itself a
/// descriptor.
pub fn build(executor: &mut Executor) -> Result<(Buffer, Vec<Cond>)> {
    let (mut root, mut by_value) = (Buffer::default(), Vec::new());
    let lost = "the address comes neither from the argument nor from an earlier copy";
    for access in executor.findings.accesses.clone() {
        let base = executor.caller_base(access.address);
        let place = base.and_then(|base| locate(executor, &mut root, base));
        let Some((base, (buffer, elements))) = base.zip(place) else {
            return fail(&access.location, lost);
        };
        let offset = executor.logic.terms.sub(access.address, base);
        if let Some((object, start)) = access
            .object
            .filter(|_| executor.logic.terms.parts(offset).0 == 0)
        {
            let views = executor.views(object).iter().filter(|(at, _)| *at == start);
            buffer.types.extend(views.map(|(_, ty)| ty.clone()));
        }
        let pointed_to = executor.findings.pointers.get(&base);
        buffer
            .types
            .extend(pointed_to.into_iter().flatten().cloned());
        let assumptions = Assumptions {
            path: access.path,
            non_negative: access.room,
        };
        buffer.uses.push(Use {
            base,
            offset,
            len: access.len,
            dir: access.dir,
            assumptions,
            location: access.location,
            elements,
        });
    }
    for transfer in executor.findings.descriptor_transfers.clone() {
        let Some(address) = transfer.address else {
            by_value.push(transfer.path);
            continue;
        };
        let Some((buffer, elements, offset)) = locate_field(executor, &mut root, address) else {
            return fail(&transfer.location, lost);
        };
        let dir = if transfer.is_new { DIR_OUT } else { DIR_IN };
        let assumptions = Assumptions {
            path: transfer.path,
            non_negative: None,
        };
        let zero = executor.logic.terms.constant(0);
        let passing = Use {
            base: address,
            offset: zero,
            len: zero,
            dir,
            assumptions,
            location: transfer.location,
            elements,
        };
        buffer.descriptors.entry(offset).or_default().push(passing);
    }
    Ok((root, by_value))
}
