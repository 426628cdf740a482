// SPDX-License-Identifier: GPL-2.0
/*
 * Verifies a node's identity records, and reads typed values from them. The records are
 * untrusted, since they may come from a driver VM. See docs/internals/identity.md.
 */
#include <linux/ctype.h>
#include <linux/slab.h>
#include <linux/usb/ch9.h>

#include "node.h"

#define DEVFILE_RECORD_ALIGN	8

/* Whether @name, in a field of @size bytes, is harmless as a file name. */
bool devfile_name_is_valid(const char *name, size_t size)
{
	size_t i, len = strnlen(name, size);

	if (!len || len == size || name[0] == '.')
		return false;
	for (i = 0; i < len; i++)
		if (!isascii(name[i]) || !(isalnum(name[i]) || strchr("_.-", name[i])))
			return false;
	return true;
}

/* Keeps text to one line, so that it cannot pass for a second uevent variable. */
static void devfile_sanitize(char *text)
{
	for (; *text; text++)
		if (iscntrl(*text) && isascii(*text))
			*text = '_';
}

static bool devfile_accept_string(u8 *field)
{
	if (!memchr(field, 0, VIRTIO_DEVFILE_IDENTITY_STRING_SIZE))
		return false;
	devfile_sanitize(field);
	return true;
}

static bool devfile_accept_parent(const struct virtio_devfile_identity_parent *parent)
{
	return !parent->driver[0] || devfile_name_is_valid(parent->driver, sizeof(parent->driver));
}

static bool devfile_accept_hardware(struct devfile_records *records, u32 kind, const void *body)
{
	if (records->hardware)
		return false;
	records->kind = kind;
	records->hardware = body;
	return devfile_accept_parent(body);
}

static bool devfile_accept_interface(struct virtio_devfile_identity_usb_interface *interface,
				     size_t len)
{
	return len >= sizeof(*interface) && devfile_accept_string(interface->name) &&
	       devfile_accept_parent(&interface->parent);
}

static size_t devfile_min_descriptor_size(u8 type)
{
	switch (type) {
	case USB_DT_CONFIG:
		return USB_DT_CONFIG_SIZE;
	case USB_DT_INTERFACE:
		return USB_DT_INTERFACE_SIZE;
	case USB_DT_ENDPOINT:
		return USB_DT_ENDPOINT_SIZE;
	default:
		return sizeof(struct usb_descriptor_header);
	}
}

/*
 * Only programs parse the descriptors, but they rely on the kernel to have checked the lengths.
 * So require a device descriptor, and then exactly its number of configurations, each made of
 * whole descriptors.
 */
static bool devfile_accept_descriptors(const void *bytes, size_t len)
{
	const struct usb_device_descriptor *device = bytes;
	const struct usb_descriptor_header *next;
	unsigned int configurations = 0;
	size_t at;

	if (len < USB_DT_DEVICE_SIZE || device->bLength != USB_DT_DEVICE_SIZE ||
	    device->bDescriptorType != USB_DT_DEVICE)
		return false;
	for (at = USB_DT_DEVICE_SIZE; at < len; at += next->bLength) {
		next = bytes + at;
		if (len - at < sizeof(*next) || next->bLength > len - at ||
		    next->bLength < devfile_min_descriptor_size(next->bDescriptorType))
			return false;
		configurations += next->bDescriptorType == USB_DT_CONFIG;
		if (!configurations)
			return false;
	}
	return configurations == device->bNumConfigurations &&
	       configurations <= VIRTIO_DEVFILE_IDENTITY_MAX_USB_CONFIGURATIONS;
}

/* The name of a setting's file: its path, without the prefix for the node's parent. */
const char *devfile_setting_name(const struct virtio_devfile_identity_setting *setting)
{
	size_t skip = strlen(VIRTIO_DEVFILE_IDENTITY_IN_PARENT);
	const char *path = setting->path;

	return memcmp(path, VIRTIO_DEVFILE_IDENTITY_IN_PARENT, skip) ? path : path + skip;
}

static bool devfile_accept_setting(const struct virtio_devfile_identity_setting *setting)
{
	const char *name = devfile_setting_name(setting), *path = setting->path;

	return devfile_name_is_valid(name, sizeof(setting->path) - (name - path));
}

static bool devfile_accept_record(struct devfile_records *records, u32 kind, void *body, size_t len)
{
	struct virtio_devfile_identity_usb_details *details = body;
	struct virtio_devfile_identity_attribute *attribute = body;
	struct virtio_devfile_identity_usb_device *usb = body;

	switch (kind) {
	case VIRTIO_DEVFILE_IDENTITY_USB_DEVICE:
		return len >= sizeof(*usb) && usb->nr_classes <= ARRAY_SIZE(usb->classes) &&
		       devfile_accept_string(usb->manufacturer) &&
		       devfile_accept_string(usb->product) && devfile_accept_string(usb->serial) &&
		       devfile_accept_hardware(records, kind, body);
	case VIRTIO_DEVFILE_IDENTITY_USB_INTERFACE:
		if (records->kind != VIRTIO_DEVFILE_IDENTITY_USB_DEVICE || records->interface)
			return false;
		records->interface = body;
		return devfile_accept_interface(body, len);
	case VIRTIO_DEVFILE_IDENTITY_USB_SIBLING:
		return devfile_accept_interface(body, len);
	case VIRTIO_DEVFILE_IDENTITY_USB_DETAILS:
		return len >= sizeof(*details) && devfile_accept_string(details->configuration);
	case VIRTIO_DEVFILE_IDENTITY_USB_DESCRIPTORS:
		return devfile_accept_descriptors(body, len);
	case VIRTIO_DEVFILE_IDENTITY_PCI:
		return len >= sizeof(struct virtio_devfile_identity_pci) &&
		       devfile_accept_hardware(records, kind, body);
	case VIRTIO_DEVFILE_IDENTITY_PLATFORM:
		return len >= sizeof(struct virtio_devfile_identity_parent) &&
		       devfile_accept_hardware(records, kind, body);
	case VIRTIO_DEVFILE_IDENTITY_ATTRIBUTE:
		return len >= sizeof(*attribute) &&
		       len - sizeof(*attribute) <= VIRTIO_DEVFILE_IDENTITY_MAX_VALUE_SIZE &&
		       memchr(attribute->path, 0, sizeof(attribute->path));
	case VIRTIO_DEVFILE_IDENTITY_SETTING:
		return len >= sizeof(struct virtio_devfile_identity_setting) &&
		       devfile_accept_setting(body);
	default:
		return true;
	}
}

/* Returns the record at *@offset and advances the offset, or NULL if no whole record is left. */
static struct virtio_devfile_identity_record *devfile_next_record(const struct devfile_records *all,
								  size_t *offset)
{
	struct virtio_devfile_identity_record *record = all->bytes + *offset;
	size_t size, left = all->size - *offset;

	if (left < sizeof(*record))
		return NULL;
	size = sizeof(*record) + ALIGN((size_t)le32_to_cpu(record->len), DEVFILE_RECORD_ALIGN);
	if (size > left)
		return NULL;
	*offset += size;
	return record;
}

/* Copies and verifies an identity. The caller frees @records->bytes, also on failure. */
int devfile_records_load(struct devfile_records *records, const void *bytes, size_t size)
{
	struct virtio_devfile_identity_record *record;
	size_t offset = 0;

	records->bytes = kvmemdup(bytes, size, GFP_KERNEL);
	if (!records->bytes)
		return -ENOMEM;
	records->size = size;
	while ((record = devfile_next_record(records, &offset)))
		if (!devfile_accept_record(records, le32_to_cpu(record->kind), record + 1,
					   le32_to_cpu(record->len)))
			return -EINVAL;
	return offset == size ? 0 : -EINVAL;
}

/**
 * devfile_records_find() - find the next record of one kind
 * @records: have been verified
 * @kind: VIRTIO_DEVFILE_IDENTITY_*
 * @offset: where to start, at first 0; is advanced past the record
 * @len: optional; gets the length of the record's body
 *
 * Return: the record's body, or NULL.
 */
const void *devfile_records_find(const struct devfile_records *records, u32 kind, size_t *offset,
				 size_t *len)
{
	const struct virtio_devfile_identity_record *record;

	while ((record = devfile_next_record(records, offset))) {
		if (le32_to_cpu(record->kind) != kind)
			continue;
		if (len)
			*len = le32_to_cpu(record->len);
		return record + 1;
	}
	return NULL;
}

/**
 * devfile_identity_bytes() - find a sysfs file from the device's machine
 * @identity: the node
 * @path: as in an attribute line of the node's spec
 * @len: gets the file's length, which is 0 if there is no such file
 *
 * Return: the file's bytes, which are unchecked, and last as long as the node.
 */
const void *devfile_identity_bytes(const struct devfile_identity *identity, const char *path,
				   size_t *len)
{
	const struct devfile_node *node = container_of(identity, struct devfile_node, identity);
	const struct virtio_devfile_identity_attribute *attribute;
	size_t offset = 0;

	while ((attribute = devfile_records_find(&node->records, VIRTIO_DEVFILE_IDENTITY_ATTRIBUTE,
						 &offset, len))) {
		if (!strcmp(attribute->path, path)) {
			*len -= sizeof(*attribute);
			return attribute + 1;
		}
	}
	*len = 0;
	return "";
}
EXPORT_SYMBOL_GPL(devfile_identity_bytes);

static char *devfile_copy_text(char *text, size_t size, const char *bytes, size_t len)
{
	len = min(len, size - 1);
	memcpy(text, bytes, len);
	text[len] = '\0';
	devfile_sanitize(text);
	return text;
}

/**
 * devfile_identity_text() - read a file as one line of text
 * @identity: the node
 * @path: the file
 * @text: gets as much as fits, without control characters; empty if there is no file
 * @size: of @text; not 0
 *
 * Return: @text.
 */
char *devfile_identity_text(const struct devfile_identity *identity, const char *path, char *text,
			    size_t size)
{
	size_t len;
	const char *bytes = devfile_identity_bytes(identity, path, &len);

	if (len && bytes[len - 1] == '\n')
		len--;
	return devfile_copy_text(text, size, bytes, len);
}
EXPORT_SYMBOL_GPL(devfile_identity_text);

/**
 * devfile_identity_variable() - read one variable from a uevent file
 * @identity: the node
 * @path: the file
 * @prefix: the variable's name and "="
 * @text: gets its value, as from devfile_identity_text()
 * @size: of @text; not 0
 *
 * Return: @text.
 */
char *devfile_identity_variable(const struct devfile_identity *identity, const char *path,
				const char *prefix, char *text, size_t size)
{
	size_t left, len, skip = strlen(prefix);
	const char *line = devfile_identity_bytes(identity, path, &left);
	const char *end;

	for (; (end = memchr(line, '\n', left)); left -= len + 1, line = end + 1) {
		len = end - line;
		if (len >= skip && !memcmp(line, prefix, skip))
			return devfile_copy_text(text, size, line + skip, len - skip);
	}
	text[0] = '\0';
	return text;
}
EXPORT_SYMBOL_GPL(devfile_identity_variable);

/**
 * devfile_identity_number() - read a file as a number
 * @identity: the node
 * @path: the file
 * @base: 10 or 16
 * @max: the largest valid value
 *
 * Return: the number, or 0 if the file is missing or holds anything else.
 */
u32 devfile_identity_number(const struct devfile_identity *identity, const char *path,
			    unsigned int base, u32 max)
{
	char text[16];
	u32 number;

	devfile_identity_text(identity, path, text, sizeof(text));
	return !kstrtou32(text, base, &number) && number <= max ? number : 0;
}
EXPORT_SYMBOL_GPL(devfile_identity_number);
