// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! A quick text search of the kernel tree for the files that may define a function. Only parsing a
//! candidate file shows whether it really does.

use std::fs;
use std::path::{Path, PathBuf};

use itertools::Itertools;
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

#[derive(Default)]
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
            ..SourceIndex::default()
        }
    }

    /// Searches only `directory`.
    pub fn within(&mut self, directory: &Path, function: &str) -> Vec<Definition> {
        let entry = self.directories.entry(directory.to_owned());
        let functions = entry.or_insert_with(|| scan(directory));
        functions.get(function).cloned().unwrap_or_default()
    }

    /// Searches the directories around `caller`, then those named like the `header` that declares
    /// the function, and the kernel's core.
    pub fn find(&mut self, function: &str, caller: &Path, header: &Path) -> Vec<Definition> {
        let beside = [caller, header].into_iter().filter_map(Path::parent);
        let above = caller.ancestors().skip(2);
        let above = above.take_while(|directory| directory.starts_with(&self.source));
        let directories = beside.chain(above).map(Path::to_owned).collect_vec();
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
    let is_directory = |entry: &fs::DirEntry| entry.file_type().is_ok_and(|kind| kind.is_dir());
    entries
        .map(|entry| (entry.path(), is_directory(&entry)))
        .filter(|(path, is_directory)| *is_directory || path.extension() == Some("c".as_ref()))
        .sorted()
        .collect()
}

fn directories_by_name(source: &Path) -> FxHashMap<String, Vec<PathBuf>> {
    /// Deeper directories hold single drivers, whose exports only their neighbours use.
    const DEPTH: usize = 3;
    let mut names: FxHashMap<String, Vec<PathBuf>> = FxHashMap::default();
    let mut queue: Vec<_> = SUBSYSTEMS.iter().map(|top| (source.join(top), 1)).collect();
    while let Some((directory, depth)) = queue.pop() {
        for (path, is_directory) in entries(&directory) {
            let name = path.file_stem().unwrap_or_default().to_string_lossy();
            let home = if is_directory { &path } else { &directory };
            names.entry(name.into()).or_default().push(home.clone());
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
            let definitions = functions.entry(name.to_owned()).or_default();
            definitions.push(Definition {
                file: file.clone(),
                makes_descriptors,
            });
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
