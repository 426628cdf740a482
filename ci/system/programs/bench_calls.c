// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
// The benchmark's program. "bench_calls WORK PATH" prints the microseconds that one piece of WORK
// takes. "bench_calls peer LINK" makes a pty that discards zeroes, and echoes other bytes.
#include "capture.h"

#define PAGE 4096
#define MIB (1 << 20)
#define PASS_US 1e6
#define FRAME_BUFFERS 4
#define FRAMES 90

static char block[64 << 10];

static int serve_pty(const char *link)
{
    int master = make_lasting_pty(link);

    for (;;) {
        ssize_t len = read(master, block, sizeof(block));
        REQUIRE(len > 0);
        if (block[len - 1])
            REQUIRE(write(master, &block[len - 1], 1) == 1);
    }
}

static void read_byte(int fd)
{
    REQUIRE(pread(fd, block, 1, 0) == 1);
}

static void get_status(int fd)
{
    struct stat status;
    REQUIRE(!fstat(fd, &status));
}

static void echo(int fd)
{
    char byte = 0;
    REQUIRE(write(fd, "x", 1) == 1 && read(fd, &byte, 1) == 1 && byte == 'x');
}

// Ends with an echo, which comes back only once the whole megabyte has arrived.
static void send_megabyte(int fd)
{
    for (size_t left = MIB; left;) {
        ssize_t sent = write(fd, block, left < sizeof(block) ? left : sizeof(block));
        REQUIRE(sent > 0);
        left -= sent;
    }
    echo(fd);
}

static double repeat(void (*work)(int), int fd)
{
    unsigned done = 0;
    double start, spent;

    work(fd);
    start = microseconds();
    // Reading the clock can cause a VM exit, so the batches between two readings grow.
    while ((spent = microseconds() - start) < PASS_US)
        for (unsigned batch = 1 + done / 8; batch--; done++)
            work(fd);
    return spent / done;
}

static double map_and_touch(int fd, size_t pages)
{
    double start = microseconds();
    volatile char *bytes = mmap(NULL, pages * PAGE, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);

    REQUIRE(bytes != MAP_FAILED);
    for (size_t page = 0; page < pages; page++)
        bytes[page * PAGE] = 1;
    double spent = microseconds() - start;
    REQUIRE(!munmap((void *)bytes, pages * PAGE));
    return spent;
}

// The time from one frame to the next, for a program that looks at every page of each.
static double capture(int fd)
{
    struct queue queue = {.fd = fd, .type = V4L2_BUF_TYPE_VIDEO_CAPTURE, .planes = 1};
    struct v4l2_format format = {
        .type = queue.type,
        .fmt.pix = {.width = 1920, .height = 1080, .pixelformat = V4L2_PIX_FMT_YUYV}};
    struct v4l2_streamparm rate = {.type = queue.type, .parm.capture.timeperframe = {1, 30}};
    volatile const uint8_t *frames[FRAME_BUFFERS];
    double start = 0;

    REQUIRE(!ioctl(fd, VIDIOC_S_FMT, &format) && format.fmt.pix.height == 1080);
    REQUIRE(!ioctl(fd, VIDIOC_S_PARM, &rate) && rate.parm.capture.timeperframe.denominator == 30);
    request_buffers(&queue, V4L2_MEMORY_MMAP, FRAME_BUFFERS);
    for (unsigned index = 0; index < FRAME_BUFFERS; index++) {
        struct buffer buffer = query(&queue, index);
        frames[index] = map(fd, format.fmt.pix.sizeimage, buffer.plane[0].m.mem_offset);
        REQUIRE(!on_buffer(&queue, VIDIOC_QBUF, &buffer));
    }
    stream(&queue, VIDIOC_STREAMON);
    for (int frame = -2 * FRAME_BUFFERS; frame <= FRAMES; frame++) {
        struct buffer buffer = dequeue(&queue);
        for (size_t at = 0; at < format.fmt.pix.sizeimage; at += PAGE)
            frames[buffer.head.index][at];
        REQUIRE(!on_buffer(&queue, VIDIOC_QBUF, &buffer));
        if (!frame)
            start = microseconds();
    }
    return (microseconds() - start) / FRAMES;
}

static double measure(const char *work, int fd)
{
    if (!strcmp(work, "read"))
        return repeat(read_byte, fd);
    if (!strcmp(work, "fstat"))
        return repeat(get_status, fd);
    if (!strcmp(work, "echo"))
        return repeat(echo, fd);
    if (!strcmp(work, "bulk"))
        return repeat(send_megabyte, fd);
    if (!strcmp(work, "map-tenth"))
        return map_and_touch(fd, 128 * MIB / PAGE / 10);
    if (!strcmp(work, "map"))
        return map_and_touch(fd, 128 * MIB / PAGE);
    REQUIRE(!strcmp(work, "capture"));
    return capture(fd);
}

int main(int argc, char **argv)
{
    REQUIRE(argc == 3);
    if (!strcmp(argv[1], "peer"))
        return serve_pty(argv[2]);
    int fd = open(argv[2], O_RDWR | O_NOCTTY);
    REQUIRE(fd >= 0);
    printf("%f\n", measure(argv[1], fd));
    return 0;
}
