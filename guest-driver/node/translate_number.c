// SPDX-License-Identifier: GPL-2.0
/*
 * Translates numbers that differ between the guest and the device's machine. The spec marks a field
 * with "number" if the node's shim supplies the mapping, as for a sound card's number, and with
 * "device" if it has the major and minor numbers of another node.
 */
#include "../virtio/device.h"
#include "file.h"

#define DEVFILE_DEVT_TEXT_SIZE	sizeof("4294967295:4294967295")

/**
 * devfile_identity_set_renumber() - translate the fields that a node's spec marks
 * @identity: the node
 * @renumber: the translation, which must not sleep. Pass NULL before freeing the data that it
 *	uses, at the latest in the shim's remove(); on return the old function is no longer
 *	running.
 */
void devfile_identity_set_renumber(struct devfile_identity *identity, devfile_renumber_t renumber)
{
	smp_store_release(&identity->renumber, renumber);	/* pairs with the load below */
	if (!renumber)
		synchronize_rcu();
}
EXPORT_SYMBOL_GPL(devfile_identity_set_renumber);

void devfile_renumber(struct file *file, void *field, bool to_remote)
{
	struct devfile_identity *identity = &devfile_file_node(file)->identity;
	devfile_renumber_t renumber;

	rcu_read_lock();
	renumber = smp_load_acquire(&identity->renumber);	/* pairs with the store above */
	if (renumber)
		put_unaligned_le32(renumber(identity, get_unaligned_le32(field), to_remote), field);
	rcu_read_unlock();
}

/* The guest's number for the node whose attribute "dev" reads @remote, or 0. */
static dev_t devfile_find_shown_devt(struct devfile_device *dev, const char *remote)
{
	char text[DEVFILE_DEVT_TEXT_SIZE];
	struct devfile_node *node;

	lockdep_assert_held(&dev->nodes_lock);
	list_for_each_entry(node, &dev->nodes, device_link) {
		devfile_identity_text(&node->identity, "dev", text, sizeof(text));
		if (!strcmp(text, remote))
			return READ_ONCE(node->shown_devt);
	}
	return 0;
}

/*
 * Turns a major and a minor number, of 32 bits each, into the guest's. A node that this virtio
 * device does not offer becomes 0:0, since its own number could be that of any node of the guest's.
 */
int devfile_translate_device(struct file *file, void *field)
{
	struct devfile_device *dev = devfile_file_node(file)->dev;
	char remote[DEVFILE_DEVT_TEXT_SIZE];
	dev_t devt;

	snprintf(remote, sizeof(remote), "%u:%u", get_unaligned_le32(field),
		 get_unaligned_le32(field + sizeof(u32)));
	/*
	 * A program may react to the first of a device's nodes while the others are still being
	 * added. The lock makes it wait for them.
	 */
	if (mutex_lock_killable(&dev->nodes_lock))
		return -EINTR;
	devt = devfile_find_shown_devt(dev, remote);
	mutex_unlock(&dev->nodes_lock);
	put_unaligned_le32(MAJOR(devt), field);
	put_unaligned_le32(MINOR(devt), field + sizeof(u32));
	return 0;
}
