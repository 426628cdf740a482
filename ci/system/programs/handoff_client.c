// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
// One guest's side of a handoff test. It keeps a camera or a PCM open, with settings that depend on
// $GUEST, and prints one line for each command on its standard input.
#include <sound/asound.h>

#include "capture.h"

#define PCM_FRAMES 4096

static bool is_second, is_dropped;
static struct queue queue = {.type = V4L2_BUF_TYPE_VIDEO_CAPTURE, .planes = 1};

static bool is_blank(const uint8_t *bytes, size_t size)
{
    return !bytes[0] && !memcmp(bytes, bytes + 1, size - 1);
}

// The first guest sets the brightness with S_CTRL, and the second flips the picture with
// S_EXT_CTRLS. Neither sets the other's control, so a setting that leaks changes the frame.
static void set_up_camera(void)
{
    struct v4l2_format format = {
        .type = queue.type,
        .fmt.pix = {is_second ? 640 : 320, is_second ? 360 : 180,
                    is_second ? V4L2_PIX_FMT_RGB24 : V4L2_PIX_FMT_YUYV},
    };
    struct v4l2_ext_control flip = {.id = V4L2_CID_HFLIP, .value = 1};
    struct v4l2_ext_controls controls = {.count = 1, .controls = &flip};
    struct v4l2_streamparm rate = {.type = queue.type, .parm.capture.timeperframe = {1, 30}};

    REQUIRE(!ioctl(queue.fd, VIDIOC_S_FMT, &format));
    REQUIRE(!ioctl(queue.fd, VIDIOC_S_PARM, &rate));
    set_control(queue.fd, VIVID_OSD_TEXT_MODE, 2);
    if (is_second)
        REQUIRE(!ioctl(queue.fd, VIDIOC_S_EXT_CTRLS, &controls));
    else
        set_control(queue.fd, V4L2_CID_BRIGHTNESS, 200);
}

static void hold_camera(void)
{
    struct v4l2_format format = {.type = queue.type};

    request_buffers(&queue, V4L2_MEMORY_MMAP, 2);
    REQUIRE(!ioctl(queue.fd, VIDIOC_G_FMT, &format));
    size_t size = format.fmt.pix.sizeimage;
    uint8_t *frame = map(queue.fd, size, query(&queue, 0).plane[0].m.mem_offset);
    REQUIRE(is_blank(frame, size));
    for (unsigned index = 0; index < 2; index++)
        REQUIRE(!on_buffer(&queue, VIDIOC_QBUF, &(struct buffer){.head.index = index}));
    stream(&queue, VIDIOC_STREAMON);
    REQUIRE(dequeue(&queue).head.index == 0);
    printf("%ux%u %.4s %016llx\n", format.fmt.pix.width, format.fmt.pix.height,
           (char *)&format.fmt.pix.pixelformat, digest(frame, size));
    munmap(frame, size);
}

static void free_camera(void)
{
    stream(&queue, VIDIOC_STREAMOFF);
    request_buffers(&queue, V4L2_MEMORY_MMAP, 0);
}

static void touch_camera(void)
{
    REQUIRE(!ioctl(queue.fd, VIDIOC_G_INPUT, &(int){0}));
}

static void fix(struct snd_pcm_hw_params *params, int which, unsigned value)
{
    params->intervals[which - SNDRV_PCM_HW_PARAM_FIRST_INTERVAL] =
        (struct snd_interval){.min = value, .max = value};
}

static void set_up_pcm(void)
{
    struct snd_pcm_sw_params soft = {
        .avail_min = 1, .start_threshold = 1, .stop_threshold = INT32_MAX};
    struct snd_pcm_hw_params hard = {.rmask = ~0U};

    for (size_t i = 0; i < sizeof(hard.intervals) / sizeof(*hard.intervals); i++)
        hard.intervals[i].max = ~0U;
    hard.masks[SNDRV_PCM_HW_PARAM_ACCESS].bits[0] = 1 << SNDRV_PCM_ACCESS_MMAP_INTERLEAVED;
    hard.masks[SNDRV_PCM_HW_PARAM_FORMAT].bits[0] = 1 << SNDRV_PCM_FORMAT_S16_LE;
    hard.masks[SNDRV_PCM_HW_PARAM_SUBFORMAT].bits[0] = 1;
    fix(&hard, SNDRV_PCM_HW_PARAM_CHANNELS, 1);
    fix(&hard, SNDRV_PCM_HW_PARAM_RATE, is_second ? 48000 : 22050);
    fix(&hard, SNDRV_PCM_HW_PARAM_PERIOD_SIZE, PCM_FRAMES / 4);
    fix(&hard, SNDRV_PCM_HW_PARAM_PERIODS, 4);
    REQUIRE(!ioctl(queue.fd, SNDRV_PCM_IOCTL_HW_PARAMS, &hard));
    REQUIRE(!ioctl(queue.fd, SNDRV_PCM_IOCTL_SW_PARAMS, &soft));
    REQUIRE(!ioctl(queue.fd, SNDRV_PCM_IOCTL_PREPARE));
}

// Checks that the ring buffer has none of the other guest's samples, and fills it with this
// guest's.
static void hold_pcm(void)
{
    int16_t samples[PCM_FRAMES];
    struct snd_xferi transfer = {.buf = samples, .frames = PCM_FRAMES};
    struct snd_pcm_status status;

    // The first time, PREPARE is left out, to check that the stream is still prepared after the
    // other guest's turn.
    if (is_dropped)
        REQUIRE(!ioctl(queue.fd, SNDRV_PCM_IOCTL_PREPARE));
    uint8_t *ring = map(queue.fd, sizeof(samples), 0);
    REQUIRE(!memchr(ring, is_second ? 'A' : 'B', sizeof(samples)));
    memset(samples, is_second ? 'B' : 'A', sizeof(samples));
    REQUIRE(!ioctl(queue.fd, SNDRV_PCM_IOCTL_WRITEI_FRAMES, &transfer));
    REQUIRE(!ioctl(queue.fd, SNDRV_PCM_IOCTL_STATUS, &status));
    printf("state %d, %ld frames of %c\n", status.state, transfer.result, ring[0]);
    munmap(ring, sizeof(samples));
}

static void free_pcm(void)
{
    REQUIRE(!ioctl(queue.fd, SNDRV_PCM_IOCTL_DROP));
    is_dropped = true;
}

static void touch_pcm(void)
{
    REQUIRE(!ioctl(queue.fd, SNDRV_PCM_IOCTL_PVERSION, &(int){0}));
}

// The arguments are `camera` or `pcm`, and the node's index in $DEVICES.
int main(int argc, char **argv)
{
    char command[16];

    REQUIRE(argc == 3);
    bool is_camera = !strcmp(argv[1], "camera");
    is_second = atoi(getenv("GUEST"));
    setvbuf(stdout, NULL, _IOLBF, 0);
    queue.fd = open_device(atoi(argv[2]), O_RDWR);
    (is_camera ? set_up_camera : set_up_pcm)();
    puts("ready");
    while (scanf("%15s", command) == 1) {
        if (!strcmp(command, "hold")) {
            (is_camera ? hold_camera : hold_pcm)();
        } else if (!strcmp(command, "free")) {
            (is_camera ? free_camera : free_pcm)();
            puts("free");
        } else {
            // Waits until the other guest's minimum turn is over, so that only the handoff is
            // timed.
            usleep(200000);
            double start = microseconds();
            (is_camera ? touch_camera : touch_pcm)();
            printf("%f\n", microseconds() - start);
        }
    }
    return 0;
}
