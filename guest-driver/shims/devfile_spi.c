// SPDX-License-Identifier: GPL-2.0
/*
 * The shim for SPI devices: /dev/spidevB.C. The guest's spidev makes the node, and the shim
 * overrides its cdev. The guest chooses the bus number B; the chip select C is the real device's.
 */
#include <linux/spi/spi.h>

#include "../sysfs/shim.h"

/*
 * A dummy controller for one real bus. Protected by the core, which runs one add() or remove() at
 * a time.
 */
struct devfile_spi_bus {
	struct list_head link;
	struct spi_controller *controller;
	unsigned int remote_number;
	unsigned int users;
};

static LIST_HEAD(devfile_spi_buses);

static int devfile_spi_transfer(struct spi_controller *controller, struct spi_device *spi,
				struct spi_transfer *transfer)
{
	return -ENODEV;
}

static struct devfile_spi_bus *devfile_spi_bus_get(struct device *parent,
						   unsigned int remote_number)
{
	struct spi_controller *controller;
	struct devfile_spi_bus *bus;
	int err;

	list_for_each_entry(bus, &devfile_spi_buses, link) {
		if (bus->controller->dev.parent == parent && bus->remote_number == remote_number) {
			bus->users++;
			return bus;
		}
	}
	controller = spi_alloc_host(parent, sizeof(*bus));
	if (!controller)
		return ERR_PTR(-ENOMEM);
	controller->num_chipselect = S8_MAX;
	controller->transfer_one = devfile_spi_transfer;
	err = spi_register_controller(controller);
	if (err) {
		spi_controller_put(controller);
		return ERR_PTR(err);
	}
	bus = spi_controller_get_devdata(controller);
	bus->controller = controller;
	bus->remote_number = remote_number;
	bus->users = 1;
	list_add(&bus->link, &devfile_spi_buses);
	return bus;
}

static void devfile_spi_bus_put(struct devfile_spi_bus *bus)
{
	if (--bus->users)
		return;
	list_del(&bus->link);
	spi_unregister_controller(bus->controller);
}

static void devfile_spi_remove(struct devfile_identity *identity)
{
	struct spi_device *spi = identity->data;
	struct devfile_spi_bus *bus = spi_controller_get_devdata(spi->controller);

	put_device(identity->dev);
	spi_unregister_device(spi);
	devfile_spi_bus_put(bus);
}

static int devfile_spi_add(struct devfile_identity *identity)
{
	/*
	 * spidev binds only to the parts that it lists. The name is fixed, so the back end cannot
	 * pick a driver.
	 */
	struct spi_board_info info = { .modalias = "dh2228fv" };
	struct devfile_spi_bus *bus;
	unsigned int remote_number;
	int err;

	if (sscanf(identity->source, "spidev%u.%hu", &remote_number, &info.chip_select) != 2 ||
	    info.chip_select >= S8_MAX)
		return -EINVAL;
	bus = devfile_spi_bus_get(identity->parent ?: identity->entry->parent, remote_number);
	if (IS_ERR(bus))
		return PTR_ERR(bus);
	identity->data = spi_new_device(bus->controller, &info);
	if (!identity->data) {
		devfile_spi_bus_put(bus);
		return -ENODEV;
	}

	identity->dev = device_find_any_child(&((struct spi_device *)identity->data)->dev);
	err = identity->dev ?
	      devfile_identity_override(identity, identity->dev->devt, THIS_MODULE) : -ENODEV;
	if (err)
		devfile_spi_remove(identity);
	return err;
}

static struct devfile_shim devfile_spi_shim = {
	.name = "spi",
	.add = devfile_spi_add,
	.remove = devfile_spi_remove,
	.subsystem = "spidev",
};
module_driver(devfile_spi_shim, devfile_shim_register, devfile_shim_unregister);

MODULE_ALIAS_DEVFILE_SHIM("spi");
MODULE_SOFTDEP("pre: spidev");
MODULE_DESCRIPTION("virtio-devfile shim for SPI devices");
MODULE_LICENSE("GPL");
