// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Two guests share a keyboard, which is switched between them by command and by a key chord.

use std::time::Duration;

use anyhow::Result;
use devfile_harness::Harness;
use serde_json::Value;
use xtask::agent::Process;
use xtask::rig::Rig;

use super::KEYBOARD;

const TIMEOUT: Duration = Duration::from_secs(60);

/// Left and right Ctrl.
const CHORD: &str = "29, 97";

pub fn await_status(
    harness: &Harness,
    rig: &Rig,
    pointer: &str,
    value: impl Into<Value>,
) -> Result<()> {
    let value = value.into();
    let what = format!("{pointer} to be {value} in the status");
    harness.deadline.until(&what, TIMEOUT, || {
        let text = rig.command(&["status", "--json", "--interval=0.01"], 0)?;
        let daemons: Value = serde_json::from_slice(&text)?;
        Ok(daemons[0].pointer(pointer) == Some(&value))
    })
}

pub fn run(
    harness: &Harness,
    rig: &Rig,
    device_side: &Process,
    guests: &[Process; 2],
) -> Result<()> {
    let [first, second] = guests;
    for repl in [device_side, first, second] {
        repl.expect(&format!("name(board := node({KEYBOARD}))"), "shared")?;
    }
    let press = |keys: &str| device_side.expect(&format!("press(board, {keys})"), "None");
    let switch = |guest| rig.command(&["guest", "foreground"], guest).map(drop);
    // In host placement the host comes after the last guest.
    let past_the_host = || -> Result<()> {
        if rig.is_relayed() {
            return Ok(());
        }
        // This returns once every worker has acted on the switch.
        await_status(harness, rig, "/seats/1/foreground", false)?;
        rig.command(&["guest", "background"], 0)?;
        press(&format!("-29, -97, {CHORD}"))
    };
    let await_holder = |guest| {
        await_status(harness, rig, &format!("/seats/{guest}/foreground"), true)?;
        let node = device_side.say(&format!(
            "os.path.realpath(DEVICES[{KEYBOARD}]).split('/')[-1]"
        ))?;
        await_status(harness, rig, &format!("/seats/{guest}/holds/0"), node)
    };

    // A grab by a guest in the background takes no keys from the guest in the foreground.
    second.expect("grab(board)", "0")?;
    press("30, -30, 31")?;
    first.expect("keys(board, 3), down(board)", "([30, -30, 31], [31])")?;
    second.expect("keys(board, 0), down(board)", "([], [])")?;

    // After a switch, the first guest keeps the events that it has not read, and gets a release for
    // the key that was down.
    press("32, -32")?;
    switch(1)?;
    second.expect("down(board)", "[]")?;
    second.expect(
        &format!("down(late := node({KEYBOARD})), os.close(late)"),
        "([], None)",
    )?;
    press("-31, 33")?;
    second.expect("keys(board, 1), down(board)", "([33], [33])")?;
    first.expect("keys(board, 3), down(board)", "([32, -32, -31], [])")?;
    first.expect(
        &format!("down(late := node({KEYBOARD})), os.close(late)"),
        "([], None)",
    )?;

    // The chord must work although the second guest has grabbed the keyboard and does not read.
    press(CHORD)?;
    past_the_host()?;
    await_holder(0)?;
    press("-29, -97, -33, 34, -34")?;
    first.expect("keys(board, 2)", "[34, -34]")?;
    second.expect("keys(board, 3)", "[29, -29, -33]")?;

    // Keys that directly follow the chord may be lost, but must not go to the guest that is losing
    // the keyboard.
    first.send("keys(board, 2)")?;
    press(&format!("{CHORD}, 35, -35, -29, -97"))?;
    await_holder(1)?;
    let seen = first.line()?;
    anyhow::ensure!(seen == "[29, -29]", "the first guest has seen {seen}");
    second.expect("set(keys(board, 0)) <= {35, -35}", "True")?;
    press("36, -36")?;
    second.expect("keys(board, 2)", "[36, -36]")?;

    // The chord also switches away from a guest that has no file open.
    second.expect("os.close(board)", "None")?;
    press(&format!("{CHORD}, -29, -97"))?;
    past_the_host()?;
    press("-29, -97")?;
    await_holder(0)?;
    first.expect("keys(board, 0), os.close(board)", "([], None)")
}
