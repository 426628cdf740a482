// SPDX-License-Identifier: GPL-2.0 OR BSD-3-Clause
/*
 * Reports each ioctl that a traced task makes on a character device, or on a file that such an
 * ioctl created. During the ioctl it also reports the kernel's accesses to the caller's memory and
 * descriptors.
 */
#include <stdbool.h>
#include <linux/bpf.h>
#include <linux/ioctl.h>
#include <bpf/bpf_helpers.h>
#include <bpf/bpf_core_read.h>

#include "events.h"
#include "kernel.h"

/*
 * The bytes captured of one copy. Enough for any array of structs that a spec walks; longer copies
 * are plain data.
 */
#define MAX_CAPTURE	(32 * 1024)
/* The bytes captured of an argument whose ioctl number encodes no size. */
#define DEFAULT_WINDOW	256
#define MAX_SEGMENTS	1024
#define USER_END	(1UL << 56)

char LICENSE[] SEC("license") = "Dual BSD/GPL";

struct range {
	__u64 address, length;
};

struct task_state {
	/* The struct file of the system call in progress, or 0. */
	__u64 file;
	struct range argument;
	/*
	 * The last access. Its bytes are captured at the next probe, because its pages may not be
	 * present until the kernel has made the access.
	 */
	struct range pending;
	__u32 pending_kind;
	__u32 operation;
	/* The next descriptor lookup is for the ioctl's own fd, and is not reported. */
	bool before_lookup;
	/* Set while capture() reads user memory, so that its page faults are ignored. */
	bool capturing;
};

/* A task is traced if it has an entry. */
struct {
	__uint(type, BPF_MAP_TYPE_TASK_STORAGE);
	__uint(map_flags, BPF_F_NO_PREALLOC);
	__type(key, int);
	__type(value, struct task_state);
} tasks SEC(".maps");

/* The open files being traced, each with a bit for each operation already reported. */
struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(max_entries, 16384);
	__type(key, __u64);
	__type(value, __u32);
} files SEC(".maps");

/* The probe sites, keyed by the instruction pointer that the probe sees. */
struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(max_entries, 16384);
	__type(key, __u64);
	__type(value, struct site);
} sites SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_RINGBUF);
	__uint(max_entries, 32 << 20);
} events SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, 1);
	__type(key, __u32);
	__type(value, __u64);
} lost SEC(".maps");

static void count_loss(void)
{
	__u32 key = 0;
	__u64 *count = bpf_map_lookup_elem(&lost, &key);

	if (count)
		__sync_fetch_and_add(count, 1);
}

static __always_inline void *reserve(__u64 size)
{
	/* A breakpoint handler runs as an NMI, where taking the ring's lock can fail, so retry. */
	for (int tries = 0; tries < 8; tries++) {
		void *room = bpf_ringbuf_reserve(&events, size, 0);

		if (room)
			return room;
	}
	count_loss();
	return NULL;
}

/* Sends no wake-up, which would slow the traced program. User space polls the ring on a timer. */
static __noinline void emit(enum kind kind, __u64 a, __u64 b, __u64 c)
{
	struct event *event = reserve(sizeof(*event));

	if (!event)
		return;
	*event = (struct event){ kind, bpf_get_current_pid_tgid(), a, b, c };
	bpf_ringbuf_submit(event, BPF_RB_NO_WAKEUP);
}

struct cursor {
	struct range rest;
	enum kind kind;
};

/* Chunks are aligned so that none spans two pages, one of which might not be present. */
static long capture_chunk(__u32 index, struct cursor *cursor)
{
	__u64 address = cursor->rest.address;
	__u64 length = CHUNK_SIZE - address % CHUNK_SIZE;
	struct event *event;

	if (length > cursor->rest.length)
		length = cursor->rest.length;
	barrier_var(length);
	if (length > CHUNK_SIZE)
		return 1;
	event = reserve(sizeof(*event) + CHUNK_SIZE);
	if (!event)
		return 1;
	*event = (struct event){ cursor->kind, bpf_get_current_pid_tgid(), address, length };
	if (bpf_probe_read_user(event + 1, length, (void *)address))
		bpf_ringbuf_discard(event, BPF_RB_NO_WAKEUP);
	else
		bpf_ringbuf_submit(event, BPF_RB_NO_WAKEUP);
	cursor->rest.address += length;
	cursor->rest.length -= length;
	return !cursor->rest.length;
}

static __noinline void capture(struct task_state *state, enum kind kind, struct range *range)
{
	struct cursor cursor = { *range, kind };

	if (!range->length || range->address < PAGE_SIZE)
		return;
	state->capturing = true;
	bpf_loop(MAX_CAPTURE / CHUNK_SIZE, capture_chunk, &cursor, 0);
	state->capturing = false;
}

static void capture_pending(struct task_state *state)
{
	capture(state, state->pending_kind, &state->pending);
	state->pending.length = 0;
}

static struct task_state *current_state(void)
{
	return bpf_task_storage_get(&tasks, bpf_get_current_task_btf(), NULL, 0);
}

static struct task_state *ioctl_in_progress(void)
{
	struct task_state *state = current_state();

	return state && state->file && state->operation == OPERATION_IOCTL ? state : NULL;
}

static void remember(__u64 file)
{
	__u32 reported = 0;

	if (!bpf_map_lookup_elem(&files, &file) &&
	    bpf_map_update_elem(&files, &file, &reported, BPF_ANY))
		count_loss();
}

/* Returns the address of the struct file for fd, or 0 if that file is not to be traced. */
static __u64 traced_file(struct task_struct *task, unsigned int fd)
{
	struct fdtable *table = BPF_CORE_READ(task, files, fdt);
	struct inode *inode;
	__u64 file = 0;

	if (fd >= BPF_CORE_READ(table, max_fds))
		return 0;
	bpf_probe_read_kernel(&file, sizeof(file), BPF_CORE_READ(table, fd) + fd);
	if (!file || bpf_map_lookup_elem(&files, &file))
		return file;
	inode = BPF_CORE_READ((struct file *)file, f_inode);
	if ((BPF_CORE_READ(inode, i_mode) & S_IFMT) != S_IFCHR)
		return 0;
	remember(file);
	emit(KIND_NODE, file, BPF_CORE_READ(inode, i_rdev), 0);
	return file;
}

static int operation_of(long number, bool compat)
{
	if (compat)
		return number == 54 ? OPERATION_IOCTL : -1;
	switch (number) {
	case 16:
		return OPERATION_IOCTL;
	case 9:
		return OPERATION_MMAP;
	case 0: case 17: case 19: case 295: case 327: /* read, pread64, readv, preadv, preadv2 */
		return OPERATION_READ;
	case 1: case 18: case 20: case 296: case 328: /* write, pwrite64, writev, pwritev, pwritev2 */
		return OPERATION_WRITE;
	}
	return -1;
}

SEC("tp_btf/sys_enter")
int on_enter(__u64 *args)
{
	struct task_struct *task = bpf_get_current_task_btf();
	struct task_state *state = current_state();
	struct pt_regs *regs = (void *)args[0];
	__u64 fd, cmd, arg;
	int operation;
	bool compat;

	if (!state)
		return 0;
	compat = task->thread_info.status & TS_COMPAT;
	operation = operation_of(args[1], compat);
	if (operation < 0)
		return 0;
	if (compat) {
		fd = BPF_CORE_READ(regs, bx);
		cmd = (__u32)BPF_CORE_READ(regs, cx);
		arg = (__u32)BPF_CORE_READ(regs, dx);
	} else {
		fd = operation == OPERATION_MMAP ? BPF_CORE_READ(regs, r8) : BPF_CORE_READ(regs, di);
		cmd = (__u32)BPF_CORE_READ(regs, si);
		arg = BPF_CORE_READ(regs, dx);
	}
	state->operation = operation;
	state->file = traced_file(task, fd);
	if (!state->file || operation != OPERATION_IOCTL)
		return 0;

	state->before_lookup = true;
	state->argument = (struct range){ arg, _IOC_SIZE(cmd) ?: DEFAULT_WINDOW };
	emit(KIND_ENTER, state->file, cmd | (__u64)compat << 32, arg);
	capture(state, KIND_BYTES_BEFORE, &state->argument);
	return 0;
}

SEC("tp_btf/sys_exit")
int on_exit(__u64 *args)
{
	struct task_state *state = current_state();
	__u64 result = args[1], file;
	__u32 *reported;

	if (!state || !state->file)
		return 0;
	file = state->file;
	state->file = 0;
	if (state->operation == OPERATION_IOCTL) {
		capture_pending(state);
		capture(state, KIND_BYTES_AFTER, &state->argument);
		emit(KIND_EXIT, result, 0, 0);
		return 0;
	}
	reported = bpf_map_lookup_elem(&files, &file);
	if (reported && result < (__u64)-MAX_ERRNO && !(*reported & 1 << state->operation)) {
		*reported |= 1 << state->operation;
		emit(KIND_USE, file, state->operation, 0);
	}
	return 0;
}

SEC("tp_btf/sched_process_fork")
int on_fork(__u64 *args)
{
	if (current_state() &&
	    !bpf_task_storage_get(&tasks, (void *)args[1], NULL, BPF_LOCAL_STORAGE_GET_F_CREATE))
		count_loss();
	return 0;
}

/* A page fault reveals an access that has no probe, if it is the first access to that page. */
SEC("tp_btf/page_fault_kernel")
int on_fault(__u64 *args)
{
	struct task_state *state = ioctl_in_progress();

	if (state && !state->capturing && args[0] < USER_END)
		emit(KIND_FAULT, args[0], !!(args[2] & X86_PF_WRITE), 0);
	return 0;
}

struct segments {
	const struct iovec *iov;
	__u64 skip, left;
	enum kind kind;
};

static long report_segment(__u32 index, struct segments *segments)
{
	const struct iovec *iov = segments->iov + index;
	__u64 length = BPF_CORE_READ(iov, iov_len) - segments->skip;

	if (length > segments->left)
		length = segments->left;
	emit(segments->kind, (__u64)BPF_CORE_READ(iov, iov_base) + segments->skip, length, 0);
	segments->skip = 0;
	segments->left -= length;
	return !segments->left;
}

static __noinline void report_iter(enum kind kind, struct iov_iter *iter, __u64 length)
{
	__u64 count = BPF_CORE_READ(iter, count), nr_segs = BPF_CORE_READ(iter, nr_segs);
	__u8 type = BPF_CORE_READ(iter, iter_type);
	struct segments segments = {
		.iov = BPF_CORE_READ(iter, __iov),
		.skip = BPF_CORE_READ(iter, iov_offset),
		.left = length < count ? length : count,
		.kind = kind,
	};

	if (type == bpf_core_enum_value(enum iter_type, ITER_UBUF))
		emit(kind, (__u64)BPF_CORE_READ(iter, ubuf) + segments.skip, segments.left, 0);
	else if (type == bpf_core_enum_value(enum iter_type, ITER_IOVEC))
		bpf_loop(nr_segs < MAX_SEGMENTS ? nr_segs : MAX_SEGMENTS, report_segment,
			 &segments, 0);
}

static __noinline void report(struct task_state *state, enum kind kind, __u64 address, __u64 length)
{
	emit(kind, address, length, 0);
	state->pending = (struct range){ address, length };
	state->pending_kind = kind == KIND_WRITE ? KIND_BYTES_AFTER : KIND_BYTES_BEFORE;
}

/*
 * Handles probes on both function entries and call instructions: the argument registers are the
 * same at either.
 */
static __always_inline int on_site(struct pt_regs *regs)
{
	__u64 ip = regs->ip, ax = regs->ax, di = regs->di, si = regs->si, dx = regs->dx;
	__u64 cx = regs->cx;
	struct site *site = bpf_map_lookup_elem(&sites, &ip);
	struct task_state *state;

	if (!site)
		return 0;
	/*
	 * Any task may drop the last reference to a file, so do not check that this one is traced.
	 */
	if (site->convention == CLOSE) {
		if (!bpf_map_delete_elem(&files, &di))
			emit(KIND_CLOSE, di, 0, 0);
		return 0;
	}
	state = ioctl_in_progress();
	if (!state)
		return 0;
	capture_pending(state);

	switch (site->convention) {
	case COPY_FROM:
		report(state, KIND_READ, si, dx);
		break;
	case COPY_TO:
		report(state, KIND_WRITE, di, dx);
		break;
	case GET_USER:
		report(state, KIND_READ, ax, site->width);
		break;
	case PUT_USER:
		report(state, KIND_WRITE, cx, site->width);
		break;
	case SCAN:
		report(state, KIND_READ, di, si);
		break;
	case STRING_COPY:
		report(state, KIND_STRING, si, dx);
		break;
	case STRING_SCAN:
		report(state, KIND_STRING, di, si);
		break;
	case IOVECS:
		report(state, KIND_READ, si, (__u32)dx * sizeof(struct iovec));
		break;
	case FROM_ITER:
	case TO_ITER:
		report_iter(site->convention == TO_ITER ? KIND_WRITE : KIND_READ, (void *)dx, si);
		break;
	case PAGE_FROM_ITER:
	case PAGE_TO_ITER:
		report_iter(site->convention == PAGE_TO_ITER ? KIND_WRITE : KIND_READ, (void *)cx,
			    dx);
		break;
	case PIN:
		emit(KIND_PIN, di, (__u32)si * PAGE_SIZE, dx & FOLL_WRITE);
		break;
	case PIN_UNLOCKED:
		emit(KIND_PIN, di, (__u32)si * PAGE_SIZE, cx & FOLL_WRITE);
		break;
	case TAKE:
		if (!state->before_lookup)
			emit(KIND_TAKE, (__u32)di, 0, 0);
		state->before_lookup = false;
		break;
	case MAKE:
		remember(si);
		emit(KIND_MAKE, (__u32)di, si, 0);
		break;
	}
	return 0;
}

SEC("kprobe")
int on_kprobe(struct pt_regs *regs)
{
	return on_site(regs);
}

/* A perf event's context begins with a struct pt_regs. */
SEC("perf_event")
int on_breakpoint(struct pt_regs *regs)
{
	return on_site(regs);
}
