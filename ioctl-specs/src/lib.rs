// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! The shipped specs, and loading a user's own. See `docs/reference/specs.md`.

use std::env::consts::ARCH;
use std::path::Path;

pub use devfile_spec_compiler::{Error, Names, compile, input, survey};
pub use devfile_table::{Spec, is_sysfs_path, model, split_class_path};

const BUILTIN: &[&[u8]] = include!(concat!(env!("OUT_DIR"), "/builtin.rs"));

/// The name and text of each file that the shipped specs were compiled from.
pub const SOURCES: &[(&str, &str)] = include!(concat!(env!("OUT_DIR"), "/sources.rs"));

/// The specs in `specs/`. They are the same in every build.
pub fn builtin() -> Vec<Spec> {
    let verified = |file: &&[u8]| Spec::from_bytes(file).expect("the compiler verified it");
    BUILTIN.iter().map(verified).collect()
}

/// Loads a compiled spec, or compiles a text one, which takes a C compiler.
pub fn load(path: &Path) -> Result<Spec, Error> {
    let spec = read(path)?;
    match spec.table().fits_this_machine() {
        true => Ok(spec),
        false => Err(Error {
            path: path.to_owned(),
            line: None,
            message: format!("compiled for another architecture: compile its text for {ARCH}"),
        }),
    }
}

fn read(path: &Path) -> Result<Spec, Error> {
    let error = |message| Error {
        path: path.to_owned(),
        line: None,
        message,
    };
    let file = input::read(path, input::MAX_TEXT_SIZE)
        .map_err(|why| error(format!("{why}: name a spec file that this user can read")))?;
    if Spec::is_compiled(&file) {
        return Spec::from_bytes(&file)
            .map_err(|why| error(format!("{why}: compile the spec again")));
    }
    if file.contains(&0) {
        return Err(error(
            "neither UTF-8 text nor a compiled spec: save it as UTF-8".to_owned(),
        ));
    }
    // Other encodings are harmless in comments and reasons, and an error elsewhere.
    compile(&String::from_utf8_lossy(&file), path)
}
