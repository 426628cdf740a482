/* SPDX-License-Identifier: GPL-2.0 */
/* Differences in memory management and iterators. */
#ifndef _DEVFILE_COMPAT_MM_H
#define _DEVFILE_COMPAT_MM_H

#include <linux/maple_tree.h>
#include <linux/mm.h>
#include <linux/slab.h>
#include <linux/uio.h>
#include <linux/version.h>

#if !DEVFILE_HAS_VM_FLAGS_SET
#define vm_flags_set(vma, flags)	((vma)->vm_flags |= (flags))
#define vm_flags_clear(vma, flags)	((vma)->vm_flags &= ~(flags))
#endif

#if DEVFILE_HAS_PIN_USER_PAGES_VMAS
#define pin_user_pages(start, count, flags, pages) pin_user_pages(start, count, flags, pages, NULL)
#endif

#if !DEVFILE_HAS_KVMEMDUP
#define kvmemdup devfile_kvmemdup
static inline void *kvmemdup(const void *source, size_t len, gfp_t gfp)
{
	void *copy = kvmalloc(len, gfp);

	return copy ? memcpy(copy, source, len) : NULL;
}
#endif

/*
 * Before 6.5, mtree_alloc_range() has no user and does not work. No header shows whether it has
 * been fixed, so test the version. This replacement takes the first gap that fits, on any kernel.
 */
#define devfile_linux KERNEL_VERSION(LINUX_VERSION_MAJOR, LINUX_VERSION_PATCHLEVEL, 0)
#if devfile_linux < KERNEL_VERSION(6, 5, 0)
#define mtree_alloc_range devfile_mtree_alloc_range
static inline int mtree_alloc_range(struct maple_tree *tree, unsigned long *first, void *entry,
				    unsigned long size, unsigned long min, unsigned long max,
				    gfp_t gfp)
{
	while (min + size - 1 <= max) {
		bool taken;
		int err;

		/* If mt_find() finds an entry, it moves @min past that entry. */
		mtree_lock(tree);
		taken = mt_find(tree, &min, min + size - 1);
		mtree_unlock(tree);
		if (taken)
			continue;
		*first = min;
		err = mtree_insert_range(tree, min, min + size - 1, entry, gfp);
		if (err != -EEXIST)
			return err;
	}
	return -EBUSY;
}
#endif

#ifndef ITER_DEST
#define ITER_DEST			READ
#endif

#if !DEVFILE_HAS_ITER_IOV
#define iter_iov(iter)			((iter)->iov)
#endif

#if !DEVFILE_HAS_IOV_ITER_EXTRACT_PAGES
/*
 * Supports only a non-empty iterator over user memory, and a page array that the caller provides.
 */
#define iov_iter_extract_pages devfile_iov_iter_extract_pages
static inline ssize_t iov_iter_extract_pages(struct iov_iter *iter, struct page ***pages,
					     size_t max_len, unsigned int max_pages,
					     unsigned int flags, size_t *offset)
{
	size_t len = min(max_len, iov_iter_count(iter));
	size_t skip = iter->iov_offset;
	unsigned long address;
	int pinned;

	if (iter_is_ubuf(iter)) {
		address = (unsigned long)iter->ubuf + skip;
	} else {
		const struct iovec *segment = iter_iov(iter);

		for (; segment->iov_len == skip; segment++)
			skip = 0;
		address = (unsigned long)segment->iov_base + skip;
		len = min(len, segment->iov_len - skip);
	}
	*offset = offset_in_page(address);
	pinned = pin_user_pages_fast(address & PAGE_MASK,
				     min_t(size_t, PFN_UP(*offset + len), max_pages),
				     (iov_iter_rw(iter) == READ ? FOLL_WRITE : 0) |
				     (iter->nofault ? FOLL_NOFAULT : 0), *pages);
	if (pinned <= 0)
		return pinned;
	len = min(len, pinned * PAGE_SIZE - *offset);
	iov_iter_advance(iter, len);
	return len;
}
#endif

#if !DEVFILE_HAS_FOLLOW_PFNMAP
#define follow_pfnmap_args devfile_follow_pfnmap_args
struct follow_pfnmap_args {
	struct vm_area_struct *vma;
	unsigned long address;
	pte_t *entry;
	spinlock_t *lock;	/* the page table's lock */
	unsigned long pfn;
	pgprot_t pgprot;
	bool writable;
};

#define follow_pfnmap_start devfile_follow_pfnmap_start
static inline int follow_pfnmap_start(struct follow_pfnmap_args *args)
{
#if DEVFILE_HAS_FOLLOW_PTE_VMA
	int err = follow_pte(args->vma, args->address, &args->entry, &args->lock);
#else
	int err = follow_pte(args->vma->vm_mm, args->address, &args->entry, &args->lock);
#endif
	pte_t pte;

	if (err)
		return err;
	pte = ptep_get(args->entry);
	args->pfn = pte_pfn(pte);
	args->pgprot = pte_pgprot(pte);
	args->writable = pte_write(pte);
	return 0;
}

#define follow_pfnmap_end(args)		pte_unmap_unlock((args)->entry, (args)->lock)
#endif

#endif /* _DEVFILE_COMPAT_MM_H */
