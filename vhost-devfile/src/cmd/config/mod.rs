// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! `--config`: a TOML file whose settings are turned into flags.
//!
//! The valid keys and values come from the command line's definition, so a new flag needs no change
//! here.

mod file;

use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::{anyhow, ensure};
use clap::error::{ContextKind, ContextValue, ErrorKind};
use clap::parser::ValueSource;
use clap::{ArgMatches, Command};
use itertools::Itertools;

use self::file::Setting;

/// The id of the flag that names the file.
const FLAG: &str = "config";

/// The most entries in one list of the file. This is above the number of ioctls in all shipped
/// specs.
const MAX_LIST: usize = 1024;

/// The most entries on the whole command line.
const MAX_ARGUMENTS: usize = 4 * MAX_LIST;

/// The settings that a file has added to the command line.
#[derive(Default)]
pub struct Config {
    path: PathBuf,
    settings: Vec<Setting>,
}

/// Parses `arguments` and the configuration file that they name. Like clap, it exits at an error in
/// `arguments`.
pub fn parse(
    mut command: Command,
    mut arguments: Vec<OsString>,
) -> anyhow::Result<(ArgMatches, Config)> {
    let entries = |text: &OsString| text.as_encoded_bytes().split(|byte| *byte == b',').count();
    let count: usize = arguments.iter().map(entries).sum();
    ensure!(
        count <= MAX_ARGUMENTS,
        "the command line has {count} entries: give at most {MAX_ARGUMENTS}"
    );
    // Ignore errors in the first pass, because the file may supply required flags.
    let lenient = command.clone().ignore_errors(true);
    let config = match lenient.try_get_matches_from(&arguments) {
        Ok(given) => Config::load(command.clone(), &given)?,
        Err(_) => Config::default(),
    };
    let after_name = arguments.len().min(1);
    let added = config.settings.iter().map(|setting| setting.flag().into());
    arguments.splice(after_name..after_name, added);
    match command.try_get_matches_from_mut(arguments) {
        Ok(matches) => Ok((matches, config)),
        Err(error) => {
            let restated = config
                .conflict_error(&error)
                .or_else(|| config.missing_flags_error(&error));
            Err(restated.unwrap_or_else(|| error.exit()))
        }
    }
}

/// Whether the command line has the flag `key`, or a flag that excludes it in the same group.
fn is_overridden(command: &Command, given: &ArgMatches, key: &str) -> bool {
    let is_given =
        |id: &clap::Id| given.value_source(id.as_str()) == Some(ValueSource::CommandLine);
    let mut flags = command.get_arguments();
    let Some(flag) = flags.find(|flag| flag.get_long() == Some(key)) else {
        return false;
    };
    let mut alternatives = command
        .get_groups()
        .filter(|&group| !group.clone().is_multiple())
        .filter(|group| group.get_args().any(|id| id == flag.get_id()))
        .flat_map(|group| group.get_args());
    is_given(flag.get_id()) || alternatives.any(is_given)
}

/// Extracts the key from a flag as clap writes it, such as `--fd <FDNUM>`.
fn key_of(flag: &str) -> Option<&str> {
    flag.split_once("--")?.1.split([' ', ',', '>']).next()
}

impl Config {
    fn load(mut command: Command, given: &ArgMatches) -> anyhow::Result<Self> {
        let Some(path) = given.get_one::<PathBuf>(FLAG) else {
            return Ok(Self::default());
        };
        command.build();
        let mut settings = file::read(path, &command)?;
        settings.retain(|setting| !is_overridden(&command, given, &setting.key));
        Ok(Self {
            path: path.clone(),
            settings,
        })
    }

    fn place(&self, setting: &Setting) -> String {
        format!("{}:{}", self.path.display(), setting.line)
    }

    /// Rewords clap's error about missing flags in terms of keys, if there is a configuration file.
    fn missing_flags_error(&self, error: &clap::Error) -> Option<anyhow::Error> {
        if error.kind() != ErrorKind::MissingRequiredArgument || self.path.as_os_str().is_empty() {
            return None;
        }
        // clap writes a choice as "<--fd <FDNUM>|--link <NODE>>".
        let ContextValue::Strings(missing) = error.get(ContextKind::InvalidArg)? else {
            return None;
        };
        let choice = |flags: &String| {
            let keys = flags.split('|').filter_map(key_of);
            keys.map(|key| format!("`{key}`")).join(" or ")
        };
        let missing = missing.iter().map(choice).join(", and ");
        let path = self.path.display();
        Some(anyhow!("{path}: incomplete: add {missing}"))
    }

    /// Rewords clap's error about conflicting flags, if one of them came from the file.
    fn conflict_error(&self, error: &clap::Error) -> Option<anyhow::Error> {
        if error.kind() != ErrorKind::ArgumentConflict {
            return None;
        }
        let key = |kind| Some(key_of(&error.get(kind)?.to_string())?.to_owned());
        let keys = [key(ContextKind::InvalidArg)?, key(ContextKind::PriorArg)?];
        let mut settings = self.settings.iter();
        let last = settings.rfind(|setting| keys.contains(&setting.key))?;
        let [one, other] = &keys;
        Some(anyhow!(
            "{}: `{one}` cannot be used with `{other}`: remove one of them",
            self.place(last)
        ))
    }

    /// Adds the file and line to an error about one of the file's values. This relies on the
    /// daemon's convention that an error begins with the thing at fault.
    pub fn locate(&self, error: anyhow::Error) -> anyhow::Error {
        let message = error.to_string();
        let is_at_fault = |setting: &&Setting| {
            let Some(value) = &setting.value else {
                return false;
            };
            let flag = format!("--{} ", setting.key);
            let thing = message.strip_prefix(&flag).unwrap_or(&message);
            // A value may be a pair, as in PATH=SPEC, or a list.
            let mut names = value.split(['=', ',']).chain([value.as_str()]);
            names.any(|name| {
                let rest = thing.strip_prefix(name);
                rest.is_some_and(|rest| rest.starts_with([':', '=']))
            })
        };
        match self.settings.iter().find(is_at_fault) {
            Some(setting) => error.context(self.place(setting)),
            None => error,
        }
    }
}
