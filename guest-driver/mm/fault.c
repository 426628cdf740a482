// SPDX-License-Identifier: GPL-2.0
/* Page faults and a debugger's accesses, on a mapping in a window. */
#include <linux/cacheflush.h>
#include <linux/io.h>

#include "../include/pfnmap.h"
#include "mapping.h"

static void devfile_vm_open(struct vm_area_struct *vma)
{
	struct devfile_mapping *mapping = vma->vm_private_data;

	refcount_inc(&mapping->refs);
}

static void devfile_vm_close(struct vm_area_struct *vma)
{
	devfile_mapping_put(vma->vm_private_data);
}

/* On success the mapping is resident, and the windows are locked for reading. */
static int devfile_mapping_lock(struct devfile_mapping *mapping)
{
	struct devfile_windows *windows = devfile_mapping_windows(mapping);
	int err;

	do {
		down_read(&windows->lock);
		if (mapping->resident && !windows->gone)
			return 0;
		err = windows->gone ? -ENODEV : 0;
		up_read(&windows->lock);
		if (!err)
			err = devfile_mapping_refill(mapping);
	} while (!err);
	return err;
}

/* Call after devfile_mapping_lock(), and use the result only while that lock is held. */
static struct devfile_pfnmap devfile_vma_pfnmap(struct vm_area_struct *vma)
{
	struct devfile_mapping *mapping = vma->vm_private_data;
	unsigned long skipped = vma->vm_pgoff - mapping->pgoff;
	struct devfile_pfnmap map = {
		.vma = vma,
		.first_pfn = mapping->window->first_pfn + mapping->first,
		.prot = vma->vm_page_prot,
	};

	if (mapping->order)
		map.order = mapping->order + skipped;
	else
		map.first_pfn += skipped;

	/*
	 * The cache type is not stored in vm_page_prot, which also applies to private copies in
	 * RAM.
	 */
	if (mapping->cache == VIRTIO_DEVFILE_CACHE_WC)
		map.prot = pgprot_writecombine(map.prot);
	else if (mapping->cache != VIRTIO_DEVFILE_CACHE_WB)
		map.prot = pgprot_noncached(map.prot);
	return map;
}

static vm_fault_t devfile_insert_pages(const struct devfile_pfnmap *map, unsigned long address,
				       unsigned long end)
{
	for (; address < end; address += PAGE_SIZE) {
		struct page *page = pfn_to_page(devfile_pfnmap_pfn(map, address));
		int err = vm_insert_page(map->vma, address, page);

		/* EBUSY means that the page is mapped already. */
		if (err && err != -EBUSY)
			return vmf_error(err);
	}
	return VM_FAULT_NOPAGE;
}

/*
 * Maps a zeroed page once the device has gone. When a real device is unplugged, its mappings
 * likewise stay valid memory, and programs learn of the loss from their next call.
 */
static vm_fault_t devfile_insert_blank(struct vm_fault *vmf)
{
	struct vm_area_struct *vma = vmf->vma;
	struct devfile_mapping *mapping = vma->vm_private_data;
	struct devfile_pfnmap map = { .vma = vma, .prot = vma->vm_page_prot };
	struct page *page, *earlier;

	page = alloc_page(GFP_KERNEL_ACCOUNT | __GFP_ZERO);
	if (!page)
		return VM_FAULT_OOM;
	earlier = xa_cmpxchg(&mapping->blanks, vmf->pgoff, NULL, page, GFP_KERNEL);
	if (earlier) {
		__free_page(page);
		if (xa_is_err(earlier))
			return VM_FAULT_OOM;
		page = earlier;
	}
	map.first_pfn = page_to_pfn(page) - PHYS_PFN(vmf->address - vma->vm_start);
	return devfile_pfnmap_range(&map, vmf->address, vmf->address + PAGE_SIZE);
}

static vm_fault_t devfile_vm_fault(struct vm_fault *vmf)
{
	unsigned long start = devfile_fault_start(vmf), end = devfile_fault_end(vmf);
	struct devfile_mapping *mapping = vmf->vma->vm_private_data;
	int err = devfile_mapping_lock(mapping);
	struct devfile_pfnmap map;
	vm_fault_t ret;

	if (err == -ENODEV)
		return devfile_insert_blank(vmf);
	if (err)
		return VM_FAULT_SIGBUS;

	map = devfile_vma_pfnmap(vmf->vma);
	if (mapping->paged && mapping->window->dma)
		ret = devfile_insert_pages(&map, start, end);
	else
		ret = devfile_pfnmap_range(&map, start, end);
	up_read(&devfile_mapping_windows(mapping)->lock);
	return ret;
}

/* The program's own mapping may be uncached or write-combined, and must see the same bytes. */
#ifdef CONFIG_X86
static void *devfile_page_map(phys_addr_t page, bool cached)
{
	return memremap(page, PAGE_SIZE, MEMREMAP_WB);
}

static void devfile_page_flush(void *start, unsigned int len)
{
	clflush_cache_range(start, len);
}
#else
static void *devfile_page_map(phys_addr_t page, bool cached)
{
	return memremap(page, PAGE_SIZE, cached ? MEMREMAP_WB : MEMREMAP_WC);
}

static void devfile_page_flush(void *start, unsigned int len)
{
}
#endif

/* Serves ptrace and /proc/PID/mem where there is no struct page. The caller loops over pages. */
static int devfile_vm_access(struct vm_area_struct *vma, unsigned long address, void *buffer,
			     int len, int write)
{
	struct devfile_mapping *mapping = vma->vm_private_data;
	size_t offset = offset_in_page(address);
	struct devfile_pfnmap map;
	void *page;

	if (write && (vma->vm_flags & (VM_WRITE | VM_SHARED)) != (VM_WRITE | VM_SHARED))
		return -EACCES;
	/*
	 * Refuse a VMA that may have private copies of pages, since the window does not hold
	 * those.
	 */
	if (vma->anon_vma || devfile_mapping_lock(mapping))
		return -EIO;

	map = devfile_vma_pfnmap(vma);
	len = min_t(size_t, len, PAGE_SIZE - offset);
	page = devfile_page_map(PFN_PHYS(devfile_pfnmap_pfn(&map, address)),
				pgprot_val(map.prot) == pgprot_val(vma->vm_page_prot));
	if (page) {
		if (write)
			memcpy(page + offset, buffer, len);
		else
			memcpy(buffer, page + offset, len);
		devfile_page_flush(page + offset, len);
		memunmap(page);
	}
	up_read(&devfile_mapping_windows(mapping)->lock);
	return page ? len : -ENOMEM;
}

const struct vm_operations_struct devfile_mapping_vm_ops = {
	.open = devfile_vm_open,
	.close = devfile_vm_close,
	.fault = devfile_vm_fault,
	.access = devfile_vm_access,
};
