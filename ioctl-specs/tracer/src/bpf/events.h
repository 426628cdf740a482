/* SPDX-License-Identifier: GPL-2.0 OR BSD-3-Clause */
/*
 * Definitions shared by the BPF program and user space. Keep record/abi.rs in step with this file.
 */
#ifndef EVENTS_H
#define EVENTS_H

#include <linux/types.h>

#define CHUNK_SIZE	256

/* The comment beside each kind gives the meanings of the event's a, b and c. */
enum kind {
	KIND_NODE,		/* file, device number */
	KIND_CLOSE,		/* file */
	KIND_USE,		/* file, operation */
	KIND_ENTER,		/* file, number | compat << 32, argument */
	KIND_EXIT,		/* result */
	KIND_READ,		/* address, length */
	KIND_WRITE,		/* address, length */
	KIND_STRING,		/* address, greatest length */
	KIND_PIN,		/* address, length, whether for writing */
	KIND_FAULT,		/* address, whether in writing */
	KIND_TAKE,		/* descriptor */
	KIND_MAKE,		/* descriptor, file */
	KIND_BYTES_BEFORE,	/* address, length; a chunk follows */
	KIND_BYTES_AFTER,	/* the same */
};

enum operation { OPERATION_READ, OPERATION_WRITE, OPERATION_MMAP, OPERATION_IOCTL };

struct event {
	__u32 kind;
	__u32 thread;
	__u64 a, b, c;
};

/* How to decode a probed function's arguments, which the comment beside each convention lists. */
enum convention {
	COPY_FROM,	/* (to, user, length) */
	COPY_TO,	/* (user, from, length) */
	GET_USER,	/* the address in rax */
	PUT_USER,	/* the address in rcx */
	SCAN,		/* (user, length) */
	STRING_COPY,	/* (to, user, limit) */
	STRING_SCAN,	/* (user, limit) */
	IOVECS,		/* (direction, user, count) */
	FROM_ITER,	/* (to, length, iter) */
	TO_ITER,	/* (from, length, iter) */
	PAGE_FROM_ITER,	/* (page, offset, length, iter) */
	PAGE_TO_ITER,	/* the same */
	PIN,		/* (user, pages, flags) */
	PIN_UNLOCKED,	/* (user, pages, array, flags) */
	TAKE,		/* (descriptor) */
	MAKE,		/* (descriptor, file) */
	CLOSE,		/* (file) */
};

struct site {
	__u32 convention;
	__u32 width;
};

#endif
