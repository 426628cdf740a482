// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! The lexer: takes words and punctuation from the text of a spec, and counts its lines.

use crate::{Result, bail};

#[derive(Clone)]
pub struct Cursor<'a> {
    rest: &'a str,
    pub line: u32,
}

fn is_word_char(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '_'
}

impl<'a> Cursor<'a> {
    /// `text` must use `\n` alone to end its lines.
    pub fn new(text: &'a str) -> Self {
        let mut cursor = Cursor {
            rest: text,
            line: 1,
        };
        cursor.take(0);
        cursor
    }

    /// Consumes `len` bytes, and then any blanks and comment that follow, but never a newline.
    fn take(&mut self, len: usize) -> &'a str {
        let (taken, rest) = self.rest.split_at(len);
        self.rest = rest.trim_start_matches(|c: char| c.is_whitespace() && c != '\n');
        if self.rest.starts_with('#') {
            self.rest = self.rest.trim_start_matches(|c| c != '\n');
        }
        taken
    }

    pub fn at_end(&self) -> bool {
        self.rest.is_empty()
    }

    pub fn sees(&self, sign: &str) -> bool {
        self.rest.starts_with(sign)
    }

    pub fn skip_lines(&mut self) {
        while self.eat("\n") {
            self.line += 1;
        }
    }

    /// Consumes `token` if it comes next. A word matches only as a whole.
    pub fn eat(&mut self, token: &str) -> bool {
        let found = match token.starts_with(is_word_char) {
            true => self.peek_word() == token,
            false => self.sees(token),
        };
        if found {
            self.take(token.len());
        }
        found
    }

    /// Like `eat`, for a token after which the line may break.
    pub fn eat_with_newlines(&mut self, token: &str) -> bool {
        let found = self.eat(token);
        if found {
            self.skip_lines();
        }
        found
    }

    pub fn expect(&mut self, token: &str) -> Result<()> {
        match self.eat(token) {
            true => Ok(()),
            false => self.expected(&format!("`{token}`")),
        }
    }

    pub fn expect_line_end(&mut self) -> Result<()> {
        if !self.at_end() && !self.sees("\n") {
            return self.expected("the end of the line");
        }
        self.skip_lines();
        Ok(())
    }

    pub fn expected<T>(&self, what: &str) -> Result<T> {
        let found = match (self.peek_word(), self.rest.chars().next()) {
            (_, None) => "the end of the file".to_owned(),
            (_, Some('\n')) => "the end of the line".to_owned(),
            ("", Some(sign)) if sign.is_ascii_graphic() => format!("`{sign}`"),
            ("", Some(sign)) => format!("the character U+{:04X}", u32::from(sign)),
            (word, _) => format!("`{word}`"),
        };
        bail!(self.line, "expected {what}, but found {found}")
    }

    /// The next word, or an empty string if no word comes next.
    pub fn peek_word(&self) -> &'a str {
        self.rest.split(|c| !is_word_char(c)).next().unwrap_or("")
    }

    pub fn word(&mut self, what: &str) -> Result<&'a str> {
        match self.peek_word().len() {
            0 => self.expected(what),
            len => Ok(self.take(len)),
        }
    }

    /// A word that may have wildcards.
    pub fn pattern(&mut self, what: &str) -> Result<&'a str> {
        let ends = |c| !is_word_char(c) && !"*?[]!-".contains(c);
        match self.rest.find(ends).unwrap_or(self.rest.len()) {
            0 => self.expected(what),
            len => Ok(self.take(len)),
        }
    }

    /// Decimal, or hexadecimal after `0x`.
    pub fn number(&mut self) -> Result<u64> {
        let word = self.peek_word();
        let parsed = match word.strip_prefix("0x") {
            Some(digits) => u64::from_str_radix(digits, 16).ok(),
            // Reject a leading 0, which a C programmer would read as octal.
            None => word
                .parse()
                .ok()
                .filter(|_| word == "0" || !word.starts_with('0')),
        };
        let Some(number) = parsed else {
            return self.expected("a decimal or hexadecimal number of at most 64 bits");
        };
        self.take(word.len());
        Ok(number)
    }

    pub fn string(&mut self, what: &str) -> Result<&'a str> {
        let Some(inside) = self.rest.strip_prefix('"') else {
            return self.expected(what);
        };
        match inside.find(['"', '\n']) {
            Some(len) if inside[len..].starts_with('"') => Ok(self.take(len + 2).trim_matches('"')),
            _ => bail!(self.line, "the string has no end: add a `\"` on this line"),
        }
    }

    /// Consumes everything up to a comment or the end of the line.
    pub fn rest_of_line(&mut self) -> &'a str {
        let len = self.rest.find(['#', '\n']).unwrap_or(self.rest.len());
        self.take(len).trim_end()
    }
}
