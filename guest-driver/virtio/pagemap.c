// SPDX-License-Identifier: GPL-2.0
/*
 * Gives a window struct pages, a piece at a time, so that a mapping in it can be pinned as the
 * real driver's can: for O_DIRECT, vmsplice or io_uring.
 *
 * The pieces are shared between the bindings of a device, because a pin from one epoch may last
 * into the next.
 */
#include <linux/memremap.h>
#include <linux/mm.h>
#include <linux/sizes.h>
#include <linux/slab.h>

#include "device.h"

/* A piece costs 2 MiB of struct pages. */
#define DEVFILE_PAGEMAP_PAGES	(SZ_128M / PAGE_SIZE)
#define DEVFILE_PAGEMAP_TIMEOUT	(5 * HZ)

/**
 * struct devfile_pagemap - a piece of a window
 * @pgmap: its range
 * @link: in devfile_pagemaps
 * @users: how many windows use the piece; 0 while it is being removed
 * @usable: the piece has struct pages
 * @add_work: adds the struct pages. A work item, because that takes the memory hotplug locks,
 *	which must not be taken under mmap_lock.
 * @added: completed when @add_work has run
 * @remove_work: removes the struct pages in the same way, and frees the piece
 *
 * devfile_pagemaps_lock protects @link to @usable.
 */
struct devfile_pagemap {
	struct dev_pagemap pgmap;
	struct list_head link;
	unsigned int users;
	bool usable;
	struct work_struct add_work;
	struct completion added;
	struct work_struct remove_work;
};

static LIST_HEAD(devfile_pagemaps);
static DEFINE_MUTEX(devfile_pagemaps_lock);

static void devfile_pagemap_add(struct work_struct *work)
{
	struct devfile_pagemap *map = container_of(work, struct devfile_pagemap, add_work);
	bool usable = !IS_ERR(memremap_pages(&map->pgmap, NUMA_NO_NODE));

	scoped_guard(mutex, &devfile_pagemaps_lock)
		map->usable = usable;
	complete_all(&map->added);
}

static void devfile_pagemap_remove(struct work_struct *work)
{
	struct devfile_pagemap *map = container_of(work, struct devfile_pagemap, remove_work);

	flush_work(&map->add_work);
	if (map->usable)
		memunmap_pages(&map->pgmap);
	scoped_guard(mutex, &devfile_pagemaps_lock)
		list_del(&map->link);
	kfree(map);
}

/* Returns NULL if the range is taken by a piece that cannot be shared. */
static struct devfile_pagemap *devfile_pagemap_get(struct range range)
{
	struct devfile_pagemap *map;

	list_for_each_entry(map, &devfile_pagemaps, link) {
		if (map->pgmap.range.start > range.end || map->pgmap.range.end < range.start)
			continue;
		if (!map->users || memcmp(&map->pgmap.range, &range, sizeof(range)))
			return NULL;
		map->users++;
		return map;
	}

	map = kzalloc(sizeof(*map), GFP_KERNEL);
	if (!map)
		return NULL;
	map->pgmap.type = MEMORY_DEVICE_GENERIC;
	map->pgmap.range = range;
	map->pgmap.nr_range = 1;
	map->users = 1;
	INIT_WORK(&map->add_work, devfile_pagemap_add);
	init_completion(&map->added);
	INIT_WORK(&map->remove_work, devfile_pagemap_remove);
	list_add(&map->link, &devfile_pagemaps);
	queue_work(devfile_wq, &map->add_work);
	return map;
}

static struct devfile_pagemap *devfile_window_pagemap(struct devfile_window *window,
						      unsigned long piece)
{
	unsigned long first = piece * DEVFILE_PAGEMAP_PAGES;
	unsigned long end = min(first + DEVFILE_PAGEMAP_PAGES, window->nr_pages);
	struct devfile_pagemap *map;

	guard(mutex)(&devfile_pagemaps_lock);
	map = xa_load(&window->pagemaps, piece);
	if (map || xa_reserve(&window->pagemaps, piece, GFP_KERNEL))
		return map;
	map = devfile_pagemap_get((struct range) {
		.start = PFN_PHYS(window->first_pfn + first),
		.end = PFN_PHYS(window->first_pfn + end) - 1,
	});
	xa_store(&window->pagemaps, piece, map, GFP_KERNEL);
	return map;
}

/* Returns whether the range now has struct pages. They last as long as the window. */
bool devfile_pagemap_cover(struct devfile_window *window, unsigned long first,
			   unsigned long nr_pages)
{
	unsigned long piece, last = (first + nr_pages - 1) / DEVFILE_PAGEMAP_PAGES;

	for (piece = first / DEVFILE_PAGEMAP_PAGES; piece <= last; piece++) {
		struct devfile_pagemap *map = devfile_window_pagemap(window, piece);

		/*
		 * Time out, since the caller holds mmap_lock, for which a holder of the hotplug
		 * locks may wait.
		 */
		if (!map || !wait_for_completion_timeout(&map->added, DEVFILE_PAGEMAP_TIMEOUT) ||
		    !map->usable)
			return false;
	}
	return true;
}

/* Whether a page of the range is mapped or pinned. */
bool devfile_pagemap_in_use(struct devfile_window *window, unsigned long first,
			    unsigned long nr_pages)
{
	unsigned long start = window->first_pfn + first;
	struct devfile_pagemap *map;

	guard(mutex)(&devfile_pagemaps_lock);
	list_for_each_entry(map, &devfile_pagemaps, link) {
		unsigned long pfn = max(start, PHYS_PFN(map->pgmap.range.start));
		unsigned long end = min(start + nr_pages, PHYS_PFN(map->pgmap.range.end) + 1);

		/* An idle page of this type keeps one reference. */
		for (; map->users && map->usable && pfn < end; pfn++)
			if (page_ref_count(pfn_to_page(pfn)) > 1)
				return true;
	}
	return false;
}

/* Call once the window has no mappings left, and therefore no pinned pages. */
void devfile_pagemaps_put(struct devfile_window *window)
{
	struct devfile_pagemap *map;
	unsigned long piece;

	guard(mutex)(&devfile_pagemaps_lock);
	xa_for_each(&window->pagemaps, piece, map)
		if (!--map->users)
			queue_work(devfile_wq, &map->remove_work);
	xa_destroy(&window->pagemaps);
}
