// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! A quick text search of the kernel tree for the files that may define a function. Only parsing a
//! candidate file shows whether it really does.

use std::fs;
use std::path::{Path, PathBuf};

use rustc_hash::FxHashMap;

/// The directories with the core functions that all drivers use.
const CORE: &[&str] = &["kernel", "kernel/time", "lib", "mm", "fs", "drivers/base"];
/// The top-level directories that are searched for subsystems.
const SUBSYSTEMS: &[&str] = &[
    "block", "drivers", "fs", "kernel", "lib", "net", "sound", "virt",
];

#[derive(Clone)]
pub struct Definition {
    pub file: PathBuf,
    /// The file allocates descriptors, so its functions are analysed even when they are passed no
    /// data from the caller.
    pub makes_descriptors: bool,
}

pub struct SourceIndex {
    source: PathBuf,
    /// For each directory scanned so far, the functions that its files define.
    directories: FxHashMap<PathBuf, FxHashMap<String, Vec<Definition>>>,
    /// Maps the name of a directory to that directory, and the stem of a C file to its directory.
    directories_by_name: Option<FxHashMap<String, Vec<PathBuf>>>,
}

impl SourceIndex {
    pub fn new(source: &Path) -> SourceIndex {
        SourceIndex {
            source: source.to_owned(),
            directories: FxHashMap::default(),
            directories_by_name: None,
        }
    }

    /// Searches only `directory`.
    pub fn within(&mut self, directory: &Path, function: &str) -> Vec<Definition> {
        let functions = self
            .directories
            .entry(directory.to_owned())
            .or_insert_with(|| scan(directory));
        functions.get(function).cloned().unwrap_or_default()
    }

    /// Searches the directories around `caller`, then those named like the `header` that declares
    /// the function, and the kernel's core.
    pub fn find(&mut self, function: &str, caller: &Path, header: &Path) -> Vec<Definition> {
        let mut directories: Vec<_> = [caller, header]
            .iter()
            .filter_map(|file| file.parent())
            .map(Path::to_owned)
            .collect();
        let above = caller
            .ancestors()
            .skip(2)
            .take_while(|directory| directory.starts_with(&self.source));
        directories.extend(above.map(Path::to_owned));
        if let Some(found) = self.first_within(&directories, function) {
            return found;
        }
        let directories_by_name = self
            .directories_by_name
            .get_or_insert_with(|| directories_by_name(&self.source));
        let names = [
            header.file_stem(),
            header.parent().and_then(Path::file_name),
        ];
        let named = names
            .iter()
            .flatten()
            .filter_map(|name| directories_by_name.get(name.to_str()?));
        let mut directories: Vec<_> = named.flatten().cloned().collect();
        directories.extend(CORE.iter().map(|directory| self.source.join(directory)));
        directories.sort_by_key(|directory| directory.components().count());
        self.first_within(&directories, function)
            .unwrap_or_default()
    }

    fn first_within(&mut self, directories: &[PathBuf], function: &str) -> Option<Vec<Definition>> {
        directories
            .iter()
            .map(|directory| self.within(directory, function))
            .find(|found| !found.is_empty())
    }
}

fn entries(directory: &Path) -> Vec<(PathBuf, bool)> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    let mut entries: Vec<_> = entries
        .map(|entry| {
            (
                entry.path(),
                entry.file_type().is_ok_and(|kind| kind.is_dir()),
            )
        })
        .collect();
    entries.retain(|(path, is_directory)| *is_directory || path.extension() == Some("c".as_ref()));
    entries.sort();
    entries
}

fn directories_by_name(source: &Path) -> FxHashMap<String, Vec<PathBuf>> {
    /// Deeper directories hold single drivers, whose exports only their neighbours use.
    const DEPTH: usize = 3;
    let mut names: FxHashMap<String, Vec<PathBuf>> = FxHashMap::default();
    let mut queue: Vec<_> = SUBSYSTEMS.iter().map(|top| (source.join(top), 1)).collect();
    while let Some((directory, depth)) = queue.pop() {
        for (path, is_directory) in entries(&directory) {
            let name = path
                .file_stem()
                .unwrap_or_default()
                .to_string_lossy()
                .into_owned();
            names.entry(name).or_default().push(if is_directory {
                path.clone()
            } else {
                directory.clone()
            });
            if is_directory && depth <= DEPTH {
                queue.push((path, depth + 1));
            }
        }
    }
    names
}

fn scan(directory: &Path) -> FxHashMap<String, Vec<Definition>> {
    let mut functions: FxHashMap<String, Vec<Definition>> = FxHashMap::default();
    for (file, _) in entries(directory) {
        let bytes = fs::read(&file).unwrap_or_default();
        let text = String::from_utf8_lossy(&bytes);
        let makes_descriptors = ["get_unused_fd_flags(", "_getfd(", "dma_buf_fd("]
            .iter()
            .any(|call| text.contains(call));
        for name in defined_functions(&text) {
            let definition = Definition {
                file: file.clone(),
                makes_descriptors,
            };
            functions
                .entry(name.to_owned())
                .or_default()
                .push(definition);
        }
    }
    functions
}

/// Guesses the non-static functions that `text` defines: the names before a `(` on any line that
/// starts in the first column and does not end with `;`.
fn defined_functions(text: &str) -> impl Iterator<Item = &str> {
    let starts = text.lines().filter(|line| {
        line.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_' || c == '*')
            && !line.starts_with("static ")
            && !line.ends_with(';')
    });
    starts.flat_map(|line| {
        line.match_indices('(')
            .filter_map(|(at, _)| crate::frontend::macros::words(&line[..at]).last())
    })
}
