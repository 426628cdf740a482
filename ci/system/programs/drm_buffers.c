// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
/* DRM without a display: versioned structs, dumb buffers, PRIME, sync files and sync objects. */
#include "drm_calls.h"

#include <drm/vgem_drm.h>
#include <linux/dma-buf.h>
#include <linux/sync_file.h>

#define RESIZED(cmd, size)	_IOC(_IOC_DIR(cmd), _IOC_TYPE(cmd), _IOC_NR(cmd), size)

static void structs(void)
{
	int fd = open_card();
	char name[8] = "-------";
	struct drm_version version = {};
	struct drm_set_version wanted = { .drm_di_major = 99 };
	struct {
		struct drm_get_cap cap;
		uint64_t newer;
	} longer = { .cap.capability = DRM_CAP_PRIME };
	struct drm_get_cap shorter = { .capability = DRM_CAP_PRIME, .value = 77 };

	MUST(ioctl(fd, DRM_IOCTL_VERSION, &version));
	printf("lengths: %zu %zu\n", (size_t)version.name_len, (size_t)version.desc_len);
	version = (struct drm_version){ .name = name, .name_len = 2 };
	MUST(ioctl(fd, DRM_IOCTL_VERSION, &version));
	CHECK(!strcmp(name, "vg-----") && version.name_len == 4);
	version = (struct drm_version){ .name = (char *)8, .name_len = 4 };
	CHECK(FAILS(ioctl(fd, DRM_IOCTL_VERSION, &version), EFAULT));
	CHECK(FAILS(ioctl(fd, DRM_IOCTL_VERSION, NULL), EFAULT));

	MUST(ioctl(fd, RESIZED(DRM_IOCTL_GET_CAP, sizeof(longer)), &longer));
	CHECK(longer.cap.value == (DRM_PRIME_CAP_IMPORT | DRM_PRIME_CAP_EXPORT));
	MUST(ioctl(fd, RESIZED(DRM_IOCTL_GET_CAP, sizeof(shorter.capability)), &shorter));
	CHECK(shorter.value == 77);

	CHECK(FAILS(ioctl(fd, DRM_IOCTL_SET_VERSION, &wanted), EINVAL));
	CHECK(wanted.drm_di_major == 1);
	CHECK(FAILS(ioctl(fd, DRM_IOCTL_ADD_MAP, &(struct drm_map){}), EINVAL));
	CHECK(FAILS(ioctl(fd, DRM_IOWR(0xff, int), &fd), EINVAL));
}

/* The suite runs this case without CAP_SYS_ADMIN, because the daemon lacks it too. */
static void masters(void)
{
	int first = open_card(), second = open_card(), third;
	struct drm_auth auth;

	MUST(ioctl(second, DRM_IOCTL_GET_MAGIC, &auth));
	CHECK(FAILS(ioctl(second, DRM_IOCTL_AUTH_MAGIC, &auth), EACCES));
	CHECK(ioctl(first, DRM_IOCTL_AUTH_MAGIC, &auth) == 0);
	CHECK(FAILS(ioctl(second, DRM_IOCTL_SET_MASTER), EACCES));
	CHECK(ioctl(first, DRM_IOCTL_DROP_MASTER) == 0);
	third = open_card();
	CHECK(FAILS(ioctl(first, DRM_IOCTL_SET_MASTER), EBUSY));
	MUST(close(third));
	CHECK(ioctl(first, DRM_IOCTL_SET_MASTER) == 0);
	CHECK(FAILS(ioctl(open_render_node(), DRM_IOCTL_GET_MAGIC, &auth), EACCES));
}

static void fill(uint32_t *words, size_t size)
{
	for (size_t i = 0; i < size / 4; i++)
		words[i] = i * 2654435761u;
}

static bool is_filled(const uint32_t *words, size_t size)
{
	for (size_t i = 0; i < size / 4; i++)
		if (words[i] != (uint32_t)(i * 2654435761u))
			return false;
	return true;
}

static void dumb_buffers(void)
{
	int fd = open_card();
	struct dumb dumb = create_dumb(fd, 1920, 1080);
	uint32_t *first = MUST(map(fd, dumb.size, dumb.offset));
	uint32_t *second = MUST(map(fd, dumb.size, dumb.offset));

	printf("pitch %u, size %zu\n", dumb.pitch, dumb.size);
	CHECK(dumb.offset > UINT32_MAX);
	fill(first, dumb.size);
	CHECK(is_filled(second, dumb.size));
	CHECK(FAILS(map(open_card(), dumb.size, dumb.offset), EACCES));
	CHECK(FAILS(map(fd, 2 * dumb.size, dumb.offset), EINVAL));
	CHECK(FAILS(map(fd, 4096, dumb.offset & UINT32_MAX), EINVAL));

	MUST(munmap(second, dumb.size));
	MUST(ioctl(fd, DRM_IOCTL_MODE_DESTROY_DUMB, &dumb.handle));
	CHECK(FAILS(map(fd, dumb.size, dumb.offset), EACCES));
	MUST(close(fd));
	CHECK(is_filled(first, dumb.size));
}

static int export(int fd, uint32_t handle, uint32_t flags)
{
	struct drm_prime_handle prime = { .handle = handle, .flags = flags };

	return ioctl(fd, DRM_IOCTL_PRIME_HANDLE_TO_FD, &prime) ?: prime.fd;
}

static int import(int fd, int dmabuf)
{
	struct drm_prime_handle prime = { .fd = dmabuf };

	return ioctl(fd, DRM_IOCTL_PRIME_FD_TO_HANDLE, &prime) ?: (int)prime.handle;
}

static void prime(void)
{
	int card = open_card(), render = open_render_node();
	struct dumb dumb = create_dumb(card, 256, 256);
	int read_only = MUST(export(card, create_dumb(card, 8, 8).handle, 0));
	int dmabuf = MUST(export(card, dumb.handle, DRM_CLOEXEC | DRM_RDWR));
	int handle = MUST(import(render, dmabuf));
	struct dma_buf_sync sync = { DMA_BUF_SYNC_START | DMA_BUF_SYNC_READ };

	CHECK(fcntl(dmabuf, F_GETFD) == FD_CLOEXEC && fcntl(read_only, F_GETFD) == 0);
	CHECK(FAILS(map(read_only, 4096, 0), EACCES));
	CHECK(lseek(dmabuf, 0, SEEK_END) == (off_t)dumb.size);
	CHECK(import(card, dup(dmabuf)) == (int)dumb.handle);
	CHECK(FAILS(export(card, 99, 0), ENOENT));
	CHECK(FAILS(import(card, 99), EBADF));
	CHECK(FAILS(import(card, STDOUT_FILENO), EINVAL));
	CHECK(FAILS(import(card, render), EINVAL));

	fill(MUST(map(card, dumb.size, dumb.offset)), dumb.size);
	MUST(close(card));
	MUST(close(dmabuf));
	dmabuf = MUST(export(render, handle, DRM_RDWR));
	CHECK(ioctl(dmabuf, DMA_BUF_IOCTL_SYNC, &sync) == 0);
	CHECK(is_filled(MUST(map(dmabuf, dumb.size, 0)), dumb.size));
}

/*
 * Only vgem's private ioctls make a fence that is not yet signalled, so fence_peer() makes the
 * fence where the device lives. fence_peer() and sync_files() share the buffer with the first flink
 * name, and take turns by writing these values to its first word.
 */
enum turn { IDLE, ATTACH, ATTACHED, SIGNAL };
#define SHARED_NAME 1

static void await(volatile uint32_t *turn, enum turn wanted)
{
	while (*turn != wanted)
		usleep(10000);
}

static void fence_peer(void)
{
	int fd = open_card();
	struct dumb dumb = create_dumb(fd, 32, 32);
	volatile uint32_t *turn = MUST(map(fd, dumb.size, dumb.offset));
	struct drm_gem_flink flink = { .handle = dumb.handle };
	struct drm_vgem_fence_attach attach = { .handle = dumb.handle, .flags = VGEM_FENCE_WRITE };

	MUST(ioctl(fd, DRM_IOCTL_GEM_FLINK, &flink));
	/* Lets sync_files() become master, which it must be to open a flink name. */
	MUST(ioctl(fd, DRM_IOCTL_DROP_MASTER));
	CHECK(flink.name == SHARED_NAME);
	await(turn, ATTACH);
	MUST(ioctl(fd, DRM_IOCTL_VGEM_FENCE_ATTACH, &attach));
	*turn = ATTACHED;
	await(turn, SIGNAL);
	/* Gives sync_files() time to fall asleep in poll(). */
	usleep(200000);
	CHECK(ioctl(fd, DRM_IOCTL_VGEM_FENCE_SIGNAL,
		    &(struct drm_vgem_fence_signal){ .fence = attach.out_fence }) == 0);
}

static int export_fences(int dmabuf)
{
	struct dma_buf_export_sync_file export = { .flags = DMA_BUF_SYNC_READ };

	MUST(ioctl(dmabuf, DMA_BUF_IOCTL_EXPORT_SYNC_FILE, &export));
	return export.fd;
}

static struct sync_fence_info only_fence(int sync_file)
{
	struct sync_fence_info fence;
	struct sync_file_info info = {};

	MUST(ioctl(sync_file, SYNC_IOC_FILE_INFO, &info));
	CHECK(info.num_fences == 1);
	info.sync_fence_info = ADDRESS(&fence);
	MUST(ioctl(sync_file, SYNC_IOC_FILE_INFO, &info));
	printf("%s: status %d\n", fence.driver_name, fence.status);
	return fence;
}

static void sync_files(void)
{
	int fd = open_card(), shared, other, fence;
	struct drm_gem_open named = { .name = SHARED_NAME };
	struct dma_buf_import_sync_file import = { .flags = DMA_BUF_SYNC_WRITE };
	struct sync_merge_data merge = { .name = "merged" };
	volatile uint32_t *turn;
	int64_t start;

	MUST(ioctl(fd, DRM_IOCTL_GEM_OPEN, &named));
	shared = MUST(export(fd, named.handle, DRM_RDWR));
	other = MUST(export(fd, create_dumb(fd, 32, 32).handle, DRM_RDWR));
	turn = MUST(map(shared, named.size, 0));
	merge.fd2 = export_fences(other);
	CHECK(readable(shared, 0) && readable(merge.fd2, 0));

	*turn = ATTACH;
	await(turn, ATTACHED);
	fence = export_fences(shared);
	CHECK(only_fence(fence).status == 0);
	MUST(ioctl(fence, SYNC_IOC_MERGE, &merge));
	import.fd = merge.fence;
	MUST(ioctl(other, DMA_BUF_IOCTL_IMPORT_SYNC_FILE, &import));
	CHECK(!readable(fence, 0) && !readable(merge.fence, 0) && !readable(other, 0));

	start = now_ns();
	*turn = SIGNAL;
	CHECK(readable(merge.fence, PATIENCE_MS));
	CHECK(readable(fence, 0) && readable(other, 0) && readable(shared, 0));
	CHECK(is_since(start, only_fence(fence).timestamp_ns));
}

static uint32_t create_syncobj(int fd)
{
	struct drm_syncobj_create create = {};

	MUST(ioctl(fd, DRM_IOCTL_SYNCOBJ_CREATE, &create));
	return create.handle;
}

static int wait_syncobj(int fd, uint32_t handle, int64_t deadline_ns)
{
	struct drm_syncobj_wait wait = {
		.handles = ADDRESS(&handle),
		.count_handles = 1,
		.timeout_nsec = deadline_ns,
		.flags = DRM_SYNCOBJ_WAIT_FLAGS_WAIT_FOR_SUBMIT,
	};

	return ioctl(fd, DRM_IOCTL_SYNCOBJ_WAIT, &wait);
}

static int signaller;
static uint32_t signalled;

static void *signal_soon(void *unused)
{
	struct drm_syncobj_array array = { .handles = ADDRESS(&signalled), .count_handles = 1 };

	usleep(200000);
	MUST(ioctl(signaller, DRM_IOCTL_SYNCOBJ_SIGNAL, &array));
	return unused;
}

static void sync_objects(void)
{
	int fd = open_render_node();
	uint32_t timelines[] = { create_syncobj(fd), create_syncobj(fd) };
	uint64_t points[] = { 5, 1ULL << 40 }, seen[2];
	struct drm_syncobj_timeline_array array = { ADDRESS(timelines), ADDRESS(points), 2, 0 };
	struct drm_syncobj_handle shared = {}, as_file = {};
	pthread_t thread;

	signaller = open_card();
	shared.handle = signalled = create_syncobj(signaller);
	MUST(ioctl(signaller, DRM_IOCTL_SYNCOBJ_HANDLE_TO_FD, &shared));
	MUST(ioctl(fd, DRM_IOCTL_SYNCOBJ_FD_TO_HANDLE, &shared));
	CHECK(FAILS(wait_syncobj(fd, shared.handle, 0), ETIME));
	pthread_create(&thread, NULL, signal_soon, NULL);
	CHECK(wait_syncobj(fd, shared.handle, INT64_MAX) == 0);

	as_file.handle = shared.handle;
	as_file.flags = DRM_SYNCOBJ_HANDLE_TO_FD_FLAGS_EXPORT_SYNC_FILE;
	MUST(ioctl(fd, DRM_IOCTL_SYNCOBJ_HANDLE_TO_FD, &as_file));
	CHECK(only_fence(as_file.fd).status == 1);
	as_file.handle = create_syncobj(fd);
	as_file.flags = DRM_SYNCOBJ_FD_TO_HANDLE_FLAGS_IMPORT_SYNC_FILE;
	MUST(ioctl(fd, DRM_IOCTL_SYNCOBJ_FD_TO_HANDLE, &as_file));
	CHECK(wait_syncobj(fd, as_file.handle, 0) == 0);

	MUST(ioctl(fd, DRM_IOCTL_SYNCOBJ_TIMELINE_SIGNAL, &array));
	array.points = ADDRESS(seen);
	MUST(ioctl(fd, DRM_IOCTL_SYNCOBJ_QUERY, &array));
	CHECK(!memcmp(seen, points, sizeof(seen)));
}

/*
 * Calls that only a guest is refused, so this case is not run natively. The node is virtio-gpu's,
 * whose fourth private ioctl is GETPARAM.
 */
static void refusals(void)
{
	int fd = open_render_node();
	struct drm_prime_handle prime = { .handle = create_dumb(open_card(), 8, 8).handle };
	uint64_t parameter[2] = { 1, ADDRESS(&prime) };

	CHECK(FAILS(ioctl(fd, DRM_IOWR(DRM_COMMAND_BASE + 3, parameter), parameter), EINVAL));
	CHECK(FAILS(ioctl(fd, RESIZED(DRM_IOCTL_PRIME_HANDLE_TO_FD, 8), &prime), EINVAL));
	CHECK(FAILS(wait_syncobj(fd, create_syncobj(fd), now_ns()), EOPNOTSUPP));
}

int main(int argc, char **argv)
{
	static const struct test_case cases[] = {
		{ "structs", structs },
		{ "masters", masters },
		{ "dumb-buffers", dumb_buffers },
		{ "prime", prime },
		{ "fence-peer", fence_peer },
		{ "sync-files", sync_files },
		{ "sync-objects", sync_objects },
		{ "refusals", refusals },
	};

	return run_case(cases, COUNT(cases), argc, argv);
}
