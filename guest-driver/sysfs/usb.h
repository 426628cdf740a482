/* SPDX-License-Identifier: GPL-2.0 */
/* The USB devices that sysfs shows above nodes. Private to virtio_devfile.ko. */
#ifndef _DEVFILE_USB_H
#define _DEVFILE_USB_H

#include "../node/node.h"

/* usbcore's buses end at 63, and libusb keeps the number in a byte. */
#define DEVFILE_USB_FIRST_BUS	100
#define DEVFILE_USB_LAST_BUS	255
#define DEVFILE_USB_ADDRESSES	128

/**
 * struct devfile_usb_place - where a device or a hub is, in the guest
 * @bus: the bus's number
 * @address: the device's number on the bus
 * @path: the ports that lead to it, as in "2.4"; "0" for a root hub
 */
struct devfile_usb_place {
	int bus;
	int address;
	char path[VIRTIO_DEVFILE_IDENTITY_MAX_USB_DEPTH * sizeof("255")];
};

/* usb_stubs.c */
struct device *devfile_usb_add_device(struct device *hub, const struct devfile_usb_place *place,
				      const struct devfile_records *records);
struct device *devfile_usb_add_hub(struct device *up, const struct devfile_usb_place *place,
				   u32 speed);
struct device *devfile_usb_add_interface(struct device *up, const struct devfile_usb_place *place,
					 const struct virtio_devfile_identity_usb_device *usb,
					 const struct virtio_devfile_identity_usb_interface *intf);
struct device *devfile_usb_add_hub_interface(struct device *up,
					     const struct devfile_usb_place *place, u32 speed);
int devfile_usb_init(void);
void devfile_usb_exit(void);

/* usb_tree.c */
struct device *devfile_usb_attach(const struct devfile_node *node);
void devfile_usb_detach(struct device *parent);

/* parent_device.c */
struct device *devfile_add_usb_controller(const struct devfile_node *node, int number);
int devfile_place_number(struct ida *numbers, const struct devfile_node *node, u32 place, u32 last);

#endif /* _DEVFILE_USB_H */
