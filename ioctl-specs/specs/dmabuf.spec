# SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
# A buffer that a driver has exported: drivers/dma-buf/dma-buf.c.
spec dmabuf
include <linux/dma-buf.h>

allow mmap
mmap: copy at DMA_BUF_IOCTL_SYNC

ioctl DMA_BUF_IOCTL_SYNC: in struct dma_buf_sync

ioctl DMA_BUF_SET_NAME_A, DMA_BUF_SET_NAME_B:
    refuse ENOTTY "takes a string of unstated length: a bound would grant what lies behind it"

optional ioctl DMA_BUF_IOCTL_EXPORT_SYNC_FILE:
    inout struct dma_buf_export_sync_file { fd: fd out sync_file }
optional ioctl DMA_BUF_IOCTL_IMPORT_SYNC_FILE: in struct dma_buf_import_sync_file { fd: fd in }
