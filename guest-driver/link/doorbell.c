// SPDX-License-Identifier: GPL-2.0
/* Doorbells: descriptors that work like an eventfd shared with the relay. */
#include <linux/anon_inodes.h>
#include <linux/module.h>
#include <linux/nospec.h>
#include <linux/scatterlist.h>

#include "link.h"

/* One buffer would be enough: a relay that finds none knows that a wake-up is already pending. */
#define LINK_DOORBELL_BUFFERS	4

static void link_doorbell_post(struct link_doorbell *doorbell, unsigned int count)
{
	struct scatterlist sg;

	sg_init_one(&sg, &doorbell->buffer, sizeof(doorbell->buffer));
	/* Do not kick, since a kick on this queue rings the relay's side of the doorbell. */
	while (count--)
		virtqueue_add_inbuf(doorbell->vq, &sg, 1, doorbell, GFP_ATOMIC);
}

void link_doorbell_fill(struct link_doorbell *doorbell)
{
	link_doorbell_post(doorbell, min_t(u32, doorbell->vq->num_free, LINK_DOORBELL_BUFFERS));
}

void link_doorbell_interrupt(struct virtqueue *vq)
{
	struct link_device *link = vq->vdev->priv;
	struct link_doorbell *doorbell;
	unsigned int len, rings = 0;

	doorbell = &link->doorbells[vq->index - VIRTIO_DEVFILE_LINK_QUEUE_DOORBELL];
	while (virtqueue_get_buf(vq, &len))
		rings++;
	link_doorbell_post(doorbell, rings);
	/* The relay must see the buffers before the engine looks at the arena. */
	virtio_mb(true);
	atomic64_add(rings, &doorbell->rings);
	wake_up_poll(&doorbell->wait, EPOLLIN | EPOLLRDNORM);
}

/* KVM's channels replace the arena's event and request rings, and so use those rings' doorbells. */
static struct link_doorbell *link_channel_doorbell(struct virtqueue *vq)
{
	struct link_device *link = vq->vdev->priv;

	return &link->doorbells[VIRTIO_DEVFILE_QUEUE_EVENT + vq->index -
				VIRTIO_DEVFILE_LINK_QUEUE_CHANNEL];
}

/*
 * KVM raises a channel's interrupt without touching its ring, but the virtio core delivers an
 * interrupt only if the ring has a used buffer. So the relay marks this buffer as used, and the
 * driver never takes it back. A borrowed disk has no channels, and there the relay returns the
 * buffer to end the epoch.
 */
void link_channel_fill(struct virtqueue *vq)
{
	struct link_doorbell *doorbell = link_channel_doorbell(vq);
	struct scatterlist sg;

	sg_init_one(&sg, &doorbell->buffer, sizeof(doorbell->buffer));
	virtqueue_add_inbuf(vq, &sg, 1, doorbell, GFP_KERNEL);
}

void link_channel_interrupt(struct virtqueue *vq)
{
	struct link_doorbell *doorbell = link_channel_doorbell(vq);

	if (devfile_is_borrowed(vq->vdev))
		devfile_epoch_end(&doorbell->link->epoch);
	atomic64_inc(&doorbell->rings);
	wake_up_poll(&doorbell->wait, EPOLLIN | EPOLLRDNORM);
}

static ssize_t link_doorbell_write(struct file *file, const char __user *buf, size_t len,
				   loff_t *pos)
{
	struct link_doorbell *doorbell = file->private_data;

	if (len != sizeof(u64))
		return -EINVAL;
	guard(rcu)();
	if (READ_ONCE(doorbell->link->closed))
		return -ENODEV;
	/*
	 * Kick unconditionally: the new data is in the arena, so this ring's suppression flags do
	 * not apply.
	 */
	virtqueue_notify(doorbell->vq);
	return len;
}

static ssize_t link_doorbell_read(struct file *file, char __user *buf, size_t len, loff_t *pos)
{
	struct link_doorbell *doorbell = file->private_data;
	u64 rings;

	if (len < sizeof(rings))
		return -EINVAL;
	while (!(rings = atomic64_xchg(&doorbell->rings, 0))) {
		if (READ_ONCE(doorbell->link->closed))
			return -ENODEV;
		if (file->f_flags & O_NONBLOCK)
			return -EAGAIN;
		if (wait_event_interruptible(doorbell->wait, atomic64_read(&doorbell->rings) ||
					     READ_ONCE(doorbell->link->closed)))
			return -ERESTARTSYS;
	}
	return copy_to_user(buf, &rings, sizeof(rings)) ? -EFAULT : sizeof(rings);
}

static __poll_t link_doorbell_poll(struct file *file, poll_table *table)
{
	struct link_doorbell *doorbell = file->private_data;
	__poll_t ready = EPOLLOUT | EPOLLWRNORM;

	poll_wait(file, &doorbell->wait, table);
	/*
	 * Join the wait queue before reading the state. Pairs with the wait queue's lock in the
	 * waker.
	 */
	smp_mb();
	if (atomic64_read(&doorbell->rings))
		ready |= EPOLLIN | EPOLLRDNORM;
	if (READ_ONCE(doorbell->link->closed))
		ready |= EPOLLHUP;
	return ready;
}

static int link_doorbell_release(struct inode *inode, struct file *file)
{
	struct link_doorbell *doorbell = file->private_data;

	link_device_put(doorbell->link);
	return 0;
}

static const struct file_operations link_doorbell_fops = {
	.owner = THIS_MODULE,
	.read = link_doorbell_read,
	.write = link_doorbell_write,
	.poll = link_doorbell_poll,
	.release = link_doorbell_release,
};

int link_doorbell_open(struct link_device *link, unsigned long index)
{
	int fd;

	if (index >= VIRTIO_DEVFILE_LINK_DOORBELLS)
		return -EINVAL;
	index = array_index_nospec(index, VIRTIO_DEVFILE_LINK_DOORBELLS);
	kref_get(&link->kref);
	fd = anon_inode_getfd("[devfile-doorbell]", &link_doorbell_fops, &link->doorbells[index],
			      O_RDWR | O_CLOEXEC);
	if (fd < 0)
		link_device_put(link);
	return fd;
}
