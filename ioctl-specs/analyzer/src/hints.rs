// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! What the user knows and the source does not say. `docs/reference/analyzer.md` has the syntax.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use devfile_spec_compiler::input;

#[derive(Default)]
pub struct Hints {
    /// The functions that each `record.field` may point to. An empty list means that it is NULL.
    pub(crate) calls: BTreeMap<String, Vec<String>>,
    /// Functions and `record.field`s that never treat an argument as an address or a descriptor.
    pub(crate) plain: BTreeSet<String>,
    /// Files to read besides the driver's, relative to the kernel's source.
    pub(crate) sources: Vec<PathBuf>,
}

impl Hints {
    pub fn load(path: &Path) -> Result<Hints> {
        let bytes = input::read(path, input::MAX_TEXT_SIZE)
            .with_context(|| format!("cannot read {}", path.display()))?;
        let text = String::from_utf8_lossy(&bytes);
        let text = text.trim_start_matches('\u{feff}');
        let mut hints = Hints::default();
        for (number, line) in (1..).zip(text.lines()) {
            let line = line.split('#').next().unwrap_or_default();
            let words = line.split([' ', '\t', ',', ':']);
            let words: Vec<_> = words.filter(|word| !word.is_empty()).collect();
            let owned = |word: &&str| (*word).to_owned();

            match &words[..] {
                [] => {}
                ["call", member, functions @ ..]
                    if member.contains('.') && !functions.is_empty() =>
                {
                    let targets = hints.calls.entry((*member).to_owned()).or_default();
                    targets.extend(functions.iter().map(owned).filter(|name| name != "none"));
                }
                ["plain", names @ ..] if !names.is_empty() => {
                    hints.plain.extend(names.iter().map(owned))
                }
                ["source", files @ ..] if !files.is_empty() => {
                    hints.sources.extend(files.iter().map(PathBuf::from));
                }
                _ => bail!(
                    "{}:{number}: not a hint: write `call STRUCT.FIELD: FUNCTION, ...`, `plain NAME` or `source FILE`",
                    path.display()
                ),
            }
        }
        Ok(hints)
    }
}
