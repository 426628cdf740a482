// SPDX-License-Identifier: GPL-2.0
/*
 * An input device's key map. The real device does the mapping, since only its driver sees every
 * scan code, and the daemon undoes a guest's changes. The shim keeps a copy, because the input
 * core asks with interrupts off, and because a guest in the background cannot change the real one.
 */
#include <linux/uaccess.h>

#include "input.h"

/* More than the consumer controls of a HID keyboard, which have the longest maps. */
#define DEVFILE_INPUT_MAX_KEYS	2048

static bool devfile_input_fetch_key(struct devfile_input *in, u16 index,
				    struct input_keymap_entry *entry)
{
	*entry = (struct input_keymap_entry){ .flags = INPUT_KEYMAP_BY_INDEX, .index = index };
	if (devfile_input_ioctl_update(in, EVIOCGKEYCODE_V2, entry) ||
	    entry->len > sizeof(entry->scancode) || entry->keycode > KEY_MAX)
		return false;
	entry->index = index;
	return true;
}

int devfile_input_load_keymap(struct devfile_input *in)
{
	struct devfile_input_key *all, *keys = NULL;
	unsigned int count = 0;

	all = kvcalloc(DEVFILE_INPUT_MAX_KEYS, sizeof(*all), GFP_KERNEL);
	if (!all)
		return -ENOMEM;
	while (count < DEVFILE_INPUT_MAX_KEYS &&
	       devfile_input_fetch_key(in, count, &all[count].entry))
		count++;
	if (count)
		keys = kvmemdup(all, count * sizeof(*all), GFP_KERNEL);
	kvfree(all);
	if (count && !keys)
		return -ENOMEM;

	spin_lock_irq(&in->dev->event_lock);
	in->keys = keys;
	in->nr_keys = count;
	spin_unlock_irq(&in->dev->event_lock);
	return 0;
}

/* Scan codes are little-endian numbers, which may be given with any length. */
static bool devfile_input_same_scancode(const struct input_keymap_entry *a,
					const struct input_keymap_entry *b)
{
	if (a->len > b->len)
		swap(a, b);
	return a->len && !memcmp(a->scancode, b->scancode, a->len) &&
	       !memchr_inv(b->scancode + a->len, 0, b->len - a->len);
}

static struct devfile_input_key *devfile_input_find_key(struct devfile_input *in,
							const struct input_keymap_entry *ke)
{
	unsigned int i;

	lockdep_assert_held(&in->dev->event_lock);
	if (ke->flags & INPUT_KEYMAP_BY_INDEX)
		return ke->index < in->nr_keys ? &in->keys[ke->index] : NULL;
	for (i = 0; i < in->nr_keys && ke->len <= sizeof(ke->scancode); i++)
		if (devfile_input_same_scancode(&in->keys[i].entry, ke))
			return &in->keys[i];
	return NULL;
}

int devfile_input_getkeycode(struct input_dev *dev, struct input_keymap_entry *ke)
{
	struct devfile_input_key *key = devfile_input_find_key(input_get_drvdata(dev), ke);
	u8 flags = ke->flags;

	if (!key)
		return -EINVAL;
	*ke = key->entry;
	ke->flags = flags;
	return 0;
}

static bool devfile_input_maps_to(struct devfile_input *in, unsigned int keycode)
{
	unsigned int i;

	for (i = 0; i < in->nr_keys; i++)
		if (in->keys[i].entry.keycode == keycode)
			return true;
	return false;
}

int devfile_input_setkeycode(struct input_dev *dev, const struct input_keymap_entry *ke,
			     unsigned int *old_keycode)
{
	struct devfile_input *in = input_get_drvdata(dev);
	struct devfile_input_key *key = devfile_input_find_key(in, ke);

	if (!key)
		return -EINVAL;
	/* The back end chooses the ids by which udev's hardware database picks a key map. */
	if (!test_bit(ke->keycode, in->allowed_keys) || READ_ONCE(in->read_only))
		return -EPERM;
	*old_keycode = key->entry.keycode;
	key->entry.keycode = ke->keycode;
	key->entry.flags = ke->flags & INPUT_KEYMAP_BY_INDEX;
	key->changed = true;
	key->unsent = true;
	if (!devfile_input_maps_to(in, *old_keycode))
		__clear_bit(*old_keycode, dev->keybit);
	__set_bit(ke->keycode, dev->keybit);
	devfile_input_kick(in);
	return 0;
}

/*
 * The real device has refused to set @key to @entry, and still sends another code, which the input
 * core would drop. The key stays marked as changed, since that code may be from an earlier change.
 */
static void devfile_input_revert_key(struct devfile_input *in, struct devfile_input_key *key,
				     struct input_keymap_entry *entry)
{
	struct input_dev *dev = in->dev;
	unsigned int refused = entry->keycode;

	if (devfile_input_ioctl_update(in, EVIOCGKEYCODE_V2, entry) || entry->keycode > KEY_MAX)
		return;
	spin_lock_irq(&dev->event_lock);
	/* The guest may have made a newer change meanwhile. */
	if (!key->unsent) {
		key->entry.keycode = entry->keycode;
		if (!devfile_input_maps_to(in, refused))
			__clear_bit(refused, dev->keybit);
		if (entry->keycode != KEY_RESERVED && test_bit(entry->keycode, in->allowed_keys))
			__set_bit(entry->keycode, dev->keybit);
	}
	spin_unlock_irq(&dev->event_lock);
}

/* Sends the changes that the real device lacks, or with @all every one. For the control thread. */
void devfile_input_send_keymap(struct devfile_input *in, bool all)
{
	struct devfile_input_key *key;
	struct input_keymap_entry entry;
	int err;

	for (key = in->keys; key < in->keys + in->nr_keys; key++) {
		if (!(all ? READ_ONCE(key->changed) : READ_ONCE(key->unsent)))
			continue;
		spin_lock_irq(&in->dev->event_lock);
		entry = key->entry;
		key->unsent = false;
		spin_unlock_irq(&in->dev->event_lock);
		err = devfile_input_ioctl(in, EVIOCSKEYCODE_V2, &entry);
		if (err == -EBUSY) {
			WRITE_ONCE(key->unsent, true);
			return;
		}
		if (err < 0)
			devfile_input_revert_key(in, key, &entry);
	}
}

static bool devfile_input_is_unsent(struct devfile_input *in, const struct input_keymap_entry *ke)
{
	struct devfile_input_key *key;
	bool unsent;

	spin_lock_irq(&in->dev->event_lock);
	key = devfile_input_find_key(in, ke);
	unsent = key && key->unsent;
	spin_unlock_irq(&in->dev->event_lock);
	return unsent;
}

static int devfile_input_remap(struct devfile_input *in, struct devfile_input_request *request,
			       const struct input_keymap_entry *ke)
{
	int err;

	if (ke->keycode > KEY_MAX || ke->len > sizeof(ke->scancode))
		return -EINVAL;
	if (!test_bit(ke->keycode, in->allowed_keys))
		return -EPERM;
	err = devfile_input_ask(in, request, DEVFILE_INPUT_ANSWER_TIMEOUT);
	if (devfile_input_is_put_off(err))
		return input_set_keycode(in->dev, ke);
	if (err)
		return err;

	/* A remote control's map can grow, and then has entries that the copy lacks. */
	if (input_set_keycode(in->dev, ke) && ke->keycode != KEY_RESERVED) {
		spin_lock_irq(&in->dev->event_lock);
		__set_bit(ke->keycode, in->dev->keybit);
		spin_unlock_irq(&in->dev->event_lock);
	}
	return 0;
}

/*
 * Serves both forms of EVIOCGKEYCODE and EVIOCSKEYCODE with the real device's answer. Returns
 * -ENOIOCTLCMD for a query that the copy must answer.
 */
int devfile_input_keymap_ioctl(struct devfile_input *in, unsigned int cmd, void __user *arg)
{
	struct devfile_input_request request = { .cmd = cmd };
	struct input_keymap_entry ke = { .len = sizeof(u32) };
	int err;

	if (copy_from_user(&request.arg, arg, _IOC_SIZE(cmd)))
		return -EFAULT;
	if (_IOC_SIZE(cmd) == sizeof(ke)) {
		ke = request.arg.key;
	} else {
		memcpy(ke.scancode, &request.arg.pair[0], sizeof(u32));
		ke.keycode = request.arg.pair[1];
	}
	if (_IOC_DIR(cmd) == _IOC_WRITE)
		return devfile_input_remap(in, &request, &ke);

	if (devfile_input_is_unsent(in, &ke))
		return -ENOIOCTLCMD;
	err = devfile_input_ask(in, &request, DEVFILE_INPUT_ANSWER_TIMEOUT);
	if (err)
		return devfile_input_is_put_off(err) ? -ENOIOCTLCMD : err;
	if (cmd == EVIOCGKEYCODE_V2 && request.arg.key.len > sizeof(ke.scancode))
		return -EIO;
	return copy_to_user(arg, &request.arg, _IOC_SIZE(cmd)) ? -EFAULT : 0;
}
