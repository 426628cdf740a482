// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
// Tests kept memory, with V4L2's USERPTR buffers on vivid. Devices: a single-planar and a
// multi-planar capture node, then an HDMI input and the output that is connected to it.
#include <sys/time.h>

#include "capture.h"

#define FILL 0xee
// The bytes on each side of a buffer. The number is odd so that buffers start and end within pages.
#define GUARD 1001
#define BUFFERS 3

// Returns memory with GUARD more bytes on each side.
static uint8_t *allocate(size_t size)
{
    uint8_t *start = mmap(NULL, size + 2 * GUARD, PROT_READ | PROT_WRITE,
                          MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    REQUIRE(start != MAP_FAILED);
    return (uint8_t *)memset(start, FILL, size + 2 * GUARD) + GUARD;
}

static bool untouched(const uint8_t *bytes, size_t size)
{
    return bytes[0] == FILL && !memcmp(bytes, bytes + 1, size - 1);
}

static uint8_t *address(const struct buffer *buffer, unsigned plane)
{
    return (uint8_t *)buffer->plane[plane].m.userptr;
}

static struct buffer lend(unsigned index, void *start, size_t size)
{
    return (struct buffer){.head.index = index,
                           .plane[0] = {.m.userptr = (uintptr_t)start, .length = size}};
}

static int enqueue(const struct queue *queue, unsigned index, void *start)
{
    struct buffer buffer = lend(index, start, queue->size[0]);
    return on_buffer(queue, VIDIOC_QBUF, &buffer);
}

// Each buffer is longer than a frame, and is used again for a second picture.
static void capture(int device, unsigned type)
{
    struct queue queue = open_queue(device, type, 0);
    struct buffer lent[BUFFERS] = {0};
    uint8_t *expected[2][MAX_PLANES];

    for (int picture = 0; picture < 2; picture++) {
        set_control(queue.fd, VIVID_TEST_PATTERN, 3 * picture);
        reference_frame(&queue, expected[picture]);
    }
    CHECK("the pictures differ", memcmp(expected[0][0], expected[1][0], queue.size[0]));

    request_buffers(&queue, V4L2_MEMORY_USERPTR, BUFFERS);
    for (unsigned index = 0; index < BUFFERS; index++) {
        lent[index].head.index = index;
        for (unsigned p = 0; p < queue.planes; p++) {
            lent[index].plane[p].length = queue.size[p] + GUARD;
            lent[index].plane[p].m.userptr = (uintptr_t)allocate(queue.size[p] + GUARD);
        }
    }
    for (int picture = 0; picture < 2; picture++) {
        set_control(queue.fd, VIVID_TEST_PATTERN, 3 * picture);
        for (unsigned index = 0; index < BUFFERS; index++) {
            struct buffer buffer = lent[index];
            REQUIRE(!on_buffer(&queue, VIDIOC_QBUF, &buffer));
        }
        stream(&queue, VIDIOC_STREAMON);
        for (int frame = 0; frame < 2 * BUFFERS; frame++) {
            struct buffer buffer = dequeue(&queue);
            for (unsigned p = 0; p < queue.planes; p++) {
                uint8_t *start = address(&buffer, p);
                REQUIRE(start == address(&lent[buffer.head.index], p));
                REQUIRE(!memcmp(start, expected[picture][p], queue.size[p]));
                REQUIRE(untouched(start - GUARD, GUARD));
                REQUIRE(untouched(start + queue.size[p], 2 * GUARD));
                memset(start, FILL, queue.size[p]);
            }
            REQUIRE(!on_buffer(&queue, VIDIOC_QBUF, &buffer));
        }
        stream(&queue, VIDIOC_STREAMOFF);
        printf("picture %d: all frames are as when mapped\n", picture);
    }
}

static void frames(void)
{
    capture(0, V4L2_BUF_TYPE_VIDEO_CAPTURE);
}

static void frames_multi_planar(void)
{
    capture(1, V4L2_BUF_TYPE_VIDEO_CAPTURE_MPLANE);
}

static struct queue open_capture(unsigned padding, uint8_t **expected)
{
    struct queue queue = open_queue(0, V4L2_BUF_TYPE_VIDEO_CAPTURE, padding);
    if (expected)
        reference_frame(&queue, expected);
    request_buffers(&queue, V4L2_MEMORY_USERPTR, BUFFERS);
    return queue;
}

static void start(const struct queue *queue, unsigned first)
{
    for (unsigned index = first; index < BUFFERS; index++)
        REQUIRE(!enqueue(queue, index, allocate(queue->size[0])));
    stream(queue, VIDIOC_STREAMON);
}

static void line_padding(void)
{
    struct queue queue = open_capture(64, NULL);
    start(&queue, 0);
    struct buffer buffer = dequeue(&queue);
    CHECK("a line is filled", !untouched(address(&buffer, 0), 2 * WIDTH));
    // The driver does not write the padding, which comes back from a driver VM as zeros. Clearing
    // it makes the two runs' digests comparable.
    for (size_t at = 2 * WIDTH; at < queue.size[0]; at += 2 * WIDTH + 64)
        memset(address(&buffer, 0) + at, 0, 64);
    printf("%016llx\n", digest(address(&buffer, 0), queue.size[0]));
}

static void bad_addresses(void)
{
    struct queue queue = open_capture(0, NULL);
    size_t size = queue.size[0];
    uint8_t *memory = allocate(size) - GUARD;

    printf("NULL: %s\n", enqueue(&queue, 0, NULL) ? strerrorname_np(errno) : "taken");
    FAILS("unmapped", enqueue(&queue, 0, (void *)4096), EFAULT);
    FAILS("the kernel's", enqueue(&queue, 0, (void *)(UINTPTR_MAX - 2 * size)), EFAULT);
    FAILS("no such buffer", enqueue(&queue, 99, memory), EINVAL);
    struct buffer buffer = lend(0, memory, size - 1);
    FAILS("too short", on_buffer(&queue, VIDIOC_QBUF, &buffer), EINVAL);
    mprotect(memory + 8192, 4096, PROT_READ);
    FAILS("a read-only page", enqueue(&queue, 0, memory), EFAULT);
    buffer = query(&queue, 0);
    CHECK("none is remembered", !address(&buffer, 0));

    mprotect(memory + 8192, 4096, PROT_READ | PROT_WRITE);
    CHECK("mended", !enqueue(&queue, 0, memory));
    FAILS("queued already", enqueue(&queue, 0, allocate(size)), EINVAL);
    buffer = query(&queue, 0);
    CHECK("the first is remembered", address(&buffer, 0) == memory);

    munmap(memory, size);
    start(&queue, 1);
    buffer = dequeue(&queue);
    CHECK("unmapped while queued", address(&buffer, 0) == memory);
    stream(&queue, VIDIOC_STREAMOFF);
    request_buffers(&queue, V4L2_MEMORY_USERPTR, BUFFERS);
    buffer = query(&queue, 0);
    CHECK("forgotten with its buffer", !address(&buffer, 0));
}

// For a prepared buffer, the driver keeps the address from PREPARE_BUF and ignores the one in QBUF.
static void prepared(void)
{
    uint8_t *expected;
    struct queue queue = open_capture(0, &expected);
    size_t size = queue.size[0];
    uint8_t *real[2] = {allocate(size), allocate(size)}, *ignored[2] = {allocate(size), NULL};

    for (unsigned index = 0; index < 2; index++) {
        struct buffer buffer = lend(index, real[index], size);
        REQUIRE(!on_buffer(&queue, VIDIOC_PREPARE_BUF, &buffer));
        buffer = lend(index, ignored[index], size);
        REQUIRE(!on_buffer(&queue, VIDIOC_QBUF, &buffer));
        CHECK("QBUF returns the prepared address", address(&buffer, 0) == real[index]);
    }
    start(&queue, 2);
    for (unsigned index = 0; index < 2; index++) {
        struct buffer buffer = dequeue(&queue);
        CHECK("so does DQBUF", address(&buffer, 0) == real[index]);
        CHECK("the frame is there", !memcmp(real[index], expected, size));
    }
    CHECK("and not at the other", untouched(ignored[0], size));
}

static void forked(void)
{
    uint8_t *expected;
    struct queue queue = open_capture(0, &expected);
    size_t size = queue.size[0];
    uint8_t *memory = allocate(size);

    REQUIRE(!enqueue(&queue, 0, memory));
    pid_t child = fork();
    if (!child) {
        start(&queue, 1);
        struct buffer buffer = dequeue(&queue);
        CHECK("a child dequeues its parent's buffer", address(&buffer, 0) == memory);
        CHECK("its own copy of that stays as it was", untouched(memory, size));
        buffer = dequeue(&queue);
        CHECK("its own buffer is filled", !memcmp(address(&buffer, 0), expected, size));
        exit(0);
    }
    REQUIRE(wait_for(child) == 0);
    CHECK("the parent has the frame", !memcmp(memory, expected, size));
    CHECK("a buffer outlives its process", dequeue(&queue).head.index == 2);
}

struct worker {
    struct queue queue;
    int returned[2];
};

// Queues each dequeued buffer again, with newly allocated memory.
static void *recycle(void *argument)
{
    const struct worker *worker = argument;
    unsigned index;

    while (read(worker->returned[0], &index, sizeof(index)))
        REQUIRE(!enqueue(&worker->queue, index, allocate(worker->queue.size[0])));
    return NULL;
}

static void threads_and_signals(void)
{
    struct sigaction action = {.sa_handler = ignore, .sa_flags = SA_RESTART};
    struct worker worker;
    uint8_t *expected;
    pthread_t thread;

    worker.queue = open_capture(0, &expected);
    start(&worker.queue, 0);
    REQUIRE(!pipe(worker.returned) && !pthread_create(&thread, NULL, recycle, &worker));
    sigaction(SIGALRM, &action, NULL);
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 5000}, {0, 5000}}, NULL);
    for (unsigned frame = 0; frame < 20; frame++) {
        struct buffer buffer = dequeue(&worker.queue);
        REQUIRE(buffer.head.index == frame % BUFFERS);
        REQUIRE(!memcmp(address(&buffer, 0), expected, worker.queue.size[0]));
        REQUIRE(write(worker.returned[1], &buffer.head.index, sizeof(unsigned)) > 0);
    }
    close(worker.returned[1]);
    pthread_join(thread, NULL);
    puts("no buffer is lost");
}

static long pinned_pages(void)
{
    long pages;
    FILE *sum = popen("cat /proc/sys/vm/stat_refresh; awk '/pin_acquired/ { n += $2 } "
                      "/pin_released/ { n -= $2 } END { print n }' /proc/vmstat", "r");
    REQUIRE(fscanf(sum, "%ld", &pages) == 1 && !pclose(sum));
    return pages;
}

// Waits for the count, because pages may be unpinned a moment after the call has returned.
static void expect_pinned(const char *label, long base, long pages)
{
    for (int tries = 0; tries < 50 && pinned_pages() - base != pages; tries++)
        usleep(100000);
    printf("%s: %ld pages\n", label, pinned_pages() - base);
    REQUIRE(pinned_pages() - base == pages);
}

static void pins(void)
{
    struct queue queue = open_capture(0, NULL);
    size_t size = queue.size[0];
    long base = pinned_pages(), each = (GUARD + size + 4095) / 4096;

    for (int round = 0; round < 2; round++) {
        start(&queue, 0);
        stream(&queue, VIDIOC_STREAMOFF);
        expect_pinned(round ? "replaced" : "queued", base, BUFFERS * each);
    }
    request_buffers(&queue, V4L2_MEMORY_USERPTR, BUFFERS);
    expect_pinned("reallocated", base, 0);
    start(&queue, 0);
    close(queue.fd);
    expect_pinned("closed", base, 0);

    int streaming[2];
    REQUIRE(!pipe(streaming));
    pid_t child = fork();
    if (!child) {
        queue = open_capture(0, NULL);
        start(&queue, 0);
        close(streaming[1]);
        for (;;)
            REQUIRE(!enqueue(&queue, dequeue(&queue).head.index, allocate(size)));
    }
    close(streaming[1]);
    REQUIRE(read(streaming[0], &(char){0}, 1) == 0);
    usleep(100000);
    kill(child, SIGKILL);
    REQUIRE(wait_for(child) == SIGKILL);
    expect_pinned("killed", base, 0);
}

// Sends two different pictures from the same memory, and checks that each arrives at the connected
// input.
static void output(void)
{
    struct queue in = {.fd = open_device(2, O_RDWR), .type = V4L2_BUF_TYPE_VIDEO_CAPTURE};
    struct queue out = {.fd = open_device(3, O_RDWR), .type = V4L2_BUF_TYPE_VIDEO_OUTPUT};
    struct v4l2_format format = {.type = out.type};

    REQUIRE(!ioctl(out.fd, VIDIOC_G_FMT, &format));
    size_t size = in.size[0] = out.size[0] = format.fmt.pix.sizeimage;
    uint8_t *sent = allocate(size), *received = allocate(size);
    set_control(in.fd, VIVID_OSD_TEXT_MODE, 2);
    request_buffers(&in, V4L2_MEMORY_USERPTR, BUFFERS);
    request_buffers(&out, V4L2_MEMORY_USERPTR, BUFFERS);

    for (unsigned picture = 0; picture < 2; picture++) {
        for (size_t at = 0; at < size; at++)
            sent[at] = at % (251 - picture);
        for (unsigned index = 0; index < BUFFERS; index++) {
            struct buffer buffer = lend(index, sent, size);
            buffer.plane[0].bytesused = size;
            REQUIRE(!on_buffer(&out, VIDIOC_QBUF, &buffer));
        }
        // vivid goes on showing the last output buffer, so the input sees the picture however late
        // it starts.
        stream(&out, VIDIOC_STREAMON);
        REQUIRE(!enqueue(&in, 0, received));
        start(&in, 1);
        dequeue(&in);
        CHECK("the input shows the output", !memcmp(sent, received, size));
        stream(&in, VIDIOC_STREAMOFF);
        stream(&out, VIDIOC_STREAMOFF);
    }
}

// The remaining cases are run by scenarios, not by a comparison. This case needs a guest whose
// limit on kept memory is 1 MiB.
static void one_mebibyte(void)
{
    struct queue queue = open_capture(0, NULL);
    size_t size = queue.size[0];

    for (int round = 0; round < 2; round++) {
        REQUIRE(!enqueue(&queue, 0, allocate(size)) && !enqueue(&queue, 1, allocate(size)));
        FAILS("a third frame", enqueue(&queue, 2, allocate(size)), ENOMEM);
        request_buffers(&queue, V4L2_MEMORY_USERPTR, BUFFERS);
    }
}

// Queues and cancels a buffer in a tight loop, so that most of the time is spent in lending memory
// to the driver and taking it back.
static void churn(void)
{
    struct queue queue = open_capture(0, NULL);
    uint8_t *memory = allocate(queue.size[0]);

    for (unsigned round = 0;; round++) {
        REQUIRE(!enqueue(&queue, 0, memory + round % 2));
        stream(&queue, VIDIOC_STREAMOFF);
        if (round == 1)
            puts("ready");
    }
}

int main(int argc, char **argv)
{
    CASE(frames);
    CASE(frames_multi_planar);
    CASE(line_padding);
    CASE(bad_addresses);
    CASE(prepared);
    CASE(forked);
    CASE(threads_and_signals);
    CASE(pins);
    CASE(output);
    CASE(one_mebibyte);
    CASE(churn);
    return 2;
}
