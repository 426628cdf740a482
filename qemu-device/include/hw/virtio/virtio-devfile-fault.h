/*
 * virtio-devfile: mappings whose pages have been taken away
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
 * @handler: hears of the vCPUs' faults
 * @vdev: gets a config interrupt for each fault that is reported
 * @windows: the device's
 * @num_windows: how many
 * @watched: the mappings that could lose their pages, by host address
 * @faulty: those among them that have, oldest first
 * @timer: looks for faults that KVM does not report, and ends long waits
 * @sigbus_bh: does what the signal handler cannot
 * @unexplained: KVM's faults in a row for which no mapping was to blame
 * @last_fault_ms: when the last of those was handled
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

/* Call after each change to a range of a window. */
void devfile_faults_note(DevfileFaults *f, DevfileWindow *w, uint64_t offset,
                         uint64_t len, DevfileBacking backing);

/* The "fault" field of config space. */
uint64_t devfile_faults_report(DevfileFaults *f);

#endif
