// SPDX-License-Identifier: GPL-2.0
/* Registers ports with the tty core. tty.h describes the shim. */
#include "tty.h"
#include "tty_line.h"
#include "tty_sysfs.h"
#include "usb_minor.h"

/* Ports by device number. Holding the xarray's lock keeps them alive. */
static DEFINE_XARRAY(devfile_ttys);

/* Returns a port for tty_port_put(), or NULL. */
struct devfile_tty *devfile_tty_get(dev_t devt)
{
	struct devfile_tty *port;

	xa_lock(&devfile_ttys);
	port = xa_load(&devfile_ttys, devt);
	if (port)
		tty_port_get(&port->port);
	xa_unlock(&devfile_ttys);
	return port;
}

static void devfile_tty_destruct(struct tty_port *tty_port)
{
	struct devfile_tty *port = container_of(tty_port, struct devfile_tty, port);

	if (port->driver)
		tty_driver_kref_put(port->driver);
	put_device(port->identity->entry);
	kfree(port);
}

static const struct tty_port_operations devfile_tty_port_ops = {
	.shutdown = devfile_tty_leave_local,
	.destruct = devfile_tty_destruct,
};

static struct devfile_tty *devfile_tty_alloc(struct devfile_identity *identity)
{
	struct devfile_tty *port = kzalloc(sizeof(*port), GFP_KERNEL);

	if (!port)
		return NULL;
	tty_port_init(&port->port);
	port->port.ops = &devfile_tty_port_ops;
	get_device(identity->entry);
	port->identity = identity;
	port->family = devfile_tty_family(identity->source);
	devfile_tty_stream_init(&port->stream, &port->port);
	spin_lock_init(&port->spinlock);
	INIT_LIST_HEAD(&port->callers);
	mutex_init(&port->lock);
	INIT_LIST_HEAD(&port->files);
	return port;
}

/*
 * Each port has a driver of its own, since the numbers around it may be those of the guest's
 * usbserial or cdc_acm. The tty core looks a number up in the newest driver that has it.
 */
static int devfile_tty_register_driver(struct devfile_tty *port, unsigned int line)
{
	struct tty_driver *driver;
	int err;

	driver = tty_alloc_driver(1, TTY_DRIVER_DYNAMIC_ALLOC | TTY_DRIVER_DYNAMIC_DEV |
				  TTY_DRIVER_REAL_RAW | DEVFILE_TTY_NO_PORTS);
	if (IS_ERR(driver))
		return PTR_ERR(driver);
	port->driver = driver;
	driver->driver_name = KBUILD_MODNAME;
	driver->name = port->family->prefix;
	driver->name_base = line;
	driver->major = port->family->major;
	driver->minor_start = line;
	driver->type = TTY_DRIVER_TYPE_SERIAL;
	driver->subtype = SERIAL_TYPE_NORMAL;
	driver->init_termios = tty_std_termios;
	tty_set_operations(driver, &devfile_tty_ops);

	/*
	 * Register with no lines, so that the tty core claims no device numbers: they are part of
	 * another's region, and their opens must go to our cdev.
	 */
	driver->num = 0;
	err = tty_register_driver(driver);
	WRITE_ONCE(driver->num, 1);
	return err;
}

static int devfile_tty_add_cdev(struct devfile_tty *port, dev_t devt)
{
	int err;

	port->cdev = cdev_alloc();
	if (!port->cdev)
		return -ENOMEM;
	port->cdev->owner = THIS_MODULE;
	port->cdev->ops = &devfile_tty_open_fops;
	err = cdev_add(port->cdev, devt, 1);
	if (err)
		kobject_put(&port->cdev->kobj);
	return err;
}

static int devfile_tty_add_node(struct devfile_tty *port, unsigned int line)
{
	struct devfile_identity *identity = port->identity;

	if (port->family->major == DEVFILE_USB_SERIAL_MAJOR)
		port->parent = devfile_usb_serial_port_add(identity, line);
	if (IS_ERR(port->parent))
		return PTR_ERR(port->parent);
	identity->dev = tty_register_device(port->driver, 0, port->parent ?: identity->parent);
	if (IS_ERR(identity->dev))
		devfile_usb_serial_port_remove(port->parent);
	return PTR_ERR_OR_ZERO(identity->dev);
}

static int devfile_tty_add(struct devfile_identity *identity)
{
	struct devfile_tty *port = devfile_tty_alloc(identity);
	int err, line;
	dev_t devt;

	if (!port)
		return -ENOMEM;
	line = devfile_tty_line_get(port->family);
	err = min(line, 0);
	if (err)
		goto err_put;
	devt = MKDEV(port->family->major, line);
	err = devfile_tty_register_driver(port, line);
	if (err)
		goto err_line;
	err = xa_insert(&devfile_ttys, devt, port, GFP_KERNEL);
	if (err)
		goto err_driver;
	err = devfile_tty_add_cdev(port, devt);
	if (err)
		goto err_erase;
	err = devfile_tty_add_node(port, line);
	if (err)
		goto err_cdev;
	identity->data = port;
	return 0;

err_cdev:
	cdev_del(port->cdev);
err_erase:
	xa_erase(&devfile_ttys, devt);
err_driver:
	tty_unregister_driver(port->driver);
err_line:
	devfile_tty_line_put(port->family, line);
err_put:
	tty_port_put(&port->port);
	return err;
}

static void devfile_tty_remove(struct devfile_identity *identity)
{
	struct devfile_tty *port = identity->data;
	struct tty_struct *tty = tty_port_tty_get(&port->port);
	dev_t devt = identity->dev->devt;

	/* Other direct files get their errors from the back end. */
	if (tty && (devfile_tty_is_local(port) || READ_ONCE(tty->ctrl.session)))
		tty_hangup(tty);
	tty_kref_put(tty);

	tty_unregister_device(port->driver, 0);
	devfile_usb_serial_port_remove(port->parent);
	cdev_del(port->cdev);
	xa_erase(&devfile_ttys, devt);
	tty_unregister_driver(port->driver);
	devfile_tty_line_put(port->family, MINOR(devt));
	tty_port_put(&port->port);
}

static struct devfile_shim devfile_tty_shim = {
	.name = "tty",
	.add = devfile_tty_add,
	.remove = devfile_tty_remove,
};

static int __init devfile_tty_init(void)
{
	int err = devfile_tty_lines_init();

	if (err)
		return err;
	err = devfile_tty_sysfs_init();
	if (err)
		goto err_lines;
	err = devfile_shim_register(&devfile_tty_shim);
	if (err)
		goto err_sysfs;
	return 0;

err_sysfs:
	devfile_tty_sysfs_exit();
err_lines:
	devfile_tty_lines_exit();
	return err;
}

static void __exit devfile_tty_exit(void)
{
	devfile_shim_unregister(&devfile_tty_shim);
	devfile_tty_sysfs_exit();
	devfile_tty_lines_exit();
}

module_init(devfile_tty_init);
module_exit(devfile_tty_exit);
MODULE_ALIAS_DEVFILE_SHIM("tty");
MODULE_DESCRIPTION("virtio-devfile shim for terminals and serial ports");
MODULE_LICENSE("GPL");
