// SPDX-License-Identifier: GPL-2.0
/* The shim for input devices: adds, registers and removes them. input.h has the overview. */
#include <linux/kthread.h>
#include <linux/sched/signal.h>

#include "input.h"

static struct devfile_shim devfile_input_shim;

/*
 * Never fails. The console opens a keyboard only once, and must get its keys when another guest
 * has let go of it.
 */
static int devfile_input_open(struct input_dev *dev)
{
	devfile_input_get(input_get_drvdata(dev), true);
	return 0;
}

static void devfile_input_close(struct input_dev *dev)
{
	devfile_input_put(input_get_drvdata(dev));
}

static int devfile_input_find_event(struct device *child, void *found)
{
	if (child->class != &input_class || !strstarts(dev_name(child), "event"))
		return 0;
	*(struct device **)found = child;
	return 1;
}

static int devfile_input_add_device(struct devfile_identity *identity)
{
	struct devfile_input *in = identity->data;
	struct device *event = NULL;
	int err = input_register_device(in->dev);

	if (err)
		return err;
	in->registered = true;
	/* A kernel without evdev still has the console and the other handlers. */
	if (!device_for_each_child(&in->dev->dev, &event, devfile_input_find_event)) {
		identity->dev = &in->dev->dev;
		identity->directory = NULL;
		return 0;
	}
	identity->dev = event;
	identity->directory = "input/";
	err = devfile_input_wrap_node(in, event);
	if (err)
		dev_warn(event, "its grabs and locks hold only within this guest: %pe\n",
			 ERR_PTR(err));
	return 0;
}

/* Called by the control thread, once it has asked the real device what it can. */
int devfile_input_register(struct devfile_input *in)
{
	return devfile_identity_add_late(in->identity, devfile_input_add_device);
}

static bool devfile_input_is_outdated(const struct devfile_identity *identity)
{
	const struct devfile_input *in = identity->data;

	return READ_ONCE(in->outdated);
}

static void devfile_input_replace_outdated(struct work_struct *work)
{
	devfile_shim_add_again(&devfile_input_shim, devfile_input_is_outdated);
}

static DECLARE_WORK(devfile_input_replace_work, devfile_input_replace_outdated);

/* Has the device removed and added again, which programs see as a replug. */
void devfile_input_replace(struct devfile_input *in)
{
	WRITE_ONCE(in->outdated, true);
	queue_work(system_long_wq, &devfile_input_replace_work);
}

static void devfile_input_free(struct kobject *kobj)
{
	struct devfile_input *in = container_of(kobj, struct devfile_input, kobj);
	unsigned int id;

	devfile_input_release_node(in);
	for (id = 0; id < ARRAY_SIZE(in->effects); id++)
		kvfree(in->effects[id].samples);
	kvfree(in->keys);
	input_put_device(in->dev);
	put_device(in->identity->entry);
	kvfree(in);
}

static const struct kobj_type devfile_input_type = {
	.release = devfile_input_free,
};

static int devfile_input_alloc_device(struct devfile_input *in)
{
	struct input_dev *dev = input_allocate_device();

	if (!dev)
		return -ENOMEM;
	in->dev = dev;
	input_set_drvdata(dev, in);
	dev->dev.parent = in->identity->parent;
	dev->open = devfile_input_open;
	dev->close = devfile_input_close;
	dev->event = devfile_input_event;
	dev->getkeycode = devfile_input_getkeycode;
	dev->setkeycode = devfile_input_setkeycode;
	return devfile_input_describe(in);
}

static int devfile_input_add(struct devfile_identity *identity)
{
	struct devfile_input *in = kvzalloc(sizeof(*in), GFP_KERNEL);
	int err;

	if (!in)
		return -ENOMEM;
	kobject_init(&in->kobj, &devfile_input_type);
	get_device(identity->entry);
	in->identity = identity;
	in->error = -ENOTCONN;
	mutex_init(&in->grab_lock);
	xa_init(&in->lock_files);
	spin_lock_init(&in->lock);
	init_waitqueue_head(&in->work);
	init_waitqueue_head(&in->answered);
	INIT_LIST_HEAD(&in->requests);
	INIT_KFIFO(in->outputs);

	err = devfile_input_alloc_device(in);
	if (err)
		goto err_put;
	in->control = kthread_create(devfile_input_control, in, "devfile-%s",
				     dev_name(&in->dev->dev));
	err = PTR_ERR_OR_ZERO(in->control);
	if (err)
		goto err_put;
	identity->data = in;
	wake_up_process(get_task_struct(in->control));
	return 0;

err_put:
	kobject_put(&in->kobj);
	return err;
}

static void devfile_input_remove(struct devfile_identity *identity)
{
	struct devfile_input *in = identity->data;

	spin_lock_irq(&in->lock);
	in->gone = true;
	spin_unlock_irq(&in->lock);
	wake_up_all(&in->answered);
	send_sig(SIGKILL, in->control, 1);
	kthread_stop_put(in->control);

	/* cdev_del() unmaps the newest cdev of a number, so ours must go before evdev's. */
	if (in->evdev)
		cdev_del(&in->cdev);
	if (in->registered)
		input_unregister_device(input_get_device(in->dev));
	kobject_put(&in->kobj);
}

static struct devfile_shim devfile_input_shim = {
	.name = "input",
	.add = devfile_input_add,
	.remove = devfile_input_remove,
	.subsystem = "evdev",
};

static int __init devfile_input_init(void)
{
	return devfile_shim_register(&devfile_input_shim);
}
module_init(devfile_input_init);

static void __exit devfile_input_exit(void)
{
	devfile_shim_unregister(&devfile_input_shim);
	cancel_work_sync(&devfile_input_replace_work);
}
module_exit(devfile_input_exit);

MODULE_ALIAS_DEVFILE_SHIM("input");
MODULE_DESCRIPTION("virtio-devfile shim for input devices");
MODULE_LICENSE("GPL");
