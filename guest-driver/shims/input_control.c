// SPDX-License-Identifier: GPL-2.0
/*
 * An input device's control thread, and the requests to it. The real file is open only while a
 * program or a handler such as the console has the device open, so that in between another guest,
 * or the device's machine, can use it.
 */
#include <linux/kthread.h>
#include <linux/sched/signal.h>
#include <linux/suspend.h>

#include "input.h"

#define DEVFILE_INPUT_RETRY_DELAY	HZ
/* Guests that start together each probe the device for a moment, so the first open is retried. */
#define DEVFILE_INPUT_PROBE_TRIES	10
#define DEVFILE_INPUT_PROBE_DELAY	(HZ / 10)

/* Has the control thread look at all that may have changed. For any context. */
void devfile_input_kick(struct devfile_input *in)
{
	unsigned long flags;

	spin_lock_irqsave(&in->lock, flags);
	in->kicked = true;
	spin_unlock_irqrestore(&in->lock, flags);
	wake_up(&in->work);
}

/**
 * devfile_input_ask() - have the control thread catch up, and then make an ioctl
 * @in: the device
 * @request: the ioctl; its samples are taken over
 * @timeout: in jiffies
 *
 * Return: the ioctl's result, or -ENOTCONN if the real file is not open. Without an ioctl, 0 or
 * why the file is not open. After -EINTR or -ETIMEDOUT, the ioctl may still be made.
 */
int devfile_input_ask(struct devfile_input *in, struct devfile_input_request *request, long timeout)
{
	long left;

	request->done = false;
	spin_lock_irq(&in->lock);
	list_add_tail(&request->link, &in->requests);
	spin_unlock_irq(&in->lock);
	wake_up(&in->work);

	left = wait_event_killable_timeout(in->answered,
					   READ_ONCE(request->done) || READ_ONCE(in->gone),
					   timeout);

	spin_lock_irq(&in->lock);
	list_del(&request->link);
	if (in->running == request)
		in->running = NULL;
	if (in->gone)
		request->result = -ENODEV;
	else if (!request->done)
		request->result = left < 0 ? -EINTR : -ETIMEDOUT;
	spin_unlock_irq(&in->lock);
	kvfree(request->samples);
	return request->result;
}

/*
 * Callers that hold the input core's locks wait @briefly, and not at all for a back end that has
 * stalled. They may come here once for each effect, or for each device.
 */
static int devfile_input_catch_up(struct devfile_input *in, bool briefly)
{
	struct devfile_input_request request = {};
	int err;

	devfile_input_kick(in);
	/* Handlers open the device while the control thread is registering it. */
	if (current == in->control)
		return 0;
	if (!briefly)
		return devfile_input_ask(in, &request, DEVFILE_INPUT_ANSWER_TIMEOUT);
	if (devfile_kernel_is_stalled(in->identity))
		return -ETIMEDOUT;
	err = devfile_input_ask(in, &request, DEVFILE_INPUT_SETTLE_TIMEOUT);
	if (err == -ETIMEDOUT)
		devfile_kernel_note_stall(in->identity);
	return err;
}

/* Waits until the real device has all changes so far, unless that takes long. */
void devfile_input_settle(struct devfile_input *in)
{
	devfile_input_catch_up(in, true);
}

/* Adds a user, also on failure, and waits for the real file. Returns why that is not open, or 0. */
int devfile_input_get(struct devfile_input *in, bool briefly)
{
	bool is_open;

	spin_lock_irq(&in->lock);
	in->users++;
	is_open = !in->error && !in->gone;
	spin_unlock_irq(&in->lock);
	return is_open ? 0 : devfile_input_catch_up(in, briefly);
}

/* The last user waits for the real file to be closed, so that others then find the device free. */
void devfile_input_put(struct devfile_input *in)
{
	bool is_last;

	spin_lock_irq(&in->lock);
	is_last = !--in->users;
	spin_unlock_irq(&in->lock);
	if (is_last)
		devfile_input_settle(in);
}

static void devfile_input_set_error(struct devfile_input *in, int err)
{
	spin_lock_irq(&in->lock);
	in->error = err;
	spin_unlock_irq(&in->lock);
	in->retry_at = jiffies + (err == -ENOTCONN ? 0 : DEVFILE_INPUT_RETRY_DELAY);
}

/* O_APPEND tells the engine that the reader is a driver: see docs/internals/input.md. */
static int devfile_input_open_file(struct devfile_input *in)
{
	struct file *file = devfile_kernel_open_as(in->identity, O_RDWR | O_APPEND);
	bool read_only = file == ERR_PTR(-EACCES);

	if (read_only)
		file = devfile_kernel_open_as(in->identity, O_RDONLY | O_APPEND);
	if (IS_ERR(file))
		return PTR_ERR(file);
	WRITE_ONCE(in->read_only, read_only);
	in->file = file;
	return 0;
}

static void devfile_input_disconnect(struct devfile_input *in, int reason)
{
	devfile_input_set_error(in, reason);
	if (in->reader) {
		WRITE_ONCE(in->stop_reading, true);
		send_sig(SIGKILL, in->reader, 1);
		kthread_stop_put(in->reader);
		in->reader = NULL;
		in->stop_reading = false;
		WRITE_ONCE(in->read_error, 0);
	}
	if (in->file)
		devfile_kernel_close(in->file);
	in->file = NULL;
	in->grabbed = false;
	devfile_input_drop_effects(in);
}

static int devfile_input_start_reader(struct devfile_input *in)
{
	struct task_struct *task = kthread_create(devfile_input_read, in, "devfile-%s-read",
						  dev_name(&in->dev->dev));

	if (IS_ERR(task))
		return PTR_ERR(task);
	in->reader = get_task_struct(task);
	wake_up_process(task);
	return 0;
}

static int devfile_input_connect(struct devfile_input *in)
{
	int err = in->outdated ? -EBUSY : devfile_input_open_file(in);

	if (err)
		return err;
	if (!in->probed) {
		/* Handlers read the axes' ranges only once, and slots and effects are fixed. */
		if (!bitmap_empty(in->dev->absbit, ABS_CNT) || in->dev->ff) {
			devfile_input_replace(in);
			return -EBUSY;
		}
		err = devfile_input_probe(in);
		if (err)
			return err;
	}
	devfile_input_fetch_state(in);
	WRITE_ONCE(in->must_restore, true);
	return devfile_input_start_reader(in);
}

static void devfile_input_restore_axes(struct devfile_input *in)
{
	struct input_absinfo axis, real;
	unsigned int code;

	for_each_set_bit(code, in->changed_axes, ABS_CNT) {
		if (devfile_input_read_axis(in, code, &real))
			continue;
		spin_lock_irq(&in->dev->event_lock);
		axis = in->dev->absinfo[code];
		spin_unlock_irq(&in->dev->event_lock);
		axis.value = real.value;
		axis.fuzz = READ_ONCE(in->fuzz[code]);
		devfile_input_ioctl(in, EVIOCSABS(code), &axis);
	}
}

static int devfile_input_grab(struct devfile_input *in, bool grab)
{
	int err = grab == in->grabbed ? 0 : devfile_input_ioctl_value(in, EVIOCGRAB, grab);

	if (!err || !grab)
		in->grabbed = grab;
	return err;
}

/* Gives the real device all that the guest has changed since the last time. */
static void devfile_input_send_changes(struct devfile_input *in)
{
	bool restore;

	spin_lock_irq(&in->lock);
	restore = in->must_restore;
	in->must_restore = false;
	spin_unlock_irq(&in->lock);

	if (!READ_ONCE(in->grabber))
		devfile_input_grab(in, false);
	else if (restore)
		devfile_input_grab(in, true);
	if (restore) {
		devfile_input_restore_axes(in);
		devfile_input_restore_effects(in);
	}
	devfile_input_send_keymap(in, restore);
}

/* Opens or closes the real file as needed. With @now, a recent failure is no reason to wait. */
static void devfile_input_update(struct devfile_input *in, bool now)
{
	int err = READ_ONCE(in->read_error);
	bool wanted;

	if (err)
		devfile_input_disconnect(in, err);
	if (!in->file && (READ_ONCE(in->users) || !in->probed) &&
	    (now || time_after_eq(jiffies, in->retry_at))) {
		err = devfile_input_connect(in);
		if (err)
			devfile_input_disconnect(in, err);
	}
	if (in->file)
		devfile_input_send_changes(in);
	devfile_input_send_outputs(in);
	if (!in->file)
		return;

	/* Decide under the lock, so that devfile_input_get() relies on no file that is closing. */
	spin_lock_irq(&in->lock);
	wanted = in->users;
	in->error = wanted ? 0 : -ENOTCONN;
	spin_unlock_irq(&in->lock);
	if (!wanted)
		devfile_input_disconnect(in, -ENOTCONN);
}

static int devfile_input_run(struct devfile_input *in, struct devfile_input_request *request)
{
	switch (request->cmd) {
	case 0:
		return in->error;
	case EVIOCSFF:
		return devfile_input_send_effect(in, request);
	}
	if (!in->file)
		return -ENOTCONN;
	switch (request->cmd) {
	case EVIOCGRAB:
		return devfile_input_grab(in, true);
	case EVIOCGKEYCODE:
	case EVIOCGKEYCODE_V2:
		return devfile_input_ioctl_update(in, request->cmd, &request->arg);
	default:
		return devfile_input_ioctl(in, request->cmd, &request->arg);
	}
}

/* Works on a copy of the first request, as its caller may give up at any time. */
static void devfile_input_serve(struct devfile_input *in)
{
	struct devfile_input_request *request, copy;

	spin_lock_irq(&in->lock);
	in->kicked = false;
	request = list_first_entry_or_null(&in->requests, struct devfile_input_request, link);
	if (request) {
		list_del_init(&request->link);
		copy = *request;
		request->samples = NULL;
	}
	in->running = request;
	spin_unlock_irq(&in->lock);

	devfile_input_update(in, request);
	if (!request)
		return;
	copy.result = devfile_input_run(in, &copy);
	kvfree(copy.samples);

	spin_lock_irq(&in->lock);
	if (in->running) {
		request->arg = copy.arg;
		request->result = min(copy.result, 0);
		WRITE_ONCE(request->done, true);
	}
	spin_unlock_irq(&in->lock);
	wake_up_all(&in->answered);
}

/* Probes and registers the device. One that is busy is registered with what its identity tells. */
static int devfile_input_start(struct devfile_input *in)
{
	unsigned int tries = DEVFILE_INPUT_PROBE_TRIES;
	int err;

	while ((err = devfile_input_open_file(in)) == -EBUSY && --tries)
		schedule_timeout_interruptible(DEVFILE_INPUT_PROBE_DELAY);
	devfile_input_set_error(in, err ?: -ENOTCONN);
	err = devfile_input_probe(in);
	if (err)
		return err;
	if (in->file)
		devfile_input_fetch_state(in);
	err = devfile_input_register(in);
	if (!in->registered)
		return err;
	err = in->file ? devfile_input_start_reader(in) : 0;
	if (err)
		devfile_input_disconnect(in, err);
	return 0;
}

/*
 * A suspend turns the lights off, at a time when the virtio device may take no calls. So the thread
 * rests meanwhile. It is not freezable, as the freezer would have to wait for the back end.
 */
static int devfile_input_pm_notify(struct notifier_block *block, unsigned long action, void *unused)
{
	struct devfile_input *in = container_of(block, struct devfile_input, pm_notifier);

	switch (action) {
	case PM_SUSPEND_PREPARE:
	case PM_HIBERNATION_PREPARE:
	case PM_RESTORE_PREPARE:
		WRITE_ONCE(in->suspending, true);
		break;
	case PM_POST_SUSPEND:
	case PM_POST_HIBERNATION:
	case PM_POST_RESTORE:
		WRITE_ONCE(in->suspending, false);
		devfile_input_kick(in);
		break;
	}
	return NOTIFY_DONE;
}

/* A request is served even during a suspend: its caller cannot freeze before it has the answer. */
static bool devfile_input_may_serve(struct devfile_input *in)
{
	return !READ_ONCE(in->suspending) || !list_empty(&in->requests);
}

static bool devfile_input_has_work(struct devfile_input *in)
{
	return (READ_ONCE(in->kicked) && !READ_ONCE(in->suspending)) || READ_ONCE(in->gone) ||
	       !list_empty(&in->requests);
}

int devfile_input_control(void *data)
{
	struct devfile_input *in = data;
	bool retries;
	int err;

	/* A signal from before this call is lost, but @gone was set before that was sent. */
	allow_kernel_signal(SIGKILL);
	in->pm_notifier.notifier_call = devfile_input_pm_notify;
	register_pm_notifier(&in->pm_notifier);
	err = READ_ONCE(in->gone) ? -ENODEV : devfile_input_start(in);
	while (!err && !READ_ONCE(in->gone)) {
		if (devfile_input_may_serve(in))
			devfile_input_serve(in);
		retries = !in->file && (READ_ONCE(in->users) || !in->probed);
		wait_event_interruptible_timeout(in->work, devfile_input_has_work(in),
						 retries ? DEVFILE_INPUT_RETRY_DELAY :
							   MAX_SCHEDULE_TIMEOUT);
	}
	unregister_pm_notifier(&in->pm_notifier);
	if (!READ_ONCE(in->gone))
		dev_err(in->identity->entry, "%s: cannot add the input device: %pe\n",
			in->identity->source, ERR_PTR(err));
	devfile_input_disconnect(in, -ENODEV);
	return 0;
}
