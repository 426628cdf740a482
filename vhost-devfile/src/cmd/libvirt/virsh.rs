// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Talks to libvirt through `virsh`, so that the daemon needs none of its libraries.

use std::ffi::OsStr;
use std::io::Write;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use super::xml::Xml;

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
        let list = self.run(&[&"list", &"--all", &"--persistent", &"--uuid"])?;
        Ok(list.split_whitespace().map(str::to_owned).collect())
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

    pub fn define(&self, xml: &Xml) -> Result<()> {
        let mut file = tempfile::NamedTempFile::new()?;
        file.write_all(xml.text().as_bytes())?;
        self.run(&[&"define", &"--file", &file.path()]).map(drop)
    }
}
