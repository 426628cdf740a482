// SPDX-License-Identifier: GPL-2.0
/*
 * The life cycle of a mapping in a window. MMAP fills the mapping with the real driver's pages,
 * EVICT empties it, REFILL fills it again, and MUNMAP ends it.
 */
#include <linux/delay.h>
#include <linux/module.h>
#include <linux/sched/signal.h>

#include "mapping.h"

/*
 * For a larger mapping the guest offers no room for a page order, so the host maps the pages in
 * file order, however scattered they are.
 */
#define DEVFILE_MAX_ORDERED_PAGES	(SZ_256M / PAGE_SIZE)
/*
 * How long I/O may keep pages pinned that the real driver wants back. The host's own timeout is
 * longer.
 */
#define DEVFILE_IO_GRACE		HZ
#define DEVFILE_RELEASE_POLL		(HZ / 10)

#define DEVFILE_MAPPED_CACHE		0x3
#define DEVFILE_MAPPED_MAX		(VIRTIO_DEVFILE_MAPPED_PAGES | VIRTIO_DEVFILE_CACHE_UC)

/*
 * Sends SIGBUS to the mapping's owner, once. An access to pages that have been taken away may
 * have reached other memory without a fault, so the program must not go on.
 */
void devfile_mapping_sigbus(struct devfile_mapping *mapping)
{
	lockdep_assert_held_write(&devfile_mapping_windows(mapping)->lock);
	if (!mapping->lost)
		kill_pid(mapping->owner, SIGBUS, 1);
	mapping->lost = true;
}

/*
 * Removes the mapping's page table entries, so that every later access faults, and waits for I/O
 * to unpin the pages. Only faults create entries, never mmap itself.
 */
void devfile_mapping_zap(struct devfile_mapping *mapping)
{
	struct devfile_windows *windows = devfile_mapping_windows(mapping);
	unsigned long deadline = jiffies + DEVFILE_IO_GRACE;

	lockdep_assert_held_write(&windows->lock);
	mapping->generation++;
	mapping->resident = false;
	list_del_init(&mapping->resident_link);
	/*
	 * Other files' mappings at the same offset are zapped too, and just fault again. Private
	 * copies stay.
	 */
	unmap_mapping_range(windows->inode->i_mapping, PFN_PHYS(mapping->pgoff),
			    PFN_PHYS(mapping->nr_pages), false);
	while (!mapping->lost && devfile_mapping_in_use(mapping)) {
		/* Past the deadline, the I/O that has the pages pinned may reach other memory. */
		if (time_after(jiffies, deadline))
			devfile_mapping_sigbus(mapping);
		fsleep(USEC_PER_MSEC);
	}
}

static size_t devfile_order_len(const struct devfile_mapping *mapping)
{
	return mapping->nr_pages <= DEVFILE_MAX_ORDERED_PAGES ? mapping->nr_pages * sizeof(u32) : 0;
}

/* Returns the page order from an MMAP or REFILL reply, or NULL if the pages are in file order. */
static u32 *devfile_order_load(const struct devfile_mapping *mapping, struct devfile_call *call)
{
	int ret = devfile_reply_order(call, mapping->nr_pages);
	u32 *order;

	if (ret <= 0)
		return ERR_PTR(ret);
	order = kvmalloc_array(mapping->nr_pages, sizeof(*order), GFP_KERNEL_ACCOUNT);
	if (!order)
		return ERR_PTR(-ENOMEM);
	memcpy(order, devfile_call_results(call), mapping->nr_pages * sizeof(*order));
	le32_to_cpu_array(order, mapping->nr_pages);
	return order;
}

/* Runs an MMAP or a REFILL, and returns its result. */
static int devfile_mapping_fill(struct devfile_mapping *mapping, struct devfile_call *call)
{
	struct devfile_windows *windows = devfile_mapping_windows(mapping);
	unsigned long generation = READ_ONCE(mapping->generation);
	u32 *order;
	int ret;

	ret = devfile_call_run(call, DEVFILE_WAIT_KILLABLE, DEVFILE_MAPPED_MAX);
	if (ret < 0)
		return ret;
	order = devfile_order_load(mapping, call);
	if (IS_ERR(order))
		return PTR_ERR(order);

	down_write(&windows->lock);
	/* A new generation means that the real driver has taken the pages back in the meantime. */
	if (mapping->generation == generation) {
		mapping->resident = true;
		WRITE_ONCE(mapping->faulty, false);
		list_move_tail(&mapping->resident_link, &windows->resident);
		mapping->cache = ret & DEVFILE_MAPPED_CACHE;
		swap(mapping->order, order);
	}
	up_write(&windows->lock);
	kvfree(order);
	return ret;
}

/* Queues a job for the mapping's work item. The caller must hold a reference. */
void devfile_mapping_queue(struct devfile_mapping *mapping, enum devfile_mapping_job job)
{
	set_bit(job, &mapping->jobs);
	refcount_inc(&mapping->refs);
	if (!queue_work(devfile_wq, &mapping->work))
		refcount_dec(&mapping->refs);
}

static int devfile_mapping_run(struct devfile_mapping *mapping, enum devfile_mapping_job job)
{
	devfile_mapping_queue(mapping, job);
	return wait_event_killable(devfile_mapping_windows(mapping)->wait,
				   !test_bit_acquire(job, &mapping->jobs)) ? -EINTR : 0;
}

/*
 * Evicts the mapping that was filled longest ago, since the host can map only so many runs of
 * pages.
 */
static int devfile_make_room(struct devfile_windows *windows)
{
	struct devfile_mapping *victim = NULL, *mapping;
	int err;

	down_write(&windows->lock);
	list_for_each_entry(mapping, &windows->resident, resident_link) {
		/* Skip mappings with struct pages, which a program may have pinned. */
		if (!mapping->paged && refcount_inc_not_zero(&mapping->refs)) {
			victim = mapping;
			list_del_init(&victim->resident_link);
			break;
		}
	}
	up_write(&windows->lock);
	if (!victim)
		return -ENOMEM;
	err = devfile_mapping_run(victim, DEVFILE_EVICT);
	devfile_mapping_put(victim);
	return err;
}

/* Asks the host for the pages again. Even after 0 they may be missing, so the caller must loop. */
int devfile_mapping_refill(struct devfile_mapping *mapping)
{
	int err = devfile_mapping_run(mapping, DEVFILE_REFILL) ?: READ_ONCE(mapping->refill_error);

	/*
	 * Make room here rather than in the work item, which must never wait for another on the
	 * same workqueue.
	 */
	if (err == -ENOSPC)
		return devfile_make_room(devfile_mapping_windows(mapping));
	return err == -EAGAIN ? 0 : err;
}

/* Allocates an EVICT or a REFILL. Both name the mapping as MUNMAP does. */
static struct devfile_call *devfile_mapping_call(struct devfile_mapping *mapping, u16 op,
						 size_t results_len)
{
	const size_t len = sizeof(struct virtio_devfile_munmap);
	struct devfile_call *call = devfile_call_alloc(mapping->unmap->dev, op, len, results_len);

	if (call)
		memcpy(devfile_call_body(call), devfile_call_body(mapping->unmap), len);
	return call;
}

static void devfile_send_evict(struct devfile_mapping *mapping)
{
	struct devfile_call *call = devfile_mapping_call(mapping, VIRTIO_DEVFILE_OP_EVICT, 0);

	scoped_guard(rwsem_write, &devfile_mapping_windows(mapping)->lock)
		devfile_mapping_zap(mapping);
	/* If this fails, the pages stay in the window, unused, until the next refill. */
	if (call) {
		devfile_call_run(call, DEVFILE_WAIT_KILLABLE, 0);
		devfile_call_put(call);
	}
}

static int devfile_send_refill(struct devfile_mapping *mapping)
{
	struct devfile_call *call;
	bool resident;
	int ret;

	/* Read the flag under the lock, so that a devfile_mapping_zap() under way has finished. */
	scoped_guard(rwsem_read, &devfile_mapping_windows(mapping)->lock)
		resident = mapping->resident;
	if (resident)
		return 0;

	call = devfile_mapping_call(mapping, VIRTIO_DEVFILE_OP_REFILL, devfile_order_len(mapping));
	if (!call)
		return -ENOMEM;
	ret = devfile_mapping_fill(mapping, call);
	devfile_call_put(call);
	return min(ret, 0);
}

static void devfile_mapping_work(struct work_struct *work)
{
	struct devfile_mapping *mapping = container_of(work, struct devfile_mapping, work);
	wait_queue_head_t *wait = &devfile_mapping_windows(mapping)->wait;

	if (test_bit(DEVFILE_EVICT, &mapping->jobs)) {
		devfile_send_evict(mapping);
		clear_bit_unlock(DEVFILE_EVICT, &mapping->jobs);
		wake_up_all(wait);
	}
	if (test_bit(DEVFILE_REFILL, &mapping->jobs)) {
		WRITE_ONCE(mapping->refill_error, devfile_send_refill(mapping));
		clear_bit_unlock(DEVFILE_REFILL, &mapping->jobs);
		wake_up_all(wait);
	}
	devfile_mapping_put(mapping);
}

static void devfile_mapping_free(struct devfile_call *unmap)
{
	struct devfile_mapping *mapping = unmap->context;
	unsigned long index;
	struct page *page;

	scoped_guard(rwsem_write, &unmap->dev->windows.lock) {
		xa_erase(&mapping->window->mappings, mapping->first);
		list_del(&mapping->resident_link);
	}
	/* If MUNMAP failed, the host may still have pages in the range, so never reuse it. */
	if (!mapping->mapped || !devfile_call_result(unmap, 0))
		devfile_window_free(mapping->window, mapping->first);
	xa_for_each(&mapping->blanks, index, page)
		__free_page(page);
	xa_destroy(&mapping->blanks);
	devfile_call_put(mapping->release);
	put_pid(mapping->owner);
	kvfree(mapping->order);
	kfree(mapping);
}

/*
 * Sends MUNMAP and frees the mapping. Returns false while I/O still has the pages pinned. Nothing
 * reports the last unpin, so the caller must poll.
 */
static bool devfile_mapping_release(struct devfile_mapping *mapping)
{
	bool in_use = devfile_mapping_in_use(mapping);

	if (!mapping->unmap_sent && (!in_use || READ_ONCE(mapping->faulty))) {
		mapping->unmap_sent = true;
		devfile_call_run(mapping->unmap, DEVFILE_WAIT_CLEANUP, 0);
	}
	if (!in_use)
		devfile_call_put(mapping->unmap);
	return !in_use;
}

static void devfile_mapping_release_work(struct work_struct *work)
{
	struct devfile_mapping *mapping = container_of(work, struct devfile_mapping,
						       release_work.work);

	/* Dropping the module's reference here is safe, since its exit waits for this workqueue. */
	if (devfile_mapping_release(mapping))
		module_put(THIS_MODULE);
	else
		queue_delayed_work(devfile_wq, &mapping->release_work, DEVFILE_RELEASE_POLL);
}

void devfile_mapping_put(struct devfile_mapping *mapping)
{
	if (!refcount_dec_and_test(&mapping->refs) || devfile_mapping_release(mapping))
		return;
	__module_get(THIS_MODULE);
	queue_delayed_work(devfile_wq, &mapping->release_work, DEVFILE_RELEASE_POLL);
}

/*
 * The reference count stays 0 until the host has answered, so that nobody queues the mapping's
 * work.
 */
static struct devfile_mapping *devfile_mapping_alloc(struct vm_area_struct *vma, u32 window)
{
	struct devfile_mapping *mapping = kzalloc(sizeof(*mapping), GFP_KERNEL_ACCOUNT);
	struct devfile_file *df = vma->vm_file->private_data;
	struct devfile_device *dev = df->node->dev;
	struct virtio_devfile_munmap *body;
	struct devfile_call *unmap;
	int err;

	if (!mapping)
		return NULL;
	unmap = devfile_call_alloc(dev, VIRTIO_DEVFILE_OP_MUNMAP, sizeof(*body), 0);
	if (!unmap)
		goto err_free;
	mapping->window = &dev->windows.window[window];
	if (devfile_window_alloc(mapping->window, vma_pages(vma), &mapping->first))
		goto err_call;

	mapping->unmap = unmap;
	mapping->release = df->release;
	refcount_inc(&df->release->refs);
	mapping->owner = get_task_pid(current, PIDTYPE_TGID);
	mapping->nr_pages = vma_pages(vma);
	mapping->pgoff = vma->vm_pgoff;
	INIT_WORK(&mapping->work, devfile_mapping_work);
	INIT_DELAYED_WORK(&mapping->release_work, devfile_mapping_release_work);
	xa_init_flags(&mapping->blanks, XA_FLAGS_ACCOUNT);
	INIT_LIST_HEAD(&mapping->resident_link);
	unmap->context = mapping;
	unmap->destructor = devfile_mapping_free;
	body = devfile_call_body(unmap);
	body->window_offset = cpu_to_le64(PFN_PHYS(mapping->first));
	body->window = cpu_to_le32(window);

	scoped_guard(rwsem_write, &dev->windows.lock)
		err = xa_insert(&mapping->window->mappings, mapping->first, mapping, GFP_KERNEL);
	if (!err)
		return mapping;
	devfile_call_put(unmap);
	return NULL;

err_call:
	devfile_call_put(unmap);
err_free:
	kfree(mapping);
	return NULL;
}

/* The destructor of an MMAP that failed or whose caller was killed. No VMA has the mapping. */
static void devfile_mmap_undo(struct devfile_call *call)
{
	struct devfile_mapping *mapping = call->context;

	mapping->mapped = devfile_call_result(call, S64_MAX) >= 0;
	if (mapping->mapped)
		devfile_call_post(mapping->unmap);
	else
		devfile_call_put(mapping->unmap);
}

static struct devfile_mapping *devfile_mapping_try(struct vm_area_struct *vma, u32 window, u32 flags,
						   u32 *result)
{
	struct devfile_mapping *mapping = devfile_mapping_alloc(vma, window);
	struct devfile_file *df = vma->vm_file->private_data;
	struct virtio_devfile_mmap *body;
	struct devfile_call *call;
	int ret;

	if (!mapping)
		return ERR_PTR(-ENOMEM);
	call = devfile_call_alloc(df->node->dev, VIRTIO_DEVFILE_OP_MMAP, sizeof(*body),
				  devfile_order_len(mapping));
	if (!call) {
		devfile_call_put(mapping->unmap);
		return ERR_PTR(-ENOMEM);
	}
	call->request->handle = cpu_to_le32(df->handle);
	body = devfile_call_body(call);
	body->offset = cpu_to_le64(PFN_PHYS(mapping->pgoff));
	body->len = cpu_to_le64(PFN_PHYS(mapping->nr_pages));
	body->window_offset = cpu_to_le64(PFN_PHYS(mapping->first));
	body->window = cpu_to_le32(window);
	body->flags = cpu_to_le32(flags);

	ret = devfile_mapping_fill(mapping, call);
	if (ret < 0) {
		call->context = mapping;
		call->destructor = devfile_mmap_undo;
		mapping = ERR_PTR(ret);
	} else {
		mapping->mapped = true;
		refcount_set(&mapping->refs, 1);
		*result = ret;
	}
	devfile_call_put(call);
	return mapping;
}

static bool devfile_mapping_add_pages(struct devfile_mapping *mapping)
{
	if (!READ_ONCE(mapping->window->dma) ||
	    !devfile_pagemap_cover(mapping->window, mapping->first, mapping->nr_pages))
		return false;
	scoped_guard(rwsem_write, &devfile_mapping_windows(mapping)->lock)
		mapping->paged = true;
	return true;
}

/**
 * devfile_mapping_make() - have the host map a VMA's range of its file into a window
 * @vma: the VMA, which is left unchanged
 * @window: VIRTIO_DEVFILE_WINDOW_*
 * @flags: VIRTIO_DEVFILE_MAP_*. VIRTIO_DEVFILE_MAP_PAGES means that the caller can fall back on a
 *	shadow, so fail rather than evict another mapping or return ordinary pages that cannot be
 *	pinned.
 *
 * Return: the mapping, with one reference, or an error pointer.
 */
struct devfile_mapping *devfile_mapping_make(struct vm_area_struct *vma, u32 window, u32 flags)
{
	struct devfile_device *dev = devfile_file_node(vma->vm_file)->dev;
	struct devfile_mapping *mapping;
	u32 result = 0;

	while ((mapping = devfile_mapping_try(vma, window, flags, &result)) == ERR_PTR(-ENOSPC)) {
		int err = flags & VIRTIO_DEVFILE_MAP_PAGES ? -ENOMEM :
			  devfile_make_room(&dev->windows);

		if (err)
			return ERR_PTR(err);
	}
	if (result == (VIRTIO_DEVFILE_MAPPED_PAGES | VIRTIO_DEVFILE_CACHE_WB) &&
	    (!(flags & VIRTIO_DEVFILE_MAP_SHARED) || !devfile_mapping_add_pages(mapping))) {
		devfile_mapping_put(mapping);
		return ERR_PTR(-EREMOTE);
	}
	return mapping;
}
