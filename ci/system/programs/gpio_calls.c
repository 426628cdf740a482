// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
/* Every call of both GPIO ABIs, with gpio_wire.py as the peer. Usage: gpio_calls CHIP CASE... */
#include <linux/gpio.h>

#include "expect.h"

enum { BUTTON = 0, PULLED_UP = 1, HOGGED = 3, SPARE = 5, LED = 7 };

#define EDGES (GPIO_V2_LINE_FLAG_INPUT | GPIO_V2_LINE_FLAG_EDGE_RISING | \
	       GPIO_V2_LINE_FLAG_EDGE_FALLING)

static int chip;

/* An interval on the caller's clock, in which some events are known to have happened. */
struct span {
	clockid_t clock;
	int64_t first, last;
};

static struct span begin(clockid_t clock)
{
	return (struct span){ .clock = clock, .first = clock_ns(clock) };
}

/*
 * Waits for events, reads them, and ends the span. After a pause, a read makes the guest driver
 * compare its clock with that of the device's machine. An event's time is then off by no more than
 * the read takes, so the span is widened by as much.
 */
static long read_events(int fd, void *events, size_t size, struct span *span)
{
	struct pollfd readable = { .fd = fd, .events = POLLIN };
	int64_t taken;
	long result;

	expect("poll", poll(&readable, 1, -1), 1);
	span->last = clock_ns(span->clock);
	usleep(150000);
	taken = -clock_ns(span->clock);
	result = read(fd, events, size);
	taken += clock_ns(span->clock);
	span->first -= taken;
	span->last += taken;
	return result;
}

static void expect_within(const struct span *span, int64_t time)
{
	expect("time is the caller's", span->first <= time && time <= span->last, 1);
}

static int request(struct gpio_v2_line_request *lines)
{
	strcpy(lines->consumer, "calls");
	expect("request", ioctl(chip, GPIO_V2_GET_LINE_IOCTL, lines), 0);
	expect("close on exec", fcntl(lines->fd, F_GETFD), FD_CLOEXEC);
	return lines->fd;
}

static int request_line(unsigned int offset, uint64_t flags)
{
	return request(&(struct gpio_v2_line_request){
		.offsets = { offset }, .num_lines = 1, .config.flags = flags });
}

static void drive(int led, int level)
{
	struct gpio_v2_line_values values = { .bits = level, .mask = 1 };

	expect("set", ioctl(led, GPIO_V2_LINE_SET_VALUES_IOCTL, &values), 0);
}

static void expect_edge(int button, int led, int level, clockid_t clock)
{
	struct span span = begin(clock);
	struct gpio_v2_line_event events[2];

	drive(led, level);
	expect("read", read_events(button, events, sizeof(events), &span), sizeof(*events));
	expect("edge", events->id,
	       level ? GPIO_V2_LINE_EVENT_RISING_EDGE : GPIO_V2_LINE_EVENT_FALLING_EDGE);
	printf("line %u, number %u\n", events->offset, events->seqno);
	expect_within(&span, events->timestamp_ns);
}

static void v2_lines(void)
{
	struct gpio_v2_line_request taken = { .offsets = { HOGGED }, .num_lines = 1, .fd = 77 };
	struct gpio_v2_line_request inputs = {
		.offsets = { PULLED_UP, BUTTON },
		.num_lines = 2,
		.config = { .flags = GPIO_V2_LINE_FLAG_INPUT, .num_attrs = 1, .attrs[0].mask = 2 },
	};
	struct gpio_v2_line_config monotonic = { .flags = EDGES };
	struct gpio_v2_line_values values = { .mask = 3 };
	struct gpio_v2_line_info info = { .offset = BUTTON };
	struct gpio_v2_line_event event;
	int led = request_line(LED, GPIO_V2_LINE_FLAG_OUTPUT), button, copy;

	expect("a line in use", ioctl(chip, GPIO_V2_GET_LINE_IOCTL, &taken), -EBUSY);
	expect("its descriptor is left alone", taken.fd, 77);
	expect("no argument", ioctl(chip, GPIO_V2_GET_LINE_IOCTL, NULL), -EFAULT);

	inputs.config.attrs[0].attr.id = GPIO_V2_LINE_ATTR_ID_FLAGS;
	inputs.config.attrs[0].attr.flags = EDGES | GPIO_V2_LINE_FLAG_EVENT_CLOCK_HTE;
	expect("a timestamp engine", ioctl(chip, GPIO_V2_GET_LINE_IOCTL, &inputs), -EOPNOTSUPP);
	inputs.config.attrs[0].attr.flags = EDGES | GPIO_V2_LINE_FLAG_EVENT_CLOCK_REALTIME;
	button = request(&inputs);
	expect("get", ioctl(button, GPIO_V2_LINE_GET_VALUES_IOCTL, &values), 0);
	expect("values", values.bits, 1);
	expect("set an input", ioctl(button, GPIO_V2_LINE_SET_VALUES_IOCTL, &values), -EPERM);
	expect("short read", read(button, &event, sizeof(event) - 1), -EINVAL);
	expect("write", write(button, &event, sizeof(event)), -EBADF);

	expect_edge(button, led, 1, CLOCK_REALTIME);
	expect("change clock", ioctl(button, GPIO_V2_LINE_SET_CONFIG_IOCTL, &monotonic), 0);
	expect_edge(button, led, 0, CLOCK_MONOTONIC);
	fcntl(button, F_SETFL, O_NONBLOCK);
	expect("nothing to read", read(button, &event, sizeof(event)), -EAGAIN);

	copy = dup(button);
	close(button);
	expect("info", ioctl(chip, GPIO_V2_GET_LINEINFO_IOCTL, &info), 0);
	printf("%s is held by \"%s\", flags %#llx\n", info.name, info.consumer, info.flags);
	close(copy);
	close(request_line(BUTTON, GPIO_V2_LINE_FLAG_INPUT));
	close(led);
}

static void v1_lines(void)
{
	struct gpiohandle_request led = {
		.lineoffsets = { LED }, .lines = 1, .flags = GPIOHANDLE_REQUEST_OUTPUT };
	struct gpioevent_request button = {
		.lineoffset = BUTTON, .eventflags = GPIOEVENT_REQUEST_BOTH_EDGES,
		.handleflags = GPIOHANDLE_REQUEST_INPUT, .consumer_label = "old" };
	struct gpiohandle_config low = { .flags = GPIOHANDLE_REQUEST_OUTPUT };
	struct gpiohandle_data high = { .values = { 1 } }, data = {};
	struct gpioline_info info = { .line_offset = BUTTON };
	struct gpioevent_data event;
	struct span span;

	expect("handle", ioctl(chip, GPIO_GET_LINEHANDLE_IOCTL, &led), 0);
	expect("event", ioctl(chip, GPIO_GET_LINEEVENT_IOCTL, &button), 0);
	expect("info", ioctl(chip, GPIO_GET_LINEINFO_IOCTL, &info), 0);
	printf("%s is held by \"%s\", flags %#x\n", info.name, info.consumer, info.flags);

	span = begin(CLOCK_MONOTONIC);
	expect("set", ioctl(led.fd, GPIOHANDLE_SET_LINE_VALUES_IOCTL, &high), 0);
	expect("read", read_events(button.fd, &event, sizeof(event), &span), sizeof(event));
	expect("edge", event.id, GPIOEVENT_EVENT_RISING_EDGE);
	expect_within(&span, event.timestamp);
	expect("get the input", ioctl(button.fd, GPIOHANDLE_GET_LINE_VALUES_IOCTL, &data), 0);
	expect("value", data.values[0], 1);

	expect("configure", ioctl(led.fd, GPIOHANDLE_SET_CONFIG_IOCTL, &low), 0);
	expect("blocking read", read(button.fd, &event, sizeof(event)), sizeof(event));
	expect("edge", event.id, GPIOEVENT_EVENT_FALLING_EDGE);
	expect("get the output", ioctl(led.fd, GPIOHANDLE_GET_LINE_VALUES_IOCTL, &data), 0);
	expect("value", data.values[0], 0);
	close(button.fd);
	close(led.fd);
}

/* Two changes come in one read, so the guest driver must translate the time in each. */
static void v2_watch(void)
{
	struct gpio_v2_line_info info = { .offset = SPARE };
	struct gpio_v2_line_info_changed changes[4];
	struct span span = begin(CLOCK_MONOTONIC);

	expect("watch", ioctl(chip, GPIO_V2_GET_LINEINFO_WATCH_IOCTL, &info), 0);
	expect("the other ABI", ioctl(chip, GPIO_GET_LINEINFO_WATCH_IOCTL,
				      &(struct gpioline_info){}), -EPERM);
	close(request_line(SPARE, GPIO_V2_LINE_FLAG_INPUT));
	expect("read", read_events(chip, changes, sizeof(changes), &span), 2 * sizeof(*changes));
	for (int i = 0; i < 2; i++) {
		printf("change %u of line %u: \"%s\", flags %#llx\n", changes[i].event_type,
		       changes[i].info.offset, changes[i].info.consumer, changes[i].info.flags);
		expect_within(&span, changes[i].timestamp_ns);
	}
	expect("unwatch", ioctl(chip, GPIO_GET_LINEINFO_UNWATCH_IOCTL, &info.offset), 0);
	expect("again", ioctl(chip, GPIO_GET_LINEINFO_UNWATCH_IOCTL, &info.offset), -EBUSY);
}

static void v1_watch(void)
{
	struct gpioline_info info = { .line_offset = SPARE };
	struct gpioline_info_changed changes[8];
	struct span span = begin(CLOCK_MONOTONIC);

	expect("watch", ioctl(chip, GPIO_GET_LINEINFO_WATCH_IOCTL, &info), 0);
	close(request_line(SPARE, GPIO_V2_LINE_FLAG_INPUT));
	expect("read", read_events(chip, changes, sizeof(changes), &span), 2 * sizeof(*changes));
	for (int i = 0; i < 2; i++) {
		printf("change %u of line %u: \"%s\", flags %#x\n", changes[i].event_type,
		       changes[i].info.line_offset, changes[i].info.consumer, changes[i].info.flags);
		expect_within(&span, changes[i].timestamp);
	}
}

static const struct {
	const char *name;
	void (*run)(void);
} cases[] = {
	{ "v2-lines", v2_lines },
	{ "v2-watch", v2_watch },
	{ "v1-lines", v1_lines },
	{ "v1-watch", v1_watch },
};

int main(int argc, char **argv)
{
	for (int arg = 2; arg < argc; arg++) {
		size_t i = 0;

		while (strcmp(cases[i].name, argv[arg]))
			if (++i == COUNT(cases))
				return 2;
		chip = open(argv[1], O_RDWR);
		expect(argv[arg], chip >= 0, 1);
		cases[i].run();
		close(chip);
	}
	return 0;
}
