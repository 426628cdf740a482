// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! The layout of a struct: taken from a header, or synthesized from the driver's accesses.

use std::collections::BTreeMap;

use devfile_spec::survey::{Class, Field, Layout};

/// In a synthesized struct, length fields are searched for only in this many bytes.
const MAX_SEARCH: u32 = 512;

pub struct Struct {
    pub name: String,
    pub size: u32,
    pub fields: Vec<Field>,
    /// For a synthesized struct, the fields that rules refer to, by offset. `None` for a struct
    /// from a header.
    named: Option<BTreeMap<u32, Field>>,
    /// The nesting depth, which is part of each field's name so that nested structs have distinct
    /// names.
    depth: usize,
}

impl Struct {
    pub fn from_header(name: &str, Layout { size, fields }: Layout) -> Self {
        Self {
            name: name.to_owned(),
            size,
            fields,
            named: None,
            depth: 0,
        }
    }

    /// A struct of unknown layout, in which every aligned integer of 1, 2 or 4 bytes is a candidate
    /// field.
    pub fn synthesized(tag: &str, size: u32, depth: usize) -> Self {
        let fields = [1, 2, 4].into_iter().flat_map(|width| {
            (0..size.min(MAX_SEARCH) / width).map(move |index| Field {
                path: format!("field{depth}_at_{}", index * width),
                offset: index * width,
                size: width,
                class: Class::Integer,
            })
        });
        Self {
            name: format!("struct {tag}"),
            size,
            fields: fields.collect(),
            named: Some(BTreeMap::new()),
            depth,
        }
    }

    /// The name by which a rule can refer to the field.
    pub fn name_of(&mut self, field: &Field) -> String {
        if let Some(named) = &mut self.named {
            named.insert(field.offset, field.clone());
        }
        field.path.clone()
    }

    /// Like `name_of`, for the pointer or integer with this offset and size.
    pub fn name_at(&mut self, offset: u32, size: u32) -> Option<String> {
        let field = if self.named.is_some() {
            let role = if size == 8 { "pointer" } else { "fd" };
            Field {
                path: format!("{role}{}_at_{offset}", self.depth),
                offset,
                size,
                class: Class::Integer,
            }
        } else {
            let fits =
                |it: &&Field| (it.offset, it.size) == (offset, size) && it.class != Class::Other;
            self.fields
                .iter()
                .filter(fits)
                .min_by_key(|it| it.class != Class::Pointer)?
                .clone()
        };
        (offset + size <= self.size).then(|| self.name_of(&field))
    }

    /// Like `name_at` for a pointer, but returns `None` if a rule already refers to any of its
    /// bytes.
    pub fn name_if_free(&mut self, offset: u32) -> Option<String> {
        let overlaps = |it: &Field| it.offset < offset + 8 && offset < it.offset + it.size;
        match self.named.iter().flat_map(BTreeMap::values).any(overlaps) {
            true => None,
            false => self.name_at(offset, 8),
        }
    }

    pub fn is_synthesized(&self) -> bool {
        self.named.is_some()
    }

    /// The C definition of a synthesized struct. Returns `None` for a struct from a header.
    pub fn definition(&self) -> Option<String> {
        let (mut text, mut end) = (format!("{} {{\n", self.name), 0);
        let unknown = |from: u32, to: u32| match to.checked_sub(from) {
            Some(len @ 1..) => format!("\t__u8 unknown_at_{from}[{len}];\n"),
            _ => String::new(),
        };
        for field in self.named.as_ref()?.values() {
            text += &unknown(end, field.offset);
            text += &format!("\t__u{} {};\n", 8 * field.size, field.path);
            end = field.offset + field.size;
        }
        Some(format!(
            "{text}{}}} __attribute__((packed));\n",
            unknown(end, self.size)
        ))
    }
}
