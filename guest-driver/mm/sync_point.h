/* SPDX-License-Identifier: GPL-2.0 */
/* Decides whose shadows a sync point covers. See sync_point.c. */
#ifndef _DEVFILE_SYNC_POINT_H
#define _DEVFILE_SYNC_POINT_H

#include "../node/node.h"

int devfile_sync_point(struct devfile_node *node, bool after);
void devfile_peers_add(struct devfile_node *importer, struct devfile_node *exporter);
void devfile_peers_remove(struct devfile_node *node);

#endif /* _DEVFILE_SYNC_POINT_H */
