// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Reads the types of an object file's variables from its DWARF.

use std::collections::HashMap;
use std::rc::Rc;

use gimli::{AttributeValue, DwAt, EndianSlice, LittleEndian};
use object::{Object, ObjectSection, ObjectSymbol, RelocationTarget};

use crate::c::types::{Kind, Member, Type};

pub type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

type Slice<'a> = EndianSlice<'a, LittleEndian>;
type Entry<'a> = gimli::DebuggingInformationEntry<Slice<'a>>;

/// The types of the variables whose names begin with `prefix`.
pub fn variables(object: &object::File, prefix: &str) -> Result<HashMap<String, Rc<Type>>> {
    let sections = gimli::DwarfSections::load(|id| relocated(object, id.name()))?;
    let dwarf = sections.borrow(|section| EndianSlice::new(section, LittleEndian));
    let mut variables = HashMap::new();
    let mut headers = dwarf.units();
    while let Some(header) = headers.next()? {
        let unit = dwarf.unit(header)?;
        let unit = Unit(unit.unit_ref(&dwarf));
        for entry in unit.children(None, gimli::DW_TAG_variable)? {
            if let Some(name) = unit.name(&entry)?.filter(|name| name.starts_with(prefix)) {
                variables.insert(name, unit.type_of(&entry)?);
            }
        }
    }
    Ok(variables)
}

/// Reads a section and applies its relocations. The object has not been linked, so the offsets
/// between its debug sections are not filled in yet.
fn relocated(object: &object::File, name: &str) -> Result<Vec<u8>> {
    let Some(section) = object.section_by_name(name) else {
        return Ok(Vec::new());
    };
    let mut data = section.data()?.to_vec();
    for (offset, relocation) in section.relocations() {
        if let (RelocationTarget::Symbol(symbol), 32) = (relocation.target(), relocation.size()) {
            let place = data
                .get_mut(usize::try_from(offset)?..)
                .and_then(<[u8]>::first_chunk_mut);
            let place = place.ok_or("a relocation lies outside its section")?;
            let addend = match relocation.has_implicit_addend() {
                true => u32::from_le_bytes(*place).into(),
                false => relocation.addend(),
            };
            let address = object.symbol_by_index(symbol)?.address();
            *place = u32::try_from(address.wrapping_add_signed(addend))?.to_le_bytes();
        }
    }
    Ok(data)
}

fn number(entry: &Entry, attribute: DwAt) -> Result<Option<u32>> {
    let value = entry
        .attr_value(attribute)
        .and_then(|value| value.udata_value());
    Ok(value.map(u32::try_from).transpose()?)
}

struct Unit<'a>(gimli::UnitRef<'a, Slice<'a>>);

impl<'a> Unit<'a> {
    fn children(&self, parent: Option<&Entry>, tag: gimli::DwTag) -> Result<Vec<Entry<'a>>> {
        let mut tree = self.0.entries_tree(parent.map(Entry::offset))?;
        let mut children = tree.root()?.children();
        let mut found = Vec::new();
        while let Some(child) = children.next()? {
            if child.entry().tag() == tag {
                found.push(child.entry().clone());
            }
        }
        Ok(found)
    }

    fn name(&self, entry: &Entry<'a>) -> Result<Option<String>> {
        let Some(name) = entry.attr_value(gimli::DW_AT_name) else {
            return Ok(None);
        };
        Ok(Some(
            self.0.attr_string(name)?.to_string_lossy().into_owned(),
        ))
    }

    fn type_of(&self, entry: &Entry<'a>) -> Result<Rc<Type>> {
        match entry.attr_value(gimli::DW_AT_type) {
            Some(AttributeValue::UnitRef(offset)) => self.read_type(&self.0.entry(offset)?),
            _ => Err("a type is missing".into()),
        }
    }

    fn read_type(&self, entry: &Entry<'a>) -> Result<Rc<Type>> {
        let name = self.name(entry)?.unwrap_or_default();
        let size = number(entry, gimli::DW_AT_byte_size)?.unwrap_or(0);

        Ok(Rc::new(match entry.tag() {
            gimli::DW_TAG_pointer_type => {
                Type::new(self.0.encoding().address_size.into(), Kind::Pointer)
            }
            gimli::DW_TAG_array_type => return self.array(entry),
            gimli::DW_TAG_structure_type | gimli::DW_TAG_union_type => {
                Type::new(size, Kind::Record(self.members(entry)?))
            }
            gimli::DW_TAG_base_type => Type {
                size,
                kind: base_kind(entry, size),
                varies_by_abi: name.matches("long").count() == 1,
            },
            gimli::DW_TAG_typedef if name.starts_with("__kernel_") => Type {
                varies_by_abi: true,
                ..Rc::unwrap_or_clone(self.type_of(entry)?)
            },
            // Other typedefs, qualifiers and enums stand for the type beneath them.
            _ => return self.type_of(entry),
        }))
    }

    fn array(&self, entry: &Entry<'a>) -> Result<Rc<Type>> {
        let mut element = self.type_of(entry)?;
        let dimensions = self.children(Some(entry), gimli::DW_TAG_subrange_type)?;
        for dimension in dimensions.iter().rev() {
            let count = match number(dimension, gimli::DW_AT_upper_bound)? {
                Some(last) => last.checked_add(1).ok_or("an array is too large")?,
                None => number(dimension, gimli::DW_AT_count)?.unwrap_or(0),
            };
            let size = element
                .size
                .checked_mul(count)
                .ok_or("an array is too large")?;
            element = Rc::new(Type::new(size, Kind::Array { element, count }));
        }
        Ok(element)
    }

    fn members(&self, record: &Entry<'a>) -> Result<Vec<Member>> {
        let member = |entry: &Entry<'a>| {
            let offset = number(entry, gimli::DW_AT_data_member_location)?.unwrap_or(0);
            let (offset, ty) = match number(entry, gimli::DW_AT_bit_size)? {
                Some(bits) => bit_field(entry, offset, bits)?,
                None => (offset, self.type_of(entry)?),
            };
            Ok(Member {
                name: self.name(entry)?,
                offset,
                ty,
            })
        };
        let members = self.children(Some(record), gimli::DW_TAG_member)?;
        members.iter().map(member).collect()
    }
}

/// The offset and the type of the bytes that hold a bit-field.
fn bit_field(entry: &Entry, offset: u32, bits: u32) -> Result<(u32, Rc<Type>)> {
    let (offset, size) = match number(entry, gimli::DW_AT_data_bit_offset)? {
        Some(first) => (first / 8, (first % 8 + bits).div_ceil(8)),
        // Older DWARF names the integer that contains the field.
        None => (offset, number(entry, gimli::DW_AT_byte_size)?.unwrap_or(0)),
    };
    Ok((offset, Rc::new(Type::new(size, Kind::Other))))
}

fn base_kind(entry: &Entry, size: u32) -> Kind {
    match entry.attr_value(gimli::DW_AT_encoding) {
        Some(AttributeValue::Encoding(encoding)) if size <= 8 => match encoding {
            gimli::DW_ATE_signed | gimli::DW_ATE_signed_char => Kind::Integer { signed: true },
            gimli::DW_ATE_unsigned | gimli::DW_ATE_unsigned_char | gimli::DW_ATE_boolean => {
                Kind::Integer { signed: false }
            }
            _ => Kind::Other,
        },
        _ => Kind::Other,
    }
}
