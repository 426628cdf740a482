// SPDX-License-Identifier: GPL-2.0
/*
 * The shim for terminals and serial ports: /dev/ttyUSBn, ttyACMn or ttyDFn. The tty core lists
 * the nodes, but the shim overrides its cdev, since the line discipline runs on the device's
 * machine.
 */
#include <linux/idr.h>
#include <linux/pci.h>
#include <linux/tty.h>
#include <linux/usb.h>
#include <linux/usb/hcd.h>

#include "../sysfs/shim.h"
#include "tty_sysfs.h"

#define DEVFILE_TTY_LINES	1000

/*
 * The guest's USB drivers count their ports from 0, to 511 at most, and fail if a name is taken.
 * So once the guest has USB, forwarded ports are numbered above that range.
 */
static unsigned int usb_first = 512;
module_param(usb_first, uint, 0444);
MODULE_PARM_DESC(usb_first, "The first ttyUSB and ttyACM number, in a guest that has USB");

static bool devfile_tty_guest_has_usb;

/* A port keeps the real node's prefix if that is one of these. The last family takes all others. */
static struct devfile_tty_family {
	const char *prefix;
	bool usb;
	struct tty_driver *driver;
	struct cdev *cdev;
	struct ida lines;
} devfile_tty_families[] = { { "ttyUSB", true }, { "ttyACM", true }, { "ttyDF", false } };

static struct devfile_tty_family *devfile_tty_family(const struct devfile_identity *identity)
{
	struct devfile_tty_family *family = devfile_tty_families;

	while (family->usb && !str_has_prefix(identity->source, family->prefix))
		family++;
	return family;
}

static unsigned int devfile_tty_first_line(const struct devfile_tty_family *family)
{
	return family->usb && READ_ONCE(devfile_tty_guest_has_usb) ? usb_first : 0;
}

static int devfile_tty_add(struct devfile_identity *identity)
{
	struct devfile_tty_family *family = devfile_tty_family(identity);
	struct device *port;
	int err, line;

	line = ida_alloc_range(&family->lines, devfile_tty_first_line(family),
			       DEVFILE_TTY_LINES - 1, GFP_KERNEL);
	if (line < 0)
		return line;
	err = devfile_identity_route(identity, MKDEV(family->driver->major, line));
	if (err)
		goto err_line;
	port = family == devfile_tty_families ? devfile_usb_serial_port_add(identity, line) : NULL;
	err = PTR_ERR_OR_ZERO(port);
	if (err)
		goto err_line;
	identity->dev = tty_register_device(family->driver, line, port ?: identity->parent);
	err = PTR_ERR_OR_ZERO(identity->dev);
	if (err)
		goto err_port;
	identity->data = port;
	return 0;

err_port:
	devfile_usb_serial_port_remove(port);
err_line:
	ida_free(&family->lines, line);
	return err;
}

static void devfile_tty_remove(struct devfile_identity *identity)
{
	struct devfile_tty_family *family = devfile_tty_family(identity);
	unsigned int line = MINOR(identity->dev->devt);

	tty_unregister_device(family->driver, line);
	devfile_usb_serial_port_remove(identity->data);
	ida_free(&family->lines, line);
}

static struct devfile_shim devfile_tty_shim = {
	.name = "tty",
	.add = devfile_tty_add,
	.remove = devfile_tty_remove,
};

static bool devfile_tty_in_the_way(const struct devfile_identity *identity)
{
	return MINOR(identity->dev->devt) < devfile_tty_first_line(devfile_tty_family(identity));
}

/* USB announces a bus before it probes any device on it, so there is time to renumber our ports. */
static int devfile_tty_usb_changed(struct notifier_block *block, unsigned long action, void *bus)
{
	if (action == USB_BUS_ADD) {
		WRITE_ONCE(devfile_tty_guest_has_usb, true);
		devfile_shim_add_again(&devfile_tty_shim, devfile_tty_in_the_way);
	}
	return NOTIFY_OK;
}

static struct notifier_block devfile_tty_usb_notifier = {
	.notifier_call = devfile_tty_usb_changed,
};

static void __init devfile_tty_watch_usb(void)
{
	struct pci_dev *pci = NULL;

	usb_register_notify(&devfile_tty_usb_notifier);
	scoped_guard(mutex, &usb_bus_idr_lock)
		if (!idr_is_empty(&usb_bus_idr))
			WRITE_ONCE(devfile_tty_guest_has_usb, true);
	/*
	 * Look for controllers too. At boot their driver may load later, which would rename our
	 * ports.
	 */
	for_each_pci_dev(pci)
		if (pci->class >> 8 == PCI_CLASS_SERIAL_USB)
			WRITE_ONCE(devfile_tty_guest_has_usb, true);
}

/* Refuses an open that does not go through the cdev, such as tty_kopen_exclusive(). */
static struct tty_struct *devfile_tty_lookup(struct tty_driver *driver, struct file *file, int line)
{
	return ERR_PTR(-ENODEV);
}

static const struct tty_operations devfile_tty_ops = {
	.lookup = devfile_tty_lookup,
};

static int __init devfile_tty_family_init(struct devfile_tty_family *family)
{
	struct tty_driver *driver;
	int err;

	driver = tty_alloc_driver(DEVFILE_TTY_LINES, TTY_DRIVER_DYNAMIC_ALLOC |
				  TTY_DRIVER_DYNAMIC_DEV | DEVFILE_TTY_NO_PORTS);
	if (IS_ERR(driver))
		return PTR_ERR(driver);
	driver->driver_name = KBUILD_MODNAME;
	driver->name = family->prefix;
	driver->type = TTY_DRIVER_TYPE_SERIAL;
	driver->subtype = SERIAL_TYPE_NORMAL;
	tty_set_operations(driver, &devfile_tty_ops);
	family->driver = driver;
	ida_init(&family->lines);

	err = tty_register_driver(driver);
	if (err)
		goto err_put;
	family->cdev = devfile_cdev_add(MKDEV(driver->major, 0), DEVFILE_TTY_LINES, THIS_MODULE);
	err = PTR_ERR_OR_ZERO(family->cdev);
	if (err)
		goto err_unregister;
	return 0;

err_unregister:
	tty_unregister_driver(driver);
err_put:
	tty_driver_kref_put(driver);
	return err;
}

static void devfile_tty_undo_init(unsigned int families)
{
	while (families--) {
		cdev_del(devfile_tty_families[families].cdev);
		tty_unregister_driver(devfile_tty_families[families].driver);
		tty_driver_kref_put(devfile_tty_families[families].driver);
	}
	if (IS_ENABLED(CONFIG_USB))
		usb_unregister_notify(&devfile_tty_usb_notifier);
	devfile_tty_sysfs_exit();
}

static int __init devfile_tty_init(void)
{
	int err = devfile_tty_sysfs_init();
	unsigned int i;

	if (err)
		return err;
	if (IS_ENABLED(CONFIG_USB))
		devfile_tty_watch_usb();
	for (i = 0; i < ARRAY_SIZE(devfile_tty_families); i++) {
		err = devfile_tty_family_init(&devfile_tty_families[i]);
		if (err)
			break;
	}
	err = err ?: devfile_shim_register(&devfile_tty_shim);
	if (err)
		devfile_tty_undo_init(i);
	return err;
}

static void __exit devfile_tty_exit(void)
{
	devfile_shim_unregister(&devfile_tty_shim);
	devfile_tty_undo_init(ARRAY_SIZE(devfile_tty_families));
}

module_init(devfile_tty_init);
module_exit(devfile_tty_exit);
MODULE_ALIAS_DEVFILE_SHIM("tty");
MODULE_DESCRIPTION("virtio-devfile shim for terminals and serial ports");
MODULE_LICENSE("GPL");
