// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Builds the guest driver's parsers for user space. Under cargo-fuzz they get sanitizers too.

use std::error::Error;
use std::path::PathBuf;
use std::{env, fs};

const DRIVER: &str = "../../guest-driver";
const FAKE_KERNEL: &str = "../../ioctl-specs/tests/c/kernel.h";
const ROUND_TRIP: &str = "../../ioctl-specs/tests/c/round_trip.c";

/// Headers that only the kernel has. They are created empty: [`FAKE_KERNEL`] and the files in `c/`
/// define what the parsers need from them.
const KERNEL_HEADERS: &str = "align bitops blk_types compat compiler ctype file fs math64 minmax overflow \
                              pagemap sched signal sizes slab string uaccess";

fn main() -> Result<(), Box<dyn Error>> {
    let out = PathBuf::from(env::var_os("OUT_DIR").ok_or("OUT_DIR is not set")?);
    fs::create_dir_all(out.join("linux"))?;
    for name in KERNEL_HEADERS.split(' ') {
        fs::write(out.join(format!("linux/{name}.h")), "")?;
    }

    let sources = ["convert", "verify", "machine", "walk", "walk_results"]
        .map(|s| format!("{DRIVER}/spec/{s}.c"));
    for path in ["c", DRIVER, FAKE_KERNEL, ROUND_TRIP] {
        println!("cargo::rerun-if-changed={path}");
    }

    let mut build = cc::Build::new();
    if env::var_os("CARGO_CFG_FUZZING").is_some() {
        // Use clang, because libFuzzer cannot read gcc's coverage data. Undefined behaviour traps,
        // so that UBSan needs no run-time library.
        build
            .compiler("clang")
            .flag("-fsanitize=fuzzer-no-link,address,undefined")
            .flag("-fsanitize-trap=undefined");
    }
    build
        .flags(["-include", FAKE_KERNEL, "-iquote", DRIVER])
        // The flags that Kbuild uses.
        .flags([
            "-funsigned-char",
            "-fno-strict-aliasing",
            "-Wno-pointer-sign",
        ])
        // The kernel's build does not enable these warnings.
        .flags(["-Wno-sign-compare", "-Wno-unused-parameter"])
        .include(out)
        .include(format!("{DRIVER}/include/uapi"))
        .files(sources)
        .file(ROUND_TRIP)
        .files(["c/replies.c", "c/identity.c", "c/ioctl.c", "c/layout.c"])
        .compile("guest");
    Ok(())
}
