// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
/*
 * Shows a buffer, and only then maps and fills it. Showing the buffer moves it to the display's
 * memory, so the mapping is of device memory.
 */
#include "drm_calls.h"

enum { WIDTH = 640, HEIGHT = 480 };

static void paint(void)
{
	int fd = open_card();
	uint32_t crtc, connector, *pixels;
	struct drm_mode_card_res resources = {
		.crtc_id_ptr = ADDRESS(&crtc), .count_crtcs = 1,
		.connector_id_ptr = ADDRESS(&connector), .count_connectors = 1,
	};
	struct dumb dumb = create_dumb(fd, WIDTH, HEIGHT);
	struct drm_mode_fb_cmd fb = {
		.width = WIDTH, .height = HEIGHT, .pitch = dumb.pitch, .bpp = 32, .depth = 24,
		.handle = dumb.handle,
	};
	struct drm_mode_crtc set = {
		.set_connectors_ptr = ADDRESS(&connector), .count_connectors = 1, .mode_valid = 1,
		.mode = { 25175, WIDTH, 656, 752, 800, 0, HEIGHT, 490, 492, 525, 0, 60, 0, 0, "" },
	};

	MUST(ioctl(fd, DRM_IOCTL_MODE_GETRESOURCES, &resources));
	MUST(ioctl(fd, DRM_IOCTL_MODE_ADDFB, &fb));
	set.crtc_id = crtc;
	set.fb_id = fb.fb_id;
	MUST(ioctl(fd, DRM_IOCTL_MODE_SETCRTC, &set));

	pixels = MUST(map(fd, dumb.size, dumb.offset));
	for (uint32_t y = 0; y < HEIGHT; y++)
		for (uint32_t x = 0; x < WIDTH; x++)
			pixels[y * dumb.pitch / 4 + x] = (x & 255) << 16 | (y & 255) << 8 | (x + y) / 5;
	puts("painted");
	getchar();
}

int main(int argc, char **argv)
{
	return run_case(&(struct test_case){ "paint", paint }, 1, argc, argv);
}
