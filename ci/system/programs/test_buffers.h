/* SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause */
/* The ioctls of ci/modules/test_buffers.c. */
#include <linux/ioctl.h>

#define TEST_MOVE _IO('t', 0)
#define TEST_REVOKE _IO('t', 1)
#define TEST_FILL _IO('t', 2)
#define TEST_CRC _IO('t', 3)
#define TEST_NONBLOCK _IO('t', 4)
