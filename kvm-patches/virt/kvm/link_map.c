// SPDX-License-Identifier: GPL-2.0-only
/*
 * Links between VMs: exposing pages of the server as a file that the client's
 * VMM maps.
 *
 * A map needs only one VMA, however scattered its pages are.  KVM treats it
 * like any other memory of the client: pages are faulted in, and are removed
 * through the MMU notifier.
 */
#include <linux/anon_inodes.h>
#include <linux/file.h>
#include <linux/mmu_notifier.h>
#include <linux/sched/mm.h>

#include "link.h"

/*
 * Indexed by pfn.  Each value has the owner id of the link that maps the page
 * in its upper 32 bits, and the number of that link's uses in the lower.
 */
static DEFINE_XARRAY_FLAGS(kvm_link_claims, XA_FLAGS_ACCOUNT);
static DEFINE_MUTEX(kvm_link_claims_lock);

/**
 * struct kvm_link_map - the object behind a map's file
 * @link: a reference to the link
 * @node: entry in the link's list, for as long as the map holds its pages
 * @mm: the server's mm, which is charged for @pages
 * @inode: the inode of the map's file, which no other file shares
 * @writable: whether the client may write
 * @nr_pages: the size of the map
 * @pages: pinned RAM, or NULL for device memory
 * @nr_pinned: how many entries of @pages have been pinned
 * @io_pfn: the first pfn, for device memory
 * @notifier: watches the server's mapping of device memory, which cannot be pinned
 * @nr_claimed: how many pages are in kvm_link_claims
 * @lock: serializes faults with revocation
 * @revoked: every offset maps @scratch, since a SIGBUS would kill the client
 * @scratch: an initially zeroed page that belongs to neither VM
 */
struct kvm_link_map {
	struct kvm_link *link;
	struct list_head node;
	struct mm_struct *mm;
	struct inode *inode;
	bool writable;
	unsigned long nr_pages;
	struct page **pages;
	unsigned long nr_pinned;
	unsigned long io_pfn;
	struct mmu_interval_notifier notifier;
	unsigned long nr_claimed;
	struct mutex lock;	/* inside the client's mmap_lock */
	bool revoked;
	struct page *scratch;
};

static unsigned long kvm_link_map_pfn(struct kvm_link_map *map, unsigned long index)
{
	return map->pages ? page_to_pfn(map->pages[index]) : map->io_pfn + index;
}

static vm_fault_t kvm_link_map_fault(struct vm_fault *vmf)
{
	struct kvm_link_map *map = vmf->vma->vm_file->private_data;

	if (vmf->pgoff >= map->nr_pages)
		return VM_FAULT_SIGBUS;

	guard(mutex)(&map->lock);
	/* PAT gives the page the cache type of its other mappings. */
	return vmf_insert_pfn(vmf->vma, vmf->address, map->revoked ? page_to_pfn(map->scratch) :
			      kvm_link_map_pfn(map, vmf->pgoff));
}

static const struct vm_operations_struct kvm_link_map_vm_ops = {
	.fault = kvm_link_map_fault,
};

bool kvm_link_is_map(struct vm_area_struct *vma)
{
	return vma->vm_ops == &kvm_link_map_vm_ops;
}

static int kvm_link_map_mmap(struct file *file, struct vm_area_struct *vma)
{
	struct kvm_link_map *map = file->private_data;

	if (!(vma->vm_flags & VM_MAYSHARE) || vma->vm_pgoff > map->nr_pages ||
	    vma_pages(vma) > map->nr_pages - vma->vm_pgoff)
		return -EINVAL;
	vm_flags_set(vma, VM_IO | VM_PFNMAP | VM_DONTEXPAND | VM_DONTDUMP);
	vma->vm_ops = &kvm_link_map_vm_ops;
	return 0;
}

static void kvm_link_map_revoke(struct kvm_link_map *map)
{
	guard(mutex)(&map->lock);
	if (!map->revoked && map->inode)
		unmap_mapping_range(map->inode->i_mapping, 0, 0, true);
	WRITE_ONCE(map->revoked, true);
}

struct kvm_link_revocation {
	struct kvm_link_map *map;
	struct work_struct work;
	struct completion done;
};

static void kvm_link_map_revoke_work(struct work_struct *work)
{
	struct kvm_link_revocation *r = container_of(work, struct kvm_link_revocation, work);

	kvm_link_map_revoke(r->map);
	complete(&r->done);
}

/*
 * Called when the device is disabled or reset, or is taken from the server.
 * Revoking the map runs the client's MMU notifiers, which must not nest inside
 * this notifier, so a worker does it.  Waiting for the worker cannot deadlock:
 * reclaim never touches device memory, and a map is never backed by another
 * map.
 */
static bool kvm_link_map_invalidate(struct mmu_interval_notifier *notifier,
				    const struct mmu_notifier_range *range, unsigned long seq)
{
	struct kvm_link_revocation r = {
		.map = container_of(notifier, struct kvm_link_map, notifier),
	};

	if (!mmu_notifier_range_blockable(range))
		return false;
	mmu_interval_set_seq(notifier, seq);
	/*
	 * After revocation the range may hold ordinary memory, so this call may
	 * come from reclaim and must not wait for a worker.
	 */
	if (READ_ONCE(r.map->revoked))
		return true;

	init_completion(&r.done);
	INIT_WORK_ONSTACK(&r.work, kvm_link_map_revoke_work);
	queue_work(system_unbound_wq, &r.work);
	wait_for_completion(&r.done);
	destroy_work_on_stack(&r.work);
	return true;
}

static const struct mmu_interval_notifier_ops kvm_link_map_notifier_ops = {
	.invalidate = kvm_link_map_invalidate,
};

/*
 * Adds @delta to the link's use count of a page.  Can fail only if @delta is
 * positive.
 */
static int kvm_link_claim(struct kvm_link *link, unsigned long pfn, int delta)
{
	unsigned long unused = (unsigned long)link->owner << 32, claim;
	void *entry;

	guard(mutex)(&kvm_link_claims_lock);
	entry = xa_load(&kvm_link_claims, pfn);
	claim = entry ? xa_to_value(entry) : unused;
	if (upper_32_bits(claim) != link->owner)
		return -EBUSY;
	claim += delta;
	return xa_err(xa_store(&kvm_link_claims, pfn, claim == unused ? NULL : xa_mk_value(claim),
			       GFP_KERNEL_ACCOUNT));
}

/* Revokes the map, and releases the server's pages and mm. */
static void kvm_link_map_end(struct kvm_link_map *map)
{
	kvm_link_map_revoke(map);
	if (map->notifier.mm)
		mmu_interval_notifier_remove(&map->notifier);
	while (map->nr_claimed) {
		kvm_link_claim(map->link, kvm_link_map_pfn(map, --map->nr_claimed), -1);
		cond_resched();
	}
	if (map->pages) {
		unpin_user_pages_dirty_lock(map->pages, map->nr_pinned, map->writable);
		atomic64_sub(map->nr_pages, &map->mm->pinned_vm);
		kvfree(map->pages);
	}
	mmdrop(map->mm);
}

static void kvm_link_map_remove(struct kvm_link_map *map)
{
	list_del_init(&map->node);
	map->link->stats.mapped_pages -= map->nr_pages;
	kvm_link_map_end(map);
}

void kvm_link_end_maps(struct kvm_link *link)
{
	struct kvm_link_map *map, *next;

	list_for_each_entry_safe(map, next, &link->maps, node)
		kvm_link_map_remove(map);
}

static void kvm_link_map_free(struct kvm_link_map *map)
{
	if (map->scratch)
		put_page(map->scratch);
	kvm_link_put(map->link);
	kfree(map);
}

static int kvm_link_map_release(struct inode *inode, struct file *file)
{
	struct kvm_link_map *map = file->private_data;

	scoped_guard(mutex, &map->link->lock) {
		if (!list_empty(&map->node))
			kvm_link_map_remove(map);
	}
	kvm_link_map_free(map);
	return 0;
}

static const struct file_operations kvm_link_map_fops = {
	.owner		= THIS_MODULE,
	.mmap		= kvm_link_map_mmap,
	.release	= kvm_link_map_release,
};

/* The run must lie in one memslot, which the server itself can write. */
static unsigned long kvm_link_run_hva(struct kvm *kvm, const struct kvm_link_run *run)
{
	gfn_t gfn = gpa_to_gfn(run->gpa);
	struct kvm_memory_slot *slot;

	guard(srcu)(&kvm->srcu);
	slot = gfn_to_memslot(kvm, gfn);
	if (!kvm_is_visible_memslot(slot) ||
	    PHYS_PFN(run->len) > slot->base_gfn + slot->npages - gfn)
		return KVM_HVA_ERR_BAD;
	return gfn_to_hva_memslot(slot, gfn);
}

static bool kvm_link_is_io(struct mm_struct *mm, unsigned long hva)
{
	struct vm_area_struct *vma;
	bool io;

	mmap_read_lock(mm);
	vma = vma_lookup(mm, hva);
	io = vma && vma->vm_flags & VM_PFNMAP;
	mmap_read_unlock(mm);
	return io;
}

static int kvm_link_map_follow(struct kvm_link_map *map, unsigned long hva, unsigned long index)
{
	struct follow_pfnmap_args args = { .vma = vma_lookup(map->mm, hva), .address = hva };
	bool usable;

	if (!args.vma || kvm_link_is_map(args.vma))
		return -EFAULT;
	if (follow_pfnmap_start(&args) &&
	    (fixup_user_fault(map->mm, hva, FAULT_FLAG_WRITE | FAULT_FLAG_REMOTE, NULL) ||
	     follow_pfnmap_start(&args)))
		return -EFAULT;
	if (!index)
		map->io_pfn = args.pfn;
	usable = args.writable && args.pfn == map->io_pfn + index &&
		 !kvm_pfn_to_refcounted_page(args.pfn);
	follow_pfnmap_end(&args);
	return usable ? 0 : -EFAULT;
}

static int kvm_link_map_io(struct kvm_link_map *map, unsigned long hva)
{
	unsigned long i;
	int r;

	/*
	 * Register first, so that any change to the pfns looked up below
	 * revokes the map.
	 */
	r = mmu_interval_notifier_insert(&map->notifier, map->mm, hva, PFN_PHYS(map->nr_pages),
					 &kvm_link_map_notifier_ops);
	if (r) {
		map->notifier.mm = NULL;
		return r;
	}
	/*
	 * Wait for any invalidation that began before the notifier was
	 * registered.
	 */
	mmu_interval_read_begin(&map->notifier);

	mmap_read_lock(map->mm);
	for (i = 0; !r && i < map->nr_pages; i++) {
		r = kvm_link_map_follow(map, hva + PFN_PHYS(i), i);
		cond_resched();
	}
	mmap_read_unlock(map->mm);
	return r;
}

static int kvm_link_map_ram(struct kvm_link_map *map, struct kvm *kvm,
			    const struct kvm_link_run *runs, u32 nr_runs)
{
	u32 i;

	map->pages = kvmalloc_array(map->nr_pages, sizeof(*map->pages), GFP_KERNEL_ACCOUNT);
	if (!map->pages ||
	    (u64)atomic64_add_return(map->nr_pages, &map->mm->pinned_vm) > map->link->max_pinned)
		return -ENOMEM;

	for (i = 0; i < nr_runs; i++) {
		unsigned long hva = kvm_link_run_hva(kvm, &runs[i]);
		long got, wanted = PHYS_PFN(runs[i].len);

		if (kvm_is_error_hva(hva))
			return -EFAULT;
		/*
		 * Pin for writing even if the map is read-only.  Otherwise
		 * copy-on-write could later give the server a different page.
		 */
		mmap_read_lock(map->mm);
		got = pin_user_pages_remote(map->mm, hva, wanted, FOLL_WRITE | FOLL_LONGTERM,
					    map->pages + map->nr_pinned, NULL);
		mmap_read_unlock(map->mm);
		map->nr_pinned += max(got, 0L);
		if (got != wanted)
			return got < 0 ? got : -EFAULT;
	}
	return 0;
}

static int kvm_link_map_fill(struct kvm_link_map *map, struct kvm *kvm,
			     const struct kvm_link_run *runs, u32 nr_runs)
{
	unsigned long hva = kvm_link_run_hva(kvm, runs);
	int r;

	if (!mmget_not_zero(map->mm))
		return -ENODEV;
	if (nr_runs == 1 && !kvm_is_error_hva(hva) && kvm_link_is_io(map->mm, hva))
		r = kvm_link_map_io(map, hva);
	else
		r = kvm_link_map_ram(map, kvm, runs, nr_runs);
	mmput(map->mm);

	while (!r && map->nr_claimed < map->nr_pages) {
		r = kvm_link_claim(map->link, kvm_link_map_pfn(map, map->nr_claimed), 1);
		map->nr_claimed += !r;
		cond_resched();
	}
	return r;
}

/* On success the file owns the map. */
static int kvm_link_map_publish(struct kvm_link_map *map)
{
	struct kvm_link *link = map->link;
	struct file *file;
	int fd;

	guard(mutex)(&link->lock);
	if (!link->server)
		return -ENODEV;
	if (map->nr_pages > KVM_LINK_MAX_MAP_PAGES - link->stats.mapped_pages)
		return -ENOMEM;

	fd = get_unused_fd_flags(O_CLOEXEC);
	if (fd < 0)
		return fd;
	/* The access mode keeps mmap() and mprotect() from making a map writable. */
	file = anon_inode_create_getfile("[kvm-link-map]", &kvm_link_map_fops, map,
					 map->writable ? O_RDWR : O_RDONLY, NULL);
	if (IS_ERR(file)) {
		put_unused_fd(fd);
		return PTR_ERR(file);
	}
	scoped_guard(mutex, &map->lock)
		map->inode = file_inode(file);
	list_add(&map->node, &link->maps);
	link->stats.mapped_pages += map->nr_pages;
	fd_install(fd, file);
	return fd;
}

int kvm_link_map(struct kvm_link *link, const struct kvm_link_map_args *args)
{
	struct kvm_link_run *runs __free(kvfree) = NULL;
	unsigned long nr_pages = 0;
	struct kvm_link_map *map;
	struct kvm *kvm;
	int i, r;

	if (args->flags & ~KVM_LINK_MAP_WRITE || !args->nr_runs ||
	    args->nr_runs > KVM_LINK_MAX_MAP_PAGES)
		return -EINVAL;
	runs = kvmalloc_array(args->nr_runs, sizeof(*runs), GFP_KERNEL_ACCOUNT);
	if (!runs)
		return -ENOMEM;
	if (copy_from_user(runs, u64_to_user_ptr(args->runs), args->nr_runs * sizeof(*runs)))
		return -EFAULT;
	for (i = 0; i < args->nr_runs; i++) {
		if (!runs[i].len || !PAGE_ALIGNED(runs[i].gpa | runs[i].len))
			return -EINVAL;
		nr_pages += PHYS_PFN(runs[i].len);
		if (nr_pages > KVM_LINK_MAX_MAP_PAGES)
			return -ENOMEM;
	}

	/*
	 * Pinning is slow, so do it with a reference to the VM instead of the
	 * link's lock, which would block copies.
	 */
	scoped_guard(mutex, &link->lock) {
		if (!link->server || !kvm_get_kvm_safe(link->server))
			return -ENODEV;
		kvm = link->server;
	}

	r = -ENOMEM;
	map = kzalloc(sizeof(*map), GFP_KERNEL_ACCOUNT);
	if (!map)
		goto out;
	kref_get(&link->kref);
	mmgrab(kvm->mm);
	mutex_init(&map->lock);
	map->link = link;
	map->mm = kvm->mm;
	map->writable = args->flags & KVM_LINK_MAP_WRITE;
	map->nr_pages = nr_pages;
	map->scratch = alloc_page(GFP_KERNEL_ACCOUNT | __GFP_ZERO);
	if (map->scratch)
		r = kvm_link_map_fill(map, kvm, runs, args->nr_runs) ?:
		    kvm_link_map_publish(map);
	if (r < 0) {
		kvm_link_map_end(map);
		kvm_link_map_free(map);
	}
out:
	kvm_put_kvm(kvm);
	return r;
}
