/*
 * virtio-devfile: a shared memory region whose pages are remapped in place
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef HW_VIRTIO_DEVFILE_WINDOW_H
#define HW_VIRTIO_DEVFILE_WINDOW_H

#include "system/memory.h"

/**
 * struct DevfileWindow - host address space that the guest sees as one region
 * @mr: the memory region, which stays the same when its pages are remapped
 * @host: start of the address range, all of which is always mapped
 * @size: length of the range in bytes
 * @readonly: whether the guest's writes are dropped
 * @mapped: a bit for each page that is backed by a file
 * @edges: a bit for each page boundary at which a mapping starts or ends
 * @patched: a bit for each page that devfile_window_patch() has replaced
 *
 * The BQL protects all fields but @patched, which is atomic.
 */
typedef struct DevfileWindow {
    MemoryRegion mr;
    uint8_t *host;
    uint64_t size;
    bool readonly;
    unsigned long *mapped;
    unsigned long *edges;
    unsigned long *patched;
} DevfileWindow;

/* What is behind a range of a window. */
typedef enum DevfileBacking {
    /* Anonymous memory or a regular file, whose pages cannot be revoked. */
    DEVFILE_BACKING_STABLE,
    /* A driver's mapping, of ordinary pages or with VM_PFNMAP. */
    DEVFILE_BACKING_PAGES,
    DEVFILE_BACKING_PFNS,
    /* An empty file, with which the back end marks a revoked mapping. */
    DEVFILE_BACKING_NONE,
} DevfileBacking;

bool devfile_window_init(DevfileWindow *w, Object *owner, const char *name,
                         uint64_t size, bool readonly, Error **errp);

/* Call once the owner has no references left; @w may be all zeroes. */
void devfile_window_finalize(DevfileWindow *w);

/*
 * Map and unmap leave the window unchanged if they fail.  @denied is set if the
 * map failed because QEMU lacks permission to use the file.
 */
bool devfile_window_map(DevfileWindow *w, uint64_t offset, uint64_t len,
                        int fd, uint64_t fd_offset, bool writable,
                        DevfileBacking *backing, bool *denied, Error **errp);
bool devfile_window_unmap(DevfileWindow *w, uint64_t offset, uint64_t len,
                          Error **errp);

/*
 * Replaces the page at @host with an anonymous page.  Returns false if @host is
 * outside the window, or on failure.  Safe to call from a signal handler.
 */
bool devfile_window_patch(DevfileWindow *w, void *host);
bool devfile_window_is_patched(DevfileWindow *w, uint64_t offset, uint64_t len);

#endif
