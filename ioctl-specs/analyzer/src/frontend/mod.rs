// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Lowers libclang's syntax tree to [`crate::ir`]. Translation units are large, so each is dropped
//! once it is lowered.

// libclang's constants have mixed case, and we match on them.
#![allow(non_upper_case_globals)]

pub mod clang;
mod expr;
mod initializer;
pub mod macros;
mod operator;
mod statement;

use std::rc::Rc;

use clang_sys::*;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::ir::{Field, Function, Global, Int, Location, Name, Record, Type};
use clang::{CType, Cursor, File, Unit};
use statement::BodyLowering;

/// Everything lowered so far. A definition in a header is lowered only once.
#[derive(Default)]
pub struct Definitions {
    pub functions: FxHashMap<Name, Rc<Function>>,
    pub globals: FxHashMap<Name, Rc<Global>>,
    /// For each function that is used but not defined in a translation unit, the file that declares
    /// it.
    pub declared_in: FxHashMap<Name, Rc<str>>,
    records: FxHashMap<(Location, String, i128), Rc<Record>>,
}

/// Lowers the definitions in `file`, and those in its headers that they use. Returns the file's
/// variables.
pub fn lower(unit: &Unit, file: &str, definitions: &mut Definitions) -> Vec<Name> {
    let mut lowering = Lowering::new(definitions);
    let mut variables = Vec::new();
    for declaration in unit.declarations() {
        let kind = declaration.kind();
        if (kind == CXCursor_FunctionDecl || kind == CXCursor_VarDecl)
            && declaration.is_definition()
            && *lowering.location(declaration).file == *file
        {
            let name = lowering.refer(declaration);
            variables.extend((kind == CXCursor_VarDecl).then_some(name));
        }
    }
    while let Some((name, definition)) = lowering.queue.pop() {
        if definition.kind() == CXCursor_FunctionDecl {
            let function = Rc::new(BodyLowering::new(&mut lowering).function(definition));
            lowering.definitions.functions.insert(name, function);
        } else if let Some(global) = BodyLowering::new(&mut lowering).global(definition) {
            lowering.definitions.globals.insert(name, Rc::new(global));
        }
    }
    variables
}

struct Lowering<'a, 'u> {
    definitions: &'a mut Definitions,
    queue: Vec<(Name, Cursor<'u>)>,
    queued: FxHashSet<Name>,
    names: FxHashMap<usize, Name>,
    types: FxHashMap<usize, Type>,
    files: FxHashMap<File<'u>, Rc<str>>,
}

impl<'a, 'u> Lowering<'a, 'u> {
    fn new(definitions: &'a mut Definitions) -> Self {
        Lowering {
            definitions,
            queue: Vec::new(),
            queued: FxHashSet::default(),
            names: FxHashMap::default(),
            types: FxHashMap::default(),
            files: FxHashMap::default(),
        }
    }

    fn location(&mut self, cursor: Cursor<'u>) -> Location {
        let (file, line) = cursor.position();
        let file = self.files.entry(file).or_insert_with(|| file.name().into());
        Location {
            file: file.clone(),
            line,
        }
    }

    /// Returns the name of a function or global variable, and queues its definition for lowering.
    fn refer(&mut self, declaration: Cursor<'u>) -> Name {
        if let Some(name) = self.names.get(&declaration.identity()) {
            return name.clone();
        }
        let definition = declaration.definition();
        let Location { file, line } = self.location(definition.unwrap_or(declaration));
        let name: Name = match declaration.kind() {
            _ if declaration.is_external() => declaration.name().into(),
            CXCursor_VarDecl => format!("{file}:{line}:{}", declaration.name()).into(),
            _ => format!("{file}:{}", declaration.name()).into(),
        };
        self.names.insert(declaration.identity(), name.clone());
        let known = &mut *self.definitions;
        match definition {
            None => _ = known.declared_in.insert(name.clone(), file),
            Some(_) if known.functions.contains_key(&name) || known.globals.contains_key(&name) => {
            }
            Some(definition) => {
                if self.queued.insert(name.clone()) {
                    self.queue.push((name.clone(), definition));
                }
            }
        }
        name
    }

    fn ty(&mut self, ty: CType<'u>) -> Type {
        if let Some(known) = self.types.get(&ty.identity()) {
            return known.clone();
        }
        let lowered = match ty.kind() {
            CXType_Pointer => {
                Type::pointer_to(self.ty(ty.pointee()).into(), ty.pointee().is_const())
            }
            CXType_ConstantArray | CXType_IncompleteArray | CXType_VariableArray => {
                Type::Array(Rc::new(self.ty(ty.element())), ty.count())
            }
            _ => self.field_type(ty),
        };
        self.types.insert(ty.identity(), lowered.clone());
        lowered
    }

    fn field_type(&mut self, ty: CType<'u>) -> Type {
        // 128-bit integers are treated as 64-bit, since they are never used for addresses.
        let size = || ty.size().clamp(1, 8).try_into().unwrap_or(8);
        match ty.kind() {
            CXType_Bool => Type::Bool,
            CXType_Char_U..=CXType_UInt128 => Type::Int(Int::unsigned(size())),
            CXType_Char_S..=CXType_Int128 => Type::Int(Int::signed(size())),
            CXType_Enum => self.field_type(ty.enum_integer()),
            CXType_Pointer => Type::pointer_to(Type::Void.into(), false),
            CXType_ConstantArray | CXType_IncompleteArray => {
                Type::Array(Rc::new(self.field_type(ty.element())), ty.count())
            }
            CXType_Record if ty.size() >= 0 => Type::Record(self.record(ty)),
            _ => Type::Void,
        }
    }

    fn record(&mut self, ty: CType<'u>) -> Rc<Record> {
        let key = (self.location(ty.declaration()), ty.name(), ty.size());
        // Do not cache unnamed records: one macro can define several on the same line, with equal
        // keys.
        let is_named = !key.1.contains('(');
        if let Some(known) = self.definitions.records.get(&key) {
            return known.clone();
        }
        let fields = ty.fields().into_iter().map(|field| Field {
            name: member_name(field),
            offset: field.field_offset(),
            ty: if field.is_bit_field() {
                Type::Void
            } else {
                self.field_type(field.ty())
            },
        });
        let record = Rc::new(Record {
            fields: fields.collect(),
            name: key.1.clone(),
            header: key.0.file.clone(),
            size: key.2,
        });
        if is_named {
            self.definitions.records.insert(key, record.clone());
        }
        record
    }
}

/// A member's name. Empty for an anonymous member, for which libclang gives a description in
/// parentheses.
fn member_name(member: Cursor) -> String {
    Some(member.name())
        .filter(|name| !name.contains('('))
        .unwrap_or_default()
}
