/* SPDX-License-Identifier: GPL-2.0 */
/* Takes pages away from mappings. See revoke.c. */
#ifndef _DEVFILE_REVOKE_H
#define _DEVFILE_REVOKE_H

#include "../virtio/window.h"

void devfile_revoke_init(struct devfile_windows *windows);
void devfile_window_state_work(struct work_struct *work);
void devfile_windows_revoke(struct devfile_windows *windows);

#endif /* _DEVFILE_REVOKE_H */
