// SPDX-License-Identifier: GPL-2.0
/*
 * The shim for GPIO chips: /dev/gpiochipN. It registers a dummy chip and overrides that chip's
 * cdev, since libgpiod accepts only nodes on the gpio bus, which is private to gpiolib.
 */
#include <linux/gpio/driver.h>
#include <linux/slab.h>

#include "../sysfs/shim.h"

/* A chip must have a line. Refuse it, so that the guest's drivers and sysfs cannot take it. */
static int devfile_gpio_request(struct gpio_chip *chip, unsigned int offset)
{
	return -ENODEV;
}

static void devfile_gpio_remove(struct devfile_identity *identity)
{
	gpiochip_remove(identity->data);
	kfree(identity->data);
}

static int devfile_gpio_add(struct devfile_identity *identity)
{
	struct gpio_chip *chip = kzalloc(sizeof(*chip), GFP_KERNEL);
	int err;

	if (!chip)
		return -ENOMEM;
	chip->label = KBUILD_MODNAME;
	chip->owner = THIS_MODULE;
	chip->parent = identity->parent ?: identity->entry;
	chip->request = devfile_gpio_request;
	chip->base = -1;
	chip->ngpio = 1;
	err = gpiochip_add_data(chip, NULL);
	if (err) {
		kfree(chip);
		return err;
	}
	identity->data = chip;
	identity->dev = devfile_gpio_device(chip);
	err = devfile_identity_override(identity, identity->dev->devt, THIS_MODULE);
	if (err)
		devfile_gpio_remove(identity);
	return err;
}

static struct devfile_shim devfile_gpio_shim = {
	.name = "gpio",
	.add = devfile_gpio_add,
	.remove = devfile_gpio_remove,
};
module_driver(devfile_gpio_shim, devfile_shim_register, devfile_shim_unregister);

MODULE_ALIAS_DEVFILE_SHIM("gpio");
MODULE_DESCRIPTION("virtio-devfile shim for GPIO chips");
MODULE_LICENSE("GPL");
