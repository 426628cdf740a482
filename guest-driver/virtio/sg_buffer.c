// SPDX-License-Identifier: GPL-2.0
/*
 * Large kernel buffers that fit in a short scatterlist. Virtio allows a chain no more descriptors
 * than its queue has entries, even in an indirect table.
 */
#include <linux/mm.h>
#include <linux/vmalloc.h>

#include "call.h"
#include "device.h"

/* Builds the buffer from physically contiguous runs, just long enough to need only @max_runs. */
static void *devfile_sgbuf_map_runs(struct devfile_sgbuf *sgbuf, unsigned int nr_pages,
				    unsigned int max_runs)
{
	unsigned int order = order_base_2(DIV_ROUND_UP(nr_pages, max_runs));
	gfp_t gfp = GFP_KERNEL_ACCOUNT | __GFP_ZERO | __GFP_NOWARN | __GFP_RETRY_MAYFAIL;
	unsigned int i;

	sgbuf->pages = kvmalloc_array(ALIGN(nr_pages, 1U << order), sizeof(*sgbuf->pages),
				      GFP_KERNEL_ACCOUNT);
	if (!sgbuf->pages)
		return NULL;
	while (sgbuf->nr_pages < nr_pages) {
		struct page *run = alloc_pages(gfp, order);

		if (!run)
			return NULL;
		split_page(run, order);
		for (i = 0; i < 1U << order; i++)
			sgbuf->pages[sgbuf->nr_pages++] = run + i;
	}
	return vmap(sgbuf->pages, nr_pages, VM_MAP, PAGE_KERNEL);
}

/* Returns @size zeroed bytes, at least one, in at most @dev->max_segments runs; or NULL. */
struct devfile_sgbuf *devfile_sgbuf_alloc(const struct devfile_device *dev, size_t size)
{
	unsigned int nr_pages = PFN_UP(size);
	/*
	 * One extra entry, since a run that holds both the request's end and the reply's start is
	 * split.
	 */
	unsigned int entries = min(nr_pages, dev->max_segments) + 1;
	struct devfile_sgbuf *sgbuf;

	sgbuf = kvzalloc(struct_size(sgbuf, sg, entries), GFP_KERNEL_ACCOUNT);
	if (!sgbuf)
		return NULL;
	sg_init_table(sgbuf->sg, entries);
	if (nr_pages <= dev->max_segments)
		sgbuf->data = kvzalloc(size, GFP_KERNEL_ACCOUNT);
	else
		sgbuf->data = devfile_sgbuf_map_runs(sgbuf, nr_pages, dev->max_segments);
	if (!sgbuf->data) {
		devfile_sgbuf_free(sgbuf);
		return NULL;
	}
	return sgbuf;
}

void devfile_sgbuf_free(struct devfile_sgbuf *sgbuf)
{
	if (!sgbuf)
		return;
	if (sgbuf->pages)
		vunmap(sgbuf->data);
	else
		kvfree(sgbuf->data);
	while (sgbuf->nr_pages)
		__free_page(sgbuf->pages[--sgbuf->nr_pages]);
	kvfree(sgbuf->pages);
	kvfree(sgbuf);
}

/* Appends bytes to the list @sg, whose last entry is @last or NULL. Returns the new last entry. */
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

/*
 * Describes a kernel buffer in a list that starts at @sg. Returns the entry after the list's
 * last.
 */
struct scatterlist *devfile_sg_build(struct scatterlist *sg, void *start, size_t len)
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
