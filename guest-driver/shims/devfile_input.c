// SPDX-License-Identifier: GPL-2.0
/*
 * The shim for input devices: inputN/eventM and /dev/input/eventM. They are
 * bare devices of the input class, since input_register_device() would bind the
 * guest's own evdev.
 */
#include <linux/input.h>
#include <linux/major.h>
#include <linux/string_helpers.h>

#include "../sysfs/shim.h"
#include "../sysfs/stub_device.h"

/* The same values as in evdev.c, since forwarded nodes share evdev's minors and names. */
#define EVDEV_MINOR_BASE	64
#define EVDEV_MINORS		32

/* Large enough for a name, or for a bitmap of all keys. */
#define DEVFILE_INPUT_TEXT_SIZE	256

static const char *const devfile_input_strings[] = { "name", "phys", "uniq" };
static const char *const devfile_input_ids[] = { "bustype", "vendor", "product", "version" };
static const char *const devfile_input_capabilities[] = {
	"ev", "key", "rel", "abs", "msc", "led", "snd", "ff", "sw"
};

/* Reads a bitmap, which is words in hexadecimal. Any other text counts as an empty bitmap. */
static char *devfile_input_bitmap(struct devfile_identity *identity, const char *path, char *text)
{
	devfile_identity_text(identity, path, text, DEVFILE_INPUT_TEXT_SIZE);
	if (!*text || text[strspn(text, "0123456789abcdef ")])
		strscpy(text, "0", DEVFILE_INPUT_TEXT_SIZE);
	return text;
}

static void devfile_input_describe(struct devfile_stub *input, struct devfile_identity *identity)
{
	char path[VIRTIO_DEVFILE_IDENTITY_PATH_SIZE], text[DEVFILE_INPUT_TEXT_SIZE], variable[8];
	u16 id[ARRAY_SIZE(devfile_input_ids)];
	unsigned int i;

	for (i = 0; i < ARRAY_SIZE(devfile_input_strings); i++) {
		snprintf(path, sizeof(path), "device/%s", devfile_input_strings[i]);
		devfile_identity_text(identity, path, text, sizeof(text));
		devfile_stub_file(input, devfile_input_strings[i], "%s", text);
		string_upper(variable, devfile_input_strings[i]);
		if (*text)
			devfile_stub_variable(input, "%s=\"%s\"", variable, text);
	}
	devfile_input_bitmap(identity, "device/properties", text);
	devfile_stub_file(input, "properties", "%s", text);
	devfile_stub_variable(input, "PROP=%s", text);

	devfile_stub_directory(input, "id");
	for (i = 0; i < ARRAY_SIZE(id); i++) {
		snprintf(path, sizeof(path), "device/id/%s", devfile_input_ids[i]);
		id[i] = devfile_identity_number(identity, path, 16, U16_MAX);
		devfile_stub_file(input, devfile_input_ids[i], "%04x", id[i]);
	}
	devfile_stub_variable(input, "PRODUCT=%x/%x/%x/%x", id[0], id[1], id[2], id[3]);

	devfile_stub_directory(input, "capabilities");
	for (i = 0; i < ARRAY_SIZE(devfile_input_capabilities); i++) {
		snprintf(path, sizeof(path), "device/capabilities/%s",
			 devfile_input_capabilities[i]);
		devfile_input_bitmap(identity, path, text);
		devfile_stub_file(input, devfile_input_capabilities[i], "%s", text);
		string_upper(variable, devfile_input_capabilities[i]);
		if (strcmp(text, "0"))
			devfile_stub_variable(input, "%s=%s", variable, text);
	}
}

static struct device *devfile_input_add_parent(struct devfile_identity *identity)
{
	/*
	 * Allocating an input device is the only way to get an inputN name from the input core's
	 * counter.
	 */
	struct input_dev *named = input_allocate_device();
	struct devfile_stub *input;

	if (!named)
		return ERR_PTR(-ENOMEM);
	input = devfile_stub_alloc(&input_class, NULL, identity->parent, "%s",
				   dev_name(&named->dev));
	input_free_device(named);
	if (!input)
		return ERR_PTR(-ENOMEM);
	devfile_input_describe(input, identity);
	return devfile_stub_add(input, "");
}

static int devfile_input_add(struct devfile_identity *identity)
{
	int err, minor = input_get_new_minor(EVDEV_MINOR_BASE, EVDEV_MINORS, true);
	int number = minor < EVDEV_MINOR_BASE + EVDEV_MINORS ? minor - EVDEV_MINOR_BASE : minor;
	struct device *input;

	if (minor < 0)
		return minor;
	err = devfile_identity_override(identity, MKDEV(INPUT_MAJOR, minor), THIS_MODULE);
	if (err)
		goto err_minor;
	input = devfile_input_add_parent(identity);
	err = PTR_ERR_OR_ZERO(input);
	if (err)
		goto err_minor;
	identity->dev = device_create(&input_class, input, MKDEV(INPUT_MAJOR, minor), NULL,
				      "event%d", number);
	err = PTR_ERR_OR_ZERO(identity->dev);
	if (err)
		goto err_input;
	identity->directory = "input/";
	return 0;

err_input:
	devfile_stub_remove(input);
err_minor:
	input_free_minor(minor);
	return err;
}

static void devfile_input_remove(struct devfile_identity *identity)
{
	unsigned int minor = MINOR(identity->dev->devt);
	struct device *input = identity->dev->parent;

	device_unregister(identity->dev);
	devfile_stub_remove(input);
	input_free_minor(minor);
}

static struct devfile_shim devfile_input_shim = {
	.name = "input",
	.add = devfile_input_add,
	.remove = devfile_input_remove,
};
module_driver(devfile_input_shim, devfile_shim_register, devfile_shim_unregister);

MODULE_ALIAS_DEVFILE_SHIM("input");
MODULE_DESCRIPTION("virtio-devfile shim for input devices");
MODULE_LICENSE("GPL");
