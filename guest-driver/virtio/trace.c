// SPDX-License-Identifier: GPL-2.0
/* Defines the tracepoints. */
#include "call.h"
#include "device.h"

/* Returns the most informative field of a call's body, for the trace. */
static u64 devfile_trace_arg(const struct devfile_call *call)
{
	const void *body = devfile_call_body(call);

	switch (le16_to_cpu(call->request->op)) {
	case VIRTIO_DEVFILE_OP_OPEN:
		return le32_to_cpu(((const struct virtio_devfile_open *)body)->node);
	case VIRTIO_DEVFILE_OP_READ:
	case VIRTIO_DEVFILE_OP_WRITE:
		return le32_to_cpu(((const struct virtio_devfile_transfer *)body)->len);
	case VIRTIO_DEVFILE_OP_IOCTL:
	case VIRTIO_DEVFILE_OP_COMMAND:
		return le32_to_cpu(((const struct virtio_devfile_ioctl *)body)->cmd);
	case VIRTIO_DEVFILE_OP_POLL:
		return le32_to_cpu(((const struct virtio_devfile_poll *)body)->events);
	case VIRTIO_DEVFILE_OP_MMAP:
		return le64_to_cpu(((const struct virtio_devfile_mmap *)body)->len);
	default:
		return 0;
	}
}

#define CREATE_TRACE_POINTS
#include "trace.h"
