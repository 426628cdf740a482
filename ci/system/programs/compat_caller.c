// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
/*
 * Makes a 32-bit program's calls on a port and a gamepad. Devices: device_peer.py's data, control
 * and event.
 */
#include <asm/termbits.h>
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
	unsigned long bits[8];
	int result;

	check("EVIOCGID", !ioctl(pad, EVIOCGID, &id) && id.product == 0x5678);
	check("EVIOCGNAME", ioctl(pad, EVIOCGNAME(sizeof(name)), name) == 12 &&
			    !strcmp(name, "far end pad"));
	result = ioctl(pad, EVIOCGBIT(0, sizeof(bits)), bits);
	check("one long of types", result == 4 && bits[0] & 1 << EV_KEY);
	result = ioctl(pad, EVIOCGBIT(EV_ABS, sizeof(bits)), bits);
	check("two longs of axes", result == 8);

	check("commands sent", write(control, commands, strlen(commands)) > 0);
	for (int lines = 0; lines < 2 && read(control, &answer, 1) == 1;)
		lines += answer == '\n';
	check("part of an event", read(pad, events, sizeof(*events) - 1) < 0);
	for (int i = 0; i < 4; i += 2)
		check("read", read(pad, &events[i], 2 * sizeof(*events)) == 2 * sizeof(*events));
	check("events", events[0].code == BTN_SOUTH && events[0].value == 1 &&
			events[2].code == BTN_SOUTH && events[2].value == 0);
	memset(events, 0, sizeof(events));
	check("events written", write(pad, events, sizeof(events)) == sizeof(events));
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
