// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! `vhost-devfile doctor`: checks what forwarding needs of this machine, and changes nothing.

mod access;
mod kernel;
mod qemu;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use serde::Serialize;

use super::output;

#[derive(clap::Args)]
pub struct Args {
    /// Check this QEMU [default: qemu-system-devfile if it is installed, or qemu-system-x86_64]
    #[arg(long, value_name = "PROGRAM")]
    qemu: Option<PathBuf>,

    /// Check this node or USB device, as the daemon would; may be repeated [default: all nodes
    /// that a spec covers]
    #[arg(long, value_name = "PATH")]
    device: Vec<PathBuf>,

    /// Use this spec, as the daemon would; may be repeated
    #[arg(long, value_name = "[PATH=]SPEC")]
    spec: Vec<String>,

    /// Check that this user could create this socket, and name it in QEMU's options
    #[arg(long, value_name = "PATH")]
    socket_path: Option<PathBuf>,

    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Verdict {
    Ok,
    /// Information, with nothing to fix.
    Note,
    /// Forwarding works, with a limit.
    Warning,
    Failure,
}

#[derive(Serialize)]
struct Finding {
    check: &'static str,
    verdict: Verdict,
    found: String,
    fix: Option<String>,
}

/// A named check, which constructs its findings. Every warning and failure must come with a fix.
#[derive(Clone, Copy)]
struct Check(&'static str);

impl Check {
    fn finding(self, verdict: Verdict, found: impl ToString, fix: Option<String>) -> Finding {
        Finding {
            check: self.0,
            verdict,
            found: found.to_string(),
            fix,
        }
    }

    fn ok(self, found: impl ToString) -> Finding {
        self.finding(Verdict::Ok, found, None)
    }

    fn note(self, found: impl ToString) -> Finding {
        self.finding(Verdict::Note, found, None)
    }

    fn warning(self, found: impl ToString, fix: impl ToString) -> Finding {
        self.finding(Verdict::Warning, found, Some(fix.to_string()))
    }

    fn failure(self, found: impl ToString, fix: impl ToString) -> Finding {
        self.finding(Verdict::Failure, found, Some(fix.to_string()))
    }
}

fn write(out: &mut dyn Write, findings: &[Finding]) -> io::Result<()> {
    let width = findings.iter().map(|finding| finding.check.len()).max();
    let width = width.unwrap_or(0);
    for finding in findings {
        let verdict = match finding.verdict {
            Verdict::Ok => "ok",
            Verdict::Note => "note",
            Verdict::Warning => "warn",
            Verdict::Failure => "FAIL",
        };
        let Finding { check, found, .. } = finding;
        let found = found.replace('\n', &format!("\n{:4}  {:width$}  ", "", ""));
        writeln!(out, "{verdict:4}  {check:width$}  {found}")?;
        if let Some(fix) = &finding.fix {
            writeln!(out, "{:4}  {:width$}  Fix: {fix}", "", "")?;
        }
    }
    Ok(())
}

pub fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let mut findings = qemu::check(args.qemu.as_deref(), args.socket_path.as_deref());
    findings.extend(kernel::check());
    findings.extend(access::check_nodes(&args.device, &args.spec));
    findings.extend(args.socket_path.as_deref().map(access::check_socket));
    output::print(|out| match args.json {
        true => output::write_json(out, &findings),
        false => write(out, &findings),
    })?;
    let mut verdicts = findings.iter().map(|finding| finding.verdict);
    Ok(match verdicts.any(|verdict| verdict == Verdict::Failure) {
        true => ExitCode::FAILURE,
        false => ExitCode::SUCCESS,
    })
}
