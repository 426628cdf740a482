/* SPDX-License-Identifier: GPL-2.0 */
/*
 * A call is one request to the back end together with its reply. The back end is whatever answers
 * this driver: an engine on the host, or the relay to a driver VM.
 */
#ifndef _DEVFILE_CALL_H
#define _DEVFILE_CALL_H

#include <linux/completion.h>
#include <linux/refcount.h>
#include <linux/scatterlist.h>
#include <linux/uio.h>
#include <linux/virtio_devfile.h>
#include <linux/workqueue.h>

#include "admission.h"
#include "reply.h"

/*
 * The most data that one call pins. The limit keeps the indirect descriptor table small, which
 * the virtio ring allocates with GFP_ATOMIC.
 */
#define DEVFILE_MAX_PIECE	SZ_1M

/* The errno that an older engine gives for an operation that it does not know. */
#define DEVFILE_UNKNOWN_OP	38

struct devfile_device;

/**
 * struct devfile_sgbuf - a large kernel buffer that fits in a short scatterlist
 * @data: its bytes
 * @pages: NULL, or the pages that are mapped at @data
 * @nr_pages: the length of @pages
 * @sg: room to describe @data as two scatterlists: a request and its reply
 */
struct devfile_sgbuf {
	void *data;
	struct page **pages;
	unsigned int nr_pages;
	struct scatterlist sg[];
};

/**
 * struct devfile_pins - a caller's buffer, granted in place or through a copy
 * @writable: the back end writes the buffer
 * @len: the buffer's length
 * @sg: describes exactly those @len bytes
 * @bounce: the copy, or NULL
 * @nr_pages: the length of @pages; 0 if the pages are borrowed, and their owner unpins them
 * @pages: the pinned pages
 */
struct devfile_pins {
	bool writable;
	size_t len;
	struct scatterlist *sg;
	struct devfile_sgbuf *bounce;
	unsigned int nr_pages;
	struct page *pages[];
};

/**
 * struct devfile_chain - the descriptor chain of a call's request or of its cancel
 * @call: its owner
 * @backlog_link: in the queue's backlog, protected by the queue's lock
 * @deadline: when to stop retrying a ring that is out of memory, or 0; under the same lock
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
 * struct devfile_call - a request, its reply, and the buffers that it grants to the back end
 * @refs: one for the caller, one for the queue while a chain may be in flight
 * @dev: the device; holds a reference
 * @destructor: optional; runs in process context when the last reference goes
 * @finish: optional; runs in any context, with none of this driver's locks held, once the queue
 *	is done with the call
 * @context: for @destructor and @finish
 * @node_id: the target node, for a call that needs admission
 * @ticket: the call's admission state
 * @under_lock: the caller may hold a lock, and so must not freeze while it waits
 * @abandoned: the caller gave up before the answer came; written by the caller
 * @request: the readable part
 * @request_len: the length of @request, which may be lowered before the call starts
 * @reply: the writable part
 * @reply_len: the length of @reply
 * @pins: optional; data that follows @request or @reply in the chain; released with the call
 * @sgbuf: holds @request and @reply if they are too large for @storage
 * @queue: the queue that carries the call
 * @slots: the pool from which the call takes its slot
 * @link: in the list of calls that wait for a slot, or of those that have just finished
 * @waiting: the call waits for a slot; protected by the lock of @slots
 * @in_flight: how many of @chain and @cancel_chain the queue has
 * @cancelled: a cancel has been sent, or will follow the request
 * @answered: @error and @used are final
 * @error: why there is no reply, or 0
 * @used: the reply's length as the back end reports it, unchecked
 * @done: completed when @answered is set
 * @chain: the request
 * @cancel_chain: the cancel
 * @sg: describes @storage
 * @cancel_sg: describes @cancel and @cancel_reply
 * @cancel: the cancel's readable part
 * @cancel_reply: the cancel's writable part
 * @free_work: frees the call if the queue's reference is the last
 * @storage: a small request and its reply
 *
 * @in_flight to @used are protected by the lock of @queue. Fields with no lock
 * named are constant once the call has started.
 */
struct devfile_call {
	refcount_t refs;
	struct devfile_device *dev;
	void (*destructor)(struct devfile_call *call);
	void (*finish)(struct devfile_call *call);
	void *context;
	u32 node_id;
	struct devfile_ticket ticket;
	bool under_lock;
	bool abandoned;

	struct virtio_devfile_request *request;
	size_t request_len;
	struct virtio_devfile_reply *reply;
	size_t reply_len;
	struct devfile_pins *pins;
	struct devfile_sgbuf *sgbuf;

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
 *	so only these wait for admission first, which a signal also ends.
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

/* sg_buffer.c */
struct devfile_sgbuf *devfile_sgbuf_alloc(const struct devfile_device *dev, size_t size);
void devfile_sgbuf_free(struct devfile_sgbuf *sgbuf);
struct scatterlist *devfile_sg_append(struct scatterlist *sg, struct scatterlist *last,
				      struct page *page, size_t offset, size_t len);
struct scatterlist *devfile_sg_build(struct scatterlist *sg, void *start, size_t len);

/* call_setup.c */
struct devfile_call *devfile_call_alloc(struct devfile_device *dev, u16 op, size_t body_len,
					size_t results_len);
void devfile_call_put(struct devfile_call *call);
void devfile_call_put_atomic(struct devfile_call *call);
void devfile_call_reuse(struct devfile_call *call, u16 op, size_t body_len, size_t results_len);
void devfile_call_prepare(struct devfile_call *call);
void devfile_call_post(struct devfile_call *call);
int devfile_call_malformed(const struct devfile_call *call);

/* call_wait.c */
void devfile_call_start(struct devfile_call *call);
bool devfile_call_wait_timeout(struct devfile_call *call, long least, long silence);
s64 devfile_call_run(struct devfile_call *call, enum devfile_wait how, s64 max);

/* pin.c */
bool devfile_pages_are_ram(struct page **pages, unsigned int count);
size_t devfile_accessible_len(const struct iov_iter *iter, size_t len);
struct devfile_pins *devfile_pin(const struct devfile_device *dev, const struct iov_iter *source,
				 size_t len, bool only_resident);
struct devfile_pins *devfile_bounce(const struct devfile_device *dev, const struct iov_iter *source,
				    size_t len);
size_t devfile_pins_advance(const struct devfile_pins *pins, struct iov_iter *iter, size_t count);
struct devfile_pins *devfile_pins_borrow(struct page **pages, size_t offset, size_t len,
					 bool writable);
void devfile_unpin(struct devfile_pins *pins);

#endif /* _DEVFILE_CALL_H */
