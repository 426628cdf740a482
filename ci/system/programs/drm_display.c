// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
/* Mode setting: count-then-fill, flips and their events, atomic commits, vblanks and leases. */
#include "drm_calls.h"

#include <linux/dma-buf.h>

#define MAX_ITEMS	64
#define UNTOUCHED	0xeeeeeeee

static int fd;
static uint32_t crtc, connector, plane, framebuffers[2];
static struct drm_mode_modeinfo mode;
static struct dumb dumbs[2];

static uint32_t property(uint32_t object, const char *name)
{
	uint32_t ids[MAX_ITEMS];
	uint64_t values[MAX_ITEMS];
	struct drm_mode_obj_get_properties all = {
		ADDRESS(ids), ADDRESS(values), MAX_ITEMS, object, DRM_MODE_OBJECT_ANY
	};

	MUST(ioctl(fd, DRM_IOCTL_MODE_OBJ_GETPROPERTIES, &all));
	for (uint32_t i = 0; i < all.count_props; i++) {
		struct drm_mode_get_property one = { .prop_id = ids[i] };

		MUST(ioctl(fd, DRM_IOCTL_MODE_GETPROPERTY, &one));
		if (!strcmp(one.name, name))
			return ids[i];
	}
	errx(1, "no property %s", name);
}

/* Shows the first of two framebuffers, in the smallest mode. */
static void set_mode(void)
{
	struct drm_mode_modeinfo modes[MAX_ITEMS];
	struct drm_mode_card_res card = {
		.crtc_id_ptr = ADDRESS(&crtc), .count_crtcs = 1,
		.connector_id_ptr = ADDRESS(&connector), .count_connectors = 1,
	};
	struct drm_mode_get_plane_res planes = { ADDRESS(&plane), 1 };
	struct drm_mode_get_connector output = {};
	struct drm_mode_crtc set = { .set_connectors_ptr = ADDRESS(&connector), .mode_valid = 1 };

	fd = open_card();
	MUST(ioctl(fd, DRM_IOCTL_SET_CLIENT_CAP,
		   &(struct drm_set_client_cap){ DRM_CLIENT_CAP_ATOMIC, 1 }));
	MUST(ioctl(fd, DRM_IOCTL_MODE_GETRESOURCES, &card));
	MUST(ioctl(fd, DRM_IOCTL_MODE_GETPLANERESOURCES, &planes));
	output.connector_id = connector;
	MUST(ioctl(fd, DRM_IOCTL_MODE_GETCONNECTOR, &output));
	output = (struct drm_mode_get_connector){
		.connector_id = connector, .modes_ptr = ADDRESS(modes), .count_modes = MAX_ITEMS,
	};
	MUST(ioctl(fd, DRM_IOCTL_MODE_GETCONNECTOR, &output));
	CHECK(output.count_modes > 0 && output.count_modes <= MAX_ITEMS);
	mode = modes[output.count_modes - 1];
	printf("%u modes, down to %s\n", output.count_modes, mode.name);

	for (size_t i = 0; i < COUNT(framebuffers); i++) {
		struct dumb dumb = dumbs[i] = create_dumb(fd, mode.hdisplay, mode.vdisplay);
		struct drm_mode_fb_cmd add = {
			0, mode.hdisplay, mode.vdisplay, dumb.pitch, 32, 24, dumb.handle
		};

		MUST(ioctl(fd, DRM_IOCTL_MODE_ADDFB, &add));
		framebuffers[i] = add.fb_id;
	}
	set.count_connectors = 1;
	set.crtc_id = crtc;
	set.fb_id = framebuffers[0];
	set.mode = mode;
	MUST(ioctl(fd, DRM_IOCTL_MODE_SETCRTC, &set));
}

static uint32_t shown(void)
{
	struct drm_mode_crtc get = { .crtc_id = crtc };

	MUST(ioctl(fd, DRM_IOCTL_MODE_GETCRTC, &get));
	return get.fb_id;
}

static void count_then_fill(void)
{
	uint32_t ids[3] = { UNTOUCHED, UNTOUCHED, UNTOUCHED };
	struct drm_mode_card_res card = { .fb_id_ptr = ADDRESS(ids), .count_fbs = 1 };
	struct drm_mode_create_blob create = { ADDRESS("a blob"), 7, 0 };
	struct drm_mode_get_blob get = {};
	char text[7] = "";

	set_mode();
	MUST(ioctl(fd, DRM_IOCTL_MODE_GETRESOURCES, &card));
	CHECK(card.count_fbs == 2 && ids[0] != UNTOUCHED && ids[1] == UNTOUCHED);
	card = (struct drm_mode_card_res){ .fb_id_ptr = ADDRESS(ids), .count_fbs = 3 };
	MUST(ioctl(fd, DRM_IOCTL_MODE_GETRESOURCES, &card));
	CHECK(ids[0] + ids[1] == framebuffers[0] + framebuffers[1] && ids[2] == UNTOUCHED);
	CHECK(card.fb_id_ptr == ADDRESS(ids) && card.crtc_id_ptr == 0);
	card = (struct drm_mode_card_res){ .count_crtcs = 1 };
	CHECK(FAILS(ioctl(fd, DRM_IOCTL_MODE_GETRESOURCES, &card), EFAULT));

	MUST(ioctl(fd, DRM_IOCTL_MODE_CREATEPROPBLOB, &create));
	get = (struct drm_mode_get_blob){ create.blob_id, 3, ADDRESS(text) };
	MUST(ioctl(fd, DRM_IOCTL_MODE_GETPROPBLOB, &get));
	CHECK(get.length == 7 && !*text);
	MUST(ioctl(fd, DRM_IOCTL_MODE_GETPROPBLOB, &get));
	CHECK(!strcmp(text, "a blob"));
}

static void expect_flip(int64_t start, uint64_t user_data, uint32_t framebuffer)
{
	struct drm_event_vblank events[2];

	CHECK(readable(fd, PATIENCE_MS));
	CHECK(read(fd, events, sizeof(*events) - 1) == 0);
	CHECK(read(fd, events, sizeof(events)) == sizeof(*events));
	CHECK(events->base.type == DRM_EVENT_FLIP_COMPLETE && events->crtc_id == crtc);
	CHECK(events->user_data == user_data);
	CHECK(is_since(start, events->tv_sec * 1000000000LL + events->tv_usec * 1000LL));
	CHECK(!readable(fd, 0) && shown() == framebuffer);
}

static void legacy_flip(void)
{
	struct drm_mode_crtc_page_flip flip = { .flags = DRM_MODE_PAGE_FLIP_EVENT };
	struct drm_clip_rect clip = { 0, 0, 8, 8 };
	struct drm_mode_fb_dirty_cmd dirty = { .num_clips = 1, .clips_ptr = ADDRESS(&clip) };
	int64_t start;

	set_mode();
	flip.crtc_id = crtc;
	flip.fb_id = dirty.fb_id = framebuffers[1];
	flip.user_data = ADDRESS(&flip);
	start = now_ns();
	MUST(ioctl(fd, DRM_IOCTL_MODE_PAGE_FLIP, &flip));
	expect_flip(start, ADDRESS(&flip), framebuffers[1]);
	/* vkms does not implement DIRTYFB, so the result is printed but not checked. */
	printf("dirty: %d\n", ioctl(fd, DRM_IOCTL_MODE_DIRTYFB, &dirty) ? errno : 0);
}

/* Flips to the second framebuffer. Each fence is the last property of its object. */
static int commit(int64_t in_fence_fd, uint64_t out_fence_ptr)
{
	uint32_t objects[] = { plane, crtc }, counts[] = { 3, 2 };
	uint32_t ids[] = {
		property(plane, "CRTC_ID"), property(plane, "FB_ID"), property(plane, "IN_FENCE_FD"),
		property(crtc, "ACTIVE"), property(crtc, "OUT_FENCE_PTR"),
	};
	uint64_t values[] = { crtc, framebuffers[1], in_fence_fd, 1, out_fence_ptr };
	struct drm_mode_atomic atomic = {
		.flags = DRM_MODE_PAGE_FLIP_EVENT,
		.count_objs = COUNT(objects),
		.objs_ptr = ADDRESS(objects),
		.count_props_ptr = ADDRESS(counts),
		.props_ptr = ADDRESS(ids),
		.prop_values_ptr = ADDRESS(values),
		.user_data = ADDRESS(&fd),
	};

	return ioctl(fd, DRM_IOCTL_MODE_ATOMIC, &atomic);
}

static void atomic_flip(void)
{
	int64_t start;

	set_mode();
	start = now_ns();
	MUST(commit(-1, 0));
	expect_flip(start, ADDRESS(&fd), framebuffers[1]);
}

static int set_property(uint32_t object, const char *name, uint64_t value)
{
	struct drm_mode_obj_set_property set = {
		value, property(object, name), object, DRM_MODE_OBJECT_ANY
	};

	return ioctl(fd, DRM_IOCTL_MODE_OBJ_SETPROPERTY, &set);
}

static void report(int result)
{
	printf("%s ", result ? strerrorname_np(errno) : "ok");
}

/*
 * Prints the results of passing fences in properties. The real driver accepts them, but a guest is
 * refused.
 */
static void fence_properties(void)
{
	struct dma_buf_export_sync_file in = { .flags = DMA_BUF_SYNC_READ };
	struct drm_prime_handle prime = {};
	int out;

	set_mode();
	prime.handle = dumbs[0].handle;
	MUST(ioctl(fd, DRM_IOCTL_PRIME_HANDLE_TO_FD, &prime));
	MUST(ioctl(prime.fd, DMA_BUF_IOCTL_EXPORT_SYNC_FILE, &in));

	report(commit(in.fd, 0));
	report(commit(-1, ADDRESS(&out)));
	report(set_property(plane, "IN_FENCE_FD", in.fd));
	report(set_property(crtc, "OUT_FENCE_PTR", ADDRESS(&out)));
	report(set_property(crtc, "ACTIVE", 1));
	puts(shown() == framebuffers[1] ? "flipped" : "unchanged");
}

static void vblanks(void)
{
	union drm_wait_vblank wait = { .request = { _DRM_VBLANK_RELATIVE, 2, 0 } };
	struct drm_crtc_queue_sequence queue = { .flags = DRM_CRTC_SEQUENCE_RELATIVE };
	struct drm_crtc_get_sequence get = {};
	struct drm_event_crtc_sequence sequence;
	struct drm_event_vblank vblank;
	int64_t start;

	set_mode();
	start = now_ns();
	MUST(ioctl(fd, DRM_IOCTL_WAIT_VBLANK, &wait));
	CHECK(is_since(start, wait.reply.tval_sec * 1000000000LL + wait.reply.tval_usec * 1000LL));
	get.crtc_id = queue.crtc_id = crtc;
	MUST(ioctl(fd, DRM_IOCTL_CRTC_GET_SEQUENCE, &get));
	CHECK(get.sequence >= wait.reply.sequence && is_since(start, get.sequence_ns));

	wait.request = (struct drm_wait_vblank_request){
		_DRM_VBLANK_RELATIVE | _DRM_VBLANK_EVENT, 1, ADDRESS(&wait)
	};
	MUST(ioctl(fd, DRM_IOCTL_WAIT_VBLANK, &wait));
	CHECK(read(fd, &vblank, sizeof(vblank)) == sizeof(vblank));
	CHECK(vblank.user_data == ADDRESS(&wait) && wait.request.signal == ADDRESS(&wait));
	CHECK(is_since(start, vblank.tv_sec * 1000000000LL + vblank.tv_usec * 1000LL));

	queue.sequence = 1;
	queue.user_data = ADDRESS(&queue);
	MUST(ioctl(fd, DRM_IOCTL_CRTC_QUEUE_SEQUENCE, &queue));
	CHECK(read(fd, &sequence, sizeof(sequence)) == sizeof(sequence));
	CHECK(sequence.user_data == ADDRESS(&queue) && sequence.sequence >= queue.sequence);
	CHECK(is_since(start, sequence.time_ns));
}

static void gamma_and_cursor(void)
{
	uint16_t set[3][256], got[3][256];
	struct drm_mode_cursor cursor = { .flags = DRM_MODE_CURSOR_BO, .width = 64, .height = 64 };
	struct drm_mode_crtc_lut lut;

	set_mode();
	for (size_t i = 0; i < 3 * 256; i++)
		set[i / 256][i % 256] = 85 * i;
	lut = (struct drm_mode_crtc_lut){ crtc, 256, ADDRESS(set), ADDRESS(set + 1), ADDRESS(set + 2) };
	MUST(ioctl(fd, DRM_IOCTL_MODE_SETGAMMA, &lut));
	lut = (struct drm_mode_crtc_lut){ crtc, 256, ADDRESS(got), ADDRESS(got + 1), ADDRESS(got + 2) };
	MUST(ioctl(fd, DRM_IOCTL_MODE_GETGAMMA, &lut));
	CHECK(!memcmp(set, got, sizeof(set)));

	cursor.crtc_id = crtc;
	cursor.handle = create_dumb(fd, 64, 64).handle;
	CHECK(ioctl(fd, DRM_IOCTL_MODE_CURSOR, &cursor) == 0);
}

static void lease(void)
{
	uint32_t objects[3], seen[4] = {}, lessee;
	struct drm_mode_create_lease create = { ADDRESS(objects), 3, O_CLOEXEC, 0, 0 };
	struct drm_mode_list_lessees list = { 1, 0, ADDRESS(&lessee) };
	struct drm_mode_get_lease get = { 4, 0, ADDRESS(seen) };
	struct stat card, leased;

	set_mode();
	memcpy(objects, (uint32_t[]){ plane, crtc, connector }, sizeof(objects));
	MUST(ioctl(fd, DRM_IOCTL_MODE_CREATE_LEASE, &create));
	MUST(fstat(fd, &card));
	MUST(fstat(create.fd, &leased));
	CHECK(S_ISCHR(leased.st_mode) && leased.st_rdev == card.st_rdev);
	CHECK(leased.st_dev == card.st_dev && leased.st_ino == card.st_ino);
	MUST(ioctl(fd, DRM_IOCTL_MODE_LIST_LESSEES, &list));
	CHECK(list.count_lessees == 1 && lessee == create.lessee_id);
	MUST(ioctl(create.fd, DRM_IOCTL_MODE_GET_LEASE, &get));
	CHECK(get.count_objects == 3 && seen[0] + seen[1] + seen[2] == plane + crtc + connector);
	dumbs[0] = create_dumb(create.fd, 64, 64);
	CHECK(map(create.fd, dumbs[0].size, dumbs[0].offset) != MAP_FAILED);
	MUST(ioctl(fd, DRM_IOCTL_MODE_REVOKE_LEASE, &lessee));
	MUST(ioctl(create.fd, DRM_IOCTL_MODE_GET_LEASE, &get));
	CHECK(get.count_objects == 0);
}

int main(int argc, char **argv)
{
	static const struct test_case cases[] = {
		{ "count-then-fill", count_then_fill },
		{ "legacy-flip", legacy_flip },
		{ "atomic-flip", atomic_flip },
		{ "fence-properties", fence_properties },
		{ "vblanks", vblanks },
		{ "gamma-and-cursor", gamma_and_cursor },
		{ "lease", lease },
	};

	return run_case(cases, COUNT(cases), argc, argv);
}
