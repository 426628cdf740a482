// SPDX-License-Identifier: GPL-2.0
/*
 * A disk's real file. It is open only while the disk is, so that in between another guest, or a
 * program on the device's machine, can use the device.
 */
#include <linux/file.h>

#include "block.h"

/* Also bounds the rate at which the back end can cause uevents. */
#define DEVFILE_DISK_REFRESH_DELAY	(HZ / 10)

void devfile_disk_set_size(struct devfile_disk *disk, u64 sectors)
{
	unsigned int block = queue_logical_block_size(disk->gendisk->queue) >> SECTOR_SHIFT;

	sectors = min_t(u64, sectors, S64_MAX >> SECTOR_SHIFT);
	set_capacity_and_notify(disk->gendisk, round_down(sectors, block));
}

static int devfile_disk_refresh(struct devfile_disk *disk)
{
	int err, read_only;
	u64 bytes;

	err = devfile_kernel_ioctl_read(disk->file, BLKGETSIZE64, &bytes, sizeof(bytes));
	if (err >= 0)
		err = devfile_kernel_ioctl_read(disk->file, BLKROGET, &read_only,
						sizeof(read_only));
	if (err < 0)
		return err;
	if (test_bit(GD_DEAD, &disk->gendisk->state))
		return -ENXIO;
	devfile_disk_set_size(disk, bytes >> SECTOR_SHIFT);
	set_disk_ro(disk->gendisk, read_only || disk->cannot_write);
	return 0;
}

static void devfile_disk_refresh_work(struct work_struct *work)
{
	devfile_disk_refresh(container_of(work, struct devfile_disk, refresh.work));
}

static int devfile_disk_changed(wait_queue_entry_t *entry, unsigned int mode, int flags, void *key)
{
	struct devfile_disk *disk = container_of(entry, struct devfile_disk, events);

	queue_delayed_work(devfile_disk_wq, &disk->refresh, DEVFILE_DISK_REFRESH_DELAY);
	return 0;
}

void devfile_disk_init_file(struct devfile_disk *disk)
{
	INIT_DELAYED_WORK(&disk->refresh, devfile_disk_refresh_work);
	init_waitqueue_func_entry(&disk->events, devfile_disk_changed);
}

static void devfile_disk_disconnect(struct devfile_disk *disk)
{
	remove_wait_queue(devfile_kernel_wait_queue(disk->file), &disk->events);
	cancel_delayed_work_sync(&disk->refresh);
	WRITE_ONCE(disk->handle, VIRTIO_DEVFILE_HANDLE_CLOSED);
	devfile_kernel_close(disk->file);
	disk->file = NULL;
}

/*
 * Opens the real file for writing if possible, even for a reader: a file system that is remounted
 * read-write does not open its disk again.
 */
static int devfile_disk_connect(struct devfile_disk *disk)
{
	struct file *file = devfile_kernel_open_as(disk->identity, O_RDWR);
	int err;

	disk->cannot_write = file == ERR_PTR(-EACCES) || file == ERR_PTR(-EROFS);
	if (disk->cannot_write)
		file = devfile_kernel_open_as(disk->identity, O_RDONLY);
	if (IS_ERR(file))
		return PTR_ERR(file);
	disk->file = file;
	WRITE_ONCE(disk->handle, devfile_kernel_handle(file));
	add_wait_queue(devfile_kernel_wait_queue(file), &disk->events);

	err = devfile_disk_refresh(disk);
	if (err)
		devfile_disk_disconnect(disk);
	return err;
}

static int devfile_disk_open(devfile_opened_disk *opened, blk_mode_t mode)
{
	struct devfile_disk *disk = devfile_gendisk(opened)->private_data;
	int err = disk->users ? 0 : devfile_disk_connect(disk);

	if (!err)
		disk->users++;
	return err;
}

static void devfile_disk_release(struct gendisk *gendisk WITHOUT_BLK_MODE(, fmode_t mode))
{
	struct devfile_disk *disk = gendisk->private_data;

	if (!--disk->users)
		devfile_disk_disconnect(disk);
	devfile_disk_free_index_if_unused(disk);
}

/* Gets only the ioctls that the block layer does not handle itself. */
static int devfile_disk_ioctl(struct block_device *bdev, blk_mode_t mode, unsigned int cmd,
			      unsigned long arg)
{
	struct devfile_disk *disk = bdev->bd_disk->private_data;
	struct file *file = disk->file;
	int ret;

	/*
	 * As in sd, require a capability on a partition, since a SCSI command reaches the whole
	 * disk.
	 */
	if (bdev_is_partition(bdev) && !capable(CAP_SYS_RAWIO))
		return -ENOIOCTLCMD;
	if (mode & BLK_OPEN_WRITE)
		return file->f_op->unlocked_ioctl(file, cmd, arg);

	/*
	 * The real driver filters commands by the real file's mode, so a reader needs a read-only
	 * file.
	 */
	file = devfile_kernel_open_as(disk->identity, O_RDONLY);
	if (IS_ERR(file))
		return PTR_ERR(file);
	ret = file->f_op->unlocked_ioctl(file, cmd, arg);
	devfile_kernel_close(file);
	return ret;
}

static void devfile_disk_free(struct gendisk *gendisk)
{
	struct devfile_disk *disk = gendisk->private_data;

	put_device(disk->identity->entry);
	kfree(disk);
}

const struct block_device_operations devfile_disk_fops = {
	.owner = THIS_MODULE,
	.open = devfile_disk_open,
	.release = devfile_disk_release,
	.ioctl = devfile_disk_ioctl,
	.compat_ioctl = blkdev_compat_ptr_ioctl,
	.free_disk = devfile_disk_free,
};
