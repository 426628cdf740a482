// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Compiles the shipped specs, so that using them needs no C compiler.

use std::error::Error;
use std::path::{Path, PathBuf};
use std::{env, fs};

/// Whether the DRM headers are installed. Debian 12's linux-libc-dev lacks them.
fn has_drm_headers() -> bool {
    let compiles = |header| {
        let text = format!("spec probe\ninclude <{header}>");
        devfile_spec_compiler::compile(&text, Path::new("specs/drm.spec")).is_ok()
    };
    ["drm/drm.h", "libdrm/drm.h"].into_iter().any(compiles)
}

fn has_extension(path: &Path, wanted: &str) -> bool {
    path.extension()
        .is_some_and(|extension| extension == wanted)
}

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=specs");
    // Any update of the kernel's headers rewrites version.h.
    println!("cargo::rerun-if-changed=/usr/include/linux/version.h");
    println!("cargo::rerun-if-env-changed=CC");

    let out = PathBuf::from(env::var_os("OUT_DIR").ok_or("OUT_DIR is not set")?);
    let mut paths = fs::read_dir("specs")?
        .map(|entry| Ok(entry?.path()))
        .collect::<std::io::Result<Vec<_>>>()?;
    paths.retain(|path| has_extension(path, "spec") || has_extension(path, "h"));
    paths.sort();
    if !has_drm_headers() {
        println!("cargo::rerun-if-changed=/usr/include");
        println!("cargo::warning=no DRM headers, so no spec for GPUs: install libdrm-dev");
        paths.retain(|path| !path.ends_with("drm.spec"));
    }

    let (mut list, mut sources) = (String::new(), String::new());
    for path in paths {
        let (name, whole) = (path.strip_prefix("specs")?, path.canonicalize()?);
        sources += &format!("({name:?}, include_str!({whole:?})),");
        if !has_extension(&path, "spec") {
            continue;
        }
        match devfile_spec_compiler::compile(&fs::read_to_string(&path)?, &path) {
            Ok(spec) => {
                let compiled = out.join(spec.table().name()).with_extension("bin");
                fs::write(&compiled, spec.to_bytes())?;
                list += &format!("include_bytes!({compiled:?}),");
            }
            Err(error) => println!("cargo::error={error}"),
        }
    }
    fs::write(out.join("sources.rs"), format!("&[{sources}]"))?;
    Ok(fs::write(out.join("builtin.rs"), format!("&[{list}]"))?)
}
