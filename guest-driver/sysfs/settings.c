// SPDX-License-Identifier: GPL-2.0
/*
 * Settings: the sysfs files that a node's spec names in its setting lines. Unlike all others, they
 * are not copies. Each read or write is made on the real file.
 */
#include <linux/ctype.h>
#include <linux/slab.h>

#include "../virtio/call.h"
#include "../virtio/device.h"
#include "sysfs.h"

/* Twice the time for which USB drivers wait for a device. */
#define DEVFILE_SETTING_TIMEOUT	(10 * HZ)
/* The removal of a sysfs file waits for its readers and writers, who look for it this often. */
#define DEVFILE_SETTING_RECHECK	(HZ / 20)

/**
 * struct devfile_setting - a setting's file
 * @attr: the file
 * @dev: the device that has the file
 * @node: outlasts the file
 * @path: the real file, relative to the real node
 * @link: in devfile_node.settings
 */
struct devfile_setting {
	struct device_attribute attr;
	struct device *dev;
	struct devfile_node *node;
	const char *path;
	struct list_head link;
};

static void devfile_setting_end_turn(struct devfile_call *call)
{
	struct devfile_node *node = call->context;

	complete(&node->setting_turn);
	put_device(&node->sysfs);
}

/*
 * A node has one call at a time, and a call that has timed out keeps its turn until it is
 * answered. So a driver that hangs takes up one slot of the ring, however often programs try.
 */
static int devfile_setting_run(struct devfile_node *node, struct devfile_call *call, size_t max)
{
	long left = wait_for_completion_killable_timeout(&node->setting_turn,
							 DEVFILE_SETTING_TIMEOUT);
	unsigned long deadline = jiffies + left;

	if (left <= 0)
		return left ? -EINTR : -ETIMEDOUT;
	if (READ_ONCE(node->settings_closing)) {
		complete(&node->setting_turn);
		return -ENODEV;
	}
	get_device(&node->sysfs);
	call->context = node;
	call->destructor = devfile_setting_end_turn;
	devfile_call_start(call);
	do {
		if (devfile_call_wait_timeout(call, DEVFILE_SETTING_RECHECK, 0))
			return devfile_call_result(call, max);
	} while (!READ_ONCE(node->settings_closing) && !fatal_signal_pending(current) &&
		 time_before(jiffies, deadline));
	devfile_queue_withdraw(call);
	if (READ_ONCE(node->settings_closing))
		return -ENODEV;
	return fatal_signal_pending(current) ? -EINTR : -ETIMEDOUT;
}

/* Writes @len bytes of @data, or if @data is NULL, reads up to @len bytes. */
static struct devfile_call *devfile_setting_call(const struct devfile_setting *setting,
						 const char *data, size_t len)
{
	u16 op = data ? VIRTIO_DEVFILE_OP_SETTING_WRITE : VIRTIO_DEVFILE_OP_SETTING_READ;
	struct virtio_devfile_setting *body;
	struct devfile_call *call;

	call = devfile_call_alloc(setting->node->dev, op, sizeof(*body) + (data ? len : 0),
				  data ? 0 : len);
	if (!call)
		return NULL;
	body = devfile_call_body(call);
	body->node = cpu_to_le32(setting->node->id);
	body->len = cpu_to_le32(len);
	strscpy(body->path, setting->path, sizeof(body->path));
	if (data)
		memcpy(body + 1, data, len);
	return call;
}

static ssize_t devfile_setting_show(struct device *dev, struct device_attribute *attr, char *buf)
{
	struct devfile_setting *setting = container_of(attr, struct devfile_setting, attr);
	size_t room = VIRTIO_DEVFILE_MAX_SETTING_SIZE - 1;
	struct devfile_call *call = devfile_setting_call(setting, NULL, room);
	ssize_t i, len;

	if (!call)
		return -ENOMEM;
	len = devfile_reply_size(call, devfile_setting_run(setting->node, call, room));
	if (len > 0)
		memcpy(buf, devfile_call_results(call), len);
	devfile_call_put(call);
	/* The text often goes to a terminal, which control characters could command. */
	for (i = 0; i < len; i++)
		if (isascii(buf[i]) && iscntrl(buf[i]) && buf[i] != '\n' && buf[i] != '\t')
			buf[i] = '_';
	return len;
}

static ssize_t devfile_setting_store(struct device *dev, struct device_attribute *attr,
				     const char *buf, size_t count)
{
	struct devfile_setting *setting = container_of(attr, struct devfile_setting, attr);
	size_t len = min_t(size_t, count, VIRTIO_DEVFILE_MAX_SETTING_SIZE);
	struct devfile_call *call = devfile_setting_call(setting, buf, len);
	int ret;

	if (!call)
		return -ENOMEM;
	ret = devfile_setting_run(setting->node, call, len);
	devfile_call_put(call);
	return ret;
}

static bool devfile_has_entry(struct device *dev, const char *name)
{
	struct kernfs_node *entry = sysfs_get_dirent(dev->kobj.sd, name);

	sysfs_put(entry);
	return entry;
}

static int devfile_setting_add(struct devfile_node *node,
			       const struct virtio_devfile_identity_setting *record)
{
	const char *name = devfile_setting_name(record), *path = record->path;
	struct device *dev = name == path ? node->identity.dev : node->identity.dev->parent;
	u32 flags = le32_to_cpu(record->flags);
	struct devfile_setting *setting;
	int err;

	/* Another node with the same parent may have brought the file, or the guest has its own. */
	if (!dev || devfile_has_entry(dev, name))
		return 0;
	setting = kmalloc(sizeof(*setting), GFP_KERNEL);
	if (!setting)
		return -ENOMEM;
	*setting = (struct devfile_setting) {
		.attr.attr.name = name,
		.attr.show = devfile_setting_show,
		.attr.store = devfile_setting_store,
		.dev = dev,
		.node = node,
		.path = path,
	};
	sysfs_attr_init(&setting->attr.attr);
	if (flags & VIRTIO_DEVFILE_IDENTITY_SETTING_READABLE)
		setting->attr.attr.mode |= 0444;
	if (flags & VIRTIO_DEVFILE_IDENTITY_SETTING_WRITABLE)
		setting->attr.attr.mode |= 0200;
	err = device_create_file(dev, &setting->attr);
	if (err)
		kfree(setting);
	else
		list_add(&setting->link, &node->settings);
	return err;
}

void devfile_settings_init(struct devfile_node *node)
{
	INIT_LIST_HEAD(&node->settings);
	init_completion(&node->setting_turn);
	complete(&node->setting_turn);
}

/* Adds the files to the devices that the shim has made. Also after a failure, remove them. */
int devfile_settings_add(struct devfile_node *node)
{
	size_t offset = 0;
	const void *record;
	int err = 0;

	while (!err && (record = devfile_records_find(&node->records,
						      VIRTIO_DEVFILE_IDENTITY_SETTING, &offset,
						      NULL)))
		err = devfile_setting_add(node, record);
	return err;
}

void devfile_settings_remove(struct devfile_node *node)
{
	struct devfile_setting *setting, *next;

	/* Lend a turn, which each waiter passes on as it leaves. */
	WRITE_ONCE(node->settings_closing, true);
	complete(&node->setting_turn);
	list_for_each_entry_safe(setting, next, &node->settings, link) {
		device_remove_file(setting->dev, &setting->attr);
		list_del(&setting->link);
		kfree(setting);
	}
	wait_for_completion(&node->setting_turn);
	WRITE_ONCE(node->settings_closing, false);
}
