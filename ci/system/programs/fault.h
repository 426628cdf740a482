// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
// What the programs of the recovery tests share.
#include <errno.h>
#include <fcntl.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define REQUIRE(condition) \
    ((condition) ? (void)0 \
                 : (fprintf(stderr, "%s:%d: %s: %m\n", __FILE__, __LINE__, #condition), exit(1)))

// The one byte that comes on the quiet pty.
#define AWAITED 'x'

// The order of $DEVICES.
enum device { QUIET, STREAM, ZERO };

// Each run of the victim has a higher number than the last, and counts its records from 0.
struct record {
    uint32_t run, number;
};

static inline void nap(void)
{
    usleep(10000);
}

// Waits for the node, which may be on its way back.
static inline int open_device(enum device device)
{
    char *paths = strdup(getenv("DEVICES")), *path = strtok(paths, " ");
    int fd;

    for (enum device skipped = QUIET; skipped < device; skipped++)
        path = strtok(NULL, " ");
    while ((fd = open(path, O_RDWR | O_NOCTTY)) < 0) {
        REQUIRE(errno == ENOENT || errno == ENODEV || errno == ENXIO);
        usleep(50000);
    }
    free(paths);
    return fd;
}

static inline char *map(int fd, size_t size)
{
    return mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
}

// Whether a process or thread sleeps in this system call. Unlike most of /proc, this does not need
// the lock that mmap holds.
static inline bool sleeps_in(pid_t task, long call)
{
    char path[32], text[32] = {0};
    long number;

    snprintf(path, sizeof(path), "/proc/%d/syscall", task);
    int fd = open(path, O_RDONLY);
    bool known = read(fd, text, sizeof(text) - 1) > 0 && sscanf(text, "%ld", &number) == 1;
    close(fd);
    return known && number == call;
}
