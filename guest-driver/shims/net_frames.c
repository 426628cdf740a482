// SPDX-License-Identifier: GPL-2.0
/*
 * Moves frames in batches. They are copied in both directions, so the back end never has access
 * to an skb, and cannot change a frame after it has been checked.
 */
#include <linux/etherdevice.h>
#include <linux/virtio_net.h>

#include "net.h"
#include "net_batch.h"

/* Room for all the headers of most frames. */
#define DEVFILE_NET_LINEAR	256

static void devfile_direction_done(void *context, s64 result)
{
	/*
	 * In task context, disable and enable bottom halves, or the softirq would wait for the
	 * next interrupt.
	 */
	bool in_task = !in_hardirq() && !irqs_disabled();
	struct devfile_direction *dir = context;

	dir->result = result;
	/* Pairs with devfile_direction_has_ended(). */
	smp_store_release(&dir->ended, true);
	if (in_task)
		local_bh_disable();
	napi_schedule(dir->napi);
	if (in_task)
		local_bh_enable();
}

static bool devfile_direction_has_ended(struct devfile_direction *dir)
{
	/* Pairs with devfile_direction_done(). */
	if (!smp_load_acquire(&dir->ended))
		return false;
	dir->ended = false;
	return true;
}

/* Sends the local batch to the back end, and takes the one that the back end has finished with. */
static void devfile_direction_swap(struct devfile_net *net, struct devfile_direction *dir, u32 len)
{
	struct devfile_transfer transfer = {
		.handle = net->handle,
		.write = dir == &net->tx,
		.flags = VIRTIO_DEVFILE_TRANSFER_BATCH,
		.len = len,
	};

	swap(dir->local, dir->remote);
	devfile_aio_transfer(dir->remote, &transfer);
}

static bool devfile_net_has_room(const struct devfile_net *net)
{
	return net->tx.len + DEVFILE_NET_MESSAGE <= DEVFILE_NET_BATCH;
}

static void devfile_net_send(struct devfile_net *net)
{
	if (net->sending || !net->tx.len)
		return;
	net->sending = net->filled;
	devfile_direction_swap(net, &net->tx, net->tx.len);
	net->tx.len = 0;
	net->filled = 0;
}

static bool devfile_net_append(struct devfile_net *net, const struct sk_buff *skb)
{
	struct virtio_devfile_batched *head = devfile_aio_buffer(net->tx.local) + net->tx.len;
	struct virtio_net_hdr *offload = (void *)(head + 1);
	u32 len = sizeof(*offload) + skb->len;

	if (len > VIRTIO_DEVFILE_MAX_BATCHED || !devfile_net_has_room(net) ||
	    virtio_net_hdr_from_skb(skb, offload, true, false, 0) ||
	    skb_copy_bits(skb, 0, offload + 1, skb->len))
		return false;
	*head = (struct virtio_devfile_batched) { .len = cpu_to_le32(len) };
	net->tx.len += sizeof(*head) + ALIGN(len, 8);
	net->filled += len;
	return true;
}

netdev_tx_t devfile_net_xmit(struct sk_buff *skb, struct net_device *netdev)
{
	struct devfile_net *net = netdev_priv(netdev);

	skb_tx_timestamp(skb);
	if (devfile_net_append(net, skb)) {
		netdev->stats.tx_packets++;
		netdev->stats.tx_bytes += skb->len;
		dev_consume_skb_any(skb);
	} else {
		netdev->stats.tx_dropped++;
		dev_kfree_skb_any(skb);
	}
	if (!netdev_xmit_more() || !devfile_net_has_room(net))
		devfile_net_send(net);
	if (!devfile_net_has_room(net))
		netif_stop_queue(netdev);
	return NETDEV_TX_OK;
}

static void devfile_net_sent(struct devfile_net *net)
{
	struct netdev_queue *queue = netdev_get_tx_queue(net->netdev, 0);

	__netif_tx_lock(queue, smp_processor_id());
	if (net->tx.result != net->sending)
		net->netdev->stats.tx_errors++;
	net->sending = 0;
	devfile_net_send(net);
	netif_tx_wake_queue(queue);
	__netif_tx_unlock(queue);
}

static struct sk_buff *devfile_net_copy(struct devfile_net *net, const void *frame, u32 len)
{
	u32 linear = len > SKB_MAX_HEAD(NET_SKB_PAD) ? DEVFILE_NET_LINEAR : len;
	struct sk_buff *skb;
	int err;

	skb = alloc_skb_with_frags(NET_SKB_PAD + linear, len - linear, PAGE_ALLOC_COSTLY_ORDER,
				   &err, GFP_ATOMIC | __GFP_NOWARN);
	if (!skb)
		return NULL;
	skb_reserve(skb, NET_SKB_PAD);
	skb_put(skb, linear);
	skb->data_len = len - linear;
	skb->len = len;
	skb_store_bits(skb, 0, frame, len);
	skb->dev = net->netdev;
	return skb;
}

/* The untrusted offload header gets the same checks as one that a program writes to a tap. */
static void devfile_net_deliver(struct devfile_net *net, const struct virtio_net_hdr *offload,
				u32 len)
{
	struct net_device_stats *stats = &net->netdev->stats;
	struct sk_buff *skb = devfile_net_copy(net, offload + 1, len);

	if (!skb) {
		stats->rx_dropped++;
		return;
	}
	if (virtio_net_hdr_to_skb(skb, offload, true)) {
		stats->rx_errors++;
		kfree_skb(skb);
		return;
	}
	if (offload->flags & VIRTIO_NET_HDR_F_DATA_VALID && skb->ip_summed == CHECKSUM_NONE)
		skb->ip_summed = CHECKSUM_UNNECESSARY;
	skb->protocol = eth_type_trans(skb, net->netdev);
	stats->rx_packets++;
	stats->rx_bytes += len;
	napi_gro_receive(&net->napi, skb);
}

static void devfile_net_receive_one(struct devfile_net *net)
{
	const struct virtio_net_hdr *offload;
	u32 len;

	offload = devfile_batch_next(devfile_aio_buffer(net->rx.local), net->rx.len,
				     &net->delivered,
				     &len);
	if (offload)
		devfile_net_deliver(net, offload, len);
	else
		net->netdev->stats.rx_errors++;
}

/*
 * Swaps batches when the local one is used up, so that the back end fills one while the other is
 * delivered.
 */
static bool devfile_net_has_frames(struct devfile_net *net)
{
	if (net->delivered < net->rx.len)
		return true;
	if (!devfile_direction_has_ended(&net->rx))
		return false;
	if (net->rx.result <= 0) {
		complete(&net->failed);
		return false;
	}
	net->delivered = 0;
	net->rx.len = net->rx.result;
	devfile_direction_swap(net, &net->rx, DEVFILE_NET_BATCH);
	return true;
}

int devfile_net_poll(struct napi_struct *napi, int budget)
{
	struct devfile_net *net = container_of(napi, struct devfile_net, napi);
	int work;

	if (devfile_direction_has_ended(&net->tx))
		devfile_net_sent(net);
	for (work = 0; work < budget && devfile_net_has_frames(net); work++)
		devfile_net_receive_one(net);
	if (work < budget)
		napi_complete_done(napi, work);
	return work;
}

static void devfile_net_free_batches(struct devfile_net *net)
{
	struct devfile_aio *all[] = {
		net->rx.local, net->rx.remote, net->tx.local, net->tx.remote
	};
	unsigned int i;

	for (i = 0; i < ARRAY_SIZE(all); i++) {
		if (all[i]) {
			devfile_aio_abandon(all[i]);
			devfile_aio_free(all[i]);
		}
	}
	synchronize_rcu();
}

static bool devfile_direction_init(struct devfile_net *net, struct devfile_direction *dir)
{
	*dir = (struct devfile_direction) { .napi = &net->napi };
	dir->local = devfile_aio_alloc(net->identity, DEVFILE_NET_BATCH, devfile_direction_done,
				       dir);
	dir->remote = devfile_aio_alloc(net->identity, DEVFILE_NET_BATCH, devfile_direction_done,
					dir);
	return dir->local && dir->remote;
}

int devfile_net_start(struct devfile_net *net, u32 handle)
{
	bool can_receive = devfile_direction_init(net, &net->rx);
	bool can_send = devfile_direction_init(net, &net->tx);

	if (!can_receive || !can_send) {
		devfile_net_free_batches(net);
		return -ENOMEM;
	}
	net->handle = handle;
	net->delivered = 0;
	net->sending = 0;
	net->filled = 0;
	reinit_completion(&net->failed);
	devfile_direction_swap(net, &net->rx, DEVFILE_NET_BATCH);
	napi_enable(&net->napi);
	/* Poll once, since the read may have ended before NAPI was enabled. */
	local_bh_disable();
	napi_schedule(&net->napi);
	local_bh_enable();
	netif_wake_queue(net->netdev);
	netif_carrier_on(net->netdev);
	return 0;
}

/* Does not wait for the back end. */
void devfile_net_stop(struct devfile_net *net)
{
	netif_carrier_off(net->netdev);
	napi_disable(&net->napi);
	netif_tx_disable(net->netdev);
	devfile_net_free_batches(net);
}
