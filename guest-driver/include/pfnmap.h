/* SPDX-License-Identifier: GPL-2.0 */
/*
 * Maps window pages into a process; shared by virtio_devfile.ko and virtio_devfile_link.ko.
 *
 * vmf_insert_pfn() would replace the cache type with the one that PAT tracks for the BAR, and
 * that is uncached, even after ioremap_cache(), wherever the firmware's MTRRs cover the PCI hole.
 * The pages are the host's RAM and the kernel has no other mapping of them, so set the page table
 * entries directly, as i915's remap_io_mapping() does.
 */
#ifndef _DEVFILE_PFNMAP_H
#define _DEVFILE_PFNMAP_H

#include <linux/mm.h>
#include <linux/sizes.h>

/* One fault maps what one page table covers, so that a video frame costs only a few faults. */
#define DEVFILE_FAULT_AROUND	SZ_2M

/**
 * struct devfile_pfnmap - the page frames behind a VMA, which must not be able to grow
 * @vma: the VMA
 * @first_pfn: the first page frame
 * @order: for each page of the VMA, its distance from @first_pfn; NULL if they are in order
 * @prot: the protection bits for the page table entries
 */
struct devfile_pfnmap {
	struct vm_area_struct *vma;
	unsigned long first_pfn;
	const u32 *order;
	pgprot_t prot;
};

static inline unsigned long devfile_pfnmap_pfn(const struct devfile_pfnmap *map,
					       unsigned long address)
{
	unsigned long index = PHYS_PFN(address - map->vma->vm_start);

	return map->first_pfn + (map->order ? map->order[index] : index);
}

static inline int devfile_pfnmap_set(pte_t *pte, unsigned long address, void *data)
{
	const struct devfile_pfnmap *map = data;
	pte_t entry = pte_mkspecial(pfn_pte(devfile_pfnmap_pfn(map, address), map->prot));

	/* Keep an existing entry, which may map the process's private copy of the page. */
	if (pte_none(ptep_get(pte)))
		set_pte_at(map->vma->vm_mm, address, pte, entry);
	return 0;
}

static inline vm_fault_t devfile_pfnmap_range(struct devfile_pfnmap *map, unsigned long start,
					      unsigned long end)
{
	if (apply_to_page_range(map->vma->vm_mm, start, end - start, devfile_pfnmap_set, map))
		return VM_FAULT_OOM;
	return VM_FAULT_NOPAGE;
}

/* The range that one fault maps. */
static inline unsigned long devfile_fault_start(const struct vm_fault *vmf)
{
	return max(ALIGN_DOWN(vmf->address, DEVFILE_FAULT_AROUND), vmf->vma->vm_start);
}

static inline unsigned long devfile_fault_end(const struct vm_fault *vmf)
{
	return min(ALIGN(vmf->address + 1, DEVFILE_FAULT_AROUND), vmf->vma->vm_end);
}

#endif /* _DEVFILE_PFNMAP_H */
