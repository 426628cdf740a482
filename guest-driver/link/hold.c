// SPDX-License-Identifier: GPL-2.0
/*
 * Holds. A hold finds the pages behind a mapping of the engine's, for the relay to show to a
 * guest. Its MMU notifier takes them back from the guest before the engine's mapping changes.
 *
 * The notifier is the only protection for the pages of a VM_PFNMAP mapping, which may have no
 * reference count. Ordinary pages are pinned as well, so that they do not migrate.
 */
#include <linux/memory_hotplug.h>
#include <linux/mm.h>
#include <linux/mmu_notifier.h>
#include <linux/sched/signal.h>

#include "link.h"

#define LINK_PIN_BATCH		64UL
#define LINK_MAX_ATTEMPTS	8

/**
 * struct link_hold - the pages of one mapping; all but @live is constant once it has an id
 * @write: the guest may write the pages
 * @io: the pages may be device memory
 * @pinned: the pages are ordinary ones, and are pinned
 * @live: the relay may know of the pages; cleared once it has given them back
 * @token: identifies the hold in a REVOKE, or 0 if only ending the session takes the pages back
 * @notifier: watches the mapping while @session is set
 * @session: the owner
 * @cache: VIRTIO_DEVFILE_CACHE_*, the strictest among the pages
 * @nr_pages: the number of pages
 * @max_pages: the limit on @nr_pages
 * @nr_runs: the length of @runs
 * @max_runs: the capacity of @runs
 * @runs: the pages, in order
 */
struct link_hold {
	bool write;
	bool io;
	bool pinned;
	bool live;
	u32 token;
	struct mmu_interval_notifier notifier;
	struct link_session *session;
	u32 cache;
	unsigned long nr_pages;
	unsigned long max_pages;
	u32 nr_runs;
	u32 max_runs;
	struct virtio_devfile_link_run *runs;
};

/* The real driver is about to move or free the pages, or the engine has died. */
static bool link_hold_invalidate(struct mmu_interval_notifier *notifier,
				 const struct mmu_notifier_range *range, unsigned long seq)
{
	struct link_hold *hold = container_of(notifier, struct link_hold, notifier);
	bool engine_died = range->event == MMU_NOTIFY_RELEASE;

	if (!mmu_notifier_range_blockable(range))
		return false;
	mmu_interval_set_seq(notifier, seq);
	smp_mb();	/* pairs with link_hold_take() */
	if (!READ_ONCE(hold->live))
		return true;

	if (hold->token && !engine_died)
		link_session_revoke(hold->session, hold->token);
	else if (!engine_died || !hold->pinned)
		link_session_halt(hold->session);
	/* Clear the flag only now, so that a concurrent invalidation also waits for the relay. */
	WRITE_ONCE(hold->live, false);
	return true;
}

static const struct mmu_interval_notifier_ops link_hold_notifier_ops = {
	.invalidate = link_hold_invalidate,
};

static void link_hold_empty(struct link_hold *hold)
{
	u32 i;

	for (i = 0; i < hold->nr_runs && hold->pinned; i++) {
		unsigned long pfn = PHYS_PFN(le64_to_cpu(hold->runs[i].address));
		unsigned long count = PHYS_PFN(le64_to_cpu(hold->runs[i].len));

		unpin_user_page_range_dirty_lock(pfn_to_page(pfn), count, hold->write);
		cond_resched();
	}
	hold->nr_runs = 0;
	hold->nr_pages = 0;
}

static void link_hold_free(struct link_hold *hold)
{
	if (hold->session)
		mmu_interval_notifier_remove(&hold->notifier);
	link_hold_empty(hold);
	kvfree(hold->runs);
	kfree(hold);
}

/* Adds a page. On success the hold takes over the caller's pin on it, if there is one. */
static int link_hold_append(struct link_hold *hold, unsigned long pfn)
{
	struct virtio_devfile_link_run *run = hold->nr_runs ? &hold->runs[hold->nr_runs - 1] : NULL;
	u64 address = PFN_PHYS(pfn);

	if (hold->nr_pages == hold->max_pages)
		return -ENOMEM;
	if (!run || le64_to_cpu(run->address) + le64_to_cpu(run->len) != address) {
		if (hold->nr_runs == hold->max_runs)
			return -ENOMEM;
		run = &hold->runs[hold->nr_runs++];
		run->address = cpu_to_le64(address);
		run->len = 0;
	}
	le64_add_cpu(&run->len, PAGE_SIZE);
	hold->nr_pages++;
	return 0;
}

static void link_hold_note_cache(struct link_hold *hold, pgprot_t prot)
{
	u32 cache = VIRTIO_DEVFILE_CACHE_WB;

	if (pgprot_val(prot) == pgprot_val(pgprot_noncached(prot)))
		cache = VIRTIO_DEVFILE_CACHE_UC;
	else if (pgprot_val(prot) == pgprot_val(pgprot_writecombine(prot)))
		cache = VIRTIO_DEVFILE_CACHE_WC;
	hold->cache = max(hold->cache, cache);
}

static int link_hold_pin(struct link_hold *hold, unsigned long address, unsigned long end)
{
	unsigned int flags = FOLL_LONGTERM | (hold->write ? FOLL_WRITE : 0);
	struct page *pages[LINK_PIN_BATCH];

	while (address < end) {
		long i, got;

		got = pin_user_pages(address, min(PHYS_PFN(end - address), LINK_PIN_BATCH), flags,
				     pages);
		if (got <= 0)
			return got ?: -EFAULT;
		for (i = 0; i < got; i++) {
			if (link_hold_append(hold, page_to_pfn(pages[i]))) {
				unpin_user_pages(&pages[i], got - i);
				return -ENOMEM;
			}
		}
		address += got * PAGE_SIZE;
	}
	return 0;
}

static bool link_pfn_is_ram(unsigned long pfn)
{
	struct page *page = pfn_to_online_page(pfn);

	/* Holes in RAM also have struct pages, which are marked reserved. */
	return page && (!PageReserved(page) || page_is_ram(pfn));
}

/* Returns -EAGAIN if the page must be faulted in first. */
static int link_hold_follow_one(struct link_hold *hold, struct vm_area_struct *vma,
				unsigned long address)
{
	struct follow_pfnmap_args args = { .vma = vma, .address = address };

	if (follow_pfnmap_start(&args))
		return -EAGAIN;
	if (hold->write && !args.writable) {
		follow_pfnmap_end(&args);
		return -EAGAIN;
	}
	link_hold_note_cache(hold, args.pgprot);
	follow_pfnmap_end(&args);
	if (link_pfn_is_ram(args.pfn) ? PageSlab(pfn_to_page(args.pfn)) : !hold->io)
		return -EREMOTE;
	return link_hold_append(hold, args.pfn);
}

static int link_hold_follow(struct link_hold *hold, struct vm_area_struct *vma,
			    unsigned long address, unsigned long end)
{
	unsigned int flags = hold->write ? FAULT_FLAG_WRITE : 0;

	for (; address < end; address += PAGE_SIZE) {
		int err = link_hold_follow_one(hold, vma, address);

		/* A driver that tracks writes maps the page read-only at the first fault. */
		for (int faults = 0; err == -EAGAIN && faults < 2; faults++)
			err = fixup_user_fault(vma->vm_mm, address, flags, NULL) ?:
			      link_hold_follow_one(hold, vma, address);
		if (err)
			return err == -EAGAIN ? -EFAULT : err;
		if (fatal_signal_pending(current))
			return -EINTR;
		cond_resched();
	}
	return 0;
}

/* Finds the pages of a range, which must lie in one VMA. */
static int link_hold_fill(struct link_hold *hold, unsigned long address, unsigned long end)
{
	vm_flags_t needed = hold->write ? VM_WRITE : VM_READ;
	struct vm_area_struct *vma;
	int err;

	if (mmap_read_lock_killable(current->mm))
		return -EINTR;
	vma = vma_lookup(current->mm, address);
	if (!vma || end > vma->vm_end || !(vma->vm_flags & needed)) {
		err = -EFAULT;
	} else if (vma->vm_flags & (VM_IO | VM_PFNMAP)) {
		err = link_hold_follow(hold, vma, address, end);
	} else {
		hold->pinned = true;
		link_hold_note_cache(hold, vma->vm_page_prot);
		err = link_hold_pin(hold, address, end);
	}
	mmap_read_unlock(current->mm);
	return err;
}

static int link_hold_take(struct link_hold *hold, struct link_session *session,
			  unsigned long address, unsigned long end)
{
	int attempts, err;

	err = mmu_interval_notifier_insert(&hold->notifier, current->mm, address, end - address,
					   &link_hold_notifier_ops);
	if (err)
		return err;
	hold->session = session;

	/*
	 * Retry, since our own fault may move the buffer, for instance to where the CPU can reach
	 * it.
	 */
	for (attempts = 0; attempts < LINK_MAX_ATTEMPTS; attempts++) {
		unsigned long seq = mmu_interval_read_begin(&hold->notifier);

		err = link_hold_fill(hold, address, end);
		WRITE_ONCE(hold->live, !err);
		smp_mb();	/* either an invalidation sees @live, or the check below sees it */
		if (!mmu_interval_check_retry(&hold->notifier, seq))
			return err;
		/*
		 * An invalidation that saw @live has revoked the token, so the relay will ask
		 * again.
		 */
		WRITE_ONCE(hold->live, false);
		link_hold_empty(hold);
	}
	return -EAGAIN;
}

/* Shrinks the array of runs to the length that is used. */
static int link_hold_trim(struct link_hold *hold)
{
	void *runs = kvmemdup(hold->runs, hold->nr_runs * sizeof(*hold->runs), GFP_KERNEL_ACCOUNT);

	if (!runs)
		return -ENOMEM;
	kvfree(hold->runs);
	hold->runs = runs;
	return 0;
}

static struct link_hold *link_hold_alloc(const struct link_holds *holds,
					 const struct virtio_devfile_link_hold *args)
{
	/*
	 * Limit the held pages, so that a guest that maps /dev/zero leaves this VM memory to run
	 * in.
	 */
	unsigned long page_limit = totalram_pages() / 4 * 3;
	struct link_hold *hold = kzalloc(sizeof(*hold), GFP_KERNEL_ACCOUNT);

	if (!hold)
		return NULL;
	hold->write = args->flags & VIRTIO_DEVFILE_LINK_HOLD_WRITE;
	hold->io = args->flags & VIRTIO_DEVFILE_LINK_HOLD_IO;
	hold->max_pages = page_limit - min(page_limit, holds->nr_pages);
	hold->token = args->id;
	hold->max_runs = min_t(u64, min_t(u32, args->nr_runs, VIRTIO_DEVFILE_LINK_MAX_RUNS),
			       PHYS_PFN(args->len));
	hold->runs = kvmalloc_array(hold->max_runs, sizeof(*hold->runs), GFP_KERNEL_ACCOUNT);
	if (!hold->runs) {
		kfree(hold);
		return NULL;
	}
	return hold;
}

int link_hold(struct link_holds *holds, struct virtio_devfile_link_hold __user *user)
{
	struct link_session *session = container_of(holds, struct link_session, holds);
	struct virtio_devfile_link_hold args;
	struct link_hold *hold;
	u64 end;
	int err;

	if (copy_from_user(&args, user, sizeof(args)))
		return -EFAULT;
	if (!args.len || !PAGE_ALIGNED(args.address | args.len) ||
	    check_add_overflow(args.address, args.len, &end) ||
	    args.flags & ~(VIRTIO_DEVFILE_LINK_HOLD_WRITE | VIRTIO_DEVFILE_LINK_HOLD_IO))
		return -EINVAL;

	guard(mutex)(&holds->lock);
	hold = link_hold_alloc(holds, &args);
	if (!hold)
		return -ENOMEM;
	err = link_hold_take(hold, session, args.address, end) ?: link_hold_trim(hold);
	if (err)
		goto err_free;
	err = xa_alloc_cyclic(&holds->by_id, &args.id, hold, xa_limit_31b, &holds->next_id,
			      GFP_KERNEL_ACCOUNT);
	if (err < 0)
		goto err_free;

	args.nr_runs = hold->nr_runs;
	args.cache = hold->cache;
	args.flags = hold->pinned ? VIRTIO_DEVFILE_LINK_HOLD_PINNED : 0;
	if (copy_to_user(u64_to_user_ptr(args.runs), hold->runs,
			 array_size(hold->nr_runs, sizeof(*hold->runs))) ||
	    copy_to_user(user, &args, sizeof(args))) {
		err = -EFAULT;
		goto err_erase;
	}
	holds->nr_pages += hold->nr_pages;
	return 0;

err_erase:
	xa_erase(&holds->by_id, args.id);
err_free:
	link_hold_free(hold);
	return err;
}

int link_drop(struct link_holds *holds, unsigned long id)
{
	struct link_hold *hold;

	guard(mutex)(&holds->lock);
	hold = xa_erase(&holds->by_id, id);
	if (!hold)
		return -ENOENT;
	holds->nr_pages -= hold->nr_pages;
	link_hold_free(hold);
	return 0;
}

void link_holds_init(struct link_holds *holds)
{
	mutex_init(&holds->lock);
	xa_init_flags(&holds->by_id, XA_FLAGS_ALLOC1);
}

void link_holds_exit(struct link_holds *holds)
{
	struct link_hold *hold;
	unsigned long id;

	xa_for_each(&holds->by_id, id, hold)
		link_hold_free(hold);
	xa_destroy(&holds->by_id);
	mutex_destroy(&holds->lock);
}
