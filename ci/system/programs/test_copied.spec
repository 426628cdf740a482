# SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
spec test_copied
include "test_buffers.h"

match name test_copied
allow mmap
mmap: copy at TEST_*

ioctl TEST_MOVE, TEST_FILL: value
ioctl TEST_REVOKE, TEST_CRC, TEST_NONBLOCK: none
