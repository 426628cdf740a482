/* SPDX-License-Identifier: GPL-2.0 */
/* Differences in the block layer. */
#ifndef _DEVFILE_COMPAT_BLOCK_H
#define _DEVFILE_COMPAT_BLOCK_H

#ifdef CONFIG_BLOCK

/* Kernels that lack the flag always merge requests. */
#if DEVFILE_HAS_BLK_MQ_F_SHOULD_MERGE
#define DEVFILE_BLK_MQ_MERGE		BLK_MQ_F_SHOULD_MERGE
#else
#define DEVFILE_BLK_MQ_MERGE		0
#endif

#if DEVFILE_HAS_RQ_MAP_SG_QUEUE
#define devfile_rq_map_sg(rq, sg)	({ typeof(rq) __rq = (rq); blk_rq_map_sg(__rq->q, __rq, sg); })
#else
#define devfile_rq_map_sg(rq, sg)	blk_rq_map_sg(rq, sg)
#endif

/* The type of init_request()'s last parameter, which is signed in recent kernels. */
#define devfile_numa_node typeof(_Generic(((struct blk_mq_ops *)NULL)->init_request,	\
	int (*)(struct blk_mq_tag_set *, struct request *, unsigned int, int) : 0, default : 0U))

#if DEVFILE_HAS_BLK_MODE
#define WITHOUT_BLK_MODE(...)
#define devfile_opened_disk		struct gendisk
#define devfile_gendisk(opened)		(opened)
#else
#include <linux/blkdev.h>

#define WITHOUT_BLK_MODE(...)		__VA_ARGS__
#define devfile_opened_disk		struct block_device
#define devfile_gendisk(opened)		((opened)->bd_disk)
#define blk_mode_t			fmode_t
#define BLK_OPEN_WRITE			FMODE_WRITE
#endif

#if DEVFILE_HAS_BDEV_FILE_OPEN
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
#else
#include <linux/blkdev.h>

static inline void devfile_open_and_close_disk(dev_t devt)
{
#if DEVFILE_HAS_BDEV_HANDLE
	struct bdev_handle *handle = bdev_open_by_dev(devt, BLK_OPEN_READ, NULL, NULL);

	if (!IS_ERR(handle))
		bdev_release(handle);
#elif DEVFILE_HAS_BLK_MODE
	struct block_device *bdev = blkdev_get_by_dev(devt, BLK_OPEN_READ, NULL, NULL);

	if (!IS_ERR(bdev))
		blkdev_put(bdev, NULL);
#else
	struct block_device *bdev = blkdev_get_by_dev(devt, FMODE_READ, NULL);

	if (!IS_ERR(bdev))
		blkdev_put(bdev, FMODE_READ);
#endif
}
#endif

#if !DEVFILE_HAS_BLK_FEATURES
#include <linux/blk-mq.h>

#define BLK_FEAT_WRITE_CACHE		BIT(0)
#define BLK_FEAT_FUA			BIT(1)
#define BLK_FEAT_ROTATIONAL		BIT(2)

struct devfile_queue_limits {
	unsigned int features, logical_block_size, physical_block_size, io_min, io_opt;
	unsigned int max_hw_sectors, max_segments, max_segment_size, max_write_zeroes_sectors;
	unsigned int max_hw_discard_sectors, discard_granularity;
};

/* Applies all of @limits but the features. */
static inline struct gendisk *devfile_alloc_limited_disk(struct blk_mq_tag_set *tags,
							 const struct devfile_queue_limits *limits,
							 void *data)
{
#if DEVFILE_HAS_ALLOC_DISK_LIMITS
	struct queue_limits native = {
		.logical_block_size = limits->logical_block_size,
		.physical_block_size = limits->physical_block_size,
		.io_min = limits->io_min,
		.io_opt = limits->io_opt,
		.max_hw_sectors = limits->max_hw_sectors,
		.max_segments = limits->max_segments,
		.max_segment_size = limits->max_segment_size,
		.max_write_zeroes_sectors = limits->max_write_zeroes_sectors,
		.max_hw_discard_sectors = limits->max_hw_discard_sectors,
		.discard_granularity = limits->discard_granularity,
	};

	return blk_mq_alloc_disk(tags, &native, data);
#else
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
	return disk;
#endif
}

static inline struct gendisk *devfile_alloc_disk(struct blk_mq_tag_set *tags,
						 const struct devfile_queue_limits *limits,
						 void *data)
{
	struct gendisk *disk = devfile_alloc_limited_disk(tags, limits, data);

	if (IS_ERR(disk))
		return disk;
	blk_queue_write_cache(disk->queue, limits->features & BLK_FEAT_WRITE_CACHE,
			      limits->features & BLK_FEAT_FUA);
	if (!(limits->features & BLK_FEAT_ROTATIONAL))
		blk_queue_flag_set(QUEUE_FLAG_NONROT, disk->queue);
	return disk;
}

#define queue_limits devfile_queue_limits
#undef blk_mq_alloc_disk
#define blk_mq_alloc_disk devfile_alloc_disk
#endif

#endif /* CONFIG_BLOCK */

#endif /* _DEVFILE_COMPAT_BLOCK_H */
