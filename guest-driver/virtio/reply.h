/* SPDX-License-Identifier: GPL-2.0 */
/* Checks the back end's replies and events, which the guest does not trust. */
#ifndef _DEVFILE_REPLY_H
#define _DEVFILE_REPLY_H

#include <linux/virtio_devfile.h>

struct devfile_call;

/* Bounds the memory that one call pins or bounces. */
#define DEVFILE_MAX_TRANSFER	SZ_8M
/* Limits spinning, because a caller spins with preemption off. */
#define DEVFILE_MAX_SPIN_US	1000

/**
 * struct devfile_params - the parameters that HELLO has negotiated
 * @features: the features in use
 * @calls: the most calls in flight on the request queues
 * @control_calls: the most calls in flight on the control queue
 * @max_transfer: the most bytes of data in one call
 * @notify: VIRTIO_DEVFILE_NOTIFY_*
 * @spin_us: the longest that a caller spins
 */
struct devfile_params {
	u64 features;
	u32 calls;
	u32 control_calls;
	u32 max_transfer;
	u32 notify;
	u32 spin_us;
};

s64 devfile_call_result(const struct devfile_call *call, s64 max);
size_t devfile_call_results_len(const struct devfile_call *call);

int devfile_reply_hello(const struct devfile_call *call, struct devfile_params *params);
int devfile_reply_nodes(const struct devfile_call *call);
int devfile_reply_order(const struct devfile_call *call, size_t nr_pages);
s64 devfile_reply_size(const struct devfile_call *call, s64 result);
s64 devfile_reply_transfer(const struct devfile_call *call);
bool devfile_event_is_valid(const struct virtio_devfile_event *event, u32 len);

#endif /* _DEVFILE_REPLY_H */
