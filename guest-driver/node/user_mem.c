// SPDX-License-Identifier: GPL-2.0
/*
 * Kept memory. A region's pages stay pinned until the engine has let go of them:
 * when it has answered UNKEEP or RELEASE, or when the device has been reset.
 */
#include <linux/bvec.h>
#include <linux/file.h>
#include <linux/mm.h>
#include <linux/pagemap.h>
#include <linux/sched/mm.h>
#include <linux/sched/signal.h>

#include "../virtio/device.h"
#include "file.h"
#include "user_mem.h"

/* As in videobuf2, the caller's RLIMIT_MEMLOCK is not charged, unless a spec says "pinned". */
static unsigned int max_kept_mib = 1024;
module_param(max_kept_mib, uint, 0644);
MODULE_PARM_DESC(max_kept_mib, "The memory that each device may pin for drivers to keep, in MiB");

static bool devfile_charge(struct devfile_device *dev, unsigned int nr_pages)
{
	long limit = (long)READ_ONCE(max_kept_mib) * (SZ_1M / PAGE_SIZE);

	if (atomic_long_add_return(nr_pages, &dev->kept_pages) <= limit)
		return true;
	atomic_long_sub(nr_pages, &dev->kept_pages);
	dev_warn_ratelimited(&dev->vdev->dev,
			     "%s asks drivers to keep too much memory: raise max_kept_mib\n",
			     current->comm);
	return false;
}

/*
 * Charges RLIMIT_MEMLOCK as ib_umem_get() does, since any user may open the nodes whose drivers
 * need pinned memory.
 */
static int devfile_lock_pages(unsigned int nr_pages)
{
	u64 limit = rlimit(RLIMIT_MEMLOCK) >> PAGE_SHIFT;

	if (!can_do_mlock())
		return -EPERM;
	if (atomic64_add_return(nr_pages, &current->mm->pinned_vm) <= limit ||
	    capable(CAP_IPC_LOCK))
		return 0;
	atomic64_sub(nr_pages, &current->mm->pinned_vm);
	return -ENOMEM;
}

static unsigned int devfile_kept_pages(const struct devfile_reference *kept)
{
	return PFN_UP(offset_in_page(kept->value) + kept->len);
}

/* A shadow's pages have a tag, by which devfile_pin_long_term() knows them. */
struct page *devfile_shadow_page_alloc(void)
{
	struct page *page = alloc_page(GFP_KERNEL_ACCOUNT);

	if (page)
		set_page_private(page, VIRTIO_DEVFILE_MAGIC);
	return page;
}

/* The allocator would leave the tag for a later user of the page. */
void devfile_shadow_page_put(struct page *page)
{
	set_page_private(page, 0);
	put_page(page);
}

static bool devfile_page_is_shadow(struct page *page)
{
	return !PageCompound(page) && !page->mapping && page_private(page) == VIRTIO_DEVFILE_MAGIC;
}

/*
 * Since Linux 6.5, FOLL_LONGTERM refuses to write to a mapping that tracks dirty pages. A shadow
 * is one, but needs no such care: its pages cannot move, and stay dirty while they are pinned.
 */
static int devfile_pin_long_term(unsigned long start, int nr_pages, unsigned int flags,
				 struct page **pages)
{
	int i, got = pin_user_pages_fast(start, nr_pages, flags | FOLL_LONGTERM, pages);

	if (got != -EFAULT)
		return got;
	got = pin_user_pages_fast(start, nr_pages, flags, pages);
	for (i = 0; i < got; i++) {
		if (!devfile_page_is_shadow(pages[i])) {
			unpin_user_pages(pages, got);
			return -EFAULT;
		}
	}
	return got;
}

/* Returns NULL for a bad address. */
static struct devfile_region *devfile_region_pin(struct devfile_device *dev,
						 const struct devfile_reference *kept)
{
	unsigned int nr_pages = devfile_kept_pages(kept);
	unsigned int flags = kept->dir & DEVFILE_DIR_OUT ? FOLL_WRITE : 0;
	struct devfile_region *region;
	int got = -ENOMEM;

	if (!devfile_charge(dev, nr_pages))
		return ERR_PTR(-ENOMEM);
	region = kvzalloc(struct_size(region, pages, nr_pages), GFP_KERNEL_ACCOUNT);
	if (region)
		got = devfile_pin_long_term(kept->value & PAGE_MASK, nr_pages, flags, region->pages);
	if (got != nr_pages) {
		if (got > 0)
			unpin_user_pages(region->pages, got);
		kvfree(region);
		atomic_long_sub(nr_pages, &dev->kept_pages);
		return got == -ENOMEM || got == -EINTR ? ERR_PTR(got) : NULL;
	}

	mmgrab(current->mm);
	region->mm = current->mm;
	region->address = kept->value;
	region->len = kept->len;
	region->dir = kept->dir;
	region->nr_pages = nr_pages;
	return region;
}

static void devfile_region_unpin(struct devfile_device *dev, struct devfile_region *region)
{
	unpin_user_pages_dirty_lock(region->pages, region->nr_pages, region->dir & DEVFILE_DIR_OUT);
	atomic_long_sub(region->nr_pages, &dev->kept_pages);
	if (region->locked)
		atomic64_sub(region->nr_pages, &region->mm->pinned_vm);
	mmdrop(region->mm);
	kvfree(region);
}

static void devfile_region_free(struct devfile_file *df, struct devfile_region *region)
{
	xa_erase(&df->regions, region->id);
	devfile_region_unpin(df->node->dev, region);
}

static void devfile_region_call_answered(struct devfile_call *call)
{
	fput(call->context);
}

/* Runs and puts a call on a region. Only a fatal signal ends the wait. */
static int devfile_region_run(struct file *file, struct devfile_region *region,
			      struct devfile_call *call, enum devfile_wait how, size_t results_len)
{
	int err = devfile_call_run(call, how, 0);

	if (call->abandoned) {
		/*
		 * RELEASE ends the region, so keep the file open until this call has been
		 * answered.
		 */
		region->stuck = true;
		call->context = get_file(file);
		call->destructor = devfile_region_call_answered;
	} else if (!err && devfile_call_results_len(call) < results_len) {
		err = devfile_call_malformed(call);
	}
	devfile_call_put(call);
	return err;
}

/* Counts the region's runs of contiguous pages, and stores them if @runs is given. */
static u32 devfile_region_runs(const struct devfile_region *region, struct virtio_devfile_run *runs)
{
	unsigned int first, end;
	u32 count = 0;

	for (first = 0; first < region->nr_pages; first = end, count++) {
		unsigned long pfn = page_to_pfn(region->pages[first]);

		for (end = first + 1; end < region->nr_pages; end++)
			if (page_to_pfn(region->pages[end]) != pfn + (end - first))
				break;
		if (runs) {
			runs[count].address = cpu_to_le64(PFN_PHYS(pfn));
			runs[count].len = cpu_to_le64(PFN_PHYS(end - first));
		}
	}
	return count;
}

static int devfile_region_announce(struct file *file, struct devfile_region *region, bool direct)
{
	u32 nr_runs = direct ? devfile_region_runs(region, NULL) : 0;
	size_t runs_len = nr_runs * sizeof(struct virtio_devfile_run);
	struct virtio_devfile_keep *body;
	struct devfile_call *call;

	if (runs_len > devfile_file_node(file)->dev->max_transfer)
		return -ENOMEM;
	call = devfile_file_call(file, VIRTIO_DEVFILE_OP_KEEP, sizeof(*body) + runs_len, 0);
	if (!call)
		return -ENOMEM;
	body = devfile_call_body(call);
	body->region = cpu_to_le32(region->id);
	body->flags = cpu_to_le32((region->dir & DEVFILE_DIR_IN ? VIRTIO_DEVFILE_KEEP_READ : 0) |
				  (region->dir & DEVFILE_DIR_OUT ? VIRTIO_DEVFILE_KEEP_WRITE : 0));
	body->len = cpu_to_le32(region->len);
	body->page_offset = cpu_to_le32(offset_in_page(region->address));
	body->nr_runs = cpu_to_le32(nr_runs);
	if (direct)
		devfile_region_runs(region, (void *)(body + 1));
	region->direct = direct;
	return devfile_region_run(file, region, call, DEVFILE_WAIT_KILLABLE, 0);
}

/*
 * Whether both ends of the range are mapped. A field that the real driver ignores may hold
 * garbage, whose length must not be charged against the limit on kept memory.
 */
static bool devfile_looks_mapped(const struct devfile_reference *kept)
{
	const char __user *start = u64_to_user_ptr(kept->value);

	return start && kept->len && access_ok(start, kept->len) && !fault_in_readable(start, 1) &&
	       !fault_in_readable(start + kept->len - 1, 1);
}

static int devfile_region_offer(struct file *file, struct devfile_region *region, bool pinned)
{
	bool direct = devfile_file_node(file)->dev->features & VIRTIO_DEVFILE_FEATURE_DIRECT;
	int err;

	if (pinned && !direct)
		return -EOPNOTSUPP;
	if (pinned)
		return devfile_region_announce(file, region, true);

	err = devfile_region_announce(file, region, direct);
	/*
	 * Fall back on a copy, since the engine cannot map every type of RAM, nor any number of
	 * runs.
	 */
	if ((err == -EINVAL || err == -ENOMEM) && direct)
		err = devfile_region_announce(file, region, false);
	return err;
}

/* Returns a new region, an error pointer, or NULL if the driver should see a bad address. */
struct devfile_region *devfile_region_keep(struct file *file, const struct devfile_reference *kept)
{
	struct devfile_file *df = file->private_data;
	bool pinned = devfile_reference_is_pinned(kept);
	struct devfile_device *dev = df->node->dev;
	struct devfile_region *region;
	int err;

	if (!devfile_looks_mapped(kept))
		return NULL;
	/*
	 * Charge the process first, so that one past its limit uses none of the device's
	 * allowance.
	 */
	err = pinned ? devfile_lock_pages(devfile_kept_pages(kept)) : 0;
	if (err)
		return ERR_PTR(err);
	region = devfile_region_pin(dev, kept);
	if (IS_ERR_OR_NULL(region)) {
		if (pinned)
			atomic64_sub(devfile_kept_pages(kept), &current->mm->pinned_vm);
		return region;
	}
	region->locked = pinned;
	if (xa_alloc_cyclic(&df->regions, &region->id, region, xa_limit_32b, &df->next_region,
			    GFP_KERNEL) < 0) {
		devfile_region_unpin(dev, region);
		return ERR_PTR(-ENOMEM);
	}

	err = devfile_region_offer(file, region, pinned);
	if (!err)
		return region;
	if (!region->stuck)
		devfile_region_free(df, region);
	return ERR_PTR(err);
}

/* Whether @kept names the same memory as @region. Real drivers do not pin such memory again. */
bool devfile_region_is(const struct devfile_region *region, const struct devfile_reference *kept)
{
	return region->mm == current->mm && region->address == kept->value &&
	       region->len == kept->len && region->dir == kept->dir;
}

static struct devfile_call *devfile_region_call(struct file *file, u16 op,
						const struct devfile_region *region, u32 offset,
						u32 len)
{
	struct virtio_devfile_region *body;
	struct devfile_call *call = devfile_file_call(file, op, sizeof(*body), 0);

	if (!call)
		return NULL;
	body = devfile_call_body(call);
	body->region = cpu_to_le32(region->id);
	body->offset = cpu_to_le32(offset);
	body->len = cpu_to_le32(len);
	return call;
}

/* After a failure the region stays in devfile_file.regions, and is freed with the file. */
void devfile_region_unkeep(struct file *file, struct devfile_region *region)
{
	struct devfile_call *call;

	if (region->stuck)
		return;
	call = devfile_region_call(file, VIRTIO_DEVFILE_OP_UNKEEP, region, 0, 0);
	if (call && !devfile_region_run(file, region, call, DEVFILE_WAIT_CLEANUP, 0))
		devfile_region_free(file->private_data, region);
}

/* Sends or fetches a piece through a bounce buffer, for pages that the back end cannot reach. */
static int devfile_region_bounce(struct file *file, struct devfile_region *region,
				 struct devfile_call *call, size_t start, u32 len, bool fetching)
{
	unsigned int i, count = PFN_UP(offset_in_page(start) + len);
	struct bio_vec *vectors = kmalloc_array(count, sizeof(*vectors), GFP_KERNEL_ACCOUNT);
	struct devfile_pins *pins = ERR_PTR(-ENOMEM);
	struct iov_iter iter;
	int err;

	if (vectors) {
		for (i = 0; i < count; i++)
			vectors[i] = (struct bio_vec) { region->pages[PFN_DOWN(start) + i], PAGE_SIZE };
		iov_iter_bvec(&iter, fetching ? READ : WRITE, vectors, count, PFN_PHYS(count));
		iov_iter_advance(&iter, offset_in_page(start));
		pins = devfile_bounce(call->dev, &iter, len);
	}
	err = PTR_ERR_OR_ZERO(pins);
	if (!err) {
		call->pins = pins;
		refcount_inc(&call->refs);
		err = devfile_region_run(file, region, call, DEVFILE_WAIT_KILLABLE, fetching ? len : 0);
	}
	if (!err)
		devfile_pins_advance(pins, &iter, len);
	devfile_call_put(call);
	kfree(vectors);
	return err;
}

/* Runs STORE or FETCH for the first @len bytes, granting the pages a piece at a time. */
static int devfile_region_copy(struct file *file, struct devfile_region *region, u16 op, u32 len)
{
	const struct devfile_device *dev = devfile_file_node(file)->dev;
	/* A piece that does not start at a page boundary takes one page more. */
	u32 max = min3((size_t)dev->max_transfer, (size_t)DEVFILE_MAX_PIECE,
		       (dev->max_segments - 1) * PAGE_SIZE);
	bool fetching = op == VIRTIO_DEVFILE_OP_FETCH;
	struct devfile_call *call;
	u32 offset, piece;
	size_t start;
	int err = 0;

	if (region->direct)
		return 0;
	for (offset = 0; offset < len && !err; offset += piece) {
		piece = min(len - offset, max);
		call = devfile_region_call(file, op, region, offset, piece);
		if (!call)
			return -ENOMEM;
		start = offset_in_page(region->address) + offset;
		if (!devfile_pages_are_ram(region->pages + PFN_DOWN(start),
					   PFN_UP(offset_in_page(start) + piece))) {
			err = devfile_region_bounce(file, region, call, start, piece, fetching);
			continue;
		}
		call->pins = devfile_pins_borrow(region->pages, start, piece, fetching);
		if (!call->pins) {
			devfile_call_put(call);
			return -ENOMEM;
		}
		err = devfile_region_run(file, region, call, DEVFILE_WAIT_KILLABLE,
					 fetching ? piece : 0);
	}
	return err;
}

/* Brings the engine's copy, if it has one, up to date. */
int devfile_region_store(struct file *file, struct devfile_region *region)
{
	return devfile_region_copy(file, region, VIRTIO_DEVFILE_OP_STORE, region->len);
}

/* Copies the first @len bytes from the engine's copy, if it has one, to the caller's pages. */
int devfile_region_fetch(struct file *file, struct devfile_region *region, u64 len)
{
	if (!(region->dir & DEVFILE_DIR_OUT))
		return 0;
	return devfile_region_copy(file, region, VIRTIO_DEVFILE_OP_FETCH,
				   min_t(u64, len, region->len));
}

/* Unpins the regions that had to wait for the device's reset. */
void devfile_orphans_free(struct devfile_device *dev)
{
	struct llist_node *list = llist_del_all(&dev->orphans);
	struct devfile_region *region, *next;

	llist_for_each_entry_safe(region, next, list, link)
		devfile_region_unpin(dev, region);
}

/* The destructor of RELEASE. It runs once the MUNMAP of each of the file's mappings is done too. */
static void devfile_regions_released(struct devfile_call *release)
{
	struct llist_node *list = release->context;
	struct devfile_region *region, *next;

	/*
	 * Calls fail as soon as the device starts to stop, but the real driver may use the pages
	 * until the reset. So in that case leave them pinned, as orphans.
	 */
	llist_for_each_entry_safe(region, next, list, link)
		if (release->error || READ_ONCE(release->dev->windows.gone))
			llist_add(&region->link, &release->dev->orphans);
		else
			devfile_region_unpin(release->dev, region);
}

/* Call before RELEASE is sent. Leaves the direct regions pinned until RELEASE has been answered. */
void devfile_regions_release(struct devfile_file *df)
{
	struct devfile_region *region;
	LLIST_HEAD(list);
	unsigned long id;

	/*
	 * Unpin the copied regions now. One may lie in a mapping of this same file, whose MUNMAP
	 * waits for the pins, and RELEASE's destructor for that MUNMAP.
	 */
	xa_for_each(&df->regions, id, region)
		if (region->direct)
			__llist_add(&region->link, &list);
		else
			devfile_region_unpin(df->node->dev, region);
	xa_destroy(&df->regions);
	df->release->context = __llist_del_all(&list);
	df->release->destructor = devfile_regions_released;
}
