/*
 * virtio-devfile: timeouts and fencing for an unresponsive back end
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef HW_VIRTIO_DEVFILE_PEER_H
#define HW_VIRTIO_DEVFILE_PEER_H

#include "chardev/char-fe.h"
#include "hw/virtio/vhost.h"

typedef struct DevfilePeer {
    /* A socket chardev. */
    CharFrontend *chr;
    uint32_t timeout_ms;
    /* Called from the main loop when the back end answers the greeting. */
    void (*answered)(struct DevfilePeer *peer);
    /* QEMU's user at start-up, before "-run-with user=" changes it. */
    uid_t first_uid;

    /* The GSource that waits for the answer to the greeting, or 0. */
    guint watch;
    /* QEMU's end of the fence (see virtio-devfile-peer.c), or -1. */
    int fence;
    /*
     * The inode number of the back end's end of the latest fence, or 0.  Both
     * processes know this number, so it serves as the id of a loan.
     */
    uint64_t fence_inode;
} DevfilePeer;

void devfile_peer_init(DevfilePeer *peer, CharFrontend *chr,
                       uint32_t timeout_ms,
                       void (*answered)(DevfilePeer *peer));

/*
 * Sends the greeting on a new connection.  From then on, any reply that takes
 * longer than the timeout closes the connection.
 */
void devfile_peer_greet(DevfilePeer *peer);

/*
 * Blocks until the greeting is answered, or for the timeout.  If this returns
 * true, the @answered callback is not called.
 */
bool devfile_peer_await(DevfilePeer *peer);

/* Accepts a back end that runs as root, as QEMU's user, or as @other_uid. */
bool devfile_peer_check_user(DevfilePeer *peer, uint32_t other_uid,
                             Error **errp);

/* Passes the fence to the back end.  Call before sharing guest memory. */
bool devfile_peer_make_fence(DevfilePeer *peer, struct vhost_dev *dev,
                             Error **errp);

/* Kills the back end, which may still have the guest's memory mapped. */
void devfile_peer_fence(DevfilePeer *peer);

/* Drops the watch and the fence.  Call when the connection has closed. */
void devfile_peer_cleanup(DevfilePeer *peer);

#endif
