// SPDX-License-Identifier: GPL-2.0
/* The shim for ALSA. The nodes of one real card share one card in the guest. */
#include <sound/minors.h>

#include "sound.h"

/* The limit on PCM or MIDI device numbers. Static minors have room for only 8. */
#define DEVFILE_SOUND_DEVICES	(IS_ENABLED(CONFIG_SND_DYNAMIC_MINORS) ? SNDRV_OS_MINORS : 8)

/* The parts of a node's name, such as pcmC0D1p. */
struct devfile_sound_name {
	int type;
	unsigned int card;
	unsigned int device;
	char stream;
};

/* A forwarded timer node. It gets no file in /dev; sound_timer.c uses it for the mirrors. */
struct devfile_timer_node {
	struct list_head link;
	struct devfile_identity *identity;
};

static LIST_HEAD(devfile_cards);
static LIST_HEAD(devfile_timer_nodes);

static int devfile_sound_parse(const char *source, struct devfile_sound_name *name)
{
	if (sscanf(source, "controlC%3u", &name->card) == 1)
		name->type = SNDRV_DEVICE_TYPE_CONTROL;
	else if (sscanf(source, "midiC%3uD%3u", &name->card, &name->device) == 2)
		name->type = SNDRV_DEVICE_TYPE_RAWMIDI;
	else if (sscanf(source, "pcmC%3uD%3u%c", &name->card, &name->device, &name->stream) != 3)
		return -EINVAL;
	else if (name->stream == 'p')
		name->type = SNDRV_DEVICE_TYPE_PCM_PLAYBACK;
	else if (name->stream == 'c')
		name->type = SNDRV_DEVICE_TYPE_PCM_CAPTURE;
	else
		return -EINVAL;
	return name->device < DEVFILE_SOUND_DEVICES ? 0 : -EINVAL;
}

static struct devfile_card *devfile_card_get(struct devfile_identity *identity, int remote_number)
{
	struct device *origin = identity->entry->parent, *parent = identity->parent ?: origin;
	struct devfile_timer_node *timer;
	struct devfile_card *dc;
	struct snd_card *card;
	int err;

	list_for_each_entry(dc, &devfile_cards, link) {
		if (dc->origin == origin && dc->remote_number == remote_number &&
		    dc->card->dev == parent) {
			dc->users++;
			return dc;
		}
	}

	err = snd_card_new(parent, -1, NULL, THIS_MODULE, sizeof(*dc), &card);
	if (err)
		return ERR_PTR(err);
	dc = card->private_data;
	*dc = (struct devfile_card) {
		.card = card, .origin = origin, .remote_number = remote_number, .users = 1
	};
	mutex_init(&dc->devices_lock);
	/* Only sysfs and /proc show these: CARD_INFO goes to the real card. */
	devfile_identity_text(identity, "device/id", card->id, sizeof(card->id));
	strscpy(card->driver, "devfile");
	strscpy(card->shortname, card->id);
	snprintf(card->longname, sizeof(card->longname), "%s at %s", card->id, dev_name(origin));
	dev_set_uevent_suppress(devfile_sound_control(card), true);

	err = snd_card_register(card);
	if (!err) {
		dc->control = devfile_cdev_add(devfile_sound_control(card)->devt, 1, THIS_MODULE);
		err = PTR_ERR_OR_ZERO(dc->control);
	}
	if (err) {
		snd_card_free_when_closed(card);
		return ERR_PTR(err);
	}
	devfile_cdev_claim_node(dc->control, "snd/", devfile_sound_control(card));
	list_add(&dc->link, &devfile_cards);
	list_for_each_entry(timer, &devfile_timer_nodes, link)
		if (timer->identity->entry->parent == origin)
			devfile_timers_add(dc, timer->identity);
	return dc;
}

static void devfile_card_put(struct devfile_card *dc)
{
	if (--dc->users)
		return;
	list_del(&dc->link);
	devfile_timers_remove(dc);
	snd_card_disconnect(dc->card);
	cdev_del(dc->control);
	snd_card_free_when_closed(dc->card);
}

/* Sound servers ignore a PCM device that lacks this file. */
static ssize_t pcm_class_show(struct device *dev, struct device_attribute *attr, char *buf)
{
	char text[16];

	devfile_identity_text(dev_get_drvdata(dev), "pcm_class", text, sizeof(text));
	return sysfs_emit(buf, "%s\n", text);
}
static DEVICE_ATTR_RO(pcm_class);

static struct attribute *devfile_pcm_attrs[] = { &dev_attr_pcm_class.attr, NULL };
ATTRIBUTE_GROUPS(devfile_pcm);

static const struct device_type devfile_pcm_type = { .name = "pcm", .groups = devfile_pcm_groups };

/* Reached only in the moment before the cdev is overridden. */
static int devfile_sound_open_early(struct inode *inode, struct file *file)
{
	return -ENODEV;
}

static const struct file_operations devfile_sound_early_fops = {
	.owner = THIS_MODULE,
	.open = devfile_sound_open_early,
};

static int devfile_sound_add_stream(struct devfile_identity *identity, struct snd_card *card,
				    const struct devfile_sound_name *name)
{
	struct device *dev, *twin;
	int err = snd_device_alloc(&dev, card);

	if (err)
		return err;
	if (name->type == SNDRV_DEVICE_TYPE_RAWMIDI) {
		err = dev_set_name(dev, "midiC%dD%u", card->number, name->device);
	} else {
		err = dev_set_name(dev, "pcmC%dD%u%c", card->number, name->device, name->stream);
		dev->type = &devfile_pcm_type;
	}
	if (err)
		goto err_put;
	dev_set_drvdata(dev, identity);
	dev_set_uevent_suppress(dev, true);

	twin = device_find_child_by_name(&card->card_dev, dev_name(dev));
	put_device(twin);
	/* Pass no private data, or is_pcm_file() would take our files for the PCM core's own. */
	err = twin ? -EEXIST : snd_register_device(name->type, card, name->device,
						   &devfile_sound_early_fops, NULL, dev);
	if (err)
		goto err_put;
	err = devfile_identity_override(identity, dev->devt, THIS_MODULE);
	if (err)
		goto err_unregister;
	identity->dev = dev;
	/*
	 * Announce the card again: udev assumes that the control node is a card's last, but here
	 * it came first.
	 */
	if (!dev_get_uevent_suppress(devfile_sound_control(card)))
		kobject_uevent(&card->card_dev.kobj, KOBJ_CHANGE);
	return 0;

err_unregister:
	snd_unregister_device(dev);
err_put:
	put_device(dev);
	return err;
}

static int devfile_sound_add_timer(struct devfile_identity *identity)
{
	struct devfile_timer_node *timer = kmalloc(sizeof(*timer), GFP_KERNEL);
	struct devfile_card *dc;
	int err = timer ? snd_device_alloc(&identity->dev, NULL) : -ENOMEM;

	if (err)
		goto err_free;
	/*
	 * Keep the device out of the sound class, where the guest's own timer node has the name
	 * "timer".
	 */
	identity->dev->class = NULL;
	identity->dev->parent = identity->entry;
	identity->dev->init_name = "timer";
	err = device_add(identity->dev);
	if (err) {
		put_device(identity->dev);
		goto err_free;
	}
	timer->identity = identity;
	identity->data = timer;
	list_add(&timer->link, &devfile_timer_nodes);
	list_for_each_entry(dc, &devfile_cards, link)
		if (dc->origin == identity->entry->parent)
			devfile_timers_add(dc, identity);
	return 0;

err_free:
	kfree(timer);
	return err;
}

/* A node's ioctls refer only to its own card, so the number that came does not matter. */
static s32 devfile_sound_renumber(struct devfile_identity *identity, s32 number, bool to_remote)
{
	struct devfile_card *dc = identity->data;

	return to_remote ? dc->remote_number : dc->card->number;
}

static bool devfile_sound_is_timer(const struct devfile_identity *identity)
{
	return !strcmp(identity->source, "timer");
}

static int devfile_sound_add(struct devfile_identity *identity)
{
	struct devfile_sound_name name = {};
	struct devfile_card *dc;
	int err;

	identity->directory = "snd/";
	if (devfile_sound_is_timer(identity))
		return devfile_sound_add_timer(identity);
	err = devfile_sound_parse(identity->source, &name);
	if (err)
		return err;
	dc = devfile_card_get(identity, name.card);
	if (IS_ERR(dc))
		return PTR_ERR(dc);
	identity->data = dc;
	if (name.type == SNDRV_DEVICE_TYPE_CONTROL) {
		identity->dev = devfile_sound_control(dc->card);
		err = devfile_identity_route(identity, identity->dev->devt);
	} else {
		err = devfile_sound_add_stream(identity, dc->card, &name);
	}
	if (err) {
		devfile_card_put(dc);
		return err;
	}
	devfile_identity_set_renumber(identity, devfile_sound_renumber);
	if (name.type == SNDRV_DEVICE_TYPE_CONTROL)
		dc->control_node = identity;
	else if (name.type == SNDRV_DEVICE_TYPE_RAWMIDI && name.device < ARRAY_SIZE(dc->midi))
		dc->midi[name.device].node = identity;
	devfile_midi_update(dc);
	return 0;
}

static void devfile_sound_remove(struct devfile_identity *identity)
{
	struct devfile_timer_node *timer = identity->data;
	struct devfile_card *dc = identity->data;

	if (devfile_sound_is_timer(identity)) {
		list_del(&timer->link);
		kfree(timer);
		device_unregister(identity->dev);
		return;
	}
	devfile_midi_forget(dc, identity);
	devfile_identity_set_renumber(identity, NULL);
	if (identity->dev == devfile_sound_control(dc->card)) {
		/*
		 * The control device stays for as long as the card does, so remove only its link
		 * to the node.
		 */
		sysfs_remove_link(&identity->dev->kobj, "devfile");
	} else {
		snd_unregister_device(identity->dev);
		put_device(identity->dev);
	}
	devfile_card_put(dc);
}

static struct devfile_shim devfile_sound_shim = {
	.name = "sound",
	.add = devfile_sound_add,
	.remove = devfile_sound_remove,
};
module_driver(devfile_sound_shim, devfile_shim_register, devfile_shim_unregister);

MODULE_ALIAS_DEVFILE_SHIM("sound");
MODULE_DESCRIPTION("virtio-devfile shim for sound cards");
MODULE_LICENSE("GPL");
