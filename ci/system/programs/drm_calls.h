/* SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause */
/* Helpers for the DRM test programs. Each program is run as PROGRAM CASE NODE. */
#include <drm/drm.h>
#include <glob.h>
#include <sys/sysmacros.h>

#include "test.h"

#define ADDRESS(p)	((uintptr_t)(p))
#define PATIENCE_MS	60000

#define CHECK(condition) do {						\
	if (!(condition))						\
		errx(1, "line %d: not true: %s", __LINE__, #condition);	\
	printf("%s\n", #condition);					\
} while (0)

#define FAILS(call, error)	((long)(call) == -1 && errno == (error))

struct test_case {
	const char *name;
	void (*run)(void);
};

struct dumb {
	uint32_t handle, pitch;
	size_t size;
	uint64_t offset;
};

static const char *node;

static inline int open_card(void)
{
	return MUST(open(node, O_RDWR));
}

/* Finds the card's render node through sysfs, as libdrm does. */
static inline int open_render_node(void)
{
	struct stat card;
	char path[128];
	glob_t found;

	MUST(stat(node, &card));
	snprintf(path, sizeof(path), "/sys/dev/char/%u:%u/device/drm/renderD*",
		 major(card.st_rdev), minor(card.st_rdev));
	if (glob(path, 0, NULL, &found) || found.gl_pathc != 1)
		errx(1, "%s is not one node", path);
	snprintf(path, sizeof(path), "/dev/dri%s", strrchr(found.gl_pathv[0], '/'));
	return MUST(open(path, O_RDWR));
}

static inline struct dumb create_dumb(int fd, uint32_t width, uint32_t height)
{
	struct drm_mode_create_dumb create = { .width = width, .height = height, .bpp = 32 };
	struct drm_mode_map_dumb map = {};

	MUST(ioctl(fd, DRM_IOCTL_MODE_CREATE_DUMB, &create));
	map.handle = create.handle;
	MUST(ioctl(fd, DRM_IOCTL_MODE_MAP_DUMB, &map));
	return (struct dumb){ create.handle, create.pitch, create.size, map.offset };
}

static inline void *map(int fd, size_t size, uint64_t offset)
{
	return mmap64(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, offset);
}

static inline bool readable(int fd, int timeout_ms)
{
	return MUST(poll(&(struct pollfd){ .fd = fd, .events = POLLIN }, 1, timeout_ms));
}

static inline int64_t now_ns(void)
{
	return clock_ns(CLOCK_MONOTONIC);
}

/*
 * Whether time_ns lies between start_ns and now. The slack is there because a time that has been
 * translated to the guest's clock may be off by a round trip.
 */
static inline bool is_since(int64_t start_ns, int64_t time_ns)
{
	const int64_t slack = 250000000;

	return time_ns > start_ns - slack && time_ns < now_ns() + slack;
}

static inline int run_case(const struct test_case *cases, size_t count, int argc, char **argv)
{
	setvbuf(stdout, NULL, _IOLBF, 0);
	for (size_t i = 0; argc == 3 && i < count; i++) {
		if (!strcmp(cases[i].name, argv[1])) {
			node = argv[2];
			cases[i].run();
			return 0;
		}
	}
	errx(2, "give a case and a node");
}
