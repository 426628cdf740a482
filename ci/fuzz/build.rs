// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Builds the guest driver's parsers for user space; under cargo-fuzz, with sanitizers.

use std::error::Error;
use std::path::PathBuf;
use std::{env, fs};

const DRIVER: &str = "../../guest-driver";
const STAND_INS: &str = "../../ioctl-specs/tests/c/kernel.h";

/// Only the kernel has these; [`STAND_INS`] and the files in `c/` stand in for them.
const KERNEL_HEADERS: &str = "align bitops blk_types compat ctype file fs math64 minmax overflow \
                              pagemap signal sizes slab string uaccess";

fn main() -> Result<(), Box<dyn Error>> {
    let out = PathBuf::from(env::var_os("OUT_DIR").ok_or("OUT_DIR is not set")?);
    fs::create_dir_all(out.join("linux"))?;
    for name in KERNEL_HEADERS.split(' ') {
        fs::write(out.join(format!("linux/{name}.h")), "")?;
    }

    let sources =
        ["verify", "machine", "walk", "walk_results"].map(|s| format!("{DRIVER}/spec/{s}.c"));
    for path in ["c", DRIVER, STAND_INS] {
        println!("cargo::rerun-if-changed={path}");
    }

    let mut build = cc::Build::new();
    if env::var_os("CARGO_CFG_FUZZING").is_some() {
        // libFuzzer cannot read gcc's coverage. Traps need no run-time library.
        build
            .compiler("clang")
            .flag("-fsanitize=fuzzer-no-link,address,undefined")
            .flag("-fsanitize-trap=undefined");
    }
    build
        .flags(["-include", STAND_INS, "-iquote", DRIVER])
        // As Kbuild has them.
        .flags([
            "-funsigned-char",
            "-fno-strict-aliasing",
            "-Wno-pointer-sign",
        ])
        // The kernel's build does not warn of these.
        .flags(["-Wno-sign-compare", "-Wno-unused-parameter"])
        .include(out)
        .include(format!("{DRIVER}/include/uapi"))
        .files(sources)
        .files(["c/answers.c", "c/identity.c", "c/ioctl.c", "c/layout.c"])
        .compile("guest");
    Ok(())
}
