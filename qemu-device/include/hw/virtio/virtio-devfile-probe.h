/*
 * virtio-devfile: testing whether a vCPU can access a range of host memory
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef HW_VIRTIO_DEVFILE_PROBE_H
#define HW_VIRTIO_DEVFILE_PROBE_H

typedef enum DevfileProbe {
    /* A vCPU would fault somewhere in the range. */
    DEVFILE_PROBE_BAD,
    /* Ordinary pages, all of which exist. */
    DEVFILE_PROBE_PAGES,
    /* A VM_PFNMAP mapping, in which no fault was found. */
    DEVFILE_PROBE_PFNS,
} DevfileProbe;

/* Faults the whole range in.  Call with the BQL held. */
DevfileProbe devfile_probe(void *addr, uint64_t len);

#endif
