// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
// Tests file descriptors that ioctls take and return, with vivid's dma-bufs. Devices: a
// single-planar and a multi-planar capture node, and an input with the output that feeds it.
#include <linux/dma-buf.h>
#include <linux/sync_file.h>
#include <sys/resource.h>
#include <sys/socket.h>

#include "capture.h"

#define BUFFERS 2
#define CAPTURE V4L2_BUF_TYPE_VIDEO_CAPTURE
#define CAPTURE_MPLANE V4L2_BUF_TYPE_VIDEO_CAPTURE_MPLANE

static int export(const struct queue *queue, unsigned index, unsigned plane, unsigned flags)
{
    struct v4l2_exportbuffer request = {queue->type, index, plane, flags, -7, {0}};
    return ioctl(queue->fd, VIDIOC_EXPBUF, &request) ? -1 : request.fd;
}

// Has a node make dma-bufs of at least `size` bytes, and closes the node.
static void make_buffers(int device, unsigned type, size_t size, int *fds, unsigned count)
{
    struct queue queue = open_queue(device, type, 0);
    struct v4l2_create_buffers create = {
        .count = count, .memory = V4L2_MEMORY_MMAP, .format.type = type};

    REQUIRE(!ioctl(queue.fd, VIDIOC_G_FMT, &create.format));
    if (type == CAPTURE_MPLANE)
        create.format.fmt.pix_mp.plane_fmt[0].sizeimage += size;
    else
        create.format.fmt.pix.sizeimage += size;
    REQUIRE(!ioctl(queue.fd, VIDIOC_CREATE_BUFS, &create));
    for (unsigned index = 0; index < count; index++)
        REQUIRE((fds[index] = export(&queue, index, 0, O_RDWR)) >= 0);
    close(queue.fd);
}

static int enqueue(const struct queue *queue, unsigned index, const int *fds)
{
    struct buffer buffer = {.head.index = index};
    for (unsigned p = 0; p < queue->planes; p++)
        buffer.plane[p].m.fd = fds[p];
    int result = on_buffer(queue, VIDIOC_QBUF, &buffer);
    REQUIRE(buffer.plane[0].m.fd == fds[0]);
    return result;
}

static bool holds(int fd, const uint8_t *expected, size_t size)
{
    void *view = map(fd, size, 0);
    REQUIRE(!ioctl(fd, DMA_BUF_IOCTL_SYNC, &(__u64){DMA_BUF_SYNC_START | DMA_BUF_SYNC_READ}));
    bool same = !memcmp(view, expected, size);
    REQUIRE(!ioctl(fd, DMA_BUF_IOCTL_SYNC, &(__u64){DMA_BUF_SYNC_END | DMA_BUF_SYNC_READ}));
    munmap(view, size);
    return same;
}

// Captures on the node `device` into dma-bufs that the node `exporter` has made.
static void capture(int device, unsigned type, int exporter, unsigned exporter_type)
{
    struct queue queue = open_queue(device, type, 0);
    int fds[BUFFERS][MAX_PLANES];
    uint8_t *expected[MAX_PLANES];

    make_buffers(exporter, exporter_type, queue.size[0], &fds[0][0], BUFFERS * MAX_PLANES);
    for (int picture = 0; picture < 2; picture++) {
        set_control(queue.fd, VIVID_TEST_PATTERN, 3 * picture);
        reference_frame(&queue, expected);
        request_buffers(&queue, V4L2_MEMORY_DMABUF, BUFFERS);
        for (unsigned index = 0; index < BUFFERS; index++)
            REQUIRE(!holds(fds[index][0], expected[0], queue.size[0]) &&
                    !enqueue(&queue, index, fds[index]));
        stream(&queue, VIDIOC_STREAMON);
        for (unsigned index = 0; index < BUFFERS; index++) {
            struct buffer buffer = dequeue(&queue);
            for (unsigned p = 0; p < queue.planes; p++) {
                CHECK("the caller's descriptor", buffer.plane[p].m.fd == fds[index][p]);
                CHECK("has the frame", holds(fds[index][p], expected[p], queue.size[p]));
            }
        }
        stream(&queue, VIDIOC_STREAMOFF);
    }
}

static void frames(void)
{
    capture(0, CAPTURE, 1, CAPTURE_MPLANE);
}

static void frames_multi_planar(void)
{
    capture(1, CAPTURE_MPLANE, 0, CAPTURE);
}

// Many programs map a dma-buf once, and never call DMA_BUF_IOCTL_SYNC. The only calls are then on
// a node that did not make the buffer.
static void stays_mapped(void)
{
    struct queue queue = open_queue(0, CAPTURE, 0);
    size_t size = queue.size[0];
    uint8_t *expected[2];
    int fds[BUFFERS];

    for (int picture = 0; picture < 2; picture++) {
        set_control(queue.fd, VIVID_TEST_PATTERN, 3 * picture);
        reference_frame(&queue, &expected[picture]);
    }
    make_buffers(1, CAPTURE_MPLANE, size, fds, BUFFERS);
    uint8_t *view = map(fds[0], size, 0);
    request_buffers(&queue, V4L2_MEMORY_DMABUF, BUFFERS);
    for (int round = 0; round < 6; round++) {
        set_control(queue.fd, VIVID_TEST_PATTERN, 3 * (round % 2));
        REQUIRE(!enqueue(&queue, 0, &fds[0]) && !enqueue(&queue, 1, &fds[1]));
        stream(&queue, VIDIOC_STREAMON);
        REQUIRE(dequeue(&queue).head.index == 0);
        CHECK("has the frame", !memcmp(view, expected[round % 2], size));
        stream(&queue, VIDIOC_STREAMOFF);
    }
}

// Draws into mapped buffers of the output's own, or into another node's dma-bufs.
static void output(unsigned memory)
{
    struct queue in = {.fd = open_device(2, O_RDWR), .type = CAPTURE, .planes = 1};
    struct queue out = {.fd = open_device(3, O_RDWR), .type = V4L2_BUF_TYPE_VIDEO_OUTPUT};
    struct v4l2_format format = {.type = out.type};
    uint8_t *views[BUFFERS], *received;
    int fds[BUFFERS] = {out.fd, out.fd};

    REQUIRE(!ioctl(out.fd, VIDIOC_G_FMT, &format));
    size_t size = in.size[0] = format.fmt.pix.sizeimage;
    uint8_t *sent = malloc(size);
    set_control(in.fd, VIVID_OSD_TEXT_MODE, 2);
    request_buffers(&out, memory, BUFFERS);
    if (memory == V4L2_MEMORY_DMABUF)
        make_buffers(0, CAPTURE, size, fds, BUFFERS);
    for (unsigned index = 0; index < BUFFERS; index++) {
        off_t offset = memory == V4L2_MEMORY_MMAP ? query(&out, index).plane[0].m.mem_offset : 0;
        views[index] = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fds[index], offset);
        REQUIRE(views[index] != MAP_FAILED);
    }

    for (unsigned picture = 0; picture < 2; picture++) {
        for (size_t at = 0; at < size; at++)
            sent[at] = at % (251 - picture);
        for (unsigned index = 0; index < BUFFERS; index++) {
            struct buffer buffer = {.head.index = index};
            buffer.plane[0].m.fd = fds[index];
            buffer.plane[0].bytesused = size;
            memcpy(views[index], sent, size);
            REQUIRE(!on_buffer(&out, VIDIOC_QBUF, &buffer));
        }
        stream(&out, VIDIOC_STREAMON);
        reference_frame(&in, &received);
        CHECK("the input shows the output", !memcmp(sent, received, size));
        stream(&out, VIDIOC_STREAMOFF);
    }
}

static void dmabuf_output(void)
{
    output(V4L2_MEMORY_DMABUF);
}

static void mmap_output(void)
{
    output(V4L2_MEMORY_MMAP);
}

static ino_t inode(int fd)
{
    struct stat status;
    REQUIRE(!fstat(fd, &status));
    return status.st_ino;
}

static void show_readiness(const char *label, int fd)
{
    struct pollfd poller = {fd, POLLIN | POLLOUT, 0};
    REQUIRE(poll(&poller, 1, 0) == 1);
    printf("%s: events %#x\n", label, poller.revents);
}

static void made_files(void)
{
    struct queue queue = open_queue(0, CAPTURE, 0);
    size_t size = queue.size[0];
    request_buffers(&queue, V4L2_MEMORY_MMAP, BUFFERS);

    int lowest = dup(0);
    close(lowest);
    FAILS("no such buffer", export(&queue, 99, 0, 0), EINVAL);
    int reader = export(&queue, 0, 0, O_RDONLY | O_CLOEXEC), writer = export(&queue, 1, 0, O_RDWR);
    CHECK("the lowest numbers", reader == lowest && writer == lowest + 1);
    CHECK("close-on-exec", fcntl(reader, F_GETFD) == FD_CLOEXEC && fcntl(writer, F_GETFD) == 0);
    CHECK("modes", fcntl(reader, F_GETFL) == O_RDONLY && fcntl(writer, F_GETFL) == O_RDWR);
    CHECK("inodes differ", inode(reader) != inode(writer));
    printf("size %ld\n", (long)lseek(reader, 0, SEEK_END));
    FAILS("seek", lseek(reader, 1, SEEK_SET), EINVAL);
    FAILS("read", read(reader, &(char){0}, 1), EINVAL);
    FAILS("pread", pread(reader, &(char){0}, 1, 0), ESPIPE);
    FAILS("the node's ioctl", ioctl(reader, VIDIOC_STREAMON, &queue.type), ENOTTY);
    FAILS("writable mapping", (long)mmap(NULL, size, PROT_WRITE, MAP_SHARED, reader, 0), EACCES);
    show_readiness("dma-buf", writer);

    char *view = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, writer, 0);
    REQUIRE(view != MAP_FAILED);
    strcpy(view + size - 8, "shared");
    char *direct = map(queue.fd, size, query(&queue, 1).plane[0].m.mem_offset);
    CHECK("the node's buffer is the same memory", !strcmp(direct + size - 8, "shared"));

    struct dma_buf_export_sync_file fence = {.flags = DMA_BUF_SYNC_RW};
    struct sync_file_info info = {0};
    CHECK("it makes one in turn", !ioctl(writer, DMA_BUF_IOCTL_EXPORT_SYNC_FILE, &fence));
    CHECK("of another kind", !ioctl(fence.fd, SYNC_IOC_FILE_INFO, &info) && info.status == 1);
    show_readiness("fence", fence.fd);
    CHECK("and takes it back", !ioctl(writer, DMA_BUF_IOCTL_IMPORT_SYNC_FILE, &fence));

    setrlimit(RLIMIT_NOFILE, &(struct rlimit){fence.fd + 1, fence.fd + 1});
    FAILS("no number left", export(&queue, 0, 0, 0), EMFILE);
}

static void wrong_descriptors(void)
{
    struct queue queue = open_queue(0, CAPTURE, 0);
    int good[2], ends[2];

    make_buffers(1, CAPTURE_MPLANE, queue.size[0], good, 2);
    request_buffers(&queue, V4L2_MEMORY_DMABUF, BUFFERS);
    REQUIRE(!pipe(ends));
    FAILS("negative", enqueue(&queue, 0, &(int){-5}), EINVAL);
    FAILS("closed", enqueue(&queue, 0, &(int){999}), EINVAL);
    FAILS("a pipe", enqueue(&queue, 0, ends), EINVAL);
    FAILS("the node itself", enqueue(&queue, 0, &queue.fd), EINVAL);

    struct buffer buffer = {.plane[0].m.fd = good[0]};
    REQUIRE(!on_buffer(&queue, VIDIOC_PREPARE_BUF, &buffer));
    buffer = (struct buffer){.plane[0].m.fd = good[1]};
    REQUIRE(!on_buffer(&queue, VIDIOC_QBUF, &buffer));
    CHECK("a prepared buffer keeps its own", buffer.plane[0].m.fd == good[0]);
    close(good[0]);
    CHECK("even once that is closed", query(&queue, 0).plane[0].m.fd == good[0]);
}

// Sends `fd` if it is not negative, and otherwise receives one.
static int pass(int socket, int fd)
{
    union {
        struct cmsghdr head;
        char room[CMSG_SPACE(sizeof(int))];
    } rights = {.head = {CMSG_LEN(sizeof(int)), SOL_SOCKET, SCM_RIGHTS}};
    struct msghdr message = {.msg_iov = &(struct iovec){&(char){0}, 1}, .msg_iovlen = 1,
                             .msg_control = &rights, .msg_controllen = sizeof(rights)};

    memcpy(CMSG_DATA(&rights.head), &fd, sizeof(fd));
    REQUIRE((fd < 0 ? recvmsg(socket, &message, 0) : sendmsg(socket, &message, 0)) == 1);
    memcpy(&fd, CMSG_DATA(&rights.head), sizeof(fd));
    return fd;
}

static void passing(void)
{
    struct queue queue = open_queue(0, CAPTURE, 0);
    int fds[BUFFERS], sockets[2];
    uint8_t *expected;

    reference_frame(&queue, &expected);
    request_buffers(&queue, V4L2_MEMORY_DMABUF, BUFFERS);
    REQUIRE(!socketpair(AF_UNIX, SOCK_STREAM, 0, sockets));
    pid_t child = fork();
    if (!child) {
        make_buffers(1, CAPTURE_MPLANE, queue.size[0], fds, BUFFERS);
        pass(sockets[0], fds[0]);
        pass(sockets[0], fds[1]);
        exit(0);
    }
    REQUIRE(wait_for(child) == 0);
    fds[0] = pass(sockets[1], -1);
    fds[1] = pass(sockets[1], -1);

    REQUIRE(dup2(fds[0], 77) == 77 && !close(fds[0]));
    fds[0] = 77;
    CHECK("a duplicate of one from a process that has gone", !enqueue(&queue, 0, &fds[0]));
    if (!(child = fork()))
        exit(enqueue(&queue, 1, &fds[1]));
    CHECK("an inherited one", wait_for(child) == 0);
    stream(&queue, VIDIOC_STREAMON);
    for (unsigned index = 0; index < BUFFERS; index++)
        CHECK("comes back", dequeue(&queue).plane[0].m.fd == fds[index]);
    close(queue.fd);
    for (unsigned index = 0; index < BUFFERS; index++)
        CHECK("and has the frame with no node open", holds(fds[index], expected, queue.size[0]));
}

// The remaining cases are run by the scenarios in references.rs, not by a comparison.
static void churn(void)
{
    struct queue queue = open_queue(0, CAPTURE, 0);

    request_buffers(&queue, V4L2_MEMORY_MMAP, BUFFERS);
    for (unsigned round = 0;; round++) {
        REQUIRE(!close(export(&queue, 0, 0, 0)));
        if (round == 0)
            puts("ready");
    }
}

// Has the driver make three dma-bufs, of which only the second can be handed to the caller: the
// first call's argument is read-only, and the last call finds no free descriptor. Natively the
// caller would get the first dma-buf too. Keeps the second open until standard input ends.
static void hold_one(void)
{
    struct queue queue = open_queue(0, CAPTURE, 0);
    struct v4l2_exportbuffer *read_only =
        mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    int lowest = dup(0);

    close(lowest);
    request_buffers(&queue, V4L2_MEMORY_MMAP, BUFFERS);
    read_only->type = queue.type;
    mprotect(read_only, 4096, PROT_READ);
    REQUIRE(ioctl(queue.fd, VIDIOC_EXPBUF, read_only) == -1 && errno == EFAULT);
    REQUIRE(export(&queue, 0, 0, 0) == lowest);
    setrlimit(RLIMIT_NOFILE, &(struct rlimit){lowest + 1, lowest + 1});
    REQUIRE(export(&queue, 0, 0, 0) == -1 && errno == EMFILE);
    close(queue.fd);

    puts("ready");
    while (getchar() != EOF) {}
    REQUIRE(holds(lowest, calloc(queue.size[0], 1), queue.size[0]));
}

int main(int argc, char **argv)
{
    CASE(frames);
    CASE(frames_multi_planar);
    CASE(stays_mapped);
    CASE(dmabuf_output);
    CASE(mmap_output);
    CASE(made_files);
    CASE(wrong_descriptors);
    CASE(passing);
    CASE(churn);
    CASE(hold_one);
    return 2;
}
