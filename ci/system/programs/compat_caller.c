// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
/*
 * Checks that a 32-bit caller gets either the right result, or a refusal that leaves its memory
 * unchanged. Devices: device_peer.py's data, control and event.
 */
#include <asm/termbits.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/input.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

_Static_assert(sizeof(long) == 4, "build with -m32");

static void check(const char *claim, int holds)
{
	printf("%s: %s\n", claim, holds ? "yes" : "no");
	if (!holds)
		exit(1);
}

static int refused(int result)
{
	return result < 0 && (errno == ENOTTY || errno == EINVAL || errno == EOPNOTSUPP);
}

static void use_port(int port)
{
	struct termios2 settings;

	check("TCGETS2", !ioctl(port, TCGETS2, &settings));
	settings.c_cflag = (settings.c_cflag & ~CBAUD) | BOTHER;
	settings.c_ospeed = 12345;
	check("TCSETS2", !ioctl(port, TCSETS2, &settings));
	memset(&settings, 0, sizeof(settings));
	check("speed kept", !ioctl(port, TCGETS2, &settings) && settings.c_ospeed == 12345);
	check("write", write(port, "32", 2) == 2);
	check("argument by value", !ioctl(port, TCFLSH, TCIOFLUSH));
}

static void use_pad(int pad, int control)
{
	static const char commands[] = "emit 1 304 1\nemit 1 304 0\n";
	struct input_event events[4] = {0};
	struct input_id id;
	char name[32], answer;
	int result;

	check("EVIOCGID", !ioctl(pad, EVIOCGID, &id) && id.product == 0x5678);
	check("EVIOCGNAME", ioctl(pad, EVIOCGNAME(sizeof(name)), name) == 12 &&
			    !strcmp(name, "far end pad"));

	check("commands sent", write(control, commands, strlen(commands)) > 0);
	for (int lines = 0; lines < 2 && read(control, &answer, 1) == 1;)
		lines += answer == '\n';
	result = read(pad, events, sizeof(events));
	check("events right or refused",
	      refused(result) ? events[0].type == 0 :
				result == sizeof(events) && events[0].code == BTN_SOUTH &&
				events[0].value == 1 && events[2].code == BTN_SOUTH);
}

int main(void)
{
	char *paths = getenv("DEVICES");
	int port = open(strtok(paths, " "), O_RDWR | O_NOCTTY);
	int control = open(strtok(NULL, " "), O_RDWR | O_NOCTTY);
	int pad = open(strtok(NULL, " "), O_RDWR);

	use_port(port);
	use_pad(pad, control);
	return 0;
}
