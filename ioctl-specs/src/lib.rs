// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! The shipped specs, and loading a user's own. See `docs/specs.md`.

use std::fs::File;
use std::io::Read;
use std::path::Path;

pub use devfile_spec_compiler::{
    Error, Names, Spec, compile, is_sysfs_path, model, split_class_path, survey,
};

/// Far above any spec; it stops us from reading a device that was named by mistake.
const MAX_FILE_SIZE: u64 = 1 << 20;

const BUILTIN: &[&[u8]] = include!(concat!(env!("OUT_DIR"), "/builtin.rs"));

/// The name and text of each file that the shipped specs were compiled from.
pub const SOURCES: &[(&str, &str)] = include!(concat!(env!("OUT_DIR"), "/sources.rs"));

/// The specs in `specs/`, as compiled when this crate was built.
pub fn builtin() -> Vec<Spec> {
    let verified = |file: &&[u8]| Spec::from_bytes(file).expect("the compiler verified it");
    BUILTIN.iter().map(verified).collect()
}

/// Loads a compiled spec, or compiles a text one, which takes a C compiler.
pub fn load(path: &Path) -> Result<Spec, Error> {
    let error = |message| Error {
        path: path.to_owned(),
        line: None,
        message,
    };
    let file = read(path).map_err(error)?;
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

fn read(path: &Path) -> Result<Vec<u8>, String> {
    let mut bytes = Vec::new();
    let len = File::open(path)
        .and_then(|file| file.take(MAX_FILE_SIZE + 1).read_to_end(&mut bytes))
        .map_err(|error| format!("{error}: name a spec file that this user can read"))?;
    if len as u64 > MAX_FILE_SIZE {
        return Err("too large to be a spec: check the path".to_owned());
    }
    Ok(bytes)
}
