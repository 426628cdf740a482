// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Derives the part of a table with which the guest turns an i386 program's calls into 64-bit ones.
//!
//! An ioctl that cannot be converted is no error, since the spec still serves 64-bit programs. It is
//! left out, and the metadata has the reason.

mod moves;
mod unions;

use std::rc::Rc;

use devfile_table::format::*;
use devfile_table::{COMPAT_DATA, Compat, DIR_IN, DIR_OUT, STREAM};
use zerocopy::IntoBytes;
use zerocopy::little_endian::U16;

use crate::ast::{Argument, CName, CText, Expr, File, Form, Ioctl, Statement, Target};
use crate::c::headers::Headers;
use crate::c::types::Type;
use crate::emit::{Code, numbers, overlap};
use crate::lower::Fetch;
use crate::lower::compat::{Purpose, lower_conversion};
use crate::{Fault, Result, bail};
pub use unions::Unions;

/// The error is the reason why something cannot be converted.
type Outcome<T> = std::result::Result<T, String>;

/// Far above any real struct's. It keeps one odd struct from filling the table.
const MAX_MOVES: usize = 256;

/// An ioctl as the 64-bit table has it.
pub struct Native<'a> {
    pub ioctl: &'a Ioctl,
    pub entry: Entry,
    pub fetches: Vec<Fetch>,
}

pub struct Derived {
    /// The end of the table. Empty if nothing needs converting.
    pub bytes: Vec<u8>,
    /// For `Metadata::not_for_i386`.
    pub left_out: Vec<String>,
}

struct Builder<'a> {
    file: &'a File,
    headers: &'a Headers,
    compat: Compat,
    code: Code,
}

/// `flags` are those of the table's header, and `room` is how many bytes the table may grow.
pub fn derive(
    file: &File,
    headers: &Headers,
    natives: &[Native],
    flags: u32,
    room: usize,
) -> Result<Derived> {
    for native in natives {
        check_rules(file, headers, native.ioctl)?;
    }
    let none = |why: &str| Derived {
        bytes: Vec::new(),
        left_out: vec![format!("all that has another layout: {why}")],
    };
    let Some(time32) = headers.i386.first() else {
        return Ok(none("the C compiler cannot compile the headers with -m32"));
    };
    let mut builder = Builder {
        file,
        headers,
        compat: Compat::default(),
        code: Code::default(),
    };
    // The start 0 stands for no program.
    builder.code.add(vec![Insn::default()]);

    let mut left_out = Vec::new();
    for native in natives.iter().filter(|it| it.ioctl.form != Form::Command) {
        let mut numbers_seen = Vec::new();
        for i386 in &headers.i386 {
            let (_, entry) = numbers(native.ioctl, i386)?;
            // A driver cannot tell the width of `time_t` from a number that has no size.
            if numbers_seen.contains(&entry.first) || is_taken(&entry, native, natives, i386)? {
                continue;
            }
            numbers_seen.push(entry.first);
            if let Err(why) = builder.ioctl(native, entry, i386) {
                left_out.push(format!("{}: {why}", native.ioctl.number.name.text));
            }
        }
    }
    left_out.dedup();
    if let Some(data) = file.data.as_ref().filter(|_| flags & COMPAT_DATA == 0)
        && let Err(why) = builder.records(&data.element, time32, flags)
    {
        left_out.push(format!("read and write: {why}"));
    }

    let Builder {
        mut compat, code, ..
    } = builder;
    compat.code = code.insns;
    let bytes = match compat.to_bytes().filter(|bytes| bytes.len() <= room) {
        _ if compat.entries.is_empty() && compat.record.is_none() => Vec::new(),
        Some(bytes) => bytes,
        None => return Ok(none("the table has no room")),
    };
    Ok(Derived { bytes, left_out })
}

/// Whether the i386 number is that of another ioctl, which the spec has for both ABIs as it is.
fn is_taken(entry: &Entry, own: &Native, natives: &[Native], i386: &Headers) -> Result<bool> {
    if entry.first == own.entry.first {
        return Ok(false);
    }
    for other in natives.iter().filter(|it| overlap(&it.entry, entry)) {
        if numbers(other.ioctl, i386)?.1.first == other.entry.first {
            return Ok(true);
        }
    }
    Ok(false)
}

/// The blocks of an ioctl's `compat` line: for the size in its number, for its argument, and for its
/// results.
fn blocks(ioctl: &Ioctl) -> [&[Statement]; 3] {
    match (&ioctl.compat, &ioctl.number.size_name) {
        (None, _) => [&[], &[], &[]],
        (Some(rules), Some(_)) => [&rules.before, &[], &rules.after],
        (Some(rules), None) => [&[], &rules.before, &rules.after],
    }
}

/// Reports the mistakes in a `compat` line, whether or not this machine can derive i386 layouts.
fn check_rules(file: &File, headers: &Headers, ioctl: &Ioctl) -> Result<()> {
    let (Some(rules), Argument::Pointer(target)) = (&ioctl.compat, &ioctl.argument) else {
        return Ok(());
    };
    let [size, before, after] = blocks(ioctl);
    if (!before.is_empty() && target.dir & DIR_IN == 0)
        || (!after.is_empty() && target.dir & DIR_OUT == 0)
    {
        bail!(
            rules.line,
            "the argument of {} is `{}`, so one block would never run: make it `inout`",
            ioctl.number.name.text,
            direction_name(target.dir)
        );
    }
    let purposes = [Purpose::Size, Purpose::Before, Purpose::After];
    for block in purposes.into_iter().zip([size, before, after]) {
        lower_conversion(
            file,
            headers,
            ioctl,
            target,
            &mut Unions::default(),
            &[block],
        )?;
    }
    Ok(())
}

fn half(value: impl TryInto<u16>) -> Outcome<U16> {
    let value = value.try_into().map(U16::new);
    value.map_err(|_| "it is too large".to_owned())
}

fn names_a_member(block: &[Statement]) -> bool {
    block.iter().any(|statement| match statement {
        Statement::If(_, then, otherwise) => names_a_member(then) || names_a_member(otherwise),
        Statement::Each(_, block) => names_a_member(block),
        _ => matches!(statement, Statement::Active(_)),
    })
}

/// For an argument of the form `TYPE[len / sizeof(TYPE)]`, returns that `sizeof`.
fn size_divisor<'a>(ioctl: &Ioctl, target: &'a Target) -> Option<&'a str> {
    let Some(Expr::Binary(Op::Div, size, divisor)) = &target.count else {
        return None;
    };
    let (Expr::Field(size), Expr::Constant(CText { text, .. })) = (&**size, &**divisor) else {
        return None;
    };
    let fits = ioctl.number.size_name == Some(size.to_string())
        && *text == format!("sizeof({})", target.element.text);
    fits.then_some(text)
}

impl Builder<'_> {
    fn ioctl(&mut self, native: &Native, numbers: Entry, i386: &Headers) -> Outcome<()> {
        let mut entry = CompatEntry {
            i386: numbers,
            number: native.entry.first,
            first_layout: half(self.compat.layouts.len())?,
            nr_layouts: 0.into(),
        };
        let outcome = self.layouts(native, i386).and_then(|(start, layouts)| {
            entry.nr_layouts = half(layouts.len())?;
            (entry.i386.start, entry.i386.flags) = (start, ENTRY_COMPAT.into());
            self.compat.layouts.extend(layouts);
            Ok(())
        });
        let is_as_native = numbers.first == native.entry.first
            && entry.nr_layouts == 0
            && entry.i386.flags == native.entry.flags & ENTRY_COMPAT;
        if !is_as_native {
            self.compat.entries.push(entry);
        }
        outcome
    }

    /// Returns the start of the program for the number's size, and the layouts.
    fn layouts(&mut self, native: &Native, i386: &Headers) -> Outcome<(U16, Vec<Layout>)> {
        let ioctl = native.ioctl;
        let Argument::Pointer(argument) = &ioctl.argument else {
            return Ok(Default::default());
        };
        if argument.modifiers.no_compat {
            return Err("the spec says `no_compat`".to_owned());
        }
        self.check_constants(ioctl, argument, i386)?;

        let mut layouts: Vec<Layout> = Vec::new();
        for (index, fetch) in native.fetches.iter().enumerate() {
            let layout = match &fetch.flexible {
                Some(_) => self.extended(ioctl, argument, fetch, i386)?,
                None => self.buffer(ioctl, &fetch.target, index == 0, i386)?,
            };
            let site = half(fetch.site)?;
            layouts.extend(layout.map(|layout| Layout { site, ..layout }));
        }
        let size = [(Purpose::Size, blocks(ioctl)[0])];
        let start = self.program(ioctl, argument, &mut Unions::default(), &size)?;
        Ok((start, layouts))
    }

    /// Rejects an ioctl whose rules use a size or another constant that differs on i386. The caller's
    /// fields would be in its own terms, and only a `compat` line can say which.
    fn check_constants(&self, ioctl: &Ioctl, argument: &Target, i386: &Headers) -> Outcome<()> {
        let number = &ioctl.number;
        let converted = [
            Some(&*number.first.text),
            Some(&*number.last.text),
            size_divisor(ioctl, argument),
        ];
        for c_name in ioctl.c_names.iter().filter(|_| ioctl.compat.is_none()) {
            if let CName::Constant(name) = c_name
                && !converted.contains(&Some(&*name.text))
                && self.headers.constant(name) != i386.constant(name)
            {
                return Err(format!("its rules use {}, which differs", name.text));
            }
        }
        Ok(())
    }

    fn buffer(
        &mut self,
        ioctl: &Ioctl,
        target: &Target,
        is_argument: bool,
        i386: &Headers,
    ) -> Outcome<Option<Layout>> {
        let [wide, narrow] = [self.headers, i386].map(|it| it.ctype(&target.element));
        let Some(mut layout) = self.element(ioctl, target, is_argument, &wide, &narrow)? else {
            return Ok(None);
        };
        if target.modifiers.any_size {
            layout.flags |= LAYOUT_SINGLE | LAYOUT_SIZED;
        } else if is_argument && ioctl.number.size_name.is_some() {
            size_divisor(ioctl, target).ok_or("the size in its number is not that of an array")?;
            layout.flags |= LAYOUT_SIZED;
        }
        Ok(Some(layout))
    }

    /// The layout for an argument that is fetched again with its flexible array.
    fn extended(
        &mut self,
        ioctl: &Ioctl,
        argument: &Target,
        fetch: &Fetch,
        i386: &Headers,
    ) -> Outcome<Option<Layout>> {
        let [wide, narrow] = [self.headers, i386].map(|it| it.ctype(&fetch.target.element));
        if !moves::is_same(&wide, &narrow) {
            return Err("the elements of its flexible array differ".to_owned());
        }
        let head = |headers: &Headers| {
            let ty = headers.ctype(&argument.element);
            let (size, _) = ty.descend(&fetch.flexible.as_ref()?.path)?;
            Some(Rc::new(Type::new(size, ty.kind.clone())))
        };
        let (wide, narrow) = head(self.headers)
            .zip(head(i386))
            .ok_or("it lacks the array")?;
        match self.element(ioctl, argument, true, &wide, &narrow)? {
            Some(_) if argument.modifiers.any_size => {
                Err("its struct has both versions and a flexible array".to_owned())
            }
            layout => Ok(layout.map(|layout| Layout {
                flags: LAYOUT_SINGLE.into(),
                ..layout
            })),
        }
    }

    /// Returns `None` if the element needs no conversion.
    fn element(
        &mut self,
        ioctl: &Ioctl,
        target: &Target,
        is_argument: bool,
        wide: &Rc<Type>,
        narrow: &Rc<Type>,
    ) -> Outcome<Option<Layout>> {
        let [_, before, after] = match is_argument {
            true => blocks(ioctl),
            false => Default::default(),
        };
        let has_rules = !before.is_empty() || !after.is_empty();
        if !has_rules && moves::is_same(wide, narrow) {
            return Ok(None);
        }
        half(wide.size)?;
        let mut unions = moves::find_unions(wide, narrow)?;
        let derived = match names_a_member(before) {
            true => Vec::new(),
            false => unions.derive(&target.block, 0, wide),
        };
        let before = [(Purpose::Derived, &derived[..]), (Purpose::Before, before)];
        let before = self.program(ioctl, target, &mut unions, &before)?;
        let after = self.program(ioctl, target, &mut unions, &[(Purpose::After, after)])?;

        let spans = moves::spans(wide, narrow, &unions)?;
        // A driver that takes the size from the number also takes a struct without its last padding.
        let size_fits = wide.size == narrow.size || target.modifiers.any_size;
        if !has_rules && size_fits && spans.iter().all(moves::Span::changes_nothing) {
            return Ok(None);
        }
        let layout = self.layout(wide, narrow, &spans)?;
        Ok(Some(Layout {
            before,
            after,
            ..layout
        }))
    }

    fn layout(&mut self, wide: &Type, narrow: &Type, spans: &[moves::Span]) -> Outcome<Layout> {
        if !(1..=wide.size).contains(&narrow.size) {
            return Err("its struct is larger on i386".to_owned());
        }
        let own = moves::encode(spans).filter(|own| own.len() <= MAX_MOVES);
        let own = own.ok_or("its struct has too many fields that move")?;
        let all = &mut self.compat.moves;
        let known = (0..all.len()).find(|&at| all[at..].as_bytes().starts_with(own.as_bytes()));
        let first = known.unwrap_or_else(|| {
            all.extend(&own);
            all.len() - own.len()
        });
        Ok(Layout {
            narrow_size: half(narrow.size)?,
            wide_size: half(wide.size)?,
            first_move: half(first)?,
            nr_moves: half(own.len())?,
            ..Layout::default()
        })
    }

    /// Adds a program, and returns its start.
    fn program(
        &mut self,
        ioctl: &Ioctl,
        target: &Target,
        unions: &mut Unions,
        blocks: &[(Purpose, &[Statement])],
    ) -> Outcome<U16> {
        let program = lower_conversion(self.file, self.headers, ioctl, target, unions, blocks);
        let program = program.map_err(|Fault { message, .. }| message)?;
        half(self.code.insns.len() + program.len())?;
        half(self.code.add(program))
    }

    fn records(&mut self, name: &CText, i386: &Headers, flags: u32) -> Outcome<()> {
        let [wide, narrow] = [self.headers, i386].map(|it| it.ctype(name));
        if flags & STREAM != 0 || !wide.hazards().is_empty() {
            return Err("the data is not a row of whole records".to_owned());
        }
        half(wide.size)?;
        let spans = moves::spans(&wide, &narrow, &Unions::default())?;
        let layout = self.layout(&wide, &narrow, &spans)?;
        self.compat.record = Some(half(self.compat.layouts.len())?.get());
        self.compat.layouts.push(layout);
        Ok(())
    }
}
