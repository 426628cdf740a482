/* SPDX-License-Identifier: GPL-2.0 */
#ifndef _DEVFILE_FILE_H
#define _DEVFILE_FILE_H

#include <linux/fs.h>
#include <linux/poll.h>
#include <linux/semaphore.h>

#include "../virtio/call.h"
#include "file_state.h"
#include "node.h"

/* Further readers or writers of one file wait for these, as most drivers would have them do. */
#define DEVFILE_TRANSFERS_PER_FILE	4

/* The events that cross the wire; the other bits steer the guest's own kernel. */
#define DEVFILE_POLL_MASK \
	(EPOLLIN | EPOLLPRI | EPOLLOUT | EPOLLERR | EPOLLHUP | EPOLLNVAL | EPOLLRDNORM | \
	 EPOLLRDBAND | EPOLLWRNORM | EPOLLWRBAND | EPOLLMSG | EPOLLRDHUP)

/**
 * struct devfile_readiness - what poll falls back on while the far side is late
 * @other_calls: counts the file's calls that are no POLL
 * @lock: protects the rest
 * @late: a POLL that its caller has stopped waiting for, or NULL; referenced
 * @events: the latest answer to a POLL
 * @as_of: @other_calls when that POLL was sent
 */
struct devfile_readiness {
	atomic_long_t other_calls;
	spinlock_t lock;	/* not taken in interrupts */
	struct devfile_call *late;
	__poll_t events;
	long as_of;
};

/**
 * struct devfile_file - an open file
 * @node: the one that was opened, or whose driver has made the file; referenced
 * @spec: the node's, or that of the file's kind
 * @handle: its name on the wire
 * @keep: a shim's device that is referenced while the file is open, or NULL
 * @release: allocated at open, so that closing cannot fail
 * @wait: those who poll it
 * @sequence: counts its armings
 * @readiness: what is known of it without an answer
 * @transfers: bounds its blocking reads, and its blocking writes, that seek admission
 * @fasync: those who get its SIGIO; protected by fasync_helper()'s locks
 * @keys: what it remembers between calls
 * @variables: its spec's; each is read and written whole
 * @regions: its kept memory, by id
 * @next_region: protected by the lock of @regions
 *
 * The first five are constant.
 */
struct devfile_file {
	struct devfile_node *node;
	const struct devfile_spec *spec;
	u32 handle;
	struct device *keep;
	struct devfile_call *release;
	wait_queue_head_t wait;
	atomic64_t sequence;
	struct devfile_readiness readiness;
	struct semaphore transfers[2];
	struct fasync_struct *fasync;
	struct devfile_keys keys;
	u64 variables[DEVFILE_SPEC_VARIABLES];
	struct xarray regions;
	u32 next_region;
};

static inline struct devfile_node *devfile_file_node(const struct file *file)
{
	const struct devfile_file *df = file->private_data;

	return df->node;
}

static inline const struct devfile_spec *devfile_file_spec(const struct file *file)
{
	const struct devfile_file *df = file->private_data;

	return df->spec;
}

/* file.c */
struct devfile_file *devfile_file_alloc(struct devfile_node *node, const struct devfile_spec *spec);
void devfile_file_free(struct devfile_file *df);
void devfile_file_close(struct devfile_file *df);
struct devfile_call *devfile_handle_call(struct devfile_file *df, struct file *file, u16 op,
					 size_t body_len, size_t results_len);
struct devfile_call *devfile_file_call(struct file *file, u16 op, size_t body_len,
				       size_t results_len);

/* translate_number.c */
void devfile_renumber(struct file *file, void *field, bool to_remote);

#endif /* _DEVFILE_FILE_H */
