// SPDX-License-Identifier: GPL-2.0
/*
 * Where the arena lies: in the device's window, or on a borrowed disk, which has no window, in
 * pages of this VM's own RAM.
 */
#include <linux/gfp.h>
#include <linux/sort.h>

#include "../include/pfnmap.h"
#include "link.h"

/* The arena in RAM is allocated in runs of this size. */
#define LINK_RUN_SIZE	(VIRTIO_DEVFILE_LINK_RAM_ARENA_SIZE / VIRTIO_DEVFILE_LINK_RAM_ARENA_RUNS)

static int link_run_compare(const void *a, const void *b)
{
	const struct virtio_devfile_link_run *first = a, *second = b;

	return le64_to_cpu(first->address) < le64_to_cpu(second->address) ? -1 : 1;
}

static int link_arena_alloc(struct link_arena *arena)
{
	const gfp_t gfp = GFP_KERNEL | __GFP_ZERO | __GFP_RETRY_MAYFAIL | __GFP_NOWARN;

	arena->len = VIRTIO_DEVFILE_LINK_RAM_ARENA_SIZE;
	arena->runs = kcalloc(VIRTIO_DEVFILE_LINK_RAM_ARENA_RUNS, sizeof(*arena->runs), GFP_KERNEL);
	if (!arena->runs)
		return -ENOMEM;
	while (arena->nr_runs < VIRTIO_DEVFILE_LINK_RAM_ARENA_RUNS) {
		struct page *page = alloc_pages(gfp, get_order(LINK_RUN_SIZE));

		if (!page)
			return -ENOMEM;
		arena->runs[arena->nr_runs].address = cpu_to_le64(page_to_phys(page));
		arena->runs[arena->nr_runs++].len = cpu_to_le64(LINK_RUN_SIZE);
	}
	/* The relay maps neighbouring runs together. */
	sort(arena->runs, arena->nr_runs, sizeof(*arena->runs), link_run_compare, NULL);
	return 0;
}

/* Neither the relay nor the engine may still map the arena. A second call does nothing. */
void link_arena_exit(struct link_arena *arena)
{
	while (arena->nr_runs) {
		unsigned long pfn = PHYS_PFN(le64_to_cpu(arena->runs[--arena->nr_runs].address));

		__free_pages(pfn_to_page(pfn), get_order(LINK_RUN_SIZE));
	}
	kfree(arena->runs);
	arena->runs = NULL;
}

int link_arena_init(struct link_arena *arena, struct virtio_device *vdev)
{
	struct virtio_shm_region window;

	if (devfile_is_borrowed(vdev)) {
		if (!link_arena_alloc(arena))
			return 0;
		dev_err(&vdev->dev, "no memory for the arena: give this VM %llu MiB for each link\n",
			arena->len / SZ_1M);
		link_arena_exit(arena);
		return -ENOMEM;
	}
	if (!virtio_get_shm_region(vdev, &window, VIRTIO_DEVFILE_WINDOW_RW) ||
	    !PAGE_ALIGNED(window.addr)) {
		dev_err(&vdev->dev, "no window for the arena: give the device one in QEMU\n");
		return -ENODEV;
	}
	arena->window_pfn = PHYS_PFN(window.addr);
	arena->len = window.len;
	return 0;
}

/* Maps the faulting page of a VMA that lies within the arena, and in a window its neighbours. */
vm_fault_t link_arena_fault(const struct link_arena *arena, struct vm_fault *vmf)
{
	struct vm_area_struct *vma = vmf->vma;
	u64 offset = PFN_PHYS(vmf->pgoff), run;
	struct devfile_pfnmap map = {
		.vma = vma,
		.first_pfn = arena->window_pfn + vma->vm_pgoff,
		.prot = vma->vm_page_prot,
	};

	if (!arena->runs)
		return devfile_pfnmap_range(&map, devfile_fault_start(vmf), devfile_fault_end(vmf));
	run = le64_to_cpu(arena->runs[offset / LINK_RUN_SIZE].address);
	return vmf_insert_pfn(vma, vmf->address, PHYS_PFN(run + offset % LINK_RUN_SIZE));
}
