/* SPDX-License-Identifier: GPL-2.0 */
/* Kernel threads that can be stopped even while they wait for a back end that does not answer. */
#ifndef _DEVFILE_SOUND_THREAD_H
#define _DEVFILE_SOUND_THREAD_H

#include <linux/completion.h>
#include <linux/kthread.h>
#include <linux/sched/signal.h>

struct devfile_sound_thread {
	void (*run)(void *data);
	void *data;
	struct completion killable;
};

static inline int devfile_sound_thread_main(void *arg)
{
	struct devfile_sound_thread *thread = arg;
	void (*run)(void *data) = thread->run;
	void *data = thread->data;

	allow_kernel_signal(SIGKILL);
	complete(&thread->killable);
	run(data);
	return 0;
}

/* @run must return once a signal is pending, and may return earlier. */
static inline struct task_struct *devfile_sound_thread_start(void (*run)(void *data), void *data,
							     const char *name)
{
	struct devfile_sound_thread thread = {
		.run = run,
		.data = data,
		.killable = COMPLETION_INITIALIZER_ONSTACK(thread.killable),
	};
	struct task_struct *task = kthread_create(devfile_sound_thread_main, &thread, "%s", name);

	if (IS_ERR(task))
		return task;
	wake_up_process(get_task_struct(task));
	/* A signal would be lost if it came before the thread had allowed it. */
	wait_for_completion(&thread.killable);
	return task;
}

static inline void devfile_sound_thread_stop(struct task_struct *task)
{
	send_sig(SIGKILL, task, 1);
	kthread_stop_put(task);
}

#endif /* _DEVFILE_SOUND_THREAD_H */
