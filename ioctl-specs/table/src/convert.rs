// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Converts an i386 program's ioctl numbers and buffers. Only the guest driver does that to real
//! calls. This is the model against which tests check its C, and the compiler's layouts.

use zerocopy::little_endian::U16;

use crate::Compat;
use crate::format::*;
use crate::machine::{EINVAL, ENOTTY, Machine, View};

impl Layout {
    fn is_single(&self) -> bool {
        self.flags & LAYOUT_SINGLE != 0
    }

    fn count(&self, len: usize, size: U16) -> usize {
        let limit = if self.is_single() { 1 } else { usize::MAX };
        limit.min(len / usize::from(size))
    }

    fn scale(&self, len: usize, from: U16, to: U16) -> usize {
        match self.count(len, from) {
            1 if self.is_single() => len - usize::from(from) + usize::from(to),
            count => count * usize::from(to),
        }
    }

    /// Leaves out an incomplete last element.
    pub fn wide_len(&self, narrow_len: usize) -> usize {
        self.scale(narrow_len, self.narrow_size, self.wide_size)
    }
}

impl Compat {
    /// Returns the 64-bit number for `cmd`, and whether its buffers can be converted. An error is a
    /// positive errno.
    pub fn number(&self, cmd: u32) -> Result<(u32, bool), i32> {
        let Some(entry) = self.entry(cmd) else {
            return Ok((cmd, false));
        };
        let (size, mask) = (self.size_in_number(entry, cmd)?, entry.i386.mask.get());
        let offset = (cmd & mask) - entry.i386.first.get();
        let number = entry.number.get().wrapping_add(offset);
        let number = match mask & IOC_SIZE_MASK {
            0 => number & !IOC_SIZE_MASK | size << IOC_SIZE_SHIFT,
            _ => number,
        };
        Ok((number, entry.i386.flags == ENTRY_COMPAT))
    }

    fn size_in_number(&self, entry: &CompatEntry, cmd: u32) -> Result<u32, i32> {
        let start = entry.i386.start.get();
        let mut machine = Machine::new(&self.code, start.into(), cmd, cmd.into());
        if start != 0 && machine.advance(|_| &[])?.is_some() {
            return Err(ENOTTY);
        }
        let lowered = u32::try_from(machine.get(REG_SIZE)).unwrap_or(u32::MAX);
        let size = lowered.min(ioc_size(cmd));
        let layout = self.layouts_of(entry).first();
        let Some(layout) = layout.filter(|layout| layout.flags & LAYOUT_SIZED != 0) else {
            return Ok(size);
        };
        let element = u32::from(layout.narrow_size);
        let size = match layout.is_single() {
            true => size.max(element),
            false if size.is_multiple_of(element) => size,
            false => return Err(EINVAL),
        };
        let size = u32::try_from(layout.wide_len(size as usize)).ok();
        size.filter(|&it| it <= ioc_size(u32::MAX)).ok_or(EINVAL)
    }
}

/// A buffer's narrow form.
pub struct Narrow {
    pub layout: Layout,
    pub bytes: Vec<u8>,
    /// For each element, the bits of the union members that it uses.
    active: Vec<u16>,
}

impl Narrow {
    pub fn new(layout: &Layout, bytes: &[u8]) -> Narrow {
        Narrow {
            layout: *layout,
            bytes: bytes.to_vec(),
            active: vec![0; layout.count(bytes.len(), layout.narrow_size)],
        }
    }
}

/// Converts the buffers of one open file. Errors are positive errnos.
pub struct Converter<'a, A> {
    pub compat: &'a Compat,
    pub variables: [u64; VARIABLES],
    /// Makes the ioctl with this number and argument, for `Op::Ask`.
    pub ask: A,
}

/// Both forms of one element.
struct Element<'a> {
    moves: &'a [Move],
    widening: bool,
    narrow: &'a mut [u8],
    wide: &'a mut [u8],
    active: &'a mut u16,
}

impl Element<'_> {
    fn convert(&mut self) {
        if self.widening {
            self.wide.fill(0);
        }
        let active = *self.active;
        for it in self.moves.iter().filter(|it| it.mask & active == it.value) {
            let narrow = self.narrow[usize::from(it.narrow)..].chunks_mut(it.narrow_width.into());
            let wide = self.wide[usize::from(it.wide)..].chunks_mut(it.wide_width.into());
            for (narrow, wide) in narrow.zip(wide).take(it.count.into()) {
                let (low, high) = wide.split_at_mut(narrow.len());
                if self.widening {
                    let negative = it.flags & MOVE_SIGNED != 0 && narrow.last() >= Some(&0x80);
                    low.copy_from_slice(narrow);
                    high.fill(if negative { 0xff } else { 0 });
                } else {
                    narrow.copy_from_slice(low);
                }
            }
        }
    }
}

fn whole(index: u32, bytes: &[u8]) -> View {
    View::whole(index, bytes.len().try_into().unwrap_or(u32::MAX))
}

impl<A: FnMut(u32, &mut [u8]) -> Result<(), i32>> Converter<'_, A> {
    pub fn widen(&mut self, narrow: &mut Narrow) -> Result<Vec<u8>, i32> {
        let mut wide = vec![0; narrow.layout.wide_len(narrow.bytes.len())];
        self.convert(narrow, &mut wide, true, narrow.layout.before.get())?;
        Ok(wide)
    }

    /// `wide` has the results, and is no longer than what `widen` returns.
    pub fn narrow(&mut self, narrow: &mut Narrow, wide: &[u8], succeeded: bool) -> Result<(), i32> {
        let start = if succeeded {
            narrow.layout.after.get()
        } else {
            0
        };
        self.convert(narrow, &mut wide.to_vec(), false, start)
    }

    fn convert(
        &mut self,
        narrow: &mut Narrow,
        wide: &mut [u8],
        widening: bool,
        start: u16,
    ) -> Result<(), i32> {
        let layout = narrow.layout;
        let [narrow_size, wide_size] = [layout.narrow_size, layout.wide_size].map(usize::from);
        let (mut machine, mut answer) = (Machine::new(&self.compat.code, 0, 0, 0), Vec::new());
        let forms = narrow.bytes.chunks_exact_mut(narrow_size);
        let forms = forms.zip(wide.chunks_exact_mut(wide_size));
        for ((narrow, wide), active) in forms.zip(&mut narrow.active) {
            let mut element = Element {
                moves: self.compat.moves_of(&layout),
                widening,
                narrow,
                wide,
                active,
            };
            if widening {
                element.convert();
            }
            if start != 0 {
                machine.jump(start);
                self.run(&mut machine, &mut element, &mut answer)?;
            }
            if !widening {
                element.convert();
            }
        }
        if let Some(wide) = wide.get_mut(wide_size..).filter(|_| layout.is_single()) {
            let narrow = &mut narrow.bytes[narrow_size..][..wide.len()];
            match widening {
                true => wide.copy_from_slice(narrow),
                false => narrow.copy_from_slice(wide),
            }
        }
        Ok(())
    }

    fn run(
        &mut self,
        machine: &mut Machine,
        element: &mut Element,
        answer: &mut Vec<u8>,
    ) -> Result<(), i32> {
        *machine.view_mut(0) = whole(0, element.wide);
        while let Some((op, insn)) = machine.advance(|index| {
            if index == 0 {
                &*element.wide
            } else {
                &answer[..]
            }
        })? {
            let imm = insn.imm.get();
            match op {
                Op::Choose => {
                    *element.active |= insn.scale.get();
                    if element.widening {
                        element.convert();
                    }
                }
                Op::Store => {
                    if let Some(offset) = machine.field(insn, insn.d.into())? {
                        let value = &machine.get(insn.a).to_le_bytes()[..usize::from(insn.d)];
                        element.wide[offset as usize..][..value.len()].copy_from_slice(value);
                    }
                }
                Op::Ask => {
                    let start = element.wide.get(..usize::from(insn.scale));
                    *answer = start.filter(|_| element.widening).ok_or(EINVAL)?.to_vec();
                    answer.resize(ioc_size(imm) as usize, 0);
                    (self.ask)(imm, answer)?;
                    *machine.view_mut(1) = whole(1, answer);
                }
                Op::GetVariable => machine.set(insn.a, self.variables[imm as usize]),
                Op::SetVariable => self.variables[imm as usize] = machine.get(insn.a),
                _ => return Err(ENOTTY),
            }
        }
        Ok(())
    }
}
