// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Finds the commands of an ioctl handler. The handler is executed with an unknown command, and a
//! macro is a command if its value passes one of the equality tests that the handler makes.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::rc::Rc;

use anyhow::{Result, bail};
use devfile_table::format::{IOC_SIZE_MASK, IOC_SIZE_SHIFT};

use crate::frontend::macros::{Macro, words};
use crate::ir::{Location, Name, Type};
use crate::logic::{ALWAYS, Cond, Logic, NEVER, Node, Test, on};
use crate::program::Program;
use crate::symex::{AnalysisError, Executor};

const NR_MASK: u32 = 0xff;

/// A command, or a range of commands, that gets one `ioctl` line in the spec.
#[derive(Clone, Debug)]
pub struct IoctlNumber {
    /// The macro, with its arguments.
    pub name: String,
    pub first: u32,
    pub last: u32,
    /// The caller encodes a size of its choice in the ioctl number.
    pub any_size: bool,
    pub(crate) header: Rc<str>,
    pub(crate) ty: Option<Type>,
    pub(crate) location: Location,
}

#[derive(Default)]
pub struct Discovery {
    pub numbers: Vec<IoctlNumber>,
    /// Commands that no macro names.
    pub unnamed: Vec<(u32, Location)>,
    /// Places in the source that may handle further commands.
    pub gaps: Vec<String>,
}

/// An equality test on the command, such as a `case` label.
struct Selector {
    test: Test,
    path: Cond,
    location: Location,
    /// The identifiers on the test's source line.
    words: BTreeSet<String>,
}

impl Selector {
    fn passes(&self, logic: &Logic, command: u32) -> bool {
        self.test.evaluate(&logic.terms, command.into()) == Some(true)
    }

    /// Whether this test singles out `command`, and is reachable with it. A test of only the type,
    /// size or direction does not count, as it passes every command of that kind.
    fn selects(&self, logic: &mut Logic, command: u32) -> bool {
        let mut siblings = (0..=NR_MASK).map(|nr| command & !NR_MASK | nr);
        if !self.passes(logic, command) || siblings.all(|other| self.passes(logic, other)) {
            return false;
        }
        let values = logic.tests.iter().filter_map(|(variable, test)| {
            if logic.terms.depends(test.term()) != on::COMMAND {
                return None;
            }
            let holds = test.evaluate(&logic.terms, command.into())?;
            Some((*variable, if holds { ALWAYS } else { NEVER }))
        });
        let values = values.collect();
        logic.conds.project(self.path, &values) != NEVER
    }

    /// The number that this test compares with, if it tests the whole command and not just some
    /// bits.
    fn whole_number(&self, logic: &mut Logic) -> Option<u32> {
        let plain = logic.terms.strip_wraps(self.test.term());
        let (constant, parts) = logic.terms.parts(plain);
        let is_whole = matches!(parts[..], [(part, 1)] if *logic.terms.node(part) == Node::Command);
        u32::try_from(-constant & i128::from(u32::MAX))
            .ok()
            .filter(|_| is_whole)
    }
}

fn words_at(location: &Location) -> BTreeSet<String> {
    let text = fs::read(&*location.file).unwrap_or_default();
    let text = String::from_utf8_lossy(&text);
    let line = text.lines().nth((location.line as usize).saturating_sub(1));
    words(line.unwrap_or_default()).map(str::to_owned).collect()
}

pub fn discover(program: &mut Program, handler: &Name, file: &str) -> Result<Discovery> {
    let mut executor = Executor::new(program);
    let command = executor.logic.terms.intern(Node::Command);
    let ran = executor.run(handler, command, ALWAYS);
    if let Err(AnalysisError { location, reason }) = ran {
        bail!("{location}: cannot find the commands: {reason}");
    }
    let (mut logic, findings) = (executor.logic, executor.findings);

    let mut selectors: Vec<Selector> = Vec::new();
    for comparison in findings.comparisons {
        let Some(test) = logic.tests.get(&logic.conds.top(comparison.test)).copied() else {
            continue;
        };
        match selectors.iter_mut().find(|known| known.test == test) {
            Some(known) => known.path = logic.conds.or(known.path, comparison.path),
            None => selectors.push(Selector {
                test,
                path: comparison.path,
                words: words_at(&comparison.location),
                location: comparison.location,
            }),
        }
    }
    let files = selectors.iter().map(|selector| &*selector.location.file);
    let mut files: BTreeSet<_> = files.filter(|file| file.ends_with(".c")).collect();
    files.insert(file);
    let mentioned = selectors
        .iter()
        .flat_map(|selector| selector.words.clone())
        .collect();
    let mut macros = BTreeMap::new();
    for file in files {
        let found = program.macros(file, &mentioned)?.into_iter();
        let valued = found.filter(|each| each.value.is_some());
        macros.extend(valued.map(|each| (each.name.clone(), each)));
    }

    let mut discovery = Discovery {
        gaps: findings.opaque_calls.into_iter().collect(),
        ..Discovery::default()
    };
    let mut numbers = BTreeMap::new();
    for selector in &selectors {
        let is_mentioned = |each: &&Macro| selector.words.contains(&each.name);
        let whole = selector.whole_number(&mut logic);
        let mut fitting: Vec<_> = macros
            .values()
            .filter(|each| each.is_encoded || (whole.is_some() && is_mentioned(each)))
            .collect();
        fitting.retain(|each| {
            each.value
                .is_some_and(|value| selector.selects(&mut logic, value))
        });
        if fitting.iter().any(is_mentioned) {
            fitting.retain(is_mentioned);
        }
        let found: Vec<_> = fitting
            .iter()
            .filter_map(|each| number(each, selector, &logic))
            .collect();
        // Ignore 0, which is what the unused entries of a command table hold.
        if let Some(whole) = whole
            .filter(|whole| *whole != 0 && found.is_empty() && selector.selects(&mut logic, *whole))
        {
            discovery.unnamed.push((whole, selector.location.clone()));
        }
        for number in found {
            numbers
                .entry((number.first & 0xffff, number.first))
                .or_insert(number);
        }
    }
    discovery.numbers = numbers.into_values().collect();
    Ok(discovery)
}

/// Expands a macro into its commands. Returns `None` unless each of the macro's parameters is
/// either the size or an index into consecutive commands.
fn number(named: &Macro, selector: &Selector, logic: &Logic) -> Option<IoctlNumber> {
    let first = named.value?;
    let (mut last, mut any_size, mut arguments) = (first, false, Vec::new());
    for variant in &named.variants {
        let change = variant.as_ref()?.wrapping_sub(first);
        if change == 1 {
            while last & NR_MASK != NR_MASK && selector.passes(logic, last + 1) {
                last += 1;
            }
            arguments.push(format!("0..{}", last - first));
        } else if change >> IOC_SIZE_SHIFT != 0 && change & !IOC_SIZE_MASK == 0 {
            any_size = true;
            arguments.push("size".to_owned());
        } else {
            return None;
        }
    }
    let name = match arguments.is_empty() {
        true => named.name.clone(),
        false => format!("{}({})", named.name, arguments.join(", ")),
    };
    let (header, ty) = (named.header.clone(), named.ty.clone().filter(|_| !any_size));
    Some(IoctlNumber {
        name,
        first,
        last,
        any_size,
        header,
        ty,
        location: selector.location.clone(),
    })
}
