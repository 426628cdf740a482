// SPDX-License-Identifier: GPL-2.0
/* Fetches the spec for each kind of descriptor that real drivers return, once for each device. */
#include "../spec/spec.h"
#include "call.h"
#include "device.h"

/* A verified spec, and the table that it points into. */
struct devfile_fd_spec {
	struct list_head link;
	char name[VIRTIO_DEVFILE_KIND_SIZE];
	struct devfile_spec spec;
	u8 table[] __aligned(8);
};

static int devfile_fd_spec_add(struct devfile_fd_specs *specs, const char *name, const void *table,
			       size_t size)
{
	struct devfile_fd_spec *entry = kvzalloc(struct_size(entry, table, size), GFP_KERNEL);
	int err;

	if (!entry)
		return -ENOMEM;
	strscpy(entry->name, name);
	memcpy(entry->table, table, size);
	err = devfile_spec_verify(&entry->spec, entry->table, size);
	if (!err && !devfile_spec_fits_this_machine(&entry->spec))
		err = -EINVAL;
	if (err)
		kvfree(entry);
	else
		list_add(&entry->link, &specs->list);
	return err;
}

static int devfile_fd_spec_fetch(struct devfile_device *dev, const char *name)
{
	struct virtio_devfile_kind *body;
	struct devfile_call *call;
	int ret;

	call = devfile_call_alloc(dev, VIRTIO_DEVFILE_OP_KIND, sizeof(*body),
				  VIRTIO_DEVFILE_MAX_SPEC_SIZE);
	if (!call)
		return -ENOMEM;
	body = devfile_call_body(call);
	strscpy((char *)body->name, name, sizeof(body->name));

	ret = devfile_call_run(call, DEVFILE_WAIT_KILLABLE, VIRTIO_DEVFILE_MAX_SPEC_SIZE);
	ret = devfile_reply_size(call, ret);
	if (ret >= 0)
		ret = devfile_fd_spec_add(&dev->fd_specs, name, devfile_call_results(call), ret);
	devfile_call_put(call);

	if (!ret || ret == -ENODEV || ret == -ENOMEM || fatal_signal_pending(current))
		return ret;
	dev_err_ratelimited(&dev->vdev->dev,
			    "no valid spec for descriptors of kind %s (%pe): give the daemon one\n",
			    name, ERR_PTR(ret));
	return -ENOTTY;
}

static const struct devfile_spec *devfile_fd_spec_find(struct devfile_fd_specs *specs,
						       const char *name)
{
	struct devfile_fd_spec *entry;

	list_for_each_entry(entry, &specs->list, link)
		if (!strcmp(entry->name, name))
			return &entry->spec;
	return NULL;
}

/* Returns a spec that lasts as long as @dev, or an error pointer. */
const struct devfile_spec *devfile_fd_spec_get(struct devfile_device *dev, const char *name)
{
	struct devfile_fd_specs *specs = &dev->fd_specs;
	const struct devfile_spec *spec;
	int err;

	static_assert(DEVFILE_SPEC_NAME_SIZE <= VIRTIO_DEVFILE_KIND_SIZE);
	if (mutex_lock_killable(&specs->lock))
		return ERR_PTR(-EINTR);
	spec = devfile_fd_spec_find(specs, name);
	if (!spec) {
		err = devfile_fd_spec_fetch(dev, name);
		spec = err ? ERR_PTR(err) : devfile_fd_spec_find(specs, name);
	}
	mutex_unlock(&specs->lock);
	return spec;
}

void devfile_fd_specs_init(struct devfile_fd_specs *specs)
{
	mutex_init(&specs->lock);
	INIT_LIST_HEAD(&specs->list);
}

void devfile_fd_specs_exit(struct devfile_fd_specs *specs)
{
	struct devfile_fd_spec *entry, *next;

	list_for_each_entry_safe(entry, next, &specs->list, link)
		kvfree(entry);
}
