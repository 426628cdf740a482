// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Fills the spec registry from `--spec` and `--allow-class`.
//!
//! Specs are compiled here, in the supervisor, so that no worker needs the compiler.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::path::Path;

use anyhow::{Result, anyhow, ensure};
use devfile_control::spec_registry::SpecRegistry;

pub fn load(options: &[String], allowed: &[String]) -> Result<SpecRegistry> {
    let by_path = devfile_class::properties().filter(|it| it.needs_own_path);
    let storage = by_path
        .flat_map(|it| it.subsystems)
        .map(|it| it.to_string());
    let mut registry = SpecRegistry::new(devfile_spec::builtin(), storage.collect());
    let builtin = Vec::from_iter(registry.names().map(str::to_owned));
    // A file is compiled once, however many nodes it is named for.
    let mut ids = BTreeMap::new();
    for option in options {
        let pin = (option.split_once('=')).filter(|_| !Path::new(option).is_file());
        let spec = pin.map_or(option.as_str(), |(_, spec)| spec);
        let id = match ids.entry(spec) {
            Entry::Occupied(known) => *known.get(),
            Entry::Vacant(new) => *new.insert(add(&mut registry, &builtin, spec)?),
        };
        registry.prefer(id, pin.map(|(node, _)| node.into()));
    }
    registry.allow(allowed)?;
    registry.check_kinds()?;
    Ok(registry)
}

/// Returns the spec's id.
fn add(registry: &mut SpecRegistry, builtin: &[String], name_or_file: &str) -> Result<usize> {
    if let Some(id) = builtin.iter().position(|name| name == name_or_file) {
        return Ok(id);
    }
    let path = Path::new(name_or_file);
    ensure!(
        path.exists(),
        "{name_or_file}: neither a file nor a built-in spec ({})",
        builtin.join(", ")
    );
    let spec = devfile_spec::load(path).map_err(|error| anyhow!("{error}"))?;
    Ok(registry.add(spec))
}

#[cfg(test)]
mod tests {
    use devfile_node::{Description, Origin};

    use super::*;

    fn choice(specs: &[&str], allowed: &[&str], subsystem: &str, name: &str) -> String {
        let owned = |texts: &[&str]| {
            texts
                .iter()
                .map(|text| text.to_string())
                .collect::<Vec<_>>()
        };
        let node = Description {
            path: format!("/dev/{name}").into(),
            origin: Origin::Path,
            name: name.into(),
            subsystem: subsystem.into(),
            major: 81,
            minor: 0,
            is_raw_input: name.starts_with("hidraw"),
            required_class: name.starts_with("hidraw").then(|| "evdev".into()),
        };
        let spec_registry = load(&owned(specs), &owned(allowed)).unwrap();
        spec_registry.choose(&node).map_or_else(
            |error| error.to_string(),
            |found| found.1.table().name().into(),
        )
    }

    #[test]
    fn a_keyboards_hidraw_node_needs_its_event_nodes_class() {
        let with = |allowed| choice(&[], allowed, "hidraw", "hidraw0");
        assert_eq!(with(&["hidraw", "evdev"]), "hidraw");
        assert!(with(&["hidraw"]).contains("--allow-class evdev"));
    }

    #[test]
    fn a_known_class_is_detected_unless_its_path_is_pinned() {
        assert_eq!(choice(&[], &[], "video4linux", "video0"), "v4l2");
        assert_eq!(choice(&["stream"], &[], "video4linux", "video0"), "v4l2");
        assert_eq!(
            choice(&["/dev/video0=stream"], &[], "video4linux", "video0"),
            "stream"
        );
    }

    #[test]
    fn an_unknown_class_needs_one_named_spec() {
        assert!(choice(&[], &[], "misc", "odd").contains("unknown class"));
        assert_eq!(choice(&["stream"], &[], "misc", "odd"), "stream");
        assert!(choice(&["stream", "tty"], &[], "misc", "odd").contains("unknown class"));
        assert!(choice(&["/dev/other=stream"], &[], "misc", "odd").contains("unknown class"));
    }

    #[test]
    fn only_allowed_classes_appear() {
        assert_eq!(choice(&[], &["v4l2"], "video4linux", "video0"), "v4l2");
        assert!(choice(&[], &["tty"], "video4linux", "video0").contains("not allowed"));
    }
}
