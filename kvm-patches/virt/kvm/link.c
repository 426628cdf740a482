// SPDX-License-Identifier: GPL-2.0-only
/*
 * Links between VMs: creating and destroying ports and links.
 *
 * Neither a port nor a link holds a reference to a VM.  Instead, a VM revokes
 * its ports before it is destroyed, which waits for any operation in progress
 * on their links.
 */
#include <linux/anon_inodes.h>
#include <linux/file.h>

#include "link.h"

/*
 * Protects the association of ports with VMs and links.  A link's own lock is
 * held across page faults, which userspace can stall, so it must never be taken
 * while kvm_link_lock is held.
 */
static DEFINE_MUTEX(kvm_link_lock);
static DEFINE_IDA(kvm_link_owners);

static void kvm_link_free(struct kref *kref)
{
	struct kvm_link *link = container_of(kref, struct kvm_link, kref);

	ida_free(&kvm_link_owners, link->owner);
	kfree(link);
}

void kvm_link_put(struct kvm_link *link)
{
	kref_put(&link->kref, kvm_link_free);
}

/*
 * On return neither VM can reach the other, and the link holds no page of
 * either.
 */
static void kvm_link_disconnect(struct kvm_link *link)
{
	guard(mutex)(&link->lock);
	if (!link->server)
		return;

	xa_erase(&link->server->links, link->id);
	kvm_link_end_queues(link);
	kvm_link_end_grants(link);
	kvm_link_end_maps(link);
	link->client = NULL;
	/*
	 * Must come last, as it makes the ports available for a new link.
	 * Pairs with kvm_link_port_is_busy().
	 */
	smp_store_release(&link->server, NULL);
}

static void kvm_link_disconnect_and_put(struct kvm_link *link)
{
	if (link) {
		kvm_link_disconnect(link);
		kvm_link_put(link);
	}
}

static int kvm_link_release(struct inode *inode, struct file *file)
{
	kvm_link_disconnect_and_put(file->private_data);
	return 0;
}

static int kvm_link_get_stats(struct kvm_link *link, struct kvm_link_stats __user *argp)
{
	struct kvm_link_stats stats;
	unsigned int i;

	scoped_guard(mutex, &link->lock) {
		if (!link->server)
			return -ENODEV;
		scoped_guard(spinlock_irq, &link->irq_lock)
			stats = link->stats;
		for (i = 0; i < link->nr_queues; i++)
			stats.broken_queues += link->queues[i].broken;
	}
	return copy_to_user(argp, &stats, sizeof(stats)) ? -EFAULT : 0;
}

static long kvm_link_ioctl(struct file *file, unsigned int ioctl, unsigned long arg)
{
	struct kvm_link *link = file->private_data;
	void __user *argp = (void __user *)arg;
	union {
		struct kvm_link_queue_args queue;
		struct kvm_link_irq_args irq;
		struct kvm_link_map_args map;
	} u;

	if (ioctl == KVM_LINK_GET_STATS)
		return kvm_link_get_stats(link, argp);
	if (_IOC_SIZE(ioctl) > sizeof(u))
		return -ENOTTY;
	if (_IOC_DIR(ioctl) & _IOC_WRITE && copy_from_user(&u, argp, _IOC_SIZE(ioctl)))
		return -EFAULT;

	if (ioctl == KVM_LINK_MAP)
		return kvm_link_map(link, &u.map);
	if (ioctl == KVM_LINK_REVOKE) {
		kvm_link_disconnect(link);
		return 0;
	}

	guard(mutex)(&link->lock);
	if (!link->server)
		return -ENODEV;

	switch (ioctl) {
	case KVM_LINK_START_QUEUE:
		return kvm_link_start_queue(link, &u.queue);
	case KVM_LINK_STOP_QUEUE:
		return kvm_link_stop_queue(link, arg);
	case KVM_LINK_SET_IRQ:
		return kvm_link_set_irq(link, &u.irq);
	default:
		return -ENOTTY;
	}
}

static const struct file_operations kvm_link_fops = {
	.owner		= THIS_MODULE,
	.release	= kvm_link_release,
	.unlocked_ioctl	= kvm_link_ioctl,
};

static bool kvm_link_port_is_busy(struct kvm_link_port *port)
{
	/* Pairs with kvm_link_disconnect(). */
	return port->link && smp_load_acquire(&port->link->server);
}

static void kvm_link_port_join(struct kvm_link_port *port, struct kvm_link *link)
{
	if (port->link)
		kvm_link_put(port->link);
	kref_get(&link->kref);
	port->link = link;
}

static int kvm_link_join(struct kvm_link *link, struct kvm_link_port *server,
			 struct kvm_link_port *client)
{
	int r;

	guard(mutex)(&kvm_link_lock);
	if (!server->kvm || !client->kvm)
		return -ENODEV;
	if (!server->server || client->server || server->kvm == client->kvm)
		return -EINVAL;
	if (kvm_link_port_is_busy(server) || kvm_link_port_is_busy(client))
		return -EBUSY;

	link->server = server->kvm;
	link->client = client->kvm;
	r = xa_insert(&server->kvm->links, link->id, link, GFP_KERNEL_ACCOUNT);
	if (r) {
		link->server = NULL;
		return r;
	}
	kvm_link_port_join(server, link);
	kvm_link_port_join(client, link);
	return 0;
}

static int kvm_link_connect(struct kvm_link_port *server, struct kvm_link_port *client)
{
	struct kvm_link *link = kzalloc(sizeof(*link), GFP_KERNEL_ACCOUNT);
	int r = link ? ida_alloc(&kvm_link_owners, GFP_KERNEL_ACCOUNT) : -ENOMEM;

	if (r < 0) {
		kfree(link);
		return r;
	}
	link->owner = r;
	link->id = server->id;
	link->max_pinned = server->max_pinned;
	link->log_dirty = client->log_dirty;
	kref_init(&link->kref);
	mutex_init(&link->lock);
	xa_init_flags(&link->grants, XA_FLAGS_ALLOC | XA_FLAGS_ACCOUNT);
	INIT_LIST_HEAD(&link->maps);
	kvm_link_init_queues(link);

	r = kvm_link_join(link, server, client) ?:
	    anon_inode_getfd("kvm-link", &kvm_link_fops, link, O_RDWR | O_CLOEXEC);
	if (r < 0)
		kvm_link_disconnect_and_put(link);
	return r;
}

/*
 * Returns the port's link, if any, with a reference.  The caller must
 * disconnect the link after dropping kvm_link_lock.
 */
static struct kvm_link *kvm_link_port_close(struct kvm_link_port *port)
{
	lockdep_assert_held(&kvm_link_lock);

	port->kvm = NULL;
	if (port->link)
		kref_get(&port->link->kref);
	return port->link;
}

/*
 * The port stays in its VM's list, so that kvm_link_destroy_vm() also waits
 * until the link is disconnected.
 */
static void kvm_link_port_revoke(struct kvm_link_port *port)
{
	struct kvm_link *link;

	scoped_guard(mutex, &kvm_link_lock)
		link = kvm_link_port_close(port);
	kvm_link_disconnect_and_put(link);
}

static int kvm_link_port_release(struct inode *inode, struct file *file)
{
	struct kvm_link_port *port = file->private_data;

	kvm_link_port_revoke(port);
	scoped_guard(mutex, &kvm_link_lock)
		list_del(&port->node);
	if (port->link)
		kvm_link_put(port->link);
	kfree(port);
	return 0;
}

static long kvm_link_port_ioctl(struct file *file, unsigned int ioctl, unsigned long arg)
{
	struct kvm_link_port *port = file->private_data;

	switch (ioctl) {
	case KVM_LINK_REVOKE:
		kvm_link_port_revoke(port);
		return 0;
	case KVM_LINK_CONNECT: {
		CLASS(fd, client)(arg);

		if (fd_empty(client) || fd_file(client)->f_op != file->f_op)
			return -EBADF;
		return kvm_link_connect(port, fd_file(client)->private_data);
	}
	default:
		return -ENOTTY;
	}
}

static const struct file_operations kvm_link_port_fops = {
	.owner		= THIS_MODULE,
	.release	= kvm_link_port_release,
	.unlocked_ioctl	= kvm_link_port_ioctl,
};

int kvm_link_create_port(struct kvm *kvm, struct kvm_link_port_args __user *argp)
{
	struct kvm_link_port_args args;
	struct kvm_link_port *port;
	int fd;

	if (copy_from_user(&args, argp, sizeof(args)))
		return -EFAULT;
	if (args.flags & ~(KVM_LINK_PORT_SERVER | KVM_LINK_PORT_LOG_DIRTY) ||
	    kvm_arch_has_private_mem(kvm))
		return -EINVAL;
	/* A dirty ring belongs to a vCPU, and no vCPU of the client makes the writes. */
	if (args.flags & KVM_LINK_PORT_LOG_DIRTY && kvm->dirty_ring_size)
		return -EOPNOTSUPP;

	port = kzalloc(sizeof(*port), GFP_KERNEL_ACCOUNT);
	if (!port)
		return -ENOMEM;
	port->kvm = kvm;
	port->server = args.flags & KVM_LINK_PORT_SERVER;
	port->log_dirty = args.flags & KVM_LINK_PORT_LOG_DIRTY;
	port->id = args.id;
	if (port->server)
		port->max_pinned = capable(CAP_IPC_LOCK) ? ULONG_MAX :
				   rlimit(RLIMIT_MEMLOCK) >> PAGE_SHIFT;

	guard(mutex)(&kvm_link_lock);
	fd = anon_inode_getfd("kvm-link-port", &kvm_link_port_fops, port, O_RDWR | O_CLOEXEC);
	if (fd < 0)
		kfree(port);
	else
		list_add(&port->node, &kvm->link_ports);
	return fd;
}

/* The caller has checked that the hypercall comes from the guest's kernel. */
long kvm_link_hypercall(struct kvm_vcpu *vcpu, gpa_t gpa)
{
	struct kvm *kvm = vcpu->kvm;
	struct kvm_link_call call;
	struct kvm_link *link;
	long r;

	/*
	 * One copy could dirty more pages than a dirty ring keeps in reserve.
	 */
	if (kvm->dirty_ring_size)
		return -EOPNOTSUPP;
	if (kvm_read_guest(kvm, gpa, &call, sizeof(call)))
		return -EFAULT;

	xa_lock(&kvm->links);
	link = xa_load(&kvm->links, call.port);
	if (link)
		kref_get(&link->kref);
	xa_unlock(&kvm->links);
	if (!link)
		return -ENODEV;

	r = kvm_link_call(link, vcpu, gpa, &call);
	kvm_link_put(link);
	return r;
}

void kvm_link_init_vm(struct kvm *kvm)
{
	INIT_LIST_HEAD(&kvm->link_ports);
	xa_init_flags(&kvm->links, XA_FLAGS_ACCOUNT);
}

void kvm_link_destroy_vm(struct kvm *kvm)
{
	struct kvm_link_port *port;
	struct kvm_link *link;

	for (;;) {
		scoped_guard(mutex, &kvm_link_lock) {
			port = list_first_entry_or_null(&kvm->link_ports, typeof(*port), node);
			if (!port)
				return;
			list_del_init(&port->node);
			link = kvm_link_port_close(port);
		}
		kvm_link_disconnect_and_put(link);
	}
}
