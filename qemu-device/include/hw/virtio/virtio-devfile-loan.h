/*
 * virtio-devfile: pages of this VM that another VM has mapped
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef HW_VIRTIO_DEVFILE_LOAN_H
#define HW_VIRTIO_DEVFILE_LOAN_H

/* The lock is polled, because a blocking wait for it would need a thread. */
#define DEVFILE_LOAN_POLL_MS 10

/*
 * Returns whether a guest still maps pages that a back end has lent to it.  @id
 * is the inode number of that back end's fence, or 0 if it had none.
 */
bool devfile_loan_active(uint64_t id);

/* Blocks until the loan has ended.  A @timeout_ms of 0 means no limit. */
void devfile_loan_await(uint64_t id, uint32_t timeout_ms);

#endif
