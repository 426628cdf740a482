/* SPDX-License-Identifier: GPL-2.0-only */
#ifndef __KVM_LINK_H
#define __KVM_LINK_H

#include <linux/kref.h>
#include <linux/kvm_host.h>
#include <linux/kvm_link.h>
#include <linux/poll.h>

/**
 * struct kvm_link_port - the consent of a VM's owner to one link at a time
 * @kvm: the VM, to which no reference is held; NULL once the port is revoked
 * @node: entry in the list of @kvm's ports
 * @link: a reference to the port's latest link, which may be disconnected, or NULL
 * @server: whether @kvm is to be the server
 * @log_dirty: whether a link's writes to @kvm are to enter its dirty bitmap
 * @id: the number by which the server names the link in a hypercall
 * @max_pinned: the owner's RLIMIT_MEMLOCK in pages
 *
 * kvm_link_lock protects @kvm, @node and @link.  The other fields are constant.
 */
struct kvm_link_port {
	struct kvm *kvm;
	struct list_head node;
	struct kvm_link *link;
	bool server;
	bool log_dirty;
	u32 id;
	unsigned long max_pinned;
};

/* A split virtqueue in the client's memory. */
struct kvm_link_queue {
	struct kvm_link *link;
	struct kvm_link_queue_args args;
	u16 next_used;
	bool broken;			/* the ring is invalid, and is not served */
	bool quiet;			/* kicks are suppressed */
	struct file *kick;		/* NULL while the queue is stopped */
	struct eventfd_ctx *call;
	wait_queue_head_t *wqh;
	wait_queue_entry_t wait;
	poll_table pt;
};

/*
 * A group of queues that the server takes from round-robin, with one interrupt
 * for their kicks.
 */
struct kvm_link_channel {
	struct kvm_link *link;
	unsigned int next_queue;
	struct eventfd_ctx *irq;
	struct work_struct irq_work;
};

/**
 * struct kvm_link - lets one VM serve the virtqueues of another
 * @kref: held by the link's file, its ports and its maps, and during a hypercall
 * @owner: identifies the link in the table of mapped pages
 * @id: copied from the server's port
 * @max_pinned: copied from the server's port
 * @log_dirty: copied from the client's port
 * @lock: protects all the fields below, and is held across each copy
 * @client: the client VM; NULL once the link is disconnected, which happens
 *	before either VM is destroyed
 * @server: the server VM; NULL once the link is disconnected
 * @queues: the client's virtqueues, by index
 * @nr_queues: one more than the highest index that has been started
 * @channels: the groups of queues, by index
 * @grants: the chains in flight
 * @nr_takes: the number of chains ever taken, from which grant ids are made
 * @nr_segments: the number of descriptors in all chains in flight
 * @page: the client's page that was accessed last, pinned until @lock is dropped
 * @page_gfn: the gfn of @page
 * @page_writable: whether @page was pinned for writing
 * @maps: the maps that still hold pages of the server
 * @stats: for KVM_LINK_GET_STATS
 * @irq_lock: protects each channel's irq and the count of kicks, for the kick's
 *	wakeup function, which cannot take @lock
 */
struct kvm_link {
	struct kref kref;
	int owner;
	u32 id;
	unsigned long max_pinned;
	bool log_dirty;
	struct mutex lock;	/* outside any mmap_lock, never inside kvm_link_lock */
	struct kvm *client;
	struct kvm *server;
	struct kvm_link_queue queues[KVM_LINK_MAX_QUEUES];
	unsigned int nr_queues;
	struct kvm_link_channel channels[KVM_LINK_MAX_CHANNELS];
	struct xarray grants;
	u64 nr_takes;
	unsigned int nr_segments;
	struct page *page;
	gfn_t page_gfn;
	bool page_writable;
	struct list_head maps;
	struct kvm_link_stats stats;
	spinlock_t irq_lock;	/* inside the kick's wait queue lock */
};

/* link.c */
void kvm_link_put(struct kvm_link *link);

/* link_queue.c; all but kvm_link_init_queues() need the link's lock */
void kvm_link_init_queues(struct kvm_link *link);
void kvm_link_end_queues(struct kvm_link *link);
int kvm_link_start_queue(struct kvm_link *link, const struct kvm_link_queue_args *args);
int kvm_link_stop_queue(struct kvm_link *link, unsigned long index);
int kvm_link_set_irq(struct kvm_link *link, const struct kvm_link_irq_args *args);

/* link_call.c */
long kvm_link_call(struct kvm_link *link, struct kvm_vcpu *vcpu, gpa_t gpa,
		   struct kvm_link_call *call);
void kvm_link_end_grants(struct kvm_link *link);

/* link_map.c */
int kvm_link_map(struct kvm_link *link, const struct kvm_link_map_args *args);
void kvm_link_end_maps(struct kvm_link *link);

#endif /* __KVM_LINK_H */
