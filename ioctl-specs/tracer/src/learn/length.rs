// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Finds the field that gives a buffer's length.

use devfile_spec::survey::{Class, Field};
use itertools::Itertools;

use crate::trace::Call;

/// An upper bound on the size of an array element in an ioctl.
const MAX_UNIT: u64 = 4096;
const LENGTH_WORDS: [&str; 5] = ["len", "size", "count", "num", "nr"];

/// One call's use of the buffer.
pub struct Sample<'a> {
    pub call: &'a Call,
    /// The addresses of the structs that lead to the buffer, outermost first.
    pub scopes: &'a [u64],
    pub extent: u64,
}

pub struct Length {
    pub scope: usize,
    pub field: Field,
    /// The length in bytes is the field's value times this.
    pub unit: u64,
    /// The field matched several different lengths, so the match is not a coincidence.
    pub is_proven: bool,
    /// The driver used the whole length in every call.
    is_exact: bool,
}

pub fn value(bytes: &[u8]) -> u64 {
    bytes
        .iter()
        .rev()
        .fold(0, |value, &byte| value << 8 | u64::from(byte))
}

/// Returns the field that best explains the samples' lengths. `scopes` has the fields of the
/// structs that lead to the buffer.
pub fn find(samples: &[Sample], scopes: &[&[Field]], is_read: bool) -> Option<Length> {
    let fields = scopes
        .iter()
        .enumerate()
        .flat_map(|(scope, fields)| fields.iter().map(move |field| (scope, field)));
    let fits = fields.filter(|(_, field)| field.class == Class::Integer);
    let fits = fits.filter_map(|(scope, field)| fit(samples, scope, field, is_read));
    // Prefer an exact and proven fit, then a name such as `len`, then the last of `scopes`. If
    // that leaves several, `max_by_key` takes the last field.
    fits.max_by_key(|it| {
        (
            it.is_exact,
            it.is_proven,
            is_named_like_length(&it.field),
            it.scope,
            u64::MAX - it.unit,
            it.field.size == 4,
            it.field.size,
        )
    })
}

fn is_named_like_length(field: &Field) -> bool {
    let name = field.path.rsplit('.').next().unwrap_or_default();
    let name = name.to_lowercase();
    LENGTH_WORDS.iter().any(|word| name.contains(word)) || name.starts_with('n')
}

/// Tests whether `field` explains the samples' lengths.
fn fit(samples: &[Sample], scope: usize, field: &Field, is_read: bool) -> Option<Length> {
    let counts = samples.iter().map(|sample| {
        let address = sample.scopes[scope].saturating_add(field.offset.into());
        let given = value(&sample.call.bytes_before(address, field.size));
        // In the count-then-fill pattern, the driver overwrites the field with the count that it
        // used.
        let used = given.min(value(&sample.call.bytes_after(address, field.size)));
        (given, used, sample.extent)
    });
    let counts: Vec<_> = counts.collect();
    let &(given, used, extent) = counts.first()?;
    let is_unit = |unit: &u64| {
        let fills = |count: u64, extent| count.checked_mul(*unit) == Some(extent);
        (1..=MAX_UNIT).contains(unit)
            && counts
                .iter()
                .all(|&(given, used, extent)| fills(given, extent) || fills(used, extent))
    };
    let exact = [used, given]
        .into_iter()
        .filter_map(|count| extent.checked_div(count))
        .find(is_unit);
    let is_proven = !counts.iter().map(|it| it.2).all_equal();
    let is_room = !is_read && is_named_like_length(field) && counts.iter().all(|it| it.2 <= it.0);
    let unit = match exact {
        // A field that is always 1 fits any constant length, so require more evidence.
        Some(unit) if is_proven || is_named_like_length(field) || (given > 1 && unit == 1) => unit,
        _ if is_room => 1,
        _ => return None,
    };
    let is_exact = exact == Some(unit);
    Some(Length {
        scope,
        field: field.clone(),
        unit,
        is_proven: is_proven && is_exact,
        is_exact,
    })
}
