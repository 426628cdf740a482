# SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
# The RDMA connection manager: drivers/infiniband/core/ucma.c.
spec rdma_cm
shim rdma_cm
include "rdma_uapi.h"

match subsystem misc name rdma_cm
host_only "its connections need registered memory, which cannot be bounced"

# Most handlers read their whole struct, however few bytes were written. The driver never follows a
# `uid`, and only hands it back.
commands struct rdma_ucm_cmd_hdr

command RDMA_USER_CM_CMD_CREATE_ID: struct rdma_ucm_create_id {
    response: out struct rdma_ucm_create_id_resp
}
command RDMA_USER_CM_CMD_DESTROY_ID, RDMA_USER_CM_CMD_LEAVE_MCAST: struct rdma_ucm_destroy_id {
    response: out struct rdma_ucm_destroy_id_resp
}
command RDMA_USER_CM_CMD_MIGRATE_ID: struct rdma_ucm_migrate_id {
    response: out struct rdma_ucm_migrate_resp
    fd: fd in
}
command RDMA_USER_CM_CMD_SET_OPTION: struct rdma_ucm_set_option { optval: in bytes[optlen] }
command RDMA_USER_CM_CMD_GET_OPTION: refuse ENOSYS "not in Linux"
command RDMA_USER_CM_CMD_GET_EVENT: struct rdma_ucm_get_event { response: inout bytes[out] }

# Addresses, which belong to the daemon's network namespace. The pointer in a socket address is
# there only for alignment.
command RDMA_USER_CM_CMD_BIND_IP: struct rdma_ucm_bind_ip { response: in bytes[0] }
command RDMA_USER_CM_CMD_BIND: struct rdma_ucm_bind { addr: opaque }
command RDMA_USER_CM_CMD_RESOLVE_IP: struct rdma_ucm_resolve_ip
command RDMA_USER_CM_CMD_RESOLVE_ADDR: struct rdma_ucm_resolve_addr {
    src_addr: opaque
    dst_addr: opaque
}
command RDMA_USER_CM_CMD_RESOLVE_ROUTE: struct rdma_ucm_resolve_route

# These responses name the device by its index, which differs in the guest.
rules words {
    refuse EINVAL "no response has this size" if out & 3
    response: inout __u32[out / 4]
}
command RDMA_USER_CM_CMD_QUERY_ROUTE: struct rdma_ucm_query { use words } after {
    each response { if position() == UCMA_ROUTE_INDEX { self: number } }
}
command RDMA_USER_CM_CMD_QUERY: struct rdma_ucm_query { use words } after {
    if option in (RDMA_USER_CM_QUERY_ADDR, RDMA_USER_CM_QUERY_GID) {
        each response { if position() == UCMA_ADDR_INDEX { self: number } }
    }
}

# Connections. CONNECT and ACCEPT read only as much of their struct as the header announces.
command RDMA_USER_CM_CMD_CONNECT: struct rdma_ucm_connect any_size
command RDMA_USER_CM_CMD_ACCEPT: struct rdma_ucm_accept any_size
command RDMA_USER_CM_CMD_LISTEN: struct rdma_ucm_listen
command RDMA_USER_CM_CMD_REJECT: struct rdma_ucm_reject
command RDMA_USER_CM_CMD_DISCONNECT: struct rdma_ucm_disconnect
command RDMA_USER_CM_CMD_NOTIFY: struct rdma_ucm_notify
command RDMA_USER_CM_CMD_INIT_QP_ATTR: struct rdma_ucm_init_qp_attr {
    response: out struct ib_uverbs_qp_attr
}
command RDMA_USER_CM_CMD_JOIN_IP_MCAST: struct rdma_ucm_join_ip_mcast {
    response: out struct rdma_ucm_create_id_resp
}
command RDMA_USER_CM_CMD_JOIN_MCAST: struct rdma_ucm_join_mcast {
    response: out struct rdma_ucm_create_id_resp
    addr: opaque
}

# Each id belongs to one open file, so guests cannot reach each other's.
sharing concurrent
on RDMA_USER_CM_CMD_GET_EVENT: waits
