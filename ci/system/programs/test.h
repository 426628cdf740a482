// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
// The system headers and helpers that the C test programs share.
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <termios.h>
#include <time.h>
#include <unistd.h>

#define COUNT(array) (sizeof(array) / sizeof(*(array)))

// Ends the program unless the condition holds. Prints nothing on success.
#define REQUIRE(condition) \
    ((condition) ? (void)0 \
                 : (fprintf(stderr, "%s:%d: %s: %m\n", __FILE__, __LINE__, #condition), exit(1)))

// Returns the result of a set-up call, or ends the program if the call fails.
#define MUST(call) ({ \
    __auto_type result_ = (call); \
    if ((long)result_ == -1) \
        err(1, "line %d: %s", __LINE__, #call); \
    result_; \
})

// A signal handler, for a signal that is only to interrupt a call.
static inline void ignore(int signal)
{
    (void)signal;
}

static inline int64_t clock_ns(clockid_t clock)
{
    struct timespec time;
    REQUIRE(!clock_gettime(clock, &time));
    return time.tv_sec * 1000000000LL + time.tv_nsec;
}

static inline double microseconds(void)
{
    return clock_ns(CLOCK_MONOTONIC) / 1e3;
}

// Opens the path that has this index in $DEVICES, and returns the result of open().
static inline int try_open_device(int index, int flags)
{
    char *paths = strdup(getenv("DEVICES")), *rest, *path = strtok_r(paths, " ", &rest);
    while (index--)
        path = strtok_r(NULL, " ", &rest);
    int fd = open(path, flags);
    free(paths);
    return fd;
}

// Makes a pty in raw mode with a symbolic link to its slave, and returns the master. The slave
// stays open, so that the pty outlives the programs that use it.
static inline int make_lasting_pty(const char *link)
{
    int master = posix_openpt(O_RDWR | O_NOCTTY);
    struct termios modes;

    REQUIRE(!unlockpt(master) && open(ptsname(master), O_RDWR | O_NOCTTY) >= 0);
    REQUIRE(!tcgetattr(master, &modes));
    cfmakeraw(&modes);
    REQUIRE(!tcsetattr(master, TCSANOW, &modes) && !symlink(ptsname(master), link));
    return master;
}
