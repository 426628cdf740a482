// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Commands and pinned memory, as the shipped specs for RDMA use them.

mod common;

use common::*;
use devfile_spec::Spec;
use devfile_table::format::Escape;
use devfile_table::{Action, Call, DIR_IN, DIR_OUT, Target};
use libc::{E2BIG, EINVAL, EOPNOTSUPP, EPROTONOSUPPORT};

/// Walks a command. `out` is the size of the response, for the command's header.
fn write(spec: &Spec, name: &str, out: u32, body: &[u32]) -> (Call, Walk) {
    let number = number(spec, name);
    let data = words(&[&[number, out << 16], body].concat());
    let call = call(with_size(number, data.len().try_into().unwrap()));
    let walk = walk_call(spec.table(), &call, &[data, vec![0; 64]]);
    (call, walk)
}

fn verb(name: &str, out_words: u32, body: &[u32]) -> Walk {
    let name = format!("IB_USER_VERBS_{name}");
    write(&shipped("uverbs"), &name, out_words, body).1
}

fn reg_mr(access: u32) -> [u32; 10] {
    [0x1000, 0, 0x2000, 0, 5000, 0, 0x2000, 0, 1, access]
}

#[test]
fn a_response_is_as_long_as_the_header_says() {
    let shape = verb("CMD_ALLOC_PD", 7, &[0x1000, 0]).shape();
    assert_eq!(shape, Ok(vec![(16, DIR_IN), (28, DIR_OUT)]));
    let shape = verb("EX_QUERY_DEVICE", 7, &[0x1000, 0, 2 << 16, 0, 0, 0]).shape();
    assert_eq!(shape, Ok(vec![(32, DIR_IN), (72, DIR_OUT)]));
}

#[test]
fn private_data_that_the_spec_does_not_name_is_refused() {
    let trailing = verb("CMD_ALLOC_PD", 1, &[0x1000, 0, 0, 0]);
    assert_eq!(trailing.result, errno(EINVAL));
    let announced = verb("EX_QUERY_DEVICE", 1, &[0x1000, 0, 1, 0, 0, 0, 0, 0]);
    assert_eq!(announced.result, errno(EINVAL));
    let newer = verb("EX_QUERY_DEVICE", 1, &[0x1000, 0, 0, 0, 0, 0, 1, 0]);
    assert_eq!(newer.result, errno(E2BIG));
}

#[test]
fn rxes_private_pointer_is_followed() {
    let walk = verb("CMD_MODIFY_SRQ", 0, &[1, 1, 8, 0, 0x3000, 0]);
    assert_eq!((walk.buffers[1].address, walk.buffers[1].len), (0x3000, 16));
}

#[test]
fn a_length_that_cuts_off_a_pointer_or_a_descriptor_is_refused() {
    assert_eq!(verb("EX_QUERY_DEVICE", 1, &[]).result, errno(EINVAL));
    let no_channel = verb("EX_CREATE_CQ", 1, &[0x1000, 0, 0, 0, 0, 0, 1, 0]);
    assert_eq!(no_channel.result, errno(EINVAL));
    let spec = shipped("rdma_cm");
    let (_, no_response) = write(&spec, "RDMA_USER_CM_CMD_CREATE_ID", 4, &[0, 0]);
    assert_eq!(no_response.result, errno(EINVAL));
}

#[test]
fn a_context_needs_rxe() {
    let walk = verb("CMD_GET_CONTEXT", 2, &[0x1000, 0]);
    assert_eq!(walk.result, Ok(1));
    assert_eq!(walk.escapes, [Some(Escape::UverbsRxe)]);
}

#[test]
fn memory_is_pinned_for_writing_if_any_access_writes() {
    for (access, dir) in [(0, 1), (4, 1), (1, 3), (2, 3), (8, 3), (16, 3)] {
        let reference = verb("CMD_REG_MR", 3, &reg_mr(access)).references[0];
        assert!(reference.is_pinned());
        assert_eq!(reference.target, Target::Kept { len: 5000, dir });
    }
    let on_demand = verb("CMD_REG_MR", 3, &reg_mr(64));
    assert_eq!(on_demand.result, errno(EOPNOTSUPP));
}

#[test]
fn registered_memory_is_kept_until_its_handle_goes() {
    let spec = shipped("uverbs");
    let actions = |name: &str, body: &[u32], response: &[u32]| {
        let (call, walk) = write(&spec, name, 3, body);
        let results = [walk.contents[0].clone(), words(response)];
        walk_after(spec.table(), &call, &walk, [0; 4], &results).actions
    };
    let (key, last_key) = (key(0, 5, 0), key(0, 5, 0xffff));
    assert_eq!(
        actions("IB_USER_VERBS_CMD_REG_MR", &reg_mr(1), &[5, 6, 7]),
        [Action::Adopt { key }]
    );
    assert_eq!(
        actions("IB_USER_VERBS_CMD_DEREG_MR", &[5], &[]),
        [Action::Forget { key, last_key }]
    );
}

#[test]
fn the_verbs_ioctl_only_reads_gids() {
    let spec = shipped("uverbs");
    let ioctl = |method: u32, id: u32, len: u32| {
        let header = [40, method | 1 << 16, 0, 0, 14, 0];
        let data = words(&[&header[..], &[id | len << 16, 0, 0x1000, 0]].concat());
        walk(&spec, "RDMA_VERBS_IOCTL", &[data]).shape()
    };
    let (invoke_write, gid_entry, both) = (0, 6, DIR_IN | DIR_OUT);
    assert_eq!(ioctl(gid_entry, 3, 32), Ok(vec![(88, both), (32, both)]));
    assert_eq!(ioctl(gid_entry, 0, 8), Ok(vec![(88, both)]));
    assert_eq!(ioctl(gid_entry, 0, 9), errno(EINVAL));
    assert_eq!(ioctl(gid_entry, 0x1001, 8), errno(EINVAL));
    assert_eq!(ioctl(invoke_write, 0, 8), errno(EPROTONOSUPPORT));
}
