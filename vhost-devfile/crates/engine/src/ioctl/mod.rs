// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Replays an ioctl, or a command that the guest sends with `write`: walks the spec over a private
//! copy of the argument, and replaces every pointer and descriptor in it.

mod references;

use std::os::fd::BorrowedFd;

use devfile_base::limits::MAX_TRANSFER;
use devfile_base::sys::Locked;
use devfile_base::sys::file::fd_arg;
use devfile_base::sys::interrupt::syscall;
use devfile_ipc::arbiter::SavedIoctl;
use devfile_protocol::{self as wire, MAX_BUFFERS, MAX_REFERENCES, padded};
use devfile_table::format::{Escape, IOC_SIZE_MASK, ioc_size};
use devfile_table::model::Field;
use devfile_table::{
    Action, BY_VALUE, Buffer, Call, DIR_IN, DIR_OUT, Reference, Refusal, Results, Source, Walked,
};
use devfile_virtio::message::Message;
use nix::Result;
use nix::errno::Errno;
use zerocopy::IntoBytes;

use self::references::Resolved;
pub(crate) use self::references::foreign_fd;
use crate::cancel::Caller;
use crate::hooks::{Command, IoctlCopies};
use crate::scratch::Scratch;
use crate::sharing::{Ioctl, OwnedNames};
use crate::{BoundSpec, Engine, File, Thread};

/// How many unknown ioctl numbers are remembered for each node, so that each is logged once.
const MAX_REMEMBERED: usize = 256;

/// The buffers and references that the guest has announced, and those that the engine's own walk
/// has found. Each list is in the order of the walk, as are the scratch buffers.
#[derive(Default)]
pub(crate) struct WalkLists {
    announced: Vec<wire::Buffer>,
    /// The handle or region number that the guest has sent for each reference.
    words: Vec<u32>,
    buffers: Vec<Buffer>,
    references: Vec<Resolved>,
    variables: [u64; wire::VARIABLES],
    /// The index of the first buffer whose length may depend on a spec variable. The guest supplies
    /// the variables, so lengths from here on may be false.
    first_untrusted: Option<u32>,
    escapes: Vec<Escape>,
}

/// One call, from reading its request to writing its reply.
struct Replay<'a, 'm> {
    engine: &'a Engine,
    file: &'a File,
    lists: &'a mut WalkLists,
    scratch: &'a mut Scratch,
    message: &'a mut Message<'m>,
}

/// A call that has been walked, and is ready for the driver.
struct WalkedCall<'a> {
    bound_spec: &'a BoundSpec,
    lists: &'a WalkLists,
    scratch: &'a mut Scratch,
    cmd: u32,
    wire_arg: u64,
    is_command: bool,
}

/// A [`WalkedCall`], with its file and its caller.
struct OutgoingCall<'a> {
    file: &'a File,
    caller: &'a Caller,
    ready: WalkedCall<'a>,
}

impl OutgoingCall<'_> {
    fn buffer(&self, index: usize) -> &[u8] {
        let buffer = self.ready.lists.buffers.get(index);
        buffer.map_or(&[], |_| self.ready.scratch.bytes(index))
    }
}

impl Command for OutgoingCall<'_> {
    fn request(&self) -> &[u8] {
        self.buffer(0)
    }

    fn response(&self) -> &[u8] {
        self.buffer(1)
    }

    fn run(&mut self) -> Result<i64> {
        match &self.file.share_handle {
            Some(share_handle) => share_handle.ioctl(self.file, self.caller, &mut self.ready),
            None => self.ready.issue(self.file.fd(), None),
        }
    }
}

/// Serves `OP_IOCTL` and `OP_COMMAND`.
pub(crate) fn replay(
    engine: &Engine,
    file: &File,
    thread: &mut Thread,
    message: &mut Message,
) -> Result<i64> {
    let (lists, scratch) = (&mut thread.ioctl, &mut thread.scratch);
    let result = Replay {
        engine,
        file,
        lists,
        scratch,
        message,
    }
    .run(&thread.caller);
    lists.buffers.clear();
    lists.references.clear();
    lists.escapes.clear();
    lists.first_untrusted = None;
    result
}

impl Replay<'_, '_> {
    fn run(&mut self, caller: &Caller) -> Result<i64> {
        let call = self.read_lists()?;
        let walked = self.walk(&call)?;
        let is_command = self.is_command();
        if is_command {
            self.check_command(call.cmd)?;
        }
        self.check_room()?;
        let mut ready = WalkedCall {
            bound_spec: &self.file.bound_spec,
            lists: self.lists,
            scratch: self.scratch,
            cmd: call.cmd,
            wire_arg: walked.wire_arg,
            is_command,
        };
        for hooks in &self.file.bound_spec.hooks {
            hooks.check_ioctl(self.engine, self.file.fd(), call.cmd, ready.argument())?;
        }
        let mut outgoing = OutgoingCall {
            file: self.file,
            caller,
            ready,
        };
        let result = match &self.file.hooks {
            Some(hooks) if is_command => hooks.run_command(&mut outgoing)?,
            _ => outgoing.run()?,
        };

        // Clear the engine's addresses and descriptors, which must not reach the guest.
        self.scratch.set_pointers(&self.lists.buffers, |_, _| 0)?;
        for reference in &mut self.lists.references {
            reference.finish(self.engine, self.scratch, result >= 0)?;
        }
        if result >= 0 {
            let spec = self.file.spec();
            spec.walk_after(&call, &walked, &mut Default::default(), self)
                .map_err(Errno::from_raw)?;
        }
        self.copy_out(result).map(|()| result)
    }

    fn read_lists(&mut self) -> Result<Call> {
        let ioctl: wire::Ioctl = self.message.get()?;
        let (buffers, references) = (ioctl.nr_buffers.into(), ioctl.nr_references.into());
        if buffers > MAX_BUFFERS || references > MAX_REFERENCES {
            return Err(Errno::EPROTO);
        }
        self.lists
            .announced
            .resize(buffers, wire::Buffer::default());
        self.lists.variables = ioctl.variables;
        self.lists.words.resize(references, 0);
        self.message
            .get_bytes(self.lists.announced.as_mut_bytes())?;
        self.message.get_bytes(self.lists.words.as_mut_bytes())?;
        self.message.skip_padding();
        Ok(Call {
            cmd: ioctl.cmd,
            arg: ioctl.arg,
            compat: false,
            max_bytes: MAX_TRANSFER,
        })
    }

    fn is_command(&self) -> bool {
        self.message.header.op == wire::OP_COMMAND
    }

    fn walk(&mut self, call: &Call) -> Result<Walked> {
        let (file, cmd) = (self.file, call.cmd);
        let (walked, what, unknown) = match self.is_command() {
            true => (
                file.spec().walk_command(call, self),
                "command",
                Errno::EOPNOTSUPP,
            ),
            false => (file.spec().walk(call, self), "ioctl", Errno::ENOTTY),
        };
        let walked = walked.map_err(|refusal| match refusal {
            Refusal::Errno(errno) => Errno::from_raw(errno),
            Refusal::Unknown | Refusal::NoCompat => {
                log_unknown(file, what, cmd, unknown);
                unknown
            }
        })?;
        let WalkLists {
            announced,
            words,
            buffers,
            references,
            ..
        } = &self.lists;
        if buffers.len() != announced.len() || references.len() != words.len() {
            return Err(Errno::EPROTO);
        }
        Ok(walked)
    }

    /// Checks that the command number in the data is `cmd`. The walk applied the rules for `cmd`,
    /// but the driver acts on the number in the data.
    fn check_command(&self, cmd: u32) -> Result<()> {
        let whole = self.lists.buffers.first().map(|_| self.scratch.bytes(0));
        let whole = whole.filter(|data| data.len() == ioc_size(cmd) as usize);
        match whole.ok_or(Errno::EFAULT)?.first_chunk() {
            Some(&number) if u32::from_le_bytes(number) == cmd & !IOC_SIZE_MASK => Ok(()),
            _ => Err(Errno::EINVAL),
        }
    }

    /// Gives a buffer that holds a pointer or a descriptor a guard page of its own, once the walk
    /// has used a variable, whose value the guest could have made up.
    ///
    /// A guest that lies about a length makes the driver run past the end of a buffer. That is
    /// harmless as long as only plain data lies between the buffer and a guard, and the driver
    /// takes none of that data for a pointer.
    fn isolate_parent(&mut self, parent: Option<u32>) -> Result<()> {
        match (parent, self.lists.first_untrusted) {
            (Some(parent), Some(first_untrusted)) if parent >= first_untrusted => {
                self.scratch.isolate(parent as usize)
            }
            _ => Ok(()),
        }
    }

    fn distrust_lengths(&mut self) {
        let next = self.lists.buffers.len().try_into().unwrap_or(0);
        self.lists.first_untrusted.get_or_insert(next);
        self.scratch.wipe_rest();
    }

    fn copy_in(&mut self, buffer: &Buffer) -> Result<()> {
        self.isolate_parent(buffer.parent)?;
        let announced = self
            .lists
            .announced
            .get(self.lists.buffers.len())
            .ok_or(Errno::EPROTO)?;
        if announced.len != buffer.len || (buffer.address == 0 && announced.valid != 0) {
            return Err(Errno::EPROTO);
        }
        let index = self.scratch.add(buffer.len, announced.valid)?;
        self.lists.buffers.push(*buffer);
        if buffer.dir & DIR_IN == 0 {
            self.scratch.bytes_mut(index).fill(0);
            return Ok(());
        }
        self.message.get_bytes(self.scratch.bytes_mut(index))?;
        self.message.skip_padding();
        if buffer.parent.is_none() && index > 0 {
            self.copy_checked_header(index)?;
        }
        Ok(())
    }

    /// Copies the header that the walk has checked over the start of the buffer `whole`.
    ///
    /// The guest sends an argument with a flexible array twice: first the header, then the whole
    /// argument. The walk took the length from the first copy, so the driver must see the same
    /// bytes in the second.
    fn copy_checked_header(&mut self, whole: usize) -> Result<()> {
        let header = self.scratch.bytes(0).to_vec();
        let whole = self.scratch.bytes_mut(whole);
        if header.len() < whole.len().min(self.lists.buffers[0].len as usize) {
            return Err(Errno::EFAULT);
        }
        whole
            .iter_mut()
            .zip(header)
            .for_each(|(to, from)| *to = from);
        Ok(())
    }

    fn resolve(&mut self, reference: &Reference) -> Result<()> {
        self.isolate_parent(Some(reference.parent).filter(|&parent| parent != BY_VALUE))?;
        let word = self
            .lists
            .words
            .get(self.lists.references.len())
            .ok_or(Errno::EPROTO)?;
        let resolved = Resolved::new(self.engine, self.file, reference, *word)?;
        let announced = &self.lists.announced;
        if resolved.could_leak(|parent| announced[parent].valid < announced[parent].len) {
            return Err(Errno::EFAULT);
        }
        self.lists.references.push(resolved);
        Ok(())
    }

    /// Checks that the reply has room for the results, before the driver is called.
    fn check_room(&self) -> Result<()> {
        let WalkLists {
            announced,
            buffers,
            references,
            ..
        } = &self.lists;
        let outputs = buffers
            .iter()
            .zip(announced)
            .filter(|both| both.0.dir & DIR_OUT != 0);
        let data: usize = outputs.map(|both| padded(both.1.valid as usize)).sum();
        if data == 0 && references.is_empty() {
            return Ok(());
        }
        self.message
            .need_room(padded(4 * (buffers.len() + references.len())) + data)
    }

    fn field(&mut self, buffer: u32, offset: u32, width: usize) -> Result<&mut [u8]> {
        let field = offset as usize..offset as usize + width;
        self.scratch
            .bytes_mut(buffer as usize)
            .get_mut(field)
            .ok_or(Errno::EPROTO)
    }

    fn copy_out(&mut self, result: i64) -> Result<()> {
        let Self {
            lists,
            scratch,
            message,
            ..
        } = self;
        let mut written = lists.buffers.iter().enumerate().map(|(index, buffer)| {
            let bytes = scratch.bytes(index);
            &bytes[..bytes.len().min(buffer.written(result) as usize)]
        });
        let mut words = lists.references.iter().map(|reference| reference.word);
        if written.clone().all(<[u8]>::is_empty) && words.clone().all(|word| word == 0) {
            return Ok(());
        }
        for bytes in written.clone() {
            message.put(&u32::try_from(bytes.len()).map_err(|_| Errno::EOVERFLOW)?)?;
        }
        words.try_for_each(|word| message.put(&word))?;
        message.put_padding()?;
        written.try_for_each(|bytes| {
            message.put(bytes)?;
            message.put_padding()
        })
    }
}

impl WalkedCall<'_> {
    /// The index of the buffer that the driver gets as the argument.
    fn outermost(&self) -> Option<usize> {
        let mut buffers = self.lists.buffers.iter();
        buffers.rposition(|buffer| buffer.parent.is_none())
    }

    fn arg(&self) -> u64 {
        match self.outermost() {
            Some(index) if self.lists.buffers[index].address == 0 => 0,
            Some(index) => self.scratch.address(index) as u64,
            None => {
                let descriptor = self.lists.references.first().and_then(Resolved::by_value);
                descriptor.map_or(self.wire_arg, |fd| i64::from(fd).cast_unsigned())
            }
        }
    }
}

/// Reads the integer at `offset`, taking missing bytes as zero. Also returns whether no byte was
/// missing.
fn integer(bytes: &[u8], offset: u32, width: u32) -> (u64, bool) {
    let present = bytes
        .iter()
        .skip(offset as usize)
        .take(width.min(8) as usize);
    let is_whole = present.len() == width as usize;
    (
        present.rfold(0, |word, &byte| word << 8 | u64::from(byte)),
        is_whole,
    )
}

impl Ioctl for WalkedCall<'_> {
    fn cmd(&self) -> u32 {
        self.cmd
    }

    fn has_escape(&self) -> bool {
        !self.lists.escapes.is_empty()
    }

    fn issue(&mut self, fd: BorrowedFd, names: Option<&OwnedNames>) -> Result<i64> {
        let buffers = &self.lists.buffers;
        for &escape in &self.lists.escapes {
            let copies = IoctlCopies {
                fd,
                cmd: self.cmd,
                buffers,
                names,
                scratch: self.scratch,
            };
            self.bound_spec.run_escape(escape, &copies)?;
        }
        self.scratch
            .set_pointers(buffers, |scratch, index| scratch.address(index) as u64)?;
        for reference in &self.lists.references {
            reference.set(self.scratch)?;
        }
        let (number, second, third) = match self.is_command {
            true => (libc::SYS_write, self.arg(), ioc_size(self.cmd).into()),
            false => (libc::SYS_ioctl, self.cmd.into(), self.arg()),
        };
        // SAFETY: according to the spec, the driver follows only the pointers just set, and stays
        // within their lengths. They point to scratch or kept memory, to which no Rust reference is
        // alive.
        Ok(unsafe { syscall(number, [fd_arg(fd), second, third, 0, 0]) })
    }

    fn field(&self, field: Field) -> (Vec<u64>, bool) {
        let bytes = |index: Option<usize>| index.map_or(&[][..], |index| self.scratch.bytes(index));
        let found = match field {
            Field::Value => vec![(self.wire_arg, true)],
            Field::Member { offset, width } => {
                vec![integer(bytes(self.outermost()), offset, width)]
            }
            Field::Each {
                slot,
                stride,
                offset,
                width,
            } => {
                let parent = self.outermost().and_then(|index| index.try_into().ok());
                let mut buffers = self.lists.buffers.iter();
                let array = buffers
                    .position(|it| it.parent.is_some() && (it.parent, it.slot) == (parent, slot));
                let elements = bytes(array).chunks(stride.max(1) as usize);
                elements.map(|it| integer(it, offset, width)).collect()
            }
        };
        let is_whole = found.iter().all(|it| it.1);
        (found.into_iter().map(|it| it.0).collect(), is_whole)
    }

    fn argument(&mut self) -> &mut [u8] {
        match self.outermost() {
            Some(index) => self.scratch.bytes_mut(index),
            None => &mut [],
        }
    }

    fn save(&self) -> SavedIoctl {
        SavedIoctl {
            cmd: self.cmd,
            arg: self.wire_arg,
            buffers: self.scratch.copies(&self.lists.buffers),
            ..SavedIoctl::default()
        }
    }
}

impl Source for Replay<'_, '_> {
    fn fetch(&mut self, buffer: &Buffer) -> std::result::Result<(), i32> {
        self.copy_in(buffer).map_err(|errno| errno as i32)
    }

    fn refer(&mut self, reference: &Reference) -> std::result::Result<(), i32> {
        self.resolve(reference).map_err(|errno| errno as i32)
    }

    fn bytes(&self, index: u32) -> &[u8] {
        match self.lists.buffers.get(index as usize) {
            Some(buffer) if buffer.dir & DIR_IN != 0 => self.scratch.bytes(index as usize),
            _ => &[],
        }
    }

    fn variable(&mut self, index: usize) -> u64 {
        self.distrust_lengths();
        self.lists.variables[index]
    }

    fn escape(&mut self, escape: Option<Escape>) -> std::result::Result<(), i32> {
        note_escape(&mut self.lists.escapes, escape)
    }
}

impl Results for Replay<'_, '_> {
    fn find(&self, parent: Option<u32>, slot: u32) -> Option<u32> {
        let mut buffers = self.lists.buffers.iter();
        buffers
            .position(|buffer| (buffer.parent, buffer.slot) == (parent, slot))?
            .try_into()
            .ok()
    }

    fn bytes(&self, index: u32) -> &[u8] {
        self.scratch.bytes(index as usize)
    }

    /// Zeroes a field that the guest driver will fill in with a value that it has remembered. All
    /// other actions are left to the guest driver.
    fn act(&mut self, action: &Action) -> std::result::Result<(), i32> {
        if let Action::Recall {
            buffer,
            offset,
            width,
            ..
        } = *action
        {
            self.field(buffer, offset, width as usize)
                .map_err(|errno| errno as i32)?
                .fill(0);
        }
        Ok(())
    }
}

/// Adds a check that the walk has reached, unless it is listed already. `None` is a check that this
/// engine is too old to know.
pub(crate) fn note_escape(
    escapes: &mut Vec<Escape>,
    escape: Option<Escape>,
) -> std::result::Result<(), i32> {
    let escape = escape.ok_or(libc::ENOTTY)?;
    if !escapes.contains(&escape) {
        escapes.push(escape);
    }
    Ok(())
}

fn log_unknown(file: &File, what: &str, cmd: u32, errno: Errno) {
    let mut remembered = file.bound_spec.unknown_ioctls.locked();
    if remembered.len() == MAX_REMEMBERED {
        remembered.clear();
    }
    if remembered.insert(cmd) {
        log::warn!(
            "{}: {what} {cmd:#010x} is not in the spec \"{}\": refused with {errno:?}",
            file.bound_spec.label,
            file.spec().name()
        );
    }
}
