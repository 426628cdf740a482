// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Drafts the rule for one ioctl from all of its traced calls.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use devfile_spec::survey::{Class, Field, Layout};
use devfile_table::format::{IOC_DIR_SHIFT, direction_name, ioc_size};
use devfile_table::{DIR_IN, DIR_OUT};
use itertools::Itertools;

use super::buffer_tree::{self, Buffer};
use super::length::{self, Length, Sample};
use super::structs::Struct;
use crate::trace::{Call, Kind};

/// The rule for an argument that seems to be a plain value. In case the driver does use it as an
/// address, values that could point into the engine's memory are refused.
const VALUE: &str = r#"value { refuse EINVAL "could be an address" if arg >> 32 && !(arg >> 63) }"#;
/// Where Linux puts a program's heap, mappings and stack.
const USUAL_ADDRESSES: Range<u64> = 0x5500_0000_0000..0x8000_0000_0000;
/// The deepest nesting of pointers that the table walker accepts.
const MAX_DEPTH: usize = 7;

/// Why the ioctl is refused.
pub type Reason = String;

#[derive(Default)]
pub struct Ioctl {
    /// The text of the rule, after `ioctl NAME:`.
    pub argument: String,
    /// The texts of the `# CHECK` comments: uncertainties that the user must resolve.
    pub checks: BTreeSet<String>,
    /// C definitions of the structs that were synthesized for the rule.
    pub definitions: String,
}

/// One buffer of one call.
#[derive(Clone)]
struct Use<'a> {
    call: &'a Call,
    tree: &'a [Buffer],
    index: usize,
    /// The addresses of the structs that lead to the buffer, outermost first.
    scopes: Vec<u64>,
}

impl Use<'_> {
    fn buffer(&self) -> &Buffer {
        &self.tree[self.index]
    }

    fn holds_an_address(&self) -> bool {
        let len = u32::try_from(self.buffer().extent()).unwrap_or(0);
        let bytes = self.call.bytes_before(self.buffer().address, len);
        let mut words = bytes.chunks_exact(8);
        self.buffer().has(Kind::Read)
            && words.any(|word| USUAL_ADDRESSES.contains(&length::value(word)))
    }

    fn children(&self) -> impl Iterator<Item = (usize, u64)> {
        let child = |(index, it): (usize, &Buffer)| {
            Some((index, it.parent.filter(|p| p.0 == self.index)?.1))
        };
        self.tree.iter().enumerate().filter_map(child)
    }
}

struct Drafter<'a> {
    /// The prefix for the names of synthesized structs, and the name of the spec for any new
    /// descriptor.
    stem: &'a str,
    scopes: Vec<Struct>,
    synthesized_count: usize,
    ioctl: Ioctl,
}

/// Drafts the rule. `declared` is the argument's type according to the ioctl's macro.
pub fn draft(
    calls: &[Call],
    declared: Option<(&str, Layout)>,
    stem: &str,
) -> Result<Ioctl, Reason> {
    let good: Vec<_> = calls.iter().filter(|call| call.succeeded()).collect();
    if good.is_empty() {
        return Err("no traced call succeeded".into());
    }
    let mut accesses = calls.iter().flat_map(|call| &call.accesses);
    if accesses.any(|access| access.is_pin()) {
        return Err(
            "the driver pins the caller's memory: write a rule, with `kept` if it goes on using it"
                .into(),
        );
    }
    let trees: Option<Vec<_>> = good.iter().map(|call| buffer_tree::buffers(call)).collect();
    let trees = trees.ok_or("the driver touched memory to which no pointer in the call leads")?;
    let failed = calls.iter().filter(|call| !call.succeeded());
    let on_failure = followed_slots(&failed.filter_map(buffer_tree::buffers).collect::<Vec<_>>());
    if let Some(slot) = on_failure.difference(&followed_slots(&trees)).next() {
        return Err(format!(
            "only a failed call followed the pointer at byte {slot}: trace one that works with it"
        ));
    }
    let uses = good.iter().zip(&trees).map(|(call, tree)| Use {
        call,
        tree,
        index: 0,
        scopes: Vec::new(),
    });

    let mut drafter = Drafter {
        stem,
        scopes: Vec::new(),
        synthesized_count: 0,
        ioctl: Ioctl::default(),
    };
    let is_address =
        |call: &&Call| call.has_byte_before(call.arg) || (1 << 32..1 << 56).contains(&call.arg);
    let is_followed = good.iter().any(|call| !call.accesses.is_empty());
    let writes_on_failure = calls.iter().any(|call| {
        let size = ioc_size(call.cmd);
        !call.succeeded()
            && call.has_byte_before(call.arg)
            && call.bytes_before(call.arg, size) != call.bytes_after(call.arg, size)
    });
    drafter.ioctl.argument =
        if is_followed || (good[0].cmd >> IOC_DIR_SHIFT != 0 && good.iter().any(is_address)) {
            drafter.argument(&uses.collect::<Vec<_>>(), declared, writes_on_failure)?
        } else {
            by_value(&good, good.iter().any(is_address))?.to_owned()
        };
    Ok(drafter.ioctl)
}

/// The offsets of the argument's pointers that the driver followed in any of these calls.
fn followed_slots(trees: &[Vec<Buffer>]) -> BTreeSet<u64> {
    let parents = trees.iter().flatten().filter_map(|buffer| buffer.parent);
    parents.filter(|it| it.0 == 0).map(|it| it.1).collect()
}

fn by_value(calls: &[&Call], has_addresses: bool) -> Result<&'static str, Reason> {
    let takes_only_it = |call: &&Call| {
        call.taken
            .iter()
            .all(|&fd| call.arg & 0xffff_ffff == u64::from(fd.cast_unsigned()))
    };
    if calls.iter().any(|call| !call.made.is_empty()) {
        Err("it returns a descriptor as its result, which no spec can say".into())
    } else if !calls.iter().all(takes_only_it) {
        Err("the driver took a descriptor that is not in the call".into())
    } else if calls.iter().any(|call| !call.taken.is_empty()) {
        Ok("value { arg: fd in }")
    } else if has_addresses {
        // The caller passed no argument, and the address is just what the register happened to
        // hold.
        Ok("none")
    } else {
        Ok(VALUE)
    }
}

/// An `out` buffer is copied back whole, so choose `out` only if the driver filled the buffer in
/// every call.
fn direction(uses: &[Use], is_filled: impl Fn(&Buffer) -> bool) -> u32 {
    let any = |kind| uses.iter().any(|it| it.buffer().has(kind));
    match (any(Kind::Read), any(Kind::Write)) {
        (_, false) => DIR_IN,
        (false, true) if uses.iter().all(|it| is_filled(it.buffer())) => DIR_OUT,
        _ => DIR_IN | DIR_OUT,
    }
}

fn extents(uses: &[Use]) -> Result<(u32, bool), Reason> {
    let all: BTreeSet<_> = uses.iter().map(|it| it.buffer().extent()).collect();
    let longest =
        u32::try_from(all.last().copied().unwrap_or(0)).map_err(|_| "a buffer is too long")?;
    Ok((longest, all.len() > 1))
}

fn braces(rules: BTreeMap<u32, String>) -> String {
    let lines = rules.values().flat_map(|rule| rule.lines());
    let lines = lines.map(|line| format!("    {line}\n")).join("");
    match lines.is_empty() {
        true => lines,
        false => format!(" {{\n{lines}}}"),
    }
}

impl Drafter<'_> {
    fn add_check(&mut self, text: String) {
        self.ioctl.checks.insert(text);
    }

    fn synthesize(&mut self, size: u32) -> Struct {
        self.synthesized_count += 1;
        let tag = format!("{}_{}", self.stem, self.synthesized_count);
        Struct::synthesized(&tag, size, self.scopes.len())
    }

    /// Pops the innermost struct, and returns the type to write for it in the rule.
    fn pop_struct(&mut self, has_rules: bool) -> String {
        let Some(closed) = self.scopes.pop() else {
            return String::new();
        };
        match closed.definition() {
            Some(definition) if has_rules => self.ioctl.definitions += &format!("\n{definition}"),
            Some(_) => return format!("bytes[{}]", closed.size),
            None => {}
        }
        closed.name
    }

    fn argument(
        &mut self,
        uses: &[Use],
        declared: Option<(&str, Layout)>,
        always: bool,
    ) -> Result<String, Reason> {
        let cmd = uses[0].call.cmd;
        let (stated, (longest, varies)) = (ioc_size(cmd), extents(uses)?);
        let mut fields = declared.iter().flat_map(|it| &it.1.fields);
        let tail = fields.find(|it| it.class == Class::FlexibleArray).cloned();
        let overruns = longest > stated && tail.is_none();
        if overruns && varies {
            self.add_check(format!(
                "The driver used various lengths of the argument, up to {longest}."
            ));
        }
        let own = match declared {
            Some((name, layout)) if !overruns => Struct::from_header(name, layout),
            _ => self.synthesize(stated.max(longest)),
        };
        let (size, is_synthesized) = (own.size, own.is_synthesized());
        self.scopes.push(own);

        let mut dir = direction(uses, |it| it.is_filled(size.into())) | cmd >> IOC_DIR_SHIFT;
        let mut rules = self.pointers(uses, None)?;
        let descriptors = self.descriptors(uses)?;
        if uses.iter().any(|it| !it.call.made.is_empty()) || always {
            dir = DIR_IN | DIR_OUT;
        }
        rules.extend(descriptors);
        if let Some(tail) = tail {
            dir |= DIR_IN;
            rules.insert(tail.offset, self.flexible_array(uses, &tail, dir)?);
        }
        self.unfollowed_pointers(&mut rules, dir)?;
        if dir & DIR_IN != 0 {
            self.unfollowed_addresses(uses, None, &mut rules);
        }

        let modifiers = [
            (always, " always"),
            (overruns && cmd >> IOC_DIR_SHIFT != 0, " misdeclared"),
            // The struct may contain a `long`, and with no size in the number, a 32-bit layout
            // would go unnoticed.
            (is_synthesized && stated == 0, " no_compat"),
        ];
        let modifiers: String = modifiers.iter().filter(|it| it.0).map(|it| it.1).collect();
        let ty = self.pop_struct(!rules.is_empty());
        Ok(format!(
            "{} {ty}{modifiers}{}",
            direction_name(dir),
            braces(rules)
        ))
    }

    fn flexible_array(&mut self, uses: &[Use], tail: &Field, dir: u32) -> Result<String, Reason> {
        let longer = uses
            .iter()
            .filter(|it| it.buffer().extent() > tail.offset.into());
        let samples = longer.map(|it| Sample {
            call: it.call,
            scopes: std::slice::from_ref(&it.call.arg),
            extent: it.buffer().extent() - u64::from(tail.offset),
        });
        let fields = &self.scopes[0].fields;
        let length = length::find(&samples.collect_vec(), &[fields], dir == DIR_IN);
        let length = length.ok_or(format!("no field gives the length of {}", tail.path))?;
        let (bytes, dir) = (self.bytes(&tail.path, &length), direction_name(dir));
        Ok(format!("{}: {dir} bytes[{bytes}]", tail.path))
    }

    /// Adds rules for the pointers in a header's struct that no call followed, since the spec
    /// compiler requires a rule for each.
    fn unfollowed_pointers(
        &mut self,
        rules: &mut BTreeMap<u32, String>,
        dir: u32,
    ) -> Result<(), Reason> {
        let fields = self.scopes[0].fields.clone();
        for Field { path, offset, .. } in fields.iter().filter(|it| it.class == Class::Pointer) {
            let shares = |it: &Field| {
                it.class != Class::Pointer
                    && it.offset < offset + 8
                    && *offset < it.offset + it.size
            };
            if rules.contains_key(offset) {
                if fields.iter().any(shares) {
                    self.add_check(format!("{path} is in a union: put its rule under an `if`."));
                }
            } else if dir == DIR_OUT {
                self.add_check(format!(
                    "The driver fills in {path}, which may want `recall` or `clear`."
                ));
                rules.insert(*offset, format!("{path}: opaque"));
            } else if fields.iter().any(shares) {
                return Err(format!(
                    "the trace does not show when {path}, in a union, is a pointer"
                ));
            } else {
                self.add_check(format!(
                    "{path} was never followed, so the driver gets an empty buffer."
                ));
                rules.insert(*offset, format!("{path}: in bytes[0]"));
            }
        }
        Ok(())
    }

    /// Adds rules for words that look like addresses but were never followed. A driver may follow
    /// some pointers only on an error path. Without a rule, it would then use a guest's value as an
    /// address.
    fn unfollowed_addresses(
        &mut self,
        uses: &[Use],
        stride: Option<u64>,
        rules: &mut BTreeMap<u32, String>,
    ) {
        let size = self.scopes.last().map_or(0, |scope| scope.size);
        // For each offset that held an address: whether the driver never changed the word, which
        // suggests a pointer.
        let mut suspects = BTreeMap::new();
        for it in uses {
            let (address, extent) = (it.buffer().address, it.buffer().extent());
            for index in 0..stride.map_or(1, |stride| extent / stride) {
                let start = address + index * u64::from(size);
                let [before, after] = it.call.before_and_after(start, size);
                let words = before.chunks_exact(8).zip(after.chunks_exact(8));
                for ((before, after), offset) in words.zip((0u32..).step_by(8)) {
                    if USUAL_ADDRESSES.contains(&length::value(before)) {
                        *suspects.entry(offset).or_insert(true) &= before == after;
                    }
                }
            }
        }
        for (offset, _) in suspects.into_iter().filter(|it| it.1) {
            let mut near = rules.range(offset.saturating_sub(7)..offset + 8);
            if near.next().is_none()
                && let Some(scope) = self.scopes.last_mut()
                && let Some(name) = scope.name_if_free(offset)
            {
                self.add_check(format!("{name} held an address that was never followed, so the driver gets an empty buffer."));
                rules.insert(offset, format!("{name}: in bytes[0]"));
            }
        }
    }

    /// The rules for the pointers in the innermost struct. With a `stride`, each buffer is an array
    /// of that struct.
    fn pointers(
        &mut self,
        uses: &[Use],
        stride: Option<u64>,
    ) -> Result<BTreeMap<u32, String>, Reason> {
        if self.scopes.len() > MAX_DEPTH {
            return Err("its pointers nest too deeply".into());
        }
        let mut by_offset: BTreeMap<u64, Vec<Use>> = BTreeMap::new();
        for it in uses {
            for (index, slot) in it.children() {
                let offset = stride.map_or(slot, |stride| slot % stride);
                let scopes = [&it.scopes[..], &[it.buffer().address + slot - offset]].concat();
                by_offset.entry(offset).or_default().push(Use {
                    index,
                    scopes,
                    ..*it
                });
            }
        }
        let mut rules = BTreeMap::new();
        for (offset, uses) in by_offset {
            let place = u32::try_from(offset).ok().zip(self.scopes.last_mut());
            let named = place.and_then(|(offset, scope)| Some((offset, scope.name_at(offset, 8)?)));
            let (offset, name) =
                named.ok_or(format!("the pointer at byte {offset} is in no field"))?;
            rules.insert(offset, format!("{name}: {}", self.target(&name, &uses)?));
        }
        Ok(rules)
    }

    fn target(&mut self, name: &str, uses: &[Use]) -> Result<String, Reason> {
        let (longest, varies) = extents(uses)?;
        let samples = uses.iter().map(|it| Sample {
            call: it.call,
            scopes: &it.scopes,
            extent: it.buffer().extent(),
        });
        let scopes: Vec<_> = self.scopes.iter().map(|scope| &scope.fields[..]).collect();
        // Never choose `out` for a nested buffer: a call that was not traced may fill less of it.
        let dir = direction(uses, |_| false);
        let is_read = uses.iter().any(|it| it.buffer().has(Kind::Read));
        let has_pointers = uses.iter().any(|it| it.children().next().is_some());
        let length = length::find(&samples.collect::<Vec<_>>(), &scopes, is_read);
        let length = length.filter(|length| !has_pointers || length.unit >= 8);
        match (&length, varies) {
            (Some(_), _) => {}
            (None, true) => self.add_check(format!(
                "No field gives the length of {name}. The longest was {longest}."
            )),
            (None, false) => self.add_check(format!(
                "{name} always had {longest} bytes: trace other lengths, if it has them."
            )),
        }
        if !has_pointers {
            if uses.iter().any(Use::holds_an_address) {
                self.add_check(format!(
                    "{name} held what looks like an address. If the driver can follow it, it needs a rule."
                ));
            }
            let bytes = length.map_or(longest.to_string(), |length| self.bytes(name, &length));
            return Ok(format!("{} bytes[{bytes}]", direction_name(dir)));
        }

        let count = match &length {
            Some(length) => format!("[{}]", self.count(name, length)),
            None => String::new(),
        };
        let stride = length.map(|length| length.unit);
        let size = stride.and_then(|unit| unit.try_into().ok());
        let element = self.synthesize(size.unwrap_or(longest));
        self.scopes.push(element);
        let mut rules = self.pointers(uses, stride)?;
        self.unfollowed_addresses(uses, stride, &mut rules);
        let (dir, ty) = (direction_name(dir), self.pop_struct(true));
        Ok(format!("{dir} {ty}{count}{}", braces(rules)))
    }

    fn count(&mut self, name: &str, length: &Length) -> String {
        let field = self.scopes[length.scope].name_of(&length.field);
        if !length.is_proven {
            self.add_check(format!(
                "That {field} gives the length of {name} may be chance: trace other lengths."
            ));
        }
        field
    }

    fn bytes(&mut self, name: &str, length: &Length) -> String {
        match (self.count(name, length), length.unit) {
            (count, 1) => count,
            (count, unit) => format!("{count} * {unit}"),
        }
    }

    fn descriptors(&mut self, uses: &[Use]) -> Result<BTreeMap<u32, String>, Reason> {
        let size = self.scopes[0].size;
        let (mut taken, mut made) = (Vec::new(), Vec::new());
        for Use { call, .. } in uses {
            let [before, after] = call.before_and_after(call.arg, size);
            taken.push((call.taken.clone(), before));
            made.push((call.made.iter().map(|made| made.0).collect(), after));
        }
        let kinds = [
            (taken, "fd in".to_owned()),
            (made, format!("fd out {}", self.stem)),
        ];
        let mut rules = BTreeMap::new();
        for (mut calls, rule) in kinds {
            if !calls.iter().map(|(fds, _)| fds.is_empty()).all_equal() {
                self.add_check(format!(
                    "Only some calls used the `{rule}`: put it under an `if`."
                ));
            }
            calls.retain(|(fds, _)| !fds.is_empty());
            let counts = calls.iter().map(|(fds, _)| fds.iter().unique().count());
            let Some(most) = counts.max() else { continue };
            let has_one = |offset: &u32| {
                let at = |bytes: &[u8], fd: &i32| {
                    bytes[*offset as usize..].starts_with(&fd.to_le_bytes())
                };
                calls
                    .iter()
                    .all(|(fds, bytes)| fds.iter().any(|fd| at(bytes, fd)))
            };
            let offsets: Vec<_> = (0..size).step_by(4).filter(has_one).collect();
            let unclear = format!("the trace does not show which field wants `{rule}`");
            if offsets.len() != most {
                return Err(unclear);
            }
            for offset in offsets {
                let name = self.scopes[0].name_at(offset, 4).ok_or(unclear.clone())?;
                rules.insert(offset, format!("{name}: {rule}"));
            }
        }
        Ok(rules)
    }
}
