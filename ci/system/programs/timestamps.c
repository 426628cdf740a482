// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
// Checks the timestamps of events and frames against the caller's own clocks. Devices: a vivid
// capture node, and device_peer.py's control and event.
#include <linux/input.h>

#include "capture.h"

// The pause between reading a clock and causing an event, in microseconds like all times here. It
// is needed because a translated time can be off by half a round trip.
#define MARGIN 30000
#define BUFFERS 4

static const int clocks[] = {CLOCK_REALTIME, CLOCK_MONOTONIC, CLOCK_BOOTTIME};

static long long micros(long long seconds, long long microseconds)
{
    return seconds * 1000000 + microseconds;
}

static long long now(int clock)
{
    return clock_ns(clock) / 1000;
}

static void require_between(long long before, long long time, long long after)
{
    if (before <= time && time <= after)
        return;
    fprintf(stderr, "%lld is not between %lld and %lld\n", time, before, after);
    exit(1);
}

// A new file uses CLOCK_REALTIME, so that clock is tested without EVIOCSCLOCKID.
static int open_input(int clock)
{
    int fd = open_device(2, O_RDWR);
    REQUIRE(clock == CLOCK_REALTIME || !ioctl(fd, EVIOCSCLOCKID, &clock));
    return fd;
}

// Has the device change ABS_X. Every reader gets two events: the axis and a SYN_REPORT.
static void move(int fd)
{
    int control = open_device(1, O_RDWR | O_NOCTTY);
    struct input_absinfo axis;
    static int value = -1;
    char answer = 0;

    REQUIRE(!ioctl(fd, EVIOCGABS(ABS_X), &axis));
    value = (value < 0 ? axis.value : value) ? 0 : 50;
    REQUIRE(dprintf(control, "emit %d %d %d\n", EV_ABS, ABS_X, value) > 0);
    while (answer != '\n')
        REQUIRE(read(control, &answer, 1) == 1);
    close(control);
}

// Reads `count` moves, and stores their times.
static void read_moves(int fd, long long *times, size_t count)
{
    struct input_event events[2];
    for (size_t i = 0; i < count; i++) {
        REQUIRE(read(fd, events, sizeof(events)) == sizeof(events));
        times[i] = micros(events[0].input_event_sec, events[0].input_event_usec);
        REQUIRE(times[i] == micros(events[1].input_event_sec, events[1].input_event_usec));
    }
}

static void input(void)
{
    long long before[COUNT(clocks)], time;
    int fds[COUNT(clocks)];

    for (size_t i = 0; i < COUNT(clocks); i++)
        fds[i] = open_input(clocks[i]);
    for (int round = 0; round < 5; round++) {
        for (size_t i = 0; i < COUNT(clocks); i++)
            before[i] = now(clocks[i]);
        usleep(MARGIN);
        move(fds[0]);
        for (size_t i = 0; i < COUNT(clocks); i++) {
            read_moves(fds[i], &time, 1);
            require_between(before[i], time, now(clocks[i]));
        }
    }
    puts("events are on time on each clock");

    FAILS("a clock that evdev lacks", ioctl(fds[1], EVIOCSCLOCKID, &(int){CLOCK_TAI}), EINVAL);
    move(fds[1]);
    read_moves(fds[1], &time, 1);
    require_between(before[1], time, now(CLOCK_MONOTONIC));
    puts("the file keeps its clock");
}

static long long buffer_time(struct buffer buffer)
{
    return micros(buffer.head.timestamp.tv_sec, buffer.head.timestamp.tv_usec);
}

static struct queue start_camera(void)
{
    struct queue queue = open_queue(0, V4L2_BUF_TYPE_VIDEO_CAPTURE, 0);
    request_buffers(&queue, V4L2_MEMORY_MMAP, BUFFERS);
    // A timestamp of 0 means that there is none, and must not be translated.
    REQUIRE(buffer_time(query(&queue, 0)) == 0);
    for (unsigned index = 0; index < BUFFERS; index++)
        REQUIRE(!on_buffer(&queue, VIDIOC_QBUF, &(struct buffer){.head.index = index}));
    stream(&queue, VIDIOC_STREAMON);
    return queue;
}

static void camera(void)
{
    long long before = now(CLOCK_MONOTONIC);
    usleep(MARGIN);
    struct queue queue = start_camera();
    for (int frame = 0; frame < BUFFERS; frame++) {
        long long time = buffer_time(dequeue(&queue));
        // vivid stamps a frame with the time at which it would end, up to a period ahead.
        require_between(before, time, now(CLOCK_MONOTONIC) + 1000000 / 30 + MARGIN);
    }
    puts("frames are on time");

    struct v4l2_event_subscription subscription = {.type = V4L2_EVENT_CTRL,
                                                   .id = V4L2_CID_BRIGHTNESS,
                                                   .flags = V4L2_EVENT_SUB_FL_SEND_INITIAL};
    struct v4l2_event event;
    before = now(CLOCK_MONOTONIC);
    usleep(MARGIN);
    REQUIRE(!ioctl(queue.fd, VIDIOC_SUBSCRIBE_EVENT, &subscription));
    REQUIRE(!ioctl(queue.fd, VIDIOC_DQEVENT, &event));
    require_between(before, micros(event.timestamp.tv_sec, event.timestamp.tv_nsec / 1000),
                    now(CLOCK_MONOTONIC));
    puts("so are events");
}

// The remaining cases are run by scenarios. They print "ready", and go on when standard input ends.
static void pause_here(void)
{
    puts("ready");
    while (getchar() != EOF) {}
}

static void print_intervals(const long long *times, size_t count)
{
    for (size_t i = 1; i < count; i++)
        printf("%lld ", times[i] - times[i - 1]);
    putchar('\n');
}

// The guest is paused during the moves. The first may answer a read that was waiting, but the others
// reach it together, and so are moved to its clock by the same offset.
#define MOVES 4

static void make_moves(void)
{
    int fd = open_input(CLOCK_REALTIME);
    long long times[MOVES];

    for (size_t i = 0; i < MOVES; i++) {
        move(fd);
        usleep(MARGIN);
    }
    read_moves(fd, times, MOVES);
    for (size_t i = 0; i < COUNT(clocks); i++)
        print_intervals(times + 1, MOVES - 1);
}

static void watch_moves(void)
{
    long long times[MOVES];
    int fds[COUNT(clocks)];

    for (size_t i = 0; i < COUNT(clocks); i++)
        fds[i] = open_input(clocks[i]);
    pause_here();
    for (size_t i = 0; i < COUNT(clocks); i++) {
        read_moves(fds[i], times, MOVES);
        print_intervals(times + 1, MOVES - 1);
    }
}

// Each buffer's time comes from a separate call, and the guest driver may correct its clock offset
// between two calls. So the times are read again until the first has not changed.
static void print_frames(const struct queue *queue)
{
    long long times[BUFFERS];
    do {
        for (unsigned index = 0; index < BUFFERS; index++)
            times[index] = buffer_time(query(queue, index));
    } while (times[0] != buffer_time(query(queue, 0)));
    print_intervals(times, BUFFERS);
}

static void make_frames(void)
{
    struct queue queue = start_camera();
    for (int frame = 0; frame < BUFFERS; frame++)
        dequeue(&queue);
    print_frames(&queue);
    pause_here();
}

static void watch_frames(void)
{
    print_frames(&(struct queue){.fd = open_device(0, O_RDWR),
                                 .type = V4L2_BUF_TYPE_VIDEO_CAPTURE});
}

// Checks that no event's time is in the future. The loop has no pause, so that the guest driver has
// always measured the clock offset recently.
static void never_ahead(void)
{
    int fd = open_input(CLOCK_MONOTONIC);
    long long time;

    REQUIRE(!fcntl(0, F_SETFL, O_NONBLOCK));
    for (bool first = true; read(0, &(char){0}, 1); first = false) {
        move(fd);
        read_moves(fd, &time, 1);
        require_between(0, time, now(CLOCK_MONOTONIC));
        if (first)
            puts("ready");
    }
}

int main(int argc, char **argv)
{
    CASE(input);
    CASE(camera);
    CASE(make_moves);
    CASE(watch_moves);
    CASE(make_frames);
    CASE(watch_frames);
    CASE(never_ahead);
    return 2;
}
