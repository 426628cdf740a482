// SPDX-License-Identifier: GPL-2.0
/* The usb-serial port that stands between a ttyUSB node and its USB interface in sysfs. */
#include "../sysfs/stub_device.h"
#include "tty_sysfs.h"

static IF_HAS(CONST_CLASS, const) struct class devfile_tty_port_class = { .name = "usb-serial" };
static struct devfile_stub_bus devfile_tty_port_bus = {
	.name = "usb-serial",
	.module = "usbserial",
};

/*
 * Adds the port, whose port_number udev puts in the by-id link. Returns NULL if the node has no
 * parent.
 */
struct device *devfile_usb_serial_port_add(struct devfile_identity *identity, int line)
{
	char text[VIRTIO_DEVFILE_IDENTITY_DRIVER_SIZE];
	struct devfile_stub *port;

	if (!identity->parent)
		return NULL;
	port = devfile_stub_alloc(&devfile_tty_port_class, NULL, identity->parent, "ttyUSB%d",
				  line);
	if (!port)
		return ERR_PTR(-ENOMEM);
	devfile_stub_list_on(port, &devfile_tty_port_bus);
	devfile_stub_file(port, "port_number", "%u",
			  devfile_identity_number(identity, "device/port_number", 10, U8_MAX));
	devfile_identity_variable(identity, "device/uevent", "DRIVER=", text, sizeof(text));
	return devfile_stub_add(port, text);
}

void devfile_usb_serial_port_remove(struct device *port)
{
	devfile_stub_remove(port);
}

int devfile_tty_sysfs_init(void)
{
	int err = class_register(&devfile_tty_port_class);

	if (err)
		return err;
	err = devfile_stub_bus_register(&devfile_tty_port_bus);
	if (err)
		class_unregister(&devfile_tty_port_class);
	return err;
}

void devfile_tty_sysfs_exit(void)
{
	devfile_stub_bus_unregister(&devfile_tty_port_bus);
	class_unregister(&devfile_tty_port_class);
}
