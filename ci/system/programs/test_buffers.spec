# SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
# The spec of the first node of ci/modules/test_buffers.c.
spec test_buffers
include "test_buffers.h"

match name test_buffers
allow mmap

ioctl TEST_MOVE, TEST_FILL: value
ioctl TEST_REVOKE, TEST_CRC, TEST_NONBLOCK: none
