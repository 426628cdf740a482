// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
// Plays the other end of the recovery tests' ptys. It runs where the devices live:
//
//   fault_peer DIR
//
// DIR/quiet is a pty on which this program sends one byte for each "send" command. DIR/stream is a
// pty from which it reads numbered records. Each line written to DIR/commands gets one line in
// DIR/answers.
#include "fault.h"

static int quiet, stream;
static unsigned long records, repeated, missing;

static int open_slave(int master)
{
    int slave = open(ptsname(master), O_RDWR | O_NOCTTY);
    REQUIRE(slave >= 0);
    return slave;
}

// Keeps no slave open, so that the master reports a hang-up once the daemon has closed the slave.
static int make_pty(const char *link)
{
    int master = posix_openpt(O_RDWR | O_NOCTTY | O_NONBLOCK);
    REQUIRE(master >= 0 && !unlockpt(master));

    int slave = open_slave(master);
    struct termios raw;
    REQUIRE(!tcgetattr(slave, &raw));
    cfmakeraw(&raw);
    REQUIRE(!tcsetattr(slave, TCSANOW, &raw) && !close(slave));
    REQUIRE(!symlink(ptsname(master), link));
    return master;
}

static int make_fifo(const char *path)
{
    REQUIRE(!mkfifo(path, 0600));
    int fd = open(path, O_RDWR);
    REQUIRE(fd >= 0);
    return fd;
}

static bool is_open(int master)
{
    struct pollfd hang_up = {.fd = master};
    return !poll(&hang_up, 1, 0);
}

static void count(struct record record)
{
    static struct record next;

    records++;
    if (record.run > next.run)
        next = (struct record){.run = record.run};
    if (record.run < next.run || record.number < next.number) {
        repeated++;
        return;
    }
    missing += record.number - next.number;
    next.number = record.number + 1;
}

static void take_records(void)
{
    static struct record record;
    static size_t have;
    ssize_t got;

    while ((got = read(stream, (char *)&record + have, sizeof(record) - have)) > 0) {
        have = (have + got) % sizeof(record);
        if (!have)
            count(record);
    }
}

static bool is_unread(void)
{
    struct pollfd input = {.fd = open_slave(quiet), .events = POLLIN};
    bool unread = poll(&input, 1, 0);
    close(input.fd);
    return unread;
}

static void answer(int to, const char *command)
{
    if (!strcmp(command, "send\n")) {
        REQUIRE(write(quiet, (char[]){AWAITED}, 1) == 1);
        dprintf(to, "sent\n");
    } else if (!strcmp(command, "byte\n")) {
        dprintf(to, is_unread() ? "unread\n" : "taken\n");
    } else if (!strcmp(command, "state\n")) {
        dprintf(to, is_open(quiet) || is_open(stream) ? "open\n" : "released\n");
    } else {
        REQUIRE(!strcmp(command, "tally\n"));
        dprintf(to, "%lu records, %lu repeated, %lu missing\n", records, repeated, missing);
        records = 0;
    }
}

int main(int argc, char **argv)
{
    REQUIRE(argc == 2 && !mkdir(argv[1], 0700) && !chdir(argv[1]));
    int commands = make_fifo("commands"), answers = make_fifo("answers");
    quiet = make_pty("quiet");
    stream = make_pty("stream");
    if (fork())
        return 0;

    for (;;) {
        // poll() always reports a master that has hung up as ready. So the stream is read every 50
        // ms instead of being polled.
        struct pollfd input = {.fd = commands, .events = POLLIN};
        bool asked = poll(&input, 1, 50) > 0;
        char command[16] = {0};

        take_records();
        if (asked && read(commands, command, sizeof(command) - 1) > 0)
            answer(answers, command);
    }
}
