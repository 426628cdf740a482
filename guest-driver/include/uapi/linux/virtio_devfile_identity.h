/* SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause */
/*
 * A node's identity: the reply to VIRTIO_DEVFILE_OP_IDENTITY. docs/internals/identity.md gives
 * the rules; a test keeps this file equal to the Rust types in the crate devfile-protocol.
 */
#ifndef _UAPI_LINUX_VIRTIO_DEVFILE_IDENTITY_H
#define _UAPI_LINUX_VIRTIO_DEVFILE_IDENTITY_H

#include <linux/types.h>

#define VIRTIO_DEVFILE_IDENTITY_USB_DEVICE	1
#define VIRTIO_DEVFILE_IDENTITY_USB_INTERFACE	2
#define VIRTIO_DEVFILE_IDENTITY_PCI		3
#define VIRTIO_DEVFILE_IDENTITY_PLATFORM	4	/* the body is only an identity_parent */
#define VIRTIO_DEVFILE_IDENTITY_ATTRIBUTE	5
#define VIRTIO_DEVFILE_IDENTITY_USB_DETAILS	16
#define VIRTIO_DEVFILE_IDENTITY_USB_DESCRIPTORS	17	/* the body is as in sysfs */
#define VIRTIO_DEVFILE_IDENTITY_USB_SIBLING	18	/* the body is an identity_usb_interface */
#define VIRTIO_DEVFILE_IDENTITY_SETTING		19

/* Followed by len bytes, padded to 8. An identity is a sequence of these records. */
struct virtio_devfile_identity_record {
	__le32 kind;
	__le32 len;
};

#define VIRTIO_DEVFILE_IDENTITY_DRIVER_SIZE	32
#define VIRTIO_DEVFILE_IDENTITY_STRING_SIZE	256

/* Starts the record of every parent. */
struct virtio_devfile_identity_parent {
	__le64 key;
	__u8 driver[VIRTIO_DEVFILE_IDENTITY_DRIVER_SIZE];
};

struct virtio_devfile_identity_usb_class {
	__u8 base;
	__u8 subclass;
	__u8 protocol;
};

#define VIRTIO_DEVFILE_IDENTITY_MAX_USB_CLASSES	32

struct virtio_devfile_identity_usb_device {
	struct virtio_devfile_identity_parent parent;
	__le16 vendor_id;
	__le16 product_id;
	__le16 release;		/* bcdDevice */
	__le16 usb_version;	/* bcdUSB */
	__le32 speed;		/* kbit/s */
	struct virtio_devfile_identity_usb_class class_code;
	__u8 nr_interfaces;
	__u8 configuration;	/* bConfigurationValue */
	__u8 nr_classes;
	__u8 reserved[6];
	/* The classes of all the device's interfaces, without duplicates. */
	struct virtio_devfile_identity_usb_class classes[VIRTIO_DEVFILE_IDENTITY_MAX_USB_CLASSES];
	__u8 manufacturer[VIRTIO_DEVFILE_IDENTITY_STRING_SIZE];
	__u8 product[VIRTIO_DEVFILE_IDENTITY_STRING_SIZE];
	__u8 serial[VIRTIO_DEVFILE_IDENTITY_STRING_SIZE];
};

struct virtio_devfile_identity_usb_interface {
	struct virtio_devfile_identity_parent parent;
	struct virtio_devfile_identity_usb_class class_code;
	__u8 number;
	__u8 nr_endpoints;
	__u8 alternate_setting;
	__u8 reserved[2];
	__u8 name[VIRTIO_DEVFILE_IDENTITY_STRING_SIZE];
};

#define VIRTIO_DEVFILE_IDENTITY_MAX_USB_DEPTH	7
#define VIRTIO_DEVFILE_IDENTITY_MAX_USB_CONFIGURATIONS 8

/* Where a USB device is attached, and how it is configured. */
struct virtio_devfile_identity_usb_details {
	__le32 controller;	/* stands for the root hub, also across reboots */
	__le32 root_speed;	/* kbit/s */
	__le16 max_power;	/* mA */
	__u8 bus;
	__u8 address;
	/* The ports that lead from the root hub to the device. A 0 ends the list early. */
	__u8 ports[VIRTIO_DEVFILE_IDENTITY_MAX_USB_DEPTH];
	__u8 attributes;	/* bmAttributes */
	__u8 rx_lanes;
	__u8 tx_lanes;
	__u8 max_packet_size;	/* bMaxPacketSize0 */
	__u8 nr_configurations;
	__u8 configuration[VIRTIO_DEVFILE_IDENTITY_STRING_SIZE];
};

struct virtio_devfile_identity_pci {
	struct virtio_devfile_identity_parent parent;
	__le16 vendor_id;
	__le16 device_id;
	__le16 subsystem_vendor_id;
	__le16 subsystem_device_id;
	__le32 class_code;
	__u8 revision;
	__u8 reserved[3];
};

#define VIRTIO_DEVFILE_IDENTITY_PATH_SIZE	64
#define VIRTIO_DEVFILE_IDENTITY_MAX_VALUE_SIZE	4096

/*
 * Paths of two attributes that are not sysfs files: a decimal number that stands for where the
 * node's hardware is attached, and the node's name in /dev/devfile.
 */
#define VIRTIO_DEVFILE_IDENTITY_PLACE		"@place"
#define VIRTIO_DEVFILE_IDENTITY_LINK_NAME	"@name"

/*
 * This prefix and the path of a bitmap name an attribute in the same format, with the bits that the
 * guest may believe. The host puts it first, and a reader takes the first attribute of a path.
 */
#define VIRTIO_DEVFILE_IDENTITY_ALLOWED		"@allowed/"

/* Followed by the file's bytes, to the end of the record. */
struct virtio_devfile_identity_attribute {
	__u8 path[VIRTIO_DEVFILE_IDENTITY_PATH_SIZE];
};

#define VIRTIO_DEVFILE_IDENTITY_SETTING_READABLE 0x1
#define VIRTIO_DEVFILE_IDENTITY_SETTING_WRITABLE 0x2

/* The path is a name, after this prefix if the file is in the node's parent. */
#define VIRTIO_DEVFILE_IDENTITY_IN_PARENT	"device/"

/* A sysfs file that the guest reads and writes with SETTING_READ and SETTING_WRITE. */
struct virtio_devfile_identity_setting {
	__u8 path[VIRTIO_DEVFILE_IDENTITY_PATH_SIZE];
	__le32 flags;
	__le32 reserved;
};

#endif /* _UAPI_LINUX_VIRTIO_DEVFILE_IDENTITY_H */
