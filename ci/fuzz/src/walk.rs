// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! A caller's memory and a far side's results, made up from a tape as a walker asks for them.
//! Each step of a walk is checked against what the walkers promise their users.

use devfile_table::format::{
    Entry, IOC_SIZE_MASK, IOC_SIZE_SHIFT, MAX_BUFFERS, MAX_ERRNO, MAX_REFERENCES,
};
use devfile_table::{
    Action, BY_VALUE, Buffer, Call, DIR_IN, DIR_OUT, Reference, Refusal, Results, Source, Table,
    Target, Walked,
};

use crate::Tape;

const MAX_BYTES: u32 = 1 << 15;

/// From this choice on, a buffer's last bytes are not valid.
pub(crate) const ONE_SHORT: u8 = 0xc0;

/// A loop can report an action at every step, which only wastes the fuzzer's time.
const MAX_ACTIONS: usize = 256;
const ENOSPC: i32 = 28;

/// Mostly one that `entry` covers.
pub fn call(entry: &Entry, tape: &mut Tape) -> Call {
    let size = u32::from(tape.get::<u16>()) << IOC_SIZE_SHIFT & IOC_SIZE_MASK;
    Call {
        cmd: tape.mostly(entry.last.get() | size & !entry.mask.get()),
        arg: tape.mostly(0x7000),
        compat: tape.rarely(),
        max_bytes: tape.mostly(MAX_BYTES).min(MAX_BYTES),
    }
}

pub fn is_command(table: &Table, call: &Call) -> bool {
    table.entry(call.cmd).is_some_and(Entry::is_command)
}

/// Walks an ioctl or a command, whichever has this number.
pub fn either(table: &Table, call: &Call, source: &mut impl Source) -> Result<Walked, Refusal> {
    match is_command(table, call) {
        true => table.walk_command(call, source),
        false => table.walk(call, source),
    }
}

pub fn check_errno(errno: i32) {
    assert!((1..=MAX_ERRNO.cast_signed()).contains(&errno), "{errno}");
}

/// Exactly as long as the valid bytes, so that AddressSanitizer sees a read past them.
fn content(tape: &mut Tape, len: u32) -> Box<[u8]> {
    let valid = match tape.get::<u8>() {
        ..ONE_SHORT => len,
        u8::MAX => len.min(tape.get::<u16>().into()),
        choice => len.saturating_sub(u32::from(choice - ONE_SHORT) + 1),
    };
    tape.bytes(valid as usize).into()
}

#[derive(Debug, Default, PartialEq)]
pub struct Found {
    pub buffers: Vec<Buffer>,
    pub references: Vec<Reference>,
    pub actions: Vec<Action>,
}

pub struct Caller<'a> {
    pub tape: Tape<'a>,
    pub variables: [u64; 4],
    pub found: Found,
    pub contents: Vec<Box<[u8]>>,
    /// For each buffer, where its last slot ends.
    claimed: Vec<u32>,
    bytes_left: u32,
}

impl<'a> Caller<'a> {
    pub fn new(call: &Call, mut tape: Tape<'a>) -> Self {
        Self {
            variables: [(); 4].map(|()| {
                let small = tape.get::<u8>().into();
                tape.mostly(small)
            }),
            tape,
            found: Found::default(),
            contents: Vec::new(),
            claimed: Vec::new(),
            bytes_left: call.max_bytes,
        }
    }

    pub fn check_field(&self, buffer: u32, offset: u32, width: u32) {
        let valid = self.contents[buffer as usize].len();
        assert!(offset as usize + width as usize <= valid, "a field is cut");
    }

    fn claim(&mut self, parent: u32, slot: u32, width: u32, dir: u32) {
        self.check_field(parent, slot, width);
        assert_eq!(self.found.buffers[parent as usize].dir & dir, dir);
        let claimed = &mut self.claimed[parent as usize];
        assert!(slot >= *claimed, "two slots overlap");
        *claimed = slot + width;
    }

    /// Lets the far side write what it may.
    pub fn answer(&mut self) {
        for (buffer, bytes) in self.found.buffers.iter().zip(&mut self.contents) {
            if buffer.dir & DIR_OUT != 0 && (buffer.dir & DIR_IN == 0 || self.tape.rarely()) {
                *bytes = content(&mut self.tape, buffer.len);
            }
        }
    }

    /// Makes the only buffer a record that has been read.
    pub fn read_record(&mut self, size: u32) {
        self.found.buffers = vec![Buffer::default()];
        self.contents = vec![self.tape.bytes(size as usize).into()];
    }
}

impl Source for Caller<'_> {
    fn fetch(&mut self, buffer: &Buffer) -> Result<(), i32> {
        assert!(self.found.buffers.len() < MAX_BUFFERS as usize);
        assert!((DIR_IN..=DIR_IN | DIR_OUT).contains(&buffer.dir));
        let left = self.bytes_left.checked_sub(buffer.len.next_multiple_of(8));
        self.bytes_left = left.expect("the walk keeps to its limit");
        if let Some(parent) = buffer.parent {
            self.claim(parent, buffer.slot, 8, DIR_IN);
        }
        let is_sent = buffer.dir & DIR_IN != 0 && buffer.address != 0;
        let len = if is_sent { buffer.len } else { 0 };
        self.contents.push(content(&mut self.tape, len));
        self.claimed.push(0);
        // Only the engine knows what the driver writes.
        self.found.buffers.push(Buffer {
            written_on_failure: false,
            written_per_result: 0,
            ..*buffer
        });
        Ok(())
    }

    fn refer(&mut self, reference: &Reference) -> Result<(), i32> {
        assert!(self.found.references.len() < MAX_REFERENCES as usize);
        let Reference { parent, slot, .. } = *reference;
        match reference.target {
            Target::DescriptorIn if parent == BY_VALUE => {}
            Target::DescriptorIn => self.claim(parent, slot, 4, DIR_IN),
            Target::DescriptorOut { .. } => self.claim(parent, slot, 4, DIR_IN | DIR_OUT),
            Target::Kept { .. } => self.claim(parent, slot, 8, DIR_IN),
        }
        self.found.references.push(*reference);
        Ok(())
    }

    fn bytes(&self, index: u32) -> &[u8] {
        &self.contents[index as usize]
    }

    fn variable(&mut self, index: usize) -> u64 {
        self.variables[index]
    }
}

impl Results for Caller<'_> {
    fn find(&self, parent: Option<u32>, slot: u32) -> Option<u32> {
        let mut buffers = (0..).zip(&self.found.buffers);
        let found = buffers.find(|(_, buffer)| (buffer.parent, buffer.slot) == (parent, slot));
        found.map(|(index, _)| index)
    }

    fn bytes(&self, index: u32) -> &[u8] {
        &self.contents[index as usize]
    }

    fn act(&mut self, action: &Action) -> Result<(), i32> {
        match *action {
            Action::Recall {
                buffer,
                offset,
                width,
                ..
            } => self.check_field(buffer, offset, width),
            Action::Timestamp {
                buffer,
                offset,
                format,
                ..
            } => {
                self.check_field(buffer, offset, format.width());
            }
            Action::Renumber { buffer, offset } => self.check_field(buffer, offset, 4),
            Action::Sync { .. } | Action::Forget { .. } | Action::Adopt { .. } => {}
        }
        self.found.actions.push(*action);
        match self.found.actions.len() {
            MAX_ACTIONS.. => Err(ENOSPC),
            _ => Ok(()),
        }
    }
}
