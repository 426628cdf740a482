// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! The functions and variables parsed so far. Further files are parsed on demand, when a call leads
//! into them.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use anyhow::{Context, Result, bail};
use itertools::Itertools;
use rustc_hash::FxHashMap;
use tempfile::TempDir;

use crate::frontend::clang::Clang;
use crate::frontend::macros::{self, Macro};
use crate::frontend::{self, Definitions};
use crate::ir::{ExprKind, Function, Name, Type, short};
use crate::source_index::SourceIndex;
use crate::{Hints, Kernel};

const PRELUDE: &str = include_str!("../c/prelude.h");
const MODELS: &str = include_str!("../c/models.c");

pub struct Program<'a> {
    pub definitions: Definitions,
    pub hints: &'a Hints,
    pub kernel: &'a Kernel,
    /// Constant structs that describe the driver, such as its `drm_driver`, by the name of their
    /// type.
    pub driver_structs: FxHashMap<String, Name>,
    clang: Clang,
    scratch: TempDir,
    index: SourceIndex,
    /// The files that have been parsed, each with its first error if it has one.
    files: BTreeMap<PathBuf, Option<String>>,
    own_effects: FxHashMap<Name, bool>,
    progress: &'a dyn Fn(&str),
}

impl<'a> Program<'a> {
    pub fn new(kernel: &'a Kernel, hints: &'a Hints, progress: &'a dyn Fn(&str)) -> Result<Self> {
        let (clang, mut definitions) = (Clang::load()?, Definitions::default());
        let scratch =
            tempfile::tempdir().context("cannot make a temporary directory: set TMPDIR")?;
        let models = scratch.path().join("models.c");
        fs::write(scratch.path().join("prelude.h"), PRELUDE)?;
        fs::write(&models, MODELS)?;
        let unit = clang.parse(&models, &["--target=x86_64-linux-gnu".to_owned()], false)?;
        if let Some(error) = unit.first_error() {
            bail!("{error}: report this bug in the analyser");
        }
        frontend::lower(&unit, &models.to_string_lossy(), &mut definitions);
        drop(unit);
        Ok(Program {
            definitions,
            hints,
            kernel,
            driver_structs: FxHashMap::default(),
            clang,
            scratch,
            index: SourceIndex::new(&kernel.source),
            files: BTreeMap::new(),
            own_effects: FxHashMap::default(),
            progress,
        })
    }

    fn flags(&self, file: &Path) -> Vec<String> {
        let mut flags = self.kernel.flags(file);
        let prelude = self.scratch.path().join("prelude.h");
        flags.extend(["-include".to_owned(), prelude.display().to_string()]);
        flags
    }

    /// Parses and lowers a file, and returns its variables. A file with an error is rejected,
    /// because clang silently drops the code that it cannot parse.
    pub fn read(&mut self, file: &Path) -> Result<Vec<Name>> {
        let name = file.to_string_lossy();
        (self.progress)(&format!("reading {}", self.kernel.relative(&name)));
        let unit = self.clang.parse(file, &self.flags(file), false)?;
        let error = unit.first_error();
        self.files.insert(file.to_owned(), error.clone());
        if let Some(error) = error {
            bail!(
                "{error}: check that --build fits this source, or add the driver's own flags with --cflag"
            );
        }
        Ok(frontend::lower(&unit, &name, &mut self.definitions))
    }

    pub fn macros(&mut self, file: &str, also: &BTreeSet<String>) -> Result<Vec<Macro>> {
        let flags = self.flags(Path::new(file));
        let mut found = macros::candidates(&self.clang.parse(Path::new(file), &flags, true)?, also);
        let probe = self.scratch.path().join("probe.c");
        fs::write(&probe, macros::probe(file, &found))?;
        let unit = self.clang.parse(&probe, &flags, true)?;
        macros::read_probe(&unit, &mut found, &mut self.definitions);
        Ok(found)
    }

    pub fn model(&self, name: &str) -> Option<Rc<Function>> {
        let name = short(name);
        let name = format!("model_{}", name.strip_suffix("_noprof").unwrap_or(name));
        self.definitions.functions.get(name.as_str()).cloned()
    }

    /// Returns a function's definition, parsing other files if necessary, or the reason why it has
    /// none.
    pub fn function(&mut self, name: &Name, caller: &str) -> Result<Rc<Function>, String> {
        let mut reason = "whose source was not found".to_owned();
        if !self.definitions.functions.contains_key(name) {
            let header = self.definitions.declared_in.get(name);
            let header = Path::new(header.map_or("", |header| header));
            for found in self.index.find(name, Path::new(caller), header) {
                if !self.files.contains_key(&found.file)
                    && !self.definitions.functions.contains_key(name)
                {
                    _ = self.read(&found.file);
                }
                if let Some(Some(error)) = self.files.get(&found.file) {
                    reason = format!("whose source does not parse ({error})");
                }
            }
        }
        self.definitions.functions.get(name).cloned().ok_or(reason)
    }

    /// Resolves a function name that the user gave, which may be that of a `static` function.
    pub fn named(&mut self, function: &str, near: &str) -> Option<Name> {
        let known = self.definitions.functions.keys();
        let known = known.filter(|name| short(name) == function);
        let name = known.min().cloned().unwrap_or(function.into());
        self.function(&name, near).ok().map(|_| name)
    }

    /// Whether a function may copy or pin the caller's memory, or create a descriptor, even if none
    /// of its arguments comes from the caller.
    pub fn has_own_effects(&mut self, name: &Name, caller: &str) -> bool {
        if let Some(known) = self.own_effects.get(name) {
            return *known;
        }
        self.own_effects.insert(name.clone(), false);
        let action = name.strip_prefix("__devfile_");
        let is_action = matches!(action, Some("read" | "write" | "new_descriptor" | "pin"));
        let mut function = self.model(name);
        if function.is_none() && name.contains(':') {
            function = self.definitions.functions.get(name).cloned();
        } else if function.is_none()
            && let Some(directory) = Path::new(caller).parent()
            && self
                .index
                .within(directory, name)
                .iter()
                .any(|found| found.makes_descriptors)
        {
            function = self.function(name, caller).ok();
        }
        let mut callees = function.iter().flat_map(|function| &function.callees);
        let acts = is_action || callees.any(|callee| self.has_own_effects(callee, caller));
        self.own_effects.insert(name.clone(), acts);
        acts
    }

    /// The ioctl handlers of the `file_operations` among `variables`, each with the name of its
    /// `file_operations`.
    pub fn handlers(&self, variables: &[Name]) -> Vec<(Name, Name)> {
        let handler = |name: &Name| {
            let global = self.definitions.globals.get(name)?;
            let Type::Record(record) = &global.ty else {
                return None;
            };
            let (offset, _) = record.field("unlocked_ioctl")?;
            let (_, value) = global.initializer.iter().find(|(at, _)| *at == offset)?;
            match &value.without_casts().kind {
                ExprKind::Function(function) => Some((function.clone(), name.clone())),
                _ => None,
            }
        };
        variables.iter().filter_map(handler).collect()
    }

    /// Finds the constant structs that point to the driver's `file_operations`. If there is exactly
    /// one of a type, any pointer to that type that the handler loads is assumed to point to it.
    pub fn find_driver_structs(&mut self, variables: &[Name], operations: &Name) {
        let mut found: BTreeMap<String, Vec<Name>> = BTreeMap::new();
        for name in variables {
            if let Some(global) = self.definitions.globals.get(name)
                && let (true, Type::Record(record)) = (global.constant, &global.ty)
                && global.initializer.iter().any(|(_, value)| matches!(&value.without_casts().kind, ExprKind::Global(target) if target == operations))
            {
                found.entry(record.name.clone()).or_default().push(name.clone());
            }
        }
        let unique = found
            .into_iter()
            .filter_map(|(ty, names)| Some((ty, names.into_iter().exactly_one().ok()?)));
        self.driver_structs = unique.collect();
    }
}
