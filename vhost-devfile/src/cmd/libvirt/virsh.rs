// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Talks to libvirt through `virsh`, so that the daemon needs none of its libraries.

use std::ffi::OsStr;
use std::io::Write;
use std::process::{Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::metadata::{self, Entry};
use super::xml::Xml;

const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(300);
const POLL_PERIOD: Duration = Duration::from_millis(500);

pub struct Virsh {
    /// With `None`, virsh uses its default connection.
    pub uri: Option<String>,
}

impl Virsh {
    fn run(&self, args: &[&dyn AsRef<OsStr>]) -> Result<String> {
        let output = Command::new("virsh")
            .args(self.uri.iter().flat_map(|uri| ["--connect", uri]))
            .args(args.iter().map(|arg| arg.as_ref()))
            .stdin(Stdio::inherit())
            .output()
            .context("cannot run virsh: install libvirt-clients")?;
        let stderr = String::from_utf8_lossy(&output.stderr).replace("error: ", "");
        ensure!(output.status.success(), "virsh: {}", stderr.trim());
        Ok(String::from_utf8(output.stdout)?.trim_end().to_owned())
    }

    pub fn actual_uri(&self) -> Result<String> {
        self.run(&[&"uri"])
    }

    /// The UUIDs of the domains that outlast a shutdown.
    pub fn persistent_domains(&self) -> Result<Vec<String>> {
        self.list("--persistent")
    }

    fn list(&self, filter: &str) -> Result<Vec<String>> {
        let list = self.run(&[&"list", &"--all", &filter, &"--uuid"])?;
        Ok(list.split_whitespace().map(str::to_owned).collect())
    }

    /// Whether the domain has a QEMU, which may be paused.
    pub fn is_active(&self, uuid: &str) -> Result<bool> {
        let list = self.run(&[&"list", &"--uuid"])?;
        Ok(list.split_whitespace().any(|it| it == uuid))
    }

    pub fn is_paused(&self, uuid: &str) -> Result<bool> {
        let list = self.run(&[&"list", &"--state-paused", &"--uuid"])?;
        Ok(list.split_whitespace().any(|it| it == uuid))
    }

    pub fn has_saved_state(&self, uuid: &str) -> Result<bool> {
        Ok(self
            .list("--with-managed-save")?
            .iter()
            .any(|it| it == uuid))
    }

    /// Returns the XML for the domain's next start. Set `secrets` if the XML will be defined again,
    /// or the displays' passwords would be lost.
    pub fn definition(&self, domain: &str, secrets: bool) -> Result<Xml> {
        let mut args: Vec<&dyn AsRef<OsStr>> =
            vec![&"dumpxml", &"--inactive", &"--domain", &domain];
        if secrets {
            args.push(&"--security-info");
        }
        let text = self.run(&args).with_context(|| match self.actual_uri() {
            Ok(uri) => format!("cannot get {domain} from {uri} (--connect chooses another)"),
            Err(_) => format!("cannot get {domain}"),
        })?;
        Xml::new(text + "\n")
    }

    /// Returns the XML of an active domain as it is now.
    pub fn running(&self, uuid: &str) -> Result<Xml> {
        Xml::new(self.run(&[&"dumpxml", &uuid])?)
    }

    fn run_with_file(&self, args: &[&dyn AsRef<OsStr>], text: &str) -> Result<()> {
        let mut file = tempfile::NamedTempFile::new()?;
        file.write_all(text.as_bytes())?;
        self.run(&[args, &[&"--file", &file.path()]].concat())
            .map(drop)
    }

    pub fn define(&self, xml: &Xml) -> Result<()> {
        self.run_with_file(&[&"define"], xml.text())
    }

    pub fn set_running_metadata(&self, uuid: &str, entries: &[Entry]) -> Result<()> {
        let (uri, element) = (metadata::NAMESPACE, metadata::element(entries));
        self.run(&[
            &"metadata",
            &uuid,
            &uri,
            &"--live",
            &"--key=devfile",
            &"--set",
            &element,
        ])
        .map(drop)
    }

    pub fn plug(&self, uuid: &str, element: &str) -> Result<()> {
        self.run_with_file(&[&"attach-device", &uuid, &"--live"], element)
    }

    /// Asks the guest to give a device up, and waits a few seconds for that.
    pub fn unplug(&self, uuid: &str, element: &str) -> Result<()> {
        self.run_with_file(&[&"detach-device", &uuid, &"--live"], element)
    }

    /// Has the guest shut down, and starts the domain again with a new QEMU.
    pub fn restart(&self, uuid: &str) -> Result<()> {
        self.run(&[&"shutdown", &uuid])?;
        let start = Instant::now();
        while self.is_active(uuid)? {
            ensure!(
                start.elapsed() < SHUTDOWN_TIMEOUT,
                "the guest has not shut down: do that from inside it, and start the domain"
            );
            thread::sleep(POLL_PERIOD);
        }
        self.run(&[&"start", &uuid]).map(drop)
    }
}
