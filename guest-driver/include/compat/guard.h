/* SPDX-License-Identifier: GPL-2.0 */
/* guard() and scoped_guard() for kernels without them, for the kinds of lock that we use. */
#ifndef _DEVFILE_COMPAT_GUARD_H
#define _DEVFILE_COMPAT_GUARD_H

#if !DEVFILE_HAS_GUARD
#include <linux/mutex.h>
#include <linux/rcupdate.h>
#include <linux/rwsem.h>
#include <linux/spinlock.h>

/* A guard is a declaration, which may follow statements. */
#pragma GCC diagnostic ignored "-Wdeclaration-after-statement"

struct devfile_guard {
	void *lock;
	unsigned long flags;
};

#define DEVFILE_DEFINE_GUARD(kind, acquire, release)				\
static inline struct devfile_guard devfile_guard_##kind(void *lock)		\
{										\
	struct devfile_guard held = { .lock = lock };				\
										\
	acquire;								\
	return held;								\
}										\
										\
static inline void devfile_unguard_##kind(struct devfile_guard *held)		\
{										\
	release;								\
}

DEVFILE_DEFINE_GUARD(mutex, mutex_lock(lock), mutex_unlock(held->lock))
DEVFILE_DEFINE_GUARD(rwsem_read, down_read(lock), up_read(held->lock))
DEVFILE_DEFINE_GUARD(rwsem_write, down_write(lock), up_write(held->lock))
DEVFILE_DEFINE_GUARD(spinlock, spin_lock(lock), spin_unlock(held->lock))
DEVFILE_DEFINE_GUARD(spinlock_irqsave, spin_lock_irqsave(lock, held.flags),
		     spin_unlock_irqrestore(held->lock, held->flags))
DEVFILE_DEFINE_GUARD(rcu, rcu_read_lock(), rcu_read_unlock())
#define devfile_guard_rcu()		devfile_guard_rcu(NULL)

#define devfile_declare_guard(kind, name)					\
	struct devfile_guard name __maybe_unused				\
	__attribute__((__cleanup__(devfile_unguard_##kind))) = devfile_guard_##kind

#define guard(kind)			devfile_declare_guard(kind, __UNIQUE_ID(guard))
#define scoped_guard(kind, ...)							\
	for (devfile_declare_guard(kind, __scope)(__VA_ARGS__), *__done = NULL;	\
	     !__done; __done = &__scope)
#endif

#endif /* _DEVFILE_COMPAT_GUARD_H */
