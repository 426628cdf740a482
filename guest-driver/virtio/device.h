/* SPDX-License-Identifier: GPL-2.0 */
/* The state that the driver keeps for each virtio device. */
#ifndef _DEVFILE_DEVICE_H
#define _DEVFILE_DEVICE_H

#include <linux/kref.h>
#include <linux/llist.h>
#include <linux/xarray.h>

#include "../include/epoch.h"
#include "admission.h"
#include "clock.h"
#include "fd_spec.h"
#include "queue.h"
#include "window.h"

#define DEVFILE_EVENT_BUFFERS	64

/**
 * struct devfile_device - one binding of the driver to a device, for one epoch
 * @kref: held by the binding and by each node and call
 * @release: frees what higher layers have left here, when the last reference goes
 * @vdev: holds a reference; once the device has stopped, use it only for logging
 * @epoch: ends the binding when the back end starts a new epoch
 * @stopped: the device has been reset; protected by the device lock
 * @stalled: a shim's wait has run out, and no queue has had an answer since; only a hint
 * @nr_queues: the number of virtqueues of all types; constant
 * @queues: by virtqueue index; the event queue's is unused
 * @control_slots: bounds the calls on the control queue
 * @revoked_slots: a control slot reserved for REVOKED, so that a real driver that waits to get
 *	its pages back is not held up by other calls
 * @request_slots: bounds the calls on all request queues together
 * @admission: shares @request_slots among the calls that may block
 * @max_segments: the most data segments in a chain, besides the request and the reply; constant
 * @max_spool: the engine's limit on a spool's size, or -1 until the engine has been asked
 * @last_id: the latest request's id
 * @features: VIRTIO_DEVFILE_FEATURE_*, as agreed
 * @notify: VIRTIO_DEVFILE_NOTIFY_*
 * @spin_ns: the longest that a caller spins
 * @max_transfer: the most data in one request; 0 until HELLO is answered
 * @control_work: keeps @nodes equal to the host's list
 * @nodes_lock: protects @nodes. Held across the control calls of a whole update, so wait for it
 *	killably.
 * @nodes: changed only by @control_work, and by remove once that work is disabled
 * @files: open files by handle; holding its lock keeps them alive while events are delivered
 * @next_handle: protected by the lock of @files
 * @windows: the shared memory regions in which mappings appear
 * @peers_lock: protects @peers. Held across calls, and taken before the lock of a node's shadows.
 * @peers: the shadows of the nodes that have exchanged buffers; see mm/sync_point.c
 * @fd_specs: the specs of descriptors that real drivers return
 * @clocks: the offsets of the back end's clocks
 * @kept_pages: how many pages are pinned for kept memory
 * @orphans: kept memory whose RELEASE failed; stays pinned until the device has been reset and
 *	this structure is freed
 * @events: the event queue's buffers; only its callback touches them
 *
 * @features to @max_transfer are constant once a node exists.
 */
struct devfile_device {
	struct kref kref;
	void (*release)(struct devfile_device *dev);
	struct virtio_device *vdev;
	struct devfile_epoch epoch;
	bool stopped;
	bool stalled;

	unsigned int nr_queues;
	struct devfile_queue queues[VIRTIO_DEVFILE_MAX_QUEUES];
	struct devfile_slots control_slots;
	struct devfile_slots revoked_slots;
	struct devfile_slots request_slots;
	struct devfile_admission admission;
	unsigned int max_segments;
	int max_spool;
	atomic64_t last_id;

	u64 features;
	u32 notify;
	u32 spin_ns;
	u32 max_transfer;

	struct delayed_work control_work;
	struct mutex nodes_lock;	/* taken before the shims' lock */
	struct list_head nodes;
	struct xarray files;
	u32 next_handle;
	struct devfile_windows windows;
	struct rw_semaphore peers_lock;
	struct list_head peers;
	struct devfile_fd_specs fd_specs;
	struct devfile_clocks clocks;
	atomic_long_t kept_pages;
	struct llist_head orphans;

	struct virtio_devfile_event events[DEVFILE_EVENT_BUFFERS] ____cacheline_aligned;
};

extern struct workqueue_struct *devfile_wq;

static inline struct devfile_device *devfile_device_get(struct devfile_device *dev)
{
	kref_get(&dev->kref);
	return dev;
}

struct devfile_device *devfile_device_alloc(struct virtio_device *vdev);
void devfile_device_put(struct devfile_device *dev);

#endif /* _DEVFILE_DEVICE_H */
