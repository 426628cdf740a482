/* SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause */
/* Constants and structs that the kernel's RDMA headers leave to their users to define. */
#include <stddef.h>
#include <rdma/ib_user_ioctl_cmds.h>
#include <rdma/ib_user_ioctl_verbs.h>
#include <rdma/ib_user_verbs.h>
#include <rdma/rdma_user_cm.h>
#include <rdma/rdma_user_ioctl_cmds.h>
#include <rdma/rdma_user_rxe.h>

#define UVERBS_EXTENDED(name)		(IB_USER_VERBS_CMD_FLAG_EXTENDED | IB_USER_VERBS_EX_CMD_##name)
#define IB_USER_VERBS_EX_QUERY_DEVICE	UVERBS_EXTENDED(QUERY_DEVICE)
#define IB_USER_VERBS_EX_CREATE_CQ	UVERBS_EXTENDED(CREATE_CQ)
#define IB_USER_VERBS_EX_CREATE_QP	UVERBS_EXTENDED(CREATE_QP)
#define IB_USER_VERBS_EX_MODIFY_QP	UVERBS_EXTENDED(MODIFY_QP)

/* As ib_access_writable(). */
#define UVERBS_ACCESS_WRITES \
	(IB_UVERBS_ACCESS_LOCAL_WRITE | IB_UVERBS_ACCESS_REMOTE_WRITE | \
	 IB_UVERBS_ACCESS_REMOTE_ATOMIC | IB_UVERBS_ACCESS_MW_BIND)

/* Unknown flags are refused, because one may change what an address means, as ON_DEMAND does. */
#define UVERBS_ACCESS_UNCHECKED \
	(~(__u32)(UVERBS_ACCESS_WRITES | IB_UVERBS_ACCESS_REMOTE_READ | \
		  IB_UVERBS_ACCESS_ZERO_BASED | IB_UVERBS_ACCESS_HUGETLB | \
		  IB_UVERBS_ACCESS_RELAXED_ORDERING))

/* Both methods that read the table of GIDs have four attributes. */
struct uverbs_gid_query {
	struct ib_uverbs_ioctl_hdr hdr;
	struct ib_uverbs_attr attrs[4];
};

/* The offset of the device's index in each response, in 32-bit words. */
#define UCMA_ROUTE_INDEX	(offsetof(struct rdma_ucm_query_route_resp, ibdev_index) / 4)
#define UCMA_ADDR_INDEX		(offsetof(struct rdma_ucm_query_addr_resp, ibdev_index) / 4)
