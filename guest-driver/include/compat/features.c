// SPDX-License-Identifier: GPL-2.0
/* The kernel's headers that features.sh searches. This file is only preprocessed. */
#include <linux/anon_inodes.h>
#include <linux/blk-mq.h>
#include <linux/device.h>
#include <linux/fs.h>
#include <linux/gpio/driver.h>
#include <linux/hid.h>
#include <linux/kthread.h>
#include <linux/mm.h>
#include <linux/namei.h>
#include <linux/spi/spi.h>
#include <linux/string.h>
#include <linux/sysfs.h>
#include <linux/tty_driver.h>
#include <linux/uio.h>
#include <linux/virtio_config.h>
#include <linux/workqueue.h>
#include <sound/core.h>
#include <sound/seq_device.h>

#if __has_include("linux/filelock.h")
#include <linux/filelock.h>
#define DEVFILE_FOUND_FILELOCK_H
#endif

#if __has_include("linux/hex.h")
#define DEVFILE_FOUND_HEX_H
#endif

#if __has_include("linux/unaligned.h")
#define DEVFILE_FOUND_UNALIGNED_H
#elif __has_include("asm/unaligned.h")
#define DEVFILE_FOUND_ASM_UNALIGNED_H
#endif
