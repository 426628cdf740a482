// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Gives each of the user's arguments for the daemon to the role that takes it.

const ENGINE_ONLY: &[&str] = &[
    "--device",
    "--hotplug",
    "--link",
    "--record",
    "--record-file",
];
const EVERY_ROLE: &[&str] = &["--log-level", "--allow-weak-sandbox"];

#[derive(Debug, Default, PartialEq)]
pub struct ByRole {
    pub relay: Vec<String>,
    pub engine: Vec<String>,
}

/// An option that is not known here goes to the relay, as most are the host's.
pub fn split(args: &[String]) -> ByRole {
    let mut roles = ByRole::default();
    let mut option = "";
    for arg in args {
        // Any other word is the value of the option before it.
        if arg.starts_with("--") {
            option = name(arg);
        }
        if ENGINE_ONLY.contains(&option) || EVERY_ROLE.contains(&option) {
            roles.engine.push(arg.clone());
        }
        if !ENGINE_ONLY.contains(&option) {
            roles.relay.push(arg.clone());
        }
    }
    roles
}

pub fn has(args: &[String], option: &str) -> bool {
    args.iter().any(|arg| name(arg) == option)
}

fn name(arg: &str) -> &str {
    arg.split_once('=').map_or(arg, |(name, _)| name)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cmd::words;

    #[test]
    fn values_follow_their_options() {
        let args = words("--spec /dev/x=stream --log-level debug --device=/dev/y --notify=poll");
        let expected = ByRole {
            relay: words("--spec /dev/x=stream --log-level debug --notify=poll"),
            engine: words("--log-level debug --device=/dev/y"),
        };
        assert_eq!(split(&args), expected);
    }
}
