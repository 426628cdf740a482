/*
 * virtio-devfile: faults on mappings that a host driver has revoked
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef HW_VIRTIO_DEVFILE_FAULT_H
#define HW_VIRTIO_DEVFILE_FAULT_H

#include "hw/virtio/virtio.h"
#include "hw/virtio/virtio-devfile-window.h"
#include "system/ram-fault.h"

/* From <linux/virtio_devfile.h>: the low bits of "fault" in config space. */
#define VIRTIO_DEVFILE_FAULT_PENDING    0x1
#define VIRTIO_DEVFILE_FAULT_LOST       0x2
#define VIRTIO_DEVFILE_FAULT_RO         0x4

/**
 * struct DevfileFaults - watches the mappings in a device's windows
 * @handler: called when a vCPU faults on host memory
 * @vdev: gets a config interrupt for each fault that is reported
 * @windows: the device's windows
 * @num_windows: the length of @windows
 * @watched: the mappings that could lose their pages, by host address
 * @faulty: the watched mappings that have lost pages, oldest first
 * @timer: polls for faults that KVM does not report, and enforces deadlines
 * @sigbus_bh: finishes handling a SIGBUS outside the signal handler
 * @unexplained: consecutive KVM faults that matched no faulty mapping
 * @last_fault_ms: when the last KVM fault was handled
 *
 * The BQL protects all fields.
 */
typedef struct DevfileFaults {
    RAMFaultHandler handler;
    VirtIODevice *vdev;
    DevfileWindow *windows;
    unsigned num_windows;
    GTree *watched;
    GQueue faulty;
    QEMUTimer *timer;
    QEMUBH *sigbus_bh;
    unsigned unexplained;
    int64_t last_fault_ms;
} DevfileFaults;

void devfile_faults_init(DevfileFaults *f, VirtIODevice *vdev,
                         DevfileWindow *windows, unsigned num_windows);
void devfile_faults_cleanup(DevfileFaults *f);

/* Call after each map or unmap in a window, with the range's new backing. */
void devfile_faults_track(DevfileFaults *f, DevfileWindow *w, uint64_t offset,
                          uint64_t len, DevfileBacking backing);

/* Returns the value of the "fault" field of config space. */
uint64_t devfile_faults_config(DevfileFaults *f);

#endif
