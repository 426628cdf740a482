// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! `devfile-manual SHARE` writes the daemon's manual pages and shell completions below SHARE,
//! such as /usr/share. It is a program of its own so that the daemon carries neither generator.

use std::path::PathBuf;
use std::{env, fs, io};

use clap_complete::Shell;

const NAME: &str = "vhost-devfile";

const COMPLETIONS: [(Shell, &str, &str); 3] = [
    (Shell::Bash, "bash-completion/completions", NAME),
    (
        Shell::Fish,
        "fish/vendor_completions.d",
        "vhost-devfile.fish",
    ),
    (Shell::Zsh, "zsh/vendor-completions", "_vhost-devfile"),
];

fn main() -> io::Result<()> {
    let share = env::args_os().nth(1).map(PathBuf::from);
    let share = share.ok_or_else(|| io::Error::other("usage: devfile-manual SHARE"))?;

    let pages = share.join("man/man1");
    fs::create_dir_all(&pages)?;
    clap_mangen::generate_to(vhost_devfile::command(), pages)?;

    for (shell, directory, file) in COMPLETIONS {
        let mut script = Vec::new();
        clap_complete::generate(shell, &mut vhost_devfile::command(), NAME, &mut script);
        fs::create_dir_all(share.join(directory))?;
        fs::write(share.join(directory).join(file), script)?;
    }
    Ok(())
}
