// SPDX-License-Identifier: GPL-2.0-only
/*
 * Links between VMs: starting and stopping queues, and forwarding their kicks.
 */
#include <linux/eventfd.h>
#include <linux/file.h>
#include <linux/nospec.h>
#include <uapi/linux/virtio_ring.h>

#include "link.h"

static void kvm_link_irq_work(struct work_struct *work)
{
	struct kvm_link_channel *channel = container_of(work, struct kvm_link_channel, irq_work);
	/* kvm_link_replace_irq() waits for this work before it drops the eventfd. */
	struct eventfd_ctx *irq = READ_ONCE(channel->irq);

	if (irq)
		eventfd_signal(irq);
}

/*
 * Runs in the client's vCPU thread, from within eventfd_signal() on the queue's
 * ioeventfd.
 */
static int kvm_link_kick(wait_queue_entry_t *wait, unsigned int mode, int sync, void *key)
{
	struct kvm_link_queue *queue = container_of(wait, struct kvm_link_queue, wait);
	struct kvm_link *link = queue->link;
	struct kvm_link_channel *channel = &link->channels[queue->args.channel];
	struct work_struct *work = in_task() ? current_work() : NULL;

	/*
	 * Ignore wakeups from kvm_link_irq_work().  If one eventfd were both a
	 * channel's interrupt and a kick, the work would requeue itself for
	 * ever.
	 */
	if (!(key_to_poll(key) & EPOLLIN) || (work && work->func == kvm_link_irq_work))
		return 0;

	guard(spinlock_irqsave)(&link->irq_lock);
	link->stats.kicks++;
	/*
	 * eventfd_signal() cannot nest, so inject through the irqfd directly.
	 * If there is no irqfd, as while the vector is masked, signal the
	 * eventfd from a workqueue.
	 */
	if (channel->irq && !kvm_irqfd_inject(link->server, channel->irq))
		schedule_work(&channel->irq_work);
	return 0;
}

static void kvm_link_watch_kick(struct file *file, wait_queue_head_t *wqh, poll_table *pt)
{
	struct kvm_link_queue *queue = container_of(pt, struct kvm_link_queue, pt);

	queue->wqh = wqh;
	add_wait_queue(wqh, &queue->wait);
}

static void kvm_link_replace_irq(struct kvm_link_channel *channel, struct eventfd_ctx *irq)
{
	struct eventfd_ctx *old = channel->irq;

	scoped_guard(spinlock_irq, &channel->link->irq_lock)
		WRITE_ONCE(channel->irq, irq);
	flush_work(&channel->irq_work);
	if (old)
		eventfd_ctx_put(old);
}

int kvm_link_set_irq(struct kvm_link *link, const struct kvm_link_irq_args *args)
{
	unsigned int index = array_index_nospec(args->channel, KVM_LINK_MAX_CHANNELS);
	struct eventfd_ctx *irq;

	if (args->channel >= KVM_LINK_MAX_CHANNELS)
		return -EINVAL;
	irq = eventfd_ctx_fdget(args->fd);
	if (IS_ERR(irq))
		return PTR_ERR(irq);

	kvm_link_replace_irq(&link->channels[index], irq);
	/* Make up for any kicks that came while the channel had no eventfd. */
	eventfd_signal(irq);
	return 0;
}

int kvm_link_start_queue(struct kvm_link *link, const struct kvm_link_queue_args *args)
{
	struct kvm_link_channel *channel;
	struct kvm_link_queue *queue;
	struct eventfd_ctx *call;
	struct file *kick;

	if (args->index >= KVM_LINK_MAX_QUEUES || args->channel >= KVM_LINK_MAX_CHANNELS ||
	    !is_power_of_2(args->size) || !IS_ALIGNED(args->avail, VRING_AVAIL_ALIGN_SIZE) ||
	    !IS_ALIGNED(args->used, VRING_USED_ALIGN_SIZE))
		return -EINVAL;
	queue = &link->queues[array_index_nospec(args->index, KVM_LINK_MAX_QUEUES)];
	channel = &link->channels[array_index_nospec(args->channel, KVM_LINK_MAX_CHANNELS)];
	if (queue->kick)
		return -EBUSY;

	kick = eventfd_fget(args->kick_fd);
	if (IS_ERR(kick))
		return PTR_ERR(kick);
	call = eventfd_ctx_fdget(args->call_fd);
	if (IS_ERR(call)) {
		fput(kick);
		return PTR_ERR(call);
	}

	/*
	 * At a queue's first start no chain is in flight, so the two indices
	 * are equal.
	 */
	if (!queue->args.size)
		queue->next_used = args->next_avail;
	queue->args = *args;
	queue->kick = kick;
	queue->call = call;
	/*
	 * VRING_USED_F_NO_NOTIFY may be set in the ring, so make the next take
	 * clear it.
	 */
	queue->quiet = true;
	link->nr_queues = max(link->nr_queues, args->index + 1U);
	vfs_poll(kick, &queue->pt);

	/* Either side may have missed a notification while the queue was stopped. */
	eventfd_signal(call);
	if (channel->irq)
		eventfd_signal(channel->irq);
	return 0;
}

int kvm_link_stop_queue(struct kvm_link *link, unsigned long index)
{
	struct kvm_link_queue *queue;

	if (index >= KVM_LINK_MAX_QUEUES)
		return -EINVAL;
	queue = &link->queues[array_index_nospec(index, KVM_LINK_MAX_QUEUES)];
	if (!queue->kick)
		return -ENOENT;

	remove_wait_queue(queue->wqh, &queue->wait);
	fput(queue->kick);
	eventfd_ctx_put(queue->call);
	queue->kick = NULL;
	queue->call = NULL;
	return queue->args.next_avail;
}

void kvm_link_init_queues(struct kvm_link *link)
{
	int i;

	spin_lock_init(&link->irq_lock);
	for (i = 0; i < KVM_LINK_MAX_QUEUES; i++) {
		link->queues[i].link = link;
		init_waitqueue_func_entry(&link->queues[i].wait, kvm_link_kick);
		init_poll_funcptr(&link->queues[i].pt, kvm_link_watch_kick);
	}
	for (i = 0; i < KVM_LINK_MAX_CHANNELS; i++) {
		link->channels[i].link = link;
		INIT_WORK(&link->channels[i].irq_work, kvm_link_irq_work);
	}
}

void kvm_link_end_queues(struct kvm_link *link)
{
	int i;

	for (i = 0; i < link->nr_queues; i++)
		kvm_link_stop_queue(link, i);
	for (i = 0; i < KVM_LINK_MAX_CHANNELS; i++)
		kvm_link_replace_irq(&link->channels[i], NULL);
}
