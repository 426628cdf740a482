/*
 * virtio-devfile: the port through which KVM links two VMs
 *
 * A port is QEMU's consent to a KVM link.  It gives the back end no new access,
 * as the back end already has the VM's memory mapped.  The port is passed as
 * the second ring's error descriptor, which a back end that does not know about
 * links never uses.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include <sys/ioctl.h>
#include "qemu/error-report.h"
#include "hw/virtio/virtio-devfile-kvm.h"
#include "standard-headers/linux/vhost_types.h"
#include "system/kvm.h"

/* From <linux/kvm_link.h>.  The numbers are provisional. */
struct kvm_link_port_args {
    uint32_t flags;
    uint32_t id;
};

#define KVM_CAP_LINK            19531
#define KVM_LINK_PORT_SERVER    1
#define KVM_LINK_PORT_LOG_DIRTY 2
#define KVM_CREATE_LINK_PORT    _IOW(0xae, 0xf0, struct kvm_link_port_args)
#define KVM_LINK_REVOKE         _IO(0xae, 0xf1)

#define PORT_RING 1

void devfile_kvm_offer(DevfileKvmPort *port, struct vhost_dev *dev,
                       bool server)
{
    static uint32_t last_id;
    struct kvm_link_port_args args = {
        .flags = server ? KVM_LINK_PORT_SERVER : KVM_LINK_PORT_LOG_DIRTY,
    };
    struct vhost_vring_file file = { .index = PORT_RING };

    if (!kvm_enabled() || !kvm_check_extension(kvm_state, KVM_CAP_LINK)) {
        return;
    }
    args.id = ++last_id ?: ++last_id;
    file.fd = kvm_vm_ioctl(kvm_state, KVM_CREATE_LINK_PORT, &args);
    if (file.fd < 0) {
        warn_report("virtio-devfile: cannot use KVM's links: %s",
                    strerror(-file.fd));
        return;
    }
    port->fd = file.fd;
    port->id = args.id;
    if (dev->vhost_ops->vhost_set_vring_err(dev, &file) < 0) {
        devfile_kvm_revoke(port);
    }
}

void devfile_kvm_revoke(DevfileKvmPort *port)
{
    if (port->id) {
        ioctl(port->fd, KVM_LINK_REVOKE);
        close(port->fd);
        port->id = 0;
    }
}
