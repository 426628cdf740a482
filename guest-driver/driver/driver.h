/* SPDX-License-Identifier: GPL-2.0 */
/* The top layer, which binds to virtio devices and drives the layers below. */
#ifndef _DEVFILE_DRIVER_H
#define _DEVFILE_DRIVER_H

#include "../virtio/device.h"

/* probe.c */
int devfile_driver_init(void);
void devfile_driver_exit(void);

/* control.c */
void devfile_control_work(struct work_struct *work);

/* events.c */
void devfile_events_fill(struct devfile_device *dev, struct virtqueue *vq);
void devfile_events_interrupt(struct virtqueue *vq);
void devfile_events_hang_up(struct devfile_device *dev);

#endif /* _DEVFILE_DRIVER_H */
