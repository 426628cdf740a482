// SPDX-License-Identifier: GPL-2.0
/*
 * Reserves a ttyUSB or ttyACM number, so that the guest's own ports do not take it.
 *
 * usbserial and cdc_acm give numbers only to USB devices, but keep the number of an unplugged
 * device for as long as its tty is open. So this module plugs a placeholder into a host
 * controller of its own, opens the tty, and removes the controller again. The placeholder's
 * descriptors are constant: nothing here comes from the back end.
 */
#include <linux/kmod.h>
#include <linux/module.h>
#include <linux/platform_device.h>
#include <linux/tty.h>
#include <linux/usb.h>
#include <linux/usb/cdc.h>
#include <linux/usb/hcd.h>
#include <linux/usb/serial.h>

#include "usb_minor.h"

#define DEVFILE_ENUMERATION_TIMEOUT	(20 * HZ)

/**
 * struct devfile_placeholder - the private data of the host controller
 * @bus: the USB bus type, which is not exported; set once @notifier is registered on it
 * @config: the configuration descriptor, followed by those that belong to it
 * @notifier: learns of the placeholder's devices
 * @interface: the first interface, once it has a driver; holds a reference
 * @bound: completed when @interface is set
 */
struct devfile_placeholder {
	IF_HAS(CONST_BUS, const) struct bus_type *bus;
	const struct usb_config_descriptor *config;
	struct notifier_block notifier;
	struct usb_interface *interface;
	struct completion bound;
};

#define DEVFILE_CONFIG(whole, interfaces) {				\
	.bLength = USB_DT_CONFIG_SIZE,					\
	.bDescriptorType = USB_DT_CONFIG,				\
	.wTotalLength = cpu_to_le16(sizeof(whole)),			\
	.bNumInterfaces = (interfaces),					\
	.bConfigurationValue = 1,					\
	.bmAttributes = USB_CONFIG_ATT_ONE,				\
}

#define DEVFILE_INTERFACE(number, endpoints, class, subclass) {		\
	.bLength = USB_DT_INTERFACE_SIZE,				\
	.bDescriptorType = USB_DT_INTERFACE,				\
	.bInterfaceNumber = (number),					\
	.bNumEndpoints = (endpoints),					\
	.bInterfaceClass = (class),					\
	.bInterfaceSubClass = (subclass),				\
}

/* In bytes, since struct usb_endpoint_descriptor has two more for audio. */
#define DEVFILE_ENDPOINT(address, type) \
	{ USB_DT_ENDPOINT_SIZE, USB_DT_ENDPOINT, (address), (type), 8, 0, 1 }

static const struct usb_device_descriptor devfile_placeholder_device = {
	.bLength = USB_DT_DEVICE_SIZE,
	.bDescriptorType = USB_DT_DEVICE,
	.bcdUSB = cpu_to_le16(0x0110),
	.bMaxPacketSize0 = 64,
	.bNumConfigurations = 1,
};

static const struct {
	struct usb_config_descriptor config;
	struct usb_interface_descriptor interface;
} __packed devfile_serial_config = {
	DEVFILE_CONFIG(devfile_serial_config, 1),
	DEVFILE_INTERFACE(0, 0, USB_CLASS_VENDOR_SPEC, 0),
};

static const struct {
	struct usb_config_descriptor config;
	struct usb_interface_descriptor control;
	struct usb_cdc_union_desc pair;
	u8 notifications[USB_DT_ENDPOINT_SIZE];
	struct usb_interface_descriptor data;
	u8 in[USB_DT_ENDPOINT_SIZE];
	u8 out[USB_DT_ENDPOINT_SIZE];
} __packed devfile_acm_config = {
	DEVFILE_CONFIG(devfile_acm_config, 2),
	DEVFILE_INTERFACE(0, 1, USB_CLASS_COMM, USB_CDC_SUBCLASS_ACM),
	{
		.bLength = sizeof(struct usb_cdc_union_desc),
		.bDescriptorType = USB_DT_CS_INTERFACE,
		.bDescriptorSubType = USB_CDC_UNION_TYPE,
		.bSlaveInterface0 = 1,
	},
	DEVFILE_ENDPOINT(USB_DIR_IN | 1, USB_ENDPOINT_XFER_INT),
	DEVFILE_INTERFACE(1, 2, USB_CLASS_CDC_DATA, 0),
	DEVFILE_ENDPOINT(USB_DIR_IN | 2, USB_ENDPOINT_XFER_BULK),
	DEVFILE_ENDPOINT(USB_DIR_OUT | 2, USB_ENDPOINT_XFER_BULK),
};

static struct platform_device *devfile_controller;

/* usbcore expects a controller to have a driver. */
static struct platform_driver devfile_controller_driver = {
	.driver = {
		.name = KBUILD_MODNAME,
		.probe_type = PROBE_FORCE_SYNCHRONOUS,
		.suppress_bind_attrs = true,
	},
};

static struct devfile_placeholder *devfile_placeholder_of(struct usb_hcd *hcd)
{
	return (struct devfile_placeholder *)hcd->hcd_priv;
}

/* Returns the length of the data stage, or -EPIPE for a stall. Every OUT request succeeds. */
static int devfile_placeholder_control(struct devfile_placeholder *placeholder, struct urb *urb)
{
	const struct usb_ctrlrequest *request = (void *)urb->setup_packet;
	u8 type = le16_to_cpu(request->wValue) >> 8;
	u32 len = urb->transfer_buffer_length;

	if (!(request->bRequestType & USB_DIR_IN))
		return len;
	if (request->bRequest != USB_REQ_GET_DESCRIPTOR)
		return -EPIPE;
	if (type == USB_DT_DEVICE) {
		len = min_t(u32, len, USB_DT_DEVICE_SIZE);
		memcpy(urb->transfer_buffer, &devfile_placeholder_device, len);
	} else if (type == USB_DT_CONFIG) {
		len = min_t(u32, len, le16_to_cpu(placeholder->config->wTotalLength));
		memcpy(urb->transfer_buffer, placeholder->config, len);
	} else {
		return -EPIPE;
	}
	return len;
}

static int devfile_hcd_enqueue(struct usb_hcd *hcd, struct urb *urb, gfp_t flags)
{
	unsigned long irq_flags;
	int ret;

	if (!usb_pipecontrol(urb->pipe))
		return -ENODEV;
	ret = devfile_placeholder_control(devfile_placeholder_of(hcd), urb);
	urb->actual_length = max(ret, 0);
	/* Do as an interrupt handler would, after which the completion runs in a bottom half. */
	local_bh_disable();
	local_irq_save(irq_flags);
	usb_hcd_giveback_urb(hcd, urb, min(ret, 0));
	local_irq_restore(irq_flags);
	local_bh_enable();
	return 0;
}

/* No URB is ever queued. */
static int devfile_hcd_dequeue(struct usb_hcd *hcd, struct urb *urb, int status)
{
	return -EIDRM;
}

/* The root hub has one port, which is always connected and enabled, and so has no changes. */
static int devfile_hcd_hub_changes(struct usb_hcd *hcd, char *buf)
{
	return 0;
}

static int devfile_hcd_hub_control(struct usb_hcd *hcd, u16 request, u16 value, u16 index,
				   char *buf, u16 len)
{
	struct usb_hub_descriptor *hub = (void *)buf;
	struct usb_port_status *port = (void *)buf;

	switch (request) {
	case GetHubDescriptor:
		hub->bDescLength = USB_DT_HUB_NONVAR_SIZE + 2;
		hub->bDescriptorType = USB_DT_HUB;
		hub->bNbrPorts = 1;
		break;
	case GetPortStatus:
		port->wPortStatus = cpu_to_le16(USB_PORT_STAT_POWER | USB_PORT_STAT_CONNECTION |
						USB_PORT_STAT_ENABLE);
		break;
	}
	return 0;
}

static bool devfile_is_below(const struct device *dev, const struct device *ancestor)
{
	while (dev && dev != ancestor)
		dev = dev->parent;
	return dev;
}

static int devfile_placeholder_notify(struct notifier_block *block, unsigned long action,
				      void *data)
{
	struct devfile_placeholder *placeholder = container_of(block, typeof(*placeholder),
							       notifier);
	struct device *dev = data;

	if (!devfile_is_below(dev, &devfile_controller->dev))
		return NOTIFY_DONE;
	if (action == BUS_NOTIFY_ADD_DEVICE)
		dev_set_uevent_suppress(dev, true);
	/* Only an interface has a name such as 3-1:1.0. The root hub's is 3-0:1.0. */
	if (action == BUS_NOTIFY_BOUND_DRIVER && strstr(dev_name(dev), "-1:1.0") &&
	    !placeholder->interface) {
		placeholder->interface = usb_get_intf(to_usb_interface(dev));
		complete(&placeholder->bound);
	}
	return NOTIFY_OK;
}

/* Runs once the root hub has been allocated, and before it is registered. */
static int devfile_hcd_start(struct usb_hcd *hcd)
{
	struct devfile_placeholder *placeholder = devfile_placeholder_of(hcd);
	typeof(placeholder->bus) bus = hcd->self.root_hub->dev.bus;
	int err;

	hcd->uses_new_polling = true;
	hcd->dev_policy = USB_DEVICE_AUTHORIZE_ALL;
	err = bus_register_notifier(bus, &placeholder->notifier);
	if (!err)
		placeholder->bus = bus;
	return err;
}

static void devfile_hcd_stop(struct usb_hcd *hcd)
{
	struct devfile_placeholder *placeholder = devfile_placeholder_of(hcd);

	bus_unregister_notifier(placeholder->bus, &placeholder->notifier);
}

static const struct hc_driver devfile_hc_driver = {
	.description = KBUILD_MODNAME,
	.product_desc = "Reserves a number for a forwarded port",
	.hcd_priv_size = sizeof(struct devfile_placeholder),
	.flags = HCD_USB11 | HCD_BH,
	.start = devfile_hcd_start,
	.stop = devfile_hcd_stop,
	.urb_enqueue = devfile_hcd_enqueue,
	.urb_dequeue = devfile_hcd_dequeue,
	.hub_status_data = devfile_hcd_hub_changes,
	.hub_control = devfile_hcd_hub_control,
};

static int devfile_serial_probe(struct usb_serial *serial, const struct usb_device_id *id)
{
	return bus_to_hcd(serial->dev->bus)->driver == &devfile_hc_driver ? 0 : -ENODEV;
}

static int devfile_serial_attach(struct usb_serial *serial)
{
	dev_set_uevent_suppress(&serial->port[0]->dev, true);
	return 0;
}

static const struct usb_device_id devfile_serial_ids[] = {
	{ USB_DEVICE_AND_INTERFACE_INFO(0, 0, USB_CLASS_VENDOR_SPEC, 0, 0) },
	{ }
};

static struct usb_serial_driver devfile_serial_driver = {
	.driver = {
		.owner = THIS_MODULE,
		.name = KBUILD_MODNAME,
		.probe_type = PROBE_FORCE_SYNCHRONOUS,
	},
	.id_table = devfile_serial_ids,
	.num_ports = 1,
	.probe = devfile_serial_probe,
	.attach = devfile_serial_attach,
};

static struct usb_serial_driver *const devfile_serial_drivers[] = { &devfile_serial_driver, NULL };

/* Finds the one descendant of the interface that has a node, which is the tty. */
static int devfile_find_node(struct device *dev, void *devt)
{
	*(dev_t *)devt = dev->devt;
	return dev->devt || device_for_each_child(dev, devt, devfile_find_node);
}

static struct tty_struct *devfile_placeholder_open(struct devfile_placeholder *placeholder,
						   unsigned int major)
{
	struct device *interface;
	struct tty_struct *tty;
	dev_t devt;

	if (major == DEVFILE_ACM_MAJOR && !driver_find("cdc_acm", placeholder->bus))
		return ERR_PTR(-EOPNOTSUPP);
	if (!wait_for_completion_timeout(&placeholder->bound, DEVFILE_ENUMERATION_TIMEOUT))
		return ERR_PTR(-ETIMEDOUT);
	interface = &placeholder->interface->dev;

	device_lock(interface);
	devfile_find_node(interface, &devt);
	tty = MAJOR(devt) == major ? tty_kopen_exclusive(devt) : ERR_PTR(-ENODEV);
	if (!IS_ERR(tty))
		tty_unlock(tty);
	device_unlock(interface);
	return tty;
}

/**
 * devfile_usb_minor_reserve() - take the lowest free number of usbserial or of cdc_acm
 * @major: DEVFILE_USB_SERIAL_MAJOR or DEVFILE_ACM_MAJOR
 *
 * Only one call may run at a time.
 *
 * Return: a tty whose index is the number, and which tty_kclose() gives back; -EOPNOTSUPP if the
 * guest has no such driver; -EBUSY if a program has opened the placeholder first; or another error
 * pointer.
 */
struct tty_struct *devfile_usb_minor_reserve(unsigned int major)
{
	struct devfile_placeholder *placeholder;
	struct tty_struct *tty;
	struct usb_hcd *hcd;
	int err;

	if (major != DEVFILE_ACM_MAJOR && !IS_ENABLED(CONFIG_USB_SERIAL))
		return ERR_PTR(-EOPNOTSUPP);
	hcd = usb_create_hcd(&devfile_hc_driver, &devfile_controller->dev, KBUILD_MODNAME);
	if (!hcd)
		return ERR_PTR(-ENOMEM);
	hcd->skip_phy_initialization = true;
	placeholder = devfile_placeholder_of(hcd);
	placeholder->config = major == DEVFILE_ACM_MAJOR ? (const void *)&devfile_acm_config :
							   (const void *)&devfile_serial_config;
	placeholder->notifier.notifier_call = devfile_placeholder_notify;
	init_completion(&placeholder->bound);

	err = usb_add_hcd(hcd, 0, 0);
	tty = err ? ERR_PTR(err) : devfile_placeholder_open(placeholder, major);
	if (!err)
		usb_remove_hcd(hcd);
	usb_put_intf(placeholder->interface);
	usb_put_hcd(hcd);
	return tty;
}
EXPORT_SYMBOL_GPL(devfile_usb_minor_reserve);

static int __init devfile_usb_minor_init(void)
{
	int err;

	if (usb_disabled())
		return -ENODEV;
	/* Load both drivers here, so that the name of a port does not decide what is loaded. */
	if (IS_MODULE(CONFIG_USB_ACM))
		request_module("cdc_acm");

	devfile_controller = platform_device_register_simple(KBUILD_MODNAME, PLATFORM_DEVID_NONE,
							     NULL, 0);
	if (IS_ERR(devfile_controller))
		return PTR_ERR(devfile_controller);
	err = platform_driver_register(&devfile_controller_driver);
	if (err)
		goto err_device;
	err = devfile_controller->dev.driver ? 0 : -ENODEV;
	if (!err && IS_ENABLED(CONFIG_USB_SERIAL))
		err = usb_serial_register_drivers(devfile_serial_drivers, KBUILD_MODNAME,
						  devfile_serial_ids);
	if (err)
		goto err_driver;
	return 0;

err_driver:
	platform_driver_unregister(&devfile_controller_driver);
err_device:
	platform_device_unregister(devfile_controller);
	return err;
}

static void __exit devfile_usb_minor_exit(void)
{
	if (IS_ENABLED(CONFIG_USB_SERIAL))
		usb_serial_deregister_drivers(devfile_serial_drivers);
	platform_driver_unregister(&devfile_controller_driver);
	platform_device_unregister(devfile_controller);
}

module_init(devfile_usb_minor_init);
module_exit(devfile_usb_minor_exit);
MODULE_DESCRIPTION("Reserves ttyUSB and ttyACM numbers for virtio-devfile");
MODULE_LICENSE("GPL");
