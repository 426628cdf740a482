// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Chooses a C type for each buffer, and writes the buffer's rule and those of its fields.

use devfile_table::format::{IOC_DIR_SHIFT, direction_name, ioc_size};
use devfile_table::{DIR_IN, DIR_OUT};
use itertools::chain;

use super::Drafter;
use super::buffer_tree::{Buffer, Element, Use};
use super::cases::{Lines, indented};
use super::length::Filling;
use super::scope::{Level, Scope, field_name};
use crate::ir::{Field, Int, Type};
use crate::logic::{ALWAYS, Cond, Term};
use crate::symex::{Result, fail};

const BYTE: Type = Type::Int(Int::unsigned(1));

/// The element type of an array, as a spec would name it.
fn element(ty: &Type) -> Type {
    match ty {
        Type::Array(inner, _) => element(inner),
        Type::Pointer { .. } => Type::Int(Int::ADDRESS),
        Type::Void | Type::Bool => BYTE,
        _ => ty.clone(),
    }
}

/// The field with this offset and size. Among the members of a union, prefers a pointer.
fn field_at(ty: &Type, offset: i128, size: i128) -> Option<Field> {
    let leaves = ty.leaves().into_iter();
    let fitting = leaves.filter(|leaf| leaf.offset == offset && leaf.ty.size() == size);
    fitting.min_by_key(|leaf| !leaf.ty.is_pointer())
}

/// The direction, type and count of a rule, without the block of rules for its fields.
struct Head {
    dir: u32,
    text: String,
    /// The length in bytes, if it is constant.
    len: Option<i128>,
}

impl Drafter<'_, '_, '_> {
    /// Whether the type is in a header that user space can include.
    fn is_exported(&self, ty: &Type) -> bool {
        match ty {
            Type::Record(record) => {
                let is_public =
                    record.header.contains("/uapi/") || record.header == self.number.header;
                is_public && record.size > 0 && !record.name.contains('(')
            }
            _ => true,
        }
    }

    fn name_of(&mut self, ty: &Type) -> String {
        match ty {
            Type::Record(record) => {
                self.headers.insert(record.header.clone());
                record.name.clone()
            }
            Type::Int(Int { size, signed }) => {
                format!("__{}{}", if *signed { 's' } else { 'u' }, 8 * size)
            }
            _ => "__u8".to_owned(),
        }
    }

    /// The candidate types for a buffer, best first. Each has a field for every pointer and
    /// descriptor in the buffer.
    fn fitting_types(&self, buffer: &Buffer, depth: usize, preferred: Option<&Type>) -> Vec<Type> {
        let mut seen: Vec<_> = buffer.types.iter().map(element).collect();
        seen.sort_by_key(|ty| (!matches!(ty, Type::Record(_)), -ty.size()));
        let plain = [BYTE, Type::Int(Int::signed(4)), Type::Int(Int::ADDRESS)];
        let inner = buffer.inner_uses();
        let fits = |ty: &Type| {
            self.is_exported(ty)
                && buffer
                    .slots()
                    .all(|(offset, size)| field_at(ty, offset, size).is_some())
                && inner
                    .iter()
                    .all(|each| [0, ty.size()].contains(&each.elements[depth].stride))
        };
        chain!(preferred.map(element), seen, plain)
            .filter(fits)
            .collect()
    }

    fn head(
        &mut self,
        buffer: &Buffer,
        copies: &[&Use],
        types: &[Type],
        lengths: &[Term],
        case: Cond,
        scope: &Scope,
    ) -> Result<(Head, Type)> {
        let terms = &mut self.executor.logic.terms;
        // For plain data the type's size must divide the length, so that the rule is exact. A
        // struct with rules is always fetched whole.
        let divides = |ty: &&Type| {
            buffer.has_rules()
                || lengths
                    .iter()
                    .all(|len| terms.divide_exactly(*len, ty.size()).is_some())
        };
        let Some(mut ty) = types.iter().find(divides).cloned() else {
            return fail(
                &copies[0].location,
                "no struct in the kernel's uapi headers has the pointers and descriptors that are used",
            );
        };
        let only = Some(lengths[0]).filter(|_| lengths.len() == 1);
        let mut filling = self.filling(copies, only, case, scope);
        match filling {
            Filling::UpToResult if buffer.has_rules() => filling = Filling::Part,
            Filling::UpToResult => ty = BYTE,
            _ => {}
        }
        let (dir, modifier) = self.direction(copies, filling, buffer.has_rules());
        let counts: Vec<_> = lengths
            .iter()
            .map(|len| self.count(*len, ty.size(), copies))
            .collect();
        let terms = &self.executor.logic.terms;
        let known = terms.as_constant(counts[0]).filter(|_| counts.len() == 1);
        let rendered = counts
            .iter()
            .map(|count| scope.render(terms, *count))
            .collect::<Option<Vec<_>>>();
        let Some(count) = rendered
            .and_then(|rendered| rendered.into_iter().reduce(|a, b| format!("max({a}, {b})")))
        else {
            return fail(
                &copies[0].location,
                "a spec cannot say the length of the copy",
            );
        };
        let is_array = known != Some(1) || filling == Filling::UpToResult;
        let mut strides = buffer
            .inner_uses()
            .into_iter()
            .map(|each| each.elements[scope.0.len()].stride);
        if strides.any(|stride| (stride != 0) != is_array) {
            return fail(
                &copies[0].location,
                "the driver does not treat all elements of this copy alike",
            );
        }
        let name = match (is_array, ty.size()) {
            (true, 1) => format!("bytes[{count}]"),
            (true, _) => format!("{}[{count}]", self.name_of(&ty)),
            (false, _) => self.name_of(&ty),
        };
        let text = format!("{} {name}{modifier}", direction_name(dir));
        let len = known.map(|count| count * ty.size());
        Ok((Head { dir, text, len }, ty))
    }

    pub(super) fn argument(&mut self, root: &Buffer) -> Result<Lines> {
        let (copies, scope) = (Vec::from_iter(&root.uses), Scope::default());
        let types = self.fitting_types(root, 0, self.number.ty.as_ref());
        let declared = self.number.ty.as_ref();
        let declared = declared.filter(|ty| self.is_exported(ty)).map(Type::size);
        let flexible = self.flexible(root, &types);
        let mut lengths = match &flexible {
            Some((ty, ..)) => vec![self.executor.logic.terms.constant(ty.size())],
            None => self.lengths(&copies, &scope)?,
        };
        // The caller passes the whole struct that the macro declares, even if the driver uses only
        // part of it.
        let terms = &mut self.executor.logic.terms;
        if let Some(size) = declared.filter(|size| {
            lengths
                .iter()
                .all(|len| terms.as_constant(*len).is_some_and(|len| len <= *size))
        }) {
            lengths = vec![terms.constant(size)];
        }
        let (Head { dir, mut text, len }, ty) =
            self.head(root, &copies, &types, &lengths, ALWAYS, &scope)?;
        let declared_dir = self.number.first >> IOC_DIR_SHIFT;
        if declared_dir & !dir != 0
            || (declared_dir != 0
                && len.is_some_and(|len| len != ioc_size(self.number.first).into()))
        {
            text += " misdeclared";
        }
        let Some((_, field, len)) = flexible else {
            return Ok(with_block(text, self.block(root, &ty, &scope)?));
        };
        let rule = format!(
            "{}: {} bytes[{len}]",
            field_name(&field),
            direction_name(dir)
        );
        Ok(with_block(text.replace(" always", ""), vec![rule]))
    }

    /// If the driver copies a flexible array at the end of the argument, returns the argument's
    /// type, that array and its length.
    fn flexible(&mut self, root: &Buffer, types: &[Type]) -> Option<(Type, Field, String)> {
        let ty = types.first().filter(|_| !root.has_rules())?;
        let array = ty
            .leaves()
            .pop()
            .filter(|leaf| matches!(leaf.ty, Type::Array(_, 0)))?;
        let scope = Scope(vec![Level {
            ty: ty.clone(),
            hidden: Vec::new(),
        }]);
        let terms = &mut self.executor.logic.terms;
        let mut copies = root.uses.clone();
        copies.retain(|copy| {
            let end = terms.add(copy.offset, copy.len);
            terms.range(end).1 > ty.size()
        });
        for copy in &mut copies {
            copy.elements.push(Element {
                start: copy.base,
                stride: 0,
            });
        }
        let [len] = self.lengths(&Vec::from_iter(&copies), &scope).ok()?[..] else {
            return None;
        };
        let terms = &mut self.executor.logic.terms;
        let len = terms.plus(len, -array.offset.min(terms.parts(len).0));
        Some((ty.clone(), array, scope.render(terms, len)?))
    }

    /// The rules for the fields of one element.
    fn block(&mut self, buffer: &Buffer, ty: &Type, outer: &Scope) -> Result<Lines> {
        let hidden: Vec<_> = buffer.slots().collect();
        let mut scope = outer.clone();
        scope.0.push(Level {
            ty: ty.clone(),
            hidden: hidden.clone(),
        });

        let mut rules = Vec::new();
        for (offset, size) in hidden {
            let name = field_at(ty, offset, size)
                .map(|field| field_name(&field))
                .unwrap_or_default();
            let lines = match size {
                8 => self.pointer(&name, &buffer.pointers[&offset], &scope)?,
                _ => self.descriptor(&name, &buffer.descriptors[&offset], &scope)?,
            };
            rules.push((offset, lines));
        }
        for leaf in ty.leaves() {
            let needs_rule =
                matches!(leaf.ty, Type::Pointer { .. } | Type::Array(..)) && !leaf.name.is_empty();
            if needs_rule && !buffer.pointers.contains_key(&leaf.offset) {
                rules.push((leaf.offset, vec![format!("{}: opaque", field_name(&leaf))]));
            }
        }
        rules.sort_by_key(|(offset, _)| *offset);
        Ok(rules.into_iter().flat_map(|(_, lines)| lines).collect())
    }

    fn pointer(&mut self, name: &str, buffer: &Buffer, scope: &Scope) -> Result<Lines> {
        if buffer.uses.is_empty() {
            return fail(
                &buffer.inner_uses()[0].location,
                "the address comes from memory that was not copied",
            );
        }
        let mut counts = Vec::new();
        for copy in &buffer.uses {
            let best = self.bounds(copy, scope)?[0];
            if let (0, parts) = self.executor.logic.terms.parts(best)
                && let [(field, _)] = parts[..]
            {
                counts.push(field);
            }
        }
        let types = self.fitting_types(buffer, scope.0.len(), None);
        self.cases(&buffer.uses, scope, &counts, &mut |this, active, case| {
            let copies: Vec<_> = active.iter().map(|at| &buffer.uses[*at]).collect();
            if copies.is_empty() {
                return Ok(vec![format!("{name}: opaque")]);
            }
            let lengths = this.lengths(&copies, scope)?;
            let (head, ty) = this.head(buffer, &copies, &types, &lengths, case, scope)?;
            let block = this.block(buffer, &ty, scope)?;
            Ok(with_block(format!("{name}: {}", head.text), block))
        })
    }

    fn descriptor(&mut self, name: &str, uses: &[Use], scope: &Scope) -> Result<Lines> {
        let lines = self.cases(uses, scope, &[], &mut |_, active, _| {
            let rule = match active.iter().fold(0, |all, at| all | uses[*at].dir) {
                0 => "opaque",
                DIR_IN => "fd in",
                DIR_OUT => "fd out stream",
                _ => {
                    return fail(
                        &uses[0].location,
                        "one field both takes and returns a descriptor",
                    );
                }
            };
            Ok(vec![format!("{name}: {rule}")])
        })?;
        if uses.iter().any(|each| each.dir == DIR_OUT) {
            self.notes.push(format!(
                "`{name}` gets a new descriptor: name its spec in the place of `stream`"
            ));
        }
        Ok(lines)
    }
}

fn with_block(head: String, block: Lines) -> Lines {
    if block.is_empty() {
        return vec![head];
    }
    chain!([format!("{head} {{")], indented(block), ["}".to_owned()]).collect()
}
