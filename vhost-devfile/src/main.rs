// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The daemon is a library, so that the manual page can be made from its command line.

fn main() -> std::process::ExitCode {
    #[cfg(all(target_env = "gnu", target_feature = "crt-static"))]
    use_no_nss_modules();
    vhost_devfile::main()
}

/// Has users and groups looked up only in /etc. A static glibc would otherwise load this machine's
/// NSS modules, and with them a second C library of another version, which can crash it.
#[cfg(all(target_env = "gnu", target_feature = "crt-static"))]
fn use_no_nss_modules() {
    use std::ffi::{c_char, c_int};

    unsafe extern "C" {
        fn __nss_configure_lookup(database: *const c_char, services: *const c_char) -> c_int;
    }
    for database in [c"passwd", c"group"] {
        // SAFETY: both are C strings, and no other thread exists yet.
        unsafe { __nss_configure_lookup(database.as_ptr(), c"files".as_ptr()) };
    }
}
