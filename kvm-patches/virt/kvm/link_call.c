// SPDX-License-Identifier: GPL-2.0-only
/*
 * Links between VMs: the server's hypercall.
 *
 * Neither VM is trusted.  Every value in guest memory is read only once.  Each
 * operation runs entirely under the link's lock, so no copy can outlast its
 * grant.
 */
#include <linux/entry-kvm.h>
#include <linux/eventfd.h>
#include <linux/nospec.h>
#include <linux/sched/mm.h>
#include <uapi/linux/virtio_ring.h>

#include "link.h"

/*
 * No chain is taken while this many descriptors are in flight.  That bounds the
 * memory for a link's segments at about 32 MiB.
 */
#define KVM_LINK_MAX_SEGMENTS	(1 << 20)

struct kvm_link_segment {
	gpa_t gpa;
	u32 len;
};

/* A chain in flight, whose readable segments come before its writable ones. */
struct kvm_link_grant {
	u64 id;
	struct kvm_link_queue *queue;
	u16 head;
	u32 readable;
	u32 writable;
	unsigned int nr_segments;
	struct kvm_link_segment *segments;
};

/* mark_page_dirty() cannot be used, as the running vCPU is the server's. */
static void kvm_link_mark_dirty(struct kvm *client, gfn_t gfn)
{
	struct kvm_memory_slot *slot;

	guard(srcu)(&client->srcu);
	slot = gfn_to_memslot(client, gfn);
	if (slot && slot->dirty_bitmap) {
		/* Whoever sees the bit must see the new data. */
		smp_mb__before_atomic();
		set_bit_le(gfn - slot->base_gfn, slot->dirty_bitmap);
	}
}

static void kvm_link_unpin(struct kvm_link *link)
{
	if (!link->page)
		return;

	if (link->page_writable && link->log_dirty)
		kvm_link_mark_dirty(link->client, link->page_gfn);
	unpin_user_pages_dirty_lock(&link->page, 1, link->page_writable);
	link->page = NULL;
}

/*
 * Returns the kernel address of @gpa in the client, or NULL.  The address is
 * valid until the next call, or until kvm_link_unpin().  kvm_read_guest() and
 * the like cannot be used, as they assume that the VM belongs to the current
 * process.
 */
static void *kvm_link_client_va(struct kvm_link *link, gpa_t gpa, bool write)
{
	struct kvm *kvm = link->client;
	gfn_t gfn = gpa_to_gfn(gpa);
	struct page *page;
	unsigned long hva;
	bool writable;
	int idx;

	if (link->page && link->page_gfn == gfn && (link->page_writable || !write))
		return page_address(link->page) + offset_in_page(gpa);

	kvm_link_unpin(link);
	if (!mmget_not_zero(kvm->mm))
		return NULL;

	idx = srcu_read_lock(&kvm->srcu);
	hva = gfn_to_hva_prot(kvm, gfn, &writable);
	if (!kvm_is_error_hva(hva) && (writable || !write) && !mmap_read_lock_killable(kvm->mm)) {
		unsigned int flags = write ? FOLL_WRITE : 0;

		if (pin_user_pages_remote(kvm->mm, hva, 1, flags, &page, NULL) == 1)
			link->page = page;
		mmap_read_unlock(kvm->mm);
	}
	srcu_read_unlock(&kvm->srcu, idx);
	mmput_async(kvm->mm);

	link->page_gfn = gfn;
	link->page_writable = write;
	return link->page ? page_address(link->page) + offset_in_page(gpa) : NULL;
}

/*
 * Load and store an aligned field of a ring.  If the field is not accessible,
 * the queue is marked as broken.
 */
static u16 kvm_link_load(struct kvm_link_queue *queue, gpa_t gpa)
{
	__le16 *va = kvm_link_client_va(queue->link, gpa, false);

	queue->broken |= !va;
	return va ? le16_to_cpu(READ_ONCE(*va)) : 0;
}

static void kvm_link_store(struct kvm_link_queue *queue, gpa_t gpa, u16 value)
{
	__le16 *va = kvm_link_client_va(queue->link, gpa, true);

	queue->broken |= !va;
	if (!queue->broken)
		WRITE_ONCE(*va, cpu_to_le16(value));
}

static bool kvm_link_load_desc(struct kvm_link *link, gpa_t gpa, struct vring_desc *desc)
{
	/*
	 * Require alignment, so that the descriptor cannot cross a page
	 * boundary.
	 */
	void *va = IS_ALIGNED(gpa, sizeof(*desc)) ? kvm_link_client_va(link, gpa, false) : NULL;

	if (va)
		memcpy(desc, va, sizeof(*desc));
	barrier();	/* check the copy, not the original */
	return va;
}

static int kvm_link_add_segment(struct kvm_link_grant *grant, gpa_t gpa, u32 len, bool write)
{
	u32 *total = write ? &grant->writable : &grant->readable;
	unsigned int n = grant->nr_segments;

	if ((grant->writable && !write) || gpa + len < gpa ||
	    (u64)grant->readable + grant->writable + len > U32_MAX)
		return -EINVAL;

	if (!n || (n >= 4 && is_power_of_2(n))) {
		void *more = kvrealloc(grant->segments, max(2 * n, 4U) * sizeof(*grant->segments),
				       GFP_KERNEL_ACCOUNT);

		if (!more)
			return -ENOMEM;
		grant->segments = more;
	}
	grant->segments[grant->nr_segments++] = (struct kvm_link_segment){ gpa, len };
	*total += len;
	return 0;
}

static int kvm_link_walk_chain(struct kvm_link_grant *grant)
{
	struct kvm_link_queue *queue = grant->queue;
	u32 index = grant->head, size = queue->args.size;
	gpa_t table = queue->args.desc;
	bool indirect = false;

	while (index < size && grant->nr_segments < KVM_LINK_MAX_CHAIN) {
		struct vring_desc desc;
		u16 flags;
		gpa_t gpa;
		u32 len;
		int r;

		if (!kvm_link_load_desc(queue->link, table + index * sizeof(desc), &desc))
			break;
		flags = le16_to_cpu((__force __le16)desc.flags);
		gpa = le64_to_cpu((__force __le64)desc.addr);
		len = le32_to_cpu((__force __le32)desc.len);

		if (flags & VRING_DESC_F_INDIRECT) {
			if (indirect)
				break;
			indirect = true;
			table = gpa;
			size = len / sizeof(desc);
			index = 0;
			continue;
		}
		r = kvm_link_add_segment(grant, gpa, len, flags & VRING_DESC_F_WRITE);
		if (r || !(flags & VRING_DESC_F_NEXT))
			return r;
		index = le16_to_cpu((__force __le16)desc.next);
	}
	return -EINVAL;
}

static void kvm_link_free_grant(struct kvm_link *link, struct kvm_link_grant *grant)
{
	xa_erase(&link->grants, grant->id % KVM_LINK_MAX_GRANTS);
	link->nr_segments -= grant->nr_segments;
	kvfree(grant->segments);
	kfree(grant);
}

void kvm_link_end_grants(struct kvm_link *link)
{
	struct kvm_link_grant *grant;
	unsigned long slot;

	xa_for_each(&link->grants, slot, grant)
		kvm_link_free_grant(link, grant);
}

/*
 * Copies from the grant's readable part to the server's buffer, or with @write
 * from that buffer to the writable part.  The struct kvm_link_call at @gpa
 * lists the buffer's pages.
 */
static int kvm_link_copy(struct kvm_link *link, struct kvm_link_grant *grant, gpa_t gpa,
			 u32 offset, u32 len, bool write)
{
	struct kvm_link_segment *segment = grant->segments;
	struct kvm *server = link->server;
	unsigned int nr_pages = 0;
	u32 room = 0;
	u64 buffer;

	if ((u64)offset + len > (write ? grant->writable : grant->readable))
		return -ERANGE;
	barrier_nospec();
	if (write)
		offset += grant->readable;

	while (len) {
		void *va;
		u32 n;

		for (; offset >= segment->len; segment++)
			offset -= segment->len;

		if (!room) {
			if (nr_pages == KVM_LINK_MAX_CALL_PAGES)
				return -E2BIG;
			if (kvm_read_guest(server, gpa + offsetof(struct kvm_link_call, pages) +
					   nr_pages++ * sizeof(buffer), &buffer, sizeof(buffer)))
				return -EFAULT;
			room = PAGE_SIZE - offset_in_page(buffer);
		}

		va = kvm_link_client_va(link, segment->gpa + offset, write);
		if (!va)
			return -EFAULT;
		n = min3(len, room, segment->len - offset);
		n = min_t(u32, n, PAGE_SIZE - offset_in_page(va));
		if (write ? kvm_read_guest(server, buffer, va, n) :
			    kvm_write_guest(server, buffer, va, n))
			return -EFAULT;

		*(write ? &link->stats.bytes_written : &link->stats.bytes_read) += n;
		offset += n;
		buffer += n;
		room -= n;
		len -= n;
		cond_resched();
	}
	return 0;
}

static bool kvm_link_serves(struct kvm_link_queue *queue, unsigned int channel)
{
	return queue->kick && !queue->broken && queue->args.channel == channel;
}

static bool kvm_link_has_chain(struct kvm_link_queue *queue)
{
	u16 waiting = kvm_link_load(queue, queue->args.avail + offsetof(struct vring_avail, idx)) -
		      queue->args.next_avail;

	queue->broken |= waiting > queue->args.size;
	return waiting && !queue->broken;
}

/* Returns the next queue of the channel that has a chain. */
static struct kvm_link_queue *kvm_link_find_chain(struct kvm_link *link, unsigned int channel)
{
	unsigned int i, first = link->channels[channel].next_queue;

	for (i = 0; i < link->nr_queues; i++) {
		struct kvm_link_queue *queue = &link->queues[(first + i) % link->nr_queues];

		if (kvm_link_serves(queue, channel) && kvm_link_has_chain(queue))
			return queue;
	}
	return NULL;
}

static void kvm_link_set_quiet(struct kvm_link *link, unsigned int channel, bool quiet)
{
	struct kvm_link_queue *queue;

	for (queue = link->queues; queue < link->queues + link->nr_queues; queue++) {
		if (!kvm_link_serves(queue, channel) || queue->quiet == quiet)
			continue;
		queue->quiet = quiet;
		kvm_link_store(queue, queue->args.used, quiet ? VRING_USED_F_NO_NOTIFY : 0);
	}
	/* Pairs with the client's barrier between adding a chain and reading the flag. */
	smp_mb();
}

static int kvm_link_take_from(struct kvm_link_queue *queue, gpa_t gpa, struct kvm_link_call *call)
{
	struct kvm_link *link = queue->link;
	struct kvm_link_grant *grant;
	u32 slot;
	int r;

	if (link->nr_segments >= KVM_LINK_MAX_SEGMENTS)
		return -EBUSY;
	grant = kzalloc(sizeof(*grant), GFP_KERNEL_ACCOUNT);
	if (!grant)
		return -ENOMEM;
	r = xa_alloc(&link->grants, &slot, grant, XA_LIMIT(0, KVM_LINK_MAX_GRANTS - 1),
		     GFP_KERNEL_ACCOUNT);
	if (r) {
		kfree(grant);
		return r;
	}
	/*
	 * Slots are reused but ids are not, so a stale id never matches a later
	 * grant.
	 */
	grant->id = ++link->nr_takes * KVM_LINK_MAX_GRANTS + slot;
	grant->queue = queue;

	/* Pairs with the client's barrier between filling the ring and its index. */
	smp_rmb();
	grant->head = kvm_link_load(queue, queue->args.avail + offsetof(struct vring_avail, ring) +
				    queue->args.next_avail % queue->args.size * sizeof(u16));
	r = queue->broken ? -EINVAL : kvm_link_walk_chain(grant);
	link->nr_segments += grant->nr_segments;

	/*
	 * A malformed or inaccessible chain becomes an empty grant, so that the
	 * server can still complete it.
	 */
	if (r || kvm_link_copy(link, grant, gpa, 0, min(call->len, grant->readable), false)) {
		grant->readable = 0;
		grant->writable = 0;
	}

	call->grant = grant->id;
	call->readable = grant->readable;
	call->writable = grant->writable;
	if (kvm_write_guest(link->server, gpa, call, sizeof(*call))) {
		kvm_link_free_grant(link, grant);
		return -EFAULT;
	}
	queue->args.next_avail++;
	link->channels[call->channel].next_queue = queue - link->queues + 1;
	link->stats.requests++;
	return KVM_LINK_TAKEN;
}

static int kvm_link_take(struct kvm_link *link, gpa_t gpa, struct kvm_link_call *call)
{
	struct kvm_link_queue *queue = kvm_link_find_chain(link, call->channel);
	int r = queue ? kvm_link_take_from(queue, gpa, call) : 0;

	kvm_link_set_quiet(link, call->channel, r > 0 && call->flags & KVM_LINK_CALL_QUIET);
	if (r >= 0 && kvm_link_find_chain(link, call->channel))
		r |= KVM_LINK_MORE;
	return r;
}

static int kvm_link_complete(struct kvm_link *link, struct kvm_link_grant *grant, gpa_t gpa,
			     const struct kvm_link_call *call)
{
	struct kvm_link_queue *queue = grant->queue;
	gpa_t entry = queue->args.used + offsetof(struct vring_used, ring) +
		      queue->next_used % queue->args.size * sizeof(struct vring_used_elem);
	u32 used = call->used;

	if (used > grant->writable || call->len > used)
		return -ERANGE;
	if (kvm_link_copy(link, grant, gpa, 0, call->len, true))
		used = 0;
	/*
	 * Suppress kicks before completing, so that the client does not kick
	 * for its next chain.
	 */
	if (call->flags & KVM_LINK_CALL_QUIET)
		kvm_link_set_quiet(link, queue->args.channel, true);

	kvm_link_store(queue, entry, grant->head);
	kvm_link_store(queue, entry + 2, 0);
	kvm_link_store(queue, entry + 4, lower_16_bits(used));
	kvm_link_store(queue, entry + 6, upper_16_bits(used));
	kvm_link_free_grant(link, grant);
	/* Make the data and the used entry visible before the used index. */
	smp_wmb();
	kvm_link_store(queue, queue->args.used + offsetof(struct vring_used, idx),
		       ++queue->next_used);
	/* Pairs with the client's barrier between clearing its flag and reading the index. */
	smp_mb();
	if (!(kvm_link_load(queue, queue->args.avail) & VRING_AVAIL_F_NO_INTERRUPT)) {
		link->stats.interrupts++;
		eventfd_signal(queue->call);
	}
	return 0;
}

static int kvm_link_dispatch(struct kvm_link *link, gpa_t gpa, struct kvm_link_call *call)
{
	struct kvm_link_grant *grant;

	if (!link->server)
		return -ENODEV;
	link->stats.hypercalls++;
	if (call->op == KVM_LINK_OP_TAKE)
		return kvm_link_take(link, gpa, call);

	grant = xa_load(&link->grants, call->grant % KVM_LINK_MAX_GRANTS);
	if (!grant || grant->id != call->grant)
		return -ENOENT;
	if (!grant->queue->kick)
		return -EAGAIN;
	if (call->op == KVM_LINK_OP_COMPLETE)
		return kvm_link_complete(link, grant, gpa, call);
	return kvm_link_copy(link, grant, gpa, call->offset, call->len,
			     call->op == KVM_LINK_OP_WRITE);
}

/* Like halt polling, stop as soon as the vCPU or its CPU has other work. */
static void kvm_link_poll(struct kvm_link *link, struct kvm_vcpu *vcpu, unsigned int channel,
			  u32 ns)
{
	ktime_t stop = ktime_add_ns(ktime_get(), ns);
	bool done;

	do {
		guard(mutex)(&link->lock);
		if (!link->server)
			return;
		kvm_link_set_quiet(link, channel, true);
		done = kvm_link_find_chain(link, channel);
		kvm_link_unpin(link);
	} while (!done && kvm_vcpu_can_poll(ktime_get(), stop) && !kvm_request_pending(vcpu) &&
		 !kvm_arch_dy_runnable(vcpu) && !__xfer_to_guest_mode_work_pending());
}

long kvm_link_call(struct kvm_link *link, struct kvm_vcpu *vcpu, gpa_t gpa,
		   struct kvm_link_call *call)
{
	int r;

	if (call->op > KVM_LINK_OP_COMPLETE || call->flags & ~KVM_LINK_CALL_QUIET ||
	    call->channel >= KVM_LINK_MAX_CHANNELS || call->poll_ns > KVM_LINK_MAX_POLL_NS)
		return -EINVAL;
	call->channel = array_index_nospec(call->channel, KVM_LINK_MAX_CHANNELS);

	if (call->op == KVM_LINK_OP_TAKE && call->poll_ns)
		kvm_link_poll(link, vcpu, call->channel, call->poll_ns);

	guard(mutex)(&link->lock);
	r = kvm_link_dispatch(link, gpa, call);
	kvm_link_unpin(link);
	return r;
}
