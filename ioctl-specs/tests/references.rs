// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Descriptors, kept memory and `after` blocks. The spec is `data/constructs.spec`.

mod common;

use common::*;
use devfile_spec::Spec;
use devfile_table::format::{CACHE_UC, CACHE_WB, CACHE_WC, Escape, TimeFormat};
use devfile_table::{Action, Call, DIR_OUT, Reference, Target};
use libc::{E2BIG, EBADF, EFAULT, ENXIO};

fn share(sent: &[u8]) -> Walk {
    walk(&CONSTRUCTS, "T_SHARE", &[sent.to_vec()])
}

/// The actions for a `T_RETURN` with room for two parts in group 3.
fn returned(header: &[u32], parts: &[u8]) -> Result<Vec<Action>, i32> {
    let sent = [words(&[3, 2, 1, 0])];
    actions(
        &CONSTRUCTS,
        "T_RETURN",
        &sent,
        &[words(header), parts.to_vec()],
    )
}

fn recall_part(part: u32) -> Action {
    recall(1, 16 * part, 8, key(3, part.into(), 0))
}

fn sync(part: u64, len: u64) -> Action {
    Action::Sync {
        key: key(3, part, 0),
        len,
    }
}

#[test]
fn a_compiled_file_has_the_sysfs_paths_and_kinds() {
    let spec = Spec::from_bytes(&CONSTRUCTS.to_bytes()).unwrap();
    assert_eq!(spec.attributes(), ["name", "device/id/vendor"]);
    assert_eq!(spec.related(), ["device/t*"]);
    assert_eq!(spec.table().kinds().collect::<Vec<_>>(), ["stream"]);
}

#[test]
fn a_compiled_file_cannot_lead_out_of_the_nodes_directory() {
    let mut file = CONSTRUCTS.to_bytes();
    let at = file
        .windows(9)
        .position(|text| text == b"device/id")
        .unwrap();
    file[at..][..6].copy_from_slice(b"../abc");
    assert!(Spec::from_bytes(&file).is_err());
}

#[test]
fn descriptors_come_with_their_sign_key_and_kind() {
    let reference = |slot, value, key, target| Reference {
        parent: 0,
        slot,
        value,
        key,
        target,
    };
    assert_eq!(
        share(&words(&[9, u32::MAX, 5])).references,
        [
            reference(0, 9, Some(key(5, 0, 0)), Target::DescriptorIn),
            reference(4, u64::MAX, None, Target::DescriptorOut { kind: 0 }),
        ]
    );
    assert_eq!(share(&words(&[u32::MAX - 6, 0, 5])).result, errno(EBADF));
}

#[test]
fn a_large_part_of_a_key_stays_in_its_place() {
    let found = share(&words(&[9, 0, u32::MAX])).references[0].key;
    assert_eq!(found, Some(key(0x7fff, 0, 0)));
}

#[test]
fn a_descriptor_is_valid_as_a_whole_or_not_at_all() {
    assert_eq!(share(&[0; 4]).references.len(), 1);
    assert_eq!(share(&[0; 6]).result, errno(EFAULT));
}

#[test]
fn a_call_has_at_most_64_references() {
    let many = |count: u32| {
        let call = call(with_size(number(&CONSTRUCTS, "T_MANY"), 4 * count));
        walk_call(CONSTRUCTS.table(), &call, &[vec![0; 400]]).result
    };
    assert_eq!([64, 65].map(many), [Ok(1), errno(E2BIG)]);
}

#[test]
fn kept_memory_is_not_fetched_and_counts_against_no_transfer() {
    let parts = words(&[0, 0, 0, 0, 0x5000, 1, 1 << 30, 0]);
    let walk = walk(&CONSTRUCTS, "T_LEND", &[words(&[3, 2, 1, 0]), parts]);
    let second = Reference {
        parent: 1,
        slot: 16,
        value: 0x1_0000_5000,
        key: Some(key(3, 1, 0)),
        target: Target::Kept {
            len: 1 << 30,
            dir: DIR_OUT,
        },
    };
    assert_eq!((walk.buffers.len(), walk.references.len()), (2, 2));
    assert_eq!(walk.references[1], second);
}

#[test]
fn results_steer_the_actions() {
    let parts = words(&[0, 0, 0, 10, 0, 0, 0, 20]);
    assert_eq!(
        returned(&[3, 1, 0, 0], &parts),
        Ok(vec![recall_part(0), sync(0, 10)])
    );
}

#[test]
fn no_result_leads_past_what_came_back() {
    let parts = words(&[0, 0, 0, 10, 0, 0, 0, 20]);
    assert_eq!(
        returned(&[3, u32::MAX, 0, 0], &parts),
        Ok(vec![
            recall_part(0),
            sync(0, 10),
            recall_part(1),
            sync(1, 20)
        ])
    );
    assert_eq!(returned(&[3, 2], &parts), Ok(vec![]));
    assert_eq!(returned(&[3, 2, 0, 0], &parts[..20]), Err(EFAULT));
}

#[test]
fn forget_covers_all_keys_that_begin_alike() {
    let forget = |release: [u32; 3]| {
        let sent = [words(&release)];
        actions(&CONSTRUCTS, "T_RELEASE", &sent, &sent).unwrap()
    };
    let range = |key, next: u64| {
        [Action::Forget {
            key,
            last_key: next - 1,
        }]
    };
    assert_eq!(forget([3, 0, 0]), range(key(3, 0, 0), key(4, 0, 0)));
    assert_eq!(forget([3, 5, 6]), range(key(3, 5, 0), key(3, 7, 0)));
}

#[test]
fn a_fields_type_gives_the_format_of_its_time() {
    let expected = vec![
        time(0, TimeFormat::Timeval, 0),
        time(16, TimeFormat::Timespec, 1),
        time(32, TimeFormat::Nanoseconds, 7),
        recall(0, 40, 8, 1 << 63),
    ];
    assert_eq!(
        actions(&CONSTRUCTS, "T_STAMPS", &[], &[vec![0; 48]]),
        Ok(expected)
    );
}

#[test]
fn a_variable_carries_a_value_to_later_records() {
    let table = CONSTRUCTS.table();
    let call = Call {
        arg: 7,
        ..call(number(&CONSTRUCTS, "T_CLOCK"))
    };
    let variables = walk_after(table, &call, &walk_call(table, &call, &[]), [0; 4], &[]).variables;
    let read = |stamped| walk_read(table, variables, words(&[stamped, 0, 0, 0])).actions;
    let time = time(8, TimeFormat::Nanoseconds, 7);
    assert_eq!(
        (table.record_size(), read(0), read(1)),
        (16, vec![], vec![time])
    );
}

#[test]
fn a_variable_carries_a_length_to_later_calls() {
    let table = CONSTRUCTS.table();
    let set = Call {
        arg: 6,
        ..call(number(&CONSTRUCTS, "T_FRAME_SIZE"))
    };
    let variables = walk_after(table, &set, &walk_call(table, &set, &[]), [0; 4], &[]).variables;
    let frames = call(number(&CONSTRUCTS, "T_FRAMES"));
    let walk = walk_with(table, &frames, variables, |_| words(&[1, 0, 5, 0]));
    assert_eq!(walk.buffers[1].len, 30);
}

#[test]
fn numbers_and_split_times_are_translated() {
    let card = [vec![0; 12]];
    let expected = vec![
        Action::Renumber {
            buffer: 0,
            offset: 0,
        },
        time(4, TimeFormat::Timeval32, 1),
    ];
    assert_eq!(actions(&CONSTRUCTS, "T_CARD", &card, &card), Ok(expected));
    assert_eq!(
        walk(&CONSTRUCTS, "T_CARD", &[vec![0; 2]]).result,
        errno(EFAULT)
    );
}

#[test]
fn an_escape_reaches_the_engine() {
    let escapes = walk(&CONSTRUCTS, "T_CHECKED", &[]).escapes;
    assert_eq!(escapes, [Some(Escape::DrmProperties)]);
}

#[test]
fn a_mapping_is_judged_by_its_offset() {
    let check = |offset| CONSTRUCTS.table().check_mmap(offset);
    assert_eq!([0x7fff_f000, 0x8000_0000].map(check), [Ok(()), Err(ENXIO)]);
    assert_eq!(shipped("mem").table().check_mmap(0x8000_0000), Ok(()));
}

#[test]
fn the_first_cache_line_that_holds_counts() {
    let cache = |offset| CONSTRUCTS.table().cache_type(offset);
    assert_eq!(
        [0, 0x1000, 0x2000].map(cache),
        [CACHE_WB, CACHE_UC, CACHE_WC]
    );
    assert_eq!(shipped("mem").table().cache_type(0), CACHE_WB);
}

#[test]
fn only_the_named_ioctls_are_sync_points_also_under_a_policy() {
    let spec = shipped("sg");
    let read_only = spec.restrict(0, 13, |name| !spec.is_query(name)).unwrap();
    for table in [spec.table(), read_only.table()] {
        let ioctls = table.entries().iter().zip(spec.ioctl_names());
        let syncs = ioctls.filter(|(entry, _)| table.is_sync_point(entry.first.get()));
        assert_eq!(Vec::from_iter(syncs.map(|(_, name)| name)), ["SG_IO"]);
    }
}
