# SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
# The spec of the second node of ci/modules/test_buffers.c. Every ioctl is a sync point.
spec test_copied
include "test_buffers.h"

match name test_copied
allow mmap
mmap: copy at TEST_*

ioctl TEST_MOVE, TEST_FILL: value
ioctl TEST_REVOKE, TEST_CRC, TEST_NONBLOCK: none
