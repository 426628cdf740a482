/* SPDX-License-Identifier: GPL-2.0 WITH Linux-syscall-note */
/*
 * Links between VMs.  See Documentation/virt/kvm/link.rst.
 *
 * The ioctl numbers are provisional, as are KVM_CAP_LINK and KVM_HC_LINK.
 */
#ifndef _UAPI_LINUX_KVM_LINK_H
#define _UAPI_LINUX_KVM_LINK_H

#include <linux/ioctl.h>
#include <linux/types.h>

#define KVM_LINK_MAX_QUEUES	32
#define KVM_LINK_MAX_CHANNELS	2
#define KVM_LINK_MAX_GRANTS	1024
#define KVM_LINK_MAX_CHAIN	8192		/* descriptors */
#define KVM_LINK_MAX_CALL_PAGES	64
#define KVM_LINK_MAX_POLL_NS	500000
#define KVM_LINK_MAX_MAP_PAGES	(1 << 20)	/* over all maps of a link */

#define KVM_LINK_PORT_SERVER	(1 << 0)
#define KVM_LINK_PORT_LOG_DIRTY	(1 << 1)

struct kvm_link_port_args {
	__u32 flags;
	__u32 id;
};

struct kvm_link_queue_args {
	__u64 desc;
	__u64 avail;
	__u64 used;
	__u16 index;
	__u16 channel;
	__u16 size;
	__u16 next_avail;
	__s32 kick_fd;
	__s32 call_fd;
};

struct kvm_link_irq_args {
	__u32 channel;
	__s32 fd;
};

struct kvm_link_run {
	__u64 gpa;
	__u64 len;
};

#define KVM_LINK_MAP_WRITE	(1 << 0)

struct kvm_link_map_args {
	__u64 runs;
	__u32 nr_runs;
	__u32 flags;
};

struct kvm_link_stats {
	__u64 hypercalls;
	__u64 requests;
	__u64 bytes_read;
	__u64 bytes_written;
	__u64 kicks;
	__u64 interrupts;
	__u64 mapped_pages;
	__u64 broken_queues;
};

#define KVM_LINK_IO		0xAE	/* KVMIO */

/* ioctl on a VM fd */
#define KVM_CREATE_LINK_PORT	_IOW(KVM_LINK_IO, 0xf0, struct kvm_link_port_args)
/* ioctls on a port fd */
#define KVM_LINK_REVOKE		_IO(KVM_LINK_IO, 0xf1)
#define KVM_LINK_CONNECT	_IO(KVM_LINK_IO, 0xf2)
/* ioctls on a link fd, which also accepts KVM_LINK_REVOKE */
#define KVM_LINK_START_QUEUE	_IOW(KVM_LINK_IO, 0xf3, struct kvm_link_queue_args)
#define KVM_LINK_STOP_QUEUE	_IO(KVM_LINK_IO, 0xf4)
#define KVM_LINK_SET_IRQ	_IOW(KVM_LINK_IO, 0xf5, struct kvm_link_irq_args)
#define KVM_LINK_MAP		_IOW(KVM_LINK_IO, 0xf6, struct kvm_link_map_args)
#define KVM_LINK_GET_STATS	_IOR(KVM_LINK_IO, 0xf7, struct kvm_link_stats)

/* KVM_HC_LINK */

#define KVM_LINK_OP_TAKE	0
#define KVM_LINK_OP_READ	1
#define KVM_LINK_OP_WRITE	2
#define KVM_LINK_OP_COMPLETE	3

#define KVM_LINK_CALL_QUIET	(1 << 0)

/* Bits of what KVM_LINK_OP_TAKE returns. */
#define KVM_LINK_TAKEN		(1 << 0)
#define KVM_LINK_MORE		(1 << 1)

struct kvm_link_call {
	__u32 port;
	__u8 op;
	__u8 flags;
	__u16 channel;
	__u32 poll_ns;
	__u32 offset;
	__u32 len;
	__u32 used;
	/* The next three fields are outputs of KVM_LINK_OP_TAKE. */
	__u64 grant;
	__u32 readable;
	__u32 writable;
	__u64 pages[];
};

#endif /* _UAPI_LINUX_KVM_LINK_H */
