// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
/*
 * Makes the ALSA calls that the stock tools do not. The argument is the number of an snd-aloop
 * card.
 */
#include <sound/asound.h>

#include "test.h"

#define RATE	48000
#define PERIOD	(RATE / 4)

#define CHECK(condition) check(condition, #condition)
#define SHOW(call) printf("%s: %s\n", #call, (call) < 0 ? strerrorname_np(errno) : "ok")

static int card, control;

static void check(int holds, const char *condition)
{
	fprintf(holds ? stdout : stderr, "%s: %s\n", condition, holds ? "yes" : "NO");
	if (!holds)
		exit(1);
}

static void own_element(void)
{
	static const char names[] = "first\0second";
	struct snd_ctl_elem_info info = {
		.id = { .iface = SNDRV_CTL_ELEM_IFACE_CARD, .name = "Choice" },
		.type = SNDRV_CTL_ELEM_TYPE_ENUMERATED,
		.access = SNDRV_CTL_ELEM_ACCESS_READWRITE | SNDRV_CTL_ELEM_ACCESS_TLV_WRITE,
		.count = 1,
		.value.enumerated = {
			.items = 2, .names_ptr = (uintptr_t)names, .names_length = sizeof(names)
		},
	};
	unsigned int written[] = { 0, 16, 1, 8, 0xabc, 0xdef }, back[] = { 0, 20, 0, 0, 0, 0, 7 };
	struct snd_ctl_elem_value value = { .value.enumerated.item = { 1 } };
	struct snd_ctl_event event;
	int on = 1;

	MUST(ioctl(control, SNDRV_CTL_IOCTL_ELEM_ADD, &info));
	CHECK(info.value.enumerated.names_ptr == (uintptr_t)names);
	info.value.enumerated.item = 1;
	MUST(ioctl(control, SNDRV_CTL_IOCTL_ELEM_INFO, &info));
	CHECK(!strcmp(info.value.enumerated.name, "second"));

	written[0] = back[0] = info.id.numid;
	MUST(ioctl(control, SNDRV_CTL_IOCTL_TLV_WRITE, written));
	MUST(ioctl(control, SNDRV_CTL_IOCTL_TLV_READ, back));
	CHECK(!memcmp(back + 2, written + 2, 16) && back[6] == 7);
	back[1] = 8;
	SHOW(ioctl(control, SNDRV_CTL_IOCTL_TLV_READ, back));
	SHOW(ioctl(control, SNDRV_CTL_IOCTL_TLV_READ, NULL));

	MUST(ioctl(control, SNDRV_CTL_IOCTL_SUBSCRIBE_EVENTS, &on));
	value.id = info.id;
	MUST(ioctl(control, SNDRV_CTL_IOCTL_ELEM_WRITE, &value));
	MUST(read(control, &event, sizeof(event)));
	CHECK(event.data.elem.id.numid == info.id.numid);
	SHOW(ioctl(control, SNDRV_CTL_IOCTL_ELEM_LOCK, &info.id));
	SHOW(ioctl(control, SNDRV_CTL_IOCTL_ELEM_UNLOCK, &info.id));
	SHOW(ioctl(control, SNDRV_CTL_IOCTL_ELEM_REMOVE, &info.id));
}

/* Writes and reads an element of longs, and one of 64-bit numbers. */
static void numeric_elements(void)
{
	struct snd_ctl_elem_info info = {
		.id = { .iface = SNDRV_CTL_ELEM_IFACE_CARD, .name = "Longs" },
		.type = SNDRV_CTL_ELEM_TYPE_INTEGER,
		.count = 128,
		.value.integer = { .min = -100, .max = 100, .step = 1 },
	};
	struct snd_ctl_elem_value value = { .value.integer.value = { -7, 8, [127] = -9 } }, back;

	MUST(ioctl(control, SNDRV_CTL_IOCTL_ELEM_ADD, &info));
	info = (struct snd_ctl_elem_info) { .id = info.id };
	MUST(ioctl(control, SNDRV_CTL_IOCTL_ELEM_INFO, &info));
	CHECK(info.value.integer.min == -100 && info.value.integer.max == 100);
	value.id = info.id;
	back = (struct snd_ctl_elem_value) { .id = info.id };
	MUST(ioctl(control, SNDRV_CTL_IOCTL_ELEM_WRITE, &value));
	MUST(ioctl(control, SNDRV_CTL_IOCTL_ELEM_READ, &back));
	CHECK(!memcmp(&back.value, &value.value, sizeof(value.value)));
	MUST(ioctl(control, SNDRV_CTL_IOCTL_ELEM_REMOVE, &info.id));
	SHOW(ioctl(control, SNDRV_CTL_IOCTL_ELEM_READ, &back));

	info = (struct snd_ctl_elem_info) {
		.id = { .iface = SNDRV_CTL_ELEM_IFACE_CARD, .name = "Wide" },
		.type = SNDRV_CTL_ELEM_TYPE_INTEGER64,
		.count = 2,
		.value.integer64 = { .min = -1, .max = 1LL << 40 },
	};
	MUST(ioctl(control, SNDRV_CTL_IOCTL_ELEM_ADD, &info));
	MUST(ioctl(control, SNDRV_CTL_IOCTL_ELEM_INFO, &info));
	CHECK(info.value.integer64.min == -1 && info.value.integer64.max == 1LL << 40);
	value = back = (struct snd_ctl_elem_value) { .id = info.id };
	value.value.integer64.value[1] = 5LL << 32 | 6;
	MUST(ioctl(control, SNDRV_CTL_IOCTL_ELEM_WRITE, &value));
	MUST(ioctl(control, SNDRV_CTL_IOCTL_ELEM_READ, &back));
	CHECK(back.value.integer64.value[1] == (5LL << 32 | 6));
	MUST(ioctl(control, SNDRV_CTL_IOCTL_ELEM_REMOVE, &info.id));
}

static void fix(struct snd_pcm_hw_params *params, int which, unsigned int value)
{
	if (which <= SNDRV_PCM_HW_PARAM_LAST_MASK)
		params->masks[which] = (struct snd_mask) { { 1U << value } };
	else
		params->intervals[which - SNDRV_PCM_HW_PARAM_FIRST_INTERVAL] =
			(struct snd_interval) { .min = value, .max = value };
}

/* Opens and prepares a stream on subdevice 2. An underrun or overrun does not stop the stream. */
static int open_stream(int device, char direction)
{
	struct snd_pcm_sw_params soft = {
		.tstamp_mode = SNDRV_PCM_TSTAMP_ENABLE,
		.avail_min = 1,
		.start_threshold = INT32_MAX,
		.stop_threshold = INT32_MAX,
	};
	struct snd_pcm_hw_params hard = { .rmask = ~0U };
	struct snd_pcm_info info;
	int fd, subdevice = 2;
	char path[64];

	MUST(ioctl(control, SNDRV_CTL_IOCTL_PCM_PREFER_SUBDEVICE, &subdevice));
	snprintf(path, sizeof(path), "/dev/snd/pcmC%dD%d%c", card, device, direction);
	fd = MUST(open(path, O_RDWR | O_NONBLOCK));
	SHOW(open(path, O_RDWR | O_NONBLOCK));
	MUST(ioctl(fd, SNDRV_PCM_IOCTL_INFO, &info));
	CHECK(info.card == card && info.subdevice == 2);

	memset(hard.masks, 0xff, sizeof(hard.masks));
	for (size_t i = 0; i < sizeof(hard.intervals) / sizeof(*hard.intervals); i++)
		hard.intervals[i].max = ~0U;
	fix(&hard, SNDRV_PCM_HW_PARAM_ACCESS, SNDRV_PCM_ACCESS_RW_INTERLEAVED);
	fix(&hard, SNDRV_PCM_HW_PARAM_FORMAT, SNDRV_PCM_FORMAT_S16_LE);
	fix(&hard, SNDRV_PCM_HW_PARAM_CHANNELS, 3);
	fix(&hard, SNDRV_PCM_HW_PARAM_RATE, RATE);
	fix(&hard, SNDRV_PCM_HW_PARAM_PERIOD_SIZE, PERIOD);
	fix(&hard, SNDRV_PCM_HW_PARAM_PERIODS, 4);
	MUST(ioctl(fd, SNDRV_PCM_IOCTL_HW_PARAMS, &hard));
	MUST(ioctl(fd, SNDRV_PCM_IOCTL_SW_PARAMS, &soft));
	printf("boundary: %lu\n", soft.boundary);
	MUST(ioctl(fd, SNDRV_PCM_IOCTL_PREPARE));
	return fd;
}

/* Opens the timer of the playback stream. */
static int open_timer(void)
{
	struct snd_timer_select select = {
		.id = { .dev_class = SNDRV_TIMER_CLASS_PCM, .card = card, .subdevice = 2 << 1 },
	};
	struct snd_timer_params params = {
		.flags = SNDRV_TIMER_PSFLG_AUTO,
		.ticks = 1,
		.filter = 1 << SNDRV_TIMER_EVENT_TICK | 1 << SNDRV_TIMER_EVENT_MSTART |
			  1 << SNDRV_TIMER_EVENT_MPAUSE | 1 << SNDRV_TIMER_EVENT_MSTOP,
	};
	int fd = MUST(open("/dev/snd/timer", O_RDONLY)), on = 1;
	struct snd_timer_info info;

	MUST(ioctl(fd, SNDRV_TIMER_IOCTL_TREAD, &on));
	MUST(ioctl(fd, SNDRV_TIMER_IOCTL_SELECT, &select));
	MUST(ioctl(fd, SNDRV_TIMER_IOCTL_INFO, &info));
	/* Linux tells a 32-bit caller only a fixed resolution, which a stream's timer lacks. */
	CHECK(info.card == card && (sizeof(long) == 4 || info.resolution == 250000000));
	MUST(ioctl(fd, SNDRV_TIMER_IOCTL_PARAMS, &params));
	MUST(ioctl(fd, SNDRV_TIMER_IOCTL_START));
	return fd;
}

static int next_event(int timer, int skipped)
{
	struct snd_timer_tread event;

	do {
		MUST(read(timer, &event, sizeof(event)));
	} while (event.event == skipped);
	return event.event;
}

static int state_of(int stream)
{
	struct snd_pcm_sync_ptr sync = {
		.flags = SNDRV_PCM_SYNC_PTR_APPL | SNDRV_PCM_SYNC_PTR_AVAIL_MIN,
	};

	MUST(ioctl(stream, SNDRV_PCM_IOCTL_SYNC_PTR, &sync));
	return sync.s.status.state;
}

static double seconds(struct timespec time)
{
	return time.tv_sec + time.tv_nsec / 1e9;
}

/*
 * Checks that the stream's start time is on the caller's clock. The two machines' clocks differ by
 * the seconds between their boots, so an untranslated time would miss the slack of 0.1 s.
 */
static void start_in_time(int stream)
{
	int clock = SNDRV_PCM_TSTAMP_TYPE_MONOTONIC;
	struct timespec before, after;
	struct snd_pcm_status status;
	double started;

	MUST(ioctl(stream, SNDRV_PCM_IOCTL_TTSTAMP, &clock));
	clock_gettime(CLOCK_MONOTONIC, &before);
	MUST(ioctl(stream, SNDRV_PCM_IOCTL_START));
	MUST(ioctl(stream, SNDRV_PCM_IOCTL_STATUS, &status));
	clock_gettime(CLOCK_MONOTONIC, &after);
	started = seconds(status.trigger_tstamp);
	CHECK(seconds(before) - 0.1 <= started && started <= seconds(after) + 0.1);
}

static void streams(void)
{
	static int16_t samples[5 * PERIOD][3];
	int out = open_stream(0, 'p'), in = open_stream(1, 'c'), timer = open_timer();
	struct snd_xferi transfer = { .buf = samples, .frames = 5 * PERIOD };
	snd_pcm_uframes_t frames = 100;
	snd_pcm_sframes_t delay;

	MUST(ioctl(out, SNDRV_PCM_IOCTL_WRITEI_FRAMES, &transfer));
	CHECK(transfer.result == 4 * PERIOD && transfer.buf == samples);
	SHOW(ioctl(out, SNDRV_PCM_IOCTL_WRITEI_FRAMES, &transfer));
	/* Linux stores the error only for a 64-bit caller. */
	CHECK(sizeof(long) == 4 || transfer.result == -EAGAIN);
	MUST(ioctl(out, SNDRV_PCM_IOCTL_REWIND, &frames));
	MUST(ioctl(out, SNDRV_PCM_IOCTL_DELAY, &delay));
	CHECK(frames == 100 && delay == 4 * PERIOD - 100);
	transfer.buf = (void *)8;
	SHOW(ioctl(out, SNDRV_PCM_IOCTL_WRITEI_FRAMES, &transfer));
	CHECK(write(out, samples, 10 * sizeof(*samples)) == 10 * sizeof(*samples));

	SHOW(ioctl(out, SNDRV_PCM_IOCTL_LINK, -1));
	SHOW(ioctl(out, SNDRV_PCM_IOCTL_LINK, control));
	SHOW(ioctl(out, SNDRV_PCM_IOCTL_LINK, timer));
	MUST(ioctl(out, SNDRV_PCM_IOCTL_LINK, in));
	start_in_time(out);
	CHECK(state_of(in) == SNDRV_PCM_STATE_RUNNING);
	CHECK(next_event(timer, -1) == SNDRV_TIMER_EVENT_MSTART);
	CHECK(next_event(timer, -1) == SNDRV_TIMER_EVENT_TICK);
	MUST(poll(&(struct pollfd) { .fd = in, .events = POLLIN }, 1, -1));

	MUST(ioctl(out, SNDRV_PCM_IOCTL_PAUSE, 1));
	CHECK(state_of(in) == SNDRV_PCM_STATE_PAUSED);
	CHECK(next_event(timer, SNDRV_TIMER_EVENT_TICK) == SNDRV_TIMER_EVENT_MPAUSE);
	MUST(ioctl(out, SNDRV_PCM_IOCTL_UNLINK));
	MUST(ioctl(out, SNDRV_PCM_IOCTL_DROP));
	CHECK(next_event(timer, SNDRV_TIMER_EVENT_TICK) == SNDRV_TIMER_EVENT_MSTOP);
	CHECK(state_of(in) == SNDRV_PCM_STATE_PAUSED);
	SHOW(ioctl(out, SNDRV_PCM_IOCTL_HW_FREE));
}

int main(int argc, char **argv)
{
	struct snd_pcm_info pcm = { .device = 1 };
	struct snd_ctl_card_info info;
	char path[64];

	if (argc != 2)
		return 2;
	card = atoi(argv[1]);
	snprintf(path, sizeof(path), "/dev/snd/controlC%d", card);
	control = MUST(open(path, O_RDWR));
	MUST(ioctl(control, SNDRV_CTL_IOCTL_CARD_INFO, &info));
	CHECK(info.card == card && !strcmp((char *)info.id, "Loopback"));
	MUST(ioctl(control, SNDRV_CTL_IOCTL_PCM_INFO, &pcm));
	CHECK(pcm.card == card);
	own_element();
	numeric_elements();
	streams();
	return 0;
}
