/*
 * virtio-devfile: PCI bindings
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "hw/core/qdev-properties.h"
#include "hw/virtio/virtio-devfile.h"
#include "hw/virtio/virtio-pci.h"

#define TYPE_VIRTIO_DEVFILE_PCI "virtio-devfile-pci-common"
OBJECT_DECLARE_SIMPLE_TYPE(VirtIODevfilePCI, VIRTIO_DEVFILE_PCI)

/* A 64-bit BAR, between the MSI-X BAR and the modern BAR. */
#define WINDOW_BAR 2

struct VirtIODevfilePCI {
    VirtIOPCIProxy parent_obj;

    VirtIODevfile vdev;
    MemoryRegion window_bar;
};

/*
 * No_Soft_Reset tells Linux not to reset the device when it suspends, so files
 * stay open and calls stay in flight.
 */
static bool devfile_pci_add_pm(PCIDevice *pci_dev, Error **errp)
{
    int pos = pci_pm_init(pci_dev, 0, errp);

    if (pos < 0) {
        return false;
    }
    pci_set_word(pci_dev->config + pos + PCI_PM_PMC, PCI_PM_CAP_VER_1_2);
    pci_set_word(pci_dev->config + pos + PCI_PM_CTRL,
                 PCI_PM_CTRL_NO_SOFT_RESET);
    pci_set_word(pci_dev->wmask + pos + PCI_PM_CTRL, PCI_PM_CTRL_STATE_MASK);
    return true;
}

/* Returns to power state D0, which virtio-pci does only for PCI Express. */
static void devfile_pci_reset_enter(Object *obj, ResetType type)
{
    PCIDevice *pci_dev = PCI_DEVICE(obj);

    if (pci_dev->pm_cap) {
        pci_word_test_and_clear_mask(
            pci_dev->config + pci_dev->pm_cap + PCI_PM_CTRL,
            PCI_PM_CTRL_STATE_MASK);
    }
}

static void devfile_pci_realize(VirtIOPCIProxy *proxy, Error **errp)
{
    VirtIODevfilePCI *dev = VIRTIO_DEVFILE_PCI(proxy);
    VirtIODevfile *s = &dev->vdev;
    unsigned num_windows = VIRTIO_DEVFILE_GET_CLASS(s)->num_windows;

    virtio_pci_force_virtio_1(proxy);
    /* Make room for the windows; there is no legacy BAR to collide with. */
    proxy->modern_io_bar_idx = proxy->legacy_io_bar_idx;
    if (proxy->nvectors == DEV_NVECTORS_UNSPECIFIED) {
        proxy->nvectors = virtio_devfile_num_queues(s) + 1;
    }
    /*
     * The link needs no power management: the relay drops a driver VM that
     * suspends in any case.
     */
    if (object_dynamic_cast(OBJECT(s), TYPE_VIRTIO_DEVFILE_GUEST) &&
        !devfile_pci_add_pm(&proxy->pci_dev, errp)) {
        return;
    }
    if (!qdev_realize(DEVICE(s), BUS(&proxy->bus), errp)) {
        return;
    }

    memory_region_init(&dev->window_bar, OBJECT(dev), "virtio-devfile-windows",
                       num_windows * s->window_size);
    for (int i = 0; i < num_windows; i++) {
        uint64_t offset = i * s->window_size;

        memory_region_add_subregion(&dev->window_bar, offset,
                                    &s->windows[i].mr);
        virtio_pci_add_shm_cap(proxy, WINDOW_BAR, offset, s->window_size, i);
    }
    pci_register_bar(&proxy->pci_dev, WINDOW_BAR,
                     PCI_BASE_ADDRESS_SPACE_MEMORY |
                     PCI_BASE_ADDRESS_MEM_PREFETCH |
                     PCI_BASE_ADDRESS_MEM_TYPE_64,
                     &dev->window_bar);
}

/*
 * Skip the step in which virtio-pci makes a device on a root port PCI Express.
 * The Express capabilities do not fit in config space beside the shared memory
 * capabilities of the windows.
 */
static void devfile_pci_dc_realize(DeviceState *dev, Error **errp)
{
    VIRTIO_PCI_GET_CLASS(dev)->parent_dc_realize(dev, errp);
}

static const Property devfile_pci_properties[] = {
    DEFINE_PROP_UINT32("vectors", VirtIOPCIProxy, nvectors,
                       DEV_NVECTORS_UNSPECIFIED),
};

static void devfile_pci_class_init(ObjectClass *klass, const void *data)
{
    DeviceClass *dc = DEVICE_CLASS(klass);
    PCIDeviceClass *pc = PCI_DEVICE_CLASS(klass);

    device_class_set_props(dc, devfile_pci_properties);
    set_bit(DEVICE_CATEGORY_MISC, dc->categories);
    dc->realize = devfile_pci_dc_realize;
    RESETTABLE_CLASS(klass)->phases.enter = devfile_pci_reset_enter;
    VIRTIO_PCI_CLASS(klass)->realize = devfile_pci_realize;
    pc->vendor_id = PCI_VENDOR_ID_REDHAT_QUMRANET;
    pc->device_id = 0; /* virtio-pci derives it from the virtio id */
    pc->class_id = PCI_CLASS_COMMUNICATION_OTHER;
}

static void devfile_guest_pci_init(Object *obj)
{
    VirtIODevfilePCI *dev = VIRTIO_DEVFILE_PCI(obj);

    virtio_instance_init_common(obj, &dev->vdev, sizeof(dev->vdev),
                                TYPE_VIRTIO_DEVFILE_GUEST);
}

static void devfile_link_pci_init(Object *obj)
{
    VirtIODevfilePCI *dev = VIRTIO_DEVFILE_PCI(obj);

    virtio_instance_init_common(obj, &dev->vdev, sizeof(dev->vdev),
                                TYPE_VIRTIO_DEVFILE_LINK);
}

static const TypeInfo devfile_pci_info = {
    .name = TYPE_VIRTIO_DEVFILE_PCI,
    .parent = TYPE_VIRTIO_PCI,
    .abstract = true,
    .instance_size = sizeof(VirtIODevfilePCI),
    .class_init = devfile_pci_class_init,
};

static const VirtioPCIDeviceTypeInfo devfile_guest_pci_info = {
    .base_name = "virtio-devfile-pci-base",
    .non_transitional_name = "virtio-devfile-pci",
    .parent = TYPE_VIRTIO_DEVFILE_PCI,
    .instance_init = devfile_guest_pci_init,
};

static const VirtioPCIDeviceTypeInfo devfile_link_pci_info = {
    .base_name = "virtio-devfile-link-pci-base",
    .non_transitional_name = "virtio-devfile-link-pci",
    .parent = TYPE_VIRTIO_DEVFILE_PCI,
    .instance_init = devfile_link_pci_init,
};

static void devfile_pci_register(void)
{
    type_register_static(&devfile_pci_info);
    virtio_pci_types_register(&devfile_guest_pci_info);
    virtio_pci_types_register(&devfile_link_pci_info);
}

type_init(devfile_pci_register)
