// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! A spec as it was written, with each `use` expanded.

use std::collections::HashSet;
use std::fmt;

use devfile_table::Matcher;
use devfile_table::format::{Escape, Op};

use crate::parse_model;

/// A piece of C, which only the C compiler can make sense of.
#[derive(Clone)]
pub struct CText {
    pub text: String,
    pub line: u32,
}

/// Something to ask the headers.
#[derive(Clone)]
pub enum Need {
    Constant(CText),
    Type(CText),
}

#[derive(Default)]
pub struct File {
    pub name: String,
    pub shim: String,
    pub flags: u32,
    /// Why a driver VM's nodes cannot have this spec.
    pub host_only: Option<String>,
    /// What every command begins with.
    pub command_header: Option<CText>,
    pub data: Option<Data>,
    pub mmap: Option<Refusals>,
    /// Each `mmap: cache` line is a refusal, with the cache type in place of an errno.
    pub cache: Option<Refusals>,
    /// Patterns for the names of the ioctls in `mmap: copy at` lines.
    pub sync_points: Vec<CText>,
    pub write: Option<Refusals>,
    pub includes: Vec<CText>,
    pub matchers: Vec<Matcher>,
    pub attributes: Vec<String>,
    pub related: Vec<String>,
    /// Patterns for the names of ioctls that change nothing.
    pub queries: Vec<CText>,
    pub variables: Vec<String>,
    /// The specs of the descriptors that ioctls make.
    pub kinds: Vec<String>,
    pub ioctls: Vec<Ioctl>,
    /// The optional ioctls that the headers lack.
    pub absent: Vec<String>,
    pub model: parse_model::Lines,
    /// The pointers that some `sum` ranges over.
    pub summed: HashSet<FieldPath>,
}

impl File {
    pub fn needs(&self) -> impl Iterator<Item = &Need> {
        let of_data = self.data.iter().flat_map(|data| &data.needs);
        let refusals = self.mmap.iter().chain(&self.cache).chain(&self.write);
        of_data
            .chain(refusals.flat_map(|rules| &rules.needs))
            .chain(self.ioctls.iter().flat_map(|ioctl| &ioctl.needs))
            .chain(&self.model.needs)
    }
}

/// What is read and written.
pub struct Data {
    pub element: CText,
    pub after: Vec<Statement>,
    pub needs: Vec<Need>,
}

/// The rules for an operation that can only be refused.
pub struct Refusals {
    pub name: CText,
    pub block: Vec<Statement>,
    pub needs: Vec<Need>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Form {
    Required,
    /// Left out where the headers lack it.
    Optional,
    /// It is written, and its argument is the data.
    Command,
}

pub struct Ioctl {
    pub number: Number,
    pub form: Form,
    pub argument: Argument,
    pub after: Vec<Statement>,
    pub needs: Vec<Need>,
}

/// An ioctl's macro, with its arguments.
pub struct Number {
    pub name: CText,
    pub first: CText,
    /// Differs from `first` if an argument is a range.
    pub last: CText,
    /// The name that an argument gave to the size in the number.
    pub size_name: Option<String>,
}

#[derive(Clone)]
pub enum Argument {
    None,
    Value(Vec<Statement>),
    Pointer(Target),
    Refused(Refusal),
}

/// What a pointer points to.
#[derive(Clone)]
pub struct Target {
    pub dir: u32,
    pub element: CText,
    pub count: Option<Expr>,
    pub modifiers: Modifiers,
    /// The rules for each element.
    pub block: Vec<Statement>,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub struct Modifiers {
    pub always: bool,
    pub up_to_result: bool,
    pub any_size: bool,
    pub misdeclared: bool,
    pub no_compat: bool,
}

#[derive(Clone)]
pub struct Refusal {
    pub errno: CText,
}

#[derive(Clone)]
pub enum Statement {
    Follow(Field, Target),
    Opaque(Field),
    Each(Field, Vec<Statement>),
    If(Expr, Vec<Statement>, Vec<Statement>),
    Refuse(Refusal),
    Let(String, Expr),
    Reference(Field, Reference),
    Renumber(Field),
    Escape(u32, Escape),
    /// Belongs in an `after` block.
    Action(u32, Action),
}

#[derive(Clone)]
pub enum Reference {
    DescriptorIn(Option<Key>),
    /// Indexes [`File::kinds`].
    DescriptorOut(u16),
    /// Without a key, the memory is pinned.
    Kept(Target, Option<Key>),
}

#[derive(Clone)]
pub enum Action {
    /// Without a key, the field is cleared.
    Recall(Field, Option<Key>),
    Timestamp(Field, Expr),
    /// The field has the seconds, and the next one the microseconds.
    Seconds(Field, Expr),
    Sync(Expr, Key),
    Adopt(Key),
    /// All keys that begin with the first, with the second, or with one between.
    Forget(Key, Key),
    /// Indexes [`File::variables`].
    Set(u32, Expr),
}

/// The widths of a key's parts. The top bit is left for a key that nothing is kept under.
pub const KEY_BITS: [u32; 3] = [15, 32, 16];

pub type Key = Vec<Expr>;

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Step {
    Member(String),
    Index(u32),
}

pub type FieldPath = Vec<Step>;

#[derive(Clone)]
pub struct Field {
    pub path: FieldPath,
    pub line: u32,
}

impl fmt::Display for Field {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.path
            .iter()
            .enumerate()
            .try_for_each(|(index, step)| match step {
                Step::Member(name) if index == 0 => write!(f, "{name}"),
                Step::Member(name) => write!(f, ".{name}"),
                Step::Index(index) => write!(f, "[{index}]"),
            })
    }
}

#[derive(Clone)]
pub enum Expr {
    Literal(i128),
    Constant(CText),
    Field(Field),
    Null(Field),
    Negative(Field),
    Position(u32),
    /// Over the elements behind a pointer: a term of each, or the elements themselves.
    Sum(Field, Option<Box<Expr>>),
    Not(Box<Expr>),
    And(Box<Expr>, Box<Expr>),
    Or(Box<Expr>, Box<Expr>),
    Binary(Op, Box<Expr>, Box<Expr>),
}
