// SPDX-License-Identifier: GPL-2.0
/* Fetches the spec for each kind of descriptor, once for a binding. */
#include "call.h"
#include "device.h"
#include "spec.h"

/* A verified spec, and the table that it points into. */
struct devfile_kind {
	struct list_head link;
	char name[VIRTIO_DEVFILE_KIND_SIZE];
	struct devfile_spec spec;
	u8 table[] __aligned(8);
};

static int devfile_kind_add(struct devfile_kinds *kinds, const char *name, const void *table,
			    size_t size)
{
	struct devfile_kind *kind = kvzalloc(struct_size(kind, table, size), GFP_KERNEL);
	int err;

	if (!kind)
		return -ENOMEM;
	strscpy(kind->name, name);
	memcpy(kind->table, table, size);
	err = devfile_spec_verify(&kind->spec, kind->table, size);
	if (err)
		kvfree(kind);
	else
		list_add(&kind->link, &kinds->list);
	return err;
}

static int devfile_kind_fetch(struct devfile_device *dev, const char *name)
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
		ret = devfile_kind_add(&dev->kinds, name, devfile_call_results(call), ret);
	devfile_call_put(call);

	if (!ret || ret == -ENODEV || ret == -ENOMEM || fatal_signal_pending(current))
		return ret;
	dev_err_ratelimited(&dev->vdev->dev,
			    "no valid spec for descriptors of kind %s (%pe): give the daemon one\n",
			    name, ERR_PTR(ret));
	return -ENOTTY;
}

static const struct devfile_spec *devfile_kind_find(struct devfile_kinds *kinds, const char *name)
{
	struct devfile_kind *kind;

	list_for_each_entry(kind, &kinds->list, link)
		if (!strcmp(kind->name, name))
			return &kind->spec;
	return NULL;
}

/* Returns a spec that lasts as long as @dev, or an error pointer. */
const struct devfile_spec *devfile_kind_spec(struct devfile_device *dev, const char *name)
{
	struct devfile_kinds *kinds = &dev->kinds;
	const struct devfile_spec *spec;
	int err;

	static_assert(DEVFILE_SPEC_NAME_SIZE <= VIRTIO_DEVFILE_KIND_SIZE);
	if (mutex_lock_killable(&kinds->lock))
		return ERR_PTR(-EINTR);
	spec = devfile_kind_find(kinds, name);
	if (!spec) {
		err = devfile_kind_fetch(dev, name);
		spec = err ? ERR_PTR(err) : devfile_kind_find(kinds, name);
	}
	mutex_unlock(&kinds->lock);
	return spec;
}

void devfile_kinds_init(struct devfile_kinds *kinds)
{
	mutex_init(&kinds->lock);
	INIT_LIST_HEAD(&kinds->list);
}

void devfile_kinds_exit(struct devfile_kinds *kinds)
{
	struct devfile_kind *kind, *next;

	list_for_each_entry_safe(kind, next, &kinds->list, link)
		kvfree(kind);
}
