/*
 * virtio-devfile: a shared memory region whose pages are remapped in place
 *
 * One video frame can be a thousand scattered pages, far too many for a
 * MemoryRegion each.  So a window is a single region, and only the host's page
 * tables change beneath it.  KVM follows them through its MMU notifier, and
 * TCG's TLB holds host addresses, which stay the same.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qapi/error.h"
#include "qemu/bitmap.h"
#include "qemu/cutils.h"
#include "qemu/madvise.h"
#include "hw/virtio/virtio-devfile-nested.h"
#include "hw/virtio/virtio-devfile-probe.h"
#include "hw/virtio/virtio-devfile-window.h"

#define DEFAULT_MAX_MAP_COUNT 65530

/*
 * VMAs reserved for the rest of QEMU, which aborts if it runs out of them when
 * it starts a thread.
 */
#define RESERVED_VMAS 4096

/*
 * The number of bits set in the @edges of all windows.  Each edge costs the
 * process at most one VMA.
 */
static long total_edges;

static long max_edges(void)
{
    static long max_map_count;

    if (!max_map_count) {
        g_autofree char *text = NULL;
        const char *end;

        if (!g_file_get_contents("/proc/sys/vm/max_map_count", &text,
                                 NULL, NULL) ||
            qemu_strtol(text, &end, 10, &max_map_count)) {
            max_map_count = DEFAULT_MAX_MAP_COUNT;
        }
    }
    return max_map_count - RESERVED_VMAS;
}

static long to_pages(uint64_t bytes)
{
    return bytes / qemu_real_host_page_size();
}

static void update_edge(DevfileWindow *w, long page)
{
    if (test_bit(page, w->mapped) || (page && test_bit(page - 1, w->mapped))) {
        set_bit(page, w->edges);
        total_edges++;
    }
}

static void account(DevfileWindow *w, uint64_t offset, uint64_t len,
                    bool mapped)
{
    long first = to_pages(offset);
    long count = to_pages(len);

    if (mapped) {
        bitmap_set(w->mapped, first, count);
    } else {
        bitmap_clear(w->mapped, first, count);
    }
    bitmap_test_and_clear_atomic(w->patched, first, count);
    total_edges -= bitmap_count_one_with_offset(w->edges, first, count + 1);
    bitmap_clear(w->edges, first, count + 1);
    update_edge(w, first);
    update_edge(w, first + count);
}

/* Call before replacing the pages of a range, which a nested VM may hold. */
static void prepare_to_replace(DevfileWindow *w, uint64_t offset, uint64_t len)
{
    long end = to_pages(offset + len);

    if (find_next_bit(w->mapped, end, to_pages(offset)) < end) {
        devfile_nested_check_pages();
    }
}

static int window_prot(const DevfileWindow *w)
{
    return w->readonly ? PROT_READ : PROT_READ | PROT_WRITE;
}

static void exclude_from_dump_and_fork(void *addr, uint64_t len)
{
    qemu_madvise(addr, len, QEMU_MADV_DONTDUMP);
    qemu_madvise(addr, len, QEMU_MADV_DONTFORK);
}

static bool check_range(const DevfileWindow *w, uint64_t offset, uint64_t len,
                        Error **errp)
{
    if (!len || !QEMU_IS_ALIGNED(offset | len, qemu_real_host_page_size()) ||
        offset > w->size || len > w->size - offset) {
        error_setg(errp, "0x%" PRIx64 "+0x%" PRIx64 " is not a range of pages "
                   "in a window of 0x%" PRIx64 " bytes", offset, len, w->size);
        return false;
    }
    return true;
}

static bool map_anonymous(DevfileWindow *w, uint64_t offset, uint64_t len)
{
    return mmap(w->host + offset, len, window_prot(w),
                MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE,
                -1, 0) != MAP_FAILED;
}

/*
 * mmap() succeeds even for pages that a vCPU could not access, so check them
 * separately.  Sets @backing to the kind of memory that was found.
 */
static bool has_pages(int fd, uint64_t fd_offset, void *addr, uint64_t len,
                      DevfileBacking *backing)
{
    struct stat st;
    DevfileProbe found;

    /*
     * Go by a regular file's size.  Probing a memfd, such as the link's arena,
     * would allocate all of it.
     */
    if (!fstat(fd, &st) && S_ISREG(st.st_mode)) {
        *backing = st.st_size ? DEVFILE_BACKING_STABLE : DEVFILE_BACKING_NONE;
        return !st.st_size || fd_offset + len <=
               ROUND_UP((uint64_t)st.st_size, qemu_real_host_page_size());
    }
    found = devfile_probe(addr, len);
    *backing = found == DEVFILE_PROBE_PAGES ? DEVFILE_BACKING_PAGES
                                            : DEVFILE_BACKING_PFNS;
    return found != DEVFILE_PROBE_BAD;
}

bool devfile_window_map(DevfileWindow *w, uint64_t offset, uint64_t len,
                        int fd, uint64_t fd_offset, bool writable,
                        DevfileBacking *backing, bool *denied, Error **errp)
{
    void *addr;

    if (!check_range(w, offset, len, errp)) {
        return false;
    }
    if (!writable && !w->readonly) {
        /* A write by the guest would cause a fault that nothing can resolve. */
        error_setg(errp, "a read-only mapping needs the read-only window");
        return false;
    }
    if (total_edges + 2 > max_edges()) {
        error_setg(errp, "too many mappings: raise vm.max_map_count");
        return false;
    }

    /*
     * MAP_FIXED would leave a hole if the driver's mmap failed, which a vCPU
     * could touch or another thread's allocation could fill.  So try the
     * mapping out elsewhere, and then move it over the old pages in one step.
     */
    addr = mmap(NULL, len, window_prot(w), MAP_SHARED, fd, fd_offset);
    if (addr == MAP_FAILED) {
        /* If an LSM refuses to pass the descriptor, the message has none. */
        *denied = fd < 0 || errno == EACCES || errno == EPERM;
        error_setg_errno(errp, errno, "cannot map the file");
        return false;
    }
    exclude_from_dump_and_fork(addr, len);

    if (!has_pages(fd, fd_offset, addr, len, backing)) {
        error_setg(errp, "the file lacks pages in this range, or KVM cannot "
                   "map them");
        goto fail;
    }
    prepare_to_replace(w, offset, len);
    if (mremap(addr, len, len, MREMAP_MAYMOVE | MREMAP_FIXED,
               w->host + offset) == MAP_FAILED) {
        error_setg_errno(errp, errno, "cannot move the mapping into place");
        /*
         * mremap() checks its limits before it unmaps the target, but can still
         * fail later and leave a hole.  Fill any hole.
         */
        if (msync(w->host + offset, len, MS_ASYNC) && errno == ENOMEM) {
            devfile_window_unmap(w, offset, len, &error_fatal);
        }
        goto fail;
    }
    account(w, offset, len, true);
    return true;

fail:
    munmap(addr, len);
    return false;
}

bool devfile_window_unmap(DevfileWindow *w, uint64_t offset, uint64_t len,
                          Error **errp)
{
    if (!check_range(w, offset, len, errp)) {
        return false;
    }
    prepare_to_replace(w, offset, len);
    if (!map_anonymous(w, offset, len)) {
        error_setg_errno(errp, errno, "cannot put anonymous memory back");
        return false;
    }
    exclude_from_dump_and_fork(w->host + offset, len);
    account(w, offset, len, false);
    return true;
}

bool devfile_window_patch(DevfileWindow *w, void *host)
{
    uint64_t page_size = qemu_real_host_page_size();
    uint64_t offset = ROUND_DOWN((uintptr_t)host - (uintptr_t)w->host,
                                 page_size);

    if (offset >= w->size || !map_anonymous(w, offset, page_size)) {
        return false;
    }
    set_bit_atomic(to_pages(offset), w->patched);
    return true;
}

bool devfile_window_is_patched(DevfileWindow *w, uint64_t offset, uint64_t len)
{
    long end = to_pages(offset + len);

    return find_next_bit(w->patched, end, to_pages(offset)) < end;
}

bool devfile_window_init(DevfileWindow *w, Object *owner, const char *name,
                         uint64_t size, bool readonly, Error **errp)
{
    void *host = mmap(NULL, size, PROT_NONE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);

    if (host == MAP_FAILED) {
        error_setg_errno(errp, errno, "cannot reserve 0x%" PRIx64
                         " bytes for a window", size);
        return false;
    }
    w->host = host;
    w->size = size;
    w->readonly = readonly;
    w->mapped = bitmap_new(to_pages(size) + 1);
    w->edges = bitmap_new(to_pages(size) + 1);
    w->patched = bitmap_new(to_pages(size));

    /* Having no fd keeps the region out of vhost-user's memory table. */
    memory_region_init_ram_device_ptr(&w->mr, owner, name, size, host);
    memory_region_set_readonly(&w->mr, readonly);
    /* VFIO would pin the current pages, and miss every later change. */
    memory_region_set_skip_iommu_map(&w->mr, true);
    memory_region_allow_direct_access(&w->mr);

    return devfile_window_unmap(w, 0, size, errp);
}

void devfile_window_finalize(DevfileWindow *w)
{
    if (w->host) {
        account(w, 0, w->size, false);
        munmap(w->host, w->size);
        g_free(w->mapped);
        g_free(w->edges);
        g_free(w->patched);
    }
}
