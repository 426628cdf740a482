/* SPDX-License-Identifier: GPL-2.0 */
/*
 * Differences between kernel versions. No other file may test the version. Kbuild includes this
 * header in every source file, and those are written for Linux 6.12.
 */
#ifndef _DEVFILE_COMPAT_H
#define _DEVFILE_COMPAT_H

#include <linux/version.h>

/* The protocol uses x86-64's errno values, poll masks and page size, and nothing converts them. */
#ifndef CONFIG_X86_64
#error "virtio-devfile needs x86-64"
#endif

#define devfile_linux		KERNEL_VERSION(LINUX_VERSION_MAJOR, LINUX_VERSION_PATCHLEVEL, 0)

/* Binary attributes in sysfs are const in kernels after 6.13. */
#if devfile_linux > KERNEL_VERSION(6, 13, 0)
#define AFTER_6_13(...)		__VA_ARGS__
#else
#define AFTER_6_13(...)
#endif

/*
 * TTY_DRIVER_NO_WORKQUEUE, given by value because #ifdef cannot test for an enum. Kernels that
 * lack the flag ignore its bit. Without the flag, 7.3 walks the ports of a driver that has none.
 */
#define DEVFILE_TTY_NO_PORTS	(devfile_linux > KERNEL_VERSION(6, 13, 0) ? BIT(8) : 0)

/* Since 6.14, block requests merge without a flag. */
#if devfile_linux >= KERNEL_VERSION(6, 14, 0)
#define DEVFILE_BLK_MQ_MERGE	0
#else
#define DEVFILE_BLK_MQ_MERGE	BLK_MQ_F_SHOULD_MERGE
#endif

#if devfile_linux >= KERNEL_VERSION(6, 15, 0)
#define devfile_rq_map_sg(rq, sg)	blk_rq_map_sg(rq, sg)
#else
#define devfile_rq_map_sg(rq, sg)	({ typeof(rq) __rq = (rq); blk_rq_map_sg(__rq->q, __rq, sg); })
#endif

#if devfile_linux >= KERNEL_VERSION(6, 18, 0)
#define kern_path_create		start_creating_path
#define done_path_create		end_creating_path
#endif

/*
 * Since 6.19, vfs_mknod() can break a delegation, and takes an argument for that. The macro must
 * follow the function's declaration.
 */
#if devfile_linux >= KERNEL_VERSION(6, 19, 0)
#include <linux/fs.h>
#define vfs_mknod(...)			vfs_mknod(__VA_ARGS__, NULL)
#endif

/* In recent kernels, a kernel thread has the system's root directory only if it asks for it. */
#include <linux/fs_struct.h>
#ifndef scoped_with_init_fs
#define scoped_with_init_fs()
#endif

/* The type of init_request()'s last parameter, which is signed in recent kernels. */
#define devfile_numa_node typeof(_Generic(((struct blk_mq_ops *)NULL)->init_request,	\
	int (*)(struct blk_mq_tag_set *, struct request *, unsigned int, int) : 0, default : 0U))

#if devfile_linux >= KERNEL_VERSION(6, 12, 0)

#include <linux/filelock.h>
#include <linux/hex.h>
#include <linux/unaligned.h>

/* Classes, buses and the devices that their callbacks get are const in 6.12, but not in 6.1. */
#define AFTER_6_1(...)			__VA_ARGS__
#define devfile_gpio_device(chip)	gpio_device_to_device((chip)->gpiodev)
#define devfile_sound_control(card)	((card)->ctl_dev)
#define devfile_lock_field(lock, name)	((lock)->c.flc_##name)

#define ONLY_6_1(...)
#define devfile_opened_disk		struct gendisk
#define devfile_gendisk(opened)		(opened)
/*
 * Closes the file synchronously. In a kernel thread, fput() would defer the close to a work item
 * that the whole system shares, which would then wait for the disk.
 */
#define devfile_open_and_close_disk(devt) do {						\
	struct file *__file = bdev_file_open_by_dev(devt, BLK_OPEN_READ, NULL, NULL);	\
											\
	if (!IS_ERR(__file))								\
		__fput_sync(__file);							\
} while (0)

#elif devfile_linux == KERNEL_VERSION(6, 1, 0)

/*
 * A stable update of 6.1 may add any of these names. To avoid a clash, each replacement is a
 * macro that is defined after the kernel's header has been included.
 */
#include <asm/unaligned.h>
#include <linux/anon_inodes.h>
#include <linux/blk-mq.h>
#include <linux/device.h>
#include <linux/file.h>
#include <linux/kthread.h>
#include <linux/maple_tree.h>
#include <linux/mm.h>
#include <linux/module.h>
#include <linux/sched/task.h>
#include <linux/slab.h>
#include <linux/uio.h>
#include <linux/virtio_config.h>
#include <linux/workqueue.h>
#include <sound/core.h>

#define AFTER_6_1(...)
#define devfile_sound_control(card)	(&(card)->ctl_dev)
#define devfile_lock_field(lock, name)	((lock)->fl_##name)

#ifndef __counted_by
#define __counted_by(...)
#endif

#define nop_mnt_idmap			init_user_ns
#define copy_splice_read		generic_file_splice_read
#define iter_iov(iter)			((iter)->iov)
#define vm_flags_set(vma, flags)	((vma)->vm_flags |= (flags))
#define vm_flags_clear(vma, flags)	((vma)->vm_flags &= ~(flags))
#define pin_user_pages(start, count, flags, pages) pin_user_pages(start, count, flags, pages, NULL)

#define devfile_strscpy(to, from, size, ...) ((strscpy)(to, from, size))
#define strscpy(to, ...)		devfile_strscpy(to, __VA_ARGS__, sizeof(to))

#define kvmemdup devfile_kvmemdup
static inline void *kvmemdup(const void *source, size_t len, gfp_t gfp)
{
	void *copy = kvmalloc(len, gfp);

	return copy ? memcpy(copy, source, len) : NULL;
}

#define kthread_stop_put devfile_kthread_stop_put
static inline void kthread_stop_put(struct task_struct *task)
{
	kthread_stop(task);
	put_task_struct(task);
}

/*
 * Disables a work item by leaving its pending bit set, so that queue_work() ignores it.
 * cancel_work_sync() would spin on that bit, so afterwards only this function may stop the work.
 */
static inline void devfile_disable_work(struct work_struct *work, struct delayed_work *delayed)
{
	if (!work->func)
		return;
	do {
		if (delayed)
			cancel_delayed_work_sync(delayed);
		else
			cancel_work_sync(work);
	} while (test_and_set_bit(WORK_STRUCT_PENDING_BIT, work_data_bits(work)));
	flush_work(work);
	work->func = NULL;
}

#define disable_work_sync(work)		devfile_disable_work(work, NULL)
#define disable_delayed_work_sync(delayed) devfile_disable_work(&(delayed)->work, delayed)

/*
 * In 6.1, mtree_alloc_range() has no user and does not work. This replacement takes the first gap
 * that fits.
 */
#define mtree_alloc_range devfile_mtree_alloc_range
static inline int mtree_alloc_range(struct maple_tree *tree, unsigned long *first, void *entry,
				    unsigned long size, unsigned long min, unsigned long max,
				    gfp_t gfp)
{
	while (min + size - 1 <= max) {
		bool taken;
		int err;

		/* If mt_find() finds an entry, it moves @min past that entry. */
		mtree_lock(tree);
		taken = mt_find(tree, &min, min + size - 1);
		mtree_unlock(tree);
		if (taken)
			continue;
		*first = min;
		err = mtree_insert_range(tree, min, min + size - 1, entry, gfp);
		if (err != -EEXIST)
			return err;
	}
	return -EBUSY;
}

#define virtqueue_info devfile_virtqueue_info
struct virtqueue_info {
	const char *name;
	vq_callback_t *callback;
};

static inline int devfile_find_vqs(struct virtio_device *vdev, unsigned int count,
				   struct virtqueue **vqs, const struct virtqueue_info *info,
				   struct irq_affinity *affinity)
{
	vq_callback_t **callbacks = kcalloc(count, sizeof(*callbacks), GFP_KERNEL);
	const char **names = kcalloc(count, sizeof(*names), GFP_KERNEL);
	int err = -ENOMEM;

	if (callbacks && names) {
		for (unsigned int i = 0; i < count; i++) {
			callbacks[i] = info[i].callback;
			names[i] = info[i].name;
		}
		err = virtio_find_vqs(vdev, count, vqs, callbacks, names, affinity);
	}
	kfree(names);
	kfree(callbacks);
	return err;
}

#define virtio_find_vqs devfile_find_vqs

/*
 * Supports only a non-empty iterator over user memory, and a page array that the caller provides.
 */
#define iov_iter_extract_pages devfile_iov_iter_extract_pages
static inline ssize_t iov_iter_extract_pages(struct iov_iter *iter, struct page ***pages,
					     size_t max_len, unsigned int max_pages,
					     unsigned int flags, size_t *offset)
{
	size_t len = min(max_len, iov_iter_count(iter));
	size_t skip = iter->iov_offset;
	unsigned long address;
	int pinned;

	if (iter_is_ubuf(iter)) {
		address = (unsigned long)iter->ubuf + skip;
	} else {
		const struct iovec *segment = iter->iov;

		for (; segment->iov_len == skip; segment++)
			skip = 0;
		address = (unsigned long)segment->iov_base + skip;
		len = min(len, segment->iov_len - skip);
	}
	*offset = offset_in_page(address);
	pinned = pin_user_pages_fast(address & PAGE_MASK,
				     min_t(size_t, PFN_UP(*offset + len), max_pages),
				     (iov_iter_rw(iter) == READ ? FOLL_WRITE : 0) |
				     (iter->nofault ? FOLL_NOFAULT : 0), *pages);
	if (pinned <= 0)
		return pinned;
	len = min(len, pinned * PAGE_SIZE - *offset);
	iov_iter_advance(iter, len);
	return len;
}

#define follow_pfnmap_args devfile_follow_pfnmap_args
struct follow_pfnmap_args {
	struct vm_area_struct *vma;
	unsigned long address;
	pte_t *entry;
	spinlock_t *lock;	/* the page table's lock */
	unsigned long pfn;
	pgprot_t pgprot;
	bool writable;
};

#define follow_pfnmap_start devfile_follow_pfnmap_start
static inline int follow_pfnmap_start(struct follow_pfnmap_args *args)
{
	int err = follow_pte(args->vma->vm_mm, args->address, &args->entry, &args->lock);
	pte_t pte;

	if (err)
		return err;
	pte = ptep_get(args->entry);
	args->pfn = pte_pfn(pte);
	args->pgprot = pte_pgprot(pte);
	args->writable = pte_write(pte);
	return 0;
}

#define follow_pfnmap_end(args)		pte_unmap_unlock((args)->entry, (args)->lock)

#define anon_inode_create_getfile devfile_anon_inode_create_getfile
static inline struct file *anon_inode_create_getfile(const char *name,
						     const struct file_operations *fops, void *data,
						     int flags, const struct inode *context)
{
	static const struct file_operations no_fops = { .owner = THIS_MODULE };
	/*
	 * Open a throwaway file, which is the only way to find the mount of anonymous inodes.
	 * That mount is never unmounted.
	 */
	struct file *file = anon_inode_getfile(name, &no_fops, NULL, 0);
	struct vfsmount *mount;
	struct inode *inode;

	if (IS_ERR(file))
		return file;
	mount = file->f_path.mnt;
	fput(file);

	inode = alloc_anon_inode(mount->mnt_sb);
	if (IS_ERR(inode))
		return ERR_CAST(inode);
	file = alloc_file_pseudo(inode, mount, name, flags & (O_ACCMODE | O_NONBLOCK), fops);
	if (IS_ERR(file)) {
		iput(inode);
		return file;
	}
	__module_get(fops->owner);
	file->private_data = data;
	return file;
}

static inline void devfile_sound_device_free(struct device *dev)
{
	kfree(dev);
}

#define snd_device_alloc devfile_snd_device_alloc
static inline int snd_device_alloc(struct device **dev, struct snd_card *card)
{
	*dev = kzalloc(sizeof(**dev), GFP_KERNEL);
	if (!*dev)
		return -ENOMEM;
	snd_device_initialize(*dev, card);
	(*dev)->release = devfile_sound_device_free;
	return 0;
}

/*
 * struct gpio_device is private to gpiolib. Its struct device lies so near its start that no
 * other struct device fits before it, so the address identifies it.
 */
static inline int devfile_is_gpio_device(struct device *dev, void *gpiodev)
{
	return (unsigned long)dev - (unsigned long)gpiodev < sizeof(*dev);
}

static inline struct device *devfile_find_gpio_device(struct device *parent, void *gpiodev)
{
	struct device *dev = device_find_child(parent, gpiodev, devfile_is_gpio_device);

	/* The chip keeps the device alive. */
	put_device(dev);
	return dev;
}

#define devfile_gpio_device(chip)	devfile_find_gpio_device((chip)->parent, (chip)->gpiodev)

#ifdef CONFIG_BLOCK

#define ONLY_6_1(...)			__VA_ARGS__
#define devfile_opened_disk		struct block_device
#define devfile_gendisk(opened)		((opened)->bd_disk)
#define blk_mode_t			fmode_t
#define BLK_OPEN_WRITE			FMODE_WRITE
#define BLK_FEAT_WRITE_CACHE		BIT(0)
#define BLK_FEAT_FUA			BIT(1)
#define BLK_FEAT_ROTATIONAL		BIT(2)

static inline void devfile_open_and_close_disk(dev_t devt)
{
	struct block_device *bdev = blkdev_get_by_dev(devt, FMODE_READ, NULL);

	if (!IS_ERR(bdev))
		blkdev_put(bdev, FMODE_READ);
}

#define queue_limits devfile_queue_limits
struct queue_limits {
	unsigned int features, logical_block_size, physical_block_size, io_min, io_opt;
	unsigned int max_hw_sectors, max_segments, max_segment_size, max_write_zeroes_sectors;
	unsigned int max_hw_discard_sectors, discard_granularity;
};

static inline struct gendisk *devfile_alloc_disk(struct blk_mq_tag_set *tags,
						 const struct queue_limits *limits, void *data)
{
	struct gendisk *disk = blk_mq_alloc_disk(tags, data);
	struct request_queue *queue;

	if (IS_ERR(disk))
		return disk;
	queue = disk->queue;
	blk_queue_logical_block_size(queue, limits->logical_block_size);
	blk_queue_physical_block_size(queue, limits->physical_block_size);
	blk_queue_io_min(queue, limits->io_min);
	blk_queue_io_opt(queue, limits->io_opt);
	blk_queue_max_hw_sectors(queue, limits->max_hw_sectors);
	blk_queue_max_segments(queue, limits->max_segments);
	blk_queue_max_segment_size(queue, limits->max_segment_size);
	blk_queue_max_write_zeroes_sectors(queue, limits->max_write_zeroes_sectors);
	blk_queue_max_discard_sectors(queue, limits->max_hw_discard_sectors);
	queue->limits.discard_granularity = limits->discard_granularity;
	blk_queue_write_cache(queue, limits->features & BLK_FEAT_WRITE_CACHE,
			      limits->features & BLK_FEAT_FUA);
	if (!(limits->features & BLK_FEAT_ROTATIONAL))
		blk_queue_flag_set(QUEUE_FLAG_NONROT, queue);
	return disk;
}

#undef blk_mq_alloc_disk
#define blk_mq_alloc_disk devfile_alloc_disk

#endif /* CONFIG_BLOCK */

#else
#error "virtio-devfile needs Linux 6.1, or 6.12 or later"
#endif

#endif /* _DEVFILE_COMPAT_H */
