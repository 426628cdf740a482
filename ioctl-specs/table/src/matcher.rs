// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Parses and evaluates a `match` line, which says which nodes a spec is chosen for.

use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

const USAGE: &str = "write `match` and one or more of `subsystem NAME`, `name PATTERN`, \
                     `major NUMBERS` and `minor NUMBERS`, each once";

type Numbers = Vec<RangeInclusive<u32>>;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Matcher {
    subsystem: Option<String>,
    name: Option<String>,
    major: Option<Numbers>,
    minor: Option<Numbers>,
}

impl Matcher {
    pub fn parse(line: &str) -> Result<Matcher, String> {
        let mut matcher = Matcher::default();
        let words: Vec<&str> = line.split_whitespace().collect();
        for pair in words.chunks(2) {
            let is_new = match *pair {
                ["subsystem", name] => matcher.subsystem.replace(name.to_owned()).is_none(),
                ["name", glob] => matcher.name.replace(pattern(glob)?).is_none(),
                ["major", list] => matcher.major.replace(numbers(list)?).is_none(),
                ["minor", list] => matcher.minor.replace(numbers(list)?).is_none(),
                _ => false,
            };
            if !is_new {
                return Err(format!("unexpected `{}`: {USAGE}", pair.join(" ")));
            }
        }
        if words.is_empty() {
            return Err(format!("this would match every node: {USAGE}"));
        }
        Ok(matcher)
    }

    pub fn matches(&self, subsystem: &str, name: &str, major: u32, minor: u32) -> bool {
        let fits = |glob| glob::Pattern::new(glob).is_ok_and(|glob| glob.matches(name));
        let within = |numbers: &Option<Numbers>, number| {
            numbers
                .as_ref()
                .is_none_or(|ranges| ranges.iter().any(|range| range.contains(&number)))
        };
        // Block devices have their own number space: 1:5 is both /dev/zero and /dev/ram5. So they
        // match only a line that names their subsystem.
        (self.subsystem.as_deref()).map_or(subsystem != "block", |wanted| wanted == subsystem)
            && self.name.as_deref().is_none_or(fits)
            && within(&self.major, major)
            && within(&self.minor, minor)
    }
}

fn pattern(glob: &str) -> Result<String, String> {
    match glob::Pattern::new(glob) {
        Ok(_) => Ok(glob.to_owned()),
        Err(error) => Err(format!(
            "bad pattern `{glob}` ({}): use `*`, `?` and `[A-Z]`",
            error.msg
        )),
    }
}

fn numbers(list: &str) -> Result<Numbers, String> {
    let range = |item: &str| {
        let (first, last) = item.split_once("..").unwrap_or((item, item));
        Some(first.parse().ok()?..=last.parse().ok()?).filter(|range| !range.is_empty())
    };
    let ranges: Option<Numbers> = list.split(',').map(range).collect();
    ranges
        .ok_or_else(|| format!("bad numbers `{list}`: write them like `3,5,7..9`, with no spaces"))
}
