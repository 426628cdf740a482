// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! `cargo xtask fuzz`: builds the libFuzzer programs with cargo-fuzz, and runs them.

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use xtask::cache::{CacheDir, Key};
use xtask::checkout;
use xtask::cmd::Run;
use xtask::setup::packages;

const CARGO_FUZZ_VERSION: &str = "0.13.2";

/// libFuzzer's time limit for one input. It is far above what any input needs, even on a busy
/// machine.
const INPUT_TIMEOUT_SECS: u32 = 60;

#[derive(clap::Args)]
pub struct Args {
    /// A name from ci/fuzz/libfuzzer/fuzz_targets [default: each in turn]
    target: Option<String>,
    /// How long to fuzz each target
    #[arg(long, value_name = "N", default_value_t = 10, value_parser = clap::value_parser!(u32).range(1..=1_000_000))]
    minutes: u32,
    /// Only run this input, such as one that has failed
    #[arg(
        long,
        value_name = "FILE",
        requires = "target",
        conflicts_with = "minutes"
    )]
    input: Option<PathBuf>,
}

pub fn run(args: Args) -> Result<()> {
    let targets = select_targets(args.target)?;
    packages::install(packages::WORKSPACE)?;
    packages::install(packages::FUZZING)?;
    let out = checkout::target_dir()?.join("fuzz");
    build(&out)?;

    let mut summary = Vec::new();
    for target in &targets {
        let mut fuzzer = Command::new(out.join("x86_64-unknown-linux-gnu/release").join(target));
        // LeakSanitizer is off because the daemon's threads may outlive an input. A real leak still
        // fails the run, when it reaches libFuzzer's memory limit.
        fuzzer.env(
            "ASAN_OPTIONS",
            "detect_leaks=0:detect_odr_violation=0:quarantine_size_mb=16",
        );
        if let Some(input) = &args.input {
            return fuzzer.arg(input).run();
        }
        let figures = fuzz(fuzzer, &out, target, args.minutes).with_context(|| {
            format!("{target} failed: repeat that with `cargo xtask fuzz {target} --input FILE`")
        })?;
        summary.push(format!("{target}: {figures}"));
    }
    println!("{}", summary.join("\n"));
    Ok(())
}

fn select_targets(target: Option<String>) -> Result<Vec<String>> {
    let files = checkout::sources(&checkout::top().join("ci/fuzz/libfuzzer/fuzz_targets"))?;
    let name = |file: &PathBuf| Some(file.file_stem()?.to_str()?.to_owned());
    let all = Vec::from_iter(files.iter().filter_map(name));
    let Some(target) = target else { return Ok(all) };
    ensure!(
        all.contains(&target),
        "no fuzz target `{target}`: name one of {}",
        all.join(", ")
    );
    Ok(vec![target])
}

fn build(out: &Path) -> Result<()> {
    let key = Key::of(CARGO_FUZZ_VERSION);
    let tools = CacheDir::open("cargo-fuzz")?.get(&key, "installing cargo-fuzz", |dir| {
        checkout::cargo()
            .args(["install", "--quiet", "--debug", "--locked", "cargo-fuzz"])
            .args(["--version", CARGO_FUZZ_VERSION, "--root"])
            .arg(dir)
            .run()
    })?;
    // The libFuzzer programs are a workspace of their own. Give it the main lock file, so that the
    // dependencies are fuzzed in the versions that ship.
    let top = checkout::top();
    checkout::copy(
        &top.join("Cargo.lock"),
        &top.join("ci/fuzz/libfuzzer/Cargo.lock"),
    )?;

    let mut path = OsString::from(tools.join("bin"));
    path.extend([":".into(), std::env::var_os("PATH").unwrap_or_default()]);
    checkout::cargo()
        .env("PATH", path)
        // Stable Rust includes AddressSanitizer, but accepts its flag only with this variable.
        .env("RUSTC_BOOTSTRAP", "1")
        .env("CARGO_INCREMENTAL", "0")
        .args([
            "fuzz",
            "build",
            "--fuzz-dir",
            "ci/fuzz/libfuzzer",
            "--debug-assertions",
            "--codegen-units",
            "16",
            "--target-dir",
        ])
        .arg(out)
        .run()
}

/// Fuzzes one target, starting from the corpus of earlier runs, and returns a summary of this run.
fn fuzz(mut fuzzer: Command, out: &Path, target: &str, minutes: u32) -> Result<String> {
    let dir = out.join("runs").join(target);
    let (corpus, log) = (dir.join("corpus"), dir.join("log"));
    fs::create_dir_all(&corpus).with_context(|| corpus.display().to_string())?;
    eprintln!(
        "xtask: fuzzing {target} for {minutes} min; see {}",
        log.display()
    );
    fuzzer
        .env("DEVFILE_FUZZ_CORPUS", &corpus)
        .arg(format!("-max_total_time={}", 60 * minutes))
        .arg(format!("-timeout={INPUT_TIMEOUT_SECS}"))
        .arg(format!("-artifact_prefix={}/", dir.display()))
        .arg(&corpus)
        .run_logged(&log)?;
    let output = fs::read(&log)?;
    figures(&String::from_utf8_lossy(&output)).context("libFuzzer has reported no figures")
}

fn figures(log: &str) -> Option<String> {
    let after = |mark: &str, label: &str| {
        let (_, line) = log
            .lines()
            .find(|line| line.contains(mark))?
            .split_once(label)?;
        line.split_whitespace().next()
    };
    Some(format!(
        "{} inputs, {} edges, of which {} at the start",
        after("\tDONE", "#")?,
        after("\tDONE", "cov:")?,
        after("\tINITED", "cov:")?,
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn figures_come_from_a_run_that_has_ended() {
        let start = "#7\tINITED cov: 30 ft: 31\n#9\tNEW    cov: 32 ft: 40\n";
        assert_eq!(figures(start), None);
        assert_eq!(
            figures(&format!("{start}#512\tDONE   cov: 45 ft: 60\n")).unwrap(),
            "512 inputs, 45 edges, of which 30 at the start"
        );
    }
}
