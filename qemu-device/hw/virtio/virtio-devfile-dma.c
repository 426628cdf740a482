/*
 * virtio-devfile: whether the VM's other devices can reach the windows
 *
 * A guest program may hand a mapped buffer to any device, as with O_DIRECT.
 * Devices that QEMU emulates can access a window's contents.  Assigned devices
 * and vhost-user back ends cannot, so config space tells the guest which
 * windows it may use for DMA.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qemu/main-loop.h"
#include "hw/virtio/virtio-devfile.h"

static int exclude_unreachable(Object *obj, void *opaque)
{
    uint32_t *windows = opaque;
    VirtioDeviceClass *vdc;
    struct vhost_dev *vhost;

    /* Skip virtio-devfile: its driver copies window pages to send them. */
    if (!object_dynamic_cast(obj, TYPE_VIRTIO_DEVICE) ||
        object_dynamic_cast(obj, TYPE_VIRTIO_DEVFILE) ||
        !qdev_is_realized(DEVICE(obj))) {
        return 0;
    }
    vdc = VIRTIO_DEVICE_GET_CLASS(obj);
    vhost = vdc->get_vhost ? vdc->get_vhost(VIRTIO_DEVICE(obj)) : NULL;
    if (!vhost) {
        return 0;
    }
    /*
     * In-kernel vhost uses QEMU's address space, so it sees the windows.  But
     * it is not told about read-only memory.
     */
    if (vhost->vhost_ops &&
        vhost->vhost_ops->backend_type == VHOST_BACKEND_TYPE_KERNEL) {
        *windows &= BIT(VIRTIO_DEVFILE_WINDOW_RW);
    } else {
        *windows = 0;
    }
    return 0;
}

static void update_windows(void *opaque)
{
    DevfileDma *dma = opaque;
    uint32_t windows = BIT(VIRTIO_DEVFILE_WINDOW_RW) |
                       BIT(VIRTIO_DEVFILE_WINDOW_RO);

    /* Devices that pin guest RAM for DMA, such as VFIO, disable discards. */
    if (ram_block_discard_is_disabled()) {
        windows = 0;
    }
    object_child_foreach_recursive(qdev_get_machine(), exclude_unreachable,
                                   &windows);
    if (windows != dma->windows) {
        dma->windows = windows;
        virtio_notify_config(dma->vdev);
    }
}

static void devices_changed(DeviceListener *listener, DeviceState *dev)
{
    qemu_bh_schedule(container_of(listener, DevfileDma, listener)->bh);
}

void devfile_dma_init(DevfileDma *dma, VirtIODevice *vdev)
{
    *dma = (DevfileDma) {
        .listener.realize = devices_changed,
        .listener.unrealize = devices_changed,
        .bh = virtio_bh_new_guarded(DEVICE(vdev), update_windows, dma),
        .vdev = vdev,
    };
    device_listener_register(&dma->listener);
    qemu_bh_schedule(dma->bh);
}

void devfile_dma_cleanup(DevfileDma *dma)
{
    device_listener_unregister(&dma->listener);
    qemu_bh_delete(dma->bh);
}
