// SPDX-License-Identifier: GPL-2.0
/*
 * The USB, PCI and platform devices that sysfs shows above nodes. They are stubs, in private
 * classes that have the buses' names. The nodes of one real device share one parent.
 */
#include <linux/idr.h>
#include <linux/jhash.h>
#include <linux/platform_device.h>
#include <linux/slab.h>
#include <linux/usb/ch9.h>

#include "../virtio/device.h"
#include "stub_device.h"
#include "sysfs.h"

/* udev identifies a device by subsystem and name, so use numbers that no real bus has. */
#define DEVFILE_USB_BUS		100	/* real buses end at 63 */
#define DEVFILE_PCI_DOMAIN	0xdf00
#define DEVFILE_MAX_PARENTS	8191	/* buses times slots in a PCI domain */
#define DEVFILE_MAX_USB_PORT	9999999	/* large, so that hashes seldom collide */

/**
 * struct devfile_parent - the stub of a USB, PCI or platform device, or of a USB interface
 * @link: in the list of all parents
 * @users: how many nodes and interfaces are directly below this parent
 * @scope: where @key is unique: a devfile_device, or an interface's USB device
 * @key: the back end's key for a device, or an interface's number, which is part of its name
 * @up: an interface's USB device, else NULL
 * @number: from devfile_parent_numbers, for its name; 0 for an interface
 * @address: from devfile_usb_addresses; 0 for all but a USB device
 * @dev: the stub's device
 *
 * @link and @users are protected by devfile_parents_lock. The rest are constant.
 */
struct devfile_parent {
	struct list_head link;
	unsigned int users;
	const void *scope;
	u64 key;
	struct devfile_parent *up;
	int number;
	int address;
	struct device *dev;
};

static DEFINE_MUTEX(devfile_parents_lock);
static LIST_HEAD(devfile_parents);
static DEFINE_IDA(devfile_parent_numbers);
static DEFINE_IDA(devfile_usb_addresses);

static IF_HAS(CONST_CLASS, const) struct class devfile_usb_class = { .name = "usb" };
static IF_HAS(CONST_CLASS, const) struct class devfile_pci_class = { .name = "pci" };
static IF_HAS(CONST_CLASS, const) struct class devfile_platform_class = { .name = "platform" };

static void devfile_usb_string(struct devfile_stub *stub, const char *name, const char *text)
{
	if (*text)
		devfile_stub_file(stub, name, "%s", text);
}

/*
 * Writes only the descriptors that udev needs for ID_USB_INTERFACES: no configuration or
 * endpoints.
 */
static void devfile_usb_descriptors(struct devfile_stub *stub,
				    const struct virtio_devfile_identity_usb_device *usb)
{
	struct {
		struct usb_device_descriptor device;
		struct usb_interface_descriptor interfaces[ARRAY_SIZE(usb->classes) + 1];
	} __packed all = {
		.device = {
			.bLength = USB_DT_DEVICE_SIZE,
			.bDescriptorType = USB_DT_DEVICE,
			.bcdUSB = usb->usb_version,
			.bDeviceClass = usb->class_code.base,
			.bDeviceSubClass = usb->class_code.subclass,
			.bDeviceProtocol = usb->class_code.protocol,
			.idVendor = usb->vendor_id,
			.idProduct = usb->product_id,
			.bcdDevice = usb->release,
		},
	};
	unsigned int i;

	for (i = 0; i < usb->nr_classes; i++)
		all.interfaces[i] = (struct usb_interface_descriptor) {
			.bLength = USB_DT_INTERFACE_SIZE,
			.bDescriptorType = USB_DT_INTERFACE,
			.bInterfaceNumber = i,
			.bInterfaceClass = usb->classes[i].base,
			.bInterfaceSubClass = usb->classes[i].subclass,
			.bInterfaceProtocol = usb->classes[i].protocol,
		};
	/* udev overlooks an interface at the very end of the file, so zeroes follow. */
	devfile_stub_bytes(stub, "descriptors", &all,
			   USB_DT_DEVICE_SIZE + (i + 1) * USB_DT_INTERFACE_SIZE);
}

static void devfile_usb_variables(struct devfile_stub *stub,
				  const struct virtio_devfile_identity_usb_device *usb)
{
	devfile_stub_variable(stub, "PRODUCT=%x/%x/%x", le16_to_cpu(usb->vendor_id),
			      le16_to_cpu(usb->product_id), le16_to_cpu(usb->release));
	devfile_stub_variable(stub, "TYPE=%u/%u/%u", usb->class_code.base,
			      usb->class_code.subclass, usb->class_code.protocol);
}

static struct devfile_stub *devfile_usb_device(const struct devfile_node *node, int number,
					       int address)
{
	const struct virtio_devfile_identity_usb_device *usb = node->records.hardware;
	u16 version = le16_to_cpu(usb->usb_version);
	u32 speed = le32_to_cpu(usb->speed);
	struct devfile_stub *stub;

	/* udev makes by-path links only for USB devices that are behind a controller. */
	stub = devfile_stub_alloc(&devfile_usb_class, "usb_device", &node->dev->vdev->dev,
				  "%u-%d", DEVFILE_USB_BUS, number);
	if (!stub)
		return NULL;
	/*
	 * These match the device's name. Programs use them to tell which nodes belong to one
	 * device.
	 */
	devfile_stub_file(stub, "busnum", "%u", DEVFILE_USB_BUS);
	devfile_stub_file(stub, "devpath", "%d", number);
	devfile_stub_file(stub, "devnum", "%d", address);
	devfile_stub_file(stub, "idVendor", "%04x", le16_to_cpu(usb->vendor_id));
	devfile_stub_file(stub, "idProduct", "%04x", le16_to_cpu(usb->product_id));
	devfile_stub_file(stub, "bcdDevice", "%04x", le16_to_cpu(usb->release));
	devfile_stub_file(stub, "version", "%2x.%02x", version >> 8, version & 0xff);
	devfile_stub_file(stub, "speed", "%u%s", speed / 1000, speed == 1500 ? ".5" : "");
	devfile_stub_file(stub, "bDeviceClass", "%02x", usb->class_code.base);
	devfile_stub_file(stub, "bDeviceSubClass", "%02x", usb->class_code.subclass);
	devfile_stub_file(stub, "bDeviceProtocol", "%02x", usb->class_code.protocol);
	devfile_stub_file(stub, "bNumInterfaces", "%2u", usb->nr_interfaces);
	devfile_stub_file(stub, "bConfigurationValue", "%u", usb->configuration);
	devfile_usb_string(stub, "manufacturer", usb->manufacturer);
	devfile_usb_string(stub, "product", usb->product);
	devfile_usb_string(stub, "serial", usb->serial);
	devfile_usb_descriptors(stub, usb);
	devfile_usb_variables(stub, usb);
	return stub;
}

static struct devfile_stub *devfile_usb_interface(const struct devfile_node *node,
						  struct device *device)
{
	const struct virtio_devfile_identity_usb_interface *interface = node->records.interface;
	const struct virtio_devfile_identity_usb_device *usb = node->records.hardware;
	const struct virtio_devfile_identity_usb_class *code = &interface->class_code;
	struct devfile_stub *stub;

	stub = devfile_stub_alloc(&devfile_usb_class, "usb_interface", device, "%s:%u.%u",
				  dev_name(device), usb->configuration, interface->number);
	if (!stub)
		return NULL;
	devfile_stub_file(stub, "bInterfaceNumber", "%02x", interface->number);
	devfile_stub_file(stub, "bInterfaceClass", "%02x", code->base);
	devfile_stub_file(stub, "bInterfaceSubClass", "%02x", code->subclass);
	devfile_stub_file(stub, "bInterfaceProtocol", "%02x", code->protocol);
	devfile_stub_file(stub, "bNumEndpoints", "%02x", interface->nr_endpoints);
	/*
	 * modalias is only a file. As a uevent variable, it would let the back end choose modules
	 * for udev to load.
	 */
	devfile_stub_file(stub, "modalias",
			  "usb:v%04Xp%04Xd%04Xdc%02Xdsc%02Xdp%02Xic%02Xisc%02Xip%02Xin%02X",
			  le16_to_cpu(usb->vendor_id), le16_to_cpu(usb->product_id),
			  le16_to_cpu(usb->release), usb->class_code.base,
			  usb->class_code.subclass, usb->class_code.protocol, code->base,
			  code->subclass, code->protocol, interface->number);
	devfile_usb_string(stub, "interface", interface->name);
	devfile_usb_variables(stub, usb);
	devfile_stub_variable(stub, "INTERFACE=%u/%u/%u", code->base, code->subclass,
			      code->protocol);
	return stub;
}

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

static struct device *devfile_parent_create(const struct devfile_node *node,
					    const struct devfile_parent *parent)
{
	const struct virtio_devfile_identity_parent *record = node->records.hardware;
	struct devfile_stub *stub;

	if (parent->up) {
		record = &node->records.interface->parent;
		stub = devfile_usb_interface(node, parent->up->dev);
	} else if (node->records.kind == VIRTIO_DEVFILE_IDENTITY_USB_DEVICE) {
		stub = devfile_usb_device(node, parent->number, parent->address);
	} else if (node->records.kind == VIRTIO_DEVFILE_IDENTITY_PCI) {
		stub = devfile_pci_device(node, parent->number);
	} else {
		stub = devfile_platform_device(parent->number);
	}
	return stub ? devfile_stub_add(stub, record->driver) : ERR_PTR(-ENOMEM);
}

static void devfile_parent_free(struct devfile_parent *parent)
{
	if (parent->number > 0)
		ida_free(&devfile_parent_numbers, parent->number);
	if (parent->address > 0)
		ida_free(&devfile_usb_addresses, parent->address);
	kfree(parent);
}

/*
 * Chooses the number in a parent's name, from which udev makes by-path links. To keep the links
 * stable, the number is a hash of where the real device is attached, and does not depend on the
 * order of arrival.
 */
static int devfile_parent_number(const struct devfile_node *node, struct devfile_parent *parent)
{
	u32 place = devfile_identity_number(&node->identity, VIRTIO_DEVFILE_IDENTITY_PLACE, 10,
					    U32_MAX);
	bool is_usb = node->records.kind == VIRTIO_DEVFILE_IDENTITY_USB_DEVICE;
	u32 last = is_usb ? DEVFILE_MAX_USB_PORT : DEVFILE_MAX_PARENTS;
	const char *transport = dev_name(node->dev->vdev->dev.parent);
	u32 first = 1;

	/* Hash the virtio device's address too, since two driver VMs report the same places. */
	if (place)
		first += jhash(transport, strlen(transport), place) % last;
	parent->number = ida_alloc_range(&devfile_parent_numbers, first, last, GFP_KERNEL);
	if (parent->number == -ENOSPC)
		parent->number = ida_alloc_range(&devfile_parent_numbers, 1, last, GFP_KERNEL);
	if (parent->number < 0)
		return parent->number;
	if (is_usb)
		parent->address = ida_alloc_min(&devfile_usb_addresses, 1, GFP_KERNEL);
	return min(parent->address, 0);
}

/* Finds or creates the node's USB interface below @up or, if @up is NULL, the node's device. */
static struct devfile_parent *devfile_parent_get(const struct devfile_node *node,
						 struct devfile_parent *up)
{
	const struct virtio_devfile_identity_parent *record = node->records.hardware;
	u64 key = up ? node->records.interface->number : le64_to_cpu(record->key);
	const void *scope = up ?: (void *)node->dev;
	struct devfile_parent *parent;
	struct device *dev;
	int err;

	lockdep_assert_held(&devfile_parents_lock);
	list_for_each_entry(parent, &devfile_parents, link) {
		if (parent->scope == scope && parent->key == key) {
			parent->users++;
			return parent;
		}
	}

	parent = kmalloc(sizeof(*parent), GFP_KERNEL);
	if (!parent)
		return ERR_PTR(-ENOMEM);
	*parent = (struct devfile_parent) { .users = 1, .scope = scope, .key = key, .up = up };
	err = up ? 0 : devfile_parent_number(node, parent);
	dev = err ? ERR_PTR(err) : devfile_parent_create(node, parent);
	if (IS_ERR(dev)) {
		devfile_parent_free(parent);
		return ERR_CAST(dev);
	}
	parent->dev = dev;
	if (up)
		up->users++;
	list_add(&parent->link, &devfile_parents);
	return parent;
}

static void devfile_parent_put(struct devfile_parent *parent)
{
	lockdep_assert_held(&devfile_parents_lock);
	while (parent && !--parent->users) {
		struct devfile_parent *up = parent->up;

		list_del(&parent->link);
		devfile_stub_remove(parent->dev);
		devfile_parent_free(parent);
		parent = up;
	}
}

/* Sets @node->parent and @node->identity.parent, if the node has hardware. */
int devfile_parents_attach(struct devfile_node *node)
{
	struct devfile_parent *device, *parent;

	if (!node->records.hardware)
		return 0;
	guard(mutex)(&devfile_parents_lock);
	device = devfile_parent_get(node, NULL);
	parent = device;
	if (!IS_ERR(device) && node->records.interface) {
		parent = devfile_parent_get(node, device);
		devfile_parent_put(device);
	}
	if (IS_ERR(parent))
		return PTR_ERR(parent);
	node->parent = parent;
	node->identity.parent = parent->dev;
	return 0;
}

void devfile_parents_detach(struct devfile_node *node)
{
	guard(mutex)(&devfile_parents_lock);
	devfile_parent_put(node->parent);
}

int __init devfile_parents_init(void)
{
	int err;

	err = class_register(&devfile_usb_class);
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
	class_unregister(&devfile_usb_class);
	return err;
}

void devfile_parents_exit(void)
{
	class_unregister(&devfile_platform_class);
	class_unregister(&devfile_pci_class);
	class_unregister(&devfile_usb_class);
}
