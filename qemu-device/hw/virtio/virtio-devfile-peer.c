/*
 * virtio-devfile: timeouts and fencing for an unresponsive back end
 *
 * vhost-user waits for each reply with the BQL held, so a back end that has
 * been stopped would stop the monitor too.  Three things prevent that:
 *
 * - The socket has a receive timeout, past which the connection is closed.
 * - Connecting to a stopped process succeeds.  So QEMU first sends a greeting,
 *   waits for the answer asynchronously, and only then starts vhost-user.
 * - A back end that QEMU has dropped still has the guest's memory mapped, and
 *   would write to the old rings if it ran again.  So the first ring's error
 *   descriptor is a datagram socket, the fence, which the back end sets up to
 *   raise SIGKILL when data arrives.  That kills even a stopped process, and
 *   needs no privilege in QEMU.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qapi/error.h"
#include "qemu/sockets.h"
#include "chardev/char-socket.h"
#include "hw/virtio/virtio-devfile-peer.h"
#include "standard-headers/linux/vhost_types.h"

/*
 * The greeting is VHOST_USER_GET_FEATURES, which has no side effect and is
 * always answered.
 */
#define GREETING_REQUEST 1
#define GREETING_VERSION 1

typedef struct QEMU_PACKED Greeting {
    uint32_t request;
    uint32_t flags;
    uint32_t size;
} Greeting;

void devfile_peer_init(DevfilePeer *peer, CharFrontend *chr,
                       uint32_t timeout_ms,
                       void (*answered)(DevfilePeer *peer))
{
    *peer = (DevfilePeer) {
        .chr = chr,
        .timeout_ms = timeout_ms,
        .answered = answered,
        .first_uid = geteuid(),
        .fence = -1,
    };
}

static int socket_fd(DevfilePeer *peer)
{
    return SOCKET_CHARDEV(qemu_chr_fe_get_driver(peer->chr))->sioc->fd;
}

static bool take_answer(DevfilePeer *peer)
{
    uint8_t answer[sizeof(Greeting) + sizeof(uint64_t)];

    if (qemu_chr_fe_read_all(peer->chr, answer, sizeof(answer)) !=
        sizeof(answer)) {
        qemu_chr_fe_disconnect(peer->chr);
        return false;
    }
    return true;
}

static gboolean answer_ready(void *do_not_use, GIOCondition cond, void *opaque)
{
    DevfilePeer *peer = opaque;

    peer->watch = 0;
    if (take_answer(peer)) {
        peer->answered(peer);
    }
    return G_SOURCE_REMOVE;
}

void devfile_peer_greet(DevfilePeer *peer)
{
    Greeting greeting = { GREETING_REQUEST, GREETING_VERSION };
    struct timeval timeout = {
        .tv_sec = peer->timeout_ms / 1000,
        .tv_usec = peer->timeout_ms % 1000 * 1000,
    };

    if (setsockopt(socket_fd(peer), SOL_SOCKET, SO_RCVTIMEO, &timeout,
                   sizeof(timeout)) ||
        qemu_chr_fe_write_all(peer->chr, (uint8_t *)&greeting,
                              sizeof(greeting)) != sizeof(greeting)) {
        qemu_chr_fe_disconnect(peer->chr);
        return;
    }
    peer->watch = qemu_chr_fe_add_watch(peer->chr, G_IO_IN, answer_ready, peer);
}

bool devfile_peer_await(DevfilePeer *peer)
{
    GPollFD readable = { .events = G_IO_IN };

    if (!peer->watch) {
        return false;
    }
    readable.fd = socket_fd(peer);
    if (RETRY_ON_EINTR(g_poll(&readable, 1,
                              MIN(peer->timeout_ms, INT_MAX) ?: -1)) <= 0) {
        return false;
    }
    g_clear_handle_id(&peer->watch, g_source_remove);
    return take_answer(peer);
}

bool devfile_peer_check_user(DevfilePeer *peer, uint32_t other_uid,
                             Error **errp)
{
    struct ucred cred;
    socklen_t len = sizeof(cred);

    if (getsockopt(socket_fd(peer), SOL_SOCKET, SO_PEERCRED, &cred, &len)) {
        error_setg_errno(errp, errno, "cannot tell whose the back end is");
        return false;
    }
    /* The uid is -1 if the socket is not a UNIX domain socket. */
    if (cred.uid != (uid_t)-1 &&
        (cred.uid == 0 || cred.uid == peer->first_uid ||
         cred.uid == geteuid() || cred.uid == other_uid)) {
        return true;
    }
    error_setg(errp, "the back end is of user %u, and would get all of the "
               "guest's memory: if you trust that user, add backend-uid=%u",
               cred.uid, cred.uid);
    return false;
}

bool devfile_peer_make_fence(DevfilePeer *peer, struct vhost_dev *dev,
                             Error **errp)
{
    struct vhost_vring_file file = { .index = 0 };
    struct stat st;
    int ends[2];
    int ret;

    /* With a stream socket, merely closing our end would raise SIGKILL. */
    if (qemu_socketpair(AF_UNIX, SOCK_DGRAM, 0, ends)) {
        error_setg_errno(errp, errno, "cannot make the fence");
        return false;
    }
    /* Keep a sandboxed back end from sending to other sockets through it. */
    shutdown(ends[1], SHUT_WR);
    peer->fence_inode = fstat(ends[1], &st) ? 0 : st.st_ino;
    file.fd = ends[1];
    ret = dev->vhost_ops->vhost_set_vring_err(dev, &file);
    close(ends[1]);
    if (ret < 0) {
        close(ends[0]);
        error_setg_errno(errp, -ret, "cannot pass the fence");
        return false;
    }
    peer->fence = ends[0];
    return true;
}

void devfile_peer_fence(DevfilePeer *peer)
{
    /*
     * A chardev that is in use loses its parent only when QEMU exits.  Spare
     * the back end then: nothing will reuse the guest's memory, and the back
     * end may still have another VM to serve.
     */
    bool exiting = !OBJECT(qemu_chr_fe_get_driver(peer->chr))->parent;

    if (peer->fence >= 0 && !exiting) {
        /* Failure only means that the back end has already exited. */
        send(peer->fence, "", 1, MSG_DONTWAIT | MSG_NOSIGNAL);
    }
}

void devfile_peer_cleanup(DevfilePeer *peer)
{
    g_clear_handle_id(&peer->watch, g_source_remove);
    if (peer->fence >= 0) {
        close(peer->fence);
        peer->fence = -1;
    }
}
