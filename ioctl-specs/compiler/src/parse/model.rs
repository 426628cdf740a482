// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Parses the `sharing`, `state` and `on` lines.

use devfile_table::Matcher;
use devfile_table::model::{MAX_STATES, Sharing, State};

use super::Parser;
use super::expr::is_constant;
use crate::ast::{CName, CText, Field, Refusal};
use crate::{Fault, Result, bail};

/// A state model as the spec writes it, with its names not yet resolved.
#[derive(Default)]
pub struct Model {
    /// The `sharing` lines, each with its line number.
    pub defaults: Vec<(u32, Sharing, Option<Matcher>)>,
    pub states: Vec<State>,
    pub rules: Vec<Rule>,
    pub on_arrival: Vec<EngineCall>,
    pub on_departure: Vec<EngineCall>,
    pub closes: bool,
    pub input_events: bool,
    pub stays: bool,
    pub c_names: Vec<CName>,
}

pub struct Rule {
    /// `open`, `read`, `write`, `fsync` or patterns for the names of ioctls.
    pub calls: Vec<CText>,
    pub states: u32,
    pub condition: Option<(Field, bool)>,
    pub effect: Effect,
    pub optional: bool,
}

pub enum Effect {
    Enter(u32),
    Refuse(Refusal),
    Free,
    Waits,
    Repeatable,
    Defer,
    Save(CText, CText, Vec<Field>),
    Replay(Vec<Field>),
    Forget(CText, Vec<Field>),
    Own(String, Field, Field),
    Disown(String, Field),
    Need(String, Field),
}

/// A by-value ioctl that the engine makes itself.
pub struct EngineCall {
    pub ioctl: CText,
    pub value: Option<CText>,
}

impl Parser<'_> {
    pub fn sharing(&mut self) -> Result<()> {
        let line = self.cursor.line;
        let name = self.cursor.word("a policy")?;
        let sharing = name
            .parse()
            .map_err(|why| Fault::at(line, format!("no policy is called `{name}`: {why}")))?;
        let nodes = match self.cursor.eat("for") {
            true => Some(Matcher::parse(self.cursor.rest_of_line())),
            false => None,
        };
        let nodes = nodes.transpose().map_err(|why| Fault::at(line, why))?;
        self.file.model.defaults.push((line, sharing, nodes));
        Ok(())
    }

    pub fn state(&mut self) -> Result<()> {
        let (line, name) = (self.cursor.line, self.new_name()?);
        let mut reusable_after_ms = self.cursor.eat("reusable").then_some(0);
        if reusable_after_ms.is_some() && self.cursor.eat("after") {
            reusable_after_ms = Some(self.cursor.number()?.try_into().unwrap_or(u32::MAX));
            self.cursor.expect("ms")?;
        }
        let states = &mut self.file.model.states;
        if states.iter().any(|state| state.name == name) {
            bail!(line, "the state `{name}` exists: remove one `state` line");
        }
        if states.is_empty() && reusable_after_ms.is_none() {
            bail!(
                line,
                "a file starts in the first state, and is restored from there: add `reusable`"
            );
        }
        if states.len() == MAX_STATES {
            bail!(line, "a model has at most {MAX_STATES} states: merge two");
        }
        states.push(State {
            name,
            reusable_after_ms,
        });
        Ok(())
    }

    pub fn on(&mut self) -> Result<()> {
        if self.cursor.eat("arrival") {
            self.cursor.expect(":")?;
            let call = self.engine_call("`call`")?;
            self.file.model.on_arrival.push(call);
        } else if self.cursor.eat("departure") {
            self.cursor.expect(":")?;
            self.departure()?;
        } else {
            let rule = self.model_rule()?;
            self.file.model.rules.push(rule);
        }
        self.file.model.c_names.append(&mut self.c_names);
        Ok(())
    }

    fn departure(&mut self) -> Result<()> {
        if self.cursor.eat("close") {
            self.file.model.closes = true;
        } else if self.cursor.eat("never") {
            self.file.model.stays = true;
        } else if self.cursor.eat("escape") {
            self.cursor.expect("input_events")?;
            (self.file.model.input_events, self.file.model.closes) = (true, true);
        } else {
            let call = self.engine_call("`call`, `close`, `never` or `escape`")?;
            self.file.model.on_departure.push(call);
        }
        Ok(())
    }

    fn engine_call(&mut self, expected: &str) -> Result<EngineCall> {
        if !self.cursor.eat("call") {
            return self.cursor.expected(expected);
        }
        let ioctl = self.ioctl_name()?;
        let value = match self.cursor.peek_word() {
            "" => None,
            word if is_constant(word) => Some(self.cursor.word("a constant")?.to_owned()),
            _ => Some(self.cursor.number()?.to_string()),
        };
        let value = value.map(|text| self.constant(text));
        Ok(EngineCall { ioctl, value })
    }

    fn ioctl_name(&mut self) -> Result<CText> {
        let line = self.cursor.line;
        let text = self.cursor.pattern("the name of an ioctl")?.to_owned();
        Ok(CText { text, line })
    }

    fn state_index(&mut self) -> Result<u32> {
        let (line, name) = (self.cursor.line, self.cursor.word("a state")?);
        let mut states = (0..).zip(&self.file.model.states);
        match states.find(|(_, state)| state.name == name) {
            Some((index, _)) => Ok(index),
            None => bail!(
                line,
                "there is no state `{name}`: put `state {name}` above this line"
            ),
        }
    }

    fn model_rule(&mut self) -> Result<Rule> {
        let calls = self.list(Self::ioctl_name)?;
        let mut states = u32::MAX;
        if self.cursor.eat("in") {
            let named = self.list(Self::state_index)?.into_iter();
            states = named.fold(0, |set, index| set | 1 << index);
        }
        self.cursor.expect(":")?;
        self.cursor.skip_lines();
        let optional = self.cursor.eat("optional");
        if optional && self.cursor.peek_word() != "save" {
            return self.cursor.expected("`save`");
        }
        let effect = self.effect()?;
        let mut condition = None;
        if self.cursor.eat_with_newlines("if") {
            let wanted = !self.cursor.eat("!");
            condition = Some((self.field()?, wanted));
        }
        Ok(Rule {
            calls,
            states,
            condition,
            effect,
            optional,
        })
    }

    fn effect(&mut self) -> Result<Effect> {
        Ok(if self.cursor.eat("enter") {
            Effect::Enter(self.state_index()?)
        } else if self.cursor.eat("refuse") {
            Effect::Refuse(self.refusal()?)
        } else if self.cursor.eat("free") {
            Effect::Free
        } else if self.cursor.eat("waits") {
            Effect::Waits
        } else if self.cursor.eat("repeatable") {
            Effect::Repeatable
        } else if self.cursor.eat("defer") {
            Effect::Defer
        } else if self.cursor.eat("save") {
            let get = self.ioctl_name()?;
            self.cursor.expect("for")?;
            Effect::Save(get, self.ioctl_name()?, self.key_fields()?)
        } else if self.cursor.eat("replay") {
            Effect::Replay(self.key_fields()?)
        } else if self.cursor.eat("forget") {
            Effect::Forget(self.ioctl_name()?, self.key_fields()?)
        } else if self.cursor.eat("own") {
            let (space, name) = (self.new_name()?, self.field()?);
            self.cursor.expect("while")?;
            Effect::Own(space, name, self.field()?)
        } else if self.cursor.eat("disown") {
            Effect::Disown(self.new_name()?, self.field()?)
        } else if self.cursor.eat("need") {
            Effect::Need(self.new_name()?, self.field()?)
        } else {
            return self.cursor.expected(
                "`enter`, `refuse`, `free`, `waits`, `repeatable`, `defer`, `save`, `replay`, \
                 `forget`, `own`, `disown` or `need`",
            );
        })
    }

    fn key_fields(&mut self) -> Result<Vec<Field>> {
        match self.cursor.eat("by") {
            true => self.list(Self::field),
            false => Ok(Vec::new()),
        }
    }
}
