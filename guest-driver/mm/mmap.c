// SPDX-License-Identifier: GPL-2.0
/* mmap: chooses between the real driver's own pages in a window, and a shadow copy of them. */
#include "mapping.h"
#include "shadow.h"
#include "sync_point.h"

#define DEVFILE_MAP_WRITES_THROUGH	(VIRTIO_DEVFILE_MAP_WRITE | VIRTIO_DEVFILE_MAP_SHARED)

static u32 devfile_map_flags(const struct vm_area_struct *vma)
{
	u32 flags = (vma->vm_flags & VM_WRITE ? VIRTIO_DEVFILE_MAP_WRITE : 0) |
		    (vma->vm_flags & VM_MAYSHARE ? VIRTIO_DEVFILE_MAP_SHARED : 0);

	/*
	 * Ask for read access unless the mapping is shared and write-only: mprotect can make a
	 * mapping readable later, and making a private copy reads the page.
	 */
	if (vma->vm_flags & VM_READ || flags != DEVFILE_MAP_WRITES_THROUGH)
		flags |= VIRTIO_DEVFILE_MAP_READ;
	return flags;
}

static bool devfile_is_anonymous(const struct file *file)
{
	return devfile_file_spec(file)->flags & DEVFILE_SPEC_ANONYMOUS;
}

static int devfile_mmap_window(struct vm_area_struct *vma, u32 flags, bool has_sync_points)
{
	bool writes_through = (flags & DEVFILE_MAP_WRITES_THROUGH) == DEVFILE_MAP_WRITES_THROUGH;
	u32 window = writes_through ? VIRTIO_DEVFILE_WINDOW_RW : VIRTIO_DEVFILE_WINDOW_RO;
	struct devfile_node *node = devfile_file_node(vma->vm_file);
	struct devfile_mapping *mapping;

	if (!node->dev->windows.window[window].nr_pages) {
		if (!has_sync_points && !devfile_is_anonymous(vma->vm_file))
			dev_warn_ratelimited(&node->sysfs,
					     "%s: cannot mmap without window %u: use a QEMU that has the device virtio-devfile\n",
					     node->identity.source, window);
		return -ENODEV;
	}
	if (node->dev->features & VIRTIO_DEVFILE_FEATURE_REVOKE)
		flags |= VIRTIO_DEVFILE_MAP_REVOCABLE |
			 (has_sync_points ? VIRTIO_DEVFILE_MAP_PAGES : 0);
	mapping = devfile_mapping_make(vma, window, flags);
	if (IS_ERR(mapping))
		return PTR_ERR(mapping);

	/* A private mapping mixes window pages with the copies that writes make. */
	if (mapping->paged)
		vm_flags_set(vma, VM_MIXEDMAP);
	else
		vm_flags_set(vma, VM_IO | (flags & VIRTIO_DEVFILE_MAP_SHARED ? VM_PFNMAP : VM_MIXEDMAP));
	vma->vm_private_data = mapping;
	vma->vm_ops = &devfile_mapping_vm_ops;
	return 0;
}

/*
 * Whether to make a shadow after a window has failed with @err. If the error came from the real
 * driver's mmap, making the shadow gives the same error.
 */
static bool devfile_wants_shadow(const struct file *file, int err, bool has_sync_points)
{
	if (err == -ENODEV || err == -EREMOTE)
		return has_sync_points || devfile_is_anonymous(file);
	/* Running out of memory is an ordinary answer to a request for anonymous memory. */
	return err == -ENOMEM && has_sync_points;
}

int devfile_mmap(struct file *file, struct vm_area_struct *vma)
{
	const struct devfile_spec *spec = devfile_file_spec(file);
	struct devfile_node *node = devfile_file_node(file);
	/*
	 * The node's spec needs sync points too, since calls on the node also change a buffer
	 * that it has exported.
	 */
	bool has_sync_points = spec->nr_sync_points && node->spec.nr_sync_points;
	u32 flags = devfile_map_flags(vma);
	int err;

	if (!(spec->flags & DEVFILE_SPEC_MMAP))
		return -ENODEV;
	/* The buffer may have been written through a shadow at another offset, as a dma-buf has. */
	err = devfile_sync_point(node, false);
	if (err)
		return err;
	err = devfile_mmap_window(vma, flags, has_sync_points);
	if (devfile_wants_shadow(file, err, has_sync_points)) {
		int shadow_err = devfile_shadow_mmap(vma, flags);

		/* An older engine has no shadows. Keep the first error then. */
		if (shadow_err != -DEVFILE_UNKNOWN_OP)
			err = shadow_err;
	}
	if (err)
		return err;

	if ((flags & DEVFILE_MAP_WRITES_THROUGH) == VIRTIO_DEVFILE_MAP_SHARED)
		vm_flags_clear(vma, VM_MAYWRITE);
	vm_flags_set(vma, VM_DONTEXPAND | VM_DONTDUMP);
	return 0;
}
