// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Helpers for compiling specs and recording walks. Each test binary uses only some of them.
#![allow(dead_code)]

pub mod round_trip;
pub mod script;

use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use devfile_spec::{Error, Spec};
use devfile_table::format::{Entry, Escape, IOC_SIZE_MASK, IOC_SIZE_SHIFT, TimeFormat};
use devfile_table::{
    Action, Buffer, Call, DIR_IN, Reference, Refusal, Results, Source, Table, Walked,
};

pub const MAX_BYTES: u32 = 1 << 16;

pub static CONSTRUCTS: LazyLock<Spec> =
    LazyLock::new(|| devfile_spec::load(&test_file("data/constructs.spec")).unwrap());

pub fn test_file(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("tests")
        .join(name)
}

/// Compiles a spec that includes `constructs.h`. The declarations start on line 3.
pub fn compile(declarations: &str) -> Result<Spec, Error> {
    let text = format!("spec test\ninclude \"constructs.h\"\n{declarations}");
    devfile_spec::compile(&text, &test_file("data/test.spec"))
}

pub fn shipped(name: &str) -> Spec {
    devfile_spec::builtin()
        .into_iter()
        .find(|spec| spec.table().name() == name)
        .unwrap()
}

/// The first number of the named ioctl.
pub fn number(spec: &Spec, name: &str) -> u32 {
    let index = spec
        .ioctl_names()
        .iter()
        .position(|own| own == name)
        .unwrap();
    spec.table().entries()[index].first.get()
}

pub fn with_size(cmd: u32, size: u32) -> u32 {
    cmd & !IOC_SIZE_MASK | size << IOC_SIZE_SHIFT
}

pub fn call(cmd: u32) -> Call {
    Call {
        cmd,
        arg: 0x7000,
        compat: false,
        max_bytes: MAX_BYTES,
    }
}

/// A struct, given as 32-bit words.
pub fn words(words: &[u32]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

/// A walk, and the valid bytes of each buffer that it fetched.
pub struct Walk {
    pub result: Result<u64, Refusal>,
    pub after: u32,
    pub variables: [u64; 4],
    pub escapes: Vec<Option<Escape>>,
    pub buffers: Vec<Buffer>,
    pub references: Vec<Reference>,
    /// For each reference, how many buffers had been fetched by then.
    pub buffers_before: Vec<usize>,
    pub contents: Vec<Vec<u8>>,
}

impl Walk {
    /// Each buffer's length and direction, if the call was accepted.
    pub fn shape(&self) -> Result<Vec<(u32, u32)>, Refusal> {
        self.result.map(|_| {
            self.buffers
                .iter()
                .map(|buffer| (buffer.len, buffer.dir))
                .collect()
        })
    }
}

struct Recorder<F> {
    answer: F,
    walk: Walk,
}

impl<F: FnMut(&Buffer) -> Vec<u8>> Source for Recorder<F> {
    fn fetch(&mut self, buffer: &Buffer) -> Result<(), i32> {
        let mut bytes = (self.answer)(buffer);
        bytes.truncate(buffer.len as usize);
        self.walk.contents.push(bytes);
        self.walk.buffers.push(*buffer);
        Ok(())
    }

    fn refer(&mut self, reference: &Reference) -> Result<(), i32> {
        self.walk.references.push(*reference);
        self.walk.buffers_before.push(self.walk.buffers.len());
        Ok(())
    }

    fn variable(&mut self, index: usize) -> u64 {
        self.walk.variables[index]
    }

    fn escape(&mut self, escape: Option<Escape>) -> Result<(), i32> {
        self.walk.escapes.push(escape);
        Ok(())
    }

    fn bytes(&self, index: u32) -> &[u8] {
        assert_ne!(self.walk.buffers[index as usize].dir & DIR_IN, 0);
        &self.walk.contents[index as usize]
    }
}

pub fn is_command(table: &Table, call: &Call) -> bool {
    table.entry(call.cmd).is_some_and(Entry::is_command)
}

pub fn walk_with(
    table: &Table,
    call: &Call,
    variables: [u64; 4],
    answer: impl FnMut(&Buffer) -> Vec<u8>,
) -> Walk {
    let walk = Walk {
        result: Ok(0),
        after: 0,
        variables,
        escapes: Vec::new(),
        buffers: Vec::new(),
        references: Vec::new(),
        buffers_before: Vec::new(),
        contents: Vec::new(),
    };
    let mut recorder = Recorder { answer, walk };
    let walked = match is_command(table, call) {
        true => table.walk_command(call, &mut recorder),
        false => table.walk(call, &mut recorder),
    };
    Walk {
        result: walked.map(|walked| walked.wire_arg),
        after: walked.map_or(0, |walked| walked.after),
        ..recorder.walk
    }
}

/// `contents` has the valid bytes of the first buffers; later ones have none.
pub fn walk_call(table: &Table, call: &Call, contents: &[Vec<u8>]) -> Walk {
    let mut contents = contents.iter();
    walk_with(table, call, [0; 4], |_| {
        contents.next().cloned().unwrap_or_default()
    })
}

pub fn walk(spec: &Spec, name: &str, contents: &[Vec<u8>]) -> Walk {
    walk_call(spec.table(), &call(number(spec, name)), contents)
}

pub fn errno<T>(errno: i32) -> Result<T, Refusal> {
    Err(Refusal::Errno(errno))
}

pub fn recall(buffer: u32, offset: u32, width: u32, key: u64) -> Action {
    Action::Recall {
        buffer,
        offset,
        width,
        key,
    }
}

/// The action for a time in the first buffer.
pub fn time(offset: u32, format: TimeFormat, clock: u64) -> Action {
    Action::Timestamp {
        buffer: 0,
        offset,
        format,
        clock,
    }
}

/// Whether a 32-bit caller may make the named ioctl without any conversion.
pub fn allows_compat(spec: &Spec, name: &str) -> bool {
    let mut call = call(number(spec, name));
    call.compat = true;
    walk_call(spec.table(), &call, &[]).result != Err(Refusal::NoCompat)
}

/// The outcome of a walk over results.
pub struct After {
    pub result: Result<(), i32>,
    pub actions: Vec<Action>,
    pub variables: [u64; 4],
}

struct Returned<'a> {
    buffers: &'a [Buffer],
    contents: &'a [Vec<u8>],
    actions: Vec<Action>,
}

impl Results for Returned<'_> {
    fn find(&self, parent: Option<u32>, slot: u32) -> Option<u32> {
        let mut buffers = (0..).zip(self.buffers);
        let found = buffers.find(|(_, buffer)| (buffer.parent, buffer.slot) == (parent, slot));
        found.map(|(index, _)| index)
    }

    fn bytes(&self, index: u32) -> &[u8] {
        self.contents.get(index as usize).map_or(&[], Vec::as_slice)
    }

    fn act(&mut self, action: &Action) -> Result<(), i32> {
        self.actions.push(*action);
        Ok(())
    }
}

/// Walks the results of an accepted `walk`. `contents` has the bytes that came back in its first
/// buffers.
pub fn walk_after(
    table: &Table,
    call: &Call,
    walk: &Walk,
    mut variables: [u64; 4],
    contents: &[Vec<u8>],
) -> After {
    let walked = Walked {
        wire_arg: walk.result.unwrap(),
        after: walk.after,
    };
    let mut returned = Returned {
        buffers: &walk.buffers,
        contents,
        actions: Vec::new(),
    };
    let result = table.walk_after(call, &walked, &mut variables, &mut returned);
    After {
        result,
        actions: returned.actions,
        variables,
    }
}

pub fn walk_read(table: &Table, mut variables: [u64; 4], record: Vec<u8>) -> After {
    let mut returned = Returned {
        buffers: &[Buffer::default()],
        contents: &[record],
        actions: Vec::new(),
    };
    let result = table.walk_read(&mut variables, &mut returned);
    After {
        result,
        actions: returned.actions,
        variables,
    }
}

/// The actions for an ioctl that is given `sent` and leaves `returned`.
pub fn actions(
    spec: &Spec,
    name: &str,
    sent: &[Vec<u8>],
    returned: &[Vec<u8>],
) -> Result<Vec<Action>, i32> {
    let call = call(number(spec, name));
    let walk = walk(spec, name, sent);
    let after = walk_after(spec.table(), &call, &walk, [0; 4], returned);
    after.result.map(|()| after.actions)
}

/// Packs a key as the compiler does.
pub fn key(first: u64, second: u64, third: u64) -> u64 {
    first << 48 | second << 16 | third
}
