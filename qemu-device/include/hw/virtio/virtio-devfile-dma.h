/*
 * virtio-devfile: whether the VM's other devices can reach the windows
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef HW_VIRTIO_DEVFILE_DMA_H
#define HW_VIRTIO_DEVFILE_DMA_H

#include "hw/virtio/virtio.h"

/**
 * struct DevfileDma - keeps "dma_windows" in config space up to date
 * @listener: hears of devices that come and go
 * @bh: looks at the machine once they have
 * @vdev: gets a config interrupt at each change
 * @windows: a bit for each window that all devices can reach
 */
typedef struct DevfileDma {
    DeviceListener listener;
    QEMUBH *bh;
    VirtIODevice *vdev;
    uint32_t windows;
} DevfileDma;

void devfile_dma_init(DevfileDma *dma, VirtIODevice *vdev);
void devfile_dma_cleanup(DevfileDma *dma);

#endif
