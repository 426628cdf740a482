// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! A fake caller for the spec walkers. Its memory and the back end's results are generated from the
//! fuzzer's input as a walker asks for them. Each step of the walk is checked against the walkers'
//! guarantees.

use devfile_table::format::{
    Entry, IOC_SIZE_MASK, IOC_SIZE_SHIFT, MAX_BUFFERS, MAX_ERRNO, MAX_REFERENCES,
};
use devfile_table::{
    Action, BY_VALUE, Buffer, Call, DIR_IN, DIR_OUT, Reference, Refusal, Results, Source, Table,
    Target, Walked,
};

use crate::InputReader;

const MAX_BYTES: u32 = 1 << 15;

/// The lowest choice byte that makes a buffer's last bytes invalid. This one cuts off one byte.
pub(crate) const ONE_SHORT: u8 = 0xc0;

/// Limits the actions of one walk. A loop can report one at every step, which only wastes the
/// fuzzer's time.
const MAX_ACTIONS: usize = 256;
const ENOSPC: i32 = 28;

/// Generates a call, usually with a number that `entry` covers.
pub fn call(entry: &Entry, reader: &mut InputReader) -> Call {
    let size = u32::from(reader.get::<u16>()) << IOC_SIZE_SHIFT & IOC_SIZE_MASK;
    Call {
        cmd: reader.mostly(entry.last.get() | size & !entry.mask.get()),
        arg: reader.mostly(0x7000),
        compat: reader.rarely(),
        max_bytes: reader.mostly(MAX_BYTES).min(MAX_BYTES),
    }
}

pub fn is_command(table: &Table, call: &Call) -> bool {
    table.entry(call.cmd).is_some_and(Entry::is_command)
}

/// Walks an ioctl or a command, whichever has this number.
pub fn ioctl_or_command(
    table: &Table,
    call: &Call,
    source: &mut impl Source,
) -> Result<Walked, Refusal> {
    match is_command(table, call) {
        true => table.walk_command(call, source),
        false => table.walk(call, source),
    }
}

pub fn check_errno(errno: i32) {
    assert!((1..=MAX_ERRNO.cast_signed()).contains(&errno), "{errno}");
}

/// Generates a buffer's valid bytes, in an allocation of exactly that size, so that
/// AddressSanitizer detects a read past them.
fn content(reader: &mut InputReader, len: u32) -> Box<[u8]> {
    let valid = match reader.get::<u8>() {
        ..ONE_SHORT => len,
        u8::MAX => len.min(reader.get::<u16>().into()),
        choice => len.saturating_sub(u32::from(choice - ONE_SHORT) + 1),
    };
    reader.bytes(valid as usize).into()
}

#[derive(Debug, Default, PartialEq)]
pub struct Found {
    pub buffers: Vec<Buffer>,
    pub references: Vec<Reference>,
    pub actions: Vec<Action>,
}

pub struct FakeCaller<'a> {
    pub reader: InputReader<'a>,
    pub variables: [u64; 4],
    pub found: Found,
    pub contents: Vec<Box<[u8]>>,
    /// For each buffer, the offset at which its last pointer or descriptor field ends.
    claimed: Vec<u32>,
    bytes_left: u32,
}

impl<'a> FakeCaller<'a> {
    pub fn new(call: &Call, mut reader: InputReader<'a>) -> Self {
        Self {
            variables: [(); 4].map(|()| {
                let small = reader.get::<u8>().into();
                reader.mostly(small)
            }),
            reader,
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

    /// Fills the writable buffers with the back end's results.
    pub fn answer(&mut self) {
        for (buffer, bytes) in self.found.buffers.iter().zip(&mut self.contents) {
            if buffer.dir & DIR_OUT != 0 && (buffer.dir & DIR_IN == 0 || self.reader.rarely()) {
                *bytes = content(&mut self.reader, buffer.len);
            }
        }
    }

    /// Replaces the buffers by one record of `size` bytes, as a `read` would return it.
    pub fn read_record(&mut self, size: u32) {
        self.found.buffers = vec![Buffer::default()];
        self.contents = vec![self.reader.bytes(size as usize).into()];
    }
}

impl Source for FakeCaller<'_> {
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
        self.contents.push(content(&mut self.reader, len));
        self.claimed.push(0);
        // Clear the fields that only the engine's walker fills in, so that C and Rust can be
        // compared.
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

impl Results for FakeCaller<'_> {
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
            Action::Device { buffer, offset } => self.check_field(buffer, offset, 8),
            Action::Sync { .. }
            | Action::Forget { .. }
            | Action::Adopt { .. }
            | Action::Remember { .. } => {}
        }
        self.found.actions.push(*action);
        match self.found.actions.len() {
            MAX_ACTIONS.. => Err(ENOSPC),
            _ => Ok(()),
        }
    }
}
