// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Compares a draft with another spec, by walking both over the same random memory.

use std::collections::{BTreeMap, BTreeSet};

use devfile_spec_compiler::Spec;
use devfile_table::format::{IOC_SIZE_MASK, IOC_SIZE_SHIFT, direction_name};
use devfile_table::{Buffer, Call, Reference, Refusal, Source, Target};
use fastrand::Rng;

use crate::{Command, Outcome};

const CALLS: u64 = 4000;
const MAX_BYTES: u32 = 1 << 16;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Verdict {
    Agrees,
    /// The other spec refuses every generated call that the draft accepts.
    Refused,
    /// Each string names a field, and says how the two specs treat it.
    Differs(BTreeSet<String>),
}

/// The offsets of the pointer fields that lead from the argument to a buffer.
type FieldPath = Vec<u32>;

/// How a spec treats a field.
#[derive(Clone, Copy, PartialEq)]
enum FieldRule {
    Memory { dir: u32, len: u32 },
    Other(&'static str),
}

struct RandomMemory<'a> {
    seed: u64,
    /// The constants in the draft's rule. Random memory includes them so that each branch is taken.
    tags: &'a [u32],
    buffers: Vec<(FieldPath, Vec<u8>)>,
    field_rules: BTreeMap<FieldPath, FieldRule>,
}

impl RandomMemory<'_> {
    fn path(&self, parent: Option<u32>, slot: u32) -> FieldPath {
        let parent = parent.and_then(|parent| self.buffers.get(parent as usize));
        parent.map_or(FieldPath::new(), |(path, _)| [path, &[slot][..]].concat())
    }

    /// Fills a buffer with small random numbers, which serve as counts, tags and addresses. The
    /// result depends only on the seed and the path, so both specs see the same memory.
    fn contents(&self, path: &FieldPath, len: u32) -> Vec<u8> {
        let mix = |seed: u64, slot: &u32| Rng::with_seed(seed ^ u64::from(*slot) << 32).u64(..);
        let mut rng = Rng::with_seed(path.iter().fold(self.seed, mix));
        let words = std::iter::repeat_with(|| match rng.u8(..8) {
            0..3 => 0,
            3..6 => rng.u32(1..10),
            6 => rng.u32(..4) << 16 | rng.u32(..4),
            _ => rng.choice(self.tags).copied().unwrap_or(1),
        });
        words
            .flat_map(u32::to_le_bytes)
            .take(len as usize)
            .collect()
    }
}

impl Source for RandomMemory<'_> {
    fn fetch(&mut self, buffer: &Buffer) -> Result<(), i32> {
        let path = self.path(buffer.parent, buffer.slot);
        // A NULL or empty buffer passes nothing to the driver, so it is not compared.
        let len = if buffer.address == 0 { 0 } else { buffer.len };
        if len != 0 {
            let dir = buffer.dir;
            let field_rule = FieldRule::Memory { dir, len };
            self.field_rules.insert(path.clone(), field_rule);
        }
        self.buffers.push((path.clone(), self.contents(&path, len)));
        Ok(())
    }

    fn refer(&mut self, reference: &Reference) -> Result<(), i32> {
        let field_rule = FieldRule::Other(match reference.target {
            Target::DescriptorIn => "fd in",
            Target::DescriptorOut { .. } => "fd out",
            Target::Kept { .. } => "kept",
        });
        let path = self.path(Some(reference.parent), reference.slot);
        self.field_rules.insert(path, field_rule);
        Ok(())
    }

    fn bytes(&self, index: u32) -> &[u8] {
        self.buffers
            .get(index as usize)
            .map_or(&[], |(_, bytes)| bytes)
    }
}

fn walk(
    spec: &Spec,
    cmd: u32,
    seed: u64,
    tags: &[u32],
) -> Result<BTreeMap<FieldPath, FieldRule>, Refusal> {
    let mut memory = RandomMemory {
        seed,
        tags,
        buffers: Vec::new(),
        field_rules: BTreeMap::new(),
    };
    let call = Call {
        cmd,
        arg: 1,
        compat: false,
        max_bytes: MAX_BYTES,
    };
    let walked = spec.table().walk(&call, &mut memory)?;
    if memory.buffers.is_empty() && walked.wire_arg != 0 {
        memory
            .field_rules
            .entry(FieldPath::new())
            .or_insert(FieldRule::Other("value"));
    }
    Ok(memory.field_rules)
}

fn describe(field_rule: Option<&FieldRule>, other: Option<&FieldRule>) -> &'static str {
    match (field_rule, other) {
        (None, _) => "nothing",
        (Some(FieldRule::Other(word)), _) => word,
        (Some(FieldRule::Memory { len, .. }), Some(FieldRule::Memory { len: other, .. }))
            if len != other =>
        {
            if len < other {
                "shorter"
            } else {
                "longer"
            }
        }
        (Some(FieldRule::Memory { dir, .. }), _) => direction_name(*dir),
    }
}

/// Checks that both specs give each pointer the same length and direction, and have the same
/// descriptors, in the random calls that both accept. Returns `None` if the draft has no rule for
/// the command.
pub fn compare(command: &Command, draft: &Spec, other: &Spec) -> Option<Verdict> {
    let Outcome::Resolved(rule) = &command.outcome else {
        return None;
    };
    let parse = |word: &str| {
        word.strip_prefix("0x")
            .map_or(word.parse(), |hex| u32::from_str_radix(hex, 16))
            .ok()
    };
    let tags: Vec<_> = crate::frontend::macros::words(rule)
        .filter_map(parse)
        .collect();
    let (mut differences, mut compared) = (BTreeSet::new(), false);
    for seed in 0..CALLS {
        let mut rng = Rng::with_seed(!seed);
        let mut cmd = rng.u32(command.number.first..=command.number.last);
        if command.number.any_size {
            cmd = cmd & !IOC_SIZE_MASK | rng.u32(..200) << IOC_SIZE_SHIFT;
        }
        let (ours, theirs) = match (walk(draft, cmd, seed, &tags), walk(other, cmd, seed, &tags)) {
            (Ok(ours), Ok(theirs)) => (ours, theirs),
            (Err(Refusal::Unknown), _) => return None,
            (_, Err(Refusal::Unknown)) => {
                return Some(Verdict::Differs(["the spec lacks it".to_owned()].into()));
            }
            _ => continue,
        };
        compared = true;
        for path in ours.keys().chain(theirs.keys()) {
            let (our, their) = (ours.get(path), theirs.get(path));
            // Offsets within arrays vary from call to call, so name only the field of the argument.
            let location = match path[..] {
                [] => "the argument".to_owned(),
                [offset] if !command.number.any_size => format!("offset {offset}"),
                [offset, ..] if !command.number.any_size => format!("behind offset {offset}"),
                _ => "an element".to_owned(),
            };
            if our != their {
                let (our, their) = (describe(our, their), describe(their, our));
                differences.insert(format!("{location}: draft {our}, spec {their}"));
            }
        }
    }
    Some(match (compared, differences.is_empty()) {
        (false, _) => Verdict::Refused,
        (true, true) => Verdict::Agrees,
        (true, false) => Verdict::Differs(differences),
    })
}
