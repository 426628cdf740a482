// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! `cargo xtask bench`: runs devfile-bench on this machine and, if asked, the measurements from a
//! guest. Then prints and plots the rows.

mod guest;
mod plot;
mod table;

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use devfile_report::Row;
use xtask::cmd::Run;
use xtask::{checkout, rig, setup};

#[derive(clap::Args)]
pub struct Args {
    /// Measure only the rows whose names contain this
    filter: Option<String>,
    /// Also measure from a guest, beside virtiofs, virtio-serial and native runs
    #[arg(long)]
    guest: bool,
    /// How often to measure each thing
    #[arg(long, value_name = "N", default_value_t = 9, value_parser = clap::value_parser!(u16).range(1..))]
    runs: u16,
    /// Also write the rows to this file
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Where to draw them, as SVG [default: target/bench.svg]
    #[arg(long, value_name = "FILE")]
    plot: Option<PathBuf>,
}

pub fn run(args: Args) -> Result<()> {
    let filter = args.filter.unwrap_or_default();
    let mut rows = at_native_speed(&filter, args.runs)?;
    if args.guest {
        rows.extend(guest::measure(&filter, args.runs)?);
    }
    ensure!(
        !rows.is_empty(),
        "no row's name contains `{filter}`; those that start with `guest-` need --guest"
    );

    print!("{}", table::of(&rows));
    if args.guest {
        let how = if rig::has_kvm() { "KVM" } else { "emulation" };
        println!("\nThe guests ran under {how}.");
    }
    if let Some(file) = args.json {
        save(&file, &(serde_json::to_string_pretty(&rows)? + "\n"))?;
    }
    let default = checkout::target_dir()?.join("bench.svg");
    save(&args.plot.unwrap_or(default), &plot::of(&rows)?)
}

fn save(file: &Path, content: &str) -> Result<()> {
    checkout::write(file, content)?;
    eprintln!("xtask: wrote {}", file.display());
    Ok(())
}

fn at_native_speed(filter: &str, runs: u16) -> Result<Vec<Row>> {
    let daemon = setup::release_binary("vhost-devfile")?;
    let bench = Command::new(setup::release_binary("devfile-bench")?)
        .args([Path::new("--daemon"), &daemon])
        .args(["--runs", &runs.to_string(), "--", filter])
        .die_with_parent()
        .stderr(Stdio::inherit())
        .output()?;
    ensure!(
        bench.status.success(),
        "devfile-bench failed with {}",
        bench.status
    );
    serde_json::from_slice(&bench.stdout).context("cannot read devfile-bench's rows")
}
