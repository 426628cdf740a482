// SPDX-License-Identifier: GPL-2.0
/*
 * Verifies a node's identity records, and reads typed values from them. The records are
 * untrusted, since they may come from a driver VM. See docs/internals/identity.md.
 */
#include <linux/ctype.h>
#include <linux/slab.h>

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

static bool devfile_accept_record(struct devfile_records *records, u32 kind, void *body, size_t len)
{
	struct virtio_devfile_identity_usb_interface *interface = body;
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
		records->interface = interface;
		return len >= sizeof(*interface) && devfile_accept_string(interface->name) &&
		       devfile_accept_parent(body);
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
	const struct virtio_devfile_identity_record *record;
	size_t offset = 0;

	while ((record = devfile_next_record(&node->records, &offset))) {
		const struct virtio_devfile_identity_attribute *attribute = (void *)(record + 1);

		if (le32_to_cpu(record->kind) == VIRTIO_DEVFILE_IDENTITY_ATTRIBUTE &&
		    !strcmp(attribute->path, path)) {
			*len = le32_to_cpu(record->len) - sizeof(*attribute);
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
