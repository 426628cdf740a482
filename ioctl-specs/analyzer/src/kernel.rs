// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Locates the kernel's source and generated headers, and chooses the compiler flags for each file.

use std::collections::HashMap;
use std::fs;
use std::io::BufReader;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use devfile_spec_compiler::input;
use itertools::chain;
use serde_json::Value;

const CONFIGURATION: &str = "include/generated/autoconf.h";
const COMMANDS: &str = "compile_commands.json";

/// Kbuild's flags for x86-64. Without `__NO_FORTIFY`, `memcpy()` would be a large macro.
const FLAGS: &[&str] = &[
    "--target=x86_64-linux-gnu",
    "-std=gnu11",
    "-fms-extensions",
    "-funsigned-char",
    "-fshort-wchar",
    "-nostdinc",
    "-O2",
    "-w",
    "-Wno-everything",
    "-ferror-limit=0",
    "-D__NO_FORTIFY",
];
const KBUILD_MACROS: &[&str] = &[
    "-D__KERNEL__",
    "-DCC_USING_FENTRY",
    "-DKBUILD_MODNAME=\"driver\"",
    "-DKBUILD_BASENAME=\"driver\"",
    "-DKBUILD_MODFILE=\"driver\"",
    "-D__KBUILD_MODNAME=kmod_driver",
];

/// A kernel tree that can be parsed.
pub struct Kernel {
    pub(crate) source: PathBuf,
    /// The flags for any file that is not in `recorded`, which comes from `compile_commands.json`.
    default_flags: Vec<String>,
    recorded: HashMap<PathBuf, Vec<String>>,
    extra: Vec<String>,
}

fn is_source_tree(directory: &Path) -> bool {
    directory.join("include/linux/uaccess.h").exists()
}

fn absolute(path: &Path) -> Result<PathBuf> {
    fs::canonicalize(path).with_context(|| format!("cannot find {}", path.display()))
}

impl Kernel {
    /// `source` defaults to the tree around `driver`, or else to the one that `build` links to.
    /// `build` is a build directory, installed headers or a `compile_commands.json`. It defaults to
    /// the source if that is configured, and else to installed headers of the same version.
    pub fn find(
        driver: &Path,
        source: Option<&Path>,
        build: Option<&Path>,
        flags: &[String],
    ) -> Result<Kernel> {
        let around = absolute(driver)?
            .ancestors()
            .find(|dir| is_source_tree(dir))
            .map(Path::to_owned);
        let source = source.map(absolute).transpose()?.or(around);
        let mut build = match build {
            Some(build) => absolute(build)?,
            None => default_build(source.as_deref())?,
        };
        let mut recorded = HashMap::new();
        if build.is_file() {
            recorded = read_commands(&build).with_context(|| {
                format!(
                    "{} is no {COMMANDS}: name one, or a directory",
                    build.display()
                )
            })?;
            build.pop();
        }
        ensure!(
            !recorded.is_empty() || build.join(CONFIGURATION).exists(),
            "{} has no {CONFIGURATION}: give --build a linux-headers directory, or run `make prepare` there",
            build.display()
        );
        let source = source
            .or_else(|| source_of(&build))
            .filter(|source| is_source_tree(source));
        let source = source
            .context("cannot find the kernel's source: name its top directory with --source")?;
        Ok(Kernel {
            default_flags: default_flags(&source, &build),
            source,
            recorded,
            extra: flags.to_vec(),
        })
    }

    pub(crate) fn flags(&self, file: &Path) -> Vec<String> {
        let own_directory = file
            .parent()
            .map(|directory| format!("-I{}", directory.display()));
        let flags = FLAGS.iter().map(|flag| (*flag).to_owned());
        let paths = self.recorded.get(file).unwrap_or(&self.default_flags);
        chain!(flags, paths.clone(), self.extra.clone(), own_directory).collect()
    }

    /// Makes the paths in `text` relative to the source tree.
    pub(crate) fn relative(&self, text: &str) -> String {
        text.replace(&format!("{}/", self.source.display()), "")
    }
}

fn default_flags(source: &Path, build: &Path) -> Vec<String> {
    let mut flags: Vec<_> = KBUILD_MACROS.iter().map(ToString::to_string).collect();
    for (top, directory) in [
        (source, "arch/x86/include"),
        (build, "arch/x86/include/generated"),
        (source, "include"),
        (build, "include"),
        (source, "arch/x86/include/uapi"),
        (build, "arch/x86/include/generated/uapi"),
        (source, "include/uapi"),
        (build, "include/generated/uapi"),
    ] {
        flags.push(format!("-I{}", top.join(directory).display()));
    }
    for header in ["compiler-version.h", "kconfig.h", "compiler_types.h"] {
        let header = source.join("include/linux").join(header);
        if header.exists() {
            flags.extend(["-include".to_owned(), header.display().to_string()]);
        }
    }
    flags
}

/// The kernel's version and patch level with a trailing dot, such as `6.12.`
fn version(source: &Path) -> Option<String> {
    let makefile = fs::read_to_string(source.join("Makefile")).ok()?;
    let value = |name| makefile.lines().find_map(|line| line.strip_prefix(name));
    let (major, minor) = (value("VERSION = ")?, value("PATCHLEVEL = ")?);
    Some(format!("{major}.{minor}."))
}

fn default_build(source: Option<&Path>) -> Result<PathBuf> {
    if let Some(source) = source.filter(|source| source.join(CONFIGURATION).exists()) {
        return Ok(source.to_owned());
    }
    let running = || {
        let release = fs::read_to_string("/proc/sys/kernel/osrelease").ok()?;
        Some(release.trim().to_owned())
    };
    let version = source.map_or_else(running, version).unwrap_or_default();
    let installed = fs::read_dir("/usr/src").into_iter().flatten().flatten();
    let prefix = format!("linux-headers-{version}");
    let fitting = installed.filter(|entry| {
        entry.file_name().to_string_lossy().starts_with(&prefix)
            && entry.path().join(CONFIGURATION).exists()
    });
    match fitting.map(|entry| entry.path()).max() {
        Some(headers) => Ok(headers),
        None => bail!(
            "found no generated headers for Linux {}: install its linux-headers package, \
             or name a build directory with --build",
            version.trim_end_matches('.')
        ),
    }
}

/// Finds the source for a build directory, which usually has a `source` link. Debian instead keeps
/// the source in a sibling directory that ends in `-common`.
fn source_of(build: &Path) -> Option<PathBuf> {
    let name = build.file_name()?.to_string_lossy();
    let common = name
        .rmatch_indices('-')
        .map(|(at, _)| build.with_file_name(format!("{}-common", &name[..at])));
    let mut candidates = chain!([build.to_owned(), build.join("source")], common);
    absolute(&candidates.find(|directory| is_source_tree(directory))?).ok()
}

fn read_commands(file: &Path) -> Result<HashMap<PathBuf, Vec<String>>> {
    let entries: Vec<Value> = serde_json::from_reader(BufReader::new(input::open(file)?))?;
    let mut commands = HashMap::new();
    for entry in &entries {
        let directory = entry["directory"].as_str();
        let directory = Path::new(directory.context("an entry has no directory")?);
        let source = directory.join(entry["file"].as_str().context("an entry has no file")?);
        let words = match (entry["arguments"].as_array(), entry["command"].as_str()) {
            (Some(words), _) => words
                .iter()
                .filter_map(Value::as_str)
                .map(str::to_owned)
                .collect(),
            (_, Some(line)) => shlex::split(line).context("a command has an open quote")?,
            _ => bail!("an entry has no command"),
        };
        let flags = preprocessor_flags(words, directory);
        commands.insert(absolute(&source).unwrap_or(source), flags);
    }
    Ok(commands)
}

/// Keeps only include paths and macros. The other flags may be specific to gcc, and do not change
/// the meaning of the source.
fn preprocessor_flags(words: Vec<String>, directory: &Path) -> Vec<String> {
    let (mut words, mut flags) = (words.into_iter(), Vec::new());
    while let Some(word) = words.next() {
        for option in ["-I", "-include", "-isystem", "-iquote", "-D", "-U"] {
            let Some(joined) = word.strip_prefix(option) else {
                continue;
            };
            let value = Some(joined.to_owned()).filter(|joined| !joined.is_empty());
            let mut value = value.or_else(|| words.next()).unwrap_or_default();
            if !["-D", "-U"].contains(&option) {
                let path: PathBuf = directory.join(value).components().collect();
                value = path.display().to_string();
            }
            flags.extend([option.to_owned(), value]);
        }
    }
    flags
}
