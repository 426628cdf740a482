// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! `cargo xtask analyze`: the analyser's results on real drivers, against the shipped specs.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use xtask::checkout;
use xtask::cmd::Run;
use xtask::command;
use xtask::setup::root::Root;
use xtask::setup::{linux, packages};

const DRIVERS: &str = "ci/analyzer.toml";
const LEAST_PERCENT: usize = 90;

#[derive(clap::Args)]
pub struct Args {
    /// An unpacked source of the VMs' kernel [default: Debian's, in the cache]
    #[arg(long, value_name = "DIR")]
    source: Option<PathBuf>,
}

#[derive(Deserialize)]
struct Drivers {
    driver: Vec<Driver>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Driver {
    name: String,
    file: PathBuf,
    handler: Option<String>,
    /// Commands whose names lack this prefix are not the driver's own, and are ignored.
    #[serde(default)]
    prefix: String,
    /// How many commands the driver's source has.
    commands: usize,
    spec: Option<String>,
    /// The name of a hints file. A driver that needs hints is left out of the totals.
    hints: Option<String>,
    /// By command, the differences between the draft and the shipped spec that are known to be
    /// right.
    #[serde(default)]
    settled: BTreeMap<String, BTreeSet<String>>,
}

/// What `devfile-spec analyze --json` says of a command.
#[derive(Deserialize)]
struct Found {
    name: String,
    outcome: String,
    text: Option<String>,
    nested: bool,
    notes: Vec<String>,
    verdict: Option<String>,
    differences: BTreeSet<String>,
}

impl Found {
    fn has_verdict(&self, verdict: &str) -> bool {
        self.verdict.as_deref() == Some(verdict)
    }
}

pub fn run(args: Args) -> Result<()> {
    let path = checkout::top().join(DRIVERS);
    let Drivers { driver: drivers } =
        toml::from_str(&fs::read_to_string(path)?).context(DRIVERS)?;
    packages::install(packages::WORKSPACE)?;
    packages::install(&[packages::LIBCLANG])?;
    let root = Root::get()?;
    let source = args.source.map_or_else(|| linux::source(&root), Ok)?;
    checkout::cargo()
        .args(["build", "--package", "devfile-spec-cli"])
        .run()?;
    let drafts = checkout::target_dir()?.join("drafts");
    fs::create_dir_all(&drafts)?;

    let mut results = Vec::new();
    for driver in &drivers {
        eprintln!("xtask: analysing {}", driver.name);
        results.push(analyze(driver, &root, &source, &drafts)?);
    }
    println!(
        "| Driver | Commands | Always fail | Resolved | Without a note | Agree | Differ | Our spec refuses |"
    );
    println!("|---|---|---|---|---|---|---|---|");
    for (driver, found) in drivers.iter().zip(&results) {
        print_row(&driver.name, &Vec::from_iter(found));
    }
    let unaided = drivers
        .iter()
        .zip(&results)
        .filter(|(driver, _)| driver.hints.is_none());
    let all: Vec<_> = unaided.flat_map(|(_, found)| found).collect();
    print_row("All without hints", &all);

    let mut faults = Vec::new();
    for (driver, found) in drivers.iter().zip(&results) {
        let nested: Vec<_> = found
            .iter()
            .filter(|each| each.nested)
            .map(|each| each.name.as_str())
            .collect();
        println!(
            "\n{} has nested copies in {}: {}",
            driver.name,
            nested.len(),
            nested.join(", ")
        );
        for each in found.iter().filter(|each| each.outcome == "unresolved") {
            println!(
                "  {}: {}",
                each.name,
                each.text.as_deref().unwrap_or_default()
            );
        }
        faults.extend(faults_of(driver, found));
    }
    let count = |outcome: &str| all.iter().filter(|each| each.outcome == outcome).count();
    let (resolved, working) = (count("resolved"), all.len() - count("always-fails"));
    println!(
        "\n{resolved} of the {working} commands that can succeed are resolved. The drafts are in {}",
        drafts.display()
    );
    if resolved * 100 < working * LEAST_PERCENT {
        faults.push(format!("under {LEAST_PERCENT}% are resolved"));
    }
    ensure!(faults.is_empty(), "{}", faults.join("\n"));
    Ok(())
}

fn analyze(driver: &Driver, root: &Root, source: &Path, drafts: &Path) -> Result<Vec<Found>> {
    let output = |extension| drafts.join(&driver.name).with_extension(extension);
    let specs = checkout::top().join("ioctl-specs/specs");
    let (target, file) = (checkout::target_dir()?, source.join(&driver.file));
    let (tree, release) = (&root.tree, &root.release);
    let (draft, json) = (output("spec"), output("json"));
    let mut command = command!(
        "{target}/debug/devfile-spec analyze {file} --build {tree}/usr/src/linux-headers-{release}
            --force --output {draft} --json {json}"
    );
    if let Some(name) = &driver.hints {
        command
            .arg("--hints")
            .arg(specs.join(name).with_extension("hints"));
    }
    if let Some(handler) = &driver.handler {
        command.args(["--handler", handler]);
    }
    if let Some(spec) = &driver.spec {
        command
            .arg("--compare")
            .arg(specs.join(spec).with_extension("spec"));
    }
    // Both specs are compiled with that kernel's headers, and not with this machine's.
    let headers = root.tree.join("usr/include");
    command.env(
        "CC",
        format!("cc -I{0} -I{0}/x86_64-linux-gnu", headers.display()),
    );
    command.run_logged(&output("log"))?;
    let mut found: Vec<Found> = serde_json::from_slice(&fs::read(json)?)?;
    found.retain(|each| each.name.starts_with(&driver.prefix));
    Ok(found)
}

fn print_row(name: &str, found: &[&Found]) {
    let columns: [fn(&Found) -> bool; 7] = [
        |_| true,
        |each| each.outcome == "always-fails",
        |each| each.outcome == "resolved",
        |each| each.outcome == "resolved" && each.notes.is_empty(),
        |each| each.has_verdict("agrees"),
        |each| each.has_verdict("differs"),
        |each| each.has_verdict("refused"),
    ];
    let counts = columns.map(|is_it| found.iter().filter(|each| is_it(each)).count().to_string());
    println!("| {name} | {} |", counts.join(" | "));
}

fn faults_of(driver: &Driver, found: &[Found]) -> Vec<String> {
    let (name, mut faults) = (&driver.name, Vec::new());
    if found.len() != driver.commands {
        faults.push(format!(
            "{name} has {} commands by {DRIVERS}, and {} were found",
            driver.commands,
            found.len()
        ));
    }
    let differing = found.iter().filter(|each| each.has_verdict("differs"));
    let differing: BTreeMap<_, _> = differing
        .map(|each| (&each.name, &each.differences))
        .collect();
    for command in BTreeSet::from_iter(differing.keys().copied().chain(driver.settled.keys())) {
        let (now, settled) = (differing.get(command).copied(), driver.settled.get(command));
        if now != settled {
            faults.push(format!(
                "{command} differs in {:?}: read the driver, then mend the spec or settle this in {DRIVERS}",
                Vec::from_iter(now.into_iter().flatten())
            ));
        }
    }
    faults
}
