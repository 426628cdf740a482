/* SPDX-License-Identifier: GPL-2.0 */
/* Tracepoints. None records the data that a call moves. */
#undef TRACE_SYSTEM
#define TRACE_SYSTEM virtio_devfile

#if !defined(_DEVFILE_TRACE_H) || defined(TRACE_HEADER_MULTI_READ)
#define _DEVFILE_TRACE_H

#include <linux/tracepoint.h>

#include "call.h"
#include "device.h"

#define devfile_show_op(op) __print_symbolic(op,		\
	{ VIRTIO_DEVFILE_OP_HELLO,	"hello" },		\
	{ VIRTIO_DEVFILE_OP_NODES,	"nodes" },		\
	{ VIRTIO_DEVFILE_OP_SPEC,	"spec" },		\
	{ VIRTIO_DEVFILE_OP_WATCH,	"watch" },		\
	{ VIRTIO_DEVFILE_OP_MMAP,	"mmap" },		\
	{ VIRTIO_DEVFILE_OP_MUNMAP,	"munmap" },		\
	{ VIRTIO_DEVFILE_OP_KIND,	"kind" },		\
	{ VIRTIO_DEVFILE_OP_IDENTITY,	"identity" },		\
	{ VIRTIO_DEVFILE_OP_OPEN,	"open" },		\
	{ VIRTIO_DEVFILE_OP_RELEASE,	"release" },		\
	{ VIRTIO_DEVFILE_OP_READ,	"read" },		\
	{ VIRTIO_DEVFILE_OP_WRITE,	"write" },		\
	{ VIRTIO_DEVFILE_OP_IOCTL,	"ioctl" },		\
	{ VIRTIO_DEVFILE_OP_COMMAND,	"command" },		\
	{ VIRTIO_DEVFILE_OP_POLL,	"poll" },		\
	{ VIRTIO_DEVFILE_OP_FASYNC,	"fasync" },		\
	{ VIRTIO_DEVFILE_OP_LLSEEK,	"llseek" },		\
	{ VIRTIO_DEVFILE_OP_FSYNC,	"fsync" },		\
	{ VIRTIO_DEVFILE_OP_FLOCK,	"flock" },		\
	{ VIRTIO_DEVFILE_OP_SETTING_READ, "setting_read" },	\
	{ VIRTIO_DEVFILE_OP_SETTING_WRITE, "setting_write" },	\
	{ VIRTIO_DEVFILE_OP_KEEP,	"keep" },		\
	{ VIRTIO_DEVFILE_OP_UNKEEP,	"unkeep" },		\
	{ VIRTIO_DEVFILE_OP_STORE,	"store" },		\
	{ VIRTIO_DEVFILE_OP_FETCH,	"fetch" },		\
	{ VIRTIO_DEVFILE_OP_EVICT,	"evict" },		\
	{ VIRTIO_DEVFILE_OP_REFILL,	"refill" },		\
	{ VIRTIO_DEVFILE_OP_REVOKED,	"revoked" },		\
	{ VIRTIO_DEVFILE_OP_FEATURES,	"features" },		\
	{ VIRTIO_DEVFILE_OP_SPOOL_WRITE, "spool_write" },	\
	{ VIRTIO_DEVFILE_OP_SPOOL_READ,	"spool_read" },		\
	{ VIRTIO_DEVFILE_OP_SPOOL_DROP,	"spool_drop" },		\
	{ VIRTIO_DEVFILE_OP_SHADOW,	"shadow" },		\
	{ VIRTIO_DEVFILE_OP_UNSHADOW,	"unshadow" },		\
	{ VIRTIO_DEVFILE_OP_SHADOW_READ, "shadow_read" },	\
	{ VIRTIO_DEVFILE_OP_SHADOW_WRITE, "shadow_write" },	\
	{ VIRTIO_DEVFILE_OP_CLOCK,	"clock" })

DECLARE_EVENT_CLASS(devfile_request,
	TP_PROTO(const struct devfile_call *call),
	TP_ARGS(call),
	TP_STRUCT__entry(
		__field(u64, id)
		__field(u64, arg)
		__field(int, device)
		__field(u32, handle)
		__field(u16, op)
	),
	TP_fast_assign(
		__entry->id = le64_to_cpu(call->request->id);
		__entry->arg = devfile_trace_arg(call);
		__entry->device = call->dev->vdev->index;
		__entry->handle = le32_to_cpu(call->request->handle);
		__entry->op = le16_to_cpu(call->request->op);
	),
	TP_printk("virtio%d id=%llu op=%s handle=%u arg=0x%llx", __entry->device, __entry->id,
		  devfile_show_op(__entry->op), __entry->handle, __entry->arg)
);

/* A call starts, though it may yet have to wait for a slot. */
DEFINE_EVENT(devfile_request, devfile_submit,
	TP_PROTO(const struct devfile_call *call),
	TP_ARGS(call)
);

/* A signal has reached the caller of a call in flight. */
DEFINE_EVENT(devfile_request, devfile_cancel,
	TP_PROTO(const struct devfile_call *call),
	TP_ARGS(call)
);

/* The result is the back end's, before any check, or the errno for why there is no reply. */
TRACE_EVENT(devfile_complete,
	TP_PROTO(const struct devfile_call *call),
	TP_ARGS(call),
	TP_STRUCT__entry(
		__field(u64, id)
		__field(s64, result)
		__field(int, device)
		__field(u32, used)
		__field(u16, op)
	),
	TP_fast_assign(
		__entry->id = le64_to_cpu(call->request->id);
		__entry->result = call->error ?: (s64)le64_to_cpu(call->reply->result);
		__entry->device = call->dev->vdev->index;
		__entry->used = call->used;
		__entry->op = le16_to_cpu(call->request->op);
	),
	TP_printk("virtio%d id=%llu op=%s result=%lld used=%u", __entry->device, __entry->id,
		  devfile_show_op(__entry->op), __entry->result, __entry->used)
);

TRACE_EVENT(devfile_event,
	TP_PROTO(const struct devfile_device *dev, const struct virtio_devfile_event *event),
	TP_ARGS(dev, event),
	TP_STRUCT__entry(
		__field(u64, value)
		__field(int, device)
		__field(u32, handle)
		__field(u32, kind)
	),
	TP_fast_assign(
		__entry->value = le64_to_cpu(event->value);
		__entry->device = dev->vdev->index;
		__entry->handle = le32_to_cpu(event->handle);
		__entry->kind = le32_to_cpu(event->kind);
	),
	TP_printk("virtio%d kind=%s handle=%u value=0x%llx", __entry->device,
		  __print_symbolic(__entry->kind, { VIRTIO_DEVFILE_EVENT_READY, "ready" },
				   { VIRTIO_DEVFILE_EVENT_SIGIO, "sigio" }),
		  __entry->handle, __entry->value)
);

#endif /* _DEVFILE_TRACE_H */

#undef TRACE_INCLUDE_PATH
#define TRACE_INCLUDE_PATH .
#undef TRACE_INCLUDE_FILE
#define TRACE_INCLUDE_FILE trace
#include <trace/define_trace.h>
