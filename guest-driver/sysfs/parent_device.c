// SPDX-License-Identifier: GPL-2.0
/*
 * The USB, PCI and platform devices that sysfs shows above nodes. They are stubs, in private
 * classes that have the buses' names. The nodes of one real device share one parent. usb_tree.c
 * has those on USB.
 */
#include <linux/idr.h>
#include <linux/jhash.h>
#include <linux/platform_device.h>
#include <linux/slab.h>

#include "../virtio/device.h"
#include "stub_device.h"
#include "sysfs.h"
#include "usb.h"

/* udev identifies a device by subsystem and name, so use numbers that no real bus has. */
#define DEVFILE_PCI_DOMAIN	0xdf00
#define DEVFILE_MAX_PARENTS	8191	/* buses times slots in a PCI domain */

/**
 * struct devfile_parent - the stub of a PCI or platform device
 * @link: in the list of all parents
 * @users: how many nodes are below this parent
 * @origin: the virtio device on which @key is unique
 * @key: the back end's key for the device
 * @number: from devfile_parent_numbers, for its name
 * @dev: the stub's device
 *
 * @link and @users are protected by devfile_parents_lock. The rest are constant.
 */
struct devfile_parent {
	struct list_head link;
	unsigned int users;
	const struct devfile_device *origin;
	u64 key;
	int number;
	struct device *dev;
};

static DEFINE_MUTEX(devfile_parents_lock);
static LIST_HEAD(devfile_parents);
static DEFINE_IDA(devfile_parent_numbers);

static IF_HAS(CONST_CLASS, const) struct class devfile_pci_class = { .name = "pci" };
static IF_HAS(CONST_CLASS, const) struct class devfile_platform_class = { .name = "platform" };

static struct devfile_stub *devfile_pci_device(const struct devfile_node *node, int number)
{
	const struct virtio_devfile_identity_pci *pci = node->records.hardware;
	u16 vendor = le16_to_cpu(pci->vendor_id), device = le16_to_cpu(pci->device_id);
	u16 subvendor = le16_to_cpu(pci->subsystem_vendor_id);
	u16 subdevice = le16_to_cpu(pci->subsystem_device_id);
	u32 class_code = le32_to_cpu(pci->class_code) & GENMASK(23, 0);
	struct devfile_stub *stub;
	char slot[24];

	snprintf(slot, sizeof(slot), "%04x:%02x:%02x.0", DEVFILE_PCI_DOMAIN, number / 32,
		 number % 32);
	/* The stub has no parent, since the link to a parent would clash with the file "device". */
	stub = devfile_stub_alloc(&devfile_pci_class, NULL, NULL, "%s", slot);
	if (!stub)
		return NULL;
	devfile_stub_file(stub, "vendor", "0x%04x", vendor);
	devfile_stub_file(stub, "device", "0x%04x", device);
	devfile_stub_file(stub, "subsystem_vendor", "0x%04x", subvendor);
	devfile_stub_file(stub, "subsystem_device", "0x%04x", subdevice);
	devfile_stub_file(stub, "class", "0x%06x", class_code);
	devfile_stub_file(stub, "revision", "0x%02x", pci->revision);
	devfile_stub_variable(stub, "PCI_CLASS=%04X", class_code);
	devfile_stub_variable(stub, "PCI_ID=%04X:%04X", vendor, device);
	devfile_stub_variable(stub, "PCI_SUBSYS_ID=%04X:%04X", subvendor, subdevice);
	devfile_stub_variable(stub, "PCI_SLOT_NAME=%s", slot);
	devfile_stub_variable(stub, DEVFILE_STUB_ALIAS "=pci:v%08Xd%08Xsv%08Xsd%08Xbc%02Xsc%02Xi%02X",
			      vendor, device, subvendor, subdevice, class_code >> 16,
			      (class_code >> 8) & 0xff, class_code & 0xff);
	return stub;
}

static struct devfile_stub *devfile_platform_device(int number)
{
	struct devfile_stub *stub;

	/* libcamera accepts a sensor without a firmware node only below /sys/devices/platform. */
	stub = devfile_stub_alloc(&devfile_platform_class, NULL, &platform_bus, "devfile.%d",
				  number);
	/*
	 * libdrm tells platform devices apart by MODALIAS. The guest makes this one up, and no
	 * module matches it.
	 */
	if (stub)
		devfile_stub_variable(stub, "MODALIAS=platform:devfile.%d", number);
	return stub;
}

/* udev makes by-path links only for USB devices that are behind a controller. */
struct device *devfile_add_usb_controller(const struct devfile_node *node, int number)
{
	struct devfile_stub *stub = devfile_stub_alloc(&devfile_platform_class, NULL,
						       &node->dev->vdev->dev, "devfile_usb.%d",
						       number);

	return stub ? devfile_stub_add(stub, KBUILD_MODNAME) : ERR_PTR(-ENOMEM);
}

/*
 * Chooses a number from 1 to @last for a stub's name, from which udev makes by-path links. To keep
 * the links stable, the number is a hash of @place, where the real device is attached, and does
 * not depend on the order of arrival.
 */
int devfile_place_number(struct ida *numbers, const struct devfile_node *node, u32 place, u32 last)
{
	const char *transport = dev_name(node->dev->vdev->dev.parent);
	u32 first = 1;
	int number;

	/* Hash the virtio device's address too, since two driver VMs report the same places. */
	if (place)
		first += jhash(transport, strlen(transport), place) % last;
	number = ida_alloc_range(numbers, first, last, GFP_KERNEL);
	return number == -ENOSPC ? ida_alloc_range(numbers, 1, last, GFP_KERNEL) : number;
}

static int devfile_parent_add_stub(struct devfile_parent *parent, const struct devfile_node *node)
{
	const struct virtio_devfile_identity_parent *record = node->records.hardware;
	u32 place = devfile_identity_number(&node->identity, VIRTIO_DEVFILE_IDENTITY_PLACE, 10,
					    U32_MAX);
	struct devfile_stub *stub;

	parent->number = devfile_place_number(&devfile_parent_numbers, node, place,
					      DEVFILE_MAX_PARENTS);
	if (parent->number < 0)
		return parent->number;
	if (node->records.kind == VIRTIO_DEVFILE_IDENTITY_PCI)
		stub = devfile_pci_device(node, parent->number);
	else
		stub = devfile_platform_device(parent->number);
	parent->dev = stub ? devfile_stub_add(stub, record->driver) : ERR_PTR(-ENOMEM);
	if (IS_ERR(parent->dev))
		ida_free(&devfile_parent_numbers, parent->number);
	return PTR_ERR_OR_ZERO(parent->dev);
}

/* Finds or creates the stub of the node's PCI or platform device. */
static struct device *devfile_parent_get(const struct devfile_node *node)
{
	const struct virtio_devfile_identity_parent *record = node->records.hardware;
	u64 key = le64_to_cpu(record->key);
	struct devfile_parent *parent;
	int err;

	guard(mutex)(&devfile_parents_lock);
	list_for_each_entry(parent, &devfile_parents, link) {
		if (parent->origin == node->dev && parent->key == key) {
			parent->users++;
			return parent->dev;
		}
	}

	parent = kmalloc(sizeof(*parent), GFP_KERNEL);
	if (!parent)
		return ERR_PTR(-ENOMEM);
	*parent = (struct devfile_parent) { .users = 1, .origin = node->dev, .key = key };
	err = devfile_parent_add_stub(parent, node);
	if (err) {
		kfree(parent);
		return ERR_PTR(err);
	}
	list_add(&parent->link, &devfile_parents);
	return parent->dev;
}

static void devfile_parent_put(const struct device *dev)
{
	struct devfile_parent *parent;

	guard(mutex)(&devfile_parents_lock);
	list_for_each_entry(parent, &devfile_parents, link) {
		if (parent->dev == dev && !--parent->users) {
			list_del(&parent->link);
			devfile_stub_remove(parent->dev);
			ida_free(&devfile_parent_numbers, parent->number);
			kfree(parent);
			return;
		}
	}
}

/* Sets @node->identity.parent, if the node has hardware. */
int devfile_parents_attach(struct devfile_node *node)
{
	struct device *parent = NULL;

	if (node->records.kind == VIRTIO_DEVFILE_IDENTITY_USB_DEVICE)
		parent = devfile_usb_attach(node);
	else if (node->records.hardware)
		parent = devfile_parent_get(node);
	if (IS_ERR(parent))
		return PTR_ERR(parent);
	node->identity.parent = parent;
	return 0;
}

void devfile_parents_detach(struct devfile_node *node)
{
	if (node->records.kind == VIRTIO_DEVFILE_IDENTITY_USB_DEVICE)
		devfile_usb_detach(node->identity.parent);
	else if (node->records.hardware)
		devfile_parent_put(node->identity.parent);
}

int __init devfile_parents_init(void)
{
	int err;

	err = devfile_usb_init();
	if (err)
		return err;
	err = class_register(&devfile_pci_class);
	if (err)
		goto err_usb;
	err = class_register(&devfile_platform_class);
	if (err)
		goto err_pci;
	return 0;

err_pci:
	class_unregister(&devfile_pci_class);
err_usb:
	devfile_usb_exit();
	return err;
}

void devfile_parents_exit(void)
{
	class_unregister(&devfile_platform_class);
	class_unregister(&devfile_pci_class);
	devfile_usb_exit();
}
