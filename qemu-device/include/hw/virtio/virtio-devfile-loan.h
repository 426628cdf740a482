/*
 * virtio-devfile: pages of this VM that another VM has mapped
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef HW_VIRTIO_DEVFILE_LOAN_H
#define HW_VIRTIO_DEVFILE_LOAN_H

/* Waiting for a lock in the kernel would take a thread. */
#define DEVFILE_LOAN_POLL_MS 10

/* @id is the inode number of the back end's fence, or 0 if it had none. */
bool devfile_loan_is_out(uint64_t id);

/* Blocks while the loan is out.  A @timeout_ms of 0 is for ever. */
void devfile_loan_await(uint64_t id, uint32_t timeout_ms);

#endif
