// SPDX-License-Identifier: GPL-2.0
/*
 * Translates numbers that differ between the guest and the device's machine, such as a sound
 * card's. The spec marks the fields with "renumber", and the node's shim supplies the mapping.
 */
#include "file.h"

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
