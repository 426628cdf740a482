# SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
# SCSI generic nodes: drivers/scsi/sg.c and scsi_ioctl.c. Linux exports no header for them, so the
# <scsi/*.h> headers are the C library's.
spec sg
shim sg
include <linux/blktrace_api.h>
include <linux/cdrom.h>
include <linux/fs.h>
include <scsi/scsi.h>
include <scsi/scsi_ioctl.h>
include <scsi/sg.h>
include "recent.h"

match subsystem scsi_generic name sg[0-9]*
attribute device/type, device/vendor, device/model, device/rev

# `write` is not allowed because it submits a header with pointers, nor `read`, which follows those
# pointers later.
allow mmap
mmap: copy at SG_IO

queries SG_GET_VERSION_NUM, SG_GET_SCSI_ID, SCSI_IOCTL_GET_IDLUN, SCSI_IOCTL_GET_BUS_NUMBER

# Commands. As in sg_start_req(), any direction but NONE, TO_DEV and FROM_DEV may move data both
# ways.
ioctl SG_IO: inout struct sg_io_hdr {
    refuse EINVAL "an interrupted command would go on writing to the engine's buffers" if
        flags & SG_FLAG_DIRECT_IO
    if dxfer_direction == SG_DXFER_NONE || !dxfer_len {
        dxferp: in bytes[0]
    } else if iovec_count {
        dxferp: in struct sg_iovec[iovec_count] {
            # The list may be longer than the transfer, and the excess must keep its contents.
            if dxfer_direction == SG_DXFER_TO_DEV {
                iov_base: in bytes[min(iov_len, dxfer_len)]
            } else {
                iov_base: inout bytes[min(iov_len, dxfer_len)]
            }
        }
    } else if dxfer_direction == SG_DXFER_TO_DEV {
        dxferp: in bytes[dxfer_len]
    } else if dxfer_direction == SG_DXFER_FROM_DEV && !(flags & (SG_FLAG_MMAP_IO | SG_FLAG_NO_DXFER)) {
        dxferp: out bytes[dxfer_len]
    } else {
        dxferp: inout bytes[dxfer_len]
    }
    cmdp: in bytes[cmd_len]
    sbp: inout bytes[mx_sb_len]
    usr_ptr: opaque
}
ioctl SCSI_IOCTL_START_UNIT, SCSI_IOCTL_STOP_UNIT, SCSI_IOCTL_DOORLOCK, SCSI_IOCTL_DOORUNLOCK,
    CDROMEJECT, CDROMCLOSETRAY: none

# The device
ioctl SG_GET_VERSION_NUM, SG_EMULATED_HOST, SG_GET_SG_TABLESIZE, SG_GET_LOW_DMA,
    SCSI_IOCTL_GET_BUS_NUMBER, BLKSECTGET: out int
ioctl SG_GET_SCSI_ID: out struct sg_scsi_id
ioctl SCSI_IOCTL_GET_IDLUN: out int[2]
ioctl SG_SET_DEBUG: in int
optional ioctl SG_GET_ACCESS_COUNT: out int
optional ioctl SCSI_IOCTL_GET_PCI: inout bytes[20]

# This open file
ioctl SG_GET_TIMEOUT, SG_SET_FORCE_LOW_DMA: none
ioctl SG_SET_TIMEOUT, SG_SET_RESERVED_SIZE, SG_SET_COMMAND_Q, SG_SET_KEEP_ORPHAN,
    SG_SET_FORCE_PACK_ID, SG_NEXT_CMD_LEN: in int
ioctl SG_GET_RESERVED_SIZE, SG_GET_COMMAND_Q, SG_GET_KEEP_ORPHAN, SG_GET_PACK_ID,
    SG_GET_NUM_WAITING: out int
ioctl SG_GET_REQUEST_TABLE: out struct sg_req_info[SG_MAX_QUEUE] { usr_ptr: opaque }

ioctl SG_SCSI_RESET: refuse EACCES "would use the daemon's privilege, and reach other devices"
ioctl BLKTRACESETUP, BLKTRACESTART, BLKTRACESTOP, BLKTRACETEARDOWN:
    refuse ENOTTY "the trace would be in the debugfs of the daemon's machine"
ioctl SCSI_IOCTL_SEND_COMMAND, SCSI_IOCTL_PROBE_HOST:
    refuse EINVAL "the argument's length is inside the argument"
ioctl CDROM_SEND_PACKET: refuse EINVAL "meant for /dev/sr*; SG_IO does the same"
ioctl SCSI_IOCTL_TEST_UNIT_READY: refuse EINVAL "the VFS takes this number for FIGETBSZ"
ioctl SG_SET_TRANSFORM, SG_GET_TRANSFORM, SCSI_IOCTL_BENCHMARK_COMMAND, SCSI_IOCTL_SYNC,
    SCSI_IOCTL_TAGGED_ENABLE, SCSI_IOCTL_TAGGED_DISABLE:
    refuse EINVAL "no longer in Linux, so a host adapter's driver would get it"

# scsi_ioctl() leaves these to the host adapter's driver, and without one gives EINVAL.
optional ioctl CDROMPAUSE, CDROMRESUME, CDROMPLAYMSF, CDROMPLAYTRKIND, CDROMREADTOCHDR,
    CDROMREADTOCENTRY, CDROMSTOP, CDROMSTART, CDROMVOLCTRL, CDROMSUBCHNL, CDROMREADMODE2,
    CDROMREADMODE1, CDROMREADAUDIO, CDROMEJECT_SW, CDROMMULTISESSION, CDROM_GET_MCN, CDROMRESET,
    CDROMVOLREAD, CDROMREADRAW, CDROMREADCOOKED, CDROMSEEK, CDROMPLAYBLK, CDROMREADALL,
    CDROMGETSPINDOWN, CDROMSETSPINDOWN, CDROM_SET_OPTIONS, CDROM_CLEAR_OPTIONS, CDROM_SELECT_SPEED,
    CDROM_SELECT_DISC, CDROM_MEDIA_CHANGED, CDROM_DRIVE_STATUS, CDROM_DISC_STATUS,
    CDROM_CHANGER_NSLOTS, CDROM_LOCKDOOR, CDROM_DEBUG, CDROM_GET_CAPABILITY, DVD_READ_STRUCT,
    DVD_WRITE_STRUCT, DVD_AUTH, CDROM_NEXT_WRITABLE, CDROM_LAST_WRITTEN, CDROM_TIMED_MEDIA_CHANGE:
    refuse EINVAL "meant for /dev/sr*"
optional ioctl BLKROSET, BLKROGET, BLKRRPART, BLKGETSIZE, BLKFLSBUF, BLKRASET, BLKRAGET, BLKFRASET,
    BLKFRAGET, BLKSECTSET, BLKSSZGET, BLKBSZGET, BLKBSZSET, BLKGETSIZE64, BLKDISCARD, BLKIOMIN,
    BLKIOOPT, BLKALIGNOFF, BLKPBSZGET, BLKDISCARDZEROES, BLKSECDISCARD, BLKROTATIONAL, BLKZEROOUT,
    BLKGETDISKSEQ:
    refuse EINVAL "meant for block devices"
