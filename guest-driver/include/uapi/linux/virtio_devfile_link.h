/* SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause */
/*
 * The link between the relay and a driver VM: its virtio device, and the node through which the
 * engine uses it. See docs/internals/protocol.md.
 */
#ifndef _UAPI_LINUX_VIRTIO_DEVFILE_LINK_H
#define _UAPI_LINUX_VIRTIO_DEVFILE_LINK_H

#include <linux/ioctl.h>
#include <linux/types.h>

#define VIRTIO_DEVFILE_LINK_DEFAULT_ID		61
#define VIRTIO_DEVFILE_LINK_MAGIC		0x4b4c4644	/* "DFLK" */

#define VIRTIO_DEVFILE_LINK_QUEUE_SESSION	0
#define VIRTIO_DEVFILE_LINK_QUEUE_DOORBELL	1	/* the first doorbell's queue */
#define VIRTIO_DEVFILE_LINK_DOORBELLS		3
#define VIRTIO_DEVFILE_LINK_QUEUE_CHANNEL	4	/* the first channel's queue */
#define VIRTIO_DEVFILE_LINK_CHANNELS		2

/* A __le32 after struct virtio_devfile_config: the id of KVM's port, or 0. */
#define VIRTIO_DEVFILE_LINK_CONFIG_KVM_PORT	16

/* Session queue. Each request is a struct virtio_devfile_request and a __le32 token. */
/* The token is 0 for an arena in the window, or counts the runs of RAM that follow it. */
#define VIRTIO_DEVFILE_LINK_OP_START		64
#define VIRTIO_DEVFILE_LINK_OP_WAIT		65
#define VIRTIO_DEVFILE_LINK_OP_STOP		66
/* The token is a hold's. */
#define VIRTIO_DEVFILE_LINK_OP_REVOKE		67

/* Physically contiguous pages of the driver VM. */
struct virtio_devfile_link_run {
	__le64 address;
	__le64 len;
};

#define VIRTIO_DEVFILE_LINK_MAX_RUNS		49152

/* The size of an arena in the driver VM's RAM, and the most runs that it may consist of. */
#define VIRTIO_DEVFILE_LINK_RAM_ARENA_SIZE	0x4000000
#define VIRTIO_DEVFILE_LINK_RAM_ARENA_RUNS	1024

#define VIRTIO_DEVFILE_LINK_HOLD_WRITE		0x1
#define VIRTIO_DEVFILE_LINK_HOLD_IO		0x2	/* accept device memory */
#define VIRTIO_DEVFILE_LINK_HOLD_PINNED		0x4	/* out: the pages are ordinary ones */

/**
 * struct virtio_devfile_link_hold - find and hold the pages of a mapping
 * @address: in: start of the range in the caller, page aligned
 * @len: in: its length, page aligned
 * @runs: in: address of an array of struct virtio_devfile_link_run to fill
 * @nr_runs: in: the array's capacity; out: the runs in it
 * @flags: VIRTIO_DEVFILE_LINK_HOLD_*
 * @id: in: the token with which to revoke the pages, or 0 to end the session
 *	instead; out: the argument for VIRTIO_DEVFILE_LINK_IOC_DROP
 * @cache: out: VIRTIO_DEVFILE_CACHE_*
 */
struct virtio_devfile_link_hold {
	__u64 address;
	__u64 len;
	__u64 runs;
	__u32 nr_runs;
	__u32 flags;
	__u32 id;
	__u32 cache;
};

/* Operations, flags and results of KVM's hypercall. */
#define VIRTIO_DEVFILE_LINK_CALL_TAKE		0
#define VIRTIO_DEVFILE_LINK_CALL_READ		1
#define VIRTIO_DEVFILE_LINK_CALL_WRITE		2
#define VIRTIO_DEVFILE_LINK_CALL_COMPLETE	3
#define VIRTIO_DEVFILE_LINK_CALL_QUIET		0x1
#define VIRTIO_DEVFILE_LINK_CALL_TAKEN		0x1
#define VIRTIO_DEVFILE_LINK_CALL_MORE		0x2

#define VIRTIO_DEVFILE_LINK_MAX_CALL_LEN	131072

/*
 * KVM's struct kvm_link_call, without the port, and with an address in the caller in place of its
 * list of pages.
 */
struct virtio_devfile_link_call {
	__u64 address;
	__u64 grant;
	__u32 len;
	__u32 offset;
	__u32 used;
	__u32 poll_ns;
	__u32 readable;
	__u32 writable;
	__u32 reserved;
	__u16 channel;
	__u8 op;
	__u8 flags;
};

#define VIRTIO_DEVFILE_LINK_IOC_TYPE		0xdf

/* Starts the session; returns the size of the arena, which mmap then maps. */
#define VIRTIO_DEVFILE_LINK_IOC_START		_IO(VIRTIO_DEVFILE_LINK_IOC_TYPE, 0)
/* Takes a doorbell's index; returns a descriptor for it. */
#define VIRTIO_DEVFILE_LINK_IOC_DOORBELL	_IO(VIRTIO_DEVFILE_LINK_IOC_TYPE, 1)
#define VIRTIO_DEVFILE_LINK_IOC_HOLD \
	_IOWR(VIRTIO_DEVFILE_LINK_IOC_TYPE, 2, struct virtio_devfile_link_hold)
/* Takes a hold's id. */
#define VIRTIO_DEVFILE_LINK_IOC_DROP		_IO(VIRTIO_DEVFILE_LINK_IOC_TYPE, 3)
#define VIRTIO_DEVFILE_LINK_IOC_CALL \
	_IOWR(VIRTIO_DEVFILE_LINK_IOC_TYPE, 4, struct virtio_devfile_link_call)

#endif /* _UAPI_LINUX_VIRTIO_DEVFILE_LINK_H */
