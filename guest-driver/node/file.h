/* SPDX-License-Identifier: GPL-2.0 */
/* The state of an open file, which all file operations share. */
#ifndef _DEVFILE_FILE_H
#define _DEVFILE_FILE_H

#include <linux/fs.h>
#include <linux/poll.h>
#include <linux/semaphore.h>

#include "../virtio/call.h"
#include "file_state.h"
#include "node.h"

/*
 * How many blocking reads of one file may be in flight, and likewise writes. Further callers wait
 * in the guest, as most real drivers would make them wait too.
 */
#define DEVFILE_TRANSFERS_PER_FILE	4

/* The poll events that are forwarded. The other bits are flags for the guest's own kernel. */
#define DEVFILE_POLL_MASK \
	(EPOLLIN | EPOLLPRI | EPOLLOUT | EPOLLERR | EPOLLHUP | EPOLLNVAL | EPOLLRDNORM | \
	 EPOLLRDBAND | EPOLLWRNORM | EPOLLWRBAND | EPOLLMSG | EPOLLRDHUP)

/**
 * struct devfile_readiness - what poll reports while the back end is slow to answer
 * @other_calls: counts the file's calls other than POLL
 * @lock: protects the fields below
 * @late: a POLL that its caller has stopped waiting for, or NULL; holds a reference
 * @events: the latest answer to a POLL
 * @as_of: @other_calls when that POLL was sent
 */
struct devfile_readiness {
	atomic_long_t other_calls;
	spinlock_t lock;	/* never taken in interrupts */
	struct devfile_call *late;
	__poll_t events;
	long as_of;
};

/**
 * struct devfile_variable_sets - copies of the spec's variables; see fops/variable_sets.c
 * @lock: protects the fields below
 * @list: the copies, each with its key
 * @count: the length of @list
 */
struct devfile_variable_sets {
	struct mutex lock;	/* never held across a call */
	struct devfile_variable_set *list;
	u32 count;
};

/**
 * struct devfile_file - an open file
 * @node: the node that was opened, or whose driver returned the file; holds a reference
 * @spec: the node's spec, or the spec for this kind of returned descriptor
 * @handle: identifies the file to the back end
 * @keep: a shim's device that is referenced while the file is open, or NULL
 * @release: the RELEASE call; allocated at open, so that closing cannot fail
 * @users: how many struct files share the handle; see devfile_kernel_dup()
 * @shim_data: see devfile_shim_set_file_data()
 * @wait: the tasks that poll the file
 * @sequence: counts the POLL calls that have asked the engine for a wake-up
 * @readiness: the last known poll state
 * @transfers: limits the blocking reads, and the blocking writes, that wait for admission or are
 *	in flight
 * @fasync: the receivers of SIGIO; protected by fasync_helper()'s locks
 * @keys: the addresses and descriptors that the file remembers between calls
 * @variables: the spec's variables; each is accessed with READ_ONCE() and WRITE_ONCE()
 * @compat_variables: likewise, those for converting the calls of 32-bit programs
 * @sets: what the spec has had remembered of @variables
 * @regions: the file's kept memory, by id
 * @next_region: protected by the lock of @regions
 *
 * @node to @release are constant.
 */
struct devfile_file {
	struct devfile_node *node;
	const struct devfile_spec *spec;
	u32 handle;
	struct device *keep;
	struct devfile_call *release;
	refcount_t users;
	void *shim_data;
	wait_queue_head_t wait;
	atomic64_t sequence;
	struct devfile_readiness readiness;
	struct semaphore transfers[2];
	struct fasync_struct *fasync;
	struct devfile_keys keys;
	u64 variables[DEVFILE_SPEC_VARIABLES];
	u64 compat_variables[DEVFILE_SPEC_VARIABLES];
	struct devfile_variable_sets sets;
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
int devfile_translate_device(struct file *file, void *field);

#endif /* _DEVFILE_FILE_H */
