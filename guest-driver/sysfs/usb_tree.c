// SPDX-License-Identifier: GPL-2.0
/*
 * Arranges USB stubs as the real devices are arranged. Each real root hub that has forwarded
 * devices becomes a bus of the guest's, on which a device has the same ports as on the real one:
 *
 *	devfile_usb.N/usb101/101-2/101-2.4/101-2.4:1.0
 *
 * So the names do not depend on the order of arrival, and neither do udev's by-path links.
 */
#include <linux/idr.h>
#include <linux/jhash.h>
#include <linux/slab.h>
#include <linux/usb.h>

#include "stub_device.h"
#include "usb.h"

#define DEVFILE_USB_MAX_CONTROLLER	9999999	/* large, so that hashes seldom collide */
#define DEVFILE_USB_ROOT_ADDRESS	1
/* Hubs try high addresses first, so that devices mostly get the ones that they really have. */
#define DEVFILE_USB_HUB_ADDRESS		100

/**
 * struct devfile_usb_bus - a controller, and the numbers of its bus
 * @origin: the virtio device that its devices come from
 * @key: the back end's number for the real root hub
 * @speed: of the root hub, in kbit/s
 * @controller_number: from devfile_usb_controllers
 * @number: from devfile_usb_buses
 * @addresses: of the hubs and devices on the bus
 * @controller: the controller's stub
 */
struct devfile_usb_bus {
	const struct devfile_device *origin;
	u32 key;
	u32 speed;
	int controller_number;
	int number;
	struct ida addresses;
	struct device *controller;
};

/**
 * struct devfile_usb - a hub or a device
 * @link: in devfile_usb_all
 * @users: how many nodes, hubs and devices are directly below it
 * @bus: belongs to the root hub
 * @hub: NULL for a root hub
 * @port: of @hub
 * @is_hub: it is there only to lead to devices
 * @key: the back end's key for a device
 * @place: its numbers
 * @dev: its stub
 * @interfaces: in no order; those without @interfaces.dev are vacant
 * @interfaces.dev: the interface's stub
 * @interfaces.users: how many nodes are below it
 * @interfaces.hash: of the record that it was made from
 * @interfaces.number: bInterfaceNumber
 */
struct devfile_usb {
	struct list_head link;
	unsigned int users;
	struct devfile_usb_bus *bus;
	struct devfile_usb *hub;
	u8 port;
	bool is_hub;
	u64 key;
	struct devfile_usb_place place;
	struct device *dev;
	struct devfile_usb_interface {
		struct device *dev;
		unsigned int users;
		u32 hash;
		u8 number;
	} interfaces[USB_MAXINTERFACES];
};

/**
 * struct devfile_usb_route - where the back end says that a device is
 * @controller: its number for the root hub
 * @speed: of the root hub, in kbit/s
 * @bus: the real bus's number
 * @address: the real device's number
 * @depth: how many @ports there are; at least 1
 * @ports: lead from the root hub to the device; none is 0
 */
struct devfile_usb_route {
	u32 controller;
	u32 speed;
	u8 bus;
	u8 address;
	unsigned int depth;
	const u8 *ports;
};

/* Protects everything in this file. */
static DEFINE_MUTEX(devfile_usb_lock);
static LIST_HEAD(devfile_usb_all);
static DEFINE_IDA(devfile_usb_controllers);
static DEFINE_IDA(devfile_usb_buses);

static struct devfile_usb_route devfile_usb_route(const struct devfile_node *node)
{
	const struct virtio_devfile_identity_usb_device *usb = node->records.hardware;
	const struct virtio_devfile_identity_usb_details *details;
	static const u8 first_port = 1;
	size_t offset = 0;

	details = devfile_records_find(&node->records, VIRTIO_DEVFILE_IDENTITY_USB_DETAILS, &offset,
				       NULL);
	if (details && details->ports[0])
		return (struct devfile_usb_route) {
			.controller = le32_to_cpu(details->controller),
			.speed = le32_to_cpu(details->root_speed),
			.bus = details->bus,
			.address = details->address,
			.depth = strnlen(details->ports, sizeof(details->ports)),
			.ports = details->ports,
		};
	/* A device whose ports are unknown gets a bus of its own, named after its place. */
	return (struct devfile_usb_route) {
		.controller = devfile_identity_number(&node->identity,
						      VIRTIO_DEVFILE_IDENTITY_PLACE, 10, U32_MAX),
		.speed = max(le32_to_cpu(usb->speed), 480000U),
		.depth = 1,
		.ports = &first_port,
	};
}

/* Takes @wanted if it is free, else the next free number, else any from @first to @last. */
static int devfile_usb_number(struct ida *ida, int wanted, int first, int last)
{
	int number = ida_alloc_range(ida, clamp(wanted, first, last), last, GFP_KERNEL);

	return number == -ENOSPC ? ida_alloc_range(ida, first, last, GFP_KERNEL) : number;
}

static void devfile_usb_bus_free(struct devfile_usb_bus *bus)
{
	devfile_stub_remove(bus->controller);
	if (bus->number > 0)
		ida_free(&devfile_usb_buses, bus->number);
	if (bus->controller_number > 0)
		ida_free(&devfile_usb_controllers, bus->controller_number);
	kfree(bus);
}

static struct devfile_usb_bus *devfile_usb_bus_create(const struct devfile_node *node,
						      const struct devfile_usb_route *route)
{
	struct devfile_usb_bus *bus = kzalloc(sizeof(*bus), GFP_KERNEL);
	struct device *controller;
	int err;

	if (!bus)
		return ERR_PTR(-ENOMEM);
	bus->origin = node->dev;
	bus->key = route->controller;
	bus->speed = route->speed;
	ida_init(&bus->addresses);
	bus->controller_number = devfile_place_number(&devfile_usb_controllers, node, bus->key,
						      DEVFILE_USB_MAX_CONTROLLER);
	bus->number = devfile_usb_number(&devfile_usb_buses, DEVFILE_USB_FIRST_BUS + route->bus,
					 DEVFILE_USB_FIRST_BUS, DEVFILE_USB_LAST_BUS);
	err = min(bus->controller_number, bus->number);
	controller = err < 0 ? ERR_PTR(err) :
			       devfile_add_usb_controller(node, bus->controller_number);
	if (IS_ERR(controller)) {
		devfile_usb_bus_free(bus);
		return ERR_CAST(controller);
	}
	bus->controller = controller;
	return bus;
}

/* Drops a use of @usb. Once it has none, removes it, and drops its use of its hub. */
static void devfile_usb_put(struct devfile_usb *usb)
{
	while (usb && !--usb->users) {
		struct devfile_usb *hub = usb->hub;
		unsigned int i;

		for (i = 0; i < ARRAY_SIZE(usb->interfaces); i++)
			devfile_stub_remove(usb->interfaces[i].dev);
		devfile_stub_remove(usb->dev);
		if (usb->place.address > 0)
			ida_free(&usb->bus->addresses, usb->place.address);
		if (!hub)
			devfile_usb_bus_free(usb->bus);
		list_del(&usb->link);
		kfree(usb);
		usb = hub;
	}
}

static int devfile_usb_add_stubs(struct devfile_usb *usb, const struct devfile_records *records)
{
	struct device *dev, *up = usb->hub ? usb->hub->dev : usb->bus->controller;

	if (records)
		dev = devfile_usb_add_device(up, &usb->place, records);
	else
		dev = devfile_usb_add_hub(up, &usb->place, usb->bus->speed);
	if (IS_ERR(dev))
		return PTR_ERR(dev);
	usb->dev = dev;
	if (records)
		return 0;
	dev = devfile_usb_add_hub_interface(usb->dev, &usb->place, usb->bus->speed);
	if (IS_ERR(dev))
		return PTR_ERR(dev);
	usb->interfaces[0].dev = dev;
	return 0;
}

/*
 * Creates the device of @records, or a hub if that is NULL. It takes over the caller's use of @hub
 * or, for a root hub, @bus itself, and drops that on failure.
 */
static struct devfile_usb *devfile_usb_create(struct devfile_usb_bus *bus, struct devfile_usb *hub,
					      u8 port, int address,
					      const struct devfile_records *records)
{
	struct devfile_usb *usb = kzalloc(sizeof(*usb), GFP_KERNEL);
	bool is_behind_a_hub = hub && hub->hub;
	int err;

	if (!usb) {
		if (!hub)
			devfile_usb_bus_free(bus);
		devfile_usb_put(hub);
		return ERR_PTR(-ENOMEM);
	}
	list_add_tail(&usb->link, &devfile_usb_all);
	usb->users = 1;
	usb->bus = bus;
	usb->hub = hub;
	usb->port = port;
	usb->is_hub = !records;
	usb->place.bus = bus->number;
	usb->place.address = devfile_usb_number(&bus->addresses, address, DEVFILE_USB_ROOT_ADDRESS,
						DEVFILE_USB_ADDRESSES - 1);
	scnprintf(usb->place.path, sizeof(usb->place.path), "%s%s%u",
		  is_behind_a_hub ? hub->place.path : "", is_behind_a_hub ? "." : "", port);
	err = usb->place.address < 0 ? usb->place.address : devfile_usb_add_stubs(usb, records);
	if (err) {
		devfile_usb_put(usb);
		return ERR_PTR(err);
	}
	return usb;
}

static struct devfile_usb *devfile_usb_at(const struct devfile_usb *hub, u8 port)
{
	struct devfile_usb *usb;

	list_for_each_entry(usb, &devfile_usb_all, link)
		if (usb->hub == hub && usb->port == port)
			return usb;
	return NULL;
}

/*
 * Finds the last hub that exists on a route, and how many of the route's ports lead to it. Returns
 * NULL if the route is blocked, as it is by an unplugged device that waits to be reattached. The
 * new device then gets another bus.
 */
static struct devfile_usb *devfile_usb_follow(struct devfile_usb *hub,
					      const struct devfile_usb_route *route,
					      unsigned int *depth)
{
	struct devfile_usb *next;

	for (*depth = 0; (next = devfile_usb_at(hub, route->ports[*depth])); hub = next)
		if (!next->is_hub || ++*depth == route->depth)
			return NULL;
	return hub;
}

/* As devfile_usb_follow(), on any bus that fits or on a new one. Takes a use of the hub. */
static struct devfile_usb *devfile_usb_get_hub(const struct devfile_node *node,
					       const struct devfile_usb_route *route,
					       unsigned int *depth)
{
	struct devfile_usb *root, *hub;
	struct devfile_usb_bus *bus;

	list_for_each_entry(root, &devfile_usb_all, link) {
		if (root->hub || root->bus->origin != node->dev ||
		    root->bus->key != route->controller)
			continue;
		hub = devfile_usb_follow(root, route, depth);
		if (hub) {
			hub->users++;
			return hub;
		}
	}
	*depth = 0;
	bus = devfile_usb_bus_create(node, route);
	if (IS_ERR(bus))
		return ERR_CAST(bus);
	return devfile_usb_create(bus, NULL, 0, DEVFILE_USB_ROOT_ADDRESS, NULL);
}

/* Finds or creates the node's device, and takes a use of it. */
static struct devfile_usb *devfile_usb_get(const struct devfile_node *node)
{
	const struct virtio_devfile_identity_parent *record = node->records.hardware;
	struct devfile_usb_route route = devfile_usb_route(node);
	u64 key = le64_to_cpu(record->key);
	struct devfile_usb *usb;
	unsigned int depth;

	list_for_each_entry(usb, &devfile_usb_all, link) {
		if (!usb->is_hub && usb->bus->origin == node->dev && usb->key == key) {
			usb->users++;
			return usb;
		}
	}
	usb = devfile_usb_get_hub(node, &route, &depth);
	for (; !IS_ERR(usb) && depth < route.depth - 1; depth++)
		usb = devfile_usb_create(usb->bus, usb, route.ports[depth], DEVFILE_USB_HUB_ADDRESS,
					 NULL);
	if (!IS_ERR(usb))
		usb = devfile_usb_create(usb->bus, usb, route.ports[depth], route.address,
					 &node->records);
	if (!IS_ERR(usb))
		usb->key = key;
	return usb;
}

/*
 * Makes sure that @usb has the interface of @record. A device's first node may be described before
 * the other interfaces have drivers, so an interface without nodes is replaced if it has changed.
 */
static struct devfile_usb_interface *
devfile_usb_update_interface(struct devfile_usb *usb, const struct devfile_node *node,
			     const struct virtio_devfile_identity_usb_interface *record)
{
	struct devfile_usb_interface *interface = NULL;
	u32 hash = jhash(record, sizeof(*record), 0);
	struct device *dev;
	unsigned int i;

	for (i = 0; i < ARRAY_SIZE(usb->interfaces); i++) {
		struct devfile_usb_interface *slot = &usb->interfaces[i];

		if (slot->dev ? slot->number == record->number : !interface)
			interface = slot;
	}
	if (!interface)
		return ERR_PTR(-ENOSPC);
	if (interface->dev && (interface->users || interface->hash == hash))
		return interface;

	devfile_stub_remove(interface->dev);
	interface->dev = NULL;
	dev = devfile_usb_add_interface(usb->dev, &usb->place, node->records.hardware, record);
	if (IS_ERR(dev))
		return ERR_CAST(dev);
	*interface = (struct devfile_usb_interface) {
		.dev = dev, .hash = hash, .number = record->number
	};
	return interface;
}

/* Returns the stub of the node's interface, or of its device if it has no interface. */
struct device *devfile_usb_attach(const struct devfile_node *node)
{
	struct devfile_usb_interface *own = NULL;
	struct devfile_usb *usb;
	const void *sibling;
	size_t offset = 0;

	guard(mutex)(&devfile_usb_lock);
	usb = devfile_usb_get(node);
	if (IS_ERR(usb))
		return ERR_CAST(usb);
	if (node->records.interface) {
		own = devfile_usb_update_interface(usb, node, node->records.interface);
		if (IS_ERR(own)) {
			devfile_usb_put(usb);
			return ERR_CAST(own);
		}
		own->users++;
	}
	/* The node works without the other interfaces, so their errors are ignored. */
	while ((sibling = devfile_records_find(&node->records, VIRTIO_DEVFILE_IDENTITY_USB_SIBLING,
					       &offset, NULL)))
		devfile_usb_update_interface(usb, node, sibling);
	return own ? own->dev : usb->dev;
}

/* Undoes the devfile_usb_attach() that has returned @parent. */
void devfile_usb_detach(struct device *parent)
{
	struct devfile_usb *usb;
	unsigned int i;

	guard(mutex)(&devfile_usb_lock);
	list_for_each_entry(usb, &devfile_usb_all, link) {
		if (usb->is_hub || (usb->dev != parent && usb->dev != parent->parent))
			continue;
		for (i = 0; i < ARRAY_SIZE(usb->interfaces); i++)
			if (usb->interfaces[i].dev == parent)
				usb->interfaces[i].users--;
		devfile_usb_put(usb);
		return;
	}
}
