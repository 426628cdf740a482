# SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
# Disks and partitions: block/ioctl.c and drivers/scsi/scsi_ioctl.c. The guest's own block layer
# answers the rest of the BLK ioctls.
spec block
shim block
include <linux/cdrom.h>
include <linux/fd.h>
include <linux/fs.h>
include <linux/hdreg.h>
include <linux/loop.h>
include <linux/nvme_ioctl.h>
include <scsi/scsi.h>
include <scsi/sg.h>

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

# sg_io() hands the buffers to the device, so what that leaves out stays as it was.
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

# Programs try these on every disk.
ioctl CDROM_GET_CAPABILITY, CDROM_DRIVE_STATUS, CDROM_LAST_WRITTEN, CDROMMULTISESSION,
    FDGETFDCSTAT, HDIO_GET_IDENTITY, LOOP_GET_STATUS, LOOP_GET_STATUS64, NVME_IOCTL_ID:
    refuse ENOTTY "the guest has a plain disk, whatever is behind it"

sharing exclusive
state idle reusable
on departure: never
on write, fsync, BLK*: repeatable
