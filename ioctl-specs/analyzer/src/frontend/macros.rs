// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Finds the macros that may name a command, with their values and types.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;
use std::rc::Rc;

use clang_sys::{CXCursor_EnumDecl, CXCursor_MacroDefinition, CXCursor_VarDecl};
use itertools::Itertools;

use super::clang::Unit;
use super::{Definitions, Lowering};
use crate::ir::Type;

const PROBE: &str = "__devfile_probe_";
const MAX_PARAMETERS: usize = 2;

#[derive(Clone, Debug)]
pub struct Macro {
    pub name: String,
    pub header: Rc<str>,
    /// The macro is built on `_IOC()`.
    pub is_encoded: bool,
    /// The macro's value when every parameter is 0.
    pub value: Option<u32>,
    /// For each parameter, the value when that parameter is 1 and the others are 0.
    pub variants: Vec<Option<u32>>,
    /// The type that the macro passes to `_IOR()`, `_IOW()` or `_IOWR()`.
    pub ty: Option<Type>,
}

pub fn words(text: &str) -> impl Iterator<Item = &str> {
    let is_separator = |c: char| !c.is_ascii_alphanumeric() && c != '_';
    text.split(is_separator).filter(|word| !word.is_empty())
}

/// The text of a macro definition, starting at its name.
fn definition(source: &[u8]) -> String {
    let is_end = |pair: &[u8]| pair[1] == b'\n' && pair[0] != b'\\';
    let last = source.windows(2).position(is_end);
    let end = last.map_or(source.len(), |at| at + 1);
    let text = String::from_utf8_lossy(&source[..end]);
    text.split("/*").next().unwrap_or_default().to_owned()
}

/// The macros that are built on `_IOC()`, and the macros and enumerators named in `also`. Their
/// values are filled in later, by [`read_probe`].
pub fn candidates(unit: &Unit, also: &BTreeSet<String>) -> Vec<Macro> {
    let mut all = BTreeMap::new();
    for cursor in unit.declarations() {
        if cursor.kind() == CXCursor_MacroDefinition {
            all.insert(cursor.name(), (cursor, definition(cursor.source())));
        } else if cursor.kind() == CXCursor_EnumDecl {
            for constant in cursor.children() {
                if also.contains(&constant.name()) {
                    all.insert(constant.name(), (constant, String::new()));
                }
            }
        }
    }
    let uses = all
        .iter()
        .flat_map(|(name, (_, text))| words(text).skip(1).map(|word| (word, name.as_str())));
    let users = uses.into_group_map();
    let (mut encoded, mut queue) = (BTreeSet::new(), vec!["_IOC"]);
    while let Some(name) = queue.pop() {
        let direct = users.get(name).into_iter().flatten();
        queue.extend(direct.filter(|user| encoded.insert(**user)));
    }

    let mut macros = Vec::new();
    for (name, (cursor, text)) in &all {
        let is_encoded = encoded.contains(name.as_str());
        let parameters = match cursor.is_function_like_macro() {
            true => 1 + text.split(')').next().unwrap_or("").matches(',').count(),
            false => 0,
        };
        // A function-like macro that other macros use is a helper, like `_IO()` itself, and not a
        // command.
        let is_helper =
            parameters > 0 && (name.starts_with('_') || users.contains_key(name.as_str()));
        let is_wanted = is_encoded || (parameters == 0 && also.contains(name));
        if is_wanted && !is_helper && parameters <= MAX_PARAMETERS {
            macros.push(Macro {
                name: name.clone(),
                header: cursor.position().0.name().into(),
                is_encoded,
                value: None,
                variants: vec![None; parameters],
                ty: None,
            });
        }
    }
    macros
}

impl Macro {
    /// An invocation of the macro, with 1 for the parameter at index `one` and 0 for the others.
    fn usage(&self, one: Option<usize>) -> String {
        let mut arguments =
            (0..self.variants.len()).map(|at| if Some(at) == one { "1" } else { "0" });
        match self.variants.len() {
            0 => self.name.clone(),
            _ => format!("{}({})", self.name, arguments.join(", ")),
        }
    }
}

/// Generates C that includes `file` and then evaluates the macros, for [`read_probe`] to read.
pub fn probe(file: &str, macros: &[Macro]) -> String {
    let mut text = format!("#include \"{file}\"\n");
    for (index, each) in macros.iter().enumerate() {
        let usage = each.usage(None);
        _ = writeln!(text, "unsigned int {PROBE}{index}_value = {usage};");
        for one in 0..each.variants.len() {
            let usage = each.usage(Some(one));
            _ = writeln!(text, "unsigned int {PROBE}{index}_{one} = {usage};");
        }
    }
    for name in ["_IOR", "_IOW", "_IOWR"] {
        _ = writeln!(
            text,
            "#undef {name}\n#define {name}(kind, nr, type) ((__typeof__(type) *)0)"
        );
    }
    for (index, each) in macros.iter().enumerate() {
        let usage = each.usage(None);
        _ = writeln!(text, "extern __typeof__({usage}) {PROBE}{index}_type;");
    }
    text
}

/// The macro that a variable of the probe belongs to, and the last part of the variable's name.
fn probed<'a>(name: &'a str, macros: &'a mut [Macro]) -> Option<(&'a mut Macro, &'a str)> {
    let (index, what) = name.strip_prefix(PROBE)?.split_once('_')?;
    Some((macros.get_mut(index.parse::<usize>().ok()?)?, what))
}

/// Fills in the macros' values and types. A macro that is not a number, or names a missing type,
/// gets no value.
pub fn read_probe(unit: &Unit, macros: &mut [Macro], definitions: &mut Definitions) {
    let mut lowering = Lowering::new(definitions);
    for cursor in unit.declarations() {
        if cursor.kind() != CXCursor_VarDecl || !cursor.is_valid() {
            continue;
        }
        let name = cursor.name();
        let Some((each, what)) = probed(&name, macros) else {
            continue;
        };
        let value = || u32::try_from(cursor.evaluate()?).ok();
        match what.parse::<usize>() {
            Ok(one) => each.variants[one] = value(),
            _ if what == "value" => each.value = value(),
            _ => each.ty = lowering.ty(cursor.ty()).target().cloned(),
        }
    }
}
