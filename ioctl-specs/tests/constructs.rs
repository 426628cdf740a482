// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! What each construct of the language does in a walk. The spec is `data/constructs.spec`.

mod common;

use common::*;
use devfile_table::{
    COMMANDS, COMPAT_DATA, Call, DIR_IN as IN, DIR_OUT as OUT, MMAP, READ, Refusal, SAME_THREAD,
};
use libc::{E2BIG, EBUSY, EDOM, EFAULT, EINVAL, ENOMEM, ENOSYS, EPERM, ERANGE};

const INOUT: u32 = IN | OUT;

fn run(name: &str, contents: &[&[u32]]) -> Walk {
    let contents: Vec<_> = contents.iter().map(|buffer| words(buffer)).collect();
    walk(&CONSTRUCTS, name, &contents)
}

fn run_call(name: &str, change: impl FnOnce(&mut Call), contents: &[Vec<u8>]) -> Walk {
    let mut call = call(number(&CONSTRUCTS, name));
    change(&mut call);
    walk_call(CONSTRUCTS.table(), &call, contents)
}

fn run_sized(name: &str, size: u32, contents: &[u32]) -> Walk {
    let resize = |call: &mut Call| call.cmd = with_size(call.cmd, size);
    run_call(name, resize, &[words(contents)])
}

/// The length that `T_CALCULATE` gives its second buffer.
fn calculate(op: u8, a: u64, b: u64, small: i8) -> Result<u32, Refusal> {
    let tail = [small.cast_unsigned(), op, 0, 0, 0, 0, 0, 0];
    let operands = [a.to_le_bytes(), b.to_le_bytes(), tail, [1; 8]].concat();
    walk(&CONSTRUCTS, "T_CALCULATE", &[operands])
        .shape()
        .map(|shape| shape[1].0)
}

#[test]
fn declarations_reach_the_table() {
    let table = CONSTRUCTS.table();
    assert_eq!((table.name(), table.shim()), ("constructs", "test-shim"));
    assert_eq!(
        table.flags(),
        READ | MMAP | COMPAT_DATA | SAME_THREAD | COMMANDS
    );
}

#[test]
fn a_node_must_fit_all_of_one_match_line() {
    assert!(CONSTRUCTS.matches("misc", "t0", 10, 0));
    assert!(CONSTRUCTS.matches("", "other", 241, 5));
    assert!(!CONSTRUCTS.matches("misc", "tun", 10, 0));
    assert!(!CONSTRUCTS.matches("tty", "t0", 240, 2));
}

#[test]
fn the_spec_overrules_the_number() {
    assert_eq!(run("T_PLAIN", &[]).shape(), Ok(vec![(16, OUT)]));
    assert_eq!(run("T_WRONG", &[]).shape(), Ok(vec![(16, OUT)]));
}

#[test]
fn only_a_value_goes_on_the_wire() {
    let wire = |name, arg| run_call(name, |call| call.arg = arg, &[]).result;
    assert_eq!(wire("T_VALUE", 3), Ok(3));
    assert_eq!(wire("T_VALUE", 4), errno(ERANGE));
    assert_eq!(wire("T_NOTHING", 3), Ok(0));
    assert_eq!(wire("T_PLAIN", 3), Ok(1));
    assert_eq!(wire("T_PLAIN", 0), Ok(0));
}

#[test]
fn a_null_argument_is_still_a_buffer() {
    let walk = run_call("T_TRANSFER", |call| call.arg = 0, &[]);
    assert_eq!(walk.shape(), Ok(vec![(16, IN)]));
}

#[test]
fn the_length_comes_from_the_number_and_the_result_bounds_what_is_written() {
    let buffer = run_sized("T_NAME", 20, &[]).buffers[0];
    assert_eq!(buffer.len, 20);
    assert_eq!(
        [3, 0, 11, i64::MAX, -2].map(|result| buffer.written(result)),
        [6, 0, 20, 20, 0]
    );
}

#[test]
fn a_failure_writes_only_what_is_marked_always() {
    let walk = run("T_FILL", &[&[1, 0, 3, 0]]);
    assert_eq!(walk.shape(), Ok(vec![(16, INOUT), (12, INOUT)]));
    assert_eq!(
        [0, -28].map(|result| walk.buffers[0].written(result)),
        [16, 16]
    );
    assert_eq!(
        [0, -28].map(|result| walk.buffers[1].written(result)),
        [12, 0]
    );
    assert_eq!(run("T_COOKIE", &[]).buffers[0].written(0), 0);
}

#[test]
fn a_range_includes_both_ends_and_no_more() {
    let axis = |n| run_call("T_AXIS", |call| call.cmd += n, &[]).result;
    assert_eq!([0, 4, 5].map(axis), [Ok(1), Ok(1), Err(Refusal::Unknown)]);
    assert_eq!(run_sized("T_AXIS", 8, &[]).result, Err(Refusal::Unknown));
}

#[test]
fn a_refused_ioctl_fetches_nothing() {
    let walk = run("T_FORBIDDEN", &[]);
    assert_eq!((walk.result, walk.buffers.len()), (errno(EPERM), 0));
}

#[test]
fn an_optional_ioctl_is_there_only_if_the_headers_have_it() {
    let spec = compile("optional ioctl T_ABSENT, T_NOTHING: none").unwrap();
    assert_eq!(spec.ioctl_names(), ["T_NOTHING"]);
}

#[test]
fn each_element_of_an_array_chooses_its_direction() {
    let walk = run(
        "T_TRANSFER",
        &[
            &[0xa0, 0, 2, 0],
            &[5 << 16, 0, 0xb0, 0, 7 << 16 | 1, 0, 0xc0, 1],
        ],
    );
    assert_eq!(
        walk.shape(),
        Ok(vec![(16, IN), (32, IN), (5, IN), (7, OUT)])
    );
    let places: Vec<_> = walk
        .buffers
        .iter()
        .map(|b| (b.address, b.parent, b.slot))
        .collect();
    assert_eq!(
        places,
        [
            (0x7000, None, 0),
            (0xa0, Some(0), 0),
            (0xb0, Some(1), 8),
            (0x1_0000_00c0, Some(1), 24)
        ]
    );
}

#[test]
fn a_pointer_beyond_the_valid_bytes_is_skipped_and_one_across_their_end_faults() {
    let transfer = |messages| run("T_TRANSFER", &[&[1, 0, 1, 0], messages]).shape();
    assert_eq!(transfer(&[5 << 16, 0]), Ok(vec![(16, IN), (16, IN)]));
    assert_eq!(transfer(&[5 << 16, 0, 1]), errno(EFAULT));
}

#[test]
fn a_field_beyond_the_valid_bytes_is_zero() {
    assert_eq!(
        run("T_FILL", &[&[1, 0]]).shape(),
        Ok(vec![(16, INOUT), (0, INOUT)])
    );
}

#[test]
fn a_length_can_be_a_sum() {
    let values = run("T_SUM", &[&[3, 0, 1, 0, 1, 0], &[1, 2, 4]]);
    assert_eq!(values.shape(), Ok(vec![(24, IN), (12, IN), (56, IN)]));
    let gather = run(
        "T_GATHER",
        &[&[2, 0, 1, 0, 1, 0], &[5 << 16, 0, 1, 0, 7 << 16, 0, 1, 0]],
    );
    assert_eq!(gather.shape().unwrap().last(), Some(&(14, OUT)));
}

#[test]
fn a_tag_chooses_the_member_of_a_union() {
    let tagged = |kind, low, high| run("T_TAGGED", &[&[kind, 3, low, high]]).shape();
    assert_eq!(tagged(1, 9, 0), Ok(vec![(16, IN), (3, IN)]));
    assert_eq!(tagged(2, 0, 9), Ok(vec![(16, IN), (12, IN)]));
    assert_eq!(tagged(2, 0, 0), errno(ENOSYS));
    assert_eq!(tagged(u32::MAX, 1, 0), Ok(vec![(16, IN)]));
    assert_eq!(tagged(0, 1, 1), errno(EDOM));
    assert_eq!(tagged(3, 1, 0), errno(ENOSYS));
}

#[test]
fn inline_arrays_see_the_fields_around_them() {
    let mut grid = [1; 22];
    (grid[0], grid[2], grid[6]) = (10, 2, 3);
    let walk = run("T_GRID", &[&grid]);
    let found: Vec<_> = walk.buffers[1..].iter().map(|b| (b.slot, b.len)).collect();
    assert_eq!(found, [(16, 20), (32, 30), (64, 1)]);
}

#[test]
fn a_struct_may_be_shorter_or_longer_by_zeros() {
    let versioned = |size, contents| run_sized("T_VERSIONED", size, contents).shape();
    assert_eq!(versioned(8, &[3, 0]), Ok(vec![(8, INOUT)]));
    assert_eq!(versioned(16, &[3, 0, 1, 0]), Ok(vec![(16, INOUT), (3, IN)]));
    assert_eq!(
        versioned(20, &[3, 0, 1, 0, 0]),
        Ok(vec![(20, INOUT), (3, IN)])
    );
    assert_eq!(versioned(20, &[3, 0, 1, 0, 1 << 24]), errno(E2BIG));
}

#[test]
fn an_opaque_pointer_is_not_followed() {
    assert_eq!(
        run("T_COOKIE", &[&[9, 9, 0, 0]]).shape(),
        Ok(vec![(16, IN)])
    );
    assert_eq!(run("T_COOKIE", &[&[9, 9, 1, 0]]).shape(), errno(EBUSY));
}

#[test]
fn operators_calculate_with_their_precedence() {
    let results = [0, 1, 2, 3, 4, 5, 6, 7].map(|op| calculate(op, 100, 6, 0).unwrap());
    assert_eq!(results, [112, 94, 16, 6400, 1, 100, 1006, 4]);
    assert_eq!(calculate(5, 1, 6, 0), Ok(5));
    assert_eq!(
        calculate(7, 0, 0, -1),
        Ok(3),
        "`&&` stops before it divides by 0"
    );
}

#[test]
fn signed_fields_compare_by_their_sign() {
    let results = [-3, -2, 100, 101].map(|small| calculate(0, 1, 0, small));
    assert_eq!(results, [errno(EDOM), Ok(1), Ok(1), errno(EDOM)]);
}

#[test]
fn arithmetic_never_wraps() {
    let cases = [
        (0, u64::MAX, 1),
        (0, 0, 1 << 63),
        (1, 1, 2),
        (2, 1, 0),
        (3, 2, 63),
        (3, 0, 64),
        (4, 1, 64),
    ];
    assert_eq!(
        cases.map(|(op, a, b)| calculate(op, a, b, 0)),
        [errno(EINVAL); 7]
    );
    assert_eq!(calculate(0, 1 << 32, 0, 0), errno(ENOMEM));
    assert_eq!(calculate(8, 0, 0, -1), errno(ENOMEM));
}

#[test]
fn padded_lengths_are_limited_in_sum() {
    let fill = |max_bytes| {
        run_call(
            "T_FILL",
            |call| call.max_bytes = max_bytes,
            &[words(&[1, 0, 3, 0])],
        )
        .result
    };
    assert_eq!([32, 31].map(fill), [Ok(1), errno(ENOMEM)]);
}

#[test]
fn a_call_has_at_most_2048_buffers() {
    let transfer = |count| run("T_TRANSFER", &[&[1, 0, count, 0], &[0; 4 * 2047]]).result;
    assert_eq!([2046, 2047].map(transfer), [Ok(1), errno(E2BIG)]);
}

#[test]
fn only_layouts_that_are_the_same_for_32_bit_callers_need_no_conversion() {
    let cases = [
        ("struct t_aligned", true),
        ("struct t_packed", true),
        ("__u64[2]", true),
        ("struct t_padded", false),
        ("struct t_tail_padded", false),
        ("struct t_long", false),
        ("struct t_old_uid", false),
        ("struct t_bits", false),
        ("int no_compat", false),
        ("struct t_cookie { user_data: opaque }", false),
        ("struct t_fill { ids: in int }", false),
    ];
    let compat = cases.map(|(target, _)| {
        let spec = compile(&format!("ioctl T_PLAIN: in {target}")).unwrap();
        (target, allows_compat(&spec, "T_PLAIN"))
    });
    assert_eq!(compat, cases);
}
