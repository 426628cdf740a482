// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The `checkpoint` target: an engine parses the checkpoint of a previous driver VM, and replays
//! the saved calls on a fake driver.
//!
//! The first byte of an input chooses the spec. If the rest starts with a brace, it is the
//! checkpoint's JSON. Otherwise it holds the values from which the JSON is generated.

use std::fs::File;
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::LazyLock;
use std::time::Duration;

use devfile_base::limits::MAX_CONTEXT;
use devfile_engine::sharing::replay;
use devfile_engine::{BoundSpec, Engine, hooks};
use devfile_ipc::SharePolicy;
use devfile_ipc::arbiter::SavedIoctl;
use devfile_node::Node;
use devfile_protocol::VARIABLES;
use devfile_table::model::Sharing;
use devfile_table::{Spec, Table};
use devfile_virtio::{EventRing, Ring};
use serde_json::{Value, json};

use super::fake_driver::FakeDriver;
use crate::fake_vm::Ram;
use crate::{InputReader, Target, walk};

pub const TARGET: Target = Target { seeds, run };

static SPECS: LazyLock<Vec<Spec>> = LazyLock::new(|| {
    let specs = devfile_spec::builtin().into_iter();
    Vec::from_iter(specs.filter(|spec| !spec.model().states.is_empty()))
});

static NODE: LazyLock<Node> =
    LazyLock::new(|| devfile_class::find(Path::new("/dev/null")).unwrap());

fn list<T>(reader: &mut InputReader, mut item: impl FnMut(&mut InputReader) -> T) -> Vec<T> {
    Vec::from_iter((0..reader.below(4)).map(|_| item(reader)))
}

fn calls(spec: &Table, reader: &mut InputReader) -> Vec<SavedIoctl> {
    list(reader, |reader| {
        let call = walk::call(&spec.entries()[reader.below(spec.entries().len())], reader);
        SavedIoctl {
            cmd: call.cmd,
            arg: call.arg,
            buffers: list(reader, |reader| reader.blob().to_vec()),
            key: list(reader, |reader| reader.get()),
            order: reader.mostly(0),
        }
    })
}

fn generate_json(spec: &Table, reader: &mut InputReader) -> Vec<u8> {
    let files = list(reader, |reader| {
        json!({
            "handle": reader.get::<u8>(),
            "node": reader.mostly(0u32),
            "flags": reader.mostly(libc::O_RDWR),
            "abilities": reader.mostly(0u32),
            "signals": reader.rarely(),
            "context": calls(spec, reader),
        })
    });
    let settings = list(reader, |reader| (reader.mostly(0u32), calls(spec, reader)));
    serde_json::to_vec(&json!({ "files": files, "settings": settings })).unwrap()
}

/// Returns the saved calls in a checkpoint that an engine has written, and checks its open flags.
fn saved_calls(checkpoint: &Value) -> Vec<SavedIoctl> {
    let files = checkpoint["files"].as_array().unwrap();
    for file in files {
        let flags = i32::try_from(file["flags"].as_i64().unwrap()).unwrap();
        assert_eq!(flags & (libc::O_CREAT | libc::O_TRUNC | libc::O_PATH), 0);
    }
    let settings = checkpoint["settings"].as_array().unwrap();
    let lists = (files.iter().map(|it| &it["context"])).chain(settings.iter().map(|it| &it[1]));
    let parse = |list: &Value| serde_json::from_value::<Vec<SavedIoctl>>(list.clone()).unwrap();
    lists.flat_map(parse).collect()
}

fn run(input: &[u8]) -> bool {
    let mut reader = InputReader::new(input);
    let spec = &SPECS[reader.below(SPECS.len())];
    let text = match input.get(1) {
        Some(b'{') => input[1..].to_vec(),
        _ => generate_json(spec.table(), &mut reader),
    };
    let Ok(checkpoint) = serde_json::from_slice(&text) else {
        return false;
    };
    let events = EventRing::new(Ring::new(Ram::new().0));
    let engine = Engine::start(events, None, devfile_class::hooks).unwrap();
    let policy = SharePolicy {
        sharing: Sharing::Exclusive,
        model: spec.model().clone(),
        reattach: Some(Duration::MAX),
        ..SharePolicy::default()
    };
    let added = engine.add_node(0, &NODE.description, spec.table(), policy);
    added.unwrap();
    let is_restored = engine.restore(checkpoint).is_ok();
    let saved = engine.checkpoint().expect("all of it can be restored");
    let calls = saved_calls(&json!(saved));
    engine.close();
    assert!(calls.iter().map(SavedIoctl::cost).sum::<usize>() <= MAX_CONTEXT);

    let fake_driver = FakeDriver {
        spec: spec.table().clone(),
        variables: [0; VARIABLES],
        choices: Vec::new(),
        addresses: Vec::new(),
    };
    let (file, mut replayed) = (File::open("/dev/null").unwrap(), 0);
    let target = hooks::Target {
        spec: spec.table(),
        node: None,
        policy: None,
    };
    let bound = BoundSpec::new(String::new(), &target, devfile_class::hooks);
    fake_driver.during(|| {
        let succeeds = |call: &&SavedIoctl| replay(&bound, file.as_fd(), call).is_ok();
        replayed = calls.iter().filter(succeeds).count();
    });
    is_restored && replayed > 0
}

/// For each ioctl, a checkpoint with one file whose context is that ioctl, with every field set to
/// 1.
fn seeds() -> Vec<Vec<u8>> {
    let mut seeds = Vec::new();
    for (number, spec) in (0..).zip(&*SPECS) {
        for (index, _) in (0..=u8::MAX).zip(spec.table().entries()) {
            let (file, call) = ([1, 1, 0, 0, 0, 0, 1, index], [0; 6]);
            let buffer = InputReader::encode_blob(&[1, 0, 0, 0].repeat(8));
            let values = [&file[..], &call, &[1], &buffer].concat();
            if index % 16 == 0 {
                let text = generate_json(spec.table(), &mut InputReader::new(&values));
                seeds.push([vec![number], text].concat());
            }
            seeds.push([vec![number], values].concat());
        }
    }
    seeds
}

#[test]
fn a_checkpoint_gives_a_driver_no_call_that_a_guest_could_not_make() {
    TARGET.check(400);
}
