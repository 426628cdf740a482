/* SPDX-License-Identifier: GPL-2.0 */
/* Differences in the basic headers, strings, threads and work items. */
#ifndef _DEVFILE_COMPAT_CORE_H
#define _DEVFILE_COMPAT_CORE_H

#include <linux/container_of.h>
#include <linux/string.h>

#if DEVFILE_HAS_HEX_H
#include <linux/hex.h>
#endif

#if DEVFILE_HAS_UNALIGNED_H
#include <linux/unaligned.h>
#else
#include <asm/unaligned.h>
#endif

#ifndef __counted_by
#define __counted_by(...)
#endif

#ifndef container_of_const
#define container_of_const		container_of
#endif

#if !DEVFILE_HAS_STRSCPY_OPTIONAL_SIZE
#define devfile_strscpy(to, from, size, ...) ((strscpy)(to, from, size))
#define strscpy(to, ...)		devfile_strscpy(to, __VA_ARGS__, sizeof(to))
#endif

#if !DEVFILE_HAS_KTHREAD_STOP_PUT
#include <linux/kthread.h>
#include <linux/sched/task.h>

#define kthread_stop_put devfile_kthread_stop_put
static inline void kthread_stop_put(struct task_struct *task)
{
	kthread_stop(task);
	put_task_struct(task);
}
#endif

#if !DEVFILE_HAS_DISABLE_WORK
#include <linux/workqueue.h>

/*
 * Disables a work item by leaving its pending bit set, so that queue_work() ignores it.
 * cancel_work_sync() would spin on that bit, so afterwards only this function may stop the work.
 */
static inline void devfile_disable_work(struct work_struct *work, struct delayed_work *delayed)
{
	if (!work->func)
		return;
	do {
		if (delayed)
			cancel_delayed_work_sync(delayed);
		else
			cancel_work_sync(work);
	} while (test_and_set_bit(WORK_STRUCT_PENDING_BIT, work_data_bits(work)));
	flush_work(work);
	work->func = NULL;
}

#define disable_work_sync(work)		devfile_disable_work(work, NULL)
#define disable_delayed_work_sync(delayed) devfile_disable_work(&(delayed)->work, delayed)
#endif

#endif /* _DEVFILE_COMPAT_CORE_H */
