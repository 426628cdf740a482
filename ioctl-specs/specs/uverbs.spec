# SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
# RDMA verbs on rxe: drivers/infiniband/core/uverbs_{main,cmd,ioctl}.c and sw/rxe/rxe_verbs.c.
spec uverbs
shim uverbs
include "rdma_uapi.h"

match subsystem infiniband_verbs
host_only "registered memory cannot be bounced"
attribute ibdev, abi_version, infiniband[ibdev]/node_guid, infiniband[ibdev]/sys_image_guid
attribute infiniband[ibdev]/ports/1/state

# The rings are mapped. Only the event files can be read, but they share this spec's state model,
# whose `on read` line needs `allow read`.
allow mmap, read

# A command must have its exact length, so a driver finds no private data beyond what is named here.
commands struct ib_uverbs_cmd_hdr

# The core fills the whole length that the header gives for the response. rxe's part of a response
# holds only numbers.
rules plain_response { response: out bytes[out_words * 4] }
rules extended_response {
    refuse EINVAL "rxe takes no private data here" if provider_in_words
    response: out bytes[(out_words + provider_out_words) * 8]
}

# The device. Every other command, and mmap, needs the context that GET_CONTEXT creates.
command IB_USER_VERBS_CMD_GET_CONTEXT: struct ib_uverbs_get_context {
    escape uverbs_rxe
    refuse EINVAL "not rxe's response" if out_words != sizeof(struct ib_uverbs_get_context_resp) / 4
    response: inout struct ib_uverbs_get_context_resp {
        async_fd: fd out uverbs_events
        driver_data: opaque
    }
}
command IB_USER_VERBS_CMD_QUERY_DEVICE: struct ib_uverbs_query_device { use plain_response }
command IB_USER_VERBS_CMD_QUERY_PORT: struct ib_uverbs_query_port { use plain_response }
command IB_USER_VERBS_EX_QUERY_DEVICE:
    struct ib_uverbs_ex_cmd_hdr + struct ib_uverbs_ex_query_device any_size { use extended_response }

# This ioctl is allowed only for reading GIDs. No command reads them, and a copy in the guest's
# sysfs would go stale as the host's addresses change. When another method is refused, rdma-core
# falls back to writing a command.
ioctl RDMA_VERBS_IOCTL: inout struct uverbs_gid_query misdeclared {
    let is_table = hdr.method_id == UVERBS_METHOD_QUERY_GID_TABLE
    refuse EPROTONOSUPPORT "only commands are checked" if hdr.object_id != UVERBS_OBJECT_DEVICE ||
        !(is_table || hdr.method_id == UVERBS_METHOD_QUERY_GID_ENTRY)
    refuse EINVAL "more attributes than the method has" if hdr.num_attrs > 4
    hdr.attrs: opaque
    each attrs {
        if position() >= hdr.num_attrs {
        } else if attr_id == UVERBS_ATTR_QUERY_GID_ENTRY_RESP_ENTRY && !is_table ||
            attr_id in (UVERBS_ATTR_QUERY_GID_TABLE_RESP_ENTRIES,
                UVERBS_ATTR_QUERY_GID_TABLE_RESP_NUM_ENTRIES) && is_table {
            data: inout bytes[len]
        } else {
            refuse EINVAL "not an input that is passed by value" if
                attr_id > UVERBS_ATTR_QUERY_GID_ENTRY_FLAGS || len > 8
        }
    }
}

# Memory. `hca_va` is the address that the peer uses for a region, and the driver never follows it.
command IB_USER_VERBS_CMD_ALLOC_PD: struct ib_uverbs_alloc_pd { use plain_response }
command IB_USER_VERBS_CMD_DEALLOC_PD: struct ib_uverbs_dealloc_pd
command IB_USER_VERBS_CMD_REG_MR: struct ib_uverbs_reg_mr {
    refuse EOPNOTSUPP "paging on demand would follow the daemon's address space" if
        access_flags & UVERBS_ACCESS_UNCHECKED
    refuse EINVAL "not rxe's response" if out_words != sizeof(struct ib_uverbs_reg_mr_resp) / 4
    response: out struct ib_uverbs_reg_mr_resp { driver_data: opaque }
    if access_flags & UVERBS_ACCESS_WRITES {
        start: inout bytes[length] pinned
    } else {
        start: in bytes[length] pinned
    }
} after {
    each response { keep as (0, mr_handle) }
}
command IB_USER_VERBS_CMD_DEREG_MR: struct ib_uverbs_dereg_mr after { forget (0, mr_handle) }
command IB_USER_VERBS_CMD_REREG_MR:
    refuse EOPNOTSUPP "could make memory writable that was pinned for reading"
command IB_USER_VERBS_CMD_ALLOC_MW: struct ib_uverbs_alloc_mw { use plain_response }
command IB_USER_VERBS_CMD_DEALLOC_MW: struct ib_uverbs_dealloc_mw

# Completion queues. Here and below, user_handle is only handed back in events.
command IB_USER_VERBS_CMD_CREATE_COMP_CHANNEL: struct ib_uverbs_create_comp_channel {
    refuse EINVAL "another response" if out_words != sizeof(struct ib_uverbs_create_comp_channel_resp) / 4
    response: inout struct ib_uverbs_create_comp_channel_resp { fd: fd out uverbs_events }
}
command IB_USER_VERBS_CMD_CREATE_CQ: struct ib_uverbs_create_cq {
    use plain_response
    comp_channel: fd in
}
command IB_USER_VERBS_EX_CREATE_CQ: struct ib_uverbs_ex_cmd_hdr + struct ib_uverbs_ex_create_cq any_size {
    use extended_response
    comp_channel: fd in
}
command IB_USER_VERBS_CMD_RESIZE_CQ: struct ib_uverbs_resize_cq { use plain_response }
command IB_USER_VERBS_CMD_REQ_NOTIFY_CQ: struct ib_uverbs_req_notify_cq
command IB_USER_VERBS_CMD_DESTROY_CQ: struct ib_uverbs_destroy_cq { use plain_response }

# Queue pairs
command IB_USER_VERBS_CMD_CREATE_QP: struct ib_uverbs_create_qp { use plain_response }
command IB_USER_VERBS_EX_CREATE_QP:
    struct ib_uverbs_ex_cmd_hdr + struct ib_uverbs_ex_create_qp any_size { use extended_response }
command IB_USER_VERBS_CMD_QUERY_QP: struct ib_uverbs_query_qp { use plain_response }
command IB_USER_VERBS_CMD_MODIFY_QP: struct ib_uverbs_modify_qp
command IB_USER_VERBS_EX_MODIFY_QP: struct ib_uverbs_ex_cmd_hdr + struct ib_uverbs_ex_modify_qp any_size {
    use extended_response
    base.driver_data: opaque
}
command IB_USER_VERBS_CMD_DESTROY_QP: struct ib_uverbs_destroy_qp { use plain_response }
command IB_USER_VERBS_CMD_CREATE_AH: struct ib_uverbs_create_ah { use plain_response }
command IB_USER_VERBS_CMD_DESTROY_AH: struct ib_uverbs_destroy_ah
command IB_USER_VERBS_CMD_ATTACH_MCAST: struct ib_uverbs_attach_mcast
command IB_USER_VERBS_CMD_DETACH_MCAST: struct ib_uverbs_detach_mcast

# rxe uses POST_SEND only as a doorbell. The work requests are in the ring, and the command's exact
# length leaves no room for any.
command IB_USER_VERBS_CMD_POST_SEND: struct ib_uverbs_post_send { use plain_response }
command IB_USER_VERBS_CMD_POLL_CQ, IB_USER_VERBS_CMD_POST_RECV, IB_USER_VERBS_CMD_POST_SRQ_RECV:
    refuse EOPNOTSUPP "the caller has the ring"

# Shared receive queues. After a resize, the ring's new mmap offset comes back through a pointer in
# rxe's private data.
command IB_USER_VERBS_CMD_CREATE_SRQ: struct ib_uverbs_create_srq { use plain_response }
command IB_USER_VERBS_CMD_CREATE_XSRQ: struct ib_uverbs_create_xsrq { use plain_response }
command IB_USER_VERBS_CMD_MODIFY_SRQ: struct ib_uverbs_modify_srq + struct rxe_modify_srq_cmd {
    mmap_info_addr: inout struct mminfo
}
command IB_USER_VERBS_CMD_QUERY_SRQ: struct ib_uverbs_query_srq { use plain_response }
command IB_USER_VERBS_CMD_DESTROY_SRQ: struct ib_uverbs_destroy_srq { use plain_response }

command IB_USER_VERBS_CMD_OPEN_XRCD, IB_USER_VERBS_CMD_CLOSE_XRCD, IB_USER_VERBS_CMD_OPEN_QP:
    refuse EOPNOTSUPP "rxe has no XRC"

# Each handle belongs to one open file, so guests cannot reach each other's.
sharing concurrent
on read: waits
