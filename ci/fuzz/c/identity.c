// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
/* Runs the guest's identity parser in user space, and uses its results as the shims do. */
#include <asm/byteorder.h>
#include <assert.h>
#include <ctype.h>
#include <errno.h>
#include <stddef.h>
#include <stdlib.h>

#include "include/uapi/linux/virtio_devfile_identity.h"

/* Replaces node/node.h, which also needs the device model, with the part that the parser uses. */
#define _DEVFILE_NODE_H

struct devfile_records {
	void *bytes;
	size_t size;
	u32 kind;
	const void *hardware;
	const struct virtio_devfile_identity_usb_interface *interface;
};

struct devfile_identity {
	int unused;
};

struct devfile_node {
	struct devfile_records records;
	struct devfile_identity identity;
};

#define ARRAY_SIZE(array)		(sizeof(array) / sizeof(*(array)))
#define EXPORT_SYMBOL_GPL(name)
#define container_of(at, type, field)	((type *)((char *)(at) - offsetof(type, field)))
#define kvmemdup(bytes, size, flags)	memcpy(malloc(size), bytes, size)

static int kstrtou32(const char *text, unsigned int base, u32 *number)
{
	char *end;
	unsigned long value = strtoul(text, &end, base);

	*number = value;
	return end == text || *end || value > U32_MAX ? -EINVAL : 0;
}

#include "../../../guest-driver/node/identity.c"

/*
 * Text from an identity goes into uevents, where a newline would let the back end add a variable of
 * its choice.
 */
static void check_line(const char *text, size_t size)
{
	assert(strnlen(text, size) < size);
	for (; *text; text++)
		assert(*text >= ' ' && *text != 0x7f);
}

static void check_parent(const struct virtio_devfile_identity_parent *parent)
{
	check_line(parent->driver, sizeof(parent->driver));
	assert(parent->driver[0] != '.' && !strchr(parent->driver, '/'));
}

static void check_hardware(const struct devfile_records *records)
{
	const struct virtio_devfile_identity_usb_device *usb = records->hardware;
	const struct virtio_devfile_identity_pci *pci = records->hardware;

	assert(!records->kind == !records->hardware);
	if (records->hardware)
		check_parent(records->hardware);
	if (records->kind == VIRTIO_DEVFILE_IDENTITY_PCI)
		assert((void *)(pci + 1) <= records->bytes + records->size);
	if (records->kind == VIRTIO_DEVFILE_IDENTITY_USB_DEVICE) {
		assert(usb->nr_classes <= ARRAY_SIZE(usb->classes));
		check_line(usb->manufacturer, sizeof(usb->manufacturer));
		check_line(usb->product, sizeof(usb->product));
		check_line(usb->serial, sizeof(usb->serial));
	}
	if (records->interface) {
		assert(records->kind == VIRTIO_DEVFILE_IDENTITY_USB_DEVICE);
		check_parent(&records->interface->parent);
		check_line(records->interface->name, sizeof(records->interface->name));
	}
}

/* Walks the descriptors as a program does that trusts their lengths. */
static void check_descriptors(const u8 *bytes, size_t len)
{
	unsigned int configurations = 0;
	size_t at;

	assert(len >= USB_DT_DEVICE_SIZE);
	for (at = 0; at < len; at += bytes[at]) {
		assert(bytes[at] >= 2 && at + bytes[at] <= len);
		assert(bytes[at + 1] != USB_DT_INTERFACE || bytes[at] >= USB_DT_INTERFACE_SIZE);
		configurations += bytes[at + 1] == USB_DT_CONFIG;
	}
	assert(configurations == bytes[USB_DT_DEVICE_SIZE - 1]);
}

static void check_setting(const struct virtio_devfile_identity_setting *setting)
{
	const char *name = devfile_setting_name(setting);

	check_line(setting->path, sizeof(setting->path));
	assert(name[0] && name[0] != '.' && !strchr(name, '/'));
}

static void check_further_records(const struct devfile_records *records)
{
	const struct virtio_devfile_identity_usb_interface *sibling;
	const struct virtio_devfile_identity_usb_details *details;
	const void *body;
	size_t at, len;

#define for_each_record(body, kind) \
	for (at = 0; (body = devfile_records_find(records, kind, &at, &len));)

	for_each_record(details, VIRTIO_DEVFILE_IDENTITY_USB_DETAILS) {
		assert(len >= sizeof(*details));
		check_line(details->configuration, sizeof(details->configuration));
	}
	for_each_record(sibling, VIRTIO_DEVFILE_IDENTITY_USB_SIBLING) {
		assert(len >= sizeof(*sibling));
		check_parent(&sibling->parent);
		check_line(sibling->name, sizeof(sibling->name));
	}
	for_each_record(body, VIRTIO_DEVFILE_IDENTITY_USB_DESCRIPTORS)
		check_descriptors(body, len);
	for_each_record(body, VIRTIO_DEVFILE_IDENTITY_SETTING)
		check_setting(body);
}

static void check_attribute(const struct devfile_node *node, const char *path)
{
	const struct devfile_identity *identity = &node->identity;
	size_t len;
	const void *bytes = devfile_identity_bytes(identity, path, &len);
	char text[24];

	assert(len <= VIRTIO_DEVFILE_IDENTITY_MAX_VALUE_SIZE);
	assert(!len || bytes + len <= node->records.bytes + node->records.size);
	check_line(devfile_identity_text(identity, path, text, sizeof(text)), sizeof(text));
	check_line(devfile_identity_variable(identity, path, "NAME=", text, sizeof(text)),
		   sizeof(text));
	assert(devfile_identity_number(identity, path, 16, 0xffff) <= 0xffff);
}

bool guest_accepts_identity(const void *bytes, size_t size)
{
	struct devfile_node node = {};
	bool accepted = !devfile_records_load(&node.records, bytes, size);

	if (accepted) {
		check_hardware(&node.records);
		check_further_records(&node.records);
		check_attribute(&node, "uevent");
		check_attribute(&node, "id");
	}
	free(node.records.bytes);
	return accepted;
}
