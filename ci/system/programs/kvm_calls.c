// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
/*
 * Makes calls on request, for the scenarios of the KVM extension.
 *
 *   echo LINK      makes a pty that sends back what it is sent
 *   use PTY ZERO   opens both, and for each line "NAME COUNT" of its input repeats that
 *                  operation of carry_out() COUNT times
 */
#include "test.h"

#define PAGE 4096

static int pty, zero;
static volatile char *page;

static int echo(const char *link)
{
	int master = make_lasting_pty(link);
	char byte;

	while (read(master, &byte, 1) == 1 && write(master, &byte, 1) == 1)
		;
	return 1;
}

static bool carry_out(const char *order, char turn)
{
	static char buffer[1 << 20];
	struct pollfd readable = { .fd = pty, .events = POLLIN };
	struct termios modes;

	errno = EBADMSG;
	buffer[0] = buffer[sizeof(buffer) - 1] = (char)~turn | 1;
	if (!strcmp(order, "echo"))
		return write(pty, &turn, 1) == 1 && read(pty, buffer, 1) == 1 && buffer[0] == turn;
	if (!strcmp(order, "poll"))
		return write(pty, &turn, 1) == 1 && poll(&readable, 1, -1) == 1 &&
		       read(pty, buffer, 1) == 1 && buffer[0] == turn;
	if (!strcmp(order, "ioctl"))
		return !tcgetattr(pty, &modes) && !(modes.c_lflag & ICANON);
	if (!strcmp(order, "byte"))
		return read(zero, buffer, 1) == 1 && !buffer[0];
	if (!strcmp(order, "megabyte"))
		return read(zero, buffer, sizeof(buffer)) == sizeof(buffer) &&
		       !buffer[sizeof(buffer) - 1];
	if (!strcmp(order, "interrupt"))
		return !alarm(2) && read(pty, buffer, 1) < 0 && errno == EINTR;
	if (!strcmp(order, "touch"))
		return (*page = turn) == *page;
	errx(1, "no such order: %s", order);
}

static int use(const char *pty_path, const char *zero_path)
{
	char order[16];
	int count;

	pty = open(pty_path, O_RDWR | O_NOCTTY);
	zero = open(zero_path, O_RDWR);
	page = mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED, zero, 0);
	if (pty < 0 || page == MAP_FAILED || !carry_out("touch", 1))
		err(1, "open");
	sigaction(SIGALRM, &(struct sigaction){ .sa_handler = ignore }, NULL);
	setlinebuf(stdout);
	puts("open");
	while (scanf("%15s %d", order, &count) == 2) {
		while (count && carry_out(order, count))
			count--;
		puts(count ? strerror(errno) : "done");
	}
	return 0;
}

int main(int argc, char **argv)
{
	if (argc == 3 && !strcmp(argv[1], "echo"))
		return echo(argv[2]);
	if (argc == 4 && !strcmp(argv[1], "use"))
		return use(argv[2], argv[3]);
	errx(2, "see the source for its use");
}
