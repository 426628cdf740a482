// SPDX-License-Identifier: GPL-2.0
/*
 * Grants a caller's buffer to the back end: in place if it can be pinned, or else through a copy.
 */
#include <linux/mm.h>
#include <linux/pagemap.h>
#include <linux/slab.h>

#include "call.h"
#include "device.h"

/* Returns the end of the writable mapping at @address, or 0. */
static unsigned long devfile_writable_end(unsigned long address)
{
	struct vm_area_struct *vma;
	unsigned long end = 0;

	mmap_read_lock(current->mm);
	vma = vma_lookup(current->mm, untagged_addr(address));
	if (vma && vma->vm_flags & VM_WRITE)
		end = address + (vma->vm_end - untagged_addr(address));
	mmap_read_unlock(current->mm);
	return end;
}

/*
 * Returns how many leading bytes are writable. Looks at the VMAs, since touching the pages would
 * allocate them all.
 */
static size_t devfile_writable_len(const char __user *start, size_t len)
{
	size_t done = 0;

	while (done < len) {
		unsigned long address = (unsigned long)start + done;
		unsigned long end = devfile_writable_end(address);

		/* The address may lie below a stack, which grows only when it is touched. */
		if (!end && !fault_in_readable(start + done, 1))
			end = devfile_writable_end(address);
		if (!end)
			return done;
		done += end - address;
	}
	return len;
}

/* Returns how many of the iterator's next @len bytes a driver could access before it faults. */
size_t devfile_accessible_len(const struct iov_iter *iter, size_t len)
{
	size_t skip = iter->iov_offset, done = 0;
	const struct iovec *segment;

	if (iov_iter_rw(iter) == WRITE)
		return len - fault_in_iov_iter_readable(iter, len);
	if (iter_is_ubuf(iter))
		return devfile_writable_len(iter->ubuf + skip, len);
	if (!iter_is_iovec(iter))
		return len;

	for (segment = iter_iov(iter); done < len; segment++, skip = 0) {
		size_t part = min(len - done, segment->iov_len - skip);
		size_t writable = devfile_writable_len(segment->iov_base + skip, part);

		done += writable;
		if (writable < part)
			break;
	}
	return done;
}

/* The back end can reach only the guest's RAM, and not a window or any other device's memory. */
bool devfile_pages_are_ram(struct page **pages, unsigned int count)
{
	while (count--)
		if (is_zone_device_page(pages[count]))
			return false;
	return true;
}

/**
 * devfile_pin() - pin the start of a caller's buffer
 * @dev: limits the number of pages
 * @source: the buffer; is not advanced
 * @len: the most bytes to pin; at least one
 * @only_resident: stop at the first page that would have to be faulted in
 *
 * Return: as many bytes as could be pinned, or NULL if there are none.
 */
struct devfile_pins *devfile_pin(const struct devfile_device *dev, const struct iov_iter *source,
				 size_t len, bool only_resident)
{
	struct scatterlist *last = NULL;
	struct iov_iter iter = *source;
	struct devfile_pins *pins;
	unsigned int capacity;

	if (!user_backed_iter(source))
		return NULL;
	iter.nofault |= only_resident;
	iov_iter_truncate(&iter, len);
	capacity = iov_iter_npages(&iter, dev->max_segments);
	pins = kvmalloc(struct_size(pins, pages, capacity) + capacity * sizeof(*pins->sg),
			GFP_KERNEL_ACCOUNT);
	if (!pins)
		return NULL;
	*pins = (struct devfile_pins) {
		.writable = iov_iter_rw(&iter) == READ,
		.sg = (struct scatterlist *)&pins->pages[capacity],
	};
	sg_init_table(pins->sg, capacity);

	while (iov_iter_count(&iter) && pins->nr_pages < capacity) {
		struct page **pages = &pins->pages[pins->nr_pages];
		size_t offset;
		ssize_t got;

		got = iov_iter_extract_pages(&iter, &pages, len, capacity - pins->nr_pages, 0,
					     &offset);
		if (got <= 0)
			break;
		if (!devfile_pages_are_ram(pages, PFN_UP(offset + got))) {
			unpin_user_pages(pages, PFN_UP(offset + got));
			break;
		}
		pins->len += got;
		for (; got; offset = 0) {
			size_t part = min_t(size_t, got, PAGE_SIZE - offset);

			last = devfile_sg_append(pins->sg, last, *pages++, offset, part);
			pins->nr_pages++;
			got -= part;
		}
	}
	if (!last) {
		kvfree(pins);
		return NULL;
	}
	sg_mark_end(last);
	return pins;
}

/* Grants a copy of the next @len bytes, at least one. Does not advance @source. */
struct devfile_pins *devfile_bounce(const struct devfile_device *dev, const struct iov_iter *source,
				    size_t len)
{
	struct devfile_pins *pins = kzalloc(sizeof(*pins), GFP_KERNEL_ACCOUNT);
	struct iov_iter iter = *source;

	if (!pins)
		return ERR_PTR(-ENOMEM);
	pins->bounce = devfile_sgbuf_alloc(dev, len);
	if (!pins->bounce) {
		kfree(pins);
		return ERR_PTR(-ENOMEM);
	}
	pins->writable = iov_iter_rw(source) == READ;
	pins->len = len;
	pins->sg = pins->bounce->sg;
	devfile_sg_build(pins->sg, pins->bounce->data, len);
	if (!pins->writable && copy_from_iter(pins->bounce->data, len, &iter) != len) {
		devfile_unpin(pins);
		return ERR_PTR(-EFAULT);
	}
	return pins;
}

/*
 * Advances @iter past @count transferred bytes, copying them from the bounce buffer for a read.
 * Returns fewer than @count after a fault.
 */
size_t devfile_pins_advance(const struct devfile_pins *pins, struct iov_iter *iter, size_t count)
{
	if (pins->bounce && pins->writable)
		return copy_to_iter(pins->bounce->data, count, iter);
	iov_iter_advance(iter, count);
	return count;
}

/* Describes @len bytes, at least one, of pages that their owner keeps pinned beyond the call. */
struct devfile_pins *devfile_pins_borrow(struct page **pages, size_t offset, size_t len,
					 bool writable)
{
	unsigned int capacity = PFN_UP(offset_in_page(offset) + len);
	struct scatterlist *last = NULL;
	struct devfile_pins *pins;

	pins = kvmalloc(sizeof(*pins) + capacity * sizeof(*pins->sg), GFP_KERNEL_ACCOUNT);
	if (!pins)
		return NULL;
	*pins = (struct devfile_pins) {
		.writable = writable,
		.len = len,
		.sg = (struct scatterlist *)pins->pages,
	};
	sg_init_table(pins->sg, capacity);

	while (len) {
		size_t part = min(len, PAGE_SIZE - offset_in_page(offset));

		last = devfile_sg_append(pins->sg, last, pages[PFN_DOWN(offset)],
					 offset_in_page(offset), part);
		offset += part;
		len -= part;
	}
	sg_mark_end(last);
	return pins;
}

void devfile_unpin(struct devfile_pins *pins)
{
	unpin_user_pages_dirty_lock(pins->pages, pins->nr_pages, pins->writable);
	devfile_sgbuf_free(pins->bounce);
	kvfree(pins);
}
