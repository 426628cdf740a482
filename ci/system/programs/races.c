// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
// Threads on four CPUs race on one file, while signals interrupt them. Devices: a vivid capture
// node, and a pty that echoes.
#include <sched.h>
#include <stdatomic.h>

#include "capture.h"

enum { CAMERA, PTY };

#define CPUS 4
#define MAX_THREADS 16
#define WRITERS 4
#define BYTES_EACH 1500
#define BUFFERS 4
#define ROUNDS 4
#define FRAMES_EACH_ROUND 8

// Repeats a call that a signal has interrupted, and requires that it then succeeds.
#define RETRY(call) REQUIRE(TEMP_FAILURE_RETRY(call) >= 0)

static pthread_t threads[MAX_THREADS];
static int thread_count;
static atomic_bool done;

// Starts `count` threads, each pinned to the next CPU. Their arguments count from 0.
static void start(void *(*run)(void *), int count)
{
    for (long number = 0; number < count; number++) {
        pthread_attr_t attributes;
        cpu_set_t cpu;

        CPU_ZERO(&cpu);
        CPU_SET(thread_count % CPUS, &cpu);
        REQUIRE(!pthread_attr_init(&attributes));
        REQUIRE(!pthread_attr_setaffinity_np(&attributes, sizeof(cpu), &cpu));
        REQUIRE(!pthread_create(&threads[thread_count++], &attributes, run, (void *)number));
    }
}

static void interrupt_until(atomic_int *progress, int goal)
{
    for (int turn = 0; *progress < goal; turn++) {
        pthread_kill(threads[turn % thread_count], SIGUSR1);
        usleep(3000);
    }
}

// Ends all threads. A thread may have gone to sleep just before `done` was set, so each is
// signalled until it has ended.
static void finish(void)
{
    done = true;
    while (thread_count--)
        while (pthread_tryjoin_np(threads[thread_count], NULL)) {
            pthread_kill(threads[thread_count], SIGUSR1);
            usleep(3000);
        }
    thread_count = 0;
    done = false;
}

static int open_again(int device)
{
    int fd;

    RETRY(fd = try_open_device(device, O_RDWR | O_NOCTTY));
    return fd;
}

static int port;
static atomic_int received[256], total;

static void *write_own_number(void *number)
{
    uint8_t bytes[7];

    memset(bytes, (long)number, sizeof(bytes));
    for (size_t left = BYTES_EACH; left;) {
        ssize_t written;

        RETRY(written = write(port, bytes, left < sizeof(bytes) ? left : sizeof(bytes)));
        left -= written;
    }
    return NULL;
}

// The first reader polls a file of its own, and the others sleep in read.
static void *count_bytes(void *number)
{
    struct pollfd own = {.fd = open_again(PTY), .events = POLLIN};

    REQUIRE(!fcntl(own.fd, F_SETFL, O_NONBLOCK));
    while (!done) {
        uint8_t bytes[16];
        ssize_t length = number ? 0 : poll(&own, 1, -1);

        if (length >= 0)
            length = read(number ? port : own.fd, bytes, sizeof(bytes));
        REQUIRE(length > 0 || (length < 0 && (errno == EINTR || (!number && errno == EAGAIN))));
        for (ssize_t index = 0; index < length; index++) {
            received[bytes[index]]++;
            total++;
        }
    }
    close(own.fd);
    return NULL;
}

static void *reopen_port(void *unused)
{
    while (!done) {
        int fd = open_again(PTY);
        struct termios modes;

        RETRY(tcgetattr(fd, &modes));
        REQUIRE(!(modes.c_lflag & ICANON) && !close(fd));
    }
    return unused;
}

static void pty(void)
{
    int extra;

    port = open_again(PTY);
    start(count_bytes, 3);
    start(write_own_number, WRITERS);
    start(reopen_port, 2);
    interrupt_until(&total, WRITERS * BYTES_EACH);
    finish();
    for (int writer = 0; writer < WRITERS; writer++)
        CHECK("each byte of a writer came back once", received[writer] == BYTES_EACH);
    CHECK("no other byte did", !ioctl(port, FIONREAD, &extra) && !extra);
}

static struct queue queue;
static uint8_t *reference, *views[BUFFERS];
static atomic_int frames;
static atomic_bool stopping;

static int retry_on_buffer(unsigned long request, struct buffer *buffer)
{
    return TEMP_FAILURE_RETRY(on_buffer(&queue, request, buffer));
}

// Runs until STREAMOFF makes DQBUF fail. videobuf2 lets only one thread wait for a frame.
static void *take_frames(void *unused)
{
    struct buffer buffer = {0};

    while (!retry_on_buffer(VIDIOC_DQBUF, &buffer)) {
        unsigned index = buffer.head.index;

        REQUIRE(index < BUFFERS && !memcmp(views[index], reference, queue.size[0]));
        // Clears the buffer, so that the next comparison fails unless a new frame has been written.
        memset(views[index], 0, queue.size[0]);
        REQUIRE(!retry_on_buffer(VIDIOC_QBUF, &buffer));
        frames++;
    }
    REQUIRE(errno == EINVAL && stopping);
    return unused;
}

static uint8_t *map_buffer(unsigned index)
{
    struct buffer buffer = {.head.index = index};
    void *view;

    REQUIRE(!retry_on_buffer(VIDIOC_QUERYBUF, &buffer));
    do
        view = mmap(NULL, queue.size[0], PROT_READ | PROT_WRITE, MAP_SHARED, queue.fd,
                    buffer.plane[0].m.mem_offset);
    while (view == MAP_FAILED && errno == EINTR);
    REQUIRE(view != MAP_FAILED);
    return view;
}

static void *map_and_export(void *number)
{
    for (unsigned turn = (long)number; !done; turn++) {
        struct v4l2_exportbuffer export = {.type = queue.type, .index = turn % BUFFERS};
        volatile uint8_t *view = map_buffer(export.index);
        uint8_t last = view[queue.size[0] - 1];

        REQUIRE(!last || last == reference[queue.size[0] - 1]);
        RETRY(ioctl(queue.fd, VIDIOC_EXPBUF, &export));
        REQUIRE(!munmap((void *)view, queue.size[0]) && !close(export.fd));
    }
    return NULL;
}

static void *reopen_camera(void *unused)
{
    while (!done) {
        struct v4l2_format format = {.type = queue.type};
        int fd = open_again(CAMERA);

        RETRY(ioctl(fd, VIDIOC_G_FMT, &format));
        REQUIRE(format.fmt.pix.width == WIDTH && !close(fd));
    }
    return unused;
}

static void camera(void)
{
    queue = open_queue(CAMERA, V4L2_BUF_TYPE_VIDEO_CAPTURE, 0);
    reference_frame(&queue, &reference);
    for (int round = 0; round < ROUNDS; round++) {
        request_buffers(&queue, V4L2_MEMORY_MMAP, BUFFERS);
        for (unsigned index = 0; index < BUFFERS; index++) {
            views[index] = map_buffer(index);
            REQUIRE(!retry_on_buffer(VIDIOC_QBUF, &(struct buffer){.head.index = index}));
        }
        stream(&queue, VIDIOC_STREAMON);
        frames = 0;
        stopping = false;
        start(take_frames, 1);
        start(map_and_export, 2);
        start(reopen_camera, 1);
        interrupt_until(&frames, FRAMES_EACH_ROUND);
        stopping = true;
        stream(&queue, VIDIOC_STREAMOFF);
        finish();
        for (unsigned index = 0; index < BUFFERS; index++)
            REQUIRE(!munmap(views[index], queue.size[0]));
        request_buffers(&queue, V4L2_MEMORY_MMAP, 0);
        printf("round %d: each frame was right\n", round);
    }
}

int main(int argc, char **argv)
{
    REQUIRE(!sigaction(SIGUSR1, &(struct sigaction){.sa_handler = ignore}, NULL));
    CASE(pty);
    CASE(camera);
    return 2;
}
