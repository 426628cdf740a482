// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! How a class is shared between guests: its state model, as the engine uses it.
//!
//! No guest is given this. It may come from a file, so its indices and offsets are unchecked.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// A set of states is one word.
pub const MAX_STATES: usize = 32;

/// Who gets a node that several guests have.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Sharing {
    Concurrent,
    Exclusive,
    Foreground,
    Handoff,
}

impl Sharing {
    pub const ALL: [Self; 4] = [
        Self::Concurrent,
        Self::Exclusive,
        Self::Foreground,
        Self::Handoff,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Concurrent => "concurrent",
            Self::Exclusive => "exclusive",
            Self::Foreground => "foreground",
            Self::Handoff => "handoff",
        }
    }
}

impl fmt::Display for Sharing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl FromStr for Sharing {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let found = Self::ALL.into_iter().find(|known| known.name() == text);
        found.ok_or("choose from concurrent, exclusive, foreground and handoff")
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Model {
    /// A file starts in the first.
    pub states: Vec<State>,
    /// In the order of their lines, which is the order in which a context is restored.
    pub rules: Vec<Rule>,
    /// By-value ioctls for a guest that gets the device from another.
    pub on_arrival: Vec<(u32, u64)>,
    /// The same for the guest that gives it up.
    pub on_departure: Vec<(u32, u64)>,
    /// A guest's real files are closed while another has the device.
    pub closes: bool,
    /// The engine's code for `struct input_event` applies.
    pub input_events: bool,
    /// No guest gives the device up while it has it open: the model is for reattaching.
    #[serde(default)]
    pub stays: bool,
}

impl Model {
    /// Whether the model says enough for this policy.
    pub fn allows(&self, sharing: Sharing) -> bool {
        let is_reusable = |state: &State| state.reusable_after_ms.is_some();
        match sharing {
            Sharing::Concurrent | Sharing::Exclusive => true,
            _ if self.stays => false,
            Sharing::Foreground => !self.states.is_empty() && self.states.iter().all(is_reusable),
            Sharing::Handoff => !self.states.is_empty() && !self.input_events,
        }
    }

    pub fn rules_for(&self, call: Call) -> impl Iterator<Item = &Rule> + Clone {
        self.rules
            .iter()
            .filter(move |rule| rule.calls.covers(call))
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct State {
    pub name: String,
    /// The device can change hands once a file has been in this state for so long.
    pub reusable_after_ms: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Call {
    Open,
    Read,
    Write,
    Fsync,
    Ioctl(u32),
    /// One that no rule can name.
    Other,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Calls {
    Open,
    Read,
    Write,
    Fsync,
    /// As in a table's entry.
    Ioctls {
        first: u32,
        last: u32,
        mask: u32,
    },
}

impl Calls {
    pub fn covers(self, call: Call) -> bool {
        match (self, call) {
            (Self::Open, Call::Open) | (Self::Fsync, Call::Fsync) => true,
            (Self::Read, Call::Read) | (Self::Write, Call::Write) => true,
            (Self::Ioctls { first, last, mask }, Call::Ioctl(cmd)) => {
                (first..=last).contains(&(cmd & mask))
            }
            _ => false,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rule {
    pub calls: Calls,
    /// Where in the spec it stands. Rules from one line have the same.
    pub order: u32,
    /// A bit for each state in which it applies.
    pub states: u32,
    /// It applies only if this field is not 0, or with `false` if it is.
    pub condition: Option<(Field, bool)>,
    pub effect: Effect,
    /// Of a `Save`: the file is restored even if the driver refuses this setting.
    #[serde(default)]
    pub optional: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Effect {
    Enter(u32),
    Refuse(i32),
    /// The call needs no turn.
    Free,
    /// The call may block for ever, and can be interrupted and made again.
    Waits,
    /// Making the call twice does no harm, so the next engine may.
    Repeatable,
    /// Without the turn, the call is only recorded.
    Defer,
    /// The call changes a setting of the device, which `get` reads and `set` writes.
    Save {
        get: u32,
        set: u32,
        key: Vec<Field>,
    },
    /// The call is part of its file's context.
    Replay {
        key: Vec<Field>,
    },
    /// Earlier calls of `cmd` no longer are: those with this key, or without one, all.
    Forget {
        cmd: u32,
        key: Vec<Field>,
    },
    /// A global name is the guest's for as long as this file has the handle.
    Own {
        space: String,
        name: Field,
        handle: Field,
    },
    /// The handle goes.
    Disown {
        space: String,
        handle: Field,
    },
    /// The name must be the guest's, or 0.
    Need {
        space: String,
        name: Field,
    },
}

/// An integer of a call.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Field {
    /// The argument of a by-value ioctl.
    Value,
    Member {
        offset: u32,
        width: u32,
    },
    /// A member of each element behind the pointer at `slot`.
    Each {
        slot: u32,
        stride: u32,
        offset: u32,
        width: u32,
    },
}
