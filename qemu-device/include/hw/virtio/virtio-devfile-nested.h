/*
 * virtio-devfile: window pages that a nested VM may hold
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef HW_VIRTIO_DEVFILE_NESTED_H
#define HW_VIRTIO_DEVFILE_NESTED_H

/*
 * Call before unmapping pages from a window.  Ensures that no nested VM can go
 * on using any page that the caller unmaps before it drops the BQL.
 */
void devfile_nested_check_pages(void);

/* Fails for a CPU model on which devfile_nested_check_pages() cannot work. */
bool devfile_nested_check_cpu(Error **errp);

#endif
