// SPDX-License-Identifier: GPL-2.0
/*
 * Large buffers of the kernel's that a chain can describe. Virtio allows a chain
 * no more descriptors than its queue has entries, also in an indirect table.
 */
#include <linux/mm.h>
#include <linux/vmalloc.h>

#include "call.h"
#include "device.h"

/* Builds the buffer from contiguous runs that are just long enough. */
static void *devfile_bulk_map_runs(struct devfile_bulk *bulk, unsigned int nr_pages,
				   unsigned int max_runs)
{
	unsigned int order = order_base_2(DIV_ROUND_UP(nr_pages, max_runs));
	gfp_t gfp = GFP_KERNEL_ACCOUNT | __GFP_ZERO | __GFP_NOWARN | __GFP_RETRY_MAYFAIL;
	unsigned int i;

	bulk->pages = kvmalloc_array(ALIGN(nr_pages, 1U << order), sizeof(*bulk->pages),
				     GFP_KERNEL_ACCOUNT);
	if (!bulk->pages)
		return NULL;
	while (bulk->nr_pages < nr_pages) {
		struct page *run = alloc_pages(gfp, order);

		if (!run)
			return NULL;
		split_page(run, order);
		for (i = 0; i < 1U << order; i++)
			bulk->pages[bulk->nr_pages++] = run + i;
	}
	return vmap(bulk->pages, nr_pages, VM_MAP, PAGE_KERNEL);
}

/* Returns @size zeroed bytes, at least one, in at most @dev->max_segments runs; or NULL. */
struct devfile_bulk *devfile_bulk_alloc(const struct devfile_device *dev, size_t size)
{
	unsigned int nr_pages = PFN_UP(size);
	/* One more, as a request's end and its reply's start may share a run. */
	unsigned int entries = min(nr_pages, dev->max_segments) + 1;
	struct devfile_bulk *bulk;

	bulk = kvzalloc(struct_size(bulk, sg, entries), GFP_KERNEL_ACCOUNT);
	if (!bulk)
		return NULL;
	sg_init_table(bulk->sg, entries);
	if (nr_pages <= dev->max_segments)
		bulk->data = kvzalloc(size, GFP_KERNEL_ACCOUNT);
	else
		bulk->data = devfile_bulk_map_runs(bulk, nr_pages, dev->max_segments);
	if (!bulk->data) {
		devfile_bulk_free(bulk);
		return NULL;
	}
	return bulk;
}

void devfile_bulk_free(struct devfile_bulk *bulk)
{
	if (!bulk)
		return;
	if (bulk->pages)
		vunmap(bulk->data);
	else
		kvfree(bulk->data);
	while (bulk->nr_pages)
		__free_page(bulk->pages[--bulk->nr_pages]);
	kvfree(bulk->pages);
	kvfree(bulk);
}

/* Adds bytes to the list that starts at @sg and ends at @last, if any. Returns its new end. */
struct scatterlist *devfile_sg_append(struct scatterlist *sg, struct scatterlist *last,
				      struct page *page, size_t offset, size_t len)
{
	if (last && sg_phys(last) + last->length == page_to_phys(page) + offset) {
		last->length += len;
		return last;
	}
	last = last ? last + 1 : sg;
	sg_unmark_end(last);
	sg_set_page(last, page, len, offset);
	return last;
}

/* Makes a list that starts at @sg, and returns the entry after its last. */
struct scatterlist *devfile_describe(struct scatterlist *sg, void *start, size_t len)
{
	struct scatterlist *last = NULL;

	if (!is_vmalloc_addr(start)) {
		last = devfile_sg_append(sg, last, virt_to_page(start), offset_in_page(start), len);
		len = 0;
	}
	while (len) {
		size_t part = min(len, PAGE_SIZE - offset_in_page(start));

		last = devfile_sg_append(sg, last, vmalloc_to_page(start), offset_in_page(start),
					 part);
		start += part;
		len -= part;
	}
	sg_mark_end(last);
	return last + 1;
}
