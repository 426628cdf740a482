/* SPDX-License-Identifier: GPL-2.0 */
#ifndef _DEVFILE_CALL_H
#define _DEVFILE_CALL_H

#include <linux/completion.h>
#include <linux/refcount.h>
#include <linux/scatterlist.h>
#include <linux/uio.h>
#include <linux/virtio_devfile.h>
#include <linux/workqueue.h>

/**
 * struct devfile_pins - a caller's buffer, granted in place
 * @writable: the far side writes it
 * @len: its length
 * @sg: exactly its bytes
 * @nr_pages: the length of @pages; 0 if someone else keeps them pinned
 * @pages: the pinned pages
 */
struct devfile_pins {
	bool writable;
	size_t len;
	struct scatterlist *sg;
	unsigned int nr_pages;
	struct page *pages[];
};

/**
 * struct devfile_chain - a call's request or its cancel, as a ring takes it
 * @call: its owner
 * @backlog_link: in the queue's backlog, protected by the queue's lock
 * @deadline: when it stops trying to enter the ring, or 0; under the same lock
 * @sgs: the readable lists, then the writable ones
 * @nr_readable: how many of @sgs are readable
 * @nr_writable: how many are writable
 */
struct devfile_chain {
	struct devfile_call *call;
	struct list_head backlog_link;
	unsigned long deadline;
	struct scatterlist *sgs[3];
	u8 nr_readable;
	u8 nr_writable;
};

/**
 * struct devfile_call - a request, its reply, and all that it grants
 * @refs: one for the caller, one for the queue while a chain may be in flight
 * @dev: referenced
 * @epilogue: optional; runs in process context when the last reference goes
 * @finish: optional; runs in any context, under no lock of ours, once the queue
 *	is done with the call
 * @context: for @epilogue and @finish
 * @may_block: the real driver may keep it for any length of time
 * @under_lock: its caller may hold a lock, and so must not freeze while it waits
 * @abandoned: the caller gave up before the answer came; written by the caller
 * @request: the readable part
 * @request_len: its length, which may be lowered before the call starts
 * @reply: the writable part
 * @reply_len: its length
 * @pins: optional; follows @request or @reply, and is released with the call
 * @bulk: holds @request and @reply if they are too large for @storage
 * @bulk_sg: describes @bulk
 * @queue: where the call goes
 * @slots: where it gets its slot
 * @link: in the list of those that wait for a slot, or have just finished
 * @waiting: it waits for a slot; protected by the lock of @slots
 * @in_flight: the number of its chains that the queue has
 * @cancelled: a cancel has been sent, or will follow the request
 * @answered: @error and @used are final
 * @error: why there is no reply, or 0
 * @used: the reply's length, unchecked
 * @done: completed when @answered is set
 * @chain: the request
 * @cancel_chain: the cancel
 * @sg: describes @storage
 * @cancel_sg: describes @cancel and @cancel_reply
 * @cancel: the cancel's readable part
 * @cancel_reply: its writable part
 * @free_work: frees the call if the queue's reference is the last
 * @storage: a small request and its reply
 *
 * @in_flight to @used are protected by the lock of @queue. Fields with no lock
 * named are constant once the call has started.
 */
struct devfile_call {
	refcount_t refs;
	struct devfile_device *dev;
	void (*epilogue)(struct devfile_call *call);
	void (*finish)(struct devfile_call *call);
	void *context;
	bool may_block;
	bool under_lock;
	bool abandoned;

	struct virtio_devfile_request *request;
	size_t request_len;
	struct virtio_devfile_reply *reply;
	size_t reply_len;
	struct devfile_pins *pins;
	void *bulk;
	struct scatterlist *bulk_sg;

	struct devfile_queue *queue;
	struct devfile_slots *slots;
	struct list_head link;
	bool waiting;

	u8 in_flight;
	bool cancelled;
	bool answered;
	int error;
	u32 used;
	struct completion done;

	struct devfile_chain chain;
	struct devfile_chain cancel_chain;
	struct scatterlist sg[2];
	struct scatterlist cancel_sg[2];
	struct virtio_devfile_request cancel;
	struct virtio_devfile_reply cancel_reply;

	struct work_struct free_work;
	u8 storage[] __aligned(8);
};

/**
 * enum devfile_wait - what ends the wait for an answer
 * @DEVFILE_WAIT_INTERRUPTIBLE: a signal cancels the call, whose real outcome
 *	is then awaited; a fatal signal abandons it. Only these calls may block,
 *	so only these are refused, with -EAGAIN, when too many are in flight.
 * @DEVFILE_WAIT_KILLABLE: a fatal signal cancels and abandons the call
 * @DEVFILE_WAIT_CLEANUP: the call is sent whatever happens. A signal cancels
 *	it, and a task that has been or cannot be killed waits for a limited time.
 */
enum devfile_wait {
	DEVFILE_WAIT_INTERRUPTIBLE,
	DEVFILE_WAIT_KILLABLE,
	DEVFILE_WAIT_CLEANUP,
};

static inline void *devfile_call_body(const struct devfile_call *call)
{
	return call->request + 1;
}

static inline void *devfile_call_results(const struct devfile_call *call)
{
	return call->reply + 1;
}

static inline bool devfile_call_is_control(const struct devfile_call *call)
{
	return le16_to_cpu(call->request->op) < VIRTIO_DEVFILE_OP_OPEN;
}

/* call.c */
struct devfile_call *devfile_call_alloc(struct devfile_device *dev, u16 op, size_t body_len,
					size_t results_len);
void devfile_call_put(struct devfile_call *call);
void devfile_call_put_atomic(struct devfile_call *call);
void devfile_call_reuse(struct devfile_call *call, u16 op, size_t body_len, size_t results_len);
struct scatterlist *devfile_describe(struct scatterlist *sg, void *start, size_t len);
void devfile_call_prepare(struct devfile_call *call);
void devfile_call_post(struct devfile_call *call);
s64 devfile_call_result(const struct devfile_call *call, s64 max);
size_t devfile_call_results_len(const struct devfile_call *call);
int devfile_call_malformed(const struct devfile_call *call);

/* client.c */
void *devfile_client_encode(struct virtio_devfile_ioctl *body, unsigned int cmd, size_t len);

/* wait.c */
void devfile_call_start(struct devfile_call *call);
bool devfile_call_wait_timeout(struct devfile_call *call, long least, long silence);
s64 devfile_call_run(struct devfile_call *call, enum devfile_wait how, s64 max);

/* pin.c */
struct devfile_pins *devfile_pin(const struct iov_iter *source, size_t len);
struct devfile_pins *devfile_pins_borrow(struct page **pages, size_t offset, size_t len,
					 bool writable);
void devfile_unpin(struct devfile_pins *pins);

#endif /* _DEVFILE_CALL_H */
