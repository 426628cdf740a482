/* SPDX-License-Identifier: GPL-2.0 */
/* Shadows: mappings of guest RAM that copy a real driver's pages. See shadow.c. */
#ifndef _DEVFILE_SHADOW_H
#define _DEVFILE_SHADOW_H

#include "../node/node.h"

struct vm_area_struct;

void devfile_shadows_init(struct devfile_shadows *shadows);
void devfile_shadows_exit(struct devfile_shadows *shadows);
int devfile_shadows_sync(struct devfile_shadows *shadows, bool after);
int devfile_shadow_mmap(struct vm_area_struct *vma, u32 flags);

#endif /* _DEVFILE_SHADOW_H */
