/* SPDX-License-Identifier: GPL-2.0 */
/* Limits how many calls that may block are in flight. admission.c explains the policy. */
#ifndef _DEVFILE_ADMISSION_H
#define _DEVFILE_ADMISSION_H

#include <linux/spinlock.h>
#include <linux/wait.h>

struct devfile_call;

#define DEVFILE_MAX_ADMITTED	224

/**
 * struct devfile_group - calls with the same key, at least one of which has been admitted
 * @link: in the list of used or of unused groups
 * @key: the node, operation and flags that the calls share; see DEVFILE_KEY_*
 * @calls: how many of the calls have been admitted
 * @bytes: the sum of the admitted calls' costs
 * @waiting: the tickets of the calls that are not admitted yet, oldest first
 */
struct devfile_group {
	struct list_head link;
	u64 key;
	unsigned int calls;
	int bytes;
	struct list_head waiting;
};

/**
 * struct devfile_admission - shares the ring's slots among calls that may block in a driver
 * @lock: protects the other fields and all tickets; never nests with a queue's lock
 * @free: how many more calls may be admitted
 * @reserve: how many of @free are kept for the first call of a group
 * @free_bytes: what is left of the budget for data; first calls may overdraw it
 * @used: the groups that have calls
 * @unused: the rest of @groups
 * @waiting: tickets that have no group, because @free was 0
 * @closed: the device is stopping, so every call passes and is then failed by its queue
 * @groups: one for each call that can be admitted
 */
struct devfile_admission {
	spinlock_t lock;	/* also taken in interrupts */
	unsigned int free;
	unsigned int reserve;
	int free_bytes;
	struct list_head used;
	struct list_head unused;
	struct list_head waiting;
	bool closed;
	struct devfile_group groups[DEVFILE_MAX_ADMITTED];
};

enum devfile_ticket_state {
	DEVFILE_TICKET_NONE,
	DEVFILE_TICKET_WAITING,
	DEVFILE_TICKET_ADMITTED,
};

/**
 * struct devfile_ticket - the admission state of one call
 * @state: whether the call is waiting or admitted
 * @key: selects the call's group
 * @cost: the call's bytes of data, as counted against the budget
 * @group: set once admitted; stays NULL if the call was let through without being counted
 * @link: in a list of waiting tickets
 * @wait: wakes the caller; NULL if no task waits for the call
 */
struct devfile_ticket {
	enum devfile_ticket_state state;
	u64 key;
	int cost;
	struct devfile_group *group;
	struct list_head link;
	struct wait_queue_entry *wait;
};

void devfile_admission_init(struct devfile_admission *admission);
void devfile_admission_open(struct devfile_admission *admission, unsigned int slots);
void devfile_admission_close(struct devfile_admission *admission);

int devfile_admit(struct devfile_call *call, size_t bytes, struct file *file,
		  wait_queue_head_t *wq, __poll_t events);
void devfile_admit_and_submit(struct devfile_call *call, size_t bytes);
bool devfile_admission_withdraw(struct devfile_call *call);
void devfile_admission_leave(struct devfile_call *call);

#endif /* _DEVFILE_ADMISSION_H */
