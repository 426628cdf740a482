// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
// Blocks more reads than the request ring has slots, and prints which other calls still work.
// Devices: as in fault.h.
#include <sys/syscall.h>

#include "fault.h"

#define READERS 300

static struct reader {
    pthread_t thread;
    _Atomic pid_t id;
    _Atomic int error;
} readers[READERS];

static int quiet;

static void *read_quiet(void *argument)
{
    struct reader *reader = argument;

    reader->id = gettid();
    reader->error = read(quiet, &(char){0}, 1) < 0 ? errno : EBADMSG;
    return NULL;
}

static bool blocks(struct reader *reader)
{
    pthread_attr_t small;

    REQUIRE(!pthread_attr_init(&small) && !pthread_attr_setstacksize(&small, 64 << 10));
    REQUIRE(!pthread_create(&reader->thread, &small, read_quiet, reader));
    while (!reader->error && !sleeps_in(reader->id, SYS_read))
        usleep(500);
    return !reader->error;
}

static void show(const char *label, long result)
{
    printf("%s: %s\n", label, result < 0 ? strerrorname_np(errno) : "ok");
}

int main(void)
{
    int zero = open_device(ZERO), other = open_device(STREAM), count = 0;
    char *buffer = map(zero, 4096), byte;

    REQUIRE(buffer != MAP_FAILED);
    REQUIRE(!sigaction(SIGUSR1, &(struct sigaction){.sa_handler = ignore}, NULL));
    quiet = open_device(QUIET);
    while (count < READERS && blocks(&readers[count]))
        count++;
    printf("reads that wait: %d\n", count);

    show("read of another node", read(zero, &byte, 1));
    struct pollfd output = {.fd = other, .events = POLLOUT};
    show("poll", poll(&output, 1, 0) == 1 && output.revents == POLLOUT ? 0 : -1);
    show("munmap", munmap(buffer, 4096));
    show("close", close(other));
    REQUIRE(!pthread_kill(readers[0].thread, SIGUSR1) && !pthread_join(readers[0].thread, NULL));
    printf("signal: %s\n", strerrorname_np(readers[0].error));
    return 0;
}
