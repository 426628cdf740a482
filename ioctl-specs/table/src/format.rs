// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! The layout of a table; `guest-driver/spec/format.h` is its twin.

use zerocopy::little_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

pub const MAGIC: [u8; 4] = *b"\x7fDFS";
/// Changes only if an older reader would misread a table. Additions do not count.
pub const VERSION: u32 = 1;
/// The protocol's `MAX_SPEC_SIZE`.
pub const MAX_SIZE: usize = 65536;
pub const NAME_SIZE: usize = 32;
/// A reader ignores other flags, so a new flag can only allow more.
pub const KNOWN_FLAGS: u32 = 0x3bf;
/// A header flag for readers alone: [`Extras`] follow the header.
pub const HAS_EXTRAS: u32 = 0x40;
/// Likewise: [`MappingRules`] follow the extras.
pub const HAS_MAPPING_RULES: u32 = 0x400;

pub const REGISTERS: u8 = 16;
/// A child's view is above its parent's, so this also bounds the nesting.
pub const VIEWS: u8 = 8;
/// The protocol's `MAX_BUFFERS`.
pub const MAX_BUFFERS: u32 = 2048;
/// The protocol's `MAX_REFERENCES`.
pub const MAX_REFERENCES: u32 = 64;
/// Numbers that a file keeps from one call's results to the next's.
pub const VARIABLES: usize = 4;
/// Small enough for the guest to hold a record in one page.
pub const MAX_RECORD_SIZE: u32 = 4096;
/// Leaves 128 steps for each buffer, and ends any walk within milliseconds.
pub const MAX_STEPS: u32 = 1 << 18;
pub const MAX_ERRNO: u32 = 133;

/// Starts as 0, like all but the next two, and compilers keep it so.
pub const REG_ZERO: u8 = 0;
/// Starts as the argument of a by-value ioctl.
pub const REG_VALUE: u8 = 1;
/// Starts as the size in the ioctl's number.
pub const REG_SIZE: u8 = 2;

pub const IOC_SIZE_SHIFT: u32 = 16;
pub const IOC_SIZE_MASK: u32 = 0x3fff << IOC_SIZE_SHIFT;

pub fn ioc_size(cmd: u32) -> u32 {
    (cmd & IOC_SIZE_MASK) >> IOC_SIZE_SHIFT
}

/// Letters, digits, `_` and `-`, with room for a NUL.
pub fn is_name(name: &str) -> bool {
    let allowed = |c: char| c.is_ascii_alphanumeric() || c == '_' || c == '-';
    name.len() < NAME_SIZE && name.chars().all(allowed)
}

/// Bytes outside the header and the sections are for later additions.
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

/// Without [`HAS_EXTRAS`], all of this counts as 0.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Extras {
    /// A section of names: the specs of the descriptors that ioctls make.
    pub kinds_offset: U32,
    pub nr_kinds: U32,
    /// If not 0, the program at `record_start` runs over each record that is read.
    pub record_size: U32,
    pub record_start: U32,
    /// If not 0, the program at this less 1 judges each `mmap`, with the offset as its value.
    pub mmap_start: U32,
    /// Likewise for each record that is written, as its argument. Its value is 1 on the host.
    pub write_start: U32,
}

/// Followed by `nr_sync_points` entries: the ioctls at which a mapping that is a copy is brought
/// up to date. They are no part of the ioctls' programs, which older readers must still run.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct MappingRules {
    /// If not 0, the program at this less 1 gives a mapping's cache type in place of an errno.
    pub cache_start: U32,
    pub nr_sync_points: U32,
}

/// As in the protocol.
pub const CACHE_WB: u32 = 0;
pub const CACHE_WC: u32 = 1;
pub const CACHE_UC: u32 = 2;

/// The ioctl is the same for 32-bit callers.
pub const ENTRY_COMPAT: u16 = 0x1;
/// The argument is a value, to be passed on as it is.
pub const ENTRY_VALUE: u16 = 0x2;
/// The entry is for `write`, not `ioctl`. The argument is what is written, and the number is its
/// first 32 bits, with its length where an ioctl's has the size.
pub const ENTRY_COMMAND: u16 = 0x4;

/// The numbers whose bits under `mask` lie in `first..=last`, and their program.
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
/// `DescriptorIn`: the file remembers the descriptor.
pub const MODE_KEYED: u8 = 0x1;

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

/// Below, `r` is the registers and `v` the views, each of one fetched buffer.
/// "The field" lies at `r[c] + imm` in `v[b]`.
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
    /// `v[a]` = the same for the pointer at `r[c] + imm` in `v[b]`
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
    /// The field is a descriptor for the driver, with the key `r[a]` if it has one.
    DescriptorIn = 21,
    /// The driver puts a new descriptor, of kind number `scale`, in the field.
    DescriptorOut = 22,
    /// The field points to `r[d]` bytes that the driver keeps, under the key `r[a]`.
    Keep = 23,
    /// If the call succeeds, the program at `imm` runs over its results. Only
    /// such a program has the next five, and none that fetch or refer.
    After = 24,
    /// `v[a]` = the buffer that was fetched for the field, or if `a` is 0, for the argument
    Find = 25,
    /// The field, of `d` bytes, gets what is remembered under the key `r[a]`.
    Recall = 26,
    /// The field is a time on the clock `r[a]`.
    Timestamp = 27,
    /// The driver has filled `r[d]` bytes of the memory under the key `r[a]`.
    Sync = 28,
    /// The driver is done with the keys from `r[a]` to `r[d]`.
    Forget = 29,
    /// `r[a]` = the variable `imm`
    GetVariable = 30,
    /// The variable `imm` = `r[a]`
    SetVariable = 31,
    /// The field, of 4 bytes, is a number that the guest's shim translates.
    Renumber = 32,
    /// The engine runs its check number `imm`, an [`Escape`], before the call.
    Escape = 33,
    /// As `Argument`, and straight after it: the driver gets this longer buffer instead.
    Extend = 34,
    /// The argument of a by-value ioctl is a descriptor for the driver.
    DescriptorValue = 35,
    /// As `Keep`, but with no key yet, and a copy of the memory will not do.
    Pin = 36,
    /// Over results: the driver knows the call's next pinned memory by the key `r[a]`.
    Adopt = 37,
}

/// A check that no table can express.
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
