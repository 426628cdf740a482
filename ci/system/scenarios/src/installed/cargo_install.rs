// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Checks that a daemon from `cargo install` serves a guest while the checkout, cargo's target
//! directory and the system's headers are hidden from it.

use std::ffi::OsString;
use std::time::Duration;

use anyhow::{Result, ensure};
use devfile_harness::Harness;
use xtask::agent::Job;
use xtask::checkout;
use xtask::cmd::Run;
use xtask::rig::{Config, Mode, option_value};

const TIMEOUT: Duration = Duration::from_secs(60);

pub fn run(harness: &Harness) -> Result<()> {
    let (top, target) = (checkout::top(), checkout::target_dir()?);
    let url = OsString::from_iter(["file://".as_ref(), top.as_os_str()]);
    // `--git` builds the last commit. Each of the two daemons serves a different node.
    let sources: [(&str, Vec<OsString>); 2] = [
        ("zero", vec!["--path".into(), "vhost-devfile".into()]),
        ("urandom", vec!["--git".into(), url, "vhost-devfile".into()]),
    ];
    let mut config = Config::new(Mode::Host).devices(["/dev/null"]);
    for (node, source) in &sources {
        let prefix = harness.work.join(node);
        checkout::cargo()
            .args(["install", "--locked", "--debug", "--quiet", "--target-dir"])
            .args([target.as_path(), "--root".as_ref(), &prefix])
            .args(source)
            .run()?;

        let socket = prefix.join("socket");
        let mut job = Job::new("bwrap --dev-bind / / --chdir / --clearenv".split(' '));
        for hidden in [top.as_path(), &target, "/usr/include".as_ref()] {
            job = job.args(["--tmpfs".as_ref(), hidden]);
        }
        let job = job.args([prefix.join("bin/vhost-devfile")]).args([
            "--device",
            &format!("/dev/{node}"),
            "--socket-path",
        ]);
        let daemon = harness.host.spawn(job.args([&socket]))?;
        harness.deadline.until("the socket", TIMEOUT, || {
            daemon.check_running("the installed daemon")?;
            Ok(socket.exists())
        })?;
        config.guest_qemu_args.extend([
            "-chardev".into(),
            format!("socket,id={node},path={}", option_value(&socket)),
            "-device".into(),
            format!("virtio-devfile,chardev={node}"),
        ]);
    }
    harness.with_rig(config, |rig| {
        for (node, _) in &sources {
            let path = format!("/dev/devfile/{node}");
            let count = rig.guest().sh(&format!(
                "until test -e {path}; do sleep 0.1; done; head -c 100 {path} | wc -c"
            ))?;
            ensure!(count == "100", "read {count} bytes of {path}");
        }
        Ok(())
    })
}
