// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Compiles the shipped specs. Their constants and layouts come from `specs/abi/`, and not from this
//! machine's headers, so every build has the same specs.

use std::error::Error;
use std::path::{Path, PathBuf};
use std::{env, fs};

use devfile_spec_compiler::{Names, Spec};

fn compile(path: &Path) -> Result<Spec, Box<dyn Error>> {
    let read = |path: &Path| {
        fs::read_to_string(path).map_err(|error| format!("{}: {error}", path.display()))
    };
    let names = Names::parse(&read(&Names::file_of(path))?, path)?;
    Ok(names.compile(&read(path)?)?)
}

fn has_extension(path: &Path, wanted: &str) -> bool {
    path.extension()
        .is_some_and(|extension| extension == wanted)
}

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=specs");

    let out = PathBuf::from(env::var_os("OUT_DIR").ok_or("OUT_DIR is not set")?);
    let mut paths = fs::read_dir("specs")?
        .map(|entry| Ok(entry?.path()))
        .collect::<std::io::Result<Vec<_>>>()?;
    paths.retain(|path| has_extension(path, "spec") || has_extension(path, "h"));
    paths.sort();

    let (mut list, mut sources) = (String::new(), String::new());
    for path in paths {
        let (name, whole) = (path.strip_prefix("specs")?, path.canonicalize()?);
        sources += &format!("({name:?}, include_str!({whole:?})),");
        if !has_extension(&path, "spec") {
            continue;
        }
        match compile(&path) {
            Ok(spec) => {
                let compiled = out.join(spec.table().name()).with_extension("bin");
                fs::write(&compiled, spec.to_bytes())?;
                list += &format!("include_bytes!({compiled:?}),");
            }
            Err(error) => {
                println!(
                    "cargo::error={error} (after naming something new, run `cargo xtask specs`)"
                );
            }
        }
    }
    fs::write(out.join("sources.rs"), format!("&[{sources}]"))?;
    Ok(fs::write(out.join("builtin.rs"), format!("&[{list}]"))?)
}
