/*
 * virtio-devfile: faults on mappings that a host driver has revoked
 *
 * A host driver may revoke a mapping at any time.  A vCPU that then accesses
 * the mapping cannot proceed, and no CPU exception could tell the guest why.
 * So QEMU names the mapping in config space, and lets the vCPU retry until the
 * guest's driver has removed the mapping from its processes.
 *
 * If the guest does not do that in time, QEMU replaces the mapping with
 * anonymous memory and reports it as lost.  Under TCG, where an access cannot
 * be retried, that happens at once.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qapi/error.h"
#include "qemu/error-report.h"
#include "qemu/main-loop.h"
#include "qemu/timer.h"
#include "hw/virtio/virtio-devfile-fault.h"
#include "hw/virtio/virtio-devfile-probe.h"
#include "system/kvm.h"

#define TICK_MS 1000
/*
 * How long the guest has to react to a fault.  Well below the 20 s after which
 * a Linux guest reports a stuck CPU.
 */
#define GRACE_MS 3000

/*
 * A few faults in a row may match no faulty mapping, because the page can come
 * back, or its mapping can be removed, before the mappings are probed.
 */
#define MAX_UNEXPLAINED 16
#define UNEXPLAINED_GAP_MS 100

typedef struct Mapping {
    DevfileFaults *faults;
    DevfileWindow *window;
    uint64_t offset;
    uint64_t len;
    DevfileBacking backing;
    bool faulty;
    bool lost;
    /* On the virtual clock, which stops while the guest is paused. */
    int64_t deadline_ms;
} Mapping;

static uint8_t *mapping_start(const Mapping *m)
{
    return m->window->host + m->offset;
}

/* Overlapping mappings compare equal, so a lookup finds any overlap. */
static int mapping_compare(const void *one, const void *other, void *unused)
{
    const Mapping *a = one, *b = other;

    if (mapping_start(a) + a->len <= mapping_start(b)) {
        return -1;
    }
    return mapping_start(a) >= mapping_start(b) + b->len;
}

static void start_timer(DevfileFaults *f)
{
    timer_mod_anticipate(f->timer,
                         qemu_clock_get_ms(QEMU_CLOCK_VIRTUAL) + TICK_MS);
}

static void report_fault(Mapping *m)
{
    if (!m->faulty) {
        m->faulty = true;
        m->deadline_ms = qemu_clock_get_ms(QEMU_CLOCK_VIRTUAL) + GRACE_MS;
        g_queue_push_tail(&m->faults->faulty, m);
        start_timer(m->faults);
    }
    virtio_notify_config(m->faults->vdev);
}

static void mark_lost(Mapping *m)
{
    warn_report_once("virtio-devfile: the guest may have used a mapping that "
                     "its driver had revoked");
    /* Replacing a whole mapping needs no new VMA, so it should not fail. */
    devfile_window_unmap(m->window, m->offset, m->len, &error_fatal);
    m->lost = true;
    report_fault(m);
}

static void probe_mapping(Mapping *m)
{
    if (!m->faulty &&
        devfile_probe(mapping_start(m), m->len) == DEVFILE_PROBE_BAD) {
        report_fault(m);
    }
}

static gboolean probe_each(void *key, void *value, void *unused)
{
    probe_mapping(value);
    return false;
}

static gboolean report_each(void *key, void *value, void *unused)
{
    report_fault(value);
    return false;
}

static bool awaits_guest(DevfileFaults *f)
{
    for (GList *item = f->faulty.head; item; item = item->next) {
        if (!((Mapping *)item->data)->lost) {
            return true;
        }
    }
    return false;
}

static bool handle_kvm_fault(RAMFaultHandler *handler)
{
    /*
     * When a fault was last traced to a mapping.  All devices share this time,
     * because every device's handler is called for every fault, and the faulty
     * mapping may belong to any of them.
     */
    static int64_t explained_ms = INT64_MIN / 2;
    DevfileFaults *f = container_of(handler, DevfileFaults, handler);
    int64_t now_ms = qemu_clock_get_ms(QEMU_CLOCK_REALTIME);

    if (!awaits_guest(f) && now_ms - explained_ms > UNEXPLAINED_GAP_MS) {
        g_tree_foreach(f->watched, probe_each, NULL);
    }
    if (awaits_guest(f)) {
        explained_ms = qemu_clock_get_ms(QEMU_CLOCK_REALTIME);
    }
    if (now_ms - explained_ms <= UNEXPLAINED_GAP_MS ||
        now_ms - f->last_fault_ms > UNEXPLAINED_GAP_MS) {
        f->unexplained = 0;
    } else if (++f->unexplained >= MAX_UNEXPLAINED) {
        /*
         * Either only writes fault, which a probe cannot test, or the fault
         * lies outside this device's windows.  Report every mapping.
         */
        g_tree_foreach(f->watched, report_each, NULL);
        return awaits_guest(f);
    }
    f->last_fault_ms = qemu_clock_get_ms(QEMU_CLOCK_REALTIME);
    return true;
}

/*
 * KVM faults ordinary pages in asynchronously.  If that fails, it lets the
 * guest retry for ever and never exits to QEMU.  So mappings of ordinary pages
 * have to be polled.
 */
static bool needs_polling(const Mapping *m)
{
    return kvm_enabled() && m->backing == DEVFILE_BACKING_PAGES && !m->faulty;
}

static gboolean tick_each(void *key, void *value, void *unused)
{
    Mapping *m = value;

    if (needs_polling(m)) {
        probe_mapping(m);
        start_timer(m->faults);
    } else if (m->faulty && !m->lost) {
        if (qemu_clock_get_ms(QEMU_CLOCK_VIRTUAL) >= m->deadline_ms) {
            mark_lost(m);
        } else {
            start_timer(m->faults);
        }
    }
    return false;
}

static void tick(void *opaque)
{
    DevfileFaults *f = opaque;

    g_tree_foreach(f->watched, tick_each, NULL);
}

static bool handle_sigbus(RAMFaultHandler *handler, void *host)
{
    DevfileFaults *f = container_of(handler, DevfileFaults, handler);

    for (int i = 0; i < f->num_windows; i++) {
        if (devfile_window_patch(&f->windows[i], host)) {
            qemu_bh_schedule(f->sigbus_bh);
            return true;
        }
    }
    return false;
}

static gboolean mark_lost_if_patched(void *key, void *value, void *unused)
{
    Mapping *m = value;

    if (devfile_window_is_patched(m->window, m->offset, m->len)) {
        mark_lost(m);
    }
    return false;
}

static void after_sigbus(void *opaque)
{
    DevfileFaults *f = opaque;

    g_tree_foreach(f->watched, mark_lost_if_patched, NULL);
}

void devfile_faults_track(DevfileFaults *f, DevfileWindow *w, uint64_t offset,
                          uint64_t len, DevfileBacking backing)
{
    Mapping range = {
        .faults = f, .window = w, .offset = offset, .len = len,
        .backing = backing,
    };
    uint64_t reported = devfile_faults_config(f);
    Mapping *m;

    while ((m = g_tree_lookup(f->watched, &range))) {
        g_queue_remove(&f->faulty, m);
        g_tree_remove(f->watched, m);
    }
    if (devfile_faults_config(f) != reported) {
        virtio_notify_config(f->vdev);
    }
    if (backing == DEVFILE_BACKING_STABLE) {
        return;
    }

    m = g_memdup2(&range, sizeof(range));
    g_tree_insert(f->watched, m, m);
    if (backing == DEVFILE_BACKING_NONE) {
        report_fault(m);
    } else if (needs_polling(m)) {
        start_timer(f);
    }
}

uint64_t devfile_faults_config(DevfileFaults *f)
{
    Mapping *m = g_queue_peek_head(&f->faulty);

    if (!m) {
        return 0;
    }
    return m->offset | VIRTIO_DEVFILE_FAULT_PENDING |
           (m->lost ? VIRTIO_DEVFILE_FAULT_LOST : 0) |
           (m->window->readonly ? VIRTIO_DEVFILE_FAULT_RO : 0);
}

void devfile_faults_init(DevfileFaults *f, VirtIODevice *vdev,
                         DevfileWindow *windows, unsigned num_windows)
{
    *f = (DevfileFaults) {
        .handler.sigbus = handle_sigbus,
        .handler.kvm_fault = handle_kvm_fault,
        .vdev = vdev,
        .windows = windows,
        .num_windows = num_windows,
        .watched = g_tree_new_full(mapping_compare, NULL, NULL, g_free),
        .timer = timer_new_ms(QEMU_CLOCK_VIRTUAL, tick, f),
        .sigbus_bh = virtio_bh_new_guarded(DEVICE(vdev), after_sigbus, f),
    };
    ram_fault_handler_add(&f->handler);
}

/* The windows must be empty, so that they cannot cause any more faults. */
void devfile_faults_cleanup(DevfileFaults *f)
{
    ram_fault_handler_remove(&f->handler);
    qemu_bh_delete(f->sigbus_bh);
    timer_free(f->timer);
    g_tree_destroy(f->watched);
}
