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
 * @listener: notified when devices are plugged or unplugged
 * @bh: recomputes @windows after such a change
 * @vdev: gets a config interrupt whenever @windows changes
 * @windows: a bit for each window that all devices can reach by DMA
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
