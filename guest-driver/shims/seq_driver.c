// SPDX-License-Identifier: GPL-2.0
/*
 * The sequencer's driver for forwarded MIDI nodes. It asks the real card for a node's subdevices,
 * and makes the clients and ports that Linux makes for a local card: those of snd-seq-midi, or for
 * a virtual node those of snd-seq-virmidi.
 *
 * snd-seq-midi itself would need a rawmidi device in the guest. It could not name the ports of a
 * virtual node, and would drop a burst of output that exceeds one page.
 */
#include <linux/ctype.h>
#include <linux/delay.h>
#include <linux/module.h>

#include "../fops/kernel_io.h"
#include "seq.h"
#include "sound_thread.h"

/* A client's port numbers are divided among the card's MIDI nodes. */
#define DEVFILE_SEQ_MAX_PORTS		(256 / SNDRV_RAWMIDI_DEVICES)
/* The id that snd_virmidi_new() gives a node. */
#define DEVFILE_SEQ_VIRTUAL_ID		"VirMidi"
/* How long probing waits for the ports, which delays the card's later nodes. */
#define DEVFILE_SEQ_PROBE_GRACE		(5 * HZ)
#define DEVFILE_SEQ_RETRY_MS		2000

#define DEVFILE_SEQ_CAP_READ \
	(SNDRV_SEQ_PORT_CAP_READ | SNDRV_SEQ_PORT_CAP_SYNC_READ | SNDRV_SEQ_PORT_CAP_SUBS_READ)
#define DEVFILE_SEQ_CAP_WRITE \
	(SNDRV_SEQ_PORT_CAP_WRITE | SNDRV_SEQ_PORT_CAP_SYNC_WRITE | SNDRV_SEQ_PORT_CAP_SUBS_WRITE)

/**
 * struct devfile_seq_client - a client, which the nodes of a card may share
 * @link: in the list of all clients
 * @card: its card
 * @index: its place among the card's clients
 * @number: its address
 * @users: how many nodes have ports in it
 *
 * devfile_seq_clients_lock protects @link and @users.
 */
struct devfile_seq_client {
	struct list_head link;
	struct snd_card *card;
	int index;
	int number;
	unsigned int users;
};

/**
 * struct devfile_seq_node - the ports of one MIDI node
 * @seq: the device that offers the node
 * @scanner: the thread that makes the ports; until it is stopped, only it uses the fields below
 * @scanned: completed when the ports are there, or are not worth waiting for
 * @card_info: the real card's description
 * @info: the description of the real subdevice that was asked for last
 * @counts: the number of subdevices in each direction
 * @client: has the ports, or NULL
 * @nr_ports: how many of @ports exist
 * @ports: by subdevice
 */
struct devfile_seq_node {
	struct snd_seq_device *seq;
	struct task_struct *scanner;
	struct completion scanned;
	struct snd_ctl_card_info card_info;
	struct snd_rawmidi_info info;
	unsigned int counts[2];
	struct devfile_seq_client *client;
	unsigned int nr_ports;
	struct devfile_seq_port *ports[DEVFILE_SEQ_MAX_PORTS];
};

static DEFINE_MUTEX(devfile_seq_clients_lock);
static LIST_HEAD(devfile_seq_clients);

static struct devfile_seq_client *devfile_seq_client_get(struct snd_card *card, int index,
							 const char *name)
{
	struct devfile_seq_client *client;
	int number;

	guard(mutex)(&devfile_seq_clients_lock);
	list_for_each_entry(client, &devfile_seq_clients, link) {
		if (client->card == card && client->index == index) {
			client->users++;
			return client;
		}
	}
	client = kmalloc(sizeof(*client), GFP_KERNEL);
	if (!client)
		return ERR_PTR(-ENOMEM);
	number = snd_seq_create_kernel_client(card, index, "%s", name);
	if (number < 0) {
		kfree(client);
		return ERR_PTR(number);
	}
	*client = (struct devfile_seq_client) {
		.card = card, .index = index, .number = number, .users = 1
	};
	list_add(&client->link, &devfile_seq_clients);
	return client;
}

static void devfile_seq_client_put(struct devfile_seq_client *client)
{
	guard(mutex)(&devfile_seq_clients_lock);
	if (--client->users)
		return;
	list_del(&client->link);
	snd_seq_delete_kernel_client(client->number);
	kfree(client);
}

/* Names come from the back end, and /proc/asound shows them: keep each to one line. */
static void devfile_seq_sanitize(u8 *text, size_t size)
{
	text[size - 1] = '\0';
	for (; *text; text++)
		if (iscntrl(*text) && isascii(*text))
			*text = '_';
}

static int devfile_seq_ask(struct devfile_seq_node *node, struct file *control, int direction,
			   unsigned int subdevice)
{
	struct snd_rawmidi_info *info = &node->info;
	int err;

	*info = (struct snd_rawmidi_info) {
		.device = node->seq->device, .subdevice = subdevice, .stream = direction
	};
	err = devfile_kernel_ioctl(control, SNDRV_CTL_IOCTL_RAWMIDI_INFO, info);
	devfile_seq_sanitize(info->id, sizeof(info->id));
	devfile_seq_sanitize(info->name, sizeof(info->name));
	devfile_seq_sanitize(info->subname, sizeof(info->subname));
	return min(err, 0);
}

/* A direction without subdevices gives ENOENT. */
static int devfile_seq_count(struct devfile_seq_node *node, struct file *control)
{
	int direction, err;

	for (direction = 0; direction < ARRAY_SIZE(node->counts); direction++) {
		err = devfile_seq_ask(node, control, direction, 0);
		if (err && err != -ENOENT)
			return err;
		node->counts[direction] = err ? 0 : node->info.subdevices_count;
	}
	return 0;
}

static unsigned int devfile_seq_wanted_ports(const struct devfile_seq_node *node)
{
	return min_t(unsigned int, max(node->counts[0], node->counts[1]), DEVFILE_SEQ_MAX_PORTS);
}

/* Modelled on snd_seq_midisynth_probe(). @node->info describes the subdevice. */
static void devfile_seq_describe(const struct devfile_seq_node *node, unsigned int subdevice,
				 struct devfile_seq_port *port)
{
	const struct snd_rawmidi_info *real = &node->info;
	struct snd_seq_port_info *info = &port->info;
	int direction, len;

	info->addr.port = node->seq->device * DEVFILE_SEQ_MAX_PORTS + subdevice;
	info->type |= SNDRV_SEQ_PORT_TYPE_HARDWARE;
	if (real->name[0])
		len = scnprintf(info->name, sizeof(info->name), "%s", real->name);
	else
		len = scnprintf(info->name, sizeof(info->name), "MIDI %d-%d",
				node->seq->card->number, node->seq->device);
	if (real->subname[0])
		strscpy(info->name, real->subname);
	else if (devfile_seq_wanted_ports(node) > 1)
		scnprintf(info->name + len, sizeof(info->name) - len, "-%u", subdevice);

	if (real->flags & SNDRV_RAWMIDI_INFO_OUTPUT &&
	    subdevice < node->counts[SNDRV_RAWMIDI_STREAM_OUTPUT])
		info->capability |= DEVFILE_SEQ_CAP_WRITE;
	if (real->flags & SNDRV_RAWMIDI_INFO_INPUT &&
	    subdevice < node->counts[SNDRV_RAWMIDI_STREAM_INPUT])
		info->capability |= DEVFILE_SEQ_CAP_READ;
	if (real->flags & SNDRV_RAWMIDI_INFO_DUPLEX &&
	    info->capability == (DEVFILE_SEQ_CAP_READ | DEVFILE_SEQ_CAP_WRITE))
		info->capability |= SNDRV_SEQ_PORT_CAP_DUPLEX;
	for (direction = 0; direction < ARRAY_SIZE(port->streams); direction++)
		port->streams[direction].subdevice = node->counts[direction] > 1 ? subdevice : -1;
}

/* Modelled on snd_virmidi_dev_attach_seq(). Such a node's subdevices all carry the same data. */
static void devfile_seq_describe_virtual(const struct devfile_seq_node *node,
					 struct devfile_seq_port *port)
{
	struct snd_seq_port_info *info = &port->info;

	info->type |= SNDRV_SEQ_PORT_TYPE_SOFTWARE;
	scnprintf(info->name, sizeof(info->name), "VirMIDI %d-%d", node->seq->card->number,
		  node->seq->device);
	info->capability = DEVFILE_SEQ_CAP_READ | DEVFILE_SEQ_CAP_WRITE | SNDRV_SEQ_PORT_CAP_DUPLEX;
	port->streams[SNDRV_RAWMIDI_STREAM_OUTPUT].subdevice = -1;
	port->streams[SNDRV_RAWMIDI_STREAM_INPUT].subdevice = -1;
}

static bool devfile_seq_is_virtual(const struct devfile_seq_node *node)
{
	return !strcmp(node->info.id, DEVFILE_SEQ_VIRTUAL_ID);
}

static int devfile_seq_join_client(struct devfile_seq_node *node)
{
	struct snd_seq_device *seq = node->seq;
	struct devfile_seq_client *client;
	char name[sizeof_field(struct snd_seq_client_info, name)];
	int index = 0;

	if (devfile_seq_is_virtual(node)) {
		index = seq->device;
		scnprintf(name, sizeof(name), "%s %d-%d", node->info.name, seq->card->number,
			  seq->device);
	} else {
		strscpy(name, node->card_info.name[0] ? (char *)node->card_info.name :
							"External MIDI");
	}
	client = devfile_seq_client_get(seq->card, index, name);
	if (IS_ERR(client))
		return PTR_ERR(client);
	node->client = client;
	return 0;
}

/* Adds the next port, whose subdevice @node->info describes. */
static int devfile_seq_add_port(struct devfile_seq_node *node)
{
	struct devfile_seq_port *port;
	int err = node->client ? 0 : devfile_seq_join_client(node);

	if (err)
		return err;
	port = kzalloc(sizeof(*port), GFP_KERNEL);
	if (!port)
		return -ENOMEM;
	port->seq = node->seq;
	port->info.addr.client = node->client->number;
	port->info.type = SNDRV_SEQ_PORT_TYPE_MIDI_GENERIC | SNDRV_SEQ_PORT_TYPE_PORT;
	port->info.midi_channels = 16;
	if (devfile_seq_is_virtual(node))
		devfile_seq_describe_virtual(node, port);
	else
		devfile_seq_describe(node, node->nr_ports, port);
	err = devfile_seq_port_add(port);
	if (err) {
		kfree(port);
		return err;
	}
	node->ports[node->nr_ports++] = port;
	return 0;
}

static int devfile_seq_add_ports(struct devfile_seq_node *node, struct file *control)
{
	int err = devfile_kernel_ioctl(control, SNDRV_CTL_IOCTL_CARD_INFO, &node->card_info);

	if (err < 0)
		return err;
	devfile_seq_sanitize(node->card_info.name, sizeof(node->card_info.name));
	err = devfile_seq_count(node, control);
	while (!err && node->nr_ports < devfile_seq_wanted_ports(node)) {
		int direction = node->nr_ports < node->counts[SNDRV_RAWMIDI_STREAM_OUTPUT] ?
				SNDRV_RAWMIDI_STREAM_OUTPUT : SNDRV_RAWMIDI_STREAM_INPUT;

		err = devfile_seq_ask(node, control, direction, node->nr_ports) ?:
		      devfile_seq_add_port(node);
		if (devfile_seq_is_virtual(node))
			break;
	}
	return err;
}

static void devfile_seq_scan(void *data)
{
	struct devfile_seq_node *node = data;
	struct devfile_seq_args *args = SNDRV_SEQ_DEVICE_ARGPTR(node->seq);
	struct file *control;
	int err;

	for (;;) {
		control = devfile_kernel_open(args->control);
		err = PTR_ERR_OR_ZERO(control);
		/* Under the policy "exclusive", another guest may have the control node now. */
		if (err != -EBUSY || signal_pending(current))
			break;
		complete_all(&node->scanned);
		msleep_interruptible(DEVFILE_SEQ_RETRY_MS);
	}
	if (!err) {
		err = devfile_seq_add_ports(node, control);
		devfile_kernel_close(control);
	}
	if (err && err != -ENODEV && !signal_pending(current))
		dev_warn(&node->seq->dev, "cannot list its ports (%pe): see the daemon's log\n",
			 ERR_PTR(err));
	complete_all(&node->scanned);
}

static int devfile_seq_probe(struct snd_seq_device *seq)
{
	struct devfile_seq_node *node = kzalloc(sizeof(*node), GFP_KERNEL);
	struct task_struct *scanner;

	if (!node)
		return -ENOMEM;
	node->seq = seq;
	init_completion(&node->scanned);
	scanner = devfile_sound_thread_start(devfile_seq_scan, node, "devfile-midi");
	if (IS_ERR(scanner)) {
		kfree(node);
		return PTR_ERR(scanner);
	}
	node->scanner = scanner;
	seq->driver_data = node;
	wait_for_completion_timeout(&node->scanned, DEVFILE_SEQ_PROBE_GRACE);
	return 0;
}

static void devfile_seq_remove(struct snd_seq_device *seq)
{
	struct devfile_seq_node *node = seq->driver_data;
	unsigned int i;

	devfile_sound_thread_stop(node->scanner);
	for (i = 0; i < node->nr_ports; i++) {
		devfile_seq_port_remove(node->ports[i]);
		kfree(node->ports[i]);
	}
	if (node->client)
		devfile_seq_client_put(node->client);
	kfree(node);
}

#if !DEVFILE_HAS_SND_SEQ_DRIVER_PROBE
static int devfile_seq_probe_device(struct device *dev)
{
	return devfile_seq_probe(to_seq_dev(dev));
}

static int devfile_seq_remove_device(struct device *dev)
{
	devfile_seq_remove(to_seq_dev(dev));
	return 0;
}
#endif

static struct snd_seq_driver devfile_seq_driver = {
#if DEVFILE_HAS_SND_SEQ_DRIVER_PROBE
	.probe = devfile_seq_probe,
	.remove = devfile_seq_remove,
#else
	.driver.probe = devfile_seq_probe_device,
	.driver.remove = devfile_seq_remove_device,
#endif
	.driver.name = KBUILD_MODNAME,
	.id = DEVFILE_SEQ_ID,
	.argsize = sizeof(struct devfile_seq_args),
};
module_snd_seq_driver(devfile_seq_driver);

MODULE_ALIAS(DEVFILE_SEQ_ALIAS);
MODULE_DESCRIPTION("virtio-devfile sequencer ports for MIDI nodes");
MODULE_LICENSE("GPL");
