// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! The binary layout of a table. `guest-driver/spec/format.h` defines the same in C.

use zerocopy::little_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

pub const MAGIC: [u8; 4] = *b"\x7fDFS";
/// Changes only if an older reader would misread a table, and not for additions that it can ignore.
pub const VERSION: u32 = 1;
/// The protocol's `MAX_SPEC_SIZE`.
pub const MAX_SIZE: usize = 65536;
pub const NAME_SIZE: usize = 32;
/// The header flags that this release knows. Readers ignore the others, so a new flag must only
/// ever allow more.
pub const KNOWN_FLAGS: u32 = 0xbbf;
/// A header flag about the layout, which `Table::flags` omits: [`Extras`] follow the header.
pub const HAS_EXTRAS: u32 = 0x40;
/// Another flag about the layout: [`MappingRules`] follow the extras.
pub const HAS_MAPPING_RULES: u32 = 0x400;
/// This header flag and the next say whose numbers and layouts the table has. With neither, they
/// are only x86-64's.
pub const FOR_ARM64: u32 = 0x1_0000;
pub const NOT_FOR_X86_64: u32 = 0x2_0000;
/// A flag about the layout: the table ends with [`CompatCounts`].
pub const HAS_COMPAT: u32 = 0x4_0000;

pub const REGISTERS: u8 = 16;
/// The number of buffers that a program can address at once. A child buffer's view must have a
/// higher index than its parent's, so this also bounds the nesting of pointers.
pub const VIEWS: u8 = 8;
/// The protocol's `MAX_BUFFERS`.
pub const MAX_BUFFERS: u32 = 2048;
/// The protocol's `MAX_REFERENCES`.
pub const MAX_REFERENCES: u32 = 64;
/// The number of variables that each open file keeps between calls.
pub const VARIABLES: usize = 4;
/// Small enough for the guest to hold a record in one page.
pub const MAX_RECORD_SIZE: u32 = 4096;
/// Leaves 128 steps for each buffer, and ends any walk within milliseconds.
pub const MAX_STEPS: u32 = 1 << 18;
pub const MAX_ERRNO: u32 = 133;

/// Starts as 0, as do all registers but the next two. Compiled programs never write to it.
pub const REG_ZERO: u8 = 0;
/// Starts as the argument of a by-value ioctl.
pub const REG_VALUE: u8 = 1;
/// Starts as the size in the ioctl's number.
pub const REG_SIZE: u8 = 2;

/// The top two bits of an ioctl number are `_IOC_WRITE` and `_IOC_READ`, which equal `DIR_IN` and
/// `DIR_OUT`.
pub const IOC_DIR_SHIFT: u32 = 30;
pub const IOC_SIZE_SHIFT: u32 = 16;
pub const IOC_SIZE_MASK: u32 = 0x3fff << IOC_SIZE_SHIFT;

pub fn ioc_size(cmd: u32) -> u32 {
    (cmd & IOC_SIZE_MASK) >> IOC_SIZE_SHIFT
}

/// The spec language's word for `DIR_IN`, `DIR_OUT` or both.
pub fn direction_name(dir: u32) -> &'static str {
    match dir {
        crate::DIR_IN => "in",
        crate::DIR_OUT => "out",
        _ => "inout",
    }
}

/// Whether `name` has only letters, digits, `_` and `-`, and fits a name field with its NUL.
pub fn is_name(name: &str) -> bool {
    let allowed = |c: char| c.is_ascii_alphanumeric() || c == '_' || c == '-';
    name.len() < NAME_SIZE && name.chars().all(allowed)
}

/// The start of a table. Readers ignore bytes that belong to neither the header nor a section,
/// which leaves room for later additions.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Header {
    pub magic: [u8; 4],
    pub version: U32,
    pub size: U32,
    pub flags: U32,
    pub name: [u8; NAME_SIZE],
    pub shim: [u8; NAME_SIZE],
    pub entries_offset: U32,
    pub nr_entries: U32,
    pub code_offset: U32,
    pub nr_insns: U32,
}

/// Follows the header. Without [`HAS_EXTRAS`], every field counts as 0.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Extras {
    /// Locates an array of names: the specs for the descriptors that ioctls create.
    pub kinds_offset: U32,
    pub nr_kinds: U32,
    /// If not 0, the program at `record_start` runs over each record that is read.
    pub record_size: U32,
    pub record_start: U32,
    /// The start of the program that checks each `mmap`, plus 1, or 0 if there is none.
    /// [`REG_VALUE`] holds the mapping's offset.
    pub mmap_start: U32,
    /// The start of the program that checks each record that is written, plus 1, or 0 if there is
    /// none. The record is its argument, and [`REG_VALUE`] is 1 in host placement.
    pub write_start: U32,
}

/// Followed by `nr_sync_points` entries: the ioctls at which a shadow (a mapping that is a copy) is
/// brought up to date. They are listed here, and not as instructions, so that older readers can
/// still run those ioctls' programs.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct MappingRules {
    /// The start of the program that gives a mapping's cache type, plus 1, or 0 if there is none.
    /// The program uses `Refuse`, with the type in place of an errno.
    pub cache_start: U32,
    pub nr_sync_points: U32,
}

/// The cache types, with the same values as in the protocol.
pub const CACHE_WB: u32 = 0;
pub const CACHE_WC: u32 = 1;
pub const CACHE_UC: u32 = 2;

/// The ioctl's argument has the same layout for 32-bit callers.
pub const ENTRY_COMPAT: u16 = 0x1;
/// The argument is a value, to be passed on as it is.
pub const ENTRY_VALUE: u16 = 0x2;
/// The entry is for a command sent by `write`, and not for an ioctl. The argument is the written
/// data. The number is the data's first 32 bits, with the data's length in the bits where an
/// ioctl's number has the size.
pub const ENTRY_COMMAND: u16 = 0x4;

/// Gives the program for every ioctl number whose bits under `mask` lie in `first..=last`.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Entry {
    pub first: U32,
    pub last: U32,
    pub mask: U32,
    pub start: U16,
    pub flags: U16,
}

impl Entry {
    pub fn covers(&self, cmd: u32) -> bool {
        (self.first.get()..=self.last.get()).contains(&(cmd & self.mask.get()))
    }

    pub fn is_command(&self) -> bool {
        self.flags & ENTRY_COMMAND != 0
    }
}

/// Counts the parts that convert the calls of i386 programs. They precede it, in this order, so
/// older readers ignore them. Their programs have code of their own, in which the start 0 stands
/// for no program.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct CompatCounts {
    pub nr_entries: U16,
    pub nr_layouts: U16,
    pub nr_moves: U16,
    pub nr_insns: U16,
    /// The index of the layout for the records of `read` and `write`, plus 1, or 0 if there is none.
    pub record: U16,
}

/// Maps i386 ioctl numbers to 64-bit ones, and lists the buffers whose two forms differ.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct CompatEntry {
    /// The program may lower [`REG_SIZE`], and has the number in [`REG_VALUE`]. Unless the flags are
    /// [`ENTRY_COMPAT`], the argument cannot be converted.
    pub i386: Entry,
    /// The 64-bit number for `i386.first`.
    pub number: U32,
    pub first_layout: U16,
    pub nr_layouts: U16,
}

/// The buffer has one element, and then bytes that need no conversion.
pub const LAYOUT_SINGLE: u16 = 0x1;
/// The size in the ioctl's number is the buffer's length. Such a layout is its entry's first.
pub const LAYOUT_SIZED: u16 = 0x2;

/// Converts a buffer's elements between their i386 form, the *narrow* one, and the *wide* one.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Layout {
    /// The instruction that fetches the buffer, counted from the start of the ioctl's program.
    pub site: U16,
    pub flags: U16,
    pub narrow_size: U16,
    pub wide_size: U16,
    pub first_move: U16,
    pub nr_moves: U16,
    /// The program for each element that has been widened.
    pub before: U16,
    /// The program for each element of the results, if the call succeeds.
    pub after: U16,
}

pub const MOVE_SIGNED: u16 = 0x1;

/// Locates `count` adjacent fields in both forms of an element. It applies if the bits of the
/// active union members that are under `mask` equal `value`.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Move {
    pub narrow: U16,
    pub wide: U16,
    pub narrow_width: U16,
    pub wide_width: U16,
    pub count: U16,
    pub flags: U16,
    pub mask: U16,
    pub value: U16,
}

/// An instruction. [`Op`] says what its operands mean.
#[derive(
    Clone, Copy, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned,
)]
#[repr(C)]
pub struct Insn {
    pub op: u8,
    pub a: u8,
    pub b: u8,
    pub c: u8,
    pub d: u8,
    pub mode: u8,
    pub scale: U16,
    pub imm: U32,
}

/// `Load`: extend the sign.
pub const MODE_SIGNED: u8 = 0x1;
/// `Argument`, `Follow`, `Keep` and `Pin`: `DIR_IN`, `DIR_OUT` or both.
pub const MODE_DIR: u8 = 0x3;
/// `Argument` and `Follow`: the driver writes the buffer even when it fails.
pub const MODE_ALWAYS: u8 = 0x4;
/// `DescriptorIn`: the file remembers the descriptor. `GetVariable` and `SetVariable`: see there.
pub const MODE_KEYED: u8 = 0x1;
/// `Renumber`, in a program over results: the field is a major and a minor number.
pub const MODE_DEVICE: u8 = 0x1;

/// The mode of a `Timestamp`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, zerocopy::TryFromBytes)]
#[repr(u8)]
pub enum TimeFormat {
    /// 64-bit seconds and microseconds.
    Timeval = 0,
    /// 64-bit seconds and nanoseconds.
    Timespec = 1,
    /// 64-bit nanoseconds.
    Nanoseconds = 2,
    /// 32-bit seconds and microseconds.
    Timeval32 = 3,
}

impl TimeFormat {
    pub fn width(self) -> u32 {
        match self {
            TimeFormat::Timeval | TimeFormat::Timespec => 16,
            TimeFormat::Nanoseconds | TimeFormat::Timeval32 => 8,
        }
    }
}

/// The opcodes. Below, `a` to `d`, `scale` and `imm` are the operands in [`Insn`], `r` is the
/// registers, and `v` is the views, each of which shows one fetched buffer. "The field" lies at
/// offset `r[c] + imm` in `v[b]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, zerocopy::TryFromBytes)]
#[repr(u8)]
pub enum Op {
    /// Accepts the call.
    End = 0,
    /// Fails the call with errno `imm`.
    Refuse = 1,
    /// Continues at `imm` if `r[b]` is 0.
    JumpIfZero = 2,
    /// `r[a] = imm`
    Const = 3,
    /// `r[a]` = the `d` bytes at `r[c] + imm` in `v[b]`
    Load = 4,
    /// `r[a]` = the length of `v[b]`
    Length = 5,
    /// `v[0]` = the `r[d]` bytes that the argument points to. If `scale` is not
    /// 0, the driver writes that many bytes for each unit of its result.
    Argument = 6,
    /// Like `Argument`, but `v[a]` = the buffer that the field points to.
    Follow = 7,
    /// From here to `LessSigned`: `r[a] = r[b] OP r[c]`
    Add = 8,
    Sub = 9,
    Mul = 10,
    Div = 11,
    And = 12,
    Or = 13,
    ShiftLeft = 14,
    ShiftRight = 15,
    Min = 16,
    Max = 17,
    Equal = 18,
    Less = 19,
    LessSigned = 20,
    /// The field is a descriptor for the driver. With [`MODE_KEYED`], its key is `r[a]`.
    DescriptorIn = 21,
    /// The driver puts a new descriptor in the field. `scale` indexes the names of the specs for
    /// such descriptors.
    DescriptorOut = 22,
    /// The field points to `r[d]` bytes that the driver keeps, under the key `r[a]`.
    Keep = 23,
    /// If the call succeeds, the program at `imm` runs over its results. Only such a program may
    /// use the next five opcodes, and it may not fetch buffers or report references.
    After = 24,
    /// `v[a]` = the buffer that was fetched for the field, or if `a` is 0, for the argument
    Find = 25,
    /// The field, of `d` bytes, gets what is remembered under the key `r[a]`.
    Recall = 26,
    /// The field is a time on the clock `r[a]`.
    Timestamp = 27,
    /// The driver has filled `r[d]` bytes of the kept memory under the key `r[a]`.
    Sync = 28,
    /// The driver no longer uses what is remembered under the keys from `r[a]` to `r[d]`.
    Forget = 29,
    /// `r[a]` = the variable `imm`. With [`MODE_KEYED`], in a program over the argument, the guest
    /// first gives the call the variables that it has under the key `r[b]`, or else those that the
    /// ioctl `r[c]` sets for that key.
    GetVariable = 30,
    /// The variable `imm` = `r[a]`. With [`MODE_KEYED`], in a program over results, the guest then
    /// stores all variables under the key `r[a]`.
    SetVariable = 31,
    /// The field, of 4 bytes, is a number that the guest's shim translates. With [`MODE_DEVICE`], it
    /// has 8 bytes, and the guest driver translates it.
    Renumber = 32,
    /// The engine runs its check number `imm`, an [`Escape`], before the call.
    Escape = 33,
    /// Like `Argument`, and comes straight after it. Fetches the argument again with its flexible
    /// array, and the driver gets this longer buffer instead.
    Extend = 34,
    /// The argument of a by-value ioctl is a descriptor for the driver.
    DescriptorValue = 35,
    /// Like `Keep`, but the driver needs the caller's own pages and not a copy. The key comes
    /// later, from `Adopt`.
    Pin = 36,
    /// `keep as`, in a program over results: gives the key `r[a]` to the next memory that the call
    /// pinned.
    Adopt = 37,
    /// From here on, only for a [`Layout`]'s programs, in which `v[0]` is one element in its wide
    /// form. The union members whose bits `scale` has are active. Before the call, this widens the
    /// element anew.
    Choose = 64,
    /// The field, of `d` bytes, gets `r[a]`.
    Store = 65,
    /// `v[1]` = the results of the ioctl `imm`, whose argument is the first `scale` bytes of `v[0]`
    /// and then zeros
    Ask = 66,
}

/// A check that no table can express, and that the engine therefore has as code.
#[derive(Clone, Copy, Debug, PartialEq, Eq, zerocopy::TryFromBytes)]
#[repr(u32)]
pub enum Escape {
    /// Refuses to set a DRM property whose value is a pointer or a descriptor.
    DrmProperties = 0,
    /// Refuses to give an address to a V4L2 control that would take it for its value.
    V4l2Payloads = 1,
    /// Refuses a uverbs file whose driver is not rxe.
    UverbsRxe = 2,
}

impl Insn {
    /// `None` for an opcode from a later release.
    pub fn op(&self) -> Option<Op> {
        zerocopy::TryFromBytes::try_read_from_bytes(&[self.op]).ok()
    }

    pub fn escape(&self) -> Option<Escape> {
        zerocopy::TryFromBytes::try_read_from_bytes(self.imm.as_bytes()).ok()
    }

    pub fn time_format(&self) -> Option<TimeFormat> {
        zerocopy::TryFromBytes::try_read_from_bytes(&[self.mode]).ok()
    }
}
