// SPDX-License-Identifier: GPL-2.0
/*
 * Shadows: mappings of guest RAM that copy a real driver's pages, where no window can show them.
 *
 * A fault reads a page from the engine's mapping. The first write to the page saves a clean copy,
 * its twin, so that only the bytes which the program has changed go back: a sound driver clears
 * what it has played while the program writes beside it. At each of the spec's sync points,
 * changes go back and all pages are dropped. Timers do the same for a program that makes no call,
 * such as one that draws into a buffer which is on the screen.
 *
 * Two shadows of one node may copy the same buffer, as those of dmix's clients do. The guest
 * cannot tell when they do, so a page at one offset is dirty in at most one of them.
 */
#include <linux/file.h>
#include <linux/highmem.h>
#include <linux/mm.h>
#include <linux/pagemap.h>

#include "../node/file.h"
#include "../node/user_mem.h"
#include "../virtio/device.h"
#include "shadow.h"

#define DEVFILE_PIECE_PAGES	(VIRTIO_DEVFILE_MAX_SHADOW_PIECE / PAGE_SIZE)
/* What a fault reads unless the program seems to be going through the whole buffer. */
#define DEVFILE_FIRST_READ_PAGES 4UL
/* Well below a sound card's usual period. */
#define DEVFILE_WRITEBACK_DELAY	msecs_to_jiffies(2)
/* How long a page is trusted without a sync point. Most programs are done with a frame by then. */
#define DEVFILE_EXPIRY_DELAY	msecs_to_jiffies(100)

/* Marks a page that was due to be dropped, but was pinned or in the middle of a fault. */
#define DEVFILE_PAGE_STALE	XA_MARK_0

/**
 * struct devfile_shadow - the state of one mmap call that has become a shadow
 * @vmas: counts the VMAs that fork, mremap and partial munmap have made of the mapping
 * @file: the mapped file
 * @link: in the node's list, unless the mapping is anonymous
 * @id: identifies the shadow to the back end; reserved among the ids of the file's regions
 * @pgoff: the file offset of the first page
 * @end: the file offset of the page after the last
 * @pages: by file offset
 * @twins: for each page that a program may have written, what it held before
 * @reader: the task that last faulted on the shadow; only compared
 * @late: a write that its sender has stopped waiting for, or NULL; holds a reference
 * @gone: the device has gone, so @pages hold the only copy of the data, and are never dropped
 */
struct devfile_shadow {
	refcount_t vmas;
	struct file *file;
	struct list_head link;
	u32 id;
	pgoff_t pgoff;
	pgoff_t end;
	struct xarray pages;
	struct xarray twins;
	struct task_struct *reader;
	struct devfile_call *late;
	bool gone;
};

static struct devfile_shadows *devfile_shadows_of(const struct devfile_shadow *shadow)
{
	return &devfile_file_node(shadow->file)->shadows;
}

static struct devfile_call *devfile_shadow_call(struct devfile_shadow *shadow, u16 op, u64 offset,
						u64 len, size_t data_len, size_t results_len)
{
	struct virtio_devfile_shadow *body;
	struct devfile_call *call;

	call = devfile_file_call(shadow->file, op, sizeof(*body) + data_len, results_len);
	if (!call)
		return NULL;
	body = devfile_call_body(call);
	body->offset = cpu_to_le64(offset);
	body->len = cpu_to_le64(len);
	body->id = cpu_to_le32(shadow->id);
	return call;
}

/* Runs a call on a shadow. If the device has gone, sets @gone and returns success. */
static int devfile_shadow_run(struct devfile_shadow *shadow, struct devfile_call *call,
			      enum devfile_wait how)
{
	int err = shadow->gone ? -ENODEV : devfile_call_run(call, how, 0);

	shadow->gone = err == -ENODEV;
	return shadow->gone ? 0 : err;
}

static void devfile_drop_page(struct xarray *pages, pgoff_t index)
{
	struct page *page = xa_erase(pages, index);

	if (page)
		devfile_shadow_page_put(page);
}

/*
 * Keeps a call from overtaking a late write. A timer gives up, so that it piles up no calls for a
 * back end that does not answer. A dying task goes on, since its data would otherwise be lost.
 */
static int devfile_shadow_await_late(struct devfile_shadow *shadow)
{
	if (!shadow->late)
		return 0;
	if (!try_wait_for_completion(&shadow->late->done)) {
		if (current->flags & PF_KTHREAD)
			return -EBUSY;
		if (current->flags & PF_EXITING || wait_for_completion_killable(&shadow->late->done))
			return 0;
	}
	devfile_call_put(shadow->late);
	shadow->late = NULL;
	return 0;
}

/* Sends the run of consecutive dirty pages that starts at @first. The caller has unmapped them. */
static int devfile_shadow_write(struct devfile_shadow *shadow, pgoff_t first, pgoff_t last,
				pgoff_t *next)
{
	DECLARE_BITMAP(pinned, DEVFILE_PIECE_PAGES);
	struct devfile_call *call;
	unsigned long i, count = 1;
	u8 *old, *new;
	int err;

	err = devfile_shadow_await_late(shadow);
	if (err)
		return err;
	while (count < DEVFILE_PIECE_PAGES / 2 && first + count <= last &&
	       xa_load(&shadow->twins, first + count))
		count++;
	*next = first + count;
	call = devfile_shadow_call(shadow, VIRTIO_DEVFILE_OP_SHADOW_WRITE,
				   PFN_PHYS(first - shadow->pgoff), PFN_PHYS(count),
				   2 * PFN_PHYS(count), 0);
	if (!call)
		return -ENOMEM;
	old = devfile_call_body(call) + sizeof(struct virtio_devfile_shadow);
	new = old + PFN_PHYS(count);
	for (i = 0; i < count; i++) {
		struct page *page = xa_load(&shadow->pages, first + i);

		/* A pinned page stays dirty, since direct I/O may go on writing to it. */
		__assign_bit(i, pinned, page_ref_count(page) > 1);
		memcpy_from_page(old + PFN_PHYS(i), xa_load(&shadow->twins, first + i), 0, PAGE_SIZE);
		memcpy_from_page(new + PFN_PHYS(i), page, 0, PAGE_SIZE);
	}

	/*
	 * Send the data even if the program is being killed, since it has already made these
	 * writes.
	 */
	if (memcmp(old, new, PFN_PHYS(count)))
		err = devfile_shadow_run(shadow, call, DEVFILE_WAIT_CLEANUP);
	/* The real driver has revoked the pages. Drop the data; the next access gets SIGBUS. */
	if (err == -EFAULT)
		err = 0;
	/* An abandoned write still reaches the engine, so it counts as sent. */
	for (i = 0; i < count && (!err || call->abandoned) && !shadow->gone; i++) {
		if (test_bit(i, pinned) || call->abandoned) {
			memcpy_to_page(xa_load(&shadow->twins, first + i), 0, new + PFN_PHYS(i),
				       PAGE_SIZE);
		} else {
			devfile_drop_page(&shadow->twins, first + i);
			devfile_drop_page(&shadow->pages, first + i);
		}
	}
	if (call->abandoned)
		swap(shadow->late, call);
	if (call)
		devfile_call_put(call);
	return err;
}

/* Unmaps the pages from @first to @last that have an entry in @which: either pages or twins. */
static void devfile_shadow_unmap(struct devfile_shadow *shadow, struct xarray *which, pgoff_t first,
				 pgoff_t last)
{
	pgoff_t index, lowest = ULONG_MAX, highest = 0;
	struct page *page;

	xa_for_each_range(which, index, page, first, last) {
		/*
		 * Wait for a fault under way, which keeps its page locked until it has mapped it.
		 */
		page = xa_load(&shadow->pages, index);
		lock_page(page);
		unlock_page(page);
		lowest = min(lowest, index);
		highest = index;
	}
	if (lowest <= highest)
		unmap_mapping_range(shadow->file->f_mapping, PFN_PHYS(lowest),
				    PFN_PHYS(highest - lowest + 1), false);
}

/*
 * Sends and drops the dirty pages from @first to @last. With @all, drops the clean ones too.
 * Pages that are pinned stay, and with @all are marked as stale.
 */
static int devfile_shadow_flush(struct devfile_shadow *shadow, pgoff_t first, pgoff_t last, bool all)
{
	pgoff_t index = first;
	struct page *page;
	int err = 0;

	if (shadow->gone)
		return 0;
	devfile_shadow_unmap(shadow, all ? &shadow->pages : &shadow->twins, first, last);
	while (!err && xa_find(&shadow->twins, &index, last, XA_PRESENT))
		err = devfile_shadow_write(shadow, index, last, &index);

	if (!all || shadow->gone)
		return err;
	xa_for_each_range(&shadow->pages, index, page, first, last) {
		if (xa_load(&shadow->twins, index) || page_ref_count(page) > 1)
			xa_set_mark(&shadow->pages, index, DEVFILE_PAGE_STALE);
		else
			devfile_drop_page(&shadow->pages, index);
	}
	return err;
}

/* Flushes each of a node's shadows other than @except. */
static int devfile_shadows_flush(struct devfile_shadows *shadows, struct devfile_shadow *except,
				 pgoff_t first, pgoff_t last, bool all)
{
	struct devfile_shadow *shadow;
	int err = 0;

	lockdep_assert_held(&shadows->lock);
	list_for_each_entry(shadow, &shadows->list, link) {
		/*
		 * One instruction may copy between two files' buffers, and needs both pages at
		 * once. So keep the clean pages of another file's shadow that this task has just
		 * faulted on.
		 */
		bool is_source = except && shadow->file != except->file && shadow->reader == current;

		if (shadow != except)
			err = devfile_shadow_flush(shadow, first, last, all && !is_source) ?: err;
	}
	return err;
}

/*
 * A timer must wait if a fault has only just been served, so that the program gets to make its
 * access.
 */
static bool devfile_shadows_postpone(struct devfile_shadows *shadows, struct delayed_work *timer)
{
	if (time_after(jiffies, shadows->last_fault + DEVFILE_WRITEBACK_DELAY))
		return false;
	queue_delayed_work(devfile_wq, timer, DEVFILE_WRITEBACK_DELAY);
	return true;
}

static void devfile_shadows_writeback(struct work_struct *work)
{
	struct devfile_shadows *shadows = container_of(work, struct devfile_shadows, writeback.work);

	guard(mutex)(&shadows->lock);
	if (!devfile_shadows_postpone(shadows, &shadows->writeback))
		devfile_shadows_flush(shadows, NULL, 0, ULONG_MAX, false);
}

static void devfile_shadows_expire(struct work_struct *work)
{
	struct devfile_shadows *shadows = container_of(work, struct devfile_shadows, expiry.work);
	struct devfile_shadow *shadow;

	guard(mutex)(&shadows->lock);
	if (devfile_shadows_postpone(shadows, &shadows->expiry))
		return;
	devfile_shadows_flush(shadows, NULL, 0, ULONG_MAX, true);
	/* A page is still dirty if sending it has failed, or if I/O may go on writing to it. */
	list_for_each_entry(shadow, &shadows->list, link)
		if (!shadow->gone && !xa_empty(&shadow->twins))
			queue_delayed_work(devfile_wq, &shadows->expiry, DEVFILE_EXPIRY_DELAY);
}

void devfile_shadows_init(struct devfile_shadows *shadows)
{
	mutex_init(&shadows->lock);
	INIT_LIST_HEAD(&shadows->list);
	INIT_DELAYED_WORK(&shadows->writeback, devfile_shadows_writeback);
	INIT_DELAYED_WORK(&shadows->expiry, devfile_shadows_expire);
	INIT_LIST_HEAD(&shadows->peer_link);
}

void devfile_shadows_exit(struct devfile_shadows *shadows)
{
	cancel_delayed_work_sync(&shadows->writeback);
	cancel_delayed_work_sync(&shadows->expiry);
}

static int devfile_add_page(struct xarray *pages, pgoff_t index, const void *contents)
{
	struct page *page = devfile_shadow_page_alloc();
	int err;

	if (!page)
		return -ENOMEM;
	memcpy_to_page(page, 0, contents, PAGE_SIZE);
	err = xa_insert(pages, index, page, GFP_KERNEL);
	if (err)
		devfile_shadow_page_put(page);
	return err;
}

/*
 * Stores a page that was read from the engine. A dirty page takes only the bytes that differ from
 * its twin, and so keeps the program's other writes.
 */
static int devfile_shadow_fill(struct devfile_shadow *shadow, pgoff_t index, const u8 *contents)
{
	struct page *page = xa_load(&shadow->pages, index), *twin = xa_load(&shadow->twins, index);
	u8 *now, *before;
	unsigned int i;

	if (!page)
		return devfile_add_page(&shadow->pages, index,
					shadow->gone ? page_address(ZERO_PAGE(0)) : contents);
	xa_clear_mark(&shadow->pages, index, DEVFILE_PAGE_STALE);
	if (shadow->gone)
		return 0;
	now = page_address(page);
	if (!twin) {
		memcpy(now, contents, PAGE_SIZE);
		return 0;
	}
	before = page_address(twin);
	for (i = 0; i < PAGE_SIZE; i++) {
		if (contents[i] != before[i]) {
			before[i] = contents[i];
			now[i] = contents[i];
		}
	}
	return 0;
}

/* Reads @count pages from the engine. Once the device has gone, missing pages are zero-filled. */
static int devfile_shadow_read(struct devfile_shadow *shadow, pgoff_t first, unsigned long count)
{
	struct devfile_call *call;
	unsigned long i;
	int err;

	err = devfile_shadows_flush(devfile_shadows_of(shadow), shadow, first, first + count - 1,
				    false) ?: devfile_shadow_await_late(shadow);
	if (err)
		return err;
	call = devfile_shadow_call(shadow, VIRTIO_DEVFILE_OP_SHADOW_READ,
				   PFN_PHYS(first - shadow->pgoff), PFN_PHYS(count), 0,
				   PFN_PHYS(count));
	if (!call)
		return -ENOMEM;
	err = devfile_shadow_run(shadow, call, DEVFILE_WAIT_KILLABLE);
	if (!err && !shadow->gone && devfile_call_results_len(call) != PFN_PHYS(count))
		err = devfile_call_malformed(call);
	for (i = 0; i < count && !err; i++)
		err = devfile_shadow_fill(shadow, first + i,
					  devfile_call_results(call) + PFN_PHYS(i));
	devfile_call_put(call);
	return err;
}

/* Reads the run of stale pages that starts at @first again, if there is one. */
static int devfile_shadow_refresh(struct devfile_shadow *shadow, pgoff_t first)
{
	unsigned long count = 0;
	int err;

	while (count < DEVFILE_PIECE_PAGES &&
	       xa_get_mark(&shadow->pages, first + count, DEVFILE_PAGE_STALE))
		count++;
	err = count ? devfile_shadow_read(shadow, first, count) : 0;
	/* Pages that the driver has revoked keep their contents, as its own pinned pages would. */
	return err == -EFAULT ? 0 : err;
}

/* Whoever has pinned a page reads it without a fault, so refresh all stale pages now. */
static int devfile_shadow_refresh_all(struct devfile_shadow *shadow)
{
	struct page *page;
	pgoff_t index;
	int err;

	xa_for_each_marked(&shadow->pages, index, page, DEVFILE_PAGE_STALE) {
		err = devfile_shadow_refresh(shadow, index);
		if (err)
			return err;
	}
	return 0;
}

/* Sends the changes to one node's shadows. With @after, also takes in the driver's changes. */
int devfile_shadows_sync(struct devfile_shadows *shadows, bool after)
{
	struct devfile_shadow *shadow;
	int err;

	if (list_empty_careful(&shadows->list))
		return 0;
	if (mutex_lock_killable(&shadows->lock))
		return -EINTR;
	err = devfile_shadows_flush(shadows, NULL, 0, ULONG_MAX, after);
	list_for_each_entry(shadow, &shadows->list, link)
		if (after && !err)
			err = devfile_shadow_refresh_all(shadow);
	mutex_unlock(&shadows->lock);
	return err;
}

static int devfile_shadow_read_ahead(struct devfile_shadow *shadow, pgoff_t first)
{
	unsigned long count = xa_load(&shadow->pages, first - 1) ? DEVFILE_PIECE_PAGES :
								   DEVFILE_FIRST_READ_PAGES;
	pgoff_t end = min(first + count, shadow->end), present = first;
	int err;

	if (xa_find(&shadow->pages, &present, end - 1, XA_PRESENT))
		end = present;
	if (end == first)
		return devfile_shadow_refresh(shadow, first);
	err = devfile_shadow_read(shadow, first, end - first);
	/*
	 * The real driver's buffer may end before the pages that were read ahead, so try just the
	 * first.
	 */
	return err == -EFAULT ? devfile_shadow_read(shadow, first, 1) : err;
}

static vm_fault_t devfile_shadow_fault(struct vm_fault *vmf)
{
	struct devfile_shadow *shadow = vmf->vma->vm_private_data;
	struct devfile_shadows *shadows = devfile_shadows_of(shadow);
	int err;

	if (mutex_lock_killable(&shadows->lock))
		return VM_FAULT_SIGBUS;
	shadow->reader = current;
	err = devfile_shadow_read_ahead(shadow, vmf->pgoff);
	shadows->last_fault = jiffies;
	queue_delayed_work(devfile_wq, &shadows->expiry, DEVFILE_EXPIRY_DELAY);
	vmf->page = xa_load(&shadow->pages, vmf->pgoff);
	if (vmf->page) {
		get_page(vmf->page);
		lock_page(vmf->page);
	}
	mutex_unlock(&shadows->lock);
	return vmf->page ? VM_FAULT_LOCKED : vmf_error(err);
}

static vm_fault_t devfile_shadow_make_dirty(struct devfile_shadow *shadow, pgoff_t index,
					    struct page *page)
{
	struct devfile_shadows *shadows = devfile_shadows_of(shadow);
	int err;

	/* The page has been dropped since it was mapped, so let the access fault again. */
	if (xa_load(&shadow->pages, index) != page)
		return VM_FAULT_NOPAGE;
	err = devfile_shadows_flush(shadows, shadow, index, index, true) ?:
	      devfile_shadow_refresh(shadow, index);
	if (!err && !xa_load(&shadow->twins, index))
		err = devfile_add_page(&shadow->twins, index, page_address(page));
	if (err)
		return vmf_error(err);
	shadows->last_fault = jiffies;
	queue_delayed_work(devfile_wq, &shadows->writeback, DEVFILE_WRITEBACK_DELAY);
	queue_delayed_work(devfile_wq, &shadows->expiry, DEVFILE_EXPIRY_DELAY);
	lock_page(page);
	return VM_FAULT_LOCKED;
}

static vm_fault_t devfile_shadow_mkwrite(struct vm_fault *vmf)
{
	struct devfile_shadow *shadow = vmf->vma->vm_private_data;
	struct devfile_shadows *shadows = devfile_shadows_of(shadow);
	vm_fault_t ret;

	if (mutex_lock_killable(&shadows->lock))
		return VM_FAULT_SIGBUS;
	ret = devfile_shadow_make_dirty(shadow, vmf->pgoff, vmf->page);
	mutex_unlock(&shadows->lock);
	return ret;
}

static void devfile_shadow_free(struct devfile_shadow *shadow)
{
	struct devfile_file *df = shadow->file->private_data;
	struct page *page;
	pgoff_t index;

	xa_for_each(&shadow->pages, index, page) {
		devfile_drop_page(&shadow->twins, index);
		devfile_drop_page(&shadow->pages, index);
	}
	if (shadow->late)
		devfile_call_put(shadow->late);
	xa_erase(&df->regions, shadow->id);
	kfree(shadow);
}

/* Errors are ignored, since the engine also unmaps the shadow when the file is closed. */
static void devfile_shadow_unshadow(struct devfile_shadow *shadow)
{
	struct devfile_call *call = devfile_shadow_call(shadow, VIRTIO_DEVFILE_OP_UNSHADOW, 0, 0, 0, 0);

	if (call) {
		devfile_shadow_run(shadow, call, DEVFILE_WAIT_CLEANUP);
		devfile_call_put(call);
	}
}

static void devfile_shadow_open(struct vm_area_struct *vma)
{
	struct devfile_shadow *shadow = vma->vm_private_data;

	refcount_inc(&shadow->vmas);
}

static void devfile_shadow_close(struct vm_area_struct *vma)
{
	struct devfile_shadow *shadow = vma->vm_private_data;
	struct devfile_shadows *shadows = devfile_shadows_of(shadow);

	if (!refcount_dec_and_test(&shadow->vmas))
		return;
	scoped_guard(mutex, &shadows->lock) {
		devfile_shadow_flush(shadow, 0, ULONG_MAX, false);
		list_del(&shadow->link);
	}
	devfile_shadow_unshadow(shadow);
	devfile_shadow_free(shadow);
}

static const struct vm_operations_struct devfile_shadow_vm_ops = {
	.open = devfile_shadow_open,
	.close = devfile_shadow_close,
	.fault = devfile_shadow_fault,
	.page_mkwrite = devfile_shadow_mkwrite,
};

/* Nobody else uses an anonymous mapping's memory, so each page is read once and never sent back. */
static const struct vm_operations_struct devfile_anonymous_vm_ops = {
	.open = devfile_shadow_open,
	.close = devfile_shadow_close,
	.fault = devfile_shadow_fault,
};

/* Makes @vma a shadow. @flags are VIRTIO_DEVFILE_MAP_*. */
int devfile_shadow_mmap(struct vm_area_struct *vma, u32 flags)
{
	struct devfile_shadow *shadow = kzalloc(sizeof(*shadow), GFP_KERNEL_ACCOUNT);
	struct devfile_file *df = vma->vm_file->private_data;
	struct virtio_devfile_shadow *body;
	struct devfile_call *call;
	int err;

	if (!shadow)
		return -ENOMEM;
	if (xa_alloc_cyclic(&df->regions, &shadow->id, NULL, xa_limit_32b, &df->next_region,
			    GFP_KERNEL) < 0) {
		kfree(shadow);
		return -ENOMEM;
	}
	refcount_set(&shadow->vmas, 1);
	shadow->file = vma->vm_file;
	INIT_LIST_HEAD(&shadow->link);
	shadow->pgoff = vma->vm_pgoff;
	shadow->end = vma->vm_pgoff + vma_pages(vma);
	xa_init_flags(&shadow->pages, XA_FLAGS_ACCOUNT);
	xa_init_flags(&shadow->twins, XA_FLAGS_ACCOUNT);

	err = -ENOMEM;
	call = devfile_shadow_call(shadow, VIRTIO_DEVFILE_OP_SHADOW, PFN_PHYS(vma->vm_pgoff),
				   vma->vm_end - vma->vm_start, 0, 0);
	if (call) {
		body = devfile_call_body(call);
		body->flags = cpu_to_le32(flags);
		err = devfile_call_run(call, DEVFILE_WAIT_KILLABLE, 0);
		devfile_call_put(call);
	}
	if (err) {
		devfile_shadow_free(shadow);
		return err;
	}

	vma->vm_private_data = shadow;
	if (df->spec->flags & DEVFILE_SPEC_ANONYMOUS) {
		vma->vm_ops = &devfile_anonymous_vm_ops;
		return 0;
	}
	scoped_guard(mutex, &df->node->shadows.lock)
		list_add_tail(&shadow->link, &df->node->shadows.list);
	vma->vm_ops = &devfile_shadow_vm_ops;
	return 0;
}
