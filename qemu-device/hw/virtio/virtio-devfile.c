/*
 * virtio-devfile: device files forwarded by a vhost-user back end
 *
 * The back end serves the queues and fills the windows.  QEMU owns the features
 * and config space, so the guest sees the same device with or without a back
 * end.  The epoch in config space changes whenever a back end connects or
 * disconnects.
 *
 * The back end's open files and the contents of the windows are not migrated.
 * So a VM that has been loaded starts in a new epoch too.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qapi/error.h"
#include "qemu/error-report.h"
#include "qemu/log.h"
#include "qemu/main-loop.h"
#include "qemu/timer.h"
#include "qemu/units.h"
#include "chardev/char-socket.h"
#include "hw/core/boards.h"
#include "hw/core/qdev-properties.h"
#include "hw/core/qdev-properties-system.h"
#include "hw/virtio/virtio-bus.h"
#include "hw/virtio/virtio-devfile.h"
#include "hw/virtio/virtio-devfile-loan.h"
#include "hw/virtio/virtio-devfile-nested.h"
#include "migration/blocker.h"
#include "migration/vmstate.h"
#include "system/hostmem.h"
#include "system/numa.h"
#include "system/ramblock.h"

/* Modern PCI device ids end at 0x1040 + 63. */
#define MAX_VIRTIO_ID 63
#define MAX_REQUEST_QUEUES \
    (VIRTIO_DEVFILE_MAX_QUEUES - VIRTIO_DEVFILE_QUEUE_REQUEST)
/* Room for one request and its cancel, which take two descriptors each. */
#define MIN_QUEUE_SIZE 4
#define MIN_WINDOW_SIZE (2 * MiB)
#define MAX_WINDOW_SIZE (1 * TiB)

/*
 * Longer than the 2 s that the daemon waits, at a reset, for drivers to release
 * the guest's pages.
 */
#define DEFAULT_REPLY_TIMEOUT_MS 3000

#define LINK_QUEUE_SIZE 16
#define LINK_WINDOW_SIZE (256 * MiB)

static const struct {
    unsigned bit;
    const char *name;
} required_protocol_features[] = {
    { VHOST_USER_PROTOCOL_F_REPLY_ACK, "REPLY_ACK" },
    { VHOST_USER_PROTOCOL_F_BACKEND_REQ, "BACKEND_REQ" },
    { VHOST_USER_PROTOCOL_F_RESET_DEVICE, "RESET_DEVICE" },
    { VHOST_USER_PROTOCOL_F_SHMEM, "SHMEM" },
};

unsigned virtio_devfile_num_queues(VirtIODevfile *s)
{
    return VIRTIO_DEVFILE_GET_CLASS(s)->num_fixed_queues +
           s->num_request_queues;
}

static uint64_t devfile_features(VirtIODevfile *s)
{
    return BIT_ULL(VIRTIO_F_VERSION_1) | BIT_ULL(VIRTIO_RING_F_INDIRECT_DESC) |
           BIT_ULL(VIRTIO_DEVFILE_GET_CLASS(s)->role_feature);
}

static void devfile_clear_windows(VirtIODevfile *s)
{
    for (int i = 0; i < VIRTIO_DEVFILE_GET_CLASS(s)->num_windows; i++) {
        DevfileWindow *w = &s->windows[i];

        /*
         * Replacing the whole window needs no new VMA, so it should not fail.
         * If it does, exit: the guest must not keep running with pages that no
         * longer belong to it.
         */
        devfile_window_unmap(w, 0, w->size, &error_fatal);
        devfile_faults_track(&s->faults, w, 0, w->size, DEVFILE_BACKING_STABLE);
    }
}

static DevfileWindow *devfile_find_window(VirtIODevfile *s, uint8_t shmid,
                                          Error **errp)
{
    if (shmid >= VIRTIO_DEVFILE_GET_CLASS(s)->num_windows) {
        error_setg(errp, "there is no window %u", shmid);
        return NULL;
    }
    return &s->windows[shmid];
}

/*
 * A guest can trigger these errors at will, so they are logged only with "-d
 * guest_errors".
 */
static int devfile_refuse_request(const char *request, Error *err)
{
    qemu_log_mask(LOG_GUEST_ERROR, "virtio-devfile: %s: %s\n", request,
                  error_get_pretty(err));
    error_free(err);
    return -EINVAL;
}

static int devfile_shmem_map(VhostUserState *user, uint8_t shmid,
                             uint64_t offset, uint64_t len, int fd,
                             uint64_t fd_offset, bool writable)
{
    VirtIODevfile *s = container_of(user, VirtIODevfile, vhost_user);
    Error *err = NULL;
    DevfileWindow *w;
    DevfileBacking backing;

    s->map_denied = false;
    /*
     * A request may have waited in the socket while a snapshot was loaded.  The
     * restored guest could have another program's mapping in that range.
     */
    if (s->stale) {
        error_setg(&err, "the request is from an earlier epoch");
        return devfile_refuse_request("SHMEM_MAP", err);
    }
    w = devfile_find_window(s, shmid, &err);
    if (!w || !devfile_window_map(w, offset, len, fd, fd_offset, writable,
                                  &backing, &s->map_denied, &err)) {
        return devfile_refuse_request("SHMEM_MAP", err);
    }
    devfile_faults_track(&s->faults, w, offset, len, backing);
    return 0;
}

/*
 * Fails during a migration and with -only-migratable.  The back end then does
 * not give the guest's pages to the driver.
 */
static int devfile_set_blocker(VirtIODevfile *s, bool block)
{
    Error *err = NULL;

    if (!VIRTIO_DEVFILE_GET_CLASS(s)->migratable) {
        return -EINVAL;
    }
    migrate_del_blocker(&s->migration_blocker);
    if (!block) {
        return 0;
    }
    error_setg(&s->migration_blocker, "%s: a driver on the host can write to "
               "guest memory, as for RDMA or V4L2 user pointers: end the "
               "guest's program that uses it", VIRTIO_DEVICE(s)->name);
    if (migrate_add_blocker(&s->migration_blocker, &err) < 0) {
        return devfile_refuse_request("SHMEM_UNMAP", err);
    }
    return 0;
}

static int devfile_shmem_unmap(VhostUserState *user, uint8_t shmid,
                               uint64_t offset, uint64_t len)
{
    VirtIODevfile *s = container_of(user, VirtIODevfile, vhost_user);
    Error *err = NULL;
    DevfileWindow *w;

    /*
     * A back end sees only success or failure of SHMEM_MAP.  It sends this
     * special unmap to ask whether the cause was a lack of permission.
     */
    if (shmid == VIRTIO_DEVFILE_SHMID_DENIED) {
        return s->map_denied ? 0 : -EINVAL;
    }
    if (shmid == VIRTIO_DEVFILE_SHMID_BLOCKER) {
        return devfile_set_blocker(s, offset != 0);
    }
    w = devfile_find_window(s, shmid, &err);
    if (!w || !devfile_window_unmap(w, offset, len, &err)) {
        return devfile_refuse_request("SHMEM_UNMAP", err);
    }
    devfile_faults_track(&s->faults, w, offset, len, DEVFILE_BACKING_STABLE);
    return 0;
}

static const VhostUserShmemOps devfile_shmem_ops = {
    .map = devfile_shmem_map,
    .unmap = devfile_shmem_unmap,
};

static int devfile_set_guest_notifiers(VirtIODevfile *s, bool assign)
{
    BusState *bus = qdev_get_parent_bus(DEVICE(s));

    return VIRTIO_BUS_GET_CLASS(bus)->set_guest_notifiers(
        bus->parent, s->vhost_dev.nvqs, assign);
}

static int devfile_start(VirtIODevfile *s)
{
    VirtIODevice *vdev = VIRTIO_DEVICE(s);
    int ret;

    ret = vhost_dev_enable_notifiers(&s->vhost_dev, vdev);
    if (ret < 0) {
        return ret;
    }
    ret = devfile_set_guest_notifiers(s, true);
    if (ret < 0) {
        goto err_host_notifiers;
    }
    s->vhost_dev.acked_features = vdev->guest_features & devfile_features(s);
    ret = vhost_dev_start(&s->vhost_dev, vdev, true);
    if (ret < 0) {
        goto err_guest_notifiers;
    }
    return 0;

err_guest_notifiers:
    /* vhost_dev_start() leaks this notifier if it fails late. */
    event_notifier_cleanup(
        &s->vhost_vqs[VHOST_QUEUE_NUM_CONFIG_INR].masked_config_notifier);
    devfile_set_guest_notifiers(s, false);
err_host_notifiers:
    vhost_dev_disable_notifiers(&s->vhost_dev, vdev);
    return ret;
}

static int devfile_stop(VirtIODevfile *s)
{
    VirtIODevice *vdev = VIRTIO_DEVICE(s);
    int ret;

    if (!vhost_dev_is_started(&s->vhost_dev)) {
        return 0;
    }
    ret = s->connected ? vhost_dev_stop(&s->vhost_dev, vdev, true)
                       : vhost_dev_force_stop(&s->vhost_dev, vdev, false);
    devfile_set_guest_notifiers(s, false);
    vhost_dev_disable_notifiers(&s->vhost_dev, vdev);
    return ret;
}

static int devfile_set_status(VirtIODevice *vdev, uint8_t status)
{
    VirtIODevfile *s = VIRTIO_DEVFILE(vdev);
    bool should_start = virtio_device_should_start(vdev, status);
    bool run = should_start && s->connected && !s->stale;

    /*
     * Interrupt again when the VM resumes.  An interrupt raised while the VM
     * was being loaded may have been overwritten by the state of other devices.
     */
    if (should_start && s->stale) {
        virtio_notify_config(vdev);
    }
    if (run == vhost_dev_is_started(&s->vhost_dev)) {
        return 0;
    }
    if ((run ? devfile_start(s) : devfile_stop(s)) < 0) {
        /*
         * The state of the rings is now unknown.  Disconnecting starts a new
         * epoch, which tells the guest to reset the device.
         */
        error_report("%s: cannot %s the queues; dropping the back end",
                     vdev->name, run ? "start" : "stop");
        s->stale = true;
        qemu_chr_fe_disconnect(&s->chardev);
    }
    return 0;
}

static void devfile_new_epoch(VirtIODevfile *s)
{
    VirtIODevice *vdev = VIRTIO_DEVICE(s);

    /*
     * Restarting vhost on rings that are in use would rewind them, and their
     * requests would run twice.
     */
    s->stale |= !!(vdev->status & VIRTIO_CONFIG_S_DRIVER_OK);
    s->epoch++;
    devfile_clear_windows(s);
    virtio_notify_config(vdev);
}

static bool devfile_check_back_end(VirtIODevfile *s, Error **errp)
{
    VirtIODevfileClass *k = VIRTIO_DEVFILE_GET_CLASS(s);
    uint64_t missing = devfile_features(s) & ~vhost_dev_features(&s->vhost_dev);

    if (missing & BIT_ULL(k->role_feature)) {
        error_setg(errp, "the back end serves another kind of device: use the "
                   "socket that vhost-devfile was given as %s",
                   k->socket_option);
        return false;
    }
    if (missing) {
        error_setg(errp, "the back end lacks the virtio features 0x%" PRIx64,
                   missing);
        return false;
    }
    for (int i = 0; i < ARRAY_SIZE(required_protocol_features); i++) {
        if (!vhost_user_has_protocol_feature(
                &s->vhost_dev, required_protocol_features[i].bit)) {
            error_setg(errp, "the back end lacks VHOST_USER_PROTOCOL_F_%s",
                       required_protocol_features[i].name);
            return false;
        }
    }
    return true;
}

static bool devfile_connect(VirtIODevfile *s, Error **errp)
{
    ERRP_GUARD();

    memset(s->vhost_vqs, 0, sizeof(s->vhost_vqs));
    s->vhost_dev.vqs = s->vhost_vqs;
    s->vhost_dev.nvqs = virtio_devfile_num_queues(s);
    s->vhost_dev.num_queues = s->vhost_dev.nvqs;

    if (!devfile_peer_check_user(&s->peer, s->backend_uid, errp) ||
        vhost_dev_init(&s->vhost_dev, &s->vhost_user, VHOST_BACKEND_TYPE_USER,
                       0, errp) < 0) {
        goto err;
    }
    if (!devfile_check_back_end(s, errp) ||
        !devfile_peer_make_fence(&s->peer, &s->vhost_dev, errp)) {
        vhost_dev_cleanup(&s->vhost_dev);
        goto err;
    }
    devfile_kvm_offer(&s->kvm_port, &s->vhost_dev,
                      object_dynamic_cast(OBJECT(s), TYPE_VIRTIO_DEVFILE_LINK));
    if (!VIRTIO_DEVFILE_GET_CLASS(s)->migratable) {
        /* The link's own blocker always applies, and gives the real reason. */
        migrate_del_blocker(&s->vhost_dev.migration_blocker);
    }
    s->connected = true;
    g_clear_pointer(&s->last_error, g_free);
    devfile_new_epoch(s);
    return true;

err:
    error_prepend(errp, "%s: chardev '%s': ", VIRTIO_DEVICE(s)->name,
                  qemu_chr_fe_get_driver(&s->chardev)->label);
    qemu_chr_fe_disconnect(&s->chardev);
    return false;
}

/*
 * Starts the next epoch after a disconnect.  A driver VM reuses its pages as
 * soon as it sees the new epoch.  So while a guest still maps pages that the
 * last back end lent to it, this returns false and arms a timer to retry.
 */
static bool devfile_try_end_epoch(VirtIODevfile *s)
{
    if (devfile_loan_active(s->peer.fence_inode)) {
        timer_mod(s->loan_timer, qemu_clock_get_ms(QEMU_CLOCK_REALTIME) +
                                 DEVFILE_LOAN_POLL_MS);
        return false;
    }
    devfile_new_epoch(s);
    return true;
}

static void devfile_retry_end_epoch(void *opaque)
{
    VirtIODevfile *s = opaque;

    if (devfile_try_end_epoch(s) && qemu_chr_fe_backend_open(&s->chardev)) {
        devfile_peer_greet(&s->peer);
    }
}

/*
 * A back end that is cut off during a migration may not have logged all of its
 * writes.
 */
static void devfile_log_all_pages(VirtIODevfile *s)
{
    struct vhost_dev *dev = &s->vhost_dev;

    for (int i = 0; dev->log_enabled && i < dev->n_mem_sections; i++) {
        MemoryRegionSection *section = &dev->mem_sections[i];

        memory_region_set_dirty(section->mr, section->offset_within_region,
                                int128_get64(section->size));
    }
}

static void devfile_disconnect(void *opaque)
{
    VirtIODevfile *s = opaque;

    qemu_bh_cancel(s->disconnect_bh);
    devfile_kvm_revoke(&s->kvm_port);
    if (s->connected) {
        s->connected = false;
        devfile_stop(s);
        vhost_dev_cleanup(&s->vhost_dev);
        devfile_set_blocker(s, false);
        devfile_try_end_epoch(s);
    }
}

static void devfile_answered(DevfilePeer *peer)
{
    VirtIODevfile *s = container_of(peer, VirtIODevfile, peer);
    Error *err = NULL;

    if (devfile_connect(s, &err)) {
        return;
    }
    if (g_strcmp0(s->last_error, error_get_pretty(err))) {
        g_free(s->last_error);
        s->last_error = g_strdup(error_get_pretty(err));
        error_report_err(err);
    } else {
        error_free(err);
    }
}

static void devfile_chr_event(void *opaque, QEMUChrEvent event)
{
    VirtIODevfile *s = opaque;

    switch (event) {
    case CHR_EVENT_OPENED:
        /* The bottom half for the previous connection may not have run yet. */
        devfile_disconnect(s);
        if (!timer_pending(s->loan_timer)) {
            devfile_peer_greet(&s->peer);
        }
        break;
    case CHR_EVENT_CLOSED:
        /*
         * Cut off access to guest memory here and not in the bottom half: the
         * guest may be in the middle of a reset, and about to reuse its pages.
         */
        devfile_kvm_revoke(&s->kvm_port);
        devfile_peer_fence(&s->peer);
        devfile_peer_cleanup(&s->peer);
        devfile_log_all_pages(s);
        /*
         * This event can be raised from within vhost, which still needs its
         * state, so defer the cleanup.  Unlike the bottom half of
         * vhost_user_async_close(), ours can be cancelled when the device is
         * unplugged.
         */
        qemu_bh_schedule(s->disconnect_bh);
        break;
    default:
        break;
    }
}

static void devfile_reset(VirtIODevice *vdev)
{
    VirtIODevfile *s = VIRTIO_DEVFILE(vdev);
    uint64_t features;

    /*
     * A VM reuses the pages that it has lent as soon as its reset returns.
     * RESET_DEVICE has been sent, but has no reply, so wait for the reply to a
     * later message.  By then the back end has taken those pages back from
     * their users.
     */
    if (s->connected) {
        s->vhost_dev.vhost_ops->vhost_get_features(&s->vhost_dev, &features);
    }
    /*
     * If the back end has died, wait for the guest's QEMU to notice that and
     * unmap the lent pages.
     */
    devfile_loan_await(s->peer.fence_inode, s->reply_timeout_ms);
    s->stale = false;
    devfile_clear_windows(s);
}

static uint64_t devfile_get_features(VirtIODevice *vdev, uint64_t features,
                                     Error **errp)
{
    return devfile_features(VIRTIO_DEVFILE(vdev)) |
           VIRTIO_DEVFILE_GET_CLASS(vdev)->own_features;
}

static void devfile_get_config(VirtIODevice *vdev, uint8_t *data)
{
    VirtIODevfile *s = VIRTIO_DEVFILE(vdev);
    struct virtio_devfile_config config = {
        .magic = cpu_to_le32(VIRTIO_DEVFILE_GET_CLASS(s)->magic),
        .epoch = cpu_to_le32(s->epoch),
        .state = cpu_to_le32(s->connected ? VIRTIO_DEVFILE_STATE_UP
                                          : VIRTIO_DEVFILE_STATE_DOWN),
        .num_queues = cpu_to_le32(virtio_devfile_num_queues(s)),
        .kvm_port = cpu_to_le32(s->kvm_port.id),
        .dma_windows = cpu_to_le32(s->dma.windows),
        .fault = cpu_to_le64(devfile_faults_config(&s->faults)),
    };

    memcpy(data, &config, vdev->config_len);
}

static struct vhost_dev *devfile_get_vhost(VirtIODevice *vdev)
{
    return &VIRTIO_DEVFILE(vdev)->vhost_dev;
}

static void devfile_ignore_kick(VirtIODevice *vdev, VirtQueue *vq)
{
    /* QEMU gets a kick only while no back end serves the queue. */
}

static bool devfile_check_properties(VirtIODevfile *s, Error **errp)
{
    if (!qemu_chr_fe_backend_connected(&s->chardev)) {
        error_setg(errp, "chardev is missing: add "
                   "'-chardev socket,id=ID,path=SOCKET' and chardev=ID");
    } else if (!object_dynamic_cast(OBJECT(qemu_chr_fe_get_driver(&s->chardev)),
                                    TYPE_CHARDEV_SOCKET)) {
        error_setg(errp, "chardev is not a socket: use "
                   "'-chardev socket,id=ID,path=SOCKET'");
    } else if (!s->virtio_id || s->virtio_id > MAX_VIRTIO_ID) {
        error_setg(errp, "virtio-id must be from 1 to %d", MAX_VIRTIO_ID);
    } else if (object_dynamic_cast(OBJECT(s), TYPE_VIRTIO_DEVFILE_GUEST) &&
               (!s->num_request_queues ||
                s->num_request_queues > MAX_REQUEST_QUEUES)) {
        error_setg(errp, "num-request-queues must be from 1 to %d",
                   MAX_REQUEST_QUEUES);
    } else if (!is_power_of_2(s->queue_size) ||
               s->queue_size < MIN_QUEUE_SIZE ||
               s->queue_size > VIRTQUEUE_MAX_SIZE) {
        error_setg(errp, "queue-size must be a power of two from %d to %d",
                   MIN_QUEUE_SIZE, VIRTQUEUE_MAX_SIZE);
    } else if (!is_power_of_2(s->window_size) ||
               s->window_size < MIN_WINDOW_SIZE ||
               s->window_size > MAX_WINDOW_SIZE) {
        error_setg(errp, "window-size must be a power of two from 2M to 1T");
    } else if (virtio_host_has_feature(VIRTIO_DEVICE(s),
                                       VIRTIO_F_IOMMU_PLATFORM)) {
        error_setg(errp, "iommu_platform=on is not supported");
    } else {
        return true;
    }
    return false;
}

/* Also returns true if @memdev is NULL. */
static bool memdev_is_shared(HostMemoryBackend *memdev)
{
    MemoryRegion *mr = memdev ? host_memory_backend_get_memory(memdev) : NULL;

    return !mr ||
           (memory_region_get_fd(mr) >= 0 && qemu_ram_is_shared(mr->ram_block));
}

static bool devfile_check_ram(Error **errp)
{
    MachineState *ms = MACHINE(qdev_get_machine());
    int num_nodes = ms->numa_state ? ms->numa_state->num_nodes : 0;

    if (!memdev_is_shared(ms->memdev)) {
        error_setg(errp, "guest RAM is not shared with the back end: add "
                   "'-object memory-backend-memfd,id=mem,size=%" PRIu64
                   "M,share=on -machine memory-backend=mem'",
                   (uint64_t)DIV_ROUND_UP(ms->ram_size, MiB));
        return false;
    }
    for (int i = 0; i < num_nodes; i++) {
        if (!memdev_is_shared(ms->numa_state->nodes[i].node_memdev)) {
            error_setg(errp, "the RAM of NUMA node %d is not shared with the "
                       "back end: make its memdev a memory-backend-memfd with "
                       "share=on", i);
            return false;
        }
    }
    return true;
}

static bool devfile_init_windows(VirtIODevfile *s, Error **errp)
{
    VirtIODevfileClass *k = VIRTIO_DEVFILE_GET_CLASS(s);
    /*
     * This device is embedded in the transport, so references to the regions
     * must keep the transport alive.
     */
    Object *owner = OBJECT(qdev_get_parent_bus(DEVICE(s))->parent);

    for (int i = 0; i < k->num_windows; i++) {
        bool readonly = i == VIRTIO_DEVFILE_WINDOW_RO;
        g_autofree char *name = g_strdup_printf("%s-window-%s", k->name,
                                                readonly ? "ro" : "rw");

        if (!devfile_window_init(&s->windows[i], owner, name, s->window_size,
                                 readonly, errp)) {
            return false;
        }
    }
    return true;
}

static void devfile_unrealize(DeviceState *dev)
{
    VirtIODevice *vdev = VIRTIO_DEVICE(dev);
    VirtIODevfile *s = VIRTIO_DEVFILE(dev);

    qemu_chr_fe_set_handlers(&s->chardev, NULL, NULL, NULL, NULL, NULL, NULL,
                             true);
    devfile_kvm_revoke(&s->kvm_port);
    if (s->connected) {
        /*
         * The back end must stop using the rings before the guest reuses them.
         */
        if (devfile_stop(s) < 0) {
            devfile_peer_fence(&s->peer);
        }
        s->connected = false;
        vhost_dev_cleanup(&s->vhost_dev);
    }
    /*
     * Disconnect even if only the greeting was sent, or the chardev's next user
     * would receive the answer.
     */
    if (qemu_chr_fe_backend_open(&s->chardev)) {
        qemu_chr_fe_disconnect(&s->chardev);
    }
    devfile_peer_cleanup(&s->peer);
    devfile_clear_windows(s);
    devfile_faults_cleanup(&s->faults);
    devfile_dma_cleanup(&s->dma);
    g_clear_pointer(&s->last_error, g_free);
    g_clear_pointer(&s->disconnect_bh, qemu_bh_delete);
    g_clear_pointer(&s->loan_timer, timer_free);
    for (int i = 0; i < virtio_devfile_num_queues(s); i++) {
        virtio_del_queue(vdev, i);
    }
    virtio_cleanup(vdev);
    vhost_user_cleanup(&s->vhost_user);
    migrate_del_blocker(&s->migration_blocker);
}

static void devfile_realize(DeviceState *dev, Error **errp)
{
    VirtIODevice *vdev = VIRTIO_DEVICE(dev);
    VirtIODevfile *s = VIRTIO_DEVFILE(dev);
    VirtIODevfileClass *k = VIRTIO_DEVFILE_GET_CLASS(s);

    if (!devfile_check_properties(s, errp) || !devfile_check_ram(errp) ||
        !devfile_nested_check_cpu(errp) || !devfile_init_windows(s, errp)) {
        return;
    }

    if (!k->migratable) {
        error_setg(&s->migration_blocker, "%s: a driver VM cannot be migrated "
                   "or saved: stop it, and start another", k->name);
        if (migrate_add_blocker(&s->migration_blocker, errp) < 0) {
            return;
        }
    }
    if (!vhost_user_init(&s->vhost_user, &s->chardev, errp)) {
        migrate_del_blocker(&s->migration_blocker);
        return;
    }
    s->vhost_user.shmem_ops = &devfile_shmem_ops;
    /* The back end offers config space, and vhost would warn if unused. */
    s->vhost_user.supports_config = true;

    virtio_init(vdev, s->virtio_id, k->config_size);
    vdev->name = k->name;
    /* Without masking, vhost sets each ring's call fd before enabling it. */
    vdev->use_guest_notifier_mask = false;
    for (int i = 0; i < virtio_devfile_num_queues(s); i++) {
        virtio_add_queue(vdev, s->queue_size, devfile_ignore_kick);
    }
    s->disconnect_bh = virtio_bh_new_guarded(dev, devfile_disconnect, s);
    s->loan_timer = timer_new_ms(QEMU_CLOCK_REALTIME, devfile_retry_end_epoch,
                                 s);
    devfile_faults_init(&s->faults, vdev, s->windows, k->num_windows);
    devfile_dma_init(&s->dma, vdev);
    devfile_peer_init(&s->peer, &s->chardev, s->reply_timeout_ms,
                      devfile_answered);

    /*
     * A back end may connect later.  But if one is already there and is
     * unsuitable, fail now.
     */
    if (qemu_chr_fe_backend_open(&s->chardev)) {
        devfile_peer_greet(&s->peer);
    }
    if (devfile_peer_await(&s->peer) && !devfile_connect(s, errp)) {
        devfile_unrealize(dev);
        return;
    }
    qemu_chr_fe_set_handlers_full(&s->chardev, NULL, NULL, devfile_chr_event,
                                  NULL, s, NULL, true, false);
}

static void devfile_finalize(Object *obj)
{
    VirtIODevfile *s = VIRTIO_DEVFILE(obj);

    for (int i = 0; i < ARRAY_SIZE(s->windows); i++) {
        devfile_window_finalize(&s->windows[i]);
    }
}

static void devfile_class_init(ObjectClass *klass, const void *data)
{
    DeviceClass *dc = DEVICE_CLASS(klass);
    VirtioDeviceClass *vdc = VIRTIO_DEVICE_CLASS(klass);

    set_bit(DEVICE_CATEGORY_MISC, dc->categories);
    /* Only the PCI proxies, which embed this device, expose the windows. */
    dc->user_creatable = false;
    vdc->realize = devfile_realize;
    vdc->unrealize = devfile_unrealize;
    vdc->get_features = devfile_get_features;
    vdc->get_config = devfile_get_config;
    vdc->set_status = devfile_set_status;
    vdc->reset = devfile_reset;
    vdc->get_vhost = devfile_get_vhost;
}

/*
 * The loaded rings are stale: their requests may have been run already, and
 * they name files that the back end does not have.  The guest has seen no epoch
 * later than the loaded one, so it notices the next.
 */
static int devfile_post_load(void *opaque, int version_id)
{
    devfile_new_epoch(opaque);
    return 0;
}

static const VMStateDescription vmstate_devfile = {
    .name = "virtio-devfile",
    .version_id = 1,
    .minimum_version_id = 1,
    .post_load = devfile_post_load,
    .fields = (const VMStateField[]) {
        VMSTATE_VIRTIO_DEVICE,
        VMSTATE_UINT32(epoch, VirtIODevfile),
        VMSTATE_END_OF_LIST()
    },
};

static const Property devfile_guest_properties[] = {
    DEFINE_PROP_CHR("chardev", VirtIODevfile, chardev),
    DEFINE_PROP_UINT16("virtio-id", VirtIODevfile, virtio_id,
                       VIRTIO_DEVFILE_DEFAULT_ID),
    DEFINE_PROP_UINT32("reply-timeout-ms", VirtIODevfile, reply_timeout_ms,
                       DEFAULT_REPLY_TIMEOUT_MS),
    DEFINE_PROP_UINT32("backend-uid", VirtIODevfile, backend_uid, 0),
    DEFINE_PROP_UINT16("num-request-queues", VirtIODevfile,
                       num_request_queues, 1),
    DEFINE_PROP_UINT16("queue-size", VirtIODevfile, queue_size, 512),
    DEFINE_PROP_SIZE("window-size", VirtIODevfile, window_size, 1 * GiB),
};

static void devfile_guest_class_init(ObjectClass *klass, const void *data)
{
    VirtIODevfileClass *k = VIRTIO_DEVFILE_CLASS(klass);

    device_class_set_props(DEVICE_CLASS(klass), devfile_guest_properties);
    DEVICE_CLASS(klass)->vmsd = &vmstate_devfile;
    k->name = "virtio-devfile";
    k->socket_option = "--socket-path";
    k->magic = VIRTIO_DEVFILE_MAGIC;
    k->role_feature = VIRTIO_DEVFILE_F_GUEST;
    k->own_features = BIT_ULL(VIRTIO_DEVFILE_F_WINDOW_STATE);
    k->num_fixed_queues = VIRTIO_DEVFILE_QUEUE_REQUEST;
    k->num_windows = 2;
    k->config_size = sizeof(struct virtio_devfile_config);
    k->migratable = true;
}

static const Property devfile_link_properties[] = {
    DEFINE_PROP_CHR("chardev", VirtIODevfile, chardev),
    DEFINE_PROP_UINT16("virtio-id", VirtIODevfile, virtio_id,
                       VIRTIO_DEVFILE_LINK_DEFAULT_ID),
    DEFINE_PROP_UINT32("reply-timeout-ms", VirtIODevfile, reply_timeout_ms,
                       DEFAULT_REPLY_TIMEOUT_MS),
    DEFINE_PROP_UINT32("backend-uid", VirtIODevfile, backend_uid, 0),
};

static void devfile_link_init(Object *obj)
{
    VirtIODevfile *s = VIRTIO_DEVFILE(obj);

    s->queue_size = LINK_QUEUE_SIZE;
    s->window_size = LINK_WINDOW_SIZE;
}

static void devfile_link_class_init(ObjectClass *klass, const void *data)
{
    VirtIODevfileClass *k = VIRTIO_DEVFILE_CLASS(klass);

    device_class_set_props(DEVICE_CLASS(klass), devfile_link_properties);
    k->name = "virtio-devfile-link";
    k->socket_option = "--link-socket";
    k->magic = VIRTIO_DEVFILE_LINK_MAGIC;
    k->role_feature = VIRTIO_DEVFILE_F_LINK;
    k->num_fixed_queues = VIRTIO_DEVFILE_LINK_QUEUE_CHANNEL +
                          VIRTIO_DEVFILE_LINK_CHANNELS;
    k->num_windows = 1;
    k->config_size = offsetof(struct virtio_devfile_config, dma_windows);
}

static const TypeInfo devfile_types[] = {
    {
        .name = TYPE_VIRTIO_DEVFILE,
        .parent = TYPE_VIRTIO_DEVICE,
        .abstract = true,
        .instance_size = sizeof(VirtIODevfile),
        .instance_finalize = devfile_finalize,
        .class_size = sizeof(VirtIODevfileClass),
        .class_init = devfile_class_init,
    }, {
        .name = TYPE_VIRTIO_DEVFILE_GUEST,
        .parent = TYPE_VIRTIO_DEVFILE,
        .class_init = devfile_guest_class_init,
    }, {
        .name = TYPE_VIRTIO_DEVFILE_LINK,
        .parent = TYPE_VIRTIO_DEVFILE,
        .instance_init = devfile_link_init,
        .class_init = devfile_link_class_init,
    },
};

DEFINE_TYPES(devfile_types)
