// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Builds the state model, resolving the names of ioctls and fields to numbers and offsets.

use std::rc::Rc;

use devfile_table::format::{Entry, MAX_ERRNO};
use devfile_table::model::{Calls, Effect, Field, Model, Rule};
use devfile_table::{DIR_IN, DIR_OUT, READ, WRITE};

use crate::ast::{self, Argument, CText, File, Ioctl, PathStep, Statement, Target};
use crate::c::headers::Headers;
use crate::c::types::Type;
use crate::parse::model::{self as parsed, EngineCall};
use crate::{Result, bail};

struct Resolver<'a> {
    file: &'a File,
    headers: &'a Headers,
    /// The table's entries, in the same order as `file.ioctls`.
    entries: &'a [Entry],
}

/// The calls that a rule applies to, and their ioctl. `open`, `read`, `write` and `fsync` have
/// none.
type Subject<'a> = (Calls, Option<&'a Ioctl>);

pub fn resolve(file: &File, headers: &Headers, entries: &[Entry]) -> Result<Model> {
    let source = &file.model;
    let resolver = Resolver {
        file,
        headers,
        entries,
    };
    let mut rules = Vec::new();
    let mut first_optional = None;
    for (mut order, rule) in (0..).zip(&source.rules) {
        // Several ioctls may change the same optional setting, and the latest change must win. So
        // all optional rules share one position, and are restored in the order of the calls.
        if rule.optional {
            order = *first_optional.get_or_insert(order);
        }
        for name in &rule.calls {
            for subject in resolver.subjects(name)? {
                rules.push(resolver.rule(order, rule, subject, name.line)?);
            }
        }
    }
    let engine_calls = |calls: &[EngineCall]| -> Result<Vec<_>> {
        calls
            .iter()
            .map(|call| resolver.engine_call(call))
            .collect()
    };
    let model = Model {
        states: source.states.clone(),
        rules,
        on_arrival: engine_calls(&source.on_arrival)?,
        on_departure: engine_calls(&source.on_departure)?,
        closes: source.closes,
        input_events: source.input_events,
        stays: source.stays,
    };
    if let Some((line, sharing, _)) = source.defaults.iter().find(|line| !model.allows(line.1)) {
        bail!(
            *line,
            "{sharing} needs a state model that suits it: add `state` lines, or choose exclusive"
        );
    }
    Ok(model)
}

fn target_of(ioctl: &Ioctl) -> Option<&Target> {
    match &ioctl.argument {
        Argument::Pointer(target) => Some(target),
        _ => None,
    }
}

/// The offset and width of the field at `path`, if it is an integer.
fn integer(ty: Rc<Type>, path: &[PathStep]) -> Option<(u32, u32)> {
    let (offset, ty) = ty.descend(path)?;
    ty.is_integer().then_some((offset, ty.size))
}

impl<'a> Resolver<'a> {
    fn ioctls(&self, name: &CText) -> Result<Vec<(&'a Entry, &'a Ioctl)>> {
        let CText { text, line } = name;
        let fits = |name: &str| glob::Pattern::new(text).is_ok_and(|it| it.matches(name));
        let all = self.entries.iter().zip(&self.file.ioctls);
        let found = Vec::from_iter(all.filter(|(_, ioctl)| fits(&ioctl.number.name.text)));
        if found.is_empty() && !self.headers.absent.iter().any(|name| fits(name)) {
            bail!(
                *line,
                "{text:?} fits none of this spec's ioctls: name one, with `*` for any characters"
            );
        }
        Ok(found)
    }

    fn subjects(&self, name: &CText) -> Result<Vec<Subject<'a>>> {
        let (calls, flag) = match name.text.as_str() {
            "open" => return Ok(vec![(Calls::Open, None)]),
            "fsync" => return Ok(vec![(Calls::Fsync, None)]),
            "read" => (Calls::Read, READ),
            "write" => (Calls::Write, WRITE),
            _ => {
                let subject = |(entry, ioctl): (&Entry, _)| {
                    let (first, last, mask) =
                        (entry.first.get(), entry.last.get(), entry.mask.get());
                    (Calls::Ioctls { first, last, mask }, Some(ioctl))
                };
                return Ok(self.ioctls(name)?.into_iter().map(subject).collect());
            }
        };
        if self.file.flags & flag == 0 {
            let CText { text, line } = name;
            bail!(*line, "`{text}` is not forwarded: add `allow {text}`");
        }
        Ok(vec![(calls, None)])
    }

    /// Resolves an ioctl that the engine makes itself, and that must therefore have exactly one
    /// number.
    fn single(&self, name: &CText) -> Result<(u32, &'a Ioctl)> {
        match self.ioctls(name)?[..] {
            [(entry, ioctl)] if entry.first == entry.last && ioctl.number.size_name.is_none() => {
                let number = self.headers.constant(&ioctl.number.first) & i128::from(u32::MAX);
                Ok((number.try_into().unwrap_or(0), ioctl))
            }
            _ => bail!(
                name.line,
                "{} is not one number: name a single ioctl",
                name.text
            ),
        }
    }

    fn engine_call(&self, call: &EngineCall) -> Result<(u32, u64)> {
        let (cmd, ioctl) = self.single(&call.ioctl)?;
        let value = call.value.as_ref().map(|text| self.headers.constant(text));
        match (&ioctl.argument, value.map(u64::try_from)) {
            (Argument::None, None) => Ok((cmd, 0)),
            (Argument::Value(_), Some(Ok(value))) => Ok((cmd, value)),
            _ => bail!(
                call.ioctl.line,
                "`call` takes an ioctl without an argument, or a `value` one and its value"
            ),
        }
    }

    fn accessor(&self, name: &CText, dir: u32, verb: &str) -> Result<(u32, Rc<Type>)> {
        let (cmd, ioctl) = self.single(name)?;
        match target_of(ioctl).filter(|target| target.dir & dir != 0) {
            Some(target) => Ok((cmd, self.headers.ctype(&target.element))),
            None => bail!(
                name.line,
                "{} {verb} no struct: write `save GETTER for SETTER`",
                name.text
            ),
        }
    }

    fn field(&self, ioctl: Option<&Ioctl>, field: &ast::Field) -> Result<Field> {
        let is_value = field.path == [PathStep::Member("arg".into())];
        let found = match ioctl.map(|ioctl| &ioctl.argument) {
            Some(Argument::Value(_)) if is_value => Some(Field::Value),
            Some(Argument::Pointer(target)) => self.member(target, &field.path),
            _ => None,
        };
        let Some(found) = found else {
            let name = ioctl.map_or("this call", |ioctl| &ioctl.number.name.text);
            bail!(
                field.line,
                "{name} has no integer `{field}`: compare with the header"
            );
        };
        Ok(found)
    }

    fn member(&self, target: &Target, path: &[PathStep]) -> Option<Field> {
        let ty = self.headers.ctype(&target.element);
        if let Some((offset, width)) = integer(ty.clone(), path) {
            return Some(Field::Member { offset, width });
        }
        target.block.iter().find_map(|statement| {
            let Statement::Follow(pointer, elements) = statement else {
                return None;
            };
            let rest = path.strip_prefix(&pointer.path[..])?;
            let element = self.headers.ctype(&elements.element);
            let (offset, width) = integer(element.clone(), rest)?;
            Some(Field::Each {
                slot: ty.descend(&pointer.path)?.0,
                stride: element.size,
                offset,
                width,
            })
        })
    }

    fn rule(&self, order: u32, rule: &parsed::Rule, subject: Subject, line: u32) -> Result<Rule> {
        let (calls, ioctl) = subject;
        let effect = self.effect(&rule.effect, ioctl)?;
        let is_recorded = matches!(
            effect,
            Effect::Defer | Effect::Save { .. } | Effect::Replay { .. }
        );
        if is_recorded && ioctl.is_none() {
            bail!(line, "only ioctls can be in a context: remove this line");
        }
        if calls == Calls::Open && effect != Effect::Free {
            bail!(line, "`open` can only be `free`: remove it from this line");
        }
        if effect == Effect::Repeatable && (rule.condition.is_some() || rule.states != u32::MAX) {
            bail!(
                line,
                "`repeatable` holds for a call as a whole: remove `in` and `if`"
            );
        }
        let condition = match &rule.condition {
            Some((field, wanted)) => Some((self.field(ioctl, field)?, *wanted)),
            None => None,
        };
        Ok(Rule {
            calls,
            order,
            states: rule.states,
            condition,
            effect,
            optional: rule.optional,
        })
    }

    fn effect(&self, effect: &parsed::Effect, ioctl: Option<&Ioctl>) -> Result<Effect> {
        let field = |field| self.field(ioctl, field);
        let fields = |key: &[ast::Field]| -> Result<Vec<_>> {
            key.iter().map(|field| self.field(ioctl, field)).collect()
        };
        Ok(match effect {
            parsed::Effect::Enter(state) => Effect::Enter(*state),
            parsed::Effect::Refuse(ast::Refusal { errno }) => {
                match u32::try_from(self.headers.constant(errno)) {
                    Ok(number @ 1..=MAX_ERRNO) => Effect::Refuse(number.cast_signed()),
                    _ => bail!(errno.line, "{} is no errno: name one", errno.text),
                }
            }
            parsed::Effect::Free => Effect::Free,
            parsed::Effect::Waits => Effect::Waits,
            parsed::Effect::Repeatable => Effect::Repeatable,
            parsed::Effect::Defer => Effect::Defer,
            parsed::Effect::Save(getter, setter, key) => {
                let (get, got) = self.accessor(getter, DIR_OUT, "returns")?;
                let (set, given) = self.accessor(setter, DIR_IN, "takes")?;
                if got.size != given.size {
                    bail!(
                        setter.line,
                        "{} does not take what {} returns: name a pair",
                        setter.text,
                        getter.text
                    );
                }
                let key = fields(key)?;
                Effect::Save { get, set, key }
            }
            parsed::Effect::Replay(key) => Effect::Replay { key: fields(key)? },
            parsed::Effect::Forget(name, key) => {
                let (cmd, key) = (self.single(name)?.0, fields(key)?);
                Effect::Forget { cmd, key }
            }
            parsed::Effect::Own(space, name, handle) => Effect::Own {
                space: space.clone(),
                name: field(name)?,
                handle: field(handle)?,
            },
            parsed::Effect::Disown(space, handle) => Effect::Disown {
                space: space.clone(),
                handle: field(handle)?,
            },
            parsed::Effect::Need(space, name) => Effect::Need {
                space: space.clone(),
                name: field(name)?,
            },
        })
    }
}
