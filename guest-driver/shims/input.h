/* SPDX-License-Identifier: GPL-2.0 */
/*
 * The shim for input devices, which is an input driver on top of the forwarded event node.
 *
 * Only two threads of the shim's call the back end, and removing the device kills both. So a back
 * end that never answers cannot keep one of the input core's locks held. The control thread
 * opens the real file and makes all changes to the real device, and the reader reports its events.
 */
#ifndef _DEVFILE_INPUT_H
#define _DEVFILE_INPUT_H

#include <linux/input.h>
#include <linux/kfifo.h>
#include <linux/notifier.h>
#include <linux/sched/signal.h>
#include <linux/xarray.h>

#include "../fops/kernel_io.h"
#include "../sysfs/shim.h"

/* Large enough for a name, or for a bitmap of all keys. */
#define DEVFILE_INPUT_TEXT_SIZE	256
/* The most events in one read or write. evdev takes no more in one write either. */
#define DEVFILE_INPUT_BATCH	(4096 / sizeof(struct input_event))
#define DEVFILE_INPUT_OUTPUTS	256

/* How long a caller waits for the real device's answer. uinput waits as long for its program's. */
#define DEVFILE_INPUT_ANSWER_TIMEOUT	(30 * HZ)
/* How long a caller waits for something that takes place later anyway. */
#define DEVFILE_INPUT_SETTLE_TIMEOUT	(3 * HZ)

/**
 * struct devfile_input_request - an ioctl for the control thread to make
 * @cmd: the ioctl, or 0 to wait only until the thread has caught up
 * @arg: the argument, and afterwards the results
 * @samples: the waveform of a custom effect, or NULL; the request owns it
 * @result: the ioctl's result
 * @done: @arg and @result are set
 * @link: in devfile_input.requests, or empty
 */
struct devfile_input_request {
	unsigned int cmd;
	union {
		struct ff_effect effect;
		struct input_keymap_entry key;
		struct input_absinfo axis;
		u32 pair[2];
	} arg;
	s16 *samples;
	int result;
	bool done;
	struct list_head link;
};

/**
 * struct devfile_input_effect - a force-feedback effect that a program has uploaded
 * @effect: the effect, with its id on the real device, or -1 if it is not there. Its type is 0
 *	if there is no effect.
 * @samples: the waveform of a custom effect, or NULL
 */
struct devfile_input_effect {
	struct ff_effect effect;
	s16 *samples;
};

/**
 * struct devfile_input_key - an entry of the key map
 * @entry: its index, scan code and key code; the flags are those with which it was last set
 * @changed: the guest has set it
 * @unsent: the real device has yet to get the change
 */
struct devfile_input_key {
	struct input_keymap_entry entry;
	bool changed;
	bool unsent;
};

/**
 * struct devfile_input - a forwarded input device
 * @kobj: counts the references: the node's, and through @cdev those of open files
 * @identity: the node; holds a reference
 * @dev: the input device; holds a reference
 * @name: for @dev
 * @phys: for @dev
 * @uniq: for @dev
 * @allowed_keys: the keys that the host lets this device have
 * @control: the control thread
 * @pm_notifier: sets @suspending
 * @suspending: the guest is about to sleep, or has not finished waking
 * @cdev: takes the opens of eventN, if @evdev is set
 * @evdev: an inode that leads to evdev's own cdev, and holds a reference to that; or NULL
 * @grab_lock: serializes changes of @grabber
 * @grabber: the open file that has the grab, or NULL
 * @lock_files: for each open file that has used flock, a real file that holds the lock
 * @fuzz: each axis's fuzz, which is missing from @dev while an event is reported
 * @changed_axes: the axes whose ranges the guest has set
 * @erased: the effects that are yet to be erased on the real device
 * @reporter: the thread that is reporting a light of the real device's, or NULL
 * @keys: the key map; protected by the event_lock of @dev
 * @nr_keys: the length of @keys, which only the control thread changes
 * @lock: protects the fields from here to @outputs; taken inside the event_lock of @dev
 * @work: wakes the control thread
 * @answered: wakes those who wait for a request
 * @kicked: the control thread has something to do
 * @gone: the node is being removed
 * @users: the real file is wanted while this is not 0
 * @error: 0 while the real file is open, and otherwise why it is not
 * @read_error: why the reader has ended, or 0
 * @must_restore: the real device may lack the guest's settings
 * @must_send_state: the real device may lack the guest's lights or repeat rate
 * @light_changes: counts the guest's changes to lights
 * @lights_sent: how many of those have been written
 * @requests: the requests that the control thread has yet to take
 * @running: the request that it has taken, unless its caller has given up
 * @outputs: the events that are yet to be written
 * @file: the real file, or NULL
 * @read_only: @file could not be opened for writing
 * @retry_at: when to try again to open @file, in jiffies
 * @probed: @dev has the properties that only the real file tells
 * @outdated: @dev was registered without those, and must be replaced
 * @registered: @dev is registered
 * @grabbed: @file has the grab
 * @reader: the reader, or NULL
 * @stop_reading: tells the reader to end
 * @effects: by their ids in the guest
 * @written: the buffer for a write
 * @read: the buffer for a read
 * @state_ignored: the state was last fetched while @dev was inhibited
 * @last_time: the timestamp of the last packet
 *
 * Only the control thread changes the fields from @file to @written, and the reader, if there
 * is one, the rest.
 */
struct devfile_input {
	struct kobject kobj;
	struct devfile_identity *identity;
	struct input_dev *dev;
	char name[DEVFILE_INPUT_TEXT_SIZE];
	char phys[DEVFILE_INPUT_TEXT_SIZE];
	char uniq[DEVFILE_INPUT_TEXT_SIZE];
	DECLARE_BITMAP(allowed_keys, KEY_CNT);
	struct task_struct *control;
	struct notifier_block pm_notifier;
	bool suspending;

	struct cdev cdev;
	struct inode *evdev;
	struct mutex grab_lock;	/* taken outside evdev's locks */
	struct file *grabber;
	struct xarray lock_files;

	s32 fuzz[ABS_CNT];
	DECLARE_BITMAP(changed_axes, ABS_CNT);
	DECLARE_BITMAP(erased, FF_MAX_EFFECTS);
	struct task_struct *reporter;
	struct devfile_input_key *keys;
	unsigned int nr_keys;

	spinlock_t lock;	/* taken in any context */
	wait_queue_head_t work;
	wait_queue_head_t answered;
	bool kicked;
	bool gone;
	unsigned int users;
	int error;
	int read_error;
	bool must_restore;
	bool must_send_state;
	unsigned int light_changes;
	unsigned int lights_sent;
	struct list_head requests;
	struct devfile_input_request *running;
	DECLARE_KFIFO(outputs, struct input_value, DEVFILE_INPUT_OUTPUTS);

	struct file *file;
	bool read_only;
	unsigned long retry_at;
	bool probed;
	bool outdated;
	bool registered;
	bool grabbed;
	struct task_struct *reader;
	bool stop_reading;
	struct devfile_input_effect effects[FF_MAX_EFFECTS];
	struct input_event written[DEVFILE_INPUT_BATCH];

	struct input_event read[DEVFILE_INPUT_BATCH];
	bool state_ignored;
	ktime_t last_time;
};

/*
 * Whether a change has failed only because the guest does not have the device at the moment. The
 * shim accepts such a change, and makes it when the guest gets the device.
 */
static inline bool devfile_input_is_put_off(int err)
{
	return err == -EBUSY || err == -ENOTCONN;
}

/*
 * The two threads' ioctls on the real file. A killed thread starts none, as each would still wait
 * a moment for its answer, and a slow back end could so hold up the device's removal.
 */
static inline int devfile_input_ioctl(struct devfile_input *in, unsigned int cmd, void *arg)
{
	return fatal_signal_pending(current) ? -EINTR : devfile_kernel_ioctl(in->file, cmd, arg);
}

static inline int devfile_input_ioctl_update(struct devfile_input *in, unsigned int cmd, void *arg)
{
	return fatal_signal_pending(current) ? -EINTR :
					       devfile_kernel_ioctl_update(in->file, cmd, arg);
}

static inline int devfile_input_ioctl_value(struct devfile_input *in, unsigned int cmd, u64 value)
{
	return fatal_signal_pending(current) ? -EINTR :
					       devfile_kernel_ioctl_value(in->file, cmd, value);
}

/* input_device.c */
int devfile_input_register(struct devfile_input *in);
void devfile_input_replace(struct devfile_input *in);

/* input_probe.c */
int devfile_input_describe(struct devfile_input *in);
int devfile_input_probe(struct devfile_input *in);
int devfile_input_read_axis(struct devfile_input *in, unsigned int code,
			    struct input_absinfo *axis);

/* input_control.c */
int devfile_input_control(void *data);
void devfile_input_kick(struct devfile_input *in);
int devfile_input_ask(struct devfile_input *in, struct devfile_input_request *request,
		      long timeout);
void devfile_input_settle(struct devfile_input *in);
int devfile_input_get(struct devfile_input *in, bool briefly);
void devfile_input_put(struct devfile_input *in);

/* input_events.c */
int devfile_input_read(void *data);
void devfile_input_fetch_state(struct devfile_input *in);

/* input_output.c */
int devfile_input_event(struct input_dev *dev, unsigned int type, unsigned int code, int value);
int devfile_input_create_ff(struct devfile_input *in, unsigned int max_effects);
void devfile_input_send_outputs(struct devfile_input *in);
int devfile_input_send_effect(struct devfile_input *in, struct devfile_input_request *request);
void devfile_input_restore_effects(struct devfile_input *in);
void devfile_input_drop_effects(struct devfile_input *in);

/* input_keymap.c */
int devfile_input_load_keymap(struct devfile_input *in);
int devfile_input_getkeycode(struct input_dev *dev, struct input_keymap_entry *ke);
int devfile_input_setkeycode(struct input_dev *dev, const struct input_keymap_entry *ke,
			     unsigned int *old_keycode);
void devfile_input_send_keymap(struct devfile_input *in, bool all);
int devfile_input_keymap_ioctl(struct devfile_input *in, unsigned int cmd, void __user *arg);

/* input_node.c */
int devfile_input_wrap_node(struct devfile_input *in, struct device *event);
void devfile_input_release_node(struct devfile_input *in);

#endif /* _DEVFILE_INPUT_H */
