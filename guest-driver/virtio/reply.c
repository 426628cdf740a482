// SPDX-License-Identifier: GPL-2.0
/*
 * Checks the back end's replies and events, which may come from a driver VM. This file also
 * builds in user space, for a fuzzer.
 */
#include <linux/signal.h>
#include <linux/sizes.h>

#include "call.h"

static bool devfile_call_has_reply(const struct devfile_call *call)
{
	size_t granted = call->reply_len;

	if (call->pins && call->pins->writable)
		granted += call->pins->len;
	return !call->error && call->used >= sizeof(*call->reply) && call->used <= granted;
}

/* The outcome of an answered call: 0 to @max, or an errno fit for a program. */
s64 devfile_call_result(const struct devfile_call *call, s64 max)
{
	s64 result = le64_to_cpu(call->reply->result);

	if (call->error)
		return call->error;
	if (!devfile_call_has_reply(call))
		return devfile_call_malformed(call);
	if (result == -VIRTIO_DEVFILE_ERESTART && call->cancelled)
		return -ERESTARTSYS;
	if (result < -EHWPOISON || result > max)
		return devfile_call_malformed(call);
	return result;
}

/* How many bytes follow the reply; never more than were granted. */
size_t devfile_call_results_len(const struct devfile_call *call)
{
	if (call->abandoned || !devfile_call_has_reply(call))
		return 0;
	return call->used - sizeof(*call->reply);
}

/* For a @result that counts the bytes after the reply header: checks that those bytes are there. */
s64 devfile_reply_size(const struct devfile_call *call, s64 result)
{
	if (result > 0 && devfile_call_results_len(call) < (size_t)result)
		return devfile_call_malformed(call);
	return result;
}

/* The outcome of a call whose data, if it has any, is all in its pins. */
s64 devfile_reply_transfer(const struct devfile_call *call)
{
	s64 result = devfile_call_result(call, call->pins ? call->pins->len : 0);

	return call->pins && call->pins->writable ? devfile_reply_size(call, result) : result;
}

/**
 * devfile_reply_hello() - check the parameters in a successful HELLO's reply
 * @call: the HELLO
 * @params: holds the guest's features and limits on calls, and gets the negotiated parameters
 *
 * Return: 0 or an errno.
 */
int devfile_reply_hello(const struct devfile_call *call, struct devfile_params *params)
{
	const struct virtio_devfile_hello_reply *hello = devfile_call_results(call);
	u64 known = params->features;

	if (devfile_call_results_len(call) < sizeof(*hello))
		return devfile_call_malformed(call);
	params->features = le64_to_cpu(hello->features);
	params->calls = min(params->calls, le32_to_cpu(hello->max_calls));
	params->control_calls = min(params->control_calls, le32_to_cpu(hello->max_control_calls));
	params->max_transfer = min_t(u32, le32_to_cpu(hello->max_transfer), DEVFILE_MAX_TRANSFER);
	params->notify = le32_to_cpu(hello->notify);
	params->spin_us = min_t(u32, le32_to_cpu(hello->spin_us), DEVFILE_MAX_SPIN_US);

	/* WATCH and REVOKED each occupy a control slot permanently, so other calls need a third. */
	if (le32_to_cpu(hello->version) != VIRTIO_DEVFILE_VERSION || params->features & ~known ||
	    params->notify > VIRTIO_DEVFILE_NOTIFY_ADAPTIVE || !params->calls ||
	    params->control_calls < 3 || params->max_transfer < PAGE_SIZE)
		return -EPROTONOSUPPORT;
	return 0;
}

/* Checks a successful NODES. Returns how many nodes follow the nodes_reply, or an errno. */
int devfile_reply_nodes(const struct devfile_call *call)
{
	const struct virtio_devfile_nodes_reply *list = devfile_call_results(call);
	size_t count = le32_to_cpu(list->count);

	if (devfile_call_results_len(call) <
	    sizeof(*list) + count * sizeof(struct virtio_devfile_node))
		return devfile_call_malformed(call);
	return count;
}

/* Checks a successful MMAP or REFILL. Returns whether a page order follows, or an errno. */
int devfile_reply_order(const struct devfile_call *call, size_t nr_pages)
{
	const __le32 *order = devfile_call_results(call);
	size_t i, len = devfile_call_results_len(call);

	if (!len)
		return 0;
	if (len != nr_pages * sizeof(*order))
		return devfile_call_malformed(call);
	for (i = 0; i < nr_pages; i++)
		if (le32_to_cpu(order[i]) >= nr_pages)
			return devfile_call_malformed(call);
	return 1;
}

/* Whether @len bytes from the event queue may be delivered. */
bool devfile_event_is_valid(const struct virtio_devfile_event *event, u32 len)
{
	u64 value = le64_to_cpu(event->value);

	/* send_sigio_to_task() has a BUG_ON() for any other value. */
	if (le32_to_cpu(event->kind) == VIRTIO_DEVFILE_EVENT_SIGIO &&
	    (value < POLL_IN || value > POLL_HUP))
		return false;
	return len == sizeof(*event);
}
