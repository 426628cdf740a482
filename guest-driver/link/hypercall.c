// SPDX-License-Identifier: GPL-2.0
/* Makes the KVM extension's hypercall on behalf of the engine, since user mode cannot. */
#include <linux/kvm_para.h>
#include <linux/mm.h>
#include <linux/slab.h>

#include "link.h"

/* These must match kvm-patches/, whose headers the driver VM's kernel does not have. */
#define LINK_HYPERCALL		19531
#define LINK_CALL_PAGES		(VIRTIO_DEVFILE_LINK_MAX_CALL_LEN / PAGE_SIZE + 1)

struct link_kvm_call {
	u32 port;
	u8 op;
	u8 flags;
	u16 channel;
	u32 poll_ns;
	u32 offset;
	u32 len;
	u32 used;
	u64 grant;
	u32 readable;
	u32 writable;
	u64 pages[LINK_CALL_PAGES];
};

static long link_call_kvm(struct link_device *link, struct virtio_devfile_link_call *args,
			  struct page **pages, int nr_pages)
{
	/* Not on the stack, which is not physically contiguous. */
	struct link_kvm_call *call = kmalloc(sizeof(*call), GFP_KERNEL);
	long result;

	if (!call)
		return -ENOMEM;
	*call = (struct link_kvm_call) {
		.port = link->kvm_port,
		.op = args->op,
		.flags = args->flags,
		.channel = args->channel,
		.poll_ns = args->poll_ns,
		.offset = args->offset,
		.len = args->len,
		.used = args->used,
		.grant = args->grant,
	};
	for (int i = 0; i < nr_pages; i++)
		call->pages[i] = page_to_phys(pages[i]);
	call->pages[0] += offset_in_page(args->address);

	/*
	 * Pass 0 as the second argument. With Hyper-V features on, KVM reads it as a Hyper-V
	 * call's number.
	 */
	result = kvm_hypercall2(LINK_HYPERCALL, virt_to_phys(call), 0);
	args->grant = call->grant;
	args->readable = call->readable;
	args->writable = call->writable;
	kfree(call);
	return result == -KVM_ENOSYS ? -ENODEV : result;
}

long link_hypercall(struct link_session *session, struct virtio_devfile_link_call __user *user)
{
	struct virtio_devfile_link_call args;
	struct page *pages[LINK_CALL_PAGES];
	int nr_pages = 0, pinned = 0;
	bool to_caller;
	long result;

	if (copy_from_user(&args, user, sizeof(args)))
		return -EFAULT;
	if (args.len > VIRTIO_DEVFILE_LINK_MAX_CALL_LEN || args.reserved)
		return -EINVAL;
	if (!session->link->kvm_port || link_session_is_over(session))
		return -ENODEV;

	to_caller = args.op == VIRTIO_DEVFILE_LINK_CALL_TAKE ||
		    args.op == VIRTIO_DEVFILE_LINK_CALL_READ;
	if (args.len) {
		nr_pages = PFN_UP(offset_in_page(args.address) + args.len);
		pinned = pin_user_pages_fast(args.address & PAGE_MASK, nr_pages,
					     to_caller ? FOLL_WRITE : 0, pages);
		if (pinned < 0)
			return pinned;
	}
	result = pinned == nr_pages ? link_call_kvm(session->link, &args, pages, pinned) : -EFAULT;
	unpin_user_pages_dirty_lock(pages, pinned, to_caller);

	if (result > 0 && copy_to_user(user, &args, sizeof(args)))
		return -EFAULT;
	return result;
}
