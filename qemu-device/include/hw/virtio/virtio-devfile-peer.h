/*
 * virtio-devfile: living with a back end that does not answer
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
    /* Called from the main loop when a greeting has been answered. */
    void (*answered)(struct DevfilePeer *peer);
    /* Our user before "-run-with user=" has changed it. */
    uid_t first_uid;

    /* Waits for that answer, or 0. */
    guint watch;
    /* Our end of the fence, or -1. */
    int fence;
    /* Of the other end of the last fence, or 0.  Both sides know it. */
    uint64_t fence_inode;
} DevfilePeer;

void devfile_peer_init(DevfilePeer *peer, CharFrontend *chr,
                       uint32_t timeout_ms,
                       void (*answered)(DevfilePeer *peer));

/* Begins a new connection.  From now on, a late reply closes it. */
void devfile_peer_greet(DevfilePeer *peer);

/* Waits for the greeting's answer.  If it comes, @answered is not called. */
bool devfile_peer_await(DevfilePeer *peer);

/* Accepts a back end of root's, of our own user's, or of @other_uid's. */
bool devfile_peer_check_user(DevfilePeer *peer, uint32_t other_uid,
                             Error **errp);

/* Gives the back end its fence, before it gets any of the guest's memory. */
bool devfile_peer_make_fence(DevfilePeer *peer, struct vhost_dev *dev,
                             Error **errp);

/* Ends a back end that may not have let go of the guest's memory. */
void devfile_peer_fence(DevfilePeer *peer);

/* Call when the connection has ended. */
void devfile_peer_forget(DevfilePeer *peer);

#endif
