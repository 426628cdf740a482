// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! A spec's state model, which tells the engine how a device can be shared between guests.
//!
//! Guests never see the model. It may be loaded from a file and is not verified, so its users must
//! check its indices and offsets.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// A set of states is a bit mask in a `u32`.
pub const MAX_STATES: usize = 32;

/// The policy that decides which guest may use a node that is offered to several.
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
    /// A newly opened file is in the first state.
    pub states: Vec<State>,
    /// In the order of the spec's lines, which is also the order in which a context is restored.
    pub rules: Vec<Rule>,
    /// By-value ioctls (number and argument) that the engine makes when a guest gets the device
    /// from another guest.
    pub on_arrival: Vec<(u32, u64)>,
    /// By-value ioctls that the engine makes when a guest gives the device up.
    pub on_departure: Vec<(u32, u64)>,
    /// `on departure: close`: a guest's real files are closed while another guest has the device.
    pub closes: bool,
    /// `on departure: escape input_events`: the engine captures the device's events, and passes
    /// them to the foreground guest.
    pub input_events: bool,
    /// `on departure: never`: a guest keeps the device for as long as it has it open. Such a model
    /// serves only `--reattach`.
    #[serde(default)]
    pub stays: bool,
}

impl Model {
    /// Whether the model describes the device well enough to enforce this policy.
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

/// An operation on a file, for looking up the rules that apply to it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Call {
    Open,
    Read,
    Write,
    Fsync,
    Ioctl(u32),
    /// Any other operation. No rule can name it.
    Other,
}

/// The operations that a rule applies to.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Calls {
    Open,
    Read,
    Write,
    Fsync,
    /// A range of ioctl numbers, with the same meaning as in [`Entry`](crate::format::Entry).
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
    /// The position of the rule's line among the `on` lines. Rules from one line share it, and so
    /// do all `optional save` rules.
    pub order: u32,
    /// A bit for each state in which the rule applies.
    pub states: u32,
    /// With `true`, the rule applies only if the field is not 0. With `false`, only if it is 0.
    pub condition: Option<(Field, bool)>,
    pub effect: Effect,
    /// For [`Effect::Save`]: the file is restored even if the driver refuses this setting.
    #[serde(default)]
    pub optional: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Effect {
    Enter(u32),
    Refuse(i32),
    /// The call is allowed while another guest has the device.
    Free,
    /// The call may block for ever. It is interrupted for a handoff, and made again afterwards.
    Waits,
    /// Making the call twice does no harm, so a new engine may repeat it after a crash.
    Repeatable,
    /// While another guest has the device, the call is only recorded, and succeeds at once.
    Defer,
    /// The call changes a setting of the device, which `get` reads and `set` writes.
    Save {
        get: u32,
        set: u32,
        key: Vec<Field>,
    },
    /// The call is saved in its file's context, and made again when the file is restored.
    Replay {
        key: Vec<Field>,
    },
    /// Removes saved calls of `cmd` from the context: those with this key, or all of them if the
    /// key is empty.
    Forget {
        cmd: u32,
        key: Vec<Field>,
    },
    /// The call gives the guest a device-wide name, for as long as this file holds the handle.
    Own {
        space: String,
        name: Field,
        handle: Field,
    },
    /// The call closes the handle, which ends the ownership that `Own` gave.
    Disown {
        space: String,
        handle: Field,
    },
    /// The call is allowed only if the guest owns the name, or the name is 0.
    Need {
        space: String,
        name: Field,
    },
}

/// Where to find an integer in a call's argument.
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
