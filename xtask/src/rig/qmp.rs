// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! A client for the QEMU Machine Protocol (QMP), with commands and results as untyped JSON.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use serde_json::{Value, json};

use crate::agent::{Agent, Job};

/// Long enough for `pmemsave` of all memory on a busy machine.
const TIMEOUT: Duration = Duration::from_secs(120);

#[derive(clap::Args)]
pub struct Args {
    socket: PathBuf,
    command: String,
    arguments: String,
}

pub fn run(args: &Args) -> Result<()> {
    let arguments = serde_json::from_str(&args.arguments)?;
    println!("{}", execute(&args.socket, &args.command, arguments)?);
    Ok(())
}

/// As `execute`, for a socket in a VM.
pub(super) fn execute_in(
    vm: &Agent,
    socket: &Path,
    command: &str,
    arguments: Value,
) -> Result<Value> {
    let job = Job::new(["/xtask", "qmp"]).args([socket]);
    let output = vm.run(job.args([command, &arguments.to_string()]))?;
    Ok(serde_json::from_slice(&output.success()?)?)
}

/// Runs one command on a connection of its own, and returns its result.
pub fn execute(socket: &Path, command: &str, arguments: Value) -> Result<Value> {
    let stream = UnixStream::connect(socket).context("cannot reach QEMU's monitor")?;
    stream.set_read_timeout(Some(TIMEOUT))?;
    let mut stream = BufReader::new(stream);
    call(&mut stream, "qmp_capabilities", json!({}))?;
    call(&mut stream, command, arguments).with_context(|| format!("QMP command {command}"))
}

fn call(stream: &mut BufReader<UnixStream>, command: &str, arguments: Value) -> Result<Value> {
    let request = json!({ "execute": command, "arguments": arguments });
    stream
        .get_mut()
        .write_all(format!("{request}\n").as_bytes())?;
    // The greeting and events are passed over.
    for line in stream.lines() {
        let mut message: Value = serde_json::from_str(&line.context("QEMU does not answer")?)?;
        if let Some(result) = message.get_mut("return") {
            return Ok(result.take());
        }
        if let Some(error) = message["error"]["desc"].as_str() {
            bail!("{error}");
        }
    }
    bail!("QEMU closed its monitor")
}
