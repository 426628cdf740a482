// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Bindings to the guest driver's spec verifier, spec walker and identity parser. The structures
//! mirror those of `guest-driver/spec/spec.h`. Some have extra fields at the end for the callbacks.

use std::ffi::{CStr, c_char, c_int};
use std::marker::PhantomData;
use std::ptr;

use devfile_table::{
    Action, Buffer, Call, Reference, Refusal, Results, Source, Table, Target, Walked,
};
use zerocopy::{IntoBytes, TryFromBytes};

use crate::round_trip::Trip;
use crate::walk::{FakeCaller, is_command};

const NO_PARENT: u32 = u32::MAX;

#[repr(C)]
pub(crate) struct Spec<'a> {
    table: *const u8,
    name: [u8; 32],
    shim: [u8; 32],
    flags: u32,
    record_size: u32,
    nr_sync_points: u32,
    bytes: PhantomData<&'a [u8]>,
}

#[repr(C)]
struct CBuffer {
    address: u64,
    len: u32,
    dir: u32,
    parent: u32,
    slot: u32,
}

#[repr(C)]
struct CReference {
    kind_of_field: u32,
    parent: u32,
    slot: u32,
    value: u64,
    kind: *const c_char,
    len: u32,
    dir: u32,
    keyed: bool,
    key: u64,
}

#[repr(C)]
struct CAction {
    kind: u32,
    buffer: u32,
    offset: u32,
    width: u32,
    format: u32,
    clock: u64,
    key: u64,
    last_key: u64,
    len: u64,
}

#[repr(C)]
struct Walk<'a, 't> {
    fetch: extern "C" fn(&mut Self, &CBuffer, &mut *const u8, &mut u32) -> c_int,
    refer: extern "C" fn(&mut Self, &CReference) -> c_int,
    renumber: extern "C" fn(&mut Self, u32, u32),
    look_up: Option<extern "C" fn(&mut Self, u64, u32) -> c_int>,
    variables: [u64; 4],
    proposed: [u64; 4],
    proposed_mask: u32,
    cmd: u32,
    arg: u64,
    compat: bool,
    command: bool,
    max_bytes: u32,
    wire_arg: u64,
    after: u32,
    barred: bool,
    site: u16,
    caller: &'a mut FakeCaller<'t>,
    table: &'a Table,
}

#[repr(C)]
struct After<'a, 't> {
    bytes: extern "C" fn(&mut Self, u32, u32, &mut u32, &mut *const u8) -> u32,
    act: extern "C" fn(&mut Self, &CAction) -> c_int,
    variables: [u64; 4],
    caller: &'a mut FakeCaller<'t>,
}

// C never reads the trailing fields, which have Rust types.
#[allow(improper_ctypes)]
unsafe extern "C" {
    fn devfile_spec_verify(spec: &mut Spec, table: *const u8, size: usize) -> c_int;
    fn devfile_spec_walk(spec: &Spec, walk: &mut Walk) -> c_int;
    fn devfile_spec_walk_after(spec: &Spec, walk: *const Walk, after: &mut After) -> c_int;
    fn devfile_spec_walk_read(spec: &Spec, after: &mut After) -> c_int;
    fn guest_round_trip(
        spec: &Spec,
        cmd: &mut u32,
        site: c_int,
        narrow: *mut u8,
        wide: *mut u8,
        wide_len: u32,
        salt: u8,
        variables: &mut [u64; 4],
    ) -> c_int;
    fn guest_accepts_identity(bytes: *const u8, size: usize) -> bool;
}

/// Returns whether the guest driver accepts `identity`. Aborts if it accepts one that is unsafe to
/// use.
pub fn accepts_identity(identity: &[u8]) -> bool {
    // SAFETY: the function only reads these bytes.
    unsafe { guest_accepts_identity(identity.as_ptr(), identity.len()) }
}

fn parent(index: u32) -> Option<u32> {
    (index != NO_PARENT).then_some(index)
}

fn negated(result: Result<(), i32>) -> c_int {
    -result.err().unwrap_or(0)
}

fn expose_bytes(bytes: &[u8], data: &mut *const u8) -> u32 {
    *data = bytes.as_ptr();
    bytes.len().try_into().expect("a buffer is short")
}

extern "C" fn fetch(walk: &mut Walk, c: &CBuffer, data: &mut *const u8, valid: &mut u32) -> c_int {
    let result = walk.caller.fetch(&Buffer {
        address: c.address,
        len: c.len,
        dir: c.dir,
        parent: parent(c.parent),
        slot: c.slot,
        ..Buffer::default()
    });
    *valid = expose_bytes(walk.caller.contents.last().expect("just fetched"), data);
    negated(result)
}

extern "C" fn refer(walk: &mut Walk, c: &CReference) -> c_int {
    let target = match c.kind_of_field {
        0 => Target::DescriptorIn,
        1 => {
            // SAFETY: the walker guarantees that `kind` points to a terminated name in the table.
            let name = unsafe { CStr::from_ptr(c.kind) }.to_str();
            let kind = walk.table.kinds().position(|kind| Ok(kind) == name);
            Target::DescriptorOut {
                kind: kind.expect("the table has this kind"),
            }
        }
        _ => Target::Kept {
            len: c.len,
            dir: c.dir,
        },
    };
    negated(walk.caller.refer(&Reference {
        parent: c.parent,
        slot: c.slot,
        value: c.value,
        key: c.keyed.then_some(c.key),
        target,
    }))
}

extern "C" fn renumber(walk: &mut Walk, buffer: u32, offset: u32) {
    walk.caller.check_field(buffer, offset, 4);
}

extern "C" fn bytes(
    after: &mut After,
    of: u32,
    slot: u32,
    index: &mut u32,
    data: &mut *const u8,
) -> u32 {
    after.caller.find(parent(of), slot).map_or(0, |found| {
        *index = found;
        expose_bytes(&after.caller.contents[found as usize], data)
    })
}

extern "C" fn act(after: &mut After, c: &CAction) -> c_int {
    let CAction {
        buffer,
        offset,
        width,
        clock,
        key,
        last_key,
        len,
        ..
    } = *c;
    if width != 0 {
        after.caller.check_field(buffer, offset, width);
    }
    let format = TryFromBytes::try_read_from_bytes(&c.format.as_bytes()[..1]);
    let format = format.expect("a known format");
    negated(after.caller.act(&match c.kind {
        0 => Action::Recall {
            buffer,
            offset,
            width,
            key,
        },
        1 => Action::Timestamp {
            buffer,
            offset,
            format,
            clock,
        },
        2 => Action::Sync { key, len },
        3 => Action::Forget { key, last_key },
        4 => Action::Renumber { buffer, offset },
        5 => Action::Adopt { key },
        6 => Action::Device { buffer, offset },
        _ => Action::Remember { key },
    }))
}

fn walk_results(caller: &mut FakeCaller, run: impl FnOnce(&mut After) -> c_int) -> Result<(), i32> {
    let variables = caller.variables;
    let mut after = After {
        bytes,
        act,
        variables,
        caller,
    };
    let result = run(&mut after);
    caller.variables = after.variables;
    if result == 0 { Ok(()) } else { Err(-result) }
}

impl<'a> Spec<'a> {
    pub fn verify(table: &'a [u8]) -> Option<Self> {
        let mut spec = Self {
            table: ptr::null(),
            name: [0; 32],
            shim: [0; 32],
            flags: 0,
            record_size: 0,
            nr_sync_points: 0,
            bytes: PhantomData,
        };
        // SAFETY: the table outlives the spec.
        let result = unsafe { devfile_spec_verify(&mut spec, table.as_ptr(), table.len()) };
        (result == 0).then_some(spec)
    }

    pub fn describes(&self, table: &Table) -> bool {
        let is =
            |field, name| CStr::from_bytes_until_nul(field).is_ok_and(|s| s.to_str() == Ok(name));
        is(&self.name, table.name())
            && is(&self.shim, table.shim())
            && (self.flags, self.record_size) == (table.flags(), table.record_size())
            && self.nr_sync_points as usize == table.sync_points().len()
    }

    /// Walks a call, and then its results. `table` is the same spec as parsed by Rust.
    pub fn walk(
        &self,
        table: &Table,
        call: &Call,
        caller: &mut FakeCaller,
    ) -> Result<(Walked, Result<(), i32>), Refusal> {
        let mut walk = Walk {
            fetch,
            refer,
            renumber,
            look_up: None,
            variables: caller.variables,
            proposed: [0; 4],
            proposed_mask: 0,
            cmd: call.cmd,
            arg: call.arg,
            compat: call.compat,
            command: is_command(table, call),
            max_bytes: call.max_bytes,
            wire_arg: 0,
            after: 0,
            barred: false,
            site: 0,
            caller,
            table,
        };
        // SAFETY: the spec is verified, and the callbacks follow the contract in `spec.h`.
        let walked = match unsafe { devfile_spec_walk(self, &mut walk) } {
            0 => Walked {
                wire_arg: walk.wire_arg,
                after: walk.after,
            },
            1 => return Err(Refusal::Unknown),
            2 => return Err(Refusal::NoCompat),
            error => return Err(Refusal::Errno(-error)),
        };
        let first = &raw const walk;
        walk.caller.answer();
        // SAFETY: as above; C reads only its own fields of the first walk.
        let run = |after: &mut After| unsafe { devfile_spec_walk_after(self, first, after) };
        Ok((walked, walk_results(walk.caller, run)))
    }

    /// Like [`Trip::run`].
    pub fn round_trip(&self, trip: &mut Trip) -> Result<bool, i32> {
        let wide_len = trip.wide.len().try_into().expect("a buffer is short");
        // SAFETY: the spec is verified, and `Trip::new` has made both forms' lengths fit each other.
        let result = unsafe {
            guest_round_trip(
                self,
                &mut trip.cmd,
                trip.site.map_or(-1, c_int::from),
                trip.narrow.as_mut_ptr(),
                trip.wide.as_mut_ptr(),
                wide_len,
                trip.salt,
                &mut trip.variables,
            )
        };
        if result < 0 {
            Err(-result)
        } else {
            Ok(result > 0)
        }
    }

    pub fn walk_read(&self, caller: &mut FakeCaller) -> Result<(), i32> {
        // SAFETY: as in `walk`.
        walk_results(caller, |after| unsafe {
            devfile_spec_walk_read(self, after)
        })
    }
}
