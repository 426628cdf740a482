// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! The syntax tree of a spec, with each `use` expanded.

use std::collections::HashSet;
use std::fmt;

use devfile_table::Matcher;
use devfile_table::format::{Escape, Op, VARIABLES};

use crate::parse;

/// A fragment of C, such as a constant or a type name, with its line in the spec.
#[derive(Clone)]
pub struct CText {
    pub text: String,
    pub line: u32,
}

impl CText {
    pub fn new(text: impl Into<String>, line: u32) -> CText {
        let text = text.into();
        CText { text, line }
    }
}

/// A constant or type that must be looked up in the C headers.
#[derive(Clone)]
pub enum CName {
    Constant(CText),
    Type(CText),
}

#[derive(Default)]
pub struct File {
    pub name: String,
    pub shim: String,
    pub flags: u32,
    /// The reason why nodes in a driver VM cannot have this spec.
    pub host_only: Option<String>,
    /// The type that every command begins with.
    pub command_header: Option<CText>,
    pub data: Option<Data>,
    pub mmap: Option<Refusals>,
    /// The `mmap: cache` lines. Each is stored as a refusal, with the cache type in place of an
    /// errno.
    pub cache: Option<Refusals>,
    /// Patterns for the names of the ioctls in `mmap: copy at` lines.
    pub sync_points: Vec<CText>,
    pub write: Option<Refusals>,
    pub includes: Vec<CText>,
    pub matchers: Vec<Matcher>,
    pub attributes: Vec<String>,
    pub settings: Vec<String>,
    pub related: Vec<String>,
    /// Patterns for the names of the ioctls in `queries` lines.
    pub queries: Vec<CText>,
    pub variables: Vec<String>,
    pub compat_variables: Vec<String>,
    /// The names of the specs for the descriptors that ioctls create.
    pub kinds: Vec<String>,
    pub ioctls: Vec<Ioctl>,
    pub model: parse::model::Model,
    /// The pointers that some `sum` ranges over.
    pub summed: HashSet<FieldPath>,
}

impl File {
    /// The index of the variable with this name. The indexes of `compat` variables follow all those
    /// that the others can have.
    pub fn variable(&self, name: &str) -> Option<u32> {
        let within = |names: &[String]| names.iter().position(|own| own == name);
        let of_compat = || Some(VARIABLES + within(&self.compat_variables)?);
        let index = within(&self.variables).or_else(of_compat)?;
        index.try_into().ok()
    }

    /// Removes the optional ioctls that have one of these names.
    pub fn leave_out(&mut self, absent: &[String]) {
        let is_absent = |ioctl: &Ioctl| absent.contains(&ioctl.number.name.text);
        self.ioctls
            .retain(|ioctl| ioctl.form != Form::Optional || !is_absent(ioctl));
    }

    pub fn c_names(&self) -> impl Iterator<Item = &CName> {
        let of_data = self.data.iter().flat_map(|data| &data.c_names);
        let refusals = self.mmap.iter().chain(&self.cache).chain(&self.write);
        of_data
            .chain(refusals.flat_map(|rules| &rules.c_names))
            .chain(self.ioctls.iter().flat_map(|ioctl| &ioctl.c_names))
            .chain(&self.model.c_names)
    }
}

/// The `data` line: the type of the records that `read` and `write` carry.
pub struct Data {
    pub element: CText,
    pub after: Vec<Statement>,
    pub c_names: Vec<CName>,
}

/// The rules for `mmap` or `write`, which can only refuse a call.
pub struct Refusals {
    pub name: CText,
    pub block: Vec<Statement>,
    pub c_names: Vec<CName>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Form {
    Required,
    /// Left out where the headers lack it.
    Optional,
    /// A command: it is sent by `write`, and its argument is the written data.
    Command,
}

pub struct Ioctl {
    pub number: Number,
    pub form: Form,
    pub argument: Argument,
    pub after: Vec<Statement>,
    pub compat: Option<CompatRules>,
    pub c_names: Vec<CName>,
}

/// A `compat` line: what the layouts alone do not tell about converting an i386 program's argument.
#[derive(Clone)]
pub struct CompatRules {
    pub line: u32,
    pub before: Vec<Statement>,
    pub after: Vec<Statement>,
}

/// An ioctl's macro, with its arguments.
pub struct Number {
    pub name: CText,
    pub first: CText,
    /// Differs from `first` if an argument is a range.
    pub last: CText,
    /// The name that a macro argument gives to the size in the number, such as `len` in
    /// `EVIOCGNAME(len)`.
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

impl Target {
    /// A pointer to one element, with no modifiers.
    pub fn single(dir: u32, element: CText, block: Vec<Statement>) -> Target {
        Target {
            dir,
            element,
            count: None,
            modifiers: Modifiers::default(),
            block,
        }
    }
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
    LookUp(LookUp),
    /// Belongs in an `after` block.
    Action(u32, Action),
    /// This and the next belong in a `compat` line. The unions around the field hold that field.
    Active(Field),
    Assign(Field, Expr),
}

/// `look_up VARIABLE = KEY with IOCTL`
#[derive(Clone)]
pub struct LookUp {
    /// Indexes [`File::variables`].
    pub variable: u32,
    pub key: Expr,
    pub ioctl: CText,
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
    /// Forgets all keys whose leading parts lie between the first key and the second, inclusive.
    Forget(Key, Key),
    /// Indexes [`File::variables`].
    Set(u32, Expr),
    /// Like `Set`, and then stores all variables under the new value.
    Remember(u32, Expr),
    /// The field has a major and a minor number.
    Device(Field),
}

/// The widths of a key's parts. They leave the top bit free for the key that `clear` uses, under
/// which nothing is ever remembered.
pub const KEY_BITS: [u32; 3] = [15, 32, 16];

pub type Key = Vec<Expr>;

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum PathStep {
    Member(String),
    Index(u32),
}

pub type FieldPath = Vec<PathStep>;

#[derive(Clone)]
pub struct Field {
    pub path: FieldPath,
    pub line: u32,
}

impl fmt::Display for Field {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut steps = self.path.iter().enumerate();
        steps.try_for_each(|(index, step)| match step {
            PathStep::Member(name) if index == 0 => write!(f, "{name}"),
            PathStep::Member(name) => write!(f, ".{name}"),
            PathStep::Index(index) => write!(f, "[{index}]"),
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
    /// Sums over the elements behind a pointer: an expression of each, or the elements themselves.
    Sum(Field, Option<Box<Expr>>),
    /// Makes the named ioctl with the first field, and gives the second field of its results.
    Ask(CText, Field, Field),
    Remainder(Box<Expr>, Box<Expr>),
    Not(Box<Expr>),
    And(Box<Expr>, Box<Expr>),
    Or(Box<Expr>, Box<Expr>),
    Binary(Op, Box<Expr>, Box<Expr>),
}
