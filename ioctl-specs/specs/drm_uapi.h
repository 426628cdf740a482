/* SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause */
/* Finds the DRM headers for drm.spec, and defines the names that they lack. */

/* Debian 12 has the DRM headers only in libdrm-dev. */
#if __has_include(<drm/drm.h>)
#include <drm/drm.h>
#else
#include <libdrm/drm.h>
#endif

/* What read() returns. Only drivers' own ioctls ask for events of other sizes. */
union drm_core_event {
	struct drm_event base;
	struct drm_event_vblank vblank;
	struct drm_event_crtc_sequence crtc;
};

_Static_assert(sizeof(struct drm_event_vblank) == sizeof(struct drm_event_crtc_sequence),
	       "events are translated as records of one size");

#if defined(DRM_IOCTL_MODE_CLOSEFB)
#define DRM_FIRST_UNKNOWN	(_IOC_NR(DRM_IOCTL_MODE_CLOSEFB) + 1)
#elif defined(DRM_IOCTL_SYNCOBJ_EVENTFD)
#define DRM_FIRST_UNKNOWN	(_IOC_NR(DRM_IOCTL_SYNCOBJ_EVENTFD) + 1)
#else
#define DRM_FIRST_UNKNOWN	(_IOC_NR(DRM_IOCTL_MODE_GETFB2) + 1)
#endif
#define DRM_LAST_COMMAND	(DRM_COMMAND_END - 1)

#define DRM_PRIVATE(dir, nr, size)	_IOC(dir, DRM_IOCTL_BASE, nr, size)
#define DRM_UNKNOWN(nr, size)		_IOC(_IOC_READ | _IOC_WRITE, DRM_IOCTL_BASE, nr, size)
