// SPDX-License-Identifier: GPL-2.0
/* The files and uevent variables of USB stubs, in the formats of drivers/usb/core/sysfs.c. */
#include <linux/cdev.h>
#include <linux/slab.h>
#include <linux/usb.h>
#include <linux/usb/ch11.h>

#include "stub_device.h"
#include "usb.h"

#define DEVFILE_USB_MINOR(bus, address)	(((bus) - 1) * DEVFILE_USB_ADDRESSES + (address) - 1)
#define DEVFILE_USB_FIRST_NODE	MKDEV(USB_DEVICE_MAJOR, DEVFILE_USB_MINOR(DEVFILE_USB_FIRST_BUS, 1))
#define DEVFILE_USB_NODES	((DEVFILE_USB_LAST_BUS - DEVFILE_USB_FIRST_BUS + 1) * \
				 DEVFILE_USB_ADDRESSES)

#define DEVFILE_LINUX_FOUNDATION	0x1d6b

/**
 * struct devfile_usb_hub - a hub's records, which the guest makes up
 * @usb: the device
 * @details: its details
 * @interface: its one interface
 */
struct devfile_usb_hub {
	struct virtio_devfile_identity_usb_device usb;
	struct virtio_devfile_identity_usb_details details;
	struct virtio_devfile_identity_usb_interface interface;
};

/* For a device whose identity has no details. */
static const struct virtio_devfile_identity_usb_details devfile_usb_plain_details = {
	.attributes = USB_CONFIG_ATT_ONE,
	.rx_lanes = 1,
	.tx_lanes = 1,
	.max_packet_size = 64,
	.nr_configurations = 1,
};

static char *devfile_usb_devnode(IF_HAS(CONST_CLASS_CALLBACKS, const) struct device *dev,
				 umode_t *mode)
{
	return kasprintf(GFP_KERNEL, "bus/usb/%03u/%03u",
			 MINOR(dev->devt) / DEVFILE_USB_ADDRESSES + 1,
			 MINOR(dev->devt) % DEVFILE_USB_ADDRESSES + 1);
}

static IF_HAS(CONST_CLASS, const) struct class devfile_usb_class = {
	.name = "usb",
	.devnode = devfile_usb_devnode,
};

static struct devfile_stub_bus devfile_usb_bus = { .name = "usb", .module = "usbcore" };

/*
 * libusb lists only devices that have a node in /dev/bus/usb. The guest has not been given raw
 * access, so an open fails as it does for a user without permission, which programs expect.
 */
static int devfile_usb_open(struct inode *inode, struct file *file)
{
	return -EACCES;
}

static const struct file_operations devfile_usb_fops = {
	.owner = THIS_MODULE,
	.open = devfile_usb_open,
};

static struct cdev devfile_usb_cdev;

static void devfile_usb_string(struct devfile_stub *stub, const char *name, const char *text)
{
	if (*text)
		devfile_stub_file(stub, name, "%s", text);
}

static void devfile_usb_variables(struct devfile_stub *stub,
				  const struct virtio_devfile_identity_usb_device *usb)
{
	devfile_stub_variable(stub, "PRODUCT=%x/%x/%x", le16_to_cpu(usb->vendor_id),
			      le16_to_cpu(usb->product_id), le16_to_cpu(usb->release));
	devfile_stub_variable(stub, "TYPE=%u/%u/%u", usb->class_code.base,
			      usb->class_code.subclass, usb->class_code.protocol);
}

/*
 * For a hub, or a device whose descriptors have not come: one configuration, with an interface of
 * each class. That is enough for libusb, and for udev's ID_USB_INTERFACES.
 */
static void devfile_usb_outline(struct devfile_stub *stub,
				const struct virtio_devfile_identity_usb_device *usb,
				const struct virtio_devfile_identity_usb_details *details)
{
	/* udev overlooks an interface at the very end of the file, so an endpoint follows. */
	static const struct usb_endpoint_descriptor endpoint = {
		.bLength = USB_DT_ENDPOINT_SIZE,
		.bDescriptorType = USB_DT_ENDPOINT,
		.bEndpointAddress = USB_DIR_IN | 1,
		.bmAttributes = USB_ENDPOINT_XFER_INT,
		.wMaxPacketSize = cpu_to_le16(4),
		.bInterval = 12,
	};
	unsigned int i, count = usb->nr_classes;
	size_t len = USB_DT_CONFIG_SIZE + count * USB_DT_INTERFACE_SIZE +
		     (count ? USB_DT_ENDPOINT_SIZE : 0);
	struct {
		struct usb_device_descriptor device;
		struct usb_config_descriptor config;
		struct usb_interface_descriptor interfaces[ARRAY_SIZE(usb->classes) + 1];
	} __packed all = {
		.device = {
			.bLength = USB_DT_DEVICE_SIZE,
			.bDescriptorType = USB_DT_DEVICE,
			.bcdUSB = usb->usb_version,
			.bDeviceClass = usb->class_code.base,
			.bDeviceSubClass = usb->class_code.subclass,
			.bDeviceProtocol = usb->class_code.protocol,
			.bMaxPacketSize0 = details->max_packet_size,
			.idVendor = usb->vendor_id,
			.idProduct = usb->product_id,
			.bcdDevice = usb->release,
			.bNumConfigurations = 1,
		},
		.config = {
			.bLength = USB_DT_CONFIG_SIZE,
			.bDescriptorType = USB_DT_CONFIG,
			.wTotalLength = cpu_to_le16(len),
			.bNumInterfaces = count,
			.bConfigurationValue = usb->configuration,
			.bmAttributes = details->attributes,
		},
	};

	for (i = 0; i < count; i++)
		all.interfaces[i] = (struct usb_interface_descriptor) {
			.bLength = USB_DT_INTERFACE_SIZE,
			.bDescriptorType = USB_DT_INTERFACE,
			.bInterfaceNumber = i,
			.bNumEndpoints = i == count - 1,
			.bInterfaceClass = usb->classes[i].base,
			.bInterfaceSubClass = usb->classes[i].subclass,
			.bInterfaceProtocol = usb->classes[i].protocol,
		};
	memcpy(&all.interfaces[count], &endpoint, USB_DT_ENDPOINT_SIZE);
	devfile_stub_binary(stub, "descriptors", &all, USB_DT_DEVICE_SIZE + len);
}

static bool devfile_usb_is_root(const struct devfile_usb_place *place)
{
	return !strcmp(place->path, "0");
}

/* A device's stub, with all but its descriptors. */
static struct devfile_stub *
devfile_usb_device(struct device *up, const struct devfile_usb_place *place,
		   const struct virtio_devfile_identity_usb_device *usb,
		   const struct virtio_devfile_identity_usb_details *details, unsigned int ports)
{
	u16 version = le16_to_cpu(usb->usb_version);
	u32 speed = le32_to_cpu(usb->speed);
	struct devfile_stub *stub;

	if (devfile_usb_is_root(place))
		stub = devfile_stub_alloc(&devfile_usb_class, "usb_device", up, "usb%d",
					  place->bus);
	else
		stub = devfile_stub_alloc(&devfile_usb_class, "usb_device", up, "%d-%s",
					  place->bus, place->path);
	if (!stub)
		return NULL;
	devfile_stub_list_on(stub, &devfile_usb_bus);
	devfile_stub_number(stub, MKDEV(USB_DEVICE_MAJOR,
					DEVFILE_USB_MINOR(place->bus, place->address)));
	devfile_stub_file(stub, "busnum", "%d", place->bus);
	devfile_stub_file(stub, "devnum", "%d", place->address);
	devfile_stub_file(stub, "devpath", "%s", place->path);
	devfile_stub_file(stub, "maxchild", "%u", ports);
	devfile_stub_file(stub, "authorized", "1");
	devfile_stub_file(stub, "idVendor", "%04x", le16_to_cpu(usb->vendor_id));
	devfile_stub_file(stub, "idProduct", "%04x", le16_to_cpu(usb->product_id));
	devfile_stub_file(stub, "bcdDevice", "%04x", le16_to_cpu(usb->release));
	devfile_stub_file(stub, "version", "%2x.%02x", version >> 8, version & 0xff);
	devfile_stub_file(stub, "speed", "%u%s", speed / 1000, speed == 1500 ? ".5" : "");
	devfile_stub_file(stub, "rx_lanes", "%u", details->rx_lanes);
	devfile_stub_file(stub, "tx_lanes", "%u", details->tx_lanes);
	devfile_stub_file(stub, "bDeviceClass", "%02x", usb->class_code.base);
	devfile_stub_file(stub, "bDeviceSubClass", "%02x", usb->class_code.subclass);
	devfile_stub_file(stub, "bDeviceProtocol", "%02x", usb->class_code.protocol);
	devfile_stub_file(stub, "bMaxPacketSize0", "%u", details->max_packet_size);
	devfile_stub_file(stub, "bNumConfigurations", "%u", details->nr_configurations);
	devfile_stub_file(stub, "bConfigurationValue", "%u", usb->configuration);
	devfile_stub_file(stub, "bNumInterfaces", "%2u", usb->nr_interfaces);
	devfile_stub_file(stub, "bmAttributes", "%2x", details->attributes);
	devfile_stub_file(stub, "bMaxPower", "%umA", le16_to_cpu(details->max_power));
	if (details->configuration[0])
		devfile_stub_file(stub, "configuration", "%s", details->configuration);
	else
		devfile_stub_empty_file(stub, "configuration");
	devfile_usb_string(stub, "manufacturer", usb->manufacturer);
	devfile_usb_string(stub, "product", usb->product);
	devfile_usb_string(stub, "serial", usb->serial);
	devfile_usb_variables(stub, usb);
	devfile_stub_variable(stub, "BUSNUM=%03d", place->bus);
	devfile_stub_variable(stub, "DEVNUM=%03d", place->address);
	return stub;
}

struct device *devfile_usb_add_device(struct device *hub, const struct devfile_usb_place *place,
				      const struct devfile_records *records)
{
	const struct virtio_devfile_identity_usb_device *usb = records->hardware;
	const struct virtio_devfile_identity_usb_details *details;
	struct devfile_stub *stub;
	const void *descriptors;
	size_t len, offset = 0;

	details = devfile_records_find(records, VIRTIO_DEVFILE_IDENTITY_USB_DETAILS, &offset,
				       NULL) ?: &devfile_usb_plain_details;
	stub = devfile_usb_device(hub, place, usb, details, 0);
	if (!stub)
		return ERR_PTR(-ENOMEM);
	offset = 0;
	descriptors = devfile_records_find(records, VIRTIO_DEVFILE_IDENTITY_USB_DESCRIPTORS,
					   &offset, &len);
	if (descriptors)
		devfile_stub_binary(stub, "descriptors", descriptors, len);
	else
		devfile_usb_outline(stub, usb, details);
	return devfile_stub_add(stub, usb->parent.driver);
}

struct device *devfile_usb_add_interface(struct device *up, const struct devfile_usb_place *place,
					 const struct virtio_devfile_identity_usb_device *usb,
					 const struct virtio_devfile_identity_usb_interface *intf)
{
	const struct virtio_devfile_identity_usb_class *code = &intf->class_code;
	struct devfile_stub *stub;
	char alias[64];

	stub = devfile_stub_alloc(&devfile_usb_class, "usb_interface", up, "%d-%s:%u.%u",
				  place->bus, place->path, usb->configuration, intf->number);
	if (!stub)
		return ERR_PTR(-ENOMEM);
	snprintf(alias, sizeof(alias),
		 "usb:v%04Xp%04Xd%04Xdc%02Xdsc%02Xdp%02Xic%02Xisc%02Xip%02Xin%02X",
		 le16_to_cpu(usb->vendor_id), le16_to_cpu(usb->product_id),
		 le16_to_cpu(usb->release), usb->class_code.base, usb->class_code.subclass,
		 usb->class_code.protocol, code->base, code->subclass, code->protocol,
		 intf->number);
	devfile_stub_list_on(stub, &devfile_usb_bus);
	devfile_stub_file(stub, "authorized", "1");
	devfile_stub_file(stub, "bInterfaceNumber", "%02x", intf->number);
	devfile_stub_file(stub, "bAlternateSetting", "%2u", intf->alternate_setting);
	devfile_stub_file(stub, "bInterfaceClass", "%02x", code->base);
	devfile_stub_file(stub, "bInterfaceSubClass", "%02x", code->subclass);
	devfile_stub_file(stub, "bInterfaceProtocol", "%02x", code->protocol);
	devfile_stub_file(stub, "bNumEndpoints", "%02x", intf->nr_endpoints);
	devfile_stub_file(stub, "modalias", "%s", alias);
	devfile_usb_string(stub, "interface", intf->name);
	devfile_usb_variables(stub, usb);
	devfile_stub_variable(stub, "INTERFACE=%u/%u/%u", code->base, code->subclass,
			      code->protocol);
	devfile_stub_variable(stub, DEVFILE_STUB_ALIAS "=%s", alias);
	return devfile_stub_add(stub, intf->parent.driver);
}

/*
 * The real hubs are not the guest's business, so only their speed is known. A root hub has the ids
 * of all Linux root hubs, and any other has none.
 */
static struct devfile_usb_hub *devfile_usb_hub_alloc(const struct devfile_usb_place *place,
						     u32 speed)
{
	unsigned int generation = speed > 480000 ? 3 : speed == 480000 ? 2 : 1;
	struct devfile_usb_hub *hub = kzalloc(sizeof(*hub), GFP_KERNEL);

	if (!hub)
		return NULL;
	if (devfile_usb_is_root(place)) {
		hub->usb.vendor_id = cpu_to_le16(DEVFILE_LINUX_FOUNDATION);
		hub->usb.product_id = cpu_to_le16(generation);
	}
	hub->usb.usb_version = cpu_to_le16(generation == 1 ? 0x0110 : generation << 8);
	hub->usb.speed = cpu_to_le32(speed);
	hub->usb.class_code.base = USB_CLASS_HUB;
	hub->usb.class_code.protocol = generation == 3 ? USB_HUB_PR_SS : USB_HUB_PR_FS;
	hub->usb.nr_interfaces = 1;
	hub->usb.configuration = 1;
	hub->usb.nr_classes = 1;
	hub->usb.classes[0].base = USB_CLASS_HUB;
	strscpy(hub->usb.manufacturer, "virtio-devfile");
	strscpy(hub->usb.product, "Hub");
	hub->details = devfile_usb_plain_details;
	hub->details.attributes |= USB_CONFIG_ATT_SELFPOWER;
	hub->interface.class_code.base = USB_CLASS_HUB;
	hub->interface.nr_endpoints = 1;
	strscpy(hub->interface.parent.driver, "hub");
	return hub;
}

struct device *devfile_usb_add_hub(struct device *up, const struct devfile_usb_place *place,
				   u32 speed)
{
	struct devfile_usb_hub *hub = devfile_usb_hub_alloc(place, speed);
	struct devfile_stub *stub = NULL;

	if (hub)
		stub = devfile_usb_device(up, place, &hub->usb, &hub->details, USB_MAXCHILDREN);
	if (stub)
		devfile_usb_outline(stub, &hub->usb, &hub->details);
	kfree(hub);
	return stub ? devfile_stub_add(stub, "usb") : ERR_PTR(-ENOMEM);
}

struct device *devfile_usb_add_hub_interface(struct device *up,
					     const struct devfile_usb_place *place, u32 speed)
{
	struct devfile_usb_hub *hub = devfile_usb_hub_alloc(place, speed);
	struct device *dev = ERR_PTR(-ENOMEM);

	if (hub)
		dev = devfile_usb_add_interface(up, place, &hub->usb, &hub->interface);
	kfree(hub);
	return dev;
}

int __init devfile_usb_init(void)
{
	int err;

	/* usbcore has the minors of its own buses only, so these follow them under its name. */
	err = register_chrdev_region(DEVFILE_USB_FIRST_NODE, DEVFILE_USB_NODES, "usb_device");
	if (err)
		return err;
	cdev_init(&devfile_usb_cdev, &devfile_usb_fops);
	devfile_usb_cdev.owner = THIS_MODULE;
	err = cdev_add(&devfile_usb_cdev, DEVFILE_USB_FIRST_NODE, DEVFILE_USB_NODES);
	if (err)
		goto err_region;
	err = class_register(&devfile_usb_class);
	if (err)
		goto err_cdev;
	err = devfile_stub_bus_register(&devfile_usb_bus);
	if (err)
		goto err_class;
	return 0;

err_class:
	class_unregister(&devfile_usb_class);
err_cdev:
	cdev_del(&devfile_usb_cdev);
err_region:
	unregister_chrdev_region(DEVFILE_USB_FIRST_NODE, DEVFILE_USB_NODES);
	return err;
}

void devfile_usb_exit(void)
{
	devfile_stub_bus_unregister(&devfile_usb_bus);
	class_unregister(&devfile_usb_class);
	cdev_del(&devfile_usb_cdev);
	unregister_chrdev_region(DEVFILE_USB_FIRST_NODE, DEVFILE_USB_NODES);
}
