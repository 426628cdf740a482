// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Reads a configuration file, and checks each key and value against the flag that it stands for.

use std::error::Error;
use std::path::Path;

use anyhow::{anyhow, ensure};
use clap::{Arg, ArgAction, Command};
use devfile_spec::input;
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::MAX_LIST;

/// Flags that cannot be keys: those that do not start a daemon, and `--config` itself.
const NOT_SETTINGS: [&str; 4] = ["help", "version", "print-capabilities", super::FLAG];

/// The Jaro similarity above which a word counts as a misspelling. clap uses the same value.
const SIMILAR: f64 = 0.7;

/// One use of a flag.
pub struct Setting {
    pub key: String,
    pub value: Option<String>,
    pub line: usize,
}

impl Setting {
    pub fn flag(&self) -> String {
        match &self.value {
            Some(value) => format!("--{}={value}", self.key),
            None => format!("--{}", self.key),
        }
    }
}

/// A byte offset in the file, and what is wrong there.
struct FileError(usize, String);

/// Returns the settings in the order of their lines.
pub fn read(path: &Path, command: &Command) -> anyhow::Result<Vec<Setting>> {
    let name = path.display();
    let bytes = input::read(path, input::MAX_TEXT_SIZE).map_err(|error| {
        anyhow!("{name}: {error}: give --config a file that this user can read")
    })?;
    ensure!(
        !bytes.contains(&0),
        "{name}: not UTF-8 text: save it as UTF-8"
    );
    // Bytes that are not UTF-8 are harmless in comments. In values, `value_error` rejects them.
    let text = String::from_utf8_lossy(&bytes);
    settings(&text, command)
        .map_err(|FileError(at, message)| anyhow!("{name}:{}: {message}", line_at(&text, at)))
}

fn line_at(text: &str, at: usize) -> usize {
    1 + text.bytes().take(at).filter(|&byte| byte == b'\n').count()
}

fn settings(text: &str, command: &Command) -> Result<Vec<Setting>, FileError> {
    let table = DeTable::parse(text).map_err(|error| syntax_error(text, &error))?;
    let mut entries = Vec::from_iter(table.get_ref());
    entries.sort_by_key(|(key, _)| key.span().start);
    let newlines = Vec::from_iter(text.match_indices('\n').map(|(at, _)| at));
    let mut settings = Vec::new();
    for (key, value) in entries {
        let (at, key) = (key.span().start, key.get_ref().as_ref());
        if value.get_ref().is_table() {
            let key = key.escape_debug();
            let message = format!("`{key}` is a section: remove it, and put its keys at the top");
            return Err(FileError(at, message));
        }
        let (_, flag) = flags(command)
            .find(|(known, _)| *known == key)
            .ok_or_else(|| FileError(at, unknown_key(key, command)))?;
        let count = count_entries(value.get_ref());
        if count > MAX_LIST {
            let message = format!("`{key}` has {count} entries: give at most {MAX_LIST}");
            return Err(FileError(at, message));
        }
        let mut add = |at, value| {
            settings.push(Setting {
                key: key.into(),
                value,
                line: 1 + newlines.partition_point(|newline| *newline < at),
            });
        };
        match (value.get_ref(), flag.get_action()) {
            (DeValue::Boolean(true), ArgAction::SetTrue) => add(at, None),
            (DeValue::Boolean(false), ArgAction::SetTrue) => {}
            (_, ArgAction::SetTrue) => {
                let message = format!("`{key}` is a switch: write true or false, without quotes");
                return Err(FileError(at, message));
            }
            (DeValue::Array(items), ArgAction::Append) => {
                for item in items.iter() {
                    add(item.span().start, Some(checked(key, flag, item)?));
                }
            }
            _ => add(at, Some(checked(key, flag, value)?)),
        }
    }
    Ok(settings)
}

/// Some flags take several entries in one value, with commas between them.
fn count_entries(value: &DeValue) -> usize {
    match value {
        DeValue::Array(items) => items.iter().map(|it| count_entries(it.get_ref())).sum(),
        DeValue::String(text) => text.split(',').count(),
        _ => 1,
    }
}

fn flags(command: &Command) -> impl Iterator<Item = (&str, &Arg)> {
    let named = command.get_arguments().filter(|flag| !flag.is_hide_set());
    let named = named.filter_map(|flag| Some((flag.get_long()?, flag)));
    named.filter(|(key, _)| !NOT_SETTINGS.contains(key))
}

fn syntax_error(text: &str, error: &toml::de::Error) -> FileError {
    let at = error.span().map_or(0, |span| span.start);
    let line = text.lines().nth(line_at(text, at) - 1).unwrap_or_default();
    // Such characters come with text that was copied from a web page.
    let advice = if line.contains(['\u{a0}', '\u{200b}', '“', '”', '‘', '’']) {
        "type the line again, as it has a typographic space or quote"
    } else if error.message().contains("duplicate key") {
        r#"give each key once, and several values as a list: ["one", "other"]"#
    } else {
        r#"write each setting as key = "value""#
    };
    FileError(at, format!("{}: {advice}", error.message().trim_end()))
}

fn unknown_key(key: &str, command: &Command) -> String {
    let keys: Vec<_> = flags(command).map(|(key, _)| key).collect();
    let advice = suggestion(key, &keys);
    format!("unknown key `{}`: {advice}", key.escape_debug())
}

fn suggestion(word: &str, choices: &[&str]) -> String {
    let word = word.to_lowercase();
    let closest = choices
        .iter()
        .map(|choice| (strsim::jaro(&word, choice), choice))
        .filter(|(similarity, _)| *similarity > SIMILAR)
        .max_by(|one, other| one.0.total_cmp(&other.0));
    match closest {
        Some((_, choice)) => format!("did you mean `{choice}`?"),
        None => format!("choose from {}", choices.join(", ")),
    }
}

/// Returns a value as it would be typed after its flag, if the flag's parser takes it.
fn checked(key: &str, flag: &Arg, value: &Spanned<DeValue>) -> Result<String, FileError> {
    let error_here = |message| FileError(value.span().start, message);
    let text = match value.get_ref() {
        DeValue::String(text) => text.to_string(),
        DeValue::Integer(number) => number.to_string(),
        DeValue::Float(number) => number.to_string(),
        other => {
            let name = flag.get_value_names().and_then(<[_]>::first);
            let name = name.map_or("VALUE", |name| name.as_str());
            let found = other.type_str();
            return Err(error_here(format!(
                "`{key}` takes no {found} here: write {key} = \"{name}\""
            )));
        }
    };
    match value_error(flag, &text) {
        Some(why) => Err(error_here(format!("bad value {text:?} for `{key}`: {why}"))),
        None => Ok(text),
    }
}

fn value_error(flag: &Arg, text: &str) -> Option<String> {
    if text.contains(char::REPLACEMENT_CHARACTER) {
        return Some("save the file as UTF-8".into());
    }
    let alone = Arg::new("value")
        .value_parser(flag.get_value_parser().clone())
        .ignore_case(flag.is_ignore_case_set());
    let parsed = Command::new("")
        .arg(alone)
        .try_get_matches_from(["", "--", text]);
    let error = parsed.err()?;
    let choices = flag.get_possible_values();
    let choices: Vec<_> = choices.iter().map(|choice| choice.get_name()).collect();
    Some(match error.source() {
        _ if !choices.is_empty() => suggestion(text, &choices),
        Some(why) => why.to_string(),
        None => "give it a value, or remove the line".into(),
    })
}
