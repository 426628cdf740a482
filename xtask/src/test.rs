// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! `cargo xtask test`

use std::io::{BufRead, BufReader};
use std::process::{ExitCode, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, ensure};

use crate::cmd::Run;
use crate::record::Record;
use crate::report::{Report, Selection};
use crate::setup::kernel::KernelArgs;
use crate::setup::packages;
use crate::{checkout, lint, system};

/// Gives each test binary a time limit.
const RUNNER: &str = "target.'cfg(unix)'.runner='timeout --foreground --verbose -k 10 600'";

/// In cargo's target directory.
const RECORD: &str = "test-record.jsonl";

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    selection: Selection,
    #[command(flatten)]
    kernels: KernelArgs,
}

pub fn run(args: Args) -> ExitCode {
    let start = Instant::now();
    let kernels = args.kernels.kernels();
    let record = checkout::target_dir()
        .and_then(|dir| Record::open(dir.join(RECORD), &checkout::top(), &format!("{kernels:?}")));
    let mut report = match record {
        Ok(record) => Report::new(args.selection, record),
        Err(error) => {
            eprintln!("xtask: {error:#}");
            return ExitCode::FAILURE;
        }
    };
    lint::run(&mut report);
    run_stage(&mut report, "unit", unit_tests);
    run_stage(&mut report, "system", |report| system::run(report, kernels));
    println!("the run took {} s", start.elapsed().as_secs());
    ExitCode::from(u8::from(!report.finish()))
}

/// A stage that cannot get as far as its tests counts as one failure.
fn run_stage(report: &mut Report, name: &str, stage: impl FnOnce(&mut Report) -> Result<()>) {
    if let Err(error) = stage(report) {
        println!("FAILED  {name}\n  {error:#}");
        report.failed.push(name.to_owned());
    }
}

/// What libtest must look for in its own names to find the unit tests that match `filters`.
fn libtest_filters(filters: &[String]) -> Vec<&str> {
    let own = filters.iter().map(|filter| match filter.as_str() {
        all if "unit/".contains(all) => "",
        filter => filter.strip_prefix("unit/").unwrap_or(filter),
    });
    // No Rust path has these, so there is no need to compile the tests to find that out.
    own.filter(|filter| !filter.contains(['/', '-'])).collect()
}

fn unit_tests(report: &mut Report) -> Result<()> {
    let Selection { filters, skips, .. } = &report.selection;
    let (wanted, unwanted) = (libtest_filters(filters), libtest_filters(skips));
    if (wanted.is_empty() && !filters.is_empty()) || unwanted.contains(&"") {
        return Ok(());
    }
    let wanted = match wanted.contains(&"") {
        true => Vec::new(),
        false => wanted,
    };
    let unwanted = unwanted.into_iter().flat_map(|skip| ["--skip", skip]);
    let words = Vec::from_iter(wanted.into_iter().chain(unwanted).map(str::to_owned));
    let name = format!("unit/{}", words.join(" "));
    if report.resume(&name) {
        return Ok(());
    }
    let (start, passed_before, failed_before) =
        (Instant::now(), report.passed, report.failed.len());
    let result = cargo_test(report, &words);
    let is_clean = result.is_ok() && report.failed.len() == failed_before;
    let passed = if is_clean {
        report.passed - passed_before
    } else {
        0
    };
    let seconds = start.elapsed().as_secs_f32();
    println!("the unit tests took {seconds:.1} s");
    report.remember(&name, passed, seconds);
    result
}

fn cargo_test(report: &mut Report, libtest_args: &[String]) -> Result<()> {
    packages::install(packages::WORKSPACE)?;
    packages::install(&[packages::LIBCLANG])?;
    let mut cargo = checkout::cargo();
    cargo.args([
        "test",
        "--workspace",
        "--no-fail-fast",
        "--config",
        RUNNER,
        "--",
    ]);
    cargo.args(libtest_args);
    let mut child = cargo.die_with_parent().stdout(Stdio::piped()).spawn()?;
    let failed_before = report.failed.len();
    for line in BufReader::new(child.stdout.take().context("no pipe")?).split(b'\n') {
        let line = String::from_utf8_lossy(&line?).into_owned();
        if !line.is_empty() {
            println!("{line}");
        }
        count(report, &line);
    }
    let status = child.wait()?;
    ensure!(
        status.success() || report.failed.len() > failed_before,
        "`cargo test --workspace` failed with {status}"
    );
    Ok(())
}

/// Takes note of one line of libtest's output.
fn count(report: &mut Report, line: &str) {
    if let Some(totals) = line.strip_prefix("test result: ") {
        let total = |what| {
            let field = totals
                .split([';', '.'])
                .find_map(|field| field.strip_suffix(what));
            field
                .and_then(|number| number.trim().parse().ok())
                .unwrap_or(0)
        };
        report.passed += total("passed");
        report.skipped += total("ignored");
    } else if let Some(name) = line
        .strip_prefix("test ")
        .and_then(|l| l.strip_suffix(" ... FAILED"))
    {
        report.failed.push(format!("unit/{name}"));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn libtest_output_is_counted() {
        let mut report = Report::default();
        count(&mut report, "test a::b ... FAILED");
        count(
            &mut report,
            "test result: FAILED. 3 passed; 1 failed; 2 ignored; 0 measured",
        );
        assert_eq!((report.passed, report.skipped), (3, 2));
        assert_eq!(report.failed, ["unit/a::b"]);
    }
}
