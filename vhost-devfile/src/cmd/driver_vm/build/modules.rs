// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Finds kernel modules, and sorts them into load order. This needs no modprobe, and ignores the
//! system's modprobe.d, where a driver is often blacklisted so that the VM can have its device.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use object::read::elf::ElfFile64;
use object::{Endianness, Object, ObjectSection};

use super::system::System;

/// A file's extension, and the program that unpacks it.
const PACKERS: [(&str, &str); 3] = [("xz", "xz"), ("zst", "zstd"), ("gz", "gzip")];

const MAX_SUGGESTIONS: usize = 5;

/// The kernel makes no difference between `-` and `_` in a module's name.
fn canonical(name: &str) -> String {
    name.replace('-', "_")
}

fn name_of(path: &str) -> String {
    let file = path.rsplit('/').next().unwrap_or(path);
    canonical(file.split('.').next().unwrap_or(file))
}

/// What depmod knows of one kernel's modules.
pub struct Index {
    release: String,
    files: BTreeMap<String, PathBuf>,
    built_in: BTreeSet<String>,
    /// The text of modules.alias.
    aliases: String,
}

impl Index {
    pub fn read(system: &System) -> Result<Self> {
        let read = |name| {
            let path = system.modules.join(name);
            fs::read_to_string(&path).with_context(|| path.display().to_string())
        };
        let dependencies = read("modules.dep")?;
        let files = dependencies.lines().filter_map(|line| line.split_once(':'));
        let files = files.map(|(file, _)| (name_of(file), system.modules.join(file)));
        Ok(Self {
            release: system.release.clone(),
            files: files.collect(),
            built_in: read("modules.builtin")?.lines().map(name_of).collect(),
            aliases: read("modules.alias")?,
        })
    }

    pub fn is_built_in(&self, name: &str) -> bool {
        self.built_in.contains(name)
    }

    pub fn built_in_among(&self, requests: &[String]) -> Vec<String> {
        let names = requests.iter().map(|request| name_of(request));
        names.filter(|name| self.is_built_in(name)).collect()
    }

    fn with_alias(&self, alias: &str) -> Vec<String> {
        let alias = canonical(alias);
        let lines = self.aliases.lines();
        let entries = lines.filter_map(|line| line.strip_prefix("alias ")?.rsplit_once(' '));
        let matches = entries.filter(|(other, _)| canonical(other) == alias);
        matches.map(|(_, module)| canonical(module)).collect()
    }

    fn unknown(&self, name: &str) -> anyhow::Error {
        let similar = self.files.keys().filter(|other| other.contains(name));
        let similar: Vec<_> = similar.take(MAX_SUGGESTIONS).map(String::as_str).collect();
        let advice = if similar.is_empty() {
            "check its name with `lsmod` or `lspci -k`, or give the path of its .ko file".into()
        } else {
            format!("did you mean {}?", similar.join(" or "))
        };
        let release = &self.release;
        anyhow::anyhow!("{name}: Linux {release} has no such module: {advice}")
    }
}

pub struct Module {
    pub name: String,
    /// The uncompressed `.ko` file, with its signature if it has one.
    pub object: Vec<u8>,
    pub parameters: String,
    pub firmware: Vec<String>,
}

/// The `key=value` strings of a module's `.modinfo` section.
struct Info(String);

impl Info {
    fn of(object: &[u8]) -> Option<Self> {
        let file = ElfFile64::<Endianness>::parse(object).ok()?;
        let section = file.section_by_name(".modinfo")?.data().ok()?;
        Some(Self(String::from_utf8_lossy(section).into_owned()))
    }

    fn values<'a>(&'a self, key: &'a str) -> impl Iterator<Item = &'a str> {
        let entries = self.0.split('\0');
        entries.filter_map(move |entry| entry.strip_prefix(key)?.strip_prefix('='))
    }

    /// Returns the optional modules to load before this module, and those to load after it.
    fn soft_dependencies(&self) -> (Vec<&str>, Vec<&str>) {
        // A module loads its weak dependencies on demand, but the VM has no modprobe to do that.
        let mut before: Vec<_> = self.values("weakdep").collect();
        let mut after = Vec::new();
        for entry in self.values("softdep") {
            let mut list = &mut before;
            for word in entry.split_whitespace() {
                match word {
                    "pre:" => list = &mut before,
                    "post:" => list = &mut after,
                    name => list.push(name),
                }
            }
        }
        (before, after)
    }
}

fn unpack(path: &Path) -> Result<Vec<u8>> {
    let is_packed_by =
        |(extension, _): &&(&str, &str)| path.extension() == Some(extension.as_ref());
    let Some((_, program)) = PACKERS.iter().find(is_packed_by) else {
        return Ok(fs::read(path)?);
    };
    let packed = fs::File::open(path)?;
    let output = Command::new(program).arg("-dc").stdin(packed).output();
    let output = output.or_else(|error| bail!("cannot run {program} ({error}): install it"))?;
    let stderr = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{}", stderr.trim());
    Ok(output.stdout)
}

pub struct Selection<'a> {
    index: &'a Index,
    /// The modules that the user gave by path. They replace installed modules of the same name.
    own_files: BTreeMap<String, PathBuf>,
    parameters: BTreeMap<String, String>,
    seen: BTreeSet<String>,
    modules: Vec<Module>,
}

impl<'a> Selection<'a> {
    /// Each request is a name or a path, and then any parameters.
    pub fn new(index: &'a Index, requests: &[String]) -> Result<Self> {
        let mut selection = Self {
            index,
            own_files: BTreeMap::new(),
            parameters: BTreeMap::new(),
            seen: BTreeSet::new(),
            modules: Vec::new(),
        };
        let mut names = Vec::new();
        for request in requests {
            let split = request.split_once(' ');
            let split = split.filter(|_| !Path::new(request).is_file());
            let (module, parameters) = split.unwrap_or((request, ""));
            let name = name_of(module);
            if module.contains(['/', '.']) {
                selection.own_files.insert(name.clone(), module.into());
            }
            if !parameters.is_empty() {
                ensure!(
                    !index.is_built_in(&name),
                    "{name}: is built into Linux {}: give its parameters to `driver-vm run`, as \
                     --kernel-arg {name}.PARAMETER=VALUE",
                    index.release
                );
                selection.parameters.insert(name.clone(), parameters.into());
            }
            names.push(name);
        }
        for name in &names {
            selection.add(name)?;
        }
        Ok(selection)
    }

    /// Whether the VM will have this driver, as a module or built in.
    pub fn has(&self, name: &str) -> bool {
        self.seen.contains(name) || self.index.is_built_in(name)
    }

    pub fn add_if_known(&mut self, name: &str) -> Result<()> {
        match self.file(name) {
            Some(_) => self.add(name),
            None => Ok(()),
        }
    }

    pub fn into_modules(self) -> Vec<Module> {
        self.modules
    }

    fn file(&self, name: &str) -> Option<PathBuf> {
        let own = self.own_files.get(name);
        own.or(self.index.files.get(name)).cloned()
    }

    /// The modules that provide a soft dependency, which may be a name or an alias, or match
    /// nothing.
    fn providers(&self, wanted: &str) -> Vec<String> {
        let name = canonical(wanted);
        match self.file(&name) {
            Some(_) => vec![name],
            None => self.index.with_alias(wanted),
        }
    }

    fn add(&mut self, name: &str) -> Result<()> {
        // `post:` dependencies are added after the whole current chain, since they may depend on
        // it.
        let mut later = Vec::new();
        self.visit(name, &mut later)?;
        later.iter().try_for_each(|name| self.add(name))
    }

    fn visit(&mut self, name: &str, later: &mut Vec<String>) -> Result<()> {
        if self.has(name) {
            return Ok(());
        }
        let path = self.file(name).ok_or_else(|| self.index.unknown(name))?;
        self.seen.insert(name.into());
        let object = unpack(&path).with_context(|| path.display().to_string())?;
        let info = Info::of(&object)
            .with_context(|| format!("{}: not a kernel module", path.display()))?;
        // Check only the user's own files. An installed module may be built for another release
        // with the same ABI, as in weak-updates.
        if self.own_files.contains_key(name) {
            let built_for = info.values("vermagic").flat_map(|m| m.split(' ')).next();
            ensure!(
                built_for == Some(&self.index.release),
                "{}: was built for Linux {}: build it for {}, or choose its kernel with --release",
                path.display(),
                built_for.unwrap_or("of an unknown release"),
                self.index.release
            );
        }

        let (before, after) = info.soft_dependencies();
        let needed = info.values("depends").flat_map(|l| l.split_terminator(','));
        let mut first: Vec<_> = needed.map(canonical).collect();
        first.extend(before.iter().flat_map(|wanted| self.providers(wanted)));
        for other in &first {
            self.visit(other, later)
                .with_context(|| format!("needed by {name}"))?;
        }
        later.extend(after.iter().flat_map(|wanted| self.providers(wanted)));
        self.modules.push(Module {
            name: name.into(),
            parameters: self.parameters.remove(name).unwrap_or_default(),
            firmware: info.values("firmware").map(str::to_owned).collect(),
            object,
        });
        Ok(())
    }
}
