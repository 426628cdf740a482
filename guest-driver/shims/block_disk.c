// SPDX-License-Identifier: GPL-2.0
/*
 * The shim for block nodes: a blk-mq disk. Scanning for partitions and removing a disk both wait
 * for the back end, so they run in work items, and not in add() and remove().
 */
#include <linux/file.h>
#include <linux/idr.h>
#include <linux/sizes.h>

#include "block.h"

#define DEVFILE_DISK_MAX_BYTES		SZ_512K
/*
 * Limits for one discard and one write of zeroes, either of which may take as long as writing the
 * range.
 */
#define DEVFILE_DISK_MAX_RANGE		SZ_1G
#define DEVFILE_DISK_MAX_ZEROES		SZ_32M
#define DEVFILE_DISK_LETTERS		26
/* The minors of one disk, as in sd. Further partitions get numbers from the extended range. */
#define DEVFILE_SCSI_MINORS		16
/* How long remove() waits, so that a disk that comes back gets its name again. */
#define DEVFILE_DISK_REMOVE_GRACE	(3 * HZ)

struct workqueue_struct *devfile_disk_wq;
static DEFINE_IDA(devfile_disk_indices);
static int devfile_scsi_major;

static u64 devfile_disk_number(const struct devfile_identity *identity, const char *path)
{
	char text[24];
	u64 number;

	devfile_identity_text(identity, path, text, sizeof(text));
	return kstrtou64(text, 10, &number) ? 0 : number;
}

/* Reads a size from a sysfs file, rounded down to whole blocks; 0 if it is missing or too large. */
static u32 devfile_disk_hint(const struct devfile_identity *identity, const char *path, u32 block)
{
	return round_down(devfile_identity_number(identity, path, 10, SZ_64M), block);
}

static int devfile_disk_limits(const struct devfile_identity *identity, struct queue_limits *limits)
{
	u32 block = devfile_identity_number(identity, "queue/logical_block_size", 10, U32_MAX);
	u32 most = min_t(u32, devfile_aio_max_len(identity), DEVFILE_DISK_MAX_BYTES);
	u64 discard = devfile_disk_number(identity, "queue/discard_max_bytes");
	u32 physical;

	if (block < SECTOR_SIZE || block > PAGE_SIZE || !is_power_of_2(block)) {
		dev_err_ratelimited(identity->entry,
				    "%s: sectors of %u bytes: only 512 to %lu can be forwarded\n",
				    identity->source, block, PAGE_SIZE);
		return -EINVAL;
	}
	physical = devfile_disk_hint(identity, "queue/physical_block_size", block);
	limits->logical_block_size = block;
	limits->physical_block_size = is_power_of_2(physical) ? physical : block;
	limits->io_min = devfile_disk_hint(identity, "queue/minimum_io_size", block);
	limits->io_opt = devfile_disk_hint(identity, "queue/optimal_io_size", block);
	limits->max_hw_sectors = most >> SECTOR_SHIFT;
	limits->max_segments = min_t(u32, devfile_aio_max_segments(identity),
				     DEVFILE_DISK_SEGMENTS);
	limits->max_segment_size = most;
	limits->max_write_zeroes_sectors = DEVFILE_DISK_MAX_ZEROES >> SECTOR_SHIFT;
	if (discard) {
		limits->max_hw_discard_sectors = DEVFILE_DISK_MAX_RANGE >> SECTOR_SHIFT;
		limits->discard_granularity =
			devfile_disk_hint(identity, "queue/discard_granularity", block) ?: block;
	}
	limits->features = BLK_FEAT_WRITE_CACHE | BLK_FEAT_FUA;
	if (devfile_identity_number(identity, "queue/rotational", 10, 1))
		limits->features |= BLK_FEAT_ROTATIONAL;
	return 0;
}

/*
 * Names a SCSI disk sdfwdX, and any other vdfwdX, since udev and smartctl go by how a name
 * begins. A SCSI disk also needs a major of its own, since sg3_utils takes the default one for
 * NVMe's.
 */
static void devfile_disk_name(struct devfile_disk *disk)
{
	bool is_scsi = str_has_prefix(disk->identity->source, "sd");
	struct gendisk *gendisk = disk->gendisk;
	char letters[3] = {}, *next = letters;

	if (disk->index >= DEVFILE_DISK_LETTERS)
		*next++ = 'a' + disk->index / DEVFILE_DISK_LETTERS - 1;
	*next = 'a' + disk->index % DEVFILE_DISK_LETTERS;
	snprintf(gendisk->disk_name, DISK_NAME_LEN, "%sfwd%s", is_scsi ? "sd" : "vd", letters);
	if (is_scsi) {
		gendisk->major = devfile_scsi_major;
		gendisk->first_minor = disk->index * DEVFILE_SCSI_MINORS;
		gendisk->minors = DEVFILE_SCSI_MINORS;
	}
}

/*
 * Opening the disk scans for partitions. If the real device is busy, the next open scans instead.
 */
static void devfile_disk_scan(struct work_struct *work)
{
	struct devfile_disk *disk = container_of(work, struct devfile_disk, scan);

	devfile_open_and_close_disk(disk_devt(disk->gendisk));
}

/*
 * A disk that comes back must not get the name or the number of one that is still open. Mounting
 * it would find the old superblock, with its stale view of the disk, or clash with that one's files
 * in procfs. Call with the gendisk's open_mutex held.
 */
void devfile_disk_free_index_if_unused(struct devfile_disk *disk)
{
	if (disk->is_removed && !disk->users)
		ida_free(&devfile_disk_indices, disk->index);
}

static void devfile_disk_teardown(struct work_struct *work)
{
	struct devfile_disk *disk = container_of(work, struct devfile_disk, teardown);

	blk_mark_disk_dead(disk->gendisk);
	cancel_work_sync(&disk->scan);
	del_gendisk(disk->gendisk);
	blk_mq_free_tag_set(&disk->tags);
	mutex_lock(&disk->gendisk->open_mutex);
	disk->is_removed = true;
	devfile_disk_free_index_if_unused(disk);
	mutex_unlock(&disk->gendisk->open_mutex);
	complete(&disk->gone);
	put_disk(disk->gendisk);
}

static int devfile_disk_register(struct devfile_disk *disk)
{
	struct devfile_identity *identity = disk->identity;
	struct queue_limits limits = {};
	struct gendisk *gendisk;
	int err;

	err = devfile_disk_limits(identity, &limits);
	if (err)
		return err;
	gendisk = blk_mq_alloc_disk(&disk->tags, &limits, disk);
	if (IS_ERR(gendisk))
		return PTR_ERR(gendisk);
	disk->gendisk = gendisk;
	gendisk->fops = &devfile_disk_fops;
	gendisk->private_data = disk;
	devfile_disk_name(disk);
	devfile_disk_set_size(disk, devfile_disk_number(identity, "size"));
	if (devfile_identity_number(identity, "ro", 10, 1))
		set_disk_ro(gendisk, true);

	/*
	 * The disk has no parent device, since it may outlast remove(). Leave the partition scan
	 * to the work.
	 */
	set_bit(GD_SUPPRESS_PART_SCAN, &gendisk->state);
	err = add_disk(gendisk);
	if (err) {
		put_disk(gendisk);
		return err;
	}
	clear_bit(GD_SUPPRESS_PART_SCAN, &gendisk->state);
	set_bit(GD_NEED_PART_SCAN, &gendisk->state);
	return 0;
}

static int devfile_disk_add(struct devfile_identity *identity)
{
	struct devfile_disk *disk = kzalloc(sizeof(*disk), GFP_KERNEL);
	int err;

	if (!disk)
		return -ENOMEM;
	disk->identity = identity;
	INIT_WORK(&disk->scan, devfile_disk_scan);
	INIT_WORK(&disk->teardown, devfile_disk_teardown);
	init_completion(&disk->gone);
	devfile_disk_init_file(disk);

	err = ida_alloc_max(&devfile_disk_indices,
			    DEVFILE_DISK_LETTERS * (DEVFILE_DISK_LETTERS + 1) - 1, GFP_KERNEL);
	if (err < 0)
		goto err_free;
	disk->index = err;
	err = devfile_disk_alloc_tags(disk);
	if (err)
		goto err_index;
	err = devfile_disk_register(disk);
	if (err)
		goto err_tags;

	get_device(identity->entry);
	identity->dev = disk_to_dev(disk->gendisk);
	identity->data = disk;
	queue_work(devfile_disk_wq, &disk->scan);
	return 0;

err_tags:
	blk_mq_free_tag_set(&disk->tags);
err_index:
	ida_free(&devfile_disk_indices, disk->index);
err_free:
	kfree(disk);
	return err;
}

static void devfile_disk_remove(struct devfile_identity *identity)
{
	struct devfile_disk *disk = identity->data;

	get_device(identity->dev);
	queue_work(devfile_disk_wq, &disk->teardown);
	wait_for_completion_timeout(&disk->gone, DEVFILE_DISK_REMOVE_GRACE);
	put_device(identity->dev);
}

static struct devfile_shim devfile_block_shim = {
	.name = "block",
	.add = devfile_disk_add,
	.remove = devfile_disk_remove,
};

static int __init devfile_block_init(void)
{
	int err;

	devfile_disk_wq = alloc_workqueue(KBUILD_MODNAME, WQ_UNBOUND, 0);
	if (!devfile_disk_wq)
		return -ENOMEM;
	/* Register the major as "sd", since LVM uses only the majors whose names it knows. */
	err = register_blkdev(0, "sd");
	if (err < 0)
		goto err_wq;
	devfile_scsi_major = err;
	err = devfile_shim_register(&devfile_block_shim);
	if (!err)
		return 0;
	unregister_blkdev(devfile_scsi_major, "sd");
err_wq:
	destroy_workqueue(devfile_disk_wq);
	return err;
}

static void __exit devfile_block_exit(void)
{
	devfile_shim_unregister(&devfile_block_shim);
	destroy_workqueue(devfile_disk_wq);
	unregister_blkdev(devfile_scsi_major, "sd");
}

module_init(devfile_block_init);
module_exit(devfile_block_exit);
MODULE_ALIAS_DEVFILE_SHIM("block");
MODULE_DESCRIPTION("virtio-devfile shim for disks");
MODULE_LICENSE("GPL");
