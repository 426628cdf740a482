# SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
# Disks and partitions: block/ioctl.c and drivers/scsi/scsi_ioctl.c.
spec block
shim block
include <linux/cdrom.h>
include <linux/fs.h>
include <linux/loop.h>
include <linux/nvme_ioctl.h>
include <scsi/scsi.h>
include <scsi/sg.h>
include "floppy.h"

match subsystem block
attribute size, ro, queue/logical_block_size, queue/physical_block_size, queue/rotational
attribute queue/minimum_io_size, queue/optimal_io_size, queue/discard_granularity
attribute queue/discard_max_bytes

allow read, write
data bytes

queries BLKGETSIZE64, BLKROGET, SG_GET_VERSION_NUM, SCSI_IOCTL_GET_IDLUN, SCSI_IOCTL_GET_BUS_NUMBER

# For the shim
ioctl BLKGETSIZE64: out __u64
ioctl BLKROGET: out int
ioctl BLKDISCARD, BLKZEROOUT: in __u64[2]

# sg_io() hands the buffers to the device, and bytes that the device does not write must keep their
# values, hence `inout`.
ioctl SG_IO: inout struct sg_io_hdr {
    if !dxfer_len {
        dxferp: in bytes[0]
    } else if iovec_count {
        dxferp: in struct sg_iovec[iovec_count] {
            if dxfer_direction == SG_DXFER_TO_DEV {
                iov_base: in bytes[min(iov_len, dxfer_len)]
            } else {
                iov_base: inout bytes[min(iov_len, dxfer_len)]
            }
        }
    } else if dxfer_direction == SG_DXFER_TO_DEV {
        dxferp: in bytes[dxfer_len]
    } else {
        dxferp: inout bytes[dxfer_len]
    }
    cmdp: in bytes[cmd_len]
    sbp: inout bytes[mx_sb_len]
    usr_ptr: opaque
}
ioctl SG_GET_VERSION_NUM, SG_EMULATED_HOST, SG_GET_RESERVED_SIZE, SCSI_IOCTL_GET_BUS_NUMBER: out int
ioctl SG_GET_TIMEOUT: none
ioctl SCSI_IOCTL_GET_IDLUN: out int[2]

optional ioctl BLKROSET, BLKRRPART, BLKGETSIZE, BLKFLSBUF, BLKRASET, BLKRAGET, BLKFRASET, BLKFRAGET,
    BLKSECTSET, BLKSECTGET, BLKSSZGET, BLKBSZGET, BLKBSZSET, BLKTRACESTART, BLKTRACESTOP,
    BLKTRACETEARDOWN, BLKIOMIN, BLKIOOPT, BLKALIGNOFF, BLKPBSZGET, BLKDISCARDZEROES, BLKSECDISCARD,
    BLKROTATIONAL, BLKGETDISKSEQ:
    refuse ENOTTY "the guest's own block layer answers it"
optional ioctl SG_SET_TRANSFORM, SG_GET_TRANSFORM, SG_SET_RESERVED_SIZE, SG_GET_SCSI_ID,
    SG_SET_FORCE_LOW_DMA, SG_GET_LOW_DMA, SG_SET_FORCE_PACK_ID, SG_GET_PACK_ID, SG_GET_NUM_WAITING,
    SG_GET_SG_TABLESIZE, SG_SCSI_RESET, SG_GET_REQUEST_TABLE, SG_SET_KEEP_ORPHAN,
    SG_GET_KEEP_ORPHAN, SG_SET_TIMEOUT, SG_GET_COMMAND_Q, SG_SET_COMMAND_Q, SG_SET_DEBUG,
    SG_NEXT_CMD_LEN, SCSI_IOCTL_TAGGED_ENABLE, SCSI_IOCTL_TAGGED_DISABLE, SCSI_IOCTL_PROBE_HOST:
    refuse ENOTTY "meant for /dev/sg*, or a setting of the daemon's machine"

# Programs try some of these on every disk.
optional ioctl CDROM_GET_CAPABILITY, CDROMPAUSE, CDROMRESUME, CDROMPLAYMSF, CDROMPLAYTRKIND,
    CDROMREADTOCHDR, CDROMREADTOCENTRY, CDROMSTOP, CDROMSTART, CDROMEJECT, CDROMVOLCTRL,
    CDROMSUBCHNL, CDROMREADMODE2, CDROMREADMODE1, CDROMREADAUDIO, CDROMEJECT_SW, CDROMMULTISESSION,
    CDROM_GET_MCN, CDROMRESET, CDROMVOLREAD, CDROMREADRAW, CDROMREADCOOKED, CDROMSEEK, CDROMPLAYBLK,
    CDROMREADALL, CDROMGETSPINDOWN, CDROMSETSPINDOWN, CDROMCLOSETRAY, CDROM_SET_OPTIONS,
    CDROM_CLEAR_OPTIONS, CDROM_SELECT_SPEED, CDROM_SELECT_DISC, CDROM_MEDIA_CHANGED,
    CDROM_DRIVE_STATUS, CDROM_DISC_STATUS, CDROM_CHANGER_NSLOTS, CDROM_LOCKDOOR, CDROM_DEBUG,
    DVD_READ_STRUCT, DVD_WRITE_STRUCT, DVD_AUTH, CDROM_SEND_PACKET, CDROM_NEXT_WRITABLE,
    CDROM_LAST_WRITTEN, CDROM_TIMED_MEDIA_CHANGE, FDGETFDCSTAT:
    refuse ENOTTY "the guest has a plain disk, whatever the drive"
optional ioctl LOOP_GET_STATUS64, LOOP_SET_FD, LOOP_CLR_FD, LOOP_SET_STATUS, LOOP_GET_STATUS,
    LOOP_SET_STATUS64, LOOP_CHANGE_FD, LOOP_SET_CAPACITY, LOOP_SET_DIRECT_IO, LOOP_SET_BLOCK_SIZE,
    LOOP_CONFIGURE, LOOP_CTL_ADD, LOOP_CTL_REMOVE, LOOP_CTL_GET_FREE:
    refuse ENOTTY "would reach files of the daemon's machine"
optional ioctl NVME_IOCTL_ID, NVME_IOCTL_ADMIN_CMD, NVME_IOCTL_SUBMIT_IO, NVME_IOCTL_IO_CMD,
    NVME_IOCTL_RESET, NVME_IOCTL_SUBSYS_RESET, NVME_IOCTL_RESCAN, NVME_IOCTL_ADMIN64_CMD,
    NVME_IOCTL_IO64_CMD, NVME_IOCTL_IO64_CMD_VEC, NVME_URING_CMD_IO, NVME_URING_CMD_IO_VEC,
    NVME_URING_CMD_ADMIN, NVME_URING_CMD_ADMIN_VEC:
    refuse ENOTTY "most of NVMe's commands need a capability"

sharing exclusive
state idle reusable
on departure: never
on write, fsync, BLKGETSIZE64, BLKROGET, BLKDISCARD, BLKZEROOUT: repeatable
