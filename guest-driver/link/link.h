/* SPDX-License-Identifier: GPL-2.0 */
/* The state of virtio_devfile_link.ko, the driver VM's end of the link to the relay. */
#ifndef _DEVFILE_LINK_H
#define _DEVFILE_LINK_H

#include <linux/kref.h>
#include <linux/miscdevice.h>
#include <linux/mm.h>
#include <linux/poll.h>
#include <linux/virtio_devfile_link.h>
#include <linux/xarray.h>

#include "../include/epoch.h"

/**
 * struct link_message - a call on the session queue; the link has one for each operation
 * @busy: the message has been sent, and is not answered yet
 * @request: the readable part
 * @token: follows @request; START and REVOKE use it
 * @reply: the writable part
 */
struct link_message {
	bool busy;
	struct virtio_devfile_request request;
	__le32 token;
	struct virtio_devfile_reply reply;
};

/**
 * struct link_doorbell - a wake-up signal between the engine and the relay, in both directions
 * @link: its device
 * @vq: only its callback uses the ring; gone an RCU grace period after the
 *	link is closed
 * @rings: how often the relay has rung since the last read
 * @wait: woken at each ring, and when the link is closed
 * @buffer: what each buffer on the queue points at; never read
 */
struct link_doorbell {
	struct link_device *link;
	struct virtqueue *vq;
	atomic64_t rings;
	wait_queue_head_t wait;
	u64 buffer;
};

/**
 * struct link_holds - the pages that a session holds
 * @lock: protects the other fields
 * @by_id: the holds
 * @next_id: where the search for a free id starts
 * @nr_pages: their pages in all
 */
struct link_holds {
	struct mutex lock;	/* taken outside mmap_lock */
	struct xarray by_id;
	u32 next_id;
	unsigned long nr_pages;
};

/**
 * struct link_arena - the memory that the engine shares with the relay
 * @len: the most that the relay may use
 * @window_pfn: the start of the device's window, if the arena lies there
 * @runs: otherwise, the pages of RAM that the arena consists of
 * @nr_runs: the length of @runs
 */
struct link_arena {
	u64 len;
	unsigned long window_pfn;
	struct virtio_devfile_link_run *runs;
	u32 nr_runs;
};

/**
 * struct link_session - an open file of the node; may outlive the close, until STOP is answered
 * @link: holds a reference
 * @started: START has been sent
 * @result: the result of START: the arena's size or an errno; 0 until START is answered
 * @over: the relay has ended the session, or it has been halted
 * @stopped: STOP has been sent
 * @holds: dropped by @free_work
 * @free_work: runs once the relay has let go of the pages
 *
 * @started to @stopped are protected by the link's lock.
 */
struct link_session {
	struct link_device *link;
	bool started;
	long result;
	bool over;
	bool stopped;
	struct link_holds holds;
	struct work_struct free_work;
};

/**
 * struct link_device - one binding of the driver to a device, for one epoch
 * @kref: held by the binding, each session and each doorbell's file
 * @epoch: ends the binding
 * @arena: constant until the device has been reset
 * @kvm_port: KVM's id for this link, or 0; constant
 * @index: the N in the node's name; constant
 * @name: the node's name; constant
 * @misc: the node
 * @lock: protects the fields from here to @revoke
 * @vq: the session queue
 * @ending: the epoch is over
 * @closed: the queues may no longer be used
 * @reset: the device has been reset, and so no longer uses any of this VM's pages
 * @open: the session of the open file, or NULL
 * @stopping: a closed session whose STOP is not yet answered, or NULL
 * @last_id: the latest request's id
 * @start: the START message
 * @watch: the WAIT message
 * @stop: the STOP message
 * @revoke: the REVOKE message
 * @wait: woken when any field under @lock changes
 * @map_lock: protects @mapping and @revoked; held for reading in a fault
 * @mapping: the open file's address space, or NULL
 * @revoked: faults on the arena give SIGBUS
 * @doorbells: by the index of their ring in the arena
 */
struct link_device {
	struct kref kref;
	struct devfile_epoch epoch;
	struct link_arena arena;
	u32 kvm_port;
	int index;
	char name[24];
	struct miscdevice misc;

	spinlock_t lock;	/* also taken in interrupts */
	struct virtqueue *vq;
	bool ending;
	bool closed;
	bool reset;
	struct link_session *open;
	struct link_session *stopping;
	u64 last_id;
	struct link_message start;
	struct link_message watch;
	struct link_message stop;
	struct link_message revoke;
	wait_queue_head_t wait;

	struct rw_semaphore map_lock;
	struct address_space *mapping;
	bool revoked;

	struct link_doorbell doorbells[VIRTIO_DEVFILE_LINK_DOORBELLS];
};

/* device.c */
extern struct workqueue_struct *link_wq;
void link_device_put(struct link_device *link);

/* arena.c */
int link_arena_init(struct link_arena *arena, struct virtio_device *vdev);
void link_arena_exit(struct link_arena *arena);
vm_fault_t link_arena_fault(const struct link_arena *arena, struct vm_fault *vmf);

/* session.c */
struct link_session *link_session_open(struct link_device *link);
long link_session_start(struct link_session *session);
size_t link_session_arena_size(struct link_session *session);
bool link_session_is_over(struct link_session *session);
void link_session_halt(struct link_session *session);
void link_session_revoke(struct link_session *session, u32 token);
void link_session_close(struct link_session *session);
void link_session_interrupt(struct virtqueue *vq);
void link_session_after_reset(struct link_device *link);

/* node.c */
int link_node_add(struct link_device *link);
void link_node_remove(struct link_device *link);
void link_node_revoke(struct link_device *link);

/* doorbell.c */
void link_doorbell_fill(struct link_doorbell *doorbell);
void link_doorbell_interrupt(struct virtqueue *vq);
void link_channel_fill(struct virtqueue *vq);
void link_channel_interrupt(struct virtqueue *vq);
int link_doorbell_open(struct link_device *link, unsigned long index);

/* hypercall.c */
#ifdef CONFIG_X86
long link_hypercall(struct link_session *session, struct virtio_devfile_link_call __user *user);
#else
static inline long link_hypercall(struct link_session *session,
				  struct virtio_devfile_link_call __user *user)
{
	return -ENODEV;
}
#endif

/* hold.c */
void link_holds_init(struct link_holds *holds);
void link_holds_exit(struct link_holds *holds);
int link_hold(struct link_holds *holds, struct virtio_devfile_link_hold __user *user);
int link_drop(struct link_holds *holds, unsigned long id);

#endif /* _DEVFILE_LINK_H */
