// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
// Helpers for the programs of the recovery tests.
#include "test.h"

// The only byte that fault_peer sends on the quiet pty.
#define AWAITED 'x'

// The order of $DEVICES.
enum device { QUIET, STREAM, ZERO };

// What fault_victim writes to the stream pty. Each run of fault_victim has a higher `run` than the
// one before, and numbers its records from 0.
struct record {
    uint32_t run, number;
};

static inline void nap(void)
{
    usleep(10000);
}

// Opens a device, and waits for it if its node has not yet come back after a fault.
static inline int open_device(enum device device)
{
    int fd;

    while ((fd = try_open_device(device, O_RDWR | O_NOCTTY)) < 0) {
        REQUIRE(errno == ENOENT || errno == ENODEV || errno == ENXIO);
        usleep(50000);
    }
    return fd;
}

static inline char *map(int fd, size_t size)
{
    return mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
}

// Whether a process or thread sleeps in the system call `call`. Unlike most files in /proc,
// `syscall` can be read while the task holds its mmap lock.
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
