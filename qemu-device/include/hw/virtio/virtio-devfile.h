/*
 * virtio-devfile: device files forwarded by a vhost-user back end
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef HW_VIRTIO_DEVFILE_H
#define HW_VIRTIO_DEVFILE_H

#include "chardev/char-fe.h"
#include "hw/virtio/vhost.h"
#include "hw/virtio/vhost-user.h"
#include "hw/virtio/virtio.h"
#include "hw/virtio/virtio-devfile-dma.h"
#include "hw/virtio/virtio-devfile-fault.h"
#include "hw/virtio/virtio-devfile-kvm.h"
#include "hw/virtio/virtio-devfile-peer.h"
#include "hw/virtio/virtio-devfile-window.h"
#include "qom/object.h"

/* From <linux/virtio_devfile.h> and <linux/virtio_devfile_link.h>. */
#define VIRTIO_DEVFILE_DEFAULT_ID           60
#define VIRTIO_DEVFILE_MAGIC                0x4c494644
#define VIRTIO_DEVFILE_F_GUEST              0
#define VIRTIO_DEVFILE_F_LINK               1
#define VIRTIO_DEVFILE_F_WINDOW_STATE       2
#define VIRTIO_DEVFILE_STATE_DOWN           0
#define VIRTIO_DEVFILE_STATE_UP             1
#define VIRTIO_DEVFILE_QUEUE_REQUEST        2
#define VIRTIO_DEVFILE_MAX_QUEUES           18
#define VIRTIO_DEVFILE_WINDOW_RW            0
#define VIRTIO_DEVFILE_WINDOW_RO            1
/* Not a window: SHMEM_UNMAP of this id succeeds if the last map was denied. */
#define VIRTIO_DEVFILE_SHMID_DENIED         255
/* Nor this: its SHMEM_UNMAP blocks migration, or at offset 0 allows it. */
#define VIRTIO_DEVFILE_SHMID_BLOCKER        254
#define VIRTIO_DEVFILE_LINK_DEFAULT_ID      61
#define VIRTIO_DEVFILE_LINK_MAGIC           0x4b4c4644
#define VIRTIO_DEVFILE_LINK_QUEUE_CHANNEL   4
#define VIRTIO_DEVFILE_LINK_CHANNELS        2

struct virtio_devfile_config {
    uint32_t magic;
    uint32_t epoch;
    uint32_t state;
    uint32_t num_queues;
    uint32_t kvm_port;
    /* The link's config space ends before the following fields. */
    uint32_t dma_windows;
    uint64_t fault;
};

#define TYPE_VIRTIO_DEVFILE "virtio-devfile-common"
OBJECT_DECLARE_TYPE(VirtIODevfile, VirtIODevfileClass, VIRTIO_DEVFILE)

#define TYPE_VIRTIO_DEVFILE_GUEST "virtio-devfile-device"
#define TYPE_VIRTIO_DEVFILE_LINK "virtio-devfile-link-device"

struct VirtIODevfile {
    VirtIODevice parent_obj;

    /* Properties; the link has fixed values for the last three. */
    CharFrontend chardev;
    uint16_t virtio_id;
    uint32_t reply_timeout_ms;
    uint32_t backend_uid;
    uint16_t num_request_queues;
    uint16_t queue_size;
    uint64_t window_size;

    DevfilePeer peer;
    DevfileKvmPort kvm_port;
    VhostUserState vhost_user;
    struct vhost_dev vhost_dev;
    struct vhost_virtqueue vhost_vqs[VIRTIO_DEVFILE_MAX_QUEUES];
    DevfileWindow windows[VIRTIO_DEVFILE_WINDOW_RO + 1];
    DevfileFaults faults;
    DevfileDma dma;
    QEMUBH *disconnect_bh;
    /* Pending while a new epoch waits for a guest to unmap lent pages. */
    QEMUTimer *loan_timer;
    /* Always set on the link.  Otherwise the back end sets and clears it. */
    Error *migration_blocker;
    /* Why the last connection failed, so that retries do not log it again. */
    char *last_error;

    uint32_t epoch;
    bool connected;
    /* The rings were in use in an earlier epoch, and need a device reset. */
    bool stale;
    /* The last SHMEM_MAP failed for lack of permission. */
    bool map_denied;
};

struct VirtIODevfileClass {
    VirtioDeviceClass parent_class;

    const char *name;
    /* The daemon's option for the socket that serves this device. */
    const char *socket_option;
    uint32_t magic;
    unsigned role_feature;
    /* Features that QEMU implements without the back end. */
    uint64_t own_features;
    unsigned num_fixed_queues;
    unsigned num_windows;
    size_t config_size;
    bool migratable;
};

unsigned virtio_devfile_num_queues(VirtIODevfile *s);

#endif
