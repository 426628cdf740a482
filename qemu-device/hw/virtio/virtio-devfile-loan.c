/*
 * virtio-devfile: pages of this VM that another VM has mapped
 *
 * A relay lends a driver VM's pages to a guest by having the guest's QEMU map
 * them through an open file that locks one byte of the driver VM's memory file.
 * A mapping keeps its file open, so the lock survives the death of the relay,
 * and is released only when the guest's last mapping is removed.  The driver
 * VM's QEMU tests the lock to learn when its VM may reuse the pages.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "hw/virtio/virtio-devfile-loan.h"
#include "system/ramblock.h"
#include "system/ramlist.h"

static int is_locked(RAMBlock *block, void *opaque)
{
    const uint64_t *id = opaque;
    int fd = qemu_ram_get_fd(block);

    return fd >= 0 && qemu_lock_fd_test(fd, *id, 1, true) == -EAGAIN;
}

bool devfile_loan_active(uint64_t id)
{
    return id && qemu_ram_foreach_block(is_locked, &id);
}

void devfile_loan_await(uint64_t id, uint32_t timeout_ms)
{
    for (uint64_t waited = 0;
         (!timeout_ms || waited < timeout_ms) && devfile_loan_active(id);
         waited += DEVFILE_LOAN_POLL_MS) {
        g_usleep(DEVFILE_LOAN_POLL_MS * 1000);
    }
}
