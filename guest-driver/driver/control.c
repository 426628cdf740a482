// SPDX-License-Identifier: GPL-2.0
/* The control queue: negotiates with HELLO, and adds and removes nodes to match the host's list. */
#include "../mm/revoke.h"
#include "../sysfs/sysfs.h"
#include "../virtio/call.h"
#include "driver.h"

#define DEVFILE_RETRY_DELAY	HZ
#define DEVFILE_FEATURES	(VIRTIO_DEVFILE_FEATURE_DIRECT | VIRTIO_DEVFILE_FEATURE_REVOKE)

static int devfile_apply_hello(struct devfile_device *dev, const struct devfile_call *call)
{
	struct devfile_params params = {
		.features = DEVFILE_FEATURES,
		.calls = U32_MAX,
		.control_calls = dev->queues[VIRTIO_DEVFILE_QUEUE_CONTROL].size,
	};
	unsigned int i;
	int err;

	/* Each call may need a second descriptor for its cancel. */
	for (i = VIRTIO_DEVFILE_QUEUE_REQUEST; i < dev->nr_queues; i++)
		params.calls = min(params.calls, dev->queues[i].size / 2);
	err = devfile_reply_hello(call, &params);
	if (err)
		return err;

	dev->features = params.features;
	dev->notify = params.notify;
	dev->spin_ns = params.spin_us * NSEC_PER_USEC;
	dev->max_transfer = params.max_transfer;
	devfile_slots_add(&dev->control_slots, params.control_calls - 2);
	devfile_slots_add(&dev->request_slots, params.calls);
	devfile_admission_open(&dev->admission, params.calls);
	if (params.features & VIRTIO_DEVFILE_FEATURE_REVOKE)
		queue_delayed_work(devfile_wq, &dev->windows.revoked_work, 0);
	/* Read the windows' state now, before there is a node that could be mapped. */
	devfile_window_state_work(&dev->windows.state_work);
	return 0;
}

static int devfile_hello(struct devfile_device *dev)
{
	const size_t reply_size = sizeof(struct virtio_devfile_hello_reply);
	struct virtio_devfile_hello *hello;
	struct devfile_call *call;
	int err;

	call = devfile_call_alloc(dev, VIRTIO_DEVFILE_OP_HELLO, sizeof(*hello), reply_size);
	if (!call)
		return -ENOMEM;
	hello = devfile_call_body(call);
	hello->version = cpu_to_le32(VIRTIO_DEVFILE_VERSION);
	/*
	 * Ask for no features on an unpatched QEMU: its device has no window, and resetting it
	 * does not make the real driver let go of guest pages.
	 */
	if (dev->windows.window[VIRTIO_DEVFILE_WINDOW_RW].nr_pages)
		hello->features = cpu_to_le64(DEVFILE_FEATURES);

	err = devfile_call_run(call, DEVFILE_WAIT_KILLABLE, 0);
	if (!err)
		err = devfile_apply_hello(dev, call);
	devfile_call_put(call);
	return err;
}

/* Makes a call whose result is the size of what follows the reply. */
static struct devfile_call *devfile_control_fetch(struct devfile_device *dev, u16 op,
						  const void *body,
						  size_t body_len, size_t max, size_t *size)
{
	struct devfile_call *call = devfile_call_alloc(dev, op, body_len, max);
	int ret;

	if (!call)
		return ERR_PTR(-ENOMEM);
	memcpy(devfile_call_body(call), body, body_len);
	ret = devfile_reply_size(call, devfile_call_run(call, DEVFILE_WAIT_KILLABLE, max));
	if (ret < 0) {
		devfile_call_put(call);
		return ERR_PTR(ret);
	}
	*size = ret;
	return call;
}

static int devfile_add_offered(struct devfile_device *dev, const struct virtio_devfile_node *listed)
{
	struct devfile_node_info info = { .id = le32_to_cpu(listed->id), .name = listed->name };
	struct virtio_devfile_identify identify = { .node = listed->id };
	struct virtio_devfile_spec which = { .spec = listed->spec };
	struct devfile_call *spec, *identity;
	int err;

	if (!devfile_name_is_valid(listed->name, sizeof(listed->name)))
		return -EINVAL;
	identity = devfile_control_fetch(dev, VIRTIO_DEVFILE_OP_IDENTITY, &identify,
					 sizeof(identify),
					 VIRTIO_DEVFILE_MAX_IDENTITY_SIZE, &info.identity_size);
	/* ENOENT means that the node has been removed again, which the next WATCH will report. */
	if (IS_ERR(identity))
		return PTR_ERR(identity) == -ENOENT ? 0 : PTR_ERR(identity);
	spec = devfile_control_fetch(dev, VIRTIO_DEVFILE_OP_SPEC, &which, sizeof(which),
				     VIRTIO_DEVFILE_MAX_SPEC_SIZE, &info.table_size);
	err = PTR_ERR_OR_ZERO(spec);
	if (!err) {
		info.identity = devfile_call_results(identity);
		info.table = devfile_call_results(spec);
		err = devfile_node_add(dev, &info);
		devfile_call_put(spec);
	}
	devfile_call_put(identity);
	return err;
}

static bool devfile_is_offered(const struct virtio_devfile_node *offers, u32 count, u32 id)
{
	while (count--)
		if (le32_to_cpu(offers[count].id) == id)
			return true;
	return false;
}

static bool devfile_has_node(struct devfile_device *dev, u32 id)
{
	struct devfile_node *node;

	list_for_each_entry(node, &dev->nodes, device_link)
		if (node->id == id)
			return true;
	return false;
}

static int devfile_apply_nodes(struct devfile_device *dev,
			       const struct virtio_devfile_node *offers, u32 count)
{
	struct devfile_node *node, *next;
	u32 i;

	guard(mutex)(&dev->nodes_lock);
	/* Removals first, so that a replugged device gets its name back. */
	list_for_each_entry_safe(node, next, &dev->nodes, device_link)
		if (!devfile_is_offered(offers, count, node->id))
			devfile_node_remove(node);

	for (i = 0; i < count; i++) {
		u32 id = le32_to_cpu(offers[i].id);
		int err = devfile_has_node(dev, id) ? 0 : devfile_add_offered(dev, &offers[i]);

		if (err == -ENODEV || err == -ECONNRESET || err == -ENOMEM)
			return err;
		/* One bad node must not prevent the others from being added. */
		if (err)
			dev_err_ratelimited(&dev->vdev->dev, "cannot add node %u: %pe\n", id,
					    ERR_PTR(err));
	}
	return 0;
}

static int devfile_update_nodes(struct devfile_device *dev, __le32 *generation)
{
	const struct virtio_devfile_nodes_reply *list;
	const struct virtio_devfile_node *offers;
	struct devfile_call *call;
	int err, count;

	call = devfile_call_alloc(dev, VIRTIO_DEVFILE_OP_NODES, 0,
				  sizeof(*list) + VIRTIO_DEVFILE_MAX_NODES * sizeof(*offers));
	if (!call)
		return -ENOMEM;
	err = devfile_call_run(call, DEVFILE_WAIT_KILLABLE, 0);
	if (err)
		goto out;

	list = devfile_call_results(call);
	offers = (const void *)(list + 1);
	*generation = list->generation;
	count = devfile_reply_nodes(call);
	err = count < 0 ? count : devfile_apply_nodes(dev, offers, count);
out:
	devfile_call_put(call);
	return err;
}

static void devfile_control_failed(struct devfile_device *dev, int err)
{
	switch (err) {
	case -ENODEV:
		break;
	case -ECONNRESET:
		devfile_epoch_end(&dev->epoch);
		break;
	case -EPROTONOSUPPORT:
		dev_err(&dev->vdev->dev, "the daemon's version or limits are unusable: use one that matches this module\n");
		break;
	default:
		dev_err_ratelimited(&dev->vdev->dev, "cannot get the list of nodes, retrying: %pe\n",
				    ERR_PTR(err));
		queue_delayed_work(devfile_wq, &dev->control_work, DEVFILE_RETRY_DELAY);
	}
}

static void devfile_watch_answered(struct devfile_call *call)
{
	int err = devfile_call_result(call, 0);

	if (err)
		devfile_control_failed(call->dev, err);
	else
		queue_delayed_work(devfile_wq, &call->dev->control_work, 0);
}

static int devfile_watch(struct devfile_device *dev, __le32 generation)
{
	struct virtio_devfile_watch *watch;
	struct devfile_call *call;

	call = devfile_call_alloc(dev, VIRTIO_DEVFILE_OP_WATCH, sizeof(*watch), 0);
	if (!call)
		return -ENOMEM;
	watch = devfile_call_body(call);
	watch->generation = generation;
	call->destructor = devfile_watch_answered;
	devfile_call_post(call);
	return 0;
}

void devfile_control_work(struct work_struct *work)
{
	struct devfile_device *dev = container_of(work, struct devfile_device, control_work.work);
	__le32 generation;
	int err;

	err = dev->max_transfer ? 0 : devfile_hello(dev);
	if (!err)
		err = devfile_update_nodes(dev, &generation);
	if (!err)
		err = devfile_watch(dev, generation);
	if (err)
		devfile_control_failed(dev, err);
}
