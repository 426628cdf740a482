// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
// The guest program that is using the devices when a recovery test injects a fault. Devices: as in
// fault.h.
//
//   fault_victim run NUMBER    Blocks a read, maps a buffer and starts a load, each in a process of
//                              its own. Prints "ready", and then a line for each line of input.
//   fault_victim probe BYTES   Waits until the nodes work, and a mapping of this size is possible.
#include <sys/prctl.h>
#include <sys/syscall.h>

#include "fault.h"

#define BUFFER_SIZE (64 << 10)
#define PATTERN 0xa5

#ifdef SYS_mmap2
#define MMAP_CALL SYS_mmap2
#else
#define MMAP_CALL SYS_mmap
#endif

enum role { READER, WRITER, MAPPER, SPARE_READER, LATE_MAPPER, LATE_UNMAPPER, ROLES };

static struct {
    pid_t pid;
    const char *outcome;
} children[ROLES];

static volatile unsigned *progress;
static int quiet, stream, zero, trigger[2];
static uint32_t run;
static char *buffer;

// Each of the following functions runs in a child process, and returns 0 or an errno.

static int read_awaited(void)
{
    char byte = 0;
    return read(quiet, &byte, 1) < 0 ? errno : byte == AWAITED ? 0 : EBADMSG;
}

static int write_records(void)
{
    for (struct record record = {.run = run};; record.number++) {
        if (write(stream, &record, sizeof(record)) != sizeof(record))
            return errno;
        progress[WRITER]++;
        usleep(2000);
    }
}

static int map_and_read(void)
{
    static char large[BUFFER_SIZE];

    for (;;) {
        char *start = map(zero, 2 * getpagesize());
        if (start == MAP_FAILED || read(zero, large, sizeof(large)) < 0)
            return errno;
        *(volatile char *)start = 1;
        munmap(start, 2 * getpagesize());
        progress[MAPPER]++;
        usleep(10000);
    }
}

// No data ever comes. The process opens a file of its own, so that killing the process also makes
// the last close of that file.
static int read_for_ever(void)
{
    return read(open_device(STREAM), &(char){0}, 1) < 0 ? errno : EBADMSG;
}

static void await_trigger(void)
{
    REQUIRE(read(trigger[0], &(char){0}, 1) == 1);
}

static int map_late(void)
{
    await_trigger();
    return map(zero, BUFFER_SIZE) == MAP_FAILED ? errno : 0;
}

static int unmap_late(void)
{
    char *start = map(zero, BUFFER_SIZE);
    REQUIRE(start != MAP_FAILED);
    await_trigger();
    return munmap(start, BUFFER_SIZE) ? errno : 0;
}

static int check_buffer(void)
{
    for (size_t i = 0; i < BUFFER_SIZE; i++)
        if (buffer[i] != (char)PATTERN)
            return EBADMSG;
    return 0;
}

static pid_t start(int (*function)(void))
{
    pid_t pid = fork();
    REQUIRE(pid >= 0);
    if (pid)
        return pid;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    _exit(function());
}

// Returns how a child ended: "ok", an errno's name, or a signal's name without "SIG". Returns NULL
// if the child still runs.
static const char *reap(pid_t pid, int flags)
{
    int status;

    if (waitpid(pid, &status, flags) != pid)
        return NULL;
    if (WIFSIGNALED(status))
        return sigabbrev_np(WTERMSIG(status));
    return WEXITSTATUS(status) ? strerrorname_np(WEXITSTATUS(status)) : "ok";
}

static const char *outcome(enum role role, int flags)
{
    if (!children[role].outcome)
        children[role].outcome = reap(children[role].pid, flags);
    return children[role].outcome;
}

static const char *watch(enum role role)
{
    // Waits for two more calls, because the first may have been answered before the command came.
    for (unsigned before = progress[role]; progress[role] - before < 2; nap())
        if (outcome(role, WNOHANG))
            return children[role].outcome;
    return "runs";
}

static void await_call(enum role role, long call)
{
    for (; !sleeps_in(children[role].pid, call); nap())
        REQUIRE(!outcome(role, WNOHANG));
}

static void kill_from(enum role first)
{
    for (enum role role = first; role < ROLES; role++)
        if (!children[role].outcome)
            kill(children[role].pid, SIGKILL);
    for (enum role role = first; role < ROLES; role++)
        outcome(role, 0);
}

static void set_up(void)
{
    static int (*const functions[ROLES])(void) = {
        read_awaited, write_records, map_and_read, read_for_ever, map_late, unmap_late,
    };

    progress = mmap(NULL, ROLES * sizeof(*progress), PROT_READ | PROT_WRITE,
                    MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    buffer = map(zero, BUFFER_SIZE);
    REQUIRE(progress != MAP_FAILED && buffer != MAP_FAILED && !pipe(trigger));
    memset(buffer, PATTERN, BUFFER_SIZE);
    for (enum role role = 0; role < ROLES; role++)
        children[role].pid = start(functions[role]);

    await_call(READER, SYS_read);
    await_call(SPARE_READER, SYS_read);
    await_call(LATE_UNMAPPER, SYS_read);
    // The writer's and the mapper's calls queue behind the reads. So once these calls complete, the
    // reads have reached the back end.
    REQUIRE(!strcmp(watch(WRITER), "runs") && !strcmp(watch(MAPPER), "runs"));
}

static void run_command(const char *command)
{
    if (!strcmp(command, "read\n")) {
        puts(outcome(READER, 0));
    } else if (!strcmp(command, "write\n")) {
        puts(watch(WRITER));
    } else if (!strcmp(command, "map\n")) {
        puts(strcmp(watch(MAPPER), "runs") ? "fails" : "runs");
    } else if (!strcmp(command, "touch\n")) {
        puts(reap(start(check_buffer), 0));
    } else if (!strcmp(command, "trap\n")) {
        // Starts an mmap and a munmap while the back end does not answer, and waits until both
        // block.
        REQUIRE(write(trigger[1], "12", 2) == 2);
        await_call(LATE_MAPPER, MMAP_CALL);
        await_call(LATE_UNMAPPER, SYS_munmap);
        puts("trapped");
    } else {
        REQUIRE(!strcmp(command, "kill\n"));
        kill_from(SPARE_READER);
        puts("gone");
    }
}

static void probe(size_t size)
{
    // A window's space is freed a moment after the call that unmapped it has returned.
    for (; map(zero, size) == MAP_FAILED; nap())
        REQUIRE(errno == ENOMEM);
    REQUIRE(!read_awaited());
}

int main(int argc, char **argv)
{
    char command[16];

    REQUIRE(argc == 3);
    setvbuf(stdout, NULL, _IOLBF, 0);
    quiet = open_device(QUIET);
    stream = open_device(STREAM);
    zero = open_device(ZERO);
    if (!strcmp(argv[1], "probe")) {
        probe(atol(argv[2]));
        return 0;
    }

    run = atol(argv[2]);
    set_up();
    puts("ready");
    while (fgets(command, sizeof(command), stdin))
        run_command(command);
    kill_from(READER);
    return 0;
}
