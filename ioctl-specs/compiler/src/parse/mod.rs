// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! The parser's state, and the parsing of top-level declarations. `docs/reference/specs.md`
//! describes the language.

mod command;
mod compat;
mod cursor;
mod expr;
pub mod model;
mod rule;

use std::collections::BTreeMap;
use std::mem::take;

use devfile_table::format::{CACHE_UC, CACHE_WC, NAME_SIZE, VARIABLES, is_name};
use devfile_table::{
    ANONYMOUS, ASYNC_OWNER, MMAP, Matcher, READ, SAME_THREAD, STREAM, WRITE, is_sysfs_path,
};

use crate::ast::*;
use crate::{Fault, Result, bail};
use cursor::Cursor;
use expr::is_constant;

/// Far above any real spec, and far below what would overflow our stack.
const MAX_NESTING: u32 = 64;

/// The keywords that a type's tag follows.
const TYPE_PREFIXES: [&str; 3] = ["struct", "union", "enum"];
const INTEGER_WORDS: [&str; 6] = ["unsigned", "signed", "char", "short", "int", "long"];

/// A `rules` declaration, which each `use` copies.
struct Rules {
    line: u32,
    block: Vec<Statement>,
    c_names: Vec<CName>,
    statements: u32,
    used: bool,
}

struct Parser<'a> {
    cursor: Cursor<'a>,
    file: File,
    /// The constants and types that the current declaration has named so far.
    c_names: Vec<CName>,
    rules: BTreeMap<&'a str, Rules>,
    nesting: u32,
    /// The number of operands in the current expression so far.
    operands: u32,
    /// The number of statements in the spec so far, with each `use` expanded.
    statements: u32,
}

pub fn parse(text: &str) -> Result<File> {
    let text = text
        .trim_start_matches('\u{feff}')
        .replace("\r\n", "\n")
        .replace('\r', "\n");
    let mut parser = Parser {
        cursor: Cursor::new(&text),
        file: File::default(),
        c_names: Vec::new(),
        rules: BTreeMap::new(),
        nesting: 0,
        operands: 0,
        statements: 0,
    };
    parser.cursor.skip_lines();
    if !parser.cursor.eat("spec") {
        return parser.cursor.expected("`spec NAME` to begin the file");
    }
    parser.file.name = parser.name()?;
    parser.cursor.expect_line_end()?;
    while !parser.cursor.at_end() {
        parser.declaration()?;
        parser.cursor.expect_line_end()?;
    }
    if let Some((name, rules)) = parser.rules.iter().find(|(_, rules)| !rules.used) {
        bail!(
            rules.line,
            "the rules `{name}` are never used: add `use {name}`, or remove them"
        );
    }
    if let Some(header) = &parser.file.command_header
        && parser.file.flags & WRITE != 0
    {
        bail!(
            header.line,
            "a plain `write` would take a command past its rules: do not allow it"
        );
    }
    Ok(parser.file)
}

impl Parser<'_> {
    fn declaration(&mut self) -> Result<()> {
        let line = self.cursor.line;
        self.c_names.clear();
        if self.cursor.eat("ioctl") {
            self.ioctl(Form::Required)?;
        } else if self.cursor.eat("optional") {
            self.cursor.expect("ioctl")?;
            self.ioctl(Form::Optional)?;
        } else if self.cursor.eat("commands") {
            self.command_header()?;
        } else if self.cursor.eat("command") {
            self.command()?;
        } else if self.cursor.eat("host_only") {
            let reason = self.cursor.string("the reason, in double quotes")?;
            self.file.host_only = Some(reason.to_owned());
        } else if self.cursor.eat("rules") {
            self.rules()?;
        } else if self.cursor.eat("include") {
            self.include()?;
        } else if self.cursor.eat("match") {
            let matcher = Matcher::parse(self.cursor.rest_of_line());
            self.file
                .matchers
                .push(matcher.map_err(|message| Fault::at(line, message))?);
        } else if self.cursor.eat("attribute") {
            let paths = self.sysfs_paths(false)?;
            self.file.attributes.extend(paths);
        } else if self.cursor.eat("setting") {
            self.settings()?;
        } else if self.cursor.eat("related") {
            let paths = self.sysfs_paths(true)?;
            self.file.related.extend(paths);
        } else if self.cursor.eat("queries") {
            let patterns = self.patterns();
            self.file.queries.extend(patterns);
        } else if self.cursor.eat("allow") {
            self.allow()?;
        } else if self.cursor.eat("shim") {
            if !self.file.shim.is_empty() {
                bail!(line, "a spec has one shim: remove one `shim` line");
            }
            self.file.shim = self.name()?;
        } else if self.cursor.eat("data") {
            if self.file.data.is_some() {
                bail!(line, "a spec has one type of data: remove one `data` line");
            }
            self.file.data = Some(Data {
                element: self.c_type()?,
                after: self.after()?,
                c_names: take(&mut self.c_names),
            });
        } else if self.cursor.eat("mmap") {
            self.cursor.expect(":")?;
            self.mmap()?;
        } else if self.cursor.eat("write") {
            self.cursor.expect(":")?;
            self.cursor.expect("refuse")?;
            let refusal = self.refusal()?;
            self.add_refusal("write", refusal, |file| &mut file.write)?;
        } else if self.cursor.eat("variable") {
            self.variable(|file| &mut file.variables)?;
        } else if self.cursor.eat("compat") {
            self.compat()?;
        } else if self.cursor.eat("sharing") {
            self.sharing()?;
        } else if self.cursor.eat("state") {
            self.state()?;
        } else if self.cursor.eat("on") {
            self.on()?;
        } else {
            return self.cursor.expected(
                "`ioctl`, `optional`, `rules`, `include`, `match`, `allow`, `shim`, `data`, \
                 `mmap`, `write`, `variable`, `queries`, `attribute`, `setting`, `related`, \
                 `commands`, `command`, `compat`, `host_only`, `sharing`, `state` or `on`",
            );
        }
        Ok(())
    }

    fn name(&mut self) -> Result<String> {
        let name = self.cursor.rest_of_line();
        if name.is_empty() || !is_name(name) {
            let max = NAME_SIZE - 1;
            bail!(
                self.cursor.line,
                "bad name {name:?}: use 1 to {max} letters, digits, `_` or `-`"
            );
        }
        Ok(name.to_owned())
    }

    /// Parses a list of ioctl names, in which `*` stands for any characters.
    fn patterns(&mut self) -> Vec<CText> {
        let line = self.cursor.line;
        let pattern = |text: &str| CText::new(text.trim(), line);
        self.cursor.rest_of_line().split(',').map(pattern).collect()
    }

    fn mmap(&mut self) -> Result<()> {
        if self.cursor.eat("refuse") {
            let refusal = self.refusal()?;
            self.add_refusal("mmap", refusal, |file| &mut file.mmap)
        } else if self.cursor.eat("copy") {
            self.cursor.expect("at")?;
            let patterns = self.patterns();
            self.file.sync_points.extend(patterns);
            Ok(())
        } else if self.cursor.eat("anonymous") {
            self.file.flags |= ANONYMOUS;
            Ok(())
        } else if self.cursor.eat("cache") {
            let cache = if self.cursor.eat("write_combining") {
                CACHE_WC
            } else if self.cursor.eat("uncached") {
                CACHE_UC
            } else {
                return self.cursor.expected("`write_combining` or `uncached`");
            };
            let errno = self.constant(cache.to_string());
            self.add_refusal("mmap", Refusal { errno }, |file| &mut file.cache)
        } else {
            self.cursor
                .expected("`refuse`, `copy`, `anonymous` or `cache`")
        }
    }

    fn add_refusal(
        &mut self,
        operation: &str,
        refusal: Refusal,
        place: fn(&mut File) -> &mut Option<Refusals>,
    ) -> Result<()> {
        let name = CText::new(operation, self.cursor.line);
        let refusal = self.with_condition(refusal)?;
        let rules = place(&mut self.file).get_or_insert(Refusals {
            name,
            block: Vec::new(),
            c_names: Vec::new(),
        });
        rules.block.push(refusal);
        rules.c_names.append(&mut self.c_names);
        Ok(())
    }

    fn variable(&mut self, list: fn(&mut File) -> &mut Vec<String>) -> Result<()> {
        let (line, name) = (self.cursor.line, self.new_name()?);
        if self.file.variable(&name).is_some() {
            bail!(
                line,
                "the variable `{name}` exists: remove one `variable` line"
            );
        }
        if list(&mut self.file).len() == VARIABLES {
            bail!(
                line,
                "a file has at most {VARIABLES} variables: pack two into one"
            );
        }
        list(&mut self.file).push(name);
        Ok(())
    }

    /// Parses the name of a new variable, `let`, state or name space. It must start in lower case,
    /// because a name in capitals is a C constant.
    fn new_name(&mut self) -> Result<String> {
        let word = self.cursor.peek_word();
        if !word.starts_with(|c: char| c.is_ascii_lowercase()) {
            return self.cursor.expected("a name in lower case");
        }
        Ok(self.cursor.word("a name")?.to_owned())
    }

    fn after(&mut self) -> Result<Vec<Statement>> {
        match self.cursor.eat("after") {
            true => self.block(),
            false => Ok(Vec::new()),
        }
    }

    fn settings(&mut self) -> Result<()> {
        let (line, text) = (self.cursor.line, self.cursor.rest_of_line());
        for path in text.split(',').map(str::trim) {
            if !devfile_table::is_setting_path(path) {
                bail!(
                    line,
                    "bad setting {path:?}: write `NAME` for a file in the node's directory in \
                     sysfs, or `device/NAME` for one in its parent's, in at most 63 characters"
                );
            }
            self.file.settings.push(path.to_owned());
        }
        Ok(())
    }

    fn sysfs_paths(&mut self, with_stars: bool) -> Result<Vec<String>> {
        let (line, text) = (self.cursor.line, self.cursor.rest_of_line());
        let check = |path: &str| match is_sysfs_path(path, with_stars) {
            true => Ok(path.to_owned()),
            false => bail!(
                line,
                "bad path {path:?}: write one like `device/name` or `CLASS[FILE]/name`, below the node's directory in \
                 sysfs; a `related` line may have two single `*`"
            ),
        };
        text.split(',').map(str::trim).map(check).collect()
    }

    fn include(&mut self) -> Result<()> {
        let (line, text) = (self.cursor.line, self.cursor.rest_of_line());
        let within =
            |open, close| text.len() > 2 && text.starts_with(open) && text.ends_with(close);
        if !within('<', '>') && !within('"', '"') {
            bail!(
                line,
                "bad header name: write `include <linux/NAME.h>` or `include \"NAME.h\"`"
            );
        }
        self.file.includes.push(CText::new(text, line));
        Ok(())
    }

    fn allow(&mut self) -> Result<()> {
        loop {
            self.file.flags |= match self.cursor.peek_word() {
                "read" => READ,
                "write" => WRITE,
                "mmap" => MMAP,
                "stream" => STREAM,
                "async_owner" => ASYNC_OWNER,
                "same_thread" => SAME_THREAD,
                _ => {
                    return self.cursor.expected(
                        "`read`, `write`, `mmap`, `stream`, `async_owner` or `same_thread`",
                    );
                }
            };
            self.cursor.word("an operation")?;
            if !self.cursor.eat_with_newlines(",") && self.cursor.peek_word().is_empty() {
                return Ok(());
            }
        }
    }

    fn rules(&mut self) -> Result<()> {
        let line = self.cursor.line;
        let name = self.cursor.word("a name for the rules")?;
        let before = self.statements;
        let block = self.block()?;
        let rules = Rules {
            statements: self.statements - before,
            line,
            block,
            c_names: take(&mut self.c_names),
            used: false,
        };
        if let Some(earlier) = self.rules.insert(name, rules) {
            bail!(
                line,
                "line {} has rules named `{name}` too: rename one",
                earlier.line
            );
        }
        Ok(())
    }

    /// Parses a list of ioctl macros, and the colon after it.
    fn numbers(&mut self) -> Result<Vec<Number>> {
        let numbers = self.list(Self::number)?;
        self.cursor.expect(":")?;
        self.cursor.skip_lines();
        Ok(numbers)
    }

    fn ioctl(&mut self, form: Form) -> Result<()> {
        let numbers = self.numbers()?;
        let argument = if self.cursor.eat("none") {
            Argument::None
        } else if self.cursor.eat("value") {
            Argument::Value(self.optional_block()?)
        } else if self.cursor.eat("refuse") {
            Argument::Refused(self.refusal()?)
        } else {
            Argument::Pointer(self.target("`in`, `out`, `inout`, `value`, `none` or `refuse`")?)
        };
        self.add_ioctls(numbers, argument, form)
    }

    /// Parses an optional `after` block, and adds one ioctl to the file for each number.
    fn add_ioctls(&mut self, numbers: Vec<Number>, argument: Argument, form: Form) -> Result<()> {
        let after = self.after()?;
        for number in numbers {
            let mut c_names = [&number.first, &number.last]
                .map(|c| CName::Constant(c.clone()))
                .to_vec();
            c_names.extend_from_slice(&self.c_names);
            self.file.ioctls.push(Ioctl {
                number,
                form,
                argument: argument.clone(),
                after: after.clone(),
                compat: None,
                c_names,
            });
        }
        Ok(())
    }

    fn number(&mut self) -> Result<Number> {
        let line = self.cursor.line;
        let name = self.cursor.word("the name of an ioctl")?;
        if name.starts_with(|c: char| c.is_ascii_digit()) {
            bail!(
                line,
                "numbers come from headers: include one, and name the ioctl's macro"
            );
        }
        let (mut first, mut last, mut size_name) = (name.to_owned(), name.to_owned(), None);
        if self.cursor.eat("(") {
            let (mut lows, mut highs) = (Vec::new(), Vec::new());
            loop {
                let mut low = self
                    .cursor
                    .word("a constant, a range or a name for the size")?;
                if !is_constant(low) && !low.starts_with(|c: char| c.is_ascii_digit()) {
                    if size_name.replace(low.to_owned()).is_some() {
                        bail!(
                            line,
                            "a number holds one size: make the other argument a range"
                        );
                    }
                    low = "0";
                }
                lows.push(low);
                highs.push(match self.cursor.eat("..") {
                    true => self.cursor.word("the end of the range")?,
                    false => low,
                });
                if !self.cursor.eat(",") {
                    break;
                }
            }
            self.cursor.expect(")")?;
            first = format!("{name}({})", lows.join(", "));
            last = format!("{name}({})", highs.join(", "));
        }
        let [name, first, last] = [name.to_owned(), first, last].map(|text| CText { text, line });
        Ok(Number {
            name,
            first,
            last,
            size_name,
        })
    }

    fn c_type(&mut self) -> Result<CText> {
        let line = self.cursor.line;
        let mut words = vec![self.cursor.word("a C type")?];
        if words[0] == "bytes" {
            words = vec!["unsigned char"];
        } else if TYPE_PREFIXES.contains(&words[0]) {
            words.push(self.cursor.word("the type's name")?);
        } else {
            while INTEGER_WORDS.contains(&self.cursor.peek_word()) {
                words.push(self.cursor.word("a C type")?);
            }
        }
        let name = CText::new(words.join(" "), line);
        self.c_names.push(CName::Type(name.clone()));
        Ok(name)
    }

    fn constant(&mut self, text: String) -> CText {
        let constant = CText::new(text, self.cursor.line);
        self.c_names.push(CName::Constant(constant.clone()));
        constant
    }

    fn refusal(&mut self) -> Result<Refusal> {
        if !is_constant(self.cursor.peek_word()) {
            return self.cursor.expected("an errno such as `EINVAL`");
        }
        let name = self.cursor.word("an errno")?;
        let errno = self.constant(name.to_owned());
        self.cursor.string("the reason, in double quotes")?;
        Ok(Refusal { errno })
    }

    /// Parses one or more items with commas between them.
    fn list<T>(&mut self, item: fn(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        let mut items = vec![item(self)?];
        while self.cursor.eat_with_newlines(",") {
            items.push(item(self)?);
        }
        Ok(items)
    }

    fn nested<T>(&mut self, parse: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        if self.nesting == MAX_NESTING {
            bail!(self.cursor.line, "this is nested too deeply: flatten it");
        }
        self.nesting += 1;
        let parsed = parse(self);
        self.nesting -= 1;
        parsed
    }
}
