// SPDX-License-Identifier: GPL-2.0
/* /dev/devfile-linkN, through which the engine uses the link. */
#include <linux/idr.h>
#include <linux/module.h>

#include "link.h"

static DEFINE_IDA(link_indices);

static void link_set_mapping(struct link_device *link, struct address_space *mapping)
{
	guard(rwsem_write)(&link->map_lock);
	link->mapping = mapping;
}

/* The link is alive here, since misc_open() holds the lock that misc_deregister() needs. */
static int link_open(struct inode *inode, struct file *file)
{
	struct link_device *link = container_of(file->private_data, struct link_device, misc);
	struct link_session *session = link_session_open(link);

	if (IS_ERR(session))
		return PTR_ERR(session);
	kref_get(&link->kref);
	link_set_mapping(link, file->f_mapping);
	file->private_data = session;
	return stream_open(inode, file);
}

static int link_release(struct inode *inode, struct file *file)
{
	struct link_session *session = file->private_data;
	struct link_device *link = session->link;

	link_set_mapping(link, NULL);
	link_session_close(session);
	link_device_put(link);
	return 0;
}

static long link_ioctl(struct file *file, unsigned int cmd, unsigned long arg)
{
	struct link_session *session = file->private_data;

	switch (cmd) {
	case VIRTIO_DEVFILE_LINK_IOC_START:
		return link_session_start(session);
	case VIRTIO_DEVFILE_LINK_IOC_DOORBELL:
		return link_doorbell_open(session->link, arg);
	case VIRTIO_DEVFILE_LINK_IOC_HOLD:
		return link_hold(&session->holds, (void __user *)arg);
	case VIRTIO_DEVFILE_LINK_IOC_DROP:
		return link_drop(&session->holds, arg);
	case VIRTIO_DEVFILE_LINK_IOC_CALL:
		return link_hypercall(session, (void __user *)arg);
	default:
		return -ENOTTY;
	}
}

static __poll_t link_poll(struct file *file, poll_table *table)
{
	struct link_session *session = file->private_data;

	poll_wait(file, &session->link->wait, table);
	return link_session_is_over(session) ? EPOLLHUP : 0;
}

static vm_fault_t link_vm_fault(struct vm_fault *vmf)
{
	struct link_device *link = vmf->vma->vm_private_data;

	guard(rwsem_read)(&link->map_lock);
	if (link->revoked)
		return VM_FAULT_SIGBUS;
	return link_arena_fault(&link->arena, vmf);
}

static const struct vm_operations_struct link_vm_ops = {
	.fault = link_vm_fault,
};

static int link_mmap(struct file *file, struct vm_area_struct *vma)
{
	struct link_session *session = file->private_data;
	unsigned long nr_pages = PHYS_PFN(link_session_arena_size(session));

	if (!(vma->vm_flags & VM_MAYSHARE) || vma->vm_pgoff > nr_pages ||
	    vma_pages(vma) > nr_pages - vma->vm_pgoff)
		return -EINVAL;
	vm_flags_set(vma, VM_IO | VM_PFNMAP | VM_DONTEXPAND | VM_DONTDUMP);
	vma->vm_private_data = session->link;
	vma->vm_ops = &link_vm_ops;
	return 0;
}

/*
 * Unmaps the arena permanently. Its pages will be the next binding's arena or someone else's
 * memory, and this engine must not reach them.
 */
void link_node_revoke(struct link_device *link)
{
	guard(rwsem_write)(&link->map_lock);
	link->revoked = true;
	if (link->mapping)
		unmap_mapping_range(link->mapping, 0, 0, true);
}

static const struct file_operations link_fops = {
	.owner = THIS_MODULE,
	.open = link_open,
	.release = link_release,
	.unlocked_ioctl = link_ioctl,
	.compat_ioctl = compat_ptr_ioctl,
	.poll = link_poll,
	.mmap = link_mmap,
};

int link_node_add(struct link_device *link)
{
	int err;

	/* Take the lowest free number, so that the node gets the same name in the next epoch. */
	link->index = ida_alloc(&link_indices, GFP_KERNEL);
	if (link->index < 0)
		return link->index;
	snprintf(link->name, sizeof(link->name), "devfile-link%d", link->index);
	link->misc.minor = MISC_DYNAMIC_MINOR;
	link->misc.name = link->name;
	link->misc.fops = &link_fops;
	link->misc.parent = &link->epoch.vdev->dev;
	err = misc_register(&link->misc);
	if (err)
		ida_free(&link_indices, link->index);
	return err;
}

void link_node_remove(struct link_device *link)
{
	misc_deregister(&link->misc);
	ida_free(&link_indices, link->index);
}
