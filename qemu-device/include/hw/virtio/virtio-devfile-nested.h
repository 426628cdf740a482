/*
 * virtio-devfile: pages that the guest has given to a VM of its own
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef HW_VIRTIO_DEVFILE_NESTED_H
#define HW_VIRTIO_DEVFILE_NESTED_H

/* No nested VM can use a page that is unmapped before the BQL is dropped. */
void devfile_nested_check_pages(void);

/* Refuses a processor for which that promise would not hold. */
bool devfile_nested_check_cpu(Error **errp);

#endif
