/* SPDX-License-Identifier: GPL-2.0 */
/* The virtqueues that carry calls, and the limits on calls in flight. */
#ifndef _DEVFILE_QUEUE_H
#define _DEVFILE_QUEUE_H

#include <linux/spinlock.h>
#include <linux/virtio.h>
#include <linux/workqueue.h>

struct devfile_call;

/**
 * struct devfile_slots - a limit on calls in flight
 * @lock: protects the other fields; never nests with a queue's lock
 * @free: slots that no call has
 * @waiting: calls that will be sent, in order, as slots come free
 * @closed: the device is stopping, so calls fail
 */
struct devfile_slots {
	spinlock_t lock;	/* also taken in interrupts */
	unsigned int free;
	struct list_head waiting;
	bool closed;
};

/**
 * struct devfile_queue - the control queue or a request queue
 * @lock: protects @vq, @closed, @backlog, @spinners and @silent_since
 * @vq: the ring; freed an RCU grace period after @closed is set
 * @size: the ring's size; constant
 * @closed: the device is stopping, so calls fail
 * @backlog: chains that the ring could not take for want of memory, in order
 * @retry: offers @backlog to the ring again
 * @spinners: how many callers busy-poll the ring; interrupts are off while there are any
 * @silent_since: when a timed wait began after the last answer, in jiffies, or 0
 * @spin_skip: how many of the next calls will sleep without spinning first
 * @spin_backoff: the value given to @spin_skip after the latest spin that got no answer
 * @stalled: a timed wait has run out, and nothing has been answered since
 *
 * The last three are hints, and need no lock.
 */
struct devfile_queue {
	spinlock_t lock;	/* also taken in interrupts */
	struct virtqueue *vq;
	unsigned int size;
	bool closed;
	struct list_head backlog;
	struct delayed_work retry;
	unsigned int spinners;
	u64 silent_since;
	unsigned int spin_skip;
	unsigned int spin_backoff;
	bool stalled;
} ____cacheline_aligned_in_smp;

void devfile_slots_init(struct devfile_slots *slots, unsigned int count);
void devfile_slots_add(struct devfile_slots *slots, unsigned int count);
void devfile_slots_close(struct devfile_slots *slots);

void devfile_queue_init(struct devfile_queue *queue);
void devfile_queue_close(struct devfile_queue *queue);
void devfile_queue_fail_all(struct devfile_queue *queue);

void devfile_queue_submit(struct devfile_call *call);
bool devfile_queue_withdraw(struct devfile_call *call);
void devfile_queue_cancel(struct devfile_call *call);
unsigned long devfile_queue_silence(struct devfile_call *call);

void devfile_queue_interrupt(struct virtqueue *vq);
void devfile_queue_drain(struct devfile_queue *queue);
void devfile_queue_spin_begin(struct devfile_queue *queue);
void devfile_queue_spin_end(struct devfile_queue *queue);

#endif /* _DEVFILE_QUEUE_H */
