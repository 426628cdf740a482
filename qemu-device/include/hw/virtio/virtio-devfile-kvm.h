/*
 * virtio-devfile: the port through which KVM links two VMs
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef HW_VIRTIO_DEVFILE_KVM_H
#define HW_VIRTIO_DEVFILE_KVM_H

#include "hw/virtio/vhost.h"

/**
 * struct DevfileKvmPort - lets one back end link this VM with another
 * @fd: the port's descriptor; valid only if @id is not 0
 * @id: the number by which a driver VM names the port in a hypercall
 */
typedef struct DevfileKvmPort {
    int fd;
    uint32_t id;
} DevfileKvmPort;

/*
 * Creates a port and passes it to the back end.  Does nothing if KVM lacks the
 * extension, in which case the back end copies requests itself.
 */
void devfile_kvm_offer(DevfileKvmPort *port, struct vhost_dev *dev,
                       bool server);

/* On return the other VM cannot reach this VM, whatever the back end does. */
void devfile_kvm_revoke(DevfileKvmPort *port);

#endif
