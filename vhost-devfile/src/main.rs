// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The daemon is a library, so that the manual page can be made from its command line.

fn main() -> std::process::ExitCode {
    vhost_devfile::main()
}
