// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Runs commands. An error names the command that failed.

use std::fs::{self, File};
use std::io;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use nix::sys::prctl;
use nix::sys::signal::Signal;

pub use xshell;

/// Makes a `Command` from a line in the syntax of `xshell::cmd!`. No shell is involved: `{name}`
/// stands for a variable and never splits a word, and `{names...}` gives a word for each item.
#[macro_export]
macro_rules! command {
    ($line:literal) => {{
        let shell = $crate::cmd::xshell::Shell::new().expect("there is a working directory");
        std::process::Command::from($crate::cmd::xshell::cmd!(shell, $line))
    }};
}

pub trait Run {
    /// Runs the command with all its output on standard error.
    fn run(&mut self) -> Result<()>;
    /// Runs the command with its output in `log`, whose end an error quotes.
    fn run_logged(&mut self, log: &Path) -> Result<()>;
    /// Returns the command's standard output.
    fn read(&mut self) -> Result<String>;
    /// Runs the command with the standard streams that the caller has set.
    fn run_as_set(&mut self) -> Result<()>;
    /// Runs the command quietly, and returns whether it exited with 0.
    fn succeeds(&mut self) -> bool;
    /// Has the kernel kill the command when the thread that starts it ends.
    fn die_with_parent(&mut self) -> &mut Self;
}

impl Run for Command {
    fn run(&mut self) -> Result<()> {
        self.stdin(Stdio::null()).stdout(io::stderr()).run_as_set()
    }

    fn run_logged(&mut self, log: &Path) -> Result<()> {
        let file = File::create(log).with_context(|| log.display().to_string())?;
        self.stdin(Stdio::null()).stdout(file.try_clone()?);
        self.stderr(file).run_as_set().map_err(|error| {
            let output = fs::read(log).unwrap_or_default();
            anyhow::anyhow!("{error:#}\n{}", tail(&output, 60))
        })
    }

    fn read(&mut self) -> Result<String> {
        let output = self.stdin(Stdio::null()).output();
        let output = output.with_context(|| format!("cannot run `{}`", describe(self)))?;
        ensure!(
            output.status.success(),
            "`{}` failed with {}\n{}",
            describe(self),
            output.status,
            tail(&output.stderr, 60)
        );
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    }

    fn run_as_set(&mut self) -> Result<()> {
        let status = self.die_with_parent().status();
        let status = status.with_context(|| format!("cannot run `{}`", describe(self)))?;
        ensure!(
            status.success(),
            "`{}` failed with {status}",
            describe(self)
        );
        Ok(())
    }

    fn succeeds(&mut self) -> bool {
        self.read().is_ok()
    }

    fn die_with_parent(&mut self) -> &mut Self {
        // SAFETY: the closure makes one system call, which is safe between fork and exec.
        unsafe { self.pre_exec(|| Ok(prctl::set_pdeathsig(Signal::SIGKILL)?)) }
    }
}

/// Splits a command line that has no quoting into its words.
pub fn words(line: &str) -> Vec<String> {
    line.split_whitespace().map(str::to_owned).collect()
}

/// A command line that can be pasted into a shell.
fn describe(command: &Command) -> String {
    let words = std::iter::once(command.get_program()).chain(command.get_args());
    let words: Vec<_> = words.map(|word| quote(&word.to_string_lossy())).collect();
    words.join(" ")
}

/// Quotes `word` for a shell, if it needs that.
pub fn quote(word: &str) -> String {
    let plain = |c: char| c.is_ascii_alphanumeric() || "%+,-./:=@_".contains(c);
    if !word.is_empty() && word.chars().all(plain) {
        word.to_owned()
    } else {
        format!("'{}'", word.replace('\'', r"'\''"))
    }
}

/// The last `count` lines of `output`, indented.
pub fn tail(output: &[u8], count: usize) -> String {
    let text = String::from_utf8_lossy(output);
    let lines: Vec<_> = text.lines().map(|line| format!("    {line}")).collect();
    lines[lines.len().saturating_sub(count)..].join("\n")
}

/// The number of jobs that a build should run at once.
pub fn jobs() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}
