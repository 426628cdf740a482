/* SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause */
/*
 * The virtio-devfile wire protocol. docs/internals/protocol.md gives the rules; a test keeps this
 * file equal to the Rust types in the crate devfile-protocol.
 */
#ifndef _UAPI_LINUX_VIRTIO_DEVFILE_H
#define _UAPI_LINUX_VIRTIO_DEVFILE_H

#include <linux/types.h>

/*
 * This virtio id is not assigned, so both ends can set another, and a magic number confirms the
 * type.
 */
#define VIRTIO_DEVFILE_DEFAULT_ID	60
#define VIRTIO_DEVFILE_MAGIC		0x4c494644	/* "DFIL" */
#define VIRTIO_DEVFILE_VERSION		1

/* Virtio feature bits: which kind of device the back end serves. */
#define VIRTIO_DEVFILE_F_GUEST		0
#define VIRTIO_DEVFILE_F_LINK		1
/* Config space ends with struct virtio_devfile_window_state. */
#define VIRTIO_DEVFILE_F_WINDOW_STATE	2

#define VIRTIO_DEVFILE_STATE_DOWN	0
#define VIRTIO_DEVFILE_STATE_UP		1

struct virtio_devfile_config {
	__le32 magic;
	__le32 epoch;
	__le32 state;
	__le32 num_queues;
};

#define VIRTIO_DEVFILE_CONFIG_WINDOW_STATE 16

/* The low bits of fault. The rest are the window offset of a mapping that has lost its pages. */
#define VIRTIO_DEVFILE_FAULT_PENDING	0x1
#define VIRTIO_DEVFILE_FAULT_LOST	0x2	/* an access may have gone to other memory */
#define VIRTIO_DEVFILE_FAULT_RO		0x4	/* the mapping is in WINDOW_RO */

struct virtio_devfile_window_state {
	__le32 reserved;
	__le32 dma_windows;	/* a bit for each window that all of the VM's devices can reach */
	__le64 fault;
};

#define VIRTIO_DEVFILE_QUEUE_CONTROL	0
#define VIRTIO_DEVFILE_QUEUE_EVENT	1
#define VIRTIO_DEVFILE_QUEUE_REQUEST	2	/* the first of the request queues */
#define VIRTIO_DEVFILE_MAX_QUEUES	18

/* Shared memory region ids. */
#define VIRTIO_DEVFILE_WINDOW_RW	0
#define VIRTIO_DEVFILE_WINDOW_RO	1

/* Control queue. */
#define VIRTIO_DEVFILE_OP_HELLO		1
#define VIRTIO_DEVFILE_OP_NODES		2
#define VIRTIO_DEVFILE_OP_SPEC		3
#define VIRTIO_DEVFILE_OP_WATCH		4
#define VIRTIO_DEVFILE_OP_MMAP		5
#define VIRTIO_DEVFILE_OP_MUNMAP	6
#define VIRTIO_DEVFILE_OP_KIND		7
#define VIRTIO_DEVFILE_OP_IDENTITY	8
#define VIRTIO_DEVFILE_OP_EVICT		9
#define VIRTIO_DEVFILE_OP_REFILL	10
#define VIRTIO_DEVFILE_OP_REVOKED	11

/* Request queues. */
#define VIRTIO_DEVFILE_OP_OPEN		32
#define VIRTIO_DEVFILE_OP_RELEASE	33
#define VIRTIO_DEVFILE_OP_READ		34
#define VIRTIO_DEVFILE_OP_WRITE		35
#define VIRTIO_DEVFILE_OP_IOCTL		36
#define VIRTIO_DEVFILE_OP_POLL		37
#define VIRTIO_DEVFILE_OP_FASYNC	38
#define VIRTIO_DEVFILE_OP_LLSEEK	39
#define VIRTIO_DEVFILE_OP_FSYNC		40
#define VIRTIO_DEVFILE_OP_CANCEL	41
#define VIRTIO_DEVFILE_OP_KEEP		42
#define VIRTIO_DEVFILE_OP_UNKEEP	43
#define VIRTIO_DEVFILE_OP_STORE		44
#define VIRTIO_DEVFILE_OP_FETCH		45
#define VIRTIO_DEVFILE_OP_CLOCK		46
#define VIRTIO_DEVFILE_OP_COMMAND	47
#define VIRTIO_DEVFILE_OP_FEATURES	48
#define VIRTIO_DEVFILE_OP_SPOOL_WRITE	49
#define VIRTIO_DEVFILE_OP_SPOOL_READ	50
#define VIRTIO_DEVFILE_OP_SPOOL_DROP	51
#define VIRTIO_DEVFILE_OP_FLOCK		52
#define VIRTIO_DEVFILE_OP_SETTING_READ	53
#define VIRTIO_DEVFILE_OP_SETTING_WRITE	54
#define VIRTIO_DEVFILE_OP_SHADOW	56
#define VIRTIO_DEVFILE_OP_UNSHADOW	57
#define VIRTIO_DEVFILE_OP_SHADOW_READ	58
#define VIRTIO_DEVFILE_OP_SHADOW_WRITE	59

#define VIRTIO_DEVFILE_REQ_NONBLOCK	0x1	/* the file has O_NONBLOCK now */
#define VIRTIO_DEVFILE_REQ_POLL_IDLE	0x2	/* poll_idle is set */

/* Starts the readable part of every chain on a control or request queue. */
struct virtio_devfile_request {
	__le64 id;
	__le16 op;
	__le16 flags;
	__le32 handle;
	__le32 thread;
	__le32 poll_idle;
};

/* The result of a cancelled call that had no effect and may be restarted. */
#define VIRTIO_DEVFILE_ERESTART		512

/* Starts the writable part. A negative result is an errno of asm-generic. */
struct virtio_devfile_reply {
	__le64 result;
};

/* Features in HELLO. */
#define VIRTIO_DEVFILE_FEATURE_DIRECT	0x1	/* KEEP may list guest pages */
#define VIRTIO_DEVFILE_FEATURE_REVOKE	0x100000 /* MAP_REVOCABLE and MAP_PAGES */

struct virtio_devfile_hello {
	__le32 version;
	__le32 reserved;
	__le64 features;
};

#define VIRTIO_DEVFILE_NOTIFY_INTERRUPT	0
#define VIRTIO_DEVFILE_NOTIFY_POLL	1
#define VIRTIO_DEVFILE_NOTIFY_ADAPTIVE	2

struct virtio_devfile_hello_reply {
	__le32 version;
	__le32 notify;
	__le64 features;
	__le32 spin_us;
	__le32 max_calls;
	__le32 max_control_calls;
	__le32 max_transfer;
};

/* The features of the engine, which may be older than the host's daemon that answers HELLO. */
#define VIRTIO_DEVFILE_FEATURE_SPOOL	0x100	/* TRANSFER_SPOOL and OP_SPOOL_* */

struct virtio_devfile_features_reply {
	__le64 features;
	__le32 max_spool;
	__le32 reserved;
};

#define VIRTIO_DEVFILE_MAX_NODES	64
#define VIRTIO_DEVFILE_NAME_SIZE	64

struct virtio_devfile_node {
	__le32 id;
	__le32 spec;
	__u8 name[VIRTIO_DEVFILE_NAME_SIZE];
};

/* Followed by count nodes. */
struct virtio_devfile_nodes_reply {
	__le32 generation;
	__le32 count;
};

#define VIRTIO_DEVFILE_MAX_SPEC_SIZE	65536

struct virtio_devfile_spec {
	__le32 spec;
	__le32 reserved;
};

#define VIRTIO_DEVFILE_KIND_SIZE	32

struct virtio_devfile_kind {
	__u8 name[VIRTIO_DEVFILE_KIND_SIZE];
};

#define VIRTIO_DEVFILE_MAX_IDENTITY_SIZE 16384

/* The body of IDENTITY. virtio_devfile_identity.h describes the reply. */
struct virtio_devfile_identify {
	__le32 node;
	__le32 reserved;
};

struct virtio_devfile_watch {
	__le32 generation;
	__le32 reserved;
};

#define VIRTIO_DEVFILE_MAP_READ		0x1
#define VIRTIO_DEVFILE_MAP_WRITE	0x2
#define VIRTIO_DEVFILE_MAP_SHARED	0x4
#define VIRTIO_DEVFILE_MAP_REVOCABLE	0x8	/* the guest acts on REVOKED */
#define VIRTIO_DEVFILE_MAP_PAGES	0x10	/* the guest asks for MAPPED_PAGES */

/*
 * The result of MMAP and REFILL is a cache type, and perhaps this flag. It says that the mapping
 * has ordinary pages, which a program could also use for direct I/O.
 */
#define VIRTIO_DEVFILE_MAPPED_PAGES	0x4
#define VIRTIO_DEVFILE_CACHE_WB		0
#define VIRTIO_DEVFILE_CACHE_WC		1
#define VIRTIO_DEVFILE_CACHE_UC		2

struct virtio_devfile_mmap {
	__le64 offset;
	__le64 len;
	__le64 window_offset;
	__le32 window;
	__le32 flags;
};

#define VIRTIO_DEVFILE_MAX_REVOKED	64

/* MUNMAP, EVICT and REFILL. The answer to REVOKED is a list of these. */
struct virtio_devfile_munmap {
	__le64 window_offset;
	__le32 window;
	__le32 reserved;
};

#define VIRTIO_DEVFILE_OPEN_READ	0x01
#define VIRTIO_DEVFILE_OPEN_WRITE	0x02
#define VIRTIO_DEVFILE_OPEN_APPEND	0x04
#define VIRTIO_DEVFILE_OPEN_EXCL	0x08
#define VIRTIO_DEVFILE_OPEN_SYNC	0x10

/* The result of OPEN: what the real file can do. */
#define VIRTIO_DEVFILE_FILE_LSEEK	0x1
#define VIRTIO_DEVFILE_FILE_PREAD	0x2	/* and pwrite */
#define VIRTIO_DEVFILE_FILE_POLL	0x4

struct virtio_devfile_open {
	__le32 node;
	__le32 flags;
};

#define VIRTIO_DEVFILE_MAX_SEGMENTS	1024

#define VIRTIO_DEVFILE_TRANSFER_SYNC	0x1	/* answer once the data is durable */
#define VIRTIO_DEVFILE_TRANSFER_BATCH	0x2	/* the data is a list of messages */
#define VIRTIO_DEVFILE_TRANSFER_SPOOL	0x4	/* the data goes through a spool */

/* READ and WRITE. Followed by nr_segments lengths (__le32), padded to 8. */
struct virtio_devfile_transfer {
	__le64 offset;
	__le32 len;
	__le32 valid;
	__le32 nr_segments;
	__le32 flags;
};

/* A piece of the spool of the transfer with this id. In SPOOL_WRITE, followed by len bytes. */
struct virtio_devfile_spool {
	__le64 id;
	__le32 size;
	__le32 offset;
	__le32 len;
	__le32 reserved;
};

/* 64 KiB, and room for headers. */
#define VIRTIO_DEVFILE_MAX_BATCHED	65792

/* A message of a batch. Followed by len bytes, padded to 8. */
struct virtio_devfile_batched {
	__le32 len;
	__le32 reserved;
};

#define VIRTIO_DEVFILE_MAX_BUFFERS	2048

#define VIRTIO_DEVFILE_MAX_REFERENCES	64
#define VIRTIO_DEVFILE_VARIABLES	4

/* Handles for a descriptor that is not open, and for one that this device does not forward. */
#define VIRTIO_DEVFILE_HANDLE_CLOSED	0
#define VIRTIO_DEVFILE_HANDLE_FOREIGN	0xffffffff

/*
 * In a reference's word of the reply: the driver has returned a descriptor. These flags describe
 * it, together with VIRTIO_DEVFILE_FILE_*.
 */
#define VIRTIO_DEVFILE_MADE		0x0100
#define VIRTIO_DEVFILE_MADE_READ	0x0200
#define VIRTIO_DEVFILE_MADE_WRITE	0x0400
#define VIRTIO_DEVFILE_MADE_CLOEXEC	0x0800
#define VIRTIO_DEVFILE_MADE_NONBLOCK	0x1000

/* The driver has overwritten a reference instead of using it. */
#define VIRTIO_DEVFILE_IGNORED		0x2000

/*
 * IOCTL and COMMAND. Followed by nr_buffers buffers, by nr_references references
 * (__le32) padded to 8, and by the bytes that the driver may read.
 */
struct virtio_devfile_ioctl {
	__le64 arg;
	__le32 cmd;
	__le16 nr_buffers;
	__le16 nr_references;
	__le64 variables[VIRTIO_DEVFILE_VARIABLES];
};

struct virtio_devfile_buffer {
	__le32 len;
	__le32 valid;
};

#define VIRTIO_DEVFILE_KEEP_READ	0x1	/* the driver may read the memory */
#define VIRTIO_DEVFILE_KEEP_WRITE	0x2	/* the driver may write the memory */

/* Followed by nr_runs runs. */
struct virtio_devfile_keep {
	__le32 region;
	__le32 flags;
	__le32 len;
	__le32 page_offset;
	__le32 nr_runs;
	__le32 reserved;
};

/* Physically contiguous pages of the guest. */
struct virtio_devfile_run {
	__le64 address;
	__le64 len;
};

/* UNKEEP, STORE and FETCH. */
struct virtio_devfile_region {
	__le32 region;
	__le32 offset;
	__le32 len;
	__le32 reserved;
};

#define VIRTIO_DEVFILE_MAX_SHADOW_PIECE	262144

/*
 * For SHADOW: a range of the file, and VIRTIO_DEVFILE_MAP_*. For SHADOW_READ and SHADOW_WRITE: a
 * range of that mapping. SHADOW_WRITE is followed by the range's len bytes as they were last
 * read, and then by its len bytes as they are now.
 */
struct virtio_devfile_shadow {
	__le64 offset;
	__le64 len;
	__le32 id;
	__le32 flags;
};

#define VIRTIO_DEVFILE_CLOCKS		8

/* In nanoseconds, by clock id: CLOCK_REALTIME to CLOCK_BOOTTIME. */
struct virtio_devfile_clock_reply {
	__le64 now[VIRTIO_DEVFILE_CLOCKS];
};

#define VIRTIO_DEVFILE_POLL_ARM		0x1

struct virtio_devfile_poll {
	__le32 events;
	__le32 flags;
	__le32 sequence;
	__le32 reserved;
};

struct virtio_devfile_fasync {
	__le32 on;
	__le32 reserved;
};

struct virtio_devfile_llseek {
	__le64 offset;
	__le64 position;
	__le32 whence;
	__le32 reserved;
};

#define VIRTIO_DEVFILE_FLOCK_UNLOCK	0
#define VIRTIO_DEVFILE_FLOCK_SHARED	1
#define VIRTIO_DEVFILE_FLOCK_EXCLUSIVE	2

struct virtio_devfile_flock {
	__le32 kind;
	__le32 wait;
};

struct virtio_devfile_fsync {
	__le32 datasync;
	__le32 reserved;
};

#define VIRTIO_DEVFILE_SETTING_PATH_SIZE 64
#define VIRTIO_DEVFILE_MAX_SETTING_SIZE	4096

/* A sysfs file that the node's identity lists. In SETTING_WRITE, followed by len bytes. */
struct virtio_devfile_setting {
	__le32 node;
	__le32 len;
	__u8 path[VIRTIO_DEVFILE_SETTING_PATH_SIZE];
};

#define VIRTIO_DEVFILE_EVENT_READY	1	/* value: a poll mask */
#define VIRTIO_DEVFILE_EVENT_SIGIO	2	/* value: POLL_IN to POLL_HUP */
/* Only on a borrowed disk, which has no epoch: the driver must reset the device. */
#define VIRTIO_DEVFILE_EVENT_START_OVER	3

struct virtio_devfile_event {
	__le32 kind;
	__le32 handle;
	__le64 value;
};

#endif /* _UAPI_LINUX_VIRTIO_DEVFILE_H */
