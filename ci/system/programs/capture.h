// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
// Helpers for the C test programs that capture from vivid.
#include <linux/videodev2.h>

#include "test.h"

#define WIDTH 640
#define HEIGHT 360
#define MAX_PLANES 2

// vivid's own controls, which no header has.
#define VIVID_CID(offset) (0x00f0f000 + (offset))
#define VIVID_TEST_PATTERN VIVID_CID(0)
#define VIVID_OSD_TEXT_MODE VIVID_CID(1)

// Like REQUIRE, but prints `label` on success, for the comparison of the two runs.
#define CHECK(label, condition) (REQUIRE(condition), printf("%s\n", label))
#define FAILS(label, call, error) CHECK(label ": " #error, (call) == -1 && errno == (error))

#define CASE(function) \
    if (argc == 2 && !strcmp(argv[1], #function)) \
        return setvbuf(stdout, NULL, _IOLBF, 0), function(), 0

struct queue {
    int fd;
    unsigned type, memory, planes;
    size_t size[MAX_PLANES];
};

// A v4l2_buffer with its planes. on_buffer() fills plane[0] in the single-planar API too.
struct buffer {
    struct v4l2_buffer head;
    struct v4l2_plane plane[MAX_PLANES];
};

static inline int open_device(int index, int flags)
{
    int fd = try_open_device(index, flags);
    REQUIRE(fd >= 0);
    return fd;
}

static inline void set_control(int fd, unsigned id, int value)
{
    REQUIRE(!ioctl(fd, VIDIOC_S_CTRL, &(struct v4l2_control){id, value}));
}

// Opens a node and sets its format, with `padding` bytes after each line. A capture node gets a
// still picture without text, so that its frames are the same in every run.
static inline struct queue open_queue(int device, unsigned type, unsigned padding)
{
    struct queue queue = {.fd = open_device(device, O_RDWR), .type = type, .planes = 1};
    struct v4l2_format format = {.type = type};

    if (V4L2_TYPE_IS_MULTIPLANAR(type))
        format.fmt.pix_mp = (struct v4l2_pix_format_mplane){
            .width = WIDTH, .height = HEIGHT, .pixelformat = V4L2_PIX_FMT_NV12M};
    else
        format.fmt.pix = (struct v4l2_pix_format){
            .width = WIDTH, .height = HEIGHT, .pixelformat = V4L2_PIX_FMT_YUYV,
            .field = V4L2_FIELD_NONE, .bytesperline = 2 * WIDTH + padding};
    REQUIRE(!ioctl(queue.fd, VIDIOC_S_FMT, &format));
    queue.size[0] = format.fmt.pix.sizeimage;
    if (V4L2_TYPE_IS_MULTIPLANAR(type))
        for (queue.planes = 0; queue.planes < MAX_PLANES; queue.planes++)
            queue.size[queue.planes] = format.fmt.pix_mp.plane_fmt[queue.planes].sizeimage;

    if (V4L2_TYPE_IS_CAPTURE(type)) {
        struct v4l2_streamparm rate = {.type = type, .parm.capture.timeperframe = {1, 30}};
        REQUIRE(!ioctl(queue.fd, VIDIOC_S_PARM, &rate));
        set_control(queue.fd, VIVID_OSD_TEXT_MODE, 2);
        set_control(queue.fd, VIVID_TEST_PATTERN, 0);
    }
    return queue;
}

static inline void request_buffers(struct queue *queue, unsigned memory, unsigned count)
{
    struct v4l2_requestbuffers request = {.count = count, .type = queue->type, .memory = memory};
    REQUIRE(!ioctl(queue->fd, VIDIOC_REQBUFS, &request) && request.count >= count);
    queue->memory = memory;
}

static inline void stream(const struct queue *queue, unsigned long request)
{
    REQUIRE(!ioctl(queue->fd, request, &queue->type));
}

static inline int on_buffer(const struct queue *queue, unsigned long request, struct buffer *buffer)
{
    struct v4l2_buffer *head = &buffer->head;
    struct v4l2_plane *first = buffer->plane;

    head->type = queue->type;
    head->memory = queue->memory;
    if (V4L2_TYPE_IS_MULTIPLANAR(queue->type)) {
        head->m.planes = first;
        head->length = queue->planes;
        return ioctl(queue->fd, request, head);
    }
    head->m.userptr = first->m.userptr;
    head->length = first->length;
    head->bytesused = first->bytesused;
    int result = ioctl(queue->fd, request, head);
    first->m.userptr = head->m.userptr;
    first->length = head->length;
    first->bytesused = head->bytesused;
    return result;
}

static inline struct buffer query(const struct queue *queue, unsigned index)
{
    struct buffer buffer = {.head.index = index};
    REQUIRE(!on_buffer(queue, VIDIOC_QUERYBUF, &buffer));
    return buffer;
}

static inline struct buffer dequeue(const struct queue *queue)
{
    struct buffer buffer = {0};
    REQUIRE(!on_buffer(queue, VIDIOC_DQBUF, &buffer));
    return buffer;
}

static inline void *map(int fd, size_t size, off_t offset)
{
    void *start = mmap(NULL, size, PROT_READ, MAP_SHARED, fd, offset);
    REQUIRE(start != MAP_FAILED);
    return start;
}

static inline unsigned long long digest(const uint8_t *bytes, size_t size)
{
    unsigned long long fnv = 0xcbf29ce484222325;
    while (size--)
        fnv = (fnv ^ *bytes++) * 0x100000001b3;
    return fnv;
}

// Captures the current picture through mapped buffers, and stores a copy of each plane in `planes`.
// Tests compare other ways of capturing with this frame.
static inline void reference_frame(struct queue *queue, uint8_t *planes[])
{
    request_buffers(queue, V4L2_MEMORY_MMAP, 2);
    for (unsigned index = 0; index < 2; index++)
        REQUIRE(!on_buffer(queue, VIDIOC_QBUF, &(struct buffer){.head.index = index}));
    stream(queue, VIDIOC_STREAMON);
    struct buffer buffer = dequeue(queue);
    for (unsigned p = 0; p < queue->planes; p++) {
        void *view = map(queue->fd, queue->size[p], buffer.plane[p].m.mem_offset);
        planes[p] = memcpy(malloc(queue->size[p]), view, queue->size[p]);
        munmap(view, queue->size[p]);
        printf("plane %u: %016llx\n", p, digest(planes[p], queue->size[p]));
    }
    stream(queue, VIDIOC_STREAMOFF);
    request_buffers(queue, V4L2_MEMORY_MMAP, 0);
}

static inline int wait_for(pid_t child)
{
    int status;
    REQUIRE(waitpid(child, &status, 0) == child);
    return status;
}
