/* SPDX-License-Identifier: GPL-2.0 */
/* The state of a forwarded network interface, shared by the files of devfile_net.ko. */
#ifndef _DEVFILE_NET_H
#define _DEVFILE_NET_H

#include <linux/netdevice.h>

#include "../fops/async_io.h"
#include "../sysfs/shim.h"

/* A batch has room for four frames of the largest size that segmentation offload makes. */
#define DEVFILE_NET_BATCH	(4 * DEVFILE_NET_MESSAGE)
#define DEVFILE_NET_MESSAGE	(sizeof(struct virtio_devfile_batched) + VIRTIO_DEVFILE_MAX_BATCHED)

/**
 * struct devfile_direction - one direction; a single call in flight keeps frames in order
 * @napi: is scheduled when that call ends
 * @remote: the batch that the back end has
 * @local: the batch that the guest is delivering or filling
 * @len: the bytes in @local
 * @result: the call's result, once @ended is set
 * @ended: the call has ended; set with release semantics, in any context
 */
struct devfile_direction {
	struct napi_struct *napi;
	struct devfile_aio *remote;
	struct devfile_aio *local;
	u32 len;
	s64 result;
	bool ended;
};

/**
 * struct devfile_net - a forwarded tap
 * @identity: the node
 * @netdev: holds this structure
 * @task: keeps the real file open while the interface is up; protected by the RTNL
 * @failed: completed when a read of the real file fails
 * @handle: the real file's handle
 * @napi: serves both directions
 * @rx: used only by @napi
 * @delivered: how many bytes of @rx's local batch have been delivered
 * @tx: protected by the transmit queue's lock
 * @sending: the bytes of frames and headers in @tx's remote batch, or 0; protected as @tx is
 * @filled: the same for @tx's local batch
 */
struct devfile_net {
	struct devfile_identity *identity;
	struct net_device *netdev;
	struct task_struct *task;
	struct completion failed;
	u32 handle;
	struct napi_struct napi;
	struct devfile_direction rx;
	u32 delivered;
	struct devfile_direction tx;
	u32 sending;
	u32 filled;
};

/* net_frames.c */
int devfile_net_start(struct devfile_net *net, u32 handle);
void devfile_net_stop(struct devfile_net *net);
int devfile_net_poll(struct napi_struct *napi, int budget);
netdev_tx_t devfile_net_xmit(struct sk_buff *skb, struct net_device *netdev);

#endif /* _DEVFILE_NET_H */
