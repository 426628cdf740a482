// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! The unit tests of `cargo xtask test`: runs `cargo test`, and counts the results that it prints.

use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use xtask::checkout;
use xtask::cmd::Run;
use xtask::setup::packages;

use crate::runner::{Runner, Selection};

/// Gives each test binary a time limit.
const TIME_LIMIT: &str = "target.'cfg(unix)'.runner='timeout --foreground --verbose -k 10 600'";

/// Translates our filters, which match `unit/NAME`, into filters for libtest, which sees only
/// `NAME`.
fn libtest_filters(filters: &[String]) -> Vec<&str> {
    let own = filters.iter().map(|filter| match filter.as_str() {
        all if "unit/".contains(all) => "",
        filter => filter.strip_prefix("unit/").unwrap_or(filter),
    });
    // No Rust path contains `/` or `-`, so such a filter can be dropped without compiling the
    // tests.
    own.filter(|filter| !filter.contains(['/', '-'])).collect()
}

pub fn run(runner: &mut Runner) -> Result<()> {
    let Selection { filters, skips, .. } = &runner.selection;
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
    if runner.resume(&name) {
        return Ok(());
    }
    let (start, passed_before, failed_before) =
        (Instant::now(), runner.passed, runner.results().failed.len());
    let result = cargo_test(runner, &words);
    let is_clean = result.is_ok() && runner.results().failed.len() == failed_before;
    let passed = if is_clean {
        runner.passed - passed_before
    } else {
        0
    };
    let seconds = start.elapsed().as_secs_f32();
    println!("the unit tests took {seconds:.1} s");
    runner.results().remember(&name, passed, seconds);
    result
}

fn cargo_test(runner: &mut Runner, libtest_args: &[String]) -> Result<()> {
    packages::install(packages::WORKSPACE)?;
    packages::install(&[packages::LIBCLANG])?;
    let mut cargo = checkout::cargo();
    cargo.args(["test", "--workspace", "--no-fail-fast"]);
    cargo
        .args(["--config", TIME_LIMIT, "--"])
        .args(libtest_args);
    let mut child = cargo.die_with_parent().stdout(Stdio::piped()).spawn()?;
    let failed_before = runner.results().failed.len();
    for line in BufReader::new(child.stdout.take().context("no pipe")?).split(b'\n') {
        let line = String::from_utf8_lossy(&line?).into_owned();
        if !line.is_empty() {
            println!("{line}");
        }
        count(runner, &line);
    }
    let status = child.wait()?;
    ensure!(
        status.success() || runner.results().failed.len() > failed_before,
        "`cargo test --workspace` failed with {status}"
    );
    Ok(())
}

/// Adds the results in one line of libtest's output to the totals.
fn count(runner: &mut Runner, line: &str) {
    if let Some(totals) = line.strip_prefix("test result: ") {
        let total = |what| {
            let field = totals
                .split([';', '.'])
                .find_map(|field| field.strip_suffix(what));
            field
                .and_then(|number| number.trim().parse().ok())
                .unwrap_or(0)
        };
        runner.passed += total("passed");
        runner.skipped += total("ignored");
    } else if let Some(name) = line
        .strip_prefix("test ")
        .and_then(|l| l.strip_suffix(" ... FAILED"))
    {
        runner.results().failed.push(format!("unit/{name}"));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::record::Record;

    #[test]
    fn libtest_output_is_counted() {
        let top = tempfile::tempdir().unwrap();
        let record = Record::open(top.path().join(".record"), top.path(), "").unwrap();
        let mut runner = Runner::new(Selection::default(), record);
        count(&mut runner, "test a::b ... FAILED");
        count(
            &mut runner,
            "test result: FAILED. 3 passed; 1 failed; 2 ignored; 0 measured",
        );
        assert_eq!((runner.passed, runner.skipped), (3, 2));
        assert_eq!(runner.results().failed, ["unit/a::b"]);
    }
}
