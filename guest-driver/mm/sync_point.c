// SPDX-License-Identifier: GPL-2.0
/*
 * Decides whose shadows a sync point covers.
 *
 * Usually those are the node's own. But once a node has been given another's buffer, as when a
 * camera captures into a GPU's, a call on either can use or change what the other has mapped.
 * Such nodes are peers from then on, and a sync point on any peer covers all those of the device.
 */
#include "../virtio/device.h"
#include "shadow.h"
#include "sync_point.h"

/*
 * Call before each ioctl that is a sync point, and with @after once it has been answered. Only the
 * node's own failure is returned, since a peer's shadows may be another user's.
 */
int devfile_sync_point(struct devfile_node *node, bool after)
{
	struct devfile_device *dev = node->dev;
	struct devfile_shadows *peer;
	int err;

	err = devfile_shadows_sync(&node->shadows, after);
	if (list_empty_careful(&node->shadows.peer_link))
		return err;
	if (down_read_killable(&dev->peers_lock))
		return -EINTR;
	list_for_each_entry(peer, &dev->peers, peer_link)
		if (peer != &node->shadows)
			devfile_shadows_sync(peer, after);
	up_read(&dev->peers_lock);
	return err;
}

/* Call before an ioctl gives @importer a descriptor of @exporter's that can be mapped. */
void devfile_peers_add(struct devfile_node *importer, struct devfile_node *exporter)
{
	struct list_head *links[] = { &importer->shadows.peer_link, &exporter->shadows.peer_link };
	struct devfile_device *dev = importer->dev;
	unsigned int i;

	if (importer == exporter)
		return;
	for (i = 0; i < ARRAY_SIZE(links); i++) {
		if (!list_empty_careful(links[i]) || down_write_killable(&dev->peers_lock))
			continue;
		if (list_empty(links[i]))
			list_add_tail(links[i], &dev->peers);
		up_write(&dev->peers_lock);
	}
	/* The ioctl's own sync point may have missed the exporter. After a failure, a timer retries. */
	devfile_sync_point(exporter, false);
}

/* Call when the last reference to @node has gone. */
void devfile_peers_remove(struct devfile_node *node)
{
	if (list_empty(&node->shadows.peer_link))
		return;
	guard(rwsem_write)(&node->dev->peers_lock);
	list_del(&node->shadows.peer_link);
}
