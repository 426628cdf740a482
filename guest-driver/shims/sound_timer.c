// SPDX-License-Identifier: GPL-2.0
/*
 * A kernel has one /dev/snd/timer for all its cards, so the guest keeps its own.
 * Each PCM timer of a forwarded card gets a mirror there, under the guest's card
 * number. While a mirror is open, a thread feeds it the real timer's events.
 */
#include <linux/delay.h>
#include <linux/file.h>
#include <sound/timer.h>

#include "../fops/kernel_io.h"
#include "sound.h"
#include "sound_thread.h"

/* A card has a timer for each substream; the largest have about a hundred. */
#define DEVFILE_MAX_TIMERS	512
/* How long adding a card waits for the list of its timers, which delays the card's later nodes. */
#define DEVFILE_SCAN_GRACE	(5 * HZ)
#define DEVFILE_OPEN_GRACE	(10 * HZ)

#define DEVFILE_TIMER_EVENTS \
	(BIT(SNDRV_TIMER_EVENT_RESOLUTION) | BIT(SNDRV_TIMER_EVENT_TICK) | \
	 BIT(SNDRV_TIMER_EVENT_MSTART) | BIT(SNDRV_TIMER_EVENT_MSTOP) | \
	 BIT(SNDRV_TIMER_EVENT_MCONTINUE) | BIT(SNDRV_TIMER_EVENT_MPAUSE) | \
	 BIT(SNDRV_TIMER_EVENT_MSUSPEND) | BIT(SNDRV_TIMER_EVENT_MRESUME))

/* struct snd_timer_tread, which the header hides from the kernel. */
struct devfile_timer_event {
	u32 event;
	u32 pad1;
	struct __kernel_timespec tstamp;
	u32 val;
	u32 pad2;
};

/*
 * A guest timer that follows a real one. @reader exists while the timer is open, and owns @file.
 * The timer core serializes open and close.
 */
struct devfile_mirror {
	struct devfile_identity *node;
	struct snd_timer_select remote;
	struct file *file;
	struct task_struct *reader;
	struct completion connected;
	int err;
};

static void devfile_mirror_deliver(struct snd_timer *timer, const struct devfile_timer_event *event)
{
	struct timespec64 now;

	if (event->event == SNDRV_TIMER_EVENT_TICK) {
		snd_timer_interrupt(timer, event->val);
		return;
	}
	/* Events other than ticks carry the resolution, or 0 if the stream has stopped. */
	if (event->val)
		WRITE_ONCE(timer->hw.resolution, event->val);
	if (event->event >= SNDRV_TIMER_EVENT_MSTART && event->event <= SNDRV_TIMER_EVENT_MRESUME) {
		ktime_get_ts64(&now);
		snd_timer_notify(timer, event->event, &now);
	}
}

static int devfile_mirror_connect(struct snd_timer *timer)
{
	struct devfile_mirror *mirror = timer->private_data;
	struct snd_timer_params params = {
		.flags = SNDRV_TIMER_PSFLG_AUTO,
		.ticks = 1,
		.filter = DEVFILE_TIMER_EVENTS,
	};
	struct file *file = devfile_kernel_open(mirror->node);
	struct snd_timer_info info;
	int err, on = 1;

	if (IS_ERR(file))
		return PTR_ERR(file);
	/* A PCM timer ticks only while its stream runs, so it may stay started. */
	err = devfile_kernel_ioctl(file, SNDRV_TIMER_IOCTL_TREAD64, &on) ?:
	      devfile_kernel_ioctl(file, SNDRV_TIMER_IOCTL_SELECT, &mirror->remote) ?:
	      devfile_kernel_ioctl(file, SNDRV_TIMER_IOCTL_PARAMS, &params) ?:
	      devfile_kernel_ioctl(file, SNDRV_TIMER_IOCTL_START, NULL) ?:
	      devfile_kernel_ioctl(file, SNDRV_TIMER_IOCTL_INFO, &info);
	if (!err) {
		timer->hw.resolution = info.resolution;
		mirror->file = file;
		return 0;
	}
	fput(file);
	return err > 0 ? -EIO : err;
}

static void devfile_mirror_read(void *data)
{
	struct snd_timer *timer = data;
	struct devfile_mirror *mirror = timer->private_data;
	struct devfile_timer_event events[8];
	ssize_t len, i;

	mirror->err = devfile_mirror_connect(timer);
	complete(&mirror->connected);
	if (mirror->err)
		return;

	while (!kthread_should_stop()) {
		len = kernel_read(mirror->file, events, sizeof(events), NULL);
		/* The device has too many calls in flight. */
		if (len == -EAGAIN) {
			msleep(20);
			continue;
		}
		if (len <= 0)
			break;
		for (i = 0; i < len / sizeof(*events); i++)
			devfile_mirror_deliver(timer, &events[i]);
		cond_resched();
	}
	fput(mirror->file);
}

/* The timer core holds its global mutex here, so wait for the back end only for a limited time. */
static int devfile_mirror_open(struct snd_timer *timer)
{
	struct devfile_mirror *mirror = timer->private_data;
	int err = -ETIMEDOUT;

	init_completion(&mirror->connected);
	mirror->reader = devfile_sound_thread_start(devfile_mirror_read, timer, "devfile-timer");
	if (IS_ERR(mirror->reader))
		return PTR_ERR(mirror->reader);
	if (wait_for_completion_timeout(&mirror->connected, DEVFILE_OPEN_GRACE))
		err = mirror->err;
	if (err)
		devfile_sound_thread_stop(mirror->reader);
	return err;
}

static int devfile_mirror_close(struct snd_timer *timer)
{
	struct devfile_mirror *mirror = timer->private_data;

	devfile_sound_thread_stop(mirror->reader);
	return 0;
}

static int devfile_mirror_idle(struct snd_timer *timer)
{
	return 0;
}

static const struct snd_timer_hardware devfile_mirror_hardware = {
	.flags = SNDRV_TIMER_HW_AUTO | SNDRV_TIMER_HW_SLAVE,
	.ticks = 1,
	.open = devfile_mirror_open,
	.close = devfile_mirror_close,
	.start = devfile_mirror_idle,
	.stop = devfile_mirror_idle,
};

static void devfile_mirror_free(struct snd_timer *timer)
{
	struct devfile_mirror *mirror = timer->private_data;

	put_device(mirror->node->entry);
	kfree(mirror);
}

/* Modelled on snd_pcm_timer_init(). After a failure, the timer is freed with the card. */
static int devfile_mirror_add(struct devfile_card *dc, struct snd_timer_id *id)
{
	struct devfile_mirror *mirror;
	struct snd_timer *timer;
	int err;

	guard(mutex)(&dc->devices_lock);
	err = snd_timer_new(dc->card, "PCM", id, &timer);
	if (err)
		return err;
	mirror = kzalloc(sizeof(*mirror), GFP_KERNEL);
	if (!mirror)
		return -ENOMEM;
	mirror->node = dc->timer_node;
	get_device(mirror->node->entry);
	mirror->remote.id = *id;
	snprintf(timer->name, sizeof(timer->name), "PCM %s %i-%i-%i",
		 id->subdevice & 1 ? "Capture" : "Playback", dc->card->number, id->device,
		 id->subdevice);
	timer->hw = devfile_mirror_hardware;
	timer->private_data = mirror;
	timer->private_free = devfile_mirror_free;
	return snd_device_register(dc->card, timer);
}

static int devfile_timers_list(struct devfile_card *dc, struct file *file)
{
	struct snd_timer_id id = {
		.dev_class = SNDRV_TIMER_CLASS_PCM,
		.card = dc->remote_number,
		.device = -1,
	};
	int err = 0, i;

	for (i = 0; !err && i < DEVFILE_MAX_TIMERS; i++) {
		err = devfile_kernel_ioctl(file, SNDRV_TIMER_IOCTL_NEXT_DEVICE, &id);
		if (err || id.dev_class != SNDRV_TIMER_CLASS_PCM || id.card != dc->remote_number)
			break;
		err = devfile_mirror_add(dc, &id);
	}
	return err;
}

static void devfile_timers_scan(void *data)
{
	struct devfile_card *dc = data;
	struct file *file;
	int err;

	file = devfile_kernel_open(dc->timer_node);
	err = PTR_ERR_OR_ZERO(file);
	if (!err) {
		err = devfile_timers_list(dc, file);
		fput(file);
	}
	if (err < 0 && err != -ENODEV && !signal_pending(current))
		dev_warn(&dc->card->card_dev,
			 "cannot list its timers (%pe), which dmix needs: see the daemon's log\n",
			 ERR_PTR(err));
	complete(&dc->scanned);
}

/* Mirrors the card's timers, unless that has been done. */
void devfile_timers_add(struct devfile_card *dc, struct devfile_identity *timer_node)
{
	struct task_struct *scanner;

	if (dc->scanner)
		return;
	init_completion(&dc->scanned);
	dc->timer_node = timer_node;
	get_device(timer_node->entry);
	scanner = devfile_sound_thread_start(devfile_timers_scan, dc, "devfile-timer");
	if (IS_ERR(scanner)) {
		put_device(timer_node->entry);
		return;
	}
	dc->scanner = scanner;
	wait_for_completion_timeout(&dc->scanned, DEVFILE_SCAN_GRACE);
}

/* Call before the card is freed, which also frees the mirrors. */
void devfile_timers_remove(struct devfile_card *dc)
{
	if (!dc->scanner)
		return;
	devfile_sound_thread_stop(dc->scanner);
	put_device(dc->timer_node->entry);
}
